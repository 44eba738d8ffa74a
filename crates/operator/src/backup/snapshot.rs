//! A backup by a volume snapshot.
//!
//! A database's agent first sees to it that its volume has every earlier write, and once the snapshot
//! is cut, vouches for its end. The VolumeSnapshot belongs to the Backup until that is Completed.

use anyhow::{Context as _, Result};
use holdfast_api::backup::snapshot::{
    Contents, Extent, FORMAT, Note, Outcome, SnapshotStatus, Stage,
};
use holdfast_api::backup::{self, BackupStatus, Phase, Stored};
use holdfast_api::condition::Verdict;
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::{annotation, label};
use holdfast_api::protocol::RecordMap;
use holdfast_api::{csi, quantity};
use holdfast_plan::retention::LONGEST_BACKUP;
use holdfast_plan::snapshot::Request;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::taking::{self, fail};
use super::{Run, Work, snapshot_class};
use crate::kube_api::resource;
use crate::objects::age;
use crate::snapshots::{self, Snapshot};

/// Returns the verdict on Completed.
pub(super) async fn advance(run: &Run<'_>, status: &mut BackupStatus) -> Result<Verdict> {
    let record_map = run.record_map().await?;
    let Some(mut progress) = status.snapshot.clone() else {
        return start(run, &record_map, status).await;
    };
    let step = follow(run, &record_map, status, &mut progress).await?;
    status.snapshot = Some(progress);
    Ok(step.unwrap_or_else(|why| fail(status, why)))
}

async fn start(
    run: &Run<'_>,
    record_map: &RecordMap,
    status: &mut BackupStatus,
) -> Result<Verdict> {
    let (spec, name) = (&run.backup.spec, run.object.name_any());
    let taker = match spec.target.kind.database() {
        Some(_) => match taking::taker(&spec.target, run.database.as_ref(), record_map, true) {
            Ok(taker) => Some(taker),
            Err(waiting) => return Ok(waiting),
        },
        None => None,
    };
    let archive =
        run.database.as_ref().and_then(|one| one.data["spec"]["backup"]["repository"].as_str());
    if let Some(named) = spec.repository.as_deref().filter(|named| Some(*named) != archive) {
        let why = format!(
            "a snapshot is not stored in a Repository, and the log after it is not archived in {named}: remove repository"
        );
        return Ok(fail(status, why));
    }
    let claim_name = taker.as_ref().map_or(&spec.target.name, |(instance, _)| instance).clone();
    let claim = run.namespace.get(&resource::<PersistentVolumeClaim>(), &claim_name).await?;
    let Some(claim) = claim.filter(|claim| claim.data["status"]["phase"] == "Bound") else {
        return Ok(Verdict::no(
            "WaitingForClaim",
            format!("the claim {claim_name} does not exist, or has no volume yet"),
        ));
    };
    let (cluster, wanted) =
        (run.context.cluster.namespace(""), spec.manner.snapshot_class_name.as_deref());
    let class_name = match snapshot_class::find(cluster, &claim, wanted).await? {
        Ok(name) => name,
        Err(why) => return Ok(fail(status, why)),
    };
    if snapshots::find(run.namespace, &name).await?.is_some() {
        return Ok(fail(
            status,
            format!("there is a VolumeSnapshot {name} already: give the Backup another name"),
        ));
    }
    if let Some(queued) = run.queued(Work::Backup).await? {
        return Ok(queued);
    }
    let now = Timestamp::now();
    (status.phase, status.started_at) = (Phase::Running, Some(Time(now)));
    status.backup_id = Some(backup::new_id(now, &run.object.uid().unwrap_or_default()));
    (status.instance, status.agent) = taker.unzip();
    status.repository = archive.map(str::to_owned);
    let verdict = Verdict::no("Running", format!("a snapshot of {claim_name} is being prepared"));
    status.snapshot = Some(SnapshotStatus {
        name,
        claim: claim_name,
        class_name,
        stage: Stage::Requested,
        failing_since: None,
    });
    Ok(verdict)
}

