//! A backup by a volume snapshot.
//!
//! A database's agent first sees to it that its volume has every earlier write, and once the snapshot
//! is cut, vouches for its end. The VolumeSnapshot belongs to the Backup until that is Completed.

use holdfast_api::backup::snapshot::{
    Contents, Extent, FORMAT, Note, Outcome, SnapshotStatus, Stage,
};
use holdfast_api::backup::{self, Phase, Stored};
use holdfast_api::condition::{Readiness, Reason, Unready};
use holdfast_api::csi::VolumeSnapshot;
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::label;
use holdfast_api::quantity;
use kube::ResourceExt;

use super::{Action, Draft, View, taking};
use crate::kubernetes::{age, is_deleted, pvc};
use crate::retention::LONGEST_BACKUP;
use crate::snapshot::{self, Request};

/// The claim that it is a snapshot of, once that is known.
pub fn claim_name(view: &View) -> Option<String> {
    let target = &view.backup.spec.target;
    match view.backup.status.as_ref().and_then(|status| status.snapshot.as_ref()) {
        Some(taken) => Some(taken.claim.clone()),
        None if target.kind.database().is_none() => Some(target.name.clone()),
        None => taking::taker(view, true).ok().map(|(instance, _)| instance),
    }
}

pub(super) fn advance(draft: &mut Draft) -> Readiness<String> {
    let Some(mut taken) = draft.status.snapshot.clone() else { return start(draft) };
    let outcome = follow(draft, &mut taken);
    draft.status.snapshot = Some(taken);
    outcome
}

fn start(draft: &mut Draft) -> Readiness<String> {
    let (view, spec, name) = (draft.view, &draft.backup.spec, draft.backup.name_any());
    let taker = spec.target.kind.database().map(|_| taking::taker(view, true)).transpose()?;
    let archive = view.database.as_ref().and_then(|database| database.spec.archive());
    if let Some(named) = spec.repository.as_deref().filter(|named| Some(*named) != archive) {
        return Err(Unready::failed(format!(
            "a snapshot is not stored in a Repository, and the log after it is not archived in {named}: remove repository"
        )));
    }
    let claim = claim_name(view).unwrap_or_default();
    let Some(class) = view.snapshot_class.clone() else {
        return Err(Unready::waiting(
            Reason::WaitingForClaim,
            format!("the claim {claim} does not exist, or has no volume yet"),
        ));
    };
    let class_name = class.map_err(Unready::Failed)?;
    if view.snapshot.is_some() {
        return Err(Unready::failed(format!(
            "there is a VolumeSnapshot {name} already: give the Backup another name"
        )));
    }
    taking::begin(draft)?;
    let (status, message) = (&mut draft.status, format!("a snapshot of {claim} is being prepared"));
    status.backup_id = Some(backup::new_id(draft.now, &draft.backup.uid().unwrap_or_default()));
    (status.instance, status.agent) = taker.unzip();
    status.repository = archive.map(str::to_owned);
    status.snapshot = Some(SnapshotStatus {
        name,
        claim,
        class_name,
        stage: Stage::Requested,
        failing_since: None,
    });
    Err(Unready::waiting(Reason::Running, message))
}

fn running(taken: &SnapshotStatus, what: &str) -> Unready {
    Unready::waiting(Reason::Running, format!("the VolumeSnapshot {} {what}", taken.name))
}

fn follow(draft: &mut Draft, taken: &mut SnapshotStatus) -> Readiness<String> {
    let name = taken.name.clone();
    if age(draft.status.started_at.as_ref(), draft.now) > Some(LONGEST_BACKUP.unsigned_abs()) {
        return Err(Unready::failed(format!("it was given up after {LONGEST_BACKUP:#}")));
    }
    let noted = draft.view.snapshot.as_ref().and_then(snapshot::note);
    let needs_agent =
        draft.status.agent.is_some() && noted.is_none() && taken.stage != Stage::Noted;
    let extent = if needs_agent { vouched_for(draft, taken)? } else { None };
    let live = cut(draft, taken)?;
    let note = match noted {
        Some(note) => note.map_err(|why| {
            Unready::failed(format!("the VolumeSnapshot {name} cannot be used: {why}"))
        })?,
        None if draft.status.agent.is_some() && extent.is_none() => {
            taken.stage = Stage::Cut;
            return Err(running(taken, "is cut, and waits for its last write to be acknowledged"));
        }
        None => {
            let note = new_note(draft, live, extent)?;
            draft.actions.push(Action::AnnotateSnapshot(Box::new(note.clone())));
            note
        }
    };
    taken.stage = Stage::Noted;
    if !snapshot::is_usable(live) {
        return Err(running(taken, "is cut, and waits for the driver to make it ready"));
    }
    // Before the status says so, since the Backup may be deleted the moment it does.
    settle_owner(draft);
    draft.status.stored = stored(draft.view, &name, &note);
    Ok(format!(
        "the VolumeSnapshot {name} of {} ({}) is ready",
        taken.claim,
        quantity::display(note.volume_bytes)
    ))
}

