//! Reading the write-ahead log's files.
//!
//! A server cannot be asked where its log ends while it is stopped, hung or still replaying, so
//! the agent finds out as recovery would: it follows valid records until one is not. Holdfast makes
//! each timeline's number its epoch.

mod append;
mod changes;
mod reader;
mod spool;
mod tablespaces;

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_plan::recovery::History;

use crate::files;
pub use changes::Changes;
use reader::Reader;
pub use spool::{Spool, measure};

pub fn format_lsn(offset: u64) -> String {
    format!("{:X}/{:X}", offset >> 32, offset & 0xffff_ffff)
}

pub fn parse_lsn(text: &str) -> Result<u64> {
    let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
    let parsed = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
    parsed.with_context(|| format!("`{text}` is not a position in the log"))
}

#[derive(Clone)]
pub struct Wal {
    pub folder: PathBuf,
    segment_size: u64,
    page_size: u64,
}

impl Wal {
    pub fn new(folder: PathBuf, segment_size: u64, page_size: u64) -> Result<Self> {
        let sane = page_size.is_power_of_two()
            && (1 << 10..=1 << 16).contains(&page_size)
            && segment_size.is_power_of_two()
            && (1 << 20..=1 << 30).contains(&segment_size);
        ensure!(sane, "the control file gives impossible sizes for the log");
        Ok(Wal { folder, segment_size, page_size })
    }

    /// The names of the segments that hold the offsets from `start` up to `end`.
    pub fn segments(&self, timeline: Epoch, start: u64, end: u64) -> Vec<String> {
        let numbers = start / self.segment_size..end.div_ceil(self.segment_size);
        numbers.map(|number| self.segment_name(timeline, number * self.segment_size)).collect()
    }

    pub fn segment_size(&self) -> u64 {
        self.segment_size
    }

    pub fn same_segment(&self, one: u64, other: u64) -> bool {
        one / self.segment_size == other / self.segment_size
    }

    fn segment_name(&self, timeline: Epoch, offset: u64) -> String {
        format!(
            "{timeline:08X}{:08X}{:08X}",
            offset >> 32,
            (offset & 0xffff_ffff) / self.segment_size
        )
    }

    pub fn segment_around(&self, offset: u64) -> Range<u64> {
        let start = offset - offset % self.segment_size;
        start..start.saturating_add(self.segment_size)
    }

    /// The segment from which a replay of `history` reads `offset`. A timeline has its own copy of
    /// the one in which it begins.
    pub fn segment_in(&self, history: &History, offset: u64) -> PathBuf {
        let timeline = history.writer_before(self.segment_around(offset).end);
        self.folder.join(self.segment_name(timeline, offset))
    }

    pub fn oldest_offset(&self) -> Result<u64> {
        let start = |name: &String| {
            let hex = |range| u64::from_str_radix(name.get(range)?, 16).ok();
            (name.len() == 24).then_some(hex(8..16)? << 32 | (hex(16..24)? * self.segment_size))
        };
        Ok(files::list(&self.folder)?.iter().filter_map(start).min().unwrap_or(0))
    }

    /// Removes the segments that were recycled for after `end`, and the files of later timelines.
    pub fn remove_after(&self, end: Position) -> Result<()> {
        let last = self.segment_name(end.epoch, end.offset.saturating_sub(1));
        let is_later = |name: &&String| {
            let is_of_log = name.len() == 24 || name.ends_with(".history");
            is_of_log
                && (name.get(..8) > last.get(..8)
                    || name.len() == 24 && name.get(8..) > last.get(8..))
        };
        files::list(&self.folder)?
            .iter()
            .filter(is_later)
            .try_for_each(|name| files::remove(&self.folder.join(name)))
    }

    pub fn history_file(&self, timeline: Epoch) -> PathBuf {
        self.folder.join(format!("{timeline:08X}.history"))
    }

    /// Gives each of these timelines a history file. A server looks no further than the first without one.
    pub fn fill_history(&self, timelines: Range<Epoch>) -> Result<()> {
        let mut missing =
            timelines.map(|skipped| self.history_file(skipped)).filter(|file| !file.exists());
        missing.try_for_each(|file| {
            files::replace_durably(&file, "# No primary of this history had this epoch.\n")
        })
    }

