//! File operations that must not block the agent's heartbeats, or must survive a power cut.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::reserve;

/// Runs work that may hang on a sick disk on a thread of its own.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Replaces a file in one step, so that no reader sees half of it.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    write(path, content.as_ref(), false)
}

/// Like [`replace`], and the new content survives a power cut.
pub fn replace_durably(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    write(path, content.as_ref(), true)
}

fn write(path: &Path, content: &[u8], durably: bool) -> Result<()> {
    let attempt = || {
        let partial = path.with_added_extension("partial");
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&partial)?;
        file.write_all(content)?;
        if durably {
            file.sync_all()?;
        }
        std::fs::rename(partial, path)?;
        match path.parent() {
            Some(folder) if durably => File::open(folder)?.sync_all(),
            _ => Ok(()),
        }
    };
    let outcome: std::io::Result<()> = match attempt() {
        Err(error) if error.kind() == ErrorKind::StorageFull && reserve::spare_for(path) => {
            attempt()
        }
        outcome => outcome,
    };
    outcome.with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a whole folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let result =
        if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) };
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// The names in a folder, sorted.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    let mut names: Vec<String> =
        entries.with_context(|| format!("cannot list {}", folder.display()))?;
    names.sort_unstable();
    Ok(names)
}

/// Reads every file under `folder` to its end. Returns how many entries it had no right to.
pub fn read_all(folder: &Path) -> Result<usize> {
    let mut closed = 0;
    for entry in walkdir::WalkDir::new(folder) {
        let path = match &entry {
            Ok(entry) => entry.path(),
            Err(error) => error.path().unwrap_or(folder),
        }
        .to_owned();
        let read = entry.map_err(std::io::Error::from).and_then(|entry| {
            match entry.file_type().is_file() {
                true => std::io::copy(&mut File::open(&path)?, &mut std::io::sink()),
                false => Ok(0),
            }
        });
        match read {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => closed += 1,
            other => drop(other.with_context(|| format!("cannot read {}", path.display()))?),
        }
    }
    Ok(closed)
}

/// Of a file system, in bytes.
pub struct Room {
    pub capacity: u64,
    pub free: u64,
}

pub fn room(path: &Path) -> Result<Room> {
    let figures = nix::sys::statvfs::statvfs(path).context("cannot measure the volume")?;
    let bytes = |blocks: u64| blocks.saturating_mul(figures.fragment_size());
    Ok(Room { capacity: bytes(figures.blocks()), free: bytes(figures.blocks_available()) })
}

/// Makes everything on the file system that holds `path` durable.
pub async fn sync_volume(path: &Path) -> Result<()> {
    let path = path.to_owned();
    blocking(move || nix::unistd::syncfs(File::open(path)?).context("cannot sync the volume")).await
}