/// The inner error is why the backup has failed.
async fn follow(
    run: &Run<'_>,
    record_map: &RecordMap,
    status: &mut BackupStatus,
    progress: &mut SnapshotStatus,
) -> Result<Result<Verdict, String>> {
    let name = progress.name.clone();
    let running =
        |what: &str| Ok(Ok(Verdict::no("Running", format!("the VolumeSnapshot {name} {what}"))));
    if age(&json!(status.started_at)) > Some(LONGEST_BACKUP.unsigned_abs()) {
        return Ok(Err(format!("it was given up after {LONGEST_BACKUP:#}")));
    }
    let live = snapshots::find(run.namespace, &name).await?;
    let mut extent = None;
    if status.agent.is_some()
        && live.as_ref().is_none_or(|live| live.note.is_none())
        && progress.stage != Stage::Noted
    {
        let told =
            taking::own_report(run, record_map, status).and_then(|report| report.snapshot.clone());
        match told
            .filter(|(id, _)| Some(id) == status.backup_id.as_ref())
            .map(|(_, outcome)| outcome)
        {
            Some(Outcome::Vouched(vouched)) => extent = Some(vouched),
            Some(Outcome::Failed(why)) => return Ok(Err(why)),
            _ if let Some(why) = taking::loss(run, record_map, status).await? => {
                return Ok(Err(why));
            }
            None => return running("is requested once the instance has every earlier write"),
            Some(Outcome::Prepared) => {}
        }
    }
    let live = match live {
        Some(live) if is_own(run, &live) => live,
        Some(_) => return Ok(Err(format!("someone else has made a VolumeSnapshot {name}"))),
        None if progress.stage == Stage::Requested => {
            Snapshot::of(run.namespace.create(&request(run, progress)).await?)?
        }
        None => return Ok(Err(format!("the VolumeSnapshot {name} was deleted during the backup"))),
    };
    if live.object.metadata.deletion_timestamp.is_some() {
        return Ok(Err(format!("the VolumeSnapshot {name} was deleted during the backup")));
    }
    let error = live.status.error.as_ref().filter(|_| !live.status.is_ready());
    let error = error.map(|error| error.message.as_deref().unwrap_or("it gave no cause"));
    progress.failing_since =
        error.map(|_| progress.failing_since.clone().unwrap_or(Time(Timestamp::now())));
    let request = Request {
        is_taken_up: !live.object.data["status"].is_null(),
        is_cut: live.status.is_cut(),
        age: age(&json!(live.object.metadata.creation_timestamp)).unwrap_or_default(),
        error: error.zip(age(&json!(progress.failing_since))),
    };
    match request.awaits() {
        Ok(None) => {}
        Ok(Some(what)) => return running(&what),
        Err(why) => return Ok(Err(why)),
    }

    let note = match live.note.clone() {
        Some(Ok(note)) => note,
        Some(Err(why)) => {
            return Ok(Err(format!("the VolumeSnapshot {name} cannot be used: {why}")));
        }
        None if status.agent.is_some() && extent.is_none() => {
            progress.stage = Stage::Cut;
            return running("is cut, and waits for its last write to be acknowledged");
        }
        None => annotate(run, record_map, status, progress, &live, extent).await?,
    };
    progress.stage = Stage::Noted;
    if !live.status.is_ready() {
        return running("is cut, and waits for the driver to make it ready");
    }
    // Before the status says so, since the Backup may be deleted the moment it does.
    settle_owner(run, &live).await?;
    (status.phase, status.stored) = (Phase::Completed, stored(&name, &note));
    let size = quantity::display(note.volume_bytes);
    Ok(Ok(Verdict::yes(
        "Stored",
        format!("the VolumeSnapshot {name} of {} ({size}) is ready", progress.claim),
    )))
}

fn is_own(run: &Run, live: &Snapshot) -> bool {
    live.object.labels().get(label::BACKUP) == run.object.metadata.uid.as_ref()
}

fn request(run: &Run, progress: &SnapshotStatus) -> DynamicObject {
    let spec = json!({"source": {"persistentVolumeClaimName": progress.claim}, "volumeSnapshotClassName": progress.class_name});
    let mut snapshot = run.owner().object(&csi::snapshots(), &progress.name, json!({"spec": spec}));
    let mut inherited = run.object.labels().clone();
    inherited.retain(|name, _| [label::SCHEDULE, label::DATABASE].contains(&&**name));
    snapshot.labels_mut().extend(inherited);
    snapshot
}

async fn annotate(
    run: &Run<'_>,
    record_map: &RecordMap,
    status: &BackupStatus,
    progress: &SnapshotStatus,
    live: &Snapshot,
    extent: Option<Extent>,
) -> Result<Note> {
    let claim = run.namespace.get(&resource::<PersistentVolumeClaim>(), &progress.claim).await?;
    let capacity = claim
        .as_ref()
        .and_then(|claim| claim.data["status"]["capacity"]["storage"].as_str().map(str::to_owned));
    let sizes = [capacity, live.status.restore_size.as_ref().map(ToString::to_string)];
    let volume_bytes =
        sizes.iter().flatten().flat_map(|size| quantity::bytes(size)).max().unwrap_or(0);
    let contents = |extent| {
        let image = record_map.build.clone().context("the database's image is not known")?;
        anyhow::Ok(Contents { extent, image, repository: status.repository.clone() })
    };
    let finished_at = extent.as_ref().map_or(Timestamp::now(), |extent| extent.finished_at);
    let note = Note {
        format: FORMAT,
        id: status.backup_id.clone().unwrap_or_default(),
        kind: run.backup.spec.target.kind,
        name: run.backup.spec.target.name.clone(),
        claim_uid: claim.and_then(|claim| claim.uid()).unwrap_or_default(),
        finished_at,
        volume_bytes,
        database: extent.map(contents).transpose()?,
    };
    let change =
        json!({"metadata": {"annotations": {annotation::BACKUP: serde_json::to_string(&note)?}}});
    run.namespace.merge(&live.object, change).await.map(|_| note)
}

fn stored(name: &str, note: &Note) -> Option<Stored> {
    let Contents { extent, image, .. } = note.database.clone()?;
    Some(Stored {
        path: format!("volumesnapshots/{name}"),
        lineage: extent.lineage,
        data_bytes: extent.data_bytes,
        stored_bytes: 0,
        volume_bytes: note.volume_bytes,
        parents: Vec::new(),
        position: holdfast_engine::engine(note.kind.database()?).format_offset(extent.log_start),
        version: extent.version,
        image,
    })
}

async fn settle_owner(run: &Run<'_>, live: &Snapshot) -> Result<()> {
    let goes_with_it = run.backup.spec.deletion_policy == DeletionPolicy::Delete;
    run.owner().set_owns(run.namespace, &live.object, goes_with_it).await
}

/// For a finished Backup: removes the snapshot of a failed one, and follows `deletionPolicy`.
pub(super) async fn tidy(run: &Run<'_>, status: &BackupStatus) -> Result<()> {
    let Some(progress) = &status.snapshot else { return Ok(()) };
    match snapshots::find(run.namespace, &progress.name).await?.filter(|live| is_own(run, live)) {
        Some(live) if status.phase == Phase::Failed => {
            run.namespace.delete(&live.object, false).await
        }
        Some(live) => settle_owner(run, &live).await,
        None => Ok(()),
    }
}
