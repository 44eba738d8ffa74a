//! The last release, built from its commit, to upgrade from and to compare with.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::Run;
use crate::{cargo, cmd};

pub const COMMIT: &str = "8251e9b";

fn folder() -> PathBuf {
    cargo::workspace().join("target/released").join(COMMIT)
}

/// Its `holdfast`, once [`build`] has run.
pub fn binary() -> Result<PathBuf> {
    Some(folder().join("holdfast")).filter(|binary| binary.exists()).with_context(|| {
        format!(
            "the release is not built. That needs the commit {COMMIT} in this checkout, \
             which `git fetch --unshallow` brings into a shallow one"
        )
    })
}

/// Does nothing in a checkout that lacks the commit, so that only what needs the release fails.
pub fn build() -> Result<()> {
    let git = || cmd!("git", "-C", cargo::workspace());
    if binary().is_ok() || git().args(["cat-file", "-e", COMMIT]).run().is_err() {
        return Ok(());
    }
    // Under the workspace, cargo would add today's `.cargo/config.toml` to the release's own.
    let source = tempfile::tempdir()?;
    let archive = source.path().join("source.tar");
    git().args(["archive", COMMIT, "--output"]).arg(&archive).run()?;
    cmd!("tar", "-xf", archive, "-C", source.path()).run()?;
    let mut build = cargo::command();
    build.current_dir(&source).env_remove("CARGO_TARGET_DIR");
    build.args(["build", "--locked", "--release", "--workspace", "--bin", "holdfast"]);
    let built = cargo::executable(&cargo::messages(build)?, "holdfast")?;
    std::fs::create_dir_all(folder())?;
    cmd!("mv", built, folder()).run()
}
