//! What the agent of a member needs of its server, beside what every [`Server`] does.

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::raft::Listed;

use super::proto::Status;
use crate::Server;

/// A member's data beside its limit, in bytes.
#[derive(Clone, Copy)]
pub struct Quota {
    pub data: u64,
    pub in_force: u64,
    /// The size of the volume whose quota the data would fill, where the quota follows that.
    pub volume_filled: Option<u64>,
}

/// A server that replicates by Raft. These are the steps of `holdfast_plan::raft`.
#[async_trait]
pub trait RaftMember: Server {
    /// Returns once the process runs. Only a newcomer is told the `members`.
    async fn start(&self, members: &[Ordinal]) -> Result<()>;
    /// It answers only once it has caught up with its cluster.
    async fn status(&self) -> Result<Status>;
    /// Whether it has next to no data, not even in a snapshot that is on its way.
    async fn is_bare(&self) -> Result<bool>;
    /// A revision that every acknowledged write is part of.
    async fn acknowledged(&self) -> Result<u64>;
    /// The revision from which it has the history, and the hash of that up to `revision`. `None`
    /// if it has not got that far.
    async fn hash(&self, revision: u64) -> Result<Option<(i64, u32)>>;

    async fn members(&self) -> Result<Vec<Listed>>;
    async fn admit(&self, ordinal: Ordinal) -> Result<()>;
    /// Fails until the learner has caught up.
    async fn promote(&self, id: u64) -> Result<()>;
    async fn remove(&self, id: u64) -> Result<()>;
    async fn hand_over(&self, id: u64) -> Result<()>;

    /// The size of its file at which the running server stops taking writes.
    fn quota(&self) -> u64;
    fn quota_with(&self, data: u64) -> Quota;
    /// The pages become free bit by bit. `physical` waits for that.
    async fn compact(&self, revision: u64, physical: bool) -> Result<()>;
    async fn defragment(&self) -> Result<()>;
    /// Lifts every alarm for want of space.
    async fn disarm(&self) -> Result<()>;

    /// Notes the time of each change that has yet to be archived, until the watch breaks.
    async fn stamp_changes(&self) -> Result<()>;
    fn forget_stamps(&self, archived: u64);

    /// On a stopped server. It reads all of the file, and fails if that is damaged.
    async fn stored_revision(&self) -> Result<u64>;
    /// Removes all of a stopped member but its data, which a new cluster can then be made from.
    async fn dissolve(&self) -> Result<()>;
    /// Makes a cluster of one from a dissolved member.
    async fn refound(&self) -> Result<()>;
    /// Moves a dissolved member's data out of the way, in place of the last that was.
    fn set_aside(&self) -> Result<()>;
}
