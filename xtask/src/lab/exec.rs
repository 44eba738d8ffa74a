//! Running a program of this machine on the cluster's network.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::{Host, network, state_dir};

/// Names the mount namespace that `lab exec` was called from, for as long as its program runs.
pub(super) const OUTER_MOUNTS: &str = "HOLDFAST_LAB_OUTER_MOUNTS";

/// Runs a program with cluster DNS, and with `kubectl` and `holdfast` set up.
pub fn run(host: Host, program: &[OsString]) -> Result<ExitStatus> {
    super::ensure_running()?;
    ensure!(
        host.is_running(),
        "{host} is powered off: start it with `cargo xtask lab start {host}`"
    );
    let (name, arguments) = program.split_first().context("name a program after `--`")?;

    let resolver = state_dir().join("resolv.conf");
    let search = "default.svc.cluster.local svc.cluster.local cluster.local";
    let settings = format!("nameserver {}\nsearch {search}\noptions ndots:5\n", network::HUB);
    std::fs::write(&resolver, settings)?;

    let mut command = host.on_network(name);
    command.args(arguments);
    if std::env::var_os(OUTER_MOUNTS).is_none() {
        command.env(OUTER_MOUNTS, format!("/proc/{}/ns/mnt", std::process::id()));
    }
    // The lab has no way out, so a proxy of the caller's could only get in the way.
    for variable in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(variable).env_remove(variable.to_uppercase());
    }
    let use_cluster_dns = move || {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        Ok(mount(Some(&resolver), "/etc/resolv.conf", NONE, MsFlags::MS_BIND, NONE)?)
    };
    // SAFETY: the closure makes system calls only, with paths short enough to be copied on the stack.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(use_cluster_dns)
    };
    command.status().with_context(|| format!("cannot run {}", name.display()))
}
