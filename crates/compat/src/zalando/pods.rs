//! What a manifest adds to the pods.

use holdfast_api::database::access::postgres::SUPERUSER;
use holdfast_api::names::CONTAINER;
use serde_json::{Value, json};

use super::secret_name;
use crate::draft::{Draft, pod_template, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

/// What a manifest calls the server's container, and its volume.
const SERVER: &str = "postgres";
const DATA_VOLUME: &str = "pgdata";

pub fn template(draft: &Draft, spec: &mut Fields) -> Value {
    let why = "the official image has a user of its own, 999: remove it";
    spec.dismiss(Weight::LeftOut, &["spiloRunAsUser", "spiloRunAsGroup", "spiloFSGroup"], why);
    if spec.flag("enableShmVolume") == Some(false) {
        spec.note(Weight::Changed, "enableShmVolume", "/dev/shm is always a volume in memory");
    }
    let server = tidy(
        json!({"name": CONTAINER, "env": variables(spec), "envFrom": spec.objects("envFrom")}),
    );
    let mut containers = Vec::from_iter([server].into_iter().chain(sidecars(draft, spec)));
    let volumes = Vec::from_iter(
        spec.each("additionalVolumes").into_iter().map(|one| volume(one, &mut containers)),
    );
    containers.retain(|container| *container != json!({"name": CONTAINER}));

    let initializers = [spec.objects("initContainers"), spec.objects("init_containers")].concat();
    for (field, list) in [("initContainers", &initializers), ("sidecars", &containers)] {
        let mut mounts = list.iter().filter_map(|one| one["volumeMounts"].as_array()).flatten();
        if mounts.any(|mount| mount["name"] == DATA_VOLUME) {
            spec.refuse(
                field,
                format!("one mounts {DATA_VOLUME}, whose layout is now Holdfast's: remove that"),
            );
        }
    }
    if !initializers.is_empty() {
        spec.note(
            Weight::Changed,
            "initContainers",
            "they run as the server's user, and not as root",
        );
    }
    let priorities =
        ["podPriorityClassName", "pod_priority_class_name"].map(|name| spec.text(name));
    let pod = json!({
        "containers": containers,
        "initContainers": initializers,
        "volumes": volumes,
        "tolerations": spec.objects("tolerations"),
        "affinity": spec.object("nodeAffinity").map(|nodes| json!({"nodeAffinity": nodes})),
        "topologySpreadConstraints": spec.objects("topologySpreadConstraints"),
        "priorityClassName": priorities.into_iter().flatten().next(),
        "schedulerName": spec.text("schedulerName"),
    });
    pod_template(Value::Null, json!(spec.texts("podAnnotations")), pod)
}

/// Many are settings of Spilo's, which nothing reads now.
fn variables(spec: &mut Fields) -> Vec<Value> {
    let mut variables = spec.objects("env");
    variables.retain(|variable| {
        let name = variable["name"].as_str().unwrap_or_default();
        let starts = |starts: &[&str]| starts.iter().any(|start| name.to_uppercase().starts_with(start));
        let (weight, why) = match () {
            _ if starts(&["CLONE_", "STANDBY_", "SSL_", "SPILO_", "PATRONI_", "ALLOW_NOSSL"]) => {
                (Weight::Refused, "only Spilo reads it: remove it, and say the same in clone, standby, tls or patroni")
            }
            _ if starts(&["WAL", "USE_WAL", "BACKUP_"]) => {
                (Weight::LeftOut, "Spilo's archive is not continued: give the database a Repository")
            }
            _ if starts(&["PG"]) => (Weight::LeftOut, "Holdfast sets the server up itself: remove it"),
            _ => (Weight::Changed, "the server gets it, and there is no Spilo to act on it"),
        };
        spec.note(weight, &format!("env.{name}"), why);
        weight == Weight::Changed
    });
    variables
}

/// Each gets the variables that the older operator gave it, unless it has its own.
fn sidecars(draft: &Draft, spec: &mut Fields) -> Vec<Value> {
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let password =
        json!({"secretKeyRef": {"name": secret_name(SUPERUSER, draft.name()), "key": "password"}});
    let usual = [
        field("POD_NAME", "metadata.name"),
        field("POD_NAMESPACE", "metadata.namespace"),
        json!({"name": "POSTGRES_USER", "value": SUPERUSER}),
        json!({"name": "POSTGRES_PASSWORD", "valueFrom": password}),
    ];
    let mut sidecars = spec.objects("sidecars");
    for sidecar in &mut sidecars {
        if !sidecar["env"].is_null() && !sidecar["env"].is_array() {
            spec.refuse("sidecars", "env must be a list of names and values: correct it");
        }
        let own = sidecar["env"].as_array().cloned().unwrap_or_default();
        let added = usual.iter().filter(|one| !own.iter().any(|its| its["name"] == one["name"]));
        sidecar["env"] = added.chain(&own).cloned().collect();
        spec.note(
            Weight::Changed,
            "sidecars",
            "they run as the server's user, and do not see its volume",
        );
    }
    sidecars
}

fn volume(mut given: Fields, containers: &mut [Value]) -> Value {
    let name = given.required("name", "a name for the volume");
    let mut mount =
        json!({"name": name, "mountPath": given.required("mountPath", "where to mount it")});
    let is_expression = given.flag("isSubPathExpr") == Some(true);
    mount[if is_expression { "subPathExpr" } else { "subPath" }] = json!(given.text("subPath"));
    let mut targets = given.words("targetContainers");
    targets.extend(targets.is_empty().then(|| SERVER.into()));
    let is_known = |target: &&String| {
        ["all", SERVER].contains(&target.as_str())
            || containers.iter().any(|one| one["name"] == **target)
    };
    for target in targets.iter().filter(|target| !is_known(target)) {
        given.note(
            Weight::LeftOut,
            "targetContainers",
            format!("there is no sidecar {target}: correct it"),
        );
    }
    for container in containers {
        let own = container["name"].as_str().map(|own| if own == CONTAINER { SERVER } else { own });
        if targets.iter().any(|target| target == "all" || Some(&**target) == own) {
            let mounts = container["volumeMounts"].as_array().cloned().unwrap_or_default();
            container["volumeMounts"] = mounts.into_iter().chain([tidy(mount.clone())]).collect();
        }
    }
    let mut volume = json!({"name": name});
    // The older operator's own sample writes PersistentVolumeClaim.
    for (kind, source) in given.object("volumeSource").iter().filter_map(Value::as_object).flatten()
    {
        let (first, rest) = kind.split_at(kind.ceil_char_boundary(1));
        volume[first.to_lowercase() + rest] = source.clone();
    }
    volume
}
