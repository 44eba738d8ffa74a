//! A node's private mounts and its services.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::network::{HUB, PODS};
use super::supervisor::Service;
use super::{Host, Node, cgroups, images, kubeconfig, state_dir, volumes};
use crate::cmd;
use crate::shell::Run;

/// The kubelet would set these for the whole machine. It gets private copies instead.
const MACHINE_SETTINGS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

pub(super) fn prepare(node: Node) -> Result<Vec<Service>> {
    cgroups::enter(node)?;
    mount_private_folders(node)?;
    volumes::mount_all()?;

    let network = json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [{
        "type": "ptp",
        "ipam": {"type": "host-local", "subnet": node.pod_subnet(), "routes": [{"dst": "0.0.0.0/0"}]},
    }]});
    std::fs::write("/etc/cni/net.d/10-lab.conflist", network.to_string())?;
    std::fs::write("containerd.toml", containerd_config())?;
    std::fs::write("kubelet.json", kubelet_config().to_string())?;

    let kubelet = cmd!(
        "kubelet",
        "--config=kubelet.json",
        "--kubeconfig",
        kubeconfig(),
        format!("--node-ip={}", node.address()),
        format!("--node-labels=topology.kubernetes.io/zone={}", node.zone()),
    );
    Ok(vec![
        Service::new("containerd", cmd!("containerd", "--config=containerd.toml")),
        Service::new("kubelet", kubelet)
            .once(|| Path::new("/run/containerd/containerd.sock").exists()),
        Service::new("kube-proxy", proxy(node)),
        Service::new("storage", cmd!("lab-storage", node.to_string())),
    ])
}

pub(super) fn proxy(node: Node) -> Command {
    // The zeros keep it from changing connection-tracking settings of the machine.
    cmd!(
        "kube-proxy",
        "--kubeconfig",
        kubeconfig(),
        format!("--hostname-override={node}"),
        format!("--cluster-cidr={PODS}"),
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=0",
    )
}

fn mount_private_folders(node: Node) -> Result<()> {
    cmd!("mount", "-t", "tmpfs", "tmpfs", "/run").run()?;
    let folders =
        ["/var/lib/kubelet", "/var/lib/containerd", "/var/lib/cni", "/var/log", "/etc/cni/net.d"];
    for folder in folders.into_iter().chain([volumes::DIR]) {
        let private = Host::Node(node).dir().join(&folder[1..]);
        std::fs::create_dir_all(&private)?;
        std::fs::create_dir_all(folder)?;
        cmd!("mount", "--bind", private, folder).run()?;
    }
    for setting in MACHINE_SETTINGS {
        let real = Path::new("/proc/sys").join(setting);
        let Ok(value) = std::fs::read(&real) else { continue };
        let copy = Path::new("/run").join(setting.replace('/', "."));
        std::fs::write(&copy, value)?;
        cmd!("mount", "--bind", copy, real).run()?;
    }
    cmd!("mount", "--make-rshared", "/").run()
}

fn containerd_config() -> String {
    let (repository, tag) = images::TOOLBOX;
    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{repository}:{tag}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dir = "/usr/lib/cni"
"#
    )
}

fn kubelet_config() -> serde_json::Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": state_dir().join("ca.crt")}},
        "clusterDNS": [HUB],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "featureGates": {"KubeletInUserNamespace": true},
        // Images cannot be pulled again, and the disk is the machine's: never evict or collect.
        "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    })
}
