//! The `volume` Repository that a schedule makes where none is named. It outlives the schedule.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::backup::archive::whole_second;
use holdfast_api::condition::{self, READY, Verdict};
use holdfast_api::names::{self, Names, label};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::Schedule;
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, Owner};

const FAILED: &str = "SetUpFailed";
/// A set-up has failed if it is refused, or has no volume after this long.
const PATIENCE: Duration = Duration::from_secs(600);
const PAUSE: SignedDuration = SignedDuration::from_secs(20);

/// Returns its name.
pub(super) async fn ensure(
    schedule: &mut Schedule<'_>,
    database: &DynamicObject,
) -> Result<Result<String, Verdict>> {
    let (namespace, target) = (schedule.namespace, &schedule.spec.target);
    let (name, owner) = (
        Names(&target.name).own_repository(),
        Owner::new(&target.kind.to_string(), database, label::DATABASE),
    );
    if schedule.status.retry_at.as_ref().is_some_and(|time| time.0 > schedule.now) {
        let failed = condition::find(&schedule.status.conditions, READY);
        return Ok(Err(Verdict::no(FAILED, failed.map_or("", |failed| &failed.message))));
    }
    schedule.status.retry_at = None;
    let Some(live) = namespace.get(&resource::<Repository>(), &name).await? else {
        // Under a quota, the database's own volume comes first.
        if database.data["status"]["lineage"].is_null() {
            let why = format!("the {} {} has no data yet", target.kind, target.name);
            return Ok(Err(Verdict::no("WaitingForDatabase", why)));
        }
        let storage = &database.data["spec"]["storage"];
        let spec = json!({"volume": {"size": storage["size"], "className": storage["className"], "growTo": storage["growTo"]}});
        namespace
            .create(&owner.kept_object(&resource::<Repository>(), &name, json!({"spec": spec})))
            .await?;
        return Ok(Ok(name));
    };
    if let Some(conflict) = owner.conflict(&live) {
        return Ok(Err(Verdict::no(
            "NameTaken",
            format!("{conflict}. To use it, name it in spec.repository"),
        )));
    }

    let ready = objects::condition(&live, READY);
    let refused = ready["reason"] == "ApplyFailed" || ready["reason"] == "NameTaken";
    let overdue = ready["status"] == "False"
        && objects::age(&json!(live.metadata.creation_timestamp)) > Some(PATIENCE);
    if !(refused || overdue) || !withdraw(namespace, &live).await? {
        return Ok(Ok(name));
    }
    schedule.status.retry_at = Some(whole_second(schedule.now + PAUSE));
    let why = ready["message"].as_str().unwrap_or_default();
    Ok(Err(Verdict::no(
        FAILED,
        format!("cannot make the Repository {name}, and will try again: {why}"),
    )))
}

/// Removes a Repository and its claim, if nobody has changed it and it has never had a volume.
async fn withdraw(namespace: Namespace<'_>, repository: &DynamicObject) -> Result<bool> {
    let name = names::repository_server(&repository.name_any());
    let owner = Owner::new("Repository", repository, label::REPOSITORY);
    let claim = namespace.get(&resource::<PersistentVolumeClaim>(), &name).await?;
    let claim = claim.filter(|claim| owner.conflict(claim).is_none());
    let is_new_and_empty = |claim: &DynamicObject| {
        claim.data["spec"]["volumeName"].is_null()
            && claim.creation_timestamp() >= repository.creation_timestamp()
    };
    if repository.metadata.generation != Some(1) || !claim.iter().all(is_new_and_empty) {
        return Ok(false);
    }
    namespace.delete(repository, false).await?;
    if let Some(claim) = claim {
        namespace.delete(&claim, false).await?;
    }
    Ok(true)
}
