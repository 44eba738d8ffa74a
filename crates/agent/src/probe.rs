//! Watching the disk, and keeping time.

use holdfast_engine::Server;
use holdfast_plan::timers::AwakeClock;

use crate::protocol::Protocol;
use crate::{Agent, peers};

pub async fn run<P: Protocol>(agent: &Agent<P>) {
    let tick = async {
        loop {
            tokio::select! {
                () = tokio::time::sleep(AwakeClock::LONGEST_TICK / 2) => {}
                () = agent.server.exited() => {}
            }
            agent.update(|_| {});
        }
    };
    tokio::join!(tick, watch_disk(agent));
}

async fn watch_disk<P: Protocol>(agent: &Agent<P>) {
    loop {
        agent.note(|world| world.disk_unanswered.observe(true, world.now));
        let failed = agent.storage.has_failed().await;
        agent.update(|world| {
            world.disk_unanswered.observe(false, world.now);
            world.disk_failed = failed;
        });
        tokio::time::sleep(agent.read(peers::interval)).await;
    }
}
