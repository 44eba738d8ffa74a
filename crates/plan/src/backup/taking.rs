//! Handing a backup to an instance's agent, and recording what came of it.
//!
//! A Running backup appears as a task in its database's config, and the agent reports its outcome.

use holdfast_api::backup::{self, Phase, Stored, Target};
use holdfast_api::condition::{self, READY, Readiness, Reason, Unready, Verdict};
use holdfast_api::database::{Kind, Progress};
use holdfast_api::names::Names;
use holdfast_api::names::annotation::ADOPTS;
use holdfast_api::protocol::record::{Ordinal, Record};
use holdfast_api::protocol::{BackupOutcome, Report, Unproven};
use holdfast_api::quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::{Draft, View, repository_name};
use crate::repository;

pub(super) fn advance(draft: &mut Draft) -> Readiness<String> {
    draft.status.repository =
        repository_name(draft.backup, draft.view.database.as_ref()).map(str::to_owned);
    draft.status.progress = None;
    match draft.status.phase {
        Phase::Pending if draft.backup.is_adoption() => adopt(draft),
        Phase::Pending => start(draft),
        _ => follow(draft),
    }
}

/// What was stored is taken from the primary's report, since anybody can write the annotation.
fn adopt(draft: &mut Draft) -> Readiness<String> {
    let archive = draft.view.record_map.primary_report().and_then(|report| report.archive.as_ref());
    let Unproven { id, finished_at, stored } = archive
        .filter(|archive| draft.status.repository.as_ref() == Some(&archive.recovery.repository))
        .and_then(|archive| archive.unproven.clone())
        .filter(|unproven| draft.backup.annotations().get(ADOPTS) == Some(&unproven.id))
        .ok_or_else(|| {
            for_database(&draft.backup.spec.target, "does not offer that backup for a drill")
        })?;
    let status = &mut draft.status;
    (status.started_at, status.finished_at) =
        (backup::time_of(&id).map(Time), Some(Time(finished_at)));
    status.backup_id = Some(id);
    Ok(store(draft, stored))
}

fn start(draft: &mut Draft) -> Readiness<String> {
    let (view, spec) = (draft.view, &draft.backup.spec);
    view.database.as_ref().ok_or_else(|| for_database(&spec.target, "does not exist"))?;
    let unnamed =
        "has no spec.backup.repository: set that, or create a Backup that names a repository";
    check_repository(
        draft.status.repository.as_ref().ok_or_else(|| for_database(&spec.target, unnamed))?,
        view,
    )?;
    // A replica of MySQL has every event as disabled, and would dump it so.
    let (instance, agent) =
        taker(view, backs_up_replicas(&spec.target) && !spec.manner.is_logical())?;
    begin(draft)?;
    draft.status.backup_id =
        Some(backup::new_id(draft.now, &draft.backup.uid().unwrap_or_default()));
    (draft.status.instance, draft.status.agent) = (Some(instance), Some(agent));
    Err(running(draft).into())
}

/// Makes it Running, once it has its turn.
pub(super) fn begin(draft: &mut Draft) -> Result<(), Verdict> {
    draft.view.queued.clone().map_or(Ok(()), Err)?;
    (draft.status.phase, draft.status.started_at) = (Phase::Running, draft.time());
    Ok(())
}

fn for_database(target: &Target, why: &str) -> Verdict {
    Verdict::no(Reason::WaitingForDatabase, format!("the {} {} {why}", target.kind, target.name))
}

fn backs_up_replicas(target: &Target) -> bool {
    target.kind.database().is_some_and(Kind::backs_up_replicas)
}

/// The instance that takes a backup, and the run of its agent.
pub(super) fn taker(view: &View, prefers_replica: bool) -> Result<(String, String), Verdict> {
    let (target, record_map) = (&view.backup.spec.target, &view.record_map);
    let database = view.database.as_ref().ok_or_else(|| for_database(target, "does not exist"))?;
    if let Some(state) = database.suspension() {
        return Err(for_database(target, state));
    }
    // These keep clients from writing, and are the worst time to go without a backup.
    let is_readable = matches!(
        condition::reason(&database.status.conditions, READY),
        Some(Reason::QuotaFull | Reason::TooFewReplicas | Reason::WaitingForService)
    );
    let is_ready = (condition::is_true(&database.status.conditions, READY) || is_readable)
        && record_map.build.is_some();
    let primary =
        record_map.record.as_ref().map(|record| record.primary.ordinal).filter(|_| is_ready);
    // Always the same replica, since no two have the same blocks for an incremental backup.
    let keeps_up =
        |ordinal: &&Ordinal| record_map.reports.get(ordinal).is_some_and(|one| !one.stale);
    let replica = primary.and_then(|ordinal| {
        record_map.reports.get(&ordinal)?.streaming.iter().filter(keeps_up).min().copied()
    });
    let chosen = replica.filter(|_| prefers_replica).or(primary);
    chosen
        .and_then(|ordinal| {
            Some((
                Names(&target.name).instance(ordinal),
                record_map.reports.get(&ordinal)?.agent.clone(),
            ))
        })
        .ok_or_else(|| for_database(target, "is not ready"))
}

