//! The first process of a database pod: it supervises the server, fails over, and backs up.
//!
//! Tasks that observe (`cluster`, `peers`, `probe`) write what they learn into one `World`. The
//! `driver` asks `holdfast_plan` what follows from it, and does that.

mod agent;
mod archive;
mod backups;
mod chores;
mod cluster;
pub mod drill;
mod driver;
pub mod errands;
mod init;
mod peers;
mod probe;
mod report;
mod repository;
mod seed;
mod steps;
mod volume;
mod world;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use holdfast_api::record::Ordinal;
use tokio::signal::unix::{SignalKind, signal};

use agent::Agent;

/// Which instance this is. The operator sets these in the pod.
#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    database: String,
    #[arg(long)]
    ordinal: Ordinal,
    /// The server's major version
    #[arg(long)]
    major: String,
    /// The memory that the pod may use, in bytes
    #[arg(long)]
    memory: Option<u64>,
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
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut told_to_stop = async || {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        let agent = tokio::select! {
            agent = Agent::start(options) => agent?,
            () = told_to_stop() => return Ok(()),
        };
        let leave = async {
            told_to_stop().await;
            agent.update(|world| world.leaving = true);
            std::future::pending().await
        };
        tokio::select! {
            result = work(&agent) => result,
            never = leave => never,
        }
    })
}

async fn work(agent: &Arc<Agent>) -> Result<()> {
    tokio::select! {
        result = driver::run(agent) => result,
        result = peers::serve(agent) => result,
        result = report::serve_probes(agent) => result,
        () = peers::listen(agent) => Ok(()),
        () = cluster::observe(agent) => Ok(()),
        () = probe::run(agent) => Ok(()),
        () = chores::run(agent) => Ok(()),
        () = backups::run(agent) => Ok(()),
        () = archive::run(agent) => Ok(()),
        () = report::publish(agent) => Ok(()),
    }
}

/// Lower-case letters and digits, fit for a name in any store.
fn random_id() -> String {
    format!("{:012x}", rand::random::<u64>() >> 16)
}
