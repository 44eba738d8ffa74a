//! A planned change of primary: waiting for the successor, and ending the writes.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Epoch, Member, Record};
use holdfast_plan::failover::ranking::Chase;
use holdfast_plan::failover::{Role, Step};
use holdfast_plan::timers::Stopwatch;
use holdfast_plan::wait::Wait;

use super::{Agent, World, poolers};

pub const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(50);
/// For so long, a primary whose pod is being deleted serves on for a successor that is behind. With a
/// checkpoint and a shutdown, it is less than the pod's grace period.
const LEAVING_PATIENCE: Duration = Duration::from_secs(180);
/// The same under Async, where a kill loses writes, and a grace period can be cut short.
const LEAVING_PATIENCE_UNDER_ASYNC: Duration = Duration::from_secs(5);
/// A successor that the last checkpoint has set back gets so long, before the handover starts over.
const SETBACK_PATIENCE: Duration = Duration::from_secs(5);
/// After this, killing the primary and failing over is the quicker way to a new one.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(5);
/// kube-proxy applies one change a second, and a pod's deletion is one. A primary that serves on
/// for that long does not have its successor's route wait behind it.
const PROXY_PACE: Duration = Duration::from_secs(1);

/// A primary's wish to make way.
#[derive(Default)]
pub struct Handover {
    /// The count of the server's answers when it arose.
    probes: u64,
    leaving: Stopwatch,
    chase: Chase,
}

impl World {
    pub(super) fn note_handover(&mut self) {
        let epoch = self.lead().map(|lead| lead.epoch);
        let is_asked = self.record_map.request.is_some_and(|request| {
            Some(request.epoch) == epoch && request.to != Some(self.ordinal)
        });
        let is_wished = epoch.is_some() && (is_asked || self.leaving || self.missorts());
        let probes = self.own.watch.probes;
        let earlier = self.own.handover.take();
        if !is_wished {
            return;
        }
        let mut handover = earlier.unwrap_or(Handover { probes, ..Handover::default() });
        handover.leaving.observe(self.leaving, self.now);
        // The first answer may be to a question from before the wish.
        if let Some(vitals) =
            self.own.watch.vitals.as_ref().filter(|_| probes > handover.probes + 1)
        {
            let end = vitals.committed.unwrap_or(vitals.flushed);
            for peer in self.heard() {
                let applied = peer.applied.unwrap_or(0);
                handover.chase.observe(peer.beat.own.member, applied, end, self.now);
            }
        }
        self.own.handover = Some(handover);
    }

    /// Whether this instance or its primary is waiting to hand over.
    pub(super) fn is_chase_on(&self) -> bool {
        self.own.handover.is_some()
            || self.primary_heartbeat().is_some_and(|one| one.beat.hands_over)
    }

    pub(super) fn close_replicas(&self) -> Vec<Member> {
        let is_async = self.record().is_some_and(|record| record.quorum().is_async());
        let patience = if is_async { LEAVING_PATIENCE_UNDER_ASYNC } else { LEAVING_PATIENCE };
        match &self.own.handover {
            Some(handover) if handover.leaving.length(self.now) >= patience => self.streaming(),
            Some(handover) => handover.chase.nearly_caught_up(self.now),
            None if matches!(self.own.role, Role::Retired(_)) => {
                self.own.close_at_retirement.clone()
            }
            None => Vec::new(),
        }
    }
}

pub async fn retire(agent: &Agent, epoch: Epoch) -> Result<()> {
    let leaving_for = |world: &World| {
        let handover = world.own.handover.as_ref().filter(|_| world.leaving)?;
        Some(handover.leaving.length(world.now))
    };
    tokio::time::sleep(PROXY_PACE.saturating_sub(agent.read(leaving_for).unwrap_or(PROXY_PACE)))
        .await;
    match tokio::time::timeout(SHUTDOWN_PATIENCE, agent.server.prepare_to_stop()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("{error:#}"),
        Err(_) => tracing::warn!("the checkpoint before the handover takes too long"),
    }
    // The successor may have fallen behind meanwhile, or the wish have been withdrawn.
    let is_behind = |world: &World| matches!(world.next_step(), Step::Wait(Wait::Successor(_)));
    agent.until_or(SETBACK_PATIENCE, |world| !is_behind(world)).await;
    if agent.read(World::next_step) != Step::Retire {
        return Ok(());
    }
    let close = agent.read(World::close_replicas);
    poolers::drain(agent).await;
    let in_place = agent.update(|world| {
        world.own.close_at_retirement = close;
        world.take_role(Role::Retired(epoch));
        !world.leaving
            && world
                .record_map
                .request
                .is_some_and(|request| request.to == Some(agent.options.ordinal))
    });
    match in_place {
        true => agent.server.stop(SHUTDOWN_PATIENCE).await,
        false => agent.server.hand_over(HANDOVER_PATIENCE).await,
    }
    Ok(())
}

/// A pod's end is another change for kube-proxy, so it comes after the successor's route, unless that needs this instance back.
pub async fn linger(agent: &Agent) {
    let is_in_the_way = |world: &World| {
        let is_spare = |record: &Record| {
            world.config.mode != Mode::Strict || record.quorum().voters.len() > record.quorum().acks
        };
        !world.own.close_at_retirement.is_empty()
            && world.is_selected()
            && world.record().is_some_and(is_spare)
    };
    agent.until_or(2 * PROXY_PACE, |world| !is_in_the_way(world)).await;
}
