//! One PostgreSQL server: its process, its configuration files and the agent's session with it.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use holdfast_api::database::access::Roster;
use holdfast_api::database::postgres::Initdb;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tokio::process::Command;
use tokio_postgres::Client;

use super::config::{self, Config, Duty};
use super::control::Control;
use super::hazards::Unlogged;
use super::preload::Preload;
use super::sessions::Sessions;
use super::wal::Wal;
use super::{SUPERUSER, archive, sql, tablespaces};
use crate::process::{self, Pause, Process};
use crate::{Home, Passwords, Server, files};

pub const STANDBY_SIGNAL: &str = "standby.signal";

pub struct Instance {
    pub home: Home,
    pub data: PathBuf,
    pub major: u32,
    /// The folder of its programs, unless they are the image's.
    programs: Option<PathBuf>,
    pub process: Process,
    pub config: Mutex<Config>,
    /// The files have changed since the server was last asked whether it must restart.
    pub restart_unknown: AtomicBool,
    /// Every database has been seen to sort as this image does, since the server last started.
    pub sorts_alike: AtomicBool,
    /// Commits waited for nobody before, and the server may not yet know that they now must.
    pub waiting_unproven: AtomicBool,
    /// The log is still in the segment where this timeline forked.
    pub segment_is_shared: AtomicBool,
    wal: tokio::sync::OnceCell<Wal>,
    pub sessions: Sessions,
    /// What it was last given as the primary, and where the archive last was, for repairs.
    pub roster: tokio::sync::Mutex<Option<(Roster, Passwords)>>,
    pub unarchived: tokio::sync::Mutex<Option<u64>>,
    pub unlogged: tokio::sync::Mutex<Unlogged>,
    /// A server that is told to reload before it has set up its signals dies of it.
    starting: tokio::sync::Mutex<()>,
}

impl Instance {
    pub fn new(home: Home) -> Result<Self> {
        let data = home.volume.join("postgres");
        Self::at(home, data, None)
    }

    pub fn at(home: Home, data: PathBuf, programs: Option<PathBuf>) -> Result<Self> {
        // The server refuses a key that is as readable as a mounted Secret.
        home.copy_keys()?;
        let major = home.version.parse().context("the major version is not a number")?;
        let primary_host = home.site.iter().map(|site| &*site.primary_host).collect();
        Ok(Instance {
            major,
            programs,
            process: Process::new("postgres", &data, |_| true),
            sessions: Sessions::new(&home.run, major),
            home,
            data,
            config: Mutex::new(Config { major, primary_host, ..Config::default() }),
            restart_unknown: AtomicBool::new(true),
            sorts_alike: AtomicBool::new(false),
            waiting_unproven: AtomicBool::new(false),
            segment_is_shared: AtomicBool::new(false),
            wal: tokio::sync::OnceCell::new(),
            roster: Default::default(),
            unarchived: Default::default(),
            unlogged: Default::default(),
            starting: tokio::sync::Mutex::new(()),
        })
    }

    /// Its sizes are the same on all of a database's volumes, for good.
    pub async fn wal(&self) -> Result<Wal> {
        let read = async || anyhow::Ok(Control::read(self).await?.wal);
        self.wal.get_or_try_init(read).await.cloned()
    }

    /// A new session for a short task, in whichever database lets it in.
    pub async fn connect(&self) -> Result<Client, tokio_postgres::Error> {
        self.sessions.connect().await
    }

    /// A new session that may last, since it is in nobody's template.
    pub async fn connect_for_long(&self) -> Result<Client, tokio_postgres::Error> {
        Ok(sql::connect_quietly(&self.home.run, self.major, SUPERUSER, sql::HOME).await?.0)
    }

    /// A session that is opened again when it breaks. Only short queries may share it.
    pub async fn session(&self) -> Result<Arc<Client>> {
        Ok(self.sessions.shared().await?)
    }

    /// Undoes ALTER SYSTEM, which could override the spec and with it the promise about commits.
    pub async fn undo_alter_system(&self) -> Result<bool> {
        let file = self.data.join("postgresql.auto.conf");
        files::blocking(move || {
            let altered = std::fs::metadata(&file).is_ok_and(|found| found.len() > 0);
            if altered { files::replace(&file, "").map(|()| true) } else { Ok(false) }
        })
        .await
    }

    pub fn ensure_running(&self) -> Result<()> {
        let why = || self.last_words().unwrap_or("it exited".into());
        ensure!(self.is_running(), "the server did not start: {}", why());
        Ok(())
    }

    pub fn duty(&self) -> Duty {
        self.config.lock().duty.clone()
    }

    pub fn program(&self, name: &str) -> Command {
        Command::new(self.programs.as_ref().map_or(name.into(), |folder| folder.join(name)))
    }

    /// For libpq, with no database.
    pub fn local_connection(&self) -> String {
        format!("host={} port={} user={SUPERUSER}", self.home.run.display(), super::PORT)
    }

    /// One of the image's clients, signed in as the agent's own sessions are.
    pub fn client(&self, name: &str) -> Command {
        let mut command = self.program(name);
        command.env("PGHOST", &self.home.run).env("PGUSER", SUPERUSER);
        command.env("PGOPTIONS", sql::options(self.major));
        command
    }

    /// Creates the server's own files, and syncs nothing. `options` overrule Holdfast's.
    pub async fn initdb(&self, options: &[String]) -> Result<()> {
        let mut initdb = self.program("initdb");
        initdb.args(["--no-sync", "--auth=reject", "--username", SUPERUSER]);
        initdb.args(locale_options(&self.config.lock().settings.initdb)).args(options);
        process::run(initdb.arg(&self.data), "").await.map(drop)
    }

