//! The agent's main loop: mirror the record, ask the planner, do the step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_plan::failover::{Role, Step, Stored};

use crate::world::World;
use crate::{Agent, steps};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A restore that keeps failing should not keep the store busy.
const LONGEST_PAUSE_OF_SEED: Duration = Duration::from_secs(30);

pub async fn run(agent: &Arc<Agent>) -> Result<()> {
    // The server must have its settings, and the API server its chance to name a newer record.
    let configured = |world: &World| !world.progress.configured.is_empty();
    agent.until(|world| (configured(world) || world.leaving).then_some(())).await;
    agent.until_or(Duration::from_secs(2), |world| world.stored != Stored::Unreachable).await;

    let mut failures = 0;
    loop {
        // Before the mirror, which a failed disk would hold up for ever.
        if agent.read(World::is_deposed) {
            agent.server.kill().await;
        }
        let (step, result) = match agent.read(|world| world.unmirrored().cloned()) {
            Some(record) => (Step::Rest, agent.save(|volume| volume.record = Some(record)).await),
            None => {
                let step = agent.read(World::next_step);
                if matches!(step, Step::Rest | Step::Wait(_)) {
                    failures = 0;
                    agent.update(|world| world.progress.error = None);
                    agent.until(|world| has_moved_on(world, &step).then_some(())).await;
                    continue;
                }
                let result = attempt(agent, &step).await;
                (step, result)
            }
        };
        match result {
            result if step == Step::Exit => return result,
            Ok(()) => {}
            // A volume that takes no write must not hold up the pod's deletion.
            Err(error) if agent.read(|world| world.leaving) && failures > 2 => {
                tracing::warn!("{error:#}");
                return steps::perform(agent, &Step::Exit).await;
            }
            Err(error) => {
                tracing::warn!("{error:#}");
                failures += 1;
                agent.update(|world| {
                    world.progress.seed_failed |= step == Step::Seed;
                    world.progress.error = Some(format!("{error:#}"));
                });
                back_off(
                    agent,
                    failures,
                    if step == Step::Seed { LONGEST_PAUSE_OF_SEED } else { LONGEST_PAUSE },
                )
                .await;
            }
        }
    }
}

fn has_moved_on(world: &World, step: &Step) -> bool {
    world.unmirrored().is_some() || world.next_step() != *step
}

/// Does a step, unless events overtake it.
async fn attempt(agent: &Arc<Agent>, step: &Step) -> Result<()> {
    let started = Instant::now();
    let doing = steps::describe(step);
    let (fence, seed) = agent.update(|world| {
        world.progress.doing = doing.into();
        (world.fence(), world.config.seed.clone())
    });
    let is_overtaken = |world: &World| match step {
        Step::Confirm => has_moved_on(world, step),
        Step::Seed => world.leaving || world.config.seed != seed,
        Step::Clone | Step::Rewind | Step::Follow | Step::Promote | Step::Resume => {
            world.leaving || world.fence() != fence
        }
        Step::Require(_) | Step::Open | Step::Retire => world.fence() != fence,
        _ => false,
    };
    let work = async {
        if matches!(step, Step::Follow | Step::Promote | Step::Resume) {
            back_off(agent, agent.read(|world| world.failed_starts), LONGEST_PAUSE).await;
        }
        steps::perform(agent, step).await
    };
    tokio::select! {
        biased;
        () = agent.until(|world| is_overtaken(world).then_some(())) => tracing::info!(step = doing, "overtaken"),
        result = work => {
            result?;
            tracing::info!(step = doing, epoch = fence.1.unwrap_or(fence.0), millis = started.elapsed().as_millis() as u64, "done");
        }
    }
    // Sealing and wiping come between the attempts at a step that keeps failing.
    if agent.read(|world| matches!(world.role, Role::Leading(_) | Role::Following(_))) {
        agent.update(|world| world.progress.error = None);
    }
    Ok(())
}

async fn back_off(agent: &Agent, failures: u32, longest: Duration) {
    if failures > 0 {
        let before = agent.read(|world| (world.fence(), world.leaving, world.config.seed.clone()));
        let pause = (Duration::from_millis(50) * 2u32.pow(failures.min(10))).min(longest);
        agent
            .until_or(pause, |world| {
                (world.fence(), world.leaving) != (before.0, before.1)
                    || world.config.seed != before.2
            })
            .await;
    }
}
