//! What every pod needs that runs a database's server on that database's own image.

use holdfast_api::database::Kind;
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

/// The init container that brings the server of the `image` that is being left.
pub fn old_server_installer(image: &str) -> Value {
    let mut container = agent_installer(image);
    container["name"] = json!("old-server");
    (container["command"], container["args"]) =
        (json!([agent_program()]), json!(["agent", "copy-server"]));
    container
}

/// Moves an errand's pod onto a database's `image`. `template` is the spec of that database's podTemplate.
pub fn move_onto(spec: &mut Value, kind: Kind, image: &str, template: &Value) {
    let container = &mut spec["containers"][0];
    let installer = agent_installer(container["image"].as_str().unwrap_or_default());
    container["image"] = json!(image);
    container["command"] = json!([agent_program()]);
    container["resources"] = json!({"requests": {"cpu": "100m", "memory": "256Mi"}});
    spec["securityContext"] = objects::pod_security(holdfast_engine::engine(kind).user_id());
    spec["initContainers"] = json!([installer]);
    // It needs the same image, and a node that may run it.
    for field in ["imagePullSecrets", "nodeSelector", "tolerations"] {
        spec[field] = template[field].clone();
    }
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
