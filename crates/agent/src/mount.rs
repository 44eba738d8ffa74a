//! The volume that is mounted in an instance's pod.

use std::convert::Infallible;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use holdfast_api::names::path::STATE_FILE;
use holdfast_engine::files::{self, Room};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::environment::Storage;

/// A file that is given up when the volume is full, since no step is taken before the state is saved.
const RESERVE: (&str, usize) = ("holdfast.reserve", 256 << 10);

pub struct Mount {
    pub root: PathBuf,
    /// The server's folder.
    pub data: PathBuf,
}

/// Returns once no other pod's agent or server is on the volume, and keeps them off from then on.
///
/// A pod that is deleted by force runs on for a while beside its successor. Every program that the
/// agent starts inherits the lock, so it holds until the last of them has gone.
/// `waiting` runs for as long as the lock is another's.
pub async fn lock(root: &Path, waiting: impl Future<Output = Infallible>) -> Result<()> {
    let root = root.to_owned();
    let take = async {
        // The folder itself, since a full volume has no room for a file and nobody can delete this.
        let file = files::blocking(move || Ok(File::open(root)?)).await?;
        let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        let taken = files::blocking(move || {
            file.lock()?;
            fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
            Ok(file.into_raw_fd())
        });
        tokio::select! { taken = taken => taken, never = waiting, if is_held => match never {} }
    };
    take.await.map(drop).context("cannot lock the volume")
}

#[async_trait]
impl Storage for Mount {
    async fn read_state(&self) -> Result<Option<Vec<u8>>> {
        let path = self.root.join(STATE_FILE);
        match tokio::fs::read(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    async fn write_state(&self, json: Vec<u8>) -> Result<()> {
        let root = self.root.clone();
        files::blocking(move || {
            let (file, reserve) = (root.join(STATE_FILE), root.join(RESERVE.0));
            if files::replace_durably(&file, &json).is_err() {
                files::remove(&reserve)?;
                return files::replace_durably(&file, json);
            }
            if !reserve.exists() && files::room(&root)?.free > 16 * RESERVE.1 as u64 {
                std::fs::write(reserve, vec![0; RESERVE.1])?;
            }
            Ok(())
        })
        .await
    }

    async fn has_data(&self) -> bool {
        tokio::fs::metadata(&self.data).await.is_ok()
    }

    async fn remove_data(&self) -> Result<()> {
        let data = self.data.clone();
        files::blocking(move || files::remove(&data)).await
    }

    async fn has_failed(&self) -> bool {
        let file = self.root.join("holdfast.probe");
        // Not synced: a busy disk is slow to sync, while a frozen or failed one takes no write at all.
        let failed = files::blocking(|| {
            let opened = OpenOptions::new().write(true).create(true).truncate(false).open(file);
            // The replicas' disks would be just as full.
            Ok(opened
                .and_then(|mut file| file.write_all(b"\n"))
                .is_err_and(|error| error.kind() != ErrorKind::StorageFull))
        });
        failed.await.unwrap_or(true)
    }

    async fn room(&self) -> Result<Room> {
        let root = self.root.clone();
        files::blocking(move || files::room(&root)).await
    }
}
