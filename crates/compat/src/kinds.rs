//! The older operators' kinds, and definitions that accept them.

use std::fmt;
use std::str::FromStr;

use kube::core::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

/// The kinds of one older operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Etcd,
    Zalando,
    Grtl,
    OpenShift,
}

impl Family {
    pub const ALL: [Family; 4] = [Family::Etcd, Family::Zalando, Family::Grtl, Family::OpenShift];

    fn group_and_version(self) -> (&'static str, &'static str) {
        match self {
            Family::Etcd => ("etcd.database.coreos.com", "v1beta2"),
            Family::Zalando => ("acid.zalan.do", "v1"),
            Family::Grtl => ("cr.mysqloperator.grtl.github.com", "v1"),
            Family::OpenShift => ("operator.openshift.io", "v1"),
        }
    }

    pub fn group(self) -> &'static str {
        self.group_and_version().0
    }

    pub fn kinds(self) -> impl Iterator<Item = OlderKind> {
        OlderKind::ALL.into_iter().filter(move |kind| kind.family() == self)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Family::Etcd => "coreos",
            Family::Zalando => "zalando",
            Family::Grtl => "grtl",
            Family::OpenShift => "openshift",
        })
    }
}

impl FromStr for Family {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_it = |family: &Family| family.to_string().eq_ignore_ascii_case(text.trim());
        let names = Family::ALL.map(|family| family.to_string()).join(", ");
        Family::ALL.into_iter().find(is_it).ok_or(format!("choose among {names}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OlderKind {
    EtcdCluster,
    EtcdBackup,
    EtcdRestore,
    Postgresql,
    PostgresTeam,
    MySQLCluster,
    MySQLBackupSchedule,
    MySQLBackupInstance,
    CSISnapshotController,
}

use OlderKind::*;

impl OlderKind {
    pub const ALL: [OlderKind; 9] = [
        EtcdCluster,
        EtcdBackup,
        EtcdRestore,
        Postgresql,
        PostgresTeam,
        MySQLCluster,
        MySQLBackupSchedule,
        MySQLBackupInstance,
        CSISnapshotController,
    ];

    pub fn name(self) -> &'static str {
        match self {
            EtcdCluster => "EtcdCluster",
            EtcdBackup => "EtcdBackup",
            EtcdRestore => "EtcdRestore",
            Postgresql => "postgresql",
            PostgresTeam => "PostgresTeam",
            MySQLCluster => "MySQLCluster",
            MySQLBackupSchedule => "MySQLBackupSchedule",
            MySQLBackupInstance => "MySQLBackupInstance",
            CSISnapshotController => "CSISnapshotController",
        }
    }

    pub fn family(self) -> Family {
        match self {
            EtcdCluster | EtcdBackup | EtcdRestore => Family::Etcd,
            Postgresql | PostgresTeam => Family::Zalando,
            MySQLCluster | MySQLBackupSchedule | MySQLBackupInstance => Family::Grtl,
            CSISnapshotController => Family::OpenShift,
        }
    }

    pub fn resource(self) -> ApiResource {
        let (group, version) = self.family().group_and_version();
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, self.name()))
    }

    pub fn of(manifest: &Value) -> Option<Self> {
        let kind = Self::ALL.into_iter().find(|kind| manifest["kind"] == kind.name())?;
        (manifest["apiVersion"] == kind.resource().api_version).then_some(kind)
    }

    /// What to tell of a manifest that is none of these kinds, though it seems meant to be.
    pub fn near_miss(manifest: &Value) -> Option<String> {
        let group = manifest["apiVersion"].as_str()?.split('/').next()?;
        let family = match group {
            _ if group.ends_with(".grtl.github.com") => Family::Grtl,
            _ => [Family::Etcd, Family::Zalando].into_iter().find(|one| one.group() == group)?,
        };
        let (kinds, (group, version)) =
            (Vec::from_iter(family.kinds().map(OlderKind::name)), family.group_and_version());
        Some(format!(
            "Holdfast takes only {} of {group}/{version}: correct or remove it",
            kinds.join(", ")
        ))
    }

    /// Its translation reads the manifests of these kinds.
    pub fn related(self) -> &'static [OlderKind] {
        match self {
            EtcdCluster => &[EtcdBackup],
            EtcdRestore => &[EtcdCluster],
            Postgresql => &[PostgresTeam],
            MySQLCluster => &[MySQLBackupSchedule],
            MySQLBackupSchedule => &[MySQLCluster],
            MySQLBackupInstance => &[MySQLCluster, MySQLBackupSchedule],
            EtcdBackup | PostgresTeam | CSISnapshotController => &[],
        }
    }

    /// The native kinds that it can become. Its status follows the first.
    pub fn translated(self) -> &'static [&'static str] {
        match self {
            EtcdCluster => &["Etcd", "BackupSchedule"],
            Postgresql => &["Postgres", "BackupSchedule"],
            MySQLCluster => &["MySQL", "BackupSchedule"],
            EtcdRestore => &["Restore", "Repository"],
            MySQLBackupSchedule => &["Repository"],
            MySQLBackupInstance => &["Backup"],
            CSISnapshotController => &["SnapshotController"],
            EtcdBackup | PostgresTeam => &[],
        }
    }

    pub fn is_database(self) -> bool {
        matches!(self, EtcdCluster | Postgresql | MySQLCluster)
    }

    pub fn crd_name(self) -> String {
        let ApiResource { plural, group, .. } = self.resource();
        format!("{plural}.{group}")
    }

    /// It takes any field, since the translation says more of a wrong one than a schema could.
    pub fn crd(self) -> Value {
        let (short_names, state): (&[&str], _) = match self {
            // Its own short name, etcd, would hide the kind Etcd.
            EtcdCluster => (&[], Some(".status.phase")),
            EtcdBackup | EtcdRestore => (&[], Some(".status.succeeded")),
            Postgresql => (&["pg"], Some(".status.PostgresClusterStatus")),
            PostgresTeam => (&["pgteam"], None),
            MySQLCluster => {
                (&["mc", "mcs"], Some(".status.conditions[?(@.type==\"Healthy\")].reason"))
            }
            MySQLBackupInstance => (&["mbi", "mbis"], Some(".status.phase")),
            MySQLBackupSchedule | CSISnapshotController => (&[], None),
        };
        let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
        let mut columns = Vec::from_iter(state.map(|path| column("Status", "string", path)));
        columns.extend([
            column("Served", "string", ".status.conditions[?(@.type==\"Served\")].reason"),
            column("Age", "date", ".metadata.creationTimestamp"),
        ]);
        let ApiResource { group, version, kind, plural, .. } = self.resource();
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": self.crd_name()},
            "spec": {
                "group": group,
                "names": {"kind": kind, "plural": plural, "shortNames": short_names},
                "scope": if self == CSISnapshotController { "Cluster" } else { "Namespaced" },
                "versions": [{
                    "name": version,
                    "served": true,
                    "storage": true,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                }],
            },
        })
    }
}
