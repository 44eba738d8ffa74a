//! One MySQL server: its process, what it is meant to be doing, and the agent's sessions with it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::Quorum;
use parking_lot::Mutex;
use tokio::process::Command;

use super::backlog::Blockage;
use super::gate::Gate;
use super::gtid::{self, GtidSet, Uuid};
use super::hazards::Search;
use super::log_files::{self, Cursor, LogFiles};
use super::note::Note;
use super::options::{self, Options, Purpose};
use super::relay_log::RelayLog;
use super::sql::{self, Sessions};
use super::strays::Sweep;
use super::{SUPERUSER, own};
use crate::process::{self, Pause, Process};
use crate::{Home, Settings, files};

/// A `mysqld` on one folder.
pub struct Daemon {
    pub data: PathBuf,
    pub socket: PathBuf,
    pub process: Process,
    pub sql: Arc<Sessions>,
}

pub struct Instance {
    pub home: Home,
    server: Daemon,
    /// An empty server, which a clone needs as its recipient.
    pub helper: Daemon,
    pub relay_log: RelayLog,
    pub state: Mutex<State>,
    /// Held while replication is being changed, so that upkeep undoes no step.
    pub steering: tokio::sync::Mutex<()>,
    /// Held for reading while the binary log's files are needed.
    pub log_in_use: tokio::sync::RwLock<()>,
}

#[derive(Default)]
pub struct State {
    pub duty: Duty,
    pub settings: Settings,
    /// The options that are in effect, and those that it was last asked to take while it runs.
    pub running: Options,
    pub tried: Options,
    pub uuid: Uuid,
    /// The count from which the log must stay. Until that is known, all of it must.
    pub needed_from: u64,
    pub cursor: Option<Cursor>,
    /// How many rounds of upkeep in a row have found the applier stopped, or the commits stuck.
    pub stopped_rounds: u32,
    pub stuck_rounds: u32,
    /// The replica has committed a write of its own.
    pub errant: bool,
    pub gate: Option<Gate>,
    pub sweep: Option<Sweep>,
    pub blockage: Option<Blockage>,
    /// The replica's receiver rests, so that its applier has room.
    pub starves: bool,
    pub search: Option<Search>,
    /// The primary lets clients in, and has then tried to restore its events.
    pub is_open: bool,
    pub restored_events: bool,
    /// Those that the agent's account had when the server started.
    pub all_privileges: BTreeSet<String>,
    /// Repairs that the replicas and the archive have yet to get.
    pub unlogged_repairs: Vec<String>,
    /// How many rounds of upkeep in a row the server has refused the agent's account.
    pub refused_rounds: u32,
    /// At which count, and when, a round of the primary's upkeep last took too long.
    pub stall: Option<(u64, Instant)>,
}

#[derive(Clone, Default, PartialEq)]
pub enum Duty {
    /// A step is under way, or was dropped halfway. Its last statement may yet take effect.
    #[default]
    Unknown,
    /// It neither receives nor writes.
    Sealed,
    Replica,
    /// With the quorum that its commits wait for, unless that is being changed.
    Primary(Option<Quorum>),
}

impl std::ops::Deref for Instance {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.server
    }
}

/// The first message in a stretch of the server's log, without its time and its codes.
pub fn complaint(log: &str) -> String {
    let Some((_, error)) = log.split_once("[ERROR] ") else { return log.into() };
    let message = error.splitn(3, "] ").last().unwrap_or(error);
    let words = message.split(' ').take_while(|word| word.parse::<jiff::Timestamp>().is_err());
    words.collect::<Vec<_>>().join(" ")
}

/// The first two numbers of the image's version.
pub async fn series() -> Result<String> {
    let banner =
        process::run(Command::new("mysqld").args(["--no-defaults", "--version"]), "").await?;
    let version = banner.split_whitespace().skip_while(|word| *word != "Ver").nth(1);
    Ok(holdfast_api::database::Kind::MySQL
        .series(version.context("mysqld does not tell its version")?))
}

impl Daemon {
    fn new(data: PathBuf, socket: PathBuf) -> Self {
        let process = Process::new("mysqld", &data, |line| line.contains("[ERROR]"));
        Daemon { process, sql: Arc::new(Sessions::new(&socket)), data, socket }
    }

    pub fn command(&self, tunable: &Options) -> Command {
        let mut command = Command::new("mysqld");
        command.args(options::confined(&self.data, &self.socket)).args(options::arguments(tunable));
        command
    }

    /// Returns once the server takes sessions.
    pub async fn launch(&self, command: &mut Command) -> Result<()> {
        self.process.kill().await;
        // It names a process of an earlier container, whose number another may have now.
        files::remove(&self.socket.with_added_extension("lock"))?;
        self.process.spawn(command)?;
        let mut pause = Pause::default();
        while let Err(error) = self.sql.renew().await {
            ensure!(sql::code(&error).is_none(), "the server refuses the agent: {error}");
            ensure!(
                self.process.pid().is_some(),
                "the server did not start: {}",
                self.why_exited()
            );
            pause.wait().await;
        }
        Ok(())
    }

    pub fn last_error(&self) -> Option<String> {
        self.process.log_tail().first().map(|line| complaint(line))
    }

    pub fn why_exited(&self) -> String {
        let silent = match process::has_had_oom_kills() {
            true => "the container has run out of memory: raise spec.resources.limits.memory",
            false => "it exited",
        };
        self.last_error().unwrap_or(silent.into())
    }
}

