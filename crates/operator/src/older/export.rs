//! An EtcdBackup's runs. Its timer is its status, so a new operator goes on where the last one was.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{self, COMPLETED, Verdict};
use holdfast_api::export::{Export, Exported};
use holdfast_api::fingerprint;
use holdfast_api::repository::Location;
use holdfast_compat::short_name;
use holdfast_compat::status::{conditions_in, is_spent};
use holdfast_plan::schedule::Timetable;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Manifest, RETRY};
use crate::cluster::resource;
use crate::controllers::RESTING;
use crate::errand::{self, Errand, Outcome};
use crate::events::{self, News};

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
    let Manifest { context, namespace, object, owner, .. } = manifest;
    let (before, now, name) =
        (&object.data["status"], Timestamp::now(), short_name(&object.name_any()));
    let (settings, pod) =
        (fingerprint(json!([repository, export]).to_string()), format!("{name}-export"));
    let live = namespace.get(&resource::<Pod>(), &pod).await?;
    let tell = |status: &mut Value, verdict: Option<Verdict>| {
        let last = conditions_in(before);
        let told = verdict.map(|verdict| verdict.to_condition(COMPLETED, &last, None, now));
        let told = told.or(condition::find(&last, COMPLETED).cloned());
        crate::objects::append(&mut status["conditions"], told.map(|one| json!(one)));
    };
    if let Some(conflict) = live.as_ref().and_then(|live| owner.conflict(live)) {
        tell(status, Some(Verdict::no("NameTaken", conflict)));
        return Ok(RETRY);
    }
    let wait = time_to_wait(manifest, export, &settings, now);
    if !wait.is_zero() {
        tell(status, None);
        return errand::dismiss(*namespace, live.as_ref()).await.map(|()| wait);
    }
    // What the last settings failed of is not to be taken for this run's end.
    if before[ATTEMPTED_WITH] != settings {
        status["Reason"] = json!("");
    }

    let location = match serde_json::from_value(repository.clone()) {
        Ok(spec) => Location { name: name.clone(), spec },
        Err(error) => {
            tell(
                status,
                Some(Verdict::no("InvalidStore", format!("correct the annotation: {error}"))),
            );
            return Ok(RESTING);
        }
    };
    for secret in location.secrets().iter().chain(&export.external.tls_secret) {
        if namespace.get(&resource::<Secret>(), secret).await?.is_none() {
            tell(
                status,
                Some(Verdict::no(
                    "SecretMissing",
                    format!("the Secret {secret} does not exist: create it"),
                )),
            );
            return Ok(RETRY);
        }
    }
    let errand = Errand {
        name: &pod,
        owner,
        location: Some(&location),
        account: location.credentials_secret().is_none().then_some(&name),
        command: "export",
        argument: Some(serde_json::to_string(export)?),
        inputs: &fingerprint(json!([settings, before[ATTEMPTED_AT]]).to_string()),
    };
    let equip = |spec: &mut Value| errand::equip_for_etcd(&export.external, spec);
    let date = json!(now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string());
    let verdict = match errand.advance_with(context, *namespace, live.as_ref(), equip).await? {
        Outcome::Pending(problem) => {
            tell(
                status,
                Some(Verdict::no("Running", format!("the pod {pod} takes a snapshot{problem}"))),
            );
            return Ok(RETRY);
        }
        Outcome::Succeeded(answer) => {
            let Exported { path, version, revision } = serde_json::from_str(&answer)?;
            (status["etcdVersion"], status["etcdRevision"]) = (json!(version), json!(revision));
            status["lastSuccessDate"] = date.clone();
            Verdict::yes("Stored", format!("the snapshot is {path}"))
        }
        Outcome::Failed(why) => {
            let news =
                News { is_warning: true, reason: "BackupFailed", id: errand.inputs, message: &why };
            events::record(*namespace, object, news).await;
            Verdict::no("Failed", why)
        }
    };
    (status["succeeded"], status["Reason"]) =
        (json!(verdict.holds), json!(if verdict.holds { "" } else { &verdict.message }));
    (status[ATTEMPTED_AT], status[ATTEMPTED_WITH]) = (date, json!(settings));
    tell(status, Some(verdict));
    Ok(RETRY)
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
