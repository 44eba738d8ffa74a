//! A restore drill, in a pod and on a volume of its own. It has no way to the API server, and
//! only reads the repository.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use holdfast_api::backup::{DrillTask, Proof};
use holdfast_api::names::path;
use holdfast_api::repository::Location;

use holdfast_engine::{Home, Settings, files};
use holdfast_net::Authority;
use holdfast_repo::Repository;
use holdfast_repo::store::Patience;
use parking_lot::Mutex;

use crate::{errands, init, repository, seed};

/// Call it on the process's main thread.
pub fn run(location: Option<Location>, namespace: String, task: DrillTask) -> Result<()> {
    init::run_and_reap(async move || {
        errands::answer(drill(location.as_ref(), &namespace, task).await)
    })
}

/// For the snapshot of a plain claim, whose content Holdfast does not know.
pub fn read_volume() -> Result<()> {
    let started = Instant::now();
    errands::answer(files::read_all(Path::new(path::VOLUME)).map(|closed| Proof {
        position: String::new(),
        restore_millis: 0,
        check_millis: started.elapsed().as_millis() as u64,
        caveat: (closed > 0).then(|| format!("it had no right to read {closed} files and folders")),
    }))
}

async fn drill(location: Option<&Location>, namespace: &str, task: DrillTask) -> Result<Proof> {
    let DrillTask { query, parameters } = task;
    let (started, engine) = (Instant::now(), holdfast_engine::engine(query.database.kind));
    let open = |location| repository::open_with_mounts(location, namespace, Patience::Long);
    let repository = location.map_or(Ok(Repository::empty()), open)?;
    let mut recovery = seed::plan(repository, &query).await?;
    let server = engine.server(Home {
        volume: path::VOLUME.into(),
        run: path::RUN.into(),
        keys: Mutex::new(Authority::generate()?.issue_as(engine.certified_user(), &[])?.into()),
        memory: None,
        version: query.database.kind.series(&recovery.manifest.description.version),
        site: None,
    })?;
    let volume_bytes = files::room(Path::new(path::VOLUME))?.capacity;
    server.configure(&Settings { volume_bytes, ..Settings::default() }).await?;

    let is_logical = recovery.manifest.is_logical();
    if !is_logical {
        holdfast_engine::lay_out(&*server, &mut recovery).await?;
    }
    server
        .prepare_drill(
            parameters.into_iter().map(|(name, value)| (name, value.to_string())).collect(),
        )
        .await?;
    let end = match is_logical {
        true => seed::load(&*server, &recovery).await.context("cannot load it")?,
        false => server.recover(&recovery).await.context("cannot replay the log")?,
    };
    let restored = started.elapsed();

    const DAMAGED: &str = "it restores, but its data fails a check";
    server.check_data().await.context(DAMAGED)?;
    let caveat = server.check_content().await.context(DAMAGED)?;
    Ok(Proof {
        position: engine.format_offset(end.offset),
        restore_millis: restored.as_millis() as u64,
        check_millis: (started.elapsed() - restored).as_millis() as u64,
        caveat,
    })
}
