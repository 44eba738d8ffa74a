//! The kind Repository: a place for backups.

use std::collections::BTreeSet;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::cloud::{Azure, Cloud, Gcs, Oss, S3};
use crate::condition::Condition;
use crate::database::GrowingStorage;
use crate::names;
use crate::scalar::ObjectName;

/// Where the backups are stored.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    "rule": "[has(self.volume), has(self.s3), has(self.gcs), has(self.azure), has(self.oss)].filter(set, set).size() == 1",
    "message": "name one store: set volume, s3, gcs, azure or oss",
}]))]
#[serde(rename_all = "camelCase")]
pub struct RepositorySpec {
    /// A volume in this namespace, served by a small pod. Deleting the namespace destroys it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<GrowingStorage>,
    /// A bucket of Amazon S3, or of a store with the same API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3>,
    /// A bucket of Google Cloud Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gcs: Option<Gcs>,
    /// A container of Azure Blob Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure: Option<Azure>,
    /// A bucket of Alibaba Cloud's Object Storage Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oss: Option<Oss>,
    /// Encrypts what is stored, with age. Keep a copy of the key outside the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Restore from it, and never write to it or delete from it.
    #[serde(default)]
    pub read_only: bool,
}

impl RepositorySpec {
    /// The store, unless it is a volume.
    pub fn cloud(&self) -> Option<Cloud<'_>> {
        let (s3, gcs) = (self.s3.as_ref().map(Cloud::S3), self.gcs.as_ref().map(Cloud::Gcs));
        s3.or(gcs).or(self.azure.as_ref().map(Cloud::Azure)).or(self.oss.as_ref().map(Cloud::Oss))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Encryption {
    /// A Secret whose key `identity` is a file as age-keygen writes it. Of several identities,
    /// the first encrypts and all decrypt.
    #[schemars(with = "ObjectName")]
    pub secret: String,
}

/// Whether the store works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RepositoryStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: with the current settings it was listed and, unless it is read-only, a test object
    /// was written, read back and deleted. With workload identity, only a database can try it.
    /// DiskPressure, for a volume: it is 80% full.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How full a volume is, roughly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub room: Option<Room>,
    /// For the operator's own use: a fingerprint of the settings and Secrets that were last tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Room {
    /// The size of its file system.
    pub capacity_bytes: u64,
    /// How much of that is in use.
    pub used_bytes: u64,
}

impl Room {
    /// Where a volume's server tells it.
    pub const PATH: &str = "/v1/room";
}

/// A Repository, as the agents are told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub name: String,
    pub spec: RepositorySpec,
}

impl Location {
    /// The Secret that lets its holder into the store. With workload identity there is none.
    pub fn credentials_secret(&self) -> Option<String> {
        match self.spec.cloud() {
            Some(cloud) => cloud.access().credentials.secret.clone(),
            None => Some(names::repository_server(&self.name)),
        }
    }

    pub fn authority_secret(&self) -> Option<String> {
        Some(self.spec.cloud()?.access().ca.as_ref()?.secret.clone())
    }

    pub fn encryption_secret(&self) -> Option<String> {
        self.spec.encryption.as_ref().map(|encryption| encryption.secret.clone())
    }

    pub fn secrets(&self) -> BTreeSet<String> {
        let named = [self.credentials_secret(), self.authority_secret(), self.encryption_secret()];
        named.into_iter().flatten().collect()
    }
}
