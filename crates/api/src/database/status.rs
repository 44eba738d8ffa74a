//! The status of every kind of database.

use std::fmt;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceColumnDefinition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::archive::Recovery;
use crate::condition::{Condition, HEALTHY, PROGRESSING, READY, RECOVERABLE};
use crate::database::replication::Mode;
use crate::database::standby::StandbyStatus;

/// What `kubectl get` shows of a database. `primary` is the kind's word for that.
pub(crate) fn columns(primary: &str) -> Vec<CustomResourceColumnDefinition> {
    let column = |name: &str, kind: &str, path: &str| CustomResourceColumnDefinition {
        name: name.into(),
        type_: kind.into(),
        json_path: path.into(),
        ..CustomResourceColumnDefinition::default()
    };
    let of_condition = |name: &str, condition: &str, field: &str| {
        column(name, "string", &format!(".status.conditions[?(@.type==\"{condition}\")].{field}"))
    };
    vec![
        of_condition("Ready", READY, "status"),
        column("Up", "integer", ".status.readyInstances"),
        column("Instances", "integer", ".spec.instances"),
        column(primary, "string", ".status.primary"),
        of_condition("State", HEALTHY, "reason"),
        of_condition("Recoverable", RECOVERABLE, "status"),
        of_condition("Change", PROGRESSING, "reason"),
        CustomResourceColumnDefinition {
            priority: Some(1),
            ..column("Image", "string", ".status.image")
        },
        column("Age", "date", ".metadata.creationTimestamp"),
    ]
}

/// What the operator last saw of the database.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: a client can write through the Service now. Healthy: Ready, and so is every
    /// instance. Durable: commits survive the loss of any node. Recoverable: it can be restored to
    /// the present. Progressing: a change is under way. DiskPressure: a volume is nearly full.
    /// Following, on a standby: it keeps up with its source. SlotsSynced, while there are logical
    /// replication slots: they flow, and would survive a failover.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The pod that takes writes, or etcd's leader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary: Option<String>,
    /// A number that every change of primary raises.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
    /// The major version of PostgreSQL's data. It trails spec.version until an upgrade is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub major_version: Option<u32>,
    /// How far a standby of PostgreSQL is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbyStatus>,
    /// The durability mode in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub durability: Option<Mode>,
    /// Where the data came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The name of its present history in a repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<String>,
    /// What spec.backup.repository holds of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovery>,
    /// The restore or the base backup that is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// Where it differs from what the spec suggests, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The build that the instances run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// How many instances are ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_instances: Option<u8>,
    /// Every instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// What is being done.
    pub step: String,
    /// How much of it is done.
    pub percent: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    /// Initialized: created empty. Restored: from a backup. Adopted: found on existing volumes.
    /// Cloned: copied from a running server. Promoted: it was a standby.
    #[serde(rename = "type")]
    pub kind: OriginKind,
    /// The database that it was restored from, as NAMESPACE/NAME, a server's address, or a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// That database's lineage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<String>,
    /// The backup that was restored.
    #[serde(rename = "backupID", default, skip_serializing_if = "Option::is_none")]
    pub backup_id: Option<String>,
    /// The position in the log up to which it was restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<String>,
    /// After a snapshot: the epoch of that database whose log it followed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
    /// The time up to which it has every commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// After a promotion: how much of the source's log is known to be missing here.
    #[serde(rename = "leftBehindBytes", default, skip_serializing_if = "Option::is_none")]
    pub left_behind_bytes: Option<u64>,
    /// After a promotion: what is known of the data that stayed with the source. After a restore or a clone:
    /// what was disabled, since it would act on the outside as the source does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}", self.kind)?;
        let parts = [
            ("from", &self.source),
            ("as of", &self.time),
            ("at position", &self.position),
            ("by way of the backup", &self.backup_id),
        ];
        let mut known = parts.iter().filter_map(|(words, value)| Some((words, value.as_ref()?)));
        known.try_for_each(|(words, value)| write!(out, " {words} {value}"))?;
        self.message.iter().try_for_each(|message| write!(out, ": {message}"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum OriginKind {
    #[default]
    Initialized,
    Restored,
    Adopted,
    Cloned,
    Promoted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InstanceStatus {
    /// The name of the pod and of its volume claim.
    pub name: String,
    /// Whether it serves as the primary, or streams from it.
    pub ready: bool,
    /// What it is doing, or waiting for.
    pub state: String,
    /// The node that it runs on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}
