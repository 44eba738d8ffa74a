//! The kind BackupSchedule: backups, drills and retention that run by themselves.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::retention::Retention;
use crate::backup::{
    Manner, Target, chain_rule, claim_rule, class_rule, external_rule, logical_rule, snapshot_rule,
};
use crate::condition::Condition;
use crate::scalar::{Age, ObjectName};

/// What to back up, when, and for how long to keep it.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "BackupSchedule",
    category = "holdfast",
    namespaced,
    status = "ScheduleStatus",
    doc = "Takes backups of a database on a timetable, proves them by restoring them, and expires old ones.",
    selectable = ".spec.target.name",
    validation = Rule::new("self.metadata.name.size() <= 63")
        .message("metadata.name must have at most 63 characters, since it becomes a label"),
    printcolumn = r#"{"name":"Target","type":"string","jsonPath":".spec.target.name"}"#,
    printcolumn = r#"{"name":"Schedule","type":"string","jsonPath":".spec.schedule"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Last","type":"date","jsonPath":".status.lastRunAt"}"#,
    printcolumn = r#"{"name":"Next","type":"string","jsonPath":".status.nextRunAt"}"#,
    printcolumn = r#"{"name":"Verified","type":"string","jsonPath":".status.conditions[?(@.type==\"Verified\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [
    chain_rule(),
    external_rule(),
    class_rule(),
    snapshot_rule(),
    claim_rule(),
    logical_rule(),
    {
        "rule": "self.verify || !has(self.verifyEvery)",
        "message": "verifyEvery is for drills, which are off: remove it, or set verify to true",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct BackupScheduleSpec {
    /// The database or the claim to back up.
    pub target: Target,
    /// The name of the Repository that stores the backups. Default: the target's
    /// spec.backup.repository, or else a volume that the schedule makes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<ObjectName>")]
    pub repository: Option<String>,
    /// Five cron fields, such as "0 3 * * *"; @hourly, @daily, @weekly, @monthly or @yearly; or
    /// such as "@every 90m", counted from when the schedule was created.
    #[schemars(with = "CronLine")]
    pub schedule: String,
    /// The zone of the cron fields, such as Europe/Berlin. Default: UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Zone>")]
    pub time_zone: Option<String>,
    /// Start no backup. The runs that pass meanwhile are not made up for.
    #[serde(default)]
    pub suspend: bool,
    #[serde(flatten)]
    pub manner: Manner,
    /// What to keep. Default: everything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Run a restore drill on the first backup, and then on later ones as verifyEvery asks.
    #[serde(default = "crate::scalar::yes")]
    pub verify: bool,
    /// The longest time between two drills, as far as the backups are that frequent. Default: 7d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify_every: Option<Age>,
    /// How many Completed Backup objects to keep, beside the last three Failed ones. Removing an
    /// object keeps what it stored.
    #[serde(default = "default_history_limit")]
    #[schemars(range(min = 1, max = 200))]
    pub history_limit: u8,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 256, "x-kubernetes-validations" = [{
    "rule": r"self.matches(r'^\s*(@(hourly|daily|midnight|weekly|monthly|yearly|annually)|@every\s+([0-9]{1,5}[wdhms]){1,5}|[^@\s]\S*(\s+\S+){4})\s*$')",
    "message": "must be five cron fields (minute, hour, day, month, weekday: leave out seconds, year and zone), \
                such as \"0 3 * * *\", or such as @daily or \"@every 90s\"",
}]))]
pub struct CronLine(pub String);

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 64, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[A-Z]') && self != 'Local' && timestamp('2000-01-01T00:00:00Z').getHours(self) >= 0",
    "message": "must be a name from the IANA time zone database, such as Europe/Berlin or UTC",
}]))]
pub struct Zone(pub String);

fn default_history_limit() -> u8 {
    30
}

/// What it has done, and what is next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: the next run can start on time. Completed: the last finished backup did. Verified:
    /// the last drill passed. Pruned: what has expired was last removed without a fault.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The Repository that the backups go to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The Backup that it last created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_backup: Option<String>,
    /// When it did so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_run_at: Option<Time>,
    /// When the next run is due. It lies in the past while that run waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_run_at: Option<Time>,
    /// The last drill that passed or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_drill: Option<LastDrill>,
    /// When it next tries to make a Repository, after that has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Time>,
    /// For the operator's own use: fingerprints of what it has acted on.
    #[serde(default)]
    pub seen: Seen,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastDrill {
    /// The Backup that was restored.
    pub backup: String,
    /// When that was created.
    pub backup_created_at: Time,
    /// When the drill ended.
    pub finished_at: Time,
    /// Whether it passed.
    pub passed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Seen {
    /// The timetable that nextRunAt follows.
    pub timetable: String,
    /// The data and the repository that lastDrill is about.
    pub subject: String,
    /// The state that retention last began with. It ends in ? while there is more to do.
    pub retention: String,
}
