//! Having the archive's backups drilled where no schedule does that.

use holdfast_api::Backup;
use holdfast_api::backup::schedule::BackupScheduleSpec;
use holdfast_api::backup::{BackupSpec, Manner, Phase, Target};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::annotation::ADOPTS;
use holdfast_api::protocol::{RecordMap, Unproven};
use holdfast_plan::database::DatabaseView;
use holdfast_plan::kubernetes::is_deleted;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::database::observe::{Observed, Work};
use crate::database::spec::Database;
use crate::kube_api::Write;

const LEAST_PAUSE: SignedDuration = SignedDuration::from_hours(1);

/// The stored backup that the primary offers for a drill.
pub fn unproven<'a>(database: &Database, record_map: &'a RecordMap) -> Option<&'a Unproven> {
    let wanted = database.spec.common.backup.as_ref().filter(|backup| backup.verify)?;
    let report = record_map.primary_report()?.archive.as_ref()?;
    report.unproven.as_ref().filter(|_| report.recovery.repository == wanted.repository)
}

pub fn backup_name(database: &Database, unproven: &Unproven) -> String {
    format!("{}-{}", database.name, unproven.id.to_lowercase())
}

/// A drill that found no damage is made again, after pauses that double.
pub fn is_due(database: &Database, work: &Work, unproven: &Unproven, now: Timestamp) -> bool {
    let Some(live) = work.backups.get(&backup_name(database, unproven)) else { return true };
    let drill = live
        .status
        .as_ref()
        .and_then(|status| status.drill.as_ref())
        .filter(|drill| drill.phase == Phase::Failed);
    let failed_at = drill.and_then(|drill| drill.finished_at.as_ref()).map(|time| time.0);
    failed_at.is_some_and(|time| {
        now.duration_since(time) >= time.duration_since(unproven.finished_at).max(LEAST_PAUSE)
    })
}

pub fn is_scheduled(work: &Work, archive: &str) -> bool {
    work.schedules.iter().any(|schedule| drills_archive(&schedule.spec, archive))
}

/// Makes a Backup for the stored one that is due, in place of the last such Backup.
pub(super) fn plan(
    Observed { database, own, work, now, .. }: &Observed,
    view: &DatabaseView,
) -> Vec<Write> {
    let due = unproven(database, &own.record_map)
        .filter(|due| view.serving().is_some() && is_due(database, work, due, *now));
    let archive = database.spec.common.archive().filter(|archive| !is_scheduled(work, archive));
    // A drill may take longer than the log takes to outweigh its backup.
    let is_busy =
        work.archived.iter().any(|earlier| earlier.phase().is_finished() && earlier.awaits_drill());
    let Some((due, archive)) = due.zip(archive).filter(|_| !is_busy) else { return Vec::new() };
    let spec = BackupSpec {
        target: Target::new(database.kind, &database.name),
        repository: Some(archive.into()),
        manner: Manner::default(),
        verify: true,
        deletion_policy: DeletionPolicy::Retain,
    };
    let mut backup = Backup {
        metadata: database.owner.metadata(&backup_name(database, due)),
        spec,
        status: None,
    };
    backup.annotations_mut().insert(ADOPTS.into(), due.id.clone());
    let is_spent = |earlier: &&Backup| {
        earlier.is_adoption()
            && earlier.spec.deletion_policy == DeletionPolicy::Retain
            && !is_deleted(*earlier)
    };
    // One of this name that failed may still be going.
    work.archived
        .iter()
        .filter(is_spent)
        .map(Write::delete)
        .chain([Write::create(&backup).tolerating(409)])
        .collect()
}

fn drills_archive(schedule: &BackupScheduleSpec, repository: &str) -> bool {
    schedule.verify
        && !(schedule.suspend || schedule.manner.is_snapshot() || schedule.manner.is_logical())
        && schedule.repository.as_ref().is_none_or(|name| name == repository)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_schedule_that_proves_backups_of_the_archive_stands_in_for_its_drills() {
        let stands_in = |field: &str, value: serde_json::Value| {
            let target = json!({"kind": "Postgres", "name": "db"});
            let spec = json!({"target": target, "schedule": "@daily", field: value});
            drills_archive(&serde_json::from_value(spec).unwrap(), "main")
        };
        assert!(
            stands_in("method", json!("Incremental")) && stands_in("repository", json!("main"))
        );
        for (field, value) in [
            ("method", json!("Logical")),
            ("method", json!("Snapshot")),
            ("repository", json!("other")),
            ("verify", json!(false)),
            ("suspend", json!(true)),
        ] {
            assert!(!stands_in(field, value.clone()), "{field}: {value}");
        }
    }
}
