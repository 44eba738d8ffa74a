//! What the probes of an instance's own server add up to, over time.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::protocol::record::Member;

use super::detection::SLOW_SERVER;
use super::{Bulletin, Lead, LogProgress, ReplicaVitals, Role, Vitals};
use crate::timers::{Lag, Stall, Stopwatch};

/// Nothing else ends the hang of a replica, or of a primary that cannot be replaced.
const SILENCES_OF_A_HANG: u32 = 3;

/// It holds for one role of the server.
#[derive(Default)]
pub struct Watch {
    /// The server's last answer.
    pub vitals: Option<Vitals>,
    /// Counts the roles, so that an answer from an earlier one is not taken for this one's.
    pub term: u64,
    pub server_unanswered: Stopwatch,
    /// When the server last greeted a knock, while a probe waited for it.
    pub greeted_at: Option<Duration>,
    /// Counts the answers.
    pub probes: u64,

    pub lacks_log: bool,
    /// On a primary with a replica that does not stream: from where it still has the log.
    pub oldest_offset: u64,
    /// On a primary: the furthest that its voters were seen to have acknowledged.
    pub acknowledged: u64,

    /// On a replica: for how long the primary has told of a fault.
    pub primary_ails: Stopwatch,

    /// On a replica: log has arrived since this time.
    pub(super) log_arrived_at: Option<Duration>,
    answered_at: Duration,
    backlog: Lag,
    /// On a replica: the age of the oldest entry that it has received and not applied.
    pub replay_lag: Duration,
    /// The probes in a row that got no answer, not even an error.
    silences: u32,
    recent: Option<RecentEnds>,
    flush: Stall,
    acknowledgement: Stall,
    replay: Stall,
    /// As of the last answer: for how long each of those three had stood still.
    pub(super) flush_stalled: Duration,
    pub(super) acknowledgement_stalled: Duration,
    pub(super) replay_stalled: Duration,
    replicas: BTreeMap<Member, ReplicaWatch>,
}

/// Where the log ended, noted once a second.
struct RecentEnds {
    earlier: u64,
    last: u64,
    noted_at: Duration,
}

#[derive(Default)]
struct ReplicaWatch {
    flush: Stall,
    streams: bool,
    /// When it last kept up with the log.
    seen_at: Duration,
}

impl Watch {
    /// The watch of the server's next role.
    pub fn successor(&self) -> Watch {
        Watch { term: self.term + 1, ..Watch::default() }
    }

    /// A server that still greets new connections is given longer, since it may only be starved.
    pub fn is_overdue(&self, now: Duration, after: Duration) -> bool {
        let greets = self.greeted_at.is_some_and(|at| now - at < after);
        self.server_unanswered.length(now) >= after * if greets { SLOW_SERVER } else { 1 }
    }

    /// Notes whether a probe went without any answer, and returns whether the server hangs.
    pub fn note_silence(&mut self, is_silent: bool) -> bool {
        self.silences = if is_silent { self.silences + 1 } else { 0 };
        self.silences >= SILENCES_OF_A_HANG
    }

