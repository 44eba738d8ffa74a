//! Reading a backup: its parts are fetched, checked and written to their files in parallel.

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use tokio::task::spawn_blocking;

use crate::document::Parsed;
use crate::manifest::{self, Index, Manifest, Object};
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

    /// Writes a backup's files into `target`, which must hold none of them, and syncs them.
    pub async fn restore(
        &self,
        path: &str,
        manifest: &Manifest,
        target: &Path,
        meter: &Meter,
    ) -> Result<()> {
        let target: Arc<Path> = target.into();
        self.read_backup(path, manifest, Some(target.clone()), meter).await?;
        spawn_blocking(move || anyhow::Ok(nix::unistd::syncfs(File::open(&target)?)?)).await?
    }

    /// With no `target`, only checks what it reads.
    pub(crate) async fn read_backup(
        &self,
        path: &str,
        manifest: &Manifest,
        target: Option<Arc<Path>>,
        meter: &Meter,
    ) -> Result<()> {
        self.check_key(manifest)?;
        ensure!(
            manifest.index.size <= manifest::LARGEST_INDEX,
            "the manifest is damaged: its index is too large"
        );
        let encrypted = manifest.recipient.is_some();
        let name = format!("{path}/{}", manifest::index_name(encrypted));
        let index = Arc::new(Index::parse(
            &self.fetch_exactly(name, manifest.index.clone(), encrypted).await?,
        )?);
        if let Some(target) = target.clone() {
            let index = index.clone();
            spawn_blocking(move || create_files(&index, &target)).await??;
        }

        let mut offset = 0;
        let parts = index.parts.clone().into_iter().enumerate().map(|(number, part)| {
            let start = offset;
            offset += part.size;
            let name = format!("{path}/{}", manifest::part_name(number, encrypted));
            let (index, target) = (index.clone(), target.clone());
            async move {
                let plain = self.fetch_exactly(name, part, encrypted).await?;
                meter.advance(plain.len() as u64);
                let Some(target) = target else { return Ok(()) };
                spawn_blocking(move || write_part(&index, start, &plain, &target)).await?
            }
        });
        futures::stream::iter(parts).buffer_unordered(crate::parts_in_flight()).try_collect().await
    }

    async fn fetch_exactly(
        &self,
        name: String,
        object: Object,
        encrypted: bool,
    ) -> Result<Vec<u8>> {
        let Object { size, sha256 } = object;
        let intact = move |stored: &[u8]| codec::sha256(stored) == sha256;
        let plain = self.fetch(name.clone(), size, encrypted, intact).await?;
        ensure!(
            plain.len() as u64 == size,
            "{name} holds {} bytes in place of {size}",
            plain.len()
        );
        Ok(plain)
    }

    /// The content of an object, which is at most `limit` bytes.
    pub(crate) async fn fetch(
        &self,
        name: String,
        limit: u64,
        encrypted: bool,
        intact: impl FnOnce(&[u8]) -> bool + Send + 'static,
    ) -> Result<Vec<u8>> {
        let key = self.key.clone().filter(|_| encrypted);
        ensure!(key.is_some() == encrypted, "{name} is encrypted, and no key is named");
        let stored = self.store.get(&name, codec::largest_encoding(limit)).await;
        let stored = stored.with_context(|| format!("cannot read {name}"))?;
        let stored = stored.with_context(|| format!("{name} is missing from the repository"))?;
        spawn_blocking(move || {
            ensure!(intact(&stored), "{name} is damaged: its SHA-256 has changed");
            codec::decode(&stored, limit, key.as_ref())
                .with_context(|| format!("cannot decode {name}"))
        })
        .await?
    }
}

fn create_files(index: &Index, target: &Path) -> Result<()> {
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
        created.with_context(|| format!("cannot create {:?}", file.path))?;
    }
    Ok(())
}

/// Writes what the stream holds from `start` on to the files that it belongs to.
fn write_part(index: &Index, start: u64, plain: &[u8], target: &Path) -> Result<()> {
    let end = start + plain.len() as u64;
    let first = index.files.partition_point(|file| file.offset + file.size <= start);
    for file in index.files[first..].iter().take_while(|file| file.offset < end) {
        let (from, to) = (file.offset.max(start), (file.offset + file.size).min(end));
        let content = &plain[(from - start) as usize..(to - start) as usize];
        let opened = OpenOptions::new().write(true).open(target.join(&file.path));
        opened
            .and_then(|opened| opened.write_all_at(content, from - file.offset))
            .with_context(|| format!("cannot write {:?}", file.path))?;
    }
    Ok(())
}
