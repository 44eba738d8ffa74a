//! The kind Repository: a place for backups.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::database::{ObjectName, Storage};
use crate::names;

/// Where the backups are stored.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "holdfast.dev",
    version = "v1",
    kind = "Repository",
    plural = "repositories",
    category = "holdfast",
    namespaced,
    status = "RepositoryStatus",
    doc = "A place for backups: a bucket, or a volume in this namespace.",
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message("metadata.name must start with a letter and have at most 40 lower-case letters, digits and dashes"),
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.volume) != has(self.s3)",
    "message": "name one store: set either volume or s3",
}]))]
#[serde(rename_all = "camelCase")]
pub struct RepositorySpec {
    /// A volume in this namespace, served by a small pod. Deleting the namespace destroys it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Storage>,
    /// A bucket of Amazon S3, or of a store with the same API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3>,
    /// Encrypts what is stored, with age. Keep a copy of the key outside the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Restore from it, and never write to it or delete from it.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct S3 {
    /// The bucket's name. It must exist.
    #[schemars(length(max = 255), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[A-Za-z0-9][A-Za-z0-9._-]*$')",
        "message": "must be the bucket's name alone, with no s3:// and no slash: put a path in prefix",
    }]))]
    pub bucket: String,
    /// A folder in the bucket. Default: its top.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub prefix: Option<String>,
    /// The bucket's region. Default: us-east-1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^[A-Za-z0-9_-]+$')",
        "message": "must be a region's name, such as eu-west-1",
    }]))]
    pub region: Option<String>,
    /// The address of a store other than Amazon's. Without a scheme, https is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub endpoint: Option<String>,
    /// Who to sign in as.
    pub credentials: Credentials,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Credentials {
    /// A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[schemars(with = "ObjectName")]
    pub secret: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Encryption {
    /// A Secret whose key `identity` is a file as age-keygen writes it. Of several identities,
    /// the first encrypts and all decrypt.
    #[schemars(with = "ObjectName")]
    pub secret: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RepositoryStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: with the current settings it was listed and, unless it is read-only, a test object
    /// was written, read back and deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// A fingerprint of the settings and Secrets that were last tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked: Option<String>,
}

/// A Repository, as the agents are told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub name: String,
    pub spec: RepositorySpec,
}

impl Location {
    /// The Secret that lets its holder into the store.
    pub fn credentials_secret(&self) -> String {
        match &self.spec.s3 {
            Some(s3) => s3.credentials.secret.clone(),
            None => names::repository_server(&self.name),
        }
    }

    pub fn encryption_secret(&self) -> Option<String> {
        self.spec.encryption.as_ref().map(|encryption| encryption.secret.clone())
    }

    pub fn secrets(&self) -> impl Iterator<Item = String> {
        std::iter::once(self.credentials_secret()).chain(self.encryption_secret())
    }
}
