//! What the operator and a database's agents tell each other, through two ConfigMaps.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::access::Roster;
use crate::access::client_auth::ClientAuth;
use crate::archive::Recovery;
use crate::backup::Stored;
use crate::database::{Kind, Progress};
use crate::hazard::Hazard;
use crate::names::key;
use crate::postgres::Initdb;
use crate::record::{self, Epoch, Expiry, Member, Ordinal, Record, Request};
use crate::replication::Mode;
use crate::repository::Location;
use crate::restore::Query;
use crate::upgrade::Upgrade;
use crate::volumes::{Kept, VolumeSet};
use crate::{snapshot, standby};

/// The version of [`Config`], [`Report`] and the agents' heartbeats. Pods keep their agent when the
/// operator is upgraded, so a field may only be added, with a default, and none may change its meaning.
pub const PROTOCOL: u32 = 1;

/// What the operator wants of the agents: the content of `NAME-config`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub protocol: u32,
    /// A fingerprint of the fields down to `accounts`.
    pub revision: String,
    pub kind: Kind,
    /// The instances that the database should have.
    pub instances: Vec<Ordinal>,
    /// Those, and the ones that are on their way out.
    pub peers: Vec<Ordinal>,
    pub mode: Mode,
    pub failover_after_millis: u64,
    /// How long etcd keeps old revisions.
    pub keep_history_millis: Option<u64>,
    pub volume_bytes: u64,
    pub parameters: BTreeMap<String, String>,
    #[serde(default)]
    pub initdb: Initdb,
    #[serde(default)]
    pub allow_collation_change: bool,
    #[serde(default, rename = "admission")]
    pub client_auth: ClientAuth,
    #[serde(default)]
    pub roster: Roster,
    /// The major version that the primary is to convert its data to. It keeps its place meanwhile.
    #[serde(default)]
    pub upgrade: Option<u32>,
    /// Changes whenever the roster or a password does.
    pub accounts: String,
    /// The last parameters that the primary ran with, for a volume that has none of its own.
    #[serde(default)]
    pub proven_parameters: BTreeMap<String, String>,
    /// A fingerprint of what `NAME-tls` holds.
    #[serde(default)]
    pub certificates: String,
    /// The aliases that are this database's, and those of them whose selector the primary owns.
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub routes: Vec<String>,
    /// The poolers that are wanted, or not yet removed.
    #[serde(default)]
    pub poolers: Vec<String>,
    /// The node of each instance whose pod has one.
    #[serde(default)]
    pub nodes: BTreeMap<Ordinal, String>,
    /// The UIDs of the pods that have a report, and no longer exist. Their agents may still run.
    #[serde(default)]
    pub departed: Vec<String>,
    /// Where the first data comes from. With none, no database may be created.
    #[serde(rename = "seed")]
    pub bootstrap: Option<Bootstrap>,
    /// Where it came from, if the replicas' volumes are made from the same snapshot.
    #[serde(default, rename = "sharedSeed")]
    pub shared_bootstrap: Option<Bootstrap>,
    /// In place of a bootstrap.
    #[serde(default)]
    pub standby: Option<standby::Task>,
    pub backups: Vec<BackupTask>,
    #[serde(default)]
    pub snapshot: Option<snapshot::Task>,
    /// With one, every instance keeps the log that has not been archived.
    pub archive: Option<ArchiveTask>,
}

