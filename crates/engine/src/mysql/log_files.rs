//! The binary log's files: reading transactions by their count, and choosing files to purge or to keep.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::binlog::{self, Event, MAGIC, PEEK_BYTES};
use super::gtid::GtidSet;
use crate::files;

pub const STEM: &str = "binlog";
const STRETCH_BYTES: u64 = 4 << 20;
const LARGEST_PREAMBLE: u64 = 16 << 20;

/// A place between two transactions. It saves the next read its search.
#[derive(Clone)]
pub struct Cursor {
    name: String,
    at: u64,
    /// The file's [`Event::Format`].
    pub format: Vec<u8>,
    pub before: GtidSet,
}

/// Whole transactions of one file: a few megabytes, or else one that is larger.
pub struct Stretch {
    pub file: File,
    pub bytes: Range<u64>,
    pub from: Cursor,
    pub to: Cursor,
}

pub struct LogFiles {
    pub folder: PathBuf,
    /// The transactions that are in no file. A file's own list leaves out those that came with a clone.
    pub purged: GtidSet,
}

/// Oldest first, with their sizes.
pub fn list(folder: &Path) -> Result<Vec<(String, u64)>> {
    let index = std::fs::read_to_string(folder.join(format!("{STEM}.index")))
        .context("cannot read the binary log's index")?;
    let names = index.lines().filter_map(|line| line.rsplit('/').next());
    Ok(names
        .filter_map(|name| Some((name.into(), folder.join(name).metadata().ok()?.len())))
        .collect())
}

pub fn total_bytes(folder: &Path) -> Result<u64> {
    Ok(list(folder)?.iter().map(|(_, bytes)| bytes).sum())
}

/// The server removes a file of the relay log once that is applied.
pub fn relay_bytes(folder: &Path) -> Result<u64> {
    let names = files::list(folder)?;
    let logs = names.iter().filter(|name| name.starts_with(super::relay_log::STEM));
    Ok(logs.filter_map(|name| folder.join(name).metadata().ok()).map(|found| found.len()).sum())
}

impl LogFiles {
    /// The start of a file's first transaction.
    fn open(&self, name: &str) -> Result<Cursor> {
        let mut file =
            File::open(self.folder.join(name)).with_context(|| format!("cannot open {name}"))?;
        file.seek(SeekFrom::Start(MAGIC.len() as u64))?;
        let mut next = |expected: Event| {
            let mut event = vec![0; binlog::HEADER_BYTES];
            file.read_exact(&mut event)?;
            let (found, size) = Event::read(&event)?;
            ensure!(
                found == expected && size <= LARGEST_PREAMBLE,
                "{name} does not start as a binary log does"
            );
            event.resize(size as usize, 0);
            file.read_exact(&mut event[binlog::HEADER_BYTES..])?;
            Ok(event)
        };
        let (mut format, previous) = (next(Event::Format)?, next(Event::Previous)?);
        binlog::mark_closed(&mut format);
        let at = (MAGIC.len() + format.len() + previous.len()) as u64;
        Ok(Cursor {
            name: name.into(),
            at,
            format,
            before: binlog::previous(&previous)?.union(&self.purged),
        })
    }

    /// The transactions after the first `start`, up to `end` at most. `None` if they are purged.
    pub fn read(&self, hint: Option<Cursor>, start: u64, end: u64) -> Result<Option<Stretch>> {
        if let Some(hint) = hint
            .filter(|hint| hint.before.count() == start && self.folder.join(&hint.name).exists())
            && let Some(stretch) = self.scan(hint, start, end)?
        {
            return Ok(Some(stretch));
        }
        for (name, _) in list(&self.folder)?.iter().rev() {
            let first = self.open(name)?;
            if first.before.count() <= start {
                return self
                    .scan(first, start, end)?
                    .with_context(|| format!("{name} lacks transaction {}", start + 1))
                    .map(Some);
            }
        }
        Ok(None)
    }

    /// `None` if the file ends before it has one of them.
    fn scan(&self, mut cursor: Cursor, start: u64, end: u64) -> Result<Option<Stretch>> {
        let file = File::open(self.folder.join(&cursor.name))?;
        let (size, mut reader) =
            (file.metadata()?.len(), BufReader::with_capacity(64 << 10, &file));
        reader.seek(SeekFrom::Start(cursor.at))?;
        let (mut count, mut from, mut peeked) = (cursor.before.count(), None::<Cursor>, Vec::new());
        while count < end && cursor.at < size {
            peeked.clear();
            reader.by_ref().take(PEEK_BYTES as u64).read_to_end(&mut peeked)?;
            let (event, length) = Event::read(&peeked)
                .with_context(|| format!("at byte {} of {}", cursor.at, cursor.name))?;
            let Event::Transaction { gtid, .. } = event else {
                // A stretch is one run of bytes, so it ends before a stray, and the next skips that.
                if from.is_some() || !matches!(event, Event::Stray | Event::Blank) {
                    break;
                }
                cursor.at += length;
                reader.seek_relative(i64::try_from(length)? - peeked.len() as i64)?;
                continue;
            };
            if from.as_ref().is_some_and(|from| cursor.at + length - from.at > STRETCH_BYTES) {
                break;
            }
            ensure!(
                cursor.at + length <= size && !cursor.before.contains(gtid),
                "{} is damaged at byte {}",
                cursor.name,
                cursor.at
            );
            if count == start {
                from = Some(cursor.clone());
            }
            cursor.before.add(gtid);
            (cursor.at, count) = (cursor.at + length, count + 1);
            reader.seek_relative(i64::try_from(length)? - peeked.len() as i64)?;
        }
        drop(reader);
        Ok(from.map(|from| Stretch { file, bytes: from.at..cursor.at, from, to: cursor }))
    }

