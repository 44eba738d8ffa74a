//! Scheduling pods, running the real agent in them, and probing it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use futures::future::poll_fn;
use futures::task::AtomicWaker;
use holdfast_agent::{Agent, Options};
use tokio::sync::watch;
use tracing::Instrument;

use crate::engines::Simulated;
use crate::environment::Port;
use crate::state::{Container, NAME, Node, Sim, State};
use crate::troubles::Trouble;

const GRACE: Duration = Duration::from_secs(20);
/// That of a pod that was deleted by force.
const SHORTEST_GRACE: Duration = Duration::from_secs(2);

/// Kubernetes takes this long to distrust a silent node's pods. In a real cluster it is most of a minute.
pub const NOTICING: Duration = Duration::from_secs(5);

/// Pauses and ends an agent, at whichever step it is.
#[derive(Default)]
pub struct Switch {
    paused: AtomicBool,
    ended: AtomicBool,
    waker: AtomicWaker,
}

impl Switch {
    pub fn end(&self) {
        self.ended.store(true, Relaxed);
        self.waker.wake();
    }

    pub fn pause(&self, paused: bool) {
        if self.paused.swap(paused, Relaxed) != paused {
            self.waker.wake();
        }
    }

    async fn govern<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.waker.register(context.waker());
            match (self.ended.load(Relaxed), self.paused.load(Relaxed)) {
                (true, _) => Poll::Ready(None),
                (_, true) => Poll::Pending,
                _ => work.as_mut().poll(context).map(Some),
            }
        })
        .await
    }
}

pub fn tick<P: Simulated>(sim: &Arc<Sim>) {
    let mut probes = Vec::new();
    let mut state = sim.lock();
    for pod in (0..state.pods.len()).rev() {
        if state.pods[pod].node.is_none() {
            schedule(&mut state, pod);
        }
        if is_gone(&mut state, pod) {
            state.pods.remove(pod);
            continue;
        }
        if may_start(&state, pod) {
            start::<P>(sim, &mut state, pod);
        }
        let (is_awake, one) = (state.agent_is_awake(pod), &state.pods[pod]);
        let (uid, is_connected) = (one.uid, state.troubles.reaches_api(one.node));
        let is_to_leave = is_connected && one.deleted_at.is_some() && !one.forgotten;
        let agent = state.pods[pod].container.as_mut().and_then(|container| {
            container.switch.pause(!is_awake);
            let agent =
                container.agent.clone().filter(|_| is_awake)?.downcast::<Agent<P>>().ok()?;
            Some((agent, is_to_leave && !std::mem::replace(&mut container.told_to_leave, true)))
        });
        probes.push((uid, agent, is_connected));
    }
    let is_api_away = state.troubles.has(Trouble::ApiAway);
    drop(state);
    for (uid, agent, is_connected) in probes {
        let is_ready = agent.is_some_and(|(agent, must_leave)| {
            if must_leave {
                agent.leave();
            }
            agent.is_ready()
        });
        let state = &mut *sim.lock();
        let Some(pod) = state.pods.iter_mut().find(|pod| pod.uid == uid) else { continue };
        if is_connected || is_api_away {
            pod.reported_at = state.now;
        }
        if is_connected || state.now - pod.reported_at > NOTICING {
            pod.unready_since =
                (!is_ready || !is_connected).then(|| pod.unready_since.unwrap_or(state.now));
        }
    }
}

impl State {
    pub fn pods_on(&self, node: Node) -> usize {
        self.pods.iter().filter(|pod| pod.node == Some(node)).count()
    }

    pub fn freest_node(&self) -> Option<Node> {
        let up = (0..self.nodes).filter(|node| self.troubles.reaches_api(Some(*node)));
        up.min_by_key(|node| self.pods_on(*node))
    }
}

/// A pod goes where its volume is, or else to the node with the fewest.
fn schedule(state: &mut State, pod: usize) {
    let volume = state.pods[pod].volume;
    let node = match state.volumes[volume].node {
        Some(node) => Some(node).filter(|node| state.troubles.reaches_api(Some(*node))),
        None => state.freest_node(),
    };
    if let Some(node) = node {
        tracing::info!(
            "{NAME}-{} is on node {node}, with volume {volume}",
            state.pods[pod].ordinal
        );
        (state.pods[pod].node, state.volumes[volume].node) = (Some(node), Some(node));
    }
}

fn is_gone(state: &mut State, pod: usize) -> bool {
    let one = &state.pods[pod];
    let Some(deleted_at) = one.deleted_at else { return false };
    let is_connected = state.troubles.reaches_api(one.node);
    let grace = if one.listed { GRACE } else { SHORTEST_GRACE };
    if is_connected && !one.forgotten && state.now - deleted_at > grace {
        state.end_container(pod);
    }
    let one = &state.pods[pod];
    one.container.is_none() && (is_connected || !one.listed || one.node.is_none())
}

fn may_start(state: &State, pod: usize) -> bool {
    let one = &state.pods[pod];
    // The agent's lock on the volume does this.
    let is_locked =
        state.pods.iter().any(|other| other.volume == one.volume && other.container.is_some());
    let has_config = one.remembered.0.is_some() || state.troubles.reaches_api(one.node);
    let is_on = one.node.is_some_and(|node| !state.troubles.is_off(node));
    is_on && has_config && !is_locked && one.deleted_at.is_none() && state.now >= one.due
}

fn start<P: Simulated>(sim: &Arc<Sim>, state: &mut State, pod: usize) {
    let (id, switch) = (state.new_id(), Arc::new(Switch::default()));
    let one = &mut state.pods[pod];
    if state.troubles.reaches_api(one.node) {
        one.remembered.0.clone_from(&state.api.config);
    }
    let Some(config) = one.remembered.0.clone() else { return };
    one.container = Some(Container {
        id,
        switch: switch.clone(),
        agent: None,
        told_to_leave: false,
        server: None,
        last_words: None,
        exits: watch::Sender::new(()),
    });
    let options = Options {
        database: NAME.into(),
        ordinal: one.ordinal,
        series: String::new(),
        volumes_of: NAME.into(),
        tls: Default::default(),
        memory: None,
        snapshot: None,
        namespace: String::new(),
        pod_uid: one.uid.to_string(),
        claim_uid: one.volume.to_string(),
        address: one.address(),
    };
    let span =
        tracing::info_span!(parent: None, "pod", message = format!("{NAME}-{}", one.ordinal));
    let port = Port { sim: sim.clone(), container: id };
    let container = async move {
        tracing::info!("its agent starts");
        let run = async {
            let environment = port.environment(P::server(port.clone()));
            let agent = Agent::<P>::new(options, config, environment).await?;
            let shared = agent.clone();
            port.peek(|state, pod| state.pods[pod].container.as_mut()?.agent.replace(shared));
            Box::pin(agent.run()).await
        };
        let outcome: Option<Result<()>> = switch.govern(run).await;
        if let Some(Err(error)) = outcome {
            tracing::info!("its agent exits: {error:#}");
        }
        port.peek(State::end_container);
    };
    tokio::task::spawn_local(container.instrument(span));
}
