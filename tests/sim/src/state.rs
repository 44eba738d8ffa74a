//! Everything that exists in one history: nodes, volumes, pods and the API server.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use holdfast_agent::VolumeState;
use holdfast_api::database::replication::{Durability, Mode};
use holdfast_api::protocol::record::{Member, Ordinal, Record};
use holdfast_api::protocol::{Config, RecordMap};
use holdfast_plan::founding;
use parking_lot::{Mutex, MutexGuard};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Engine;
use crate::engines::{Data, Process};
use crate::environment::Api;
use crate::faults::Ambush;
use crate::judge::Judge;
use crate::kubelet::Switch;
use crate::troubles::{Trouble, Troubles};

pub const NAME: &str = "db";
pub const FAILOVER_AFTER: Duration = Duration::from_secs(2);
pub const REBUILD_AFTER: Duration = Duration::from_secs(10);

pub type Node = usize;
pub type VolumeId = usize;

/// Nothing may call an agent while it holds the state, since the agent calls back.
pub struct Sim {
    state: Mutex<State>,
    started: Instant,
}

impl Sim {
    pub fn new(state: State) -> Arc<Self> {
        Arc::new(Sim { state: Mutex::new(state), started: Instant::now() })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.now = self.started.elapsed();
        state
    }

    pub async fn sleep(&self, millis: Range<u64>) {
        let pause = self.lock().millis(millis);
        tokio::time::sleep(pause).await;
    }
}

pub struct State {
    pub engine: Engine,
    pub now: Duration,
    pub random: StdRng,
    pub spec: Spec,
    /// How likely a primary is to be sent a write in one tick.
    pub load: f64,
    pub nodes: usize,
    /// Every volume that there ever was.
    pub volumes: Vec<Volume>,
    pub claims: BTreeMap<Ordinal, Pvc>,
    pub pods: Vec<Pod>,
    pub api: Api,
    /// Wakes the watches, whenever the API server's content or the way to it changes.
    pub news: watch::Sender<()>,
    pub troubles: Troubles,
    pub ambush: Option<Ambush>,
    pub judge: Judge,
    last_id: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub instances: u8,
    pub durability: Durability,
}

impl Spec {
    pub fn mode(self) -> Mode {
        self.durability.mode(self.instances)
    }
}

#[derive(Clone, Default)]
pub struct Volume {
    /// It is made on the node of its first pod, and stays there.
    pub node: Option<Node>,
    /// The agent's file.
    pub state: Option<VolumeState>,
    pub data: Option<Data>,
    /// Its claim is gone or going. A pod may still use it.
    pub deleted: bool,
    pub failed: bool,
}

#[derive(Clone, Copy)]
pub struct Pvc {
    pub volume: VolumeId,
    pub deleting: bool,
}

pub struct Pod {
    pub uid: u64,
    pub ordinal: Ordinal,
    pub volume: VolumeId,
    pub node: Option<Node>,
    /// False once it has been deleted by force, though it may still run.
    pub listed: bool,
    /// Its kubelet never acts on its deletion.
    pub forgotten: bool,
    pub deleted_at: Option<Duration>,
    pub unready_since: Option<Duration>,
    /// When its kubelet last told the API server of it.
    pub reported_at: Duration,
    /// Its container is not started before this.
    pub due: Duration,
    pub container: Option<Container>,
    /// What its agent keeps outside the volume, for its next start.
    pub remembered: (Option<Config>, RecordMap),
}

pub struct Container {
    pub id: u64,
    pub switch: Arc<Switch>,
    /// The agent, once it has read its volume.
    pub agent: Option<Arc<dyn Any + Send + Sync>>,
    pub told_to_leave: bool,
    pub server: Option<Process>,
    /// Why the last server gave up.
    pub last_words: Option<&'static str>,
    pub exits: watch::Sender<()>,
}

impl Pod {
    pub fn address(&self) -> IpAddr {
        IpAddr::from((0x7f00_0000 + self.uid as u32).to_be_bytes())
    }

    pub fn server(&self) -> Option<&Process> {
        self.container.as_ref()?.server.as_ref()
    }

    pub fn server_mut(&mut self) -> Option<&mut Process> {
        self.container.as_mut()?.server.as_mut()
    }

