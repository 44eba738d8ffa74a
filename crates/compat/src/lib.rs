//! The manifests of four older operators as Holdfast's, and Holdfast's status in their shape.
//!
//! `holdfast convert` and the operator use the same translation. Nothing here does I/O.

pub mod documents;
mod draft;
mod etcd;
mod fields;
mod finding;
pub mod grtl;
mod kinds;
mod snapshot;
pub mod status;
mod zalando;

use holdfast_api::backup::export::Export;
use serde_json::Value;

use draft::Draft;
pub use draft::short_name;
use fields::Fields;
use finding::Findings;
pub use finding::{Finding, Weight};
pub use kinds::{Family, OlderKind};

/// On an older manifest: the name of the database that it becomes.
pub const NAME_ANNOTATION: &str = "holdfast.dev/name";
/// On one too: YAML that is merged into the spec of the first resource that it becomes.
pub const SPEC_ANNOTATION: &str = "holdfast.dev/spec";

/// What a translation depends on, beside the manifest.
#[derive(Clone, Copy, Default)]
pub struct Surroundings<'a> {
    /// The operator will act on it, and can do what no native resource does.
    pub is_served: bool,
    /// Those that it may refer to, or that refer to it.
    pub manifests: &'a [Value],
    /// For a database that names none.
    pub default_repository: Option<&'a str>,
    pub has_teams_api: bool,
    pub snapshot_image: Option<&'a str>,
}

#[derive(Debug, Default)]
pub struct Translation {
    /// With a refusal among the findings, there are none.
    pub objects: Vec<Value>,
    pub findings: Vec<Finding>,
    pub task: Option<Task>,
    /// Selects the pods and the claims that the older operator makes for it. With a name of
    /// its own, the database is meant to run beside those, and there is none.
    pub footprint: Option<String>,
}

/// What the operator does for a manifest that it serves, beside keeping its objects.
#[derive(Debug)]
pub enum Task {
    Export {
        repository: Value,
        export: Export,
    },
    /// Creates a MySQLBackupInstance at the times of this cron line.
    Instances {
        cluster: String,
        schedule: String,
    },
}

impl Translation {
    pub fn of_weight(&self, weight: Weight) -> Option<String> {
        let found = self.findings.iter().filter(|finding| finding.weight == weight);
        found.map(Finding::to_string).reduce(|all, one| all + "; " + &one)
    }
}

pub fn translate(kind: OlderKind, manifest: &Value, around: Surroundings) -> Translation {
    let findings = Findings::default();
    let mut draft = Draft::new(kind, manifest, around, &findings);
    let mut top = Fields::new(manifest, &findings);
    ["apiVersion", "kind", "metadata", "status"].into_iter().for_each(|name| top.skip(name));
    let spec = top.within("spec");
    match kind {
        OlderKind::EtcdCluster => etcd::cluster(&mut draft, spec),
        OlderKind::EtcdBackup => etcd::backup(&mut draft, spec),
        OlderKind::EtcdRestore => etcd::restore(&mut draft, spec),
        OlderKind::Postgresql => zalando::cluster(&mut draft, spec),
        OlderKind::PostgresTeam => zalando::team(&draft, spec),
        OlderKind::MySQLCluster => grtl::cluster(&mut draft, spec),
        OlderKind::MySQLBackupSchedule => grtl::schedule(&mut draft, spec),
        OlderKind::MySQLBackupInstance => grtl::instance(&mut draft, spec),
        OlderKind::CSISnapshotController => snapshot::controller(&mut draft, spec),
    }
    drop(top);
    draft.finish()
}
