//! What an agent knows when it decides.

use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{
    Cause, Epoch, Member, Ordinal, Position, Quorum, Record, Request,
};
use serde::{Deserialize, Serialize};

use crate::founding::{Stored, Volume};

/// What an agent tells its peers about itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Beat {
    pub member: Member,
    /// The epoch and generation of the record that it has mirrored; 0 with none.
    pub epoch: Epoch,
    pub generation: u64,
    pub volume: Volume,
    pub role: Role,
    /// Why it wants the primary of `epoch` replaced.
    pub suspects: Option<Cause>,
    /// Its pod is being deleted.
    pub leaving: bool,
    /// The primary no longer has the log that it needs, or its own is of no use.
    #[serde(default)]
    pub stranded: bool,
    /// Its volume takes no writes, so it can mirror no record and cannot vote.
    #[serde(default)]
    pub disk_stalls: bool,
    /// Its image sorts text in another order than the indexes have, and that is not allowed.
    #[serde(default)]
    pub missorts: bool,
    /// How many logical slots it has that a consumer could go on from after a failover.
    #[serde(default)]
    pub slots: usize,
    /// See [`delay`](super::ranking::delay).
    #[serde(default)]
    pub delay: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Stopped,
    /// The log ends at `end`, and stays so until the member joins `epoch` or a later one.
    Sealed {
        epoch: Epoch,
        end: Position,
    },
    Following(Epoch),
    Leading(Lead),
    /// The primary of this epoch, stopped on purpose.
    Retired(Epoch),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lead {
    pub epoch: Epoch,
    /// Where each earlier epoch ends in its log.
    pub forks: Vec<Position>,
    /// What its commits wait for, unless that is being changed.
    pub requires: Option<Quorum>,
    /// `requires` has acknowledged a marker, and so has everything before it.
    pub confirmed: bool,
    /// Clients are let in.
    pub open: bool,
}

impl Beat {
    pub(super) fn can_vote(&self) -> bool {
        self.volume == Volume::Whole && !self.disk_stalls
    }
}

impl Lead {
    /// Whether a log that ends at `end` is a beginning of this primary's.
    pub fn continues(&self, end: Position) -> bool {
        end.epoch == self.epoch
            || self.forks.iter().any(|fork| fork.epoch == end.epoch && end <= *fork)
    }
}

#[derive(Clone, Debug)]
pub struct View<'a> {
    pub me: &'a Beat,
    /// The last epoch that this volume began as the primary.
    pub led: Epoch,
    /// The record that this volume has mirrored.
    pub record: Option<&'a Record>,
    pub stored: Stored,
    pub request: Option<Request>,
    /// The latest beat of each peer that is not silent.
    pub peers: &'a [Beat],

    /// The instances that the database should have.
    pub instances: &'a [Ordinal],
    /// Every instance that exists, this one included.
    pub existing: &'a [Ordinal],
    /// The instances whose volume goes with their pod.
    pub doomed: &'a [Ordinal],
    pub mode: Mode,
    pub can_bootstrap: bool,
    /// The first data is a copy of a source outside the database.
    pub stands_by: bool,
    /// The primary is about to convert its data to another version, and keeps its place.
    pub upgrading: bool,

    /// How many times `failover.after` has passed since the claim was first seen.
    pub election_age: u32,
    /// On a primary: the replicas that stream from it and have caught up.
    pub streaming: &'a [Member],
    /// On a primary that hands over: those that have applied nearly all of its log.
    pub close: &'a [Member],
    /// On a primary: the voters that have not streamed for `failover.after`.
    pub absent: &'a [Member],
    /// The other instances on this one's node.
    pub neighbours: &'a [Ordinal],
    /// On a primary: the write Service selects it.
    pub routed: bool,
    /// The epoch of the primary that the write Service selects, or 0.
    pub routed_epoch: Epoch,
    /// The server has settings that only a restart applies.
    pub restart_pending: bool,
    /// On a replica: its server is connected to the primary's.
    pub receiving: bool,
    /// The server has answered on this image, so `missorts` is known.
    pub vetted: bool,
}

impl<'a> View<'a> {
    pub(super) fn can_write(&self) -> bool {
        self.stored != Stored::Unreachable
    }

    /// This agent's beat, and its peers'.
    pub(super) fn beats(&self) -> impl Iterator<Item = &'a Beat> + use<'a> {
        std::iter::once(self.me).chain(self.peers)
    }

    pub(super) fn beat_of(&self, member: Member) -> Option<&'a Beat> {
        self.beats().find(|beat| beat.member == member)
    }

    /// The recorded primary, if it has begun its epoch and is heard.
    pub fn leader(&self) -> Option<&'a Lead> {
        let record = self.record?;
        match &self.beat_of(record.primary)?.role {
            Role::Leading(lead) if lead.epoch == record.epoch => Some(lead),
            _ => None,
        }
    }

    pub(super) fn request_for(&self, record: &Record) -> Option<Request> {
        self.request.filter(|request| request.epoch == record.epoch)
    }
}
