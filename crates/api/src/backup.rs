//! The kind Backup: one backup of one database.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::database::{Kind, ObjectName, Progress};
use crate::instance::Build;

/// What to back up, and where to.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Backup",
    category = "holdfast",
    namespaced,
    status = "BackupStatus",
    doc = "One backup of a database. Deleting this object keeps what it stored.",
    selectable = ".spec.target.name",
    selectable = ".status.phase",
    printcolumn = r#"{"name":"Target","type":"string","jsonPath":".spec.target.name"}"#,
    printcolumn = r#"{"name":"Repository","type":"string","jsonPath":".status.repository"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Completed\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "a Backup describes one run and cannot change: create another",
}]))]
pub struct BackupSpec {
    /// The database to back up.
    pub target: Target,
    /// The name of the Repository that stores it. Default: the target's spec.backup.repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub repository: Option<String>,
    /// Full: a copy of the running server's files, with the log that makes them consistent.
    #[serde(default)]
    pub method: Method,
}

/// The name in a repository of a backup that starts `now`. Names sort by age.
pub fn new_id(now: jiff::Timestamp, unique: &str) -> String {
    format!("{}-{unique:.8}", now.strftime("%Y%m%dT%H%M%SZ"))
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Target {
    /// The database's kind.
    pub kind: Kind,
    /// The database's name, in this namespace.
    #[schemars(with = "ObjectName")]
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    Full,
}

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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Pending, Running, and then for good Completed or Failed.
    pub phase: Phase,
    /// Completed: all of the backup is stored. While it is false, the message says why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How far it is, while it is Running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The Repository that stores it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The backup's name in the repository.
    #[serde(rename = "backupID", default, skip_serializing_if = "Option::is_none")]
    pub backup_id: Option<String>,
    /// The pod that takes the backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// The run of that pod's agent. The backup ends with it.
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    /// The backup's folder in the repository.
    pub path: String,
    /// The history of the database that it is part of.
    pub lineage: String,
    /// The size of the files that a restore writes.
    pub data_bytes: u64,
    /// Its size in the repository.
    pub stored_bytes: u64,
    /// The position in the log up to which it restores.
    pub position: String,
    /// The server's major version.
    pub version: String,
    /// The image that the server ran.
    pub image: Build,
}
