//! Objects whose kind is known from their type, or from their own fields.

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::core::GroupVersionKind;
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A kind that has a Rust type.
pub trait Typed: Resource<DynamicType = ()> + DeserializeOwned + Clone {}

impl<K: Resource<DynamicType = ()> + DeserializeOwned + Clone> Typed for K {}

pub fn resource<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// The resource of an object, by the usual plural of its kind.
pub fn resource_of(object: &DynamicObject) -> ApiResource {
    let kind = object.types.as_ref().and_then(|types| GroupVersionKind::try_from(types).ok());
    ApiResource::from_gvk(&kind.unwrap_or(GroupVersionKind::gvk("", "", "")))
}

/// An object of any kind.
pub trait Live {
    fn api_resource(&self) -> ApiResource;
    fn metadata(&self) -> &ObjectMeta;
}

/// Lets one implementation of [`Live`] cover typed and dynamic objects.
pub trait KindOf<K> {
    fn resource(object: &K) -> ApiResource;
}

impl<K: Resource<DynamicType = ()>> KindOf<K> for () {
    fn resource(_: &K) -> ApiResource {
        resource::<K>()
    }
}

impl KindOf<DynamicObject> for ApiResource {
    fn resource(object: &DynamicObject) -> ApiResource {
        resource_of(object)
    }
}

impl<K: Resource<DynamicType: KindOf<K>>> Live for K {
    fn api_resource(&self) -> ApiResource {
        K::DynamicType::resource(self)
    }

    fn metadata(&self) -> &ObjectMeta {
        self.meta()
    }
}

pub fn parse<K: DeserializeOwned>(object: &DynamicObject) -> Result<K> {
    let parsed = serde_json::to_value(object).and_then(serde_json::from_value);
    parsed.with_context(|| format!("cannot decode {}", object.name_any()))
}

/// For an object that is to get fields which its type lacks.
pub fn erase(object: &(impl Live + Serialize)) -> DynamicObject {
    let mut data = serde_json::json!(object);
    for field in ["apiVersion", "kind", "metadata"] {
        data.as_object_mut().and_then(|fields| fields.remove(field));
    }
    DynamicObject {
        metadata: object.metadata().clone(),
        ..DynamicObject::new("", &object.api_resource()).data(data)
    }
}
