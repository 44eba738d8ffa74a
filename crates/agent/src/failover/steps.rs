//! Doing what the planner decided.

use std::sync::Arc;
use std::time::Duration;

use crate::driver::{LONGEST_PAUSE, back_off, has_moved_on, race};
use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::Restart;
use holdfast_api::protocol::record::{Cause, Position, Record};
use holdfast_engine::{LogLost, Upstream};
use holdfast_plan::failover::{Lead, Role, Step};
use holdfast_plan::founding::Volume;

use super::handover::{self, SHUTDOWN_PATIENCE};
use super::{Agent, World, poolers, standby};
use crate::environment::Change;
use crate::{archive, bootstrap, record_map};

/// After the API server was away, kube-proxy and the controller of EndpointSlices may take this long
/// to come back to it. When clients reach a new primary is then not known here.
const PROXY_RECONNECTION: Duration = Duration::from_secs(120);

pub async fn attempt(agent: &Arc<Agent>, step: &Step) -> Result<()> {
    let (fence, bootstrap) = agent.read(|world| (world.fence(), world.config.bootstrap.clone()));
    let course = agent.read(standby::course);
    let is_overtaken = |world: &World| match step {
        Step::Confirm => has_moved_on(world, step),
        Step::Bootstrap => world.leaving || world.config.bootstrap != bootstrap,
        Step::StandBy => {
            world.leaving || world.newest.is_some() || standby::course(world) != course
        }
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
        perform(agent, step).await
    };
    race(agent, describe(step), is_overtaken, work).await?;
    // Sealing and wiping come between the attempts at a step that keeps failing.
    if agent.read(|world| matches!(world.own.role, Role::Leading(_) | Role::Following(_))) {
        agent.update(|world| world.progress.error = None);
    }
    Ok(())
}

fn describe(step: &Step) -> &'static str {
    match step {
        Step::Rest | Step::Wait(_) => "waiting",
        Step::Write(_) | Step::Republish(_) | Step::DropRequest => "writing the record",
        Step::Bootstrap => "creating the database",
        Step::StandBy => "starting as a standby",
        Step::Join => "joining the promoted database",
        Step::Wipe => "emptying the volume",
        Step::Clone => "cloning the primary",
        Step::Rewind => "rewinding to the primary's log",
        Step::Follow => "starting as a replica",
        Step::Seal(_) => "sealing its log",
        Step::Close => "closing to readers",
        Step::Promote => "becoming the primary",
        Step::Resume => "starting as the primary",
        Step::Require(_) => "changing the voters",
        Step::Confirm => "waiting for a replica to acknowledge a commit",
        Step::Open => "letting clients in",
        Step::Route => "routing the write Service",
        Step::Retire => "handing over",
        Step::Exit => "stopping",
    }
}

async fn perform(agent: &Arc<Agent>, step: &Step) -> Result<()> {
    let server = &agent.server;
    let record = || agent.read(|world| world.record().cloned()).context("there is no record");
    match step {
        Step::Rest | Step::Wait(_) => {}
        Step::Write(next) => {
            if next.quorum().acks >= record()?.quorum().acks || is_mode_current(agent).await? {
                record_map::write_record(agent, next).await?;
            }
        }
        Step::Republish(next) => record_map::republish(agent, next).await?,
        Step::DropRequest => record_map::change(agent, Change::DropRequest).await?,
        Step::Bootstrap => bootstrap::run(agent).await?,
        Step::StandBy => standby::run(agent).await?,
        Step::Join => standby::join(agent).await?,
        Step::Wipe => {
            hear_primary(agent).await?;
            wipe(agent).await?;
        }
        Step::Clone => super::copy::run(agent, agent.read(upstream)?).await?,
        Step::Rewind => rewind(agent).await?,
        Step::Follow => {
            let upstream = agent.read(upstream)?;
            let forks = agent.read(|world| world.primary_lead().map(|lead| lead.forks.clone()));
            let (forks, is_open) =
                (forks.context("the primary is silent")?, !agent.read(World::may_get_writers));
            start(agent, server.follow(upstream, &forks, is_open)).await?;
            agent.update(|world| {
                world.take_role(Role::Following(upstream.epoch));
                (world.own.upstream, world.own.turns_readers_away) = (Some(upstream), !is_open);
            });
        }
        Step::Seal(epoch) => {
            agent.update(|world| world.take_role(Role::Stopped));
            let sealed = server.seal().await;
            agent.update(|world| {
                world.own.failed_seals =
                    if sealed.is_ok() { 0 } else { world.own.failed_seals + 1 };
                // A server that must run to be sealed may be refusing its parameters.
                world.failed_starts += u32::from(sealed.is_err() && !server.is_running());
            });
            let end = sealed.context("cannot find the end of the log")?;
            agent.update(|world| {
                world.own.sealed_at = end;
                world.take_role(Role::Sealed { epoch: *epoch, end });
            });
        }
        Step::Close => {
            agent.update(|world| world.take_role(Role::Stopped));
            server.kill().await;
        }
        Step::Promote => {
            let (record, end) = (record()?, agent.read(|world| world.own.sealed_at));
            let forks = start(agent, server.promote(record.epoch, end, record.quorum())).await?;
            agent.update(|world| (world.own.promoted, world.progress.error) = (true, None));
            // The slots and the note on the volume are both due before a replica connects.
            tokio::try_join!(retain_log(agent), agent.save(|volume| volume.led = record.epoch))?;
            lead(agent, &record, forks);
        }
        Step::Resume => {
            let record = record()?;
            let forks = start(agent, server.resume(record.epoch, record.quorum())).await?;
            retain_log(agent).await?;
            agent.update(|world| world.progress.restart = Restart::NotNeeded);
            lead(agent, &record, forks);
        }
        Step::Require(quorum) => {
            agent.update(|world| {
                world.edit_lead(|lead| (lead.requires, lead.confirmed) = (None, false))
            });
            server.require(quorum).await?;
            agent.update(|world| world.edit_lead(|lead| lead.requires = Some(quorum.clone())));
        }
        Step::Confirm => {
            server.confirm().await?;
            agent.update(|world| world.edit_lead(|lead| lead.confirmed = true));
        }
        Step::Open => {
            server.open().await?;
            agent.update(|world| world.edit_lead(|lead| lead.open = true));
        }
        Step::Route => route(agent, &record()?).await?,
        Step::Retire => handover::retire(agent, record()?.epoch).await?,
        Step::Exit => {
            poolers::drain(agent).await;
            archive::flushed(agent).await;
            server.stop(SHUTDOWN_PATIENCE).await;
            handover::linger(agent).await;
        }
    }
    Ok(())
}

