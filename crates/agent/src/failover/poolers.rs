//! Telling the poolers what this instance serves, and waiting for them to let go before it stops.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::{Json, Router, routing};
use holdfast_api::database::pooler::{Offer, Poll, Serves};
use holdfast_plan::founding::Volume;

use super::{Agent, World};
use crate::{peers, pooler};

/// A transaction that takes longer is cut off.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often a pooler is asked whether it has let go.
const DRAINING_PACE: Duration = Duration::from_millis(10);

pub fn routes() -> Router<Arc<Agent>> {
    Router::new().route(pooler::PATH, routing::post(answer))
}

fn offer(world: &World) -> Offer {
    let serves = match world.lead() {
        _ if world.own.draining => Serves::Nothing,
        Some(lead) if lead.open && !world.is_deposed() => Serves::Writes,
        None if world.serves_reads() && !world.leaving => Serves::Reads,
        _ => Serves::Nothing,
    };
    let record = world.record().filter(|_| world.content() != Volume::Foreign);
    Offer {
        ordinal: world.ordinal,
        epoch: record.map_or(0, |record| record.epoch),
        serves,
        streaming: world.streaming().iter().map(|member| member.ordinal).collect(),
    }
}

async fn answer(State(agent): State<Arc<Agent>>, Json(poll): Json<Poll>) -> Json<Offer> {
    let Poll { pooler, seen, released } = poll;
    let is_draining = agent.update(|world| {
        if released {
            world.own.poolers.remove(&pooler);
        }
        !released && (world.own.draining || world.leaving) && offer(world).serves == Serves::Nothing
    });
    let pause = if is_draining { DRAINING_PACE } else { agent.read(peers::interval) };
    agent.until_or(pause, |world| Some(offer(world)) != seen).await;
    Json(agent.update(|world| {
        let (offer, now, silence) = (offer(world), world.now, world.config.failover_after());
        world.own.poolers.retain(|_, heard_at| now - *heard_at < silence);
        if !released || offer.serves != Serves::Nothing {
            world.own.poolers.insert(pooler, now);
        }
        offer
    }))
}

/// Returns once no pooler that is heard has a transaction here. They hold the next ones until the role changes.
pub async fn drain(agent: &Agent) {
    agent.update(|world| world.own.draining = true);
    let have_let_go = |world: &World| {
        world
            .own
            .poolers
            .values()
            .all(|heard_at| world.now - *heard_at >= world.config.failover_after())
    };
    agent.until_or(PATIENCE, have_let_go).await;
}
