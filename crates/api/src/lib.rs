//! Holdfast's resource types, their defaults and validation, and the formats that its processes
//! exchange through the API server. Nothing here does I/O.

pub mod backup;
pub mod condition;
pub mod csi;
pub mod database;
pub mod names;
pub mod protocol;
pub mod quantity;
pub mod reason;
pub mod scalar;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use sha2::{Digest, Sha256};

pub use backup::Backup;
pub use backup::repository::Repository;
pub use backup::restore::Restore;
pub use backup::schedule::BackupSchedule;
pub use csi::controller::SnapshotController;
pub use database::etcd::Etcd;
pub use database::mysql::MySQL;
pub use database::postgres::Postgres;

pub const GROUP: &str = "holdfast.dev";
pub const API_VERSION: &str = "holdfast.dev/v1";

pub fn crds() -> Vec<CustomResourceDefinition> {
    let databases = database::Kind::ALL.map(|kind| {
        let mut crd = match kind {
            database::Kind::Postgres => Postgres::crd(),
            database::Kind::MySQL => MySQL::crd(),
            database::Kind::Etcd => Etcd::crd(),
        };
        crd.spec.versions[0].additional_printer_columns =
            Some(database::columns(kind.primary_title()));
        crd
    });
    let others = [
        Repository::crd(),
        Backup::crd(),
        BackupSchedule::crd(),
        Restore::crd(),
        SnapshotController::crd(),
    ];
    databases.into_iter().chain(others).collect()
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
