//! PostgreSQL 15 and later, on the layout of the official image.

mod accounts;
mod archive;
mod backup;
mod checksums;
mod config;
mod control;
mod drill;
mod dump;
mod hazards;
pub mod hba;
mod incremental;
mod instance;
mod load;
mod needs;
pub mod pgbouncer;
mod preload;
mod primary;
mod readers;
mod recovery;
mod relations;
mod repair;
mod replica;
mod server;
mod sessions;
mod slots;
mod snapshot;
mod sql;
pub mod standby;
mod tablespaces;
pub mod upgrade;
mod wal;

use std::cmp::Ordering;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::backup::restore::Goal;
use holdfast_api::database::Kind;
use holdfast_api::names::{Names, path};
use holdfast_api::protocol::RecordMap;
use holdfast_repo::Recovery;
use jiff::Timestamp;

use crate::load::{Adaptations, Dump};
use crate::{Account, Engine, Home, Relational, Replicated, Server, Topology, VersionChange};

const PORT: u16 = 5432;
const SUPERUSER: &str = holdfast_api::database::access::postgres::SUPERUSER;

pub struct Postgres;

#[async_trait]
impl Engine for Postgres {
    fn topology(&self) -> Topology {
        Topology::Primary(&Postgres)
    }

    fn certified_services(&self, names: Names, _: Names) -> Vec<String> {
        [[names.write_service(), names.read_service()], names.poolers()].concat()
    }

    fn version_change(&self, record_map: &RecordMap, version: &str) -> VersionChange {
        let wanted = Kind::Postgres.major(&Kind::Postgres.series(version));
        let Some((held, wanted)) = record_map.major().zip(wanted) else {
            return VersionChange::Rolling;
        };
        let why = match wanted.cmp(&held) {
            Ordering::Equal => return VersionChange::Rolling,
            Ordering::Less => "data cannot go back to an earlier major version",
            Ordering::Greater if record_map.record.is_none() => {
                "a standby has its source's major version until it is promoted"
            }
            Ordering::Greater => return VersionChange::Major { held, wanted },
        };
        VersionChange::Refused {
            running: held.to_string(),
            series: held.to_string(),
            why: why.into(),
        }
    }

    fn official_image(&self, version: &str) -> String {
        format!("docker.io/library/postgres:{version}")
    }

    fn user_id(&self) -> i64 {
        999
    }

    fn scheme(&self) -> &'static str {
        "postgresql"
    }

    fn port(&self) -> u16 {
        PORT
    }

    fn pod_environment(&self) -> Vec<(&'static str, &'static str)> {
        vec![
            ("PGHOST", path::RUN),
            ("PGDATA", "/data/postgres"),
            ("PSQL_HISTORY", "/tmp/psql_history"),
        ]
    }

    fn format_offset(&self, offset: u64) -> String {
        wal::format_lsn(offset)
    }

    fn server(&self, home: Home) -> Result<Arc<dyn Server>> {
        Ok(self.replicated(home)?)
    }

    /// Replay adds about as much as it reads, but hardly more than fitted the source's volume.
    fn volume_bytes(&self, data: u64, log: u64, of: u64) -> u64 {
        let generous = data.saturating_add(log).saturating_mul(3) / 2;
        generous.min(of.max(data.saturating_mul(5) / 4))
    }

    fn how_to_start(&self, version: &str, folder: &Path) -> String {
        format!(
            "Start Postgres {version} on {}, and it replays the log. Its subscriptions rest until you reset max_logical_replication_workers.",
            folder.display()
        )
    }

    fn parse_position(&self, text: &str) -> Option<Goal> {
        wal::parse_lsn(text).ok().map(Goal::Position)
    }

    async fn find_time(
        &self,
        data: &Path,
        recovery: &Recovery,
        from: u64,
        time: Timestamp,
    ) -> Result<u64> {
        recovery::find_time(data, recovery, from, time).await
    }

    async fn add_log(&self, data: &Path, recovery: &Recovery) -> Result<u64> {
        recovery::extract_log(data, recovery).await
    }
}

#[async_trait]
impl Relational for Postgres {
    fn uri(&self, host: &str, account: &Account) -> String {
        account.uri(self, host) + "?sslmode=require"
    }

    fn jdbc_uri(&self, host: &str, account: &Account) -> String {
        account.jdbc_uri(self, host) + "&sslmode=require&connectTimeout=2&tcpKeepAlive=true"
    }

    fn client(&self, user: &str, database: &str) -> Vec<String> {
        // psql would read a --dbname that holds `=` as a connection string.
        vec![
            "env".into(),
            format!("PGUSER={user}"),
            format!("PGDATABASE={database}"),
            "psql".into(),
        ]
    }

    async fn load(
        &self,
        run: &Path,
        dump: Dump,
        database: &str,
        notes: &mut Adaptations,
    ) -> Result<()> {
        load::run(run, dump, database, notes).await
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
    use super::*;

    #[test]
    fn a_volume_fits_the_data_and_its_log_but_does_not_outgrow_the_source_for_the_log() {
        let cases = [(100, 20, 1000), (100, 9000, 1000), (1000, 0, 1000)];
        assert_eq!(
            cases.map(|(data, log, of)| Postgres.volume_bytes(data, log, of)),
            [180, 1000, 1250]
        );
    }

    #[test]
    fn a_password_stays_text_in_a_uri() {
        let account = Account {
            user: "app".into(),
            password: "p@ss/w:ö rd?#%".into(),
            database: "app".into(),
        };
        let uri = Postgres.uri("db-rw.shop.svc", &account);
        let parsed: tokio_postgres::Config = uri.parse().unwrap();
        assert_eq!(parsed.get_password(), Some(account.password.as_bytes()));
        assert_eq!(parsed.get_dbname(), Some("app"));
    }
}
