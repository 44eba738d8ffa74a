//! Making a PersistentVolumeClaim, and growing it.

use holdfast_api::csi;
use holdfast_api::database::Storage;
use holdfast_api::names::annotation;
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, TypedLocalObjectReference,
    VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use serde_json::json;

use crate::kube_api::Write;
use crate::objects::Owner;

/// With the name of a VolumeSnapshot, its volume is made from that.
pub fn spec(
    size: String,
    class: Option<&str>,
    snapshot: Option<&str>,
) -> PersistentVolumeClaimSpec {
    let source = |name: &str| TypedLocalObjectReference {
        api_group: Some(csi::GROUP.into()),
        kind: csi::snapshots().kind,
        name: name.into(),
    };
    PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".into()]),
        storage_class_name: class.map(str::to_owned),
        resources: Some(VolumeResourceRequirements {
            requests: Some([("storage".into(), Quantity(size))].into()),
            limits: None,
        }),
        data_source: snapshot.map(source),
        ..PersistentVolumeClaimSpec::default()
    }
}

/// One that outlives its owner.
pub fn kept(owner: &Owner, name: &str, storage: &Storage) -> PersistentVolumeClaim {
    let size = storage.size.0.to_string();
    let spec = Some(spec(size.clone(), storage.class_name.as_deref(), None));
    let mut claim =
        PersistentVolumeClaim { metadata: owner.kept_metadata(name), spec, status: None };
    claim.annotations_mut().insert(annotation::SIZE.into(), size);
    claim
}

pub fn cannot_grow(claim: &PersistentVolumeClaim) -> String {
    format!("the claim {} cannot grow", claim.name_any())
}

pub fn resize(claim: &PersistentVolumeClaim, storage: &Storage) -> Write {
    let size = storage.size.0.to_string();
    let change = json!({"metadata": {"annotations": {annotation::SIZE: size}}, "spec": {"resources": {"requests": {"storage": size}}}});
    Write::merge(claim, change).failing_as(cannot_grow(claim))
}
