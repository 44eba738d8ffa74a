//! The pod of one instance.

use holdfast_api::database::pod_template::PodTemplate;
use holdfast_api::names::{CONTAINER, Names, annotation, label, path, port};
use holdfast_api::protocol::record::Ordinal;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::spec::Database;
use crate::kube_api::resource;
use crate::objects::{self, from_field};
use crate::{Context, pod_state, server_pod};

pub const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

pub struct Instance<'a> {
    pub ordinal: Ordinal,
    pub claim_uid: &'a str,
    /// The backup whose snapshot the claim was made from.
    pub snapshot: Option<&'a str>,
    /// The image as a spec named it, and the build to run.
    pub requested: &'a str,
    pub image: &'a str,
    /// The build whose data it is to convert.
    pub old_image: Option<&'a str>,
}

pub fn build(context: &Context, database: &Database, instance: &Instance) -> DynamicObject {
    let names = database.names();
    let name = names.instance(instance.ordinal);
    let resources = json!(database.spec.resources.clone().unwrap_or_default());

    let old_server = instance.old_image.map(server_pod::old_server_installer);
    let mut installers =
        Vec::from_iter([server_pod::agent_installer(&context.image)].into_iter().chain(old_server));
    // The same resources keep the pod in the quality-of-service class that the user chose.
    installers.iter_mut().for_each(|installer| installer["resources"] = resources.clone());

    let claim = json!({"persistentVolumeClaim": {"claimName": database.claim_names().instance(instance.ordinal)}});
    let mut volumes = server_pod::volumes(claim);
    volumes.push(tls_volume(names));
    volumes.extend(server_secret(database).map(
        |name| json!({"name": "server-tls", "secret": {"secretName": name, "defaultMode": 0o440}}),
    ));
    let spec = json!({
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": 120,
        "securityContext": objects::pod_security(database.engine.user_id()),
        "affinity": spread(&json!(database.owner.labels)),
        "initContainers": installers,
        "containers": [container(database, instance, resources)],
        "volumes": volumes,
    });
    let mut pod = database.owner.object(&resource::<Pod>(), &name, json!({"spec": spec}));
    if let Some(template) = &database.spec.pod_template {
        apply(template, &mut pod);
    }
    context.settings.localise(&mut pod.data["spec"]);
    database.account.assign(&mut pod);
    pod.labels_mut().insert(label::INSTANCE.into(), name);
    if database.etcd.is_some() {
        // A member's name in DNS goes with its volume, also when a Restore moves that to another pod.
        let volumes = database.claim_names();
        pod.data["spec"]["hostname"] = json!(volumes.instance(instance.ordinal));
        pod.data["spec"]["subdomain"] = json!(volumes.peer_service());
        pod.labels_mut().insert(label::PEERS.into(), volumes.0.into());
    }
    pod.annotations_mut().extend([
        (annotation::REVISION.into(), database.pod_revision(instance.requested)),
        (annotation::IMAGE.into(), instance.requested.into()),
        (DEFAULT_CONTAINER.into(), CONTAINER.into()),
    ]);
    pod.annotations_mut()
        .extend(database.restart.clone().map(|id| (annotation::RESTART.into(), id)));
    pod
}

/// The affinity of the pods with these `labels`.
pub fn spread(labels: &Value) -> Value {
    objects::apart(
        &json!({"matchLabels": labels}),
        &["topology.kubernetes.io/zone", "kubernetes.io/hostname"],
    )
}

pub fn tls_volume(names: Names) -> Value {
    json!({"name": "tls", "secret": {"secretName": names.tls_secret(), "defaultMode": 0o440}})
}

pub fn apply(PodTemplate { metadata, spec }: &PodTemplate, pod: &mut DynamicObject) {
    pod.labels_mut().extend(metadata.labels.clone());
    pod.annotations_mut().extend(metadata.annotations.clone());
    let (mut rest, own) = (spec.clone(), &mut pod.data["spec"]);
    for list in ["initContainers", "containers"] {
        for given in rest.remove(list).iter().filter_map(Value::as_array).flatten() {
            if given["name"] == CONTAINER {
                objects::merge(&mut own[list][0], given);
                continue;
            }
            // It then meets the restricted Pod Security level as the others do.
            let mut added = json!({"securityContext": objects::container_security()});
            added["securityContext"]["readOnlyRootFilesystem"] = json!(false);
            objects::merge(&mut added, given);
            objects::append(&mut own[list], [added]);
        }
    }
    objects::merge(own, &rest.into());
}

fn server_secret(database: &Database) -> Option<&String> {
    database.etcd.as_ref()?.tls.server_secret.as_ref()
}

