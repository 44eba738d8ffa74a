//! Having the archive's backups drilled where no schedule does that.

use anyhow::Result;
use holdfast_api::backup::{BackupSpec, Manner, Target};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::instance::Unproven;
use holdfast_api::names::annotation::ADOPTS;
use holdfast_api::{Backup, BackupSchedule};
use holdfast_plan::fleet::Fleet;
use kube::ResourceExt;
use serde_json::json;

use super::spec::Database;
use crate::cluster::{Namespace, erase, resource};
use crate::pruning;

/// Makes a Backup for the stored one that the primary says is due, in place of the last such Backup.
pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    fleet: &Fleet<'_>,
) -> Result<()> {
    let wanted = database.spec.backup.as_ref().filter(|backup| backup.verify);
    let report = fleet.serving().and_then(|report| report.archive.as_ref());
    let Some((wanted, report)) = wanted.zip(report) else { return Ok(()) };
    let due = report.unproven.as_ref().filter(|_| report.recovery.repository == wanted.repository);
    let Some(Unproven { id, .. }) = due else { return Ok(()) };
    let name = format!("{}-{}", database.name, id.to_lowercase());
    if namespace.get(&resource::<Backup>(), &name).await?.is_some() {
        return Ok(());
    }
    let target = Target::new(database.kind, &database.name);
    let schedules = namespace.list_as::<BackupSchedule>(&pruning::of_target(&target)).await?;
    if schedules.iter().any(|schedule| schedule.spec.target.is(&target) && !schedule.spec.suspend) {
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
    namespace.create(&backup).await.map(drop)
}
