//! Asking the cluster about an instance: whether it has lost its node, why it does not start, and where it could move.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::fingerprint;
use holdfast_api::protocol::Report;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::DatabaseView;
use holdfast_plan::database::spread::{self, Relocation};
use holdfast_plan::kubernetes::{age, down_for, pod, pvc, scheduling, up_for};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Event, Node, NodeStatus, PersistentVolume, PersistentVolumeClaim, Pod,
};
use kube::ResourceExt;
use kube::api::{ListParams, ObjectMeta};
use serde_json::json;

use super::Observed;
use crate::Install;
use crate::kube_api::Namespace;
use crate::objects;

/// On a claim: the node for which the scheduler has asked for a volume.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// On a volume of which its class can make another.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// A node that has only just come back may be about to fail again.
const PROBATION: Duration = Duration::from_secs(300);
/// Each node that is looked at for room costs a list of its pods.
const NODES_TRIED: usize = 20;
/// A pod that is younger is not yet late.
const USUAL_START: Duration = Duration::from_secs(10);

/// For how long a pod has been kept from its volume by the loss of that, or of its node.
pub async fn lost_for(
    install: &Install,
    namespace: Namespace<'_>,
    pod: &Pod,
    claim: Option<&PersistentVolumeClaim>,
    report: Option<&Report>,
    now: Timestamp,
) -> Result<Option<Duration>> {
    let (cluster, unscheduled) = (namespace.cluster(), pod::unscheduled(pod));
    let waiting_for = age(
        unscheduled
            .or(pod::condition(pod, "Ready"))
            .and_then(|one| one.last_transition_time.as_ref()),
        now,
    );
    if report.is_some_and(|report| report.disk_failed)
        || claim.is_some_and(|claim| pvc::phase(claim) == "Lost")
    {
        return Ok(waiting_for);
    }
    if install.settings.is_confined() {
        // It may not read the node. But only one that is gone leaves an evicted pod past its grace period.
        return Ok(waiting_for.filter(|_| {
            age(pod.metadata.deletion_timestamp.as_ref(), now) > Some(Duration::ZERO)
        }));
    }
    let node = match (pod::node(pod), unscheduled.and(claim)) {
        (None, Some(claim)) => match volume_of(cluster, claim).await? {
            Some(volume) => {
                return Ok(out_of_reach_for(cluster, &volume, now).await?.min(waiting_for));
            }
            None => claim.annotations().get(SELECTED_NODE).map(String::as_str),
        },
        (node, _) => node,
    };
    let Some(node) = node else { return Ok(None) };
    Ok(cluster
        .get::<Node>(node)
        .await?
        .map_or(waiting_for, |node| down_for(&node, now).min(waiting_for)))
}

async fn volume_of(
    cluster: Namespace<'_>,
    claim: &PersistentVolumeClaim,
) -> Result<Option<PersistentVolume>> {
    match pvc::volume(claim) {
        Some(name) => cluster.get(name).await,
        None => Ok(None),
    }
}

/// For how long no node has been up on which the volume can be used: its host, or any in its zone.
async fn out_of_reach_for(
    cluster: Namespace<'_>,
    volume: &PersistentVolume,
    now: Timestamp,
) -> Result<Option<Duration>> {
    let Some(reach) = scheduling::reach(volume) else { return Ok(None) };
    let mut shortest = Some(Duration::MAX);
    let is_up_and_in_reach = |node: &Node| {
        if scheduling::selects(Some(reach), node) {
            shortest = shortest.min(down_for(node, now));
        }
        shortest.is_none()
    };
    cluster.find(ListParams::default(), is_up_and_in_reach).await?;
    Ok(shortest)
}

/// What only Events tell of a pod that is late: why its claim gets no volume, or why its node cannot start it.
pub async fn last_warning(
    namespace: Namespace<'_>,
    pod: &Pod,
    claim: Option<&PersistentVolumeClaim>,
    now: Timestamp,
) -> Option<String> {
    let is_late = pod::phase(pod) == "Pending"
        && age(pod.metadata.creation_timestamp.as_ref(), now) > Some(USUAL_START);
    let uid = match claim.filter(|claim| pvc::volume(claim).is_none()) {
        _ if !is_late => None,
        Some(claim)
            if pod::unscheduled(pod).is_some()
                || claim.annotations().contains_key(SELECTED_NODE) =>
        {
            claim.uid()
        }
        _ => pod.uid().filter(|_| pod::node(pod).is_some() && pod::problem(pod).is_none()),
    }?;
    let selection = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
    // Nothing is decided on this, so nothing waits for it.
    let events = namespace.list::<Event>(&selection).await.ok()?;
    let last = events.into_iter().max_by_key(|event| event.last_timestamp.clone())?;
    Some(format!("{}: {:.400}", last.reason?, last.message?.trim()))
}

