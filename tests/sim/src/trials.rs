//! One fault in calm times, where it is known how long writes may be away, and whether the primary may change.

use std::time::Duration;

use holdfast_api::protocol::record::{Cause, Request};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::Engine;
use crate::faults::Fault;
use crate::state::{Sim, State};
use crate::troubles::Trouble;

/// Longer than any outage that is allowed, and shorter than an agent may be silent.
const LENGTH: Duration = Duration::from_secs(12);
const LOOK: Duration = Duration::from_millis(50);
/// Less than `failover.after`.
const NOTICING: Duration = Duration::from_millis(1300);
const HANDOVER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
enum Trial {
    AgentPaused,
    /// Every replica's node is cut off for a moment.
    Blip,
    NodeLost,
    ContainerEnded,
    /// A switchover while this many replicas apply nothing.
    Switchover(usize),
}

/// The database must be well.
pub async fn run(sim: &Sim) {
    let Some((trial, epoch)) = begin(&mut sim.lock()) else { return };
    if let Trial::Switchover(_) = trial {
        // By then the statement is committed.
        tokio::time::sleep(4 * LOOK).await;
        sim.lock().request(Request { epoch, cause: Cause::Requested, to: None });
    }
    let (mut noticed_after, mut closed_for) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..LENGTH.div_duration_f32(LOOK) as u32 {
        tokio::time::sleep(LOOK).await;
        let state = sim.lock();
        let record = state.api.record_map.record.as_ref();
        if record.is_some_and(|record| record.epoch == epoch && record.election.is_none()) {
            noticed_after += LOOK;
        }
        if !state.pods.iter().any(|pod| pod.server().is_some_and(|one| one.open_epoch().is_some()))
        {
            closed_for += LOOK;
        }
    }
    let passes = match trial {
        Trial::AgentPaused | Trial::Blip => noticed_after == LENGTH,
        Trial::NodeLost | Trial::ContainerEnded => noticed_after <= NOTICING,
        Trial::Switchover(_) => closed_for <= HANDOVER,
    };
    if !passes {
        let why = format!(
            "{trial:?}: the epoch lasted {noticed_after:?}, and writes were away for {closed_for:?}"
        );
        sim.lock().judge.fail(why);
    }
}

fn begin(state: &mut State) -> Option<(Trial, u64)> {
    let record = state.api.record_map.record.clone().filter(|_| state.engine != Engine::Etcd)?;
    let primary = state.listed_pod(record.primary.ordinal)?;
    let node = state.pods[primary].node.filter(|node| state.pods_on(*node) == 1)?;
    let replicas = state.pods.iter().filter(|pod| pod.ordinal != record.primary.ordinal);
    let replicas = Vec::from_iter(replicas.filter_map(|pod| Some(pod.server()?.id)));
    let held = state.random.random_range(1..=replicas.len().max(1));
    let trials = [
        Trial::AgentPaused,
        Trial::Blip,
        Trial::NodeLost,
        Trial::ContainerEnded,
        Trial::Switchover(held),
    ];
    let trial = *trials.choose(&mut state.random).filter(|_| !replicas.is_empty())?;
    tracing::info!("TRIAL {trial:?}");
    match trial {
        Trial::AgentPaused => state.inflict_for(Fault::PauseAgent, primary, LENGTH),
        Trial::Blip => {
            let others = Vec::from_iter(
                state.pods.iter().flat_map(|pod| pod.node).filter(|other| *other != node),
            );
            others.into_iter().for_each(|other| state.begin(Trouble::Cut(other), NOTICING));
        }
        Trial::ContainerEnded => state.end_container(primary),
        Trial::NodeLost => {
            state.begin(Trouble::Off(node), LENGTH);
            state.power_off(node);
        }
        Trial::Switchover(held) => {
            replicas[..held].iter().for_each(|id| state.begin(Trouble::ReplayHeld(*id), LENGTH));
            // The statement that they will be busy with.
            state.append(primary, record.epoch, None);
        }
    }
    Some((trial, record.epoch))
}
