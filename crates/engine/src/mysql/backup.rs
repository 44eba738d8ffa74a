//! A physical backup: a local clone, with the transactions that were committed while it was made.
//!
//! Only a server that starts on a clone can tell where in that time it ends. A restore replays them
//! all, which skips those that it has, and so ends at a known set.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::database::Kind;
use holdfast_api::quantity;
use holdfast_repo::{BackupWriter, Description};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::gtid::GtidSet;
use super::instance::Instance;
use super::log_files::{self, LogFiles};
use super::options::{FORMATIVE, Options};
use super::sql::Sessions;
use super::{binlog, checksums, hazards, seeding, sql};
use crate::files;
use crate::pages::{self, Suspects};

/// A relay log of those transactions.
pub const CARRIED: &str = "holdfast-carried.log";
const LABEL: &str = "holdfast-backup.json";
/// What the server must still be able to write beside the copy.
const HEADROOM: u64 = 128 << 20;
const LEFT_EMPTY: &str = "would be empty in the backup, which copies only InnoDB";

#[derive(Serialize, Deserialize)]
pub struct Label {
    /// The GTIDs at the backup's end.
    pub executed: String,
    /// The options that the data cannot be opened without.
    pub options: Options,
}

impl Label {
    pub fn of(instance: &Instance, executed: &GtidSet) -> Self {
        let mut options = instance.state.lock().running.clone();
        options.retain(|name, _| FORMATIVE.contains(&&**name));
        Label { executed: executed.to_string(), options }
    }

    pub async fn write(&self, data: &Path) -> Result<()> {
        let (file, json) = (data.join(LABEL), serde_json::to_vec(self)?);
        files::blocking(move || files::replace_durably(&file, json)).await
    }

    pub fn read(data: &Path) -> Result<Self> {
        let json = std::fs::read(data.join(LABEL)).context("the backup has no label")?;
        serde_json::from_slice(&json).context("the backup's label is damaged")
    }

    pub fn remove(data: &Path) -> Result<()> {
        files::remove(&data.join(LABEL))
    }
}

/// Ends the clone and frees its room, also when the backup is dropped halfway.
struct Scratch {
    folder: PathBuf,
    cloning: Option<(Arc<Sessions>, u32)>,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (folder, cloning) = (self.folder.clone(), self.cloning.take());
        tokio::spawn(async move {
            if let Some((sql, session)) = cloning {
                let mut pause = crate::process::Pause::default();
                while sql
                    .kill(|row| row.text("Id") == session.to_string())
                    .await
                    .is_ok_and(|found| found)
                {
                    pause.wait().await;
                }
            }
            if let Err(error) = files::blocking(move || files::remove(&folder)).await {
                tracing::warn!("{error:#}");
            }
        });
    }
}

