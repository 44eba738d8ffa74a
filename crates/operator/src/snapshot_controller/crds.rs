//! Installing the three snapshot CRDs, and leaving alone those that someone else keeps.

use anyhow::Result;
use futures::future::try_join_all;
use holdfast_api::csi;
use holdfast_plan::snapshot_controller::{self as plan, Age};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};

use crate::kube_api::{Namespace, erase};
use crate::objects::{self, Owner};

pub fn resource() -> ApiResource {
    crate::kube_api::resource::<CustomResourceDefinition>()
}

pub fn names() -> [String; 3] {
    csi::crds().map(|crd| crd["metadata"]["name"].as_str().unwrap_or_default().into())
}

pub async fn observe(cluster: Namespace<'_>) -> Result<Vec<Option<DynamicObject>>> {
    try_join_all(names().iter().map(async |name| cluster.get(&resource(), name).await)).await
}

/// Returns the names of those that are newer than Holdfast's.
pub async fn ensure(
    cluster: Namespace<'_>,
    owner: &Owner,
    all: &mut [Option<DynamicObject>],
) -> Result<Vec<String>> {
    let mut newer = Vec::new();
    for (mut own, live) in csi::crds().into_iter().zip(all) {
        let is_ours = live.as_ref().is_some_and(|live| owner.conflict(live).is_none());
        match live.as_ref().map(|live| (live, plan::age(&live.data, &own))) {
            Some((live, Age::Newer)) => newer.push(live.name_any()),
            Some((_, Age::Same)) if !is_ours => {}
            known => {
                let stored = known.map(|(live, _)| plan::stored_earlier(&live.data));
                objects::append(&mut own["spec"]["versions"], stored.unwrap_or_default());
                // With an owner it would be deleted with that, and take every snapshot along.
                let mut wanted = erase(&own)?;
                wanted.labels_mut().extend(owner.labels.clone());
                *live = Some(objects::ensure(cluster, live.as_ref(), wanted).await?);
            }
        }
    }
    Ok(newer)
}

/// The first that cannot be used yet.
pub fn awaited(all: &[Option<DynamicObject>]) -> Option<String> {
    let is_usable = |live: &DynamicObject| {
        objects::condition(live, "Established")["status"] == "True"
            && live.metadata.deletion_timestamp.is_none()
    };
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
