//! Merging the chunks that have been shipped.

use std::time::Duration;

use anyhow::Result;
use holdfast_repo::{CHUNKS_PER_MERGE, Merger};
use tokio::time::Instant;

use super::{Archiver, Session, revision};
use crate::protocol::Protocol;
use crate::world::World;

/// After this all of the log is looked at again, for chunks that could not be deleted at first.
const ROUND: Duration = Duration::from_secs(24 * 3600);
const RETRY: Duration = Duration::from_secs(600);

impl<P: Protocol> Archiver<'_, P> {
    /// Returns when the repository's Secrets change, or it is time to start over.
    pub(super) async fn merge(&self, session: Session) -> Result<()> {
        self.state.lock().merge_error = None;
        let mut merger = Merger::new(session.repository, session.folder, session.history);
        let is_outdated = |world: &World<P>| revision(world) != session.revision;
        let (started, mut due) = (Instant::now(), CHUNKS_PER_MERGE);
        while started.elapsed() < ROUND {
            let is_due = |world: &World<P>| is_outdated(world) || self.state.lock().chunks >= due;
            let has_failed = self.state.lock().merge_error.is_some();
            match has_failed {
                true => self.agent.until_or(RETRY, is_due).await,
                false => self.agent.until(|world| is_due(world).then_some(())).await,
            }
            due = self.state.lock().chunks + CHUNKS_PER_MERGE;
            let outcome = tokio::select! {
                biased;
                () = self.agent.until(|world| is_outdated(world).then_some(())) => break,
                outcome = merger.catch_up() => outcome,
            };
            // The log can be restored all the same, and the next turn goes on where this one stopped.
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            self.state.lock().merge_error = outcome.clone().err();
            for why in outcome.unwrap_or_else(|why| vec![why]) {
                tracing::warn!("cannot merge all of the log: {why}");
            }
        }
        Ok(())
    }
}
