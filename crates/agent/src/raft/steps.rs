//! Doing what the planner decided.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::protocol::Restart;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::founding::Volume;
use holdfast_plan::raft::detection::Damage;
use holdfast_plan::raft::{Sealed, Step};

use super::{Agent, World, probe, recovery};
use crate::driver::{LONGEST_PAUSE, back_off, race};
use crate::environment::Change;
use crate::{archive, bootstrap, record_map};

/// For the Service to stop leading to a pod that is being deleted: kube-proxy applies one change a second.
const DRAIN: Duration = Duration::from_millis(1500);
/// The kubelet needs two probes to see that a pod is not ready.
const PROBES: Duration = Duration::from_secs(2);
/// The server tells its clients to go elsewhere at once, and then waits for watches that never end.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);
const PROMOTION_PAUSE: Duration = Duration::from_millis(300);

pub async fn attempt(agent: &Arc<Agent>, step: &Step) -> Result<()> {
    let (fence, bootstrap) = agent.read(|world| (world.fence(), world.config.bootstrap.clone()));
    let is_overtaken = |world: &World| match step {
        Step::Bootstrap => world.leaving || world.config.bootstrap != bootstrap,
        Step::Refound | Step::Defragment => world.leaving || world.fence().1 != fence.1,
        _ => false,
    };
    let outcome = race(agent, describe(step), is_overtaken, perform(agent, step)).await;
    // The next step must not be planned from what the server said before this one.
    if agent.read(|world| world.status().is_some() || world.own.defragmenting) {
        probe::look(agent).await;
    }
    agent.update(|world| world.own.defragmenting = false);
    outcome
}

fn describe(step: &Step) -> &'static str {
    match step {
        Step::Rest | Step::Wait(_) => "waiting",
        Step::Write(_) | Step::Republish(_) | Step::DropRequest => "writing the record",
        Step::Bootstrap => "creating the cluster",
        Step::Wipe | Step::SetAside => "emptying the volume",
        Step::Sit(_) => "joining as a learner",
        Step::Start(_) => "starting",
        Step::Stop | Step::Exit => "stopping",
        Step::Kill => "killing a server that hangs",
        Step::Defragment => "defragmenting",
        Step::Seal(_) => "reading how far its data is",
        Step::Refound => "making a new cluster",
        Step::Admit(_) => "admitting a learner",
        Step::Promote(_) => "promoting a learner",
        Step::Remove(_) => "removing a member",
        Step::HandOver(..) => "handing over",
        Step::Compact(_) => "compacting",
        Step::GiveTurn(_) => "arranging a defragmentation",
        Step::Disarm => "lifting the alarm",
    }
}

