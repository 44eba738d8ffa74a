//! Vouching for the snapshots that the operator has taken of this volume. The server goes on as ever.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use holdfast_api::backup::snapshot::{Extent, Outcome};
use holdfast_api::protocol::record::Position;
use holdfast_engine::Server;
use jiff::Timestamp;

use crate::Agent;
use crate::protocol::Protocol;
use crate::world::World;

/// A database has one backup at a time. Its outcome is reported for as long as its task is listed.
pub async fn run<P: Protocol>(agent: &Arc<Agent<P>>) {
    let own = |world: &World<P>| {
        world.config.snapshot.clone().filter(|task| task.agent == agent.id).map(|task| task.id)
    };
    loop {
        let id = agent.until(own).await;
        let work = async {
            let outcome = vouch(agent, &id)
                .await
                .map_or_else(|error| Outcome::Failed(format!("{error:#}")), Outcome::Vouched);
            tracing::info!(backup = id, "{outcome:?}");
            agent.update(|world| world.progress.snapshot = Some((id.clone(), outcome)));
            std::future::pending().await
        };
        let withdrawn = agent.until(|world| (own(world).as_ref() != Some(&id)).then_some(()));
        tokio::select! { () = withdrawn => {}, never = work => never }
        agent.update(|world| world.progress.snapshot = None);
    }
}

async fn vouch<P: Protocol>(agent: &Agent<P>, id: &str) -> Result<Extent> {
    P::catch_up(agent).await?;
    let standing =
        |world: &World<P>| Some((P::tenure(world)?, world.record()?.archive_lineage().to_owned()));
    let before =
        agent.read(standing).context("the instance is neither the primary nor following it")?;
    let ((_, epoch), lineage) = before.clone();
    let work = async {
        let (log_start, version) = agent.server.prepare_snapshot().await?;
        let room = agent.storage.room().await?;
        agent.update(|world| world.progress.snapshot = Some((id.into(), Outcome::Prepared)));
        agent
            .until(|world| {
                world.config.snapshot.as_ref().is_some_and(|task| task.is_cut).then_some(())
            })
            .await;
        let log_end = agent.server.log_bound().await?;
        P::vouch_for(agent, Position { epoch, offset: log_end }).await?;
        let data_bytes = room.capacity.saturating_sub(room.free);
        Ok(Extent {
            lineage,
            epoch,
            log_start,
            log_end,
            finished_at: Timestamp::now(),
            version,
            data_bytes,
        })
    };
    // The snapshot could then show a log that was cut back, or a volume that was being emptied.
    let disturbed = agent.until(|world| (standing(world).as_ref() != Some(&before)).then_some(()));
    tokio::select! {
        biased;
        () = disturbed => bail!("the server restarted or changed its role during the snapshot"),
        extent = work => extent,
    }
}
