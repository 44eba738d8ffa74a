//! The size and the state of a PersistentVolumeClaim.

use std::collections::BTreeMap;

use holdfast_api::names::annotation;
use holdfast_api::quantity;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Pvc;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

fn bytes(amounts: &Option<BTreeMap<String, Quantity>>) -> Option<u64> {
    quantity::bytes(&amounts.as_ref()?.get("storage")?.0).ok()
}

pub fn phase(claim: &Pvc) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

pub fn requested(claim: &Pvc) -> u64 {
    claim.spec.as_ref().and_then(|spec| bytes(&spec.resources.as_ref()?.requests)).unwrap_or(0)
}

/// What Holdfast has asked for. More that a person has asked for is not taken away again.
pub fn asked(claim: &Pvc) -> u64 {
    let noted = claim.annotations().get(annotation::SIZE);
    noted.and_then(|size| quantity::bytes(size).ok()).unwrap_or(requested(claim))
}

/// `None` only if it has never had one.
pub fn volume(claim: &Pvc) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

/// `None` only if it has never had a volume.
pub fn capacity(claim: &Pvc) -> Option<u64> {
    volume(claim)?;
    Some(
        claim
            .status
            .as_ref()
            .and_then(|status| bytes(&status.capacity))
            .unwrap_or(requested(claim)),
    )
}

pub fn class(claim: &Pvc) -> Option<&str> {
    claim.spec.as_ref()?.storage_class_name.as_deref()
}

/// The name of what its volume is made from.
pub fn source(claim: &Pvc) -> Option<&str> {
    Some(&claim.spec.as_ref()?.data_source.as_ref()?.name)
}

#[derive(Debug, PartialEq)]
pub enum Growth {
    None,
    /// Its request is to be set to the wanted size.
    Due,
    /// With the storage system's words.
    Failed(String),
}

pub fn growth(claim: &Pvc, wanted: u64) -> Growth {
    if phase(claim) != "Bound" || super::is_deleted(claim) {
        return Growth::None;
    }
    let is_short = capacity(claim) < Some(wanted);
    // A growth that the storage could not give must not stand in the way of a smaller one.
    let asked_too_much = asked(claim) == requested(claim) && is_short && wanted < requested(claim);
    if wanted > requested(claim) || asked_too_much {
        return Growth::Due;
    }
    let conditions = claim.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut errors = conditions
        .filter(|one| ["ControllerResizeError", "NodeResizeError"].contains(&&*one.type_));
    errors
        .find_map(|error| error.message.clone())
        .filter(|_| is_short)
        .map_or(Growth::None, Growth::Failed)
}
