//! The kind Etcd.

use std::fmt;
use std::str::FromStr;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::tls::Rotation;
use crate::database::{DatabaseSpec, DatabaseStatus, Reserved};
use crate::scalar::{ObjectName, Period};

/// The cluster to run.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Etcd",
    plural = "etcds",
    category = "holdfast",
    namespaced,
    status = "DatabaseStatus",
    doc = "An etcd cluster of 1, 3, 5 or 7 members.",
    validation = Rule::new(crate::database::NAME_RULE).message(crate::database::NAME_MEND)
)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.instances in [1, 3, 5, 7]",
        "fieldPath": ".instances",
        "message": "must be 1, 3, 5 or 7: an even size survives no more losses than the odd one below it",
    },
    {
        "rule": "string(self.version).matches('^3[.](5[.](1[6-9]|[2-9][0-9]|[1-9][0-9]{2})|6[.][0-9]{1,3})$')",
        "fieldPath": ".version",
        "message": "Holdfast runs etcd 3.5 from 3.5.16 on and 3.6, and skips no minor version: name a whole release of those, such as \"3.5.16\"",
    },
    {
        "rule": "!isQuantity(string(self.storage.size)) || !quantity(string(self.storage.size)).isLessThan(quantity('1G'))",
        "fieldPath": ".storage.size",
        "message": "must be at least 1G, since etcd's log alone takes a few hundred megabytes",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct EtcdSpec {
    #[serde(flatten)]
    pub database: DatabaseSpec,
    /// How clients connect. Members always use mutual TLS among themselves.
    #[serde(default)]
    pub tls: Tls,
    /// How long old revisions stay readable before they are compacted.
    #[serde(default = "default_keep_history")]
    pub keep_history: Period,
    /// When to give up on a member.
    #[serde(default)]
    pub failover: Replacement,
}

fn default_keep_history() -> Period {
    Period("1h".into())
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    /// How long a member's node may be down, or its volume lost, before the volume is deleted and
    /// the member is replaced by a new one elsewhere.
    #[serde(default = "default_rebuild_after")]
    pub rebuild_after: Period,
}

impl Default for Replacement {
    fn default() -> Self {
        Replacement { rebuild_after: default_rebuild_after() }
    }
}

fn default_rebuild_after() -> Period {
    Period("5m".into())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.mode == 'Provided' ? has(self.serverSecret) : !has(self.serverSecret) && !has(self.clientSecret)",
    "message": "mode Provided needs a serverSecret, and the other modes take no Secret",
}]))]
pub struct Tls {
    /// Generated: mutual TLS with Holdfast's certificates. Provided: with yours. None: anyone who
    /// reaches the Service can read and write, unencrypted.
    #[serde(default)]
    pub mode: TlsMode,
    /// A Secret with the server's tls.crt and tls.key, and the ca.crt that signs it and the clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub server_secret: Option<String>,
    /// A Secret whose tls.crt and tls.key are copied into NAME-app.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub client_secret: Option<String>,
    #[serde(flatten)]
    pub rotation: Rotation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum TlsMode {
    #[default]
    Generated,
    Provided,
    None,
}

/// An etcd that Holdfast does not run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct External {
    /// The client URL of each member, such as https://10.0.0.1:2379.
    #[schemars(with = "Vec<Endpoint>", length(min = 1, max = 9))]
    pub endpoints: Vec<String>,
    /// For https: a Secret with the ca.crt that signs the members, and a client's tls.crt and tls.key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub tls_secret: Option<String>,
    /// The image that drills run. Default: the official one of the members' version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 280, "x-kubernetes-validations" = [{
    "rule": r"self.matches(r'^https?://([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}/?$')",
    "message": "must be one member's URL with its scheme and port, such as https://10.0.0.1:2379",
}]))]
pub struct Endpoint(pub String);

/// A version of etcd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Release {
    pub major: u16,
    pub minor: u16,
    pub patch: u16,
}

