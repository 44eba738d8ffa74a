//! Shipping the log, up to where the voters have acknowledged it.

use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::record::Position;
use holdfast_engine::Server;
use holdfast_plan::recovery::{self, Chunk, Span};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Archiver, Session, revision};
use crate::protocol::Protocol;

const PERIOD: Duration = Duration::from_secs(2);
/// With nothing to ship, an empty chunk says so this often. Only that lets a restore to a time
/// tell a quiet database from a missing log.
const IDLE_PERIOD: Duration = Duration::from_secs(10);
/// A new connection gets through sooner than one that has backed off.
const STORE_PATIENCE: Duration = Duration::from_secs(30);

impl<P: Protocol> Archiver<'_, P> {
    /// Returns when the repository's Secrets change.
    pub(super) async fn ship(&self, session: Session) -> Result<()> {
        let mut last_empty: Option<Chunk> = None;
        while self.agent.read(revision) == session.revision {
            let (round, leaving) = (Instant::now(), self.agent.read(|world| world.leaving));
            if let Some((end, time)) = P::acknowledged(self.agent).await {
                self.ship_up_to(&session, end, time, &mut last_empty).await?;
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

    /// `last_empty` is the empty chunk that the next one outdates.
    async fn ship_up_to(
        &self,
        session: &Session,
        end: u64,
        time: Option<Timestamp>,
        last_empty: &mut Option<Chunk>,
    ) -> Result<()> {
        let last = self.state.lock().shipped.last().copied();
        let (mut start, known) = match last {
            Some(span) => (span.end, span.until),
            None => (self.resume_at(session, end).await?, Timestamp::UNIX_EPOCH),
        };
        if start > end || start == end && !time.is_some_and(|time| self.is_due(known, time)) {
            return Ok(());
        }
        loop {
            let read = match start < end {
                true => self.agent.server.read_log(&session.history, start, end).await?,
                false => Some((end, Vec::new()).into()),
            };
            let Some(mut log) = read else {
                tracing::error!(
                    "the server has dropped log that was not archived, so a new base backup is needed"
                );
                // It says how far the window before the gap reaches, so nothing outdates it.
                *last_empty = None;
                start = end;
                continue;
            };
            let (reached, from) = (log.end, Position { epoch: self.epoch, offset: start });
            let time = time.filter(|_| reached == end).map_or(known, |time| time.max(known));
            for number in 1.. {
                let Some(part) = log.next_attachment().await? else { break };
                promptly(session.repository.put_attachment(&session.folder, from, number, part))
                    .await?;
            }
            let chunk = promptly(session.repository.put_chunk(
                &session.folder,
                from,
                reached,
                time,
                log.content,
            ))
            .await?;
            {
                let mut state = self.state.lock();
                recovery::extend(
                    &mut state.shipped,
                    Span { start, end: reached, until: chunk.time },
                );
                (state.ship_error, state.chunks) = (None, state.chunks + 1);
            }
            self.agent.update(|world| world.archived = Position { offset: reached, ..from });
            if reached == end {
                let empty = (chunk.start == chunk.end).then_some(chunk);
                if let Some(outdated) = std::mem::replace(last_empty, empty) {
                    // Left behind it is merely useless, as it is where deleting is not allowed.
                    let outdated = [outdated];
                    let deleting = session.repository.delete_chunks(&session.folder, &outdated);
                    let _ = tokio::time::timeout(PERIOD, deleting).await;
                }
                return Ok(());
            }
            start = reached;
        }
    }

    /// A new backup opens its window only once the archive's time has passed it.
    fn is_due(&self, known: Timestamp, now: Timestamp) -> bool {
        let state = self.state.lock();
        let backups = state.listing.iter().flat_map(|listing| &listing.backups);
        let newest = backups.map(|base| base.finished_at.as_second()).max();
        now.duration_since(known).unsigned_abs() >= IDLE_PERIOD || newest >= Some(known.as_second())
    }
}

async fn promptly<T>(storing: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STORE_PATIENCE, storing).await.ok().context("the store does not answer")?
}
