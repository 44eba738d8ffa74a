//! The objects that run the upstream snapshot controller.

use holdfast_api::csi;
use holdfast_api::csi::controller::{DEFAULT_IMAGE, SnapshotControllerSpec};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::api::{ApiResource, DynamicObject};
use serde_json::{Value, json};

use crate::install::{binding, rule};
use crate::kube_api::resource;
use crate::objects::{self, OWN_USER, Owner};

pub const NAME: &str = "holdfast-snapshot-controller";
/// It exits if the CRDs are missing, and has no probe. They are in place before it starts.
const MIN_READY_SECONDS: u32 = 5;
const EVERYTHING: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];

pub fn resources() -> [ApiResource; 7] {
    [
        resource::<ServiceAccount>(),
        resource::<ClusterRole>(),
        resource::<ClusterRoleBinding>(),
        resource::<Role>(),
        resource::<RoleBinding>(),
        resource::<PodDisruptionBudget>(),
        resource::<Deployment>(),
    ]
}

pub fn cluster_rules() -> Vec<Value> {
    vec![
        rule("", &["persistentvolumes"], &["get", "list", "watch"]),
        rule("", &["persistentvolumeclaims"], &["get", "list", "watch", "update"]),
        rule("", &["events"], &["list", "watch", "create", "update", "patch"]),
        rule(csi::GROUP, &["volumesnapshotclasses"], &["get", "list", "watch"]),
        rule(csi::GROUP, &["volumesnapshots", "volumesnapshotcontents"], EVERYTHING),
        rule(
            csi::GROUP,
            &["volumesnapshots/status", "volumesnapshotcontents/status"],
            &["update", "patch"],
        ),
    ]
}

/// In its own namespace.
pub fn lease_rule() -> Value {
    rule("coordination.k8s.io", &["leases"], EVERYTHING)
}

/// In the order of [`resources`].
pub fn build(
    owner: &Owner,
    namespace: &str,
    spec: &SnapshotControllerSpec,
    replicas: u32,
) -> Vec<DynamicObject> {
    let selector = json!({"matchLabels": owner.labels});
    let bodies = [
        json!({}),
        json!({"rules": cluster_rules()}),
        binding("ClusterRole", NAME, NAME, namespace),
        json!({"rules": [lease_rule()]}),
        binding("Role", NAME, NAME, namespace),
        json!({"spec": {"selector": selector, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}}),
        json!({"spec": {
            "replicas": replicas,
            "minReadySeconds": MIN_READY_SECONDS,
            "selector": selector,
            // An image that does not start takes no working pod away.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {"metadata": {"labels": owner.labels}, "spec": pod(spec, &selector)},
        }}),
    ];
    resources()
        .iter()
        .zip(bodies)
        .map(|(resource, body)| owner.object(resource, NAME, body))
        .collect()
}

fn pod(spec: &SnapshotControllerSpec, siblings: &Value) -> Value {
    json!({
        "serviceAccountName": NAME,
        "securityContext": objects::pod_security(OWN_USER),
        "affinity": objects::apart(siblings, &["kubernetes.io/hostname"]),
        "containers": [{
            "name": "controller",
            "image": spec.image.as_deref().unwrap_or(DEFAULT_IMAGE),
            "imagePullPolicy": "IfNotPresent",
            "args": [
                format!("--v={}", spec.log_level.verbosity()),
                "--leader-election=true",
                // Its default differs between releases, and it needs CRDs of its own.
                "--feature-gates=CSIVolumeGroupSnapshot=false",
            ],
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": objects::container_security(),
        }],
    })
}
