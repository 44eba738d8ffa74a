//! Creating a database's record, and putting a lost one back.

use holdfast_api::database::Origin;
use holdfast_api::record::{self, Cause, Epoch, Member, Ordinal, Quorum, Record};
use holdfast_api::replication::Mode;

use super::{Step, Stored, View, Volume, Wait};

/// The record of a database whose only data is on `founder`, with a log in `epoch`.
pub fn first_record(
    founder: Member,
    epoch: Epoch,
    mode: Mode,
    lineage: String,
    origin: Origin,
) -> Record {
    Record {
        format: record::FORMAT,
        generation: 1,
        lineage,
        switch: None,
        origin,
        epoch,
        primary: founder,
        established: 0,
        quorums: vec![Quorum { voters: Vec::new(), acks: usize::from(mode == Mode::Strict) }],
        claim: None,
        succession: None,
    }
}

/// The step of an agent that has never seen a record.
pub(super) fn found(view: &View) -> Step {
    let Stored::Lost { founder } = view.stored else { return Step::Wait(Wait::ApiServer) };
    // With no founder named, volumes may have data: each must first say that it has none.
    let all_empty = unheard(view).is_empty()
        && view.beats().all(|beat| beat.generation == 0 && beat.volume != Volume::Foreign);
    let founder = founder.or(view.existing.first().copied().filter(|_| all_empty));
    match view.me.volume {
        _ if founder != Some(view.me.member.ordinal) => Step::Wait(Wait::Founder),
        _ if !view.can_seed => Step::Wait(Wait::Seed),
        Volume::Empty => Step::Seed,
        _ => Step::Wipe,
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
