//! What differs between an agent that fails its database over and one that leaves that to Raft.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use holdfast_api::protocol::Report;
use holdfast_api::protocol::record::{Epoch, Ordinal, Position, Record};
use holdfast_engine::Server;
use holdfast_engine::etcd::Quota;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Agent;
use crate::peers::Heartbeat;
use crate::volume::VolumeState;
use crate::world::World;

/// Its value is the part of the world that only this protocol knows.
#[allow(async_fn_in_trait, reason = "an agent runs on one thread")]
pub trait Protocol: Default + Send + 'static {
    type Server: Server + ?Sized;
    /// What it tells its peers.
    type Beat: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync;
    type Step: PartialEq;
    const EXIT: Self::Step;

    /// Completes the first record, and the founder's volume.
    fn found(record: &mut Record, volume: &mut VolumeState);
    /// Draws the conclusions from any change of the world.
    fn observe(world: &mut World<Self>, server: &Self::Server);
    /// Sees a peer's heartbeat before it replaces the last one.
    fn hear(_world: &mut World<Self>, _heartbeat: &Heartbeat<Self::Beat>) {}
    fn beat(world: &World<Self>) -> Self::Beat;
    /// Runs beside the listening to a peer, to find out why its heartbeat is late.
    fn knock(_agent: &Agent<Self>, _: Ordinal, _: IpAddr) -> impl Future<Output = ()> + Send {
        async {}
    }

    fn next_step(world: &World<Self>) -> Self::Step;
    fn step_kind(step: &Self::Step) -> StepKind;
    /// Does a step, unless events overtake it.
    async fn attempt(agent: &Arc<Agent<Self>>, step: &Self::Step) -> Result<()>;
    /// Watches the server, and does the upkeep that needs no plan.
    async fn attend(agent: &Arc<Agent<Self>>);
    /// What it answers on the peers' port, beside heartbeats.
    fn routes() -> axum::Router<Arc<Agent<Self>>> {
        axum::Router::new()
    }

    /// The server must be killed before anything else is done.
    fn is_deposed(_world: &World<Self>) -> bool {
        false
    }
    /// The server has answered since it last started.
    fn answers(world: &World<Self>) -> bool;
    /// It is the primary, and takes writes.
    fn is_serving(world: &World<Self>) -> bool;
    /// How far its server has written the log, or on a replica applied it.
    fn applied(world: &World<Self>) -> Option<u64>;
    /// For a server that limits its own data.
    fn quota(_agent: &Agent<Self>) -> Option<Quota> {
        None
    }
    /// It is a replica that is too far behind to serve reads.
    fn is_stale(_world: &World<Self>) -> bool {
        false
    }
    /// What the kubelet is told.
    fn is_ready(world: &World<Self>) -> bool;
    /// The activity, and the other fields that only the protocol can fill.
    fn report(agent: &Agent<Self>, world: &World<Self>) -> Report;

    /// On the one instance that archives: a number for its time as that, and the epoch of the log.
    fn archivist(world: &World<Self>) -> Option<(u64, Epoch)>;
    /// An offset that no failover discards and, if no other primary can have taken over, a time
    /// before which no later commit was acknowledged.
    async fn acknowledged(agent: &Agent<Self>) -> Option<(u64, Option<Timestamp>)>;

    /// While its log only grows: a number for that time, and the epoch of the log.
    fn tenure(world: &World<Self>) -> Option<(u64, Epoch)>;
    /// Before a backup: returns once the server has every write that was acknowledged so far.
    fn catch_up(_agent: &Agent<Self>) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
    /// After one: returns once no failover can discard the log up to `end`.
    fn vouch_for(_agent: &Agent<Self>, _end: Position) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    Rest,
    Wait,
    Bootstrap,
    Work,
}
