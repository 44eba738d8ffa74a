//! Who should be the next primary, of those that safely can, and when a planned change may begin.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::protocol::record::{Member, Ordinal, Position, Record};

use super::{Beat, View};

/// A replica that applies, within this time, all that the primary had has nearly caught up.
const NEARLY: Duration = Duration::from_millis(250);
/// One that comes no closer is allowed more and more, up to this.
const AT_MOST: Duration = Duration::from_secs(5);

/// How long a member would take to serve. Each step is twice as long, so that its beat rarely changes.
pub fn delay(replay_lag: Duration) -> u8 {
    (replay_lag.as_millis() / 250).checked_ilog2().unwrap_or(0) as u8
}

/// What a server that must first start is taken to need.
pub const START: Duration = Duration::from_secs(4);

/// The greater is the better, and the first field that differs decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    sorts_alike: bool,
    is_asked_for: bool,
    stays: bool,
    /// The old primary has just failed, or is to be stopped.
    is_replica: bool,
    is_wanted: bool,
    /// A few seconds are not worth a logical slot.
    long_delay: Reverse<u8>,
    slots: usize,
    delay: Reverse<u8>,
    end: Position,
    member: Reverse<Member>,
}

impl Rank {
    pub(super) fn of(
        view: &View,
        record: &Record,
        beat: &Beat,
        end: Position,
        asked_for: Option<Ordinal>,
    ) -> Self {
        let ordinal = beat.member.ordinal;
        Rank {
            sorts_alike: !beat.missorts,
            is_asked_for: asked_for == Some(ordinal),
            stays: !beat.leaving,
            is_replica: beat.member != record.primary,
            is_wanted: view.instances.contains(&ordinal) && !view.doomed.contains(&ordinal),
            long_delay: Reverse(beat.delay.max(delay(AT_MOST))),
            slots: beat.slots,
            delay: Reverse(beat.delay),
            end,
            member: Reverse(beat.member),
        }
    }

    /// What is left of it once the member has caught up.
    fn at_leisure(self) -> impl Ord {
        (self.is_wanted, self.slots)
    }
}

fn fit<'a>(
    view: &'a View,
    record: &'a Record,
    members: &'a [Member],
) -> impl Iterator<Item = &'a Beat> + Clone {
    let beats = members.iter().filter_map(|member| view.beat_of(*member));
    beats.filter(|beat| record.is_voter(beat.member) && !beat.leaving && !beat.missorts)
}

/// Only the old primary knows who has nearly caught up, so it tells the election.
pub(super) fn closest(view: &View, record: &Record) -> Option<Ordinal> {
    let rank = |beat: &&Beat| Rank::of(view, record, beat, Position::default(), None);
    let best = fit(view, record, view.close).max_by_key(rank);
    best.filter(|beat| rank(beat).is_wanted).map(|beat| beat.member.ordinal)
}

/// The voters that a primary would hand over to, once they have caught up: instance `to`, or else the best.
pub(super) fn successors(view: &View, record: &Record, to: Option<Ordinal>) -> Vec<Member> {
    let fit = fit(view, record, view.streaming)
        .filter(|beat| to.is_none_or(|to| to == beat.member.ordinal));
    let rank = |beat: &Beat| Rank::of(view, record, beat, Position::default(), to).at_leisure();
    let best = fit.clone().map(rank).max();
    fit.filter(|beat| Some(rank(beat)) == best).map(|beat| beat.member).collect()
}

/// On a primary that wants to hand over: its replicas chase the end of its log, lap by lap. The age of
/// a replica's backlog would not do, since one statement that is a moment old can take minutes.
#[derive(Default)]
pub struct Chase(BTreeMap<Member, Lap>);

struct Lap {
    goal: u64,
    since: Duration,
    /// How long the last one took.
    last: Option<Duration>,
    allowed: Duration,
}

impl Chase {
    /// `end` must have been asked for after the wish to hand over arose.
    pub fn observe(&mut self, member: Member, applied: u64, end: u64, now: Duration) {
        let first = Lap { goal: end, since: now, last: None, allowed: NEARLY };
        let lap = self.0.entry(member).or_insert(first);
        if applied >= lap.goal {
            let took = now - lap.since;
            let is_stuck = took > lap.allowed && lap.last.is_some_and(|last| took >= last);
            let allowed = if is_stuck { AT_MOST.min(lap.allowed + NEARLY) } else { lap.allowed };
            *lap = Lap { goal: end, since: now, last: Some(took), allowed };
        }
    }

    pub fn nearly_caught_up(&self, now: Duration) -> Vec<Member> {
        let is_close =
            |lap: &Lap| lap.last.is_some_and(|last| last.max(now - lap.since) <= lap.allowed);
        self.0.iter().filter(|(_, lap)| is_close(lap)).map(|(member, _)| *member).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a replica is first close, if the primary writes one entry a millisecond.
    fn close_after(applied_at: impl Fn(u64) -> u64) -> Option<u64> {
        let (mut chase, member) = (Chase::default(), Member { ordinal: 2, nonce: 0 });
        (0..200_000).step_by(25).find(|millis| {
            let now = Duration::from_millis(*millis);
            chase.observe(member, applied_at(*millis), 100_000 + millis, now);
            !chase.nearly_caught_up(now).is_empty()
        })
    }

    #[test]
    fn a_replica_that_keeps_up_is_close_at_once() {
        assert_eq!(close_after(|at| 100_000 + at - 20), Some(25));
    }

    #[test]
    fn a_young_statement_is_waited_for_and_so_is_the_backlog_behind_it() {
        let after_a_minute = |at: u64| 99_999 + at.saturating_sub(60_000) * 2;
        let close = close_after(after_a_minute).unwrap();
        assert!((119_000..120_100).contains(&close), "{close}");
    }

    #[test]
    fn a_steady_lag_of_a_second_is_put_up_with_and_one_of_a_minute_is_not() {
        assert!(close_after(|at| 99_000 + at).is_some_and(|close| close < 10_000));
        assert_eq!(close_after(|at| 40_000 + at), None);
    }
}
