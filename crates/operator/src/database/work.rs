//! What the agents are asked to do, as their config.

use anyhow::Result;
use holdfast_api::backup::snapshot::{self, Stage};
use holdfast_api::names::label;
use holdfast_api::protocol::{ArchiveTask, BackupTask, Bootstrap, Config, PROTOCOL};
use holdfast_api::{Backup, fingerprint};
use kube::ResourceExt;
use serde_json::json;

use super::observe::Observed;
use super::secrets::Accounts;
use super::spec::Database;
use super::storage;
use crate::Context;
use crate::kube_api::Namespace;
use crate::repository::{self, Known};

/// `archive` is the Repository that the spec names, if it exists. The caller adds `certificates`, the aliases and the poolers.
pub async fn config(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    accounts: &Accounts,
    bootstrap: Option<Bootstrap>,
    archive: Option<&Known>,
) -> Result<Config> {
    let parameters = database.spec.parameters.iter();
    let mut config = Config {
        protocol: PROTOCOL,
        revision: String::new(),
        kind: database.kind,
        instances: observed.record_map.seats(observed.wanted(database)),
        peers: observed.ordinals(database).into_iter().collect(),
        mode: database.mode,
        failover_after_millis: database.failover_after.as_millis() as u64,
        keep_history_millis: database
            .etcd
            .as_ref()
            .map(|etcd| etcd.keep_history.as_millis() as u64),
        volume_bytes: storage::usable_bytes(database, observed),
        parameters: parameters.map(|(name, value)| (name.clone(), value.to_string())).collect(),
        initdb: database.initdb.clone(),
        allow_collation_change: database.allow_collation_change,
        client_auth: database.client_auth.clone(),
        roster: accounts.roster.clone(),
        upgrade: observed
            .record_map
            .upgrade
            .as_ref()
            .filter(|one| one.is_converting())
            .map(|one| one.major),
        accounts: accounts.revision.clone(),
        proven_parameters: Default::default(),
        certificates: String::new(),
        aliases: Vec::new(),
        routes: Vec::new(),
        poolers: Vec::new(),
        nodes: Default::default(),
        departed: Vec::new(),
        bootstrap: None,
        shared_bootstrap: None,
        standby: None,
        backups: Vec::new(),
        snapshot: None,
        archive: None,
    };
    config.revision = fingerprint(json!(config).to_string());
    let record_map = &observed.record_map;
    let primary = record_map
        .record
        .as_ref()
        .and_then(|record| record_map.reports.get(&record.primary.ordinal));
    config
        .proven_parameters
        .extend(primary.into_iter().flat_map(|report| report.proven_parameters.clone()));
    config.nodes.extend(observed.pods.iter().filter_map(|(ordinal, pod)| {
        Some((*ordinal, pod.data["spec"]["nodeName"].as_str()?.to_owned()))
    }));
    let pods = observed.pods.values().chain(observed.outgoing.values());
    config.departed = record_map.departed(&Vec::from_iter(pods.filter_map(ResourceExt::uid)));
    config.standby = record_map.standby.clone();
    let build = record_map.build.clone().filter(|_| config.standby.is_none());
    let archive = database.spec.backup.as_ref().and(build).map(|image| ArchiveTask {
        repository: archive.map(|known| known.location.clone()),
        revision: archive.and_then(|known| known.revision.clone()),
        image,
    });
    let mut running = context.running.of(namespace, &database.name).await?;
    running.retain(|backup| backup.spec.target.kind.database() == Some(database.kind));
    let snapshot = running.iter().find_map(snapshot_task);
    running.retain(|backup| !backup.spec.manner.is_snapshot());
    // It carries the right to read a Repository's Secrets, so it goes once no volume waits for it.
    let decision = record_map.decision.clone().filter(|_| observed.awaits_shared_bootstrap());
    let shared_bootstrap = decision.map(|decision| decision.bootstrap);
    let backups = backup_tasks(namespace, running, observed).await?;
    Ok(Config { bootstrap, shared_bootstrap, backups, snapshot, archive, ..config })
}

fn snapshot_task(backup: &Backup) -> Option<snapshot::Task> {
    let status = backup.status.clone()?;
    let stage = Some(status.snapshot?.stage).filter(|stage| *stage != Stage::Noted)?;
    Some(snapshot::Task {
        id: status.backup_id?,
        agent: status.agent?,
        is_cut: stage == Stage::Cut,
    })
}

async fn backup_tasks(
    namespace: Namespace<'_>,
    running: Vec<Backup>,
    observed: &Observed,
) -> Result<Vec<BackupTask>> {
    let mut tasks = Vec::new();
    for backup in running {
        let schedule = backup.labels().get(label::SCHEDULE).cloned();
        let (max_incrementals, verify) =
            (backup.spec.manner.incrementals_allowed(), backup.spec.verify);
        let (logical, status) =
            (backup.spec.manner.is_logical(), backup.status.unwrap_or_default());
        let Some(name) = &status.repository else { continue };
        let repository = repository::find(namespace, name).await?;
        let task = || {
            let (repository, image) = (repository?.location, observed.record_map.build.clone()?);
            Some(BackupTask {
                automatic: false,
                id: status.backup_id?,
                agent: status.agent?,
                repository,
                image,
                max_incrementals,
                logical,
                schedule,
                verify,
            })
        };
        tasks.extend(task());
    }
    Ok(tasks)
}
