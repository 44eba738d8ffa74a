//! Merging the log's small chunks, behind the shipping.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use futures::StreamExt;
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::recovery::merging::{self, Listed, Merge};
use holdfast_plan::recovery::{Chunk, History, Tier};

use crate::bundle::{Bundle, Bundled, FULL};
use crate::restore::Unreadable;
use crate::{Folder, Repository};

/// Call [`Merger::catch_up`] whenever so many chunks have been stored.
pub const CHUNKS_PER_MERGE: u64 = 16;
/// Fetching a larger object takes longer than asking for it, so storing it again would gain little.
const SMALL: u64 = 512 << 10;
/// A log that was never merged is taken so many chunks at a time.
const WINDOW: usize = 20_000;
const READS_AT_ONCE: usize = 8;

pub struct Merger {
    repository: Repository,
    folder: Folder,
    history: History,
    /// The epochs that may have something left to merge, and from which offset on.
    pending: BTreeMap<Epoch, u64>,
    unreadable: Vec<String>,
}

impl Merger {
    pub fn new(repository: Repository, folder: Folder, history: History) -> Self {
        let epochs = history.forks.iter().map(|fork| fork.epoch).chain([history.epoch]);
        let pending = epochs.map(|epoch| (epoch, 0)).collect();
        Merger { repository, folder, history, pending, unreadable: Vec::new() }
    }

    /// Does the merges that are due. Returns why chunks that could not be read were left out.
    pub async fn catch_up(&mut self) -> Result<Vec<String>> {
        let mut outcome = Ok(());
        for (epoch, from) in self.pending.clone().into_iter().rev() {
            outcome = outcome.and(self.merge_epoch(epoch, from).await);
        }
        outcome.map(|()| std::mem::take(&mut self.unreadable))
    }

    async fn merge_epoch(&mut self, epoch: Epoch, mut from: u64) -> Result<()> {
        loop {
            let (listed, is_all) = self.list(epoch, from).await?;
            let is_over = is_all && epoch < self.history.epoch;
            let reached = self.merge_all(listed, is_over).await?.unwrap_or(from);
            match is_over {
                true => self.pending.remove(&epoch),
                false => self.pending.insert(epoch, reached),
            };
            if std::mem::replace(&mut from, reached) == reached || is_all {
                return Ok(());
            }
        }
    }

    /// The first chunks from `from` on, and whether those are all.
    async fn list(&self, epoch: Epoch, from: u64) -> Result<(Vec<Listed>, bool)> {
        let (key, fork) = (self.repository.key_tag(), self.history.shares(epoch));
        // Where nothing can be deleted, a quiet database's empty chunks would fill the window.
        let (mut full, mut empty, mut is_all) = (BTreeSet::new(), BTreeSet::new(), true);
        let note = |chunk: Chunk, bytes: u64| {
            let is_small = bytes < SMALL && chunk.end - chunk.start < FULL as u64
                || chunk.tier == Tier::Interim;
            let window = if chunk.start < chunk.end { &mut full } else { &mut empty };
            // A chunk that reaches past the fork tells nothing of the time.
            window.insert((chunk, is_small && chunk.key == key && Some(chunk.end) <= fork));
            if window.len() > WINDOW {
                window.pop_last();
                is_all &= chunk.start == chunk.end;
            }
        };
        self.repository.list_epoch(&self.folder, epoch, from, note).await?;
        let listed = full.into_iter().chain(empty);
        Ok((listed.map(|(chunk, is_mergeable)| Listed { chunk, is_mergeable }).collect(), is_all))
    }

    /// Returns the offset at which the next listing can begin.
    async fn merge_all(&mut self, mut listed: Vec<Listed>, is_over: bool) -> Result<Option<u64>> {
        let (mut may_delete, mut written) = (true, None);
        loop {
            let work = merging::plan(&listed, is_over);
            let (mut gone, mut is_current) = (BTreeSet::new(), true);
            for (cover, redundant) in work.redundant {
                // They may have been put back because it is damaged, and are then merged anew.
                if may_delete && written != Some(cover) && self.read(cover).await?.is_none() {
                    gone.insert(cover);
                    is_current = false;
                    continue;
                }
                // Left behind they are merely useless, as they are where deleting is forbidden.
                may_delete = may_delete && self.delete(&redundant).await.is_ok();
                gone.extend(redundant);
            }
            listed.retain(|one| !gone.contains(&one.chunk));
            match work.merge {
                _ if !is_current => {}
                None => return Ok(work.resume_at),
                Some(merge) => match self.merge(merge).await? {
                    Ok(chunk) => {
                        listed.push(Listed { chunk: *written.insert(chunk), is_mergeable: true })
                    }
                    Err(source) => {
                        listed.iter_mut().for_each(|one| one.is_mergeable &= one.chunk != source)
                    }
                },
            }
        }
    }

    async fn read(&mut self, chunk: Chunk) -> Result<Option<Vec<Bundled>>> {
        readable(self.repository.members(&self.folder, chunk).await, &mut self.unreadable)
    }

    /// One goes first, so that a store which forbids it refuses only that.
    async fn delete(&self, chunks: &[Chunk]) -> Result<()> {
        let (first, rest) = chunks.split_at(chunks.len().min(1));
        self.repository.delete_chunks(&self.folder, first).await?;
        self.repository.delete_chunks(&self.folder, rest).await
    }

    /// The inner error is a source that is damaged, gone, or large once it is unpacked.
    async fn merge(&mut self, Merge { sources, tier }: Merge) -> Result<Result<Chunk, Chunk>> {
        ensure!(sources.len() > 1, "there is nothing to merge");
        let (repository, folder, mut bundle) =
            (&self.repository, &self.folder, Bundle::new(&sources[0]));
        let read =
            |source: Chunk| async move { (source, repository.members(folder, source).await) };
        let mut reads =
            futures::stream::iter(sources).map(read).buffered(READS_AT_ONCE).enumerate();
        while let Some((number, (source, members))) = reads.next().await {
            let is_small = |members: &Vec<Bundled>| {
                members.iter().map(|(_, content)| content.len()).sum::<usize>() < FULL
            };
            match readable(members, &mut self.unreadable)?.filter(is_small) {
                Some(members) => bundle.add(&source, members)?,
                None => return Ok(Err(source)),
            }
            if number > 0 && bundle.is_full() {
                break;
            }
        }
        drop(reads);
        let tier = if bundle.is_full() { Tier::Final } else { tier };
        let (extent, content) = bundle.finish(tier)?;
        repository.upload_chunk(folder, repository.encode_as(extent, content).await?).await.map(Ok)
    }
}

/// `None` for a chunk that is damaged or gone, which is added to `unreadable`.
fn readable<T>(outcome: Result<T>, unreadable: &mut Vec<String>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is::<Unreadable>() => {
            unreadable.push(error.to_string());
            Ok(None)
        }
        other => other.map(Some),
    }
}
