//! Having the archive's backups drilled where no schedule does that.

use anyhow::Result;
use holdfast_api::backup::schedule::BackupScheduleSpec;
use holdfast_api::backup::{BackupSpec, Manner, Target};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::annotation::ADOPTS;
use holdfast_api::protocol::Unproven;
use holdfast_api::{Backup, BackupSchedule};
use holdfast_plan::database::DatabaseView;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::spec::Database;
use crate::kube_api::{Namespace, erase, has_code, resource};
use crate::pruning;

const LEAST_PAUSE: SignedDuration = SignedDuration::from_hours(1);

/// Makes a Backup for the stored one that the primary says is due, in place of the last such Backup.
pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    view: &DatabaseView<'_>,
) -> Result<()> {
    let wanted = database.spec.backup.as_ref().filter(|backup| backup.verify);
    let report = view.serving().and_then(|report| report.archive.as_ref());
    let Some((wanted, report)) = wanted.zip(report) else { return Ok(()) };
    let due = report.unproven.as_ref().filter(|_| report.recovery.repository == wanted.repository);
    let Some(Unproven { id, finished_at, .. }) = due else { return Ok(()) };
    let name = format!("{}-{}", database.name, id.to_lowercase());
    if let Some(live) = namespace.get(&resource::<Backup>(), &name).await? {
        // A drill that found no damage is made again, after pauses that double.
        let drill = &live.data["status"]["drill"];
        let failed_at = drill["finishedAt"].as_str().filter(|_| drill["phase"] == "Failed");
        let failed_at = failed_at.and_then(|time| time.parse().ok());
        let pause = |failed_at: Timestamp| failed_at.duration_since(*finished_at).max(LEAST_PAUSE);
        if failed_at.is_none_or(|time| Timestamp::now().duration_since(time) < pause(time)) {
            return Ok(());
        }
    }
    let target = Target::new(database.kind, &database.name);
    let schedules = namespace.list_as::<BackupSchedule>(&pruning::of_target(&target)).await?;
    let mut specs = schedules.iter().map(|schedule| &schedule.spec);
    if specs.any(|spec| spec.target.is(&target) && drills_archive(spec, &wanted.repository)) {
        return Ok(());
    }
    for earlier in pruning::backups_in(namespace, &target, &wanted.repository).await? {
        // A drill may take longer than the log takes to outweigh its backup.
        let is_stored = earlier.status.as_ref().is_some_and(|one| one.phase.is_finished());
        if is_stored && earlier.awaits_drill() {
            return Ok(());
        }
        if earlier.is_adoption() && earlier.spec.deletion_policy == DeletionPolicy::Retain {
            namespace.delete(&erase(&earlier)?, false).await?;
        }
    }
    let spec = BackupSpec {
        target,
        repository: Some(wanted.repository.clone()),
        manner: Manner::default(),
        verify: true,
        deletion_policy: DeletionPolicy::Retain,
    };
    let mut backup = database.owner.object(&resource::<Backup>(), &name, json!({"spec": spec}));
    backup.annotations_mut().insert(ADOPTS.into(), id.clone());
    match namespace.create(&backup).await {
        // One of this name that failed is still going.
        Err(error) if has_code(&error, 409) => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn drills_archive(schedule: &BackupScheduleSpec, repository: &str) -> bool {
    schedule.verify
        && !(schedule.suspend || schedule.manner.is_snapshot() || schedule.manner.is_logical())
        && schedule.repository.as_ref().is_none_or(|name| name == repository)
}

#[cfg(test)]
mod tests {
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
