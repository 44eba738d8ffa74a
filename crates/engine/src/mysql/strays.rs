//! Strays: the transactions that a replica's own clients put into its binary log.
//!
//! A read-only server logs `REPAIR TABLE`, `ANALYZE TABLE`, `FLUSH` and the like, even as it refuses
//! them. So a replica runs in the GTID mode `OFF_PERMISSIVE`, where those get no GTID and count
//! towards no position. A primary cannot send such a transaction, so each is overwritten with an
//! event that every reader ignores, once the server has closed its file.

use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::binlog::{self, Event, MAGIC, PEEK_BYTES};
use super::instance::Instance;
use super::log_files;
use crate::files;

/// How far the log has been searched.
#[derive(Clone, Debug, PartialEq)]
pub struct Sweep {
    file: String,
    at: u64,
    /// The harmless ones in that file.
    found: Vec<Range<u64>>,
    /// One has changed data, as the superuser can, or a client that settles an XA transaction.
    wrote: bool,
}

impl Sweep {
    fn of(file: &str) -> Self {
        Sweep { file: file.into(), at: MAGIC.len() as u64, found: Vec::new(), wrote: false }
    }

    /// Goes on to the end of the log.
    fn advance(mut self, folder: &Path) -> Result<Self> {
        // The numbers in the names grow beyond their six digits.
        let order = |name: &str| (name.len(), name.to_owned());
        let mut names = Vec::from_iter(log_files::list(folder)?.into_iter().map(|(name, _)| name));
        names.retain(|name| order(name) >= order(&self.file));
        for (at, name) in names.iter().enumerate() {
            if *name != self.file {
                self = Sweep::of(name);
            }
            let file = OpenOptions::new().read(true).write(true).open(folder.join(name))?;
            self.search(&file).with_context(|| format!("cannot search {name}"))?;
            if self.wrote {
                break;
            }
            if at + 1 < names.len() && !self.found.is_empty() {
                self.found.iter().try_for_each(|bytes| blank(&file, bytes))?;
                file.sync_data()?;
            }
        }
        Ok(self)
    }

    /// It stops before a transaction that the server is still writing.
    fn search(&mut self, file: &File) -> Result<()> {
        let (size, mut reader) = (file.metadata()?.len(), BufReader::with_capacity(64 << 10, file));
        reader.seek(SeekFrom::Start(self.at))?;
        let mut peeked = Vec::new();
        while self.at < size && !self.wrote {
            peeked.clear();
            reader.by_ref().take(PEEK_BYTES as u64).read_to_end(&mut peeked)?;
            let read = Event::read(&peeked).ok();
            let Some((event, length)) = read.filter(|(_, length)| self.at + length <= size) else {
                break;
            };
            if event == Event::Stray {
                let mut head = vec![0; length.min(64 << 10) as usize];
                file.read_exact_at(&mut head, self.at)?;
                self.wrote = binlog::changes_data(&head, length)?;
                self.found.push(self.at..self.at + length);
            }
            self.at += length;
            reader.seek_relative(i64::try_from(length)? - peeked.len() as i64)?;
        }
        Ok(())
    }
}

fn blank(file: &File, bytes: &Range<u64>) -> Result<()> {
    let mut events = vec![0; (bytes.end - bytes.start).try_into()?];
    file.read_exact_at(&mut events, bytes.start)?;
    binlog::blank(&mut events, bytes.end);
    Ok(file.write_all_at(&events, bytes.start)?)
}

/// Deals with the strays so far. Returns whether one has ever changed this server's data.
pub async fn sweep(instance: &Instance) -> Result<bool> {
    let note = instance.note().await?;
    let Some(first) = note.unswept.filter(|_| !note.written_to) else { return Ok(note.written_to) };
    let last = instance.state.lock().sweep.take().filter(|last| last.file == first);
    let (last, data) = (last.unwrap_or(Sweep::of(&first)), instance.data.clone());
    let sweep = files::blocking(move || last.advance(&data)).await?;
    let noted = instance.change_note(|note| {
        (note.unswept, note.written_to) = (Some(sweep.file.clone()), sweep.wrote)
    });
    let wrote = noted.await?.written_to;
    instance.state.lock().sweep = Some(sweep);
    Ok(wrote)
}

/// Before a replica lets clients in.
pub async fn withhold_gtids(instance: &Instance) -> Result<()> {
    if instance.sql.value("@@global.gtid_mode").await? == "OFF_PERMISSIVE" {
        return Ok(());
    }
    let data = instance.data.clone();
    let current = files::blocking(move || log_files::list(&data)).await?.pop();
    let (current, _) = current.context("the server has no binary log")?;
    instance.change_note(|note| _ = note.unswept.get_or_insert(current)).await?;
    instance.sql.run("SET GLOBAL gtid_mode = ON_PERMISSIVE, gtid_mode = OFF_PERMISSIVE").await
}

/// Before a server leads. The change of mode closes the last file that can hold a stray.
pub async fn give_gtids(instance: &Instance) -> Result<()> {
    if instance.sql.value("@@global.gtid_mode").await? != "ON" {
        instance.sql.run("SET GLOBAL gtid_mode = ON_PERMISSIVE, gtid_mode = ON").await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::binlog::tests::{event, query, stray, transaction};
    use super::*;

    fn write_log(folder: &Path, files: &[&[u8]]) {
        let mut index = String::new();
        for (at, events) in files.iter().enumerate() {
            let content = [MAGIC, &event(15, b"format"), events].concat();
            std::fs::write(folder.join(format!("binlog.{at}")), content).unwrap();
            index += &format!("./binlog.{at}\n");
        }
        std::fs::write(folder.join("binlog.index"), index).unwrap();
    }

    #[test]
    fn a_stray_is_blanked_once_it_is_whole_and_its_file_is_closed() {
        let temporary = tempfile::TempDir::new().unwrap();
        let (folder, repair) = (temporary.path(), stray(&query(&[], "REPAIR TABLE t")));
        let events = [transaction(1, 200), repair.clone(), transaction(2, 200)].concat();
        let content = || std::fs::read(folder.join("binlog.0")).unwrap();

        write_log(folder, &[&events[..200 + repair.len() - 1]]);
        let sweep = Sweep::of("binlog.0").advance(folder).unwrap();
        assert!(sweep.found.is_empty());
        write_log(folder, &[&events]);
        let sweep = sweep.advance(folder).unwrap();
        assert!(sweep.found.len() == 1 && content().ends_with(&events));

        write_log(folder, &[&events, &[]]);
        let (at, sweep) = (sweep.found[0].start as usize, sweep.advance(folder).unwrap());
        assert!(sweep.file == "binlog.1" && !sweep.wrote);
        assert_eq!(Event::read(&content()[at..]).unwrap(), (Event::Blank, repair.len() as u64));
        assert!(content().ends_with(&transaction(2, 200)));
    }

    #[test]
    fn a_real_write_is_reported_and_kept() {
        let folder = tempfile::TempDir::new().unwrap();
        let write = stray(&[query(&[], "BEGIN"), event(30, b"rows"), event(16, b"xid")].concat());
        write_log(folder.path(), &[&write, &[]]);
        assert!(Sweep::of("binlog.0").advance(folder.path()).unwrap().wrote);
        assert!(std::fs::read(folder.path().join("binlog.0")).unwrap().ends_with(&write));
    }
}
