//! Replaying the archived log onto an unpacked backup, as a relay log, and checking the result.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::Piece;
use holdfast_repo::{Damaged, Recovery};

use super::backup::{CARRIED, Label};
use super::chunk::Decoded;
use super::gtid::GtidSet;
use super::instance::{self, Instance};
use super::note::{Note, Part};
use super::options::Purpose;
use super::seeding::FIRST_EPOCH;
use super::{binlog, own, replica, sql};
use crate::process::Pause;
use crate::{Server, files};

/// Replays an extracted backup's log.
pub const SCRIPT: &str = "replay.sql";
const CHANNEL: &str = "holdfast";
const RELAY_LOG: &str = "relay-holdfast";
/// The volume need not hold all of the log at once.
const BATCH_BYTES: u64 = 64 << 20;

/// Writes the log that a recovery needs as relay logs, after the one that the backup carries.
struct Feed<'a> {
    recovery: &'a Recovery,
    log: BoxStream<'a, Result<(Piece, Vec<u8>)>>,
    data: &'a Path,
    /// The GTIDs up to the end of what it has written.
    expected: GtidSet,
    /// The files that have yet to be handed over, and how the last ends.
    staged: Vec<PathBuf>,
    tail: Place,
}

/// Where a transaction was in the source's log.
#[derive(Default)]
struct Place {
    /// Its file's format event.
    format: Vec<u8>,
    sequence: u64,
}

impl Place {
    /// Files that a server began in one second have the same format event, and each counts from one.
    fn shares_file_with(&self, next: &Place) -> bool {
        self.format == next.format && self.sequence < next.sequence
    }
}

impl<'a> Feed<'a> {
    fn new(data: &'a Path, recovery: &'a Recovery) -> Result<Self> {
        let expected: GtidSet = Label::read(data)?.executed.parse()?;
        ensure!(
            expected.count() == recovery.plan.base.end.offset,
            "the backup's label and its manifest disagree"
        );
        let has_carried = data.join(CARRIED).metadata().context("the backup lacks its log")?.len()
            > binlog::MAGIC.len() as u64;
        let staged = Vec::from_iter(has_carried.then(|| data.join(CARRIED)));
        let (log, tail) = (recovery.log_from(0), Place::default());
        Ok(Feed { recovery, log, data, expected, staged, tail })
    }

    /// Adds at least `bytes`, or else all that is left. Returns whether that was the end.
    async fn fill(&mut self, bytes: u64) -> Result<bool> {
        let mut written = 0;
        while written < bytes {
            let Some((piece, content)) = self.log.try_next().await? else {
                ensure!(
                    self.expected.count() == self.recovery.plan.end,
                    "the log ends at transaction {}",
                    self.expected.count()
                );
                return Ok(true);
            };
            let Decoded { before, format, transactions } = Decoded::of(piece, &content)?;
            ensure!(
                before == self.expected,
                "the log after transaction {} is of another history",
                piece.start
            );
            let (Some(first), Some(last)) = (transactions.first(), transactions.last()) else {
                continue;
            };
            let start = Place { format: content[format].into(), sequence: first.sequence };
            let file = self.file_for(&start)?;
            self.tail = Place { sequence: last.sequence, ..start };
            written += append(&file, content[first.bytes.start..last.bytes.end].into()).await?;
            let (mut missing, mut number) = (last.missing, 0);
            while missing > 0 {
                number += 1;
                let added =
                    append(&file, self.recovery.attachment(&piece.chunk, number).await?).await?;
                (missing, written) = (
                    missing
                        .checked_sub(added)
                        .context("a part of a large transaction is too long")?,
                    written + added,
                );
            }
            transactions.iter().for_each(|one| self.expected.add(one.gtid));
        }
        Ok(false)
    }

    /// Each of the source's files gets one of its own. Two servers number their commits alike, and
    /// the server cuts a relay log off at a number that it has seen there before.
    fn file_for(&mut self, start: &Place) -> Result<PathBuf> {
        if let Some(last) = self.staged.last().filter(|_| self.tail.shares_file_with(start)) {
            return Ok(last.clone());
        }
        let file = self.data.join(format!("holdfast-staged.{}", self.staged.len()));
        std::fs::write(&file, [binlog::MAGIC, &binlog::preamble(&start.format)].concat())
            .context("cannot write the log")?;
        self.staged.push(file.clone());
        Ok(file)
    }

    /// Makes what it has written the channel's relay log. Returns the statements that start its replay, if there is any.
    fn hand_over(&mut self) -> Result<Option<String>> {
        let mut index = String::new();
        for (at, file) in self.staged.drain(..).enumerate() {
            let name = format!("{RELAY_LOG}.{:06}", at + 1);
            std::fs::rename(file, self.data.join(&name))?;
            index += &format!("./{name}\n");
        }
        if index.is_empty() {
            return Ok(None);
        }
        std::fs::write(self.data.join(format!("{RELAY_LOG}.index")), index)?;
        Ok(Some(format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = 'none', RELAY_LOG_FILE = '{RELAY_LOG}.000001', RELAY_LOG_POS = 4 FOR CHANNEL '{CHANNEL}';\n\
             START REPLICA SQL_THREAD FOR CHANNEL '{CHANNEL}';"
        )))
    }
}

async fn append(file: &Path, bytes: Vec<u8>) -> Result<u64> {
    let file = file.to_owned();
    let write = move || {
        std::fs::File::options()
            .append(true)
            .open(file)?
            .write_all(&bytes)
            .map(|()| bytes.len() as u64)
    };
    files::blocking(move || write().context("cannot write the log")).await
}

