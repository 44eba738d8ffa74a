//! A restore drill, in a pod and on a volume of its own. It has no way to the API server, and
//! writes nothing to the repository but its result.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::{DrillTask, Proof};
use holdfast_api::names::path;
use holdfast_api::scalar::Scalar;
use holdfast_engine::{Home, Settings, files};
use holdfast_net::Authority;
use holdfast_repo::store::Patience;
use holdfast_repo::{Recovery, Repository, is_damage};
use parking_lot::Mutex;

use crate::{bootstrap, init, repository, task_pod};

/// The check runs the user's own functions, which may never end. It gets this long, and so many
/// times as long as the restore took.
const LEAST_PATIENCE: Duration = Duration::from_secs(600);
const CHECKS_PER_RESTORE: u32 = 30;

/// Call it on the process's main thread.
pub fn run(location: Option<Location>, namespace: String, task: DrillTask) -> Result<()> {
    init::run_and_reap(async move || {
        task_pod::answer(drill(location.as_ref(), &namespace, task).await)
    })
}

/// For the snapshot of a plain claim, whose content Holdfast does not know.
pub fn read_volume() -> Result<()> {
    let started = Instant::now();
    task_pod::answer(files::read_all(Path::new(path::VOLUME)).map(|closed| Proof {
        position: String::new(),
        restore_millis: 0,
        check_millis: started.elapsed().as_millis() as u64,
        caveat: (closed > 0).then(|| format!("it had no right to read {closed} files and folders")),
    }))
}

async fn drill(location: Option<&Location>, namespace: &str, task: DrillTask) -> Result<Proof> {
    let (DrillTask { query, parameters }, started) = (task, Instant::now());
    let open = |location| repository::open_with_mounts(location, namespace, Patience::Long);
    let repository = location.map_or(Ok(Repository::empty()), open)?;
    let recovery = bootstrap::plan(repository.clone(), &query).await?;
    let takes_note = !recovery.from_snapshot && location.is_some_and(|one| !one.spec.read_only);
    let (folder, base) = (recovery.folder().clone(), recovery.plan.base.clone());
    let mut outcome = restore_and_check(recovery, parameters, started).await;

    if takes_note
        && let Err(error) = repository.note_drill(&folder, &base, outcome.as_ref().err()).await
    {
        let lost = format!("the repository has not taken note of this result: {error:#}");
        match &mut outcome {
            Ok(proof) => proof.caveat = join(proof.caveat.take(), lost),
            Err(_) => outcome = outcome.context(lost),
        }
    }
    outcome
}

fn join(first: Option<String>, second: String) -> Option<String> {
    Some(first.map_or(second.clone(), |first| format!("{first}, and {second}")))
}

async fn restore_and_check(
    mut recovery: Recovery,
    parameters: BTreeMap<String, Scalar>,
    started: Instant,
) -> Result<Proof> {
    let kind = recovery.source().kind;
    let engine = holdfast_engine::engine(kind);
    let server = engine.server(Home {
        volume: path::VOLUME.into(),
        run: path::RUN.into(),
        keys: Mutex::new(Authority::generate()?.issue_as(engine.certified_user(), &[])?.into()),
        memory: None,
        version: kind.series(&recovery.manifest.description.version),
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
        true => bootstrap::load(&*server, &recovery).await.context("cannot load it")?,
        false => server.recover(&recovery).await.context("cannot replay the log")?.end,
    };
    let restored = started.elapsed();

    let check = async {
        server.check_data().await?;
        server.check_content().await
    };
    let patience = LEAST_PATIENCE + CHECKS_PER_RESTORE * restored;
    let caveat = match tokio::time::timeout(patience, check).await {
        Ok(Ok(caveat)) => caveat,
        Ok(Err(error)) if is_damage(&error) => {
            return Err(error.context("it restores, but its data fails a check"));
        }
        Ok(Err(error)) => return Err(error.context("it restores, but the check broke off")),
        Err(_) => Some(format!("the check was given up after {} minutes", patience.as_secs() / 60)),
    };
    server.kill().await;
    Ok(Proof {
        position: engine.format_offset(end.offset),
        restore_millis: restored.as_millis() as u64,
        check_millis: (started.elapsed() - restored).as_millis() as u64,
        caveat,
    })
}
