//! A major upgrade of one volume, by `pg_upgrade --link`.
//!
//! The new version's folder shares the tables' files with the old one's. Neither is harmed until a
//! server starts on the other, so until then either can be dropped.

mod old_server;
mod upgrade_check;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use holdfast_api::protocol::record::Epoch;
use walkdir::WalkDir;

use super::control::Control;
use super::instance::Instance;
use super::tablespaces;
use crate::process::{self, Helper};
use crate::{MajorUpgrade, Server, Settings, files};
pub use old_server::copy_server;
pub use upgrade_check::check_upgrade;

const LONGEST_FINDINGS: usize = 400;

pub struct PgUpgrade<'a>(pub(super) &'a Instance);

pub(super) async fn major_of(data: &Path) -> Result<u32> {
    let text = tokio::fs::read_to_string(data.join("PG_VERSION")).await;
    text.context("the volume holds no data")?.trim().parse().context("PG_VERSION is damaged")
}

/// Up to 17.5, a server under pg_upgrade refuses any other value in its file.
fn for_upgrade(mut settings: Settings) -> Settings {
    const NAME: &str = "max_slot_wal_keep_size";
    settings.parameters.retain(|name, _| !name.eq_ignore_ascii_case(NAME));
    settings.parameters.insert(NAME.into(), "-1".into());
    settings
}

impl PgUpgrade<'_> {
    fn next_folder(&self) -> PathBuf {
        self.0.data.with_file_name("postgres-next")
    }

    /// The last version's server, on this one's folder.
    async fn old_server(
        &self,
        major: u32,
        parameters: BTreeMap<String, String>,
    ) -> Result<Instance> {
        let programs = old_server::programs().await?;
        let old =
            Instance::at(self.0.home.beside("old", major)?, self.0.data.clone(), Some(programs))?;
        let settings =
            for_upgrade(Settings { parameters, ..self.0.config.lock().settings.clone() });
        old.change(|config| config.settings = settings).await?;
        Ok(old)
    }

    /// From the tablespaces. The choice is made durable first, since it cannot be changed afterwards.
    async fn drop_other_version(&self) -> Result<()> {
        let data = self.0.data.clone();
        files::sync_volume(&data).await?;
        let major = major_of(&data).await?;
        files::blocking(move || tablespaces::keep_version(&data, major)).await
    }
}

#[async_trait]
impl MajorUpgrade for PgUpgrade<'_> {
    async fn convert(&self, old_parameters: BTreeMap<String, String>, epoch: Epoch) -> Result<()> {
        let old = self.old_server(major_of(&self.0.data).await?, old_parameters).await?;
        old.tidy().await?;
        let control = Control::read(&old).await?;
        if !control.shut_down {
            old.run_alone(&[], "").await?;
        }

        let new = Instance::at(self.0.home.beside("new", self.0.major)?, self.next_folder(), None)?;
        let settings = for_upgrade(self.0.config.lock().settings.clone());
        new.change(|config| config.settings = settings).await?;
        for server in [&old, &new] {
            server.change(|config| config.segment_bytes = control.wal.segment_size()).await?;
        }
        let checksums = match control.has_checksums {
            true => Some("--data-checksums"),
            false => (new.major >= 18).then_some("--no-data-checksums"),
        };
        let segments = format!("--wal-segsize={}", control.wal.segment_size() >> 20);
        new.initdb(&Vec::from_iter(checksums.map(str::to_owned).into_iter().chain([segments])))
            .await?;
        // pg_upgrade asks for timeline 1, which never lowers the one that is there.
        let mut reset = new.program("pg_resetwal");
        process::run(
            reset.arg(format!("--next-wal-file={epoch:08X}{:016X}", 1)).arg(&new.data),
            "",
        )
        .await?;

        run_pg_upgrade(&old, &new).await?;
        let Control { timeline, wal, .. } = Control::read(&new).await?;
        ensure!(timeline == epoch, "the new log is on timeline {timeline}, and not on {epoch}");
        wal.fill_history(epoch..epoch + 1)?;
        files::sync_volume(&new.data).await
    }

    async fn finish(&self) -> Result<()> {
        let (data, next) = (self.0.data.clone(), self.next_folder());
        files::blocking(move || {
            if next.exists() {
                files::remove(&data)?;
                std::fs::rename(next, data)?;
            }
            Ok(())
        })
        .await?;
        self.drop_other_version().await
    }

    async fn revert(&self) -> Result<()> {
        let (control, next) = (self.0.data.join("global/pg_control"), self.next_folder());
        files::blocking(move || {
            files::remove(&next)?;
            // pg_upgrade renames it before it links the first file.
            let disabled = control.with_added_extension("old");
            Ok(if disabled.exists() { std::fs::rename(disabled, control) } else { Ok(()) }?)
        })
        .await?;
        self.drop_other_version().await
    }

    async fn analyze(&self) -> Result<()> {
        // From 18 on, pg_upgrade keeps most of them, and a rough pass would make those worse.
        let passes: &[&[&str]] = match self.0.major {
            ..18 => &[&["--analyze-in-stages"]],
            _ => &[&["--analyze-in-stages", "--missing-stats-only"], &["--analyze-only"]],
        };
        for options in passes {
            process::run(self.0.client("vacuumdb").arg("--all").args(*options), "").await?;
        }
        Ok(())
    }
}

