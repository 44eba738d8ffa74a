//! What every pod needs that runs a database's server on that database's own image.

use holdfast_api::names::{INSTALLER, path};
use serde_json::{Value, json};

use crate::objects;

pub fn agent_program() -> String {
    format!("{}/holdfast", path::PROGRAMS)
}

/// The init container that puts [`agent_program`] in place.
pub fn agent_installer(image: &str) -> Value {
    let mut container =
        objects::own_container(INSTALLER, image, json!(["agent", "copy", agent_program()]));
    container["volumeMounts"] = json!([{"name": "programs", "mountPath": path::PROGRAMS}]);
    container
}

/// `data` is the source of the volume that holds the data.
pub fn volumes(mut data: Value) -> Vec<Value> {
    data["name"] = json!("data");
    vec![
        data,
        json!({"name": "programs", "emptyDir": {}}),
        json!({"name": "run", "emptyDir": {"medium": "Memory"}}),
        json!({"name": "shm", "emptyDir": {"medium": "Memory"}}),
        json!({"name": "tmp", "emptyDir": {}}),
    ]
}

pub fn mounts() -> Vec<Value> {
    vec![
        json!({"name": "data", "mountPath": path::VOLUME}),
        json!({"name": "programs", "mountPath": path::PROGRAMS, "readOnly": true}),
        json!({"name": "run", "mountPath": path::RUN}),
        json!({"name": "shm", "mountPath": "/dev/shm"}),
        json!({"name": "tmp", "mountPath": "/tmp"}),
    ]
}
