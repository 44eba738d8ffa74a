//! Fake servers. They keep the behaviour that the protocols rely on, and a log with no content.

mod etcd;
mod raft;
mod relational;
mod replication;
mod server;

use std::sync::Arc;
use std::time::Duration;

use holdfast_agent::Protocol;
use holdfast_api::protocol::record::{Epoch, Position};

use crate::environment::Port;
use crate::judge::Write;
use crate::state::State;

/// A protocol, with the servers that it runs on here.
pub trait Simulated: Protocol {
    fn server(port: Port) -> Arc<Self::Server>;
    /// Takes writes, syncs them, replicates them and acknowledges them, each a little further.
    fn tick(state: &mut State);
    /// Whether the volumes that are left can go on without a person's help, as promised.
    fn can_form_quorum(state: &State) -> bool;
    /// Why not every instance takes its full part, if so.
    fn ailment(state: &State) -> Option<String>;
}

/// What a server keeps on its volume.
#[derive(Clone, Default)]
pub struct Data {
    pub log: Vec<Entry>,
    /// How much of the log survives a loss of power.
    pub synced: usize,
    /// A replica with less of the log cannot be sent the rest.
    oldest: usize,
    /// After a rewind, the server does not answer until it has this much.
    consistent_at: usize,
    pub damaged: bool,
    pub corrupt: bool,
    raft: Option<raft::Stable>,
}

#[derive(Clone, Copy)]
pub struct Entry {
    /// No other entry of any log has this, so two logs that share an entry share all before it.
    pub id: u64,
    /// For etcd, the term.
    epoch: Epoch,
    change: Option<raft::Change>,
}

impl Data {
    fn end(&self) -> Position {
        Position {
            epoch: self.log.last().map_or(0, |last| last.epoch),
            offset: self.log.len() as u64,
        }
    }

    /// How much of the two logs is the same.
    fn shared_with(&self, other: &Data) -> usize {
        let shorter = self.log.len().min(other.log.len());
        (0..shorter).rfind(|at| self.log[*at].id == other.log[*at].id).map_or(0, |at| at + 1)
    }

    pub fn kept_by_force(&self) -> usize {
        self.raft.as_ref().map_or(self.log.len(), |raft| raft.committed)
    }
}

/// A running server.
pub struct Process {
    pub id: u64,
    /// The commits whose clients wait.
    waiting: Vec<Write>,
    duty: replication::Duty,
    /// How much of the log a replica has applied.
    applied: usize,
    raft: raft::Volatile,
    /// For how long it has served reads as the primary of an epoch that is over.
    pub stale_for: Duration,
}

impl State {
    /// Returns the entry's place and its ID.
    pub fn append(
        &mut self,
        pod: usize,
        epoch: Epoch,
        change: Option<raft::Change>,
    ) -> Option<(usize, u64)> {
        let id = self.new_id();
        let log = &mut self.data_mut(pod)?.log;
        log.push(Entry { id, epoch, change });
        Some((log.len() - 1, id))
    }

    /// Whether the server gets anything done.
    fn works(&self, pod: usize) -> bool {
        self.server_is_awake(pod) && !self.disk_stalls(pod)
    }
}
