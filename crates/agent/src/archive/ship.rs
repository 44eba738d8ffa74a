//! Shipping the log, up to where the voters have acknowledged it.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use holdfast_api::record::Position;
use holdfast_engine::{Log, Server};
use holdfast_plan::recovery::{self, Span};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Archiver, Session, revision};
use crate::protocol::Protocol;

const PERIOD: Duration = Duration::from_secs(2);
/// With nothing to ship, it says so at growing intervals, up to this one.
const LONGEST_SILENCE: Duration = Duration::from_secs(50);
/// A new connection gets through sooner than one that has backed off.
const STORE_PATIENCE: Duration = Duration::from_secs(30);
/// Each is a few megabytes, and is in memory twice.
const CHUNKS_AT_ONCE: usize = 4;

impl<P: Protocol> Archiver<'_, P> {
    /// Returns when the repository's Secrets change.
    pub(super) async fn ship(&self, session: Session) -> Result<()> {
        let mut quiet_since = Instant::now();
        while self.agent.read(revision) == session.revision {
            let (round, leaving) = (Instant::now(), self.agent.read(|world| world.leaving));
            if let Some((end, time)) = P::acknowledged(self.agent).await {
                let last = self.state.lock().shipped.last().copied();
                let start = match last {
                    Some(span) => span.end,
                    None => self.resume_at(&session, end).await?,
                };
                if start < end {
                    self.ship_between(&session, start, end, time).await?;
                    quiet_since = round;
                } else if let Some(time) = time.filter(|_| start == end) {
                    let pause = if leaving { Duration::ZERO } else { quiet_since.elapsed() / 2 };
                    self.note_quiet(&session, end, time, pause.min(LONGEST_SILENCE)).await?;
                }
            }
            if leaving {
                self.agent.update(|world| world.progress.shipping = false);
            }
            self.agent
                .until_or(PERIOD.saturating_sub(round.elapsed()), |world| world.leaving != leaving)
                .await;
        }
        Ok(())
    }

    /// Where the last primary had got to. Listing the archive comes last, since it takes longer
    /// the larger that is.
    async fn resume_at(&self, session: &Session, end: u64) -> Result<u64> {
        let heard = self.agent.read(|world| world.archived);
        if let Some(shared) = session.history.shares(heard.epoch) {
            return Ok(heard.offset.min(shared));
        }
        let from = match self.agent.server.unarchived_from().await? {
            Some(from) => Some(from),
            None => {
                let listed = session.repository.outline(session.folder.clone()).await?.lineage;
                listed.spans(&session.history).last().map(|span| span.end)
            }
        };
        Ok(from.unwrap_or(end).min(end))
    }

    /// Only the last chunk has a time, and it is stored after the others, which may overtake each other.
    async fn ship_between(
        &self,
        session: &Session,
        start: u64,
        end: u64,
        time: Option<Timestamp>,
    ) -> Result<()> {
        let last = parking_lot::Mutex::new(None);
        let read = async |start: u64| match self
            .agent
            .server
            .read_log(&session.history, start, end)
            .await?
        {
            Some(log) if log.end < end => {
                let next = log.end;
                anyhow::Ok(Some((self.store(session, start, log, None), next)))
            }
            found => {
                *last.lock() = found.map(|log| (start, log));
                Ok(None)
            }
        };
        let stores = futures::stream::try_unfold(start, read).try_buffered(CHUNKS_AT_ONCE);
        stores.map_ok(|stored| self.note_stored(stored)).try_collect::<()>().await?;

        let (start, log) = match last.into_inner() {
            Some(last) => last,
            None => {
                tracing::error!(
                    "the server has dropped log that was not archived, so a new base backup is needed"
                );
                // It says how far the window before the gap reaches.
                promptly(session.repository.keep_quiet_note(&session.folder, self.epoch)).await?;
                (end, Log::from((end, Vec::new())))
            }
        };
        self.store(session, start, log, time).await.map(|stored| self.note_stored(stored))
    }

    /// Returns what it has stored, and the size of that before compression.
    async fn store(
        &self,
        Session { repository, folder, .. }: &Session,
        start: u64,
        mut log: Log,
        time: Option<Timestamp>,
    ) -> Result<(Span, u64)> {
        let (from, mut bytes) = (Position { epoch: self.epoch, offset: start }, log.content.len());
        for number in 1.. {
            let Some(part) = log.next_attachment().await? else { break };
            bytes += part.len();
            promptly(repository.put_attachment(folder, from, number, part)).await?;
        }
        let known = self.state.lock().shipped.last().map(|span| span.until);
        let time = time.map_or(Timestamp::UNIX_EPOCH, |time| time.max(known.unwrap_or(time)));
        let chunk =
            promptly(repository.put_chunk(folder, from, log.end, time, log.content)).await?;
        Ok((Span { start, end: chunk.end, until: chunk.time }, bytes as u64))
    }

    fn note_stored(&self, (span, bytes): (Span, u64)) {
        {
            let mut state = self.state.lock();
            recovery::extend(&mut state.shipped, span);
            (state.chunks, state.bytes) =
                (state.chunks + u64::from(bytes > 0), state.bytes + bytes);
            (state.ship_error, state.complete_at) = (None, state.complete_at.max(span.until));
        }
        let position = Position { epoch: self.epoch, offset: span.end };
        self.agent.update(|world| world.archived = position);
    }

    /// Moves the archive's time on, if `pause` has passed since that was last done.
    async fn note_quiet(
        &self,
        session: &Session,
        end: u64,
        time: Timestamp,
        pause: Duration,
    ) -> Result<()> {
        if self.state.lock().may_stay_silent(time, pause) {
            self.state.lock().complete_at = time;
            return Ok(());
        }
        let position = Position { epoch: self.epoch, offset: end };
        promptly(session.repository.note_quiet(&session.folder, position, time)).await?;
        self.note_stored((Span { start: end, end, until: time }, 0));
        Ok(())
    }
}

async fn promptly<T>(storing: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STORE_PATIENCE, storing).await.ok().context("the store does not answer")?
}
