//! The places that can hold a repository.

mod s3;
pub mod volume;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};

pub use s3::S3;

/// How long a store is retried before its error is passed on.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// For a check, whose answer someone is waiting for.
    Brief,
    /// For a backup or a restore, which would have to start over.
    Long,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Returns once the whole object is durable. A failure leaves no part of it visible.
    async fn put(&self, path: &str, content: Bytes) -> Result<()>;
    /// `None` only if the store says that there is no such object. A larger one than `limit` is an error.
    async fn get(&self, path: &str, limit: u64) -> Result<Option<Bytes>>;
    async fn delete(&self, path: &str) -> Result<()>;
}

/// A folder of this machine.
pub fn folder(root: &Path) -> Result<Arc<dyn Store>> {
    let files = LocalFileSystem::new_with_prefix(root)?.with_fsync(true);
    Ok(Arc::new(Objects(Box::new(files))))
}

struct Objects(Box<dyn ObjectStore>);

#[async_trait]
impl Store for Objects {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.0
            .put(&object_store::path::Path::parse(path)?, content.into())
            .await
            .map_err(flatten)?;
        Ok(())
    }

    async fn get(&self, path: &str, limit: u64) -> Result<Option<Bytes>> {
        let found = match self.0.get(&object_store::path::Path::parse(path)?).await {
            Err(object_store::Error::NotFound { source, .. })
                if !source.to_string().contains("NoSuchBucket") =>
            {
                return Ok(None);
            }
            other => other.map_err(flatten)?,
        };
        check_size(found.meta.size, limit)?;
        Ok(Some(found.bytes().await.map_err(flatten)?))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match self.0.delete(&object_store::path::Path::parse(path)?).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(flatten(error)),
        }
    }
}

fn check_size(size: u64, limit: u64) -> Result<()> {
    ensure!(size <= limit, "the object has {size} bytes, and should have at most {limit}");
    Ok(())
}

/// These errors repeat their sources in their own text. Says each thing once.
fn flatten(error: object_store::Error) -> anyhow::Error {
    let mut text = String::new();
    for cause in anyhow::Error::from(error).chain().map(ToString::to_string) {
        if text.is_empty() {
            text = cause;
        } else if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    anyhow::anyhow!(s3::shorten(&text))
}
