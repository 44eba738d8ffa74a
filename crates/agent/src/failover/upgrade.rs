//! An agent's part in a major upgrade. `holdfast_plan::upgrade` decides, and the failover protocol
//! leaves the volume alone meanwhile.

use std::sync::Arc;

use anyhow::{Context, Result};
use holdfast_api::names::key;
use holdfast_api::protocol::record::Record;
use holdfast_engine::MajorUpgrade;
use holdfast_plan::failover::Role;
use holdfast_plan::founding::{Stored, Volume};
use holdfast_plan::upgrade::{self, Phase, Step, View};

use super::{Agent, World, steps};
use crate::environment::Swap;
use crate::record_map;
use crate::upkeep::PERIOD;

#[derive(Default)]
pub struct State {
    has_tried: bool,
    is_fenced: bool,
    pub failure: Option<String>,
    /// Why the last of the other steps failed.
    error: Option<String>,
}

impl World {
    pub(super) fn is_upgrade_ordered(&self) -> bool {
        let major = self.newest.as_ref().and_then(|record| record.major);
        self.config.upgrade.is_some_and(|ordered| Some(ordered) > major)
    }

    /// Only one replica gives up its old data until there is a second copy of the new.
    fn has_its_turn(&self, record: &Record) -> bool {
        let beats = || self.heard().map(|heartbeat| &heartbeat.beat.own);
        let leads = beats().any(|beat| {
            beat.member == record.primary
                && matches!(&beat.role, Role::Leading(lead) if lead.epoch == record.epoch)
        });
        let replicas = || beats().filter(|beat| beat.member != record.primary);
        let is_copied =
            replicas().any(|beat| beat.volume == Volume::Whole && beat.epoch == record.epoch);
        let comes_first = replicas()
            .any(|beat| beat.volume != Volume::Foreign || beat.member.ordinal < self.ordinal);
        leads && (is_copied || !comes_first)
    }

    fn upgrade_step(&self) -> Step {
        let between = self.newest.as_ref().zip(self.major).filter(|_| self.is_between_versions());
        let Some((record, image)) = between else { return Step::Rest };
        upgrade::next(&View {
            me: self.me(),
            image,
            held: self.record().and_then(|mirror| mirror.major),
            ordered: self.config.upgrade,
            phase: self.volume.upgrade,
            led: (self.volume.content == Volume::Whole).then_some(self.volume.led),
            record,
            is_current: self.stored == Stored::Current,
            has_tried: self.own.upgrade.has_tried,
            is_fenced: self.own.upgrade.is_fenced,
            has_its_turn: self.has_its_turn(record),
        })
    }

    /// What it is doing while its versions differ.
    pub(super) fn between_versions(&self) -> Option<String> {
        let State { failure, error, .. } = &self.own.upgrade;
        let (image, data) = (self.major?, self.newest.as_ref()?.major?);
        let message = match self.upgrade_step() {
            Step::Rest => return None,
            _ if let Some(why) = failure.as_ref().or(error.as_ref()) => why,
            Step::WaitForPod if self.own.upgrade.has_tried => "converting the data",
            Step::WaitForPod if self.is_upgrade_ordered() => "waiting for the primary's upgrade",
            Step::WaitForPod => &format!(
                "it runs PostgreSQL {image}, and the data is of {data}: spec.version must say that"
            ),
            Step::WaitForPrimary => "it keeps its old data until its turn to be rebuilt",
            Step::WaitForApiServer => "waiting for the API server",
            Step::Convert | Step::GiveUp | Step::Commit | Step::Finish => "converting the data",
            Step::Fence | Step::Revert => "undoing the upgrade",
            Step::Rebuild => "emptying the volume",
        };
        Some(message.into())
    }
}

fn server(agent: &Agent) -> Result<Box<dyn MajorUpgrade + '_>> {
    agent.server.upgrade().context("this kind of database has no major upgrades")
}

