//! A database's continuous archive: the field that asks for it, and what status says of it.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scalar::ObjectName;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Archiving {
    /// The name of a Repository in this namespace.
    #[schemars(with = "ObjectName")]
    pub repository: String,
    /// Drill the first backup, and then one a week, unless the database has a BackupSchedule.
    #[serde(default = "crate::scalar::yes")]
    pub verify: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    /// The Repository that this describes.
    pub repository: String,
    /// The latest stretches of time to which it can be restored, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    /// The latest backups that a restore can start from, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backups: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    /// The history that it is part of.
    pub lineage: String,
    /// The earliest time.
    pub from: Time,
    /// The latest time. There is none while the archive keeps up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    /// Its name in the repository.
    #[serde(rename = "backupID")]
    pub backup_id: String,
    /// When it completed.
    pub finished_at: Time,
    /// Its size in the repository.
    pub stored_bytes: u64,
    /// Whether it builds on earlier backups.
    #[serde(default)]
    pub incremental: bool,
}

/// A time as the API server stores it, which is without a fraction.
pub fn whole_second(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// Such as "from A to B, and from C to now".
pub fn describe(windows: &[Window]) -> String {
    let one = |window: &Window| {
        let until = window.until.as_ref().map_or("now".into(), |until| until.0.to_string());
        format!("from {} to {until}", window.from.0)
    };
    windows.iter().map(one).collect::<Vec<_>>().join(", and ")
}

/// The latest few windows, to follow a database's name in a sentence.
pub fn can_restore(windows: &[Window]) -> String {
    match &windows[windows.len().saturating_sub(5)..] {
        [] => "has no recovery window: no archived log continues a backup".into(),
        latest => format!("can be restored to any time {}", describe(latest)),
    }
}
