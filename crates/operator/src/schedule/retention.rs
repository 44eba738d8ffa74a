//! Having what has expired removed, after each backup and each drill, and when the rules change.

use std::collections::BTreeMap;

use anyhow::Result;
use holdfast_api::backup::retention::{Policy, Pruned, Retention, Rules, Scope};
use holdfast_api::backup::schedule::{BackupScheduleSpec, ScheduleStatus};
use holdfast_api::backup::snapshot::Contents;
use holdfast_api::condition::{READY, Verdict};
use holdfast_api::database::{DatabaseStatus, DeletionPolicy};
use holdfast_api::names::label;
use holdfast_api::{Backup, BackupSchedule, Restore, fingerprint};
use holdfast_plan::retention::ABSENCE;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use super::Schedule;
use crate::kube_api::{erase, resource};
use crate::objects::{self, Owner};
use crate::pruning::{self, Job};
use crate::repository::Known;
use crate::snapshots;
use crate::task_pod::{self, Outcome};

/// Ends the fingerprint until a pod has dealt with the present state, so a lost one is made again.
pub(super) const UNFINISHED: &str = "?";

pub(super) fn policy(spec: &BackupScheduleSpec) -> Result<Policy, String> {
    spec.retention.as_ref().map_or(Ok(Policy::default()), Retention::policy)
}

/// Returns the verdict on Pruned, if there is a new one.
pub(super) async fn advance(
    schedule: &mut Schedule<'_>,
    database: &DatabaseStatus,
    repository: &Known,
) -> Result<Option<Verdict>> {
    let (namespace, target) = (schedule.namespace, &schedule.spec.target);
    let (owner, pod) = (
        Owner::new("BackupSchedule", schedule.object, label::SCHEDULE),
        format!("{}-retention", schedule.name),
    );
    let live = namespace.get(&resource::<Pod>(), &pod).await?;
    if let Some(conflict) = live.as_ref().and_then(|live| owner.conflict(live)) {
        return Ok(Some(Verdict::no("ApplyFailed", conflict)));
    }
    if let Some(obstacle) = obstacle(schedule).await? {
        schedule.status.seen.retention.clear();
        task_pod::dismiss(namespace, live.as_ref()).await?;
        return pruning::tell_primary(namespace, target, live.as_ref())
            .await
            .map(|()| Some(obstacle));
    }
    let finished =
        |backup: &&Backup| backup.status.as_ref().is_some_and(|status| status.phase.is_finished());
    let last = schedule.backups.iter().rfind(finished).map(ResourceExt::name_any);
    let (Some(last), Some(lineage)) = (last, database.lineage.as_deref()) else {
        return Ok(None);
    };

    let backups = pruning::backups_in(namespace, target, &repository.location.name).await?;
    let scope = Scope::Expired(rules(schedule, &backups).await?);
    let epoch = database.epoch.unwrap_or_default();
    let job =
        Job { pod: &pod, owner: &owner, target, repository, lineage, epoch, backups: &backups };
    let cause =
        fingerprint(json!([job.inputs(&scope), last, schedule.status.last_drill]).to_string());
    if live.is_none() && schedule.status.seen.retention == cause {
        return Ok(None);
    }
    let verdict = match job.advance(schedule.context, namespace, live.as_ref(), scope).await? {
        Outcome::Pending(problem) => {
            let seen = &mut schedule.status.seen.retention;
            let begun = if live.is_none() { &cause } else { seen.trim_end_matches(UNFINISHED) };
            *seen = format!("{begun}{UNFINISHED}");
            let stuck = format!("the pod {pod} is to remove what has expired{problem}");
            return Ok((!problem.is_empty()).then(|| Verdict::no("Pruning", stuck)));
        }
        Outcome::Failed(why) => {
            Verdict::no("Failed", format!("{why}. It is tried again after the next backup"))
        }
        Outcome::Succeeded(answer) => {
            let adoptions = backups.iter().filter(|backup| backup.is_adoption());
            let Pruned { backups, leftovers, chunks, gone } = serde_json::from_str(&answer)?;
            for backup in schedule.backups.iter().chain(adoptions) {
                let id = backup.status.as_ref().and_then(|status| status.backup_id.as_ref());
                if id.is_some_and(|id| gone.contains(id)) {
                    namespace.delete(&erase(backup)?, false).await?;
                }
            }
            Verdict::yes(
                "Pruned",
                format!(
                    "last removed: backups {backups}, unfinished backups {leftovers}, chunks of log {chunks}"
                ),
            )
        }
    };
    if schedule.status.seen.retention.strip_suffix(UNFINISHED) == Some(&cause) {
        schedule.status.seen.retention = cause;
    }
    task_pod::dismiss(namespace, live.as_ref()).await.map(|()| Some(verdict))
}