    /// Writes the history files of the timelines after `known`.
    pub fn write_history(&self, history: &History, known: Epoch) -> Result<()> {
        let epochs = history.forks.iter().map(|fork| fork.epoch).chain([history.epoch]);
        for epoch in epochs.filter(|epoch| *epoch > known) {
            let line = |fork: &Position| {
                format!("{}\t{}\tfailover\n", fork.epoch, format_lsn(fork.offset))
            };
            let text: String = history.of(epoch).forks.iter().map(line).collect();
            files::replace_durably(&self.history_file(epoch), text)?;
        }
        self.fill_history(known + 1..history.epoch)
    }

    /// The end of the record at `start`, if that is the last of a server that stopped cleanly.
    pub fn end_of_shutdown(&self, start: Position) -> Result<Option<u64>> {
        let record = Reader::new(self, start.epoch).record_at(start.offset)?;
        Ok(record.filter(|record| record.is_shutdown).map(|record| record.end))
    }

    /// The timelines that have a history file, in rising order.
    pub fn timelines(&self) -> Result<Vec<Epoch>> {
        let timeline =
            |name: &String| Epoch::from_str_radix(name.strip_suffix(".history")?, 16).ok();
        Ok(files::list(&self.folder)?.iter().filter_map(timeline).collect())
    }

    /// Where each of a timeline's ancestors ends.
    pub fn history(&self, timeline: Epoch) -> Result<Vec<Position>> {
        let text = match std::fs::read_to_string(self.history_file(timeline)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other?,
        };
        let entry = |line: &str| {
            let mut fields = line.split_whitespace();
            Some(Position {
                epoch: fields.next()?.parse().ok()?,
                offset: parse_lsn(fields.next()?).ok()?,
            })
        };
        Ok(text.lines().filter_map(entry).collect())
    }

    /// The last timeline from `known` on that holds a record, and where it begins.
    pub fn last_timeline(&self, known: Epoch) -> Result<Position> {
        for timeline in self.timelines()?.into_iter().rev().filter(|timeline| *timeline > known) {
            // A replica fetches a history file before any of that timeline's records.
            if let Some(fork) = self.history(timeline)?.pop()
                && Reader::new(self, timeline).record_at(fork.offset)?.is_some()
            {
                return Ok(Position { epoch: timeline, offset: fork.offset });
            }
        }
        Ok(Position { epoch: known, offset: 0 })
    }

    /// The end of the last whole record, made durable. A record starts at `checkpoint`; `replayed`
    /// is the end of a later one, and only shortens the search.
    pub fn durable_end(&self, checkpoint: Position, replayed: Option<u64>) -> Result<Position> {
        let last = self.last_timeline(checkpoint.epoch)?;
        let certain = last.offset.max(checkpoint.offset);
        let mut reader = Reader::new(self, last.epoch);

        // A recycled segment still holds valid old records, which only their link to the previous
        // record gives away. An old one links to at least a segment back.
        let start = match replayed.filter(|replayed| *replayed > certain) {
            Some(replayed) => match reader.record_at(replayed)? {
                Some(record)
                    if record.start.saturating_sub(record.previous) >= self.segment_size =>
                {
                    certain
                }
                _ => replayed,
            },
            None => certain,
        };
        let (mut end, mut previous) = (start, None);
        while let Some(record) = reader.record_at(end)?
            && previous.is_none_or(|previous| previous == record.previous)
        {
            (end, previous) = (record.end, Some(record.start));
        }
        ensure!(end > certain, "the log is damaged at {}", format_lsn(certain));

        for name in self.segments(last.epoch, start, end) {
            File::open(self.folder.join(&name))
                .and_then(|file| file.sync_data())
                .with_context(|| format!("cannot sync {name}"))?;
        }
        Ok(Position { epoch: last.epoch, offset: end })
    }
}

#[cfg(test)]
mod tests;
