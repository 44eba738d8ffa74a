//! The times at which a database's instances may be restarted.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::schedule::{CronLine, Zone};
use crate::scalar::Age;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MaintenanceWindow {
    /// When it opens: five cron fields, such as "0 2 * * 6", or such as @daily.
    #[schemars(with = "CronLine")]
    pub schedule: String,
    /// How long it stays open, such as 4h.
    pub duration: Age,
    /// The zone of the cron fields, such as Europe/Berlin. Default: UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Zone>")]
    pub time_zone: Option<String>,
}
