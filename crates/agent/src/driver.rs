//! The agent's main loop: mirror the record, ask the planner, do the step.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::protocol::record::Record;
use holdfast_engine::Server;
use holdfast_plan::founding::Stored;
use tokio::time::Instant;

use crate::Agent;
use crate::protocol::{Protocol, StepKind};
use crate::world::World;

pub const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A restore that keeps failing should not keep the store busy.
const LONGEST_PAUSE_OF_BOOTSTRAP: Duration = Duration::from_secs(30);

pub async fn run<P: Protocol>(agent: &Arc<Agent<P>>) -> Result<()> {
    // The server must have its settings, and the API server its chance to name a newer record.
    let configured = |world: &World<P>| !world.progress.configured.is_empty();
    agent.until(|world| (configured(world) || world.leaving).then_some(())).await;
    agent.until_or(Duration::from_secs(2), |world| world.stored != Stored::Unreachable).await;

    let mut failures = 0;
    loop {
        if agent.read(P::is_deposed) {
            agent.server.kill().await;
        }
        let (step_kind, result) = match agent.read(|world| world.unmirrored().cloned()) {
            Some(record) => (StepKind::Work, mirror(agent, record).await),
            None => match agent.read(P::next_step) {
                step if step == P::EXIT => return P::attempt(agent, &step).await,
                step if matches!(P::step_kind(&step), StepKind::Rest | StepKind::Wait) => {
                    failures = 0;
                    agent.update(|world| world.progress.error = None);
                    agent.until(|world| has_moved_on(world, &step).then_some(())).await;
                    continue;
                }
                step => (P::step_kind(&step), P::attempt(agent, &step).await),
            },
        };
        let Err(error) = result else { continue };
        tracing::warn!("{error:#}");
        // A volume that takes no write must not hold up the pod's deletion.
        if agent.read(|world| world.leaving) && failures > 2 {
            return P::attempt(agent, &P::EXIT).await;
        }
        failures += 1;
        agent.update(|world| {
            world.progress.bootstrap_failed |= step_kind == StepKind::Bootstrap;
            world.progress.error = Some(format!("{error:#}"));
        });
        back_off(
            agent,
            failures,
            if step_kind == StepKind::Bootstrap {
                LONGEST_PAUSE_OF_BOOTSTRAP
            } else {
                LONGEST_PAUSE
            },
        )
        .await;
    }
}

/// A stalled disk holds this up for ever, and must not keep a deposed primary serving.
async fn mirror<P: Protocol>(agent: &Arc<Agent<P>>, record: Record) -> Result<()> {
    let fence = async {
        agent.until(|world| P::is_deposed(world).then_some(())).await;
        agent.server.kill().await;
        std::future::pending().await
    };
    tokio::select! { saved = agent.save(|volume| volume.record = Some(record)) => saved, never = fence => never }
}

pub fn has_moved_on<P: Protocol>(world: &World<P>, step: &P::Step) -> bool {
    world.unmirrored().is_some() || P::next_step(world) != *step
}

/// Does `work`, which is known as `doing`, unless it is overtaken first.
pub async fn race<P: Protocol>(
    agent: &Agent<P>,
    doing: &str,
    is_overtaken: impl Fn(&World<P>) -> bool,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let started = Instant::now();
    let fence = agent.update(|world| {
        world.progress.doing = doing.into();
        world.fence()
    });
    tokio::select! {
        biased;
        () = agent.until(|world| is_overtaken(world).then_some(())) => tracing::info!(step = doing, "overtaken"),
        result = work => {
            result?;
            tracing::info!(step = doing, epoch = fence.1.unwrap_or(fence.0), millis = started.elapsed().as_millis() as u64, "done");
        }
    }
    Ok(())
}

pub async fn back_off<P: Protocol>(agent: &Agent<P>, failures: u32, longest: Duration) {
    if failures > 0 {
        let before =
            agent.read(|world| (world.fence(), world.leaving, world.config.bootstrap.clone()));
        let pause = (Duration::from_millis(50) * 2u32.pow(failures.min(10))).min(longest);
        agent
            .until_or(pause, |world| {
                (world.fence(), world.leaving) != (before.0, before.1)
                    || world.config.bootstrap != before.2
            })
            .await;
    }
}
