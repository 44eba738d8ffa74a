//! Reading the write-ahead log's files.
//!
//! A server cannot be asked where its log ends while it is stopped, hung or still replaying, so
//! the agent finds out as recovery would: it follows valid records until one is not. Holdfast makes
//! each timeline's number its epoch.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use holdfast_api::record::{Epoch, Position};

use crate::files;

const RECORD_HEADER: usize = 24;
const CHECKSUM_AT: usize = 20;
const SHORT_PAGE_HEADER: u64 = 24;
const LONG_PAGE_HEADER: u64 = 40;
const CONTINUES_RECORD: u16 = 0x1;
const OVERWRITES_RECORD: u16 = 0x8;
/// The resource manager and the type of the record that skips the rest of a segment.
const SWITCH: (u8, u8) = (0, 0x40);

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

    /// Whether the segment is there from which a replay towards `timeline` would read `offset`.
    pub fn has_segment(&self, timeline: Epoch, offset: u64) -> Result<bool> {
        let segment_end = (offset / self.segment_size + 1) * self.segment_size;
        let writer = self.history(timeline)?.into_iter().find(|end| end.offset >= segment_end);
        Ok(self
            .folder
            .join(self.segment_name(writer.map_or(timeline, |end| end.epoch), offset))
            .exists())
    }

    pub fn oldest_offset(&self) -> Result<u64> {
        let start = |name: &String| {
            let hex = |range| u64::from_str_radix(name.get(range)?, 16).ok();
            (name.len() == 24).then_some(hex(8..16)? << 32 | (hex(16..24)? * self.segment_size))
        };
        Ok(files::list(&self.folder)?.iter().filter_map(start).min().unwrap_or(0))
    }

    pub fn history_file(&self, timeline: Epoch) -> PathBuf {
        self.folder.join(format!("{timeline:08X}.history"))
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

struct Record {
    start: u64,
    end: u64,
    previous: u64,
}

struct Reader<'a> {
    wal: &'a Wal,
    timeline: Epoch,
    segment: Option<(u64, File)>,
    page: Vec<u8>,
    page_start: Option<u64>,
}

impl<'a> Reader<'a> {
    fn new(wal: &'a Wal, timeline: Epoch) -> Self {
        Reader {
            wal,
            timeline,
            segment: None,
            page: vec![0; wal.page_size as usize],
            page_start: None,
        }
    }

    /// The record that follows one which ends at `at`, if it is whole and its checksum is right.
    fn record_at(&mut self, at: u64) -> Result<Option<Record>> {
        let mut at = at.next_multiple_of(8);
        'record: loop {
            if !self.load(at)? {
                return Ok(None);
            }
            if at.is_multiple_of(self.wal.page_size) {
                if self.flags() & CONTINUES_RECORD != 0 {
                    return Ok(None);
                }
                at += self.header_size(at);
            }
            let start = at;
            let length =
                u32::from_ne_bytes(field(&self.page, (at % self.wal.page_size) as usize)) as usize;
            if length < RECORD_HEADER {
                return Ok(None);
            }

            let (mut header, mut checksum, mut missing) =
                (Vec::with_capacity(RECORD_HEADER), 0, length);
            while missing > 0 {
                if at.is_multiple_of(self.wal.page_size) {
                    if !self.load(at)? {
                        return Ok(None);
                    }
                    // Crash recovery abandons a half-written record, and starts this page afresh.
                    if self.flags() & OVERWRITES_RECORD != 0 {
                        continue 'record;
                    }
                    if self.flags() & CONTINUES_RECORD == 0
                        || u32::from_ne_bytes(field(&self.page, 16)) as usize != missing
                    {
                        return Ok(None);
                    }
                    at += self.header_size(at);
                }
                let rest = &self.page[(at % self.wal.page_size) as usize..];
                let piece = &rest[..missing.min(rest.len())];
                let (of_header, of_body) =
                    piece.split_at(piece.len().min(RECORD_HEADER - header.len()));
                header.extend(of_header);
                checksum = crc32c::crc32c_append(checksum, of_body);
                missing -= piece.len();
                at += piece.len() as u64;
            }

            if crc32c::crc32c_append(checksum, &header[..CHECKSUM_AT])
                != u32::from_ne_bytes(field(&header, CHECKSUM_AT))
            {
                return Ok(None);
            }
            let alignment =
                if (header[17], header[16] & 0xf0) == SWITCH { self.wal.segment_size } else { 8 };
            let previous = u64::from_ne_bytes(field(&header, 8));
            return Ok(Some(Record { start, end: at.next_multiple_of(alignment), previous }));
        }
    }

    /// Loads the page that holds `at`. False if the log does not reach it.
    fn load(&mut self, at: u64) -> Result<bool> {
        let start = at - at % self.wal.page_size;
        if self.page_start != Some(start) {
            self.page_start = None;
            match self.read_page(start) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
                {
                    return Ok(false);
                }
                other => other.context("cannot read the log")?,
            }
            self.page_start = Some(start);
        }
        Ok(u64::from_ne_bytes(field(&self.page, 8)) == start)
    }

    fn read_page(&mut self, start: u64) -> std::io::Result<()> {
        let number = start / self.wal.segment_size;
        let file = match self.segment.take() {
            Some((open, file)) if open == number => file,
            _ => File::open(self.wal.folder.join(self.wal.segment_name(self.timeline, start)))?,
        };
        self.segment
            .insert((number, file))
            .1
            .read_exact_at(&mut self.page, start % self.wal.segment_size)
    }

    fn flags(&self) -> u16 {
        u16::from_ne_bytes(field(&self.page, 2))
    }

    fn header_size(&self, page_start: u64) -> u64 {
        if page_start.is_multiple_of(self.wal.segment_size) {
            LONG_PAGE_HEADER
        } else {
            SHORT_PAGE_HEADER
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

#[cfg(test)]
mod tests;
