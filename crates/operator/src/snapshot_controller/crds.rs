//! Installing the three snapshot CRDs, and leaving alone those that someone else keeps.

use anyhow::Result;
use futures::future::try_join_all;
use holdfast_api::csi;
use holdfast_plan::snapshot_controller::{self as plan, Age};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};

use crate::kube_api::{Namespace, Write};
use crate::objects::{Owner, ensure};

pub fn resource() -> ApiResource {
    crate::kube_api::resource::<CustomResourceDefinition>()
}

pub fn names() -> [String; 3] {
    csi::crds().map(|crd| crd["metadata"]["name"].as_str().unwrap_or_default().into())
}

pub async fn observe(cluster: Namespace<'_>) -> Result<Vec<Option<DynamicObject>>> {
    try_join_all(names().iter().map(async |name| cluster.get_in(&resource(), name).await)).await
}

/// Returns the names of those that are newer than Holdfast's.
pub fn keep(owner: &Owner, all: &[Option<DynamicObject>], writes: &mut Vec<Write>) -> Vec<String> {
    let mut newer = Vec::new();
    for ((name, mut own), live) in names().into_iter().zip(csi::crds()).zip(all) {
        match live.as_ref().map(|live| (live, plan::age(&live.data, &own))) {
            Some((_, Age::Newer)) => newer.push(name),
            Some((live, Age::Same)) if !owner.has(live) => {}
            known => {
                let stored =
                    known.map(|(live, _)| plan::stored_earlier(&live.data)).unwrap_or_default();
                own["spec"]["versions"]
                    .as_array_mut()
                    .into_iter()
                    .for_each(|versions| versions.extend(stored.clone()));
                let Ok(mut wanted) = serde_json::from_value::<DynamicObject>(own) else { continue };
                // With an owner it would be deleted with that, and take every snapshot along.
                wanted.labels_mut().extend(owner.labels.clone());
                writes.extend(ensure(live.as_ref(), wanted));
            }
        }
    }
    newer
}

pub fn is_established(crd: &DynamicObject) -> bool {
    let mut conditions = crd.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|one| one["type"] == "Established" && one["status"] == "True")
}

/// The first that cannot be used yet.
pub fn awaited(all: &[Option<DynamicObject>]) -> Option<String> {
    let is_usable =
        |live: &DynamicObject| is_established(live) && live.metadata.deletion_timestamp.is_none();
    names()
        .into_iter()
        .zip(all)
        .find(|(_, live)| !live.as_ref().is_some_and(is_usable))
        .map(|(name, _)| name)
}

/// The first whose objects may be stored in an earlier version.
pub fn unmigrated(all: &[Option<DynamicObject>]) -> Option<String> {
    all.iter()
        .flatten()
        .find(|live| !plan::stored_earlier(&live.data).is_empty())
        .map(ResourceExt::name_any)
}
