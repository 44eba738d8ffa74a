//! Failure detection: who has failed, by the probes and the heartbeats. It affects only how long writes are away.

use std::time::Duration;

use holdfast_api::protocol::record::{Cause, Epoch, Member, Position, Record};
use serde::{Deserialize, Serialize};

use super::{Beat, Contact, Role, Vitals, Volume, Watch};

/// A fresh copy whose server fails this often is given up.
const STARTS_OF_A_COPY: u32 = 5;
/// So is a replica whose log cannot be sealed this often in a row.
const SEALS: u32 = 8;
/// While its server works, a primary's agent may be silent for so many times `failover.after`.
pub const SILENT_AGENT: u32 = 15;
/// And a server or a disk may be slow for so many times, while it shows that it works.
pub(super) const SLOW_SERVER: u32 = 4;

/// All that an agent's heartbeat tells of its part in the protocol.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bulletin {
    pub own: Beat,
    /// From the primary: why it cannot take writes, who streams from it, and where its log starts.
    pub fault: Option<Cause>,
    pub streaming: Vec<Member>,
    pub oldest_offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<LogProgress>,
    /// From the primary: it wants to know at once how far its replicas have applied the log.
    #[serde(default)]
    pub hands_over: bool,
}

/// How far a log is, where the primary's server cannot tell, or a replica must know.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LogProgress {
    /// Counts the server's answers.
    pub probe: u64,
    /// What a replica has received, or a primary's quorum has acknowledged.
    pub offset: u64,
    pub pulse: u64,
}

impl Bulletin {
    pub fn takes_writes(&self) -> bool {
        self.fault.is_none() && self.is_open()
    }

    /// It may still tell of a fault, as it does while a large transaction is on its way.
    fn is_open(&self) -> bool {
        matches!(&self.own.role, Role::Leading(lead) if lead.open)
    }
}

/// What an agent has observed. Times are on a clock that stands still while the agent does.
pub struct Evidence<'a, Peers> {
    pub now: Duration,
    /// `failover.after`.
    pub after: Duration,
    pub unreachable_after: Option<Duration>,
    /// Silence counts from here at the earliest.
    pub listening_since: Duration,
    /// The latest bulletin of each peer that is not silent, and the newest record that it knows.
    pub peers: Peers,
    /// The last bulletin from the recorded primary's pod, however old, if that pod still exists.
    pub last_of_primary: Option<(&'a Bulletin, Contact)>,

    pub me: Member,
    pub record: Option<&'a Record>,
    pub volume: Volume,
    /// The volume holds data that is to be converted, or is in the middle of that.
    pub between_versions: bool,
    /// The last epoch that this volume began as the primary.
    pub led: Epoch,
    pub disk_stalls: bool,

    pub role: &'a Role,
    pub role_since: Duration,
    pub watch: &'a Watch,
    /// The server has been promoted, and the role is about to follow.
    pub promoted: bool,
    /// The last step failed.
    pub step_failed: bool,
    /// How often in a row the server has exited before it answered, and could not be sealed.
    pub failed_starts: u32,
    pub failed_seals: u32,
    /// The end of the log when it was last sealed.
    pub sealed_at: Position,
}

