//! The kind Postgres.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::access::client_auth::HostRule;
use crate::database::access::postgres::AccessSpec;
use crate::database::pooler::Pooler;
use crate::database::replication::ReplicationSpec;
use crate::database::standby::{Remote, StandbySpec};
use crate::database::{DatabaseSpec, DatabaseStatus, Reserved};

/// The database to run.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Postgres",
    plural = "postgreses",
    category = "holdfast",
    namespaced,
    status = "DatabaseStatus",
    doc = "A PostgreSQL database: one primary and its streaming replicas.",
    validation = Rule::new(crate::database::NAME_RULE).message(crate::database::NAME_MEND),
    validation = Rule::new(INITDB_RULE).message("spec.initdb cannot change once there is data: take the change back"),
    validation = Rule::new(DOWNGRADE_RULE).message("the data cannot go back to an earlier major version: restore a backup of that version into a new database"),
    validation = Rule::new(STANDBY_RULE).message("a database that has taken writes cannot become a standby: create another with spec.standby"),
    validation = Rule::new(PROMOTION_RULE).message("the standby has not found its source, so there is nothing to promote: see its status, or delete it")
)]
#[schemars(extend("x-kubernetes-validations" = [
    crate::database::replication::strict_rule(),
    crate::database::replication::file_rule(),
    {
        "rule": "!has(self.readPooler) || self.instances > 1",
        "fieldPath": ".readPooler",
        "message": "it needs a replica: set instances to 2 or more, or remove it",
    },
    {
        "rule": "!string(self.version).matches('^([0-9]|1[0-4])([.-]|$)')",
        "fieldPath": ".version",
        "message": "Holdfast runs PostgreSQL 15 and later: choose a newer version",
    },
    {
        "rule": "has(self.image) || !string(self.version).contains('alpine')",
        "fieldPath": ".version",
        "message": "the Alpine images have another user than Holdfast runs as: choose a Debian tag, such as \"17\"",
    },
    {
        "rule": "[has(self.restore), has(self.clone), has(self.standby)].filter(set, set).size() <= 1",
        "message": "the first data has one source: set only one of restore, clone and standby",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct PostgresSpec {
    #[serde(flatten)]
    pub database: DatabaseSpec,
    #[serde(flatten)]
    pub replication: ReplicationSpec,
    #[serde(flatten)]
    pub access: AccessSpec,
    /// Rules of pg_hba.conf. The first that matches decides, and after them, any user may sign in over TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub pg_hba: Vec<HostRule>,
    /// The encoding and the locale of a database that starts empty. They cannot change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initdb: Option<Initdb>,
    /// Lets the data move to an image that may sort text differently. Its indexes on text are then
    /// unsafe until you rebuild them, as status.notes says.
    #[serde(default)]
    pub allow_collation_change: bool,
    /// PgBouncer in front of the primary, as the Service NAME-pooler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pooler: Option<Pooler>,
    /// PgBouncer in front of the replicas, as the Service NAME-pooler-ro.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_pooler: Option<Pooler>,
    /// Follows another server or an archive, and takes no writes. Removing this promotes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbySpec>,
    /// Starts as a copy of this running server. It is read only while there is no data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clone: Option<Remote>,
}

const DOWNGRADE_RULE: &str = "!has(oldSelf.status) || !has(oldSelf.status.majorVersion) || \
     string(self.spec.version) == string(oldSelf.spec.version) || \
     int(string(self.spec.version).find('^[0-9]+')) >= oldSelf.status.majorVersion";
const PROMOTION_RULE: &str = "!has(oldSelf.spec.standby) || has(self.spec.standby) || has(self.spec.restore) || \
     has(self.spec.clone) || has(oldSelf.status) && (has(oldSelf.status.standby) || has(oldSelf.status.primary))";
const STANDBY_RULE: &str = "!has(self.spec.standby) || has(oldSelf.spec.standby) || \
     !has(oldSelf.status) || !has(oldSelf.status.primary)";

const INITDB_RULE: &str = "!has(oldSelf.status) || !has(oldSelf.status.primary) || \
     (has(self.spec.initdb) ? has(oldSelf.spec.initdb) && self.spec.initdb == oldSelf.spec.initdb : !has(oldSelf.spec.initdb))";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initdb {
    /// The encoding of text. Default: UTF8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<LocaleName>")]
    pub encoding: Option<String>,
    /// A locale that the image has, such as C. Default: the image's own, en_US.utf8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<LocaleName>")]
    pub locale: Option<String>,
    /// Another one for sorting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<LocaleName>")]
    pub collate: Option<String>,
    /// Another one for what is a letter, and its case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<LocaleName>")]
    pub ctype: Option<String>,
    /// Sorts by this ICU locale, such as de-DE, in place of the C library's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<LocaleName>")]
    pub icu_locale: Option<String>,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 100, "pattern" = "^[A-Za-z][-A-Za-z0-9_.@=;]*$"))]
pub struct LocaleName(pub String);

pub(crate) const RESERVED: &[Reserved] = &[
    Reserved {
        names: &["synchronous_commit", "synchronous_standby_names"],
        why: "decides what a commit waits for: remove it, and set spec.durability",
    },
    Reserved {
        names: &[
            "fsync",
            "full_page_writes",
            "wal_log_hints",
            "data_sync_retry",
            "recovery_min_apply_delay",
        ],
        why: "could lose acknowledged writes or stall a failover: remove it",
    },
    Reserved {
        names: &[
            "allow_alter_system",
            "archive_cleanup_command",
            "archive_command",
            "archive_library",
            "archive_mode",
            "config_file",
            "data_directory",
            "external_pid_file",
            "hba_file",
            "hot_standby",
            "ident_file",
            "include",
            "include_dir",
            "include_if_exists",
            "listen_addresses",
            "logging_collector",
            "port",
            "primary_conninfo",
            "primary_slot_name",
            "promote_trigger_file",
            "recovery_end_command",
            "recovery_target",
            "recovery_target_action",
            "recovery_target_inclusive",
            "recovery_target_lsn",
            "recovery_target_name",
            "recovery_target_time",
            "recovery_target_timeline",
            "recovery_target_xid",
            "restart_after_crash",
            "restore_command",
            "ssl",
            "ssl_ca_file",
            "ssl_cert_file",
            "ssl_key_file",
            "sync_replication_slots",
            "synchronized_standby_slots",
            "unix_socket_directories",
            "unix_socket_group",
            "unix_socket_permissions",
        ],
        why: crate::database::SET_BY_HOLDFAST,
    },
];
