//! Creating a database's record, and putting a lost one back.

use holdfast_api::record::{Cause, Ordinal, Record};

use super::{Step, Stored, View, Volume, Wait};
use crate::founding::may_found;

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
    match may_found(view.me.member.ordinal, view.stored, view.existing, &heard, view.can_seed) {
        Err(wait) => Step::Wait(wait),
        Ok(()) if view.me.volume == Volume::Empty => Step::Seed,
        Ok(()) => Step::Wipe,
    }
}

pub(super) fn republish(view: &View, record: &Record) -> Option<Step> {
    let Stored::Lost { founder } = view.stored else { return None };
    let forced = view.request.is_some_and(|request| request.cause == Cause::Forced);
    let founding = founder == Some(record.primary.ordinal) && record.generation == 1;
    let mut silent = unheard(view);
    let members = record.voters().chain([record.primary]);
    silent.extend(
        members.filter(|member| view.beat_of(*member).is_none()).map(|member| member.ordinal),
    );
    silent.sort_unstable();
    silent.dedup();

    let newest = view.beats().all(|beat| beat.generation <= record.generation);
    if newest && (silent.is_empty() || forced || founding) {
        return Some(Step::Republish(record.successor()));
    }
    // A database that is running goes on meanwhile: it is fenced by its replicas, not by the record.
    view.leader().is_none().then_some(Step::Wait(Wait::Mirrors(silent)))
}

fn unheard(view: &View) -> Vec<Ordinal> {
    let heard = |ordinal: &Ordinal| view.beats().any(|beat| beat.member.ordinal == *ordinal);
    view.existing.iter().copied().filter(|ordinal| !heard(ordinal)).collect()
}
