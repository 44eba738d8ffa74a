//! A server's answer to a probe.

use holdfast_api::protocol::record::{Member, Quorum};

#[derive(Clone, Debug, Default)]
pub struct Vitals {
    /// The end of the durable log.
    pub flushed: u64,
    /// On a replica: how far the log is applied.
    pub applied: u64,
    /// On a replica: it is connected to its primary.
    pub receiving: bool,
    /// On a replica: changes while it receives, also inside one long entry of the log.
    pub pulse: u64,
    /// On a replica: it will never catch up.
    pub broken: bool,
    /// On a replica: it keeps up, but has a write of its own, and so can never take over.
    pub errant: bool,
    /// On a primary that hears anonymously: how far its quorum has acknowledged the log.
    pub committed: Option<u64>,
    /// On a primary: a commit is waiting for the disk.
    pub writing: bool,
    pub replicas: Vec<ReplicaVitals>,
    /// The databases whose indexes were sorted by another library than this image has.
    pub sorted_otherwise: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct ReplicaVitals {
    pub member: Member,
    pub flushed: u64,
    pub pulse: u64,
    pub caught_up: bool,
}

impl Vitals {
    /// How far `quorum` has acknowledged the log.
    pub fn acknowledged(&self, quorum: &Quorum) -> u64 {
        if let Some(committed) = self.committed {
            return committed;
        }
        let flushed = |voter: &Member| {
            self.replicas
                .iter()
                .filter(|replica| replica.member == *voter)
                .map(|replica| replica.flushed)
                .max()
        };
        let mut offsets: Vec<_> = quorum.voters.iter().filter_map(flushed).collect();
        offsets.sort_unstable_by(|a, b| b.cmp(a));
        quorum
            .acks
            .checked_sub(1)
            .map_or(self.flushed, |last| offsets.get(last).copied().unwrap_or(0))
    }
}
