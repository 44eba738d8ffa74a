//! A planned restore, and the reading of what it needs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use holdfast_api::backup::restore::{Address, Query};
use holdfast_api::database::{Origin, OriginKind};
use holdfast_plan::recovery::{self, Chunk, Piece, Plan, Refusal};

use crate::catalog::Reading;
use crate::log_reader::{self, Pieces};
use crate::restore::Unreadable;
use crate::{Contents, Folder, Manifest, Meter, Repository};

/// The time goes into the round trips.
const CHUNKS_AT_ONCE: usize = 16;

pub struct Recovery {
    repository: Repository,
    folder: Folder,
    attachments: Vec<Chunk>,
    pub manifest: Manifest,
    /// The backup's files are on the volume already.
    pub from_snapshot: bool,
    pub plan: Plan,
    pub meter: Meter,
}

impl Repository {
    /// The outer error is the store's. `show` prints an offset in the log.
    pub async fn plan(
        &self,
        query: &Query,
        show: impl Fn(u64) -> String,
    ) -> Result<Result<Recovery, Refusal>> {
        let found = self.read_lineages(&query.database, Reading::For(query)).await?;
        if let Ok(recovery) = self.plan_with(found, query, &show)? {
            return Ok(Ok(recovery));
        }
        self.plan_with(self.lineages(&query.database).await?, query, &show)
    }

    fn plan_with(
        &self,
        found: Vec<Contents>,
        query: &Query,
        show: impl Fn(u64) -> String,
    ) -> Result<Result<Recovery, Refusal>> {
        let (mut lineages, mut manifests) = (Vec::new(), BTreeMap::new());
        for contents in found {
            lineages.push(contents.lineage);
            manifests.insert(contents.folder.lineage, contents.manifests);
        }
        let plan = match recovery::plan(&lineages, query, &show) {
            Ok(plan) => plan,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let folder = Folder { database: query.database.clone(), lineage: plan.lineage.clone() };
        let manifest = match &query.snapshot {
            Some(source) => Manifest::of_snapshot(&source.extent),
            None => manifests
                .remove(&plan.lineage)
                .and_then(|mut manifests| manifests.remove(&plan.base.id))
                .context("the plan names a backup that was not listed")?,
        };
        let chunks =
            lineages.into_iter().filter(|one| one.id == plan.lineage).flat_map(|one| one.chunks);
        let attachments = chunks.filter(|chunk| chunk.attachment().is_some()).collect();
        // A restore to a time may stop before the chunk.
        let needed = plan.search_from.unwrap_or(plan.end);
        let locked =
            plan.log.iter().find(|piece| piece.start < needed && !self.opens(&piece.chunk));
        let locked = locked.map(|piece| {
            anyhow!("wrong key: the log from {} on needs another identity", show(piece.start))
        });
        Ok(match self.check_key(&manifest).and(locked.map_or(Ok(()), Err)) {
            Ok(()) => Ok(Recovery {
                repository: self.clone(),
                folder,
                attachments,
                manifest,
                from_snapshot: query.snapshot.is_some(),
                plan,
                meter: Meter::default(),
            }),
            Err(error) => Err(Refusal::Other(error.to_string())),
        })
    }
}

impl Recovery {
    pub fn source(&self) -> &Address {
        &self.folder.database
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn log_bytes(&self) -> u64 {
        self.plan.end - self.plan.base.end.offset
    }

    pub async fn restore_backup(&self, target: &Path) -> Result<()> {
        let path = self.folder.backup(&self.plan.base.id);
        self.repository.restore(&path, &self.manifest, target, &self.meter).await
    }

    /// The content of all of the backup's files, one after the other.
    pub async fn concatenated(&self) -> Result<BoxStream<'_, Result<Vec<u8>>>> {
        let path = self.folder.backup(&self.plan.base.id);
        self.repository.concatenated(path, &self.manifest, &self.meter).await
    }

    fn read_log(&self, offset: u64) -> BoxStream<'_, Result<Pieces>> {
        let later = self.plan.log.iter().filter(|piece| piece.end > offset);
        let log = later.map(|piece| Piece { start: piece.start.max(offset), ..*piece }).collect();
        self.repository.read_log(&self.folder, &self.plan.history, log, CHUNKS_AT_ONCE)
    }

    /// The plan's log from `offset` on. Each piece comes with the whole content of its single chunk.
    pub fn log_from(&self, offset: u64) -> BoxStream<'_, Result<(Piece, Vec<u8>)>> {
        let each = |pieces: Pieces| futures::stream::iter(pieces).map(Ok);
        self.read_log(offset).map_ok(each).try_flatten().boxed()
    }

    /// The same for a log whose offsets count its bytes: stretches of it, and where each starts.
    pub fn bytes_from(&self, offset: u64) -> BoxStream<'_, Result<(u64, Vec<u8>)>> {
        self.read_log(offset).map(|pieces| log_reader::join(pieces?)).boxed()
    }

    /// The next part of the one entry that a chunk begins.
    pub async fn attachment(&self, of: &Chunk, number: u32) -> Result<Vec<u8>> {
        let is_it = |one: &&Chunk| {
            (one.epoch, one.start, one.key, one.attachment())
                == (of.epoch, of.start, of.key, Some(number))
        };
        let incomplete = || Unreadable::Incomplete(self.folder.chunk(of));
        let found = self.attachments.iter().find(is_it).with_context(incomplete)?;
        let members = match self.repository.members(&self.folder, *found).await {
            Err(error) if error.is::<Unreadable>() => return Err(error.context(incomplete())),
            other => other?,
        };
        members.into_iter().next().map(|(_, content)| content).context("an attachment is empty")
    }

    /// What the data is, once it has been restored up to `position`.
    pub fn origin(&self, position: String) -> Origin {
        Origin {
            kind: OriginKind::Restored,
            source: Some(self.folder.database.to_string()),
            lineage: Some(self.plan.lineage.clone()),
            backup_id: Some(self.plan.base.id.clone()),
            position: Some(position),
            epoch: self.from_snapshot.then_some(self.plan.history.epoch),
            time: self.plan.time.map(|time| time.to_string()),
            ..Origin::default()
        }
    }
}
