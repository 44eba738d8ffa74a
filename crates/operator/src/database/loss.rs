//! Whether an instance has lost its node or its volume.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::protocol::Report;
use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::kube_api::{Namespace, resource};
use crate::objects::{age, condition, is_ready};
use crate::{Context, scheduling};

/// On a claim: the node for which the scheduler has asked for a volume.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// For how long a pod has been kept from its volume by the loss of that, or of its node.
pub async fn lost_for(
    context: &Context,
    pod: &DynamicObject,
    claim: Option<&DynamicObject>,
    report: Option<&Report>,
) -> Result<Option<Duration>> {
    let unscheduled =
        Some(condition(pod, "PodScheduled")).filter(|scheduled| scheduled["status"] == "False");
    let waiting_for = age(&unscheduled.unwrap_or(condition(pod, "Ready"))["lastTransitionTime"]);
    let failed = report
        .is_some_and(|report| report.disk_failed && pod.uid().as_ref() == Some(&report.pod_uid));
    if failed || claim.is_some_and(|claim| claim.data["status"]["phase"] == "Lost") {
        return Ok(waiting_for);
    }
    if context.settings.is_confined() {
        // It may not read the node. But only one that is gone leaves an evicted pod past its grace period.
        let overdue = age(&json!(pod.metadata.deletion_timestamp));
        return Ok(waiting_for.filter(|_| overdue > Some(Duration::ZERO)));
    }
    let cluster = context.cluster.namespace("");
    let node = match (pod.data["spec"]["nodeName"].as_str(), unscheduled.and(claim)) {
        (Some(node), _) => Some(node),
        (None, Some(claim)) => match volume_of(context, claim).await? {
            Some(volume) => return Ok(out_of_reach_for(cluster, &volume).await?.min(waiting_for)),
            None => claim.annotations().get(SELECTED_NODE).map(String::as_str),
        },
        (None, None) => None,
    };
    let Some(node) = node else { return Ok(None) };
    let node = cluster.get(&resource::<Node>(), node).await?;
    Ok(node.as_ref().map_or(waiting_for, |node| down_for(node).min(waiting_for)))
}

pub async fn volume_of(context: &Context, claim: &DynamicObject) -> Result<Option<DynamicObject>> {
    match claim.data["spec"]["volumeName"].as_str() {
        Some(name) => {
            context.cluster.namespace("").get(&resource::<PersistentVolume>(), name).await
        }
        None => Ok(None),
    }
}

/// For how long no node has been up on which the volume can be used: its host, or any in its zone.
async fn out_of_reach_for(
    cluster: Namespace<'_>,
    volume: &DynamicObject,
) -> Result<Option<Duration>> {
    let (reach, mut shortest) = (scheduling::reach(volume), Some(Duration::MAX));
    if reach.is_null() {
        return Ok(None);
    }
    let is_up_and_in_reach = |node: &DynamicObject| {
        if scheduling::selects(reach, node) {
            shortest = shortest.min(down_for(node));
        }
        shortest.is_none()
    };
    cluster.find(&resource::<Node>(), is_up_and_in_reach).await?;
    Ok(shortest)
}

fn down_for(node: &DynamicObject) -> Option<Duration> {
    age(&condition(node, "Ready")["lastTransitionTime"]).filter(|_| !is_ready(node))
}
