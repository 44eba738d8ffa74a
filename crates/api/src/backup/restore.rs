//! What to restore, and the kind Restore, which restores a database in place.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::backup::snapshot::Source;
use crate::backup::{Phase, Target};
use crate::condition::Condition;
use crate::database::{Kind, Origin, Progress};
use crate::scalar::{LogPosition, Moment, ObjectName};

// Which data, and as of when.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Choice {
    /// The name of a Backup in this namespace, or of the VolumeSnapshot that one has left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub backup: Option<String>,
    /// The name of a Repository in this namespace, in place of a Backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub repository: Option<String>,
    /// The database in the repository: NAME or NAMESPACE/NAME. Default: the one being restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<SourceName>")]
    pub source: Option<String>,
    /// One of that database's histories, with its ancestors. Default: the latest, if that is clear.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub lineage: Option<String>,
    /// The stored backup to start from. Default: the newest that reaches the target.
    #[serde(rename = "backupID", default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub backup_id: Option<String>,
    /// For etcd: the path of a file in the repository's bucket, as `etcdctl snapshot save` writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub file: Option<String>,
    /// Restore the commits up to this time, such as 2026-03-01T09:30:00Z.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Moment>,
    /// Restore the log up to this position. For PostgreSQL an LSN, such as 0/3000060; for MySQL
    /// the last GTID to restore, or a count of transactions; for etcd a revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<LogPosition>,
    /// Where to stop, with no time or position: EndOfBackup, the default for a Backup, or
    /// EndOfLog, the default for a repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<End>,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 127, "x-kubernetes-validations" = [{
    "rule": "self.matches('^([a-z0-9][-a-z0-9]*/)?[a-z][-a-z0-9]*$')",
    "message": "must be a database's NAME, or NAMESPACE/NAME",
}]))]
pub struct SourceName(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum End {
    EndOfLog,
    EndOfBackup,
}

const SELECTORS: &str =
    "has(self.repository) || has(self.source) || has(self.lineage) || has(self.backupID)";
const TARGETS: &str = "[has(self.time), has(self.position), has(self.to)].filter(set, set).size()";

/// The rules of a [`Choice`], and those of the struct that it is part of.
fn rules(own: &[(String, &str)]) -> Value {
    let shared = [
        (
            format!("!has(self.backup) || !({SELECTORS})"),
            "a Backup names its data by itself: remove repository, source, lineage and backupID",
        ),
        (
            format!(
                "!has(self.file) || has(self.repository) && !has(self.source) && !has(self.lineage) && !has(self.backupID) && {TARGETS} == 0"
            ),
            "a file is restored as it is: set repository, and remove source, lineage, backupID, time, position and to",
        ),
        (
            format!("{TARGETS} <= 1"),
            "a restore stops at one place: set only one of time, position and to",
        ),
    ];
    let rules = shared.iter().chain(own);
    rules.map(|(rule, message)| json!({"rule": rule, "message": message})).collect()
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.backup) || has(self.repository)".into(), "name where the data is: set backup or repository"),
    (
        "self.ifMissing == 'Fail' || !(has(self.backup) || has(self.lineage) || has(self.backupID) || has(self.file) || has(self.time) || has(self.position))".into(),
        "ifMissing: Initialize takes whatever the repository holds: remove backup, lineage, backupID, file, time and position",
    ),
])))]
pub struct FirstData {
    #[serde(flatten)]
    pub choice: Choice,
    /// If the repository holds no such database: Fail, or Initialize an empty one.
    #[serde(default)]
    pub if_missing: IfMissing,
    /// Restore this although the database's own archive shows that it has gone on from this very restore before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum IfMissing {
    #[default]
    Fail,
    Initialize,
}

