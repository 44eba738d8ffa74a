//! All that an agent's protocol touches outside itself. A pod supplies one environment, and the
//! simulation another. Time spans are measured by tokio's clock, which the simulation drives.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::protocol::record::{Epoch, Ordinal, Record};
use holdfast_api::protocol::{Config, RecordMap, Report};
use holdfast_engine::files::Room;
use jiff::Timestamp;
use rand::rngs::StdRng;

use crate::peers::Heartbeat;
use crate::protocol::Protocol;

pub struct Environment<P: Protocol> {
    pub store: Arc<dyn RecordStore>,
    pub router: Arc<dyn Router>,
    pub link: Arc<dyn Link<P::Beat>>,
    pub storage: Arc<dyn Storage>,
    pub server: Arc<P::Server>,
    pub wall_clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    pub random: StdRng,
}

/// Is told of each state of something that is watched.
pub type Seen<'a, T> = &'a (dyn Fn(T) + Sync);

/// The record, the config and the Secrets. Each call has a deadline, and none is retried.
#[async_trait]
pub trait RecordStore: Send + Sync {
    /// What was last seen before the agent restarted.
    fn last_known_record_map(&self) -> RecordMap;
    /// Never returns. What it passes on may be old, and it may fall silent unnoticed.
    async fn watch(&self, config: Seen<'_, Config>, record_map: Seen<'_, RecordMap>);
    async fn read(&self) -> Result<RecordMap>;
    async fn read_config(&self) -> Result<Config>;
    /// Returns the outcome. A write that fails may still have taken effect.
    async fn write(&self, change: Change<'_>) -> Result<RecordMap>;
    /// How long ago the API server was last found to be away.
    fn last_missed(&self) -> Option<Duration>;
    async fn secret(&self, name: &str) -> Result<BTreeMap<String, Vec<u8>>>;
}

#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Record(Swap<'a>),
    DropRequest,
    Report(Ordinal, &'a Report),
}

/// Writes `record` if the stored generation is still `replacing`.
#[derive(Clone, Copy, Debug)]
pub struct Swap<'a> {
    pub replacing: &'a str,
    pub record: &'a Record,
    pub drops_request: bool,
    /// A key beside the record that must also still have this value.
    pub provided: Option<(&'a str, &'a str)>,
}

/// The write Service and its aliases, by their names.
#[async_trait]
pub trait Router: Send + Sync {
    /// Never returns.
    async fn watch(&self, service: &str, route: Seen<'_, Option<Route>>);
    /// Makes the Service select this pod, if `allows` takes its route and that has not changed meanwhile.
    async fn point(
        &self,
        service: &str,
        route: &Route,
        allows: &(dyn for<'a> Fn(Option<&'a Route>) -> Result<()> + Sync),
    ) -> Result<()>;
}

/// The primary that a Service selects.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub lineage: String,
    pub epoch: Epoch,
    pub pod: String,
}

/// The way to the peers' heartbeats.
pub trait Link<B>: Send + Sync {
    fn connect(&self, address: IpAddr, patience: Duration) -> Result<Box<dyn Connection<B>>>;
}

#[async_trait]
pub trait Connection<B>: Send + Sync {
    /// Has the peer's [`Agent::answer`](crate::Agent::answer).
    async fn ask(&self, seen: u64) -> Result<(u64, Heartbeat<B>)>;
}

/// The volume, beside what the server does with it. Any call may hang with the disk.
#[async_trait]
pub trait Storage: Send + Sync {
    async fn read_state(&self) -> Result<Option<Vec<u8>>>;
    /// Replaces the state durably and in one step, also on a full volume.
    async fn write_state(&self, json: Vec<u8>) -> Result<()>;
    /// Whether the server's data folder exists.
    async fn has_data(&self) -> bool;
    async fn remove_data(&self) -> Result<()>;
    /// Tries a write. A volume that is merely full has not failed.
    async fn has_failed(&self) -> bool;
    async fn room(&self) -> Result<Room>;
}
