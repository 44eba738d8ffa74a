//! The fields of the databases that have one primary and replicas.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::service::Exposure;
use crate::database::tls::ServerTls;
use crate::scalar::Period;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicationSpec {
    /// Strict: a commit is on at least two volumes, and writes wait while that is impossible.
    /// Available: the same, but a primary with no replica goes on alone. Async: a commit waits for
    /// no replica, and a failover can lose writes. Auto: Strict from 3 instances, else Available.
    #[serde(default)]
    pub durability: Durability,
    /// When to give up on an instance.
    #[serde(default)]
    pub failover: Failover,
    /// The Service NAME-ro.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_service: Option<Exposure>,
    /// The certificates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<ServerTls>,
}

/// The rule of a [`ReplicationSpec`], for the struct that it is part of.
pub(crate) fn strict_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.durability != 'Strict' || self.instances > 1",
        "fieldPath": ".durability",
        "message": "Strict keeps every commit on two volumes: set instances to 2 or more, or durability to Auto",
    })
}

pub(crate) fn file_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "!has(self.restore) || !has(self.restore.file)",
        "fieldPath": ".restore.file",
        "message": "only etcd is restored from a file: remove it, and name a Backup or a source",
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Durability {
    #[default]
    Auto,
    Strict,
    Available,
    Async,
}

impl Durability {
    pub fn mode(self, instances: u8) -> Mode {
        match self {
            Durability::Auto if instances < 3 => Mode::Available,
            Durability::Auto | Durability::Strict => Mode::Strict,
            Durability::Available => Mode::Available,
            Durability::Async => Mode::Async,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Strict,
    Available,
    Async,
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// How long the primary may be silent or hung before it is replaced.
    #[serde(default = "default_after")]
    pub after: Period,
    /// How long an instance's node may be down, or its volume lost, before the volume is deleted
    /// and the instance is rebuilt elsewhere from the primary.
    #[serde(default = "default_rebuild_after")]
    pub rebuild_after: Period,
}

impl Default for Failover {
    fn default() -> Self {
        Failover { after: default_after(), rebuild_after: default_rebuild_after() }
    }
}

fn default_after() -> Period {
    Period("2s".into())
}

fn default_rebuild_after() -> Period {
    Period("30m".into())
}
