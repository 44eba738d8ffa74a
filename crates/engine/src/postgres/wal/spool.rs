//! Putting segments together again from the archive's chunks, and reading their records on the way.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_plan::recovery::History;

use super::reader::{Reader, Record, field};
use super::{Wal, format_lsn};
use crate::files;

/// The timeline in the names of the segments that are not finished.
const UNFINISHED: Epoch = 0;

pub struct Spool {
    /// The unpacked backup's log, and the folder in which segments are made.
    backup: Wal,
    own: Wal,
    base: Position,
    /// The offset of the first segment that is still here, and the end of what has been added.
    kept: u64,
    filled: u64,
    /// The end of the last record that was read, once a boundary between two is known.
    read: Option<u64>,
}

impl Spool {
    /// Starts with the segment that holds `from`, or at the backup's end `base` if that is later.
    pub fn open(backup: Wal, folder: PathBuf, base: Position, from: u64) -> Result<Self> {
        files::remove(&folder)?;
        std::fs::create_dir_all(&folder)?;
        let start = backup.segment_around(from).start.max(base.offset);
        let spool = Spool {
            own: Wal { folder, ..backup.clone() },
            kept: backup.segment_around(start).start,
            filled: start,
            read: (start == base.offset).then_some(start),
            backup,
            base,
        };
        if spool.kept < start {
            std::fs::copy(spool.last_of_backup(), spool.unfinished(start))
                .context("the backup lacks its last segment")?;
        }
        Ok(spool)
    }

    /// The offset that the next addition must start at.
    pub fn filled(&self) -> u64 {
        self.filled
    }

    pub fn read(&self) -> Option<u64> {
        self.read
    }

    /// Returns whether that has completed a segment.
    pub fn add(&mut self, mut content: &[u8]) -> Result<bool> {
        let completed =
            self.filled + content.len() as u64 >= self.own.segment_around(self.filled).end;
        while !content.is_empty() {
            let Range { start, end } = self.own.segment_around(self.filled);
            let (here, rest) = content.split_at(content.len().min((end - self.filled).try_into()?));
            let file = self.writable(start)?;
            file.write_all_at(here, self.filled - start).context("cannot write the log")?;
            (self.filled, content) = (self.filled + here.len() as u64, rest);
        }
        Ok(completed)
    }

    /// Passes on the records that have become whole, until `more` says no. Returns whether it did.
    pub fn scan(&mut self, mut more: impl FnMut(&Record) -> bool) -> Result<bool> {
        let mut reader = Reader::new(&self.own, UNFINISHED);
        reader.limit = self.filled;
        if self.read.is_none()
            && let Some(end) = reader.skip_continuation(self.kept)?
        {
            // All that is known of this one is that it began in an earlier segment.
            more(&Record { end, ..Record::default() });
            self.read = Some(end);
        }
        while let Some(record) = self.read.map(|at| reader.record_at(at)).transpose()?.flatten() {
            if !more(&record) {
                return Ok(true);
            }
            self.read = Some(record.end);
        }
        ensure!(
            reader.starved,
            "the archived log is damaged at {}",
            format_lsn(self.read.unwrap_or(self.kept))
        );
        Ok(false)
    }

    /// Removes the segments that have been read.
    pub fn discard(&mut self) -> Result<()> {
        self.take(false).try_for_each(|(_, file)| files::remove(&file))
    }

    /// Moves the segments that have been read into `folder`, under their names in `history`. With
    /// `last`, the log ends after the last record that was read.
    pub fn hand_over(&mut self, history: &History, folder: &Path, last: bool) -> Result<()> {
        if let Some(end) =
            self.read.filter(|end| last && !end.is_multiple_of(self.own.segment_size))
        {
            let file = self.writable(end)?;
            file.set_len(end % self.own.segment_size)?;
            file.set_len(self.own.segment_size)?;
        }
        let target = Wal { folder: folder.into(), ..self.own.clone() };
        self.take(last).try_for_each(|(offset, file)| {
            std::fs::rename(file, target.segment_in(history, offset))
                .context("cannot move a segment")
        })
    }

    /// Writes the history files of the timelines after the backup's.
    pub fn write_history(&self, history: &History) -> Result<()> {
        self.backup.write_history(history, self.base.epoch)
    }

    fn take(&mut self, last: bool) -> impl Iterator<Item = (u64, PathBuf)> {
        let (size, read) = (self.own.segment_size, self.read.unwrap_or(self.kept));
        let end =
            if last { read.next_multiple_of(size) } else { read.min(self.filled) / size * size };
        let offsets = (std::mem::replace(&mut self.kept, end)..end).step_by(size as usize);
        offsets.map(|offset| (offset, self.unfinished(offset)))
    }

    /// It does not end where the spool's does, which must replace it.
    pub fn last_of_backup(&self) -> PathBuf {
        self.backup.folder.join(self.backup.segment_name(self.base.epoch, self.base.offset))
    }

    fn unfinished(&self, offset: u64) -> PathBuf {
        self.own.folder.join(self.own.segment_name(UNFINISHED, offset))
    }

    fn writable(&self, offset: u64) -> Result<File> {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.unfinished(offset))?;
        file.set_len(self.own.segment_size)?;
        Ok(file)
    }
}

/// Takes the sizes from a segment's header, since `pg_controldata` may not be at hand.
pub fn measure(folder: PathBuf) -> Result<Wal> {
    let segment = files::list(&folder)?.into_iter().find(|name| name.len() == 24);
    let mut header = [0; 40];
    File::open(folder.join(segment.context("the backup holds no log")?))?
        .read_exact(&mut header)?;
    let [segment_size, page_size] =
        [32, 36].map(|at| u32::from_ne_bytes(field(&header, at)).into());
    Wal::new(folder, segment_size, page_size)
}
