//! Between a database's pods, claims and record, and the planner's picture of them.

use std::time::Duration;

use anyhow::{Context as _, Result};
use holdfast_api::condition::Verdict;
use holdfast_api::database::{DeletionPolicy, Kind};
use holdfast_api::names::{CONTAINER, Names, annotation, key, label};
use holdfast_api::protocol::Bootstrap;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::{self as plan, Action};
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::aliases::Aliases;
use super::observe::Observed;
use super::spec::Database;
use super::{image, loss, pod, quota, storage, upgrade};
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, Owner, age, is_ready};
use crate::{Context, claims, pod_state, snapshots};

/// A restore that keeps failing should not keep the storage system busy.
const RENEWAL_PAUSE: Duration = Duration::from_secs(30);

pub async fn describe(
    context: &Context,
    database: &Database,
    observed: &Observed,
) -> Result<Vec<plan::Instance>> {
    let mut instances = Vec::new();
    for ordinal in observed.ordinals(database) {
        let (pod, claim) = (observed.pods.get(&ordinal), observed.claims.get(&ordinal));
        instances.push(plan::Instance {
            ordinal,
            claim: claim.map(|claim| plan::Pvc {
                deleting: claim.metadata.deletion_timestamp.is_some(),
                outdated: storage::is_outdated(database, observed, ordinal),
                unbound: claims::capacity(claim).is_none(),
            }),
            pod: pod.map(|pod| describe_pod(database, pod)).map(|pod| plan::Pod {
                outdated: pod.outdated || image::has_moved_tag(database, observed, ordinal),
                ..pod
            }),
            lost_for: match pod.filter(|pod| !is_ready(pod)) {
                Some(pod) => {
                    loss::lost_for(context, pod, claim, observed.record_map.reports.get(&ordinal))
                        .await?
                }
                None => None,
            },
        });
    }
    Ok(instances)
}

fn describe_pod(database: &Database, pod: &DynamicObject) -> plan::Pod {
    plan::Pod {
        uid: pod.uid().unwrap_or_default(),
        node: pod.data["spec"]["nodeName"].as_str().map(str::to_owned),
        image: pod.annotations().get(annotation::IMAGE).cloned().unwrap_or_default(),
        outdated: pod.annotations().get(annotation::REVISION)
            != Some(&database.pod_revision(&database.image)),
        restart_requested: database.restart.is_some()
            && pod.annotations().get(annotation::RESTART) != database.restart.as_ref(),
        deleting: pod.metadata.deletion_timestamp.is_some(),
        finished: matches!(pod.data["status"]["phase"].as_str(), Some("Failed" | "Succeeded")),
        ready: is_ready(pod),
        agent_runs: pod_state::container_status(pod, CONTAINER)["state"]["running"].is_object(),
        problem: pod_state::problem(pod),
        ..plan::Pod::default()
    }
}

/// Keeps the pods that run if the API server would refuse their successors, and says why.
pub async fn try_successor(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    instances: &mut [plan::Instance],
) -> Result<Option<Verdict>> {
    let is_due = |one: &&plan::Instance| {
        one.pod.as_ref().is_some_and(|pod| pod.outdated || pod.restart_requested)
    };
    let Some(&plan::Instance { ordinal, .. }) = instances.iter().find(is_due) else {
        return Ok(None);
    };
    let image = &database.image;
    let trial = pod::Instance {
        ordinal,
        claim_uid: "",
        snapshot: None,
        requested: image,
        image,
        old_image: None,
    };
    let objection = namespace.objection_to(&pod::build(context, database, &trial)).await?;
    let stands = |why: &String| !quota::fits_without(why, observed.pods.get(&ordinal));
    let Some(why) = objection.filter(stands) else { return Ok(None) };
    for pod in instances.iter_mut().flat_map(|instance| &mut instance.pod) {
        (pod.outdated, pod.restart_requested) = (false, false);
    }
    Ok(Some(Verdict::no(
        "PodRefused",
        format!("no pod is replaced, since a new one would be refused: {why}"),
    )))
}

pub async fn perform(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    action: &Action,
) -> Result<()> {
    tracing::info!(namespace = namespace.name, name = database.name, "{action:?}");
    let pod = |ordinal: &Ordinal| observed.pods.get(ordinal).context("the pod is gone");
    let claim = |ordinal: &Ordinal| observed.claims.get(ordinal).context("the claim is gone");
    let note = async |key: &str, entry: Option<String>| {
        let map =
            observed.get::<ConfigMap>(&database.names().record()).context("the record is gone")?;
        namespace.merge(map, json!({"data": {key: entry}})).await.map(drop)
    };
    match action {
        Action::CreateClaim(ordinal) => {
            let name = database.claim_names().instance(*ordinal);
            let mut claim = storage::new_claim(database, observed, &name);
            if !observed.volumes.ordinals(database.spec.instances).contains(ordinal) {
                claim.annotations_mut().insert(annotation::TEMPORARY.into(), "true".into());
            }
            // Once there is a database, the snapshot may be gone, and its log far behind.
            let decision = observed.record_map.decision.as_ref().filter(|_| !observed.has_data());
            if let Some(source) = decision.and_then(|decision| decision.bootstrap.snapshot()) {
                claim.data["spec"]["dataSource"] = objects::snapshot_source(&source.name);
                claim.annotations_mut().insert(annotation::SNAPSHOT.into(), source.id.clone());
            }
            namespace.create(&claim).await?;
        }
        // The primary of the volumes that a Restore has set aside must be gone before the next routes.
        Action::CreatePod { .. } if observed.outgoing.values().any(is_ready) => {}
        Action::CreatePod { ordinal, requested, image } => {
            let claim_uid = &claim(ordinal)?.uid().unwrap_or_default();
            let instance = pod::Instance {
                ordinal: *ordinal,
                claim_uid,
                snapshot: claim(ordinal)?
                    .annotations()
                    .get(annotation::SNAPSHOT)
                    .map(String::as_str),
                requested,
                image,
                old_image: upgrade::old_image(&observed.record_map, *ordinal),
            };
            namespace.create(&pod::build(context, database, &instance)).await?;
        }
        Action::DeletePod(ordinal) => namespace.delete(pod(ordinal)?, false).await?,
        Action::AbandonPod(ordinal) => namespace.delete(pod(ordinal)?, true).await?,
        Action::DeleteClaim(ordinal) => namespace.delete(claim(ordinal)?, false).await?,
        Action::Vacate(ordinal) => note(key::VACATING, ordinal.map(|one| one.to_string())).await?,
        Action::Request(request) => {
            note(key::REQUEST, Some(serde_json::to_string(request)?)).await?
        }
    }
    Ok(())
}

