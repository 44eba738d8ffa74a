//! What the probes and the heartbeats say about this server and its primary, over time.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::record::{Cause, Member};
use holdfast_engine::Vitals;
use holdfast_plan::failover::Role;
use holdfast_plan::founding::Volume;
use holdfast_plan::timers::{Spell, Stall};

use super::{Heartbeat, World};

/// A fresh copy whose server fails this often is given up.
const STARTS_OF_A_COPY: u32 = 5;
/// So is a replica whose log cannot be sealed this often in a row.
const SEALS: u32 = 8;

#[derive(Default)]
pub struct Watch {
    /// The server's last answer in its present role.
    pub vitals: Option<Vitals>,
    /// Counts the roles, so that an answer from an earlier one is not taken for this one's.
    pub term: u64,
    pub server_unanswered: Spell,
    /// Counts the answers.
    pub probes: u64,

    pub lacks_log: bool,
    /// On a primary with a replica that does not stream: from where it still has the log.
    pub oldest_offset: u64,
    /// On a primary: the furthest that its voters were seen to have acknowledged.
    pub acknowledged: u64,
    /// When the primary was last known to take writes.
    pub primary_well_at: Duration,

    recent: Option<RecentEnds>,
    flush: Stall,
    acknowledgement: Stall,
    replay: Stall,
    /// As of the last answer: for how long each of those three had stood still.
    flush_stalled: Duration,
    acknowledgement_stalled: Duration,
    replay_stalled: Duration,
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
    pub(super) fn streams(&self, member: Member) -> bool {
        self.replicas.get(&member).is_some_and(|replica| replica.streams)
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

    pub(super) fn forget_server(&mut self) {
        *self = Watch {
            primary_well_at: self.primary_well_at,
            term: self.term + 1,
            ..Watch::default()
        };
    }
}

impl World {
    pub fn note_vitals(&mut self, mut vitals: Vitals) {
        let (now, after) = (self.now, self.config.failover_after());
        if let Some(committed) = vitals.committed {
            let recent = self.own.watch.recent_end(committed, now);
            vitals.replicas = self.told_replicas(recent);
        }
        let quorum = self.lead().and_then(|lead| lead.requires.as_ref());
        let acknowledged = quorum.map_or(vitals.flushed, |quorum| vitals.acknowledged(quorum));
        let counts = quorum.is_some() && self.lead().is_some_and(|lead| lead.confirmed);
        let watch = &mut self.own.watch;
        watch.acknowledged = watch.acknowledged.max(if counts { acknowledged } else { 0 });
        watch.flush_stalled = watch.flush.observe(vitals.flushed, vitals.writing, now);
        watch.acknowledgement_stalled =
            watch.acknowledgement.observe(acknowledged, acknowledged < vitals.flushed, now);
        watch.replay_stalled =
            watch.replay.observe(vitals.applied.wrapping_add(vitals.pulse), true, now);
        watch.probes += 1;

        watch.replicas.values_mut().for_each(|replica| replica.streams = false);
        for seen in vitals.replicas.iter().filter(|replica| replica.caught_up) {
            let replica = watch.replicas.entry(seen.member).or_default();
            let stalled = replica.flush.observe(
                seen.flushed.wrapping_add(seen.pulse),
                seen.flushed < vitals.flushed,
                now,
            );
            replica.streams = stalled < after;
            replica.seen_at = now - stalled;
        }
        watch.vitals = Some(vitals);
        self.failed_starts = 0;
    }

    pub fn note_primary(&mut self, heartbeat: &Heartbeat) {
        let is_well = |heartbeat: &Heartbeat| {
            heartbeat.beat.fault.is_none()
                && matches!(&heartbeat.beat.own.role, Role::Leading(lead) if lead.open)
        };
        let ordinal = heartbeat.beat.own.member.ordinal;
        if self.record().is_some_and(|record| record.primary.ordinal == ordinal)
            && (is_well(heartbeat) || self.primary_heartbeat().is_some_and(is_well))
        {
            self.own.watch.primary_well_at = self.now;
        }
    }

    /// On a primary: the replicas that keep up with it, and whose agents are heard.
    pub fn streaming(&self) -> Vec<Member> {
        let members = self.heard().map(|heartbeat| heartbeat.beat.own.member);
        members.filter(|member| self.own.watch.streams(*member)).collect()
    }

