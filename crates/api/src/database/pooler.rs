//! PgBouncer in front of a PostgreSQL: its fields, and what it and the instances tell each other.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::pod_template::PodTemplate;
use crate::database::service::Exposure;
use crate::database::{Kind, Reserved, Resources, SET_BY_HOLDFAST};
use crate::protocol::record::{Epoch, Ordinal};
use crate::scalar::Scalar;

pub const DEFAULT_IMAGE: &str = "ghcr.io/cloudnative-pg/pgbouncer:1.25.2";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pooler {
    /// How many pods to run.
    #[serde(default = "default_instances")]
    #[schemars(range(min = 1, max = 32))]
    pub instances: u8,
    #[serde(flatten)]
    pub pooling: Pooling,
    /// An image with PgBouncer 1.21 or later on its PATH. Default: CloudNativePG's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// Requests and limits of each pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Merged into the pods, as the database's own is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
    /// Its Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<Exposure>,
}

fn default_instances() -> u8 {
    2
}

/// The part that a pod's agent is told.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Pooling {
    /// For how long a client has a server's connection. A switchover ends a Session, and holds a Transaction.
    #[serde(default)]
    pub mode: PoolMode,
    /// Settings of PgBouncer, such as default_pool_size.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, Scalar>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PoolMode {
    #[default]
    Transaction,
    Session,
}

pub const RESERVED: &[Reserved] = &[
    Reserved { names: &["pool_mode"], why: "follows the field mode: remove it, and set that" },
    Reserved {
        names: &[
            "admin_users",
            "auth_*",
            "client_tls_ca_file",
            "client_tls_cert_file",
            "client_tls_key_file",
            "conffile",
            "listen_addr",
            "listen_port",
            "logfile",
            "pidfile",
            "server_tls_ca_file",
            "server_tls_cert_file",
            "server_tls_key_file",
            "server_tls_sslmode",
            "unix_socket_*",
            "user",
        ],
        why: SET_BY_HOLDFAST,
    },
];

impl Pooler {
    /// `field` is where in the resource it stands.
    pub fn check(&self, field: &str) -> Result<(), String> {
        let parameters = &self.pooling.parameters;
        Kind::Postgres.check_against(RESERVED, field, parameters)?;
        // PgBouncer's file has no quotes.
        if let Some((name, _)) =
            parameters.iter().find(|(_, value)| value.to_string().contains(char::is_control))
        {
            return Err(format!(
                "{field}.parameters.{name} must be one line: remove the line break"
            ));
        }
        self.pod_template.iter().try_for_each(|template| template.check(field))?;
        self.service.iter().try_for_each(|one| one.metadata.check(&format!("{field}.service")))
    }
}

/// What an instance says to a pooler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub ordinal: Ordinal,
    pub epoch: Epoch,
    pub serves: Serves,
    /// From the primary: the replicas that stream from it.
    pub streaming: Vec<Ordinal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Serves {
    Writes,
    Reads,
    /// It is not ready, or is about to stop.
    #[serde(other)]
    Nothing,
}

/// A pooler's request, which an instance answers as soon as its offer is no longer the one `seen`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Poll {
    pub pooler: String,
    pub seen: Option<Offer>,
    /// It has seen that the instance serves nothing, and has no transaction there.
    pub released: bool,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_parameter_cannot_carry_another_or_open_the_console() {
        let check = |name: &str, value: &str| {
            let pooler: Pooler =
                serde_json::from_value(json!({"parameters": {name: value}})).unwrap();
            pooler.check("spec.pooler")
        };
        assert_eq!(check("server_check_query", "SELECT 'a;#$'"), Ok(()));
        for (name, value) in
            [("verbose", "0\nauth_type = any"), ("Auth_Type", "any"), ("%include", "x")]
        {
            let why = check(name, value).unwrap_err();
            assert!(why.starts_with("spec.pooler.parameters") && why.contains(name), "{why}");
        }
    }
}
