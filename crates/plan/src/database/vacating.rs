//! Giving up a sound replica's volume for a new one, once no commit rests on it.
//!
//! The replica first loses its vote. The primary records that only when the other voters have every
//! acknowledged write, which no report could prove: one of them may have stalled a moment ago.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::record::{Ordinal, Record};

use super::removal::is_unneeded;
use super::rollout::{Action, remove, volume_deleted};
use super::spread::Relocation;
use super::{DatabaseView, Instance};

/// The first step of a move, when all is well. A standby has no votes, and Raft keeps its own.
pub(super) fn begin(view: &DatabaseView, ordinal: Ordinal) -> Action {
    match view.record().is_some_and(|record| !record.follows_raft()) {
        true => Action::Vacate(Some(ordinal)),
        false => Action::DeleteClaim(ordinal),
    }
}

/// The replica whose move goes on. It gets its vote back as soon as another instance is in trouble.
pub(super) fn under_way<'a>(view: &'a DatabaseView) -> Option<&'a Instance> {
    let instance = view.instance(view.record_map.vacating?)?;
    let mut others = view.instances.iter().filter(|one| one.ordinal != instance.ordinal);
    let can_be_spared = !view.is_primary(instance)
        && view.instances.len() >= 3
        && others.all(|one| view.is_ready(one) && !volume_deleted(one) && one.ordinal <= view.last);
    // A replica of MySQL signs in anew when it loses its vote, and is not ready meanwhile.
    let signs_in =
        !view.is_ready(instance) && view.report(instance).is_some_and(|report| report.has_data);
    let is_wanted = (has_cause(view, instance) || signs_in)
        && instance.ordinal <= view.last
        && view.closed_until.is_none()
        && view.can_make_pods;
    (can_be_spared && (is_wanted || volume_deleted(instance))).then_some(instance)
}

fn has_cause(view: &DatabaseView, instance: &Instance) -> bool {
    is_outdated(instance) || view.relocation(instance) == Relocation::Volume
}

pub(super) fn is_outdated(instance: &Instance) -> bool {
    instance.claim.as_ref().is_some_and(|claim| claim.outdated)
}

pub(super) fn step(
    view: &DatabaseView,
    record: &Record,
    actions: &mut Vec<Action>,
) -> Option<Verdict> {
    let instance = under_way(view)?;
    if volume_deleted(instance) {
        remove(instance, actions);
    } else if !has_cause(view, instance) {
        return None;
    } else if is_unneeded(view, record, instance) {
        // The pod stays until this is seen, since a policy may refuse it.
        actions.push(Action::DeleteClaim(instance.ordinal));
    }
    let (reason, name) = (
        if is_outdated(instance) { Reason::RollingOut } else { Reason::Spreading },
        view.names.instance(instance.ordinal),
    );
    Some(Verdict::yes(
        reason,
        format!("{name} moves to a new volume once commits no longer rely on it"),
    ))
}
