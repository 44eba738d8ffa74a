//! A pod that does one short job on a repository, since the operator contacts no address that a
//! user has named.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{Condition, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::database::etcd::External;
use holdfast_api::names::{annotation, path};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::account::Account;
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, OWN_USER, Owner};
use crate::{Context, pod_state};

pub const CONTAINER: &str = "errand";
/// Linux takes none of more than 128 KiB, so a longer one goes in pieces.
const LONGEST_ARGUMENT: usize = 100_000;

pub struct TaskPod<'a> {
    pub name: &'a str,
    pub owner: &'a Owner,
    /// The drill of a snapshot may have none.
    pub location: Option<&'a Location>,
    /// The database that it works for, whose ServiceAccount it runs as if there is one.
    pub account: Option<(Kind, &'a str)>,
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

impl TaskPod<'_> {
    /// Sees to it that there is a pod for these inputs, and says what has come of it.
    pub async fn advance(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        live: Option<&DynamicObject>,
    ) -> Result<Outcome> {
        self.advance_with(context, namespace, live, |_| {}).await
    }

    /// The same, where `adapt` changes the spec of a new pod.
    pub async fn advance_with(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        live: Option<&DynamicObject>,
        adapt: impl FnOnce(&mut Value),
    ) -> Result<Outcome> {
        let Some(pod) = live else {
            let mut pod = self.pod(context, namespace)?;
            adapt(&mut pod.data["spec"]);
            context.settings.localise(&mut pod.data["spec"]);
            if let Some((kind, name)) = self.account
                && let Some(account) = Account::find(namespace, kind, name).await?
            {
                account.assign(&mut pod);
            }
            namespace.create(&pod).await?;
            return Ok(Outcome::Pending(String::new()));
        };
        let ended = ending(pod);
        let outdated =
            pod.annotations().get(annotation::REVISION).is_none_or(|inputs| inputs != self.inputs);
        // A pod that was evicted or deleted has found out nothing, unless it had finished.
        let disrupted = pod.metadata.deletion_timestamp.is_some()
            || pod.data["status"]["reason"] == "Evicted"
            || objects::condition(pod, "DisruptionTarget")["status"] == "True";
        if outdated
            || disrupted && ended["exitCode"] != 0
            || ended.is_null() && pod.data["status"]["phase"] == "Failed"
        {
            dismiss(namespace, live).await?;
            return Ok(Outcome::Pending(String::new()));
        }
        Ok(match ended["message"].as_str().or(ended["reason"].as_str()) {
            Some(message) if ended["exitCode"] == 0 => Outcome::Succeeded(message.into()),
            Some(why) => Outcome::Failed(why.trim().into()),
            None => Outcome::Pending(
                pod_state::problem(pod).map_or(String::new(), |why| format!(": {why}")),
            ),
        })
    }

    fn pod(&self, context: &Context, namespace: Namespace) -> Result<DynamicObject> {
        let location = serde_json::to_string(&self.location)?;
        let words = ["agent", self.command, "--namespace", namespace.name, "--", &location];
        let mut rest = self.argument.as_deref().unwrap_or_default();
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(LONGEST_ARGUMENT));
            Some(piece).filter(|piece| !piece.is_empty())
        });
        // The kubelet expands $(NAME) in arguments, and reads $$ as a plain $.
        let arguments = words.into_iter().chain(pieces).map(|word| word.replace('$', "$$"));
        let mut container = objects::own_container(CONTAINER, &context.image, arguments.collect());

        let mount = |(number, secret): (usize, String)| {
            let name = format!("secret-{number}");
            (
                json!({"name": name, "mountPath": format!("{}/{secret}", path::SECRETS)}),
                json!({"name": name, "secret": {"secretName": secret}}),
            )
        };
        let (mounts, volumes): (Vec<_>, Vec<_>) =
            self.location.into_iter().flat_map(Location::secrets).enumerate().map(mount).unzip();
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

/// The Secrets that a pod is to mount, or the one that it would wait for.
pub async fn find_secrets(
    namespace: Namespace<'_>,
    names: BTreeSet<String>,
) -> Result<Result<Vec<DynamicObject>, Verdict>> {
    let mut found = Vec::new();
    for name in names {
        let Some(secret) = namespace.get(&resource::<Secret>(), &name).await? else {
            let why = format!("the Secret {name} does not exist: create it");
            return Ok(Err(Verdict::no("SecretMissing", why)));
        };
        found.push(secret);
    }
    Ok(Ok(found))
}

/// How its container ended, once it has.
pub fn ending(pod: &DynamicObject) -> &Value {
    &pod_state::container_status(pod, CONTAINER)["state"]["terminated"]
}

fn add_volume(spec: &mut Value, name: &str, path: &str, kind: &str, source: Value) {
    objects::append(&mut spec["volumes"], [json!({"name": name, kind: source})]);
    let mount = json!({"name": name, "mountPath": path});
    objects::append(&mut spec["containers"][0]["volumeMounts"], [mount]);
}

/// Gives an errand's pod room for a file.
pub fn add_scratch(spec: &mut Value) {
    add_volume(spec, "data", path::VOLUME, "emptyDir", json!({}));
}

/// Gives it what it needs to take a snapshot.
pub fn equip_for_etcd(external: &External, spec: &mut Value) {
    add_scratch(spec);
    if let Some(name) = &external.tls_secret {
        add_volume(spec, "tls", path::TLS, "secret", json!({"secretName": name}));
    }
}

pub async fn dismiss(namespace: Namespace<'_>, live: Option<&DynamicObject>) -> Result<()> {
    // On a lost node, one that someone else has deleted never ends.
    let lingers = |pod: &&DynamicObject| {
        objects::age(&json!(pod.metadata.deletion_timestamp))
            .is_none_or(|overdue| overdue > Duration::from_secs(10))
    };
    match live.filter(lingers) {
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
    let is_due = |pod: &&DynamicObject| objects::age(&ending(pod)["finishedAt"]) > Some(pause);
    dismiss(namespace, live.filter(is_due)).await
}
