//! What an agent tells the operator and the kubelet.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Router, routing};
use holdfast_api::names::port;
use holdfast_api::protocol::{Activity, BackupOutcome, PROTOCOL, Report};
use holdfast_engine::Server;
use holdfast_plan::founding::Volume;

use crate::environment::{Change, RecordStore, Storage};
use crate::protocol::Protocol;
use crate::world::World;
use crate::{Agent, Options, metrics, record_map};

/// States that pass more quickly are not worth a write.
const SETTLE: Duration = Duration::from_millis(150);
const STALLED_PACE: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 1000;

pub async fn publish<P: Protocol>(agent: &Agent<P>) {
    loop {
        let sent = agent.read(|world| report(agent, world));
        if let Err(error) =
            record_map::change(agent, Change::Report(agent.options.ordinal, &sent)).await
        {
            tracing::debug!("cannot report: {error:#}");
            tokio::time::sleep(4 * SETTLE).await;
        }
        // The map that is known may be from a read that began before this write.
        let is_stale = |world: &World<P>| {
            let current = report(agent, world);
            current != sent
                || world.record_map.reports.get(&agent.options.ordinal) != Some(&current)
        };
        // A completed backup is no passing state, and somebody waits for it.
        let has_completed = |world: &World<P>| {
            let is_stored =
                |outcome: &BackupOutcome| matches!(outcome, BackupOutcome::Completed(_));
            let mut stored = world.progress.backups.iter().filter(|(_, one)| is_stored(one));
            stored.any(|(id, _)| !sent.backups.get(id).is_some_and(is_stored))
        };
        loop {
            agent.until(|world| is_stale(world).then_some(())).await;
            agent.until_or(SETTLE, has_completed).await;
            if agent.read(is_stale) {
                break;
            }
        }
    }
}

fn report<P: Protocol>(agent: &Agent<P>, world: &World<P>) -> Report {
    let (progress, own) = (&world.progress, P::report(agent, world));
    Report {
        protocol: PROTOCOL,
        pod_uid: agent.options.pod_uid.clone(),
        agent: agent.id.clone(),
        address: Some(agent.options.address),
        member: Some(world.me()),
        epoch: world.record().map_or(0, |record| record.epoch),
        activity: if progress.bootstrap_failed && own.activity == Activity::Other {
            Activity::BootstrapFailed
        } else {
            own.activity
        },
        message: world
            .volume
            .damage
            .as_ref()
            .unwrap_or(&own.message)
            .chars()
            .take(LONGEST_MESSAGE)
            .collect(),
        has_data: world.volume.content == Volume::Whole
            && (world.content() == Volume::Whole || world.is_between_versions()),
        disk_failed: world.disk_failed || world.volume.damage.is_some(),
        disk: progress.disk.clone(),
        certificates: progress.certificates.clone(),
        revision: progress.revision.clone(),
        restart: progress.restart,
        refused_parameters: progress.refused_parameters.clone(),
        proven_parameters: world.volume.proven_parameters.clone().unwrap_or_default(),
        backups: progress.backups.clone(),
        snapshot: progress.snapshot.clone(),
        lacks_snapshot: progress.lacks_snapshot,
        archive: progress.archive.clone(),
        progress: progress.measured.clone(),
        stale: P::is_stale(world),
        ..own
    }
}

/// Tells why the agent cannot start on its volume, so that one on a failed disk is rebuilt. Returns the error.
pub async fn unusable(
    options: &Options,
    store: &dyn RecordStore,
    storage: &dyn Storage,
    error: anyhow::Error,
) -> anyhow::Error {
    let report = Report {
        protocol: PROTOCOL,
        pod_uid: options.pod_uid.clone(),
        message: format!("{error:#}"),
        disk_failed: storage.has_failed().await,
        ..Report::default()
    };
    if let Err(error) = store.write(Change::Report(options.ordinal, &report)).await {
        tracing::warn!("cannot report: {error:#}");
    }
    error
}

/// Tells that an earlier pod still has the volume. That pod's agent may report too, so this never ends.
pub async fn locked_out(options: &Options, store: &dyn RecordStore) -> Infallible {
    let why = "waiting for the processes of an earlier pod to leave the volume";
    tracing::warn!("{why}");
    loop {
        stalled(options, store, why).await;
    }
}

/// Tells why the agent cannot begin yet, and pauses.
pub async fn stalled(options: &Options, store: &dyn RecordStore, why: &str) {
    let tell = async || {
        let last = store.read().await?.reports.remove(&options.ordinal).unwrap_or_default();
        // It is the same volume, so what was said of that still holds.
        let report = Report {
            protocol: PROTOCOL,
            pod_uid: options.pod_uid.clone(),
            address: Some(options.address),
            message: why.into(),
            member: last.member,
            epoch: last.epoch,
            has_data: last.has_data,
            disk: last.disk,
            proven_parameters: last.proven_parameters,
            ..Report::default()
        };
        store.write(Change::Report(options.ordinal, &report)).await
    };
    if let Err(error) = tell().await {
        tracing::debug!("cannot report: {error:#}");
    }
    tokio::time::sleep(STALLED_PACE).await;
}

/// Why the last step failed, or else the server's last start.
pub fn trouble<P: Protocol>(agent: &Agent<P>, world: &World<P>) -> Option<String> {
    let why = || agent.server.last_words().filter(|_| world.failed_starts > 0);
    world
        .progress
        .error
        .clone()
        .or_else(|| why().map(|why| format!("the server does not start: {why}")))
}

/// The step that is under way.
pub fn doing<P: Protocol>(world: &World<P>) -> String {
    world
        .progress
        .measured
        .as_ref()
        .map_or(&world.progress.doing, |measured| &measured.step)
        .clone()
}

pub async fn serve_probes<P: Protocol>(agent: &Arc<Agent<P>>) -> Result<()> {
    let ready = async |State(agent): State<Arc<Agent<P>>>| {
        if agent.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let routes = Router::new()
        .route("/readyz", routing::get(ready))
        .route(
            "/metrics",
            routing::get(async |State(agent): State<Arc<Agent<P>>>| metrics::page(&agent).await),
        )
        .route("/livez", routing::get(async || ()));
    holdfast_net::serve_openly(port::PROBES, routes.with_state(agent.clone())).await
}
