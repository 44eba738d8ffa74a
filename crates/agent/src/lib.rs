//! The first process of a database pod: it supervises the server, fails over, and backs up.
//!
//! Tasks that observe (`record_map`, `peers`, `probe`) write what they learn into one `World`. The
//! `driver` asks `holdfast_plan` what follows from it, and does that. What is not the same for every
//! engine is a [`Protocol`]: [`Failover`], or [`Raft`]. All of them reach the outside through an
//! [`environment`], which `pod` supplies in production.

mod agent;
mod archive;
mod backups;
pub mod bootstrap;
mod certificates;
mod disk;
pub mod drill;
mod driver;
pub mod environment;
pub mod external;
mod failover;
mod init;
mod kube_api;
mod link;
mod metrics;
mod mount;
mod peers;
mod pod;
pub mod pooler;
mod probe;
mod protocol;
mod raft;
mod record_map;
mod report;
mod repository;
mod services;
mod snapshots;
mod sockets;
pub mod task_pod;
mod tokens;
pub mod upgrade_check;
mod upkeep;
mod volume;
mod world;

use std::net::IpAddr;

use holdfast_api::database::etcd::TlsMode;
use holdfast_api::protocol::record::Ordinal;

pub use agent::Agent;
pub use failover::Failover;
pub use peers::Heartbeat;
pub use pod::run;
pub use protocol::Protocol;
pub use raft::Raft;
pub use volume::VolumeState;

/// Which instance this is. The operator sets these in the pod.
#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    pub database: String,
    #[arg(long)]
    pub ordinal: Ordinal,
    /// The part of the server's version that decides the format of its data
    #[arg(long)]
    pub series: String,
    /// The database that its volume is named after
    #[arg(long)]
    pub volumes_of: String,
    /// How clients connect, as JSON
    #[arg(long, value_parser = |json: &str| serde_json::from_str::<TlsMode>(json))]
    pub tls: TlsMode,
    /// The memory that the pod may use, in bytes
    #[arg(long)]
    pub memory: Option<u64>,
    /// The ID of the backup whose snapshot its volume was made from
    #[arg(long)]
    pub snapshot: Option<String>,
    #[arg(id = "pod-namespace", long, env = "HOLDFAST_NAMESPACE")]
    pub namespace: String,
    #[arg(long, env = "HOLDFAST_POD_UID")]
    pub pod_uid: String,
    #[arg(long, env = "HOLDFAST_CLAIM_UID")]
    pub claim_uid: String,
    #[arg(long, env = "HOLDFAST_ADDRESS")]
    pub address: IpAddr,
}

/// Lower-case letters and digits, fit for a name in any store.
fn id_from(random: u64) -> String {
    format!("{:012x}", random >> 16)
}

fn random_id() -> String {
    id_from(rand::random())
}
