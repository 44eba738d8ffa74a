//! The Backup controller. It hands a backup to the primary's agent, and records what came of it.
//!
//! A Running backup appears as a task in its database's config, and the agent reports its outcome.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::{BackupStatus, Phase};
use holdfast_api::condition::{self, COMPLETED, READY, Verdict};
use holdfast_api::instance::{BackupOutcome, Board};
use holdfast_api::names::{Names, label};
use holdfast_api::{Backup, Repository, quantity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::cluster::{Namespace, parse, resource};
use crate::controllers::Recheck;
use crate::{Context, objects};

struct Observed {
    database: Option<DynamicObject>,
    repository: Option<Repository>,
    board: Board,
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let namespace = context.cluster.namespace(namespace);
    let Some(mut object) = namespace.get(&resource::<Backup>(), name).await? else {
        return Ok(None);
    };
    let backup: Backup = parse(&object)?;
    let mut status = backup.status.clone().unwrap_or_default();
    if matches!(status.phase, Phase::Completed | Phase::Failed) {
        return Ok(None);
    }
    let target = &backup.spec.target;
    let record = namespace.get_as::<ConfigMap>(&Names(&target.name).record()).await?;
    let observed = Observed {
        database: namespace.get(&target.kind.resource(), &target.name).await?,
        repository: namespace.get_as(&backup.spec.repository).await?,
        board: record.as_ref().map(Board::read).unwrap_or_default(),
    };
    // These wake the database's controller whenever the backup changes.
    let labels = [(label::DATABASE, target.name.clone()), (label::KIND, target.kind.to_string())];
    if observed.database.is_some()
        && !labels.iter().all(|(name, value)| object.labels().get(*name) == Some(value))
    {
        let labels = std::collections::BTreeMap::from(labels);
        object = namespace.merge(&object, json!({"metadata": {"labels": labels}})).await?;
    }

    let now = Timestamp::now();
    let verdict = match status.phase {
        Phase::Pending => {
            start(&backup, &observed, &mut status, now).unwrap_or_else(|waiting| waiting)
        }
        _ => follow(namespace, &backup, &observed, &mut status).await?,
    };
    let finished = matches!(status.phase, Phase::Completed | Phase::Failed);
    status.finished_at = finished.then_some(Time(now));
    status.observed_generation = object.metadata.generation;
    status.conditions =
        vec![verdict.to_condition(COMPLETED, &status.conditions, object.metadata.generation, now)];
    namespace.set_status(&resource::<Backup>(), &object, &status).await?;

    // The longer it has taken, the less a second matters.
    let age = objects::age(&json!(object.metadata.creation_timestamp)).unwrap_or_default();
    Ok((!finished).then(|| (age / 20).clamp(Duration::from_millis(500), Duration::from_secs(15))))
}

/// Assigns the backup, or says what it waits for.
fn start(
    backup: &Backup,
    observed: &Observed,
    status: &mut BackupStatus,
    now: Timestamp,
) -> Result<Verdict, Verdict> {
    let (target, repository) = (&backup.spec.target, &backup.spec.repository);
    let for_database = |why: &str| {
        Verdict::no("WaitingForDatabase", format!("the {} {} {why}", target.kind, target.name))
    };
    let for_repository = |why: &str| {
        Verdict::no("WaitingForRepository", format!("the Repository {repository} {why}"))
    };

    let database = observed.database.as_ref().ok_or_else(|| for_database("does not exist"))?;
    let repository =
        observed.repository.as_ref().ok_or_else(|| for_repository("does not exist"))?;
    let ready =
        repository.status.as_ref().and_then(|status| condition::find(&status.conditions, READY));
    match ready.filter(|ready| ready.observed_generation == repository.metadata.generation) {
        Some(ready) if ready.status == "True" => {}
        Some(ready) => return Err(for_repository(&format!("is not ready: {}", ready.message))),
        None => return Err(for_repository("has not been checked yet")),
    }
    let board = &observed.board;
    let primary = board.record.as_ref().map(|record| record.primary.ordinal);
    let primary = primary.filter(|_| {
        objects::condition(database, READY)["status"] == "True" && board.build.is_some()
    });
    let (ordinal, report) = primary
        .zip(primary.and_then(|ordinal| board.reports.get(&ordinal)))
        .ok_or_else(|| for_database("is not ready"))?;

    let unique: String = backup.uid().unwrap_or_default().chars().take(8).collect();
    status.phase = Phase::Running;
    status.backup_id = Some(format!("{}-{unique}", now.strftime("%Y%m%dT%H%M%SZ")));
    status.instance = Some(Names(&target.name).instance(ordinal));
    status.agent = Some(report.agent.clone());
    status.started_at = Some(Time(now));
    Ok(running(status))
}

fn running(status: &BackupStatus) -> Verdict {
    Verdict::no(
        "Running",
        format!("{} is taking the backup", status.instance.as_deref().unwrap_or_default()),
    )
}

async fn follow(
    namespace: Namespace<'_>,
    backup: &Backup,
    observed: &Observed,
    status: &mut BackupStatus,
) -> Result<Verdict> {
    let instance = status.instance.clone().unwrap_or_default();
    let ordinal = Names(&backup.spec.target.name).ordinal(&instance);
    let report = ordinal.and_then(|ordinal| observed.board.reports.get(&ordinal));
    let report = report.filter(|report| Some(&report.agent) == status.agent.as_ref());
    let is_primary = observed.board.record.as_ref().map(|record| record.primary.ordinal) == ordinal;

    let failure = match report.and_then(|report| report.backups.get(status.backup_id.as_ref()?)) {
        Some(BackupOutcome::Completed(stored)) => {
            let [data, size] = [stored.data_bytes, stored.stored_bytes].map(quantity::display);
            (status.phase, status.stored) = (Phase::Completed, Some(stored.clone()));
            return Ok(Verdict::yes(
                "Stored",
                format!("{data} stored as {size} in {}", backup.spec.repository),
            ));
        }
        Some(BackupOutcome::Failed(why)) => why.clone(),
        None if observed.database.is_none() => "the database was deleted during the backup".into(),
        None if observed.repository.is_none() => {
            "the Repository was deleted during the backup".into()
        }
        None if report.is_none() => format!("the agent of {instance} restarted during the backup"),
        None if !is_primary => format!("{instance} stopped being the primary during the backup"),
        None => match namespace.get(&resource::<Pod>(), &instance).await? {
            Some(pod) if objects::condition(&pod, "Ready")["status"] == "True" => {
                return Ok(running(status));
            }
            _ => format!("{instance} went down during the backup"),
        },
    };
    status.phase = Phase::Failed;
    Ok(Verdict::no("Failed", failure))
}
