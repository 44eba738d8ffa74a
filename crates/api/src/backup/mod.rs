//! The kind Backup: one backup of one database.

pub mod archive;
pub mod cloud;
pub mod export;
pub mod repository;
pub mod restore;
pub mod retention;
pub mod schedule;
pub mod snapshot;
mod status;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::CustomResource;
use kube::core::ApiResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::restore::{Address, Query};
use crate::database::etcd::External;
use crate::database::{DeletionPolicy, Kind};
use crate::scalar::{ObjectName, Scalar};
pub use status::{BackupStatus, Drill, Phase, Proof, Stored};

/// What to back up, and where to.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Backup",
    category = "holdfast",
    namespaced,
    status = "BackupStatus",
    doc = "One backup of a database. By default, deleting this object keeps what it stored.",
    selectable = ".spec.target.name",
    selectable = ".status.phase",
    selectable = ".status.drill.phase",
    printcolumn = r#"{"name":"Target","type":"string","jsonPath":".spec.target.name"}"#,
    printcolumn = r#"{"name":"Repository","type":"string","jsonPath":".status.repository"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Verified","type":"string","jsonPath":".status.conditions[?(@.type==\"Verified\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Completed\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.target.kind == oldSelf.target.kind && self.target.name == oldSelf.target.name \
                 && has(self.target.external) == has(oldSelf.target.external) \
                 && (!has(self.target.external) || self.target.external == oldSelf.target.external) \
                 && self.method == oldSelf.method \
                 && has(self.snapshotClassName) == has(oldSelf.snapshotClassName) \
                 && (!has(self.snapshotClassName) || self.snapshotClassName == oldSelf.snapshotClassName) \
                 && self.?maxIncrementals.orValue(0) == oldSelf.?maxIncrementals.orValue(0) \
                 && (has(self.repository) ? has(oldSelf.repository) && self.repository == oldSelf.repository : !has(oldSelf.repository))",
        "message": "a Backup describes one run, and only verify and deletionPolicy can change: create another",
    },
    chain_rule(),
    external_rule(),
    class_rule(),
    snapshot_rule(),
    claim_rule(),
    logical_rule(),
]))]
#[serde(rename_all = "camelCase")]
pub struct BackupSpec {
    /// The database or the claim to back up.
    pub target: Target,
    /// The name of the Repository that stores it. Default: the target's spec.backup.repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub repository: Option<String>,
    #[serde(flatten)]
    pub manner: Manner,
    /// Run a restore drill once it is stored. To repeat the drill, turn this off and on again.
    #[serde(default)]
    pub verify: bool,
    /// What deleting this object does to the stored backup: Retain keeps it, and Delete removes it.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

// How a backup is taken.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Manner {
    /// Full: a copy of the running server's files, with the log that makes them consistent.
    /// Incremental: only the blocks that differ from the last backup, if it can build on that.
    /// Snapshot: a VolumeSnapshot, which the storage system takes and keeps.
    /// Logical: the data as SQL, which a later major version can restore too.
    #[serde(default)]
    pub method: Method,
    /// How many incremental backups may follow a full one, before the next is full. Default: 6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub max_incrementals: Option<u8>,
    /// The VolumeSnapshotClass. Default: the default class of the volume's driver, or its only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub snapshot_class_name: Option<String>,
}

impl Manner {
    pub fn is_snapshot(&self) -> bool {
        self.method == Method::Snapshot
    }

    pub fn is_logical(&self) -> bool {
        self.method == Method::Logical
    }

    pub fn incrementals_allowed(&self) -> u8 {
        match self.method {
            Method::Full | Method::Snapshot | Method::Logical => 0,
            Method::Incremental => self.max_incrementals.unwrap_or(6),
        }
    }
}

/// The rule of a [`Manner`], for the struct that it is part of.
pub(crate) fn chain_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.method == 'Incremental' || !has(self.maxIncrementals)",
        "message": "maxIncrementals is for incremental backups: remove it, or set method to Incremental",
    })
}

/// The rule of a [`Target`], for the struct that it is part of.
pub(crate) fn external_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "!has(self.target.external) || has(self.repository)",
        "message": "an external etcd has no Repository of its own: set repository",
    })
}

pub(crate) fn class_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.method == 'Snapshot' || !has(self.snapshotClassName)",
        "message": "snapshotClassName is for snapshots: remove it, or set method to Snapshot",
    })
}

pub(crate) fn snapshot_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.method != 'Snapshot' || !has(self.target.external)",
        "message": "an external etcd has no volume here: set method to Full or Incremental",
    })
}

