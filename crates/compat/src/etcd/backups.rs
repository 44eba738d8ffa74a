//! The kinds EtcdBackup and EtcdRestore.

use holdfast_api::backup::export::Export;
use holdfast_api::database::Kind;
use holdfast_api::database::etcd::External;
use serde_json::json;

use super::store::{self, Place};
use crate::draft::{Draft, repository_name, short_name};
use crate::fields::Fields;
use crate::finding::Weight;
use crate::kinds::OlderKind;
use crate::{Task, status};

pub fn backup(draft: &mut Draft, mut spec: Fields) {
    let (external, place) = (external(&mut spec), store::place(draft, &mut spec, "storageType"));
    let mut policy = spec.within("backupPolicy");
    let mut positive = |name: &str| policy.number(name).filter(|number| *number > 0);
    let (timeout, interval, keep) =
        (positive("timeoutInSecond"), positive("backupIntervalInSecond"), positive("maxBackups"));
    let keep = keep.filter(|_| interval.is_some());
    let Some(Place { mut repository, key, block, field }) = place else { return };
    if draft.around.is_served {
        let timeout_seconds = timeout.unwrap_or(60);
        let export =
            Export { external, path: key, timeout_seconds, interval_seconds: interval, keep };
        draft.task = Some(Task::Export { repository, export });
        return;
    }

    if interval.is_none() && status::is_spent(draft.kind, &draft.manifest["status"]) {
        return draft.note(
            Weight::LeftOut,
            "status",
            "it has run: restore what it stored with restore.file",
        );
    }
    if keep > Some(10_000) {
        policy.refuse(
            "maxBackups",
            "a BackupSchedule counts to 10,000: lower it, or set it to 0 to keep all",
        );
    }
    let why = format!(
        "the backups go under {key}.holdfast/ in Holdfast's format: `holdfast repo extract` gives a plain snapshot, \
         and so does serving the EtcdBackup itself"
    );
    spec.note(Weight::Changed, &format!("{block}.path"), why);
    if timeout.is_some() {
        policy.note(
            Weight::LeftOut,
            "timeoutInSecond",
            "a Backup takes as long as it needs: remove it",
        );
    }
    // A store with files and folders cannot have both under one name.
    repository[field]["prefix"] = json!(format!("{key}.holdfast"));
    let name = repository_name(draft.name());
    draft.add("Repository", &name, repository);
    let target =
        json!({"kind": Kind::Etcd, "name": format!("{name}-source"), "external": external});
    let mut native = json!({"target": target, "repository": name});
    let Some(seconds) = interval else { return draft.add("Backup", draft.name(), native) };
    native["schedule"] = json!(
        format!("@every {:#}", jiff::SignedDuration::from_secs(seconds.into()))
            .replace("h ", "h")
            .replace("m ", "m")
    );
    native["retention"] = json!(keep.map(|count| json!({"count": count})));
    draft.add("BackupSchedule", &short_name(draft.name()), native);
}

fn external(spec: &mut Fields) -> External {
    let tls_secret = spec.text("clientTLSSecret");
    let scheme = if tls_secret.is_some() { "https" } else { "http" };
    let complete = |given: &String| {
        let (scheme, address) = given.split_once("://").unwrap_or((scheme, given));
        let address = address.trim_end_matches('/');
        let has_port =
            address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let is_plain = address
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-._:[]".contains(letter));
        let url = format!("{scheme}://{address}{}", if has_port { "" } else { ":2379" });
        (is_plain && !address.is_empty() && ["http", "https"].contains(&scheme)).then_some(url)
    };
    let endpoints: Option<Vec<_>> = spec.words("etcdEndpoints").iter().map(complete).collect();
    let endpoints = endpoints.unwrap_or_default();
    if !(1..=9).contains(&endpoints.len()) {
        spec.refuse(
            "etcdEndpoints",
            "must be 1 to 9 URLs, such as http://example-client:2379: correct it",
        );
    }
    External { endpoints, tls_secret, image: None }
}

pub fn restore(draft: &mut Draft, mut spec: Fields) {
    spec = spec.vital();
    let cluster = spec.within("etcdCluster").required("name", "the name of an EtcdCluster");
    let Some(Place { mut repository, key, .. }) =
        store::place(draft, &mut spec, "backupStorageType")
    else {
        return;
    };
    if !draft.around.is_served && status::is_spent(draft.kind, &draft.manifest["status"]) {
        return draft.note(
            Weight::LeftOut,
            "status",
            "it has run, and a Restore would replace the data again: remove it",
        );
    }
    let name = repository_name(&format!("{}-restore", draft.name()));
    repository["readOnly"] = json!(true);
    draft.add("Repository", &name, repository);
    let target =
        json!({"kind": Kind::Etcd, "name": draft.database_of(OlderKind::EtcdCluster, &cluster)});
    draft.add("Restore", draft.name(), json!({"target": target, "repository": name, "file": key}));
}