    pub(super) fn absent(&self) -> Vec<Member> {
        let after = self.config.failover_after();
        let is_absent = |voter: &Member| {
            let seen_at = self
                .own
                .watch
                .replicas
                .get(voter)
                .map_or(self.own.role_since, |replica| replica.seen_at);
            let heartbeat = self.heard().find(|heartbeat| heartbeat.beat.own.member == *voter);
            // One that has said goodbye, or must be rewound first, is not worth the wait.
            let out_for_now = |heartbeat: &Heartbeat| match (&heartbeat.beat.own.role, self.lead())
            {
                (Role::Sealed { end, .. }, Some(lead)) => !lead.continues(*end),
                _ => heartbeat.beat.own.leaving,
            };
            self.now - seen_at >= after || heartbeat.map_or(self.now >= after, out_for_now)
        };
        self.record().into_iter().flat_map(|record| record.voters()).filter(is_absent).collect()
    }

    /// On the recorded primary: why it cannot take writes.
    pub fn fault(&self) -> Option<Cause> {
        let record = self.record().filter(|record| record.primary == self.me())?;
        let (watch, now, after) = (&self.own.watch, self.now, self.config.failover_after());
        if self.disk_stalls() || watch.flush_stalled >= after {
            return Some(Cause::DiskFailed);
        }
        match self.own.role {
            _ if self.volume.content != Volume::Whole => Some(Cause::VolumeLost),
            Role::Leading(_) if watch.server_unanswered.length(now) >= after => {
                Some(Cause::ServerHung)
            }
            Role::Leading(_) => {
                (watch.acknowledgement_stalled >= after).then_some(Cause::StreamStalled)
            }
            Role::Retired(_) => None,
            _ if self.own.promoted && self.progress.error.is_none() => None,
            // A promotion may replay for as long as it needs, unless it fails.
            _ => (self.volume.led == record.epoch || self.progress.error.is_some())
                .then_some(Cause::ServerDown),
        }
    }

    /// The heartbeat from the recorded primary's pod, unless that is silent.
    pub fn primary_heartbeat(&self) -> Option<&Heartbeat> {
        let ordinal = self.record()?.primary.ordinal;
        self.heard().find(|heartbeat| heartbeat.beat.own.member.ordinal == ordinal)
    }

    /// On a replica: why the primary should be replaced.
    pub fn suspicion(&self) -> Option<Cause> {
        let record = self.record().filter(|record| record.primary != self.me())?;
        let after = self.config.failover_after();
        if record.primary.ordinal == self.ordinal {
            return Some(Cause::VolumeLost);
        }
        let Some(primary) = self.primary_heartbeat() else {
            return (self.now - self.listening_since >= after).then_some(Cause::Silent);
        };
        if primary.beat.own.member != record.primary {
            return Some(Cause::VolumeLost);
        }
        // A stall is the primary's fault only if this replica has been ready to receive all along.
        let was_ready = self.own.role == Role::Following(record.epoch)
            && self.own.watch.replay_stalled >= after;
        let current = primary.beat.own.epoch == record.epoch
            && primary.record.as_ref().is_some_and(|its| its.claim.is_none());
        primary.beat.fault.filter(|fault| current && (*fault != Cause::StreamStalled || was_ready))
    }

    pub fn is_streaming(&self) -> bool {
        let listed = self
            .primary_heartbeat()
            .is_some_and(|primary| primary.beat.streaming.contains(&self.me()));
        listed
            && self.content() == Volume::Whole
            && self.own.watch.vitals.as_ref().is_some_and(|vitals| vitals.receiving)
    }

    pub(super) fn is_stranded(&self) -> bool {
        let oldest = self.primary_heartbeat().map_or(0, |primary| primary.beat.oldest_offset);
        let needs_more = |vitals: &Vitals| {
            !vitals.receiving && vitals.flushed.max(self.own.sealed_at.offset) < oldest
        };
        // Whatever made one replica errant may have reached them all, and they go one at a time.
        let others_are_seated = || {
            let is_seated = |member| {
                self.record()
                    .is_some_and(|record| record.primary == member || record.is_voter(member))
            };
            self.heard().all(|peer| {
                peer.beat.own.volume == Volume::Whole && is_seated(peer.beat.own.member)
            })
        };
        let unusable = self.content() != Volume::Whole
            && (self.failed_starts >= STARTS_OF_A_COPY || self.own.watch.lacks_log);
        unusable
            || self.own.failed_seals >= SEALS
            || self
                .own
                .watch
                .vitals
                .as_ref()
                .is_some_and(|vitals| vitals.broken || vitals.errant && others_are_seated())
            || self.own.watch.replay_stalled >= self.config.failover_after()
                && self.own.watch.vitals.as_ref().is_some_and(needs_more)
    }
}
