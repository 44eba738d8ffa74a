//! The leader of a standby that replays an archive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::database::Progress;
use holdfast_api::protocol::record::Position;
use holdfast_engine::Pause;
use holdfast_repo::{Folder, Follower};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::promotion::Parting;
use super::{Agent, PACE, World, engine, is_to_promote, keep_up, look, start};
use crate::{bootstrap, repository};

/// As often as a primary ships its log.
const POLL: Duration = Duration::from_secs(2);
/// The volume need not hold more of the log that waits for replay.
const BYTES_AHEAD: u64 = 64 << 20;
/// A store that is down must not hold up a promotion.
const STORE_PATIENCE: Duration = Duration::from_secs(30);
/// An archive that is in use says so every minute.
const SILENCE: Duration = Duration::from_secs(120);

/// Returns once it is to be promoted, with all of the archive that it could get.
pub async fn lead(agent: &Arc<Agent>, location: &Location, query: &Query) -> Result<Parting> {
    start(agent, None, copy(agent, location, query)).await?;
    let mut feed = Feed {
        agent,
        location,
        query,
        follower: None,
        end: engine(agent)?.durable_end().await?,
        until: None,
    };
    let trouble = Mutex::new(None);
    let watch = async {
        loop {
            let trouble = trouble.lock().clone();
            look(agent, trouble).await?;
            keep_up(agent, None, true).await?;
            tokio::time::sleep(PACE).await;
        }
    };
    let replay = async {
        loop {
            if agent.read(is_to_promote) {
                return feed.last_rounds().await;
            }
            let mut failure = feed.round().await.err().map(|error| format!("{error:#}"));
            let is_old = |until: &Timestamp| {
                Timestamp::now().duration_since(*until).unsigned_abs() > SILENCE
            };
            failure = failure.or(feed.until.filter(is_old).map(|until| {
                format!("nothing has been archived since {until:.0}: the source is down, or has begun another lineage")
            }));
            agent.update(|world| world.own.standby.is_fed = failure.is_none());
            *trouble.lock() = failure;
            agent.until_or(POLL, is_to_promote).await;
        }
    };
    tokio::select! { parting = replay => Ok(parting), failed = watch => failed }
}

async fn copy(agent: &Agent, location: &Location, query: &Query) -> Result<()> {
    let query = Query { goal: Goal::EndOfBackup, ..query.clone() };
    let recovery =
        bootstrap::plan(repository::open_with_api(agent, location).await?, &query).await?;
    ensure!(!recovery.manifest.is_logical(), "it has only logical backups, which no log continues");
    if let Some(needs) = &recovery.manifest.description.needs {
        engine(agent)?.check_needs(needs).await?;
    }
    let note = |world: &mut World, percent: Option<u8>| {
        let step = format!("restoring {}", query.database);
        world.progress.measured = percent.map(|percent| Progress { step, percent });
    };
    recovery.meter.expect(recovery.manifest.data_bytes);
    agent.metered(&recovery.meter, note, recovery.restore_backup(agent.server.data_folder())).await
}

struct Feed<'a> {
    agent: &'a Agent,
    location: &'a Location,
    query: &'a Query,
    follower: Option<Follower>,
    /// Of the log that the server has been given, and the time up to which that has every commit.
    end: Position,
    until: Option<Timestamp>,
}

impl Feed<'_> {
    /// One failure of the store is no reason to leave the rest behind.
    async fn last_rounds(&mut self) -> Parting {
        let mut advanced = (self.end, Instant::now());
        while let Err(error) = self.round().await {
            if self.end != advanced.0 {
                advanced = (self.end, Instant::now());
            }
            if advanced.1.elapsed() > STORE_PATIENCE {
                return Parting::Unknown(format!("{error:#}"));
            }
            tokio::time::sleep(PACE).await;
        }
        Parting::Archive(self.until)
    }

    /// Gives the server all that is in the archive now.
    async fn round(&mut self) -> Result<()> {
        let Feed { agent, location, query, .. } = *self;
        // After a failure it is opened again, since its Secrets may have changed.
        let mut follower = match self.follower.take() {
            Some(follower) => follower,
            None => {
                let lineage = query.lineage.clone().context("no lineage is named")?;
                let folder = Folder { database: query.database.clone(), lineage };
                Follower::new(repository::open_with_api(agent, location).await?.read_only(), folder)
            }
        };
        let standby = engine(agent)?;
        let replayed =
            async || standby.standing().await.ok().map(|standing| standing.replayed.offset);
        let tail = promptly(follower.tail(self.end, replayed().await.unwrap_or(0))).await?;
        agent.update(|world| world.own.standby.known_end = tail.tip);
        let mut log = follower.read(&tail);
        while let Some((start, bytes)) = promptly(log.try_next()).await? {
            // A record may be longer than that, and then replay stands still until it is whole.
            let (mut pause, mut last) = (Pause::default(), (None, Instant::now()));
            while let Some(at) = replayed().await.filter(|at| at + BYTES_AHEAD < start) {
                if last.0 != Some(at) {
                    last = (Some(at), Instant::now());
                } else if last.1.elapsed() > 2 * POLL {
                    break;
                }
                pause.wait().await;
            }
            self.end = standby.append(&tail.history, self.end, start, bytes).await?;
        }
        drop(log);
        self.until = tail.until.max(self.until);
        ensure!(
            !tail.has_gap,
            "the archive lacks the log that comes next: create the standby anew"
        );
        self.follower = Some(follower);
        Ok(())
    }
}

async fn promptly<T>(reading: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STORE_PATIENCE, reading).await.ok().context("the store does not answer")?
}
