//! Listing the archive, and seeing to it that a base backup leads up to the log that is being shipped.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup;
use holdfast_api::database::Progress;
use holdfast_api::instance::{BackupOutcome, BackupTask};
use holdfast_plan::recovery::Lineage;
use holdfast_repo::{Contents, Folder, Key, Meter, Repository};
use jiff::Timestamp;

use super::state::Listing;
use super::{Archiver, Session, revision};
use crate::backups;
use crate::protocol::Protocol;
use crate::world::World;

/// After this the repository is listed afresh, which shows what someone has removed from it.
const TRUSTED: Duration = Duration::from_secs(6 * 3600);
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);

impl<P: Protocol> Archiver<'_, P> {
    /// Returns once there is cause to look again.
    pub(super) async fn keep_base(&self, session: Session) -> Result<()> {
        // The shipping begins before the backup does, so that nothing lies between them.
        let mark = self.agent.until(|_| self.state.lock().shipped.last().copied()).await;
        let (completed, pruned) =
            self.agent.read(|world| (completed_backups(world), world.board.pruned.clone()));
        let (listing, has_present_key) = list(&session).await?;
        let (gaps, needed) = {
            let mut state = self.state.lock();
            state.shipped.retain(|span| span.end >= mark.end);
            state.shipped.iter_mut().for_each(|span| span.start = span.start.max(mark.end));
            let newest = listing
                .backups
                .iter()
                .map(|base| base.end)
                .filter(|end| session.history.includes(*end))
                .max();
            state.listing = Some(listing);
            let leads_up = newest
                .zip(state.spans().last())
                .is_some_and(|(end, span)| end.offset >= span.start);
            (state.shipped.len(), !leads_up || !has_present_key)
        };
        if needed {
            return self.take_base(&session).await;
        }
        {
            let mut state = self.state.lock();
            (state.base_error, state.base_failures) = (None, 0);
        }
        let changed = |world: &World<P>| {
            self.state.lock().shipped.len() != gaps
                || completed_backups(world) > completed
                || world.board.pruned != pruned
                || revision(world) != session.revision
        };
        self.agent.until_or(TRUSTED, changed).await;
        Ok(())
    }

    async fn take_base(&self, session: &Session) -> Result<()> {
        // A backup that keeps failing must not keep the disk and the store busy.
        let failures = self.state.lock().base_failures;
        if let Some(doublings) = failures.checked_sub(1) {
            let pause = (FIRST_PAUSE * 2u32.pow(doublings.min(8))).min(LONGEST_PAUSE);
            self.agent.until_or(pause, |world| revision(world) != session.revision).await;
        }
        if self.agent.read(revision) != session.revision {
            self.state.lock().base_failures = 0;
            return Ok(());
        }
        // It counts as failed until it is seen in the repository.
        self.state.lock().base_failures += 1;

        let archive =
            self.agent.read(|world| world.config.archive.clone()).context("nothing is archived")?;
        let task = BackupTask {
            id: backup::new_id(Timestamp::now(), &crate::random_id()),
            agent: self.agent.id.clone(),
            repository: self.location.clone(),
            image: archive.image,
            max_incrementals: 0,
            logical: false,
            schedule: None,
            automatic: true,
            verify: false,
        };
        let meter = Meter::default();
        let note = |world: &mut World<P>, percent: Option<u8>| {
            world.progress.measured =
                percent.map(|percent| Progress { step: "taking a base backup".into(), percent });
        };
        let work = backups::take(self.agent, &session.repository, &session.folder, &task, &meter);
        self.agent.metered(&meter, note, work).await?;
        tracing::info!(backup = task.id, "took a base backup");
        Ok(())
    }
}

/// The latest, since IDs sort by age.
fn completed_backups<P: Protocol>(world: &World<P>) -> Option<String> {
    let reported = world.board.reports.values().flat_map(|report| &report.backups);
    let outcomes = world.progress.backups.iter().chain(reported);
    outcomes
        .filter(|(_, outcome)| matches!(outcome, BackupOutcome::Completed(_)))
        .map(|(id, _)| id.clone())
        .max()
}

/// Also says whether the newest backup needs nothing but the key that now encrypts.
async fn list(Session { repository, folder, history, .. }: &Session) -> Result<(Listing, bool)> {
    let contents = repository.outline(folder.clone()).await?;
    let newest = contents.lineage.backups.iter().max_by_key(|base| base.end);
    let recipient = newest.and_then(|base| contents.manifests.get(&base.id)?.recipient.as_ref());
    let has_present_key = recipient == repository.key().and_then(Key::name);
    let lineage = readable(repository, contents);
    let (epoch, latest) = (history.epoch, lineage.epochs.keys().last().copied().unwrap_or(0));
    ensure!(
        latest <= epoch,
        "the repository holds the log of epoch {latest}, and this is epoch {epoch}"
    );

    let mut earlier = Vec::new();
    for ancestor in &lineage.ancestors {
        match repository.outline(Folder { lineage: ancestor.clone(), ..folder.clone() }).await {
            Ok(contents) => {
                earlier.extend(readable(repository, contents).windows_before(lineage.created_at))
            }
            // Status then leaves out its windows, which is no reason to go without a backup.
            Err(error) => tracing::warn!(ancestor, "{error:#}"),
        }
    }
    earlier.sort_by_key(|window| window.from.0);
    let (spans, history) = (lineage.spans(history), history.clone());
    Ok((
        Listing { lineage: lineage.id, history, spans, backups: lineage.backups, earlier },
        has_present_key,
    ))
}

/// Keeps only the backups after which the repository's key opens everything.
fn readable(repository: &Repository, Contents { mut lineage, manifests, .. }: Contents) -> Lineage {
    let locked_log =
        lineage.chunks.iter().filter(|chunk| !repository.opens(chunk)).map(|chunk| chunk.end);
    let locked =
        manifests.values().filter(|one| !one.is_logical() && repository.check_key(one).is_err());
    let last_locked = locked
        .map(|manifest| manifest.description.log_end.saturating_add(1))
        .chain(locked_log)
        .max();
    lineage.backups.retain(|base| Some(base.end.offset) >= last_locked);
    lineage
}
