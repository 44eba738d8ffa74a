//! What every engine's log goes through, on its way to the archive and back.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use holdfast_api::backup::restore::{Goal, Query};
use holdfast_plan::recovery::Refusal;
use holdfast_repo::{Description, Recovery, Repository};

use crate::{Engine, Server, files, mysql};

const ATTACHMENT_BYTES: u64 = 8 << 20;

/// A stretch of a server's log.
pub struct Log {
    pub end: u64,
    pub content: Vec<u8>,
    /// Where the rest is, if `content` is the beginning of one very large entry.
    pub(crate) rest: Option<(File, Range<u64>)>,
}

impl From<(u64, Vec<u8>)> for Log {
    fn from((end, content): (u64, Vec<u8>)) -> Self {
        Log { end, content, rest: None }
    }
}

impl Log {
    /// The next part of what did not fit `content`.
    pub async fn next_attachment(&mut self) -> Result<Option<Vec<u8>>> {
        let Some((file, rest)) = self.rest.as_mut().filter(|(_, rest)| !rest.is_empty()) else {
            return Ok(None);
        };
        let (file, start) = (file.try_clone()?, rest.start);
        rest.start = rest.end.min(start + ATTACHMENT_BYTES);
        let mut part = vec![0; (rest.start - start).try_into()?];
        files::blocking(move || Ok(file.read_exact_at(&mut part, start).map(|()| Some(part))?))
            .await
    }
}

/// Plans a restore. The outer error is the store's.
pub async fn plan(repository: &Repository, query: &Query) -> Result<Result<Recovery, Refusal>> {
    let (engine, mut query) = (crate::engine(query.database.kind), query.clone());
    if let Goal::Transaction(gtid) = query.goal {
        let offset = mysql::locate(repository, &query, gtid).await?;
        query.goal = offset.map_or(query.goal, Goal::Position);
    }
    repository.plan(&query, |offset| engine.format_offset(offset)).await
}

/// Writes a recovery's backup into `data`, and settles where its log stops.
pub async fn unpack(engine: &dyn Engine, recovery: &mut Recovery, data: &Path) -> Result<()> {
    recovery.meter.expect(recovery.manifest.data_bytes);
    recovery.restore_backup(data).await?;
    settle_end(engine, recovery, data).await
}

/// The same for a server's own folder, where a snapshot's files are already.
pub async fn lay_out(server: &(impl Server + ?Sized), recovery: &mut Recovery) -> Result<()> {
    let (engine, data) = (crate::engine(recovery.source().kind), server.data_folder());
    if !recovery.from_snapshot {
        return unpack(engine, recovery, data).await;
    }
    let Description { epoch, log_start, log_end, .. } = recovery.manifest.description;
    let found = server.open_snapshot(epoch).await.context("cannot open the snapshot")?;
    let [end, first, last] = [found, log_start, log_end].map(|offset| engine.format_offset(offset));
    ensure!(
        (log_start..=log_end).contains(&found),
        "the snapshot's log ends at {end}, and not between {first} and {last}: its driver did not keep the moment that it reported"
    );
    recovery.plan.start_at(found);
    settle_end(engine, recovery, data).await
}

async fn settle_end(engine: &dyn Engine, recovery: &mut Recovery, data: &Path) -> Result<()> {
    if let Some((from, time)) = recovery.plan.search_from.zip(recovery.plan.time) {
        let offset = engine.find_time(data, recovery, from, time).await?;
        recovery.plan.stop_at(offset);
    }
    if recovery.log_bytes() > 0 {
        recovery.meter.begin_replay(recovery.log_bytes());
    }
    Ok(())
}
