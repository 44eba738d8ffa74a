//! Taking the backups that the config assigns to this agent.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use holdfast_api::backup::Stored;
use holdfast_api::instance::{BackupOutcome, BackupTask};
use holdfast_repo::Description;
use tokio::task::JoinHandle;

use crate::{Agent, repository};

/// A backup runs once, and its outcome is reported for as long as its task is listed.
pub async fn run(agent: &Arc<Agent>) {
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

async fn take_and_report(agent: Arc<Agent>, task: BackupTask) {
    let outcome = match take(&agent, &task).await {
        Ok(stored) => BackupOutcome::Completed(stored),
        Err(error) => BackupOutcome::Failed(format!("{error:#}")),
    };
    tracing::info!(backup = task.id, "{outcome:?}");
    agent.update(|world| world.progress.backups.insert(task.id, outcome));
}

async fn take(agent: &Agent, task: &BackupTask) -> Result<Stored> {
    let (kind, record) = agent.read(|world| (world.config.kind, world.record().cloned()));
    let lineage = record.context("the database has no data")?.lineage;
    let options = &agent.options;
    let path = holdfast_repo::backup_path(
        &options.namespace,
        &kind.to_string(),
        &options.database,
        &lineage,
        &task.id,
    );

    let repository = repository::open_with_api(agent, &task.repository).await?;
    let mut writer = repository.begin_backup(&path).await?;
    let description = agent.server.back_up(&mut writer).await?;
    let manifest =
        writer.finish(Description { image: task.image.resolved.clone(), ..description }).await?;
    Ok(Stored {
        path,
        data_bytes: manifest.data_bytes,
        stored_bytes: manifest.stored_bytes,
        position: holdfast_engine::engine(kind).format_offset(manifest.description.log_end),
        version: manifest.description.version,
        image: task.image.clone(),
    })
}