pub async fn run(agent: &Arc<Agent>) {
    loop {
        let (step, record) = agent
            .until(|world| {
                let step = world.upgrade_step();
                let waits =
                    [Step::Rest, Step::WaitForPod, Step::WaitForPrimary, Step::WaitForApiServer];
                let is_due = !waits.contains(&step) && !world.progress.configured.is_empty();
                world.newest.clone().filter(|_| is_due).map(|record| (step, record))
            })
            .await;
        let started = std::time::Instant::now();
        let error = perform(agent, step, record).await.err().map(|error| format!("{error:#}"));
        tracing::info!(step = ?step, millis = started.elapsed().as_millis() as u64, error, "upgrade");
        agent.update(|world| world.own.upgrade.error = error.clone());
        if error.is_some() {
            tokio::time::sleep(PERIOD).await;
        }
    }
}

async fn perform(agent: &Arc<Agent>, step: Step, record: Record) -> Result<()> {
    let replacing = &record.generation.to_string();
    match step {
        Step::Rest | Step::WaitForPod | Step::WaitForPrimary | Step::WaitForApiServer => {}
        Step::Convert | Step::GiveUp => {
            agent.update(|world| world.own.upgrade.has_tried = true);
            let failure = match step {
                Step::Convert => {
                    convert(agent, &record).await.err().map(|error| format!("{error:#}"))
                }
                _ => Some("the primary's agent was stopped while it converted the data".into()),
            };
            agent.update(|world| world.own.upgrade.failure = failure);
        }
        Step::Commit => {
            let (major, mode) =
                agent.read(|world| (world.major.unwrap_or_default(), world.config.mode));
            // The operator may be calling it off just now.
            let order = agent
                .read(|world| world.record_map.upgrade.clone())
                .filter(|one| one.is_converting());
            let order = serde_json::to_string(&order.context("the upgrade has been called off")?)?;
            let record = &upgrade::committed(&record, major, mode, crate::id_from(agent.random()));
            let provided = Some((key::UPGRADE, &*order));
            record_map::swap(agent, Swap { replacing, record, drops_request: true, provided })
                .await?;
        }
        Step::Finish => {
            server(agent)?.finish().await?;
            let finished = agent.save(|volume| {
                (volume.upgrade, volume.led, volume.record) = (None, record.epoch, Some(record));
            });
            finished.await?;
        }
        Step::Fence => {
            record_map::swap_record(agent, replacing, &record.successor(), false).await?;
            agent.update(|world| world.own.upgrade.is_fenced = true);
        }
        Step::Revert => {
            // An agent that starts after this one then need not fence again.
            agent.save(|volume| volume.upgrade = Some(Phase::Converting)).await?;
            server(agent)?.revert().await?;
            agent.save(|volume| volume.upgrade = None).await?;
        }
        Step::Rebuild => {
            server(agent)?.revert().await?;
            steps::wipe(agent).await?;
            agent.save(|volume| (volume.upgrade, volume.record) = (None, Some(record))).await?;
        }
    }
    Ok(())
}

async fn convert(agent: &Arc<Agent>, record: &Record) -> Result<()> {
    let parameters = agent.read(|world| world.volume.proven_parameters.clone()).unwrap_or_default();
    agent.save(|volume| volume.upgrade = Some(Phase::Converting)).await?;
    server(agent)?.convert(parameters, record.epoch.saturating_add(1)).await?;
    agent.save(|volume| volume.upgrade = Some(Phase::Converted)).await
}

/// Any primary does it, until one has noted that it is done.
pub async fn analyze(agent: &Agent) -> Result<()> {
    let due =
        |world: &World| world.record().filter(|one| one.unanalyzed && world.is_open()).cloned();
    if agent.read(due).is_none() {
        return Ok(());
    }
    server(agent)?.analyze().await?;
    while let Some(record) = agent.read(due).filter(|record| record.election.is_none()) {
        let next = Record { unanalyzed: false, ..record.successor() };
        if record_map::swap_record(agent, &record.generation.to_string(), &next, false)
            .await
            .is_err()
        {
            tokio::time::sleep(PERIOD).await;
        }
        agent.until(|world| world.unmirrored().is_none().then_some(())).await;
    }
    Ok(())
}
