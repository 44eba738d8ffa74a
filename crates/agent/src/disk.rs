//! Measuring the volume, and finding out what fills it.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::protocol::{Disk, Pressure};
use holdfast_engine::Server;
use holdfast_plan::storage;

use crate::Agent;
use crate::protocol::Protocol;
use crate::upkeep::repeat;

const PATIENCE: Duration = Duration::from_secs(2);

pub async fn run<P: Protocol>(agent: &Agent<P>) {
    repeat(agent, async || measure(agent).await).await;
}

async fn measure<P: Protocol>(agent: &Agent<P>) -> Result<()> {
    let room = agent.storage.room().await?;
    let (capacity, used) = (room.capacity, room.capacity.saturating_sub(room.free));
    agent.measures.lock().volume = Some((capacity, used));

    let last = agent.read(|world| world.progress.disk.clone());
    let quota = P::quota(agent);
    let needed = used.max(quota.and_then(|quota| quota.volume_filled).unwrap_or(0));
    let pressure = match storage::is_pressed(last.as_ref(), capacity, needed) {
        false => quota
            .filter(|quota| storage::fills_quota(last.as_ref(), quota.data, quota.in_force))
            .map(|_| Pressure::QuotaInForce),
        true if needed > used => Some(Pressure::Quota),
        true => Some(match tokio::time::timeout(PATIENCE, agent.server.log_holder()).await {
            Ok(Ok(holder)) => storage::cause(capacity, holder),
            // The full disk may have stopped the server.
            _ => last.as_ref().and_then(|last| last.pressure.clone()).unwrap_or(Pressure::Data),
        }),
    };
    let disk = Disk { capacity, needed, pressure };
    if last.is_none_or(|last| storage::is_news(&last, &disk)) {
        agent.update(|world| world.progress.disk = Some(disk));
    }
    Ok(())
}
