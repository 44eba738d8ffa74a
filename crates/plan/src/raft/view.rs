//! What the agent of an etcd member knows when it decides.

use holdfast_api::database::etcd::Release;
use holdfast_api::protocol::record::{Cause, Epoch, Member, Ordinal, Record, Request};
use serde::{Deserialize, Serialize};

use crate::founding::{Stored, Volume};

/// What an agent tells its peers about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beat {
    pub member: Member,
    /// That of the record that it has mirrored; 0 with none.
    pub generation: u64,
    pub volume: Volume,
    pub seat: Option<Seat>,
    /// Its server's answer, unless that is old.
    pub pulse: Option<Pulse>,
    /// Its data differs from the majority's, or its server does not start on it.
    pub broken: bool,
    /// Its volume takes no writes.
    #[serde(default)]
    pub disk_stalls: bool,
    /// Its pod is being deleted.
    pub leaving: bool,
    pub defragmentation: Defragmentation,
    pub finding: Option<Finding>,
    pub sealed: Option<Sealed>,
    /// Why it gave up the lead, if it did so on purpose a moment ago.
    pub handed_over: Option<Cause>,
    pub lead: Option<Lead>,
}

/// A volume's place in a cluster. A copy of the volume has none, since it may have forgotten votes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    /// etcd's ID of the member. A founder learns it from its server.
    pub id: Option<u64>,
    /// A list of members that is at least this far in Raft's log knows of its admission.
    pub index: u64,
    pub founded: Epoch,
}

impl Seat {
    pub fn of_founder(founded: Epoch) -> Self {
        Seat { id: None, index: 0, founded }
    }
}

/// The part of a server's answer that changes rarely.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub term: u64,
    pub has_leader: bool,
    pub learner: bool,
    /// It has applied nearly all that it knows to be committed.
    pub current: bool,
    /// Its file is close to its quota.
    pub full: bool,
    pub version: Release,
}

/// What only the leader tells.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lead {
    pub members: Vec<Listed>,
    /// A position in Raft's log that `members` is as new as.
    pub index: u64,
    /// The cluster refuses writes for want of space.
    pub no_space: bool,
    /// It has compacted up to this revision.
    pub compacted: u64,
    /// Who may be defragmented.
    pub turn: Option<Ordinal>,
    pub audit: Option<Audit>,
}

/// One of etcd's members.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub id: u64,
    /// `None` for one that someone else has added.
    pub ordinal: Option<Ordinal>,
    pub learner: bool,
    /// Its server has been part of the cluster.
    pub started: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Defragmentation {
    #[default]
    Needless,
    Wanted,
    Running,
}

/// Asks each member for the hash of its data up to `revision`, once it has applied `index`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    pub revision: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub audit: Audit,
    pub version: Release,
    /// The revision from which it has the history, and the hash. `None` if it lacks the revision.
    pub hash: Option<(i64, u32)>,
}

/// What a stopped member offers to the recovery of `epoch`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    pub epoch: Epoch,
    /// `None` if its file is damaged, or differs from what the majority had.
    pub revision: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct View<'a> {
    pub me: &'a Beat,
    /// The record that this volume has mirrored.
    pub record: Option<&'a Record>,
    pub stored: Stored,
    pub request: Option<Request>,
    /// The latest beat of each peer that is not silent.
    pub peers: &'a [Beat],
    /// The instances that the database should have, and all that exist.
    pub instances: &'a [Ordinal],
    pub existing: &'a [Ordinal],
    /// Those whose volume goes with their pod.
    pub doomed: &'a [Ordinal],
    pub can_bootstrap: bool,

    pub running: bool,
    /// Its server has stopped answering, and should have gone on.
    pub hung: bool,
    /// The server has settings that only a restart applies.
    pub restart_pending: bool,
    /// The claim, or this agent, is young: a silent peer may yet be heard.
    pub patient: bool,
    /// On the leader: the revision to compact up to, if it is time for that.
    pub compactable: Option<u64>,
}

impl Beat {
    /// Whether it takes part in the cluster as a voter, and can serve clients.
    pub fn is_well(&self) -> bool {
        let serves = |pulse: Pulse| pulse.has_leader && pulse.current && !pulse.learner;
        self.pulse.is_some_and(serves)
            && !self.broken
            && self.defragmentation != Defragmentation::Running
    }

    pub(super) fn id(&self) -> Option<u64> {
        self.seat?.id
    }
}

impl<'a> View<'a> {
    /// This agent's beat, and its peers'.
    pub(super) fn beats(&self) -> impl Iterator<Item = &'a Beat> + Clone + use<'a> {
        std::iter::once(self.me).chain(self.peers)
    }

    /// The beats of those with a seat in the cluster that the record means.
    pub(super) fn seated(&self) -> impl Iterator<Item = &'a Beat> + Clone + use<'a> {
        let founded = self.record.map(Record::founded);
        self.beats().filter(move |beat| {
            beat.volume != Volume::Foreign
                && beat.seat.is_some_and(|seat| Some(seat.founded) == founded)
        })
    }

    pub(super) fn holder(&self, listed: &Listed) -> Option<&'a Beat> {
        self.seated().find(|beat| beat.id() == Some(listed.id))
    }

    /// The leader of the latest term that anyone has seen, if it is heard.
    pub fn leader(&self) -> Option<(&'a Beat, &'a Lead)> {
        let term = |beat: &Beat| Some(beat.pulse?.term);
        let latest = self.seated().filter_map(term).max()?;
        self.seated()
            .filter(|beat| term(beat) == Some(latest))
            .find_map(|beat| Some((beat, beat.lead.as_ref()?)))
    }

    /// The leader, if most of its voters answer too. One that has lost them goes on for a moment.
    pub fn backed_leader(&self) -> Option<Ordinal> {
        let (leader, lead) = self.leader()?;
        let voters = || lead.members.iter().filter(|listed| !listed.learner);
        let answering = voters().filter_map(|listed| self.holder(listed)?.pulse).count();
        (2 * answering > voters().count()).then_some(leader.member.ordinal)
    }

    /// The other instances that are well.
    pub fn followers(&self) -> Vec<Ordinal> {
        self.seated()
            .filter(|beat| beat.is_well() && beat.member != self.me.member)
            .map(|beat| beat.member.ordinal)
            .collect()
    }

    pub(super) fn request_for(&self, record: &Record) -> Option<Request> {
        self.request.filter(|request| request.epoch == record.epoch)
    }
}
