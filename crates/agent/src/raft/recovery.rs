//! Making a new cluster from this volume, or from the archive if that is further.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup::restore::{Address, Goal, Query};
use holdfast_api::database::{Origin, OriginKind};
use holdfast_api::fingerprint;
use holdfast_api::protocol::record::{Cause, Record, Switch};
use holdfast_plan::raft::Seat;
use holdfast_plan::raft::detection::Damage;
use holdfast_repo::Recovery;

use super::Agent;
use crate::{bootstrap, record_map, repository};

/// It can be repeated from any point: the survivor's file stays until the new member is whole.
pub async fn refound(agent: &Arc<Agent>) -> Result<()> {
    let record = agent.read(|world| world.record().cloned()).context("there is no record")?;
    let stored = agent.server.stored_revision().await;
    agent.server.dissolve().await?;
    // An undo wants these very volumes, and has its lineage from the Restore.
    if record.succession.is_some_and(|last| last.cause == Cause::Forced) {
        let lineage =
            format!("{:.12}", fingerprint(format!("{}/{}", record.lineage, record.epoch)));
        let begun = record.switch.clone().filter(|switch| switch.lineage == lineage);
        let parents =
            begun.map_or_else(|| vec![record.archive_lineage().into()], |switch| switch.parents);
        let (origin, unused_archive) =
            from_the_newest(agent, parents.first().cloned(), stored).await?;
        let next = Record {
            switch: Some(Switch { lineage, parents, unused_archive }),
            origin,
            ..record.successor()
        };
        record_map::write_record(agent, &next).await?;
        ensure!(
            agent.read(|world| world.newest.as_ref() == Some(&next)),
            "the record has changed meanwhile"
        );
    } else {
        agent.server.refound().await?;
    }
    agent.save(|volume| volume.seat = Some(Seat::of_founder(record.founded()))).await?;
    agent.update(|world| {
        (world.failed_starts, world.own.damage) = (0, Damage::default());
        (world.progress.bootstrap_failed, world.progress.error) = (false, None);
    });
    Ok(())
}

/// Also returns why the archive could not be used, if so.
async fn from_the_newest(
    agent: &Agent,
    lineage: Option<String>,
    stored: Result<u64>,
) -> Result<(Origin, Option<String>)> {
    let database = Address::new(
        &agent.options.namespace,
        agent.read(|world| world.config.kind),
        &agent.options.database,
    );
    let query = Query { lineage, ..Query::new(database, Goal::EndOfLog) };
    let is_further =
        |recovery: &Recovery| !stored.as_ref().is_ok_and(|revision| *revision >= recovery.plan.end);
    let from_archive = async {
        match archived(agent, &query).await?.filter(is_further) {
            Some(recovery) => bootstrap::restore(agent, recovery, false).await.map(Some),
            None => Ok(None),
        }
    };
    // A store that is down or damaged must not stop a recovery. What it holds stays there.
    let trouble = match from_archive.await {
        Ok(Some((_, origin))) => return agent.server.set_aside().map(|()| (origin, None)),
        other => other.err().map(|error| format!("{error:#}").chars().take(500).collect()),
    };
    agent.server.dissolve().await?;
    let from_volume = async {
        let revision = stored?;
        agent.server.refound().await.map(|()| revision)
    };
    let revision = from_volume.await.with_context(|| {
        format!(
            "the best volume cannot be used, so run `holdfast restore {} --in-place`",
            agent.options.database
        )
    })?;
    let origin = Origin {
        kind: OriginKind::Restored,
        source: Some(query.database.to_string()),
        lineage: query.lineage,
        position: Some(revision.to_string()),
        ..Origin::default()
    };
    Ok((origin, trouble))
}

async fn archived(agent: &Agent, query: &Query) -> Result<Option<Recovery>> {
    match agent.read(|world| world.config.archive.as_ref()?.repository.clone()) {
        Some(location) => {
            bootstrap::plan(repository::open_with_api(agent, &location).await?, query)
                .await
                .map(Some)
        }
        None => Ok(None),
    }
}
