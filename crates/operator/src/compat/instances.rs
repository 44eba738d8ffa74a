//! A MySQLBackupSchedule's runs. Its timer is its status, so a new operator goes on where the last one was.

use std::time::Duration;

use holdfast_api::condition::{PROGRESSING, Reason, Verdict};
use holdfast_compat::grtl;
use holdfast_plan::schedule::Timetable;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::observe::Observed;
use super::{RETRY, report};
use crate::controllers::RESTING;
use crate::kube_api::Write;

const LAST_RUN: &str = "lastScheduleTime";
const LAST_DRILL: &str = "lastDrillTime";
pub(super) const LAST_INSTANCE: &str = "lastInstance";
const DRILL_EVERY: SignedDuration = SignedDuration::from_hours(7 * 24);

/// Returns when to look again. A run waits for the one before it, and those that were missed become one.
pub(super) fn advance(
    Observed { manifest, last_run, .. }: &Observed,
    cluster: &str,
    schedule: &str,
    status: &mut Value,
    writes: &mut Vec<Write>,
) -> Duration {
    let (object, now) = (&manifest.object, manifest.now);
    let time = |field: &str| status[field].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let created = object.creation_timestamp().map_or(now, |time| time.0);
    // The translation has refused a schedule that cannot be read.
    let timetable = Timetable::parse(schedule, None, created).ok();
    let Some(due) =
        timetable.and_then(|timetable| timetable.after(time(LAST_RUN).unwrap_or(created)))
    else {
        return RESTING;
    };
    if let Ok(wait) = due.duration_since(now).try_into() {
        return wait;
    }
    if let Some(last) = last_run.as_ref().filter(|last| !last.phase().is_finished()) {
        let why = format!("the next run waits for the Backup {} to end", last.name_any());
        report::tell(
            manifest,
            status,
            PROGRESSING,
            Some(Verdict::yes(Reason::WaitingForBackup, why)),
        );
        return RETRY;
    }
    // By its slot's name, one that was made just before a crash is not made twice.
    let named_for = if now.duration_since(due) < SignedDuration::from_mins(1) { due } else { now };
    let verify = time(LAST_DRILL).is_none_or(|last| now.duration_since(last) >= DRILL_EVERY);
    let Ok(instance) = serde_json::from_value::<DynamicObject>(grtl::new_instance(
        &json!(object),
        cluster,
        named_for,
        verify,
    )) else {
        return RETRY;
    };
    writes.push(Write::create(&instance).tolerating(409));
    (status[LAST_RUN], status[LAST_INSTANCE]) = (json!(now), json!(instance.name_any()));
    if verify {
        status[LAST_DRILL] = json!(now);
    }
    RETRY
}
