//! The agent of a standby, which has no record yet. The leader follows the source and the others
//! follow the leader, until that is promoted and founds the database.

mod archive;
mod promotion;
mod server;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use holdfast_api::backup::archive::whole_second;
use holdfast_api::database::OriginKind;
use holdfast_api::database::standby::{Report, Source, Task};
use holdfast_api::protocol::Restart;
use holdfast_api::protocol::record::Ordinal;
use holdfast_engine::{Link, Pause, Standby, StandbyState, Vitals};
use holdfast_plan::failover::Role;
use holdfast_plan::founding::Volume;

use super::{Agent, World, steps};
use crate::bootstrap;

const PACE: Duration = Duration::from_millis(500);
/// Each report costs the API server a round of the operator's reads.
const REPORT_PACE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct State {
    pub report: Report,
    reported_at: Option<Instant>,
    standing: Option<StandbyState>,
    /// The furthest that the source's log was heard to go.
    known_end: u64,
    /// The archive was read to its end the last time.
    is_fed: bool,
    /// What the image lacks for the copy, once that has been looked into.
    lacking: Option<Option<String>>,
}

impl World {
    /// Its copy answers.
    pub(super) fn stands_by(&self) -> bool {
        self.content() == Volume::Standby && self.own.standby.standing.is_some()
    }

    pub(super) fn standby_report(&self) -> Option<Report> {
        let report = self.own.standby.report.clone();
        let has_copy = self.content() == Volume::Standby;
        let position = has_copy.then(|| report.position.unwrap_or_default());
        self.config
            .standby
            .as_ref()
            .filter(|_| self.record().is_none())
            .map(|_| Report { position, ..report })
    }
}

/// What it follows. Any change of this starts it over.
pub fn course(world: &World) -> Option<(Ordinal, Option<Source>, Option<IpAddr>)> {
    let Task { leader, source, .. } = world.config.standby.as_ref()?;
    Some(match *leader == world.ordinal {
        true => (*leader, Some(source.clone()), None),
        false => (*leader, None, world.address_of(*leader)),
    })
}

fn engine(agent: &Agent) -> Result<Box<dyn Standby + '_>> {
    agent.server.standby().context("this kind of database has no standbys")
}

/// Returns once this instance has been promoted.
pub async fn run(agent: &Arc<Agent>) -> Result<()> {
    let mut pause = Duration::from_secs(1);
    loop {
        let (started, course) = (Instant::now(), agent.read(course).context("there is no source")?);
        let outcome = match course {
            (_, Some(source), _) => lead(agent, &source).await,
            (leader, None, address) => {
                follow(agent, leader, address).await.map(|never| match never {})
            }
        };
        let Err(error) = outcome else { return Ok(()) };
        tracing::warn!("{error:#}");
        agent.update(|world| {
            let state = &mut world.own.standby;
            (state.report.trouble, state.report.follows) = (Some(format!("{error:#}")), false);
            state.standing.take_if(|_| !agent.server.is_running());
            world.failed_starts +=
                u32::from(world.content() == Volume::Standby && !agent.server.is_running());
        });
        pause =
            if started.elapsed() > 3 * LONGEST_PAUSE { PACE } else { LONGEST_PAUSE.min(2 * pause) };
        let orders = |world: &World| world.config.standby.clone();
        let before = agent.read(orders);
        agent.until_or(pause, |world| orders(world) != before).await;
    }
}

async fn lead(agent: &Arc<Agent>, source: &Source) -> Result<()> {
    if !has_copy(agent) || !engine(agent)?.is_promoted() {
        let parting = match source {
            Source::Server { remote, slot } => server::lead(agent, remote, slot.as_deref()).await?,
            Source::Archive { repository, query } => {
                archive::lead(agent, repository, query).await?
            }
        };
        return promotion::run(agent, source, parting).await;
    }
    promotion::run(
        agent,
        source,
        promotion::Parting::Unknown("its promotion was interrupted".into()),
    )
    .await
}

fn has_copy(agent: &Agent) -> bool {
    agent.read(|world| world.content() == Volume::Standby)
}

fn is_to_promote(world: &World) -> bool {
    world.config.standby.as_ref().is_some_and(|task| task.promote)
}

fn say(agent: &Agent, doing: &str) {
    agent.update(|world| world.progress.doing = doing.into());
}

/// Starts the server, on a `copy` that is made first unless there is one. Returns once it answers.
async fn start(
    agent: &Arc<Agent>,
    link: Option<&Link>,
    copy: impl Future<Output = Result<()>>,
) -> Result<()> {
    let standby = engine(agent)?;
    if !has_copy(agent) {
        // This pod is about to be replaced by one of the version that the spec now names.
        let is_current =
            |world: &World| world.config.standby.as_ref().map(|task| task.major) == world.major;
        agent.until(|world| is_current(world).then_some(())).await;
        agent.server.kill().await;
        bootstrap::begin(agent, false).await?;
        copy.await?;
    }
    standby.follow(link).await?;
    let mut pause = Pause::default();
    while standby.standing().await.is_err() {
        let why = || standby.complaint().unwrap_or("it exited".into());
        anyhow::ensure!(agent.server.is_running(), "the server did not start: {}", why());
        anyhow::ensure!(
            has_copy(agent) || !agent.server.lacks_log(),
            "the copy lacks some of its log"
        );
        // Only more of the archive would make it consistent.
        if link.is_none() && has_copy(agent) {
            return Ok(());
        }
        pause.wait().await;
    }
    if !has_copy(agent) {
        agent.save(|volume| volume.content = Volume::Standby).await?;
    }
    Ok(())
}

