//! Removing a schedule's expired volume snapshots.

use holdfast_api::Backup;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::label;
use holdfast_plan::kubernetes::{is_deleted, pvc};
use holdfast_plan::retention::snapshots::{Snapshot, expired};
use holdfast_plan::snapshot::is_usable;
use kube::ResourceExt;

use super::observe::Surroundings;
use super::plan::Plan;
use super::retention::{self, Pruning};
use crate::kube_api::Write;

pub(super) fn prune(plan @ Plan { observed, .. }: &Plan, around: &Surroundings) -> Pruning {
    if let Some(obstacle) = retention::obstacle(plan, around) {
        return Pruning { verdict: Some(obstacle), ..Pruning::default() };
    }
    let lineage =
        observed.claim.as_ref().map_or(observed.lineage(), |claim| claim.metadata.uid.as_deref());
    let taken = around.snapshots.iter().filter(|(live, _)| {
        live.labels().get(label::SCHEDULE) == observed.schedule.metadata.name.as_ref()
    });
    // Snapshots of an empty successor must never push out those of the real data.
    let (all, earlier): (Vec<_>, Vec<_>) =
        taken.partition(|(_, note)| Some(note.lineage()) == lineage);
    let backup_of =
        |name: &str| plan.backups.iter().copied().find(|backup| backup.name_any() == name);
    let is_open = |backup: &Backup| backup.awaits_drill() || !backup.phase().is_finished();
    let is_doubtful = |backup: &Backup| {
        is_open(backup)
            || backup.failed_its_drill()
            || backup.spec.deletion_policy == DeletionPolicy::Delete
    };
    let known = Vec::from_iter(all.iter().map(|(live, note)| {
        let name = live.name_any();
        let backup = backup_of(&name);
        Snapshot {
            finished_at: note.finished_at,
            good: is_usable(live) && !backup.is_some_and(is_doubtful),
            pinned: backup.is_some_and(is_open) || is_awaited(around, &name),
            name,
        }
    }));
    let (expired, mut writes) = (
        expired(&known, &retention::policy(plan.spec).unwrap_or_default(), observed.now),
        Vec::new(),
    );
    for (live, _) in
        all.iter().filter(|(live, _)| expired.contains(&&*live.name_any()) && !is_deleted(live))
    {
        // In this order, no Backup stands for a snapshot that is gone.
        writes.extend(
            backup_of(&live.name_any()).map(Write::delete).into_iter().chain([Write::delete(live)]),
        );
    }
    let mut message = format!("{} snapshots are kept", all.len() - expired.len());
    if !earlier.is_empty() {
        message += &format!(
            ". {} more are of earlier data of this name, and stay until you delete them",
            earlier.len()
        );
    }
    Pruning { writes, seen: None, verdict: Some(Verdict::yes(Reason::Pruned, message)) }
}

/// Whether a volume has yet to be made from the snapshot `name`.
fn is_awaited(Surroundings { claims, databases, .. }: &Surroundings, name: &str) -> bool {
    let unbound =
        claims.iter().filter(|claim| pvc::phase(claim) == "Pending").filter_map(pvc::source);
    let empty = databases.iter().filter(|database| database.status.lineage.is_none());
    unbound
        .chain(
            empty.filter_map(|database| database.spec.restore.as_ref()?.choice.backup.as_deref()),
        )
        .any(|source| source == name)
}