impl Config {
    pub fn failover_after(&self) -> Duration {
        Duration::from_millis(self.failover_after_millis)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Bootstrap {
    Empty,
    Restore {
        /// A snapshot needs none to be restored to its own end.
        repository: Option<Box<Location>>,
        query: Query,
        /// Also read all of the data back, and test it.
        check: bool,
    },
}

impl Bootstrap {
    pub fn snapshot(&self) -> Option<&snapshot::Source> {
        match self {
            Bootstrap::Empty => None,
            Bootstrap::Restore { query, .. } => query.snapshot.as_deref(),
        }
    }
}

/// What a look into a repository decided about the first data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// Fingerprints of the spec's request, and of what that stood for.
    pub request: String,
    pub inputs: String,
    #[serde(rename = "seed")]
    pub bootstrap: Bootstrap,
    /// The build that wrote the backup.
    pub image: Option<Build>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArchiveTask {
    /// `None` while it does not exist.
    pub repository: Option<Location>,
    /// Changes whenever one of its Secrets does.
    pub revision: Option<String>,
    pub image: Build,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupTask {
    pub id: String,
    /// The run of the agent that was given the task.
    pub agent: String,
    pub repository: Location,
    pub image: Build,
    /// How many incremental backups may follow a full one. With 0, this one is full.
    pub max_incrementals: u8,
    #[serde(default)]
    pub logical: bool,
    /// The BackupSchedule whose retention it falls under.
    pub schedule: Option<String>,
    /// Nobody asked for it: the database takes it for its archive.
    #[serde(default)]
    pub automatic: bool,
    /// A drill will follow, so the server is asked for what that compares with.
    pub verify: bool,
}

/// An image, and the build that its tag stood for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Build {
    /// The image as the spec names it.
    pub requested: String,
    /// The same by its digest, where the node knew one.
    pub resolved: String,
}

/// An image that sorts text in another order than the indexes have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusedImage {
    /// The image as the spec names it.
    pub requested: String,
    /// The databases of those indexes.
    pub databases: String,
}

/// What an agent says of its instance. It is written only when it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub protocol: u32,
    pub pod_uid: String,
    /// Differs at each start of the agent.
    pub agent: String,
    pub address: Option<IpAddr>,
    pub member: Option<Member>,
    pub epoch: Epoch,
    pub activity: Activity,
    /// What it is doing, or waiting for.
    pub message: String,
    /// Whether its volume holds a copy that could take over.
    pub has_data: bool,
    /// Writes to its volume fail.
    pub disk_failed: bool,
    pub disk: Option<Disk>,
    /// The [`Config::certificates`] that the agent and the server run with.
    pub certificates: String,
    /// From etcd's leader: why the cluster takes no writes although it has a quorum.
    pub alarm: Option<String>,
    /// The [`Config::revision`] that is in effect.
    pub revision: String,
    pub restart: Restart,
    /// Why the server refused the parameters. It runs with the last good ones.
    pub refused_parameters: Option<String>,
    pub proven_parameters: BTreeMap<String, String>,
    /// The [`Config::accounts`] that the primary has applied.
    pub accounts: String,
    /// What the server refused of the roster. The rest is applied.
    pub refused_accounts: Option<String>,
    /// From the primary: the replicas that stream from it.
    pub streaming: Vec<Ordinal>,
    /// From a replica: the primary is silent or has failed.
    pub lost_primary: bool,
    /// From the primary: how long writes were away when it took over.
    pub outage_millis: Option<u64>,
    pub backups: BTreeMap<String, BackupOutcome>,
    /// With the backup's ID.
    pub snapshot: Option<(String, snapshot::Outcome)>,
    /// It is to restore a snapshot that its volume was not made from, or has used up.
    pub lacks_snapshot: bool,
    /// From the primary, once it has looked into the repository or failed to.
    pub archive: Option<ArchiveReport>,
    /// Of a restore, or of the archive's base backup.
    pub progress: Option<Progress>,
    pub standby: Option<standby::Report>,
    /// From the primary: why it could not convert its data.
    pub upgrade_failure: Option<String>,
    pub slots: Vec<Slot>,
    /// The databases whose indexes were sorted by another library than its image has.
    pub sorted_otherwise: Option<String>,
    pub hazards: Vec<Hazard>,
}

/// A logical replication slot on one server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub name: String,
    /// The replicas are to have copies of it.
    pub failover: bool,
    /// A consumer could go on from it.
    pub usable: bool,
}

/// What the operator remembers of a database's logical replication slots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotHistory {
    /// The last primary that was seen to serve and its epoch, unless it had no slot.
    pub holder: Option<(Member, Epoch)>,
    pub held: Vec<String>,
    pub lost: Vec<LostSlot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LostSlot {
    pub name: String,
    /// The first epoch whose primary was seen without it, and when that was.
    pub epoch: Epoch,
    pub since: jiff::Timestamp,
    /// That primary has had time to list its slots.
    pub is_certain: bool,
}

/// How full a volume is, roughly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub capacity: u64,
    /// What is in use, or for etcd the size whose quota its data would fill, if that is more.
    pub needed: u64,
    pub pressure: Option<Pressure>,
}

