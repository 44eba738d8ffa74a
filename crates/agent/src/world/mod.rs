//! Everything that an agent has observed, and the planner's view of it.

mod suspicion;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use holdfast_api::database;
use holdfast_api::instance::{ArchiveReport, BackupOutcome, Board, Config, PROTOCOL, Restart};
use holdfast_api::record::{Epoch, Member, Ordinal, Position, Record};
use holdfast_plan::failover::{self, Beat, Lead, Role, Step, Stored, View, Volume};
use holdfast_plan::timers::AwakeClock;

use crate::peers::Heartbeat;
use crate::volume::VolumeState;
pub use suspicion::Watch;

pub struct World {
    ordinal: Ordinal,
    pub config: Config,
    /// The ConfigMap `NAME-record`, as last seen.
    pub board: Board,
    pub stored: Stored,
    /// The newest record that the API server or any peer has shown.
    pub newest: Option<Record>,
    /// The lineage, the epoch and the pod that the write Service names.
    pub route: Option<(String, Epoch, String)>,
    pub peers: BTreeMap<Ordinal, Peer>,

    pub volume: VolumeState,
    pub role: Role,
    /// When the role was taken.
    role_since: Duration,
    /// The server has been promoted, and the role is about to follow.
    pub promoted: bool,
    /// The end of the log when it was last sealed.
    pub sealed_at: Position,
    /// The address that a replica's server was pointed at.
    pub upstream: Option<IpAddr>,
    /// How far the log has been archived, by this agent or by the last primary that it heard.
    pub archived: Position,
    pub leaving: bool,
    /// How often in a row the server has exited before it answered.
    pub failed_starts: u32,
    pub watch: Watch,
    pub progress: Progress,

    started: Instant,
    clock: AwakeClock,
    /// Since the agent started, without the time for which it was itself stalled.
    pub now: Duration,
    /// Silence counts from here at the earliest: the agent's start, the last change of epoch, or the
    /// last time that it could not reach the API server, and so may itself have been cut off.
    listening_since: Duration,
    /// The epoch of the last claim, and when it was first seen.
    claim_seen: (Epoch, Duration),
}

pub struct Peer {
    pub heartbeat: Heartbeat,
    pub heard_at: Duration,
}

/// What the agent's tasks have done, for its report.
#[derive(Default)]
pub struct Progress {
    /// The step that is being done, or the last one that failed.
    pub doing: String,
    pub error: Option<String>,
    pub seed_failed: bool,
    /// The config's revision once the server has its settings, and then once that is all known.
    pub configured: String,
    pub revision: String,
    pub restart: Restart,
    pub refused_parameters: Option<String>,
    pub accounts: String,
    pub outage: Option<(Epoch, Duration)>,
    pub backups: BTreeMap<String, BackupOutcome>,
    pub archive: Option<ArchiveReport>,
    /// The log is being archived, and an agent that is leaving has yet to ship the last of it.
    pub shipping: bool,
    pub measured: Option<database::Progress>,
}

impl World {
    pub fn new(ordinal: Ordinal, config: Config, volume: VolumeState, board: Board) -> Self {
        World {
            ordinal,
            config,
            board,
            stored: Stored::Unreachable,
            newest: volume.record.clone(),
            route: None,
            peers: BTreeMap::new(),
            volume,
            role: Role::Stopped,
            role_since: Duration::ZERO,
            promoted: false,
            sealed_at: Position::default(),
            upstream: None,
            archived: Position::default(),
            leaving: false,
            failed_starts: 0,
            watch: Watch::default(),
            progress: Progress::default(),
            started: Instant::now(),
            clock: AwakeClock::default(),
            now: Duration::ZERO,
            listening_since: Duration::ZERO,
            claim_seen: (0, Duration::ZERO),
        }
    }

    pub fn advance_clock(&mut self) {
        self.now = self.clock.read(self.started.elapsed());
        if self.stored == Stored::Unreachable
            || self.record().map(|record| record.epoch) != Some(self.fence().0)
        {
            self.listening_since = self.now;
        }
    }

    pub fn me(&self) -> Member {
        Member { ordinal: self.ordinal, nonce: self.volume.nonce }
    }

    /// The mirrored record, which alone may be acted on.
    pub fn record(&self) -> Option<&Record> {
        self.volume.record.as_ref()
    }

    pub fn lead(&self) -> Option<&Lead> {
        match &self.role {
            Role::Leading(lead) => Some(lead),
            _ => None,
        }
    }

    pub fn edit_lead(&mut self, edit: impl FnOnce(&mut Lead)) {
        if let Role::Leading(lead) = &mut self.role {
            edit(lead);
        }
    }

    pub fn take_role(&mut self, role: Role) {
        if self.lead().is_some_and(|lead| lead.open) {
            self.watch.primary_well_at = self.now;
        }
        self.role = role;
        self.role_since = self.now;
        self.promoted = false;
        self.watch.forget_server();
    }

