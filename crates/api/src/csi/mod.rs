//! Kubernetes' volume snapshot API, which Holdfast uses and can install.
//!
//! The upstream controller and the drivers' sidecars run on these schemas, so every field and rule
//! is as in release 8.6 of the external snapshotter. Only the words are Holdfast's.

pub mod controller;

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::core::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::scalar::Scalar;

pub const GROUP: &str = "snapshot.storage.k8s.io";
pub const VERSION: &str = "v1";
pub const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";

const QUANTITY: &str = r"^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$";

pub fn snapshots() -> ApiResource {
    resource("VolumeSnapshot")
}

pub fn contents() -> ApiResource {
    resource("VolumeSnapshotContent")
}

pub fn classes() -> ApiResource {
    resource("VolumeSnapshotClass")
}

impl kube::Resource for VolumeSnapshot {
    type DynamicType = ();
    type Scope = kube::core::NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "VolumeSnapshot".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        VERSION.into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "volumesnapshots".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, kind))
}

fn immutable() -> Value {
    json!([{"rule": "self == oldSelf", "message": "cannot change"}])
}

fn stays_set(field: &str) -> Value {
    json!({"rule": format!("!has(oldSelf.{field}) || has(self.{field})"), "message": format!("{field} cannot be removed")})
}

fn either(one: &str, other: &str) -> Value {
    json!({
        "rule": format!("(has(self.{one}) && !has(self.{other})) || (!has(self.{one}) && has(self.{other}))"),
        "message": format!("set either {one} or {other}"),
    })
}

