//! Handing a backup to an instance's agent, and recording what came of it.
//!
//! A Running backup appears as a task in its database's config, and the agent reports its outcome.

use anyhow::Result;
use holdfast_api::backup::{self, BackupStatus, Phase, Stored, Target};
use holdfast_api::condition::{READY, Verdict};
use holdfast_api::database::{Kind, Progress};
use holdfast_api::names::Names;
use holdfast_api::names::annotation::ADOPTS;
use holdfast_api::protocol::record::Record;
use holdfast_api::protocol::{BackupOutcome, RecordMap, Report, Unproven};
use holdfast_api::{Backup, quantity};
use holdfast_plan::database::{QUOTA_FULL, TOO_FEW_REPLICAS};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::{Run, Work};
use crate::kube_api::resource;
use crate::{database, objects, repository};

struct Observed<'a> {
    database: Option<&'a DynamicObject>,
    repository: Option<repository::Known>,
    record_map: RecordMap,
}

/// Returns the verdict on Completed.
pub(super) async fn advance(run: &Run<'_>, status: &mut BackupStatus) -> Result<Verdict> {
    let (Run { namespace, backup, .. }, database) = (run, run.database.as_ref());
    if status.phase == Phase::Pending {
        let default = database.and_then(|one| one.data["spec"]["backup"]["repository"].as_str());
        status.repository = backup.spec.repository.as_deref().or(default).map(str::to_owned);
    }
    let observed = Observed {
        database,
        repository: match &status.repository {
            Some(name) => repository::find(*namespace, name).await?,
            None => None,
        },
        record_map: run.record_map().await?,
    };
    status.progress = None;
    let verdict = match status.phase {
        Phase::Pending if backup.is_adoption() => adopt(backup, &observed.record_map, status),
        Phase::Pending => {
            let queued = run.queued(Work::Backup).await?;
            start(backup, &observed, queued, status, Timestamp::now())
                .unwrap_or_else(|waiting| waiting)
        }
        _ => follow(run, &observed, status).await?,
    };
    Ok(verdict)
}

/// What was stored is taken from the primary's report, since anybody can write the annotation.
fn adopt(backup: &Backup, record_map: &RecordMap, status: &mut BackupStatus) -> Verdict {
    let report = record_map
        .record
        .as_ref()
        .and_then(|record| record_map.reports.get(&record.primary.ordinal));
    let archive = report.and_then(|report| report.archive.as_ref());
    let offered = archive
        .filter(|archive| status.repository.as_ref() == Some(&archive.recovery.repository))
        .and_then(|archive| archive.unproven.clone())
        .filter(|unproven| backup.annotations().get(ADOPTS) == Some(&unproven.id));
    let Some(Unproven { id, finished_at, stored }) = offered else {
        return for_database(&backup.spec.target, "does not offer that backup for a drill");
    };
    (status.started_at, status.finished_at) =
        (backup::time_of(&id).map(Time), Some(Time(finished_at)));
    status.backup_id = Some(id);
    complete(status, stored)
}

/// Assigns the backup, or says what it waits for.
fn start(
    backup: &Backup,
    observed: &Observed,
    queued: Option<Verdict>,
    status: &mut BackupStatus,
    now: Timestamp,
) -> Result<Verdict, Verdict> {
    let target = &backup.spec.target;
    observed.database.ok_or_else(|| for_database(target, "does not exist"))?;
    let name = status.repository.as_ref().ok_or_else(|| {
        for_database(
            target,
            "has no spec.backup.repository: set that, or create a Backup that names a repository",
        )
    })?;
    check_repository(name.clone(), observed.repository.as_ref(), status)?;
    // A replica of MySQL has every event as disabled, and would dump it so.
    let prefers_replica = backs_up_replicas(target) && !backup.spec.manner.is_logical();
    let (instance, agent) =
        taker(target, observed.database, &observed.record_map, prefers_replica)?;
    queued.map_or(Ok(()), Err)?;

    status.phase = Phase::Running;
    status.backup_id = Some(backup::new_id(now, &backup.uid().unwrap_or_default()));
    (status.instance, status.agent) = (Some(instance), Some(agent));
    status.started_at = Some(Time(now));
    Ok(running(status))
}

fn for_database(target: &Target, why: &str) -> Verdict {
    Verdict::no("WaitingForDatabase", format!("the {} {} {why}", target.kind, target.name))
}

fn backs_up_replicas(target: &Target) -> bool {
    target.kind.database().is_some_and(Kind::backs_up_replicas)
}