    /// Returns once it takes sessions, with no port and no link to the outside.
    pub async fn start_closed(&self, options: &[&str]) -> Result<()> {
        self.change(|config| config.duty = Duty::Sealed).await?;
        // A subscription could reach a live database.
        let closed = ["--listen_addresses=", "--max_logical_replication_workers=0"];
        self.start(&[&closed, options].concat()).await?;
        self.ready().await
    }

    /// `postgres`, with `first` as its first argument and Holdfast's configuration.
    pub fn command(&self, first: Option<&str>) -> Command {
        let mut command = self.program("postgres");
        command.args(first).arg("-D").arg(&self.data);
        command.arg(format!("--config-file={}", self.home.run.join("postgresql.conf").display()));
        command
    }

    /// Rewrites the configuration files, and tells a running server to read them.
    pub async fn change(&self, edit: impl FnOnce(&mut Config)) -> Result<u64> {
        let revision = {
            let mut config = self.config.lock();
            edit(&mut config);
            config.revision += 1;
            let run = &self.home.run;
            files::replace(
                &run.join("postgresql.conf"),
                config.server_file(Some(&self.data), run, self.home.memory),
            )?;
            files::replace(&run.join("pg_hba.conf"), config.access_file())?;
            files::replace(&run.join("pg_ident.conf"), super::hba::identities())?;
            config.revision
        };
        self.restart_unknown.store(true, Ordering::SeqCst);
        let _not_starting = self.starting.lock().await;
        self.process.signal(Signal::SIGHUP);
        Ok(revision)
    }

    /// Returns once the server has read the files of `revision`, or later ones.
    pub async fn reloaded(&self, revision: u64) -> Result<()> {
        let query = format!("SELECT current_setting('{}')::int8", config::REVISION);
        let mut pause = Pause::default();
        while sql::value::<i64>(&*self.session().await?, &query).await?.unsigned_abs() < revision {
            pause.wait().await;
        }
        Ok(())
    }

    /// Makes the files fit for a server of this pod, whoever wrote them.
    pub async fn tidy(&self) -> Result<()> {
        self.process.kill().await;
        let (volume, data, log) =
            (self.home.volume.clone(), self.data.clone(), self.process.log_tail());
        files::blocking(move || {
            for location in log.iter().filter_map(|line| tablespaces::missed_in(line)) {
                // If this fails, the server names the folder again.
                let _ = std::fs::create_dir_all(location);
            }
            tablespaces::settle(&volume, &data)?;
            // The kubelet opens the folder to the pod's group, which the server refuses.
            std::fs::set_permissions(&data, PermissionsExt::from_mode(0o700))?;
            files::remove(&data.join("postmaster.pid"))
        })
        .await?;
        self.undo_alter_system().await?;
        files::remove(&self.home.run.join(format!(".s.PGSQL.{}.lock", super::PORT)))
    }

    /// Stops the server, and writes the files that the next one starts with.
    async fn prepare_start(&self) -> Result<()> {
        self.tidy().await?;
        let (segment, room) =
            (self.wal().await?.segment_size(), archive::room_at_start(self).await?);
        self.change(|config| (config.segment_bytes, config.archive_room) = (segment, room)).await?;
        let preload = Some(Preload::prepare(self).await);
        self.change(|config| {
            (config.preload, config.started_logical) = (preload, config.is_logical())
        })
        .await
        .map(drop)
    }

    pub async fn start(&self, options: &[&str]) -> Result<()> {
        self.prepare_start().await?;
        let _starting = self.starting.lock().await;
        self.process.spawn(self.command(None).args(options))?;
        self.restart_unknown.store(true, Ordering::SeqCst);
        self.sorts_alike.store(false, Ordering::SeqCst);
        self.wait_for_pid_file(|lines| !lines.is_empty()).await
    }

    /// Returns once the server accepts sessions.
    pub async fn ready(&self) -> Result<()> {
        self.wait_for_pid_file(|lines| lines.get(7).is_some_and(|status| status.trim() == "ready"))
            .await
    }

    async fn wait_for_pid_file(&self, done: impl Fn(&[&str]) -> bool) -> Result<()> {
        let mut pause = Pause::default();
        loop {
            self.ensure_running()?;
            let text = tokio::fs::read_to_string(self.data.join("postmaster.pid"))
                .await
                .unwrap_or_default();
            if done(&text.lines().collect::<Vec<_>>()) {
                return Ok(());
            }
            pause.wait().await;
        }
    }

    /// Replays the log, runs `statements` and shuts down cleanly, without a port.
    pub async fn run_alone(&self, options: &[&str], statements: &str) -> Result<()> {
        self.change(|config| config.duty = Duty::Sealed).await?;
        self.prepare_start().await?;
        files::remove(&self.data.join(STANDBY_SIGNAL))?;
        let mut command = self.command(Some("--single"));
        command.args([
            "--exit_on_error=on",
            "--synchronous_commit=local",
            "--default_transaction_read_only=off",
        ]);
        // It is the database that users are least likely to have dropped.
        process::run(command.args(options).arg("template0"), statements).await.map(drop)
    }
}

fn locale_options(Initdb { encoding, locale, collate, ctype, icu_locale }: &Initdb) -> Vec<String> {
    let options = [
        ("encoding", encoding.as_deref().or(Some("UTF8"))),
        ("locale", locale.as_deref()),
        // The agent reads the server's messages.
        ("lc-messages", locale.as_ref().map(|_| "C")),
        ("lc-collate", collate.as_deref()),
        ("lc-ctype", ctype.as_deref()),
        ("locale-provider", icu_locale.as_ref().map(|_| "icu")),
        ("icu-locale", icu_locale.as_deref()),
    ];
    options.iter().filter_map(|(name, value)| Some(format!("--{name}={}", (*value)?))).collect()
}
