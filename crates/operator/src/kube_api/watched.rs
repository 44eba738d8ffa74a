//! What is watched of an object. Any object decodes to it, so that none can stall a watch.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

/// Unless it is `WHOLE`, the API server sends only its metadata.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Fields")]
pub struct Watched<const WHOLE: bool> {
    metadata: ObjectMeta,
    /// Without `managedFields`, which are large, and nested as deeply as their author likes.
    pub json: Option<Vec<u8>>,
}

type Fields = BTreeMap<String, Box<RawValue>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Needed {
    name: Option<String>,
    namespace: Option<String>,
    resource_version: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
}

impl<const WHOLE: bool> TryFrom<Fields> for Watched<WHOLE> {
    type Error = serde_json::Error;

    fn try_from(mut fields: Fields) -> serde_json::Result<Self> {
        let sent = fields.get("metadata").map_or("{}", |metadata| metadata.get());
        let Needed { name, namespace, resource_version, labels, owner_references } =
            serde_json::from_str(sent)?;
        let metadata = ObjectMeta {
            name,
            namespace,
            resource_version,
            labels,
            owner_references,
            ..ObjectMeta::default()
        };
        if !WHOLE {
            return Ok(Watched { metadata, json: None });
        }
        let mut kept: Fields = serde_json::from_str(sent)?;
        kept.remove("managedFields");
        fields.insert("metadata".into(), to_raw_value(&kept)?);
        Ok(Watched { metadata, json: Some(serde_json::to_vec(&fields)?) })
    }
}

impl<const WHOLE: bool> kube::Resource for Watched<WHOLE> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn metadata_api() -> bool {
        !WHOLE
    }

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::api::{ObjectList, WatchEvent};

    use super::*;

    #[test]
    fn an_object_of_any_depth_is_listed_and_watched() {
        let deep = r#"{"f:a":"#.repeat(5000) + "{}" + &"}".repeat(5000);
        let object = format!(
            r#"{{"metadata": {{"name": "db", "managedFields": [{{"fieldsV1": {deep}}}]}}, "spec": {deep}}}"#
        );
        let event = serde_json::from_str(&format!(r#"{{"type": "ADDED", "object": {object}}}"#));
        let WatchEvent::Added(Watched::<true> { metadata, json }) = event.unwrap() else {
            panic!()
        };
        assert_eq!(metadata.name.as_deref(), Some("db"));
        assert!(json.unwrap().starts_with(br#"{"metadata":{"name":"db"},"spec":{"f:a""#));
        let list = format!(
            r#"{{"kind": "List", "apiVersion": "v1", "metadata": {{}}, "items": [{object}]}}"#
        );
        assert_eq!(
            serde_json::from_str::<ObjectList<Watched<false>>>(&list).unwrap().items.len(),
            1
        );
    }
}
