//! How a kind's instances work together, and the Services that follow from that.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::names::Names;

use crate::etcd::RaftMember;
use crate::load::{Adaptations, Dump};
use crate::{Account, Engine, Home, Replicated};

#[derive(Clone, Copy)]
pub enum Topology {
    /// One primary and its replicas, among which the agents fail over. Clients have logins.
    Primary(&'static dyn Relational),
    /// Members that elect their own leader. Clients have certificates.
    Raft(&'static dyn Consensus),
}

/// The instances that a Service leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum Backends {
    /// Its agent owns the selector.
    Primary,
    Replicas,
    /// Every ready one.
    Members,
    /// Every one, each under a name of its own, and also on the port that they talk to each other by.
    Peers {
        name: &'static str,
        port: u16,
    },
}

impl Topology {
    /// The Service that takes writes comes first.
    pub fn services(self, names: Names) -> [(String, Backends); 2] {
        match self {
            Topology::Primary(_) => [
                (names.write_service(), Backends::Primary),
                (names.read_service(), Backends::Replicas),
            ],
            Topology::Raft(engine) => [
                (names.client_service(), Backends::Members),
                (names.peer_service(), engine.peers()),
            ],
        }
    }
}

#[async_trait]
pub trait Relational: Engine {
    fn uri(&self, host: &str, account: &Account) -> String;
    fn jdbc_uri(&self, host: &str, account: &Account) -> String;
    /// The image's interactive client, signed in as `user`.
    fn client(&self, user: &str, database: &str) -> Vec<String>;
    fn superuser(&self) -> &'static str;
    /// Loads a dump into the server whose socket is in `run`. It begins in `database`.
    async fn load(
        &self,
        run: &Path,
        dump: Dump,
        database: &str,
        notes: &mut Adaptations,
    ) -> Result<()>;
    fn replicated(&self, home: Home) -> Result<Arc<dyn Replicated>>;
}

pub trait Consensus: Engine {
    fn peers(&self) -> Backends;
    /// The image's own client.
    fn client(&self) -> Vec<String>;
    fn member(&self, home: Home) -> Result<Arc<dyn RaftMember>>;
}