fn container(database: &Database, instance: &Instance, resources: Value) -> Value {
    // While another pod tries a new image, this one runs the last, of whichever minor version.
    let series = match instance.requested == database.image {
        true => &database.series,
        false => database.series.split('.').next().unwrap_or_default(),
    };
    let tls = database.etcd.as_ref().map(|etcd| etcd.tls.mode).unwrap_or_default();
    let mut arguments = vec![
        format!("--database={}", database.name),
        format!("--ordinal={}", instance.ordinal),
        format!("--series={series}"),
        format!("--volumes-of={}", database.claim_names().0),
        format!("--tls={}", json!(tls)),
    ];
    arguments.extend(database.memory.map(|bytes| format!("--memory={bytes}")));
    arguments.extend(instance.snapshot.map(|id| format!("--snapshot={id}")));
    let mut environment = vec![
        from_field("HOLDFAST_NAMESPACE", "metadata.namespace"),
        from_field("HOLDFAST_POD_UID", "metadata.uid"),
        from_field("HOLDFAST_ADDRESS", "status.podIP"),
        json!({"name": "HOLDFAST_CLAIM_UID", "value": instance.claim_uid}),
    ];
    environment.extend(
        database
            .engine
            .pod_environment()
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value})),
    );
    let mut mounts = server_pod::mounts();
    mounts.push(json!({"name": "tls", "mountPath": path::TLS}));
    mounts.extend(
        server_secret(database)
            .map(|_| json!({"name": "server-tls", "mountPath": path::SERVER_TLS})),
    );
    let mut container = json!({
        "image": instance.image,
        "command": [server_pod::agent_program(), "agent", "run"],
        "args": arguments,
        "env": environment,
        "resources": resources,
        "volumeMounts": mounts,
    });
    objects::merge(&mut container, &under_agent(database));
    container
}

/// What every container has in which an agent looks after a server for clients.
pub fn under_agent(database: &Database) -> Value {
    let probe = |path: &str, period: u32, failures: u32| json!({"httpGet": {"path": path, "port": port::PROBES}, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 5});
    json!({
        "name": CONTAINER,
        "imagePullPolicy": "IfNotPresent",
        "ports": [{"name": database.engine.scheme(), "containerPort": database.engine.port()}, {"name": "holdfast", "containerPort": port::PROBES}],
        "readinessProbe": probe("/readyz", 1, 2),
        "livenessProbe": probe("/livez", 10, 6),
        "securityContext": objects::container_security(),
    })
}

/// The image of a pod's `container` by its digest, once the node has told it.
pub fn resolved_image(pod: &DynamicObject, container: &str, requested: &str) -> Option<String> {
    let id = pod_state::container_status(pod, container)["imageID"]
        .as_str()
        .filter(|id| !id.is_empty())?;
    let pulled = pod_state::named(&pod.data["spec"]["containers"], container)["image"].as_str()?;
    Some(pin(requested, pulled, id))
}

fn repository(image: &str) -> &str {
    let image = image.split('@').next().unwrap_or(image);
    image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(image, |(name, _)| name)
}

/// An image that was loaded by hand has no digest under its own name, and so keeps its tag.
/// `pulled` differs from `requested` where it came from a mirror.
fn pin(requested: &str, pulled: &str, image_id: &str) -> String {
    let (untagged, image_id) =
        (repository(requested), image_id.rsplit("://").next().unwrap_or(image_id));
    let same_name = |name: &str| {
        [untagged, repository(pulled)].iter().any(|own| {
            name == *own || name.ends_with(&format!("/{own}")) || own.ends_with(&format!("/{name}"))
        })
    };
    match image_id.split_once('@') {
        Some((name, digest)) if same_name(name) && !requested.contains('@') => {
            format!("{untagged}@{digest}")
        }
        _ => requested.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_pinned_only_to_a_digest_that_can_be_pulled() {
        for (requested, id, expected) in [
            (
                "docker.io/library/postgres:17",
                "docker.io/library/postgres@sha256:a",
                "docker.io/library/postgres@sha256:a",
            ),
            ("postgres:17", "docker.io/library/postgres@sha256:a", "postgres@sha256:a"),
            (
                "docker.io/library/postgres:17",
                "docker-pullable://postgres@sha256:a",
                "docker.io/library/postgres@sha256:a",
            ),
            ("mirror:5000/pg", "mirror:5000/pg@sha256:a", "mirror:5000/pg@sha256:a"),
            ("postgres:17", "docker.io/library/import-2026-01-01@sha256:a", "postgres:17"),
            ("postgres:17", "sha256:a", "postgres:17"),
            ("postgres@sha256:b", "docker.io/library/postgres@sha256:a", "postgres@sha256:b"),
        ] {
            assert_eq!(pin(requested, requested, id), expected);
        }
        assert_eq!(pin("a.io/pg:17", "b.io/hub/pg:17", "b.io/hub/pg@sha256:a"), "a.io/pg@sha256:a");
    }

    #[test]
    fn a_sidecar_that_comes_first_is_not_taken_for_the_server() {
        let pod = DynamicObject::new("db-1", &resource::<Pod>()).data(json!({
        "spec": {"containers": [{"name": "a-proxy", "image": "proxy:1"}, {"name": CONTAINER, "image": "pg:17"}]},
        "status": {"containerStatuses": [{"name": "a-proxy", "imageID": "proxy@a"}, {"name": CONTAINER, "imageID": "pg@b"}]},
    }));
        assert_eq!(resolved_image(&pod, CONTAINER, "pg:17").unwrap(), "pg@b");
    }
}