impl Instance {
    pub fn new(home: Home) -> Result<Self> {
        home.copy_keys()?;
        let daemon = |name: &str| {
            Daemon::new(home.volume.join(name), home.run.join(name).with_extension("sock"))
        };
        let server = daemon("mysql");
        Ok(Instance {
            relay_log: RelayLog::new(&server.data),
            server,
            helper: daemon("helper"),
            home,
            state: Mutex::default(),
            steering: tokio::sync::Mutex::new(()),
            log_in_use: tokio::sync::RwLock::new(()),
        })
    }

    pub fn duty(&self) -> Duty {
        self.state.lock().duty.clone()
    }

    /// Returns the last one.
    pub fn take_duty(&self, duty: Duty) -> Duty {
        let mut state = self.state.lock();
        (state.stopped_rounds, state.stuck_rounds, state.errant) = (0, 0, false);
        if !matches!(duty, Duty::Primary(_)) {
            (state.is_open, state.restored_events, state.search) = (false, false, None);
            (state.starves, state.blockage) = (false, None);
        }
        std::mem::replace(&mut state.duty, duty)
    }

    pub fn volume_bytes(&self) -> u64 {
        self.state.lock().settings.volume_bytes
    }

    pub fn tunable(&self) -> Options {
        options::tunable(&self.state.lock().settings, self.home.memory)
    }

    /// Starts the server afresh: read-only, closed to clients, and not replicating.
    pub async fn start(&self, purpose: Purpose) -> Result<()> {
        self.take_duty(Duty::Unknown);
        self.process.kill().await;
        self.remove_leftovers().await?;
        let (tunable, note) = (self.tunable(), self.own_note().await?);
        let mut command = self.command(&tunable);
        // Sorts and large transactions would otherwise fill the node's disk.
        tokio::fs::create_dir(self.temporary()).await?;
        command.env("TMPDIR", self.temporary());
        command.args(options::fixed(&self.home, purpose, note.server_id));
        self.launch(command.arg(format!("--init-file={}", own::start_file(self)?.display())))
            .await?;
        let all_privileges = own::privileges(self, SUPERUSER, "localhost").await?;
        let uuid = gtid::parse_uuid(&self.sql.value("@@server_uuid").await?)
            .context("the server has no UUID")?;
        let mut state = self.state.lock();
        (state.tried, state.running, state.uuid, state.cursor) =
            (tunable.clone(), tunable, uuid, None);
        (state.all_privileges, state.sweep, state.refused_rounds) = (all_privileges, None, 0);
        Ok(())
    }

    /// Gives a copy of another instance's volume IDs of its own.
    async fn own_note(&self) -> Result<Note> {
        let ordinal = self.home.site.as_ref().map(|site| site.ordinal);
        if self.note().await?.ordinal != ordinal {
            files::remove(&self.data.join("auto.cnf"))?;
        }
        self.change_note(|note| note.move_to(ordinal)).await
    }

    /// Where a backup's copy of the data passes through.
    pub fn scratch(&self) -> PathBuf {
        self.home.volume.join("backup")
    }

    fn temporary(&self) -> PathBuf {
        self.home.volume.join("tmp")
    }

    /// Removes what a server, a clone or a backup that was cut short has left on the volume.
    pub async fn remove_leftovers(&self) -> Result<()> {
        self.helper.process.kill().await;
        let folders = [self.helper.data.clone(), self.scratch(), self.temporary()];
        files::blocking(move || folders.iter().try_for_each(|folder| files::remove(folder))).await
    }

    pub async fn note(&self) -> Result<Note> {
        Note::read(&self.data).await
    }

    pub async fn change_note(&self, change: impl FnOnce(&mut Note)) -> Result<Note> {
        let before = self.note().await?;
        let mut note = before.clone();
        change(&mut note);
        if note != before {
            note.write(&self.data).await?;
        }
        Ok(note)
    }

    pub async fn executed(&self) -> Result<GtidSet> {
        self.sql.value("@@global.gtid_executed").await?.parse()
    }

    pub async fn log_files(&self) -> Result<LogFiles> {
        Ok(LogFiles {
            folder: self.data.clone(),
            purged: self.sql.value("@@global.gtid_purged").await?.parse()?,
        })
    }

    /// The binary log's share of the volume, and the count from which it stays all the same.
    pub fn log_allowance(&self) -> (u64, u64) {
        let state = self.state.lock();
        (if state.starves { 0 } else { state.settings.volume_bytes / 8 }, state.needed_from)
    }

    /// Purges the oldest files of a binary log that has outgrown its share of the volume.
    pub async fn purge_log(&self) -> Result<()> {
        let Ok(_unused) = self.log_in_use.try_write() else { return Ok(()) };
        let (room, needed) = self.log_allowance();
        let log = self.log_files().await?;
        match files::blocking(move || log.first_to_keep(room, needed)).await? {
            Some(first) => {
                self.sql.run(&format!("PURGE BINARY LOGS TO {}", sql::literal(&first))).await
            }
            None => Ok(()),
        }
    }

    /// Keeps the end of the binary log for inspection. It holds no acknowledged write, so a failure only is logged.
    pub async fn keep_diverged_log(&self) {
        let (data, kept) = (self.data.clone(), self.home.volume.join("diverged"));
        let room = self.volume_bytes() / 16;
        if let Err(error) = files::blocking(move || log_files::keep(&data, &kept, room)).await {
            tracing::warn!("the diverged log was not kept: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_complaint_is_the_servers_first_error() {
        let log = "mysqld failed: 2026-01-02T03:04:05.678901Z 0 [ERROR] [MY-000067] [Server] unknown variable 'nope=1'. \
                   2026-01-02T03:04:05.678902Z 0 [ERROR] [MY-010119] [Server] Aborting";
        assert_eq!(super::complaint(log), "unknown variable 'nope=1'.");
    }
}
