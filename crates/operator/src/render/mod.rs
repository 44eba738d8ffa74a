//! The parts that the objects of several controllers are made of.

pub mod pod;
pub mod pvc;
pub mod rights;
pub mod server_pod;
pub mod template;

use k8s_openapi::api::apps::v1::DeploymentSpec;
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec, ServicePort};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;

use crate::objects::Labels;

pub fn matching(labels: &Labels) -> LabelSelector {
    LabelSelector { match_labels: Some(labels.clone()), match_expressions: None }
}

pub fn service_port(name: &str, port: u16) -> ServicePort {
    ServicePort { name: Some(name.into()), port: port.into(), ..ServicePort::default() }
}

/// Lets one of the pods with these labels be evicted at a time, and any that is not ready.
pub fn budget(metadata: ObjectMeta, pods: &Labels) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        selector: Some(matching(pods)),
        max_unavailable: Some(IntOrString::Int(1)),
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        min_available: None,
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}

/// It selects its pods by all the labels in `pods`.
pub fn deployment_spec(replicas: i32, pods: &Labels, spec: PodSpec) -> DeploymentSpec {
    let metadata = ObjectMeta { labels: Some(pods.clone()), ..ObjectMeta::default() };
    DeploymentSpec {
        replicas: Some(replicas),
        selector: matching(pods),
        template: PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) },
        ..DeploymentSpec::default()
    }
}