pub async fn take(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    check_engines(instance, LEFT_EMPTY).await?;
    if let Some(files) = instance.sql.list(hazards::FIXED_FILES).await? {
        bail!(hazards::about_fixed_files(&files));
    }
    check_room(instance).await?;
    let crowded = async {
        while files::room(&instance.data)?.free >= HEADROOM / 2 {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        bail!("its copy of the data was about to fill the volume: raise spec.storage.size")
    };
    tokio::select! { taken = copy_and_store(instance, writer) => taken, error = crowded => error }
}

async fn copy_and_store(instance: &Instance, writer: &mut BackupWriter) -> Result<Description> {
    let server = instance.process.pid();
    let folder = instance.scratch().join(format!("{:08x}", rand::random::<u32>()));
    tokio::fs::create_dir_all(instance.scratch()).await?;

    let log_in_use = instance.log_in_use.read().await;
    let (log_start, session) = (instance.executed().await?.count(), instance.sql.open().await?);
    let mut scratch =
        Scratch { folder: folder.clone(), cloning: Some((instance.sql.clone(), session.id())) };
    let statement =
        format!("CLONE LOCAL DATA DIRECTORY = {}", sql::literal(&folder.to_string_lossy()));
    let session = tokio::sync::Mutex::new(session);
    seeding::in_turn(&folder, || async { session.lock().await.run(&statement).await })
        .await
        .context("the clone failed during the backup")?;
    scratch.cloning = None;
    // One may have been created meanwhile.
    check_engines(instance, LEFT_EMPTY).await?;

    let (executed, log, note) =
        (instance.executed().await?, instance.log_files().await?, instance.note().await?);
    let (end, copy) = (note.position(executed.count()), folder.clone());
    Label::of(instance, &executed).write(&folder).await?;
    let entries = files::blocking(move || {
        carry(&log, log_start, end.offset, &copy.join(CARRIED))?;
        list(&copy)
    });
    let entries = entries.await?;
    drop(log_in_use);

    writer.meter.expect(entries.iter().filter_map(|(_, size)| *size).sum());
    // A server that starts again clears the folder, so each file must still be there.
    const CUT_SHORT: &str = "the server stopped during the backup";
    let suspects = Suspects::default();
    for (path, size) in entries {
        match size {
            None => writer.add_folder(&path).await?,
            Some(_) => {
                let file = File::open(folder.join(&path)).context(CUT_SHORT)?;
                let inspector = checksums::inspector(&path, &file, &suspects);
                writer.add_pages(&path, file, inspector, |_| true).await?
            }
        }
    }
    writer.flush().await?;
    ensure!(instance.process.pid() == server, CUT_SHORT);
    // The next backup may follow at once, and needs the room.
    files::blocking(move || files::remove(&folder)).await?;
    let (kind, version) = (Kind::MySQL.to_string(), note.series);
    Ok(Description {
        kind,
        version,
        epoch: end.epoch,
        log_start,
        log_end: end.offset,
        damage: pages::describe(&suspects.take()),
        ..Description::default()
    })
}

pub async fn check_engines(instance: &Instance, harm: &str) -> Result<()> {
    match instance.sql.list(&hazards::other_engines()).await? {
        Some(tables) => bail!("these tables {harm}: {tables}. {}", hazards::CONVERT),
        None => Ok(()),
    }
}

async fn check_room(instance: &Instance) -> Result<()> {
    let data = instance.data.clone();
    let is_copied = |path: &str| {
        !["relay.", "#ib_", "#innodb_"]
            .iter()
            .chain([&&*format!("{}.", log_files::STEM)])
            .any(|stem| path.starts_with(stem))
    };
    let sizes = files::blocking(move || Ok((list(&data)?, files::room(&data)?.free))).await?;
    let (entries, free) = sizes;
    let size: u64 =
        entries.iter().filter(|(path, _)| is_copied(path)).filter_map(|(_, size)| *size).sum();
    let [needed, left] = [size.saturating_add(HEADROOM), free].map(quantity::display);
    ensure!(
        free >= size.saturating_add(HEADROOM),
        "a copy of the data passes through the volume, which needs {needed} free and has {left}: raise spec.storage.size"
    );
    Ok(())
}

fn carry(log: &LogFiles, mut start: u64, end: u64, file: &Path) -> Result<()> {
    let (mut out, mut hint) = (File::create(file)?, None);
    out.write_all(binlog::MAGIC)?;
    while start < end {
        let mut stretch =
            log.read(hint, start, end)?.context("the binary log was purged during the backup")?;
        out.write_all(&binlog::preamble(&stretch.from.format))?;
        stretch.file.seek(SeekFrom::Start(stretch.bytes.start))?;
        std::io::copy(&mut stretch.file.take(stretch.bytes.end - stretch.bytes.start), &mut out)?;
        (start, hint) = (stretch.to.before.count(), Some(stretch.to));
    }
    Ok(())
}

/// Folders, and files with their sizes. What a running server removes meanwhile is left out.
fn list(folder: &Path) -> Result<Vec<(String, Option<u64>)>> {
    let mut entries = Vec::new();
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let (path, found) =
            match entry.and_then(|entry| Ok((entry.path().to_owned(), entry.metadata()?))) {
                Err(error)
                    if error.depth() > 0
                        && error
                            .io_error()
                            .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                other => other?,
            };
        let name = path
            .strip_prefix(folder)?
            .to_str()
            .with_context(|| format!("the name of {} is not UTF-8", path.display()))?;
        entries.push((name.to_owned(), found.is_file().then_some(found.len())));
    }
    Ok(entries)
}