    pub fn end_server(&mut self, last_words: Option<&'static str>) {
        if let Some(container) = &mut self.container
            && container.server.take().is_some()
        {
            container.last_words = last_words;
            container.exits.send_replace(());
        }
    }
}

impl State {
    pub fn new(engine: Engine, mut random: StdRng) -> Self {
        let spec = crate::faults::random_spec(engine, &mut random);
        State {
            engine,
            now: Duration::ZERO,
            spec,
            load: [0.02, 0.3, 0.3, 0.9][random.random_range(0..4)],
            nodes: [3, 6, 6][random.random_range(0..3)],
            random,
            volumes: Vec::new(),
            claims: BTreeMap::new(),
            pods: Vec::new(),
            api: Api::default(),
            news: watch::Sender::new(()),
            troubles: Troubles::default(),
            ambush: None,
            judge: Judge::default(),
            last_id: 0,
        }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range))
    }

    /// The place of the pod that the API server has for an instance.
    pub fn listed_pod(&self, ordinal: Ordinal) -> Option<usize> {
        self.pods.iter().position(|pod| pod.listed && pod.ordinal == ordinal)
    }

    pub fn data(&self, pod: usize) -> Option<&Data> {
        self.volumes[self.pods[pod].volume].data.as_ref()
    }

    pub fn data_mut(&mut self, pod: usize) -> Option<&mut Data> {
        self.volumes[self.pods[pod].volume].data.as_mut()
    }

    /// The data of a volume that says it is whole, and that a server could start on.
    pub fn sound_data(&self, volume: VolumeId) -> Option<&Data> {
        let Volume { node, state, data, deleted, failed } = &self.volumes[volume];
        let is_whole = state.as_ref()?.content == founding::Volume::Whole;
        let is_there =
            !deleted && !failed && !node.is_some_and(|node| self.troubles.has(Trouble::Lost(node)));
        data.as_ref().filter(|data| is_whole && is_there && !data.damaged)
    }

    /// The member that the instance's volume is, if its data is sound.
    pub fn sound_member(&self, ordinal: Ordinal) -> Option<Member> {
        let volume = self.claims.get(&ordinal)?.volume;
        self.sound_data(volume)?;
        let nonce = self.volumes[volume].state.as_ref()?.nonce;
        Some(Member { ordinal, nonce: if self.is_unopened_copy(volume) { !nonce } else { nonce } })
    }

    /// It becomes another member, with no seat, as soon as an agent opens it.
    pub fn is_unopened_copy(&self, volume: VolumeId) -> bool {
        self.volumes[volume].state.as_ref().is_some_and(|own| own.claim_uid != volume.to_string())
    }

    /// The newest that the API server or a volume has.
    pub fn newest_record(&self) -> Option<&Record> {
        let states =
            self.claims.values().filter_map(|claim| self.volumes[claim.volume].state.as_ref());
        let mirrors = states.filter_map(|state| state.record.as_ref());
        mirrors.chain(&self.api.record_map.record).max_by_key(|record| record.generation)
    }

    /// With no founder named, every volume must answer that it holds no database, and otherwise one.
    pub fn can_be_founded(&self) -> bool {
        let is_lost = |claim: &Pvc| {
            let volume = &self.volumes[claim.volume];
            volume.failed || volume.node.is_some_and(|node| self.troubles.has(Trouble::Lost(node)))
        };
        self.api.record_map.founder.is_some() && !self.claims.values().all(is_lost)
            || !self.claims.values().any(is_lost)
    }

    /// Ends the agent and its server. What they had not synced stays in the node's memory.
    pub fn end_container(&mut self, pod: usize) {
        if let Some(container) = self.pods[pod].container.take() {
            container.switch.end();
            self.pods[pod].due = self.now + self.millis(200..2500);
        }
    }

    pub fn power_off(&mut self, node: Node) {
        for pod in 0..self.pods.len() {
            if self.pods[pod].node == Some(node) {
                self.end_container(pod);
            }
        }
        let volumes = self.volumes.iter_mut().filter(|volume| volume.node == Some(node));
        for data in volumes.filter_map(|volume| volume.data.as_mut()) {
            data.log.truncate(data.synced);
        }
    }
}
