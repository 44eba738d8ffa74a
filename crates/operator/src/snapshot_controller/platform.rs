//! Finding a snapshot controller that is not Holdfast's.

use std::time::Duration;

use anyhow::Result;
use holdfast_plan::kubernetes::age;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Container, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams, ObjectMeta};

use super::workload::NAME;
use crate::kube_api::Namespace;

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

/// `home` is where Holdfast's runs.
pub async fn find(
    home: Namespace<'_>,
    crds: &[Option<DynamicObject>],
    now: Timestamp,
) -> Result<Option<Foreign>> {
    let cluster = home.cluster();
    let is_here = |object: &ObjectMeta| object.namespace.as_deref() == Some(home.name);
    let name = |object: &ObjectMeta| {
        [&object.namespace, &object.name].map(|part| part.clone().unwrap_or_default()).join("/")
    };
    let leases = cluster.list::<Lease>(&ListParams::default().fields(LEASE)).await?;
    let is_held = |lease: &&Lease| {
        let renewed = lease.spec.as_ref().and_then(|spec| Some(Time(spec.renew_time.as_ref()?.0)));
        age(renewed.as_ref(), now).is_some_and(|age| age < LEASE_LIFE)
    };
    let holder = leases.iter().filter(|lease| !is_here(&lease.metadata)).find(is_held);
    let addon = crds.iter().flatten().find(|crd| crd.labels().contains_key(ADDON));
    let what = holder
        .map(|lease| format!("the holder of the Lease {}", name(&lease.metadata)))
        .or(addon.map(|crd| format!("the add-on that installed {}", crd.name_any())));
    if let Some(what) = what {
        return Ok(Some(Foreign { what, runs: true, is_certain: true }));
    }
    let is_controller = |workload: &ObjectMeta, template: Option<&PodTemplateSpec>| {
        let mut containers = template
            .and_then(|template| template.spec.as_ref())
            .into_iter()
            .flat_map(|spec| &spec.containers);
        !(is_here(workload) && workload.name.as_deref() == Some(NAME))
            && containers.any(runs_controller)
    };
    let foreign = |kind: &str, workload: &ObjectMeta, ready: Option<i32>| Foreign {
        what: format!("the {kind} {}", name(workload)),
        runs: ready > Some(0),
        is_certain: false,
    };
    let is_it = |one: &Deployment| {
        is_controller(&one.metadata, one.spec.as_ref().map(|spec| &spec.template))
    };
    if let Some(found) = cluster.find(ListParams::default(), is_it).await? {
        return Ok(Some(foreign(
            "Deployment",
            &found.metadata,
            found.status.and_then(|status| status.ready_replicas),
        )));
    }
    let is_it = |one: &StatefulSet| {
        is_controller(&one.metadata, one.spec.as_ref().map(|spec| &spec.template))
    };
    let found = cluster.find(ListParams::default(), is_it).await?;
    Ok(found.map(|found| {
        foreign(
            "StatefulSet",
            &found.metadata,
            found.status.and_then(|status| status.ready_replicas),
        )
    }))
}

/// By its image's name, or its own where that is only a digest in a release's repository.
fn runs_controller(container: &Container) -> bool {
    let image = container.image.as_deref().unwrap_or_default();
    let repository = image.rsplit('/').next().and_then(|last| last.split([':', '@']).next());
    [repository, Some(&container.name)]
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
                super::runs_controller(
                    &serde_json::from_value(json!({"name": name, "image": image})).unwrap()
                ),
                expected,
                "{image}"
            );
        }
    }
}
