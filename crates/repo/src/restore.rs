//! Reading a backup: its parts are fetched, checked and written to their files in parallel.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::task::spawn_blocking;

use crate::document::Parsed;
use crate::manifest::{self, Index, Manifest, Object};
use crate::part::{self, Target};
use crate::{Meter, Repository, codec};

impl Repository {
    /// The manifest of the backup in the folder `path`, or `None` if the store says there is none.
    pub async fn manifest(&self, path: &str) -> Result<Option<Parsed<Manifest>>> {
        self.document(&format!("{path}/{}", manifest::MANIFEST)).await
    }

    /// Fails unless this repository's key opens the backup.
    pub fn check_key(&self, manifest: &Manifest) -> Result<()> {
        let Some(name) = &manifest.recipient else { return Ok(()) };
        let key = self.key.as_ref().with_context(|| {
            format!("the backup is encrypted, and no key is named: give the identity of {name}")
        })?;
        ensure!(key.opens(codec::tag(name)), "wrong key: the backup needs the identity of {name}");
        Ok(())
    }

    /// The folders and the manifests of these parents of the backup in `path`.
    pub(crate) async fn chain(
        &self,
        path: &str,
        parents: &[String],
    ) -> Result<Parsed<Vec<(String, Manifest)>>> {
        let mut chain = Vec::new();
        for id in parents {
            let path = manifest::sibling(path, id);
            match self.manifest(&path).await?.unwrap_or(Err("it is gone".into())) {
                Ok(manifest) => chain.push((path, manifest)),
                Err(why) => {
                    return Ok(Err(format!(
                        "it builds on the backup {id}, which cannot be used: {why}"
                    )));
                }
            }
        }
        Ok(Ok(chain))
    }

    /// Writes a backup's files into `folder`, which must hold none of them, and syncs them.
    pub async fn restore(
        &self,
        path: &str,
        manifest: &Manifest,
        folder: &Path,
        meter: &Meter,
    ) -> Result<()> {
        let parents = self.chain(path, &manifest.parents).await?.map_err(|why| anyhow!(why))?;
        let index = Arc::new(self.index(path, manifest).await?);
        let sizes = index.files.iter().map(|file| (file.path.clone(), file.size)).collect();
        let target = Arc::new(Target { folder: folder.into(), sizes });
        let (wanted, folder) = (index.clone(), folder.to_owned());
        let folder = spawn_blocking(move || create_files(&wanted, &folder)).await??;

        // Each block ends up as the last backup that holds it has it. The full one is most of the work.
        let mut meters = std::iter::once(meter.clone());
        for (path, manifest) in &parents {
            let index = Arc::new(self.index(path, manifest).await?);
            self.read_parts(path, manifest, index, &target, &meters.next().unwrap_or_default())
                .await?;
        }
        self.read_parts(path, manifest, index, &target, &meters.next().unwrap_or_default()).await?;
        spawn_blocking(move || nix::unistd::syncfs(folder).context("cannot sync the files")).await?
    }

