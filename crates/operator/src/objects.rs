//! What all of the operator's objects share: labels, owners, and how they are kept as wanted.

use std::collections::BTreeMap;

use holdfast_api::condition::{self, Condition, Reason, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_api::names::{annotation, label};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, ListParams, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use crate::kube_api::{Live, Write};

pub type Labels = BTreeMap<String, String>;
/// What a Secret holds as text.
pub type Entries = BTreeMap<String, String>;

pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Labels {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn selector(labels: &Labels) -> String {
    Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
}

pub fn apply_failed(error: &anyhow::Error) -> Verdict {
    Verdict::no(Reason::ApplyFailed, format!("{error:#}"))
}

/// For a read that is refused, which would otherwise leave the status as it is for good.
pub fn show_failure(
    object: &impl Live,
    conditions: &mut Vec<Condition>,
    name: &str,
    error: &anyhow::Error,
) {
    let (generation, now) = (object.metadata().generation, jiff::Timestamp::now());
    let failed = apply_failed(error).to_condition(name, conditions, generation, now);
    condition::set(conditions, failed);
}

/// The resource on whose behalf objects are made.
pub struct Owner {
    pub reference: OwnerReference,
    /// Owns what outlives this resource.
    pub heir: Option<OwnerReference>,
    pub labels: Labels,
}

impl Owner {
    /// Its objects have its kind as a label, and its name as the label `name_label`.
    pub fn new(object: &impl Live, name_label: &str) -> Self {
        Self::of(&object.api_resource(), object.metadata(), name_label)
    }

    pub fn of_database(kind: Kind, metadata: &ObjectMeta) -> Self {
        Self::of(&kind.resource(), metadata, label::DATABASE)
    }

    fn of(resource: &ApiResource, metadata: &ObjectMeta, name_label: &str) -> Self {
        let reference = reference_to(resource, metadata);
        Owner {
            labels: labels([(label::KIND, &*reference.kind), (name_label, &*reference.name)]),
            reference,
            heir: None,
        }
    }

    pub fn selection(&self) -> ListParams {
        ListParams::default().labels(&selector(&self.labels))
    }

    /// Of an object that is deleted with its owner.
    pub fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            owner_references: Some(vec![self.reference.clone()]),
            ..self.kept_metadata(name)
        }
    }

    /// Of an object that outlives its owner.
    pub fn kept_metadata(&self, name: &str) -> ObjectMeta {
        let owner_references = self.heir.clone().map(|heir| vec![heir]);
        ObjectMeta {
            name: Some(name.into()),
            labels: Some(self.labels.clone()),
            owner_references,
            ..ObjectMeta::default()
        }
    }

    /// Why a name that this resource needs cannot be used, if so.
    pub fn conflict(&self, live: &(impl Live + ?Sized)) -> Option<String> {
        let ObjectMeta { name, labels, owner_references, .. } = live.metadata();
        let (name, owners) =
            (name.as_deref().unwrap_or_default(), owner_references.as_deref().unwrap_or_default());
        if !self
            .labels
            .iter()
            .all(|(label, value)| labels.as_ref().and_then(|all| all.get(label)) == Some(value))
        {
            let holder = owners.first().map_or(String::new(), |owner| {
                format!(" (it belongs to the {} {})", owner.kind, owner.name)
            });
            let kind = live.api_resource().kind;
            return Some(format!(
                "the {kind} {name} exists and is not this resource's{holder}: delete it, or choose another name"
            ));
        }
        // Adopting it would race with the garbage collector, and could keep half of what was deleted.
        let is_doomed =
            owners.iter().any(|owner| self.is_of_my_name(owner) && owner.uid != self.reference.uid);
        is_doomed.then(|| {
            format!(
                "waiting for the {} {name} of a deleted resource of this name to go",
                live.api_resource().kind
            )
        })
    }

    pub fn has(&self, live: &(impl Live + ?Sized)) -> bool {
        self.conflict(live).is_none()
    }

    /// The verdict on the first of these that is not its own.
    pub fn name_taken<'a>(&self, all: impl IntoIterator<Item = &'a dyn Live>) -> Option<Verdict> {
        all.into_iter()
            .find_map(|live| self.conflict(live))
            .map(|why| Verdict::no(Reason::NameTaken, why))
    }

    fn is_of_my_name(&self, owner: &OwnerReference) -> bool {
        let own = &self.reference;
        (&owner.api_version, &owner.kind, &owner.name) == (&own.api_version, &own.kind, &own.name)
    }

    /// Decides whether `live` is deleted with this resource.
    pub fn set_owns(&self, live: &(impl Live + ?Sized), owns: bool) -> Option<Write> {
        let mut owners = live.metadata().owner_references.clone().unwrap_or_default();
        (owners.iter().any(|owner| self.is_of_my_name(owner)) != owns).then(|| {
            owners.retain(|owner| !self.is_of_my_name(owner));
            owners.extend(owns.then(|| self.reference.clone()));
            Write::merge(live, json!({"metadata": {"ownerReferences": owners}}))
        })
    }
}

pub fn reference_to(resource: &ApiResource, metadata: &ObjectMeta) -> OwnerReference {
    OwnerReference {
        api_version: resource.api_version.clone(),
        kind: resource.kind.clone(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}

/// For a list of objects of several kinds.
pub fn any<K: Live>(object: &Option<K>) -> Option<&dyn Live> {
    object.as_ref().map(|object| object as &dyn Live)
}

/// Applies `wanted`, unless `live` was made from the same and still has all of it.
pub fn ensure<K: Resource + Live + Serialize>(
    live: Option<&(impl Live + Serialize)>,
    mut wanted: K,
) -> Option<Write> {
    let revision = fingerprint(json!(wanted).to_string());
    wanted.annotations_mut().insert(annotation::REVISION.into(), revision);
    let is_current = live.is_some_and(|live| contains(&json!(live), &json!(wanted)));
    (!is_current).then(|| Write::apply(&wanted, live.map(Live::metadata)))
}

/// Whether `live` has everything that `wanted` sets. The API server adds defaults beside it, and drops empty lists.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            wanted.iter().all(|(key, value)| contains(live.get(key).unwrap_or(&Value::Null), value))
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len()
                && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        (Value::Null, Value::Array(wanted)) => wanted.is_empty(),
        _ => live == wanted,
    }
}

pub fn secret_entries(secret: &Secret) -> Entries {
    let data = secret.data.iter().flatten();
    data.filter_map(|(key, value)| Some((key.clone(), String::from_utf8(value.0.clone()).ok()?)))
        .collect()
}

pub fn secret(metadata: ObjectMeta, entries: Entries) -> Secret {
    let data = entries.into_iter().map(|(key, text)| (key, ByteString(text.into()))).collect();
    Secret { metadata, data: Some(data), ..Secret::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_drift_but_edits_are() {
        let wanted = json!({"ports": [{"port": 1}], "gone": null, "none": []});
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
