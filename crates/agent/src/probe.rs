//! Watching the local server and its disk, and keeping time.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use holdfast_api::names::path;
use holdfast_engine::files;
use holdfast_plan::failover::{Role, Volume};
use holdfast_plan::timers::AwakeClock;

use crate::world::World;
use crate::{Agent, peers};

/// A new session costs the server a process, so only every so many probes opens one.
const PROBES_PER_SESSION: u64 = 4;

pub async fn run(agent: &Arc<Agent>) {
    let tick = async {
        loop {
            tokio::select! {
                () = tokio::time::sleep(AwakeClock::LONGEST_TICK / 4) => {}
                () = agent.server.exited() => {}
            }
            agent.update(|_| {});
        }
    };
    tokio::join!(tick, watch_server(agent), watch_disk(agent));
}

async fn watch_server(agent: &Arc<Agent>) {
    let mut answered = true;
    for count in 1u64.. {
        let active = |world: &World| matches!(world.role, Role::Leading(_) | Role::Following(_));
        let (term, leading) = agent
            .until(|world| active(world).then(|| (world.watch.term, world.lead().is_some())))
            .await;
        let role_changed = || agent.until(|world| (world.watch.term != term).then_some(()));

        agent.update(|world| world.watch.server_unanswered.observe(true, world.now));
        let answer = tokio::select! {
            biased;
            () = role_changed() => continue,
            answer = agent.server.vitals(leading && (!answered || count % PROBES_PER_SESSION == 0)) => answer,
        };
        let consistent = agent.update(|world| {
            answered = answer.map(|vitals| world.note_vitals(vitals)).is_ok();
            world.watch.server_unanswered.observe(!answered, world.now);
            world.watch.lacks_log = !answered && !leading && agent.server.lacks_log();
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
        agent.until_or(agent.read(pause), |world| world.watch.term != term).await;
    }
}

/// Shorter while a role is new, since the next steps wait for what the probe finds.
fn pause(world: &World) -> Duration {
    peers::interval(world).min(world.role_age() / 8 + Duration::from_millis(20))
}

async fn watch_disk(agent: &Agent) {
    loop {
        agent.update(|world| world.watch.disk_unanswered.observe(true, world.now));
        // Not synced: a busy disk is slow to sync, while a frozen or failed one takes no write at all.
        let failed = files::blocking(|| {
            let file = Path::new(path::VOLUME).join("holdfast.probe");
            let opened = OpenOptions::new().write(true).create(true).truncate(false).open(file);
            // The replicas' disks would be just as full.
            Ok(opened
                .and_then(|mut file| file.write_all(b"\n"))
                .is_err_and(|error| error.kind() != ErrorKind::StorageFull))
        });
        let failed = failed.await.unwrap_or(true);
        agent.update(|world| {
            world.watch.disk_unanswered.observe(false, world.now);
            world.watch.disk_failed = failed;
        });
        tokio::time::sleep(agent.read(peers::interval)).await;
    }
}
