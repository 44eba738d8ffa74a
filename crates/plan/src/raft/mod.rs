//! What the agent of one etcd member does next. `docs/etcd.md` describes it.
//!
//! Raft keeps the data safe. The agents decide who is a member, and the record only follows them,
//! except in a recovery, which makes a new cluster from one volume.

pub mod detection;
mod lead;
mod recovery;
pub mod upkeep;
mod view;

use holdfast_api::database::etcd::Release;
use holdfast_api::protocol::record::{Cause, Epoch, Ordinal, Record};

use crate::founding::{Stored, Volume, may_found};
use crate::wait::Wait;
pub use recovery::{after_undo, restored_revision};
pub use view::{Audit, Beat, Defragmentation, Finding, Lead, Listed, Pulse, Sealed, Seat, View};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Rest,
    Wait(Wait),
    /// Replace the record, if the API server still has the one that this was planned from.
    Write(Record),
    /// Put the record back on an API server that has lost it, or has an older one.
    Republish(Record),
    DropRequest,

    /// Create the first data, and mirror the first record.
    Bootstrap,
    /// Empty the volume, which makes it another member.
    Wipe,
    /// The same, but its data may hold writes that the cluster lacks, and is put aside.
    SetAside,
    /// Take the seat that the leader has made.
    Sit(Seat),
    /// Start the server. A newcomer needs to be told the members.
    Start(Vec<Ordinal>),
    Stop,
    Kill,
    Defragment,

    /// Stop the server, and read how far its data is.
    Seal(Epoch),
    /// Make a cluster of one from this volume.
    Refound,

    Admit(Ordinal),
    Promote(u64),
    Remove(u64),
    HandOver(u64, Cause),
    Compact(u64),
    /// Let this member be defragmented.
    GiveTurn(Option<Ordinal>),
    Disarm,
    Exit,
}

pub fn next(view: &View) -> Step {
    match decide(view) {
        step @ Step::HandOver(..) => step,
        _ if view.me.leaving => Step::Exit,
        Step::Write(_) | Step::Republish(_) | Step::DropRequest
            if view.stored == Stored::Unreachable =>
        {
            Step::Wait(Wait::ApiServer)
        }
        // Without a majority, this volume may be what a recovery needs.
        Step::Wipe | Step::SetAside
            if view.me.volume == Volume::Whole
                && view.record.is_some()
                && view.backed_leader().is_none() =>
        {
            Step::Wait(Wait::Leader)
        }
        step => step,
    }
}

fn decide(view: &View) -> Step {
    let me = view.me;
    if me.volume == Volume::Foreign {
        return stopped(view, Step::Wait(Wait::ForeignVolume));
    }
    let Some(record) = view.record else {
        let heard: Vec<_> =
            view.beats().map(|beat| (beat.member.ordinal, beat.generation, beat.volume)).collect();
        return match may_found(
            me.member.ordinal,
            view.stored,
            view.existing,
            &heard,
            view.can_bootstrap,
        ) {
            Err(wait) => Step::Wait(wait),
            Ok(()) if me.volume == Volume::Empty => Step::Bootstrap,
            Ok(()) => Step::Wipe,
        };
    };
    if let Some(step) = recovery::take_part(view, record) {
        return step;
    }
    match me.seat.filter(|seat| seat.founded == record.founded() && me.volume != Volume::Torn) {
        Some(seat) => serve(view, record, seat),
        None => stopped(view, join(view, record)),
    }
}

fn stopped(view: &View, then: Step) -> Step {
    if view.running { Step::Stop } else { then }
}

