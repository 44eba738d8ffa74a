//! Filling a replica's empty volume: from the snapshot that it was made from, or else by a clone.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::protocol::Bootstrap;
use holdfast_engine::Upstream;
use holdfast_plan::founding::Volume;

use super::Agent;
use crate::bootstrap;

pub async fn run(agent: &Arc<Agent>, upstream: Upstream) -> Result<()> {
    let shared = agent.read(|world| world.config.shared_bootstrap.clone());
    let shared = shared.filter(|shared| bootstrap::holds_snapshot(agent, shared));
    bootstrap::begin(agent, shared.is_some()).await?;
    match shared {
        Some(bootstrap) => replay(agent, bootstrap, upstream)
            .await
            .context("cannot start from the snapshot, so the volume is cloned afresh")?,
        None => agent.server.clone_primary(upstream).await?,
    }
    agent.save(|volume| volume.content = Volume::Copied(upstream.epoch)).await
}

/// Repeats the primary's restore, up to exactly where that ended.
async fn replay(agent: &Agent, bootstrap: Bootstrap, upstream: Upstream) -> Result<()> {
    let Bootstrap::Restore { repository, query, .. } = bootstrap else {
        anyhow::bail!("nothing was restored")
    };
    let origin =
        agent.read(|world| world.record().map(|record| record.origin.clone())).unwrap_or_default();
    let engine = holdfast_engine::engine(query.database.kind);
    let end = match origin.position.as_deref().and_then(|text| engine.parse_position(text)) {
        Some(Goal::Position(end)) => end,
        _ => anyhow::bail!("the record does not say where the restore ended"),
    };
    let goal = if query.goal == Goal::EndOfBackup { query.goal } else { Goal::EndOfLog };
    let mut recovery = bootstrap::plan(
        bootstrap::open(agent, repository.as_deref()).await?,
        &Query { goal, ..*query },
    )
    .await?;
    holdfast_engine::lay_out(&*agent.server, &mut recovery).await?;
    recovery.plan.stop_at(end);
    let own = recovery.origin(engine.format_offset(recovery.plan.end));
    ensure!(
        (&own.backup_id, &own.position, own.epoch)
            == (&origin.backup_id, &origin.position, origin.epoch),
        "it would be {own}, and the primary is {origin}"
    );
    let reached = agent.server.join_from_snapshot(&recovery, upstream).await?;
    ensure!(reached == end, "its log ends at {}", engine.format_offset(reached));
    tracing::info!(backup = own.backup_id, "started from the snapshot");
    Ok(())
}
