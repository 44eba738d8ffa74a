//! An instance's role, and the planner's view of the world.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::protocol::hazard::Hazard;
use holdfast_api::protocol::record::{Epoch, Member, Position, Record};
use holdfast_api::protocol::{Restart, Slot};
use holdfast_engine::{Upstream, Vitals};
use holdfast_plan::failover::{
    self, Beat, Bulletin, Evidence, Freshness, FreshnessWatch, Lead, Role, Step, View, Watch,
    ranking,
};

use super::handover::Handover;
use super::{Heartbeat, World, standby, upgrade};
use crate::environment::Route;

#[derive(Default)]
pub struct Failover {
    pub role: Role,
    /// When the role was taken.
    pub role_since: Duration,
    /// The server has been promoted, and the role is about to follow.
    pub promoted: bool,
    /// The end of the log when it was last sealed.
    pub sealed_at: Position,
    /// How often in a row it could not be.
    pub failed_seals: u32,
    /// What a replica's server was pointed at.
    pub upstream: Option<Upstream>,
    /// See `Replicated::hears_anonymously`.
    pub anonymous: bool,
    /// That of the write Service.
    pub route: Option<Route>,
    /// When that last selected this pod.
    pub selected_at: Option<Duration>,
    pub turns_readers_away: bool,
    pub watch: Watch,
    pub freshness: FreshnessWatch,
    /// How long its server would take to serve as the primary. It outlasts the seal.
    pub delay: Duration,
    pub handover: Option<Handover>,
    pub close_at_retirement: Vec<Member>,
    /// The revision of the passwords that this primary has applied.
    pub accounts: String,
    pub refused_accounts: Option<String>,
    /// The poolers that may have a transaction here, and when each was last answered.
    pub poolers: BTreeMap<String, Duration>,
    /// They have been told to let go.
    pub draining: bool,
    /// When the primary was last known to take writes.
    pub primary_well_at: Option<Duration>,
    /// How long writes were away when it took over in this epoch, if that is known.
    pub outage: Option<(Epoch, Option<Duration>)>,
    /// The server has answered on this image, and these are the databases that it sorts otherwise.
    pub vetted: bool,
    pub sorted_otherwise: Option<String>,
    pub slots: Vec<Slot>,
    pub hazards: Vec<Hazard>,
    pub standby: standby::State,
    pub upgrade: upgrade::State,
}

impl World {
    pub fn lead(&self) -> Option<&Lead> {
        match &self.own.role {
            Role::Leading(lead) => Some(lead),
            _ => None,
        }
    }

    pub fn edit_lead(&mut self, edit: impl FnOnce(&mut Lead)) {
        if let Role::Leading(lead) = &mut self.own.role {
            edit(lead);
        }
    }

    pub fn take_role(&mut self, role: Role) {
        if self.lead().is_some_and(|lead| lead.open) {
            self.own.primary_well_at = Some(self.now);
        }
        self.own.role = role;
        self.own.role_since = self.now;
        (self.own.promoted, self.own.draining, self.own.handover) = (false, false, None);
        self.own.watch = self.own.watch.successor();
    }

    pub fn role_age(&self) -> Duration {
        self.now - self.own.role_since
    }

    pub fn note_server(&mut self, running: bool) {
        if !running {
            self.own.delay = self.own.delay.max(ranking::START);
        }
        if !running && matches!(self.own.role, Role::Leading(_) | Role::Following(_)) {
            self.failed_starts += u32::from(self.own.watch.vitals.is_none());
            self.take_role(Role::Stopped);
        }
        // A primary whose pod was replaced has another address, and a replica may have gained or
        // lost its vote. It then starts over.
        if matches!(self.own.role, Role::Following(epoch) if epoch == self.fence().0)
            && self.unmirrored().is_none()
            && self.upstream().is_some_and(|upstream| Some(upstream) != self.own.upstream)
        {
            self.take_role(Role::Stopped);
        }
    }

