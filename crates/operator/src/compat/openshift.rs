//! What OpenShift tells the snapshot operator, and what it is told in return.

use holdfast_api::condition::{self, AVAILABLE, Condition, PROGRESSING};
use holdfast_compat::OlderKind;
use holdfast_compat::status::conditions_in;
use kube::api::{ApiResource, DynamicObject};
use kube::core::GroupVersionKind;
use serde_json::{Value, json};

use crate::Install;
use crate::kube_api::Write;

const KIND: OlderKind = OlderKind::CSISnapshotController;

pub fn cluster_operators() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("config.openshift.io", "v1", "ClusterOperator"))
}

pub struct Release {
    pub image: Option<String>,
    controller_version: Option<String>,
    operator_version: Option<String>,
}

impl Release {
    pub fn from_environment() -> Self {
        let variable = |name| {
            Some(std::env::var(name).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
        };
        Release {
            image: variable("OPERAND_IMAGE").or_else(|| variable("IMAGE")),
            controller_version: variable("OPERAND_IMAGE_VERSION"),
            operator_version: variable("OPERATOR_IMAGE_VERSION"),
        }
    }

    /// An upgrade counts as done once this changes, so it stays as `before` until every pod is new.
    pub fn version_of(&self, native: Option<&Value>, before: &Value) -> Value {
        let is_rolled_out = |native: &&Value| {
            let conditions = conditions_in(&native["status"]);
            native["status"]["observedGeneration"] == native["metadata"]["generation"]
                && condition::is_true(&conditions, AVAILABLE)
                && !condition::is_true(&conditions, PROGRESSING)
        };
        let version = match native.filter(is_rolled_out) {
            Some(native) => {
                self.operator_version.as_deref().or(native["status"]["version"].as_str())
            }
            None => before["version"].as_str(),
        };
        json!(version.unwrap_or_default())
    }
}

/// Writes to the ClusterOperator what the `status` of the CSISnapshotController says.
pub fn report(
    install: &Install,
    live: &DynamicObject,
    release: &Release,
    status: &Value,
) -> Option<Write> {
    let renamed = |one: Condition| {
        Some(Condition { type_: one.type_.strip_prefix(KIND.name())?.into(), ..one })
    };
    let (version, mut versions) =
        (status["version"].as_str().unwrap_or_default(), live.data["status"]["versions"].clone());
    if !version.is_empty()
        && release.operator_version.as_ref().is_none_or(|wanted| wanted == version)
    {
        let controller = release.controller_version.as_deref().unwrap_or(version);
        versions = json!([{"name": "operator", "version": version}, {"name": "csi-snapshot-controller", "version": controller}]);
    }
    let own = KIND.resource();
    let reported = json!({
        "conditions": Vec::from_iter(conditions_in(status).into_iter().filter_map(renamed)),
        "versions": versions.as_array().cloned().unwrap_or_default(),
        "relatedObjects": [
            {"group": "", "resource": "namespaces", "name": install.snapshot_namespace()},
            {"group": own.group, "resource": own.plural, "name": "cluster"},
        ],
    });
    (live.data["status"] != reported).then(|| Write::foreign_status(live, reported, None))
}
