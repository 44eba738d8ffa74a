//! Promoting a standby's leader, which founds the database.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_api::database::standby::Source;
use holdfast_api::database::{Origin, OriginKind};
use holdfast_engine::{Link, Pause, Recovered, StandbyState};
use holdfast_plan::failover::Role;
use holdfast_plan::standby::{Contact, parting};
use jiff::Timestamp;

use super::server::{SOURCE_PATIENCE, ask_for_end};
use super::{Agent, State, engine, look, say};
use crate::bootstrap;

/// How the leader leaves its source.
pub enum Parting {
    Server(Link),
    /// It was read to its end, which has every commit up to this time.
    Archive(Option<Timestamp>),
    Clone,
    /// With why the source cannot be asked. The first is a server that may well have stopped.
    Silent(String),
    Unknown(String),
}

pub async fn run(agent: &Arc<Agent>, source: &Source, mut how: Parting) -> Result<()> {
    if let Parting::Server(link) = &how {
        match ask_for_end(agent, link).await {
            Ok(end) => await_progress(agent, SOURCE_PATIENCE, |now| (now.received, end)).await?,
            Err(error) => how = unanswered(&error),
        }
    }
    if !engine(agent)?.is_promoted() {
        // The end of what was received may lie inside a record.
        await_progress(agent, Duration::from_millis(500), |now| {
            (now.replayed.offset, now.received)
        })
        .await?;
        // The operator compares its position with the others' now.
        agent.update(|world| world.own.standby.reported_at = None);
        look(agent, None).await?;
        agent.update(|world| world.own.standby.report.may_promote = true);
        let orders = agent.until(|world| {
            let task = world.config.standby.as_ref()?;
            (task.pinned || !task.promote).then_some(task.promote)
        });
        let is_ordered = orders.await;
        agent.update(|world| world.own.standby.report.may_promote = is_ordered);
        if !is_ordered {
            return Ok(());
        }
    }

    say(agent, "promoting");
    agent.update(|world| world.take_role(Role::Stopped));
    let is_clone =
        agent.read(|world| world.config.standby.as_ref().is_some_and(|task| task.is_clone));
    let (Recovered { end, paused }, had_shut_down) = engine(agent)?.promote(is_clone).await?;
    let mut contact = None;
    if let Parting::Server(link) = &how {
        match ask_for_end(agent, link).await {
            Ok(_) => contact = Some(Contact::Running),
            Err(error) => how = unanswered(&error),
        }
    }
    match how {
        Parting::Clone => {}
        Parting::Archive(until) => contact = Some(Contact::Archive(until)),
        Parting::Silent(_) if had_shut_down => contact = Some(Contact::ShutDown),
        Parting::Silent(why) | Parting::Unknown(why) => contact = Some(Contact::Lost(why)),
        Parting::Server(link) => {
            let dropped =
                tokio::time::timeout(SOURCE_PATIENCE, engine(agent)?.drop_slot(&link)).await;
            if let Err(error) = dropped.map_err(anyhow::Error::from).flatten() {
                tracing::warn!("the source keeps its slot: {error:#}");
            }
        }
    }
    let known = agent.read(|world| {
        let copies = world
            .record_map
            .reports
            .values()
            .filter_map(|report| report.standby.as_ref()?.position);
        copies.map(|position| position.offset).fold(world.own.standby.known_end, u64::max)
    });
    let left = contact.filter(|_| !is_clone).map(|contact| parting(end.offset, known, &contact));
    let (source, lineage) = match source {
        Source::Server { .. } => (source.to_string(), None),
        Source::Archive { query, .. } => (query.database.to_string(), query.lineage.clone()),
    };
    let origin = Origin {
        kind: if is_clone { OriginKind::Cloned } else { OriginKind::Promoted },
        source: Some(source),
        lineage,
        position: Some(
            holdfast_engine::engine(agent.read(|world| world.config.kind))
                .format_offset(end.offset),
        ),
        left_behind_bytes: left.as_ref().map(|(bytes, _)| *bytes),
        message: left.map(|(_, message)| format!("{message:.500}")).or(paused),
        ..Origin::default()
    };
    agent.update(|world| world.own.standby = State::default());
    bootstrap::found(agent, end.epoch, origin).await
}

/// Returns once the first of two offsets has reached the second, or stood still for `patience`.
async fn await_progress(
    agent: &Agent,
    patience: Duration,
    offsets: impl Fn(&StandbyState) -> (u64, u64),
) -> Result<()> {
    let (mut pause, mut last) = (Pause::default(), (0, Instant::now()));
    loop {
        let (reached, goal) = look(agent, None).await?.as_ref().map_or((0, u64::MAX), &offsets);
        if reached != last.0 {
            last = (reached, Instant::now());
        }
        if reached >= goal || last.1.elapsed() > patience {
            return Ok(());
        }
        pause.wait().await;
    }
}

/// A server that refuses the user or its certificate is running, whatever its log ends in.
fn unanswered(error: &anyhow::Error) -> Parting {
    let why = format!("{error:#}");
    let signs = [
        "Connection refused",
        "timeout expired",
        "does not answer",
        "No route to host",
        "translate host name",
        "is shutting down",
    ];
    if signs.iter().any(|sign| why.contains(sign)) {
        Parting::Silent(why)
    } else {
        Parting::Unknown(why)
    }
}
