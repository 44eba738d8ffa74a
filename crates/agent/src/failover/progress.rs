//! How far each log is, as the heartbeats tell it where the primary's server cannot, or a replica must know.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::Position;
use holdfast_plan::failover::{Lead, LogProgress, Role};

use super::{Agent, World};

/// How long a backup waits for its replica to catch up, and for its end to be acknowledged.
const PATIENCE: Duration = Duration::from_secs(600);

impl World {
    pub(super) fn own_progress(&self) -> Option<LogProgress> {
        let watch = &self.own.watch;
        let answers = watch.server_unanswered.length(self.now) < self.config.failover_after();
        let is_wanted = self.own.anonymous || self.config.snapshot.is_some() || self.is_chase_on();
        let vitals = watch.vitals.as_ref().filter(|_| is_wanted && answers)?;
        let offset = match self.lead() {
            Some(_) => watch.acknowledged,
            None => vitals.receiving.then_some(vitals.flushed)?,
        };
        Some(LogProgress { probe: watch.probes, offset, pulse: vitals.pulse })
    }

    /// The primary, which may be this instance, once its marker is acknowledged.
    fn primary_progress(&self) -> Option<(&Lead, LogProgress)> {
        let (role, progress) = match self.primary_heartbeat() {
            Some(primary) => (&primary.beat.own.role, primary.beat.progress),
            None => (&self.own.role, self.own_progress()),
        };
        match role {
            Role::Leading(lead) if lead.confirmed && self.fence() == (lead.epoch, None) => {
                Some((lead, progress?))
            }
            _ => None,
        }
    }
}

pub async fn catch_up(agent: &Agent) -> Result<()> {
    if agent.read(|world| world.lead().is_some()) {
        return Ok(());
    }
    let work = async {
        let told = |world: &World| world.primary_progress().map(|(_, progress)| progress);
        let first = agent.until(told).await;
        // The next answer may be to a question from before now, and so may the one on its way.
        let fresh = agent
            .until(|world| told(world).filter(|later| later.probe.abs_diff(first.probe) > 2))
            .await;
        let applied = |world: &World| world.own.watch.vitals.as_ref().map(|vitals| vitals.applied);
        agent
            .until(|world| {
                (world.lead().is_some() || applied(world) >= Some(fresh.offset)).then_some(())
            })
            .await;
    };
    tokio::time::timeout(PATIENCE, work)
        .await
        .ok()
        .context("this replica has not caught up with a primary in ten minutes")
}

pub async fn vouch_for(agent: &Agent, end: Position) -> Result<()> {
    let kept = agent.until(|world| {
        let (lead, progress) = world.primary_progress()?;
        (!lead.continues(end) || progress.offset >= end.offset).then(|| lead.continues(end))
    });
    let kept = tokio::time::timeout(PATIENCE, kept)
        .await
        .ok()
        .context("no primary has acknowledged the backup's last write")?;
    ensure!(kept, "a failover has discarded the backup's last writes");
    Ok(())
}
