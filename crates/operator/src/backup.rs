//! The Backup controller. It hands a backup to the primary's agent, and records what came of it.
//!
//! A Running backup appears as a task in its database's config, and the agent reports its outcome.

use anyhow::Result;
use holdfast_api::backup::{self, BackupStatus, Phase};
use holdfast_api::condition::{COMPLETED, READY, Verdict};
use holdfast_api::database::Progress;
use holdfast_api::instance::{BackupOutcome, Board};
use holdfast_api::names::{Names, label};
use holdfast_api::{Backup, quantity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::cluster::{Namespace, parse, resource};
use crate::controllers::{self, Recheck};
use crate::{Context, objects, repository};

struct Observed {
    database: Option<DynamicObject>,
    repository: Option<repository::Known>,
    board: Board,
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let namespace = context.cluster.namespace(namespace);
    let Some(mut object) = namespace.get(&resource::<Backup>(), name).await? else {
        return Ok(None);
    };
    let backup: Backup = parse(&object)?;
    let mut status = backup.status.clone().unwrap_or_default();
    if status.phase.is_finished() {
        return Ok(None);
    }
    let target = &backup.spec.target;
    let record = namespace.get_as::<ConfigMap>(&Names(&target.name).record()).await?;
    let database = namespace.get(&target.kind.resource(), &target.name).await?;
    if status.phase == Phase::Pending {
        let default =
            database.as_ref().and_then(|one| one.data["spec"]["backup"]["repository"].as_str());
        status.repository = backup.spec.repository.as_deref().or(default).map(str::to_owned);
    }
    let observed = Observed {
        database,
        repository: match &status.repository {
            Some(name) => repository::find(namespace, name).await?,
            None => None,
        },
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
    status.progress = None;
    let verdict = match status.phase {
        Phase::Pending => {
            start(&backup, &observed, &mut status, now).unwrap_or_else(|waiting| waiting)
        }
        _ => follow(namespace, &backup, &observed, &mut status).await?,
    };
    let finished = status.phase.is_finished();
    status.finished_at = finished.then_some(Time(now));
    status.observed_generation = object.metadata.generation;
    status.conditions =
        vec![verdict.to_condition(COMPLETED, &status.conditions, object.metadata.generation, now)];
    namespace.set_status(&resource::<Backup>(), &object, &status).await?;

    Ok((!finished).then(|| controllers::pace(&object)))
}

/// Assigns the backup, or says what it waits for.
fn start(
    backup: &Backup,
    observed: &Observed,
    status: &mut BackupStatus,
    now: Timestamp,
) -> Result<Verdict, Verdict> {
    let target = &backup.spec.target;
    let for_database = |why: &str| {
        Verdict::no("WaitingForDatabase", format!("the {} {} {why}", target.kind, target.name))
    };

    let database = observed.database.as_ref().ok_or_else(|| for_database("does not exist"))?;
    let name = status.repository.as_ref().ok_or_else(|| {
        for_database(
            "has no spec.backup.repository: set that, or create a Backup that names a repository",
        )
    })?;
    let repository =
        observed.repository.as_ref().ok_or_else(|| repository::waiting(name, "does not exist"))?;
    if repository.location.spec.read_only {
        status.phase = Phase::Failed;
        return Ok(Verdict::no(
            "Failed",
            format!("the Repository {name} is read-only: name another"),
        ));
    }
    if let Some(why) = &repository.why_not_ready {
        return Err(repository::waiting(name, why));
    }
    let board = &observed.board;
    let primary = board.record.as_ref().map(|record| record.primary.ordinal);
    let primary = primary.filter(|_| {
        objects::condition(database, READY)["status"] == "True" && board.build.is_some()
    });
    let (ordinal, report) = primary
        .zip(primary.and_then(|ordinal| board.reports.get(&ordinal)))
        .ok_or_else(|| for_database("is not ready"))?;

    status.phase = Phase::Running;
    status.backup_id = Some(backup::new_id(now, &backup.uid().unwrap_or_default()));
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

    let outcome = report.and_then(|report| report.backups.get(status.backup_id.as_ref()?));
    let failure = match outcome {
        Some(BackupOutcome::Completed(stored)) => {
            let [data, size] = [stored.data_bytes, stored.stored_bytes].map(quantity::display);
            (status.phase, status.stored) = (Phase::Completed, Some(stored.clone()));
            return Ok(Verdict::yes(
                "Stored",
                format!(
                    "{data} stored as {size} in {}",
                    status.repository.as_deref().unwrap_or_default()
                ),
            ));
        }
        Some(BackupOutcome::Failed(why)) => why.clone(),
        _ if observed.database.is_none() => "the database was deleted during the backup".into(),
        _ if observed.repository.is_none() => "the Repository was deleted during the backup".into(),
        _ if report.is_none() => format!("the agent of {instance} restarted during the backup"),
        _ if !is_primary => format!("{instance} stopped being the primary during the backup"),
        _ => match namespace.get(&resource::<Pod>(), &instance).await? {
            Some(pod) if objects::condition(&pod, "Ready")["status"] == "True" => {
                if let Some(&BackupOutcome::Running(percent)) = outcome {
                    status.progress = Some(Progress { step: "copying the files".into(), percent });
                }
                return Ok(running(status));
            }
            _ => format!("{instance} went down during the backup"),
        },
    };
    status.phase = Phase::Failed;
    Ok(Verdict::no("Failed", failure))
}
