//! A pod that does one short job on a repository, since the operator contacts no address that a
//! user has named.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::Condition;
use holdfast_api::names::{annotation, path};
use holdfast_api::repository::Location;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::Context;
use crate::cluster::{Namespace, resource};
use crate::objects::{self, OWN_USER, Owner};

pub struct Errand<'a> {
    pub name: &'a str,
    pub owner: &'a Owner,
    pub location: &'a Location,
    /// A subcommand of `holdfast agent`, and what it takes after the repository.
    pub command: &'a str,
    pub argument: Option<String>,
    /// A fingerprint of all that the outcome depends on.
    pub inputs: &'a str,
}

pub enum Outcome {
    /// With what keeps the pod from running, as the end of a sentence.
    Pending(String),
    /// With its termination message.
    Succeeded(String),
    Failed(String),
}

impl Errand<'_> {
    /// Sees to it that there is a pod for these inputs, and says what has come of it.
    pub async fn advance(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        live: Option<&DynamicObject>,
    ) -> Result<Outcome> {
        let Some(pod) = live else {
            namespace.create(&self.pod(context, namespace)?).await?;
            return Ok(Outcome::Pending(String::new()));
        };
        let ended = &pod.data["status"]["containerStatuses"][0]["state"]["terminated"];
        let outdated =
            pod.annotations().get(annotation::REVISION).is_none_or(|inputs| inputs != self.inputs);
        if outdated || ended.is_null() && pod.data["status"]["phase"] == "Failed" {
            dismiss(namespace, live).await?;
            return Ok(Outcome::Pending(String::new()));
        }
        Ok(match ended["message"].as_str().or(ended["reason"].as_str()) {
            Some(message) if ended["exitCode"] == 0 => Outcome::Succeeded(message.into()),
            Some(why) => Outcome::Failed(why.trim().trim_start_matches("error: ").into()),
            None => Outcome::Pending(
                objects::pod_problem(pod).map_or(String::new(), |why| format!(": {why}")),
            ),
        })
    }

    fn pod(&self, context: &Context, namespace: Namespace) -> Result<DynamicObject> {
        let location = serde_json::to_string(self.location)?;
        let words = ["agent", self.command, "--namespace", namespace.name, &location];
        // The kubelet expands $(NAME) in arguments, and reads $$ as a plain $.
        let arguments =
            words.into_iter().chain(self.argument.as_deref()).map(|word| word.replace('$', "$$"));
        let mut container = objects::own_container("errand", &context.image, arguments.collect());
        container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");

        let secrets = [("credentials", path::CREDENTIALS), ("encryption", path::ENCRYPTION)]
            .into_iter()
            .zip(self.location.secrets());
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
        let mut pod = self.owner.object(&resource::<Pod>(), self.name, json!({"spec": spec}));
        pod.annotations_mut().insert(annotation::REVISION.into(), self.inputs.into());
        Ok(pod)
    }
}

pub async fn dismiss(namespace: Namespace<'_>, live: Option<&DynamicObject>) -> Result<()> {
    match live.filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
        Some(pod) => namespace.delete(pod, true).await,
        None => Ok(()),
    }
}

/// The finished pod is the timer for the next try, which comes later the longer `failing` has stood.
pub async fn repeat_later(
    namespace: Namespace<'_>,
    live: Option<&DynamicObject>,
    failing: Option<&Condition>,
) -> Result<()> {
    let failing_for =
        failing.and_then(|condition| objects::age(&json!(condition.last_transition_time)));
    let pause = (failing_for.unwrap_or_default() / 4)
        .clamp(Duration::from_secs(10), Duration::from_secs(600));
    let is_due = |pod: &&DynamicObject| {
        objects::age(
            &pod.data["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"],
        ) > Some(pause)
    };
    dismiss(namespace, live.filter(is_due)).await
}
