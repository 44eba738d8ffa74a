//! Listing the archive, and seeing to it that a recent base backup leads up to the log that is being shipped.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup;
use holdfast_api::database::Progress;
use holdfast_api::protocol::{BackupOutcome, BackupTask, Unproven};
use holdfast_engine::Server;
use holdfast_plan::recovery::renewal::Backups;
use holdfast_plan::recovery::{Base, Lineage};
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
/// Only a listing tells the stored size of the log, and is worth it after so much more.
const LEAST_BYTES_PER_LISTING: u64 = 64 << 20;
const UNLOGGED_POLL: Duration = Duration::from_secs(2);
const MAX_INCREMENTALS: u8 = 6;

/// What a listing says of the need for a backup.
struct Stock {
    /// The newest backup needs nothing but the key that now encrypts.
    has_present_key: bool,
    /// The stored log since that one, and its fingerprint of what the log leaves out.
    log_bytes: u64,
    unlogged: Option<String>,
}

impl<P: Protocol> Archiver<'_, P> {
    /// Returns once there is cause to look again.
    pub(super) async fn keep_base(&self, session: Session) -> Result<()> {
        // The shipping begins before the backup does, so that nothing lies between them.
        let mark = self.agent.until(|_| self.state.lock().shipped.last().copied()).await;
        let (finished, pruned) =
            self.agent.read(|world| (last_finished_backup(world), world.record_map.pruned.clone()));
        let shipped_bytes = self.state.lock().bytes;
        let (listing, stock) = list(&session).await?;
        let all = listing.backups.clone();
        let (gaps, leads_up) = {
            let mut state = self.state.lock();
            state.shipped.retain(|span| span.end >= mark.end);
            state.shipped.iter_mut().for_each(|span| span.start = span.start.max(mark.end));
            state.listing = Some(listing);
            let last = all.last().zip(state.spans().pop());
            (state.shipped.len(), last.is_some_and(|(base, span)| base.end.offset >= span.start))
        };
        if !leads_up || !stock.has_present_key {
            return self.take_base(&session, 0, LONGEST_PAUSE).await;
        }
        self.state.lock().base_error = None;

        let backups = Backups(&all);
        let is_outdated = async || {
            !backups.are_frequent(Timestamp::now())
                && self.agent.server.unlogged().await.is_ok_and(|now| now != stock.unlogged)
        };
        let is_due = backups.need_another(stock.log_bytes, Timestamp::now()) || is_outdated().await;
        if !is_due {
            let mut state = self.state.lock();
            (state.renewal_error, state.base_failures) = (None, 0);
        }
        let room = backups.log_allowance().saturating_sub(stock.log_bytes);
        let next_listing = shipped_bytes + room.max(LEAST_BYTES_PER_LISTING);
        let changed = |world: &World<P>| {
            self.state.lock().shipped.len() != gaps
                || last_finished_backup(world) > finished
                || world.record_map.pruned != pruned
                || revision(world) != session.revision
        };
        if is_due {
            // A gap must not wait for this, and another's backup makes it needless.
            let pause = self.pause(TRUSTED);
            self.agent.until_or(pause, changed).await;
            if !self.agent.read(changed) {
                // One that built on another's backup would keep that from being deleted.
                let builds_on = all.last().is_some_and(|newest| newest.automatic);
                let most = if builds_on { MAX_INCREMENTALS } else { 0 };
                let outcome = self.take_base(&session, most, Duration::ZERO).await;
                self.state.lock().renewal_error = outcome.err().map(|error| format!("{error:#}"));
            }
            return Ok(());
        }
        let has_grown = |world: &World<P>| changed(world) || self.state.lock().bytes > next_listing;
        let outdated = async {
            while !is_outdated().await {
                tokio::time::sleep(UNLOGGED_POLL).await;
            }
        };
        tokio::select! { _ = self.agent.until_or(TRUSTED, has_grown) => {} () = outdated => {} }
        Ok(())
    }

    /// A backup that keeps failing must not keep the disk and the store busy.
    fn pause(&self, longest: Duration) -> Duration {
        let doublings = self.state.lock().base_failures.checked_sub(1);
        doublings.map_or(Duration::ZERO, |count| FIRST_PAUSE * 2u32.pow(count.min(12))).min(longest)
    }

    async fn take_base(
        &self,
        session: &Session,
        max_incrementals: u8,
        longest_pause: Duration,
    ) -> Result<()> {
        let pause = self.pause(longest_pause);
        self.agent.until_or(pause, |world| revision(world) != session.revision).await;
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
            max_incrementals,
            logical: false,
            schedule: None,
            automatic: true,
            verify: true,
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
fn last_finished_backup<P: Protocol>(world: &World<P>) -> Option<String> {
    let reported = world.record_map.reports.values().flat_map(|report| &report.backups);
    let outcomes = world.progress.backups.iter().chain(reported);
    // One that has failed for a damaged page is stored all the same.
    outcomes
        .filter(|(_, outcome)| !matches!(outcome, BackupOutcome::Running(_)))
        .map(|(id, _)| id.clone())
        .max()
}

async fn list(Session { repository, folder, history, .. }: &Session) -> Result<(Listing, Stock)> {
    let contents = repository.outline(folder.clone()).await?;
    let newest = contents.lineage.backups.iter().max_by_key(|base| base.recency());
    let newest = newest.and_then(|base| contents.manifests.get(&base.id));
    let recipient = newest.and_then(|manifest| manifest.recipient.as_ref());
    let stock = Stock {
        has_present_key: recipient == repository.key().and_then(Key::name),
        log_bytes: contents.lineage.recent_log_bytes,
        unlogged: newest.and_then(|manifest| manifest.description.unlogged.clone()),
    };
    let mut lineage = readable(repository, &contents);
    let (epoch, latest) = (history.epoch, lineage.epochs.keys().last().copied().unwrap_or(0));
    ensure!(
        latest <= epoch,
        "the repository holds the log of epoch {latest}, and this is epoch {epoch}"
    );

    let mut earlier = Vec::new();
    for ancestor in &lineage.ancestors {
        match repository.outline(Folder { lineage: ancestor.clone(), ..folder.clone() }).await {
            Ok(contents) => {
                earlier.extend(readable(repository, &contents).windows_before(lineage.created_at))
            }
            // Status then leaves out its windows, which is no reason to go without a backup.
            Err(error) => tracing::warn!(ancestor, "{error:#}"),
        }
    }
    earlier.sort_by_key(|window| window.from.0);
    lineage.backups.retain(|base| history.includes(base.end));
    lineage.backups.sort_by_key(Base::recency);
    let unproven = Backups(&lineage.backups).to_drill(Timestamp::now()).and_then(|base| {
        let stored = backups::describe(folder, &base.id, contents.manifests.get(&base.id)?.clone());
        Some(Unproven { id: base.id.clone(), finished_at: base.finished_at, stored })
    });
    let (spans, history, backups) = (lineage.spans(history), history.clone(), lineage.backups);
    Ok((Listing { lineage: lineage.id, history, spans, backups, unproven, earlier }, stock))
}

/// Keeps only the backups after which the repository's key opens everything.
fn readable(repository: &Repository, Contents { lineage, manifests, .. }: &Contents) -> Lineage {
    let mut lineage = lineage.clone();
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
