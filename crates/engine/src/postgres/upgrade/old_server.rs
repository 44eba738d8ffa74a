//! Taking the last version's server along, from its own image into a pod on the next one's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use holdfast_api::names::path;
use tokio::process::Command;
use walkdir::WalkDir;

use crate::{files, process};

/// A link to the folder of the programs.
const PROGRAMS: &str = "programs";

/// Runs on the old image. The server finds its files by their paths from its own, so those are kept.
pub async fn copy_server() -> Result<()> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let server =
        std::env::split_paths(&folders).find_map(|one| one.join("postgres").canonicalize().ok());
    let server = server.context("postgres is not on the image's PATH")?;
    let mut ask = Command::new(server.with_file_name("pg_config"));
    let folders = process::run(ask.args(["--bindir", "--pkglibdir", "--sharedir"]), "").await?;

    let target = Path::new(path::OLD_SERVER);
    let inside = |path: &Path| target.join(path.strip_prefix("/").unwrap_or(path));
    files::remove(target)?;
    for folder in folders.lines() {
        // Only the JIT compiler reads that, and it is large.
        let entries = WalkDir::new(folder).follow_links(true).into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "bitcode").flatten() {
            match entry.file_type().is_dir() {
                true => std::fs::create_dir_all(inside(entry.path())),
                false => std::fs::copy(entry.path(), inside(entry.path())).map(drop),
            }
            .with_context(|| format!("cannot copy {}", entry.path().display()))?;
        }
    }
    let programs = folders.lines().next().context("pg_config names no folder")?;
    Ok(std::os::unix::fs::symlink(inside(Path::new(programs)), target.join(PROGRAMS))?)
}

/// The folder of that copy's programs, which run.
pub async fn programs() -> Result<PathBuf> {
    let folder = Path::new(path::OLD_SERVER).join(PROGRAMS).canonicalize();
    let folder = folder.context("the pod has no copy of the old server")?;
    process::run(Command::new(folder.join("postgres")).arg("--version"), "").await.context(
        "the old server does not run on the new image: choose one of the same distribution",
    )?;
    Ok(folder)
}
