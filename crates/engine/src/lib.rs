//! What differs between the databases that Holdfast runs: [`Engine`] and [`Relational`] for the
//! operator and the command line, [`Server`] and [`Replicated`] for the agent. etcd replicates by
//! itself, and its agent uses [`etcd::Member`].

mod dump;
pub mod etcd;
pub mod files;
mod log;
mod mysql;
mod postgres;
mod process;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use holdfast_api::access::Roster;
use holdfast_api::access::admission::Admission;
use holdfast_api::database::Kind;
use holdfast_api::etcd::TlsMode;
use holdfast_api::instance::{Pressure, Restart, Slot};
use holdfast_api::postgres::Initdb;
use holdfast_api::record::{Epoch, Member, Ordinal, Position, Quorum};
use holdfast_api::restore::Goal;
use holdfast_net::{Identity, Keyring};
use holdfast_plan::recovery::History;
use holdfast_repo::store::Store;
use holdfast_repo::{BackupWriter, Description, Recovery};
use jiff::Timestamp;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use dump::extract_dump;
pub use log::{Log, lay_out, plan, unpack};
pub use postgres::hba::BIND_PREFIX;
pub use postgres::pgbouncer::PgBouncer;
pub use postgres::standby::{Link, Standby, Standing};
pub use postgres::upgrade::{Upgrade, copy_server, rehearse};
pub use process::Pause;

pub fn engine(kind: Kind) -> &'static dyn Engine {
    match kind {
        Kind::Postgres => &postgres::Postgres,
        Kind::MySQL => &mysql::MySql,
        Kind::Etcd => &etcd::Etcd,
    }
}

pub fn relational(kind: Kind) -> Option<&'static dyn Relational> {
    match kind {
        Kind::Postgres => Some(&postgres::Postgres),
        Kind::MySQL => Some(&mysql::MySql),
        Kind::Etcd => None,
    }
}

/// Facts about a kind of database, its official image and its files.
#[async_trait]
pub trait Engine: Sync {
    fn official_image(&self, version: &str) -> String;
    /// The user and group that the image's server runs as.
    fn user_id(&self) -> i64;
    /// The scheme of its URIs, which also names its port.
    fn scheme(&self) -> &'static str;
    fn port(&self) -> u16;
    /// The common name of its instances' certificate, which the server takes for a user's.
    fn certified_user(&self) -> &'static str {
        holdfast_net::INTERNAL_NAME
    }
    /// Lets the image's own client reach the server from inside the pod.
    fn pod_environment(&self) -> Vec<(&'static str, &'static str)>;
    /// A position in the log, as the database's own tools print it.
    fn format_offset(&self, offset: u64) -> String;
    fn parse_position(&self, text: &str) -> Option<Goal>;
    fn server(&self, home: Home) -> Result<Arc<dyn Server>>;
    /// The size of a volume for a backup's `data` and the `log` after it, in offsets. `of` is the
    /// size of the volume that it was on, if that is known.
    fn volume_bytes(&self, data: u64, log: u64, of: u64) -> u64;
    /// What to do with the `folder` that a backup of `version` was extracted to.
    fn how_to_start(&self, version: &str, folder: &Path) -> String;

    /// The offset, from `from` on, at which the log has the commits up to `time` and no later one.
    async fn find_time(
        &self,
        data: &Path,
        recovery: &Recovery,
        from: u64,
        time: Timestamp,
    ) -> Result<u64>;
    /// Adds the log to an unpacked backup, for the database's own server to replay. Returns its end.
    async fn add_log(&self, data: &Path, recovery: &Recovery) -> Result<u64>;
}

