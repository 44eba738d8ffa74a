//! What all of the operator's objects share: labels, owners, and how they are kept as wanted.

use std::collections::BTreeMap;

use anyhow::Result;
use holdfast_api::condition::Verdict;
use holdfast_api::database::Storage;
use holdfast_api::names::{annotation, label};
use holdfast_api::{csi, fingerprint};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, ListParams};
use serde_json::{Value, json};

use crate::kube_api::{Namespace, parse, resource};

/// The user of Holdfast's own image.
pub const OWN_USER: i64 = 65532;

pub fn apply_failed(error: &anyhow::Error) -> Verdict {
    Verdict::no("ApplyFailed", format!("{error:#}"))
}

/// The resource on whose behalf objects are made.
pub struct Owner {
    reference: OwnerReference,
    /// Owns what outlives this resource.
    pub heir: Option<OwnerReference>,
    pub labels: BTreeMap<String, String>,
}

impl Owner {
    pub fn new(kind: &str, object: &DynamicObject, name_label: &str) -> Self {
        Self::labelling(object, [(label::KIND, kind.into()), (name_label, object.name_any())])
    }

    /// One whose objects have these labels.
    pub fn labelling<'a>(
        object: &DynamicObject,
        labels: impl IntoIterator<Item = (&'a str, String)>,
    ) -> Self {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Owner { labels, reference: reference_to(object), heir: None }
    }

    pub fn selection(&self) -> ListParams {
        ListParams::default().labels(&self.selector())
    }

    pub fn selector(&self) -> String {
        let terms = self.labels.iter().map(|(name, value)| format!("{name}={value}"));
        Vec::from_iter(terms).join(",")
    }

    pub fn reference(&self) -> OwnerReference {
        self.reference.clone()
    }

    /// An object that is deleted with its owner.
    pub fn object(&self, resource: &ApiResource, name: &str, body: Value) -> DynamicObject {
        let mut object = self.kept_object(resource, name, body);
        object.metadata.owner_references = Some(vec![self.reference.clone()]);
        object
    }

    /// An object that outlives its owner.
    pub fn kept_object(&self, resource: &ApiResource, name: &str, body: Value) -> DynamicObject {
        let mut object = DynamicObject::new(name, resource).data(body);
        object.metadata.labels = Some(self.labels.clone());
        object.metadata.owner_references = self.heir.clone().map(|heir| vec![heir]);
        object
    }

    /// Why a name that this resource needs cannot be used, if so.
    pub fn conflict(&self, live: &DynamicObject) -> Option<String> {
        let (kind, name) = (live.types.as_ref().map_or("", |types| &types.kind), live.name_any());
        if !self.labels.iter().all(|(label, value)| live.labels().get(label) == Some(value)) {
            let holder = live
                .owner_references()
                .first()
                .map(|owner| format!(" (it belongs to the {} {})", owner.kind, owner.name));
            let holder = holder.unwrap_or_default();
            return Some(format!(
                "the {kind} {name} exists and is not this resource's{holder}: delete it, or choose another name"
            ));
        }
        // Adopting it would race with the garbage collector, and could keep half of what was deleted.
        let doomed = live
            .owner_references()
            .iter()
            .any(|owner| self.is_of_my_name(owner) && owner.uid != self.reference.uid);
        doomed.then(|| {
            format!("waiting for the {kind} {name} of a deleted resource of this name to go")
        })
    }

    fn is_of_my_name(&self, owner: &OwnerReference) -> bool {
        (&owner.api_version, &owner.kind, &owner.name)
            == (&self.reference.api_version, &self.reference.kind, &self.reference.name)
    }

    /// Decides whether `live` is deleted with this resource.
    pub async fn set_owns(
        &self,
        namespace: Namespace<'_>,
        live: &DynamicObject,
        owns: bool,
    ) -> Result<()> {
        let mut owners = live.owner_references().to_vec();
        if owners.iter().any(|owner| self.is_of_my_name(owner)) != owns {
            owners.retain(|owner| !self.is_of_my_name(owner));
            owners.extend(owns.then(|| self.reference.clone()));
            namespace.merge(live, json!({"metadata": {"ownerReferences": owners}})).await?;
        }
        Ok(())
    }

    /// A claim that outlives its owner.
    pub fn claim(&self, name: &str, storage: &Storage) -> DynamicObject {
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": storage.class_name,
            "resources": {"requests": {"storage": storage.size.0.to_string()}},
        });
        let mut claim =
            self.kept_object(&resource::<PersistentVolumeClaim>(), name, json!({"spec": spec}));
        claim.annotations_mut().insert(annotation::SIZE.into(), storage.size.0.to_string());
        claim
    }
}