async fn run_pg_upgrade(old: &Instance, new: &Instance) -> Result<()> {
    let options = |server: &Instance| {
        let file = server.home.run.join("postgresql.conf");
        format!(
            "-c config_file={} -c synchronous_standby_names= -c max_logical_replication_workers=0",
            file.display()
        )
    };
    // The old server's sessions may take fewer settings.
    let mut command = new.client("pg_upgrade");
    command
        .env("PGOPTIONS", super::sql::options(old.major))
        .env_remove("PGHOST")
        .env_remove("PGDATA");
    command.args(["--link", "--no-sync", "--jobs=2"]).current_dir(&new.home.run);
    command.arg("--old-bindir").arg(old_server::programs().await?);
    command.arg("--old-datadir").arg(&old.data).arg("--new-datadir").arg(&new.data);
    command.args(["--old-options", &options(old), "--new-options", &options(new)]);
    let mut helper = Helper::start(&mut command, Stdio::null(), Stdio::piped())?;
    let output = helper.output().await?;
    let Err(error) = helper.finish().await else { return Ok(()) };
    tracing::error!("{output}");
    futures::join!(old.kill(), new.kill());
    let findings = findings(&new.data.join("pg_upgrade_output.d"));
    let said = complaint(&output).map_or(String::new(), |complaint| complaint + " ")
        + &format!("{findings:.LONGEST_FINDINGS$}");
    if said.is_empty() { Err(error) } else { bail!("pg_upgrade failed: {}", said.trim_end()) }
}

/// What follows the step that failed, without the names of files that go with the pod.
fn complaint(output: &str) -> Option<String> {
    let lines: Vec<_> = output.lines().map(str::trim).collect();
    let is_step =
        |line: &&str| [" ok", " fatal", "*failure*", "---"].iter().any(|end| line.ends_with(end));
    let last = lines.iter().rposition(is_step).map_or(0, |at| at + 1);
    let is_noise = |line: &&&str| {
        let fillers = [
            "pg_upgrade_output.d",
            "the probable cause",
            "child process exited",
            "Failure, exiting",
        ];
        fillers.iter().any(|filler| line.contains(filler))
    };
    let words = lines[last..]
        .iter()
        .filter(|line| !is_noise(line))
        .flat_map(|line| line.split_whitespace());
    Some(words.collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty())
}

/// The lists of objects that pg_upgrade has written, and the errors in its logs.
fn findings(folder: &Path) -> String {
    let mut lines = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name().into_iter().flatten() {
        let is = |kind: &str| entry.path().extension().is_some_and(|its| its == kind);
        if is("txt") || is("log") {
            let text = std::fs::read(entry.path()).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let tells =
                |line: &&str| is("txt") || line.contains("ERROR:") || line.contains("FATAL:");
            lines.extend(text.lines().filter(tells).map(|line| line.trim().to_owned()));
        }
    }
    lines.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_complaint_is_what_follows_the_last_step() {
        let output = "Checks\n------\nFirst step   ok\nSecond step   fatal\n\nSome columns are\nin the way.  See:\n    \
                      /data/pg_upgrade_output.d/x.txt\nFailure, exiting\n";
        assert_eq!(complaint(output).unwrap(), "Some columns are in the way. See:");
        assert_eq!(complaint(""), None);
    }
}
