//! What the pods do that work on a repository with no database: each mounts the Secrets that it needs.

use std::path::Path;

use anyhow::{Context, Result};
use axum::Json;
use axum::http::StatusCode;
use holdfast_api::backup::repository::{Location, Room};
use holdfast_api::backup::retention::Pruning;
use holdfast_api::names::{path, port};
use holdfast_engine::files;
use holdfast_net::Identity;
use holdfast_repo::store::{self, Patience, volume};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::repository::open_with_mounts;

/// A termination message holds 4 KiB.
const LONGEST_REFUSAL: usize = 1800;
const MOST_IDS: usize = 100;

/// Leaves what has come of the work as this pod's termination message.
pub(crate) fn answer(outcome: Result<impl Serialize>) -> Result<()> {
    std::fs::write(path::ANSWER, serde_json::to_string(&outcome?)?)
        .context("cannot leave the answer")
}

/// The kubelet could take the end of the log instead, but a server may have quoted a password there.
pub fn leave_last_words(why: &str) {
    // The log has the same, so a failure to write loses nothing.
    let _ = std::fs::write(path::ANSWER, shortened(why));
}

pub(crate) fn shortened(why: &str) -> String {
    why[..why.floor_char_boundary(LONGEST_REFUSAL)].into()
}

pub async fn prune(location: &Location, namespace: &str, pruning: &Pruning) -> Result<()> {
    let work = async {
        let mut pruned =
            open_with_mounts(location, namespace, Patience::Long)?.prune(pruning).await?;
        pruned.gone.truncate(MOST_IDS);
        Ok(pruned)
    };
    answer(work.await)
}

pub async fn check(location: &Location, namespace: &str) -> Result<()> {
    let repository = open_with_mounts(location, namespace, Patience::Brief)?;
    if !location.spec.read_only {
        repository.check_writing(&crate::random_id()).await?;
    }
    repository.check_reading().await
}

/// Serves this pod's volume as a store, until the pod is told to stop.
pub async fn serve() -> Result<()> {
    let identity = Identity::from_folder(Path::new(path::TLS))?;
    let routes = volume::routes(store::folder(Path::new(path::VOLUME))?)
        .route(Room::PATH, axum::routing::get(room));
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = identity.serve(holdfast_net::listen(port::PEERS)?, routes) => result,
        _ = terminate.recv() => Ok(()),
    }
}

async fn room() -> Result<Json<Room>, StatusCode> {
    let room = files::room(Path::new(path::VOLUME)).or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
    let used_bytes = room.capacity.saturating_sub(room.free);
    Ok(Json(Room { capacity_bytes: room.capacity, used_bytes }))
}
