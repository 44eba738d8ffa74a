//! What a volume may hold, and which instance creates a database. Every protocol starts from this.

use holdfast_api::database::Origin;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{self, Epoch, Member, Ordinal, Quorum, Record};
use serde::{Deserialize, Serialize};

use crate::wait::Wait;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Volume {
    Empty,
    /// Half seeded, cloned, rewound or wiped. It is of no use.
    Torn,
    /// Copied from the primary of this epoch, and not consistent until it has followed it a while.
    Copied(Epoch),
    /// A standby's copy of its source. It joins the database that the promotion founds.
    Standby,
    /// The only state that may vote.
    Whole,
    /// It holds data of another lineage, which nothing may touch.
    Foreign,
}

/// The record on the API server, beside the one that the agent has mirrored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    Current,
    /// There is none, or an older one. `founder` may create the database.
    Lost {
        founder: Option<Ordinal>,
    },
    /// The last call failed.
    Unreachable,
}

/// The record of a database whose only data is on `founder`, with a log in `epoch`.
pub fn first_record(
    founder: Member,
    epoch: Epoch,
    mode: Mode,
    lineage: String,
    origin: Origin,
) -> Record {
    Record {
        format: record::FORMAT,
        generation: 1,
        lineage,
        switch: None,
        origin,
        major: None,
        unanalyzed: false,
        epoch,
        primary: founder,
        established: 0,
        quorums: vec![Quorum { voters: Vec::new(), acks: usize::from(mode == Mode::Strict) }],
        election: None,
        succession: None,
        cluster: None,
    }
}

/// A lost record as it is put back: newer than any that a silent member may have seen since. If it
/// is `forced`, the silent ones may have put back records of their own.
pub(crate) fn republished(record: &Record, forced: bool) -> Record {
    let leap = if forced { 1_000_000 } else { 1000 };
    Record { generation: record.generation.saturating_add(leap), ..record.clone() }
}

/// Whether the instance `me`, which has never seen a record, may create the database. `heard` has
/// the mirrored generation and the volume of each instance that is not silent.
pub(crate) fn may_found(
    me: Ordinal,
    stored: Stored,
    existing: &[Ordinal],
    heard: &[(Ordinal, u64, Volume)],
    can_bootstrap: bool,
) -> Result<(), Wait> {
    let Stored::Lost { founder } = stored else { return Err(Wait::ApiServer) };
    // With no founder named, volumes may have data: each must first say that it has none.
    let all_empty = existing.iter().all(|ordinal| heard.iter().any(|one| one.0 == *ordinal))
        && heard.iter().all(|(_, generation, volume)| {
            *generation == 0 && !matches!(volume, Volume::Foreign | Volume::Standby)
        });
    match founder.or(existing.first().copied().filter(|_| all_empty)) {
        founder if founder != Some(me) => Err(Wait::Founder),
        _ if !can_bootstrap => Err(Wait::Bootstrap),
        _ => Ok(()),
    }
}
