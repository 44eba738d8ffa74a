//! From a Restore's action to writes.

use holdfast_api::backup::restore::Choice;
use holdfast_api::database::pod_template;
use holdfast_api::names::{Names, annotation, key, label};
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::restore::{Action, Switch};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use crate::kube_api::{Live, Write};
use crate::objects::{Owner, any, reference_to};

pub fn of(
    observed @ Observed { view, staging, .. }: &Observed,
    action: Option<Action>,
) -> Vec<Write> {
    let restore = reference_to(&view.restore.api_resource(), &view.restore.metadata);
    let removal = |live: &dyn Live| {
        let is_its =
            live.metadata().owner_references.iter().flatten().any(|owner| *owner == restore);
        (is_its && live.metadata().deletion_timestamp.is_none()).then(|| Write::delete(live))
    };
    let stop = any(&staging.object).and_then(removal);
    match action {
        None => Vec::new(),
        Some(Action::CreateStaging { first, choice }) => {
            manifest(observed, restore, first, &choice).iter().map(Write::create).collect()
        }
        Some(Action::HandOver) => {
            let Some(database) = &view.database else { return Vec::new() };
            let mut labels =
                Owner::of_database(view.restore.spec.target.kind, &database.metadata).labels;
            labels.insert(label::KEPT.into(), "true".into());
            let change = json!({"metadata": {"labels": labels, "ownerReferences": null}});
            staging
                .claims
                .iter()
                .map(|claim| Write::merge(claim, change.clone()))
                .chain(stop)
                .collect()
        }
        Some(Action::Switch(switch)) => commit(observed, &switch).into_iter().collect(),
        Some(Action::CleanUp) => {
            let claims = staging.claims.iter().filter_map(|one| removal(one));
            let rest = staging
                .secrets
                .iter()
                .filter_map(|one| removal(one))
                .chain(staging.maps.iter().filter_map(|one| removal(one)));
            stop.into_iter().chain(claims).chain(rest).collect()
        }
    }
}

/// The target's spec, whatever its kind, but for what holds only for the target.
fn manifest(
    Observed { view, target, staging, .. }: &Observed,
    owner: OwnerReference,
    first: Ordinal,
    choice: &Choice,
) -> Option<DynamicObject> {
    let (kind, name, mut spec) = (
        view.restore.spec.target.kind,
        &view.restore.spec.target.name,
        target.as_ref()?.data["spec"].clone(),
    );
    kind.leave_out_of_copy(&mut spec);
    pod_template::rename(&mut spec, name, &staging.name);
    if let Some(build) = &view.record_map.build {
        spec["image"] = json!(build.resolved);
    }
    // The spec may ask for an upgrade that has not happened.
    if let Some(major) = view.record_map.major() {
        spec["version"] = json!(major.to_string());
    }
    (spec["restore"], spec["backup"], spec["deletionPolicy"]) =
        (json!(choice), json!(null), json!("Retain"));

    let mut manifest =
        DynamicObject::new(&staging.name, &kind.resource()).data(json!({"spec": spec}));
    manifest.annotations_mut().insert(annotation::PREPARES.into(), Names(name).instance(first));
    manifest.owner_references_mut().push(owner);
    Some(manifest)
}

fn commit(
    Observed { view, record: map, .. }: &Observed,
    Switch { volumes, record, kept }: &Switch,
) -> Option<Write> {
    let data = json!({
        key::RECORD: json!(record).to_string(),
        key::GENERATION: record.generation.to_string(),
        key::VOLUMES: json!(volumes).to_string(),
        key::kept(volumes.first): null,
        key::kept(kept.volumes.first): json!(kept).to_string(),
        key::REQUEST: null,
        key::CREATED_FOR: view.database.as_ref()?.metadata.uid,
        key::SWITCHED_BY: view.restore.uid(),
    });
    Some(Write::amend(map.as_ref()?, json!({"data": data})))
}
