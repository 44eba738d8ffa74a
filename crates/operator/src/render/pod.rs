//! Containers, volumes and the rest of a pod.

use std::collections::BTreeMap;

use holdfast_api::database::Resources;
use holdfast_api::scalar::Scalar;
use k8s_openapi::api::core::v1::{
    Affinity, Capabilities, Container, ContainerPort, EmptyDirVolumeSource, EnvVar, EnvVarSource,
    HTTPGetAction, ObjectFieldSelector, PersistentVolumeClaimVolumeSource, PodAffinityTerm,
    PodAntiAffinity, PodSecurityContext, PodSpec, Probe, ResourceRequirements, SeccompProfile,
    SecretVolumeSource, SecurityContext, Volume, VolumeMount, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::objects::Labels;

/// The user of Holdfast's own image.
pub const OWN_USER: i64 = 65532;
pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";

/// A pod of one container, as the `restricted` Pod Security level asks for it.
pub fn restricted(user: i64, container: Container) -> PodSpec {
    PodSpec {
        enable_service_links: Some(false),
        security_context: Some(security(user)),
        containers: vec![container],
        ..PodSpec::default()
    }
}

pub fn security(user: i64) -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(user),
        run_as_group: Some(user),
        fs_group: Some(user),
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..PodSecurityContext::default()
    }
}

pub fn container_security() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        ..SecurityContext::default()
    }
}

pub fn container(
    name: &str,
    image: &str,
    arguments: impl IntoIterator<Item = impl Into<String>>,
) -> Container {
    Container {
        name: name.into(),
        image: Some(image.into()),
        image_pull_policy: Some("IfNotPresent".into()),
        args: Some(arguments.into_iter().map(Into::into).collect()),
        security_context: Some(container_security()),
        ..Container::default()
    }
}

/// One that runs `holdfast` from its own image.
pub fn own_container(
    name: &str,
    image: &str,
    arguments: impl IntoIterator<Item = impl Into<String>>,
) -> Container {
    Container {
        command: Some(vec!["/holdfast".into()]),
        resources: Some(requests("10m", "32Mi")),
        ..container(name, image, arguments)
    }
}

pub fn requests(cpu: &str, memory: &str) -> ResourceRequirements {
    let amounts = [("cpu", cpu), ("memory", memory)]
        .map(|(name, amount)| (name.into(), Quantity(amount.into())));
    ResourceRequirements { requests: Some(amounts.into()), ..ResourceRequirements::default() }
}

/// What a spec asks for.
pub fn resources(asked: &Option<Resources>) -> ResourceRequirements {
    let Resources { requests, limits } = asked.clone().unwrap_or_default();
    let [requests, limits] = [requests, limits].map(|amounts: BTreeMap<String, Scalar>| {
        (!amounts.is_empty()).then(|| {
            amounts.into_iter().map(|(name, amount)| (name, Quantity(amount.to_string()))).collect()
        })
    });
    ResourceRequirements { requests, limits, claims: None }
}

/// The affinity of pods that would rather differ from their `siblings` in each of these labels of a node.
pub fn apart(siblings: &Labels, topologies: &[&str]) -> Affinity {
    let term = |topology: &&str| WeightedPodAffinityTerm {
        weight: 100,
        pod_affinity_term: PodAffinityTerm {
            topology_key: (*topology).into(),
            label_selector: Some(super::matching(siblings)),
            ..PodAffinityTerm::default()
        },
    };
    let wishes = PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(
            topologies.iter().map(term).collect(),
        ),
        ..PodAntiAffinity::default()
    };
    Affinity { pod_anti_affinity: Some(wishes), ..Affinity::default() }
}

pub fn port(name: &str, number: u16) -> ContainerPort {
    ContainerPort {
        name: Some(name.into()),
        container_port: number.into(),
        ..ContainerPort::default()
    }
}

pub fn http_probe(path: &str, port: IntOrString) -> Probe {
    let request = HTTPGetAction { path: Some(path.into()), port, ..HTTPGetAction::default() };
    Probe { http_get: Some(request), timeout_seconds: Some(5), ..Probe::default() }
}

/// For an argument or a variable of a container, in which the kubelet would expand `$(NAME)`.
pub fn verbatim(text: &str) -> String {
    text.replace('$', "$$")
}

pub fn variable(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

pub fn from_field(name: &str, field: &str) -> EnvVar {
    let field_ref = Some(ObjectFieldSelector { field_path: field.into(), api_version: None });
    EnvVar {
        name: name.into(),
        value: None,
        value_from: Some(EnvVarSource { field_ref, ..EnvVarSource::default() }),
    }
}

pub fn mount(name: &str, path: &str) -> VolumeMount {
    VolumeMount { name: name.into(), mount_path: path.into(), ..VolumeMount::default() }
}

/// Adds a volume, and gives it to the pod's first container.
pub fn attach(spec: &mut PodSpec, volume: Volume, path: &str) {
    if let Some(container) = spec.containers.first_mut() {
        container.volume_mounts.get_or_insert_default().push(mount(&volume.name, path));
    }
    spec.volumes.get_or_insert_default().push(volume);
}

pub fn scratch(name: &str) -> Volume {
    Volume {
        name: name.into(),
        empty_dir: Some(EmptyDirVolumeSource::default()),
        ..Volume::default()
    }
}

pub fn in_memory(name: &str) -> Volume {
    Volume {
        empty_dir: Some(EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: None }),
        ..scratch(name)
    }
}

pub fn claimed(name: &str, claim: &str) -> Volume {
    let source = PersistentVolumeClaimVolumeSource { claim_name: claim.into(), read_only: None };
    Volume { name: name.into(), persistent_volume_claim: Some(source), ..Volume::default() }
}

pub fn secret(name: &str, secret: &str, default_mode: Option<i32>) -> Volume {
    let source = SecretVolumeSource {
        secret_name: Some(secret.into()),
        default_mode,
        ..SecretVolumeSource::default()
    };
    Volume { name: name.into(), secret: Some(source), ..Volume::default() }
}

/// A Secret with a private key, which a server may refuse if others can read it.
pub fn keys(name: &str, secret_name: &str) -> Volume {
    secret(name, secret_name, Some(0o440))
}
