//! Breaking things. Whatever a test leaves broken is mended when its sandbox ends.

use anyhow::{Context, Result, ensure};
use holdfast_engine::files;
pub use nix::sys::signal::Signal;
use serde_json::json;
use xtask::cmd;
use xtask::lab::{self, Host, Node, network, volumes};
use xtask::shell::Run;

pub use crate::process::Process;
use crate::{Database, Sandbox, blocking, eventually};

impl Sandbox {
    async fn disturb(&self, fault: impl FnOnce() -> Result<()> + Send + 'static) {
        self.assert_alone();
        blocking(fault).await.unwrap();
    }

    pub async fn power_off(&self, node: Node) {
        self.disturb(move || lab::power_off(node)).await;
    }

    pub async fn power_on(&self, node: Node) {
        self.disturb(move || lab::power_on(node)).await;
    }

    pub async fn cut(&self, node: Node) {
        self.disturb(move || network::cut(node)).await;
    }

    pub async fn heal(&self, node: Node) {
        self.disturb(move || network::heal(node)).await;
    }

    pub async fn stop_api_server(&self) {
        self.disturb(lab::stop_api_server).await;
    }

    pub async fn start_api_server(&self) {
        self.disturb(lab::start_api_server).await;
    }

    /// Changes the operator's Deployment until the test ends, and waits for that to take effect.
    pub async fn change_operator(&self, replicas: u8, node: Option<Node>) {
        let set = |replicas: u8, node: Option<Node>| {
            let selector = node.map(|node| json!({"kubernetes.io/hostname": node.to_string()}));
            let change = json!({"spec": {"replicas": replicas, "template": {"spec": {"nodeSelector": selector}}}});
            cmd!(
                "kubectl",
                "-n",
                "holdfast-system",
                "patch",
                "deployment/holdfast",
                "--type=merge",
                "-p",
                change.to_string()
            )
            .run()
        };
        self.afterwards(move || set(1, None));
        self.disturb(move || set(replicas, node)).await;
        eventually("the operator's pods", async || {
            let pods = operator_pods().await?;
            let placed = |(_, on): &(String, Node)| node.is_none_or(|node| *on == node);
            ensure!(pods.len() == usize::from(replicas) && pods.iter().all(placed), "{pods:?}");
            Ok(())
        })
        .await;
    }

    /// Installs with just these options, until the test ends. Without `--image`, it is the same.
    pub async fn reinstall(&self, options: &[&str]) {
        let image = self.restore_install_afterwards();
        let mut install = cmd!("holdfast", "install", "--replicas=1");
        install.args(options);
        if !options.iter().any(|option| option.starts_with("--image=")) {
            install.args(["--image", &image]);
        }
        self.disturb(move || install.run()).await;
    }

    /// Goes back to the last release, its CRDs included, until the test ends.
    pub async fn install_release(&self) {
        let binary = xtask::released::binary().unwrap();
        self.restore_install_afterwards();
        self.disturb(move || {
            let image = lab::load_operator(&binary)?;
            cmd!(binary, "install", "--image", image).args(lab::INSTALL_OPTIONS).run()
        })
        .await;
    }

    /// Returns the operator's image.
    pub fn restore_install_afterwards(&self) -> String {
        let image = operator_image().unwrap();
        let mut install = cmd!("holdfast", "install", "--image", image);
        self.afterwards(move || install.args(lab::INSTALL_OPTIONS).run());
        image
    }

    /// Makes every write to a volume hang.
    pub async fn freeze(&self, node: Node, volume: &str) {
        let [frozen, thawed] = [volume, volume].map(str::to_owned);
        self.afterwards(move || volumes::thaw(node, &thawed));
        blocking(move || volumes::freeze(node, &frozen)).await.unwrap();
    }

    /// Drops the packets from one address to another on `node`. `ports` narrows that, as iptables
    /// options do.
    pub async fn block(&self, node: Node, from: &str, to: &str, ports: &str) -> Block {
        self.block_on(Host::Node(node), from, to, ports).await
    }

    pub async fn block_on(&self, host: Host, from: &str, to: &str, ports: &str) -> Block {
        self.drop_packets(host, &format!("-s {from} -d {to} -p tcp {ports}")).await
    }

    /// Drops this share of the packets that come to `node` from the others.
    pub async fn lose_packets(&self, node: Node, share: f64) -> Block {
        let chosen = format!("-i eth0 -m statistic --mode random --probability {share}");
        self.drop_packets(Host::Node(node), &chosen).await
    }

