//! The processes in the lab's pods, as this machine sees them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;
use xtask::lab::Node;

use crate::{Sandbox, eventually};

fn container_id(status: &Value) -> Option<&str> {
    status["containerID"].as_str()?.strip_prefix("containerd://")
}

/// A process in one of the lab's pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(Pid);

impl Process {
    /// The first process of a pod's first container.
    pub fn first_in(pod: &Value) -> Result<Self> {
        Self::find_in(pod, |process| process.status("NSpid").split_whitespace().last() == Some("1"))
    }

    /// The main process of the server in a pod.
    pub fn server_of(pod: &Value) -> Result<Self> {
        Self::find_in(pod, |process| {
            let (name, arguments) = (process.status("Name"), process.read("cmdline"));
            name == "postgres" && arguments.contains("\0-D\0")
                || name == "mysqld" && arguments.contains("\0--datadir=/data/mysql\0")
                || name == "etcd" && arguments.contains("\0/data/etcd\0")
        })
    }

    /// The oldest of PostgreSQL's processes whose title has this in it.
    pub fn titled(pod: &Value, title: &str) -> Result<Self> {
        Self::find_in(pod, |process| {
            process.status("Name") == "postgres" && process.read("cmdline").contains(title)
        })
    }

    pub fn kubelet_of(node: Node) -> Result<Self> {
        let is_it = |process: &Process| {
            process.status("Name") == "kubelet"
                && process.read("cmdline").contains(&format!("--node-ip={}\0", node.address()))
        };
        Self::all().find(is_it).context("the node has no kubelet")
    }

    fn find_in(pod: &Value, wanted: impl Fn(&Process) -> bool) -> Result<Self> {
        let id = container_id(&pod["status"]["containerStatuses"][0])
            .context("the pod has no container")?;
        Self::all()
            .find(|process| wanted(process) && process.read("cgroup").contains(id))
            .context("the pod has no such process")
    }

    pub fn of(child: &std::process::Child) -> Self {
        Process(Pid::from_raw(child.id().try_into().unwrap()))
    }

    /// A path of its container, as the tests reach it.
    pub fn path(self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.0).into()
    }

    /// Whether it has a share in a lock of `flock`.
    pub fn holds_lock(self) -> bool {
        let descriptors = holdfast_engine::files::list(format!("/proc/{}/fdinfo", self.0).as_ref());
        descriptors.unwrap().iter().any(|one| self.read(&format!("fdinfo/{one}")).contains("FLOCK"))
    }

    pub async fn ended(self) {
        eventually("a process to end", async || {
            ensure!(self.read("cmdline").is_empty(), "{self:?} still runs");
            Ok(())
        })
        .await;
    }

    fn all() -> impl Iterator<Item = Process> {
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| {
            Some(Process(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
        })
    }

    fn read(self, file: &str) -> String {
        String::from_utf8_lossy(
            &std::fs::read(Path::new("/proc").join(self.0.to_string()).join(file))
                .unwrap_or_default(),
        )
        .into_owned()
    }

    /// Those of every process in these pods.
    pub fn command_lines(pods: &[Value]) -> String {
        let statuses =
            pods.iter().flat_map(|pod| pod["status"]["containerStatuses"].as_array()).flatten();
        let ids = Vec::from_iter(statuses.filter_map(container_id));
        let is_inside =
            |process: &Process| ids.iter().any(|id| process.read("cgroup").contains(id));
        Self::all().filter(is_inside).map(|process| process.read("cmdline")).collect()
    }

    /// The TCP ports of its pod that other pods can reach.
    pub fn open_ports(self) -> BTreeSet<u16> {
        const LISTENING: &str = "0A";
        const LOOPBACK: [&str; 2] = ["0100007F", "00000000000000000000000001000000"];
        let port = |line: &str| {
            let [_, local, _, state, ..] = Vec::from_iter(line.split_whitespace())[..] else {
                return None;
            };
            let (address, port) = local.split_once(':')?;
            u16::from_str_radix(port, 16)
                .ok()
                .filter(|_| state == LISTENING && !LOOPBACK.contains(&address))
        };
        (self.read("net/tcp") + &self.read("net/tcp6")).lines().filter_map(port).collect()
    }

    /// A field of `/proc/PID/status`.
    pub fn status(self, field: &str) -> String {
        let status = self.read("status");
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
            .unwrap_or_default()
            .trim()
            .to_owned()
    }

    pub fn signal(self, signal: Signal) {
        match nix::sys::signal::kill(self.0, signal) {
            // An earlier fault may have ended it.
            Ok(()) | Err(nix::errno::Errno::ESRCH) => {}
            Err(error) => panic!("cannot signal {self:?}: {error}"),
        }
    }

    /// Stops it until it gets SIGCONT, or the test ends.
    pub fn pause(self, sandbox: &Sandbox) {
        let group = self.read("cgroup");
        sandbox.afterwards(move || {
            if self.read("cgroup") == group {
                self.signal(Signal::SIGCONT);
            }
            Ok(())
        });
        self.signal(Signal::SIGSTOP);
    }
}
