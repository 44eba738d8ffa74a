//! Merging a user's `podTemplate` into a pod. The result stays JSON, so that the API server gets to
//! refuse a misspelt field, and to take one that is newer than these types.

use holdfast_api::database::pod_template::PodTemplate;
use holdfast_api::names::CONTAINER;
use k8s_openapi::api::core::v1::SecurityContext;
use serde_json::{Value, json};

use super::pod::container_security;
use crate::Settings;

/// `pod` has the `metadata` and the `spec` of one. Its own labels and annotations win.
pub fn apply(PodTemplate { metadata, spec }: &PodTemplate, settings: &Settings, pod: &mut Value) {
    let mut merged = json!(metadata);
    merge(&mut merged, &pod["metadata"]);
    pod["metadata"] = merged;
    let (mut rest, own) = (spec.clone(), &mut pod["spec"]);
    for list in ["initContainers", "containers"] {
        for given in rest.remove(list).iter().filter_map(Value::as_array).flatten() {
            if given["name"] == CONTAINER {
                merge(&mut own[list][0], given);
                continue;
            }
            // It then meets the restricted Pod Security level as the others do.
            let mut added = json!({"securityContext": SecurityContext { read_only_root_filesystem: Some(false), ..container_security() }});
            merge(&mut added, given);
            if let Some(image) = added["image"].as_str().and_then(|image| settings.mirrored(image))
            {
                added["image"] = image.into();
            }
            merge(&mut own[list], &json!([added]));
        }
    }
    merge(own, &rest.into());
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
