//! What has come of a Backup.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::snapshot::SnapshotStatus;
use crate::condition::Condition;
use crate::database::Progress;
use crate::protocol::Build;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Completed,
    Failed,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Phase::Completed | Phase::Failed)
    }
}

/// How far the backup and its drill are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Pending, Running, and then for good Completed or Failed.
    pub phase: Phase,
    /// Completed: all of the backup is stored. Verified: a drill has restored and checked it.
    /// Pruned, while it is being deleted: the stored backup is gone. Each message says why not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How far it is, while it is Running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The Repository that stores it, or for a snapshot the log after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The backup's name in the repository.
    #[serde(rename = "backupID", default, skip_serializing_if = "Option::is_none")]
    pub backup_id: Option<String>,
    /// The pod that takes the backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// For the operator's own use: the run of that pod's agent, with which the backup ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// When it started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When it completed or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// What was stored, once it is Completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<Stored>,
    /// The VolumeSnapshot, for that method.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotStatus>,
    /// The restore drill, if spec.verify asks for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<Drill>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    /// Pending, Running, and then Completed if it passed, or else Failed.
    pub phase: Phase,
    /// When it started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When it passed or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// What it did, if it passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Proof>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Proof {
    /// The position up to which it replayed the log. A plain claim has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub position: String,
    /// How long it took to fetch the backup and replay the log, as a real restore would.
    pub restore_millis: u64,
    /// How long it then took to check the content.
    pub check_millis: u64,
    /// What it could not check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caveat: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    /// The backup's folder in the repository, or its VolumeSnapshot.
    pub path: String,
    /// The history of the database that it is part of.
    pub lineage: String,
    /// The size of the files that a restore writes.
    pub data_bytes: u64,
    /// Its size in the repository.
    pub stored_bytes: u64,
    /// The size of the volume that the files were on.
    pub volume_bytes: u64,
    /// For an incremental backup: the IDs of those that it builds on, the full one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<String>,
    /// The position in the log up to which it restores. A snapshot may go a little further.
    pub position: String,
    /// The server's major version, or etcd's release.
    pub version: String,
    /// The image that the server ran.
    pub image: Build,
}