/// Deletes the claims that hold no data and will not get their snapshot's, so that they are made anew.
/// There is a `bootstrap` only until the database has data.
pub async fn renew_for_snapshot(
    namespace: Namespace<'_>,
    observed: &Observed,
    bootstrap: Option<&Bootstrap>,
) -> Result<()> {
    let wanted = bootstrap.and_then(Bootstrap::snapshot).map(|source| &source.id);
    for (ordinal, claim) in &observed.claims {
        let pod = observed.pods.get(ordinal);
        let report = observed
            .record_map
            .reports
            .get(ordinal)
            .filter(|report| pod.and_then(ResourceExt::uid).as_ref() == Some(&report.pod_uid));
        let is_spent = wanted.is_some()
            && report.is_some_and(|report| report.lacks_snapshot)
            && age(&json!(claim.metadata.creation_timestamp)) > Some(RENEWAL_PAUSE);
        // It would wait for ever for a snapshot that is gone.
        let (spec, made_from) =
            (&claim.data["spec"], claim.annotations().get(annotation::SNAPSHOT));
        let is_outdated = match spec["dataSource"]["name"].as_str() {
            _ if made_from.is_none() || !spec["volumeName"].is_null() => false,
            _ if bootstrap.is_some() => made_from != wanted,
            Some(name) if observed.has_data() => {
                snapshots::usable(namespace, name, made_from.map(String::as_str)).await?.is_err()
            }
            _ => false,
        };
        if is_spent || is_outdated {
            for object in [claim]
                .into_iter()
                .chain(pod)
                .filter(|one| one.metadata.deletion_timestamp.is_none())
                .collect::<Vec<_>>()
            {
                namespace.delete(object, false).await?;
            }
        }
    }
    Ok(())
}

/// Keeps the pods' roles and the owners as wanted.
pub async fn maintain(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    aliases: &Aliases,
    serving: bool,
) -> Result<()> {
    let staying = |object: &&DynamicObject| object.metadata.deletion_timestamp.is_none();
    // A role changes the read Service, and kube-proxy applies one change a second. In a failover,
    // that of the write Service must come first.
    let primary = observed
        .record_map
        .record
        .as_ref()
        .filter(|_| serving)
        .map(|record| record.primary.ordinal);
    for (ordinal, pod) in observed.pods.iter().filter(|(_, pod)| staying(pod)) {
        database.owner.set_owns(namespace, pod, true).await?;
        let role = if primary == Some(*ordinal) { "primary" } else { "replica" };
        let role = match primary.is_some() || observed.record_map.standby.is_some() {
            true => Some(role),
            false => pod.labels().get(label::ROLE).map(String::as_str),
        };
        if let Some(metadata) = aliases.relabel(database, pod, role) {
            namespace.merge(pod, json!({"metadata": metadata})).await?;
        }
    }
    for pod in observed.outgoing.values().filter(staying).collect::<Vec<_>>() {
        namespace.delete(pod, false).await?;
    }
    for (claims, kept) in [(&observed.claims, false), (&observed.kept, true)] {
        for claim in claims.values() {
            if claim.labels().contains_key(label::KEPT) != kept {
                namespace
                    .merge(
                        claim,
                        json!({"metadata": {"labels": {label::KEPT: kept.then_some("true")}}}),
                    )
                    .await?;
            }
        }
    }
    let names = database.names();
    let data = observed
        .secrets()
        .chain(observed.get::<ConfigMap>(&names.record()))
        .chain(observed.claims.values())
        .chain(observed.kept.values());
    for object in data.filter(staying).collect::<Vec<_>>() {
        database.owner.set_owns(namespace, object, database.deletes_data()).await?;
    }
    Ok(())
}

/// For a database that is otherwise left alone: `Retain` must hold as soon as the spec says so.
pub async fn retain_data(
    namespace: Namespace<'_>,
    kind: Kind,
    object: &DynamicObject,
) -> Result<()> {
    if object.data["spec"]["deletionPolicy"] == json!(DeletionPolicy::Delete) {
        return Ok(());
    }
    let owner = Owner::new(&kind.to_string(), object, label::DATABASE);
    let record = Names(&object.name_any()).record();
    for kind in [resource::<PersistentVolumeClaim>(), resource::<Secret>(), resource::<ConfigMap>()]
    {
        for live in namespace.list(&kind, &owner.selection()).await? {
            if kind.kind != ConfigMap::KIND || live.name_any() == record {
                owner.set_owns(namespace, &live, false).await?;
            }
        }
    }
    Ok(())
}
