//! Shipping the log, up to where the voters have acknowledged it.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{FutureExt, TryStreamExt};
use holdfast_api::protocol::record::Position;
use holdfast_engine::{Log, Server};
use holdfast_plan::recovery::{self, Span};
use holdfast_repo::Encoded;
use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::{Archiver, Session, revision};
use crate::protocol::Protocol;

const PERIOD: Duration = Duration::from_secs(2);
/// With nothing to ship, it says so at growing intervals, up to this one.
const LONGEST_SILENCE: Duration = Duration::from_secs(50);
/// A new connection gets through sooner than one that has backed off.
const STORE_PATIENCE: Duration = Duration::from_secs(30);
/// Each is a few megabytes before it is compressed.
const ENCODINGS_AT_ONCE: usize = 3;
const UPLOADS_AT_ONCE: usize = 16;
const BYTES_AT_ONCE: usize = 16 << 20;
/// Those share the link, which may be slow.
const SHARED_PATIENCE: Duration = Duration::from_secs(120);

/// A chunk, and the size of its content and its attachments before compression.
type Prepared = (Encoded, u64);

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
                anyhow::Ok(Some((self.prepare(session, start, log, None), next)))
            }
            found => {
                *last.lock() = found.map(|log| (start, log));
                Ok(None)
            }
        };
        let room = Semaphore::new(BYTES_AT_ONCE);
        let admit = async |prepared: Prepared| {
            let place = room.acquire_many(prepared.0.size().min(BYTES_AT_ONCE) as u32).await?;
            Ok(upload(session, prepared, SHARED_PATIENCE).inspect(move |_| drop(place)))
        };
        let prepared = futures::stream::try_unfold(start, read).try_buffered(ENCODINGS_AT_ONCE);
        let uploads = prepared.and_then(admit).try_buffered(UPLOADS_AT_ONCE);
        uploads.map_ok(|stored| self.note_stored(stored)).try_collect::<()>().await?;

        let (start, log) = match last.into_inner() {
            Some(last) => last,
            None => {
                tracing::error!(
                    "the server has dropped log that was not archived, so a new base backup is needed"
                );
                // It says how far the window before the gap reaches.
                within(
                    STORE_PATIENCE,
                    session.repository.keep_quiet_note(&session.folder, self.epoch),
                )
                .await?;
                (end, Log::from((end, Vec::new())))
            }
        };
        let prepared = self.prepare(session, start, log, time).await?;
        upload(session, prepared, STORE_PATIENCE).await.map(|stored| self.note_stored(stored))
    }

    /// Stores the attachments, which must be there before their chunk is.
    async fn prepare(
        &self,
        Session { repository, folder, .. }: &Session,
        start: u64,
        mut log: Log,
        time: Option<Timestamp>,
    ) -> Result<Prepared> {
        let (from, mut bytes) = (Position { epoch: self.epoch, offset: start }, log.content.len());
        for number in 1.. {
            let Some(part) = log.next_attachment().await? else { break };
            bytes += part.len();
            within(SHARED_PATIENCE, repository.put_attachment(folder, from, number, part)).await?;
        }
        let known = self.state.lock().shipped.last().map(|span| span.until);
        let time = time.map_or(Timestamp::UNIX_EPOCH, |time| time.max(known.unwrap_or(time)));
        Ok((repository.encode_chunk(from, log.end, time, log.content).await?, bytes as u64))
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
        within(STORE_PATIENCE, session.repository.note_quiet(&session.folder, position, time))
            .await?;
        self.note_stored((Span { start: end, end, until: time }, 0));
        Ok(())
    }
}

async fn upload(
    session: &Session,
    (encoded, bytes): Prepared,
    patience: Duration,
) -> Result<(Span, u64)> {
    let chunk = within(patience, session.repository.upload_chunk(&session.folder, encoded)).await?;
    Ok((Span { start: chunk.start, end: chunk.end, until: chunk.time }, bytes))
}

async fn within<T>(patience: Duration, storing: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(patience, storing).await.ok().context("the store does not answer")?
}