/// Asks for a snapshot of a claim's volume, or stands for one that exists.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct VolumeSnapshot {
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// What it is a snapshot of.
    pub spec: SnapshotSpec,
    /// How far it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<SnapshotStatus>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSpec {
    /// The claim to take it of, or the content that holds it already.
    pub source: SnapshotSource,
    /// Its VolumeSnapshotClass. Default: the default class of the volume's driver.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "size(self) > 0", "message": "name a class, or leave this out"}]))]
    pub volume_snapshot_class_name: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    stays_set("persistentVolumeClaimName"),
    stays_set("volumeSnapshotContentName"),
    either("volumeSnapshotContentName", "persistentVolumeClaimName"),
]))]
pub struct SnapshotSource {
    /// A claim in this namespace.
    #[schemars(extend("x-kubernetes-validations" = immutable()))]
    pub persistent_volume_claim_name: Option<String>,
    /// A VolumeSnapshotContent.
    #[schemars(extend("x-kubernetes-validations" = immutable()))]
    pub volume_snapshot_content_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// The VolumeSnapshotContent that holds it.
    pub bound_volume_snapshot_content_name: Option<String>,
    /// The moment that it shows, once the storage has cut it.
    pub creation_time: Option<Time>,
    /// The last error. The controller keeps trying, and removes this when it succeeds.
    pub error: Option<SnapshotError>,
    /// Whether a volume can be made from it.
    pub ready_to_use: Option<bool>,
    /// The least size of such a volume.
    #[schemars(with = "Option<String>", extend("pattern" = QUANTITY, "x-kubernetes-int-or-string" = true))]
    pub restore_size: Option<Scalar>,
    /// The VolumeGroupSnapshot that it is part of.
    pub volume_group_snapshot_name: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct SnapshotError {
    /// What went wrong.
    pub message: Option<String>,
    /// When it did.
    pub time: Option<Time>,
}

/// A snapshot in the storage system.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct VolumeSnapshotContent {
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// Which snapshot it is, and whose.
    pub spec: ContentSpec,
    /// What the driver says of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<ContentStatus>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [stays_set("sourceVolumeMode")]))]
pub struct ContentSpec {
    /// Whether it is deleted with its VolumeSnapshot.
    pub deletion_policy: Fate,
    /// The CSI driver that holds it.
    pub driver: String,
    /// The volume to take it of, or the snapshot that exists already.
    pub source: ContentSource,
    /// Filesystem or Block.
    #[schemars(extend("x-kubernetes-validations" = immutable()))]
    pub source_volume_mode: Option<String>,
    /// The class that it was taken with.
    pub volume_snapshot_class_name: Option<String>,
    /// The VolumeSnapshot that it is bound to.
    pub volume_snapshot_ref: Reference,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Fate {
    Delete,
    Retain,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    stays_set("volumeHandle"),
    stays_set("snapshotHandle"),
    either("volumeHandle", "snapshotHandle"),
]))]
pub struct ContentSource {
    /// The driver's ID of a snapshot.
    #[schemars(extend("x-kubernetes-validations" = immutable()))]
    pub snapshot_handle: Option<String>,
    /// The driver's ID of a volume.
    #[schemars(extend("x-kubernetes-validations" = immutable()))]
    pub volume_handle: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic", "x-kubernetes-validations" = [
    {"rule": "has(self.name) && has(self.__namespace__)", "message": "set name and namespace"},
]))]
pub struct Reference {
    /// The object's API group and version.
    pub api_version: Option<String>,
    /// A part of the object.
    pub field_path: Option<String>,
    /// The object's kind.
    pub kind: Option<String>,
    /// The object's name.
    pub name: Option<String>,
    /// The object's namespace.
    pub namespace: Option<String>,
    /// The version of the object that is meant.
    pub resource_version: Option<String>,
    /// The object's UID.
    pub uid: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ContentStatus {
    /// The moment that it shows, in nanoseconds since 1970.
    pub creation_time: Option<i64>,
    /// The last error.
    pub error: Option<SnapshotError>,
    /// Whether a volume can be made from it.
    pub ready_to_use: Option<bool>,
    /// The least size of such a volume, in bytes.
    #[schemars(range(min = 0))]
    pub restore_size: Option<i64>,
    /// The driver's ID of it.
    pub snapshot_handle: Option<String>,
    /// The driver's ID of the group of snapshots that it is part of.
    pub volume_group_snapshot_handle: Option<String>,
}

/// How one driver takes snapshots.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSnapshotClass {
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// Whether a snapshot in the storage system is deleted with its VolumeSnapshot.
    pub deletion_policy: Fate,
    /// The CSI driver.
    pub driver: String,
    /// Settings that only the driver reads.
    pub parameters: Option<BTreeMap<String, String>>,
}

impl SnapshotStatus {
    pub fn is_ready(&self) -> bool {
        self.ready_to_use == Some(true)
    }

    /// Later writes to the volume are no part of it.
    pub fn is_cut(&self) -> bool {
        self.creation_time.is_some() || self.is_ready()
    }
}

pub fn crds() -> [Value; 3] {
    const AGE: (&str, &str, &str) = ("Age", "date", ".metadata.creationTimestamp");
    const READY: (&str, &str, &str) = ("ReadyToUse", "boolean", ".status.readyToUse");
    let of_snapshots = [
        READY,
        ("SourcePVC", "string", ".spec.source.persistentVolumeClaimName"),
        ("SourceSnapshotContent", "string", ".spec.source.volumeSnapshotContentName"),
        ("RestoreSize", "string", ".status.restoreSize"),
        ("SnapshotClass", "string", ".spec.volumeSnapshotClassName"),
        ("SnapshotContent", "string", ".status.boundVolumeSnapshotContentName"),
        ("CreationTime", "date", ".status.creationTime"),
        AGE,
    ];
    let of_contents = [
        READY,
        ("RestoreSize", "integer", ".status.restoreSize"),
        ("DeletionPolicy", "string", ".spec.deletionPolicy"),
        ("Driver", "string", ".spec.driver"),
        ("VolumeSnapshotClass", "string", ".spec.volumeSnapshotClassName"),
        ("VolumeSnapshot", "string", ".spec.volumeSnapshotRef.name"),
        ("VolumeSnapshotNamespace", "string", ".spec.volumeSnapshotRef.namespace"),
        AGE,
    ];
    let of_classes =
        [("Driver", "string", ".driver"), ("DeletionPolicy", "string", ".deletionPolicy"), AGE];
    [
        crd::<VolumeSnapshot>(snapshots(), "Namespaced", &["vs"], 814, &of_snapshots),
        crd::<VolumeSnapshotContent>(contents(), "Cluster", &["vsc", "vscs"], 955, &of_contents),
        crd::<VolumeSnapshotClass>(
            classes(),
            "Cluster",
            &["vsclass", "vsclasses"],
            814,
            &of_classes,
        ),
    ]
}

