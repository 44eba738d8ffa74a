//! The backup repository: its format, the pipelines that write and read it, and the stores that
//! hold it. It knows no database engine and no Kubernetes. `docs/repository.md` has the format.

mod blocks;
mod bundle;
mod catalog;
mod codec;
mod document;
mod drills;
mod log;
mod log_reader;
mod manifest;
mod merge;
mod meter;
mod part;
mod prune;
mod quiet;
mod recovery;
mod restore;
pub mod store;
mod tail;
mod verify;
mod writer;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

pub use catalog::{Contents, Folder};
pub use codec::Key;
pub use drills::{Damaged, is_damage};
pub use log::{Encoded, LARGEST_CHUNK};
pub use log_reader::ArchivedLog;
pub use manifest::{Description, Manifest};
pub use merge::{CHUNKS_PER_MERGE, Merger};
pub use meter::Meter;
pub use part::Inspector;
pub use recovery::Recovery;
use store::Store;
pub use tail::Follower;
pub use writer::BackupWriter;

#[derive(Clone)]
pub struct Repository {
    store: Arc<dyn Store>,
    key: Option<Key>,
}

impl Repository {
    pub fn new(store: Arc<dyn Store>, key: Option<Key>) -> Self {
        Repository { store, key }
    }

    /// For the restore of a snapshot that needs no log.
    pub fn empty() -> Self {
        Repository::new(store::in_memory(), None)
    }

    /// The same, but every write and delete fails.
    pub fn read_only(self) -> Self {
        Repository { store: Arc::new(store::ReadOnly(self.store)), ..self }
    }

    /// For files that are no part of the repository's format.
    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    /// Lists the top of the repository.
    pub async fn check_reading(&self) -> Result<()> {
        self.namespaces().await.map(drop)
    }

    /// Writes, reads and deletes a small object under `name`, which nobody else may be using.
    pub async fn check_writing(&self, name: &str) -> Result<()> {
        let path = format!(".checks/{name}");
        let content =
            Bytes::from_static(b"Holdfast wrote this to check its access. It can be deleted.\n");
        self.store.put(&path, content.clone()).await.context("cannot write")?;
        let read = self.store.get(&path, content.len() as u64).await.context("cannot read")?;
        ensure!(read == Some(content), "the store did not return what was just written");
        self.store.delete(&path).await.context("cannot delete")
    }
}

/// How many parts are in memory at once. More than the cores keeps them busy during uploads.
fn parts_in_flight() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(2) * 3
}
