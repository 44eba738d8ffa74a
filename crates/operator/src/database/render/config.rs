//! What the agents are asked to do, as their config.

use std::collections::BTreeMap;

use holdfast_api::backup::snapshot::{self, Stage};
use holdfast_api::database::access::Roster;
use holdfast_api::database::access::client_auth::ClientAuth;
use holdfast_api::names::{key, label};
use holdfast_api::protocol::{ArchiveTask, BackupTask, Bootstrap, Config, PROTOCOL};
use holdfast_api::{Backup, fingerprint};
use holdfast_plan::kubernetes::{is_deleted, pod};
use holdfast_plan::storage;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;

use crate::database::observe::Observed;
use crate::database::spec::Database;

/// What the other parts of a plan give to the config.
#[derive(Clone)]
pub struct Parts {
    pub parameters: BTreeMap<String, String>,
    pub client_auth: ClientAuth,
    pub roster: Roster,
    pub accounts: String,
    pub certificates: String,
    pub aliases: Vec<String>,
    pub routes: Vec<String>,
    pub poolers: Vec<String>,
    pub bootstrap: Option<Bootstrap>,
}

pub fn config(observed @ Observed { database, own, work, .. }: &Observed, parts: Parts) -> Config {
    let (spec, record_map) = (&database.spec, &own.record_map);
    let settings = Config {
        protocol: PROTOCOL,
        revision: String::new(),
        kind: database.kind,
        instances: record_map.seats(own.wanted(database)),
        peers: own.ordinals(database).into_iter().collect(),
        mode: spec.mode,
        failover_after_millis: spec.failover_after.as_millis() as u64,
        keep_history_millis: spec.keep_history.map(|time| time.as_millis() as u64),
        volume_bytes: storage::usable(own.wanted_size(database), &own.sizes()),
        parameters: parts.parameters,
        initdb: spec.initdb.clone(),
        allow_collation_change: spec.allow_collation_change,
        client_auth: parts.client_auth,
        roster: parts.roster,
        upgrade: record_map.converting().map(|upgrade| upgrade.major),
        accounts: parts.accounts,
        unreachable_after_millis: None,
        max_replica_lag_millis: None,
        proven_parameters: Default::default(),
        certificates: String::new(),
        aliases: Vec::new(),
        routes: Vec::new(),
        poolers: Vec::new(),
        nodes: Default::default(),
        departed: Vec::new(),
        doomed: Vec::new(),
        bootstrap: None,
        shared_bootstrap: None,
        standby: None,
        backups: Vec::new(),
        snapshot: None,
        archive: None,
    };
    let pods = own.pods.values().chain(own.outgoing.values());
    let build = record_map.build.clone().filter(|_| record_map.standby.is_none());
    let archive = spec.common.archive().zip(build).map(|(name, image)| {
        let known = work.repositories.get(name);
        ArchiveTask {
            repository: known.map(|known| known.location.clone()),
            revision: known.and_then(|known| known.revision.clone()),
            image,
        }
    });
    // It carries the right to read a Repository's Secrets, so it goes once no volume waits for it.
    let decision = record_map.decision.clone().filter(|_| own.awaits_shared_bootstrap());
    Config {
        revision: fingerprint(json!(settings).to_string()),
        unreachable_after_millis: spec.unreachable_after.map(|time| time.as_millis() as u64),
        max_replica_lag_millis: spec.max_replica_lag.map(|time| time.as_millis() as u64),
        proven_parameters: record_map
            .primary_report()
            .map(|report| report.proven_parameters.clone())
            .unwrap_or_default(),
        certificates: parts.certificates,
        aliases: parts.aliases,
        routes: parts.routes,
        poolers: parts.poolers,
        nodes: own
            .pods
            .iter()
            .filter_map(|(ordinal, pod)| Some((*ordinal, pod::node(pod)?.to_owned())))
            .collect(),
        departed: record_map.departed(&Vec::from_iter(pods.filter_map(ResourceExt::uid))),
        doomed: own
            .claims
            .iter()
            .filter(|(_, claim)| is_deleted(*claim))
            .map(|(ordinal, _)| *ordinal)
            .collect(),
        bootstrap: parts.bootstrap,
        shared_bootstrap: decision.map(|decision| decision.bootstrap),
        standby: record_map.standby.clone(),
        backups: work.running.iter().filter_map(|backup| backup_task(observed, backup)).collect(),
        snapshot: work.running.iter().find_map(snapshot_task),
        archive,
        ..settings
    }
}

pub fn parameters(database: &Database) -> BTreeMap<String, String> {
    database
        .spec
        .common
        .parameters
        .iter()
        .map(|(name, value)| (name.clone(), value.to_string()))
        .collect()
}

pub fn map(database: &Database, config: &Config) -> ConfigMap {
    let data = Some([(key::CONFIG.into(), json!(config).to_string())].into());
    ConfigMap {
        metadata: database.owner.metadata(&database.names().config()),
        data,
        ..ConfigMap::default()
    }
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

fn backup_task(Observed { own, work, .. }: &Observed, backup: &Backup) -> Option<BackupTask> {
    let (manner, status) =
        (Some(&backup.spec.manner).filter(|manner| !manner.is_snapshot())?, backup.status.clone()?);
    Some(BackupTask {
        automatic: false,
        id: status.backup_id?,
        agent: status.agent?,
        repository: work.repositories.get(&status.repository?)?.location.clone(),
        image: own.record_map.build.clone()?,
        max_incrementals: manner.incrementals_allowed(),
        logical: manner.is_logical(),
        schedule: backup.labels().get(label::SCHEDULE).cloned(),
        verify: backup.spec.verify,
    })
}