    /// The first file to keep so that all fit `room`, as far as the transactions after `needed` allow.
    pub fn first_to_keep(&self, room: u64, needed: u64) -> Result<Option<String>> {
        let all = list(&self.folder)?;
        let (mut total, mut first) = (all.iter().map(|(_, size)| size).sum::<u64>(), None);
        for ((_, size), (next, _)) in all.iter().zip(all.iter().skip(1)) {
            if total <= room || self.open(next)?.before.count() > needed {
                break;
            }
            (total, first) = (total - size, Some(next.clone()));
        }
        Ok(first)
    }
}

impl Stretch {
    /// Its first bytes, and where the others are.
    pub fn head(&self) -> Result<(Vec<u8>, Range<u64>)> {
        let mut head = vec![0; (self.bytes.end - self.bytes.start).min(STRETCH_BYTES) as usize];
        self.file.read_exact_at(&mut head, self.bytes.start)?;
        let rest = self.bytes.start + head.len() as u64..self.bytes.end;
        Ok((head, rest))
    }
}

/// Links the latest files, and more while they fit `room`, into `kept`, where a wipe leaves them.
pub fn keep(folder: &Path, kept: &Path, room: u64) -> Result<()> {
    files::remove(kept)?;
    std::fs::create_dir(kept)?;
    let (mut total, mut holds_any) = (0, false);
    for (name, size) in list(folder)?.into_iter().rev() {
        total += size;
        if total > room && holds_any {
            break;
        }
        std::fs::hard_link(folder.join(&name), kept.join(&name))?;
        // Each start of the server begins a file, which may be empty.
        holds_any |= size > 4096;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::super::binlog::tests::{event, query, stray, transaction};
    use super::*;

    /// Transactions 1 and 2 came with a clone. Each file holds those of these lengths, and a stray for 0.
    fn log(lengths: &[&[usize]]) -> (TempDir, LogFiles) {
        let (folder, mut next, mut index) = (TempDir::new().unwrap(), 3u64, String::new());
        for (at, lengths) in lengths.iter().enumerate() {
            let previous = [
                &1u64.to_le_bytes()[..],
                &[7; 16],
                &1u64.to_le_bytes(),
                &3u64.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            let mut content =
                [MAGIC, &event(15, b"format"), &event(35, &previous.concat())].concat();
            for length in *lengths {
                if *length == 0 {
                    content.extend(stray(&query(&[], "REPAIR TABLE t")));
                    continue;
                }
                content.extend(transaction(next, *length));
                next += 1;
            }
            content.extend(event(4, b"rotate"));
            std::fs::write(folder.path().join(format!("binlog.{at}")), content).unwrap();
            index += &format!("./binlog.{at}\n");
        }
        std::fs::write(folder.path().join("binlog.index"), index).unwrap();
        let files = LogFiles {
            folder: folder.path().into(),
            purged: format!("{}:1-2", "07".repeat(16)).parse().unwrap(),
        };
        (folder, files)
    }

    #[test]
    fn stretches_follow_each_other_across_files_and_a_large_transaction_is_alone() {
        let (_folder, files) = log(&[&[200, 300], &[], &[200, 5 << 20, 200, 400, 500]]);
        let (mut hint, mut start, mut found) = (None, 3, Vec::new());
        while start < 8 {
            let stretch = files.read(hint, start, 8).unwrap().unwrap();
            start = stretch.to.before.count();
            found.push((start, stretch.bytes.end - stretch.bytes.start));
            hint = Some(stretch.to);
        }
        assert_eq!(found, [(4, 300), (5, 200), (6, 5 << 20), (8, 600)]);
        assert!(files.read(None, 1, 8).unwrap().is_none());
        assert!(files.read(None, 9, 10).is_err());
    }

    #[test]
    fn a_stray_is_in_no_stretch_and_is_not_counted() {
        let (_folder, files) = log(&[&[0, 200, 0, 0, 300, 400, 0], &[500]]);
        let (mut hint, mut start, mut found) = (None, 2, Vec::new());
        while start < 6 {
            let stretch = files.read(hint, start, 6).unwrap().unwrap();
            start = stretch.to.before.count();
            found.push((start, stretch.bytes.end - stretch.bytes.start));
            hint = Some(stretch.to);
        }
        assert_eq!(found, [(3, 200), (5, 700), (6, 500)]);
    }

    #[test]
    fn only_files_that_nothing_needs_and_that_do_not_fit_are_purged() {
        let (_folder, files) = log(&[&[1000], &[1000], &[1000]]);
        let kept = [(9000, 5), (2500, 5), (0, 5), (0, 3), (0, 2)]
            .map(|(room, needed)| files.first_to_keep(room, needed).unwrap());
        assert_eq!(
            kept.each_ref().map(Option::as_deref),
            [None, Some("binlog.1"), Some("binlog.2"), Some("binlog.1"), None]
        );
    }

    #[test]
    fn fuzzed_files_give_only_the_transactions_that_were_asked_for() {
        let (folder, files) = log(&[&[100, 120, 100]]);
        holdfast_fuzz::bytes(
            &[std::fs::read(folder.path().join("binlog.0")).unwrap()],
            move |content| {
                std::fs::write(folder.path().join("binlog.0"), content).unwrap();
                let stretch = files.read(None, 3, 5).ok()??;
                assert!(
                    stretch.from.before.count() == 3 && matches!(stretch.to.before.count(), 4 | 5)
                );
                assert!(stretch.head().is_ok());
                Some(())
            },
        );
    }
}
