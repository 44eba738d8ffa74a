//! The places that can hold a repository.

mod cloud;
mod keys;
mod older_keys;
pub mod volume;
mod workload;

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::{GetResult, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

pub use cloud::open;
pub use keys::{KeySource, Keys};

const NO_FILES: &str = "only a bucket holds files beside Holdfast's own: name such a Repository";
/// Of an upload or a download. The stores take at most 10,000 parts.
const PART_BYTES: u64 = 16 << 20;

/// Is given one object's name and size after another.
pub type Visitor<'a> = &'a mut (dyn FnMut(&str, u64) + Send);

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
    /// Visits the paths of the objects at any depth in a folder, from there on. They may be too many to hold.
    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()>;
    /// The same for the paths that sort after `after`.
    async fn list_after(&self, folder: &str, after: &str, visit: Visitor<'_>) -> Result<()>;
    /// The names of the folders in a folder.
    async fn folders(&self, folder: &str) -> Result<Vec<String>>;
    /// As `put`, for the rest of a file that may not fit in memory.
    async fn upload(&self, _path: &str, _file: &mut File) -> Result<()> {
        bail!(NO_FILES)
    }
    /// As `get`. Returns whether there is such an object.
    async fn download(&self, _path: &str, _file: &mut File) -> Result<bool> {
        bail!(NO_FILES)
    }
}

pub(crate) struct ReadOnly(pub Arc<dyn Store>);

#[async_trait]
impl Store for ReadOnly {
    async fn put(&self, _: &str, _: Bytes) -> Result<()> {
        bail!("the repository is read-only")
    }

    async fn get(&self, path: &str, limit: u64) -> Result<Option<Bytes>> {
        self.0.get(path, limit).await
    }

    async fn delete(&self, _: &str) -> Result<()> {
        bail!("the repository is read-only")
    }

    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()> {
        self.0.list(folder, visit).await
    }

    async fn list_after(&self, folder: &str, after: &str, visit: Visitor<'_>) -> Result<()> {
        self.0.list_after(folder, after, visit).await
    }

    async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        self.0.folders(folder).await
    }

    async fn download(&self, path: &str, file: &mut File) -> Result<bool> {
        self.0.download(path, file).await
    }
}

pub fn in_memory() -> Arc<dyn Store> {
    Arc::new(Objects(Arc::new(object_store::memory::InMemory::new())))
}

/// A folder of this machine.
pub fn folder(root: &Path) -> Result<Arc<dyn Store>> {
    let files =
        LocalFileSystem::new_with_prefix(root)?.with_fsync(true).with_automatic_cleanup(true);
    Ok(Arc::new(Objects(Arc::new(files))))
}

struct Objects(Arc<dyn ObjectStore>);

impl Objects {
    async fn find(&self, path: &str) -> Result<Option<GetResult>> {
        match self.0.get(&object_store::path::Path::parse(path)?).await {
            Err(object_store::Error::NotFound { source, .. })
                if !["NoSuchBucket", "ContainerNotFound"]
                    .iter()
                    .any(|code| source.to_string().contains(code)) =>
            {
                Ok(None)
            }
            other => other.map(Some).map_err(flatten),
        }
    }
}

#[async_trait]
impl Store for Objects {
    async fn upload(&self, path: &str, file: &mut File) -> Result<()> {
        let path = object_store::path::Path::parse(path)?;
        let mut writer = BufWriter::with_capacity(self.0.clone(), path, PART_BYTES as usize)
            .with_max_concurrency(2);
        let send = async {
            loop {
                let mut part = Vec::new();
                match file.take(PART_BYTES).read_to_end(&mut part)? {
                    0 => return anyhow::Ok(()),
                    _ => writer.put(part.into()).await.map_err(flatten)?,
                }
            }
        };
        if let Err(error) = send.await {
            // A store charges for the parts that it keeps, but the first error is the one to tell.
            let _ = writer.abort().await;
            return Err(error);
        }
        writer.shutdown().await.map_err(|error| anyhow::anyhow!(shorten(&error.to_string())))
    }

    async fn download(&self, path: &str, file: &mut File) -> Result<bool> {
        let Some(found) = self.find(path).await? else { return Ok(false) };
        let size = found.meta.size;
        if size <= PART_BYTES {
            return Ok(file.write_all(&found.bytes().await.map_err(flatten)?).map(|()| true)?);
        }
        // A request's time limit covers its whole body.
        drop(found);
        let path = object_store::path::Path::parse(path)?;
        for start in (0..size).step_by(PART_BYTES as usize) {
            let piece = self.0.get_range(&path, start..size.min(start + PART_BYTES)).await;
            file.write_all(&piece.map_err(flatten)?)?;
        }
        Ok(true)
    }

    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.0
            .put(&object_store::path::Path::parse(path)?, content.into())
            .await
            .map_err(flatten)?;
        Ok(())
    }

    async fn get(&self, path: &str, limit: u64) -> Result<Option<Bytes>> {
        let Some(found) = self.find(path).await? else { return Ok(None) };
        check_size(found.meta.size, limit)?;
        Ok(Some(found.bytes().await.map_err(flatten)?))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match self.0.delete(&object_store::path::Path::parse(path)?).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(flatten(error)),
        }
    }

    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()> {
        let folder = object_store::path::Path::parse(folder)?;
        visit_all(&folder, self.0.list(Some(&folder)), visit).await
    }

    async fn list_after(&self, folder: &str, after: &str, visit: Visitor<'_>) -> Result<()> {
        let offset = object_store::path::Path::parse(format!("{folder}/{after}"))?;
        let folder = object_store::path::Path::parse(folder)?;
        visit_all(&folder, self.0.list_with_offset(Some(&folder), &offset), visit).await
    }

    async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let folder = object_store::path::Path::parse(folder)?;
        let found = self.0.list_with_delimiter(Some(&folder)).await.map_err(flatten)?;
        Ok(found
            .common_prefixes
            .iter()
            .filter_map(|path| path.filename().map(str::to_owned))
            .collect())
    }
}

async fn visit_all(
    folder: &object_store::path::Path,
    mut objects: BoxStream<'_, object_store::Result<ObjectMeta>>,
    visit: Visitor<'_>,
) -> Result<()> {
    while let Some(object) = objects.try_next().await.map_err(flatten)? {
        let path = object.location.as_ref();
        visit(path.strip_prefix(folder.as_ref()).unwrap_or(path).trim_matches('/'), object.size);
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
#[error("the object has {size} bytes, and should have at most {limit}")]
pub(crate) struct TooLarge {
    size: u64,
    limit: u64,
}

fn check_size(size: u64, limit: u64) -> Result<()> {
    ensure!(size <= limit, TooLarge { size, limit });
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
    anyhow::anyhow!(shorten(&text))
}

/// Replaces a store's error document, and all before it, with its code and message.
fn shorten(error: &str) -> String {
    let element = |name: &str| Some(error.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    match (element("Code"), element("Message")) {
        // Azure's next lines name the request.
        (Some(code), Some(message)) => {
            format!("the store answered {code}: {}", message.lines().next().unwrap_or_default())
        }
        _ => {
            unsigned(error).replace("deadline has elapsed", "timed out").chars().take(600).collect()
        }
    }
}

/// An address in an error may hold a shared access signature.
fn unsigned(error: &str) -> String {
    let is_encoded = |letter: char| letter.is_ascii_alphanumeric() || "%+/=".contains(letter);
    let mut pieces = error.split("sig=");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, piece| text + "sig=" + piece.trim_start_matches(is_encoded))
}
