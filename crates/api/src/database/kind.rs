//! The kinds of database, and which of their versions can read each other's data.

use std::fmt;

use kube::core::ApiResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::EnumCount;

use crate::database::etcd::Release;
use crate::{Etcd, MySQL, Postgres};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, EnumCount,
)]
pub enum Kind {
    #[default]
    Postgres,
    MySQL,
    Etcd,
}

impl Kind {
    pub const ALL: [Kind; Kind::COUNT] = [Kind::Postgres, Kind::MySQL, Kind::Etcd];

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

    /// The version to restore a backup of `version` into.
    pub fn version_for(self, version: String) -> String {
        match self {
            Kind::Etcd if version.parse().is_ok_and(|own| Release::OLDEST > own) => {
                Release::OLDEST.to_string()
            }
            Kind::Postgres | Kind::MySQL | Kind::Etcd => version,
        }
    }

    /// The major version that the record keeps of data of this `series`, where upgrades convert the data.
    pub fn major(self, series: &str) -> Option<u32> {
        match self {
            Kind::Postgres => series.parse().ok(),
            Kind::MySQL | Kind::Etcd => None,
        }
    }

    /// What its users call the instance that takes writes.
    pub fn primary_title(self) -> &'static str {
        match self {
            Kind::Postgres | Kind::MySQL => "Primary",
            Kind::Etcd => "Leader",
        }
    }

    /// Whether a replica takes the backups, where there is one.
    pub fn backs_up_replicas(self) -> bool {
        match self {
            Kind::MySQL => true,
            Kind::Postgres | Kind::Etcd => false,
        }
    }

    pub fn has_poolers(self) -> bool {
        match self {
            Kind::Postgres => true,
            Kind::MySQL | Kind::Etcd => false,
        }
    }

    /// Whether `restore.file` can name a file that another tool has written.
    pub fn restores_files(self) -> bool {
        match self {
            Kind::Etcd => true,
            Kind::Postgres | Kind::MySQL => false,
        }
    }

    /// Removes from a spec what holds only for the database of that name, or only for now.
    pub fn leave_out_of_copy(self, spec: &mut serde_json::Value) {
        let certificate = match self {
            Kind::Postgres | Kind::MySQL => Some("tls"),
            Kind::Etcd => None,
        };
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
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

impl std::str::FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Kind::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            format!("the kinds are {}", Kind::ALL.map(|kind| kind.to_string()).join(", "))
        })
    }
}

/// Whether a version such as `8.4.2` starts with the numbers of `series`.
pub fn is_of_series(version: &str, series: &str) -> bool {
    format!("{version}.").starts_with(&format!("{series}."))
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
