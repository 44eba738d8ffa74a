//! Switching a database from one set of volumes to another.

use anyhow::Result;
use holdfast_api::names::{Names, key};
use holdfast_api::protocol::record::{Record, Switch};
use holdfast_api::protocol::volumes::{Kept, VolumeSet};
use holdfast_api::{Restore, fingerprint};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::Target;
use crate::database::observe::by_ordinal;
use crate::kube_api::{Namespace, resource};

/// The set that the Restore named in `spec.undo` replaced, or why there is no way back to it.
pub(super) async fn undone(
    namespace: Namespace<'_>,
    restore: &Restore,
    target: &Target,
) -> Result<Result<Kept, String>> {
    let (undone, sets) = (restore.spec.undo.clone().unwrap_or_default(), &target.record_map.kept);
    // A name may have been used twice.
    let named = sets.iter().filter(|kept| kept.replaced_by == undone);
    let Some(kept) = named.max_by_key(|kept| kept.record.generation) else {
        let others: Vec<_> = sets.iter().map(|kept| kept.replaced_by.as_str()).collect();
        let others = if others.is_empty() { "none".into() } else { others.join(", ") };
        return Ok(Err(format!(
            "no volumes are kept from before the Restore {undone} (those that can be undone: {others})"
        )));
    };
    let present = claims(namespace, restore, target, kept.volumes).await?;
    Ok(match kept.claims.iter().find(|claim| !present.contains(claim)) {
        Some((name, _)) => Err(format!(
            "the claim {name} has been deleted: restore to a time before {undone} instead"
        )),
        None => Ok(kept.clone()),
    })
}

/// Whether every volume that `record` counts on is still there.
pub(super) async fn is_whole(
    namespace: Namespace<'_>,
    restore: &Restore,
    target: &Target,
    volumes: VolumeSet,
    record: &Record,
) -> Result<bool> {
    let (present, names) =
        (claims(namespace, restore, target, volumes).await?, Names(&restore.spec.target.name));
    let mut members = record.voters().chain([record.primary]);
    Ok(members
        .all(|member| present.iter().any(|(name, _)| *name == names.instance(member.ordinal))))
}

/// One write sets the present volumes aside and puts `record` in force.
pub(super) async fn commit(
    namespace: Namespace<'_>,
    restore: &Restore,
    target: &Target,
    volumes: VolumeSet,
    record: Record,
) -> Result<()> {
    let uid = restore.uid().unwrap_or_default();
    let kept = Kept {
        volumes: target.volumes,
        record: target.record.clone(),
        claims: claims(namespace, restore, target, target.volumes).await?,
        replaced_by: restore.name_any(),
    };
    let record = Record {
        // Above both, so that no write of an agent of the old volumes can succeed.
        generation: record.generation.max(target.record.generation).saturating_add(1),
        switch: Some(Switch {
            lineage: format!("{:.12}", fingerprint(&uid)),
            parents: [&target.record, &record].map(|one| one.archive_lineage().to_owned()).into(),
            unused_archive: None,
        }),
        ..record
    };
    let is_undone_etcd = restore.spec.undo.is_some() && record.cluster.is_some();
    let record = if is_undone_etcd { holdfast_plan::raft::after_undo(record) } else { record };
    let data = json!({
        key::RECORD: serde_json::to_string(&record)?,
        key::GENERATION: record.generation.to_string(),
        key::VOLUMES: serde_json::to_string(&volumes)?,
        key::kept(volumes.first): null,
        key::kept(kept.volumes.first): serde_json::to_string(&kept)?,
        key::REQUEST: null,
        key::CREATED_FOR: target.object.uid(),
        key::SWITCHED_BY: uid,
    });
    let unless_changed = json!({"resourceVersion": target.map.resource_version()});
    namespace.merge(&target.map, json!({"metadata": unless_changed, "data": data})).await.map(drop)
}

/// The names and the UIDs of a set's claims.
async fn claims(
    namespace: Namespace<'_>,
    restore: &Restore,
    target: &Target,
    volumes: VolumeSet,
) -> Result<Vec<(String, String)>> {
    let names = Names(&restore.spec.target.name);
    let mut claims =
        by_ordinal(namespace, &target.owner, names, resource::<PersistentVolumeClaim>()).await?;
    claims.retain(|ordinal, claim| {
        volumes.contains(*ordinal) && claim.metadata.deletion_timestamp.is_none()
    });
    Ok(claims.values().map(|claim| (claim.name_any(), claim.uid().unwrap_or_default())).collect())
}