    async fn drop_packets(&self, host: Host, chosen: &str) -> Block {
        let block = Block { host, rule: format!("PREROUTING {chosen} -j DROP") };
        let (added, removed) = (block.clone(), block.clone());
        // The rule is gone already if the test lifted it, or the node lost power.
        self.afterwards(move || removed.change("-D").or(Ok(())));
        blocking(move || added.change("-A")).await.unwrap();
        block
    }
}

pub fn operator_image() -> Result<String> {
    let image = "--output=jsonpath={.spec.template.spec.containers[0].image}";
    cmd!("kubectl", "-n", "holdfast-system", "get", "deployment/holdfast", image).read()
}

/// The operator's running pods, and their nodes.
pub async fn operator_pods() -> Result<Vec<(String, Node)>> {
    let columns = "--output=custom-columns=:.metadata.name,:.spec.nodeName";
    let list = blocking(move || {
        cmd!(
            "kubectl",
            "-n",
            "holdfast-system",
            "get",
            "pods",
            "--selector=app.kubernetes.io/name=holdfast",
            "--field-selector=status.phase=Running",
            "--no-headers",
            columns
        )
        .read()
    });
    let pod = |line: &str| {
        line.split_once(' ')
            .context("no node")
            .and_then(|(name, node)| Ok((name.to_owned(), node.trim().parse()?)))
    };
    list.await?.lines().map(pod).collect()
}

#[derive(Clone)]
pub struct Block {
    host: Host,
    rule: String,
}

impl Block {
    pub async fn lift(self) {
        blocking(move || self.change("-D")).await.unwrap();
    }

    fn change(&self, verb: &str) -> Result<()> {
        self.host
            .on_network("iptables")
            .args(["-w", "-t", "raw", verb])
            .args(self.rule.split_whitespace())
            .run()
    }
}

impl Database<'_> {
    /// The first process of an instance's pod.
    pub async fn agent(&self, pod: &str) -> Process {
        eventually("the agent", async || Process::first_in(&self.pod(pod).await)).await
    }

    /// The server's main process.
    pub async fn server(&self, pod: &str) -> Process {
        eventually("the server", async || Process::server_of(&self.pod(pod).await)).await
    }

    /// The node and the name of an instance's volume.
    pub async fn volume(&self, pod: &str) -> (Node, String) {
        let claim = self.sandbox.get("PersistentVolumeClaim", pod).await.unwrap();
        (self.node_of(pod).await, claim["spec"]["volumeName"].as_str().unwrap().into())
    }

    /// Takes up an instance's volume with a file, until this share of it is in use.
    pub async fn fill_disk(&self, pod: &str, percent: u64) {
        let volume = self.agent(pod).await.path("/data");
        let filler = volume.join(format!("filler-{:08x}", rand::random::<u32>()));
        let fill = move || {
            // The file system keeps a little back, so the last of it goes in ever smaller pieces.
            let (mut size, mut piece) = (0, 1 << 30);
            while piece >= 4096 {
                let room = files::room(&volume)?;
                let fits = room.free >= piece + room.capacity / 100 * (100 - percent);
                // XFS wants room for the whole range, even for a part that it has allocated before.
                let range = [format!("--offset={size}"), format!("--length={piece}")];
                match fits && cmd!("fallocate", filler).args(range).run().is_ok() {
                    true => size += piece,
                    false => piece /= 2,
                }
            }
            Ok(())
        };
        blocking(fill).await.unwrap();
    }

    pub async fn freeze_disk(&self, pod: &str) {
        let (node, volume) = self.volume(pod).await;
        self.sandbox.freeze(node, &volume).await;
    }

    /// Drops what the server in one pod sends to another pod. Heartbeats still pass.
    pub async fn block_log(&self, from: &str, to: &str) -> Block {
        let (source, target) = (self.address_of(from).await, self.address_of(to).await);
        self.sandbox
            .block(
                self.node_of(to).await,
                &source,
                &target,
                &format!("--sport {}", self.log_port()),
            )
            .await
    }

    /// Drops what one pod sends to the server in another.
    pub async fn block_acknowledgements(&self, from: &str, to: &str) -> Block {
        let (source, target) = (self.address_of(from).await, self.address_of(to).await);
        self.sandbox
            .block(
                self.node_of(to).await,
                &source,
                &target,
                &format!("--dport {}", self.log_port()),
            )
            .await
    }
}
