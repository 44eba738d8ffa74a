//! Asking the local server how it is, what its data hashes to, and when it changes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::protocol::Restart;
use holdfast_plan::founding::Volume;
use holdfast_plan::raft::{Finding, Seat};

use super::state::Answer;
use super::{Agent, World};
use crate::peers;
use crate::upkeep::PERIOD;

const PATIENCE: Duration = Duration::from_secs(5);
const WHILE_STARTING: Duration = Duration::from_millis(50);

pub async fn watch_server(agent: &Arc<Agent>) {
    loop {
        let run = agent.until(|world| world.own.run.since.map(|_| world.own.runs)).await;
        tokio::select! {
            () = agent.until(|world| (world.own.runs != run).then_some(())) => continue,
            () = look(agent) => {}
        }
        // The flags that it has may be what keeps it silent.
        if agent.read(|world| world.own.run.answer.is_none())
            && agent
                .server
                .restart_needed()
                .await
                .is_ok_and(|restart| restart != Restart::NotNeeded)
        {
            agent.update(|world| world.own.run.misconfigured |= world.own.runs == run);
        }
        if is_starved(agent).await && agent.read(|world| world.own.runs == run) {
            tracing::warn!("the leader's data does not come, so this member joins anew");
            agent.update(|world| world.own.damage.starved = true);
        }
        let pause = agent.read(|world| {
            if world.own.run.answer.is_some() { peers::interval(world) } else { WHILE_STARTING }
        });
        tokio::time::sleep(pause).await;
    }
}

/// The leader sends its snapshot with no time limit, perhaps on a connection that it has kept to
/// an earlier pod of this name, whose node is dead. Only the member's removal ends that.
async fn is_starved(agent: &Agent) -> bool {
    let has_waited = |world: &World| {
        let is_newcomer = matches!(world.volume.content, Volume::Copied(_))
            && world.volume.seat.is_some_and(|seat| seat.id.is_some());
        is_newcomer
            && world
                .own
                .run
                .since
                .is_some_and(|since| world.own.damage.is_overdue(world.now - since))
    };
    agent.read(has_waited) && agent.server.is_bare().await.unwrap_or(false)
}

/// Brings the world up to date with the server. One that does not answer shows by its age there.
pub async fn look(agent: &Arc<Agent>) {
    let _ = tokio::time::timeout(PATIENCE, ask(agent)).await;
}

async fn ask(agent: &Arc<Agent>) -> Result<()> {
    let (run, asked_at) = agent.update(|world| (world.own.runs, world.now));
    let status = agent.server.status().await?;
    let members = if status.is_leader() { agent.server.members().await? } else { Vec::new() };
    let is_this_run = |world: &World| world.own.runs == run && world.own.run.since.is_some();
    // A server answers only once it has caught up with its cluster.
    let (id, is_new) = (Some(status.id()), |world: &World| {
        world.volume.seat.is_some_and(|seat| seat.id.is_none())
            || matches!(world.volume.content, Volume::Copied(_))
    });
    if agent.read(|world| is_this_run(world) && is_new(world)) {
        let saved = agent.save(|volume| {
            if let Some(seat) = volume.seat.filter(|seat| seat.id.is_none() || seat.id == id)
                && volume.content != Volume::Torn
            {
                (volume.seat, volume.content) = (Some(Seat { id, ..seat }), Volume::Whole);
            }
        });
        saved.await?;
    }
    agent.update(|world| {
        if is_this_run(world) {
            world.note_answer(Answer { status, members, asked_at, came_at: world.now });
        }
    });
    Ok(())
}

pub async fn answer_audits(agent: &Agent) {
    let mut last = None;
    loop {
        let due = |world: &World| {
            let audit = world.with_view(|view| view.leader()?.1.audit)?;
            let version = world
                .pulse()
                .filter(|_| world.status().is_some_and(|status| status.applied >= audit.index))?
                .version;
            Some((world.own.runs, audit, version)).filter(|due| Some(*due) != last)
        };
        let (run, audit, version) = *last.insert(agent.until(due).await);
        match agent.server.hash(audit.revision).await {
            Ok(hash) => agent.update(|world| {
                if world.own.runs == run {
                    world.own.run.finding = Some(Finding { audit, version, hash });
                }
            }),
            Err(error) => tracing::info!("takes no part in this audit: {error:#}"),
        }
    }
}

/// Any member may be the next leader, which must then know when the unarchived changes were made.
pub async fn stamp_changes(agent: &Agent) {
    let duty = |world: &World| {
        let is_voter = world.own.run.answer.as_ref().is_some_and(|answer| !answer.status.learner);
        (is_voter && world.config.archive.is_some()).then_some(world.own.runs)
    };
    loop {
        let run = agent.until(duty).await;
        let forget = async {
            loop {
                tokio::time::sleep(PERIOD).await;
                agent.server.forget_stamps(agent.read(|world| world.archived.offset));
            }
        };
        tokio::select! {
            () = agent.until(|world| (duty(world) != Some(run)).then_some(())) => {}
            _ = agent.server.stamp_changes() => tokio::time::sleep(PERIOD).await,
            never = forget => never,
        }
    }
}