/// What is filling a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pressure {
    Slot(String),
    Archive,
    /// Log that a replica has received and not applied.
    Unapplied,
    /// etcd's data, against the quota that the volume's size gives.
    Quota,
    /// The same, against a quota that a larger volume would not raise.
    QuotaInForce,
    #[serde(other)]
    Data,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArchiveReport {
    pub recovery: Recovery,
    /// Why the log is not being archived, or a base backup that is needed has failed.
    pub trouble: Option<String>,
    /// What is wrong with the newest backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
    /// Why there is no newer base backup, though one is due, or why the log is not being merged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caveat: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unproven: Option<Unproven>,
}

/// A stored backup that is due for a drill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unproven {
    pub id: String,
    pub finished_at: jiff::Timestamp,
    pub stored: Stored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// The primary lets clients in, and its commits are acknowledged.
    Serving,
    /// A replica receives the primary's log.
    Streaming,
    /// The first data could not be created or restored.
    #[serde(rename = "SeedFailed")]
    BootstrapFailed,
    /// An etcd member has data, and too few others run for there to be a leader.
    NoQuorum,
    /// Its image and the data are of different major versions, so it runs no server.
    OtherVersion,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Restart {
    #[default]
    NotNeeded,
    Needed,
    /// Clients may be refused until then.
    Urgent,
    /// The replicas cannot take the change until this primary has.
    NeededFirst,
    /// This replica cannot take the change until its primary has.
    AfterPrimary,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BackupOutcome {
    /// So many percent are done.
    Running(u8),
    Completed(Stored),
    Failed(String),
}

/// The moves of replicas off a shared node, since the last one that worked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moves {
    /// A fingerprint of what the spec asked of the pods and their volumes.
    pub revision: String,
    /// How many pairs of instances shared a node before the last.
    pub crowding: usize,
    /// For each, a fingerprint of the nodes that it was hoped to lead to.
    pub offers: Vec<String>,
}

/// The content of `NAME-record`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordMap {
    /// `None` also when it cannot be read, which `unreadable` then explains.
    pub record: Option<Record>,
    pub unreadable: Option<String>,
    /// The text that a write of the record compares with.
    pub generation: Option<String>,
    pub request: Option<Request>,
    pub request_expiry: Option<Expiry>,
    pub founder: Option<Ordinal>,
    pub created_for: Option<String>,
    pub build: Option<Build>,
    pub refused_image: Option<RefusedImage>,
    pub decision: Option<Decision>,
    pub is_bootstrapped: bool,
    pub standby: Option<standby::Task>,
    pub upgrade: Option<Upgrade>,
    pub volumes: Option<VolumeSet>,
    pub switched_by: Option<String>,
    pub pruned: Option<String>,
    pub moves: Option<Moves>,
    pub vacating: Option<Ordinal>,
    pub slots: SlotHistory,
    pub kept: Vec<Kept>,
    pub reports: BTreeMap<Ordinal, Report>,
}

impl RecordMap {
    /// Those of the `wanted` instances that should have a vote.
    pub fn seats(&self, wanted: impl Iterator<Item = Ordinal>) -> Vec<Ordinal> {
        wanted.filter(|ordinal| Some(*ordinal) != self.vacating).collect()
    }

    /// The UIDs of the pods that have reported, and are not among those that exist.
    pub fn departed(&self, existing: &[String]) -> Vec<String> {
        let reporters = self.reports.values().map(|report| &report.pod_uid);
        reporters.filter(|uid| !existing.contains(uid)).cloned().collect()
    }

    pub fn without_expired_request(mut self, now: jiff::Timestamp) -> RecordMap {
        self.request.take_if(|_| self.request_expiry.is_some_and(|expiry| expiry.until < now));
        self
    }

