//! Having the server load Holdfast's library, whose source is in `preload/` beside this crate's.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use holdfast_api::protocol::hazard::{Hazard, HazardKind};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::instance::Instance;
use crate::{files, process};

pub const SETTING: &str = "shared_preload_libraries";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
/// The library would load into a later one too, whose insides may differ from what it expects.
const MAJORS: RangeInclusive<u32> = 15..=18;
/// A commit that has waited this long during a shutdown has no quorum.
const COMMIT_PATIENCE: Duration = Duration::from_millis(1500);

/// What the server was last started with.
#[derive(Clone, Debug)]
pub struct Preload {
    /// Holdfast's library, or why it does not load.
    pub library: Result<PathBuf, String>,
    /// What the data's own file asks for, as an image's `initdb` may have written it.
    pub inherited: String,
}

impl Preload {
    /// Tries the library on a server that is stopped, and whose configuration is written.
    pub async fn prepare(instance: &Instance) -> Self {
        let mut ask = instance.program("postgres");
        ask.args(["-C", SETTING, "-D"]).arg(&instance.data);
        let (inherited, library) = tokio::join!(process::run(&mut ask, ""), install(instance));
        let library = library.map_err(|error| format!("{error:#}"));
        if let Err(why) = &library {
            tracing::warn!("the server starts without Holdfast's library: {why}");
        }
        Preload { library, inherited: inherited.unwrap_or_default().trim().into() }
    }

    /// The setting's value. Holdfast's library is the last, since some insist on being the first.
    pub fn list(&self, given: Option<&String>) -> String {
        let others = given.unwrap_or(&self.inherited).trim();
        match &self.library {
            Ok(own) if others.is_empty() => format!("\"{}\"", own.display()),
            Ok(own) => format!("{others}, \"{}\"", own.display()),
            Err(_) => others.into(),
        }
    }

    pub fn hazard(&self) -> Option<Hazard> {
        let why = self.library.as_ref().err()?;
        let message = format!(
            "A commit that is cancelled can succeed before a replica has it, since the server runs without Holdfast's library: {why}"
        );
        Some(Hazard { kind: HazardKind::UnguardedCommits, message })
    }
}

async fn install(instance: &Instance) -> Result<PathBuf> {
    let major = instance.major;
    ensure!(MAJORS.contains(&major), "it does not know PostgreSQL {major}, so upgrade Holdfast");
    let file = instance.home.run.join("holdfast.so");
    files::replace(&file, LIBRARY)?;
    // The server must load its libraries to work out this setting.
    let load = async |list: String| {
        let mut server = instance.command(None);
        server.args(["-C", "shared_memory_size", &format!("--{SETTING}={list}")]);
        process::run(&mut server, "").await
    };
    // A server that fails either way has another fault, which its start will name.
    if let Err(error) = load(format!("\"{}\"", file.display())).await {
        ensure!(
            load(String::new()).await.is_err(),
            "{}. Use the official image, and let programs run from {}",
            super::server::complaint(&error.to_string()),
            instance.home.run.display()
        );
    }
    Ok(file)
}

/// Resolves once one commit has kept a server from stopping for too long.
pub async fn commit_is_stuck(server: Pid) {
    let mut before = committing(server);
    loop {
        tokio::time::sleep(COMMIT_PATIENCE).await;
        let now = committing(server);
        if !now.is_disjoint(&before) {
            return;
        }
        before = now;
    }
}

/// A server that is stopping answers no query, so its children's signal masks tell.
fn committing(server: Pid) -> BTreeSet<PathBuf> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let files = processes.map(|entry| entry.path().join("status"));
    files
        .filter(|file| std::fs::read_to_string(file).is_ok_and(|text| is_committing(&text, server)))
        .collect()
}

/// The server itself blocks all signals or none, and only the library blocks a few.
fn is_committing(status: &str, server: Pid) -> bool {
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let mask = field("SigBlk:").and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
    let blocks = |signal: Signal| mask >> (signal as u32 - 1) & 1 == 1;
    field("PPid:") == Some(&server.to_string())
        && blocks(Signal::SIGTERM)
        && !blocks(Signal::SIGHUP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_follows_the_users_own_or_else_the_images() {
        let loaded = Preload { library: Ok("/r/h.so".into()), inherited: "image".into() };
        let given = [None, Some(" ".to_owned()), Some("a,b".to_owned())];
        assert_eq!(
            given.each_ref().map(|given| loaded.list(given.as_ref())),
            [r#"image, "/r/h.so""#, r#""/r/h.so""#, r#"a,b, "/r/h.so""#]
        );
        assert_eq!(loaded.hazard(), None);

        let refused = Preload { library: Err("no".into()), ..loaded };
        assert_eq!(given.map(|given| refused.list(given.as_ref())), ["image", "", "a,b"]);
        assert_eq!(refused.hazard().unwrap().kind, HazardKind::UnguardedCommits);
    }

    #[test]
    fn only_a_child_with_the_librarys_mask_is_committing() {
        let cases = [(7, "404002"), (8, "404002"), (7, "400000"), (7, "fffffffe7ffbfa37")];
        let status =
            cases.map(|(parent, mask)| format!("Pid:\t9\nPPid:\t{parent}\nSigBlk:\t{mask}\n"));
        assert_eq!(
            status.map(|status| is_committing(&status, Pid::from_raw(7))),
            [true, false, false, false]
        );
    }

    /// It must load beside glibc and beside musl.
    #[test]
    fn the_library_names_no_c_library() {
        assert!(LIBRARY.starts_with(b"\x7fELF"));
        for name in [&b"libc.so"[..], b"GLIBC_", b"libgcc"] {
            assert!(!LIBRARY.windows(name.len()).any(|bytes| bytes == name));
        }
    }
}
