//! Creating a database's record, and putting a lost one back.

use std::collections::BTreeSet;

use holdfast_api::protocol::record::{Cause, Member, Record};

use super::{Role, Step, Stored, View, Volume, Wait, election};
use crate::founding::{may_found, republished};

/// The step of an agent that has never seen a record.
pub(super) fn found(view: &View) -> Step {
    if view.stands_by {
        return Step::StandBy;
    }
    if view.me.volume == Volume::Standby {
        return Step::Wait(Wait::Source);
    }
    let heard: Vec<_> =
        view.beats().map(|beat| (beat.member.ordinal, beat.generation, beat.volume)).collect();
    match may_found(view.me.member.ordinal, view.stored, view.existing, &heard, view.can_bootstrap)
    {
        Err(wait) => Step::Wait(wait),
        Ok(()) if view.me.volume == Volume::Empty => Step::Bootstrap,
        Ok(()) => Step::Wipe,
    }
}

/// The step of an agent whose record the API server has lost, or that may not be the last one.
pub(super) fn republish(view: &View, record: &Record) -> Option<Step> {
    let is_unheard = |member: &Member| view.beat_of(*member).is_none();
    let unheard = || Vec::from_iter(record.voters().chain([record.primary]).filter(is_unheard));
    let wait = || {
        let silent = BTreeSet::from_iter(unheard().iter().map(|member| member.ordinal));
        Step::Wait(Wait::Mirrors(silent.into_iter().collect()))
    };
    let forced = view.request.filter(|request| request.cause == Cause::Forced);
    let is_outdated = view.routed_epoch > record.epoch
        && !record
            .election
            .is_some_and(|claim| claim.cause == Cause::Forced && claim.epoch > view.routed_epoch);

    if let Stored::Lost { founder } = view.stored
        && view.beats().all(|beat| beat.generation <= record.generation)
    {
        let founding = founder == Some(record.primary.ordinal) && record.generation == 1;
        // Only the primary changes the voters, and only a seal quorum elects. If the primary misses
        // none, nothing has come of whichever later record the unheard may have seen.
        let is_last =
            record.primary == view.me.member && !election::is_seal_quorum(record, &unheard());
        if founding || is_last && !is_outdated {
            return Some(Step::Republish(republished(record, false)));
        }
        if let Some(request) = forced {
            return Some(Step::Republish(election::forced(
                view,
                republished(record, true),
                request.to,
            )));
        }
    }
    match view.stored {
        Stored::Current if is_outdated && let Some(step) = election::force(view, record) => {
            Some(step)
        }
        _ if is_outdated && matches!(view.me.role, Role::Leading(_)) => {
            Some(Step::Seal(record.epoch))
        }
        _ if is_outdated => Some(wait()),
        // A database that is running goes on meanwhile: it is fenced by its replicas, not by the record.
        Stored::Lost { .. } => view.leader().is_none().then(wait),
        Stored::Current | Stored::Unreachable => None,
    }
}