    /// Streams the files of a backup that builds on no other, without what lies between them.
    pub(crate) async fn concatenated<'a>(
        &'a self,
        path: String,
        manifest: &Manifest,
        meter: &'a Meter,
    ) -> Result<BoxStream<'a, Result<Vec<u8>>>> {
        ensure!(manifest.parents.is_empty(), "the manifest is damaged: it names parents");
        let Index { parts, files, .. } = self.index(&path, manifest).await?;
        let (files, encrypted, mut offset) = (Arc::new(files), manifest.recipient.is_some(), 0);
        let contents = parts.into_iter().enumerate().map(move |(number, part)| {
            let (start, end, files) = (offset, offset + part.object.size, files.clone());
            offset = end;
            let name = format!("{path}/{}", manifest::part_name(number, false, encrypted));
            async move {
                let whole = self.fetch_whole(name.clone(), part.object, encrypted).await?;
                ensure!(whole.len() as u64 == end - start, "{name} is damaged: it is too short");
                let within = |at: u64| (at.clamp(start, end) - start) as usize;
                let ranges =
                    files.iter().map(|file| within(file.offset)..within(file.offset + file.size));
                meter.advance(end - start);
                Ok(ranges.map(|range| &whole[range]).collect::<Vec<_>>().concat())
            }
        });
        Ok(futures::stream::iter(contents).buffered(2).boxed())
    }

    pub(crate) async fn index(&self, path: &str, manifest: &Manifest) -> Result<Index> {
        self.check_key(manifest)?;
        ensure!(
            manifest.index.size <= manifest::LARGEST_INDEX,
            "the manifest is damaged: its index is too large"
        );
        let encrypted = manifest.recipient.is_some();
        let name = format!("{path}/{}", manifest::index_name(encrypted));
        Index::parse(&self.fetch_whole(name, manifest.index.clone(), encrypted).await?)
    }

    pub(crate) async fn read_parts(
        &self,
        path: &str,
        manifest: &Manifest,
        index: Arc<Index>,
        target: &Arc<Target>,
        meter: &Meter,
    ) -> Result<()> {
        let (encrypted, mut offset) = (manifest.recipient.is_some(), 0);
        let parts = index.parts.clone().into_iter().enumerate().map(|(number, part)| {
            let (start, length, object) = (offset, part.length(), part.object.clone());
            offset += length;
            let name =
                format!("{path}/{}", manifest::part_name(number, part.covers.is_some(), encrypted));
            let (index, target) = (index.clone(), target.clone());
            async move {
                if object.size > 0 {
                    let unpack = move |content: &mut dyn Read| {
                        part::unpack(content, &part, start, &index, &target)
                    };
                    self.fetch(name, object.size, encrypted, matches(object), unpack).await?;
                }
                meter.advance(length);
                Ok(())
            }
        });
        futures::stream::iter(parts).buffer_unordered(crate::parts_in_flight()).try_collect().await
    }

    pub(crate) async fn fetch_whole(
        &self,
        name: String,
        object: Object,
        encrypted: bool,
    ) -> Result<Vec<u8>> {
        let size = object.size;
        self.fetch(name, size, encrypted, matches(object), move |content| {
            codec::read_all(content, size)
        })
        .await
    }

    /// Gives `consume` the content of an object, which is at most `limit` bytes.
    pub(crate) async fn fetch<T: Send + 'static>(
        &self,
        name: String,
        limit: u64,
        encrypted: bool,
        intact: impl FnOnce(&[u8]) -> bool + Send + 'static,
        consume: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let key = self.key.clone().filter(|_| encrypted);
        ensure!(key.is_some() == encrypted, "{name} is encrypted, and no key is named");
        let stored = self.store.get(&name, codec::largest_encoding(limit)).await;
        let stored = stored.with_context(|| format!("cannot read {name}"))?;
        let stored = stored.ok_or_else(|| Unreadable::Missing(name.clone()))?;
        spawn_blocking(move || {
            ensure!(intact(&stored), Unreadable::Damaged(name));
            codec::decode(&stored, key.as_ref())
                .and_then(|mut content| consume(&mut content))
                .with_context(|| format!("cannot unpack {name}"))
        })
        .await?
    }
}

/// An object that the store, though it works, does not have as it was stored.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("{0} is missing from the repository")]
    Missing(String),
    #[error("{0} is damaged: its SHA-256 has changed")]
    Damaged(String),
    #[error("an attachment of {0} is missing or damaged")]
    Incomplete(String),
}

fn matches(object: Object) -> impl FnOnce(&[u8]) -> bool {
    move |stored| codec::sha256(stored) == object.sha256
}

/// Returns the open folder. A sync reports only the errors that came after it was opened.
fn create_files(index: &Index, target: &Path) -> Result<File> {
    for folder in std::iter::once("").chain(index.folders.iter().map(String::as_str)) {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(target.join(folder));
        created.with_context(|| format!("cannot create the folder {folder:?}"))?;
    }
    for file in &index.files {
        let created = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(target.join(&file.path));
        created
            .and_then(|created| created.set_len(file.size))
            .with_context(|| format!("cannot create {:?}", file.path))?;
    }
    Ok(File::open(target)?)
}