pub async fn relocations(
    install: &Install,
    namespace: Namespace<'_>,
    observed: &Observed<'_>,
) -> BTreeMap<Ordinal, (Relocation, Option<String>)> {
    let (view, mut found) = (observed.view(None), BTreeMap::new());
    // A staging database is about to give its volumes to other pods.
    for (replica, home) in
        view.crowded().into_iter().filter(|_| observed.database.prepares.is_none())
    {
        let outcome = match search(
            install,
            namespace.cluster(),
            observed,
            &view,
            replica.ordinal,
            home,
        )
        .await
        {
            Ok((relocation, offer)) => (relocation, Some(offer)),
            Err(why) => (Relocation::Impossible(format!("{why:#}")), None),
        };
        found.insert(replica.ordinal, outcome);
    }
    found
}

impl Observed<'_> {
    /// A fingerprint of what the spec asks of the pods and their volumes.
    pub fn placement_revision(&self) -> String {
        let class = &self.database.spec.common.storage.volume.class_name;
        fingerprint(json!([self.pod_revision(&self.version.image), class]).to_string())
    }
}

/// The error is why the replica on `home` has to stay.
async fn search(
    install: &Install,
    cluster: Namespace<'_>,
    observed: &Observed<'_>,
    view: &DatabaseView<'_>,
    ordinal: Ordinal,
    home: &str,
) -> Result<(Relocation, String)> {
    let (pod, claim) = observed
        .own
        .pods
        .get(&ordinal)
        .zip(observed.own.claims.get(&ordinal))
        .context("its claim is gone")?;
    ensure!(
        !install.settings.is_confined(),
        "the operator may not look for a free node: if there is one, delete its claim"
    );
    ensure!(!scheduling::needs_company(pod), "spec.podTemplate requires it to be near other pods");
    let volume = volume_of(cluster, claim).await?.context("its volume is gone")?;
    let (probation, mut nodes, mut has_newcomer) =
        (observed.database.spec.rebuild_after.min(PROBATION), Vec::new(), false);
    let note = |node: &Node| {
        let is_better = view.count_on(&node.name_any()) + 1 < view.count_on(home)
            && scheduling::admits(node, pod);
        match up_for(node, observed.now).filter(|_| is_better) {
            Some(time) if time >= probation => {
                nodes.push((scheduling::selects(scheduling::reach(&volume), node), outline(node)))
            }
            Some(_) => has_newcomer = true,
            None => {}
        }
        false
    };
    let pool = pod.spec.as_ref().and_then(|spec| spec.node_selector.clone()).unwrap_or_default();
    cluster.find(ListParams::default().labels(&objects::selector(&pool)), note).await?;
    let offer = fingerprint(String::from_iter(nodes.iter().map(|(_, node)| node.name_any() + " ")));

    nodes.sort_by_key(|(is_in_reach, _)| !is_in_reach);
    for (is_in_reach, node) in nodes.iter().take(NODES_TRIED) {
        let name = node.name_any();
        let running = format!("spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed");
        if !scheduling::fits(
            node,
            &cluster.list(&ListParams::default().fields(&running)).await?,
            pod,
        ) {
            continue;
        }
        ensure!(
            *is_in_reach || volume.annotations().contains_key(PROVISIONED_BY),
            "its volume was made by hand: make one on a free node, such as {name}, and delete its claim"
        );
        ensure!(
            spread::is_worth_trying(
                spread::fruitless(view, &observed.placement_revision()),
                &offer
            ),
            "the scheduler has put a replica back: see that spec.podTemplate and the storage class allow another node, and delete its claim"
        );
        return Ok((if *is_in_reach { Relocation::Pod } else { Relocation::Volume }, offer));
    }
    ensure!(!has_newcomer, "a free node has yet to be up for {}s", probation.as_secs());
    ensure!(!nodes.is_empty(), "no node with fewer is up and allowed for its pod");
    bail!("no node with fewer has room for its pod")
}

/// A node's name and room. All of a large cluster's nodes in full would take much memory.
fn outline(node: &Node) -> Node {
    let status = NodeStatus {
        allocatable: node.status.as_ref().and_then(|status| status.allocatable.clone()),
        ..NodeStatus::default()
    };
    Node {
        metadata: ObjectMeta { name: node.metadata.name.clone(), ..ObjectMeta::default() },
        spec: None,
        status: Some(status),
    }
}
