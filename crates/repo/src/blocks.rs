//! The hash of every block of a backup's files, by which the next backup tells what has changed.
//!
//! They are stored in pages, in the order of the files, so that few pages are ever in memory.

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokio::task::JoinHandle;

use crate::Repository;
use crate::manifest::{self, Description, Manifest, Object};

pub const BLOCK_BYTES: u64 = 8 << 10;
pub const HASHES_PER_PAGE: usize = 1 << 16;

pub type Hash = u128;

pub fn hash(block: &[u8]) -> Hash {
    twox_hash::XxHash3_128::oneshot(block)
}

/// What the chain so far has at one place in a file.
#[derive(Clone, Copy, Default)]
pub struct Known {
    /// Later backups store their hashes XORed with this one, so an unchanged block costs nothing.
    pub full: Hash,
    pub last: Option<Hash>,
    /// The block need not be read.
    pub is_unchanged: bool,
}

/// The backups that a new one builds on.
pub struct Parent {
    /// Their IDs, the full one first.
    pub chain: Vec<String>,
    /// The last one's.
    pub description: Description,
    full: Hashes,
    /// The last one's, unless that is the full one.
    last: Option<Hashes>,
}

/// One backup's hashes, as they are stored.
struct Hashes {
    repository: Repository,
    path: String,
    /// By path: the numbers of the file's blocks, among all of the backup's.
    files: HashMap<String, std::ops::Range<u64>>,
    pages: Vec<Object>,
    loaded: Option<(usize, Vec<u8>)>,
    /// The page after that, which is most likely needed next.
    coming: Option<(usize, JoinHandle<Result<Vec<u8>>>)>,
}

impl Parent {
    /// The newest backup beside `path`, if its chain is whole and sound, has room and has the present key.
    pub async fn choose(
        repository: &Repository,
        path: &str,
        max_incrementals: u8,
    ) -> Result<Option<Self>> {
        if max_incrementals == 0 {
            return Ok(None);
        }
        for id in repository.folders(&manifest::sibling(path, "")).await?.into_iter().rev() {
            let path = manifest::sibling(path, &id);
            let Some(found) = repository.backup(&path).await? else { continue };
            if found.as_ref().is_ok_and(|(manifest, _)| manifest.is_logical()) {
                continue;
            }
            let found = found.ok().filter(|(_, base)| base.is_sound()).map(|(found, _)| found);
            let fits = |found: &Manifest| {
                found.parents.len() < max_incrementals.into()
                    && found.recipient.as_ref() == repository.key().and_then(crate::Key::name)
            };
            let Some(found) = found.filter(fits) else { break };
            let mut earlier = Vec::new();
            for id in &found.parents {
                let path = manifest::sibling(&path, id);
                match repository.backup(&path).await? {
                    Some(Ok((manifest, base))) if base.is_sound() => earlier.push((path, manifest)),
                    _ => return Ok(None),
                }
            }
            let last = Hashes::open(repository, &path, &found).await?;
            let (full, last) = match earlier.first() {
                Some((path, full)) => (Hashes::open(repository, path, full).await?, Some(last)),
                None => (last, None),
            };
            let chain = [found.parents, vec![id]].concat();
            let parent = Parent { chain, description: found.description, full, last };
            return Ok(Some(parent).filter(|parent| !parent.full.pages.is_empty()));
        }
        Ok(None)
    }

    /// For each block of this stretch of a file. `offset` starts a block.
    pub async fn known(&mut self, file: &str, offset: u64, size: u64) -> Result<Vec<Known>> {
        let full = self.full.read(file, offset, size).await?;
        let last = match &mut self.last {
            Some(last) => last.read(file, offset, size).await?,
            None => vec![0; full.len()],
        };
        let known = |block: usize| {
            let full = full.get(block).copied().unwrap_or(0);
            let last = last.get(block).map(|difference| difference ^ full);
            Known { full, last, is_unchanged: false }
        };
        Ok((0..full.len().max(last.len())).map(known).collect())
    }
}

impl Hashes {
    async fn open(repository: &Repository, path: &str, manifest: &Manifest) -> Result<Self> {
        let (index, mut blocks) = (repository.index(path, manifest).await?, 0);
        let files = index.files.into_iter().map(|file| {
            let first = blocks;
            blocks += file.size.div_ceil(BLOCK_BYTES);
            (file.path, first..blocks)
        });
        let (repository, path) = (repository.clone(), path.into());
        Ok(Hashes {
            repository,
            path,
            files: files.collect(),
            pages: index.hashes,
            loaded: None,
            coming: None,
        })
    }

    /// As far as the backup has this stretch.
    async fn read(&mut self, file: &str, offset: u64, size: u64) -> Result<Vec<Hash>> {
        let blocks = self.files.get(file).cloned().unwrap_or_default();
        let first = blocks.start + offset / BLOCK_BYTES;
        let end = blocks.end.min(first + size.div_ceil(BLOCK_BYTES));
        let (mut block, end) = (usize::try_from(first)?, usize::try_from(end)?);
        let mut hashes = Vec::new();
        while block < end {
            let (page, _) = self.page(block / HASHES_PER_PAGE).await?.as_chunks();
            let start = block % HASHES_PER_PAGE;
            let count = (end - block).min(HASHES_PER_PAGE - start);
            let stored = page.get(start..start + count).context(TOO_FEW)?;
            hashes.extend(stored.iter().copied().map(Hash::from_be_bytes));
            block += count;
        }
        Ok(hashes)
    }

    async fn page(&mut self, number: usize) -> Result<&[u8]> {
        let content = match self.loaded.take().filter(|(loaded, _)| *loaded == number) {
            Some((_, content)) => content,
            None => {
                let coming = self.coming.take().filter(|(coming, _)| *coming == number);
                let (_, fetch) = coming.or_else(|| self.fetch(number)).context(TOO_FEW)?;
                self.coming = self.fetch(number + 1);
                fetch.await?.context("the last backup cannot be built on, so take a full one")?
            }
        };
        Ok(&self.loaded.insert((number, content)).1)
    }

    fn fetch(&self, number: usize) -> Option<(usize, JoinHandle<Result<Vec<u8>>>)> {
        let (repository, object) = (self.repository.clone(), self.pages.get(number)?.clone());
        let encrypted = repository.key.is_some();
        let name = format!("{}/{}", self.path, manifest::hashes_name(number, encrypted));
        let fetch = async move { repository.fetch_whole(name, object, encrypted).await };
        Some((number, tokio::spawn(fetch)))
    }
}

const TOO_FEW: &str = "the last backup has too few hashes to be built on: take a full one";
