//! A snapshot that another program has left in a bucket.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::etcd::Release;
use holdfast_repo::store::Store;
use sha2::{Digest as _, Sha256};

use super::SNAPSHOT;
use super::backup::HASH_BYTES;
use super::replay::Replay;
use crate::files;

pub struct Inspected {
    pub bytes: u64,
    pub revision: u64,
    /// The oldest that Holdfast runs and that can read it.
    pub release: Release,
}

/// Puts it into `folder` as a backup's file, and reads all of it. The outer error is the store's.
pub async fn fetch(
    store: &dyn Store,
    path: &str,
    folder: &Path,
) -> Result<Result<Inspected, String>> {
    std::fs::create_dir_all(folder)?;
    let target = folder.join(SNAPSHOT);
    if !store.download(path, &mut File::create(&target)?).await? {
        return Ok(Err(format!("the bucket has no file {path}: correct its path")));
    }
    let inspected = files::blocking(move || inspect(&target)).await;
    Ok(inspected.map_err(|error| {
        format!("{path} is not a whole snapshot of etcd, so name another: {error:#}")
    }))
}

fn inspect(snapshot: &Path) -> Result<Inspected> {
    let mut file = File::open(snapshot)?;
    let bytes = file.metadata()?.len();
    let content = bytes.checked_sub(HASH_BYTES as u64).context("it is too short")?;
    let (mut hasher, mut piece) = (Sha256::new(), Vec::new());
    while let Some(left) = content.checked_sub(file.stream_position()?).filter(|left| *left > 0) {
        piece.resize(left.min(1 << 20) as usize, 0);
        file.read_exact(&mut piece)?;
        hasher.update(&piece);
    }
    let mut hash = [0; HASH_BYTES];
    file.read_exact(&mut hash)?;
    ensure!(hasher.finalize()[..] == hash, "it does not end in its own hash");

    let replay = Replay::open(snapshot)?;
    let release = replay.release()?.unwrap_or(Release::OLDEST).max(Release::OLDEST);
    Ok(Inspected { bytes, revision: replay.revision(), release })
}
