//! The kind SnapshotController: the CRDs and the controller that volume snapshots need.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

pub const DEFAULT_IMAGE: &str = "registry.k8s.io/sig-storage/snapshot-controller:v8.6.0";

/// Whether to run the controller, and how.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "SnapshotController",
    category = "holdfast",
    status = "ControllerStatus",
    doc = "Installs the volume snapshot CRDs, and runs the upstream snapshot controller.",
    validation = Rule::new("self.metadata.name == 'cluster'")
        .message("a cluster has one snapshot controller: set metadata.name to cluster"),
    printcolumn = r#"{"name":"Available","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].status"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].reason"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotControllerSpec {
    /// Managed: install both, and keep them so. Unmanaged: change nothing. Removed: take the
    /// controller away, and keep the CRDs and every snapshot.
    #[serde(default)]
    pub management_state: ManagementState,
    /// The controller's image. Default: the upstream release that the CRDs are of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": r"self.matches(r'^[A-Za-z0-9][-A-Za-z0-9._/:@]*$')",
        "message": "must be an image's name, such as registry.example.com/snapshot-controller:v8.6.0",
    }]))]
    pub image: Option<String>,
    /// How much the controller logs: Normal, Debug, Trace or TraceAll.
    #[serde(default)]
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ManagementState {
    #[default]
    Managed,
    Unmanaged,
    Removed,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub enum LogLevel {
    #[default]
    Normal,
    Debug,
    Trace,
    TraceAll,
}

impl LogLevel {
    pub fn verbosity(self) -> u8 {
        match self {
            LogLevel::Normal => 2,
            LogLevel::Debug => 4,
            LogLevel::Trace => 6,
            LogLevel::TraceAll => 8,
        }
    }
}

/// Whether the controller runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControllerStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Available: a controller runs. Progressing: a change is being rolled out. Degraded: something
    /// needs attention. Upgradeable: nothing stands in the way of a later release.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How many of the controller's pods are ready.
    #[serde(default)]
    pub ready_replicas: u32,
    /// The tag, or else the digest, of the last image that was rolled out to all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}
