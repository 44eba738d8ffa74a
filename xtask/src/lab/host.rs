//! The lab's machines. Each is a process tree in its own namespaces: killing the root ends it all.

use std::ffi::OsStr;
use std::fmt;
use std::fs::OpenOptions;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{cgroups, hub, kubeconfig, network, node, program, search_path, state_dir};
use crate::cmd;
use crate::shell::{Run, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node(u8);

impl Node {
    pub const ALL: [Node; 3] = [Node(1), Node(2), Node(3)];

    pub fn address(self) -> String {
        format!("10.77.0.1{}", self.0)
    }

    pub fn pod_subnet(self) -> String {
        format!("10.244.{}.0/24", self.0)
    }

    pub fn zone(self) -> String {
        format!("zone-{}", self.0)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "n{}", self.0)
    }
}

impl FromStr for Node {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Node::ALL.into_iter().find(|node| node.to_string() == name);
        found.with_context(|| format!("there is no node {name}: the nodes are n1, n2 and n3"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// Runs the control plane, DNS and the S3 server, and holds the switch that joins the nodes.
    Hub,
    Node(Node),
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Hub => out.write_str("hub"),
            Host::Node(node) => node.fmt(out),
        }
    }
}

impl Host {
    pub fn dir(self) -> PathBuf {
        state_dir().join(self.to_string())
    }

    pub fn network_namespace(self) -> String {
        format!("holdfast-{self}")
    }

    /// A command that runs on this host's network, with the caller's files.
    pub fn on_network(self, program: impl AsRef<OsStr>) -> Command {
        let mut command =
            cmd!("nsenter", format!("--net=/run/netns/{}", self.network_namespace()), program);
        command.env("PATH", search_path()).env("KUBECONFIG", kubeconfig());
        command
    }

    /// A command that runs inside this host, and sees its processes and mounts.
    pub fn inside(self, program: impl AsRef<OsStr>) -> Result<Command> {
        let pid = self.pid().with_context(|| format!("{self} is powered off"))?;
        let mut command = cmd!("nsenter", "--target", pid.to_string(), "--all", program);
        command.env("PATH", search_path());
        Ok(command)
    }

    pub fn is_running(self) -> bool {
        self.pid().is_some()
    }

    /// The root process, unless its number has since gone to another program.
    fn pid(self) -> Option<Pid> {
        let pid = std::fs::read_to_string(self.dir().join("pid")).ok()?.parse().ok()?;
        let arguments = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let expected = self.boot_arguments().join("\0") + "\0";
        (arguments == expected).then_some(Pid::from_raw(pid))
    }

    fn boot_arguments(self) -> Vec<String> {
        let mut arguments =
            vec![program("xtask").display().to_string(), "lab".into(), "boot".into()];
        if let Host::Node(node) = self {
            arguments.push(node.to_string());
        }
        arguments
    }

    pub fn start(self) -> Result<()> {
        if self.is_running() {
            return Ok(());
        }
        if let Host::Node(node) = self {
            // The kubelet spends seconds on each group that an earlier boot left.
            cgroups::remove(node)?;
            cgroups::prepare_caller()?;
            network::power_on(node)?;
        }
        std::fs::create_dir_all(self.dir())?;
        let log = OpenOptions::new().create(true).append(true).open(self.dir().join("boot.log"))?;
        self.on_network("setsid")
            .args(["--fork", "unshare", "--mount", "--uts", "--ipc", "--pid", "--fork"])
            .args(self.boot_arguments())
            .env_clear()
            .envs([("PATH", search_path()), ("HOME", self.dir().display().to_string())])
            .env("KUBECONFIG", kubeconfig())
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .show()?;
        wait_for(&format!("{self} to boot (see {})", self.dir().display()), || {
            self.pid().map(drop).context("it is not running")
        })
    }

    pub fn kill(self) -> Result<()> {
        let Some(pid) = self.pid() else { return Ok(()) };
        kill(pid, Signal::SIGKILL)?;
        wait_for(&format!("{self} to stop"), || {
            ensure!(kill(pid, None).is_err(), "process {pid} is still there");
            Ok(())
        })
    }

    /// Runs as the root process, inside the namespaces that [`Host::start`] made.
    pub fn boot(self) -> Result<()> {
        // /proc is still the machine's, so this is the number that others know the process by.
        let pid = std::fs::read_link("/proc/self")?;
        cmd!("mount", "-t", "proc", "proc", "/proc").run()?;
        nix::unistd::sethostname(self.to_string())?;
        let services = match self {
            Host::Hub => hub::prepare()?,
            Host::Node(node) => node::prepare(node)?,
        };
        std::fs::write(self.dir().join("pid"), pid.as_os_str().as_encoded_bytes())?;
        super::supervisor::run(self, services)
    }
}
