//! The server's options. They are arguments, so that a value stays text and no file of the image adds to them.

use std::collections::BTreeMap;
use std::path::Path;

use holdfast_api::names::path;

use super::{ADMIN_PORT, PORT, log_files};
use crate::{Home, Settings};

/// By their names with underscores.
pub type Options = BTreeMap<String, String>;

/// The data cannot be opened with other values of these than it was created with.
pub const FORMATIVE: [&str; 3] =
    ["innodb_data_file_path", "innodb_page_size", "lower_case_table_names"];
/// Without the source's values of these, the server may refuse one of its statements.
pub const PERMISSIVE: [&str; 3] =
    ["innodb_strict_mode", "mysql_native_password", "restrict_fk_on_non_standard_key"];
const MIB: u64 = 1 << 20;

/// What a server is started for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Serving,
    /// It has no port and no binary log, and its data is synced or thrown away afterwards.
    Alone,
    /// It has no port, and needs its binary log to settle the commits that a crash cut short.
    Recovering,
}

/// Holdfast's defaults, and the spec's parameters over them.
pub fn tunable(settings: &Settings, memory: Option<u64>) -> Options {
    let share = |whole: u64, part: u64, least: u64, most: u64| {
        ((whole / part / MIB).clamp(least, most) * MIB).to_string()
    };
    let given: Options = settings
        .parameters
        .iter()
        .map(|(name, value)| (name.to_ascii_lowercase().replace('-', "_"), spelled(value)))
        .collect();
    let volume = settings.volume_bytes;
    let mut values = vec![
        ("character_set_server", "utf8mb4".to_owned()),
        // CLONE leaves their tables empty.
        (
            "disabled_storage_engines",
            "MyISAM,MRG_MYISAM,MEMORY,ARCHIVE,BLACKHOLE,CSV,FEDERATED".into(),
        ),
        ("require_secure_transport", "ON".into()),
        // Only a client without TLS needs them.
        (
            "caching_sha2_password_auto_generate_rsa_keys",
            spelled(&given.contains_key("require_secure_transport").to_string()),
        ),
        // Without it only a superuser can create a trigger, though a log of rows is safe with any.
        ("log_bin_trust_function_creators", "ON".into()),
        ("secure_file_priv", "NULL".into()),
        ("innodb_redo_log_capacity", share(volume, 16, 32, 4096)),
        ("innodb_log_buffer_size", (16 * MIB).to_string()),
        ("max_binlog_size", share(volume, 64, 4, 256)),
        // Warnings about certificates, keys and passwords that Holdfast means to be as they are.
        (
            "log_error_suppression_list",
            "MY-010068,MY-010069,MY-010284,MY-010897,MY-011810,MY-013595".into(),
        ),
        // The server's default follows the node's cores, and a few servers would use up its slots for I/O.
        ("innodb_read_io_threads", "4".into()),
        // Its commits share their syncs only as far as there are workers.
        ("replica_parallel_workers", "16".into()),
        ("replica_net_timeout", "10".into()),
        // Replicas that retry through an outage must not lock themselves out.
        ("host_cache_size", "0".into()),
    ];
    if let Some(memory) = memory {
        values.extend([
            ("innodb_buffer_pool_size", buffer_pool(memory).to_string()),
            ("temptable_max_ram", share(memory, 16, 16, 1024)),
            // Queued events take several times their size.
            ("replica_pending_jobs_size_max", share(memory, 64, 4, 128)),
            ("performance_schema", spelled(&(memory >= 1024 * MIB).to_string())),
        ]);
        // So does this one's, and the pool would then be rounded up past its share.
        if buffer_pool(memory) >= 1024 * MIB && !given.contains_key("innodb_buffer_pool_size") {
            values.push(("innodb_buffer_pool_instances", "8".into()));
        }
    }
    values.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(given).collect()
}

/// The server rounds a size up to whole chunks in each instance of the pool, so this rounds it down.
fn buffer_pool(memory: u64) -> u64 {
    let wanted = (memory.saturating_sub(512 * MIB) / 4 * 3).max(memory / 4).max(16 * MIB);
    let step = [1024 * MIB, 128 * MIB].into_iter().find(|step| wanted >= *step).unwrap_or(MIB);
    wanted / step * step
}

/// Not every switch takes YAML's words for it.
fn spelled(value: &str) -> String {
    match value {
        "true" => "ON",
        "false" => "OFF",
        other => other,
    }
    .into()
}

pub fn arguments(options: &Options) -> impl Iterator<Item = String> {
    options.iter().map(|(name, value)| format!("--{name}={value}"))
}

/// Those that keep a server to its own folder and socket. The first must be the first argument.
pub fn confined(data: &Path, socket: &Path) -> Vec<String> {
    let places =
        [("datadir", data), ("socket", socket), ("pid-file", &socket.with_extension("pid"))];
    let switches = [
        "--loose-mysqlx=OFF",
        "--skip-name-resolve",
        "--persisted-globals-load=OFF",
        "--auto-generate-certs=OFF",
        "--loose-sha256-password-auto-generate-rsa-keys=OFF",
    ];
    let places = places.map(|(name, place)| format!("--{name}={}", place.display()));
    ["--no-defaults".to_owned()]
        .into_iter()
        .chain(places)
        .chain(switches.map(str::to_owned))
        .collect()
}