/// Whether a backup can be written to the Repository `name`.
pub(super) fn check_repository(name: &str, view: &View) -> Readiness<()> {
    if view.repository.as_ref().is_some_and(|known| known.location.spec.read_only) {
        return Err(Unready::failed(format!("the Repository {name} is read-only: name another")));
    }
    Ok(repository::ready(name, view.repository.as_ref()).map(drop)?)
}

/// Records what was stored, and says so.
pub(super) fn store(draft: &mut Draft, stored: Stored) -> String {
    let [data, size] = [stored.data_bytes, stored.stored_bytes].map(quantity::display);
    let basis = stored.parents.last().map_or(String::new(), |id| format!(", building on {id}"));
    draft.status.stored = Some(stored);
    format!(
        "{data} stored as {size} in {}{basis}",
        draft.status.repository.as_deref().unwrap_or_default()
    )
}

pub(super) fn running(draft: &Draft) -> Verdict {
    Verdict::no(
        Reason::Running,
        format!("{} is taking the backup", draft.status.instance.as_deref().unwrap_or_default()),
    )
}

/// That of the agent that was given the backup, unless it has restarted.
pub(super) fn own_report<'a>(draft: &Draft<'a>) -> Option<&'a Report> {
    let ordinal = Names(&draft.backup.spec.target.name).ordinal(draft.status.instance.as_ref()?)?;
    draft
        .view
        .record_map
        .reports
        .get(&ordinal)
        .filter(|report| Some(&report.agent) == draft.status.agent.as_ref())
}

/// Fails if that agent will never report.
pub(super) fn check_agent(draft: &Draft) -> Readiness<()> {
    let instance = draft.status.instance.as_deref().unwrap_or_default();
    // A replica's pod is not ready while it turns readers away, as after a switchover or when it lags.
    let ordinal = Names(&draft.backup.spec.target.name).ordinal(instance);
    let streams = ordinal
        .zip(draft.view.record_map.primary_report())
        .is_some_and(|(own, primary)| primary.streaming.contains(&own));
    let why = match own_report(draft) {
        _ if draft.view.database.is_none() => "the database was deleted".into(),
        None => format!("the agent of {instance} restarted"),
        Some(_) if !draft.view.is_instance_ready && !streams => format!("{instance} went down"),
        Some(_) => return Ok(()),
    };
    Err(Unready::Failed(why + " during the backup"))
}

fn follow(draft: &mut Draft) -> Readiness<String> {
    let (view, spec, instance) =
        (draft.view, &draft.backup.spec, draft.status.instance.clone().unwrap_or_default());
    // Any member of a Raft cluster can finish a snapshot.
    let may_finish = |record: &Record| {
        record.follows_raft()
            || backs_up_replicas(&spec.target)
            || Names(&spec.target.name).instance(record.primary.ordinal) == instance
    };
    let report = own_report(draft);
    let is_deposed = report.is_some() && !view.record_map.record.as_ref().is_some_and(may_finish);
    let percent =
        match report.and_then(|report| report.backups.get(draft.status.backup_id.as_ref()?)) {
            Some(BackupOutcome::Completed(stored)) => return Ok(store(draft, stored.clone())),
            Some(BackupOutcome::Failed(why)) => return Err(Unready::failed(why)),
            Some(BackupOutcome::Running(percent)) => Some(*percent),
            None => None,
        };
    if view.repository.is_none() {
        return Err(Unready::failed("the Repository was deleted during the backup"));
    }
    if is_deposed {
        return Err(Unready::failed(format!(
            "{instance} stopped being the primary during the backup"
        )));
    }
    check_agent(draft)?;
    let step = if spec.manner.is_logical() { "dumping the data" } else { "copying the files" };
    draft.status.progress = percent.map(|percent| Progress { step: step.into(), percent });
    Err(running(draft).into())
}
