//! Trying a repository, whenever its settings or its Secrets change.

use anyhow::Result;
use holdfast_api::backup::repository::{Location, RepositoryStatus};
use holdfast_api::condition::{self, READY, Verdict};
use holdfast_api::fingerprint;
use holdfast_api::names;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::Context;
use crate::kube_api::{Namespace, resource};
use crate::objects::Owner;
use crate::task_pod::{self, Outcome, TaskPod};

/// Returns the verdict, and the fingerprint of the settings that it is about.
pub async fn run(
    context: &Context,
    namespace: Namespace<'_>,
    owner: &Owner,
    location: &Location,
    previous: &RepositoryStatus,
    note: Option<String>,
) -> Result<(Verdict, Option<String>)> {
    let secrets = match task_pod::find_secrets(namespace, location.secrets()).await? {
        Ok(secrets) => secrets,
        Err(missing) => return Ok((missing, None)),
    };
    let mut inputs = vec![json!(location)];
    inputs.extend(secrets.iter().map(|secret| json!([secret.uid(), secret.resource_version()])));
    let settings = fingerprint(Value::from(inputs).to_string());
    let known = condition::find(&previous.conditions, READY)
        .filter(|_| previous.checked.as_ref() == Some(&settings));
    let workload = location.credentials_secret().is_none();
    let (reason, done) = match location.spec.read_only {
        _ if workload => (
            "NotChecked",
            "each database signs in as its own ServiceAccount, so only their use can try it",
        ),
        true => ("Checked", "it was listed"),
        false => ("Checked", "a test object was written, read and deleted"),
    };
    let warning = location.encryption_secret().map_or(String::new(), |secret| {
        format!(". Keep a copy of the Secret {secret} outside the cluster: without it, nothing can be restored")
    });
    let works = Verdict::yes(reason, note.unwrap_or(done.into()) + &warning);

    let name = format!("{}-check", names::repository_server(&location.name));
    let live = namespace.get(&resource::<Pod>(), &name).await?;
    let live = live.as_ref();
    if let Some(conflict) = live.and_then(|pod| owner.conflict(pod)) {
        return Ok((Verdict::no("NameTaken", conflict), None));
    }
    if workload || known.is_some_and(|ready| ready.status == "True") {
        task_pod::dismiss(namespace, live).await?;
        return Ok((works, Some(settings)));
    }
    let task_pod = TaskPod {
        name: &name,
        owner,
        location: Some(location),
        account: None,
        command: "check-repository",
        argument: None,
        inputs: &settings,
    };
    let verdict = match (task_pod.advance(context, namespace, live).await?, known) {
        (Outcome::Succeeded(_), _) => works,
        (Outcome::Failed(why), _) => {
            task_pod::repeat_later(namespace, live, known).await?;
            Verdict::no("CheckFailed", why)
        }
        (Outcome::Pending(_), Some(failed)) => Verdict::no("CheckFailed", &failed.message),
        (Outcome::Pending(problem), None) => {
            return Ok((
                Verdict::no("Checking", format!("the pod {name} is trying the store{problem}")),
                None,
            ));
        }
    };
    Ok((verdict, Some(settings)))
}
