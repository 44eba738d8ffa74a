//! Watching the local server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use holdfast_plan::failover::Role;
use holdfast_plan::founding::Volume;

use super::{Agent, World, knock};
use crate::peers;

/// A new session costs the server a process, so only every so many probes opens one.
const PROBES_PER_SESSION: u64 = 4;
/// A probe is given up after this, or `failover.after` if longer: only its own session may be stuck.
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn watch_server(agent: &Arc<Agent>) {
    let mut answered = true;
    for count in 1u64.. {
        let active =
            |world: &World| matches!(world.own.role, Role::Leading(_) | Role::Following(_));
        let (term, leading) = agent
            .until(|world| active(world).then(|| (world.own.watch.term, world.lead().is_some())))
            .await;
        let role_changed = || agent.until(|world| (world.own.watch.term != term).then_some(()));

        agent.note(|world| world.own.watch.server_unanswered.observe(true, world.now));
        let afresh = leading && (!answered || count % PROBES_PER_SESSION == 0);
        let patience = agent.read(|world| world.config.failover_after().max(PATIENCE));
        let answer = tokio::select! {
            biased;
            () = role_changed() => continue,
            answer = tokio::time::timeout(patience, agent.server.vitals(afresh)) => answer,
            never = knock::at_own_server(agent), if leading => match never {},
        };
        // A restart mends no disk, and would add a crash recovery to its stall.
        let hangs = agent.note(|world| {
            let is_servers_silence = answer.is_err() && !world.disk_stalls();
            world.own.watch.note_silence(is_servers_silence)
        });
        if hangs {
            tracing::warn!("the server hangs, and is started again");
            tokio::select! {
                () = role_changed() => {}
                () = agent.server.kill() => {}
            }
            continue;
        }
        let answer = answer.with_context(|| format!("no answer in {patience:?}")).flatten();
        if let Some(error) = answer.as_ref().err().filter(|_| leading && answered) {
            tracing::warn!("the server fails its probe: {error:#}");
        }
        let consistent = agent.update(|world| {
            answered = answer.map(|vitals| world.note_vitals(vitals)).is_ok();
            world.own.watch.server_unanswered.observe(!answered, world.now);
            world.own.watch.lacks_log = !answered && !leading && agent.server.lacks_log();
            answered && matches!(world.volume.content, Volume::Copied(_))
        });
        if consistent {
            let saved = agent.save(|volume| {
                if matches!(volume.content, Volume::Copied(_)) {
                    volume.content = Volume::Whole;
                }
            });
            if let Err(error) = saved.await {
                tracing::warn!("{error:#}");
            }
        }
        let (pause, was_chase_on) = agent.read(|world| (pause(world), world.is_chase_on()));
        agent
            .until_or(pause, |world| {
                (world.own.watch.term, world.is_chase_on()) != (term, was_chase_on)
            })
            .await;
    }
}

/// Shorter while a role is new or about to end, since the next steps wait for what the probe finds.
fn pause(world: &World) -> Duration {
    let usual = peers::interval(world).min(world.role_age() / 8 + Duration::from_millis(20));
    if world.is_chase_on() { usual.min(Duration::from_millis(50)) } else { usual }
}
