//! The size of a volume claim, and growing it.

use anyhow::Result;
use holdfast_api::database::Storage;
use holdfast_api::names::annotation;
use holdfast_api::quantity;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::kube_api::Namespace;
use crate::objects;

fn bytes(amounts: &Value) -> Option<u64> {
    quantity::bytes(amounts["storage"].as_str()?).ok()
}

pub fn requested(claim: &DynamicObject) -> u64 {
    bytes(&claim.data["spec"]["resources"]["requests"]).unwrap_or(0)
}

/// What Holdfast has asked for. More that a person has asked for is not taken away again.
pub fn asked(claim: &DynamicObject) -> u64 {
    let noted = claim.annotations().get(annotation::SIZE);
    noted.and_then(|size| quantity::bytes(size).ok()).unwrap_or(requested(claim))
}

/// `None` only if it has never had a volume.
pub fn capacity(claim: &DynamicObject) -> Option<u64> {
    claim.data["spec"]["volumeName"].as_str().filter(|name| !name.is_empty())?;
    Some(bytes(&claim.data["status"]["capacity"]).unwrap_or(requested(claim)))
}

pub fn class(claim: &DynamicObject) -> Option<&str> {
    claim.data["spec"]["storageClassName"].as_str()
}

pub enum Growth {
    None,
    Begun,
    Refused(String),
}

/// Grows a claim to the wanted size.
pub async fn grow(
    namespace: Namespace<'_>,
    claim: &DynamicObject,
    storage: &Storage,
) -> Result<Growth> {
    let (wanted, size) = (storage.size.bytes()?, storage.size.0.to_string());
    let refused =
        |why: &str| Growth::Refused(format!("the claim {} cannot grow: {why}", claim.name_any()));
    if claim.data["status"]["phase"] != "Bound" || claim.metadata.deletion_timestamp.is_some() {
        return Ok(Growth::None);
    }
    // A growth that the storage could not give must not stand in the way of a smaller one.
    let asked_too_much = asked(claim) == requested(claim)
        && capacity(claim) < Some(wanted)
        && wanted < requested(claim);
    if wanted > requested(claim) || asked_too_much {
        let change = json!({
            "metadata": {"annotations": {annotation::SIZE: size}},
            "spec": {"resources": {"requests": {"storage": size}}},
        });
        return Ok(match namespace.merge(claim, change).await {
            Ok(_) => Growth::Begun,
            Err(error) => refused(&format!("{error:#}")),
        });
    }
    let errors =
        ["ControllerResizeError", "NodeResizeError"].map(|name| objects::condition(claim, name));
    let error = errors.iter().find_map(|condition| condition["message"].as_str());
    Ok(error.filter(|_| capacity(claim) < Some(wanted)).map_or(Growth::None, refused))
}

/// For a claim that cannot be replaced: grows it, or says what it cannot follow.
pub async fn fit(
    namespace: Namespace<'_>,
    claim: &DynamicObject,
    storage: &Storage,
) -> Result<Option<String>> {
    let (name, own) = (claim.name_any(), class(claim).unwrap_or("(none)"));
    if storage.class_name.as_ref().is_some_and(|wanted| wanted != own) {
        return Ok(Some(format!(
            "the claim {name} keeps its storage class {own}: a new class applies to new volumes only"
        )));
    }
    if storage.size.bytes()? < requested(claim) {
        let size = quantity::display(requested(claim));
        return Ok(Some(format!(
            "the claim {name} keeps its {size}: a smaller size applies to new volumes only"
        )));
    }
    Ok(match grow(namespace, claim, storage).await? {
        Growth::Refused(why) => Some(why),
        Growth::None | Growth::Begun => None,
    })
}