pub async fn add_log(data: &Path, recovery: &Recovery) -> Result<u64> {
    let mut feed = Feed::new(data, recovery)?;
    while !feed.fill(BATCH_BYTES).await? {
        note_progress(recovery, &feed.expected);
    }
    let (start, end) =
        (feed.hand_over()?.unwrap_or_default(), sql::literal(&feed.expected.to_string()));
    let script = format!(
        "RESET REPLICA ALL;\nSET GLOBAL replica_parallel_workers = 1;\n{start}\nDO WAIT_FOR_EXECUTED_GTID_SET({end});\nSTOP REPLICA;\nRESET REPLICA ALL;\n"
    );
    files::replace(&data.join(SCRIPT), script)?;
    files::sync_volume(data).await?;
    Ok(recovery.plan.end)
}

pub async fn replay(instance: &Instance, recovery: &Recovery) -> Result<Position> {
    let (data, mut feed) = (&instance.data, Feed::new(&instance.data, recovery)?);
    // The restored data is a new lineage, whose epochs start over.
    Note { part: Part::Primary, ..Note::new(instance::series().await?, FIRST_EPOCH) }
        .write(data)
        .await?;
    let ((), mut is_last) =
        tokio::try_join!(instance.start(Purpose::Alone), feed.fill(BATCH_BYTES))?;
    instance.sql.run("RESET REPLICA ALL").await?;
    loop {
        let expected = feed.expected.clone();
        if let Some(start) = feed.hand_over()? {
            instance.sql.run(&start).await?;
        }
        let next =
            async { if is_last { Ok(None) } else { feed.fill(BATCH_BYTES).await.map(Some) } };
        match tokio::try_join!(applied(instance, recovery, &expected), next)?.1 {
            Some(last) => is_last = last,
            None => break,
        }
    }
    own::renew_epochs(instance).await?;
    let reached = instance.executed().await?;
    ensure!(
        reached == feed.expected,
        "the replay ended with the GTIDs {reached}, and not with {}",
        feed.expected
    );
    stop(instance).await?;
    files::remove(&data.join(CARRIED)).and(Label::remove(data))?;
    files::sync_volume(data).await?;
    Ok(Position { epoch: FIRST_EPOCH, offset: recovery.plan.end })
}

fn note_progress(recovery: &Recovery, done: &GtidSet) {
    recovery.meter.reach(done.count().saturating_sub(recovery.plan.base.end.offset));
}

/// Returns once the server has exactly these transactions, and no relay log.
async fn applied(instance: &Instance, recovery: &Recovery, expected: &GtidSet) -> Result<()> {
    let mut pause = Pause::default();
    loop {
        let found =
            replica::standing(instance, CHANNEL).await.with_context(|| instance.why_exited())?;
        note_progress(recovery, &found.executed);
        if found.executed.count() >= expected.count() {
            ensure!(
                found.executed == *expected,
                "the replay reached the GTIDs {}, and not {expected}",
                found.executed
            );
            return instance.sql.run("STOP REPLICA; RESET REPLICA ALL").await;
        }
        if !found.applier_runs && own::stand_in_for_accounts(instance).await? {
            instance.sql.run(&format!("START REPLICA SQL_THREAD FOR CHANNEL '{CHANNEL}'")).await?;
            continue;
        }
        let why = instance.last_error().unwrap_or(found.applier_error);
        ensure!(
            found.applier_runs,
            "the replay stopped after transaction {}: {why}",
            found.executed.count()
        );
        pause.wait().await;
    }
}

/// Only a clean stop makes the work of a server durable that runs alone.
pub async fn stop(instance: &Instance) -> Result<()> {
    instance
        .sql
        .run("SET GLOBAL innodb_flush_log_at_trx_commit = 1; FLUSH NO_WRITE_TO_BINLOG ENGINE LOGS")
        .await?;
    instance.stop(Duration::MAX).await;
    Ok(())
}

/// Has the server read every page of every table, and compare each index with its table.
pub async fn check_tables(instance: &Instance) -> Result<()> {
    instance.start(Purpose::Alone).await?;
    let query = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE' AND engine = 'InnoDB'";
    for row in instance.sql.rows(query).await? {
        let table = [0, 1].map(|at| sql::identifier(&row.text(at))).join(".");
        // The server exits on some kinds of damage.
        let answers =
            instance.sql.rows(&format!("CHECK TABLE {table}")).await.map_err(|error| {
                let why = format!("CHECK TABLE {table} failed: {}", instance.why_exited());
                match instance.why_exited().to_lowercase().contains("corrupt") {
                    true => error.context(Damaged(why)),
                    false => error.context(why),
                }
            })?;
        let said: Vec<_> = answers.iter().map(|row| row.text("Msg_text")).collect();
        let is_error = |row: &sql::Row| row.text("Msg_type").eq_ignore_ascii_case("error");
        ensure!(
            said.last().is_some_and(|last| last == "OK") && !answers.iter().any(is_error),
            Damaged(format!("CHECK TABLE {table}: {}", said.join(" ")))
        );
    }
    stop(instance).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_starts_over_is_another_file_whatever_its_format_event() {
        let place = |format: u8, sequence| Place { format: vec![format], sequence };
        let shared = [place(1, 3), place(1, 2), place(1, 1), place(2, 3)]
            .map(|next| place(1, 2).shares_file_with(&next));
        assert_eq!(shared, [true, false, false, false]);
    }
}