/// The database, and the data to give it. By default, that is its own archive.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Restore",
    category = "holdfast",
    namespaced,
    status = "RestoreStatus",
    doc = "Restores a database to new volumes, checks them, and switches to them. The old volumes are kept.",
    selectable = ".spec.target.name",
    printcolumn = r#"{"name":"Target","type":"string","jsonPath":".spec.target.name"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Completed\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("self == oldSelf".into(), "a Restore describes one run and cannot change: create another"),
    (
        "!has(self.target.external)".into(),
        "Holdfast changes no etcd that it does not run: use `holdfast repo extract` and etcdutl, or restore into a new Etcd",
    ),
    (
        "!has(self.file) || self.target.kind == 'Etcd'".into(),
        "only etcd is restored from a file: remove it, and name a Backup or a source",
    ),
    (
        format!("!has(self.undo) || !(has(self.backup) || {SELECTORS} || {TARGETS} > 0)"),
        "undo restores nothing from a backup: remove every other field but target",
    ),
])))]
pub struct RestoreSpec {
    /// The database to restore.
    pub target: Target<Kind>,
    #[serde(flatten)]
    pub choice: Choice,
    /// The name of an earlier Restore: switch back to the volumes that it replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub undo: Option<String>,
}

/// How far the restore is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Pending, Running, and then for good Completed or Failed. It changes nothing before switchedAt.
    pub phase: Phase,
    /// Completed: the database takes writes on the other volumes. While it is false, the message says why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How far the data has been fetched and replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The first of the instances that the database switches to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_instance: Option<String>,
    /// What their volumes hold, once they have been checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// When the database was switched to them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switched_at: Option<Time>,
    /// When it completed or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
}

/// A [`Choice`], in the repository's own terms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Query {
    pub database: Address,
    pub lineage: Option<String>,
    pub backup_id: Option<String>,
    pub goal: Goal,
    /// It stands in for the stored backups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Box<Source>>,
    /// So does this file of etcd's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

impl Query {
    /// From the latest lineage, by way of its newest backup that will do.
    pub fn new(database: Address, goal: Goal) -> Self {
        Query { database, lineage: None, backup_id: None, goal, snapshot: None, file: None }
    }
}

/// A database in a repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub namespace: String,
    pub kind: Kind,
    pub name: String,
}

impl Address {
    pub fn new(namespace: &str, kind: Kind, name: &str) -> Self {
        Address { namespace: namespace.into(), kind, name: name.into() }
    }

    pub fn folder(&self) -> String {
        format!("{}/{}/{}", self.namespace, self.kind, self.name)
    }

    /// The database that a [`Choice::source`] means to this one.
    pub fn resolve(&self, source: &str) -> Address {
        let (namespace, name) = source.split_once('/').unwrap_or((&self.namespace, source));
        Address { namespace: namespace.into(), kind: self.kind, name: name.into() }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Goal {
    EndOfLog,
    EndOfBackup,
    Time(Timestamp),
    Position(u64),
    /// Only the log tells at which position it is.
    Transaction(Gtid),
}

/// The ID of one of MySQL's transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gtid {
    pub server: [u8; 16],
    /// In lower case, and filled up with zeros.
    #[serde(default, skip_serializing_if = "is_untagged")]
    pub tag: [u8; 32],
    pub number: u64,
}

fn is_untagged(tag: &[u8; 32]) -> bool {
    tag[0] == 0
}

impl Choice {
    /// `parse_position` reads a position as the database's own tools print it.
    pub fn goal(&self, parse_position: impl Fn(&str) -> Option<Goal>) -> Result<Goal, String> {
        Ok(match (&self.time, &self.position, self.to) {
            (Some(time), ..) => Goal::Time(time.timestamp()?),
            (_, Some(LogPosition(position)), _) => {
                let position = position.to_string();
                parse_position(position.trim()).ok_or_else(|| {
                    format!("{position:?} is not a position in the log: write it as the server prints it")
                })?
            }
            (.., Some(End::EndOfBackup)) => Goal::EndOfBackup,
            (.., None) if self.backup.is_some() => Goal::EndOfBackup,
            _ => Goal::EndOfLog,
        })
    }
}

/// What a pod is to look for in a repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Search {
    /// The data that the query means.
    Data,
    /// The same. Where there is none, an abandoned database of that name in another namespace is a refusal.
    DataOrNamesake,
    /// Data of this database that went on from what the query restores. That is a refusal.
    Heir(Address),
}

/// What a look into a repository made of a [`Query`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Finding {
    /// It holds nothing of that database.
    Missing,
    Refused(String),
    Found(Box<Found>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    /// The same query, with the lineage and the backup named.
    pub query: Query,
    pub version: String,
    pub image: crate::protocol::Build,
    /// The size of a volume that the data fits.
    pub volume_bytes: u64,
    #[serde(default)]
    pub logical: bool,
}
