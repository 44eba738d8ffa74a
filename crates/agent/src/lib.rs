//! The first process of a database pod: it supervises the server, fails over, and backs up.
//!
//! Tasks that observe (`cluster`, `peers`, `probe`) write what they learn into one `World`. The
//! `driver` asks `holdfast_plan` what follows from it, and does that. What is not the same for every
//! engine is a `Protocol`: `failover`, or `raft`.

mod agent;
mod archive;
mod backups;
mod certificates;
mod chores;
mod cluster;
mod disk;
pub mod drill;
mod driver;
pub mod errands;
pub mod external;
mod failover;
mod init;
mod metrics;
mod peers;
pub mod pooler;
mod probe;
mod protocol;
mod raft;
pub mod rehearsal;
mod report;
mod repository;
mod seed;
mod snapshots;
mod tokens;
mod volume;
mod world;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use holdfast_api::etcd::TlsMode;
use holdfast_api::record::Ordinal;
use holdfast_engine::etcd::Member;

use agent::Agent;
use cluster::Cluster;
use protocol::Protocol;

/// Which instance this is. The operator sets these in the pod.
#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    database: String,
    #[arg(long)]
    ordinal: Ordinal,
    /// The part of the server's version that decides the format of its data
    #[arg(long)]
    series: String,
    /// The database that its volume is named after
    #[arg(long)]
    volumes_of: String,
    /// How clients connect, as JSON
    #[arg(long, value_parser = |json: &str| serde_json::from_str::<TlsMode>(json))]
    tls: TlsMode,
    /// The memory that the pod may use, in bytes
    #[arg(long)]
    memory: Option<u64>,
    /// The ID of the backup whose snapshot its volume was made from
    #[arg(long)]
    snapshot: Option<String>,
    #[arg(id = "pod-namespace", long, env = "HOLDFAST_NAMESPACE")]
    namespace: String,
    #[arg(long, env = "HOLDFAST_POD_UID")]
    pod_uid: String,
    #[arg(long, env = "HOLDFAST_CLAIM_UID")]
    claim_uid: String,
    #[arg(long, env = "HOLDFAST_ADDRESS")]
    address: IpAddr,
}

/// Runs until the pod is told to stop. Call it on the process's main thread.
pub fn run(options: Options) -> Result<()> {
    init::run_and_reap(async move || {
        let mut told_to_stop = init::stop_signals()?;
        let cluster = Cluster::connect(&options.namespace, &options.database)?;
        let config = tokio::select! {
            config = cluster.first_config() => config,
            () = &mut told_to_stop => return Ok(()),
        };
        match holdfast_engine::relational(config.kind) {
            Some(engine) => {
                let agent = Agent::<failover::Failover>::new(options, cluster, config, |home| {
                    engine.replicated(home)
                })?;
                work(&agent, told_to_stop).await
            }
            None => {
                let agent = Agent::<raft::Raft>::new(options, cluster, config, |home| {
                    Member::new(home).map(Arc::new)
                })?;
                work(&agent, told_to_stop).await
            }
        }
    })
}

async fn work<P: Protocol>(
    agent: &Arc<Agent<P>>,
    told_to_stop: impl Future<Output = ()>,
) -> Result<()> {
    let leave = async {
        told_to_stop.await;
        agent.update(|world| world.leaving = true);
        std::future::pending().await
    };
    tokio::select! {
        result = driver::run(agent) => result,
        result = peers::serve(agent) => result,
        result = report::serve_probes(agent) => result,
        never = leave => never,
        () = peers::listen(agent) => Ok(()),
        () = cluster::observe(agent) => Ok(()),
        () = probe::run(agent) => Ok(()),
        () = P::attend(agent) => Ok(()),
        () = chores::configure(agent) => Ok(()),
        () = certificates::run(agent) => Ok(()),
        () = tokens::run(agent) => Ok(()),
        () = disk::run(agent) => Ok(()),
        () = metrics::follow(agent) => Ok(()),
        () = backups::run(agent) => Ok(()),
        () = snapshots::run(agent) => Ok(()),
        () = archive::run(agent) => Ok(()),
        () = report::publish(agent) => Ok(()),
    }
}

/// Lower-case letters and digits, fit for a name in any store.
fn random_id() -> String {
    format!("{:012x}", rand::random::<u64>() >> 16)
}
