//! The lab's network: one bridge in the hub's namespace, and no link to the machine's own.

use std::path::Path;

use anyhow::Result;

use super::{Host, Node};
use crate::cmd;
use crate::shell::Run;

pub const HUB: &str = "10.77.0.1";
pub const SERVICES: &str = "10.96.0.0/16";
pub const PODS: &str = "10.244.0.0/16";

pub(super) fn create() -> Result<()> {
    add_namespace(Host::Hub)?;
    let mut script = format!(
        "link add br0 address 02:77:00:00:00:01 type bridge\naddr add {HUB}/24 dev br0\n\
         link set br0 up\nroute add {SERVICES} dev br0\n"
    );
    for node in Node::ALL {
        script += &format!("route add {} via {}\n", node.pod_subnet(), node.address());
    }
    ip(Host::Hub, &script)?;
    // The bridge is a plain switch: the hub's own Service rules must not see the nodes' traffic.
    // Both settings belong to the namespace, and the first exists only with br_netfilter loaded.
    let settings = ["net.bridge.bridge-nf-call-iptables=0", "net.ipv4.ip_forward=0"];
    Host::Hub.on_network("sysctl").arg("-qwe").args(settings).run()
}

/// Gives a node a new network stack, as a boot does. Its cable is left out.
pub(super) fn power_on(node: Node) -> Result<()> {
    power_off(node)?;
    let host = Host::Node(node);
    add_namespace(host)?;
    // A fixed hardware address keeps the neighbours' ARP entries valid across a reboot.
    let hardware = format!("02:77:00:00:01:0{}", &node.to_string()[1..]);
    let namespace = host.network_namespace();
    ip(
        Host::Hub,
        &format!(
            "link add {node} type veth peer eth0 address {hardware} netns {namespace}\nlink set {node} up\n"
        ),
    )?;
    let mut script = format!(
        "addr add {}/24 dev eth0\nlink set eth0 up\nroute add default via {HUB}\n",
        node.address()
    );
    for peer in Node::ALL.into_iter().filter(|peer| *peer != node) {
        script += &format!("route add {} via {}\n", peer.pod_subnet(), peer.address());
    }
    ip(host, &script)?;
    host.on_network("sysctl").args(["-qw", "net.ipv4.ip_forward=1"]).run()
}

pub(super) fn power_off(node: Node) -> Result<()> {
    if has_cable(node) {
        ip(Host::Hub, &format!("link delete {node}\n"))?;
    }
    delete_namespace(Host::Node(node))
}

pub(super) fn remove() -> Result<()> {
    Node::ALL.map(Host::Node).into_iter().chain([Host::Hub]).try_for_each(delete_namespace)
}

/// Pulls a node's cable.
pub fn cut(node: Node) -> Result<()> {
    plug(node, "nomaster")
}

pub fn heal(node: Node) -> Result<()> {
    plug(node, "master br0")
}

fn plug(node: Node, socket: &str) -> Result<()> {
    super::ensure_running()?;
    if has_cable(node) { ip(Host::Hub, &format!("link set {node} {socket}\n")) } else { Ok(()) }
}

/// A node that is powered off has none.
fn has_cable(node: Node) -> bool {
    ip(Host::Hub, &format!("link show {node}\n")).is_ok()
}

fn add_namespace(host: Host) -> Result<()> {
    in_machine_mounts().args(["netns", "add", &host.network_namespace()]).run()?;
    ip(host, "link set lo up\n")
}

fn delete_namespace(host: Host) -> Result<()> {
    let name = host.network_namespace();
    if Path::new("/run/netns").join(&name).exists() {
        in_machine_mounts().args(["netns", "delete", &name]).run()?;
    }
    Ok(())
}

/// `ip`, run where the namespace files were first made: under `lab exec`, mounts are a private copy.
fn in_machine_mounts() -> std::process::Command {
    match std::env::var_os(super::exec::OUTER_MOUNTS) {
        Some(mounts) => cmd!("nsenter", format!("--mount={}", mounts.display()), "ip"),
        None => cmd!("ip"),
    }
}

fn ip(host: Host, script: &str) -> Result<()> {
    host.on_network("ip").args(["-batch", "-"]).feed(script).map(drop)
}