pub fn reference_to(object: &DynamicObject) -> OwnerReference {
    let types = object.types.clone().unwrap_or_default();
    OwnerReference {
        api_version: types.api_version,
        kind: types.kind,
        name: object.name_any(),
        uid: object.uid().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}

/// What a claim's spec names to be made from a VolumeSnapshot.
pub fn snapshot_source(name: &str) -> Value {
    json!({"apiGroup": csi::GROUP, "kind": csi::snapshots().kind, "name": name})
}

/// Applies `wanted`, unless `live` was made from the same and still has all of it.
pub async fn ensure(
    namespace: Namespace<'_>,
    live: Option<&DynamicObject>,
    mut wanted: DynamicObject,
) -> Result<DynamicObject> {
    let revision = fingerprint(serde_json::to_vec(&wanted)?);
    wanted.annotations_mut().insert(annotation::REVISION.into(), revision);
    match live {
        Some(live) if contains(&serde_json::to_value(live)?, &serde_json::to_value(&wanted)?) => {
            Ok(live.clone())
        }
        _ => namespace.apply(&wanted).await,
    }
}

/// Whether `live` has everything that `wanted` sets. The API server adds defaults beside it.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            wanted.iter().all(|(key, value)| contains(live.get(key).unwrap_or(&Value::Null), value))
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len()
                && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        _ => live == wanted,
    }
}

pub fn secret_entries(secret: &DynamicObject) -> Result<BTreeMap<String, String>> {
    let data = parse::<Secret>(secret)?.data.unwrap_or_default();
    Ok(data
        .into_iter()
        .filter_map(|(key, value)| Some((key, String::from_utf8(value.0).ok()?)))
        .collect())
}

/// What the `restricted` Pod Security level asks of a pod.
pub fn pod_security(user: i64) -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": user,
        "runAsGroup": user,
        "fsGroup": user,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// A container that runs `holdfast` from its own image.
pub fn own_container(name: &str, image: &str, arguments: Value) -> Value {
    json!({
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/holdfast"],
        "args": arguments,
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": container_security(),
    })
}

/// The affinity of pods that would rather differ from their `siblings` in each of these labels of a node.
pub fn apart(siblings: &Value, labels: &[&str]) -> Value {
    let term = |label| json!({"weight": 100, "podAffinityTerm": {"topologyKey": label, "labelSelector": siblings}});
    let terms = Vec::from_iter(labels.iter().map(term));
    json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}})
}

pub fn container_security() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

pub fn append(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    if let Some(list) = list.as_array_mut() {
        list.extend(more);
    }
}

/// Objects are merged field by field, and lists are joined.
pub fn merge(base: &mut Value, more: &Value) {
    match (base, more) {
        (Value::Object(base), Value::Object(more)) => {
            for (name, value) in more {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(more)) => base.extend(more.iter().cloned()),
        (_, Value::Null) => {}
        (base, more) => *base = more.clone(),
    }
}

/// For an argument or a variable of a container, in which the kubelet would expand `$(NAME)`.
pub fn verbatim(text: &str) -> String {
    text.replace('$', "$$")
}

pub fn from_field(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}

pub fn condition<'a>(object: &'a DynamicObject, name: &str) -> &'a Value {
    let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &DynamicObject) -> bool {
    condition(object, "Ready")["status"] == "True"
}

/// A Deployment has the pods that its spec asks for, all ready, and no others.
pub fn is_rolled_out(deployment: &DynamicObject) -> bool {
    let (status, wanted) =
        (&deployment.data["status"], deployment.data["spec"]["replicas"].as_u64());
    let counts = ["replicas", "updatedReplicas", "readyReplicas"]
        .map(|count| status[count].as_u64().or(Some(0)));
    status["observedGeneration"].as_i64() == deployment.metadata.generation && counts == [wanted; 3]
}

/// How long ago a time in an object was.
pub fn age(time: &Value) -> Option<std::time::Duration> {
    let then: jiff::Timestamp = time.as_str()?.parse().ok()?;
    Some(jiff::Timestamp::now().duration_since(then).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_drift_but_edits_are() {
        let wanted = json!({"ports": [{"port": 1}], "gone": null});
        assert!(contains(
            &json!({"ports": [{"port": 1, "protocol": "TCP"}], "type": "ClusterIP"}),
            &wanted
        ));
        for edited in [
            json!({"ports": [{"port": 2}]}),
            json!({"ports": [{"port": 1}, {"port": 2}]}),
            json!({}),
        ] {
            assert!(!contains(&edited, &wanted));
        }
    }
}
