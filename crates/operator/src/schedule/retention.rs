//! Having what has expired removed, after each backup and each drill, and when the rules change.

use std::collections::BTreeMap;

use holdfast_api::backup::retention::{Policy, Pruned, Retention, Rules, Scope};
use holdfast_api::backup::schedule::{BackupScheduleSpec, ScheduleStatus};
use holdfast_api::backup::snapshot::Contents;
use holdfast_api::condition::{self, READY, Reason, Unready, Verdict};
use holdfast_api::database::{AnyDatabase, DeletionPolicy};
use holdfast_api::names::label;
use holdfast_api::{Backup, fingerprint};
use holdfast_plan::kubernetes::{is_deleted, pod};
use holdfast_plan::repository::Known;
use holdfast_plan::retention::ABSENCE;
use holdfast_plan::task_pod::{self as steps, dismissal};
use kube::ResourceExt;
use serde_json::json;

use super::observe::Surroundings;
use super::plan::Plan;
use crate::kube_api::Write;
use crate::objects::Owner;
use crate::pruning::{self, Job};
use crate::{Install, task_pod};

/// Ends the fingerprint until a pod has dealt with the present state, so a lost one is made again.
pub(super) const UNFINISHED: &str = "?";

#[derive(Default)]
pub(super) struct Pruning {
    pub writes: Vec<Write>,
    /// Once they are done: the fingerprint to remember, and the verdict on Pruned, if either is new.
    pub seen: Option<String>,
    pub verdict: Option<Verdict>,
}

pub(super) fn policy(spec: &BackupScheduleSpec) -> Result<Policy, String> {
    spec.retention.as_ref().map_or(Ok(Policy::default()), Retention::policy)
}

pub(super) fn advance(
    install: &Install,
    plan @ Plan { observed, status, .. }: &Plan,
    around: &Surroundings,
    repository: &Known,
) -> Pruning {
    let (target, seen) = (&plan.spec.target, &status.seen.retention);
    let (owner, name, live) = (
        Owner::new(&observed.schedule, label::SCHEDULE),
        observed.retention_pod(),
        around.pod.as_ref(),
    );
    if let Some(taken) = owner.name_taken(live.map(|pod| pod as _)) {
        return Pruning {
            verdict: Some(Verdict { reason: Reason::ApplyFailed, ..taken }),
            ..Pruning::default()
        };
    }
    let (told, dismissed) = (
        pruning::tell_primary(target, around.record.as_ref(), live),
        task_pod::write(dismissal(live, observed.now), live, |_| None),
    );
    if let Some(obstacle) = obstacle(plan, around) {
        return Pruning {
            writes: dismissed.into_iter().chain(told).collect(),
            seen: Some(String::new()),
            verdict: Some(obstacle),
        };
    }
    let last = plan
        .backups
        .iter()
        .rfind(|backup| backup.phase().is_finished())
        .map(|backup| backup.name_any());
    let (Some(last), Some(lineage)) = (last, observed.lineage()) else { return Pruning::default() };

    let scope = Scope::Expired(rules(plan, around));
    let inputs = repository.pruning_inputs(lineage, &scope);
    let cause = fingerprint(json!([inputs, last, status.last_drill]).to_string());
    if live.is_none() && *seen == cause {
        return Pruning::default();
    }
    let running =
        Verdict::no(Reason::Pruning, format!("the pod {name} is to remove what has expired"));
    let (action, outcome) = steps::advance(live, &inputs, running, observed.now);
    let (removals, verdict) = match outcome.and_then(steps::answer) {
        Err(Unready::Waiting(running)) => {
            let epoch = observed
                .database
                .as_ref()
                .and_then(|database| database.status.epoch)
                .unwrap_or_default();
            let (namespace, account) = (&observed.namespace, around.account.as_ref());
            let job = Job {
                namespace,
                pod: &name,
                owner: &owner,
                account,
                target,
                repository,
                lineage,
                epoch,
                backups: &around.backups,
            };
            let begun = if live.is_none() { &cause } else { seen.trim_end_matches(UNFINISHED) };
            return Pruning {
                verdict: live.and_then(pod::problem).filter(|_| action.is_none()).map(|_| running),
                writes: Vec::from_iter(task_pod::write(action, live, |inputs| {
                    job.build(install, scope, inputs)
                })),
                seen: Some(format!("{begun}{UNFINISHED}")),
            };
        }
        Err(Unready::Failed(why)) => (
            Vec::new(),
            Verdict::no(Reason::Failed, format!("{why}. It is tried again after the next backup")),
        ),
        Ok(Pruned { backups, leftovers, chunks, gone }) => {
            let is_gone = |backup: &&Backup| {
                backup
                    .status
                    .as_ref()
                    .and_then(|status| status.backup_id.as_ref())
                    .is_some_and(|id| gone.contains(id))
            };
            let all = plan
                .backups
                .iter()
                .copied()
                .chain(around.backups.iter().filter(|backup| backup.is_adoption()));
            let message = format!(
                "last removed: backups {backups}, unfinished backups {leftovers}, chunks of log {chunks}"
            );
            (
                all.filter(is_gone).map(Write::delete).collect(),
                Verdict::yes(Reason::Pruned, message),
            )
        }
    };
    let is_current = seen.strip_suffix(UNFINISHED) == Some(&cause);
    Pruning {
        writes: told.into_iter().chain(removals).chain(dismissed).collect(),
        seen: is_current.then_some(cause),
        verdict: Some(verdict),
    }
}

