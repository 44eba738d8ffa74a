//! What one run of an agent has around it.

mod api;
mod link;
mod storage;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use holdfast_agent::Protocol;
use holdfast_agent::environment::Environment;
use jiff::Timestamp;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::state::{Sim, State};
pub use api::Api;

/// How often a call that waits looks again.
const LOOK: Duration = Duration::from_millis(25);

/// One container's way to the simulation. It stands in for everything that the agent calls.
#[derive(Clone)]
pub struct Port {
    pub sim: Arc<Sim>,
    pub container: u64,
}

impl Port {
    pub fn environment<P: Protocol>(&self, server: Arc<P::Server>) -> Environment<P> {
        let (port, sim) = (Arc::new(self.clone()), self.sim.clone());
        Environment {
            store: port.clone(),
            router: port.clone(),
            link: Arc::new(link::Peers::<P>::new(self.clone())),
            storage: port,
            server,
            wall_clock: Box::new(move || Timestamp::UNIX_EPOCH + sim.lock().now),
            random: StdRng::from_rng(&mut self.sim.lock().random),
        }
    }

    /// `look` is given the place of the pod. `None` once the container has ended.
    pub fn peek<T>(&self, look: impl FnOnce(&mut State, usize) -> T) -> Option<T> {
        let mut state = self.sim.lock();
        let is_mine = |id| id == self.container;
        let pod = (state.pods.iter())
            .position(|pod| pod.container.as_ref().is_some_and(|one| is_mine(one.id)))?;
        Some(look(&mut state, pod))
    }

    /// The same. What is left of a container that has ended gets no further.
    pub async fn with<T>(&self, act: impl FnOnce(&mut State, usize) -> T) -> T {
        match self.peek(act) {
            Some(outcome) => outcome,
            None => std::future::pending().await,
        }
    }

    pub async fn until<T>(&self, mut look: impl FnMut(&mut State, usize) -> Option<T>) -> T {
        loop {
            if let Some(found) = self.with(&mut look).await {
                return found;
            }
            tokio::time::sleep(LOOK).await;
        }
    }

    /// Spends the time of a step, before or after which an ambush may strike.
    pub async fn step(&self, millis: Range<u64>) {
        self.with(State::spring_ambush).await;
        self.sim.sleep(millis).await;
        self.with(State::spring_ambush).await;
        self.with(|_, _| ()).await;
    }

    /// Does `act` once the disk answers.
    pub async fn on_disk<T>(&self, act: impl FnOnce(&mut State, usize) -> T) -> T {
        self.until(|state, pod| (!state.disk_stalls(pod)).then_some(())).await;
        self.with(act).await
    }

    /// Waits for `look` to find something while the server is awake. Fails once that has exited.
    pub async fn ask_server<T>(
        &self,
        mut look: impl FnMut(&mut State, usize) -> Option<Result<T>>,
    ) -> Result<T> {
        let answer = self.until(|state, pod| match state.pods[pod].server() {
            None => Some(Err(anyhow::anyhow!("the server is not running"))),
            Some(_) if state.server_is_awake(pod) => look(state, pod),
            Some(_) => None,
        });
        answer.await
    }
}
