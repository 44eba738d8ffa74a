//! The kind MySQL.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::access::SecretKey;
use crate::database::access::mysql::AccessSpec;
use crate::database::replication::ReplicationSpec;
use crate::database::{DatabaseSpec, DatabaseStatus, Reserved};

/// The login that `rootPasswordSecret` asks for.
pub const ROOT: &str = "root";

/// The database to run.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "MySQL",
    plural = "mysqls",
    category = "holdfast",
    namespaced,
    status = "DatabaseStatus",
    doc = "A MySQL database: one primary and its semi-synchronous replicas.",
    validation = Rule::new(crate::database::NAME_RULE).message(crate::database::NAME_MEND)
)]
#[schemars(extend("x-kubernetes-validations" = [
    crate::database::replication::strict_rule(),
    crate::database::replication::file_rule(),
    {
        "rule": "!string(self.version).matches('^([0-7]|8[.][0-3])([.-]|$)')",
        "fieldPath": ".version",
        "message": "Holdfast runs MySQL 8.4 and later: choose a newer version",
    },
    {
        "rule": "string(self.version).find('^[0-9]+') == string(oldSelf.version).find('^[0-9]+') && \
                 (string(self.version).find('^[0-9]+[.][0-9]+') == string(oldSelf.version).find('^[0-9]+[.][0-9]+') \
                 || !string(self.version).matches('^[0-9]+[.]') || !string(oldSelf.version).matches('^[0-9]+[.]'))",
        "fieldPath": ".version",
        "message": "only the third number of the version can change: take a Backup with method Logical, and restore it into a new database",
    },
    {
        "rule": "!isQuantity(string(self.storage.size)) || !quantity(string(self.storage.size)).isLessThan(quantity('1G'))",
        "fieldPath": ".storage.size",
        "message": "MySQL needs room for its logs, and for a second copy during a backup: set at least 1G",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct MySQLSpec {
    #[serde(flatten)]
    pub database: DatabaseSpec,
    #[serde(flatten)]
    pub replication: ReplicationSpec,
    #[serde(flatten)]
    pub access: AccessSpec,
    /// Lets root sign in with this password. It may do all but steer replication and the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_password_secret: Option<SecretKey>,
}

pub const TABLE_PRIVILEGES: [&str; 12] = [
    "ALTER",
    "CREATE",
    "CREATE VIEW",
    "DELETE",
    "DROP",
    "INDEX",
    "INSERT",
    "REFERENCES",
    "SELECT",
    "SHOW VIEW",
    "TRIGGER",
    "UPDATE",
];
/// Those that a database has beside a table's, and those that only the whole server has.
pub const DATABASE_PRIVILEGES: [&str; 6] = [
    "ALTER ROUTINE",
    "CREATE ROUTINE",
    "CREATE TEMPORARY TABLES",
    "EVENT",
    "EXECUTE",
    "LOCK TABLES",
];
const SERVER_PRIVILEGES: [&str; 6] = [
    "FLUSH_TABLES",
    "PROCESS",
    "REPLICATION CLIENT",
    "SHOW DATABASES",
    "SHOW_ROUTINE",
    "XA_RECOVER_ADMIN",
];

pub(crate) fn privileges() -> Vec<&'static str> {
    [&["ALL"][..], &TABLE_PRIVILEGES, &DATABASE_PRIVILEGES, &SERVER_PRIVILEGES].concat()
}

/// The server reads an option under its name with any of these in front.
pub(crate) const PREFIXES: [&str; 5] = ["loose", "skip", "disable", "enable", "maximum"];

pub(crate) const RESERVED: &[Reserved] = &[
    Reserved {
        names: &["rpl_semi_sync_*", "semisync_*"],
        why: "decides what a commit waits for: remove it, and set spec.durability",
    },
    Reserved {
        names: &[
            "binlog_checksum",
            "binlog_do_db",
            "binlog_encryption",
            "binlog_error_action",
            "binlog_expire_logs_*",
            "binlog_format",
            "binlog_ignore_db",
            "binlog_order_commits",
            "binlog_row_event_max_size",
            "enforce_gtid_consistency",
            "gtid_*",
            "init_replica",
            "init_slave",
            "innodb_doublewrite",
            "innodb_fast_shutdown",
            "innodb_flush_log_at_trx_commit",
            "innodb_flush_method",
            "innodb_force_recovery",
            "innodb_read_only",
            "log_bin",
            "log_bin_index",
            "log_replica_updates",
            "log_slave_updates",
            "max_binlog_dump_events",
            "relay_log*",
            "replica_exec_mode",
            "replica_preserve_commit_order",
            "replica_skip_errors",
            "replica_start",
            "replicate_*",
            "slave_*",
            "sporadic_binlog_dump_fail",
            "sync_binlog",
            "sync_relay_log",
            "tc_heuristic_recover",
        ],
        why: "could lose acknowledged writes or stall a failover: remove it",
    },
    Reserved {
        names: &[
            "admin_*",
            "basedir",
            "bind_address",
            "chroot",
            "clone*",
            "daemonize",
            "datadir",
            "defaults_*",
            "early_plugin_load",
            "grant_tables",
            "group_replication_*",
            "help",
            "init_file",
            "initialize*",
            "innodb_data_home_dir",
            "innodb_directories",
            "innodb_doublewrite_dir",
            "innodb_log_group_home_dir",
            "innodb_undo_directory",
            "keyring_*",
            "log_error",
            "log_error_services",
            "mysqlx*",
            "name_resolve",
            "networking",
            "no_defaults",
            "offline_mode",
            "partial_revokes",
            "persisted_globals_load",
            "pid_file",
            "plugin_dir",
            "plugin_load",
            "port",
            "print_defaults",
            "read_only",
            "server_id*",
            "socket",
            "ssl_ca",
            "ssl_cert",
            "ssl_key",
            "super_read_only",
            "upgrade",
            "user",
            "validate_config",
            "version",
        ],
        why: crate::database::SET_BY_HOLDFAST,
    },
];
