//! Reading a schedule's target, its Backups, and what its retention has to respect.

use anyhow::Result;
use holdfast_api::backup::snapshot::Note;
use holdfast_api::backup::{EXTERNAL_LINEAGE, Target};
use holdfast_api::condition::Verdict;
use holdfast_api::csi::VolumeSnapshot;
use holdfast_api::database::AnyDatabase;
use holdfast_api::names::{self, Names, label};
use holdfast_api::{Backup, BackupSchedule, Repository, Restore};
use holdfast_plan::kubernetes::is_deleted;
use holdfast_plan::repository::Known;
use holdfast_plan::snapshot;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use crate::account::Account;
use crate::backup::external_obstacle;
use crate::kube_api::{Namespace, has_code};
use crate::objects::apply_failed;
use crate::pruning;

pub struct Observed {
    pub now: Timestamp,
    pub namespace: String,
    pub schedule: BackupSchedule,
    /// Its Backups, oldest first.
    pub backups: Vec<Backup>,
    /// Its target, if that is a database or a claim, or what keeps an external one from being backed up.
    pub database: Option<AnyDatabase>,
    pub claim: Option<PersistentVolumeClaim>,
    pub external_obstacle: Option<Verdict>,
    /// The one that [`Observed::repository_name`] names.
    pub repository: Option<Repository>,
    /// That one's, if the schedule has made it.
    pub repository_claim: Option<PersistentVolumeClaim>,
    /// If they cannot be read, nothing expires, and backups go on.
    pub surroundings: Result<Surroundings, Verdict>,
}

/// For its retention.
#[derive(Default)]
pub struct Surroundings {
    pub pod: Option<Pod>,
    /// The target's, while there is that pod.
    pub record: Option<ConfigMap>,
    pub account: Option<Account>,
    /// Every one of the target's kind, and the target's Restores.
    pub databases: Vec<AnyDatabase>,
    pub restores: Vec<Restore>,
    /// The target's schedules, its Backups in the Repository, and the snapshots that schedules have taken of it.
    pub schedules: Vec<BackupSchedule>,
    pub backups: Vec<Backup>,
    pub snapshots: Vec<(VolumeSnapshot, Note)>,
    /// For a schedule of snapshots: every one in the namespace.
    pub claims: Vec<PersistentVolumeClaim>,
}

impl Observed {
    /// `None` for snapshots. The flag says that it is one of the schedule's own making.
    pub fn repository_name(&self) -> Option<(String, bool)> {
        let spec = &self.schedule.spec;
        let named = spec.repository.as_deref().or_else(|| self.database.as_ref()?.spec.archive());
        match named {
            _ if spec.manner.is_snapshot() => None,
            Some(name) => Some((name.into(), false)),
            None => {
                self.database.as_ref().map(|_| (Names(&spec.target.name).own_repository(), true))
            }
        }
    }

    pub fn known(&self) -> Option<Known> {
        self.repository.clone().map(Known::from)
    }

    /// The name of the history that the target has now.
    pub fn lineage(&self) -> Option<&str> {
        match &self.database {
            Some(database) => database.status.lineage.as_deref(),
            None => self.schedule.spec.target.external.as_ref().map(|_| EXTERNAL_LINEAGE),
        }
    }

    pub fn retention_pod(&self) -> String {
        format!("{}-retention", self.schedule.name_any())
    }
}

/// Also returns how the reading of its surroundings went.
pub async fn observe(
    namespace: Namespace<'_>,
    schedule: BackupSchedule,
    now: Timestamp,
) -> Result<(Observed, Result<()>)> {
    let (target, own) =
        (schedule.spec.target.clone(), format!("{}={}", label::SCHEDULE, schedule.name_any()));
    let mut backups = namespace.list_valid::<Backup>(&ListParams::default().labels(&own)).await?;
    backups.retain(|backup| !is_deleted(backup));
    backups.sort_by_key(|backup| (backup.creation_timestamp(), backup.name_any()));
    let mut observed = Observed {
        now,
        namespace: namespace.name.into(),
        schedule,
        backups,
        database: None,
        claim: None,
        external_obstacle: None,
        repository: None,
        repository_claim: None,
        surroundings: Ok(Surroundings::default()),
    };
    match (&target.external, target.kind.database()) {
        (Some(external), _) => {
            observed.external_obstacle = external_obstacle(namespace, &target, external).await?
        }
        (None, Some(kind)) => {
            observed.database = namespace.get_in(&kind.resource(), &target.name).await?
        }
        (None, None) => observed.claim = namespace.get(&target.name).await?,
    }
    if let Some((name, is_own)) = observed.repository_name() {
        observed.repository = namespace.get(&name).await?;
        if is_own {
            observed.repository_claim = namespace.get(&names::repository_server(&name)).await?;
        }
    }
    if observed.repository.is_some() || observed.schedule.spec.manner.is_snapshot() {
        match surroundings(namespace, &observed, &target).await {
            Ok(found) => observed.surroundings = Ok(found),
            Err(error) => {
                observed.surroundings = Err(apply_failed(&error));
                return Ok((observed, Err(error)));
            }
        }
    }
    Ok((observed, Ok(())))
}

async fn surroundings(
    namespace: Namespace<'_>,
    observed: &Observed,
    target: &Target,
) -> Result<Surroundings> {
    let (mut found, every) = (Surroundings::default(), ListParams::default());
    if let Some(kind) = target.kind.database() {
        let all: Vec<Value> = namespace.list_in(&kind.resource(), &every).await?;
        found.databases = all.into_iter().flat_map(serde_json::from_value).collect();
        found.restores = namespace.list_valid(&pruning::of_target(target)).await?;
        found.account = Account::find(namespace.cached(), kind, &target.name).await?;
    }
    let Some(repository) = &observed.repository else {
        (found.snapshots, found.claims) =
            futures::try_join!(scheduled_snapshots(namespace, target), namespace.list(&every))?;
        return Ok(found);
    };
    found.pod = namespace.get(&observed.retention_pod()).await?;
    if found.pod.is_some() {
        found.record = namespace.get(&Names(&target.name).record()).await?;
    }
    if observed.backups.iter().any(|backup| backup.phase().is_finished()) {
        found.backups = pruning::backups_in(namespace, target, &repository.name_any()).await?;
        found.schedules = namespace.list_valid(&pruning::of_target(target)).await?;
        found.snapshots = scheduled_snapshots(namespace, target).await?;
    }
    Ok(found)
}

async fn scheduled_snapshots(
    namespace: Namespace<'_>,
    target: &Target,
) -> Result<Vec<(VolumeSnapshot, Note)>> {
    let all = match namespace
        .list_valid::<VolumeSnapshot>(&ListParams::default().labels(label::SCHEDULE))
        .await
    {
        // A cluster may lack the CRD, or get it at any time.
        Err(error) if has_code(&error, 404) => Vec::new(),
        all => all?,
    };
    let noted =
        all.into_iter().filter_map(|one| snapshot::note(&one)?.ok().map(|note| (one, note)));
    Ok(noted.filter(|(_, note)| (note.kind, &note.name) == (target.kind, &target.name)).collect())
}