/// A kind of database that has logins, and one primary.
pub trait Relational: Engine {
    fn uri(&self, host: &str, account: &Account) -> String;
    /// The image's interactive client, signed in as `user`.
    fn client(&self, user: &str, database: &str) -> Vec<String>;
    fn superuser(&self) -> &'static str;
    fn replicated(&self, home: Home) -> Result<Arc<dyn Replicated>>;
}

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
    fn identity(&self) -> Identity {
        self.keys.lock().own.clone()
    }

    /// The home of a second server, which nothing reaches, with a folder of its own in `run`.
    fn beside(&self, name: &str, version: u32) -> Result<Home> {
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
    fn copy_keys(&self) -> Result<()> {
        let mut files = self.keys.lock().files().into_iter();
        files.try_for_each(|(name, pem)| files::replace(&self.run.join(name), pem))
    }

    fn replace_keys(&self, keys: Keyring) -> Result<()> {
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

/// A login, and the database that its sessions start in.
pub struct Account {
    pub user: String,
    pub password: String,
    pub database: String,
}

impl Account {
    fn uri(&self, engine: &dyn Engine, host: &str) -> String {
        const ESCAPED: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
        let [user, password, database] = [&self.user, &self.password, &self.database]
            .map(|text| utf8_percent_encode(text, ESCAPED));
        format!("{}://{user}:{password}@{host}:{}/{database}", engine.scheme(), engine.port())
    }
}

/// By the user's name.
pub type Passwords = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub parameters: BTreeMap<String, String>,
    pub volume_bytes: u64,
    /// These two are PostgreSQL's.
    pub initdb: Initdb,
    pub admission: Admission,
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
    /// Returns that end, and the epoch that begins there.
    async fn recover(&self, recovery: &Recovery) -> Result<Position>;
    /// Reads all of a stopped server's data, and fails if any is damaged.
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
    /// The offset from which it keeps the log for the archive, if it takes note of that.
    async fn unarchived_from(&self) -> Result<Option<u64>>;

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

/// The primary, as one of its replicas reaches it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upstream {
    pub address: IpAddr,
    pub epoch: Epoch,
    /// The replica itself.
    pub member: Member,
    /// Commits wait for it. Only a server that [`Replicated::hears_anonymously`] is told.
    pub votes: bool,
}

/// A server with one primary and replicas. These are the steps of `holdfast_plan::failover`.
#[async_trait]
pub trait Replicated: Server {
    /// The primary cannot tell which replica has acknowledged what. So each must know whether it
    /// votes, and tells the primary's agent itself how far it is.
    fn hears_anonymously(&self) -> bool;

    async fn clone_primary(&self, upstream: Upstream) -> Result<()>;
    /// In place of a clone: takes an opened snapshot as far as the primary was restored. Returns that offset.
    async fn join_from_snapshot(&self, recovery: &Recovery, upstream: Upstream) -> Result<u64>;
    /// The part of a rewind that leaves the volume as it is. It saves the log after `fork`.
    async fn prepare_rewind(
        &self,
        upstream: Upstream,
        fork: Option<Position>,
        end: Position,
    ) -> Result<()>;
    async fn rewind(&self, upstream: Upstream, fork: Option<Position>) -> Result<()>;
    /// `forks` are where the latest epochs end in the primary's log.
    async fn follow(&self, upstream: Upstream, forks: &[Position]) -> Result<()>;
    /// Once this returns, the log is durable up to the position and nothing more can be added.
    async fn seal(&self) -> Result<Position>;

    /// Begins `epoch` at `end`, closed to clients. Returns where the earlier epochs end.
    async fn promote(&self, epoch: Epoch, end: Position, quorum: &Quorum) -> Result<Vec<Position>>;
    /// Starts again in `epoch`, closed to clients. Returns where the earlier epochs end.
    async fn resume(&self, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>>;
    async fn require(&self, quorum: &Quorum) -> Result<()>;
    /// Returns once every later commit waits for the quorum, and the quorum has all earlier ones.
    async fn confirm(&self) -> Result<()>;
    async fn open(&self) -> Result<()>;
    /// Does, while clients are still served, whatever makes the coming stop short.
    async fn prepare_to_stop(&self) -> Result<()> {
        Ok(())
    }
    /// Ends the writes and lets the replicas have all of them, or is killed after `patience`.
    async fn hand_over(&self, patience: Duration);

    /// Creates what is missing of the roster, and sets the passwords. Returns what the server refused.
    async fn apply_roster(&self, roster: &Roster, passwords: &Passwords) -> Result<Vec<String>>;
    /// Lets the image's client sign in as the application from inside the pod, if that needs this.
    fn share_password(&self, _password: &str) -> Result<()> {
        Ok(())
    }
    /// Keeps the log from this offset on. With `None`, nothing is archived.
    async fn retain_unarchived(&self, from: Option<u64>) -> Result<()>;
    /// Keeps, within a bound, the log that these replicas have yet to receive.
    async fn retain_log_for(&self, _replicas: &[Ordinal]) -> Result<()> {
        Ok(())
    }
    /// Does what a new role left for later, and what the server does not do by itself.
    async fn upkeep(&self) -> Result<()>;
    /// The offset from which the log is still there.
    async fn oldest_offset(&self) -> Result<u64>;
    /// On a replica that does not answer yet: the primary has refused it the log that it needs.
    fn lacks_log(&self) -> bool {
        false
    }
    /// Asks the server how it is. A hung server does not answer; `afresh` also tries a new connection.
    async fn vitals(&self, afresh: bool) -> Result<Vitals>;

    /// Its logical replication slots.
    async fn slots(&self) -> Result<Vec<Slot>> {
        Ok(Vec::new())
    }
    fn standby(&self) -> Option<Standby<'_>> {
        None
    }
    fn upgrade(&self) -> Option<Upgrade<'_>> {
        None
    }
}

/// How many earlier epochs the peers are told of. A member from before those is rewound.
const FORKS_TOLD: usize = 32;

/// A step found less of the log than was sealed. The volume must never vote again.
#[derive(Debug)]
pub struct LogLost(pub String);

impl std::fmt::Display for LogLost {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "the volume is damaged: {}", self.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Vitals {
    /// The end of the durable log.
    pub flushed: u64,
    /// On a replica: how far the log is applied.
    pub applied: u64,
    /// On a replica: it is connected to its primary.
    pub receiving: bool,
    /// On a replica: changes while it receives, also inside one long entry of the log.
    pub pulse: u64,
    /// On a replica: it will never catch up.
    pub broken: bool,
    /// On a replica: it keeps up, but has a write of its own, and so can never take over.
    pub errant: bool,
    /// On a primary that hears anonymously: how far its quorum has acknowledged the log.
    pub committed: Option<u64>,
    /// On a primary: a commit is waiting for the disk.
    pub writing: bool,
    pub replicas: Vec<ReplicaVitals>,
}

#[derive(Clone, Copy, Debug)]
pub struct ReplicaVitals {
    pub member: Member,
    pub flushed: u64,
    pub pulse: u64,
    pub caught_up: bool,
}

impl Vitals {
    /// How far `quorum` has acknowledged the log.
    pub fn acknowledged(&self, quorum: &Quorum) -> u64 {
        if let Some(committed) = self.committed {
            return committed;
        }
        let flushed = |voter: &Member| {
            self.replicas
                .iter()
                .filter(|replica| replica.member == *voter)
                .map(|replica| replica.flushed)
                .max()
        };
        let mut offsets: Vec<_> = quorum.voters.iter().filter_map(flushed).collect();
        offsets.sort_unstable_by(|a, b| b.cmp(a));
        quorum
            .acks
            .checked_sub(1)
            .map_or(self.flushed, |last| offsets.get(last).copied().unwrap_or(0))
    }
}
