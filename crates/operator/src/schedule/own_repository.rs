//! The `volume` Repository that a schedule makes where none is named. It outlives the schedule.

use std::time::Duration;

use holdfast_api::Repository;
use holdfast_api::backup::archive::whole_second;
use holdfast_api::backup::repository::RepositorySpec;
use holdfast_api::condition::{self, READY, Reason, Verdict};
use holdfast_api::database::AnyDatabase;
use holdfast_api::names::label;
use holdfast_plan::kubernetes::{age, pvc};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::plan::Plan;
use crate::kube_api::Write;
use crate::objects::Owner;

/// A set-up has failed if it is refused, or has no volume after this long.
const PATIENCE: Duration = Duration::from_secs(600);
const PAUSE: SignedDuration = SignedDuration::from_secs(20);

/// The error is why the Repository `name` cannot be had.
pub(super) fn keep(plan: &mut Plan, database: &AnyDatabase, name: &str) -> Result<(), Verdict> {
    let (observed, target) = (plan.observed, &plan.spec.target);
    let Some(owner) =
        target.kind.database().map(|kind| Owner::of_database(kind, &database.metadata))
    else {
        return Ok(());
    };
    if plan.status.retry_at.as_ref().is_some_and(|time| time.0 > observed.now) {
        let failed = condition::find(&plan.status.conditions, READY);
        return Err(Verdict::no(Reason::SetUpFailed, failed.map_or("", |failed| &failed.message)));
    }
    plan.status.retry_at = None;
    let Some(live) = &observed.repository else {
        // Under a quota, the database's own volume comes first.
        if database.status.lineage.is_none() {
            return Err(Verdict::no(
                Reason::WaitingForDatabase,
                format!("the {} {} has no data yet", target.kind, target.name),
            ));
        }
        let spec = RepositorySpec {
            volume: Some(database.spec.storage.clone()),
            ..RepositorySpec::default()
        };
        plan.upkeep.push(Write::create(&Repository {
            metadata: owner.kept_metadata(name),
            spec,
            status: None,
        }));
        return Ok(());
    };
    if let Some(conflict) = owner.conflict(live) {
        return Err(Verdict::no(
            Reason::NameTaken,
            format!("{conflict}. To use it, name it in spec.repository"),
        ));
    }

    let Some(ready) =
        live.status.as_ref().and_then(|status| condition::find(&status.conditions, READY))
    else {
        return Ok(());
    };
    let is_refused = matches!(Reason::of(ready), Some(Reason::ApplyFailed | Reason::NameTaken));
    let is_overdue = ready.status == "False"
        && age(live.metadata.creation_timestamp.as_ref(), observed.now) > Some(PATIENCE);
    // It is withdrawn only if nobody has changed it, and it has never had a volume.
    let claim = observed
        .repository_claim
        .as_ref()
        .filter(|claim| Owner::new(live, label::REPOSITORY).has(*claim));
    let is_new_and_empty = |claim: &PersistentVolumeClaim| {
        pvc::volume(claim).is_none() && claim.creation_timestamp() >= live.creation_timestamp()
    };
    if !(is_refused || is_overdue)
        || live.metadata.generation != Some(1)
        || !claim.is_none_or(is_new_and_empty)
    {
        return Ok(());
    }
    plan.upkeep.extend([Write::delete(live)].into_iter().chain(claim.map(Write::delete)));
    plan.status.retry_at = Some(whole_second(observed.now + PAUSE));
    Err(Verdict::no(
        Reason::SetUpFailed,
        format!("cannot make the Repository {name}, and will try again: {}", ready.message),
    ))
}
