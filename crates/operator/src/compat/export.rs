//! An EtcdBackup's runs. Its timer is its status, so a new operator goes on where the last one was.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::archive::whole_second;
use holdfast_api::backup::export::{Export, Exported};
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{COMPLETED, Reason, Unready, Verdict};
use holdfast_api::database::etcd::External;
use holdfast_api::fingerprint;
use holdfast_compat::short_name;
use holdfast_compat::status::is_spent;
use holdfast_plan::schedule::Timetable;
use holdfast_plan::task_pod::{self as steps, dismissal};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Manifest, RETRY, report};
use crate::Install;
use crate::account::Account;
use crate::controllers::RESTING;
use crate::kube_api::{Event, Namespace, Write};
use crate::task_pod::{self, TaskPod};

/// Fields of Holdfast's in the status: when the last run ended, and a fingerprint of its settings.
const ATTEMPTED_AT: &str = "lastAttemptDate";
const ATTEMPTED_WITH: &str = "lastAttemptSettings";

pub(super) struct Observed {
    /// A fingerprint of all that the manifest asks for.
    settings: String,
    pod_name: String,
    pod: Option<Pod>,
    /// Or why no run can start.
    store: Result<Location, Verdict>,
    account: Option<Account>,
}

pub(super) async fn observe(
    namespace: Namespace<'_>,
    manifest: &Manifest,
    repository: &Value,
    export: &Export,
) -> Result<Observed> {
    let (name, settings) = (
        short_name(&manifest.object.name_any()),
        fingerprint(json!([repository, export]).to_string()),
    );
    let (pod_name, mut store, mut account) =
        (format!("{name}-export"), location(&name, repository), None);
    if let Ok(location) = &store {
        if location.credentials_secret().is_none() {
            account = Account::find(namespace, External::KIND, &name).await?;
        }
        let secrets = location.secrets().into_iter().chain(export.external.tls_secret.clone());
        store = task_pod::find_secrets(namespace, secrets).await?.and(store);
    }
    Ok(Observed { settings, pod: namespace.get(&pod_name).await?, pod_name, store, account })
}

fn location(name: &str, repository: &Value) -> Result<Location, Verdict> {
    let spec = serde_json::from_value(repository.clone());
    let location = Location {
        name: name.into(),
        spec: spec.map_err(|error| {
            Verdict::no(Reason::InvalidStore, format!("correct the annotation: {error}"))
        })?,
    };
    // It would stand in the pod's arguments.
    match location.spec.cloud().and_then(|cloud| cloud.access().endpoint.as_ref()) {
        Some(address) if address.contains(['@', '?']) => Err(Verdict::no(
            Reason::InvalidStore,
            "the endpoint has a login or a query: remove that",
        )),
        _ => Ok(location),
    }
}

/// Returns when to look again.
pub(super) fn advance(
    install: &Install,
    manifest: &Manifest,
    export: &Export,
    observed: &Observed,
    status: &mut Value,
    writes: &mut Vec<Write>,
) -> Duration {
    let (live, wait) =
        (observed.pod.as_ref(), time_to_wait(manifest, export, &observed.settings, manifest.now));
    let (verdict, pause) = match manifest.owner.name_taken(live.map(|pod| pod as _)) {
        None if !wait.is_zero() => {
            writes.extend(task_pod::write(dismissal(live, manifest.now), live, |_| None));
            // A run of the older operator's has no settings to tell a later edit by.
            if !status[ATTEMPTED_WITH].is_string() {
                status[ATTEMPTED_WITH] = json!(observed.settings);
            }
            (None, wait)
        }
        None => (Some(run(install, manifest, export, observed, status, writes)), RETRY),
        taken => (taken, RETRY),
    };
    report::tell(manifest, status, COMPLETED, verdict);
    pause
}

fn run(
    install: &Install,
    Manifest { object, owner, now, .. }: &Manifest,
    export: &Export,
    observed: &Observed,
    status: &mut Value,
    writes: &mut Vec<Write>,
) -> Verdict {
    let (Observed { settings, pod_name: name, pod: live, account, .. }, before) =
        (observed, &object.data["status"]);
    // What the last settings failed of is not to be taken for this run's end.
    if before[ATTEMPTED_WITH] != *settings {
        status["Reason"] = json!("");
    }
    let location = match &observed.store {
        Ok(location) => Some(location),
        Err(obstacle) => return obstacle.clone(),
    };
    let (inputs, namespace) = (
        &fingerprint(json!([settings, before[ATTEMPTED_AT]]).to_string()),
        &object.namespace().unwrap_or_default(),
    );
    let (action, outcome) = steps::advance(
        live.as_ref(),
        inputs,
        Verdict::no(Reason::Running, format!("the pod {name} takes a snapshot")),
        *now,
    );
    let task = TaskPod {
        namespace,
        name,
        owner,
        location,
        account: account.as_ref(),
        command: "export",
        argument: Some(json!(export)),
    };
    writes.extend(task_pod::write(action, live.as_ref(), |inputs| {
        Some(task.build(install, inputs, |spec| task_pod::equip_for(&export.external, spec)))
    }));

    let date = json!(whole_second(*now));
    let verdict = match outcome.and_then(steps::answer) {
        Err(Unready::Waiting(running)) => return running,
        Ok(Exported { path, version, revision }) => {
            (status["etcdVersion"], status["etcdRevision"], status["lastSuccessDate"]) =
                (json!(version), json!(revision), date.clone());
            Verdict::yes(Reason::Stored, format!("the snapshot is {path}"))
        }
        Err(Unready::Failed(why)) => {
            writes.push(Write::event(
                object,
                Event { is_warning: true, reason: Reason::BackupFailed, id: inputs, message: &why },
                *now,
            ));
            Verdict::no(Reason::Failed, why)
        }
    };
    (status["succeeded"], status["Reason"]) =
        (json!(verdict.holds), json!(if verdict.holds { "" } else { &verdict.message }));
    (status[ATTEMPTED_AT], status[ATTEMPTED_WITH]) = (date, json!(settings));
    verdict
}

/// A single backup that has failed is tried again once its settings change, and a periodic one runs at once then.
fn time_to_wait(manifest: &Manifest, export: &Export, settings: &str, now: Timestamp) -> Duration {
    let status = &manifest.object.data["status"];
    let is_edited = status[ATTEMPTED_WITH].as_str().is_some_and(|last| last != settings);
    let Some(seconds) = export.interval_seconds else {
        let may_repeat = is_edited && status["succeeded"] != true;
        return if is_spent(manifest.kind, status) && !may_repeat {
            RESTING
        } else {
            Duration::ZERO
        };
    };
    let from = manifest.object.creation_timestamp().map_or(now, |time| time.0).as_second();
    let last =
        status[ATTEMPTED_AT].as_str().and_then(|date| date.parse().ok()).filter(|_| !is_edited);
    let next = last.and_then(|last| Timetable::Every { seconds: seconds.into(), from }.after(last));
    next.and_then(|next| next.duration_since(now).try_into().ok()).unwrap_or_default()
}
