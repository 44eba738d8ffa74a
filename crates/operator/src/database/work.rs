//! What the agents are asked to do: where the first data comes from, and which backups to take.

use anyhow::Result;
use holdfast_api::backup::Phase;
use holdfast_api::condition::{self, COMPLETED, Verdict};
use holdfast_api::instance::{BackupTask, Build, Config, PROTOCOL, Seed};
use holdfast_api::repository::Location;
use holdfast_api::{Backup, Repository, fingerprint, quantity};
use kube::api::ListParams;
use serde_json::json;

use super::observe::Observed;
use super::spec::Database;
use crate::cluster::{Namespace, parse, resource};

#[derive(Default)]
pub struct Work {
    seed: Option<Seed>,
    /// Why the restore cannot begin.
    pub obstacle: Option<Verdict>,
    /// The build that wrote the backup, if the spec names the same image.
    pub build: Option<Build>,
    backups: Vec<BackupTask>,
}

pub async fn gather(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<Work> {
    if observed.board.record.is_some() {
        return Ok(Work {
            backups: backups(namespace, database, observed).await?,
            ..Work::default()
        });
    }
    let Some(restore) = &database.spec.restore else {
        return Ok(Work { seed: Some(Seed::Empty), ..Work::default() });
    };
    let has_data = observed.board.reports.values().any(|report| report.has_data);
    Ok(restoring(namespace, database, &restore.backup).await?.unwrap_or_else(|obstacle| Work {
        obstacle: Some(obstacle).filter(|_| !has_data),
        ..Work::default()
    }))
}

async fn restoring(
    namespace: Namespace<'_>,
    database: &Database,
    name: &str,
) -> Result<Result<Work, Verdict>> {
    let waiting = |why: &str| {
        Ok(Err(Verdict::no(
            "WaitingForBackup",
            format!("spec.restore.backup: the Backup {name} {why}"),
        )))
    };
    let refused = |why: &str| {
        Ok(Err(Verdict::no(
            "RestoreRefused",
            format!("spec.restore.backup: the Backup {name} {why}"),
        )))
    };

    let Some(backup) = namespace.get_as::<Backup>(name).await? else {
        return waiting("does not exist");
    };
    let status = backup.status.unwrap_or_default();
    let why = condition::find(&status.conditions, COMPLETED)
        .map_or("it has not started", |condition| &condition.message);
    let stored = match (status.phase, status.stored) {
        (Phase::Completed, Some(stored)) => stored,
        (Phase::Failed, _) => return refused(&format!("failed, so name another ({why})")),
        _ => return waiting(&format!("has not completed: {why}")),
    };
    let kind = backup.spec.target.kind;
    if kind != database.kind || stored.version != database.spec.version.major() {
        return refused(&format!(
            "is of {kind} {}: restore it into that kind and version",
            stored.version
        ));
    }
    if stored.data_bytes > database.volume_bytes {
        return refused(&format!(
            "holds {}: raise spec.storage.size",
            quantity::display(stored.data_bytes)
        ));
    }
    let Some(repository) = location(namespace, &backup.spec.repository).await? else {
        return waiting(&format!(
            "is in the Repository {}, which does not exist",
            backup.spec.repository
        ));
    };
    Ok(Ok(Work {
        seed: Some(Seed::Backup { repository: Box::new(repository), path: stored.path }),
        build: Some(stored.image).filter(|build| build.requested == database.image),
        ..Work::default()
    }))
}

async fn backups(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<Vec<BackupTask>> {
    let running = ListParams::default()
        .fields(&format!("spec.target.name={},status.phase=Running", database.name));
    let running = namespace.list(&resource::<Backup>(), &running).await?;
    let mut tasks = Vec::new();
    for backup in running.iter().filter_map(|object| parse::<Backup>(object).ok()) {
        let repository = location(namespace, &backup.spec.repository).await?;
        let task = || {
            let status = backup.status.filter(|_| backup.spec.target.kind == database.kind)?;
            let image = observed.board.build.clone()?;
            Some(BackupTask {
                id: status.backup_id?,
                agent: status.agent?,
                repository: repository?,
                image,
            })
        };
        tasks.extend(task());
    }
    Ok(tasks)
}

async fn location(namespace: Namespace<'_>, name: &str) -> Result<Option<Location>> {
    Ok(namespace
        .get_as::<Repository>(name)
        .await?
        .map(|repository| Location { name: name.into(), spec: repository.spec }))
}

impl Work {
    pub fn config(&self, database: &Database, observed: &Observed, accounts: String) -> Config {
        let mut config = Config {
            protocol: PROTOCOL,
            revision: String::new(),
            kind: database.kind,
            instances: (1..=database.spec.instances).collect(),
            peers: observed.ordinals(database).into_iter().collect(),
            mode: database.mode,
            failover_after_millis: database.failover_after.as_millis() as u64,
            volume_bytes: database.volume_bytes,
            parameters: database
                .spec
                .parameters
                .iter()
                .map(|(name, value)| (name.clone(), value.to_string()))
                .collect(),
            accounts,
            seed: None,
            backups: Vec::new(),
        };
        config.revision = fingerprint(json!(config).to_string());
        Config { seed: self.seed.clone(), backups: self.backups.clone(), ..config }
    }
}