/// The instance that takes a backup, and the run of its agent.
pub(super) fn taker(
    target: &Target,
    database: Option<&DynamicObject>,
    record_map: &RecordMap,
    prefers_replica: bool,
) -> Result<(String, String), Verdict> {
    let database = database.ok_or_else(|| for_database(target, "does not exist"))?;
    if let Some(state) = database::suspension(database) {
        return Err(for_database(target, state));
    }
    let ready = objects::condition(database, READY);
    // These keep clients from writing, and are the worst time to go without a backup.
    let is_readable = [QUOTA_FULL, TOO_FEW_REPLICAS].iter().any(|one| ready["reason"] == *one);
    let is_ready = (ready["status"] == "True" || is_readable) && record_map.build.is_some();
    let primary =
        record_map.record.as_ref().map(|record| record.primary.ordinal).filter(|_| is_ready);
    // Always the same replica, since no two have the same blocks for an incremental backup.
    let replica = primary
        .and_then(|ordinal| record_map.reports.get(&ordinal)?.streaming.iter().min().copied());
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

/// Says what the backup waits for, or fails it, unless it can be written to this Repository.
pub(super) fn check_repository(
    name: String,
    known: Option<&repository::Known>,
    status: &mut BackupStatus,
) -> Result<(), Verdict> {
    let repository = known.ok_or_else(|| repository::waiting(&name, "does not exist"))?;
    if repository.location.spec.read_only {
        return Err(fail(status, format!("the Repository {name} is read-only: name another")));
    }
    repository.why_not_ready.as_ref().map_or(Ok(()), |why| Err(repository::waiting(&name, why)))
}

pub(super) fn fail(status: &mut BackupStatus, why: String) -> Verdict {
    status.phase = Phase::Failed;
    Verdict::no("Failed", why)
}

pub(super) fn complete(status: &mut BackupStatus, stored: Stored) -> Verdict {
    let [data, size] = [stored.data_bytes, stored.stored_bytes].map(quantity::display);
    let basis = stored.parents.last().map_or(String::new(), |id| format!(", building on {id}"));
    (status.phase, status.stored) = (Phase::Completed, Some(stored));
    let repository = status.repository.as_deref().unwrap_or_default();
    Verdict::yes("Stored", format!("{data} stored as {size} in {repository}{basis}"))
}

pub(super) fn running(status: &BackupStatus) -> Verdict {
    Verdict::no(
        "Running",
        format!("{} is taking the backup", status.instance.as_deref().unwrap_or_default()),
    )
}

/// That of the agent that was given the backup, unless it has restarted.
pub(super) fn own_report<'a>(
    run: &Run,
    record_map: &'a RecordMap,
    status: &BackupStatus,
) -> Option<&'a Report> {
    let ordinal = Names(&run.backup.spec.target.name).ordinal(status.instance.as_ref()?)?;
    record_map.reports.get(&ordinal).filter(|report| Some(&report.agent) == status.agent.as_ref())
}

/// Why that agent will never report, if so.
pub(super) async fn loss(
    run: &Run<'_>,
    record_map: &RecordMap,
    status: &BackupStatus,
) -> Result<Option<String>> {
    let instance = status.instance.as_deref().unwrap_or_default();
    let why = if run.database.is_none() {
        "the database was deleted".into()
    } else if own_report(run, record_map, status).is_none() {
        format!("the agent of {instance} restarted")
    } else if !run
        .namespace
        .get(&resource::<Pod>(), instance)
        .await?
        .as_ref()
        .is_some_and(objects::is_ready)
    {
        format!("{instance} went down")
    } else {
        return Ok(None);
    };
    Ok(Some(why + " during the backup"))
}

async fn follow(
    run: &Run<'_>,
    observed: &Observed<'_>,
    status: &mut BackupStatus,
) -> Result<Verdict> {
    let (target, instance) = (&run.backup.spec.target, status.instance.clone().unwrap_or_default());
    // Any member of etcd can finish a snapshot.
    let may_finish = |record: &Record| {
        record.cluster.is_some()
            || backs_up_replicas(target)
            || Names(&target.name).instance(record.primary.ordinal) == instance
    };
    let report = own_report(run, &observed.record_map, status);
    let is_deposed =
        report.is_some() && !observed.record_map.record.as_ref().is_some_and(may_finish);

    let outcome = report.and_then(|report| report.backups.get(status.backup_id.as_ref()?));
    let failure = match outcome {
        Some(BackupOutcome::Completed(stored)) => return Ok(complete(status, stored.clone())),
        Some(BackupOutcome::Failed(why)) => why.clone(),
        _ if observed.repository.is_none() => "the Repository was deleted during the backup".into(),
        _ if is_deposed => format!("{instance} stopped being the primary during the backup"),
        _ if let Some(why) = loss(run, &observed.record_map, status).await? => why,
        _ => {
            if let Some(&BackupOutcome::Running(percent)) = outcome {
                let step = if run.backup.spec.manner.is_logical() {
                    "dumping the data"
                } else {
                    "copying the files"
                };
                status.progress = Some(Progress { step: step.into(), percent });
            }
            return Ok(running(status));
        }
    };
    Ok(fail(status, failure))
}
