//! What differs between the databases that Holdfast runs: [`Engine`] and its [`Topology`] for the
//! operator and the command line, and for the agent [`Server`] with [`Replicated`] or [`etcd::RaftMember`].

mod dump;
pub mod etcd;
pub mod files;
mod keepalive;
pub mod load;
mod log;
mod mysql;
mod pages;
mod postgres;
mod process;
mod replicated;
mod reserve;
mod server;
mod standby;
mod topology;
mod upgrade;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::backup::restore::Goal;
use holdfast_api::database::Kind;
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use holdfast_repo::Recovery;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

pub use dump::extract_dump;
pub use log::{Log, lay_out, plan, unpack};
pub use postgres::hba::BIND_PREFIX;
pub use postgres::pgbouncer::PgBouncer;
pub use postgres::upgrade::{check_upgrade, copy_server};
pub use process::{Pause, memory_limit};
use replicated::FORKS_TOLD;
pub use replicated::{Answer, LogLost, Passwords, ReplicaVitals, Replicated, Upstream, Vitals};
pub use server::{Home, Recovered, Server, Settings, Site};
pub use standby::{Link, Standby, StandbyState};
pub use topology::{Backends, Consensus, Relational, Topology};
pub use upgrade::{MajorUpgrade, VersionChange};

/// The one place that picks an engine.
pub fn engine(kind: Kind) -> &'static dyn Engine {
    match kind {
        Kind::Postgres => &postgres::Postgres,
        Kind::MySQL => &mysql::MySql,
        Kind::Etcd => &etcd::Etcd,
    }
}

/// Facts about a kind of database, its official image and its files.
#[async_trait]
pub trait Engine: Sync {
    fn topology(&self) -> Topology;
    /// The Services that its instances' certificate names. Its volumes are named after `volumes`.
    fn certified_services(&self, names: Names, volumes: Names) -> Vec<String>;
    fn version_change(&self, record_map: &RecordMap, version: &str) -> VersionChange;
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
    /// Settings of the pod's kernel, for what the server has no setting of its own.
    fn sysctls(&self) -> &'static [(&'static str, u32)] {
        &[]
    }
    /// A position in the log, as the database's own tools print it.
    fn format_offset(&self, offset: u64) -> String {
        offset.to_string()
    }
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

/// A login, and the database that its sessions start in.
pub struct Account {
    pub user: String,
    pub password: String,
    pub database: String,
}

impl Account {
    fn escaped(&self) -> [PercentEncode<'_>; 3] {
        const ESCAPED: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
        [&self.user, &self.password, &self.database].map(|text| utf8_percent_encode(text, ESCAPED))
    }

    /// No JDBC driver takes a login before the host.
    fn jdbc_uri(&self, engine: &dyn Engine, host: &str) -> String {
        let ([user, password, database], scheme, port) =
            (self.escaped(), engine.scheme(), engine.port());
        format!("jdbc:{scheme}://{host}:{port}/{database}?user={user}&password={password}")
    }

    fn uri(&self, engine: &dyn Engine, host: &str) -> String {
        let [user, password, database] = self.escaped();
        format!("{}://{user}:{password}@{host}:{}/{database}", engine.scheme(), engine.port())
    }
}
