//! What every kind of database has in its spec and its status.

use std::collections::BTreeMap;
use std::fmt;

use kube::core::ApiResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alias::{Alias, RoleLabels};
use crate::archive::{Archiving, Recovery};
use crate::condition::Condition;
use crate::etcd::Release;
use crate::maintenance::MaintenanceWindow;
use crate::pod_template::PodTemplate;
use crate::replication::Mode;
use crate::restore::FirstData;
use crate::scalar::{Scalar, Size, Version};
use crate::service::Exposure;
use crate::standby::StandbyStatus;
use crate::{Etcd, MySQL, Postgres};

pub(crate) const NAME_RULE: &str =
    "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')";
pub(crate) const NAME_MEND: &str = "metadata.name must start with a letter and have at most 50 lower-case letters, digits and dashes";
pub(crate) const SET_BY_HOLDFAST: &str =
    "is set by Holdfast, which could not run the server otherwise: remove it";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Kind {
    Postgres,
    MySQL,
    Etcd,
}

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Postgres, Kind::MySQL, Kind::Etcd];

    pub fn resource(self) -> ApiResource {
        match self {
            Kind::Postgres => ApiResource::erase::<Postgres>(&()),
            Kind::MySQL => ApiResource::erase::<MySQL>(&()),
            Kind::Etcd => ApiResource::erase::<Etcd>(&()),
        }
    }

    /// The part of a version that decides the format of the data, such as `17` or `3.5`.
    pub fn series(self, version: &str) -> String {
        match self {
            Kind::Postgres => version.chars().take_while(char::is_ascii_digit).collect(),
            Kind::MySQL => {
                let numbers = version.split('-').next().unwrap_or_default().split('.');
                numbers.take(2).collect::<Vec<_>>().join(".")
            }
            Kind::Etcd => version.parse().map_or(version.into(), Release::series),
        }
    }

    /// Says why a backup of one version cannot be restored into another, if so.
    pub fn check_restore(self, backup: &str, into: &str) -> Result<(), String> {
        let (fits, mend) = match self {
            Kind::Postgres => (self.series(backup) == self.series(into), "that version"),
            Kind::MySQL => (is_of_series(backup, &self.series(into)), "that version"),
            Kind::Etcd => (
                backup.parse::<Release>()?.leads_to(into.parse()?),
                "that minor version, or the next",
            ),
        };
        fits.then_some(())
            .ok_or_else(|| format!("the backup is of {self} {backup}: restore it into {mend}"))
    }

    /// The same for a logical backup, which a later version can read too.
    pub fn check_load(self, backup: &str, into: &str) -> Result<(), String> {
        let numbers = |version| -> Vec<u32> {
            self.series(version).split('.').map_while(|number| number.parse().ok()).collect()
        };
        let (backup_numbers, into) = (numbers(backup), numbers(into));
        // A version such as MySQL's "9" stands for the latest of its kind.
        (into >= backup_numbers || backup_numbers.starts_with(&into)).then_some(()).ok_or_else(
            || {
                format!(
                    "the backup is of {self} {backup}: restore it into that version, or a later one"
                )
            },
        )
    }

    /// Parameters that Holdfast sets itself, and why a spec may not.
    pub fn reserved_parameters(self) -> &'static [Reserved] {
        match self {
            Kind::Postgres => crate::postgres::RESERVED,
            Kind::MySQL => crate::mysql::RESERVED,
            Kind::Etcd => crate::etcd::RESERVED,
        }
    }

    /// What a parameter's name may hold after its first letter, beside letters and digits.
    pub fn parameter_punctuation(self) -> &'static str {
        match self {
            Kind::Postgres => "_.",
            Kind::MySQL => "_.-",
            Kind::Etcd => "-",
        }
    }

    /// The words that the server drops from the front of a parameter's name.
    pub fn parameter_prefixes(self) -> &'static [&'static str] {
        if self == Kind::MySQL { &crate::mysql::PREFIXES } else { &[] }
    }

    /// Whether a replica takes the backups, where there is one.
    pub fn backs_up_replicas(self) -> bool {
        self == Kind::MySQL
    }

    /// Removes from a spec what holds only for the database of that name, or only for now.
    pub fn leave_out_of_copy(self, spec: &mut serde_json::Value) {
        let certificate = (self != Kind::Etcd).then_some("tls");
        let fields = ["service", "readService", "pooler", "readPooler", "paused", "hibernated"]
            .into_iter()
            .chain(["standby", "clone", "aliases", "roleLabels"])
            .chain(certificate);
        if let Some(spec) = spec.as_object_mut() {
            fields.for_each(|field| drop(spec.remove(field)));
        }
        // The Secret stays the original's, whose clients would lose their password.
        let users =
            spec.get_mut("users").and_then(serde_json::Value::as_array_mut).into_iter().flatten();
        for user in users
            .filter_map(serde_json::Value::as_object_mut)
            .filter(|user| user.contains_key("passwordSecret"))
        {
            user.remove("rotateEvery");
        }
    }

    /// Says which parameter cannot be used, if any.
    pub fn check_parameters(self, parameters: &BTreeMap<String, Scalar>) -> Result<(), String> {
        self.check_against(self.reserved_parameters(), "spec", parameters)
    }

    /// The same for the `parameters` under `field`.
    pub(crate) fn check_against(
        self,
        reserved: &[Reserved],
        field: &str,
        parameters: &BTreeMap<String, Scalar>,
    ) -> Result<(), String> {
        for (name, value) in parameters {
            let allowed = |letter: char| {
                letter.is_ascii_alphanumeric() || self.parameter_punctuation().contains(letter)
            };
            if !name.starts_with(|first: char| first.is_ascii_alphabetic())
                || !name.chars().all(allowed)
            {
                return Err(format!(
                    "{field}.parameters: `{name}` is not a parameter's name: correct or remove it"
                ));
            }
            if value.to_string().contains('\0') {
                return Err(format!("{field}.parameters.{name} holds a NUL character: remove it"));
            }
            if let Some(reserved) = reserved.iter().find(|one| one.covers(self, name)) {
                return Err(format!("{field}.parameters.{name} {}", reserved.why));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

/// Whether a version such as `8.4.2` starts with the numbers of `series`.
pub fn is_of_series(version: &str, series: &str) -> bool {
    format!("{version}.").starts_with(&format!("{series}."))
}

pub struct Reserved {
    /// One that ends in `*` stands for all that start so. Dashes and underscores count alike.
    pub names: &'static [&'static str],
    /// Follows the parameter's name in the refusal.
    pub why: &'static str,
}

impl Reserved {
    fn covers(&self, kind: Kind, name: &str) -> bool {
        let name = name.to_ascii_lowercase().replace('-', "_");
        let unprefixed = |name: &&str| {
            name.split_once('_')
                .filter(|(first, _)| kind.parameter_prefixes().contains(first))
                .map(|(first, _)| first.len() + 1)
        };
        let mut bare = &*name;
        while let Some(length) = unprefixed(&bare) {
            bare = &bare[length..];
        }
        self.names.iter().map(|reserved| reserved.replace('-', "_")).any(|reserved| match reserved
            .strip_suffix('*')
        {
            Some(stem) => bare.starts_with(stem),
            None => bare == reserved,
        })
    }

    /// The same as a regular expression, for the API server.
    pub fn pattern(&self, kind: Kind) -> String {
        let prefixes = match kind.parameter_prefixes() {
            [] => String::new(),
            words => format!("(({})_)*", words.join("|")),
        };
        let names = self.names.join("|").replace('-', "_").replace('*', ".*");
        format!("(?i)^{prefixes}({names})$").replace('_', "[-_]")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseSpec {
    /// A tag of the official image, such as "17" or "17.6", for MySQL "8.4", or for etcd "3.5.16".
    /// It is resolved to one build, once.
    pub version: Version,
    /// An image to run in place of the official one, with the same layout and major version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// How many servers to run, each on a volume of its own: 1 to 9, or for etcd 1, 3, 5 or 7.
    #[serde(default = "default_instances")]
    #[schemars(range(min = 1, max = 9))]
    pub instances: u8,
    /// Each instance's volume.
    pub storage: InstanceStorage,
    /// Requests and limits of each instance. The server's memory settings follow them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Settings of the server, as strings, numbers or booleans.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, Scalar>,
    /// Merged into the pods: scheduling, sidecars, volumes, environment and labels. A change replaces them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
    /// The Service NAME-rw, or etcd's NAME-client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<Exposure>,
    /// More Services, under names of your choice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub aliases: Vec<Alias>,
    /// Labels that follow a pod's role, with no restart. The pods have none of them while another holds the name of an alias.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role_labels: Option<RoleLabels>,
    /// Takes a base backup at once, and archives the log continuously.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<Archiving>,
    /// Where the first data comes from. It is read only while there is no data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<FirstData>,
    /// A change that restarts a working instance waits for one of these. Default: it does not wait.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 14))]
    pub maintenance_windows: Vec<MaintenanceWindow>,
    /// The operator changes nothing but the status. The database runs, fails over and archives.
    #[serde(default)]
    pub paused: bool,
    /// Stops every instance, and keeps the volumes.
    #[serde(default)]
    pub hibernated: bool,
    /// What deleting this resource does to its volumes and Secrets: Retain keeps them, and
    /// applying the resource again adopts them. Delete removes them. Backups are always kept.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

fn default_instances() -> u8 {
    3
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// The size, such as 10Gi. It can grow where the storage class allows that.
    pub size: Size,
    /// The storage class. Default: the cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class_name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.growTo) || !isQuantity(string(self.growTo)) || !isQuantity(string(self.size)) \
             || !quantity(string(self.growTo)).isLessThan(quantity(string(self.size)))",
    "fieldPath": ".growTo",
    "message": "must be at least the size: raise or remove it",
}]))]
pub struct InstanceStorage {
    #[serde(flatten)]
    pub volume: Storage,
    /// The volumes grow by themselves up to this size, by half each time one is 80% full. They then never shrink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grow_to: Option<Size>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the scheduler reserves, such as {cpu: 1, memory: 2Gi}.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Scalar>,
    /// The most that an instance may use.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Scalar>,
}

impl Resources {
    /// The memory that the server should plan for: the limit, or else the request.
    pub fn memory(&self) -> Option<&Scalar> {
        self.limits.get("memory").or(self.requests.get("memory"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// The schema of a field that names another object.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 253, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')",
    "message": "must be the name of an object in this namespace: lower-case letters, digits, dashes and dots",
}]))]
pub struct ObjectName(pub String);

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
    /// After a promotion: what is known of the data that stayed with the source.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str, value: &str) -> Result<(), String> {
        Kind::Postgres.check_parameters(&[(name.into(), Scalar::Text(value.into()))].into())
    }

    #[test]
    fn a_reserved_parameter_is_refused_by_name_in_any_case() {
        assert!(
            check("Synchronous_Commit", "off")
                .unwrap_err()
                .starts_with("spec.parameters.Synchronous_Commit ")
        );
        assert_eq!(check("pg_stat_statements.max", "it's\nfine"), Ok(()));
    }

    #[test]
    fn a_reserved_option_of_mysql_is_refused_however_it_is_spelled() {
        let check =
            |name: &str| Kind::MySQL.check_parameters(&[(name.into(), Scalar::Flag(true))].into());
        for name in [
            "sync-binlog",
            "loose_skip-log-bin",
            "Rpl_Semi_Sync_Source_Timeout",
            "skip_grant_tables",
        ] {
            assert!(check(name).unwrap_err().contains(name));
        }
        assert_eq!(
            ["log_bin_trust_function_creators", "port_open_timeout", "skip"].map(check),
            [Ok(()), Ok(()), Ok(())]
        );
    }

    #[test]
    fn mysql_restores_into_a_tag_of_its_own_series() {
        let fits = |backup, into| Kind::MySQL.check_restore(backup, into).is_ok();
        assert!(fits("8.4", "8.4.2-oracle") && fits("9.6", "9") && fits("9.6", "9-oracle"));
        assert!(!fits("8.4", "9") && !fits("9.10", "9.1"));
    }

    #[test]
    fn etcd_restores_into_its_own_minor_version_or_the_next() {
        let fits = |backup, into| Kind::Etcd.check_restore(backup, into).is_ok();
        assert!(fits("3.5.20", "3.5.16") && fits("3.4.23", "3.5.16") && fits("3.5.16", "3.6.0"));
        assert!(!fits("3.4.23", "3.6.0") && !fits("3.6.0", "3.5.16"));
    }

    #[test]
    fn a_name_cannot_carry_another_setting() {
        for name in ["work_mem = 1\nfsync", "", "a b", "#a", "include"] {
            assert!(check(name, "off").is_err(), "{name}");
        }
    }
}
