//! Upkeep that must never delay a failover: settings, passwords, and the log that others still need.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_api::instance::Restart;
use holdfast_api::names::path;
use holdfast_engine::{Account, Settings, files};

use crate::world::World;
use crate::{Agent, repository, steps};

const PERIOD: Duration = Duration::from_secs(1);
/// Parameters are blamed once the server has failed to start with them this often.
const STARTS_BEFORE_BLAME: u32 = 2;

pub async fn run(agent: &Arc<Agent>) {
    while let Err(error) = agent.server.check_image().await {
        agent.update(|world| world.progress.error = Some(format!("{error:#}")));
        tokio::time::sleep(10 * PERIOD).await;
    }
    let (mut parameters, mut unarchived) = (Parameters::default(), Unarchived::default());
    tokio::join!(
        repeat(agent, async || parameters.apply(agent).await),
        repeat(agent, async || apply_accounts(agent).await),
        repeat(agent, async || look_after_replicas(agent).await),
        repeat(agent, async || unarchived.retain(agent).await),
    );
}

/// Does a chore whenever the config or the server's state changes, and every so often.
async fn repeat(agent: &Agent, mut chore: impl AsyncFnMut() -> Result<()>) {
    let situation = |world: &World| {
        (
            world.config.revision.clone(),
            world.watch.vitals.is_some(),
            world.is_open(),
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
    async fn apply(&mut self, agent: &Arc<Agent>) -> Result<()> {
        let (config, proven, failed_starts, answers) = agent.read(|world| {
            let answers = world.watch.vitals.is_some();
            (
                world.config.clone(),
                world.volume.proven_parameters.clone(),
                world.failed_starts,
                answers,
            )
        });
        // A claim may not have grown as asked, and a folder of the node has no limit of its own.
        let volume_bytes = config.volume_bytes.min(files::capacity(Path::new(path::VOLUME))?);
        let wanted = Settings { parameters: config.parameters, volume_bytes };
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
        if answers && restart == Restart::NotNeeded && self.given != proven {
            agent.save(|volume| volume.proven_parameters = self.given.clone()).await?;
        }
        agent.update(|world| {
            let progress = &mut world.progress;
            (progress.revision, progress.restart) = (config.revision, restart);
            progress.refused_parameters = self.refusal.clone();
        });
        Ok(())
    }

    async fn give(&mut self, agent: &Agent, wanted: &Settings) -> Result<()> {
        let settings = |parameters| Settings { parameters, volume_bytes: wanted.volume_bytes };
        // Another image may refuse what the last one took.
        if agent.server.configure(&settings(self.given.clone())).await.is_err() {
            self.given.clear();
            agent.server.configure(&settings(BTreeMap::new())).await?;
        }
        Ok(())
    }
}

async fn apply_accounts(agent: &Agent) -> Result<()> {
    let due = agent.read(|world| {
        (world.is_open() && world.progress.accounts != world.config.accounts)
            .then(|| world.config.accounts.clone())
    });
    let Some(revision) = due else { return Ok(()) };
    let secret = repository::secret(agent, &agent.names().app_secret()).await?;
    let account = Account {
        user: secret.text("username")?.into(),
        password: secret.text("password")?.into(),
        database: secret.text("database")?.into(),
    };
    agent.server.ensure_account(&account).await?;
    agent.update(|world| world.progress.accounts = revision);
    Ok(())
}

/// Any instance may be the next primary, which must then ship what this one has not.
#[derive(Default)]
struct Unarchived {
    /// In which term the server was last told to keep the log from where, and when.
    told: Option<((u64, Option<u64>), Instant)>,
}

impl Unarchived {
    async fn retain(&mut self, agent: &Agent) -> Result<()> {
        let wanted = agent.read(|world| {
            let settled = world.watch.vitals.is_some() && world.role_age() > PERIOD / 2;
            settled.then(|| {
                (world.watch.term, world.config.archive.as_ref().map(|_| world.archived.offset))
            })
        });
        let is_due = |wanted: &(u64, Option<u64>)| {
            self.told.is_none_or(|(told, at)| {
                told != *wanted && (told.0 != wanted.0 || at.elapsed() > 3 * PERIOD)
            })
        };
        if let Some(wanted) = wanted.filter(is_due) {
            agent.server.retain_unarchived(wanted.1).await?;
            self.told = Some((wanted, Instant::now()));
        }
        Ok(())
    }
}

async fn look_after_replicas(agent: &Agent) -> Result<()> {
    let all_stream = |world: &World| world.streaming().len() + 1 >= world.config.peers.len();
    let Some(all_stream) = agent.read(|world| world.lead().map(|_| all_stream(world))) else {
        // Another primary may have changed the passwords by the time that this one leads again.
        agent.update(|world| world.progress.accounts.clear());
        return Ok(());
    };
    steps::retain_log(agent).await?;
    // Not at once, when it would hold up the clients' first commits.
    if agent.read(|world| world.role_age() > PERIOD) {
        agent.server.tidy_log().await?;
    }
    let oldest = if all_stream { 0 } else { agent.server.oldest_offset().await? };
    agent.update(|world| world.watch.oldest_offset = oldest);
    Ok(())
}