fn failed_drill(status: &ScheduleStatus) -> Option<&str> {
    status.last_drill.as_ref().filter(|drill| !drill.passed).map(|drill| drill.backup.as_str())
}

pub(super) fn obstacle(Plan { status, .. }: &Plan, around: &Surroundings) -> Option<Verdict> {
    if let Some(backup) = failed_drill(status) {
        return Some(Verdict::no(
            Reason::DrillFailed,
            format!("{backup} failed its drill, so nothing expires until one passes"),
        ));
    }
    let is_restoring = |database: &&AnyDatabase| {
        database.spec.restore.is_some()
            && matches!(
                condition::reason(&database.status.conditions, READY),
                Some(Reason::Surveying | Reason::Creating)
            )
    };
    let copy = around.databases.iter().find(is_restoring);
    let restore = around
        .restores
        .iter()
        .find(|one| !one.status.as_ref().is_some_and(|status| status.phase.is_finished()));
    let what = (copy
        .and_then(|copy| copy.metadata.name.as_ref())
        .map(|name| format!("{name} is being restored")))
    .or(restore.map(|one| format!("the Restore {} runs", one.name_any())))?;
    Some(Verdict::no(Reason::WaitingForRestore, format!("nothing expires while {what}")))
}

fn policies_for<'a>(
    spec: &BackupScheduleSpec,
    rules: &'a mut Rules,
) -> &'a mut BTreeMap<String, Policy> {
    if spec.manner.is_logical() { &mut rules.dump_policies } else { &mut rules.policies }
}

/// The log serves all of a database's schedules, so the rules are those of all together.
fn rules(Plan { observed, spec, status: own, .. }: &Plan, around: &Surroundings) -> Rules {
    let (mut rules, mut taking_snapshots) =
        (Rules { now: observed.now, ..Rules::default() }, Vec::new());
    for other in around.schedules.iter().filter(|other| other.spec.target.is(&spec.target)) {
        let (name, status) = (other.name_any(), other.status.clone().unwrap_or_default());
        if other.spec.manner.is_snapshot() {
            taking_snapshots.push(name);
        } else if status.repository == own.repository {
            let policy = policy(&other.spec).ok().filter(|_| failed_drill(&status).is_none());
            policies_for(&other.spec, &mut rules).insert(name, policy.unwrap_or_default());
        }
    }
    policies_for(spec, &mut rules)
        .insert(observed.schedule.name_any(), policy(spec).unwrap_or_default());
    for (snapshot, note) in &around.snapshots {
        let counts = snapshot
            .labels()
            .get(label::SCHEDULE)
            .is_some_and(|name| taking_snapshots.contains(name))
            || observed.now.duration_since(note.finished_at) < ABSENCE;
        if let Some(Contents { extent, .. }) = note.database.as_ref().filter(|_| counts) {
            let needed = rules.snapshots_need.entry(extent.lineage.clone()).or_insert(u64::MAX);
            *needed = extent.log_start.min(*needed);
        }
    }

    for backup in &around.backups {
        let Some(id) = backup.status.as_ref().and_then(|status| status.backup_id.clone()) else {
            continue;
        };
        let is_by_hand = !backup.labels().contains_key(label::SCHEDULE) && !backup.is_adoption();
        if (backup.awaits_drill() || is_by_hand) && !is_deleted(backup) {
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
    rules
}
