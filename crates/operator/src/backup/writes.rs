//! From a Backup's step to writes.

use holdfast_api::backup::BackupStatus;
use holdfast_api::condition::{self, COMPLETED, Reason, VERIFIED};
use holdfast_api::names::{FINALIZER, annotation, label};
use holdfast_api::{Backup, csi};
use holdfast_plan::backup::{Action, View};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::pods;
use crate::kube_api::{Event, Write};
use crate::objects::Owner;
use crate::{Install, pruning, task_pod};

/// Its objects have its UID as a label, since its name may be too long for one.
pub fn owner(backup: &Backup) -> Owner {
    let mut owner = Owner::new(backup, label::BACKUP);
    owner.labels.insert(label::BACKUP.into(), backup.uid().unwrap_or_default());
    owner
}

pub fn of_actions(
    install: &Install,
    observed @ Observed { view, .. }: &Observed,
    actions: &[Action],
) -> Vec<Write> {
    let (View { backup, snapshot, .. }, target) = (view, &view.backup.spec.target);
    let write = |action: &Action| match action {
        Action::SetFinalizer(is_wanted) => {
            let others =
                backup.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
            let finalizers = Vec::from_iter(others.chain(is_wanted.then_some(FINALIZER)));
            Some(
                Write::amend(backup, json!({"metadata": {"finalizers": finalizers}}))
                    .tolerating(404),
            )
        }
        Action::Label => Some(Write::merge(
            backup,
            json!({"metadata": {"labels": {label::DATABASE: target.name, label::KIND: target.kind}}}),
        )),
        Action::Pod(job, action) => {
            task_pod::write(Some(action.clone()), view.pods.get(job), |inputs| {
                pods::build(install, observed, *job, inputs)
            })
        }
        Action::TellPrimary(job) => {
            pruning::tell_primary(target, observed.record.as_ref(), view.pods.get(job))
        }
        Action::CreateSnapshot => new_snapshot(backup).as_ref().map(Write::create),
        Action::AnnotateSnapshot(note) => Some(Write::merge(
            snapshot.as_ref()?,
            json!({"metadata": {"annotations": {annotation::BACKUP: json!(note).to_string()}}}),
        )),
        Action::OwnSnapshot(owns) => owner(backup).set_owns(snapshot.as_ref()?, *owns),
        Action::DeleteSnapshot => snapshot.as_ref().map(Write::delete),
    };
    actions.iter().filter_map(write).collect()
}

fn new_snapshot(backup: &Backup) -> Option<DynamicObject> {
    let taken = backup.status.as_ref()?.snapshot.as_ref()?;
    let spec = json!({"source": {"persistentVolumeClaimName": taken.claim}, "volumeSnapshotClassName": taken.class_name});
    let metadata = owner(backup).metadata(&taken.name);
    let mut snapshot = DynamicObject {
        metadata,
        ..DynamicObject::new("", &csi::snapshots()).data(json!({"spec": spec}))
    };
    let inherited = backup
        .labels()
        .clone()
        .into_iter()
        .filter(|(name, _)| [label::SCHEDULE, label::DATABASE].contains(&&**name));
    snapshot.labels_mut().extend(inherited);
    Some(snapshot)
}

/// An Event for a new failure, and then the status.
pub fn of_status(backup: &Backup, status: &BackupStatus, now: Timestamp) -> Vec<Write> {
    let before = backup.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let id = &json!(status.drill.as_ref().map(|drill| &drill.started_at)).to_string();
    let failures = [
        (COMPLETED, Reason::Failed, Reason::BackupFailed),
        (VERIFIED, Reason::DrillFailed, Reason::DrillFailed),
    ];
    let events = failures.into_iter().filter_map(|(name, failed, reason)| {
        let new = condition::find(&status.conditions, name)
            .filter(|one| failed.is_in(one) && condition::reason(before, name) != Some(failed))?;
        Some(Write::event(
            backup,
            Event { is_warning: true, reason, id, message: &new.message },
            now,
        ))
    });
    events.chain(Write::status(backup, &backup.status, status)).collect()
}
