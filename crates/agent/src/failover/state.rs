//! An instance's role, and the planner's view of the world.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::hazard::Hazard;
use holdfast_api::instance::{Restart, Slot};
use holdfast_api::record::{Cause, Epoch, Member, Position};
use holdfast_engine::Upstream;
use holdfast_plan::failover::{self, Beat, Lead, Role, Step, View};
use holdfast_plan::founding::Stored;
use serde::{Deserialize, Serialize};

use super::progress::Progress;
use super::suspicion::Watch;
use super::{World, standby, upgrade};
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
    pub watch: Watch,
    /// The revision of the passwords that this primary has applied.
    pub accounts: String,
    pub refused_accounts: Option<String>,
    /// The poolers that may have a transaction here, and when each was last answered.
    pub poolers: BTreeMap<String, Duration>,
    /// They have been told to let go.
    pub draining: bool,
    /// How long writes were away when it took over in this epoch.
    pub outage: Option<(Epoch, Duration)>,
    pub slots: Vec<Slot>,
    pub hazards: Vec<Hazard>,
    pub standby: standby::State,
    pub upgrade: upgrade::State,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    pub own: Beat,
    /// From the primary: why it cannot take writes, who streams from it, and where its log starts.
    pub fault: Option<Cause>,
    pub streaming: Vec<Member>,
    pub oldest_offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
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
            self.own.watch.primary_well_at = self.now;
        }
        self.own.role = role;
        self.own.role_since = self.now;
        (self.own.promoted, self.own.draining) = (false, false);
        self.own.watch.forget_server();
    }

    pub fn role_age(&self) -> Duration {
        self.now - self.own.role_since
    }

    pub fn note_server(&mut self, running: bool) {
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

    pub fn is_routed(&self) -> bool {
        self.record().zip(self.own.route.as_ref()).is_some_and(|(record, route)| {
            let ordinal = route.pod.rsplit('-').next().and_then(|number| number.parse().ok());
            (&route.lineage, route.epoch, ordinal)
                == (&record.lineage, record.epoch, Some(self.ordinal))
        })
    }

    /// Whether this runs as the primary of an epoch that a later one has fenced off.
    pub fn is_deposed(&self) -> bool {
        self.lead().is_some_and(|lead| self.fence() != (lead.epoch, None))
    }

    /// Whether this is the primary, and clients reach it.
    pub fn is_open(&self) -> bool {
        self.lead().is_some_and(|lead| lead.open) && self.is_routed() && !self.is_deposed()
    }

    pub fn beat(&self) -> Beat {
        Beat {
            member: self.me(),
            epoch: self.record().map_or(0, |record| record.epoch),
            generation: self.record().map_or(0, |record| record.generation),
            volume: self.content(),
            role: self.own.role.clone(),
            suspects: self.suspicion(),
            leaving: self.leaving,
        }
    }

    pub fn next_step(&self) -> Step {
        let (me, streaming, absent) = (self.beat(), self.streaming(), self.absent());
        let peers: Vec<_> = self.heard().map(|heartbeat| heartbeat.beat.own.clone()).collect();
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
            stands_by: self.config.standby.is_some(),
            upgrading: self.is_upgrade_ordered(),
            patient: self.claim_age() < self.config.failover_after(),
            streaming: &streaming,
            absent: &absent,
            isolated: peers.is_empty() && self.stored == Stored::Unreachable,
            routed: self.is_routed(),
            restart_pending: self.progress.restart != Restart::NotNeeded,
            stranded: self.is_stranded(),
        })
    }
}
