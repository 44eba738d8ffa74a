//! Following the log's records across its pages and segments.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use holdfast_api::protocol::record::Epoch;

use super::Wal;

pub const RECORD_HEADER: usize = 24;
pub const CHECKSUM_AT: usize = 20;
const SHORT_PAGE_HEADER: u64 = 24;
const LONG_PAGE_HEADER: u64 = 40;
const CONTINUES_RECORD: u16 = 0x1;
const OVERWRITES_RECORD: u16 = 0x8;
/// The resource manager and the type of the record that skips the rest of a segment.
const SWITCH: (u8, u8) = (0, 0x40);
const SHUTDOWN: (u8, u8) = (0, 0x00);
const NEW_TABLESPACE: (u8, u8) = (5, 0x00);
/// The same for a commit, and for that of a prepared transaction.
const COMMITS: [(u8, u8); 2] = [(1, 0x00), (1, 0x30)];
/// Of a record: enough for the headers of the most blocks that it can name.
const KEPT: usize = 1024;
/// The server counts microseconds from the year 2000.
const SERVER_ERA: i64 = 946_684_800_000_000;

#[derive(Default)]
pub struct Record {
    pub start: u64,
    pub end: u64,
    pub previous: u64,
    /// For a commit: its time, in microseconds since 1970.
    pub committed_at: Option<i64>,
    /// It is the checkpoint of a server that stopped cleanly.
    pub is_shutdown: bool,
    pub creates_tablespace: bool,
    /// Its first bytes.
    pub head: Vec<u8>,
}

pub struct Reader<'a> {
    /// The log is known only up to here.
    pub limit: u64,
    /// A record was not whole because it goes past the limit.
    pub starved: bool,
    wal: &'a Wal,
    timeline: Epoch,
    segment: Option<(u64, File)>,
    page: Vec<u8>,
    page_start: Option<u64>,
}

impl<'a> Reader<'a> {
    pub fn new(wal: &'a Wal, timeline: Epoch) -> Self {
        Reader {
            limit: u64::MAX,
            starved: false,
            wal,
            timeline,
            segment: None,
            page: vec![0; wal.page_size as usize],
            page_start: None,
        }
    }

    /// The record that follows one which ends at `at`, if it is whole and its checksum is right.
    pub fn record_at(&mut self, at: u64) -> Result<Option<Record>> {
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
            if self.lacks(at + RECORD_HEADER as u64) {
                return Ok(None);
            }
            let start = at;
            let length =
                u32::from_ne_bytes(field(&self.page, (at % self.wal.page_size) as usize)) as usize;
            if length < RECORD_HEADER {
                return Ok(None);
            }

            let (mut header, mut checksum, mut missing) =
                (Vec::with_capacity(KEPT.min(length)), 0, length);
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
                let of_body =
                    piece.get(RECORD_HEADER.saturating_sub(header.len())..).unwrap_or_default();
                header.extend_from_slice(&piece[..piece.len().min(KEPT - header.len())]);
                checksum = crc32c::crc32c_append(checksum, of_body);
                missing -= piece.len();
                at += piece.len() as u64;
            }

            if self.lacks(at)
                || crc32c::crc32c_append(checksum, &header[..CHECKSUM_AT])
                    != u32::from_ne_bytes(field(&header, CHECKSUM_AT))
            {
                return Ok(None);
            }
            let kind = (header[17], header[16] & 0xf0);
            let alignment = if kind == SWITCH { self.wal.segment_size } else { 8 };
            let previous = u64::from_ne_bytes(field(&header, 8));
            let (end, committed_at) = (at.next_multiple_of(alignment), commit_time(&header));
            return Ok(Some(Record {
                start,
                end,
                previous,
                committed_at,
                is_shutdown: kind == SHUTDOWN,
                creates_tablespace: kind == NEW_TABLESPACE,
                head: header,
            }));
        }
    }

    /// Where the record ends that is under way at the start of the page `at`.
    pub fn skip_continuation(&mut self, mut at: u64) -> Result<Option<u64>> {
        while self.load(at)? {
            if self.flags() & CONTINUES_RECORD == 0 {
                return Ok(Some(at));
            }
            let length =
                self.header_size(at) + u64::from(u32::from_ne_bytes(field(&self.page, 16)));
            if length <= self.wal.page_size {
                return Ok(Some((at + length).next_multiple_of(8)));
            }
            at += self.wal.page_size;
        }
        Ok(None)
    }

    pub fn is_in_page_header(&self, at: u64) -> bool {
        at % self.wal.page_size < self.header_size(at - at % self.wal.page_size)
    }

    fn lacks(&mut self, end: u64) -> bool {
        self.starved = end > self.limit;
        self.starved
    }

    /// Loads the page that holds `at`. False if the log does not reach it.
    fn load(&mut self, at: u64) -> Result<bool> {
        let start = at - at % self.wal.page_size;
        if self.lacks(at.max(start + self.header_size(start)) + 1) {
            return Ok(false);
        }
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

fn commit_time(record: &[u8]) -> Option<i64> {
    if !COMMITS.contains(&(record[17], record[16] & 0x70)) {
        return None;
    }
    i64::from_ne_bytes(*main_data(record)?.first_chunk()?).checked_add(SERVER_ERA)
}

/// Of a record that changes no page.
pub fn main_data(record: &[u8]) -> Option<&[u8]> {
    // Tags for a replication origin and a top-level transaction may come before that of the data.
    let mut rest = &record[RECORD_HEADER..];
    loop {
        match rest.first()? {
            252 => rest = rest.get(5..)?,
            253 => rest = rest.get(3..)?,
            254 => return rest.get(5..),
            255 => return rest.get(2..),
            _ => return None,
        }
    }
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
