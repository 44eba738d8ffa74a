//! What every pod needs that runs the agent on another image than Holdfast's.

use holdfast_api::database::Kind;
use holdfast_api::database::pod_template::PodTemplate;
use holdfast_api::names::{INSTALLER, path};
use k8s_openapi::api::core::v1::{Container, PodSpec, Volume, VolumeMount};
use serde::de::DeserializeOwned;

use super::pod::{self, attach, in_memory, mount, scratch};

const PROGRAMS: &str = "programs";

pub fn agent_program() -> String {
    format!("{}/holdfast", path::PROGRAMS)
}

/// The init container that puts [`agent_program`] in place.
pub fn agent_installer(image: &str) -> Container {
    let container = pod::own_container(INSTALLER, image, ["agent", "copy", &agent_program()]);
    Container { volume_mounts: Some(vec![mount(PROGRAMS, path::PROGRAMS)]), ..container }
}

/// The init container that brings the server of the `image` that is being left.
pub fn old_server_installer(image: &str) -> Container {
    let (command, args) =
        (Some(vec![agent_program()]), Some(vec!["agent".into(), "copy-server".into()]));
    Container { name: "old-server".into(), command, args, ..agent_installer(image) }
}

/// Moves a task's pod onto a database's `image`, and onto the nodes that its `template` allows.
pub fn move_onto(spec: &mut PodSpec, kind: Kind, image: &str, template: Option<&PodTemplate>) {
    fn given<T: DeserializeOwned>(template: Option<&PodTemplate>, field: &str) -> Option<T> {
        T::deserialize(template?.spec.get(field)?).ok()
    }
    for container in &mut spec.containers {
        spec.init_containers =
            container.image.replace(image.into()).map(|own| vec![agent_installer(&own)]);
        container.command = Some(vec![agent_program()]);
        container.resources = Some(pod::requests("100m", "256Mi"));
    }
    spec.security_context = Some(pod::security(holdfast_engine::engine(kind).user_id()));
    spec.image_pull_secrets = given(template, "imagePullSecrets");
    spec.node_selector = given(template, "nodeSelector");
    spec.tolerations = given(template, "tolerations");
}

/// The agent's program, and a place for its sockets.
pub fn attach_agent_volumes(spec: &mut PodSpec) {
    spec.volumes.get_or_insert_default().push(scratch(PROGRAMS));
    if let Some(container) = spec.containers.first_mut() {
        container
            .volume_mounts
            .get_or_insert_default()
            .push(VolumeMount { read_only: Some(true), ..mount(PROGRAMS, path::PROGRAMS) });
    }
    attach(spec, in_memory("run"), path::RUN);
}

/// Those, and what a server writes to.
pub fn attach_volumes(spec: &mut PodSpec, data: Volume) {
    attach(spec, data, path::VOLUME);
    attach_agent_volumes(spec);
    attach(spec, in_memory("shm"), "/dev/shm");
    attach(spec, scratch("tmp"), "/tmp");
}

/// On a disk, the pages of the agent's program are the first to go when the server is short of memory.
pub fn keep_agent_in_memory(spec: &mut PodSpec) {
    let volumes = spec.volumes.iter_mut().flatten();
    volumes
        .filter(|volume| volume.name == PROGRAMS)
        .for_each(|volume| *volume = in_memory(PROGRAMS));
}
