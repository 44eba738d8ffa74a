//! Failure detection for one member's own server. Raft itself detects the loss of a leader.

use std::time::Duration;

/// A server that has given up this often in a row is taken to have damaged files.
const FAILURES_OF_THE_BROKEN: u32 = 5;
/// One that has run this long has stopped giving up.
const STABLE: Duration = Duration::from_secs(60);
const HUNG: Duration = Duration::from_secs(10);
/// How long a newcomer waits for the first of its data.
const STARVATION: Duration = Duration::from_secs(30);

/// What speaks against the data on a volume.
#[derive(Clone, Copy, Debug, Default)]
pub struct Damage {
    /// How often in a row the server has exited with a complaint.
    pub crashes: u32,
    /// The majority's data differs from this member's.
    pub outvoted: bool,
    /// It has joined, and the leader's data does not come.
    pub starved: bool,
}

impl Damage {
    pub fn note_uptime(&mut self, uptime: Duration) {
        self.crashes *= u32::from(uptime <= STABLE);
    }

    /// `failed_starts` counts the runs in a row that never answered.
    pub fn is_fatal(&self, failed_starts: u32, running: bool) -> bool {
        let keeps_failing = failed_starts.max(self.crashes) >= FAILURES_OF_THE_BROKEN;
        self.outvoted || self.starved || keeps_failing && !running
    }

    /// Whether a newcomer that still has no data has waited for too long.
    pub fn is_overdue(&self, uptime: Duration) -> bool {
        uptime > STARVATION && !self.starved
    }
}

/// `silence` is the time since the server's last answer. One that has never given any may be
/// waiting for a quorum, and is started again only if it is `misconfigured`.
pub fn is_hung(silence: Option<Duration>, misconfigured: bool) -> bool {
    silence.map_or(misconfigured, |silence| silence > HUNG)
}
