//! What the failover needs of a server, beside what every [`Server`] does.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::database::access::Roster;
use holdfast_api::protocol::Slot;
use holdfast_api::protocol::hazard::Hazard;
use holdfast_api::protocol::record::{Epoch, Member, Ordinal, Position, Quorum};
pub use holdfast_plan::failover::{Answer, ReplicaVitals, Vitals};
use holdfast_repo::Recovery;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{MajorUpgrade, Server, Standby};

/// By the user's name.
pub type Passwords = BTreeMap<String, String>;

/// The primary, as one of its replicas reaches it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upstream {
    pub address: IpAddr,
    pub epoch: Epoch,
    /// The replica itself.
    pub member: Member,
    /// Commits wait for it. Only a server that [`Replicated::hears_anonymously`] is told.
    pub votes: bool,
}

/// A server with one primary and replicas. These are the steps of `holdfast_plan::failover`.
#[async_trait]
pub trait Replicated: Server {
    /// The primary cannot tell which replica has acknowledged what. So each must know whether it
    /// votes, and tells the primary's agent itself how far it is.
    fn hears_anonymously(&self) -> bool;

    async fn clone_primary(&self, upstream: Upstream) -> Result<()>;
    /// In place of a clone: takes an opened snapshot as far as the primary was restored. Returns that offset.
    async fn join_from_snapshot(&self, recovery: &Recovery, upstream: Upstream) -> Result<u64>;
    /// The part of a rewind that leaves the volume as it is. It saves the log after `fork`.
    async fn prepare_rewind(
        &self,
        upstream: Upstream,
        fork: Option<Position>,
        end: Position,
    ) -> Result<()>;
    async fn rewind(&self, upstream: Upstream, fork: Option<Position>) -> Result<()>;
    /// `forks` are where the latest epochs end in the primary's log.
    async fn follow(&self, upstream: Upstream, forks: &[Position], is_open: bool) -> Result<()>;
    /// Lets clients into a replica that began to follow without them.
    async fn admit_readers(&self) -> Result<()>;
    /// Once this returns, the log is durable up to the position and nothing more can be added.
    async fn seal(&self) -> Result<Position>;

    /// Begins `epoch` at `end`, closed to clients. Returns where the earlier epochs end.
    async fn promote(&self, epoch: Epoch, end: Position, quorum: &Quorum) -> Result<Vec<Position>>;
    /// Starts again in `epoch`, closed to clients. Returns where the earlier epochs end.
    async fn resume(&self, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>>;
    async fn require(&self, quorum: &Quorum) -> Result<()>;
    /// Returns once every later commit waits for the quorum, and the quorum has all earlier ones.
    async fn confirm(&self) -> Result<()>;
    async fn open(&self) -> Result<()>;
    /// Does, while clients are still served, whatever makes the coming stop short.
    async fn prepare_to_stop(&self) -> Result<()> {
        Ok(())
    }
    /// Ends the writes and lets the replicas have all of them, or is killed after `patience`.
    async fn hand_over(&self, patience: Duration);

    /// Creates what is missing of the roster, and sets the passwords. Returns what the server refused.
    async fn apply_roster(&self, roster: &Roster, passwords: &Passwords) -> Result<Vec<String>>;
    /// Lets the image's client sign in as the application from inside the pod, if that needs this.
    fn share_password(&self, _password: &str) -> Result<()> {
        Ok(())
    }
    /// Keeps the log from this offset on. With `None`, nothing is archived.
    async fn retain_unarchived(&self, from: Option<u64>) -> Result<()>;
    /// Keeps, within a bound, the log that these replicas have yet to receive.
    async fn retain_log_for(&self, _replicas: &[Ordinal]) -> Result<()> {
        Ok(())
    }
    /// Does what a new role left for later, and what the server does not do by itself.
    async fn upkeep(&self) -> Result<()>;
    /// The offset from which the log is still there.
    async fn oldest_offset(&self) -> Result<u64>;
    /// On a replica that does not answer yet: the primary has refused it the log that it needs.
    fn lacks_log(&self) -> bool {
        false
    }
    /// Asks the server how it is. A hung server does not answer; `afresh` also tries a new connection.
    async fn vitals(&self, afresh: bool) -> Result<Vitals>;

    /// Tells what the instance at `address` answers on the port for replicas. It may never return.
    async fn knock(&self, address: IpAddr, hear: &(dyn Fn(Answer) + Sync));
    /// The kernel has killed one of its processes for want of memory.
    fn ran_out_of_memory(&self) -> bool {
        crate::process::has_had_oom_kills()
    }
    /// Ends the sessions of these clients.
    async fn end_sessions(&self, _clients: Vec<SocketAddr>) -> Result<()> {
        Ok(())
    }

    /// Its logical replication slots.
    async fn slots(&self) -> Result<Vec<Slot>> {
        Ok(Vec::new())
    }
    /// What the guarantee does not cover just now. It is asked every few seconds.
    async fn hazards(&self) -> Result<Vec<Hazard>> {
        Ok(Vec::new())
    }
    fn standby(&self) -> Option<Box<dyn Standby + '_>> {
        None
    }
    fn upgrade(&self) -> Option<Box<dyn MajorUpgrade + '_>> {
        None
    }
}

/// Connects, says `opening`, and waits for the server's first byte.
pub(crate) async fn knock(server: SocketAddr, opening: &[u8], hear: &(dyn Fn(Answer) + Sync)) {
    match TcpStream::connect(server).await {
        Ok(mut stream) => {
            hear(Answer::Kernel);
            if stream.write_all(opening).await.is_ok() && stream.read_u8().await.is_ok() {
                hear(Answer::Server);
            }
        }
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => hear(Answer::Kernel),
        // A router, or this node, says that there is no way.
        Err(_) => {}
    }
}

/// How many earlier epochs the peers are told of. A member from before those is rewound.
pub(crate) const FORKS_TOLD: usize = 32;

/// A step found less of the log than was sealed. The volume must never vote again.
#[derive(Debug)]
pub struct LogLost(pub String);

impl std::fmt::Display for LogLost {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "the volume is damaged: {}", self.0)
    }
}