pub(crate) fn claim_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.target.kind != 'PersistentVolumeClaim' || self.method == 'Snapshot' && !has(self.repository)",
        "message": "a plain claim is backed up only by snapshots: set method to Snapshot, and name no repository",
    })
}

pub(crate) fn logical_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.method != 'Logical' || self.target.kind != 'Etcd'",
        "message": "etcd has no logical backups: set method to Full, which the next minor version restores too",
    })
}

const ID_TIME: &str = "%Y%m%dT%H%M%SZ";

/// The name in a repository of a backup that starts `now`. Names sort by age.
pub fn new_id(now: jiff::Timestamp, unique: &str) -> String {
    format!("{}-{unique:.8}", now.strftime(ID_TIME))
}

/// When the backup with this ID was started.
pub fn time_of(id: &str) -> Option<jiff::Timestamp> {
    let time = jiff::civil::DateTime::strptime(ID_TIME, id.split_once('-')?.0).ok()?;
    jiff::tz::Offset::UTC.to_timestamp(time).ok()
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!has(self.external) || self.kind == 'Etcd'",
        "message": "only an etcd can be external: set kind to Etcd, or remove external",
    },
    {
        "rule": "!has(self.external) || self.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')",
        "message": "the name of an external etcd must start with a letter and have at most 50 lower-case letters, digits and dashes",
    },
]))]
pub struct Target<K = TargetKind> {
    /// Its kind.
    pub kind: K,
    /// Its name, in this namespace. For an external etcd: the name to store it under.
    #[schemars(with = "ObjectName")]
    pub name: String,
    /// How to reach an etcd that Holdfast does not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external: Option<External>,
}

/// The one lineage of an external database, whose restores Holdfast cannot see.
pub const EXTERNAL_LINEAGE: &str = "external";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum TargetKind {
    Postgres,
    MySQL,
    Etcd,
    PersistentVolumeClaim,
}

impl From<Kind> for TargetKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Postgres => TargetKind::Postgres,
            Kind::MySQL => TargetKind::MySQL,
            Kind::Etcd => TargetKind::Etcd,
        }
    }
}

impl TargetKind {
    pub fn database(self) -> Option<Kind> {
        Kind::ALL.into_iter().find(|kind| self == TargetKind::from(*kind))
    }

    pub fn resource(self) -> ApiResource {
        self.database().map_or(ApiResource::erase::<PersistentVolumeClaim>(&()), Kind::resource)
    }
}

impl std::fmt::Display for TargetKind {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, out)
    }
}

impl<K: From<Kind>> Target<K> {
    pub fn new(kind: Kind, name: &str) -> Self {
        Target { kind: kind.into(), name: name.into(), external: None }
    }
}

impl Target {
    /// Whether both mean one database, wherever that is reached.
    pub fn is(&self, other: &Target) -> bool {
        (self.kind, &self.name, self.external.is_some())
            == (other.kind, &other.name, other.external.is_some())
    }

    /// `None` for a plain claim.
    pub fn address(&self, namespace: &str) -> Option<Address> {
        Some(Address::new(namespace, self.kind.database()?, &self.name))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    #[default]
    Full,
    Incremental,
    Snapshot,
    Logical,
}

/// What a drill's pod is asked to do.
#[derive(Serialize, Deserialize)]
pub struct DrillTask {
    pub query: Query,
    /// The database's, if it still exists.
    pub parameters: BTreeMap<String, Scalar>,
}

/// What the pod is asked to do that backs an external etcd up.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExternalTask {
    pub name: String,
    pub external: External,
    pub max_incrementals: u8,
    pub schedule: Option<String>,
    pub verify: bool,
}

impl Backup {
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    /// It takes no backup, and is there to drill one that the archive has.
    pub fn is_adoption(&self) -> bool {
        let annotations = self.metadata.annotations.as_ref();
        annotations.is_some_and(|all| all.contains_key(crate::names::annotation::ADOPTS))
    }

    pub fn failed_its_drill(&self) -> bool {
        self.status
            .as_ref()
            .and_then(|status| status.drill.as_ref())
            .is_some_and(|drill| drill.phase == Phase::Failed)
    }

    /// Its drill has yet to pass or fail, and still can.
    pub fn awaits_drill(&self) -> bool {
        let BackupStatus { phase, drill, .. } = self.status.clone().unwrap_or_default();
        self.spec.verify
            && phase != Phase::Failed
            && !drill.is_some_and(|drill| drill.phase.is_finished())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_ids_give_a_time_that_another_id_keeps() {
        holdfast_fuzz::text(&["20260301T093000Z-0a1b2c3d"], |id| {
            let time = time_of(id).filter(|time| time.as_second() >= 0)?;
            assert_eq!(time_of(&new_id(time, "x")), Some(time));
            Some(())
        });
    }
}
