//! A pod that does one short job on a repository, since the operator contacts no address that a
//! user has named.

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::etcd::External;
use holdfast_api::names::{annotation, path};
use holdfast_plan::task_pod::{Action, CONTAINER};
use k8s_openapi::api::core::v1::{Pod, PodSpec, Secret};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::Install;
use crate::account::Account;
use crate::kube_api::{Namespace, Write};
use crate::objects::Owner;
use crate::render::pod::{self, OWN_USER, attach};

/// Linux takes none of more than 128 KiB, so a longer one goes in pieces.
const LONGEST_ARGUMENT: usize = 100_000;

pub struct TaskPod<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub owner: &'a Owner,
    /// The drill of a snapshot may have none.
    pub location: Option<&'a Location>,
    /// That of the database that it works for.
    pub account: Option<&'a Account>,
    /// A subcommand of `holdfast agent`, and what it takes after the repository.
    pub command: &'a str,
    pub argument: Option<Value>,
}

/// `build` makes the pod for a fingerprint of its inputs.
pub fn write(
    action: Option<Action>,
    live: Option<&Pod>,
    build: impl FnOnce(&str) -> Option<Pod>,
) -> Option<Write> {
    match action? {
        Action::Start(inputs) => build(&inputs).as_ref().map(Write::create),
        Action::Dismiss => live.map(Write::abandon),
    }
}

impl TaskPod<'_> {
    /// `adapt` adds what is particular to the task.
    pub fn build(&self, install: &Install, inputs: &str, adapt: impl FnOnce(&mut PodSpec)) -> Pod {
        let (location, argument) =
            (json!(self.location).to_string(), self.argument.as_ref().map(Value::to_string));
        let words = ["agent", self.command, "--namespace", self.namespace, "--", &location];
        let mut rest = argument.as_deref().unwrap_or_default();
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(LONGEST_ARGUMENT));
            Some(piece).filter(|piece| !piece.is_empty())
        });
        let container = pod::own_container(
            CONTAINER,
            &install.image,
            words.into_iter().chain(pieces).map(pod::verbatim),
        );
        let mut spec = PodSpec {
            restart_policy: Some("Never".into()),
            automount_service_account_token: Some(false),
            ..pod::restricted(OWN_USER, container)
        };
        for (number, secret) in self.location.into_iter().flat_map(Location::secrets).enumerate() {
            attach(
                &mut spec,
                pod::secret(&format!("secret-{number}"), &secret, None),
                &format!("{}/{secret}", path::SECRETS),
            );
        }
        adapt(&mut spec);
        install.settings.localise(&mut spec);
        let mut pod =
            Pod { metadata: self.owner.metadata(self.name), spec: Some(spec), status: None };
        pod.annotations_mut().insert(annotation::REVISION.into(), inputs.into());
        self.account.inspect(|account| account.assign(&mut pod));
        pod
    }
}

/// The Secrets that a pod is to mount, or the one that it would wait for.
pub type Mounted = Result<Vec<Secret>, Verdict>;

pub async fn find_secrets(
    namespace: Namespace<'_>,
    names: impl IntoIterator<Item = String>,
) -> Result<Mounted> {
    let mut found = Vec::new();
    for name in names {
        let Some(secret) = namespace.get(&name).await? else {
            return Ok(Err(Verdict::no(
                Reason::SecretMissing,
                format!("the Secret {name} does not exist: create it"),
            )));
        };
        found.push(secret);
    }
    Ok(Ok(found))
}

/// Gives a task room for a file.
pub fn add_scratch(spec: &mut PodSpec) {
    attach(spec, pod::scratch("data"), path::VOLUME);
}

/// Gives it what it needs to take a snapshot of a cluster that Holdfast does not run.
pub fn equip_for(external: &External, spec: &mut PodSpec) {
    add_scratch(spec);
    if let Some(name) = &external.tls_secret {
        attach(spec, pod::secret("tls", name, None), path::TLS);
    }
}