    /// On a replica: how its primary is, and how far ahead.
    pub fn note_replication(&mut self) {
        let ails =
            |primary: &Heartbeat| primary.beat.fault.is_some() || primary.beat.own.disk_stalls;
        let ails = self.primary_heartbeat().is_some_and(ails);
        self.own.watch.primary_ails.observe(ails, self.now);
        if let Some((primary, applied)) = self.positions().filter(|_| self.primary_lead().is_some())
        {
            self.own.freshness.observe(primary, applied, self.now, self.config.max_replica_lag());
        }
    }

    /// What the recorded primary says of its epoch, if it is heard.
    pub fn primary_lead(&self) -> Option<&Lead> {
        match &self.primary_heartbeat()?.beat.own.role {
            Role::Leading(lead) => Some(lead)
                .filter(|lead| self.record().is_some_and(|record| record.epoch == lead.epoch)),
            _ => None,
        }
    }

    /// `None` until the recorded primary has reported its address.
    pub fn upstream(&self) -> Option<Upstream> {
        let (record, member) = (self.record()?, self.me());
        let votes = match self.primary_lead().and_then(|lead| lead.requires.as_ref()) {
            Some(quorum) => self.own.anonymous && quorum.voters.contains(&member),
            None => self.own.upstream.is_some_and(|last| last.votes),
        };
        Some(Upstream {
            address: self.address_of(record.primary.ordinal)?,
            epoch: record.epoch,
            member,
            votes,
        })
    }

    /// That of the write Service, unless it is left from another lineage.
    fn route(&self) -> Option<&Route> {
        let record = self.record()?;
        self.own.route.as_ref().filter(|route| route.lineage == record.lineage)
    }

    pub fn is_routed(&self) -> bool {
        self.is_selected()
            && self.route().map(|route| route.epoch) == self.record().map(|record| record.epoch)
    }

    /// By the write Service, in whichever epoch.
    pub fn is_selected(&self) -> bool {
        self.route().and_then(|route| route.pod.rsplit('-').next()?.parse().ok())
            == Some(self.ordinal)
    }

    /// A pool that reached an old primary as a replica would keep that read-only session for good.
    pub fn may_get_writers(&self) -> bool {
        const PROXY_LAG: Duration = Duration::from_secs(2);
        self.own.selected_at.is_some_and(|at| self.now - at < PROXY_LAG)
    }

    /// Whether this runs as the primary of an epoch that a later one has fenced off.
    pub fn is_deposed(&self) -> bool {
        self.lead().is_some_and(|lead| self.fence() != (lead.epoch, None))
    }

    /// Whether this is the primary, and clients reach it.
    pub fn is_open(&self) -> bool {
        self.lead().is_some_and(|lead| lead.open) && self.is_routed() && !self.is_deposed()
    }

    pub fn note_vitals(&mut self, vitals: Vitals) {
        (self.own.vetted, self.failed_starts) = (true, 0);
        self.own.sorted_otherwise.clone_from(&vitals.sorted_otherwise);
        let mut watch = std::mem::take(&mut self.own.watch);
        let peers = self.heard().map(|heartbeat| &heartbeat.beat);
        watch.note_vitals(vitals, self.lead(), peers, self.now, self.config.failover_after());
        (self.own.delay, self.own.watch) = (watch.replay_lag, watch);
    }

    /// Sees a heartbeat before it replaces the last one.
    pub fn note_primary(&mut self, heartbeat: &Heartbeat) {
        let last = self.primary_heartbeat();
        if self.record().is_some_and(|record| record.primary.ordinal == heartbeat.ordinal)
            && (heartbeat.beat.takes_writes() || last.is_some_and(|last| last.beat.takes_writes()))
        {
            self.own.primary_well_at = Some(self.now);
        }
    }

    /// The heartbeat from the recorded primary's pod, unless that is silent.
    pub fn primary_heartbeat(&self) -> Option<&Heartbeat> {
        let ordinal = self.record()?.primary.ordinal;
        self.heard().find(|heartbeat| heartbeat.ordinal == ordinal)
    }

