//! The fields of the databases that have one primary and replicas.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::service::Exposure;
use crate::database::tls::ServerTls;
use crate::scalar::Period;

const AFTER: Duration = Duration::from_secs(2);
const UNREACHABLE_AFTER: Duration = Duration::from_millis(700);
const MAX_REPLICA_LAG: Duration = Duration::from_secs(60);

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
    /// A replica whose data is older than this leaves the Service NAME-ro, until it is within half
    /// of it. It is at least 2s, and 1m by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_replica_lag: Option<Period>,
    /// The certificates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<ServerTls>,
}

impl ReplicationSpec {
    pub fn max_replica_lag(&self) -> Result<Duration, String> {
        let lag = self.max_replica_lag.as_ref().map_or(Ok(MAX_REPLICA_LAG), Period::duration)?;
        let refusal =
            "spec.maxReplicaLag: lag is known only to half a second, so allow at least 2s";
        (lag >= Duration::from_secs(2)).then_some(lag).ok_or(refusal.into())
    }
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
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.unreachableAfter) || duration(self.unreachableAfter) <= duration(self.after)",
    "fieldPath": ".unreachableAfter",
    "message": "cannot be longer than failover.after: raise that too",
}]))]
pub struct Failover {
    /// How long the primary's server or disk may hang before it is replaced.
    #[serde(default = "default_after")]
    pub after: Period,
    /// How long the primary's node may answer nothing at all before it is replaced. The default is
    /// 700ms, unless `after` is raised: then a lost node and an ended container wait for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unreachable_after: Option<Period>,
    /// How long an instance's node may be down, or its volume lost, before the volume is deleted
    /// and the instance is rebuilt elsewhere from the primary.
    #[serde(default = "default_rebuild_after")]
    pub rebuild_after: Period,
}

impl Default for Failover {
    fn default() -> Self {
        let (after, rebuild_after) = (default_after(), default_rebuild_after());
        Failover { after, unreachable_after: None, rebuild_after }
    }
}

impl Failover {
    /// `None` for whoever has asked for more patience, and not for this.
    pub fn unreachable_after(&self) -> Result<Option<Duration>, String> {
        let after = self.after.duration()?;
        let given = self.unreachable_after.as_ref().map(Period::duration).transpose()?;
        Ok(given.or((after <= AFTER).then_some(UNREACHABLE_AFTER.min(after))))
    }
}

fn default_after() -> Period {
    Period(format!("{}s", AFTER.as_secs()))
}

fn default_rebuild_after() -> Period {
    Period("30m".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn whoever_has_raised_after_gets_no_quicker_failover_unasked() {
        let millis = [
            json!({}),
            json!({"after": "500ms"}),
            json!({"after": "10s"}),
            json!({"after": "10s", "unreachableAfter": "1s"}),
        ]
        .map(|spec| Failover::deserialize(spec).unwrap().unreachable_after().unwrap())
        .map(|time| time.map(|time| time.as_millis()));
        assert_eq!(millis, [Some(700), Some(500), None, Some(1000)]);
    }
}
