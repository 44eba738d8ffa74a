//! Knocking at a peer whose heartbeat is late, or at the own server when its answer is.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::failover::{Answer, SILENT_AGENT};

use super::{Agent, World};
use crate::peers;

pub async fn while_late(agent: &Agent, ordinal: Ordinal, address: IpAddr) {
    tokio::join!(knock(agent, ordinal, address), check_own_link(agent, ordinal));
}

pub async fn at_own_server(agent: &Agent) -> Infallible {
    let hear = |answer| {
        if answer == Answer::Server {
            agent.update(|world| world.own.watch.greeted_at = Some(world.now));
        }
    };
    loop {
        tokio::time::sleep(agent.read(|world| world.config.failover_after()) / 4).await;
        agent.server.knock(agent.options.address, &hear).await;
    }
}

async fn check_own_link(agent: &Agent, ordinal: Ordinal) {
    let doubts = |world: &World| {
        world.peers.get(&ordinal).is_some_and(|peer| peer.contact.doubts_own_link())
    };
    loop {
        agent.until(|world| doubts(world).then_some(())).await;
        match agent.store.read().await {
            Ok(_) => {
                agent.update(|world| world.note_contact(ordinal, |one, _| one.note_own_link()))
            }
            Err(_) => tokio::time::sleep(agent.read(|world| world.config.failover_after())).await,
        }
    }
}

async fn knock(agent: &Agent, ordinal: Ordinal, address: IpAddr) {
    let hear = |answer| {
        agent.update(|world| world.note_contact(ordinal, |one, now| one.note_answer(answer, now)))
    };
    // Each is a new connection, since the kernel repeats a lost SYN only after a second.
    let mut knocks = FuturesUnordered::new();
    loop {
        let (pause, patience) =
            agent.note(|world| (until_late(world, ordinal), world.config.failover_after()));
        if pause.is_zero() {
            agent.update(|world| world.note_contact(ordinal, |contact, _| contact.note_knock()));
            knocks.push(tokio::time::timeout(patience, agent.server.knock(address, &hear)));
        }
        let listen = async {
            while knocks.next().await.is_some() {}
            std::future::pending::<()>().await
        };
        let pause = if pause.is_zero() { agent.read(pace) } else { pause };
        let _ = tokio::time::timeout(pause, listen).await;
    }
}

/// Zero while the peer's heartbeat is late, and it could still matter why.
fn until_late(world: &World, ordinal: Ordinal) -> Duration {
    let late = peers::interval(world) * 5 / 4;
    let contact = world.peers.get(&ordinal).map(|peer| peer.contact).filter(|one| !one.refuses);
    let silence = contact.map(|contact| world.now - contact.heard_at);
    let matters = |silence: &Duration| *silence < world.config.failover_after() * SILENT_AGENT;
    late.saturating_sub(silence.filter(matters).unwrap_or_default())
}

fn pace(world: &World) -> Duration {
    world.config.unreachable_after().unwrap_or(world.config.failover_after()) / 7
}
