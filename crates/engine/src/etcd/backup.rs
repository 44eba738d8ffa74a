//! A backup: the server's snapshot, checked against its own hash.
//!
//! It goes to a file first. Only the whole of it tells its revision, and a slow store must not keep
//! the server's transaction open, which stops its file from being reused or grown.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::Kind;
use holdfast_api::quantity;
use holdfast_repo::{BackupWriter, Description, Meter};
use sha2::{Digest as _, Sha256};
use tokio::sync::mpsc;

use super::digest::Digest;
use super::proto::Bytes;
use super::{Client, LOG_EPOCH, SNAPSHOT, replay};
use crate::files;

const SILENCE: Duration = Duration::from_secs(60);
/// What the server must still be able to write beside the snapshot.
const HEADROOM: u64 = 192 << 20;
const BATCH_BYTES: usize = 1 << 20;
pub(super) const HASH_BYTES: usize = 32;

pub struct Snapshot {
    /// It has no name, so nothing is left behind.
    pub file: File,
    pub revision: u64,
    pub version: String,
}

impl Snapshot {
    pub async fn fetch(server: &Client, folder: &Path, meter: &Meter) -> Result<Self> {
        let status = server.status().await?;
        let free = files::room(folder)?.free;
        let [size, left] = [status.size, free].map(quantity::display);
        ensure!(
            free >= status.size.saturating_add(HEADROOM),
            "the snapshot of {size} passes through the volume, which has only {left} free: make that larger"
        );
        let (batches, received) = mpsc::channel(4);
        let folder = folder.to_owned();
        let writing = files::blocking(move || write(tempfile::tempfile_in(folder)?, received));
        let (hash, written) = tokio::join!(receive(server, batches, meter), writing);
        let (file, actual) = written.context("cannot write the snapshot")?;
        ensure!(hash? == actual, "the snapshot does not match its hash");

        let copy = file.try_clone()?;
        let revision = files::blocking(move || replay::revision_of(copy))
            .await
            .context("cannot read the snapshot")?;
        Ok(Snapshot { file, revision, version: status.version })
    }

    /// With a `witness`, the description has the digest of what that holds at the same revision.
    pub async fn store(
        self,
        writer: &mut BackupWriter,
        witness: Option<&Client>,
    ) -> Result<Description> {
        let Snapshot { file, revision, version } = self;
        let mut digest = None;
        if let Some(server) = witness {
            match Digest::ask(server, revision).await {
                Ok(answer) => digest = Some(answer.to_string()),
                // The snapshot is whole all the same, and its drill will say what it lacks.
                Err(error) => tracing::warn!("cannot read the keys for their digest: {error:#}"),
            }
        }
        writer.add_file(SNAPSHOT, file).await?;
        Ok(Description {
            kind: Kind::Etcd.to_string(),
            version,
            epoch: LOG_EPOCH,
            log_start: revision,
            log_end: revision,
            digest,
            ..Description::default()
        })
    }
}

/// Passes on all but the last message, which is the hash of the others, and returns that.
async fn receive(
    server: &Client,
    batches: mpsc::Sender<Vec<Bytes>>,
    meter: &Meter,
) -> Result<Vec<u8>> {
    let (mut answers, mut batch, mut batch_bytes) = (server.snapshot().await?, Vec::new(), 0);
    let mut held: Option<Bytes> = None;
    loop {
        let answer = tokio::time::timeout(SILENCE, answers.next())
            .await
            .context("the server stopped sending its snapshot")?;
        let Some(answer) = answer.context("the snapshot broke off")? else { break };
        if held.is_none() {
            // Once for fetching it, and once for storing it.
            meter.expect(2 * (answer.remaining + answer.blob.len() as u64));
        }
        meter.advance(answer.blob.len() as u64);
        batch_bytes += answer.blob.len();
        batch.extend(held.replace(answer.blob));
        if batch_bytes >= BATCH_BYTES {
            batch_bytes = 0;
            batches.send(std::mem::take(&mut batch)).await?;
        }
    }
    batches.send(batch).await?;
    Ok(held
        .filter(|hash| hash.len() == HASH_BYTES)
        .context("the snapshot ended without its hash")?
        .into())
}

/// Ends the file with its hash, as `etcdctl snapshot save` does.
fn write(mut file: File, mut batches: mpsc::Receiver<Vec<Bytes>>) -> Result<(File, Vec<u8>)> {
    let mut hasher = Sha256::new();
    while let Some(batch) = batches.blocking_recv() {
        for blob in batch {
            hasher.update(&blob);
            file.write_all(&blob)?;
        }
    }
    let hash = hasher.finalize().to_vec();
    file.write_all(&hash)?;
    Ok((file, hash))
}
