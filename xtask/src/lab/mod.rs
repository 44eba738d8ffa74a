//! A real three-node Kubernetes cluster on one machine, in network namespaces with no way out.
//!
//! Everything here needs root.

mod cgroups;
mod credentials;
mod deploy;
pub mod drivers;
pub mod exec;
pub mod host;
mod hub;
pub mod images;
pub mod network;
mod node;
mod packages;
mod supervisor;
pub mod volumes;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cmd;
use crate::shell::{Run, in_parallel, wait_for};
pub use deploy::{INSTALL_OPTIONS, load_operator};
pub use host::{Host, Node};
pub use hub::{
    S3_ACCESS_KEY, S3_BUCKET, S3_DOMAIN, S3_ENDPOINT, S3_SECRET_KEY, s3_server, start_api_server,
    stop_api_server,
};

/// Downloaded programs and built images, which outlive `lab down`.
pub fn cache_dir() -> PathBuf {
    "/var/cache/holdfast-lab".into()
}

/// The running cluster's files, logs included.
pub fn state_dir() -> PathBuf {
    cache_dir().join("state")
}

pub fn kubeconfig() -> PathBuf {
    state_dir().join("kubeconfig")
}

/// Where the lab keeps its copy of a program of this workspace.
fn program(name: &str) -> PathBuf {
    state_dir().join("bin").join(name)
}

/// The PATH of everything that runs in the lab.
fn search_path() -> String {
    let inherited = std::env::var("PATH").unwrap_or_default();
    format!(
        "{}/bin:{}/tools/bin:{inherited}:/usr/sbin:/sbin",
        state_dir().display(),
        cache_dir().display()
    )
}

pub fn kubectl(arguments: &[&str]) -> Command {
    let mut command = Host::Hub.on_network("kubectl");
    command.args(arguments);
    command
}

/// Leaves a whole, running cluster with `holdfast` installed, doing only what is missing.
pub fn up(holdfast: &Path, storage: &Path, peers: bool) -> Result<()> {
    let _lock = lock()?;
    packages::install()?;
    let stand_ins = images::build_stand_ins(peers)?;

    let complete = state_dir().join("complete");
    let fresh = !(complete.exists() && Host::Hub.is_running());
    if fresh {
        tear_down()?;
        std::fs::create_dir_all(state_dir().join("bin"))?;
    }
    for (name, source) in
        [("xtask", &*std::env::current_exe()?), ("lab-storage", storage), ("holdfast", holdfast)]
    {
        copy_stripped(source, &program(name))?;
    }
    if fresh {
        eprintln!("lab: starting the cluster");
        credentials::create()?;
        network::create()?;
        Host::Hub.start()?;
    }
    start_api_server()?;
    in_parallel(&Node::ALL, |node| {
        Host::Node(*node).start()?;
        network::heal(*node)?;
        stand_ins.iter().try_for_each(|archive| images::load(*node, archive))?;
        wait_until_ready(*node)
    })?;
    deploy::storage_class()?;
    deploy::snapshot_controller_images()?;
    deploy::operator()?;
    Ok(std::fs::write(complete, "")?)
}

pub fn down() -> Result<()> {
    let _lock = lock()?;
    tear_down()
}

/// Cuts a node's power: peers get no goodbye, and what its volumes had not synced is lost.
pub fn power_off(node: Node) -> Result<()> {
    ensure_running()?;
    network::cut(node)?;
    halt(node)?;
    network::power_off(node)
}

fn halt(node: Node) -> Result<()> {
    if Host::Node(node).is_running() {
        volumes::drop_unsynced(node)?;
    }
    Host::Node(node).kill()
}

pub fn power_on(node: Node) -> Result<()> {
    ensure_running()?;
    Host::Node(node).start()?;
    network::heal(node)
}

pub fn wait_until_ready(node: Node) -> Result<()> {
    wait_for(&format!("node {node} (logs are in {})", state_dir().display()), || {
        kubectl(&["wait", "--for=condition=Ready", "--timeout=5s", &format!("node/{node}")]).run()
    })
}

pub fn ensure_running() -> Result<()> {
    ensure!(Host::Hub.is_running(), "the lab is not running: start it with `cargo xtask lab up`");
    Ok(())
}

fn tear_down() -> Result<()> {
    for node in Node::ALL {
        halt(node)?;
        cgroups::remove(node)?;
    }
    Host::Hub.kill()?;
    network::remove()?;
    if state_dir().exists() {
        std::fs::remove_dir_all(state_dir())?;
    }
    Ok(())
}

fn lock() -> Result<File> {
    std::fs::create_dir_all(cache_dir())?;
    let file = File::create(cache_dir().join("lock"))?;
    file.lock().context("cannot lock the lab")?;
    Ok(file)
}

fn copy_stripped(source: &Path, target: &Path) -> Result<()> {
    // A running program cannot be overwritten, but it can be replaced.
    let partial = target.with_extension("partial");
    cmd!("strip", "-o", partial, source).run()?;
    Ok(std::fs::rename(partial, target)?)
}
