//! Holdfast's resource types, their defaults and validation, and the formats that its processes
//! exchange through the API server. Nothing here does I/O.

pub mod access;
pub mod alias;
pub mod archive;
pub mod backup;
pub mod cloud;
pub mod condition;
pub mod csi;
pub mod database;
pub mod etcd;
pub mod export;
pub mod hazard;
pub mod instance;
pub mod maintenance;
pub mod mysql;
pub mod names;
pub mod pod_template;
pub mod pooler;
pub mod postgres;
pub mod quantity;
pub mod record;
pub mod replication;
pub mod repository;
pub mod restore;
pub mod retention;
pub mod scalar;
pub mod schedule;
pub mod service;
pub mod snapshot;
pub mod snapshot_controller;
pub mod standby;
pub mod tls;
pub mod upgrade;
pub mod volumes;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use sha2::{Digest, Sha256};

pub use backup::Backup;
pub use etcd::Etcd;
pub use mysql::MySQL;
pub use postgres::Postgres;
pub use repository::Repository;
pub use restore::Restore;
pub use schedule::BackupSchedule;
pub use snapshot_controller::SnapshotController;

pub const GROUP: &str = "holdfast.dev";
pub const API_VERSION: &str = "holdfast.dev/v1";

pub fn crds() -> Vec<CustomResourceDefinition> {
    let with_columns = |mut crd: CustomResourceDefinition, primary| {
        crd.spec.versions[0].additional_printer_columns = Some(database::columns(primary));
        crd
    };
    vec![
        with_columns(Postgres::crd(), "Primary"),
        with_columns(MySQL::crd(), "Primary"),
        with_columns(Etcd::crd(), "Leader"),
        Repository::crd(),
        Backup::crd(),
        BackupSchedule::crd(),
        Restore::crd(),
        SnapshotController::crd(),
    ]
}

/// A short hash that is the same in every build, for telling one content from another.
pub fn fingerprint(content: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(content)[..8])
}

#[cfg(test)]
mod tests {
    /// kube-controller-manager 1.34 crashes, over and over, as it checks an admission policy against one.
    #[test]
    fn no_schema_has_a_boolean_for_its_additional_properties() {
        let text = serde_json::to_string(&super::crds()).unwrap();
        let values = text.split("\"additionalProperties\":").skip(1);
        assert!(values.clone().count() > 0 && values.clone().all(|rest| rest.starts_with('{')));
    }
}
