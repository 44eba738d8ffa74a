//! What an agent tells the operator.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::hazard::Hazard;
use super::record::{Epoch, Member, Ordinal};
use crate::backup::archive::Recovery;
use crate::backup::{Stored, snapshot};
use crate::database::{Progress, standby};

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
    /// The [`super::Config::certificates`] that the agent and the server run with.
    pub certificates: String,
    /// From etcd's leader: why the cluster takes no writes although it has a quorum.
    pub alarm: Option<String>,
    /// The [`super::Config::revision`] that is in effect.
    pub revision: String,
    pub restart: Restart,
    /// Why the server refused the parameters. It runs with the last good ones.
    pub refused_parameters: Option<String>,
    pub proven_parameters: BTreeMap<String, String>,
    /// The [`super::Config::accounts`] that the primary has applied.
    pub accounts: String,
    /// What the server refused of the roster. The rest is applied.
    pub refused_accounts: Option<String>,
    /// From the primary: the replicas that stream from it.
    pub streaming: Vec<Ordinal>,
    /// From a replica: the primary is silent or has failed.
    pub lost_primary: bool,
    /// From a replica: it streams, but is too far behind to serve reads.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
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