    pub fn role_age(&self) -> Duration {
        self.now - self.role_since
    }

    pub fn note_server(&mut self, running: bool) {
        if !running && matches!(self.role, Role::Leading(_) | Role::Following(_)) {
            self.failed_starts += u32::from(self.watch.vitals.is_none());
            self.take_role(Role::Stopped);
        }
        // A primary whose pod was replaced has another address, so the replica starts over.
        let address = self.record().and_then(|record| self.address_of(record.primary.ordinal));
        if matches!(self.role, Role::Following(epoch) if epoch == self.fence().0)
            && self.unmirrored().is_none()
            && address.is_some()
            && address != self.upstream
        {
            self.take_role(Role::Stopped);
        }
    }

    /// Takes in a record that was written, wherever it was seen.
    pub fn learn(&mut self, record: &Record) {
        let is_newer = self.newest.as_ref().is_none_or(|known| {
            if known.lineage == record.lineage {
                known.generation < record.generation
            } else {
                // Only the API server's word makes an empty volume change its lineage.
                self.volume.content == Volume::Empty && self.board.record.as_ref() == Some(record)
            }
        });
        if is_newer {
            if let Some(claim) = record.claim.filter(|claim| claim.epoch != self.claim_seen.0) {
                self.claim_seen = (claim.epoch, self.now);
            }
            self.newest = Some(record.clone());
        }
    }

    /// A record that must be mirrored before anything else is done.
    pub fn unmirrored(&self) -> Option<&Record> {
        self.newest
            .as_ref()
            .filter(|newest| Some(*newest) != self.record() && self.content() != Volume::Foreign)
    }

    /// The epoch below which this member acknowledges nothing.
    pub fn fence(&self) -> (Epoch, Option<Epoch>) {
        self.newest
            .as_ref()
            .map_or((0, None), |record| (record.epoch, record.claim.map(|claim| claim.epoch)))
    }

    pub fn content(&self) -> Volume {
        match (self.record(), &self.board.record) {
            (Some(own), Some(stored))
                if own.lineage != stored.lineage && self.volume.content != Volume::Empty =>
            {
                Volume::Foreign
            }
            _ => self.volume.content,
        }
    }

    pub fn address_of(&self, ordinal: Ordinal) -> Option<IpAddr> {
        self.board.reports.get(&ordinal)?.address
    }

    pub fn is_routed(&self) -> bool {
        let Some((record, (lineage, epoch, pod))) = self.record().zip(self.route.as_ref()) else {
            return false;
        };
        *lineage == record.lineage
            && *epoch == record.epoch
            && pod.ends_with(&format!("-{}", self.ordinal))
    }

    /// Whether this runs as the primary of an epoch that a later one has fenced off.
    pub fn is_deposed(&self) -> bool {
        self.lead().is_some_and(|lead| self.fence() != (lead.epoch, None))
    }

    /// Whether this is the primary, and clients reach it.
    pub fn is_open(&self) -> bool {
        self.lead().is_some_and(|lead| lead.open) && self.is_routed() && !self.is_deposed()
    }

    /// The heartbeats of the peers that are not silent.
    pub fn heard(&self) -> impl Iterator<Item = &Heartbeat> {
        let recent = self
            .peers
            .values()
            .filter(|peer| self.now - peer.heard_at < self.config.failover_after());
        recent.map(|peer| &peer.heartbeat)
    }

    pub fn heartbeat(&self) -> Heartbeat {
        Heartbeat {
            protocol: PROTOCOL,
            beat: self.beat(),
            record: self.newest.clone(),
            fault: self.fault(),
            streaming: self.streaming(),
            oldest_offset: self.watch.oldest_offset,
            archived: self.archived,
        }
    }

    fn beat(&self) -> Beat {
        Beat {
            member: self.me(),
            epoch: self.record().map_or(0, |record| record.epoch),
            generation: self.record().map_or(0, |record| record.generation),
            volume: self.content(),
            role: self.role.clone(),
            suspects: self.suspicion(),
            leaving: self.leaving,
        }
    }

    pub fn next_step(&self) -> Step {
        let (me, streaming, absent) = (self.beat(), self.streaming(), self.absent());
        let peers: Vec<_> = self.heard().map(|heartbeat| heartbeat.beat.clone()).collect();
        failover::next(&View {
            me: &me,
            led: self.volume.led,
            record: self.record(),
            stored: self.stored,
            request: self.board.request,
            peers: &peers,
            instances: &self.config.instances,
            existing: &self.config.peers,
            mode: self.config.mode,
            can_seed: self.config.seed.is_some(),
            patient: self.now - self.claim_seen.1 < self.config.failover_after(),
            streaming: &streaming,
            absent: &absent,
            isolated: peers.is_empty() && self.stored == Stored::Unreachable,
            routed: self.is_routed(),
            restart_pending: self.progress.restart != Restart::NotNeeded,
            stranded: self.is_stranded(),
        })
    }
}
