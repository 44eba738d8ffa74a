//! The continuous archive. The primary ships its log, merges that, and takes a base backup whenever
//! no recent one leads up to it. None of these waits for another's troubles. Every instance keeps the log until it has
//! been shipped.

mod base;
mod merge;
mod ship;
mod state;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::protocol::record::Epoch;
use holdfast_engine::Server;
use holdfast_plan::recovery::History;
use holdfast_repo::{Folder, Repository};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::protocol::Protocol;
use crate::world::World;
use crate::{Agent, backups, repository};
use state::State;

/// A new primary's first commits come first.
pub const SETTLE: Duration = Duration::from_secs(1);
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// One primary's work on one repository.
struct Archiver<'a, P: Protocol> {
    agent: &'a Agent<P>,
    epoch: Epoch,
    location: &'a Location,
    state: Mutex<State>,
}

/// The repository, as one revision of its Secrets opens it.
struct Session {
    repository: Repository,
    folder: Folder,
    history: History,
    revision: Option<String>,
}

pub async fn run<P: Protocol>(agent: &Agent<P>) {
    let duty = |world: &World<P>| {
        let (term, epoch) = P::archivist(world)?;
        let location = world.config.archive.as_ref()?.repository.as_ref()?;
        (!location.spec.read_only).then(|| (term, epoch, location.clone()))
    };
    loop {
        let current = agent.until(duty).await;
        let archiver =
            Archiver { agent, epoch: current.1, location: &current.2, state: Mutex::default() };
        agent.update(|world| world.progress.shipping = true);
        tokio::select! {
            () = agent.until(|world| (duty(world).as_ref() != Some(&current)).then_some(())) => {}
            never = archiver.persist(|session| archiver.ship(session), |state| &mut state.ship_error) => match never {},
            never = archiver.persist(|session| archiver.keep_base(session), |state| &mut state.base_error) => match never {},
            never = archiver.persist(|session| archiver.merge(session), |state| &mut state.merge_error) => match never {},
            never = archiver.publish() => match never {},
        }
        agent.measures.lock().archived_until = None;
        agent.update(|world| (world.progress.archive, world.progress.shipping) = (None, false));
    }
}

/// Gives a primary whose pod is being deleted a moment to ship its last commits.
pub async fn flushed<P: Protocol>(agent: &Agent<P>) {
    agent.until_or(FLUSH_PATIENCE, |world| !world.progress.shipping).await;
}

impl<P: Protocol> Archiver<'_, P> {
    /// Does `work` again and again, each time with a new session.
    async fn persist<F: Future<Output = Result<()>>>(
        &self,
        work: impl Fn(Session) -> F,
        error_of: impl Fn(&mut State) -> &mut Option<String>,
    ) -> Infallible {
        let mut pause = SETTLE;
        loop {
            if let Err(error) = async { work(self.open().await?).await }.await {
                tracing::warn!("cannot archive: {error:#}");
                let again =
                    error_of(&mut self.state.lock()).replace(format!("{error:#}")).is_some();
                pause = if again { LONGEST_PAUSE.min(2 * pause) } else { SETTLE };
                tokio::time::sleep(pause).await;
            }
        }
    }

    async fn open(&self) -> Result<Session> {
        let revision = self.agent.read(revision);
        let repository = repository::open_with_api(self.agent, self.location).await?;
        let history = self.agent.server.history(self.epoch).await?;
        let folder = backups::begin_lineage(self.agent, &repository).await?;
        repository.begin_epoch(&folder, &history).await?;
        Ok(Session { repository, folder, history, revision })
    }

    async fn publish(&self) -> Infallible {
        let started = Timestamp::now();
        loop {
            let report = self.state.lock().report(&self.location.name, started, Timestamp::now());
            self.agent.measures.lock().archived_until = Some(self.state.lock().until(started));
            self.agent.update(|world| world.progress.archive = report);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

fn revision<P: Protocol>(world: &World<P>) -> Option<String> {
    world.config.archive.as_ref()?.revision.clone()
}
