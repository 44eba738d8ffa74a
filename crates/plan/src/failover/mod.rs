//! The failover protocol: what one agent does next. `docs/failover.md` explains why it is safe.
//!
//! An agent mirrors the newest record that it knows of on its volume, calls [`next`], does the
//! step, and asks again. Nothing here knows which database it runs.

mod contact;
mod detection;
pub mod election;
mod follow;
mod founding;
mod freshness;
mod isolation;
mod lead;
pub mod ranking;
mod view;
mod vitals;
mod voters;
mod watch;

use holdfast_api::protocol::record::{Epoch, Quorum, Record};

use crate::founding::{Stored, Volume};
use crate::wait::Wait;
pub use contact::{Answer, Contact};
pub use detection::{Bulletin, Evidence, LogProgress, SILENT_AGENT};
pub use freshness::{Freshness, FreshnessWatch};
pub use view::{Beat, Lead, Role, View};
pub use vitals::{ReplicaVitals, Vitals};
pub use watch::Watch;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Nothing is to be done.
    Rest,
    Wait(Wait),
    /// Replace the record, if the API server still has the one that this was planned from.
    Write(Record),
    /// Put the record back on an API server that has lost it, or has an older one.
    Republish(Record),
    DropRequest,

    /// Create the first data, and mirror the first record.
    Bootstrap,
    /// Copy and follow a source outside the database, and mirror the first record once promoted.
    StandBy,
    /// Count a standby's copy as a volume of the database that has been founded on it.
    Join,
    /// Empty the volume, which makes it another member.
    Wipe,
    Clone,
    /// Cut the log back to where the primary's forked, and follow it.
    Rewind,
    Follow,
    /// Stop receiving and writing, and find the end of the durable log.
    Seal(Epoch),
    /// Stop a replica's server, so that nobody reads from it.
    Close,

    /// Begin the record's epoch at the end of the sealed log, closed to clients.
    Promote,
    /// Start a primary that has already begun this epoch, closed to clients.
    Resume,
    /// Make commits wait for this quorum.
    Require(Quorum),
    /// Commit a marker, and wait for its acknowledgement.
    Confirm,
    Open,
    Route,
    /// End the primary's writes cleanly, so that its replicas have all of its log.
    Retire,
    Exit,
}

pub fn next(view: &View) -> Step {
    let step = decide(view);
    let needs_api =
        matches!(step, Step::Write(_) | Step::Republish(_) | Step::DropRequest | Step::Route);
    let step = if needs_api && !view.can_write() { Step::Wait(Wait::ApiServer) } else { step };
    if view.me.leaving && !worth_staying(view, &step) { Step::Exit } else { step }
}

fn decide(view: &View) -> Step {
    if view.me.volume == Volume::Foreign {
        return Step::Wait(Wait::ForeignVolume);
    }
    let Some(record) = view.record else { return founding::found(view) };
    if let Some(step) = founding::republish(view, record).or_else(|| election::force(view, record))
    {
        return step;
    }
    match record.election {
        Some(claim) => election::take_part(view, record, claim),
        None if record.primary == view.me.member => lead::lead(view, record),
        None => follow::follow(view, record),
    }
}

/// An agent whose pod is being deleted stays only to hand over, and to vote.
fn worth_staying(view: &View, step: &Step) -> bool {
    let electing = view.record.is_some_and(|record| record.election.is_some());
    match step {
        Step::Retire | Step::Write(_) => true,
        Step::Require(_) | Step::Confirm | Step::Wait(Wait::Successor(_)) => {
            let serving = view.record.zip(view.leader());
            serving.is_some_and(|(record, lead)| lead::leave(view, record, lead).is_some())
        }
        Step::Seal(_) => electing,
        Step::Wait(_) => electing && view.election_age == 0,
        _ => false,
    }
}

#[cfg(test)]
mod tests;
