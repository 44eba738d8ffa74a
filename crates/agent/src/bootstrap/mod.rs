//! Creating a database's first data, empty, from a repository or from a snapshot.

pub mod search;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::Query;
use holdfast_api::database::{Origin, OriginKind, Progress};
use holdfast_api::protocol::Bootstrap;
use holdfast_api::protocol::record::{Epoch, Position, Record};
use holdfast_engine::{Recovered, Server};
use holdfast_plan::founding::{Volume, first_record};
use holdfast_repo::{Recovery, Repository};
use tokio::time::Instant;

use crate::protocol::Protocol;
use crate::world::World;
use crate::{Agent, repository};

pub async fn run<P: Protocol>(agent: &Arc<Agent<P>>) -> Result<()> {
    let config = agent.read(|world| world.config.clone());
    agent.update(|world| world.progress.lacks_snapshot = false);
    let (epoch, origin) = match &config.bootstrap {
        None => bail!("there is nothing to create the database from"),
        Some(Bootstrap::Empty) => {
            begin(agent, false).await?;
            (agent.server.initialize().await?, Origin::default())
        }
        Some(bootstrap @ Bootstrap::Restore { repository, query, check }) => {
            let lacks_snapshot =
                bootstrap.snapshot().is_some() && !holds_snapshot(agent, bootstrap);
            agent.update(|world| world.progress.lacks_snapshot = lacks_snapshot);
            if lacks_snapshot {
                // The operator makes the volume anew. Until then, status keeps why the last try failed.
                agent.update(|world| {
                    world.progress.doing = "waiting for a new volume from the snapshot".into()
                });
                return std::future::pending().await;
            }
            let work = async {
                let repository = open(agent, repository.as_deref()).await?;
                if let Some(file) = &query.file {
                    return import(agent, &repository, file, *check).await;
                }
                let recovery = plan(repository, query).await?;
                begin(agent, recovery.from_snapshot).await?;
                restore(agent, recovery, *check).await
            };
            work.await.with_context(|| format!("cannot restore {}", query.database))?
        }
    };
    found(agent, epoch, origin).await
}

async fn import<P: Protocol>(
    agent: &Arc<Agent<P>>,
    repository: &Repository,
    file: &str,
    check: bool,
) -> Result<(Epoch, Origin)> {
    begin(agent, false).await?;
    let end = agent.server.import(repository.store(), file).await?;
    if check {
        agent.server.check_data().await.context("the restored data is damaged")?;
    }
    let (source, position) = (Some(file.into()), Some(end.offset.to_string()));
    Ok((end.epoch, Origin { kind: OriginKind::Restored, source, position, ..Origin::default() }))
}

/// Mirrors the first record, for the data that is now on the volume.
pub async fn found<P: Protocol>(agent: &Arc<Agent<P>>, epoch: Epoch, origin: Origin) -> Result<()> {
    let (me, mode, major) = agent.read(|world| (world.me(), world.config.mode, world.major));
    let lineage = crate::id_from(agent.random());
    let mut record = Record { major, ..first_record(me, epoch, mode, lineage, origin) };
    let founded = agent.save(|volume| {
        P::found(&mut record, volume);
        (volume.content, volume.record) = (Volume::Whole, Some(record.clone()));
    });
    founded.await?;
    agent.update(|world| {
        world.learn(&record);
        (world.progress.bootstrap_failed, world.progress.error) = (false, None);
    });
    Ok(())
}

pub fn holds_snapshot<P: Protocol>(agent: &Agent<P>, bootstrap: &Bootstrap) -> bool {
    let held = agent.read(|world| world.volume.snapshot.clone());
    bootstrap.snapshot().is_some_and(|source| held.as_ref() == Some(&source.id))
}

/// Marks an empty volume as being filled, and unless that `keeps` a snapshot's files, removes them.
pub async fn begin<P: Protocol>(agent: &Arc<Agent<P>>, keeps: bool) -> Result<()> {
    agent.save(|volume| (volume.content, volume.snapshot) = (Volume::Torn, None)).await?;
    if keeps { Ok(()) } else { agent.storage.remove_data().await }
}

pub async fn open<P: Protocol>(
    agent: &Agent<P>,
    location: Option<&Location>,
) -> Result<Repository> {
    match location {
        Some(location) => repository::open_with_api(agent, location).await,
        None => Ok(Repository::empty()),
    }
}

/// What it returns cannot write to the repository.
pub async fn plan(repository: Repository, query: &Query) -> Result<Recovery> {
    let planned = holdfast_engine::plan(&repository.read_only(), query).await?;
    planned.map_err(|refusal| {
        anyhow!(refusal.why().unwrap_or("the repository no longer holds it".into()))
    })
}

pub async fn restore<P: Protocol>(
    agent: &Agent<P>,
    mut recovery: Recovery,
    check: bool,
) -> Result<(Epoch, Origin)> {
    let engine = holdfast_engine::engine(recovery.source().kind);
    let (meter, source) = (recovery.meter.clone(), recovery.source().clone());
    let note = |world: &mut World<P>, percent: Option<u8>| {
        let step = if meter.is_replay() { "replaying the log of" } else { "restoring" };
        let step = format!("{step} {source}");
        world.progress.measured = percent.map(|percent| Progress { step, percent });
    };
    let work = async {
        let Recovered { end, paused } = match recovery.manifest.is_logical() {
            true => load(&*agent.server, &recovery).await?.into(),
            false => {
                holdfast_engine::lay_out(&*agent.server, &mut recovery).await?;
                let started = Instant::now();
                let recovered = agent.server.recover(&recovery).await?;
                tracing::info!(millis = started.elapsed().as_millis() as u64, "replayed the log");
                recovered
            }
        };
        if check {
            agent.server.check_data().await.context("the restored data is damaged")?;
        }
        let origin = recovery.origin(engine.format_offset(end.offset));
        Ok((end.epoch, Origin { message: paused, ..origin }))
    };
    agent.metered(&meter, note, work).await
}

/// Returns the epoch of the new log, and where the source's was.
pub async fn load(server: &(impl Server + ?Sized), recovery: &Recovery) -> Result<Position> {
    Ok(Position { epoch: server.load(recovery).await?, offset: recovery.plan.end })
}
