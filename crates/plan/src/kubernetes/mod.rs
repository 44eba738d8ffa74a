//! What Kubernetes' own objects say.

pub mod pod;
pub mod pvc;
pub mod quota;
pub mod scheduling;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition};
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// How long ago a time in an object was.
pub fn age(time: Option<&Time>, now: Timestamp) -> Option<Duration> {
    Some(now.duration_since(time?.0).try_into().unwrap_or_default())
}

pub fn is_deleted(object: &impl kube::Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

fn node_readiness(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|one| one.type_ == "Ready")
}

pub fn up_for(node: &Node, now: Timestamp) -> Option<Duration> {
    age(
        node_readiness(node).filter(|ready| ready.status == "True")?.last_transition_time.as_ref(),
        now,
    )
}

pub fn down_for(node: &Node, now: Timestamp) -> Option<Duration> {
    age(
        node_readiness(node).filter(|ready| ready.status != "True")?.last_transition_time.as_ref(),
        now,
    )
}

pub fn deployment_condition<'a>(
    deployment: &'a Deployment,
    name: &str,
) -> Option<&'a DeploymentCondition> {
    deployment.status.as_ref()?.conditions.as_ref()?.iter().find(|one| one.type_ == name)
}

/// It has the pods that its spec asks for, all ready, and no others.
pub fn is_rolled_out(deployment: &Deployment) -> bool {
    let (Some(spec), Some(status)) = (&deployment.spec, &deployment.status) else { return false };
    let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
    status.observed_generation == deployment.metadata.generation
        && counts.iter().all(|count| count.or(Some(0)) == spec.replicas)
}

/// What keeps a Deployment from making its `pods`, or one of those from running.
pub fn deployment_problem(deployment: &Deployment, pods: &[Pod]) -> Option<String> {
    let refusal =
        deployment_condition(deployment, "ReplicaFailure").and_then(|one| one.message.clone());
    refusal.or_else(|| pods.iter().filter(|pod| !is_deleted(*pod)).find_map(pod::problem))
}
