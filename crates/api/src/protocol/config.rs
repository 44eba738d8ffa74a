//! What the operator wants of the agents.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use super::record::Ordinal;
use super::{Build, Entry};
use crate::backup::repository::Location;
use crate::backup::restore::Query;
use crate::backup::snapshot;
use crate::database::access::Roster;
use crate::database::access::client_auth::ClientAuth;
use crate::database::postgres::Initdb;
use crate::database::replication::Mode;
use crate::database::{Kind, standby};
use crate::names::key;

/// A ConfigMap holds 1 MiB. The rest is left for the work on repositories, which comes and goes.
const MOST_BYTES: usize = 900 << 10;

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
    /// With none, a lost node and an ended container count only as silence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unreachable_after_millis: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_replica_lag_millis: Option<u64>,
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
    /// The instances whose claim is deleted, so that their volume goes with their pod.
    #[serde(default)]
    pub doomed: Vec<Ordinal>,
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
    pub fn read(map: &ConfigMap) -> Entry<Config> {
        Entry::read_message(map, key::CONFIG, |config| config.protocol)
    }

    /// Names the fields to shorten, if it would not fit in a ConfigMap.
    pub fn check_size(&self) -> Result<(), String> {
        fn bytes(part: &impl Serialize) -> usize {
            serde_json::to_vec(part).map_or(0, |json| json.len())
        }
        let parts = [
            ("spec.pgHba", bytes(&self.client_auth)),
            ("spec.users, spec.databases and spec.teams", bytes(&self.roster)),
            ("spec.parameters", bytes(&self.parameters) + bytes(&self.proven_parameters)),
        ];
        if parts.iter().map(|(_, bytes)| bytes).sum::<usize>() <= MOST_BYTES {
            return Ok(());
        }
        let sizes =
            parts.map(|(fields, bytes)| format!("{} KiB for {fields}", bytes >> 10)).join(", ");
        Err(format!(
            "the agents' config has room for {} KiB, and would need {sizes}: shorten them",
            MOST_BYTES >> 10
        ))
    }

    pub fn failover_after(&self) -> Duration {
        Duration::from_millis(self.failover_after_millis)
    }

    pub fn unreachable_after(&self) -> Option<Duration> {
        self.unreachable_after_millis.map(Duration::from_millis)
    }

    pub fn max_replica_lag(&self) -> Duration {
        self.max_replica_lag_millis.map_or(Duration::MAX, Duration::from_millis)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Bootstrap {
    Empty,
    Restore {
        /// A snapshot needs none to be restored to its own end.
        repository: Option<Box<Location>>,
        query: Box<Query>,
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
