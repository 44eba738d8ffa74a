//! Making a new cluster from the most advanced volume, once a person has asked for it.

use holdfast_api::protocol::record::{Cause, Election, Quorum, RaftCluster, Record, Succession};
use jiff::Timestamp;

use super::{Beat, Step, View, stopped};
use crate::founding::{Stored, Volume, republished};
use crate::wait::Wait;

pub(super) fn take_part(view: &View, record: &Record) -> Option<Step> {
    let me = view.me;
    let forced = view.request.filter(|request| request.cause == Cause::Forced);
    // No leader will put the record back until the recovery is over.
    let is_lost = matches!(view.stored, Stored::Lost { .. });
    let put_back = || Step::Republish(republished(record, true));
    if forced.is_some() && is_lost {
        return Some(put_back());
    }
    let is_claimed = record.election.is_some_and(|claim| claim.cause == Cause::Forced);
    if forced.is_some_and(|request| request.epoch == record.epoch)
        && !is_claimed
        && view.stored == Stored::Current
    {
        return Some(match view.leader() {
            Some(_) => Step::DropRequest,
            None => Step::Write(claim(record.successor(), Cause::Forced)),
        });
    }
    if let Some(claim) = record.election {
        return Some(match choose(view, record, claim) {
            Step::Write(_) if is_lost => put_back(),
            step => step,
        });
    }
    let is_chosen = record.primary == me.member && record.founded() == record.epoch;
    let is_done = me.seat.is_some_and(|seat| seat.founded == record.founded());
    (is_chosen && !is_done && record.established < record.epoch)
        .then(|| if is_lost { put_back() } else { stopped(view, Step::Refound) })
}

fn claim(record: Record, cause: Cause) -> Record {
    Record {
        election: Some(Election { epoch: record.epoch.saturating_add(1), cause, prefer: None }),
        ..record
    }
}

/// The record of volumes that a database goes back to. Its clients have seen higher revisions since.
pub fn after_undo(record: Record) -> Record {
    claim(record, Cause::Undone)
}

fn choose(view: &View, record: &Record, claim: Election) -> Step {
    let sealed = |beat: &Beat| beat.sealed.filter(|sealed| sealed.epoch == claim.epoch);
    if sealed(view.me).is_none() {
        return Step::Seal(claim.epoch);
    }
    let is_awaited = |ordinal: &u8| match view.beats().find(|beat| beat.member.ordinal == *ordinal)
    {
        Some(beat) if !beat.disk_stalls => sealed(beat).is_none() && beat.volume != Volume::Foreign,
        // Only a person may give up on a volume.
        _ => view.patient || claim.cause != Cause::Forced,
    };
    let awaited: Vec<_> = view.existing.iter().copied().filter(is_awaited).collect();
    if !awaited.is_empty() {
        return Step::Wait(Wait::Survivors(awaited));
    }
    // A revision is comparable across recoveries, since each of them raises it.
    let survivors = view.beats().filter(|beat| beat.volume == Volume::Whole && !beat.disk_stalls);
    let best = survivors.max_by_key(|beat| {
        let (revision, ordinal) =
            (sealed(beat).and_then(|sealed| sealed.revision), beat.member.ordinal);
        // For a moment, the chosen volume is the only one in use.
        (revision, !view.doomed.contains(&ordinal), std::cmp::Reverse(ordinal))
    });
    match best {
        None => Step::Wait(Wait::NoSurvivor),
        Some(best) if best.member != view.me.member => {
            Step::Wait(Wait::Refounder(best.member.ordinal))
        }
        Some(best) => Step::Write(Record {
            epoch: claim.epoch,
            primary: best.member,
            quorums: vec![Quorum::default()],
            election: None,
            succession: Some(Succession { from: record.primary.ordinal, cause: claim.cause }),
            cluster: Some(RaftCluster {
                founded: claim.epoch,
                ..record.cluster.unwrap_or_default()
            }),
            ..record.successor()
        }),
    }
}

/// The revision at which data that ends at `revision` starts again. Clients may have seen any that
/// its source reached since, also through earlier restores, so it follows the clock: 100,000 a
/// second since 2026, which no cluster keeps up with.
pub fn restored_revision(revision: u64, now: Timestamp) -> u64 {
    const START_OF_2026: i64 = 1_767_225_600;
    let by_clock = u64::try_from(now.as_second() - START_OF_2026).unwrap_or(0) * 100_000;
    if by_clock > revision { by_clock } else { revision.saturating_add(1_000_000_000) }
}