    pub fn evidence(
        &self,
    ) -> Evidence<'_, impl Iterator<Item = (&Bulletin, Option<&Record>)> + Clone> {
        let exists = |ordinal: &_| {
            let report = self.record_map.reports.get(ordinal);
            report.is_none_or(|report| !self.config.departed.contains(&report.pod_uid))
        };
        let primary = self.record().map(|record| record.primary.ordinal).filter(exists);
        let primary = primary.and_then(|ordinal| self.peers.get(&ordinal));
        Evidence {
            now: self.now,
            after: self.config.failover_after(),
            unreachable_after: self.config.unreachable_after(),
            listening_since: self.listening_since,
            last_of_primary: primary.map(|peer| (&peer.heartbeat.beat, peer.contact)),
            peers: self.heard().map(|heartbeat| (&heartbeat.beat, heartbeat.record.as_ref())),
            me: self.me(),
            record: self.record(),
            volume: self.volume.content,
            between_versions: self.is_between_versions(),
            led: self.volume.led,
            disk_stalls: self.disk_stalls(),
            role: &self.own.role,
            role_since: self.own.role_since,
            watch: &self.own.watch,
            promoted: self.own.promoted,
            step_failed: self.progress.error.is_some(),
            failed_starts: self.failed_starts,
            failed_seals: self.own.failed_seals,
            sealed_at: self.own.sealed_at,
        }
    }

    pub fn streaming(&self) -> Vec<Member> {
        self.evidence().streaming()
    }

    pub fn missorts(&self) -> bool {
        self.own.sorted_otherwise.is_some() && !self.config.allow_collation_change
    }

    pub fn serves_reads(&self) -> bool {
        self.evidence().is_streaming()
            && !self.missorts()
            && !self.own.turns_readers_away
            && self.own.freshness.verdict == Freshness::Fresh
    }

    pub fn beat(&self) -> Beat {
        let evidence = self.evidence();
        Beat {
            member: self.me(),
            epoch: self.record().map_or(0, |record| record.epoch),
            generation: self.record().map_or(0, |record| record.generation),
            volume: self.content(),
            role: self.own.role.clone(),
            suspects: evidence.suspicion(),
            leaving: self.leaving,
            stranded: evidence.is_stranded(),
            disk_stalls: self.disk_stalls(),
            missorts: self.missorts(),
            slots: self.own.slots.iter().filter(|slot| slot.failover && slot.usable).count(),
            delay: ranking::delay(self.own.delay),
        }
    }

    pub fn next_step(&self) -> Step {
        let (evidence, nodes) = (self.evidence(), &self.config.nodes);
        let peers: Vec<_> = self.heard().map(|heartbeat| heartbeat.beat.own.clone()).collect();
        let is_neighbour = |(ordinal, node): &(&_, &_)| {
            **ordinal != self.ordinal && nodes.get(&self.ordinal) == Some(*node)
        };
        let neighbours: Vec<_> =
            nodes.iter().filter(is_neighbour).map(|(ordinal, _)| *ordinal).collect();
        failover::next(&View {
            me: &self.beat(),
            led: self.volume.led,
            record: self.record(),
            stored: self.stored,
            request: self.record_map.request,
            peers: &peers,
            instances: &self.config.instances,
            existing: &self.config.peers,
            doomed: &self.config.doomed,
            mode: self.config.mode,
            can_bootstrap: self.config.bootstrap.is_some(),
            stands_by: self.config.standby.is_some(),
            upgrading: self.is_upgrade_ordered(),
            election_age: self.claim_age().div_duration_f32(self.config.failover_after()) as u32,
            streaming: &evidence.streaming(),
            close: &self.close_replicas(),
            absent: &evidence.absent(),
            neighbours: &neighbours,
            routed: self.is_routed(),
            routed_epoch: self.route().map_or(0, |route| route.epoch),
            restart_pending: self.progress.restart != Restart::NotNeeded,
            receiving: self.own.watch.receives(),
            vetted: self.own.vetted,
        })
    }
}
