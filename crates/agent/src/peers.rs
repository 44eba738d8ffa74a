//! Heartbeats. Each agent keeps a request open to every peer, which answers as soon as anything
//! changes, and otherwise often enough for silence to mean something.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::Report;
use holdfast_api::protocol::record::{Ordinal, Position, Record};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tracing::Instrument;

use crate::Agent;
use crate::protocol::Protocol;
use crate::world::World;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat<B> {
    pub protocol: u32,
    pub ordinal: Ordinal,
    /// Records spread from peer to peer too, faster than a watch and without one.
    pub record: Option<Record>,
    /// How far the log has been archived, as far as it knows.
    pub archived: Position,
    /// See [`Protocol::applied`]. It is added as a heartbeat is sent, so that a change sends none.
    #[serde(default)]
    pub applied: Option<u64>,
    pub beat: B,
}

/// How often a peer is heard from, and how often the server is probed.
pub fn interval<P: Protocol>(world: &World<P>) -> Duration {
    let often = (world.config.failover_after() / 8).min(Duration::from_millis(500));
    world.config.unreachable_after().map_or(often, |patience| often.min(patience * 2 / 5))
}

impl<P: Protocol> Agent<P> {
    /// The heartbeat and its sequence number, once that differs from `seen` or it is time for one.
    pub async fn answer(&self, seen: u64) -> (u64, Heartbeat<P::Beat>) {
        let mut heartbeats = self.heartbeat.subscribe();
        let news = async { heartbeats.wait_for(|(sequence, _)| *sequence != seen).await.map(drop) };
        let _ = tokio::time::timeout(self.read(interval), news).await;
        let (sequence, heartbeat) = self.heartbeat.borrow().clone();
        (sequence, Heartbeat { applied: self.read(P::applied), ..heartbeat })
    }
}

/// One task for each instance, at its address.
#[derive(Default)]
pub struct Listeners(BTreeMap<(Ordinal, IpAddr), JoinHandle<()>>);

impl Drop for Listeners {
    fn drop(&mut self) {
        self.0.values().for_each(JoinHandle::abort);
    }
}

impl Listeners {
    /// `sorted` are instances.
    pub fn are(&self, sorted: &[(Ordinal, IpAddr)]) -> bool {
        self.0.keys().eq(sorted)
    }

    pub fn keep<F>(&mut self, wanted: Vec<(Ordinal, IpAddr)>, listen: impl Fn(Ordinal, IpAddr) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0.extract_if(.., |peer, _| !wanted.contains(peer)).for_each(|(_, task)| task.abort());
        for (ordinal, address) in wanted {
            self.0
                .entry((ordinal, address))
                .or_insert_with(|| tokio::spawn(listen(ordinal, address).in_current_span()));
        }
    }
}

/// Keeps one task listening to each peer, at the address that it last reported.
pub async fn listen<P: Protocol>(agent: &Arc<Agent<P>>) {
    let mut tasks = Listeners::default();
    loop {
        let changed = agent.until(|world| {
            let mut wanted = Vec::new();
            for &ordinal in world.config.peers.iter().filter(|one| **one != agent.options.ordinal) {
                match world.record_map.reports.get(&ordinal) {
                    // No Service leads to it any more, so however well it is, it counts as silent.
                    Some(report) if world.config.departed.contains(&report.pod_uid) => {}
                    Some(Report { address: Some(address), .. }) => wanted.push((ordinal, *address)),
                    // A record that was deleted takes the addresses with it, while the peers stay where they are.
                    _ => wanted.extend(tasks.0.keys().filter(|peer| peer.0 == ordinal)),
                }
            }
            wanted.sort_unstable();
            (!tasks.are(&wanted)).then_some(wanted)
        });
        let wanted = changed.await;
        tasks.keep(wanted, |ordinal, address| listen_to(agent.clone(), ordinal, address));
    }
}

async fn listen_to<P: Protocol>(agent: Arc<Agent<P>>, ordinal: Ordinal, address: IpAddr) {
    let mut was_heard = false;
    let listen = async {
        loop {
            let Err(error) = converse(&agent, ordinal, address, &mut was_heard).await;
            let cause = error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind);
            if cause == Some(io::ErrorKind::ConnectionRefused) {
                agent.update(|world| {
                    world.note_contact(ordinal, |contact, _| contact.refuses = true)
                });
            }
            match std::mem::take(&mut was_heard) {
                true => tracing::info!(peer = ordinal, "lost a peer: {error:#}"),
                false => tokio::time::sleep(agent.read(interval) / 2).await,
            }
        }
    };
    tokio::join!(listen, P::knock(&agent, ordinal, address));
}

async fn converse<P: Protocol>(
    agent: &Agent<P>,
    ordinal: Ordinal,
    address: IpAddr,
    was_heard: &mut bool,
) -> Result<std::convert::Infallible> {
    let patience = || agent.read(|world| world.config.failover_after());
    let (connection, mut seen) = (agent.link.connect(address, patience() / 2)?, 0);
    loop {
        let answer = tokio::time::timeout(patience(), connection.ask(seen)).await;
        let (sequence, heartbeat) = answer.context("it does not answer")??;
        ensure!(heartbeat.ordinal == ordinal, "another instance has its address now");
        agent.update(|world| world.note_heartbeat(heartbeat));
        (seen, *was_heard) = (sequence, true);
    }
}
