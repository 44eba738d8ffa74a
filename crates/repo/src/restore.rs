//! Reading a backup: its parts are fetched, checked and written to their files in parallel.

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use tokio::task::spawn_blocking;

use crate::manifest::{self, Index, Manifest, Object};
use crate::{Repository, codec};

impl Repository {
    /// The manifest of the backup in the folder `path`, or `None` if the store says there is none.
    pub async fn manifest(&self, path: &str) -> Result<Option<Manifest>> {
        let name = format!("{path}/{}", manifest::MANIFEST);
        let json = self.store.get(&name, manifest::LARGEST_MANIFEST).await;
        json.with_context(|| format!("cannot read {name}"))?
            .map(|json| Manifest::parse(&json))
            .transpose()
    }

    /// Writes a backup's files into `target`, which must hold none of them, and syncs them.
    pub async fn restore(&self, path: &str, manifest: &Manifest, target: &Path) -> Result<()> {
        let encrypted = manifest.encrypted;
        ensure!(
            !encrypted || self.key.is_some(),
            "the backup is encrypted: name its key in the Repository's spec.encryption"
        );
        let name = format!("{path}/{}", manifest::index_name(encrypted));
        let index =
            Arc::new(Index::parse(&self.fetch(name, manifest.index.clone(), encrypted).await?)?);
        let target: Arc<Path> = target.into();
        let (layout, folder) = (index.clone(), target.clone());
        spawn_blocking(move || create_files(&layout, &folder)).await??;

        let mut offset = 0;
        let parts = index.parts.clone().into_iter().enumerate().map(|(number, part)| {
            let start = offset;
            offset += part.size;
            let name = format!("{path}/{}", manifest::part_name(number, encrypted));
            let (index, target) = (index.clone(), target.clone());
            async move {
                let plain = self.fetch(name, part, encrypted).await?;
                spawn_blocking(move || write_part(&index, start, &plain, &target)).await?
            }
        });
        futures::stream::iter(parts)
            .buffer_unordered(crate::parts_in_flight())
            .try_collect::<()>()
            .await?;
        spawn_blocking(move || anyhow::Ok(nix::unistd::syncfs(File::open(&target)?)?)).await?
    }

    async fn fetch(&self, name: String, object: Object, encrypted: bool) -> Result<Vec<u8>> {
        let stored = self.store.get(&name, codec::largest_encoding(object.size)).await;
        let stored = stored.with_context(|| format!("cannot read {name}"))?;
        let stored = stored.with_context(|| format!("{name} is missing from the repository"))?;
        let key = self.key.clone().filter(|_| encrypted);
        spawn_blocking(move || {
            ensure!(
                codec::sha256(&stored) == object.sha256,
                "{name} is damaged: its SHA-256 has changed"
            );
            codec::decode(&stored, object.size, key.as_ref())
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
