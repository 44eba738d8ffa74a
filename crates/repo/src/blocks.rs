//! The hash of every block of a backup's files, by which the next backup tells what has changed.
//!
//! They are stored in pages, in the order of the files, so that only one page is ever in memory.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::Repository;
use crate::manifest::{self, Manifest, Object};

pub const BLOCK_BYTES: u64 = 8 << 10;
pub const HASHES_PER_PAGE: usize = 1 << 16;

pub type Hash = [u8; 16];

pub fn hash(block: &[u8]) -> Hash {
    blake3::hash(block).as_bytes().first_chunk().copied().unwrap_or_default()
}

/// The backup that a new one builds on.
pub struct Parent {
    repository: Repository,
    path: String,
    /// The IDs of its own parents, and then its own.
    pub chain: Vec<String>,
    /// By path: the numbers of the file's blocks, among all of the backup's.
    files: HashMap<String, std::ops::Range<u64>>,
    pages: Vec<Object>,
    loaded: Option<(usize, Vec<u8>)>,
}

impl Parent {
    /// The newest backup beside `path`, if its chain is whole, has room and has the present key.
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
            let Some(found) = repository.manifest(&path).await? else { continue };
            let fits = |found: &Manifest| {
                found.parents.len() < max_incrementals.into()
                    && found.recipient.as_ref() == repository.key().and_then(crate::Key::name)
            };
            let Some(found) = found.ok().filter(fits) else { break };
            if repository.chain(&path, &found.parents).await?.is_err() {
                break;
            }
            let index = repository.index(&path, &found).await?;
            let mut blocks = 0;
            let files = index.files.into_iter().map(|file| {
                let first = blocks;
                blocks += file.size.div_ceil(BLOCK_BYTES);
                (file.path, first..blocks)
            });
            let (files, pages) = (files.collect(), index.hashes);
            let (repository, chain) = (repository.clone(), [found.parents, vec![id]].concat());
            let parent = Parent { repository, path, chain, files, pages, loaded: None };
            return Ok(Some(parent).filter(|parent| !parent.pages.is_empty()));
        }
        Ok(None)
    }

    /// The hashes of this stretch of a file, as far as the parent has it. `offset` starts a block.
    pub async fn hashes(&mut self, file: &str, offset: u64, size: u64) -> Result<Vec<Hash>> {
        let blocks = self.files.get(file).cloned().unwrap_or_default();
        let first = blocks.start + offset / BLOCK_BYTES;
        let mut hashes = Vec::new();
        for block in first..blocks.end.min(first + size.div_ceil(BLOCK_BYTES)) {
            let block = usize::try_from(block)?;
            let (page, _) = self.page(block / HASHES_PER_PAGE).await?.as_chunks();
            hashes.push(*page.get(block % HASHES_PER_PAGE).context(TOO_FEW)?);
        }
        Ok(hashes)
    }

    async fn page(&mut self, number: usize) -> Result<&[u8]> {
        let content = match self.loaded.take().filter(|(loaded, _)| *loaded == number) {
            Some((_, content)) => content,
            None => {
                let (object, encrypted) =
                    (self.pages.get(number).context(TOO_FEW)?, self.repository.key.is_some());
                let name = format!("{}/{}", self.path, manifest::hashes_name(number, encrypted));
                let fetched = self.repository.fetch_whole(name, object.clone(), encrypted).await;
                fetched.context("the last backup cannot be built on, so take a full one")?
            }
        };
        Ok(&self.loaded.insert((number, content)).1)
    }
}

const TOO_FEW: &str = "the last backup has too few hashes to be built on: take a full one";