impl<'a, Peers> Evidence<'a, Peers>
where
    Peers: Iterator<Item = (&'a Bulletin, Option<&'a Record>)> + Clone,
{
    fn bulletins(&self) -> impl Iterator<Item = &'a Bulletin> + use<'a, Peers> {
        self.peers.clone().map(|(bulletin, _)| bulletin)
    }

    /// What comes from the recorded primary's pod, unless that is silent.
    fn primary(&self) -> Option<(&'a Bulletin, Option<&'a Record>)> {
        let ordinal = self.record?.primary.ordinal;
        self.peers.clone().find(|(bulletin, _)| bulletin.own.member.ordinal == ordinal)
    }

    /// On a primary: the replicas that keep up with it, and whose agents are heard.
    pub fn streaming(&self) -> Vec<Member> {
        let members = self.bulletins().map(|peer| peer.own.member);
        members.filter(|member| self.watch.streams(*member)).collect()
    }

    /// On a primary: the voters that commits should not wait for.
    pub fn absent(&self) -> Vec<Member> {
        let Role::Leading(lead) = self.role else { return Vec::new() };
        // One that has said goodbye, or must be rewound first, is not worth the wait.
        let out_for_now = |peer: &Bulletin| match &peer.own.role {
            Role::Sealed { end, .. } => !lead.continues(*end),
            _ => peer.own.leaving,
        };
        let is_absent = |voter: &Member| {
            let seen_at = self.watch.seen_at(*voter).unwrap_or(self.role_since);
            let bulletin = self.bulletins().find(|peer| peer.own.member == *voter);
            self.now - seen_at >= self.after || bulletin.map_or(self.now >= self.after, out_for_now)
        };
        self.record.into_iter().flat_map(Record::voters).filter(is_absent).collect()
    }

    /// On the recorded primary: why it cannot take writes.
    pub fn fault(&self) -> Option<Cause> {
        let record = self.record.filter(|record| record.primary == self.me)?;
        let (watch, after) = (self.watch, self.after);
        if self.disk_stalls || watch.flush_stalled >= after {
            return Some(Cause::DiskFailed);
        }
        match self.role {
            _ if self.volume != Volume::Whole => Some(Cause::VolumeLost),
            Role::Leading(_) if watch.is_overdue(self.now, after) => Some(Cause::ServerHung),
            Role::Leading(_) => {
                (watch.acknowledgement_stalled >= after).then_some(Cause::StreamStalled)
            }
            Role::Retired(_) => None,
            _ if self.promoted && !self.step_failed => None,
            // A promotion may replay for as long as it needs, unless it fails.
            _ => (self.led == record.epoch || self.step_failed).then_some(Cause::ServerDown),
        }
    }

    /// On a replica: why the primary should be replaced.
    pub fn suspicion(&self) -> Option<Cause> {
        let record = self.record.filter(|record| record.primary != self.me)?;
        if record.primary.ordinal == self.me.ordinal {
            return Some(Cause::VolumeLost);
        }
        let Some((primary, its_record)) = self.primary() else { return self.silence() };
        if primary.own.member != record.primary {
            return Some(Cause::VolumeLost);
        }
        let is_lasting = self.watch.primary_ails.length(self.now) >= self.after * SLOW_SERVER;
        if primary.is_open() && self.log_arrives(self.after) && !is_lasting {
            return None;
        }
        // It may not even have mirrored the record that makes it the primary.
        if primary.own.disk_stalls {
            return Some(Cause::DiskFailed);
        }
        // A stall is the primary's fault only if this replica has been ready to receive all along.
        let was_ready = *self.role == Role::Following(record.epoch)
            && self.watch.replay_stalled >= self.after
            && !self.is_stranded();
        let current = primary.own.epoch == record.epoch
            && its_record.is_some_and(|its| its.election.is_none());
        primary.fault.filter(|fault| current && (*fault != Cause::StreamStalled || was_ready))
    }

    /// Whether the primary's agent, which is not heard, has been so for too long.
    fn silence(&self) -> Option<Cause> {
        let listened = self.now - self.listening_since;
        let Some((_, contact)) = self.last_of_primary else {
            return (listened >= self.after).then_some(Cause::Silent);
        };
        if let Some(patience) = self.unreachable_after.filter(|patience| listened >= *patience) {
            if contact.refuses {
                return Some(Cause::ServerDown);
            }
            if contact.is_gone(self.now, Some(patience)) && !self.log_arrives(patience) {
                return Some(Cause::Silent);
            }
        }
        let patience = self.after * if self.silent_primary_works() { SILENT_AGENT } else { 1 };
        (listened.min(self.now - contact.heard_at) >= patience).then_some(Cause::Silent)
    }

    fn silent_primary_works(&self) -> bool {
        self.last_of_primary.is_some_and(|(last, contact)| {
            let greets = contact.greeted_at.is_some_and(|at| self.now - at < self.after);
            !contact.refuses && (self.log_arrives(self.after) || greets && last.is_open())
        })
    }

    fn log_arrives(&self, within: Duration) -> bool {
        self.record.is_some_and(|record| *self.role == Role::Following(record.epoch))
            && self.watch.log_arrived_at.is_some_and(|at| self.now - at < within)
    }

    /// On a replica: both ends say that it keeps up.
    pub fn is_streaming(&self) -> bool {
        let is_recent = |contact: &Contact| {
            self.now - contact.heard_at < self.after || self.silent_primary_works()
        };
        self.last_of_primary
            .is_some_and(|(last, contact)| is_recent(&contact) && last.streaming.contains(&self.me))
            && self.is_whole()
            && self.watch.receives()
    }

    fn is_whole(&self) -> bool {
        self.volume == Volume::Whole && !self.between_versions
    }

    /// On a replica: the primary no longer has the log that it needs, or its own is of no use.
    pub fn is_stranded(&self) -> bool {
        let (watch, vitals) = (self.watch, self.watch.vitals.as_ref());
        let oldest = self.primary().map_or(0, |(primary, _)| primary.oldest_offset);
        let needs_more = |vitals: &Vitals| {
            !vitals.receiving && vitals.flushed.max(self.sealed_at.offset) < oldest
        };
        // Whatever made one replica errant may have reached them all, and they go one at a time.
        let others_are_seated = || {
            let is_seated = |member| {
                self.record
                    .is_some_and(|record| record.primary == member || record.is_voter(member))
            };
            self.bulletins()
                .all(|peer| peer.own.volume == Volume::Whole && is_seated(peer.own.member))
        };
        let unusable =
            !self.is_whole() && (self.failed_starts >= STARTS_OF_A_COPY || watch.lacks_log);
        unusable
            || self.failed_seals >= SEALS
            || vitals.is_some_and(|vitals| vitals.broken || vitals.errant && others_are_seated())
            || watch.replay_stalled >= self.after && vitals.is_some_and(needs_more)
    }
}
