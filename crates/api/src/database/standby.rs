//! A PostgreSQL that follows a source outside itself, or starts as a copy of one.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::repository::Location;
use crate::backup::restore::{Query, SourceName};
use crate::protocol::record::{Ordinal, Position};
use crate::scalar::ObjectName;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.server) != has(self.repository)",
        "message": "a standby has one source: set either server or repository",
    },
    {
        "rule": "has(self.repository) || !has(self.source) && !has(self.lineage)",
        "message": "source and lineage name a database in a repository: remove them",
    },
    {
        "rule": "has(self.server) || !has(self.slot)",
        "message": "slot is for a server: remove it",
    },
]))]
pub struct StandbySpec {
    /// A running PostgreSQL to stream from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<Remote>,
    /// A replication slot on that server, which keeps the log while the standby is away. It is
    /// created if it is missing, and dropped at the promotion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[a-z0-9_]{1,63}$"))]
    pub slot: Option<String>,
    /// The name of a Repository in this namespace, whose archive to replay.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub repository: Option<String>,
    /// The database in the repository: NAME or NAMESPACE/NAME. Default: the one of this name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<SourceName>")]
    pub source: Option<String>,
    /// One of that database's histories. Default: the latest, if that is clear.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub lineage: Option<String>,
}

// A running PostgreSQL, and how to sign in to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Remote {
    /// Its name or its address, with no port.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[A-Za-z0-9][-A-Za-z0-9_.]*$') || self.matches('^[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*$')",
        "message": "must be one name or address, with no scheme and no port",
    }]))]
    pub host: String,
    /// Its port.
    #[serde(default = "default_port")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: u16,
    /// The name of a Secret in this namespace, with `password` or with `tls.crt` and `tls.key`.
    /// It may also have `username`, and `ca.crt` to check the server's certificate with.
    #[schemars(with = "ObjectName")]
    pub secret: String,
    /// A role that may replicate. Default: the Secret's `username`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub user: Option<String>,
    /// As libpq's sslmode. Default: VerifyFull if the Secret has `ca.crt`, and otherwise Require.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssl_mode: Option<SslMode>,
}

fn default_port() -> u16 {
    5432
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum SslMode {
    Disable,
    Require,
    VerifyCA,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Server { remote: Remote, slot: Option<String> },
    Archive { repository: Box<Location>, query: Query },
}

impl Source {
    pub fn secrets(&self) -> Vec<String> {
        match self {
            Source::Server { remote, .. } => vec![remote.secret.clone()],
            Source::Archive { repository, .. } => repository.secrets().into_iter().collect(),
        }
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Source::Server { remote, .. } => write!(out, "{}:{}", remote.host, remote.port),
            Source::Archive { repository, query } => {
                write!(out, "{} in the Repository {}", query.database, repository.name)
            }
        }
    }
}

/// What the agents of a database with no record are to follow. It outlives the spec's field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub source: Source,
    pub major: u32,
    /// The instance that follows the source. The others follow that one.
    pub leader: Ordinal,
    /// It only ever wanted a copy, and so does not catch up.
    pub is_clone: bool,
    pub promote: bool,
    /// The leader may promote, and so no other can take its place while it has its volume.
    pub pinned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    /// How far its copy has replayed, if it has one.
    pub position: Option<Position>,
    pub follows: bool,
    /// Why it cannot copy or follow, or what its image lacks for the copy.
    pub trouble: Option<String>,
    /// From the leader: how much of the source's log it is known to lack.
    pub behind_bytes: Option<u64>,
    pub last_commit_at: Option<Time>,
    /// From the leader: it has caught up as far as it can, and waits to be pinned.
    pub may_promote: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StandbyStatus {
    /// What it follows.
    pub source: String,
    /// The pod that follows that, and is promoted. The others follow this one.
    pub leader: String,
    /// The position in the log up to which it has replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<String>,
    /// How much of the source's log it has yet to receive, as of the last that it heard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub behind_bytes: Option<u64>,
    /// When the source made the last commit that it has replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit_at: Option<Time>,
}
