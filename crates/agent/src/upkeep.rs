//! Upkeep that runs beside the plan, and the part of it that every engine has: the parameters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::protocol::Restart;
use holdfast_engine::{Server, Settings};

use crate::Agent;
use crate::protocol::Protocol;
use crate::world::World;

pub const PERIOD: Duration = Duration::from_secs(1);
/// Parameters are blamed once the server has failed to start with them this often.
const STARTS_BEFORE_BLAME: u32 = 2;

pub async fn configure<P: Protocol>(agent: &Arc<Agent<P>>) {
    while let Err(error) = agent.server.check_image().await {
        agent.update(|world| world.progress.error = Some(format!("{error:#}")));
        tokio::time::sleep(10 * PERIOD).await;
    }
    let mut parameters = Parameters::default();
    repeat(agent, async || parameters.apply(agent).await).await;
}

/// Does a piece of upkeep whenever the config or the server's state changes, and every so often.
pub async fn repeat<P: Protocol>(agent: &Agent<P>, mut chore: impl AsyncFnMut() -> Result<()>) {
    let situation = |world: &World<P>| {
        (
            world.config.revision.clone(),
            P::answers(world),
            P::is_serving(world),
            world.failed_starts,
        )
    };
    let mut last_error = None;
    loop {
        let before = agent.read(situation);
        let error = chore().await.err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("{error}");
        }
        last_error = error;
        agent.until_or(PERIOD, |world| situation(world) != before).await;
    }
}

#[derive(Default)]
struct Parameters {
    /// What the spec asked for when it was last read, and what the server has been given.
    wanted: Option<Settings>,
    given: BTreeMap<String, String>,
    refusal: Option<String>,
}

impl Parameters {
    async fn apply<P: Protocol>(&mut self, agent: &Arc<Agent<P>>) -> Result<()> {
        let (config, proven, failed_starts, answers) = agent.read(|world| {
            let answers = P::answers(world);
            (
                world.config.clone(),
                world.volume.proven_parameters.clone(),
                world.failed_starts,
                answers,
            )
        });
        let (is_own, proven) = (proven.is_some(), proven.unwrap_or(config.proven_parameters));
        // A claim may not have grown as asked, and a folder of the node has no limit of its own.
        let volume_bytes = config.volume_bytes.min(agent.storage.room().await?.capacity);
        let wanted = Settings {
            parameters: config.parameters,
            volume_bytes,
            initdb: config.initdb,
            allow_collation_change: config.allow_collation_change,
            client_auth: config.client_auth,
        };
        if self.wanted.as_ref() != Some(&wanted) {
            let last_good = if self.wanted.is_some() { self.given.clone() } else { proven.clone() };
            self.refusal =
                agent.server.configure(&wanted).await.err().map(|error| format!("{error:#}"));
            self.given = if self.refusal.is_none() { wanted.parameters.clone() } else { last_good };
            if self.refusal.is_some() {
                self.give(agent, &wanted).await?;
            }
            self.wanted = Some(wanted);
        } else if failed_starts >= STARTS_BEFORE_BLAME
            && self.given != proven
            && let Some(why) = agent.server.last_words()
        {
            (self.given, self.refusal) = (proven.clone(), Some(why));
            self.give(agent, &wanted).await?;
        }
        agent.update(|world| world.progress.configured = config.revision.clone());

        let restart =
            if answers { agent.server.restart_needed().await? } else { Restart::NotNeeded };
        if answers && restart == Restart::NotNeeded && (self.given != proven || !is_own) {
            agent.save(|volume| volume.proven_parameters = Some(self.given.clone())).await?;
        }
        agent.update(|world| {
            let progress = &mut world.progress;
            (progress.revision, progress.restart) = (config.revision, restart);
            progress.refused_parameters = self.refusal.clone();
        });
        Ok(())
    }

    async fn give<P: Protocol>(&mut self, agent: &Agent<P>, wanted: &Settings) -> Result<()> {
        let settings = |parameters| Settings { parameters, ..wanted.clone() };
        if agent.server.configure(&settings(self.given.clone())).await.is_ok() {
            return Ok(());
        }
        // Another image may refuse some of what the last one took.
        agent.server.configure(&settings(BTreeMap::new())).await?;
        for (name, value) in std::mem::take(&mut self.given) {
            self.given.insert(name.clone(), value);
            if agent.server.configure(&settings(self.given.clone())).await.is_err() {
                self.given.remove(&name);
            }
        }
        Ok(())
    }
}