async fn perform(agent: &Arc<Agent>, step: &Step) -> Result<()> {
    let server = &agent.server;
    match step {
        Step::Rest | Step::Wait(_) => {}
        Step::Write(next) => record_map::write_record(agent, next).await?,
        Step::Republish(next) => record_map::republish(agent, next).await?,
        Step::DropRequest => record_map::change(agent, Change::DropRequest).await?,
        Step::Bootstrap => bootstrap::run(agent).await?,
        Step::Wipe => {
            hear_leader(agent).await?;
            wipe(agent).await?;
        }
        Step::SetAside => {
            hear_leader(agent).await?;
            server.dissolve().await?;
            server.set_aside()?;
            wipe(agent).await?;
        }
        // A member can get its data only from the leader.
        Step::Sit(_) if agent.read(|world| world.volume.snapshot.is_some()) => {
            bootstrap::begin(agent, false).await?
        }
        Step::Sit(seat) => {
            agent
                .save(|volume| {
                    (volume.seat, volume.content) = (Some(*seat), Volume::Copied(seat.founded))
                })
                .await?;
        }
        Step::Start(members) => start(agent, members).await?,
        Step::Stop => stop(agent, SHUTDOWN_PATIENCE).await,
        Step::Kill => stop(agent, Duration::ZERO).await,
        Step::Defragment => defragment(agent).await?,
        Step::Seal(epoch) => {
            stop(agent, SHUTDOWN_PATIENCE).await;
            let revision = server
                .stored_revision()
                .await
                .inspect_err(|error| tracing::info!("{error:#}"))
                .ok();
            agent.update(|world| {
                let revision = revision.filter(|_| !world.own.damage.outvoted);
                world.own.sealed = Some(Sealed { epoch: *epoch, revision });
            });
        }
        Step::Refound => recovery::refound(agent).await?,
        Step::Admit(ordinal) => server.admit(*ordinal).await.context("cannot admit a learner")?,
        Step::Promote(id) => {
            if let Err(error) = server.promote(*id).await {
                tracing::info!("not yet: {error:#}");
                tokio::time::sleep(PROMOTION_PAUSE).await;
            }
        }
        Step::Remove(id) => server.remove(*id).await.context("cannot remove a member")?,
        Step::HandOver(id, cause) => {
            agent.update(|world| world.own.handed_over = Some((*cause, world.now)));
            server.hand_over(*id).await.context("cannot hand over")?;
        }
        Step::Compact(revision) => {
            let urgent =
                agent.read(|world| world.status().is_some_and(|status| status.has_no_space()));
            server.compact(*revision, urgent).await.context("cannot compact")?;
            agent.update(|world| world.own.run.duties.compacted = *revision);
        }
        Step::GiveTurn(turn) => agent.update(|world| world.own.run.duties.turn = *turn),
        Step::Disarm => server.disarm().await.context("cannot lift the alarm")?,
        Step::Exit => {
            let drained = async {
                if agent.read(|world| world.status().is_some() && world.config.peers.len() > 1) {
                    tokio::time::sleep(DRAIN).await;
                }
            };
            tokio::join!(drained, archive::flushed(agent));
            stop(agent, SHUTDOWN_PATIENCE).await;
        }
    }
    Ok(())
}

async fn start(agent: &Agent, members: &[Ordinal]) -> Result<()> {
    back_off(
        agent,
        agent.read(|world| world.failed_starts.max(world.own.damage.crashes)),
        LONGEST_PAUSE,
    )
    .await;
    agent.server.start(members).await?;
    agent.update(|world| {
        (world.own.run.since, world.own.run.quota) = (Some(world.now), agent.server.quota());
        (world.progress.restart, world.progress.error) = (Restart::NotNeeded, None);
    });
    Ok(())
}

async fn stop(agent: &Agent, patience: Duration) {
    agent.update(World::end_run);
    agent.server.stop(patience).await;
}

/// Before a whole volume's data is given up.
async fn hear_leader(agent: &Agent) -> Result<()> {
    if agent.read(|world| world.content() != Volume::Whole || world.record().is_none()) {
        return Ok(());
    }
    let leader = || agent.read(|world| world.with_view(|view| view.backed_leader()));
    let gone = "the leader has gone, so this volume is kept";
    agent.hear_from(leader().context(gone)?).await?;
    leader().map(drop).context(gone)
}

async fn wipe(agent: &Arc<Agent>) -> Result<()> {
    let forget = |world: &mut World| {
        world.end_run();
        world.own.damage = Damage::default();
    };
    agent.wipe(forget).await
}

/// The server answers nobody meanwhile, so it leaves the Service first.
async fn defragment(agent: &Agent) -> Result<()> {
    let (has_stand_ins, revision) = agent.update(|world| {
        world.own.defragmenting = true;
        (world.config.peers.len() > 1, world.status().map_or(0, |status| status.revision()))
    });
    if has_stand_ins {
        tokio::time::sleep(PROBES + DRAIN).await;
    }
    let outcome = agent.server.defragment().await;
    agent.update(|world| world.own.defragmented = Some((world.now, revision)));
    outcome.context("cannot defragment")
}
