//! One history of a database as a repository holds it, and the times that it can be restored to.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_api::backup::archive::{Window, whole_second};
use holdfast_api::protocol::record::{Epoch, Position};
use jiff::{SignedDuration, Timestamp};

#[derive(Clone, Debug, Default)]
pub struct Lineage {
    pub id: String,
    pub created_at: Option<Timestamp>,
    /// The lineages of the same database whose place it took.
    pub follows: Vec<String>,
    /// Those of them that its data came from, or that it replaced in a running database, and theirs.
    pub ancestors: Vec<String>,
    pub backups: Vec<Base>,
    /// The logical backups, which no log continues.
    pub dumps: Vec<Base>,
    /// By the backup's ID: why its manifest cannot be used.
    pub damaged_backups: BTreeMap<String, String>,
    /// The backups that have no manifest, or none yet.
    pub unfinished: Vec<Unfinished>,
    /// For each epoch: where the earlier ones end in its log, unless that is missing or damaged.
    pub epochs: BTreeMap<Epoch, Option<Vec<Position>>>,
    pub chunks: Vec<Chunk>,
    /// The stored size of those that go beyond every backup.
    pub recent_log_bytes: u64,
}

/// A complete backup.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Base {
    pub id: String,
    pub end: Position,
    pub finished_at: Timestamp,
    pub stored_bytes: u64,
    /// The IDs of the backups that it builds on, the full one first.
    pub parents: Vec<String>,
    /// The schedule that took it.
    pub schedule: Option<String>,
    /// The database took it for its archive. With neither, a person may have.
    pub automatic: bool,
    /// When a drill last passed it or found it damaged.
    pub drilled_at: Option<Timestamp>,
    /// What that drill, or the backup itself, found wrong.
    pub damage: Option<String>,
    /// A fingerprint of what it holds and the log does not.
    pub unlogged: Option<String>,
}

impl Base {
    pub fn is_sound(&self) -> bool {
        self.damage.is_none()
    }

    pub fn proven_at(&self) -> Option<Timestamp> {
        self.drilled_at.filter(|_| self.is_sound())
    }

    /// Sorts backups by how recent their data is. Those of a quiet database end at one position.
    pub fn recency(&self) -> (Position, Timestamp) {
        (self.end, self.finished_at)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unfinished {
    pub id: String,
    pub started_at: Timestamp,
    pub parents: Vec<String>,
}

/// A stretch of the log, as the primary of `epoch` had it. Chunks may overlap, and an empty one
/// only moves the time on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub epoch: Epoch,
    pub start: u64,
    pub end: u64,
    /// Every commit that was acknowledged before this time lies before `end`. What lies before
    /// the first chunk with this time was written before it. The year 1970 promises nothing.
    pub time: Timestamp,
    /// Fingerprints of the stored object, and of the key that it is encrypted to.
    pub digest: u64,
    pub key: Option<u32>,
    pub tier: Tier,
}

/// How often a chunk's content has been merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// As it was shipped.
    #[default]
    Single,
    /// Merged, and to be merged again.
    Interim,
    Final,
}

impl Chunk {
    /// An entry of the log that is too large for one chunk goes on in attachments. Each is named as
    /// an empty chunk at the entry's offset, with its number, from 1, in place of a time.
    pub fn attachment(&self) -> Option<u32> {
        let number = u32::try_from(self.time.as_millisecond()).ok();
        number.filter(|number| *number > 0 && *number < 1 << 16 && self.start == self.end)
    }

    pub fn has_content(&self) -> bool {
        self.start < self.end || self.attachment().is_some()
    }

    /// Makes this one stand for `next` too, if that changes no window. `fork` is where its epoch ends.
    pub fn absorb(&mut self, next: &Chunk, fork: u64) -> bool {
        let joins = (self.epoch, self.key) == (next.epoch, next.key)
            && (self.start..=self.end).contains(&next.start)
            && next.start < next.end
            && self.end.max(next.end) <= fork;
        if joins {
            (self.end, self.time) = (self.end.max(next.end), self.time.max(next.time));
        }
        joins
    }
}

/// The log of `epoch`, and where each of its ancestors ends in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub epoch: Epoch,
    pub forks: Vec<Position>,
}

impl History {
    /// How far the log of `epoch` is the same as this one.
    pub fn shares(&self, epoch: Epoch) -> Option<u64> {
        let fork = self.forks.iter().find(|fork| fork.epoch == epoch);
        fork.map(|fork| fork.offset).or((epoch == self.epoch).then_some(u64::MAX))
    }

    pub fn includes(&self, position: Position) -> bool {
        self.shares(position.epoch) >= Some(position.offset)
    }

    /// The epoch that wrote what lies just before `offset`.
    pub fn writer_before(&self, offset: u64) -> Epoch {
        self.forks.iter().find(|fork| fork.offset >= offset).map_or(self.epoch, |fork| fork.epoch)
    }

    /// The history of one of its ancestors.
    pub fn of(&self, epoch: Epoch) -> History {
        let forks = self.forks.iter().copied().filter(|fork| fork.epoch < epoch);
        History { epoch, forks: forks.collect() }
    }
}

