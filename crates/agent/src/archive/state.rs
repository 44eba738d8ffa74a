//! What a primary knows of its archive, and what it reports of that.

use std::time::Duration;

use holdfast_api::backup::archive::{Listed, Recovery, Window, whole_second};
use holdfast_api::protocol::{ArchiveReport, Unproven};
use holdfast_plan::recovery::{self, Base, History, Span};
use jiff::Timestamp;

/// A store that hangs gives no error, so an archive that is this far behind counts as failing.
const BEHIND: Duration = Duration::from_secs(20);
/// How many windows and backups status shows.
const LISTED: usize = 20;

#[derive(Default)]
pub struct State {
    pub listing: Option<Listing>,
    /// What has been shipped since the listing began.
    pub shipped: Vec<Span>,
    /// How many chunks this primary has shipped, and their size before compression.
    pub chunks: u64,
    pub bytes: u64,
    /// When it last knew every commit to be shipped. The archive of a quiet database may say less.
    pub complete_at: Timestamp,
    pub ship_error: Option<String>,
    pub base_error: Option<String>,
    pub renewal_error: Option<String>,
    pub merge_error: Option<String>,
    pub base_failures: u32,
}

pub struct Listing {
    pub lineage: String,
    pub history: History,
    pub spans: Vec<Span>,
    /// Those of this history from which the present key can restore, by their recency.
    pub backups: Vec<Base>,
    pub unproven: Option<Unproven>,
    /// The windows of its ancestors.
    pub earlier: Vec<Window>,
}

impl State {
    pub fn spans(&self) -> Vec<Span> {
        let listed = self.listing.iter().flat_map(|listing| &listing.spans);
        let mut all: Vec<_> = listed.chain(&self.shipped).copied().collect();
        all.sort_by_key(|span| span.start);
        let mut spans = Vec::new();
        all.into_iter().for_each(|span| recovery::extend(&mut spans, span));
        spans
    }

    /// The time up to which it has shipped every commit, or else when it `started` to try.
    pub fn until(&self, started: Timestamp) -> Timestamp {
        self.complete_at.max(started)
    }

    /// A new backup opens its window only once the archive's time has passed it.
    pub fn may_stay_silent(&self, now: Timestamp, pause: Duration) -> bool {
        let Some(known) = self.shipped.last().map(|span| span.until) else { return false };
        let backups = self.listing.iter().flat_map(|listing| &listing.backups);
        let newest = backups.map(|base| base.finished_at.as_second()).max();
        now.duration_since(known).unsigned_abs() < pause
            && newest < Some(known.as_second())
            && self.ship_error.is_none()
    }

    pub fn report(
        &self,
        repository: &str,
        started: Timestamp,
        now: Timestamp,
    ) -> Option<ArchiveReport> {
        let behind = now.duration_since(self.until(started)).unsigned_abs() > BEHIND;
        let stalled = self
            .ship_error
            .clone()
            .or(behind.then(|| "the store, or the replicas, do not keep up".into()));
        let stalled = stalled.map(|why| format!("the log is not being archived: {why}"));
        let failed =
            self.base_error.as_ref().map(|why| format!("no base backup is assured: {why}"));

        let mut recovery = Recovery { repository: repository.into(), ..Recovery::default() };
        if let Some(Listing { lineage, history, backups, earlier, .. }) = &self.listing {
            let (spans, mut windows) = (self.spans(), earlier.clone());
            for (at, span) in spans.iter().enumerate() {
                let open = at + 1 == spans.len() && stalled.is_none();
                let window = recovery::window(lineage, history, span, backups);
                windows.extend(window.map(|window| Window {
                    until: window.until.clone().filter(|_| !open),
                    ..window
                }));
            }
            let listed = |base: &Base| Listed {
                backup_id: base.id.clone(),
                finished_at: whole_second(base.finished_at),
                stored_bytes: base.stored_bytes,
                incremental: !base.parents.is_empty(),
            };
            recovery.windows = windows.split_off(windows.len().saturating_sub(LISTED));
            let sound = Vec::from_iter(backups.iter().filter(|base| base.is_sound()).map(listed));
            recovery.backups = sound[sound.len().saturating_sub(LISTED)..].into();
        }
        let trouble = stalled.or(failed);
        let newest = self.listing.as_ref().and_then(|listing| listing.backups.last());
        let damage = newest.and_then(|Base { id, damage, .. }| {
            damage.as_ref().map(|why| format!("the newest backup, {id}, is damaged: {why}"))
        });
        let renewal =
            self.renewal_error.as_ref().map(|why| format!("a newer base backup failed: {why}"));
        let merging =
            self.merge_error.as_ref().map(|why| format!("its log is not being merged: {why}"));
        let caveat = renewal.or(merging);
        let unproven = self.listing.as_ref().and_then(|listing| listing.unproven.clone());
        let is_known = self.listing.is_some() || trouble.is_some();
        is_known.then_some(ArchiveReport { recovery, trouble, damage, caveat, unproven })
    }
}
