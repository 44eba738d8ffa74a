//! Heartbeats between agents.

use std::io;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use holdfast_agent::environment::{Connection, Link};
use holdfast_agent::{Agent, Heartbeat, Protocol};

use super::Port;
use crate::state::State;
use crate::troubles::Traffic;

pub struct Peers<P>(Port, PhantomData<fn() -> P>);

impl<P> Peers<P> {
    pub fn new(port: Port) -> Self {
        Peers(port, PhantomData)
    }
}

impl<P: Protocol> Link<P::Beat> for Peers<P> {
    fn connect(&self, address: IpAddr, _: Duration) -> Result<Box<dyn Connection<P::Beat>>> {
        Ok(Box::new(Peer(Peers::<P>::new(self.0.clone()), address)))
    }
}

struct Peer<P>(Peers<P>, IpAddr);

#[async_trait]
impl<P: Protocol> Connection<P::Beat> for Peer<P> {
    async fn ask(&self, seen: u64) -> Result<(u64, Heartbeat<P::Beat>)> {
        let Peer(Peers(port, _), address) = self;
        // Only the answer's way counts, so that a block can make one of two deaf to the other.
        let container = |state: &mut State, me| {
            let peer = state.pods.iter().position(|pod| pod.address() == *address)?;
            let container = state.pods[peer].container.as_ref();
            let answers = container.is_none() || state.agent_is_awake(peer);
            (answers && state.agent_is_awake(me) && state.passes(peer, me, Traffic::Heartbeats))
                .then(|| container.and_then(|one| Some((one.id, one.agent.clone()?))))
        };
        let (id, agent) =
            port.until(container).await.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused))?;
        let agent = agent.downcast::<Agent<P>>().ok().context("it speaks another protocol")?;
        let answer = agent.answer(seen).await;
        let sender = port.until(container).await;
        ensure!(sender.is_some_and(|(sender, _)| sender == id), "connection reset");
        port.sim.sleep(1..8).await;
        Ok(answer)
    }
}