/// Looks at the server, and tells the world. `trouble` is what keeps it from following.
async fn look(agent: &Agent, trouble: Option<String>) -> Result<Option<StandbyState>> {
    let standby = engine(agent)?;
    if !agent.server.is_running() {
        bail!("the server stopped: {}", standby.complaint().unwrap_or("it exited".into()));
    }
    let standing = standby.standing().await.ok();
    let sorted_otherwise = standby.sorted_otherwise().await;
    agent.update(|world| {
        if standing.is_some() {
            world.own.sorted_otherwise = sorted_otherwise;
        }
        let leads = course(world).is_some_and(|(leader, ..)| leader == world.ordinal);
        world.own.watch.vitals = standing.map(|standing| Vitals {
            flushed: standing.received,
            applied: standing.replayed.offset,
            ..Vitals::default()
        });
        world.failed_starts *= u32::from(standing.is_none());
        let state = &mut world.own.standby;
        state.standing = standing;
        let follows = standing.is_some_and(|standing| standing.receiving || state.is_fed);
        let trouble = trouble.filter(|_| !follows).or(state.lacking.clone().flatten());
        let is_news = (follows, &trouble) != (state.report.follows, &state.report.trouble);
        (state.report.follows, state.report.trouble) = (follows, trouble);
        if let Some(standing) = standing {
            state.known_end = state.known_end.max(standing.source_end);
            if is_news || state.reported_at.is_none_or(|at| at.elapsed() > REPORT_PACE) {
                state.report.position = Some(standing.replayed);
                state.report.behind_bytes =
                    leads.then(|| state.known_end.saturating_sub(standing.received));
                state.report.last_commit_at =
                    standing.last_commit_at.filter(|_| leads).map(whole_second);
                state.reported_at = Some(Instant::now());
            }
        }
        world.progress.doing =
            if follows { "standby, following" } else { "standby, not following" }.into();
    });
    Ok(standing)
}

/// What every instance does between two looks.
async fn keep_up(agent: &Agent, link: Option<&Link>, leads: bool) -> Result<()> {
    // No client writes here, so the server restarts by itself for a parameter that needs that.
    if agent.read(|world| world.stands_by() && world.progress.restart == Restart::Needed) {
        agent.server.stop(LONGEST_PAUSE).await;
        agent.update(|world| {
            (world.progress.restart, world.own.watch.vitals) = (Restart::NotNeeded, None)
        });
        return engine(agent)?.follow(link).await;
    }
    let kept = match leads {
        _ if !agent.read(World::stands_by) => Ok(()),
        true => steps::retain_log(agent).await,
        false => agent.server.retain_log_for(&[]).await,
    };
    if let Err(error) = kept {
        tracing::warn!("{error:#}");
    }
    Ok(())
}

async fn follow(
    agent: &Arc<Agent>,
    leader: Ordinal,
    address: Option<IpAddr>,
) -> Result<Infallible> {
    agent.update(|world| {
        world.own.standby = State::default();
        world.progress.doing = format!("waiting for {}", agent.names().instance(leader));
    });
    let Some(address) = address else { return std::future::pending().await };
    let link = engine(agent)?.link_to_leader(address, agent.options.ordinal);
    let leader_stands = |world: &World| {
        let report =
            world.record_map.reports.get(&leader).and_then(|report| report.standby.as_ref());
        !is_to_promote(world) && report.is_some_and(|report| report.behind_bytes.is_some())
    };
    let copy = async {
        agent.until(|world| leader_stands(world).then_some(())).await;
        say(agent, "copying the leader");
        engine(agent)?.copy_leader(&link).await
    };
    start(agent, Some(&link), copy).await?;
    loop {
        let standing = look(agent, engine(agent)?.complaint()).await?;
        let is_stranded =
            !standing.is_some_and(|standing| standing.receiving) && agent.server.lacks_log();
        if is_stranded && agent.read(leader_stands) {
            steps::wipe(agent).await?;
            bail!("the leader no longer has the log that it needs, so it is copied afresh");
        }
        keep_up(agent, Some(&link), false).await?;
        tokio::time::sleep(PACE).await;
    }
}

/// From here on it is a replica like any other, which is rewound if it has gone past the promotion.
pub async fn join(agent: &Arc<Agent>) -> Result<()> {
    let origin = agent.read(|world| world.record().map(|record| record.origin.kind));
    let content = match origin {
        Some(OriginKind::Promoted | OriginKind::Cloned) => Volume::Whole,
        _ => Volume::Torn,
    };
    agent.update(|world| {
        world.own.standby = State::default();
        world.take_role(Role::Stopped);
    });
    agent.save(|volume| volume.content = content).await
}