fn failed_drill(status: &ScheduleStatus) -> Option<&str> {
    status.last_drill.as_ref().filter(|drill| !drill.passed).map(|drill| drill.backup.as_str())
}

pub(super) async fn obstacle(schedule: &Schedule<'_>) -> Result<Option<Verdict>> {
    if let Some(backup) = failed_drill(&schedule.status) {
        return Ok(Some(Verdict::no(
            "DrillFailed",
            format!("{backup} failed its drill, so nothing expires until one passes"),
        )));
    }
    let Some(kind) = schedule.spec.target.kind.database() else { return Ok(None) };
    let is_restoring = |database: &DynamicObject| {
        !database.data["spec"]["restore"].is_null()
            && ["Surveying", "Creating"]
                .map(Some)
                .contains(&objects::condition(database, READY)["reason"].as_str())
    };
    let databases = schedule.namespace.list(&kind.resource(), &ListParams::default()).await?;
    if let Some(copy) = databases.iter().find(|database| is_restoring(database)) {
        return Ok(Some(Verdict::no(
            "WaitingForRestore",
            format!("nothing expires while {} is being restored", copy.name_any()),
        )));
    }
    let restores =
        schedule.namespace.list_as::<Restore>(&pruning::of_target(&schedule.spec.target)).await?;
    let unfinished = restores
        .iter()
        .find(|one| !one.status.as_ref().is_some_and(|status| status.phase.is_finished()));
    Ok(unfinished.map(|one| {
        Verdict::no(
            "WaitingForRestore",
            format!("nothing expires while the Restore {} runs", one.name_any()),
        )
    }))
}

fn policies_for<'a>(
    spec: &BackupScheduleSpec,
    rules: &'a mut Rules,
) -> &'a mut BTreeMap<String, Policy> {
    if spec.manner.is_logical() { &mut rules.dump_policies } else { &mut rules.policies }
}

/// The log serves all of a database's schedules, so the rules are those of all together.
async fn rules(schedule: &Schedule<'_>, backups: &[Backup]) -> Result<Rules> {
    let (target, mut rules) =
        (&schedule.spec.target, Rules { now: schedule.now, ..Rules::default() });
    let mut taking_snapshots = Vec::new();
    for other in schedule.namespace.list_as::<BackupSchedule>(&pruning::of_target(target)).await? {
        let (name, status) = (other.name_any(), other.status.unwrap_or_default());
        if other.spec.target.is(target) && other.spec.manner.is_snapshot() {
            taking_snapshots.push(name);
        } else if other.spec.target.is(target) && status.repository == schedule.status.repository {
            let policy = policy(&other.spec).ok().filter(|_| failed_drill(&status).is_none());
            policies_for(&other.spec, &mut rules).insert(name, policy.unwrap_or_default());
        }
    }
    let own = policy(&schedule.spec).unwrap_or_default();
    policies_for(&schedule.spec, &mut rules).insert(schedule.name.into(), own);
    for (snapshot, note) in snapshots::scheduled(schedule.namespace, target).await? {
        let counts = taking_snapshots.iter().any(|name| name == snapshot.schedule())
            || schedule.now.duration_since(note.finished_at) < ABSENCE;
        if let Some(Contents { extent, .. }) = note.database.filter(|_| counts) {
            let needed = rules.snapshots_need.entry(extent.lineage).or_insert(u64::MAX);
            *needed = extent.log_start.min(*needed);
        }
    }

    for backup in backups {
        let Some(id) = backup.status.as_ref().and_then(|status| status.backup_id.clone()) else {
            continue;
        };
        let is_by_hand = !backup.labels().contains_key(label::SCHEDULE) && !backup.is_adoption();
        let is_wanted = backup.awaits_drill() || is_by_hand;
        if is_wanted && backup.metadata.deletion_timestamp.is_none() {
            rules.pinned.insert(id.clone());
        }
        rules.awaiting_drill.extend(backup.awaits_drill().then(|| id.clone()));
        if backup.awaits_drill()
            || backup.failed_its_drill()
            || backup.spec.deletion_policy == DeletionPolicy::Delete
        {
            rules.doubtful.insert(id);
        }
    }
    Ok(rules)
}
