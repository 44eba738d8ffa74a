//! Building the workspace.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn command() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace());
    // Build scripts watch the variables that `cargo run` sets, and would rebuild for them.
    for (name, _) in std::env::vars_os() {
        let name_text = name.to_string_lossy();
        if name_text.starts_with("CARGO_PKG_") || name_text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// Runs a command that builds, and returns what it says of each artifact.
pub fn messages(mut cargo: Command) -> Result<Vec<Value>> {
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = cargo.output().context("cannot start cargo")?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    Ok(messages.collect::<Result<_, _>>()?)
}

/// Builds the named programs, and returns their paths in the same order.
pub fn build<const N: usize>(programs: [&str; N], release: bool) -> Result<[PathBuf; N]> {
    let mut cargo = command();
    // The whole workspace is named so that features, and with them the build, match the tests'.
    cargo.args(["build", "--locked", "--workspace"]);
    cargo.args(programs.iter().flat_map(|program| ["--bin", program]));
    cargo.args(release.then_some("--release"));
    let messages = messages(cargo)?;
    let mut paths = programs.map(PathBuf::from);
    for (path, program) in paths.iter_mut().zip(programs) {
        *path = executable(&messages, program)?;
    }
    Ok(paths)
}

pub fn executable(messages: &[Value], program: &str) -> Result<PathBuf> {
    messages
        .iter()
        .filter(|message| message["target"]["name"] == program)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo did not build {program}"))
}