/// A watch can be dead for a minute, and commits must not wait for less than the spec now demands.
async fn is_mode_current(agent: &Agent) -> Result<bool> {
    let planned_for = agent.read(|world| world.config.mode);
    let config = agent.store.read_config().await?;
    let is_current = config.mode == planned_for;
    if !is_current {
        agent.update(|world| world.config = config);
    }
    Ok(is_current)
}

fn upstream(world: &World) -> Result<Upstream> {
    world.upstream().context("the primary has reported no address")
}

/// Runs a step that unseals the log and starts the server, and counts its failures.
async fn start<T>(agent: &Arc<Agent>, step: impl Future<Output = Result<T>>) -> Result<T> {
    agent.update(|world| {
        // A restart in place is no reason for the replicas to take over.
        if !matches!(world.own.role, Role::Retired(_)) {
            world.take_role(Role::Stopped);
        }
    });
    let started = step.await;
    if let Err(error) = &started {
        agent.update(|world| {
            world.failed_starts += 1;
            world.take_role(Role::Stopped);
        });
        if error.is::<LogLost>() {
            agent.save(|volume| volume.content = Volume::Torn).await?;
        }
    }
    started
}

fn lead(agent: &Agent, record: &Record, forks: Vec<Position>) {
    let requires = Some(record.quorum().clone());
    let lead = Lead { epoch: record.epoch, forks, requires, confirmed: false, open: false };
    agent.update(|world| world.take_role(Role::Leading(lead)));
}

pub async fn retain_log(agent: &Agent) -> Result<()> {
    let mut replicas = agent.read(|world| world.config.peers.clone());
    replicas.retain(|ordinal| *ordinal != agent.options.ordinal);
    agent.server.retain_log_for(&replicas).await
}

/// Before a whole volume's log is given up.
async fn hear_primary(agent: &Agent) -> Result<()> {
    let primary =
        |world: &World| Some(world.record().filter(|_| world.content() == Volume::Whole)?.primary);
    let Some(primary) = agent.read(primary) else { return Ok(()) };
    agent.hear_from(primary.ordinal).await?;
    ensure!(
        agent.read(|world| world.primary_lead().is_some()),
        "the primary has stopped, so this volume is kept"
    );
    Ok(())
}

pub async fn wipe(agent: &Arc<Agent>) -> Result<()> {
    let stopping = |world: &mut World| {
        (world.own.sealed_at, world.own.failed_seals) = (Position::default(), 0);
        world.take_role(Role::Stopped);
    };
    agent.wipe(stopping).await
}

async fn rewind(agent: &Arc<Agent>) -> Result<()> {
    let (upstream, end) = (agent.read(upstream)?, agent.read(|world| world.own.sealed_at));
    let fork = agent.read(|world| {
        world.primary_lead()?.forks.iter().copied().rfind(|fork| fork.epoch <= end.epoch)
    });
    agent.server.prepare_rewind(upstream, fork, end).await?;
    hear_primary(agent).await?;
    agent.save(|volume| volume.content = Volume::Torn).await?;
    agent.update(|world| {
        world.own.sealed_at = Position::default();
        world.take_role(Role::Stopped);
    });
    agent
        .server
        .rewind(upstream, fork)
        .await
        .context("cannot rewind, so the volume is cloned afresh")?;
    agent.save(|volume| volume.content = Volume::Copied(upstream.epoch)).await
}

async fn route(agent: &Agent, record: &Record) -> Result<()> {
    super::route::take(agent, record).await?;
    let proxies_follow = agent.store.last_missed().is_none_or(|age| age > PROXY_RECONNECTION);
    agent.update(|world| {
        let Some(succession) = record.succession else { return };
        // These faults had lasted `failover.after` by the time that the primary told of them.
        let timed = matches!(
            succession.cause,
            Cause::ServerHung | Cause::DiskFailed | Cause::StreamStalled
        );
        let untold = if timed { world.config.failover_after() } else { Duration::ZERO };
        if world.own.outage.is_none_or(|(epoch, _)| epoch != record.epoch) {
            let since = world.own.primary_well_at.filter(|_| proxies_follow);
            world.own.outage = Some((record.epoch, since.map(|since| world.now - since + untold)));
        }
    });
    Ok(())
}
