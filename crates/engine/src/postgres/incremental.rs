//! Learning from the WAL which pages an incremental backup has to read.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::History;
use holdfast_repo::{ArchivedLog, BackupWriter, Description};

use super::archive;
use super::instance::Instance;
use super::wal::{Changes, Spool, format_lsn};
use crate::{Server, files};

/// In the data folder. The server removes it when it starts, and no backup copies it.
const SPOOL: &str = "base/pgsql_tmp/pgsql_tmp_holdfast";

/// What has changed from the start of the last backup to the `start` of this one. Replay makes all
/// later changes. `None` if every page has to be read.
pub async fn changes(
    instance: &Instance,
    writer: &BackupWriter,
    start: Position,
    has_checksums: bool,
    data_bytes: u64,
) -> Option<Changes> {
    let (parent, archived) = writer.since_parent()?;
    let Description { epoch, log_start, log_end, checksums, .. } = *parent;
    let folder = instance.data.join(SPOOL);
    let attempt = async {
        let history = instance.history(start.epoch).await?;
        let is_ancestor = history.includes(Position { epoch, offset: log_end });
        ensure!(is_ancestor && log_end <= start.offset, "the last backup is of another history");
        ensure!(checksums == Some(has_checksums), "its pages may have other checksums");
        ensure!(start.offset.saturating_sub(log_start) <= data_bytes, "the WAL outweighs the data");
        scan(instance, archived, &history, log_start..start.offset).await
    };
    let outcome = attempt.await;
    let removed = files::blocking(move || files::remove(&folder)).await;
    let outcome = removed.and(outcome);
    outcome.inspect_err(|why| tracing::info!("the backup reads every page: {why:#}")).ok()
}

/// Reads the server's own WAL, and the archive's for what the server no longer has.
async fn scan(
    instance: &Instance,
    archived: ArchivedLog<'_>,
    history: &History,
    Range { start, end }: Range<u64>,
) -> Result<Changes> {
    let (wal, folder) = (instance.wal().await?, instance.data.join(SPOOL));
    let own = wal.clone();
    let (mut spool, oldest) = files::blocking(move || {
        let oldest = own.oldest_offset()?;
        Ok((Spool::open(own, folder, Position::default(), start)?, oldest))
    })
    .await?;
    let local = oldest.min(end).max(spool.filled());
    let earlier = match spool.filled()..local {
        offsets if offsets.is_empty() => futures::stream::empty().boxed(),
        offsets => archived.read(history, offsets).await?,
    };
    let later = futures::stream::try_unfold(local, |at| {
        let (wal, history) = (wal.clone(), history.clone());
        files::blocking(move || {
            let read = (at < end).then(|| archive::read(&wal, &history, at, end)).transpose()?;
            let read = read.map(|read| read.context("the server has dropped some of the WAL"));
            Ok(read.transpose()?.map(|(next, bytes)| (bytes, next)))
        })
    });

    let (mut log, mut changes) = (earlier.chain(later.boxed()), Changes::default());
    while let Some(bytes) = log.try_next().await? {
        (spool, changes) = files::blocking(move || {
            spool.add(&bytes)?;
            let is_odd =
                spool.scan(|record| record.start < start || changes.add(&record.head).is_some())?;
            let at = format_lsn(spool.read().unwrap_or(start));
            ensure!(!is_odd, "the record at {at} has an unknown layout");
            spool.discard()?;
            Ok((spool, changes))
        })
        .await?;
    }
    ensure!(spool.filled() == end, "the WAL ends at {}", format_lsn(spool.filled()));
    Ok(changes)
}