impl External {
    /// The one kind that is backed up where Holdfast does not run it.
    pub const KIND: super::Kind = super::Kind::Etcd;
}

impl Release {
    /// The oldest that Holdfast runs. Backups of an earlier one are drilled and restored on this.
    pub const OLDEST: Release = Release::new(5, 16);

    pub const fn new(minor: u16, patch: u16) -> Self {
        Release { major: 3, minor, patch }
    }

    /// Such as `3.5`.
    pub fn series(self) -> String {
        format!("{}.{}", self.major, self.minor)
    }

    /// Whether `next` is of this minor version or of the one after it.
    pub fn leads_to(self, next: Release) -> bool {
        self.major == next.major && matches!(next.minor.checked_sub(self.minor), Some(0 | 1))
    }
}

impl FromStr for Release {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = text.trim().split(['.', '-', '+']).map(|part| part.parse().ok());
        let mut read = || {
            Some(Release {
                major: numbers.next()??,
                minor: numbers.next()??,
                patch: numbers.next()??,
            })
        };
        read().ok_or_else(|| format!("{text:?} is not a release of etcd: write one such as 3.5.16"))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl TryFrom<String> for Release {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Release> for String {
    fn from(release: Release) -> String {
        release.to_string()
    }
}

pub(crate) const RESERVED: &[Reserved] = &[
    Reserved {
        names: &["auto-compaction-mode", "auto-compaction-retention"],
        why: "could compact what has not been archived: remove it, and set spec.keepHistory",
    },
    Reserved {
        names: &["force-new-cluster", "unsafe-no-fsync"],
        why: "could lose acknowledged writes: remove it",
    },
    Reserved {
        names: &[
            "auto-tls",
            "cert-file",
            "client-cert-allowed-hostname",
            "client-cert-auth",
            "client-cert-file",
            "client-key-file",
            "key-file",
            "trusted-ca-file",
        ],
        why: "decides how clients connect: remove it, and set spec.tls",
    },
    Reserved {
        names: &[
            "compact-hash-check-time",
            "corrupt-check-time",
            "experimental-compact-hash-check-enabled",
            "experimental-compact-hash-check-time",
            "experimental-corrupt-check-time",
            "experimental-initial-corrupt-check",
        ],
        why: "stops the whole cluster for one corrupt member, which Holdfast finds and replaces by itself: remove it",
    },
    Reserved {
        names: &[
            "advertise-client-urls",
            "config-file",
            "data-dir",
            "discovery",
            "discovery-endpoints",
            "discovery-srv",
            "discovery-token",
            "experimental-peer-skip-client-san-verification",
            "h",
            "help",
            "initial-advertise-peer-urls",
            "initial-cluster",
            "initial-cluster-state",
            "initial-cluster-token",
            "listen-client-http-urls",
            "listen-client-urls",
            "listen-peer-urls",
            "log-format",
            "log-outputs",
            "name",
            "peer-auto-tls",
            "peer-cert-allowed-cn",
            "peer-cert-allowed-hostname",
            "peer-cert-file",
            "peer-client-cert-auth",
            "peer-client-cert-file",
            "peer-client-key-file",
            "peer-key-file",
            "peer-skip-client-san-verification",
            "peer-trusted-ca-file",
            "proxy",
            "strict-reconfig-check",
            "version",
            "wal-dir",
        ],
        why: crate::database::SET_BY_HOLDFAST,
    },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_as_servers_print_it() {
        let read = |text: &str| text.parse::<Release>().ok();
        assert_eq!(["3.6.1", "3.6.1-rc.2\n"].map(read), [Some(Release::new(6, 1)); 2]);
        assert_eq!(["3.6", "v3.6.1", "", "3.6.99999"].map(read), [None; 4]);
    }

    #[test]
    fn fuzzed_releases_survive_printing() {
        holdfast_fuzz::text(&["3.5.16", "3.6.1-rc.2"], |text| {
            let release: Release = text.parse().ok()?;
            assert!(release.to_string().parse() == Ok(release) && release.leads_to(release));
            Some(())
        });
    }
}
