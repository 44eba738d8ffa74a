//! Trying a repository. A pod in its namespace does that, since the operator contacts no address
//! that a user has named.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{self, READY, Verdict};
use holdfast_api::fingerprint;
use holdfast_api::names::{self, annotation, path};
use holdfast_api::repository::{Location, RepositoryStatus};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::Context;
use crate::cluster::{Namespace, resource};
use crate::objects::{self, OWN_USER, Owner};

/// Returns the verdict, and the fingerprint of the settings that it is about.
pub async fn run(
    context: &Context,
    namespace: Namespace<'_>,
    owner: &Owner,
    location: &Location,
    previous: &RepositoryStatus,
    note: Option<String>,
) -> Result<(Verdict, Option<String>)> {
    let mut inputs = vec![json!(location)];
    for name in location.secrets() {
        let Some(secret) = namespace.get(&resource::<Secret>(), &name).await? else {
            return Ok((
                Verdict::no(
                    "SecretMissing",
                    format!("the Secret {name} does not exist: create it"),
                ),
                None,
            ));
        };
        inputs.push(json!([secret.uid(), secret.resource_version()]));
    }
    let settings = fingerprint(Value::from(inputs).to_string());
    let known = condition::find(&previous.conditions, READY)
        .filter(|_| previous.checked.as_ref() == Some(&settings));
    let works = Verdict::yes(
        "Checked",
        note.unwrap_or("a test object was written, read and deleted".into()),
    );

    let name = format!("{}-check", names::repository_server(&location.name));
    let live = namespace.get(&resource::<Pod>(), &name).await?;
    if let Some(conflict) = live.as_ref().and_then(|pod| owner.conflict(pod)) {
        return Ok((Verdict::no("NameTaken", conflict), None));
    }
    let passed = known.is_some_and(|ready| ready.status == "True");
    let mut problem = None;
    match live {
        None if passed => {}
        None => drop(
            namespace.create(&pod(context, namespace, owner, location, &name, &settings)?).await?,
        ),
        Some(pod) if pod.metadata.deletion_timestamp.is_some() => {}
        Some(pod) if passed || pod.annotations().get(annotation::REVISION) != Some(&settings) => {
            namespace.delete(&pod, true).await?;
        }
        Some(pod) => {
            let ended = &pod.data["status"]["containerStatuses"][0]["state"]["terminated"];
            if ended["exitCode"] == 0 {
                return Ok((works, Some(settings)));
            }
            // The failed pod is the timer for the next try, which comes later the longer it has failed.
            let failing_for = known
                .and_then(|ready| objects::age(&json!(ready.last_transition_time)))
                .unwrap_or_default();
            let pause = (failing_for / 4).clamp(Duration::from_secs(10), Duration::from_secs(600));
            if objects::age(&ended["finishedAt"]) > Some(pause)
                || ended.is_null() && pod.data["status"]["phase"] == "Failed"
            {
                namespace.delete(&pod, true).await?;
            }
            if let Some(why) = ended["message"].as_str().or(ended["reason"].as_str()) {
                let why = why.trim().trim_start_matches("error: ");
                return Ok((Verdict::no("CheckFailed", why), Some(settings)));
            }
            problem = objects::pod_problem(&pod);
        }
    }
    Ok(match known {
        Some(_) if passed => (works, Some(settings)),
        Some(failed) => (Verdict::no("CheckFailed", &failed.message), Some(settings)),
        None => (
            Verdict::no(
                "Checking",
                format!(
                    "the pod {name} is trying the store{}",
                    problem.map_or(String::new(), |why| format!(": {why}"))
                ),
            ),
            None,
        ),
    })
}

fn pod(
    context: &Context,
    namespace: Namespace,
    owner: &Owner,
    location: &Location,
    name: &str,
    settings: &str,
) -> Result<DynamicObject> {
    // The kubelet expands $(NAME) in arguments, and reads $$ as a plain $.
    let text = serde_json::to_string(location)?.replace('$', "$$");
    let arguments = json!(["agent", "check-repository", "--namespace", namespace.name, text]);
    let mut container = objects::own_container("check", &context.image, arguments);
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");

    let secrets = [("credentials", path::CREDENTIALS), ("encryption", path::ENCRYPTION)]
        .into_iter()
        .zip(location.secrets());
    let (mounts, volumes): (Vec<_>, Vec<_>) = secrets
        .map(|((name, folder), secret)| {
            (
                json!({"name": name, "mountPath": folder}),
                json!({"name": name, "secret": {"secretName": secret}}),
            )
        })
        .unzip();
    container["volumeMounts"] = mounts.into();
    let spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": objects::pod_security(OWN_USER),
        "containers": [container],
        "volumes": volumes,
    });
    let mut pod = owner.object(&resource::<Pod>(), name, json!({"spec": spec}));
    pod.annotations_mut().insert(annotation::REVISION.into(), settings.into());
    Ok(pod)
}
