//! The objects that serve a `volume` repository.

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::Verdict;
use holdfast_api::names::{self, annotation, path, port};
use holdfast_api::protocol::Disk;
use holdfast_net::{Authority, certificate};
use holdfast_plan::certificates::AUTHORITY_RENEWAL;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Secret, Service};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::room;
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, OWN_USER, Owner};
use crate::{Context, claims, pod_state};

const SERVER_LABEL: &str = "holdfast.dev/repository-server";

#[derive(Default)]
pub struct Served {
    pub waiting: Option<Verdict>,
    /// What of `spec.volume` its claim cannot follow.
    pub note: Option<String>,
    /// Once the server runs.
    pub disk: Option<Result<Disk>>,
}

pub async fn ensure(
    context: &Context,
    namespace: Namespace<'_>,
    owner: &Owner,
    location: &Location,
    last: Option<Disk>,
) -> Result<Served> {
    let name = names::repository_server(&location.name);
    let resources = [
        resource::<PersistentVolumeClaim>(),
        resource::<Secret>(),
        resource::<Service>(),
        resource::<Deployment>(),
    ];
    let [_, secret, service, deployment] = &resources;
    let Some(storage) = &location.spec.volume else {
        // It may have been a volume before. That claim stays, with its backups.
        for resource in [service, deployment] {
            if let Some(live) =
                namespace.get(resource, &name).await?.filter(|live| owner.conflict(live).is_none())
            {
                namespace.delete(&live, false).await?;
            }
        }
        return Ok(Served::default());
    };
    let live = futures::future::try_join_all(
        resources.iter().map(|resource| namespace.get(resource, &name)),
    )
    .await?;
    if let Some(conflict) = live.iter().flatten().find_map(|live| owner.conflict(live)) {
        return Ok(Served {
            waiting: Some(Verdict::no("NameTaken", conflict)),
            ..Served::default()
        });
    }

    let host = format!("{name}.{}.svc", namespace.name);
    let disk = match &live[..] {
        [_, Some(secret), Some(service), Some(pods)] if objects::is_rolled_out(pods) => {
            Some(room::measure(&host, service, secret, last).await)
        }
        _ => None,
    };
    let note = match &live[0] {
        Some(claim) => {
            let known = disk.as_ref().and_then(|disk| disk.as_ref().ok());
            claims::fit(namespace, claim, &room::in_force(storage, claim, known)?).await?
        }
        None => namespace.create(&owner.claim(&name, &storage.volume)).await.map(|_| None)?,
    };
    let secret = match live[1].clone() {
        Some(secret) if !is_ending(&secret) => secret,
        ending => {
            if let Some(ending) = ending {
                namespace.delete(&ending, false).await?;
            }
            // The authority signs this one certificate, and its key is dropped.
            let identity = Authority::generate()?.issue(&[host])?;
            namespace
                .create(&owner.object(secret, &name, json!({"stringData": identity.entries()})))
                .await?
        }
    };
    let selector = json!({SERVER_LABEL: location.name});
    let ports = json!([{"name": "https", "port": port::PEERS}]);
    let wanted =
        owner.object(service, &name, json!({"spec": {"selector": selector, "ports": ports}}));
    objects::ensure(namespace, live[2].as_ref(), wanted).await?;

    let mut labels = owner.labels.clone();
    labels.insert(SERVER_LABEL.into(), location.name.clone());
    let metadata = json!({"labels": labels, "annotations": {annotation::REVISION: secret.uid()}});
    let mut spec = json!({
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": selector},
        "template": {"metadata": metadata, "spec": pod(&context.image, &name)},
    });
    context.settings.localise(&mut spec["template"]["spec"]);
    let wanted = owner.object(deployment, &name, json!({"spec": spec}));
    let deployment = objects::ensure(namespace, live[3].as_ref(), wanted).await?;

    if objects::is_rolled_out(&deployment) {
        return Ok(Served { waiting: None, note, disk });
    }
    let pods = namespace.list(&resource::<Pod>(), &owner.selection()).await?;
    let why = pod_state::deployment_problem(&deployment, &pods).unwrap_or("it is starting".into());
    let waiting = Verdict::no("ServerNotReady", format!("waiting for the pod of {name}: {why}"));
    Ok(Served { waiting: Some(waiting), note, disk })
}

fn is_ending(secret: &DynamicObject) -> bool {
    let pem = objects::secret_entries(secret).ok().and_then(|mut all| all.remove("tls.crt"));
    let end = pem.and_then(|pem| certificate::expiry(&pem).ok());
    end.is_some_and(|end| end.duration_since(Timestamp::now()) < AUTHORITY_RENEWAL)
}

fn pod(image: &str, name: &str) -> Value {
    let mut container =
        objects::own_container("repository", image, json!(["agent", "serve-repository"]));
    container["readinessProbe"] = json!({"tcpSocket": {"port": port::PEERS}, "periodSeconds": 1});
    container["volumeMounts"] = json!([{"name": "data", "mountPath": path::VOLUME}, {"name": "tls", "mountPath": path::TLS}]);
    json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": objects::pod_security(OWN_USER),
        "containers": [container],
        "volumes": [
            {"name": "data", "persistentVolumeClaim": {"claimName": name}},
            {"name": "tls", "secret": {"secretName": name}},
        ],
    })
}
