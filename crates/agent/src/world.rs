//! Everything that an agent has observed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_api::protocol::record::{Epoch, Member, Ordinal, Position, Record};
use holdfast_api::protocol::{
    ArchiveReport, BackupOutcome, Config, Disk, PROTOCOL, RecordMap, Restart,
};
use holdfast_api::{backup::snapshot, database};
use holdfast_plan::failover::Contact;
use holdfast_plan::founding::{Stored, Volume};
use holdfast_plan::timers::{AwakeClock, Stopwatch};
use tokio::time::Instant;

use crate::Options;
use crate::peers::Heartbeat;
use crate::protocol::Protocol;
use crate::volume::VolumeState;

pub struct World<P: Protocol> {
    pub ordinal: Ordinal,
    /// Of a PostgreSQL image.
    pub major: Option<u32>,
    pub config: Config,
    /// The ConfigMap `NAME-record`, as last seen.
    pub record_map: RecordMap,
    pub stored: Stored,
    /// A watch has shown an older record than the newest, and no direct read has been made since.
    pub saw_older: bool,
    /// The newest record that the API server or any peer has shown.
    pub newest: Option<Record>,
    pub peers: BTreeMap<Ordinal, Peer<P::Beat>>,

    pub volume: VolumeState,
    /// How far the log has been archived, by this agent or by the last primary that it heard.
    pub archived: Position,
    pub leaving: bool,
    /// How often in a row the server has exited before it answered.
    pub failed_starts: u32,
    pub disk_unanswered: Stopwatch,
    pub disk_failed: bool,
    pub own: P,
    pub progress: Achievements,

    started: Instant,
    clock: AwakeClock,
    /// Since the agent started, without the time for which it was itself stalled.
    pub now: Duration,
    /// Silence counts from here at the earliest: the agent's start, the last change of epoch, or the
    /// last time that it could not reach the API server, and so may itself have been cut off.
    pub listening_since: Duration,
    /// The epoch of the last claim, and when it was first seen.
    claim_seen: (Epoch, Duration),
}

pub struct Peer<B> {
    pub heartbeat: Heartbeat<B>,
    pub contact: Contact,
}

/// What the agent's tasks have done, for its report.
#[derive(Default)]
pub struct Achievements {
    /// The step that is being done, or the last one that failed.
    pub doing: String,
    pub error: Option<String>,
    pub bootstrap_failed: bool,
    /// The config's revision once the server has its settings, and then once that is all known.
    pub configured: String,
    pub revision: String,
    pub restart: Restart,
    pub refused_parameters: Option<String>,
    /// The fingerprint of the certificates in use.
    pub certificates: String,
    pub disk: Option<Disk>,

    pub backups: BTreeMap<String, BackupOutcome>,
    pub snapshot: Option<(String, snapshot::Outcome)>,
    pub lacks_snapshot: bool,
    pub archive: Option<ArchiveReport>,
    /// The log is being archived, and an agent that is leaving has yet to ship the last of it.
    pub shipping: bool,
    pub measured: Option<database::Progress>,
}

impl<P: Protocol> World<P> {
    pub fn new(
        options: &Options,
        config: Config,
        volume: VolumeState,
        record_map: RecordMap,
    ) -> Self {
        World {
            ordinal: options.ordinal,
            major: config.kind.major(&options.series),
            config,
            record_map,
            stored: Stored::Unreachable,
            saw_older: false,
            newest: volume.record.clone(),

            peers: BTreeMap::new(),
            volume,

            archived: Position::default(),
            leaving: false,
            failed_starts: 0,
            disk_unanswered: Stopwatch::default(),
            disk_failed: false,
            own: P::default(),
            progress: Achievements::default(),
            started: Instant::now(),
            clock: AwakeClock::default(),
            now: Duration::ZERO,
            listening_since: Duration::ZERO,
            claim_seen: (0, Duration::ZERO),
        }
    }

    /// On a replica that hears its primary: how far that is, and how far this one.
    pub fn positions(&self) -> Option<(u64, u64)> {
        let primary = self.record()?.primary.ordinal;
        self.heard().find(|heartbeat| heartbeat.ordinal == primary)?.applied.zip(P::applied(self))
    }