/// For a server that need not survive a crash.
pub const HASTY: [&str; 5] = [
    "--skip-log-bin",
    "--innodb-doublewrite=OFF",
    "--innodb-flush-log-at-trx-commit=0",
    "--performance-schema=OFF",
    "--event-scheduler=OFF",
];

/// A log that is put together from several servers' does not tell which transactions may run at once.
const ONE_WORKER: &str = "--replica-parallel-workers=1";
/// A clone's recipient must have every plugin that its donor has.
pub const PLUGINS: &str = "--plugin-load-add=mysql_clone.so;semisync_source.so;semisync_replica.so";

/// They come after the tunable ones, and so overrule them.
pub fn fixed(home: &Home, purpose: Purpose, server_id: u32) -> Vec<String> {
    let every = [
        "--gtid-mode=ON",
        "--enforce-gtid-consistency=ON",
        "--relay-log=relay",
        "--skip-replica-start",
    ];
    let mut all: Vec<_> =
        every.into_iter().map(str::to_owned).chain([format!("--server-id={server_id}")]).collect();
    if purpose == Purpose::Recovering {
        all.extend(
            ["--skip-networking", "--performance-schema=OFF", "--event-scheduler=OFF"]
                .map(str::to_owned),
        );
        all.push(format!("--log-bin={}", log_files::STEM));
        return all;
    }
    let Some(site) = home.site.as_ref().filter(|_| purpose == Purpose::Serving) else {
        all.extend(HASTY.into_iter().chain(["--skip-networking", ONE_WORKER]).map(str::to_owned));
        return all;
    };
    let serving = [
        PLUGINS,
        // Nobody can uninstall them.
        "--clone=FORCE_PLUS_PERMANENT",
        "--rpl-semi-sync-source=FORCE_PLUS_PERMANENT",
        "--rpl-semi-sync-replica=FORCE_PLUS_PERMANENT",
        // A primary starts it once it is open.
        "--event-scheduler=OFF",
        "--offline-mode=ON",
        "--super-read-only=ON",
        "--sync-binlog=1",
        "--innodb-flush-log-at-trx-commit=1",
        "--binlog-expire-logs-auto-purge=OFF",
        // A replica acknowledges what is in its relay log. The gate syncs that, and it outlives a crash.
        "--sync-relay-log=0",
        "--relay-log-recovery=OFF",
        // The receiver writes each event by itself.
        "--binlog-row-event-max-size=1M",
        "--rpl-semi-sync-source-wait-point=AFTER_SYNC",
        "--rpl-semi-sync-source-wait-no-replica=ON",
        // Milliseconds, and so never.
        "--rpl-semi-sync-source-timeout=1000000000000000000",
    ];
    all.extend(serving.map(str::to_owned));
    all.extend([
        format!("--log-bin={}", log_files::STEM),
        format!("--port={PORT}"),
        format!("--admin-address={}", site.address),
        format!("--admin-port={ADMIN_PORT}"),
    ]);
    // Replicas come in by the admin port, and never see a certificate of the user's.
    all.extend(certificates().map(|(name, file)| format!("--admin-ssl-{name}={file}")));
    let served = [("ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")];
    all.extend(served.map(|(name, file)| format!("--ssl-{name}={}/{file}", path::RUN)));
    all
}

/// The instance's own, by the word that each option for them ends in.
pub fn certificates() -> [(&'static str, String); 3] {
    [("ca", "ca.crt"), ("cert", "tls.crt"), ("key", "tls.key")]
        .map(|(name, file)| (name, format!("{}/{file}", path::RUN)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_pool_follows_the_memory_and_leaves_room_beside_it() {
        let sizes =
            [256, 512, 1024, 2048, 8192, 65536].map(|memory| buffer_pool(memory * MIB) / MIB);
        assert_eq!(sizes, [64, 128, 384, 1024, 5120, 48128]);
    }

    #[test]
    fn a_parameter_overrules_a_default_however_it_is_spelled() {
        let parameters = [("InnoDB-buffer-pool-size", "1G"), ("event_scheduler", "false")];
        let settings = Settings {
            parameters: parameters.map(|(name, value)| (name.into(), value.into())).into(),
            volume_bytes: 0,
            ..Settings::default()
        };
        let options = tunable(&settings, Some(8 << 30));
        assert_eq!(
            [&options["innodb_buffer_pool_size"], &options["event_scheduler"]],
            ["1G", "OFF"]
        );
    }

    #[test]
    fn a_large_pool_has_instances_that_it_fills_exactly() {
        let options = tunable(&Settings::default(), Some(10 << 30));
        let [size, instances] = ["size", "instances"]
            .map(|name| options[&format!("innodb_buffer_pool_{name}")].parse::<u64>().unwrap());
        assert_eq!((size, size % (instances * 128 * MIB)), (7 << 30, 0));
    }
}
