//! The server's configuration files, rendered from what it is meant to be doing.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use holdfast_api::protocol::record::{Epoch, Member, Ordinal, Quorum};
use holdfast_net::INTERNAL_NAME;

use super::preload::{self, Preload};
use crate::Link;
use crate::keepalive;
use crate::{Settings, Upstream};

/// Changes with every rewrite, so that a session can tell when it has reloaded.
pub const REVISION: &str = "holdfast.revision";
pub const SLOT_PREFIX: &str = "holdfast_replica_";
pub const KEEPALIVES: &str = "keepalives_idle=5 keepalives_interval=2 keepalives_count=3";
pub const KEY_FILE: &str = "tls.key";

/// A replica refuses to run with less of these than its primary. Each comes with Holdfast's
/// default, and its name in the output of `pg_controldata`.
pub const CAPACITIES: [(&str, u64, &str); 5] = [
    ("max_connections", 100, "max_connections setting"),
    ("max_worker_processes", 8, "max_worker_processes setting"),
    ("max_wal_senders", 32, "max_wal_senders setting"),
    ("max_prepared_transactions", 0, "max_prepared_xacts setting"),
    // A logical backup locks every table, and the server's own 64 make room for about 10,000.
    ("max_locks_per_transaction", 256, "max_locks_per_xact setting"),
];

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub major: u32,
    /// The name that the primary's certificate must have.
    pub primary_host: String,
    pub settings: Settings,
    pub duty: Duty,
    /// On a replica: its primary's values of [`CAPACITIES`].
    pub floors: BTreeMap<&'static str, u64>,
    /// On a replica: when it was pointed at its primary, for as long as that is recent.
    pub joined_at: Option<Instant>,
    /// The server was started with `wal_level = logical`. Otherwise it dies of syncing slots.
    pub started_logical: bool,
    pub preload: Option<Preload>,
    /// On a replica: the log that waits for replay is filling the volume.
    pub hurries: bool,
    pub turns_readers_away: bool,
    /// The size of a segment of the log, once a server has started.
    pub segment_bytes: u64,
    /// How much log the archive's slot may hold, where that is more than other slots may.
    pub archive_room: u64,
    pub revision: u64,
}

#[derive(Clone, Debug, Default)]
pub enum Duty {
    /// A replica that receives nothing.
    #[default]
    Sealed,
    Replica(Upstream),
    /// It follows a server outside the record, or else the files that the agent adds to its log.
    Standby(Option<Link>),
    Primary {
        epoch: Epoch,
        quorum: Quorum,
        open: bool,
    },
}

impl Config {
    pub fn server_file(&self, data: Option<&Path>, run: &Path, memory: Option<u64>) -> String {
        let mut values = self.defaults(memory);
        let parameters = self.settings.parameters.iter();
        values.extend(parameters.map(|(name, value)| (name.to_ascii_lowercase(), value.clone())));
        for (name, floor) in
            self.floors.iter().filter(|(name, floor)| self.capacity(name) < Some(**floor))
        {
            values.insert((*name).into(), floor.to_string());
        }
        values.extend(self.fixed(run).into_iter().map(|(name, value)| (name.to_owned(), value)));

        // initdb's file comes first, for the locale and the time zone that it chose.
        let base = data.map(|data| quote(&data.join("postgresql.conf").to_string_lossy()));
        let mut text = base.map_or(String::new(), |file| format!("include_if_exists {file}\n"));
        for (name, value) in values {
            let _ = writeln!(text, "{name} = {}", quote(&value));
        }
        text
    }

    pub fn access_file(&self) -> String {
        let is_open = match self.duty {
            Duty::Primary { open, .. } => open,
            _ => !self.turns_readers_away,
        };
        let peers = matches!(self.duty, Duty::Standby(_)).then(super::hba::standby_line);
        peers.unwrap_or_default() + &super::hba::file(is_open.then_some(&self.settings.client_auth))
    }

    pub fn is_logical(&self) -> bool {
        self.parameter("wal_level").is_some_and(|level| level.eq_ignore_ascii_case("logical"))
    }

    /// Whether the replicas get copies of the logical slots that ask for that.
    pub fn syncs_slots(&self) -> bool {
        self.major >= 17 && self.started_logical && self.is_logical()
    }

