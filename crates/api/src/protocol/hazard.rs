//! What a server holds or is set to do that the failover's guarantee does not cover.

use serde::{Deserialize, Serialize};

/// The agent tells of a server that was killed, and the operator of a whole container.
pub const OUT_OF_MEMORY: &str = "its server has been killed for want of memory since the pod began: \
                                 raise spec.resources, or have queries use less";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hazard {
    pub kind: HazardKind,
    /// A sentence that names the things concerned, and the mend.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HazardKind {
    /// A client can be told of a commit before the quorum has it.
    UnguardedCommits,
    /// Data that is meant to last is out of the reach of replicas or backups.
    UncopiedData,
    /// A user has chosen to give up the guarantee for a part of the data, or should know of a limit.
    #[serde(other)]
    Notice,
}