/// A stretch of the log with no gap, which holds every commit from its start up to `until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub until: Timestamp,
}

impl Span {
    pub fn continues(&self, base: &Base) -> bool {
        (self.start..=self.end).contains(&base.end.offset)
    }
}

/// Adds to `spans` one that starts no earlier than any of them.
pub fn extend(spans: &mut Vec<Span>, next: Span) {
    match spans.last_mut() {
        Some(last) if next.start <= last.end => {
            (last.end, last.until) = (last.end.max(next.end), last.until.max(next.until));
        }
        _ => spans.push(next),
    }
}

impl Lineage {
    pub fn is_empty(&self) -> bool {
        !self.is_physical() && self.dumps.is_empty()
    }

    /// Whether it has anything but logical backups.
    pub(super) fn is_physical(&self) -> bool {
        !(self.backups.is_empty() && self.damaged_backups.is_empty() && self.epochs.is_empty())
    }

    /// Whether there is a manifest of this backup, be it damaged.
    pub fn holds(&self, id: &str) -> bool {
        self.backups.iter().chain(&self.dumps).any(|base| base.id == id)
            || self.damaged_backups.contains_key(id)
    }

    /// Marks the backups that build on a damaged one, unless a drill has passed them.
    pub fn pass_damage_on(&mut self) {
        let damaged = self.backups.iter().filter(|base| !base.is_sound());
        let damaged: BTreeSet<_> = damaged.map(|base| base.id.clone()).collect();
        for base in self.backups.iter_mut().filter(|base| base.drilled_at.is_none()) {
            let parent = base.parents.iter().find(|id| damaged.contains(*id));
            let inherited = parent.map(|id| format!("it builds on {id}, which is damaged"));
            base.damage = base.damage.take().or(inherited);
        }
    }

    /// The latest epoch decides what belongs to the database. Fails with an epoch that does not say.
    pub fn history(&self) -> Result<History, Epoch> {
        match self.epochs.last_key_value() {
            Some((epoch, forks)) => {
                Ok(History { epoch: *epoch, forks: forks.clone().ok_or(*epoch)? })
            }
            None => Ok(History::default()),
        }
    }

    /// The chunks of `history` by their start, each with the offset up to which it counts.
    pub fn log(&self, history: &History) -> Vec<(Chunk, u64)> {
        let counted = |chunk: &Chunk| {
            let end = chunk.end.min(history.shares(chunk.epoch)?);
            // A deposed primary cannot know that nothing has been committed.
            (end > chunk.start || chunk.epoch == history.epoch).then_some((*chunk, end))
        };
        let mut log: Vec<_> = self
            .chunks
            .iter()
            .filter(|chunk| chunk.attachment().is_none())
            .filter_map(counted)
            .collect();
        log.sort_by_key(|(chunk, end)| (chunk.start, std::cmp::Reverse((*end, chunk.tier))));
        log
    }

    pub fn spans(&self, history: &History) -> Vec<Span> {
        let mut spans = Vec::new();
        for (chunk, end) in self.log(history) {
            let until = if end == chunk.end { chunk.time } else { Timestamp::UNIX_EPOCH };
            extend(&mut spans, Span { start: chunk.start, end, until });
        }
        // Chunks are stored in parallel, and only the last of a round has a time. Until that is
        // there, what lies beyond a hole was never promised.
        while spans.len() > 1 && spans.pop_if(|last| last.until == Timestamp::UNIX_EPOCH).is_some()
        {
        }
        spans
    }

    pub fn windows(&self) -> Vec<Window> {
        let Ok(history) = self.history() else { return Vec::new() };
        let spans = self.spans(&history);
        spans.iter().filter_map(|span| window(&self.id, &history, span, &self.backups)).collect()
    }

    /// Its windows, as far as they are part of the past of a lineage that began at `successor`.
    pub fn windows_before(&self, successor: Option<Timestamp>) -> Vec<Window> {
        let Some(end) = successor.map(whole_second) else { return Vec::new() };
        let earlier = self.windows().into_iter().filter(|window| window.from <= end);
        earlier
            .map(|window| Window { until: window.until.clone().min(Some(end.clone())), ..window })
            .collect()
    }

    /// When its database last wrote to it.
    pub fn last_active(&self) -> Option<Timestamp> {
        let backups = self.backups.iter().chain(&self.dumps).map(|base| base.finished_at);
        self.chunks.iter().map(|chunk| chunk.time).chain(backups).max()
    }
}

/// The whole seconds that `span` can restore, from the earliest sound one of `backups` that it continues.
pub fn window(lineage: &str, history: &History, span: &Span, backups: &[Base]) -> Option<Window> {
    let usable = backups.iter().filter(|base| history.includes(base.end) && span.continues(base));
    let earliest = usable.filter(|base| base.is_sound()).map(|base| base.finished_at).min()?;
    let from = whole_second(earliest.checked_add(SignedDuration::from_nanos(999_999_999)).ok()?);
    let until = whole_second(span.until);
    (from <= until).then(|| Window { lineage: lineage.into(), from, until: Some(until) })
}
