//! An EtcdBackup's runs. Its timer is its status, so a new operator goes on where the last one was.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::archive::whole_second;
use holdfast_api::backup::export::{Export, Exported};
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{COMPLETED, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_compat::short_name;
use holdfast_compat::status::is_spent;
use holdfast_plan::schedule::Timetable;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Manifest, RETRY};
use crate::controllers::RESTING;
use crate::events::{self, Event};
use crate::kube_api::resource;
use crate::task_pod::{self, Outcome, TaskPod};

/// Fields of Holdfast's in the status: when the last run ended, and a fingerprint of its settings.
const ATTEMPTED_AT: &str = "lastAttemptDate";
const ATTEMPTED_WITH: &str = "lastAttemptSettings";

/// Returns when to look again.
pub(super) async fn advance(
    manifest: &Manifest<'_>,
    repository: &Value,
    export: &Export,
    status: &mut Value,
) -> Result<Duration> {
    let Manifest { namespace, object, owner, .. } = manifest;
    let (name, settings) =
        (short_name(&object.name_any()), fingerprint(json!([repository, export]).to_string()));
    let pod = format!("{name}-export");
    let live = namespace.get(&resource::<Pod>(), &pod).await?;
    let wait = time_to_wait(manifest, export, &settings, Timestamp::now());
    let (verdict, recheck) = match live.as_ref().and_then(|live| owner.conflict(live)) {
        Some(conflict) => (Some(Verdict::no("NameTaken", conflict)), RETRY),
        None if !wait.is_zero() => {
            task_pod::dismiss(*namespace, live.as_ref()).await?;
            // A run of the older operator's has no settings to tell a later edit by.
            if !status[ATTEMPTED_WITH].is_string() {
                status[ATTEMPTED_WITH] = json!(settings);
            }
            (None, wait)
        }
        None => {
            let run = Run { manifest, export, name, pod, settings };
            (Some(run.advance(repository, live.as_ref(), status).await?), RETRY)
        }
    };
    manifest.tell(status, COMPLETED, verdict);
    Ok(recheck)
}

struct Run<'a> {
    manifest: &'a Manifest<'a>,
    export: &'a Export,
    name: String,
    pod: String,
    settings: String,
}

impl Run<'_> {
    async fn advance(
        &self,
        repository: &Value,
        live: Option<&DynamicObject>,
        status: &mut Value,
    ) -> Result<Verdict> {
        let Run {
            manifest: Manifest { context, namespace, object, owner, .. },
            export,
            name,
            pod,
            settings,
        } = self;
        let before = &object.data["status"];
        // What the last settings failed of is not to be taken for this run's end.
        if before[ATTEMPTED_WITH] != *settings {
            status["Reason"] = json!("");
        }
        let location = match serde_json::from_value(repository.clone()) {
            Ok(spec) => Location { name: name.clone(), spec },
            Err(error) => {
                return Ok(Verdict::no("InvalidStore", format!("correct the annotation: {error}")));
            }
        };
        // It would stand in the pod's arguments.
        let endpoint = location.spec.cloud().and_then(|cloud| cloud.access().endpoint.as_ref());
        if endpoint.is_some_and(|address| address.contains(['@', '?'])) {
            return Ok(Verdict::no(
                "InvalidStore",
                "the endpoint has a login or a query: remove that",
            ));
        }
        let secrets = location.secrets().into_iter().chain(export.external.tls_secret.clone());
        if let Err(missing) = task_pod::find_secrets(*namespace, secrets.collect()).await? {
            return Ok(missing);
        }
        let task_pod = TaskPod {
            name: pod,
            owner,
            location: Some(&location),
            account: location.credentials_secret().is_none().then_some((Kind::Etcd, name)),
            command: "export",
            argument: Some(serde_json::to_string(export)?),
            inputs: &fingerprint(json!([settings, before[ATTEMPTED_AT]]).to_string()),
        };
        let equip = |spec: &mut Value| task_pod::equip_for_etcd(&export.external, spec);
        let date = json!(whole_second(Timestamp::now()));
        let verdict = match task_pod.advance_with(context, *namespace, live, equip).await? {
            Outcome::Pending(problem) => {
                return Ok(Verdict::no(
                    "Running",
                    format!("the pod {pod} takes a snapshot{problem}"),
                ));
            }
            Outcome::Succeeded(answer) => {
                let Exported { path, version, revision } = serde_json::from_str(&answer)?;
                (status["etcdVersion"], status["etcdRevision"]) = (json!(version), json!(revision));
                status["lastSuccessDate"] = date.clone();
                Verdict::yes("Stored", format!("the snapshot is {path}"))
            }
            Outcome::Failed(why) => {
                let news = Event {
                    is_warning: true,
                    reason: "BackupFailed",
                    id: task_pod.inputs,
                    message: &why,
                };
                events::record(*namespace, object, news).await;
                Verdict::no("Failed", why)
            }
        };
        (status["succeeded"], status["Reason"]) =
            (json!(verdict.holds), json!(if verdict.holds { "" } else { &verdict.message }));
        (status[ATTEMPTED_AT], status[ATTEMPTED_WITH]) = (date, json!(settings));
        Ok(verdict)
    }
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