    pub fn advance_clock(&mut self) {
        self.now = self.clock.read(self.started.elapsed());
        if self.stored == Stored::Unreachable
            || self.record().map(|record| record.epoch) != Some(self.fence().0)
        {
            self.listening_since = self.now;
        }
    }

    /// The volume has refused a write, or has not finished one in `failover.after`.
    pub fn disk_stalls(&self) -> bool {
        self.disk_failed || self.disk_unanswered.length(self.now) >= self.config.failover_after()
    }

    pub fn me(&self) -> Member {
        Member { ordinal: self.ordinal, nonce: self.volume.nonce }
    }

    /// The mirrored record, which alone may be acted on.
    pub fn record(&self) -> Option<&Record> {
        self.volume.record.as_ref()
    }

    /// Takes in a record that was written, wherever it was seen.
    pub fn learn(&mut self, record: &Record) {
        let is_newer = self.newest.as_ref().is_none_or(|known| {
            if known.lineage == record.lineage {
                known.generation < record.generation
            } else {
                // Only the API server's word makes an empty volume change its lineage.
                self.volume.content == Volume::Empty
                    && self.record_map.record.as_ref() == Some(record)
            }
        });
        if is_newer {
            if let Some(claim) = record.election.filter(|claim| claim.epoch != self.claim_seen.0) {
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
            .map_or((0, None), |record| (record.epoch, record.election.map(|claim| claim.epoch)))
    }

    pub fn content(&self) -> Volume {
        if self.is_stranger() || self.is_between_versions() {
            Volume::Foreign
        } else {
            self.volume.content
        }
    }

    fn is_stranger(&self) -> bool {
        let lineages = self.record().zip(self.record_map.record.as_ref());
        self.volume.content != Volume::Empty
            && lineages.is_some_and(|(own, stored)| own.lineage != stored.lineage)
    }

    /// The image, the volume and the record are not all of one major version.
    pub fn is_between_versions(&self) -> bool {
        let mut majors = self.record().into_iter().chain(&self.newest).filter_map(|one| one.major);
        !self.is_stranger()
            && (self.volume.upgrade.is_some() || majors.any(|major| Some(major) != self.major))
    }

    pub fn address_of(&self, ordinal: Ordinal) -> Option<IpAddr> {
        self.record_map.reports.get(&ordinal)?.address
    }

    /// The heartbeats of the peers that are not silent.
    pub fn heard(&self) -> impl Iterator<Item = &Heartbeat<P::Beat>> + Clone {
        let (now, after) = (self.now, self.config.failover_after());
        let unreachable_after = self.config.unreachable_after();
        let recent = self.peers.values().filter(move |Peer { contact, .. }| {
            now - contact.heard_at < after && !contact.is_gone(now, unreachable_after)
        });
        recent.map(|peer| &peer.heartbeat)
    }

    pub fn heartbeat(&self) -> Heartbeat<P::Beat> {
        Heartbeat {
            protocol: PROTOCOL,
            ordinal: self.ordinal,
            record: self.newest.clone(),
            archived: self.archived,
            applied: None,
            beat: P::beat(self),
        }
    }

    pub fn note_heartbeat(&mut self, heartbeat: Heartbeat<P::Beat>) {
        P::hear(self, &heartbeat);
        if let Some(record) = &heartbeat.record {
            self.learn(record);
            // The volumes before and after a Restore's switch meet for a moment, and have different logs.
            if self.record().is_some_and(|own| own.lineage == record.lineage) {
                self.archived = self.archived.max(heartbeat.archived);
            }
        }
        self.peers.insert(heartbeat.ordinal, Peer { heartbeat, contact: Contact::heard(self.now) });
    }

    /// Of a peer that has been heard before.
    pub fn note_contact(&mut self, ordinal: Ordinal, change: impl FnOnce(&mut Contact, Duration)) {
        if let Some(peer) = self.peers.get_mut(&ordinal) {
            change(&mut peer.contact, self.now);
        }
    }

    /// For how long the latest claim has been known.
    pub fn claim_age(&self) -> Duration {
        self.now - self.claim_seen.1
    }
}
