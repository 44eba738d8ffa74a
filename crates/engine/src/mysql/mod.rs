//! MySQL 8.4 and later, with nothing but the official image's `mysqld` and `mysql`.
//!
//! An offset in its log is a count of transactions: every server of one history commits the same
//! GTIDs in the same order, so the size of a set of them says which they are.

mod accounts;
mod backlog;
mod backup;
mod binlog;
mod checksums;
mod chunk;
mod dump;
mod events;
mod gate;
mod gtid;
mod hazards;
mod instance;
mod load;
mod log_files;
mod note;
mod options;
mod own;
mod primary;
mod query_logs;
mod recovery;
mod relay_log;
mod replica;
mod seeding;
mod server;
mod snapshot;
mod sql;
mod strays;
mod tuning;
mod upkeep;
mod zones;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::backup::restore::Goal;
use holdfast_api::names::{Names, path};
use holdfast_api::protocol::RecordMap;
use holdfast_repo::Recovery;
use jiff::Timestamp;

use crate::keepalive;
use crate::load::{Adaptations, Dump};
use crate::{Account, Engine, Home, Relational, Replicated, Server, Topology, VersionChange};
pub use chunk::locate;

const PORT: u16 = 3306;
/// Replicas connect here, where `max_connections` does not count. The server's default lies among
/// the ports that Linux gives to outgoing connections, and one of the agent's could then hold it.
const ADMIN_PORT: u16 = 3307;
/// The agent's account, which can sign in only over the socket.
const SUPERUSER: &str = "holdfast";
/// In the pod's own folder: the options that sign the client in as the application.
const CLIENT_FILE: &str = "app.cnf";

pub struct MySql;

#[async_trait]
impl Engine for MySql {
    fn topology(&self) -> Topology {
        Topology::Primary(&MySql)
    }

    fn certified_services(&self, names: Names, _: Names) -> Vec<String> {
        vec![names.write_service(), names.read_service()]
    }

    /// The API server refuses a change of series.
    fn version_change(&self, _: &RecordMap, _: &str) -> VersionChange {
        VersionChange::Rolling
    }

    fn official_image(&self, version: &str) -> String {
        format!("docker.io/library/mysql:{version}")
    }

    fn user_id(&self) -> i64 {
        999
    }

    fn scheme(&self) -> &'static str {
        "mysql"
    }

    fn port(&self) -> u16 {
        PORT
    }

    fn sysctls(&self) -> &'static [(&'static str, u32)] {
        &[
            ("net.ipv4.tcp_keepalive_time", keepalive::IDLE_SECONDS),
            ("net.ipv4.tcp_keepalive_intvl", keepalive::INTERVAL_SECONDS),
            ("net.ipv4.tcp_keepalive_probes", keepalive::PROBES),
        ]
    }

    fn pod_environment(&self) -> Vec<(&'static str, &'static str)> {
        vec![
            ("MYSQL_UNIX_PORT", "/holdfast-run/mysql.sock"),
            ("MYSQL_HISTFILE", "/tmp/mysql_history"),
        ]
    }

    fn parse_position(&self, text: &str) -> Option<Goal> {
        text.parse()
            .ok()
            .map(Goal::Position)
            .or_else(|| gtid::parse_one(text).map(Goal::Transaction))
    }

    fn server(&self, home: Home) -> Result<Arc<dyn Server>> {
        Ok(self.replicated(home)?)
    }

    /// Its first backup needs room for a second copy. Transactions do not tell how large the log is.
    fn volume_bytes(&self, data: u64, log: u64, of: u64) -> u64 {
        let generous = data.saturating_mul(3).saturating_add(512 << 20);
        let fitting = if log == 0 { generous.min(of) } else { of };
        fitting.max(data.saturating_mul(5) / 4)
    }

    fn how_to_start(&self, version: &str, folder: &Path) -> String {
        format!(
            "Start MySQL {version} with --datadir={0} --gtid-mode=ON --enforce-gtid-consistency --relay-log=relay \
             --skip-replica-start, and replay the log with `mysql --user={SUPERUSER} < {0}/{1}` over its socket.",
            folder.display(),
            recovery::SCRIPT
        )
    }

    async fn find_time(
        &self,
        _: &Path,
        recovery: &Recovery,
        from: u64,
        time: Timestamp,
    ) -> Result<u64> {
        chunk::find_time(recovery, from, time).await
    }

    async fn add_log(&self, data: &Path, recovery: &Recovery) -> Result<u64> {
        recovery::add_log(data, recovery).await
    }
}

#[async_trait]
impl Relational for MySql {
    /// It has no option for TLS, since each client names that differently and refuses the others'.
    fn uri(&self, host: &str, account: &Account) -> String {
        account.uri(self, host)
    }

    fn jdbc_uri(&self, host: &str, account: &Account) -> String {
        account.jdbc_uri(self, host) + "&sslMode=REQUIRED&connectTimeout=2000"
    }

    fn client(&self, user: &str, database: &str) -> Vec<String> {
        let options = match user {
            SUPERUSER => "--no-defaults".into(),
            _ => format!("--defaults-file={}/{CLIENT_FILE}", path::RUN),
        };
        let (user, database) = (format!("--user={user}"), format!("--database={database}"));
        vec!["mysql".into(), options, user, database, "--default-character-set=utf8mb4".into()]
    }

    async fn load(
        &self,
        run: &Path,
        dump: Dump,
        database: &str,
        notes: &mut Adaptations,
    ) -> Result<()> {
        load::run(&run.join("mysql.sock"), dump, database, notes).await
    }

    fn superuser(&self) -> &'static str {
        SUPERUSER
    }

    fn replicated(&self, home: Home) -> Result<Arc<dyn Replicated>> {
        Ok(Arc::new(instance::Instance::new(home)?))
    }
}

#[cfg(test)]
mod tests {
    use holdfast_api::backup::restore::Gtid;

    use super::*;

    #[test]
    fn no_outgoing_connection_can_hold_a_port_of_the_server() {
        assert!([PORT, ADMIN_PORT].iter().all(|port| (1024..32768).contains(port)));
    }

    #[test]
    fn a_position_is_a_count_or_one_gtid() {
        let read = |text: &str| MySql.parse_position(text);
        assert_eq!(read("42"), Some(Goal::Position(42)));
        let uuid = "01010101-0101-0101-0101-010101010101";
        assert_eq!(
            read(&format!("{uuid}:7")),
            Some(Goal::Transaction(Gtid { server: [1; 16], number: 7, ..Gtid::default() }))
        );
        let tagged = Gtid { server: [1; 16], tag: gtid::tag(b"mine").unwrap(), number: 7 };
        assert_eq!(read(&format!("{uuid}:Mine:7")), Some(Goal::Transaction(tagged)));
        assert_eq!(
            [format!("{uuid}:1-7"), "db:7".into(), "0/3000060".into()].map(|text| read(&text)),
            [None; 3]
        );
    }

    #[test]
    fn a_password_stays_text_in_a_uri() {
        let account = Account {
            user: "app".into(),
            password: "p@ss/w:ö rd?#%".into(),
            database: "a b".into(),
        };
        let parsed = mysql_async::Opts::from_url(&MySql.uri("db-rw.shop.svc", &account)).unwrap();
        assert_eq!((parsed.pass(), parsed.db_name()), (Some(&*account.password), Some("a b")));
    }
}
