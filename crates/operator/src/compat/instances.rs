//! A MySQLBackupSchedule's runs. Its timer is its status, so a new operator goes on where the last one was.

use std::time::Duration;

use anyhow::{Error, Result};
use holdfast_api::Backup;
use holdfast_api::condition::{PROGRESSING, Verdict};
use holdfast_compat::grtl;
use holdfast_plan::schedule::Timetable;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Manifest;
use crate::controllers::RESTING;
use crate::kube_api::{erase, has_code};

const LAST_RUN: &str = "lastScheduleTime";
const LAST_DRILL: &str = "lastDrillTime";
const LAST_INSTANCE: &str = "lastInstance";
const DRILL_EVERY: SignedDuration = SignedDuration::from_hours(7 * 24);

/// Returns when to look again. A run waits for the one before it, and those that were missed become one.
pub(super) async fn advance(
    manifest: &Manifest<'_>,
    cluster: &str,
    schedule: &str,
    status: &mut Value,
) -> Result<Duration> {
    let (Manifest { namespace, object, .. }, now) = (manifest, Timestamp::now());
    let time = |field: &str| status[field].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let created = object.creation_timestamp().map_or(now, |time| time.0);
    let timetable = Timetable::parse(schedule, None, created).map_err(Error::msg)?;
    let Some(due) = timetable.after(time(LAST_RUN).unwrap_or(created)) else { return Ok(RESTING) };
    if let Ok(wait) = due.duration_since(now).try_into() {
        return Ok(wait);
    }
    if let Some(name) = status[LAST_INSTANCE].as_str()
        && let Some(last) = namespace.get_as::<Backup>(name).await?
        && !last.status.unwrap_or_default().phase.is_finished()
    {
        let waiting = Verdict::yes(
            "WaitingForBackup",
            format!("the next run waits for the Backup {name} to end"),
        );
        manifest.tell(status, PROGRESSING, Some(waiting));
        return Ok(super::RETRY);
    }
    // By its slot's name, one that was made just before a crash is not made twice.
    let named_for = if now.duration_since(due) < SignedDuration::from_mins(1) { due } else { now };
    let verify = time(LAST_DRILL).is_none_or(|last| now.duration_since(last) >= DRILL_EVERY);
    let instance = erase(&grtl::new_instance(&json!(object), cluster, named_for, verify))?;
    match namespace.create(&instance).await {
        Err(error) if !has_code(&error, 409) => return Err(error),
        _ => {}
    }
    (status[LAST_RUN], status[LAST_INSTANCE]) = (json!(now), json!(instance.name_any()));
    if verify {
        status[LAST_DRILL] = json!(now);
    }
    Ok(super::RETRY)
}
