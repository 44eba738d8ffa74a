//! Deleting the stored backup with its object, where `deletionPolicy` asks for that.

use holdfast_api::backup::Phase;
use holdfast_api::backup::retention::Scope;
use holdfast_api::condition::{self, PRUNED, Reason, Unready, Verdict};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::FINALIZER;
use kube::ResourceExt;

use super::{Action, Draft, Job, View};
use crate::kubernetes::is_deleted;
use crate::task_pod;

/// A snapshot goes with its owner.
fn needs_finalizer(View { backup, .. }: &View) -> bool {
    backup.spec.deletion_policy == DeletionPolicy::Delete && !backup.spec.manner.is_snapshot()
}

/// The end of a namespace would take away the Role that could release the finalizer.
pub(super) fn refusal(view: &View) -> Option<Verdict> {
    let why = "the stored backup stays when this object is deleted, since the operator is confined to namespaces: leave it to a schedule's retention";
    (needs_finalizer(view) && view.is_confined).then(|| Verdict::no(Reason::Confined, why))
}

/// Returns whether the finalizer is as it should be, and the Backup has a future.
pub(super) fn keep_finalizer(draft: &mut Draft) -> bool {
    let Draft { view, backup, .. } = *draft;
    let held = backup.finalizers().iter().any(|name| name == FINALIZER);
    // The end of a namespace is held up by nothing, and is the worst moment to lose a backup.
    let has_work = held
        && matches!(backup.phase(), Phase::Running | Phase::Completed)
        && !view.is_namespace_ending;
    let wanted = needs_finalizer(view) && !view.is_confined && (has_work || !is_deleted(backup));
    draft.actions.extend((wanted != held).then_some(Action::SetFinalizer(wanted)));
    wanted == held && (wanted || !is_deleted(backup))
}

pub(super) fn advance(draft: &mut Draft) {
    let writable = draft.view.repository.as_ref().filter(|known| !known.location.spec.read_only);
    let (Some(known), Some(stored), Some(id)) =
        (writable, &draft.status.stored, &draft.status.backup_id)
    else {
        return draft.actions.push(Action::SetFinalizer(false));
    };
    let inputs = known.pruning_inputs(&stored.lineage, &Scope::Backup(id.clone()));
    let running =
        format!("the pod {} is deleting the stored backup", Job::Delete.pod_name(draft.backup));
    let before = condition::find(&draft.status.conditions, PRUNED).cloned();
    let verdict = match draft.run(Job::Delete, &inputs, Verdict::no(Reason::Pruning, running)) {
        Ok(_) => {
            return draft
                .actions
                .extend([Action::TellPrimary(Job::Delete), Action::SetFinalizer(false)]);
        }
        Err(Unready::Failed(why)) => {
            draft.actions.push(Action::TellPrimary(Job::Delete));
            draft.act_on_pod(
                Job::Delete,
                task_pod::repetition(draft.pod(Job::Delete), before.as_ref(), draft.now),
            );
            Verdict::no(
                Reason::Failed,
                format!("{why}. To delete only the object, set deletionPolicy to Retain"),
            )
        }
        Err(Unready::Waiting(running)) => {
            condition::standing(before.as_ref(), &[Reason::Failed]).unwrap_or(running)
        }
    };
    draft.set(PRUNED, &verdict);
}
