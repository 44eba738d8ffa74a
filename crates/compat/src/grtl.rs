//! grtl's MySQLCluster, MySQLBackupSchedule and MySQLBackupInstance.

use holdfast_api::database::Kind;
use holdfast_api::database::alias::Destination;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::draft::{Draft, name_of, repository_name, short_name, size_of_at_least, tidy};
use crate::fields::Fields;
use crate::finding::Weight;
use crate::kinds::OlderKind;
use crate::{SPEC_ANNOTATION, Task, status};

const DEFAULT_VERSION: &str = "8.4";
const DEFAULT_SIZE: &str = "1Gi";
const DEFAULT_PORT: u32 = 3306;

pub(crate) fn cluster(draft: &mut Draft, mut spec: Fields) {
    let name = draft.name();
    let (version, image) = version_and_image(&mut spec);
    let instances = spec.number("replicas").filter(|count| *count > 0).unwrap_or(2);
    if instances > 9 {
        spec.refuse("replicas", "Holdfast runs at most 9 instances: lower it");
    }
    let port = spec.number("port").filter(|port| ![0, DEFAULT_PORT].contains(port));
    if port > Some(u16::MAX.into()) {
        spec.refuse("port", "must be at most 65535: lower it");
    }
    let size = spec.text("storage").unwrap_or(DEFAULT_SIZE.into());
    let labels = json!({"app": name});
    let native = json!({
        "version": version,
        "image": image,
        "instances": instances,
        "storage": {"size": size_of_at_least("1G", &spec, "storage", size)},
        "rootPasswordSecret": {"name": spec.required("secret", "the Secret with root's password"), "key": "password"},
        "restore": spec.text("fromBackup").map(|backup| json!({"backup": backup})),
        "durability": "Available",
        "parameters": {"require_secure_transport": false},
        "aliases": [
            draft.alias("", Destination::Primary, json!({"hostname": format!("{name}-0"), "port": port})),
            draft.alias("-read", Destination::Instances, json!({"port": port})),
        ],
        "roleLabels": {"primary": labels, "replica": labels},
    });
    let has_schedule =
        draft.neighbours(OlderKind::MySQLBackupSchedule).any(|one| one["spec"]["cluster"] == name);
    draft.add_database(Kind::MySQL, native, format!("app={name}"), has_schedule);
}

fn version_and_image(spec: &mut Fields) -> (String, Option<String>) {
    const RUNS: &str = "Holdfast runs MySQL 8.4, 9 and later: name an image whose tag starts with one of those, such as mysql:8.4";
    let image = spec.text("image").unwrap_or("mysql".into());
    let tagged = image.split('@').next().unwrap_or_default();
    let parts = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (repository, tag) = parts.unwrap_or((tagged, "latest"));
    let is_official = !image.contains('@')
        && repository.trim_start_matches("docker.io/").trim_start_matches("library/") == "mysql";
    if is_official && ["latest", "lts", "8"].contains(&tag) {
        let why = format!(
            "mysql:{tag} can move to another version, so it runs {DEFAULT_VERSION}: name a tag to choose"
        );
        spec.note(Weight::Changed, "image", why);
        return (DEFAULT_VERSION.into(), None);
    }
    let series = Kind::MySQL.series(tag);
    if Vec::from_iter(series.split('.').map_while(|number| number.parse::<u16>().ok())) < vec![8, 4]
    {
        spec.refuse("image", RUNS);
    }
    (tag.into(), Some(image.clone()).filter(|_| !is_official))
}

pub(crate) fn schedule(draft: &mut Draft, mut spec: Fields) {
    let cluster = spec.required("cluster", "the name of a MySQLCluster");
    if !spec.is_set("time") {
        spec.refuse("time", "is missing: set it to five cron fields");
    }
    let schedule = spec.cron("time").unwrap_or_default();
    let size = match (spec.text("storage"), draft.neighbour(OlderKind::MySQLCluster, &cluster)) {
        (Some(size), _) => size,
        (None, Some(its)) => match &its["spec"]["storage"] {
            Value::Number(bytes) => bytes.to_string(),
            size => size.as_str().filter(|size| !size.is_empty()).unwrap_or(DEFAULT_SIZE).into(),
        },
        (None, None) => {
            let why = format!(
                "it is sized like the MySQLCluster {cluster}, which is not there: add that, or set this"
            );
            spec.refuse("storage", why);
            String::new()
        }
    };
    let (repository, size) =
        (repository_name(draft.name()), size_of_at_least("256Mi", &spec, "storage", size));
    draft.add("Repository", &repository, draft.amended(json!({"volume": {"size": size}})));
    if draft.around.is_served {
        draft.task = Some(Task::Instances { cluster, schedule });
        return;
    }
    spec.note(
        Weight::Changed,
        "time",
        "it makes Backups, which restore.backup names, in place of MySQLBackupInstances",
    );
    let native =
        json!({"target": target(draft, &cluster), "repository": repository, "schedule": schedule});
    draft.add("BackupSchedule", &short_name(draft.name()), native);
}

fn target(draft: &Draft, cluster: &str) -> Value {
    json!({"kind": Kind::MySQL, "name": draft.database_of(OlderKind::MySQLCluster, cluster)})
}

pub(crate) fn instance(draft: &mut Draft, mut spec: Fields) {
    let schedule = spec.required("schedule", "the name of a MySQLBackupSchedule");
    let cluster = spec.required("cluster", "the name of a MySQLCluster");
    if !draft.around.is_served && status::is_spent(draft.kind, &draft.manifest["status"]) {
        let why = "it has run, and a Backup would store today's data under its name: keep what it stored until newer backups replace that";
        return draft.note(Weight::LeftOut, "status.phase", why);
    }
    let native = json!({"target": target(draft, &cluster), "repository": repository_name(&schedule), "deletionPolicy": "Delete"});
    draft.add("Backup", draft.name(), draft.amended(native));
}

/// The MySQLBackupInstance of a `schedule`'s run at `time`. It has the schedule's labels, so the same selector takes it.
pub fn new_instance(schedule: &Value, cluster: &str, time: Timestamp, verify: bool) -> Value {
    let (name, resource) = (name_of(schedule), OlderKind::MySQLBackupInstance.resource());
    let mut labels = schedule["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    // Argo CD would prune what has this label and is not in Git.
    labels.remove("app.kubernetes.io/instance");
    labels.extend([
        ("schedule".into(), json!(short_name(name))),
        ("cluster".into(), json!(short_name(cluster))),
    ]);
    let metadata = json!({
        "name": format!("{name}-{}", time.strftime("%Y-%m-%d-%H-%M-%S")),
        "labels": labels,
        "annotations": verify.then(|| json!({SPEC_ANNOTATION: "{verify: true}"})),
    });
    let spec = json!({"schedule": name, "cluster": cluster});
    json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": tidy(metadata), "spec": spec})
}