    /// The value that the spec asks for, of one of [`CAPACITIES`].
    pub fn capacity(&self, name: &str) -> Option<u64> {
        match self.parameter(name) {
            Some(text) => text.trim().parse().ok(),
            None => {
                CAPACITIES.iter().find(|(known, ..)| *known == name).map(|(_, default, _)| *default)
            }
        }
    }

    pub fn is_raised_by_floors(&self) -> bool {
        self.floors
            .iter()
            .any(|(name, floor)| self.capacity(name).is_some_and(|value| value < *floor))
    }

    /// Refuses values that the server would accept, but that would stop replication.
    pub fn check(&self) -> Result<()> {
        for name in ["max_wal_senders", "max_replication_slots"] {
            let enough = self
                .parameter(name)
                .is_none_or(|text| text.trim().parse().is_ok_and(|count: u64| count >= 16));
            ensure!(enough, "{name} must be at least 16, for replicas, clones and backups");
        }
        let minimal =
            self.parameter("wal_level").is_some_and(|level| level.eq_ignore_ascii_case("minimal"));
        ensure!(!minimal, "wal_level must be replica or logical, for replicas and backups");
        let feeds_back = self.parameter("hot_standby_feedback").is_none_or(|value| {
            ["on", "true", "yes", "1"].iter().any(|word| value.eq_ignore_ascii_case(word))
        });
        ensure!(
            feeds_back || !self.is_logical() || self.major < 17,
            "hot_standby_feedback must be on with wal_level logical, for slots to survive a failover"
        );
        Ok(())
    }

