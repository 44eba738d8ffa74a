//! One database server, as its agent sees it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use holdfast_api::database::access::client_auth::ClientAuth;
use holdfast_api::database::etcd::TlsMode;
use holdfast_api::database::postgres::Initdb;
use holdfast_api::protocol::record::{Epoch, Ordinal, Position};
use holdfast_api::protocol::{Pressure, Restart};
use holdfast_net::{Identity, Keyring};
use holdfast_plan::recovery::History;
use holdfast_repo::store::Store;
use holdfast_repo::{BackupWriter, Description, Recovery};
use parking_lot::Mutex;

use crate::{Log, files};

/// Where a server lives.
pub struct Home {
    /// The root of its volume.
    pub volume: PathBuf,
    /// A folder for sockets and generated files.
    pub run: PathBuf,
    pub keys: Mutex<Keyring>,
    /// The memory that its pod may use.
    pub memory: Option<u64>,
    /// The part of the spec's version that decides the format of the data.
    pub version: String,
    /// `None` for a copy that nothing may reach.
    pub site: Option<Site>,
}

impl Home {
    pub(crate) fn identity(&self) -> Identity {
        self.keys.lock().own.clone()
    }

    /// The home of a second server, which nothing reaches, with a folder of its own in `run`.
    pub(crate) fn beside(&self, name: &str, version: u32) -> Result<Home> {
        let run = self.run.join(name);
        std::fs::create_dir_all(&run)?;
        Ok(Home {
            volume: self.volume.clone(),
            run,
            keys: Mutex::new(self.keys.lock().clone()),
            memory: self.memory,
            version: version.to_string(),
            site: None,
        })
    }

    /// Puts the certificates into `run`, where only the server's user can read them.
    pub(crate) fn copy_keys(&self) -> Result<()> {
        let mut files = self.keys.lock().files().into_iter();
        files.try_for_each(|(name, pem)| files::replace(&self.run.join(name), pem))
    }

    pub(crate) fn replace_keys(&self, keys: Keyring) -> Result<()> {
        *self.keys.lock() = keys;
        self.copy_keys()
    }
}

/// An instance's place on the network.
pub struct Site {
    pub namespace: String,
    /// The database that the volumes are named after.
    pub database: String,
    /// The write Service's name in DNS, which every server's certificate has.
    pub primary_host: String,
    pub ordinal: Ordinal,
    pub address: IpAddr,
    pub tls: TlsMode,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub parameters: BTreeMap<String, String>,
    pub volume_bytes: u64,
    /// These three are PostgreSQL's.
    pub initdb: Initdb,
    pub allow_collation_change: bool,
    pub client_auth: ClientAuth,
}

pub struct Recovered {
    /// The end of the log, and the epoch that begins there.
    pub end: Position,
    /// What has been disabled, since it would act on the outside as the source does.
    pub paused: Option<String>,
}

impl From<Position> for Recovered {
    fn from(end: Position) -> Self {
        Recovered { end, paused: None }
    }
}

/// One database server, its process and its files.
///
/// Any call may be dropped halfway. The agent then seals, wipes or stops the server.
#[async_trait]
pub trait Server: Send + Sync {
    fn data_folder(&self) -> &Path;
    /// Fails, naming the cause and the mend, if this image cannot run this volume.
    async fn check_image(&self) -> Result<()>;

    /// Creates an empty database, and returns the epoch of its log.
    async fn initialize(&self) -> Result<Epoch>;
    /// Replays the log onto an unpacked backup, and fails unless that reaches the plan's end.
    async fn recover(&self, recovery: &Recovery) -> Result<Recovered>;
    /// Reads all of a stopped server's data, and fails with [`holdfast_repo::Damaged`] if any is.
    async fn check_data(&self) -> Result<()>;
    /// For a copy that is thrown away afterwards: makes the settings fit an unpacked backup,
    /// with those of its source's `parameters` that the data cannot do without.
    async fn prepare_drill(&self, parameters: BTreeMap<String, String>) -> Result<()>;
    /// Starts such a copy with no link to the outside, and has the server test its own structures.
    /// Returns what could not be tested, if anything.
    async fn check_content(&self) -> Result<Option<String>>;
    /// `for_drill` adds what a drill can compare its copy with, where that costs extra.
    async fn back_up(&self, writer: &mut BackupWriter, for_drill: bool) -> Result<Description>;
    /// Takes a logical backup.
    async fn dump(&self, _writer: &mut BackupWriter) -> Result<Description> {
        bail!(NO_DUMPS)
    }
    /// Creates a database from one, and returns the epoch of its log.
    async fn load(&self, _recovery: &Recovery) -> Result<Epoch> {
        bail!(NO_DUMPS)
    }
    /// Creates a database from a file that another program has stored, and returns where that ends.
    async fn import(&self, _store: &dyn Store, _path: &str) -> Result<Position> {
        bail!("only etcd is restored from a file")
    }
    /// Returns an offset that any later snapshot of the volume reaches, and the data's version.
    async fn prepare_snapshot(&self) -> Result<(u64, String)>;
    /// An offset that no earlier snapshot goes beyond.
    async fn log_bound(&self) -> Result<u64>;
    /// Makes a snapshot from `epoch` what an unpacked backup would be. Returns the end of its log.
    async fn open_snapshot(&self, epoch: Epoch) -> Result<u64>;

    async fn history(&self, epoch: Epoch) -> Result<History>;
    /// A few megabytes at most of the log from `start` up to `end`, or `None` if the server no
    /// longer has them.
    async fn read_log(&self, history: &History, start: u64, end: u64) -> Result<Option<Log>>;
    /// A fingerprint of what only a backup holds, since the log leaves it out. `None` if there is nothing.
    async fn unlogged(&self) -> Result<Option<String>> {
        Ok(None)
    }
    /// The offset from which it keeps the log for the archive, if it takes note of that.
    async fn unarchived_from(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Fails with the server's own words, changing nothing, if it refuses the settings.
    async fn configure(&self, settings: &Settings) -> Result<()>;
    async fn restart_needed(&self) -> Result<Restart>;
    /// Uses these certificates for every new connection.
    async fn use_keys(&self, keys: Keyring) -> Result<()>;
    /// Whether it takes in the last of those only at its next start.
    fn has_stale_keys(&self) -> bool {
        false
    }
    /// What keeps the most log from being removed, and how many bytes that is.
    async fn log_holder(&self) -> Result<Option<(Pressure, u64)>> {
        Ok(None)
    }
    fn connection_limit(&self) -> Option<u64> {
        None
    }

    fn is_running(&self) -> bool;
    /// Resolves when the server next exits.
    async fn exited(&self);
    /// The server's own account of why it last exited, if it gave one.
    fn last_words(&self) -> Option<String>;
    /// Stops it cleanly, or kills it once that has taken `patience`.
    async fn stop(&self, patience: Duration);
    async fn kill(&self);
}

const NO_DUMPS: &str = "this kind of database has no logical backups";
