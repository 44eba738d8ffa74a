//! Finding a snapshot controller that is not Holdfast's.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::Value;

use super::workload::NAME;
use crate::Context;
use crate::kube_api::resource;
use crate::objects;

const LEASE: &str = "metadata.name=snapshot-controller-leader";
const LEASE_LIFE: Duration = Duration::from_secs(300);
/// On what a managed control plane installs, whose controller runs out of sight.
const ADDON: &str = "addonmanager.kubernetes.io/mode";

pub struct Foreign {
    pub what: String,
    /// As far as can be seen.
    pub runs: bool,
    /// More speaks for it than a name, which anyone can give a workload.
    pub is_certain: bool,
}

pub async fn find(context: &Context, crds: &[Option<DynamicObject>]) -> Result<Option<Foreign>> {
    let cluster = context.cluster.namespace("");
    let is_here = |object: &DynamicObject| {
        object.namespace().as_deref() == Some(context.snapshot_namespace())
    };
    let name = |object: &DynamicObject| {
        format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
    };
    let leases = cluster.list(&resource::<Lease>(), &ListParams::default().fields(LEASE)).await?;
    let is_held = |lease: &&DynamicObject| {
        objects::age(&lease.data["spec"]["renewTime"]).is_some_and(|age| age < LEASE_LIFE)
    };
    let holder = leases.iter().filter(|lease| !is_here(lease)).find(is_held);
    let addon = crds.iter().flatten().find(|crd| crd.labels().contains_key(ADDON));
    let what = holder
        .map(|lease| format!("the holder of the Lease {}", name(lease)))
        .or(addon.map(|crd| format!("the add-on that installed {}", crd.name_any())));
    if let Some(what) = what {
        return Ok(Some(Foreign { what, runs: true, is_certain: true }));
    }
    for kind in [resource::<Deployment>(), resource::<StatefulSet>()] {
        let is_controller = |workload: &DynamicObject| {
            let containers = workload.data["spec"]["template"]["spec"]["containers"].as_array();
            !(is_here(workload) && workload.name_any() == NAME)
                && containers.into_iter().flatten().any(runs_controller)
        };
        if let Some(found) = cluster.find(&kind, is_controller).await? {
            let runs = found.data["status"]["readyReplicas"].as_u64() > Some(0);
            return Ok(Some(Foreign {
                what: format!("the {} {}", kind.kind, name(&found)),
                runs,
                is_certain: false,
            }));
        }
    }
    Ok(None)
}

/// By its image's name, or its own where that is only a digest in a release's repository.
fn runs_controller(container: &Value) -> bool {
    let image = container["image"].as_str().unwrap_or_default();
    let repository = image.rsplit('/').next().and_then(|last| last.split([':', '@']).next());
    [repository, container["name"].as_str()]
        .into_iter()
        .flatten()
        .any(|name| name.ends_with("snapshot-controller"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_controller_is_told_from_its_operator_and_from_a_drivers_sidecar() {
        for (name, image, expected) in [
            ("c", "registry.k8s.io/sig-storage/snapshot-controller:v6.3.0", true),
            ("c", "mirror:5000/mirrored-sig-storage-snapshot-controller@sha256:a", true),
            ("snapshot-controller", "quay.io/release/payload@sha256:a", true),
            ("operator", "quay.io/csi-snapshot-controller-operator:4", false),
            ("csi-snapshotter", "registry.k8s.io/sig-storage/csi-snapshotter:v8", false),
        ] {
            assert_eq!(
                super::runs_controller(&json!({"name": name, "image": image})),
                expected,
                "{image}"
            );
        }
    }
}