    /// `lead` is this server's, if it is the primary. `after` is `failover.after`.
    pub fn note_vitals<'a>(
        &mut self,
        mut vitals: Vitals,
        lead: Option<&Lead>,
        peers: impl Iterator<Item = &'a Bulletin>,
        now: Duration,
        after: Duration,
    ) {
        if let Some((committed, lead)) = vitals.committed.zip(lead) {
            let recent = self.recent_end(committed, now);
            let following = peers.filter(|peer| peer.own.role == Role::Following(lead.epoch));
            vitals.replicas = following.filter_map(|peer| self.as_told(peer, recent)).collect();
        }
        let quorum = lead.and_then(|lead| lead.requires.as_ref());
        let acknowledged = quorum.map_or(vitals.flushed, |quorum| vitals.acknowledged(quorum));
        let counts = quorum.is_some() && lead.is_some_and(|lead| lead.confirmed);
        self.acknowledged = self.acknowledged.max(if counts { acknowledged } else { 0 });
        self.flush_stalled = self.flush.observe(vitals.flushed, vitals.writing, now);
        self.acknowledgement_stalled =
            self.acknowledgement.observe(acknowledged, acknowledged < vitals.flushed, now);
        self.replay_stalled =
            self.replay.observe(vitals.applied.wrapping_add(vitals.pulse), true, now);
        self.probes += 1;
        let received = |vitals: &Vitals| (vitals.flushed, vitals.pulse);
        if vitals.receiving
            && self.vitals.as_ref().is_some_and(|last| received(last) != received(&vitals))
        {
            self.log_arrived_at = Some(self.answered_at);
        }
        self.answered_at = now;
        if lead.is_none() {
            self.replay_lag = self.backlog.observe(vitals.flushed, vitals.applied, now);
        }

        self.replicas.values_mut().for_each(|replica| replica.streams = false);
        for seen in vitals.replicas.iter().filter(|replica| replica.caught_up) {
            let replica = self.replicas.entry(seen.member).or_default();
            let (position, lags) =
                (seen.flushed.wrapping_add(seen.pulse), seen.flushed < vitals.flushed);
            let stalled = replica.flush.observe(position, lags, now);
            (replica.streams, replica.seen_at) = (stalled < after, now - stalled);
        }
        self.vitals = Some(vitals);
    }

    /// A replica by its own word, where the server cannot tell. One that has reached `recent` has caught up.
    fn as_told(&self, replica: &Bulletin, recent: u64) -> Option<ReplicaVitals> {
        let (member, LogProgress { offset, pulse, .. }) = (replica.own.member, replica.progress?);
        let caught_up = offset >= recent || self.streams(member);
        Some(ReplicaVitals { member, flushed: offset, pulse, caught_up })
    }

    /// An offset that a replica which keeps up has reached, though its word of that takes a moment.
    fn recent_end(&mut self, end: u64, now: Duration) -> u64 {
        let recent =
            self.recent.get_or_insert(RecentEnds { earlier: end, last: end, noted_at: now });
        if now - recent.noted_at >= Duration::from_secs(1) {
            *recent = RecentEnds { earlier: recent.last, last: end, noted_at: now };
        }
        recent.earlier
    }

    pub(super) fn streams(&self, member: Member) -> bool {
        self.replicas.get(&member).is_some_and(|replica| replica.streams)
    }

    /// When a replica last kept up with the log.
    pub(super) fn seen_at(&self, member: Member) -> Option<Duration> {
        self.replicas.get(&member).map(|replica| replica.seen_at)
    }

    /// On a replica: it is connected to its primary.
    pub fn receives(&self) -> bool {
        self.vitals.as_ref().is_some_and(|vitals| vitals.receiving)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_silences_in_a_row_are_a_hang_and_an_answer_or_another_role_ends_them() {
        let mut watch = Watch::default();
        let hangs = [true, true, false, true, true, true].map(|silent| watch.note_silence(silent));
        assert_eq!(hangs, [false, false, false, false, false, true]);
        assert!(!watch.successor().note_silence(true));
    }

    #[test]
    fn a_server_that_greets_may_be_slow_for_a_while_but_not_for_ever() {
        let is_overdue = |(greeted_at, now): (Option<u64>, u64)| {
            let mut watch =
                Watch { greeted_at: greeted_at.map(Duration::from_secs), ..Watch::default() };
            watch.server_unanswered.observe(true, Duration::ZERO);
            watch.is_overdue(Duration::from_secs(now), Duration::from_secs(2))
        };
        let cases = [(None, 1), (None, 2), (Some(6), 7), (Some(1), 3), (Some(8), 8)];
        assert_eq!(cases.map(is_overdue), [false, true, false, true, true]);
    }
}
