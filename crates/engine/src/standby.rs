//! A server that follows a source outside its database, until it is promoted.

use std::net::IpAddr;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::database::standby::Remote;
use holdfast_api::protocol::record::{Ordinal, Position};
use holdfast_api::protocol::upgrade::Needs;
use holdfast_plan::recovery::History;
use holdfast_repo::store::Keys;
use jiff::Timestamp;

use crate::Recovered;

/// The way to a server to stream from.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    /// In the engine's own syntax. It names files in place of secrets.
    pub(crate) connection: String,
    /// What keeps the log on that server.
    pub(crate) slot: Option<String>,
}

/// How far a standby's server is.
#[derive(Clone, Copy, Debug)]
pub struct StandbyState {
    /// The identifier of its data.
    pub system: u64,
    pub replayed: Position,
    pub received: u64,
    pub receiving: bool,
    /// The end of the source's log, as the stream last told it.
    pub source_end: u64,
    pub last_commit_at: Option<Timestamp>,
}

#[async_trait]
pub trait Standby: Send + Sync {
    fn link_to_server(&self, remote: &Remote, slot: Option<&str>, secret: &Keys) -> Result<Link>;
    /// For the instance `own`.
    fn link_to_leader(&self, address: IpAddr, own: Ordinal) -> Link;
    async fn check_needs(&self, needs: &Needs) -> Result<()>;
    /// The source may not have let the check before the copy into every database.
    async fn check_copy(&self) -> Result<()>;
    /// Checks the source first.
    async fn copy_server(&self, link: &Link) -> Result<()>;
    async fn copy_leader(&self, link: &Link) -> Result<()>;
    /// Starts the server if need be. With no `link`, it replays what [`Self::append`] adds.
    async fn follow(&self, link: Option<&Link>) -> Result<()>;
    /// Fails until the copy is consistent.
    async fn standing(&self) -> Result<StandbyState>;
    async fn sorted_otherwise(&self) -> Option<String>;
    /// The server's last word on why it does not stream.
    fn complaint(&self) -> Option<String>;
    async fn durable_end(&self) -> Result<Position>;
    /// Adds to a log that ends at `end`, or goes past `offset` in an epoch that has forked there.
    async fn append(
        &self,
        history: &History,
        end: Position,
        offset: u64,
        content: Vec<u8>,
    ) -> Result<Position>;
    /// A promotion has begun its timeline, and can only be finished.
    fn is_promoted(&self) -> bool;
    /// Leaves a stopped primary with Holdfast's role. Returns its epoch and where that begins, and
    /// whether the source had shut down there. It may be repeated.
    async fn promote(&self, is_clone: bool) -> Result<(Recovered, bool)>;
    /// The identifier of the data at the other end, and where its log ends.
    async fn identify(&self, link: &Link) -> Result<(u64, u64)>;
    async fn ensure_slot(&self, link: &Link) -> Result<()>;
    async fn drop_slot(&self, link: &Link) -> Result<()>;
}