/// Ready once the agent has prepared its volume, and with an extent once it has vouched for the end.
fn vouched_for(draft: &Draft, taken: &SnapshotStatus) -> Readiness<Option<Extent>> {
    let told = taking::own_report(draft).and_then(|report| report.snapshot.clone());
    match told
        .filter(|(id, _)| Some(id) == draft.status.backup_id.as_ref())
        .map(|(_, outcome)| outcome)
    {
        Some(Outcome::Vouched(extent)) => Ok(Some(extent)),
        Some(Outcome::Failed(why)) => Err(Unready::Failed(why)),
        Some(Outcome::Prepared) => taking::check_agent(draft).map(|()| None),
        None => taking::check_agent(draft)
            .and(Err(running(taken, "is requested once the instance has every earlier write"))),
    }
}

/// The snapshot, once the driver has cut it.
fn cut<'a>(draft: &mut Draft<'a>, taken: &mut SnapshotStatus) -> Readiness<&'a VolumeSnapshot> {
    let (live, name) = (draft.view.snapshot.as_ref(), &taken.name);
    match live {
        Some(live) if !is_own(draft, live) => {
            return Err(Unready::failed(format!("someone else has made a VolumeSnapshot {name}")));
        }
        Some(live) if !is_deleted(live) => {}
        None if taken.stage == Stage::Requested => draft.actions.push(Action::CreateSnapshot),
        _ => {
            return Err(Unready::failed(format!(
                "the VolumeSnapshot {name} was deleted during the backup"
            )));
        }
    }
    let status = live.and_then(|live| live.status.as_ref());
    let error = status.filter(|status| !status.is_ready()).and_then(|status| status.error.as_ref());
    let error = error.map(|error| error.message.as_deref().unwrap_or("it gave no cause"));
    taken.failing_since = error.and(taken.failing_since.clone().or(draft.time()));
    let request = Request {
        is_taken_up: status.is_some(),
        is_cut: status.is_some_and(|status| status.is_cut()),
        age: age(live.and_then(|live| live.metadata.creation_timestamp.as_ref()), draft.now)
            .unwrap_or_default(),
        error: error.zip(age(taken.failing_since.as_ref(), draft.now)),
    };
    let awaited = request.awaits().map_err(Unready::Failed)?;
    live.filter(|_| awaited.is_none()).ok_or_else(|| running(taken, &awaited.unwrap_or_default()))
}

fn is_own(draft: &Draft, live: &VolumeSnapshot) -> bool {
    live.labels().get(label::BACKUP) == draft.backup.metadata.uid.as_ref()
}

fn new_note(draft: &Draft, live: &VolumeSnapshot, extent: Option<Extent>) -> Readiness<Note> {
    let (claim, target) = (draft.view.claim.as_ref(), &draft.backup.spec.target);
    let size = live
        .status
        .as_ref()
        .and_then(|status| quantity::bytes(&status.restore_size.as_ref()?.to_string()).ok());
    let contents = |extent| {
        let unknown =
            Unready::waiting(Reason::WaitingForDatabase, "the database's image is not known");
        let image = draft.view.record_map.build.clone().ok_or(unknown)?;
        Readiness::Ok(Contents { extent, image, repository: draft.status.repository.clone() })
    };
    Ok(Note {
        format: FORMAT,
        id: draft.status.backup_id.clone().unwrap_or_default(),
        kind: target.kind,
        name: target.name.clone(),
        claim_uid: claim.and_then(ResourceExt::uid).unwrap_or_default(),
        finished_at: extent.as_ref().map_or(draft.now, |extent| extent.finished_at),
        volume_bytes: claim.and_then(pvc::capacity).max(size).unwrap_or(0),
        database: extent.map(contents).transpose()?,
    })
}

fn stored(view: &View, name: &str, note: &Note) -> Option<Stored> {
    let Contents { extent, image, .. } = note.database.clone()?;
    Some(Stored {
        path: format!("volumesnapshots/{name}"),
        lineage: extent.lineage,
        data_bytes: extent.data_bytes,
        stored_bytes: 0,
        volume_bytes: note.volume_bytes,
        parents: Vec::new(),
        position: (view.format_offset)(note.kind.database()?, extent.log_start),
        version: extent.version,
        image,
    })
}

fn settle_owner(draft: &mut Draft) {
    draft
        .actions
        .push(Action::OwnSnapshot(draft.backup.spec.deletion_policy == DeletionPolicy::Delete));
}

/// For a finished Backup: removes the snapshot of a failed one, and follows `deletionPolicy`.
pub(super) fn tidy(draft: &mut Draft) {
    match draft.view.snapshot.as_ref().filter(|live| is_own(draft, live) && !is_deleted(*live)) {
        Some(_) if draft.status.phase == Phase::Failed => {
            draft.actions.push(Action::DeleteSnapshot)
        }
        Some(_) => settle_owner(draft),
        None => {}
    }
}