/// The way of a volume with no seat into the cluster.
fn join(view: &View, record: &Record) -> Step {
    let ordinal = view.me.member.ordinal;
    if view.me.volume == Volume::Torn {
        return Step::Wipe;
    }
    // Until there is a leader, this volume may be what a recovery needs.
    let Some((_, lead)) = view.leader() else { return Step::Wait(why_leaderless(view, record)) };
    let offered =
        |listed: &&Listed| listed.ordinal == Some(ordinal) && listed.learner && !listed.started;
    match (view.me.volume, lead.members.iter().find(offered)) {
        _ if !view.instances.contains(&ordinal) => Step::Wait(Wait::Removed),
        (Volume::Whole, _) => Step::SetAside,
        (Volume::Empty, Some(listed)) => {
            Step::Sit(Seat { id: Some(listed.id), index: lead.index, founded: record.founded() })
        }
        (Volume::Empty, None) => Step::Wait(Wait::Admission),
        _ => Step::Wipe,
    }
}

fn serve(view: &View, record: &Record, seat: Seat) -> Step {
    let (me, leader) = (view.me, view.leader());
    let other_lead = leader.filter(|(leader, _)| leader.member != me.member).map(|(_, lead)| lead);
    if let Some(lead) = other_lead {
        if lead.index >= seat.index && !lead.members.iter().any(|listed| Some(listed.id) == seat.id)
        {
            let wanted = view.instances.contains(&me.member.ordinal);
            return stopped(view, if wanted { Step::Wipe } else { Step::Wait(Wait::Removed) });
        }
        if me.broken {
            return stopped(view, Step::Wait(Wait::Removal));
        }
    }
    if !view.running {
        // One that has been a voter is never told the members: were its files gone, it would join
        // again under the same ID, without the log and the votes that the others count on.
        return match (me.volume, other_lead) {
            (Volume::Whole, _) => Step::Start(Vec::new()),
            (_, Some(lead)) => {
                Step::Start(lead.members.iter().filter_map(|listed| listed.ordinal).collect())
            }
            (_, None) => Step::Wait(Wait::Leader),
        };
    }
    match (leader, other_lead) {
        _ if view.hung => Step::Kill,
        (_, Some(lead)) if is_due(me, lead) => Step::Defragment,
        (Some((_, lead)), None) => lead::lead(view, record, lead),
        (None, _) if !me.pulse.is_some_and(|pulse| pulse.has_leader) => {
            Step::Wait(why_leaderless(view, record))
        }
        _ => Step::Rest,
    }
}

fn is_due(me: &Beat, lead: &Lead) -> bool {
    lead.turn == Some(me.member.ordinal) && me.defragmentation == Defragmentation::Wanted
}

fn why_leaderless(view: &View, record: &Record) -> Wait {
    if view.seated().next().is_none()
        && record
            .succession
            .is_some_and(|last| last.cause == Cause::Forced || last.cause == Cause::Undone)
        && view.beats().any(|beat| beat.member == record.primary)
    {
        return Wait::Refounder(record.primary.ordinal);
    }
    let voters = || record.voters().chain([record.primary]);
    let takes_part = |beat: &&Beat| beat.volume == Volume::Whole && !beat.broken;
    let is_missing =
        |voter: &_| !view.seated().filter(takes_part).any(|beat| beat.member == *voter);
    let mut missing: Vec<_> = voters().filter(is_missing).map(|voter| voter.ordinal).collect();
    missing.sort_unstable();
    if 2 * missing.len() >= voters().count() && !view.patient {
        Wait::Quorum(missing)
    } else {
        Wait::Leader
    }
}

/// Says why a cluster whose oldest member runs `from` cannot be rolled to `to`, if so.
pub fn check_upgrade(from: Release, to: Release) -> Result<(), String> {
    // Earlier releases can leave members behind that 3.6 takes for live ones.
    const BEFORE_3_6: Release = Release::new(5, 26);
    if to.minor < from.minor {
        Err(format!("etcd {} cannot read the data of {from}", to.series()))
    } else if !from.leads_to(to) {
        Err(format!("{to} skips a minor version after {from}: go to 3.{} first", from.minor + 1))
    } else if to.minor > from.minor && from < BEFORE_3_6 {
        Err(format!(
            "an upgrade to {} must start from {BEFORE_3_6} or later: go to that first",
            to.series()
        ))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
