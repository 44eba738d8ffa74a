//! What every kind of database has in its spec.

pub mod access;
pub mod alias;
mod checked;
pub mod etcd;
mod kind;
pub mod maintenance;
pub mod mysql;
mod parameters;
pub mod pod_template;
pub mod pooler;
pub mod postgres;
pub mod replication;
pub mod service;
pub mod standby;
mod status;
pub mod tls;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::archive::Archiving;
use crate::backup::restore::FirstData;
use crate::database::alias::{Alias, RoleLabels};
use crate::database::maintenance::MaintenanceWindow;
use crate::database::pod_template::PodTemplate;
use crate::database::service::Exposure;
use crate::scalar::{Scalar, Size, Version};
pub use checked::{CheckedSpec, ClientTls};
pub use kind::{Kind, is_of_series};
pub use parameters::Reserved;
pub(crate) use parameters::SET_BY_HOLDFAST;
pub(crate) use status::columns;
pub use status::{DatabaseStatus, InstanceStatus, Origin, OriginKind, Progress};

pub(crate) const NAME_RULE: &str =
    "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')";
pub(crate) const NAME_MEND: &str = "metadata.name must start with a letter and have at most 50 lower-case letters, digits and dashes";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseSpec {
    /// A tag of the official image, such as "17" or "17.6", for MySQL "8.4", or for etcd "3.5.16".
    /// It is resolved to one build, once.
    pub version: Version,
    /// An image to run in place of the official one, with the same layout and major version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// How many servers to run, each on a volume of its own: 1 to 9, or for etcd 1, 3, 5 or 7.
    #[serde(default = "default_instances")]
    #[schemars(range(min = 1, max = 9))]
    pub instances: u8,
    /// Each instance's volume.
    pub storage: GrowingStorage,
    /// Requests and limits of each instance. The server's memory settings follow them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Settings of the server, as strings, numbers or booleans.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, Scalar>,
    /// Merged into the pods: scheduling, sidecars, volumes, environment and labels. A change replaces them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
    /// The Service NAME-rw, or etcd's NAME-client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<Exposure>,
    /// More Services, under names of your choice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub aliases: Vec<Alias>,
    /// Labels that follow a pod's role, with no restart. The pods have none of them while another holds the name of an alias.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role_labels: Option<RoleLabels>,
    /// Takes a base backup at once, and archives the log continuously.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<Archiving>,
    /// Where the first data comes from. It is read only while there is no data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<FirstData>,
    /// A change that restarts a working instance waits for one of these. Default: it does not wait.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 14))]
    pub maintenance_windows: Vec<MaintenanceWindow>,
    /// The operator changes nothing but the status. The database runs, fails over and archives.
    #[serde(default)]
    pub paused: bool,
    /// Stops every instance, and keeps the volumes.
    #[serde(default)]
    pub hibernated: bool,
    /// What deleting this resource does to its volumes and Secrets: Retain keeps them, and
    /// applying the resource again adopts them. Delete removes them. Backups are always kept.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

/// A database of any kind, with the fields that all kinds have.
#[derive(Clone, Debug, Deserialize)]
pub struct AnyDatabase {
    pub metadata: ObjectMeta,
    pub spec: DatabaseSpec,
    #[serde(default)]
    pub status: DatabaseStatus,
}

impl AnyDatabase {
    /// Why no work can be done on it for now, to follow its name in a sentence.
    pub fn suspension(&self) -> Option<&'static str> {
        let states = [(self.spec.paused, "is paused"), (self.spec.hibernated, "is hibernated")];
        states.into_iter().find(|(holds, _)| *holds).map(|(_, state)| state)
    }
}

impl DatabaseSpec {
    /// The name of the Repository that its log goes to.
    pub fn archive(&self) -> Option<&str> {
        self.backup.as_ref().map(|backup| &*backup.repository)
    }
}

fn default_instances() -> u8 {
    3
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// The size, such as 10Gi. It can grow where the storage class allows that.
    pub size: Size,
    /// The storage class. Default: the cluster's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class_name: Option<String>,
}

impl Storage {
    /// The same, with the size that it has come to.
    pub fn sized(&self, bytes: u64) -> Storage {
        let text = match bytes.is_multiple_of(1 << 20) {
            _ if self.size.bytes().is_ok_and(|own| own == bytes) => return self.clone(),
            true => format!("{}Mi", bytes >> 20),
            false => bytes.to_string(),
        };
        Storage { size: Size(Scalar::Text(text)), ..self.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.growTo) || !isQuantity(string(self.growTo)) || !isQuantity(string(self.size)) \
             || !quantity(string(self.growTo)).isLessThan(quantity(string(self.size)))",
    "fieldPath": ".growTo",
    "message": "must be at least the size: raise or remove it",
}]))]
pub struct GrowingStorage {
    #[serde(flatten)]
    pub volume: Storage,
    /// The volumes grow by themselves up to this size, by half each time one is 80% full. They then never shrink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grow_to: Option<Size>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the scheduler reserves, such as {cpu: 1, memory: 2Gi}.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Scalar>,
    /// The most that each pod may use.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Scalar>,
}

impl Resources {
    /// The memory that the server should plan for: the limit, or else the request.
    pub fn memory(&self) -> Option<&Scalar> {
        self.limits.get("memory").or(self.requests.get("memory"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}
