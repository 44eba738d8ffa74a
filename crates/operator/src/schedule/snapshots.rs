//! Removing a schedule's expired volume snapshots.

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::condition::Verdict;
use holdfast_api::database::{DatabaseStatus, DeletionPolicy};
use holdfast_plan::retention::snapshots::{self as plan, Snapshot};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use kube::api::ListParams;

use super::{Schedule, retention};
use crate::kube_api::{erase, resource};
use crate::snapshots;

/// Returns the verdict on Pruned.
pub(super) async fn prune(schedule: &Schedule<'_>, database: &DatabaseStatus) -> Result<Verdict> {
    if let Some(obstacle) = retention::obstacle(schedule).await? {
        return Ok(obstacle);
    }
    let (namespace, target) = (schedule.namespace, &schedule.spec.target);
    let lineage = match target.kind.database() {
        Some(_) => database.lineage.clone(),
        None => namespace
            .get(&target.kind.resource(), &target.name)
            .await?
            .and_then(|claim| claim.uid()),
    };
    let mut taken = snapshots::scheduled(namespace, target).await?;
    taken.retain(|(live, _)| live.schedule() == schedule.name);
    // Snapshots of an empty successor must never push out those of the real data.
    let (all, earlier): (Vec<_>, Vec<_>) =
        taken.into_iter().partition(|(_, note)| Some(note.lineage()) == lineage.as_deref());
    let awaited = awaited(schedule).await?;
    let backup_of = |name: &str| schedule.backups.iter().find(|backup| backup.name_any() == name);
    let is_open = |backup: &Backup| {
        backup.awaits_drill()
            || !backup.status.as_ref().is_some_and(|status| status.phase.is_finished())
    };
    let is_doubtful = |backup: &Backup| {
        is_open(backup)
            || backup.failed_its_drill()
            || backup.spec.deletion_policy == DeletionPolicy::Delete
    };
    let known = all.iter().map(|(live, note)| {
        let name = live.object.name_any();
        let backup = backup_of(&name);
        Snapshot {
            name: name.clone(),
            finished_at: note.finished_at,
            good: live.is_usable() && !backup.is_some_and(is_doubtful),
            pinned: backup.is_some_and(is_open) || awaited.contains(&name),
        }
    });
    let known: Vec<_> = known.collect();
    let expired =
        plan::expired(&known, &retention::policy(&schedule.spec).unwrap_or_default(), schedule.now);
    for (live, _) in all.iter().filter(|(live, _)| expired.contains(&&*live.object.name_any())) {
        // In this order, no Backup stands for a snapshot that is gone.
        if let Some(backup) = backup_of(&live.object.name_any()) {
            namespace.delete(&erase(backup)?, false).await?;
        }
        namespace.delete(&live.object, false).await?;
    }
    let mut message = format!("{} snapshots are kept", all.len() - expired.len());
    if !earlier.is_empty() {
        message += &format!(
            ". {} more are of earlier data of this name, and stay until you delete them",
            earlier.len()
        );
    }
    Ok(Verdict::yes("Pruned", message))
}

/// The names of the snapshots that a volume has yet to be made from.
async fn awaited(schedule: &Schedule<'_>) -> Result<Vec<String>> {
    let (namespace, every) = (schedule.namespace, ListParams::default());
    let claims = namespace.list(&resource::<PersistentVolumeClaim>(), &every).await?;
    let databases = match schedule.spec.target.kind.database() {
        Some(kind) => namespace.list(&kind.resource(), &every).await?,
        None => Vec::new(),
    };
    let unbound = claims.iter().filter(|claim| claim.data["status"]["phase"] == "Pending");
    let empty = databases.iter().filter(|database| database.data["status"]["lineage"].is_null());
    let sources = unbound.map(|claim| &claim.data["spec"]["dataSource"]["name"]);
    let sources = sources.chain(empty.map(|database| &database.data["spec"]["restore"]["backup"]));
    Ok(sources.filter_map(|name| name.as_str().map(str::to_owned)).collect())
}
