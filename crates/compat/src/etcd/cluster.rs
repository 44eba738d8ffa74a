//! The kind EtcdCluster.

use std::collections::BTreeMap;

use holdfast_api::database::Kind;
use holdfast_api::database::alias::Destination;
use holdfast_api::database::etcd::Release;
use holdfast_api::names::{CONTAINER, label};
use holdfast_api::scalar::Period;
use serde_json::{Value, json};

use crate::draft::{Draft, pod_template, size_of_at_least, takes_parameter, tidy};
use crate::fields::Fields;
use crate::finding::Weight;
use crate::kinds::OlderKind;

const OFFICIAL: [&str; 2] = ["quay.io/coreos/etcd", "gcr.io/etcd-development/etcd"];
/// Its quota is then the 2 GiB that etcd has by default.
const DEFAULT_SIZE: &str = "8Gi";

pub fn cluster(draft: &mut Draft, mut spec: Fields) {
    let (name, version) = (draft.name(), version(&mut spec));
    let size = spec.number("size");
    if !size.is_some_and(|size| [1, 3, 5, 7].contains(&size)) {
        spec.refuse("size", "Holdfast runs 1, 3, 5 or 7 members: choose one of those");
    }
    let repository = spec.text("repository").filter(|name| !OFFICIAL.contains(&&**name));
    let mut pod = spec.within("pod");
    let settings = settings(&mut pod);
    let mut aliases = vec![draft.alias("", Destination::Instances, json!({"headless": true}))];
    aliases.extend(
        draft.is_renamed().then(|| draft.alias("-client", Destination::Instances, json!({}))),
    );
    let labels = json!({"app": "etcd", "etcd_cluster": name});
    let native = json!({
        "version": version,
        "image": repository.map(|repository| format!("{repository}:v{version}")),
        "instances": size,
        "paused": spec.flag("paused"),
        "storage": storage(&mut pod),
        "resources": pod.resources(),
        "parameters": settings.parameters,
        "keepHistory": settings.keep_history,
        "podTemplate": template(draft, &mut pod, settings.variables),
        "tls": tls(spec.within("TLS").vital()),
        "aliases": aliases,
        "roleLabels": {"primary": labels, "replica": labels},
    });
    let has_backups =
        draft.neighbours(OlderKind::EtcdBackup).any(|backup| is_periodic_of(backup, name));
    draft.add_database(Kind::Etcd, native, format!("app=etcd,etcd_cluster={name}"), has_backups);
}

fn is_periodic_of(backup: &Value, cluster: &str) -> bool {
    let (spec, service) = (&backup["spec"], format!("{cluster}-client"));
    let mut endpoints =
        spec["etcdEndpoints"].as_array().into_iter().flatten().filter_map(Value::as_str);
    spec["backupPolicy"]["backupIntervalInSecond"].as_u64() > Some(0)
        && endpoints
            .any(|url| url.split(['/', '.', ':']).any(|part| part == service || part == cluster))
}

fn version(spec: &mut Fields) -> String {
    let oldest = Release::OLDEST;
    let Some(given) = spec.text("version") else {
        spec.note(Weight::Changed, "version", format!("defaults to {oldest}, and not to 3.2.13"));
        return oldest.to_string();
    };
    let version = given.trim_start_matches('v');
    let runs = |release: Release| {
        release >= oldest && oldest.leads_to(release) && release.to_string() == version
    };
    if !version.parse().is_ok_and(runs) {
        let why = format!(
            "Holdfast runs etcd 3.5 from {oldest} on, and 3.6: name a whole release of those, such as \"{oldest}\""
        );
        spec.refuse("version", why);
    }
    version.into()
}

fn storage(pod: &mut Fields) -> Value {
    const FIELD: &str = "persistentVolumeClaimSpec";
    let mut claim = pod.within(FIELD);
    if claim.is_blank() {
        let why = format!(
            "is not set, and each member still gets a volume, of {DEFAULT_SIZE}: set it for another size"
        );
        pod.note(Weight::Changed, FIELD, why);
    }
    if claim.has("storageClassName") && !claim.is_set("storageClassName") {
        claim.note(
            Weight::Changed,
            "storageClassName",
            "an empty one stands for the default class: name another to choose",
        );
    }
    if claim.words("accessModes").iter().any(|mode| mode != "ReadWriteOnce") {
        claim.note(Weight::Changed, "accessModes", "the claims are ReadWriteOnce");
    }
    if claim.text("volumeMode").is_some_and(|mode| mode != "Filesystem") {
        claim.refuse("volumeMode", "etcd needs a file system: remove it");
    }
    let why = "Holdfast fills no volume from that: restore a snapshot with an EtcdRestore";
    claim.dismiss(Weight::Refused, &["dataSource", "dataSourceRef", "volumeName"], why);
    claim.dismiss(
        Weight::LeftOut,
        &["selector"],
        "volumes are chosen by their class alone: set storageClassName",
    );
    let size = claim.within("resources").within("requests").text("storage").inspect(|_| {
        let why = "a quarter of it is etcd's quota: set ETCD_QUOTA_BACKEND_BYTES for another";
        claim.note(Weight::Changed, "resources.requests.storage", why);
    });
    let size = size_of_at_least(
        "1G",
        &claim,
        "resources.requests.storage",
        size.unwrap_or(DEFAULT_SIZE.into()),
    );
    tidy(json!({"size": size, "className": claim.text("storageClassName")}))
}

