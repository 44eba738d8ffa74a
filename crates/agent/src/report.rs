//! What an agent tells the operator and the kubelet.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Router, routing};
use holdfast_api::instance::{Activity, PROTOCOL, Report};
use holdfast_api::names::port;
use holdfast_api::record::Cause;
use holdfast_plan::failover::{Step, Volume};

use crate::world::World;
use crate::{Agent, cluster};

/// States that pass more quickly are not worth a write.
const SETTLE: Duration = Duration::from_millis(150);
const LONGEST_MESSAGE: usize = 1000;

pub async fn publish(agent: &Agent) {
    let is_stale = |world: &World| {
        world.board.reports.get(&agent.options.ordinal) != Some(&report(agent, world))
    };
    loop {
        if let Err(error) =
            cluster::write_report(agent, &agent.read(|world| report(agent, world))).await
        {
            tracing::debug!("cannot report: {error:#}");
            tokio::time::sleep(4 * SETTLE).await;
        }
        loop {
            agent.until(|world| is_stale(world).then_some(())).await;
            tokio::time::sleep(SETTLE).await;
            if agent.read(is_stale) {
                break;
            }
        }
    }
}

fn report(agent: &Agent, world: &World) -> Report {
    let progress = &world.progress;
    let epoch = world.record().map_or(0, |record| record.epoch);
    let (activity, message) = activity(agent, world);
    Report {
        protocol: PROTOCOL,
        pod_uid: agent.options.pod_uid.clone(),
        agent: agent.id.clone(),
        address: Some(agent.options.address),
        member: Some(world.me()),
        epoch,
        activity,
        message: message.chars().take(LONGEST_MESSAGE).collect(),
        has_data: world.content() == Volume::Whole,
        disk_failed: world.watch.disk_failed,
        revision: progress.revision.clone(),
        restart: progress.restart,
        refused_parameters: progress.refused_parameters.clone(),
        accounts: progress.accounts.clone(),
        streaming: world.streaming().iter().map(|member| member.ordinal).collect(),
        lost_primary: world.suspicion().is_some(),
        outage_millis: progress
            .outage
            .filter(|(of, _)| *of == epoch)
            .map(|(_, outage)| outage.as_millis() as u64),
        backups: progress.backups.clone(),
        archive: progress.archive.clone(),
        progress: progress.measured.clone(),
    }
}

fn activity(agent: &Agent, world: &World) -> (Activity, String) {
    let progress = &world.progress;
    let message = match (world.fault(), world.next_step()) {
        (None, _) if world.is_open() => return (Activity::Serving, "primary".into()),
        (None, _) if world.is_streaming() => {
            return (Activity::Streaming, "replica, streaming".into());
        }
        _ if let Some(error) = &progress.error => error.clone(),
        _ if let Some(why) = agent.server.last_words().filter(|_| world.failed_starts > 0) => {
            format!("the server does not start: {why}")
        }
        (Some(Cause::StreamStalled), _) => "writes wait for a replica's acknowledgement".into(),
        (Some(fault @ (Cause::ServerHung | Cause::DiskFailed)), _) => fault.to_string(),
        (_, Step::Wait(wait)) => wait.explain(agent.names()),
        (_, Step::Rest) => "replica, not streaming".into(),
        _ if let Some(measured) = &progress.measured => measured.step.clone(),
        _ => progress.doing.clone(),
    };
    (if progress.seed_failed { Activity::SeedFailed } else { Activity::Other }, message)
}

/// A ready replica is in the read Service. The write Service takes no notice of readiness.
pub async fn serve_probes(agent: &Arc<Agent>) -> Result<()> {
    let ready = async |State(agent): State<Arc<Agent>>| {
        let ready = agent
            .read(|world| world.lead().is_some() && !world.is_deposed() || world.is_streaming());
        if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let routes = Router::new()
        .route("/readyz", routing::get(ready))
        .route("/livez", routing::get(async || ()));
    holdfast_net::serve_openly(port::PROBES, routes.with_state(agent.clone())).await
}
