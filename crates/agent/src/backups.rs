//! Taking the backups that the config assigns to this agent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use holdfast_api::backup::Stored;
use holdfast_api::backup::restore::Address;
use holdfast_api::protocol::record::Position;
use holdfast_api::protocol::{BackupOutcome, BackupTask, Build};
use holdfast_engine::Server;
use holdfast_plan::retention::LONGEST_BACKUP;
use holdfast_repo::{BackupWriter, Description, Folder, Manifest, Meter, Repository};
use tokio::task::JoinHandle;

use crate::protocol::Protocol;
use crate::world::World;
use crate::{Agent, repository};

/// How long the report of a failure waits for its parts to be removed. Retention sweeps the rest.
const DISCARD_PATIENCE: Duration = Duration::from_secs(20);

/// A backup runs once, and its outcome is reported for as long as its task is listed.
pub async fn run<P: Protocol>(agent: &Arc<Agent<P>>) {
    let mut started: BTreeMap<String, JoinHandle<()>> = BTreeMap::new();
    loop {
        let changed = agent.until(|world| {
            let own = world.config.backups.iter().filter(|task| task.agent == agent.id);
            let own: BTreeMap<_, _> = own.map(|task| (task.id.clone(), task.clone())).collect();
            (!own.keys().eq(started.keys())).then_some(own)
        });
        let tasks = changed.await;
        started
            .extract_if(.., |id, _| !tasks.contains_key(id))
            .for_each(|(_, running)| running.abort());
        agent.update(|world| world.progress.backups.retain(|id, _| tasks.contains_key(id)));
        for (id, task) in tasks {
            started.entry(id).or_insert_with(|| tokio::spawn(take_and_report(agent.clone(), task)));
        }
    }
}

async fn take_and_report<P: Protocol>(agent: Arc<Agent<P>>, task: BackupTask) {
    let meter = Meter::default();
    let work = async {
        let repository = repository::open_with_api(&agent, &task.repository).await?;
        let folder = begin_lineage(&agent, &repository).await?;
        take(&agent, &repository, &folder, &task, &meter).await
    };
    let note = |world: &mut World<P>, percent: Option<u8>| {
        let running = percent.map(|percent| (task.id.clone(), BackupOutcome::Running(percent)));
        world.progress.backups.extend(running);
    };
    let outcome = match agent.metered(&meter, note, work).await {
        Ok(stored) => {
            tracing::info!(backup = task.id, bytes = stored.stored_bytes, "stored a backup");
            BackupOutcome::Completed(stored)
        }
        Err(error) => {
            tracing::warn!(backup = task.id, "the backup failed: {error:#}");
            BackupOutcome::Failed(format!("{error:#}"))
        }
    };
    agent.update(|world| world.progress.backups.insert(task.id, outcome));
}

/// Returns the folder that this database writes to, once that says where its data came from.
pub async fn begin_lineage<P: Protocol>(
    agent: &Agent<P>,
    repository: &Repository,
) -> Result<Folder> {
    let (kind, record) = agent.read(|world| (world.config.kind, world.record().cloned()));
    let record = record.context("the database has no data")?;
    let (namespace, name) = (agent.options.namespace.clone(), agent.options.database.clone());
    let folder = Folder {
        database: Address { namespace, kind, name },
        lineage: record.archive_lineage().into(),
    };
    let replaced = record.switch.map(|switch| switch.parents).unwrap_or_default();
    repository.begin_lineage(&folder, &record.origin, &replaced).await?;
    Ok(folder)
}

pub async fn take<P: Protocol>(
    agent: &Agent<P>,
    repository: &Repository,
    folder: &Folder,
    task: &BackupTask,
    meter: &Meter,
) -> Result<Stored> {
    let _only_one = agent.backing_up.lock().await;
    let describe = async |writer: &mut BackupWriter| {
        // The archive's own are rare, and read every page so that they find any that has rotted.
        writer.archive = (!task.automatic).then(|| folder.clone());
        // A server that backs up only as the primary sees to both by itself.
        let may_be_replica = folder.database.kind.backs_up_replicas();
        if may_be_replica {
            P::catch_up(agent).await?;
        }
        let taken = match task.logical {
            true => dump(agent, writer).await?,
            false => agent.server.back_up(writer, task.verify).await?,
        };
        if may_be_replica {
            P::vouch_for(agent, Position { epoch: taken.epoch, offset: taken.log_end }).await?;
        }
        Ok(Description {
            image: task.image.resolved.clone(),
            requested_image: task.image.requested.clone(),
            volume_bytes: agent.read(|world| world.config.volume_bytes),
            schedule: task.schedule.clone(),
            automatic: task.automatic,
            ..taken
        })
    };
    store(repository, folder, &task.id, task.max_incrementals, meter, describe).await
}

/// Its locks could hold up the replay of a primary that has become a replica, so it ends with the role.
async fn dump<P: Protocol>(agent: &Agent<P>, writer: &mut BackupWriter) -> Result<Description> {
    let tenure = agent.read(P::tenure);
    tokio::select! {
        dumped = agent.server.dump(writer) => dumped,
        () = agent.until(|world| (P::tenure(world) != tenure).then_some(())) => {
            bail!("the server stopped or changed its role during the backup")
        }
    }
}

/// Stores the backup that `fill` adds the files to and describes, or else nothing. One with damaged
/// pages is stored and fails, since it may still be the best that there is.
pub async fn store(
    repository: &Repository,
    folder: &Folder,
    id: &str,
    max_incrementals: u8,
    meter: &Meter,
    fill: impl AsyncFnOnce(&mut BackupWriter) -> Result<Description>,
) -> Result<Stored> {
    let path = folder.backup(id);
    let mut writer = repository.begin_backup(&path, max_incrementals).await?;
    writer.meter = meter.clone();
    let work = async {
        let description = fill(&mut writer).await?;
        writer.finish(description).await
    };
    let outcome = tokio::time::timeout(LONGEST_BACKUP.unsigned_abs(), work).await.ok();
    let manifest = match outcome
        .with_context(|| format!("it was given up after {LONGEST_BACKUP:#}"))
        .flatten()
    {
        Ok(manifest) => manifest,
        Err(error) => {
            let discarding = tokio::spawn(async {
                if let Err(error) = writer.discard().await {
                    tracing::warn!("cannot remove the parts of a failed backup: {error:#}");
                }
            });
            let _ = tokio::time::timeout(DISCARD_PATIENCE, discarding).await;
            return Err(error);
        }
    };
    if let Some(damage) = &manifest.description.damage {
        bail!("{damage}. It is stored all the same, and restored only by its ID, {id}");
    }
    Ok(describe(folder, id, manifest))
}

pub fn describe(folder: &Folder, id: &str, manifest: Manifest) -> Stored {
    Stored {
        path: folder.backup(id),
        lineage: folder.lineage.clone(),
        data_bytes: manifest.data_bytes,
        stored_bytes: manifest.stored_bytes,
        volume_bytes: manifest.description.volume_bytes,
        parents: manifest.parents,
        position: holdfast_engine::engine(folder.database.kind)
            .format_offset(manifest.description.log_end),
        version: manifest.description.version,
        image: Build {
            requested: manifest.description.requested_image,
            resolved: manifest.description.image,
        },
    }
}