/// The API server takes a CRD of this group only with the `review` that approved it.
fn crd<T: JsonSchema>(
    ApiResource { kind, plural, .. }: ApiResource,
    scope: &str,
    short_names: &[&str],
    review: u16,
    columns: &[(&str, &str, &str)],
) -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    remove_everywhere(&mut schema, &["nullable", "title"]);
    for (name, kind) in [("apiVersion", "string"), ("kind", "string"), ("metadata", "object")] {
        schema["properties"][name] = json!({"type": kind});
    }
    let has_status = schema["properties"].get("status").is_some();
    let columns = columns
        .iter()
        .map(|(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path}));
    let approval = format!("https://github.com/kubernetes-csi/external-snapshotter/pull/{review}");
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}"), "annotations": {"api-approved.kubernetes.io": approval}},
        "spec": {
            "group": GROUP,
            "names": {"kind": kind, "listKind": format!("{kind}List"), "plural": plural, "singular": kind.to_lowercase(), "shortNames": short_names},
            "scope": scope,
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": schema},
                "subresources": if has_status { json!({"status": {}}) } else { json!({}) },
                "additionalPrinterColumns": columns.collect::<Vec<_>>(),
            }],
        },
    })
}

/// Removes these keywords from a schema at any depth, and no property of such a name.
fn remove_everywhere(schema: &mut Value, keywords: &[&str]) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| remove_everywhere(item, keywords)),
        Value::Object(fields) => {
            fields.retain(|name, value| value.is_object() || !keywords.contains(&&**name));
            fields.values_mut().for_each(|value| remove_everywhere(value, keywords));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of the [`facts`] in upstream's three files. The other test prints them.
    const UPSTREAM: [&str; 3] = ["1c179b63554291ca", "e0b0c7c29198ee16", "ac738a0cc96534fe"];

    /// All of a CRD but its words, and the version that is not served.
    fn facts(mut crd: Value) -> Value {
        let versions = crd["spec"]["versions"].as_array_mut().unwrap();
        versions.retain(|version| version["served"] == true);
        remove_everywhere(&mut crd, &["description", "message"]);
        let approval = &crd["metadata"]["annotations"]["api-approved.kubernetes.io"];
        let mut facts = json!([crd["metadata"]["name"], approval, crd["spec"]]);
        facts.sort_all_objects();
        facts
    }

    #[test]
    fn the_schemas_have_the_fingerprints_of_upstreams() {
        assert_eq!(crds().map(|crd| crate::fingerprint(facts(crd).to_string())), UPSTREAM);
    }

    #[test]
    #[ignore = "needs upstream's files, as PLURAL.crd.yaml in the folder that UPSTREAM_CRDS names"]
    fn the_schemas_agree_with_upstreams_files() {
        let folder = std::env::var("UPSTREAM_CRDS").unwrap();
        for crd in crds() {
            let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
            let text = std::fs::read_to_string(format!("{folder}/{plural}.crd.yaml")).unwrap();
            let upstream = facts(serde_saphyr::from_str(&text).unwrap());
            println!("{plural}: {}", crate::fingerprint(upstream.to_string()));
            assert_eq!(facts(crd), upstream);
        }
    }
}
