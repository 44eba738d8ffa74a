//! The Repositories, Backups, schedules and snapshots that a database's plan depends on.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use holdfast_api::backup::{Phase, Target};
use holdfast_api::csi::VolumeSnapshot;
use holdfast_api::database::standby::Source;
use holdfast_api::names::annotation;
use holdfast_api::protocol::upgrade::Stage;
use holdfast_api::{Backup, BackupSchedule};
use holdfast_plan::database::upgrade_steps;
use holdfast_plan::kubernetes::pvc;
use holdfast_plan::repository::Known;
use jiff::Timestamp;
use kube::ResourceExt;

use super::Own;
use crate::database::plan::{drills, source};
use crate::database::spec::Database;
use crate::kube_api::Namespace;
use crate::{Context, pruning, repository};

#[derive(Default)]
pub struct Work {
    pub repositories: BTreeMap<String, Known>,
    pub running: Vec<Backup>,
    /// By name: those that the spec, an upgrade or the next drill names.
    pub backups: BTreeMap<String, Backup>,
    /// By name: those that the spec names, or that a claim waits for.
    pub snapshots: BTreeMap<String, VolumeSnapshot>,
    /// The database's, if an upgrade or a drill is due.
    pub schedules: Vec<BackupSchedule>,
    /// The Backups in its archive, if a drill is due that no schedule makes.
    pub archived: Vec<Backup>,
}

impl Work {
    /// `kept` is for what may come from the cache.
    pub(super) async fn read(
        context: &Context,
        namespace: Namespace<'_>,
        kept: Namespace<'_>,
        database: &Database,
        own: &Own,
        now: Timestamp,
    ) -> Result<Self> {
        let (spec, record_map, mut work) =
            (&database.spec.common, &own.record_map, Work::default());
        let target = Target::new(database.kind, &database.name);
        for name in context.turns.backups_of(context, namespace, &target).await? {
            let backup = kept.get::<Backup>(&name).await.or_else(unless_undecodable)?;
            work.running.extend(
                backup.filter(|one| one.phase() == Phase::Running && one.spec.target.is(&target)),
            );
        }

        let choice =
            spec.restore.as_ref().map(|restore| &restore.choice).filter(|_| !record_map.has_data());
        let restored = choice.and_then(|choice| choice.backup.clone());
        let checked = record_map.upgrade.as_ref().filter(|state| state.stage == Stage::Checked);
        let before_upgrade =
            checked.map(|state| upgrade_steps::backup_name(database.names(), state));
        let unproven = drills::unproven(database, record_map);
        for name in [
            restored.clone(),
            before_upgrade,
            unproven.map(|due| drills::backup_name(database, due)),
        ]
        .into_iter()
        .flatten()
        {
            work.backups.extend(kept.get(&name).await?.map(|backup| (name, backup)));
        }
        let unbound = own.claims.values().filter(|claim| {
            pvc::volume(claim).is_none() && claim.annotations().contains_key(annotation::SNAPSHOT)
        });
        for name in BTreeSet::from_iter(unbound.filter_map(pvc::source).chain(restored.as_deref()))
        {
            work.snapshots
                .extend(namespace.get(name).await?.map(|snapshot| (name.into(), snapshot)));
        }
        let is_drill_due = unproven.is_some_and(|due| drills::is_due(database, &work, due, now));
        if checked.is_some() || is_drill_due {
            work.schedules = namespace.list_valid(&pruning::of_target(&target)).await?;
            work.schedules.retain(|schedule| schedule.spec.target.is(&target));
        }
        if let Some(archive) =
            spec.archive().filter(|archive| is_drill_due && !drills::is_scheduled(&work, archive))
        {
            work.archived = pruning::backups_in(namespace, &target, archive).await?;
        }

        let followed = record_map.standby.as_ref().and_then(|task| match &task.source {
            Source::Archive { repository, .. } => Some(repository.name.clone()),
            Source::Server { .. } => None,
        });
        let asked =
            choice.and_then(|choice| source::resolve(database, &work, choice).ok()?.repository);
        let written =
            work.running.iter().filter_map(|backup| backup.status.as_ref()?.repository.clone());
        for name in BTreeSet::from_iter(
            [spec.archive().map(str::to_owned), followed, asked]
                .into_iter()
                .flatten()
                .chain(written),
        ) {
            work.repositories
                .extend(repository::find(kept, &name).await?.map(|known| (name, known)));
        }
        Ok(work)
    }
}

/// One Backup that cannot be decoded must not stop its database.
fn unless_undecodable(error: anyhow::Error) -> Result<Option<Backup>> {
    let is_undecodable = error.is::<serde_json::Error>()
        || matches!(error.downcast_ref(), Some(kube::Error::SerdeError(_)));
    if is_undecodable { Ok(None) } else { Err(error) }
}
