//! The record: which volume is a database's primary, and which replicas a commit waits for.
//!
//! It lives in the ConfigMap `NAME-record`, changes only by compare-and-swap, and is mirrored on
//! every volume. `docs/failover.md` describes the protocol that runs on it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::database::Origin;
use crate::database::etcd::Release;

/// The number in an instance's name.
pub type Ordinal = u8;
pub type Epoch = u64;

pub const FORMAT: u32 = 1;

/// One volume's content. Wiping or copying a volume makes another member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    pub ordinal: Ordinal,
    /// Drawn at random, and small enough for any JSON reader.
    pub nonce: u64,
}

/// The end of a log. Of two logs, the one with the higher position wins.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position {
    /// The epoch whose primary wrote the last entry.
    pub epoch: Epoch,
    pub offset: u64,
}

/// The replicas that acknowledge commits, and how many of them a commit needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quorum {
    /// Sorted. With none, nobody can replace the primary.
    pub voters: Vec<Member>,
    pub acks: usize,
}

impl Quorum {
    /// Commits wait for nobody, and yet a replica may take over.
    pub fn is_async(&self) -> bool {
        self.acks == 0 && !self.voters.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Raised by every change.
    pub generation: u64,
    /// Names this database's history. Volumes of another lineage are never used or wiped.
    pub lineage: String,
    /// Since a Restore switched the database to these volumes, or an upgrade converted them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<Switch>,
    pub origin: Origin,
    /// The major version of PostgreSQL's data. A volume's mirror tells that of the volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub major: Option<u32>,
    /// The planner's statistics have yet to be gathered after an upgrade.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unanalyzed: bool,
    pub epoch: Epoch,
    pub primary: Member,
    /// The last epoch whose primary had its marker acknowledged.
    pub established: Epoch,
    /// The last is in force. The others are being left, and may still hold the only copies.
    pub quorums: Vec<Quorum>,
    /// The next epoch, while its primary is being chosen.
    #[serde(default, rename = "claim", skip_serializing_if = "Option::is_none")]
    pub election: Option<Election>,
    /// How this epoch began, unless it is the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succession: Option<Succession>,
    /// For etcd, whose record only follows what Raft has decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<RaftCluster>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RaftCluster {
    /// The epoch in which it was last made from one member. Members from before must not run.
    pub founded: Epoch,
    /// The oldest that a voter runs.
    pub version: Option<Release>,
}

/// How a database is archived after a switch of volumes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Switch {
    pub lineage: String,
    /// The lineage that it left, and the one that these volumes had.
    pub parents: Vec<String>,
    /// After a recovery from a volume: why the archive, which may be further, could not be used.
    #[serde(rename = "unusedArchive", default, skip_serializing_if = "Option::is_none")]
    pub unused_archive: Option<String>,
}

impl Record {
    pub fn archive_lineage(&self) -> &str {
        self.switch.as_ref().map_or(&self.lineage, |switch| &switch.lineage)
    }

    /// Whether the members decide by Raft, and the record only follows them.
    pub fn follows_raft(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn founded(&self) -> Epoch {
        self.cluster.map_or(0, |cluster| cluster.founded)
    }

    pub fn quorum(&self) -> &Quorum {
        static ALONE: Quorum = Quorum { voters: Vec::new(), acks: 0 };
        self.quorums.last().unwrap_or(&ALONE)
    }

    pub fn voters(&self) -> impl Iterator<Item = Member> {
        self.quorums.iter().flat_map(|quorum| quorum.voters.iter().copied())
    }

    pub fn is_voter(&self, member: Member) -> bool {
        self.voters().any(|voter| voter == member)
    }

    /// A copy to change and then write in this one's place.
    pub fn successor(&self) -> Record {
        Record { generation: self.generation.saturating_add(1), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Election {
    pub epoch: Epoch,
    pub cause: Cause,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefer: Option<Ordinal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Succession {
    pub from: Ordinal,
    pub cause: Cause,
}

/// Why a primary is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    Silent,
    ServerDown,
    ServerHung,
    DiskFailed,
    StreamStalled,
    VolumeLost,
    PromotionInterrupted,
    Requested,
    PodDeleted,
    Rollout,
    Defragmentation,
    /// etcd's members chose by themselves.
    Election,
    /// A Restore went back to earlier volumes.
    Undone,
    /// A person accepted that acknowledged writes may be lost.
    Forced,
}

impl Cause {
    pub fn is_planned(self) -> bool {
        use Cause::{Defragmentation, PodDeleted, Requested, Rollout, Undone};
        matches!(self, Requested | PodDeleted | Rollout | Defragmentation | Undone)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Cause::Silent => "the primary was silent",
            Cause::ServerDown => "the primary's server was down",
            Cause::ServerHung => "the primary's server hung",
            Cause::DiskFailed => "the primary's disk failed or hung",
            Cause::StreamStalled => "the primary's commits got no acknowledgement",
            Cause::VolumeLost => "the primary's volume was gone",
            Cause::PromotionInterrupted => "a promotion was interrupted",
            Cause::Requested => "a switchover was requested",
            Cause::PodDeleted => "the primary's pod was deleted",
            Cause::Rollout => "a change of spec needed the primary's pod",
            Cause::Defragmentation => "the leader was to be defragmented",
            Cause::Election => "the members elected another leader",
            Cause::Undone => "a Restore was undone",
            Cause::Forced => "a new primary was forced",
        })
    }
}

/// Asks the agents for another primary. It stands beside the record, and lapses with its epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    pub epoch: Epoch,
    pub cause: Cause,
    /// The primary's own ordinal asks it to restart its server in place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<Ordinal>,
}

/// Part of a person's [`Request`], which must not take effect long after they have given up on it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    pub until: jiff::Timestamp,
}