    fn parameter(&self, name: &str) -> Option<&String> {
        let mut parameters = self.settings.parameters.iter();
        parameters.rfind(|(given, _)| given.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// What a spec may override.
    fn defaults(&self, memory: Option<u64>) -> BTreeMap<String, String> {
        let megabytes =
            |bytes: u64, least: u64, most: u64| format!("{}MB", (bytes >> 20).clamp(least, most));
        let volume = self.settings.volume_bytes;
        // The server refuses to keep fewer than two segments.
        let least = (self.segment_bytes >> 19).clamp(32, 2 << 10);
        let mut values = vec![
            ("max_replication_slots", "32".to_owned()),
            ("min_wal_size", format!("{least}MB")),
            ("max_wal_size", megabytes(volume / 8, least, 8 << 10)),
            // An absent replica may hold this much log, and is cloned afresh if it needs more.
            (
                "max_slot_wal_keep_size",
                megabytes(self.archive_room.max(volume / 4), 2 * least, 1 << 24),
            ),
            // A newly promoted replica has had no slots, and its peers may be a little behind.
            ("wal_keep_size", megabytes(volume / 16, 16, 1 << 10)),
            ("wal_sender_timeout", "10s".to_owned()),
            ("wal_receiver_timeout", "10s".to_owned()),
            ("wal_retrieve_retry_interval", "500ms".to_owned()),
            ("tcp_keepalives_idle", keepalive::IDLE_SECONDS.to_string()),
            ("tcp_keepalives_interval", keepalive::INTERVAL_SECONDS.to_string()),
            ("tcp_keepalives_count", keepalive::PROBES.to_string()),
            ("client_connection_check_interval", "5s".to_owned()),
            ("ssl_min_protocol_version", "TLSv1.2".to_owned()),
        ];
        values.extend(CAPACITIES.map(|(name, default, _)| (name, default.to_string())));
        if let Some(memory) = memory {
            let connections = self.capacity("max_connections").unwrap_or(100).max(1);
            values.extend([
                ("shared_buffers", megabytes(memory / 4, 16, 1 << 20)),
                ("effective_cache_size", megabytes(memory / 4 * 3, 16, 1 << 22)),
                ("maintenance_work_mem", megabytes(memory / 16, 8, 2047)),
                ("work_mem", megabytes(memory / 4 / connections, 1, 256)),
            ]);
        }
        values.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn fixed(&self, run: &Path) -> Vec<(&'static str, String)> {
        let file = |name: &str| run.join(name).to_string_lossy().into_owned();
        let mut values = vec![
            (REVISION, self.revision.to_string()),
            ("listen_addresses", "*".into()),
            ("port", super::PORT.to_string()),
            ("unix_socket_directories", run.to_string_lossy().into_owned()),
            ("hba_file", file("pg_hba.conf")),
            ("ident_file", file("pg_ident.conf")),
            ("ssl", "on".into()),
            ("ssl_ca_file", file("ca.crt")),
            ("ssl_cert_file", file("server.crt")),
            ("ssl_key_file", file("server.key")),
            ("hot_standby", "on".into()),
            ("wal_log_hints", "on".into()),
            // An image's initdb may have written other values.
            ("fsync", "on".into()),
            ("full_page_writes", "on".into()),
            ("synchronous_commit", "on".into()),
            // The agent decides what follows a crash.
            ("restart_after_crash", "off".into()),
        ];
        values.extend((self.major >= 17).then(|| ("allow_alter_system", "off".into())));
        // No query may hold up the replay that a promotion, or a volume that is filling, waits for.
        if self.hurries || matches!(self.duty, Duty::Primary { .. }) {
            let delays = ["max_standby_archive_delay", "max_standby_streaming_delay"];
            values.extend(delays.map(|name| (name, "0".into())));
        }
        match &self.duty {
            Duty::Primary { epoch, quorum, .. } => {
                values.push(("synchronous_standby_names", standby_names(*epoch, quorum)));
            }
            // The server learns late that this setting is no longer empty, so a replica never has it so.
            _ => values.push((
                "synchronous_standby_names",
                standby_names(0, &Quorum { voters: Vec::new(), acks: 1 }),
            )),
        }
        if let Duty::Replica(upstream) = self.duty {
            let name = application_name(upstream.member, upstream.epoch);
            values.push((
                "primary_conninfo",
                connection(&self.primary_host, upstream, run, &receiver_key(upstream), &name),
            ));
            values.push(("primary_slot_name", slot(upstream.member.ordinal)));
            // A new primary's first commit would wait while its replica fills a segment with zeros.
            values.extend(self.joined_at.map(|_| ("wal_init_zero", "off".into())));
        }
        let given = self.parameter(preload::SETTING);
        values.extend(self.preload.as_ref().map(|own| (preload::SETTING, own.list(given))));
        values.extend(self.for_source());
        values.extend(self.for_slots());
        values
    }

    fn for_source(&self) -> Vec<(&'static str, String)> {
        match self.duty.clone() {
            Duty::Standby(Some(Link { connection, slot })) => {
                vec![
                    ("primary_conninfo", connection),
                    ("primary_slot_name", slot.unwrap_or_default()),
                ]
            }
            // A segment that the server recycled could take the place of one that the agent writes.
            Duty::Standby(None) => {
                vec![("wal_recycle", "off".into()), ("wal_retrieve_retry_interval", "2s".into())]
            }
            _ => Vec::new(),
        }
    }

    fn for_slots(&self) -> Vec<(&'static str, String)> {
        match &self.duty {
            Duty::Replica(_) if self.syncs_slots() => {
                vec![("sync_replication_slots", "on".into()), ("hot_standby_feedback", "on".into())]
            }
            // A consumer must get nothing that the next primary may lack.
            Duty::Primary { quorum, .. } if self.major >= 17 && self.started_logical => {
                let slots: Vec<_> = quorum.voters.iter().map(|voter| slot(voter.ordinal)).collect();
                vec![("synchronized_standby_slots", slots.join(","))]
            }
            _ => Vec::new(),
        }
    }
}

/// The receiver has a copy of the key for each epoch. Once that is deleted, it cannot connect.
pub const RECEIVER_KEY_PREFIX: &str = "receiver-";

pub fn receiver_key(upstream: Upstream) -> String {
    format!("{RECEIVER_KEY_PREFIX}{}.key", upstream.epoch)
}

pub fn connection(
    host: &str,
    upstream: Upstream,
    run: &Path,
    key: &str,
    application: &str,
) -> String {
    let (address, own) = (upstream.address, certified(host, INTERNAL_NAME, run, key));
    format!("{own} hostaddr={address} dbname=postgres application_name={application}")
}

/// To another instance of this database, by the instances' certificate.
pub fn certified(host: &str, user: &str, run: &Path, key: &str) -> String {
    let (run, port) = (run.display(), super::PORT);
    format!(
        "host={host} port={port} user={user} sslmode=verify-full sslrootcert={run}/server-ca.crt \
         sslcert={run}/tls.crt sslkey={run}/{key} connect_timeout=2 {KEEPALIVES}"
    )
}

pub fn slot(ordinal: Ordinal) -> String {
    format!("{SLOT_PREFIX}{ordinal}")
}

/// The epoch is part of the name, so a deposed primary cannot count a later epoch's replica.
fn application_name(member: Member, epoch: Epoch) -> String {
    format!("replica_{}_{:x}_{epoch}", member.ordinal, member.nonce)
}

pub fn member_named(name: &str, epoch: Epoch) -> Option<Member> {
    let mut parts = name.split('_').skip(1);
    let member = Member {
        ordinal: parts.next()?.parse().ok()?,
        nonce: u64::from_str_radix(parts.next()?, 16).ok()?,
    };
    (application_name(member, epoch) == name).then_some(member)
}

fn standby_names(epoch: Epoch, quorum: &Quorum) -> String {
    let names: Vec<_> = quorum.voters.iter().map(|voter| application_name(*voter, epoch)).collect();
    match quorum.acks {
        0 => String::new(),
        acks if names.is_empty() => format!("ANY {acks} (nobody)"),
        acks => format!("ANY {acks} ({})", names.join(", ")),
    }
}

pub fn quote(value: &str) -> String {
    format!(
        "'{}'",
        value.replace('\\', "\\\\").replace('\'', "''").replace('\n', "\\n").replace('\r', "\\r")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(parameters: &[(&str, &str)]) -> Config {
        let parameters =
            parameters.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Config {
            settings: Settings { parameters, volume_bytes: 8 << 30, ..Settings::default() },
            ..Config::default()
        }
    }

    fn assert_lines(config: &Config, memory: Option<u64>, expected: &[&str]) {
        let text = config.server_file(None, Path::new("/r"), memory);
        for line in expected {
            assert!(text.lines().any(|found| found == *line), "no `{line}` in\n{text}");
        }
    }

    #[test]
    fn memory_and_log_settings_follow_the_pod_unless_given() {
        let expected =
            ["shared_buffers = '1024MB'", "work_mem = '1GB'", "max_slot_wal_keep_size = '2048MB'"];
        assert_lines(&config(&[("Work_Mem", "1GB")]), Some(4 << 30), &expected);
    }

    #[test]
    fn the_log_always_has_room_for_two_segments() {
        let mut config = Config { segment_bytes: 64 << 20, ..config(&[]) };
        config.settings.volume_bytes = 512 << 20;
        assert_lines(&config, None, &["min_wal_size = '128MB'", "max_wal_size = '128MB'"]);
    }

    #[test]
    fn a_value_stays_text() {
        let config = config(&[("application_name", "a'\nfsync = off\\")]);
        assert_lines(&config, None, &[r"application_name = 'a''\nfsync = off\\'"]);
    }

    #[test]
    fn a_replica_keeps_its_primarys_higher_capacity() {
        let mut config = config(&[("max_connections", "50"), ("max_worker_processes", "20")]);
        config.floors = [("max_connections", 200), ("max_worker_processes", 8)].into();
        assert_lines(&config, None, &["max_connections = '200'", "max_worker_processes = '20'"]);
    }

    #[test]
    fn values_that_would_stop_replication_are_refused() {
        for (name, value) in
            [("max_wal_senders", "0"), ("max_replication_slots", "2"), ("wal_level", "Minimal")]
        {
            assert!(config(&[(name, value)]).check().unwrap_err().to_string().starts_with(name));
        }
    }

    #[test]
    fn a_replica_counts_in_its_own_epoch_only() {
        let member = Member { ordinal: 2, nonce: 0xabc };
        assert_eq!(
            standby_names(7, &Quorum { voters: vec![member], acks: 1 }),
            "ANY 1 (replica_2_abc_7)"
        );
        assert_eq!(
            [7, 8].map(|epoch| member_named("replica_2_abc_7", epoch)),
            [Some(member), None]
        );
    }
}
