//! Keeping up with the stored record, and changing it.

use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::Record;
use holdfast_plan::founding::Stored;

use crate::Agent;
use crate::environment::{Change, Swap};
use crate::protocol::{Protocol, StepKind};
use crate::world::World;

const POLL: Duration = Duration::from_millis(500);

/// Keeps the world's config and record current.
pub async fn observe<P: Protocol>(agent: &Agent<P>) {
    let new_config = |config| agent.update(|world| world.config = config);
    let new_record_map = |record_map| absorb(agent, record_map, None);
    // A watch says nothing of its own death, so an agent in any doubt asks.
    let in_doubt = |world: &World<P>| {
        world.stored != Stored::Current
            || world.saw_older
            || world.record_map.record != world.newest
            || world.heard().count() + 1 < world.config.peers.len()
            || P::step_kind(&P::next_step(world)) == StepKind::Wait
    };
    let poll = async {
        loop {
            refresh(agent).await;
            tokio::time::sleep(POLL).await;
            agent.until(|world| in_doubt(world).then_some(())).await;
        }
    };
    tokio::join!(agent.store.watch(&new_config, &new_record_map), poll);
}

async fn refresh<P: Protocol>(agent: &Agent<P>) {
    let known = agent.note(|world| {
        world.saw_older = false;
        generation(world)
    });
    match agent.store.read().await {
        Ok(record_map) => absorb(agent, record_map, Some(known)),
        Err(_) => agent.update(|world| world.stored = Stored::Unreachable),
    }
}

fn generation<P: Protocol>(world: &World<P>) -> u64 {
    world.newest.as_ref().map_or(0, |record| record.generation)
}

/// Takes in the record's ConfigMap. A watch may lag, so only a direct read that was begun when
/// `known` was already the newest generation can show that the API server has lost the record.
fn absorb<P: Protocol>(agent: &Agent<P>, record_map: RecordMap, known: Option<u64>) {
    let record_map = record_map.without_expired_request((agent.wall_clock)());
    let stored: u64 =
        record_map.generation.as_ref().and_then(|text| text.parse().ok()).unwrap_or(0);
    agent.update(|world| {
        let missing = record_map.record.is_none();
        world.stored = match known {
            _ if record_map.unreadable.is_some() && stored > generation(world) => {
                Stored::Unreachable
            }
            Some(known) if known == generation(world) && (missing || stored < known) => {
                Stored::Lost { founder: record_map.founder }
            }
            _ if !missing && stored >= generation(world) => Stored::Current,
            _ if missing => {
                world.record_map.record = None;
                world.record_map.reports = record_map.reports;
                return;
            }
            _ => {
                world.saw_older = true;
                return;
            }
        };
        world.record_map = record_map;
        if let Some(record) = world.record_map.record.clone() {
            world.learn(&record);
        }
    });
}

/// Replaces the mirrored record, if the API server still has that.
pub async fn write_record<P: Protocol>(agent: &Agent<P>, next: &Record) -> Result<()> {
    let replaced = agent.read(|world| world.record().cloned()).context("there is no record")?;
    swap_record(agent, &replaced.generation.to_string(), next, next.epoch != replaced.epoch).await
}

/// Puts a record back on an API server that has lost it, or has an older one.
pub async fn republish<P: Protocol>(agent: &Agent<P>, next: &Record) -> Result<()> {
    let stored = agent.read(|world| world.record_map.generation.clone());
    let stored = stored.context("waiting for the operator to create the record's ConfigMap")?;
    swap_record(agent, &stored, next, true).await
}

/// Writes `record` if the stored generation is still `replacing`.
pub async fn swap_record<P: Protocol>(
    agent: &Agent<P>,
    replacing: &str,
    record: &Record,
    drops_request: bool,
) -> Result<()> {
    swap(agent, Swap { replacing, record, drops_request, provided: None }).await
}

pub async fn swap<P: Protocol>(agent: &Agent<P>, swap: Swap<'_>) -> Result<()> {
    let before = agent.read(generation);
    let result = change(agent, Change::Record(swap)).await;
    if result.is_err() {
        refresh(agent).await;
    }
    // Losing the race to another member is no failure: the record has moved on either way.
    if agent.read(generation) > before { Ok(()) } else { result }
}

pub async fn change<P: Protocol>(agent: &Agent<P>, change: Change<'_>) -> Result<()> {
    absorb(agent, agent.store.write(change).await?, None);
    Ok(())
}