#[derive(Default)]
struct Settings {
    parameters: BTreeMap<String, String>,
    keep_history: Option<String>,
    /// Those that are not etcd's.
    variables: Vec<Value>,
}

fn settings(pod: &mut Fields) -> Settings {
    let (mut settings, variables) = (Settings::default(), pod.objects("etcdEnv"));
    let is_by_revision =
        |one: &Value| one["name"] == "ETCD_AUTO_COMPACTION_MODE" && one["value"] == "revision";
    let is_periodic = !variables.iter().any(is_by_revision);
    for variable in variables {
        let name = variable["name"].as_str().unwrap_or_default();
        let Some(flag) =
            name.strip_prefix("ETCD_").map(|rest| rest.to_lowercase().replace('_', "-"))
        else {
            settings.variables.push(variable);
            continue;
        };
        let value = variable["value"]
            .as_str()
            .ok_or("only a text under value can be carried: write it out".to_owned());
        let carried = value.and_then(|value| match &*flag {
            "auto-compaction-mode" if is_periodic => Ok(()),
            "auto-compaction-retention" if is_periodic && let Some(period) = retention(value) => {
                settings.keep_history = Some(period);
                Ok(())
            }
            _ => takes_parameter(Kind::Etcd, &flag, value).map(|()| {
                settings.parameters.insert(flag.clone(), value.into());
            }),
        });
        if let Err(why) = carried {
            let guards = ["auth", "cert", "tls", "key-file", "ca-file", "cipher"]
                .iter()
                .any(|word| flag.contains(word));
            pod.note(
                if guards { Weight::Refused } else { Weight::LeftOut },
                &format!("etcdEnv.{name}"),
                why,
            );
        }
    }
    settings
}

/// A bare number is hours.
fn retention(text: &str) -> Option<String> {
    let period = Period(if text.parse::<u32>().is_ok() { format!("{text}h") } else { text.into() });
    period.duration().is_ok_and(|time| !time.is_zero()).then_some(period.0)
}

fn template(draft: &Draft, pod: &mut Fields, variables: Vec<Value>) -> Value {
    let mut affinity = pod.object("affinity");
    if pod.flag("antiAffinity") == Some(true) && affinity.is_none() {
        let siblings =
            json!({"matchLabels": {label::KIND: Kind::Etcd, label::DATABASE: draft.database()}});
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": siblings});
        affinity = Some(
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}),
        );
    }
    let why = "the members neither wait for DNS nor need its domain: remove it";
    pod.dismiss(Weight::LeftOut, &["busyboxImage", "DNSTimeoutInSecond", "ClusterDomain"], why);
    let spec = json!({
        "affinity": affinity,
        "nodeSelector": pod.texts("nodeSelector"),
        "tolerations": pod.objects("tolerations"),
        "securityContext": pod.object("securityContext"),
        "containers": (!variables.is_empty()).then(|| json!([{"name": CONTAINER, "env": variables}])),
    });
    pod_template(json!(pod.texts("labels")), json!(pod.texts("annotations")), spec)
}

fn tls(mut tls: Fields) -> Value {
    let mut fixed = tls.within("static");
    let (client, mut member) = (fixed.text("operatorSecret"), fixed.within("member"));
    let why = "is not read: the members use Holdfast's own certificates among themselves";
    member.dismiss(Weight::Changed, &["peerSecret"], why);
    match member.text("serverSecret") {
        Some(server) => {
            tidy(json!({"mode": "Provided", "serverSecret": server, "clientSecret": client}))
        }
        None if client.is_some() => {
            member.refuse("serverSecret", "is missing, though there is an operatorSecret: set it");
            Value::Null
        }
        None => json!({"mode": "None"}),
    }
}