    pub fn read(map: &ConfigMap) -> RecordMap {
        let text = |name: &str| map.data.as_ref()?.get(name).cloned();
        let record = text(key::RECORD).map(|text| read_record(&text)).transpose();
        let names = map.data.iter().flat_map(BTreeMap::keys);
        let kept = names.clone().filter(|name| name.starts_with(key::KEPT_PREFIX));
        let ordinals = names.filter_map(|name| name.strip_prefix(key::REPORT_PREFIX)?.parse().ok());
        RecordMap {
            unreadable: record.as_ref().err().cloned(),
            record: record.unwrap_or(None),
            generation: text(key::GENERATION),
            request: decode(map, key::REQUEST),
            request_expiry: decode(map, key::REQUEST),
            founder: decode(map, key::FOUNDER),
            created_for: text(key::CREATED_FOR),
            build: decode(map, key::IMAGE),
            refused_image: decode(map, key::REFUSED_IMAGE),
            decision: decode(map, key::DECISION),
            is_bootstrapped: text(key::BOOTSTRAPPED).is_some(),
            standby: decode(map, key::STANDBY),
            upgrade: decode(map, key::UPGRADE),
            volumes: decode(map, key::VOLUMES),
            switched_by: text(key::SWITCHED_BY),
            pruned: text(key::PRUNED),
            moves: decode(map, key::MOVES),
            vacating: decode(map, key::VACATING),
            slots: decode(map, key::SLOTS).unwrap_or_default(),
            kept: kept.filter_map(|name| decode(map, name)).collect(),
            reports: ordinals
                .filter_map(|ordinal| Some((ordinal, decode(map, &key::report(ordinal))?)))
                .collect(),
        }
    }
}

fn read_record(text: &str) -> Result<Record, String> {
    let value: serde_json::Value =
        serde_json::from_str(text).map_err(|error| format!("the record is not JSON ({error})"))?;
    if value["format"] != record::FORMAT {
        return Err(format!(
            "the record has format {}, and this build reads {}",
            value["format"],
            record::FORMAT
        ));
    }
    serde_json::from_value(value).map_err(|error| format!("the record is damaged ({error})"))
}

/// The JSON under one key of a ConfigMap, if it is there and well formed.
pub fn decode<T: DeserializeOwned>(map: &ConfigMap, key: &str) -> Option<T> {
    serde_json::from_str(map.data.as_ref()?.get(key)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"format":1,"generation":7,"lineage":"l","origin":{"type":"Initialized"},"epoch":2,
                "primary":{"ordinal":2,"nonce":20},"established":2,
                "quorums":[{"voters":[{"ordinal":1,"nonce":10}],"acks":1}],
                "claim":{"epoch":3,"cause":"Silent"},"succession":{"from":1,"cause":"Requested"}}"#;

    fn record_map(record: &str) -> RecordMap {
        let data = [
            ("record", record),
            ("report-2", r#"{"activity":"FromTheFuture"}"#),
            ("report-3", "{"),
        ];
        RecordMap::read(&ConfigMap {
            data: Some(data.map(|(k, v)| (k.into(), v.into())).into()),
            ..Default::default()
        })
    }

    #[test]
    fn a_record_of_format_1_stays_readable() {
        let record_map = record_map(FORMAT_1);
        let record = record_map.record.unwrap();
        assert!(record.is_voter(Member { ordinal: 1, nonce: 10 }));
        assert_eq!(record.election.unwrap().epoch, 3);
        assert_eq!(record_map.reports.keys().collect::<Vec<_>>(), [&2]);
    }

    #[test]
    fn protocol_1_stays_readable_with_fields_that_are_missing_or_unknown() {
        let config = r#"{"protocol":1,"revision":"r","kind":"Postgres","instances":[1],"peers":[1],"mode":"Strict",
            "failoverAfterMillis":2000,"volumeBytes":1,"parameters":{},"accounts":"a","backups":[],"later":{}}"#;
        assert_eq!(serde_json::from_str::<Config>(config).unwrap().revision, "r");
        let report = r#"{"protocol":1,"podUid":"u","activity":"Serving","later":[],
            "disk":{"capacity":2,"needed":1,"pressure":"Later"}}"#;
        let Report { activity, disk, .. } = serde_json::from_str(report).unwrap();
        assert_eq!((activity, disk.unwrap().pressure), (Activity::Serving, Some(Pressure::Data)));
    }

    #[test]
    fn a_newer_or_damaged_record_is_not_taken_for_none() {
        assert!(record_map(r#"{"format":2}"#).unreadable.unwrap().contains("format 2"));
        assert!(record_map("nonsense").unreadable.unwrap().contains("not JSON"));
    }

    #[test]
    fn fuzzed_records_are_usable_or_else_said_to_be_unreadable() {
        holdfast_fuzz::text(&[FORMAT_1], |text| {
            let RecordMap { record, unreadable, .. } = record_map(text);
            assert_ne!(record.is_some(), unreadable.is_some());
            let record = record?;
            assert!(record.quorum().voters.iter().all(|voter| record.is_voter(*voter)));
            assert_eq!(read_record(&serde_json::to_string(&record).unwrap()), Ok(record));
            Some(())
        });
    }
}
