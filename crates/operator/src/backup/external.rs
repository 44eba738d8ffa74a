//! A backup of an etcd that Holdfast does not run, which a pod of its own takes.

use anyhow::Result;
use holdfast_api::backup::{BackupStatus, ExternalTask, Phase, Stored, Target};
use holdfast_api::condition::Verdict;
use holdfast_api::database::Kind;
use holdfast_api::database::etcd::External;
use holdfast_api::names::label;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::drill::START_PATIENCE;
use super::taking::{check_repository, complete, fail, running};
use super::{Run, Work};
use crate::kube_api::{Namespace, resource};
use crate::task_pod::{self, Outcome, TaskPod};
use crate::{objects, repository};

pub(super) const JOB: &str = "backup";

/// What keeps any backup of this external target from starting.
pub async fn obstacle(
    namespace: Namespace<'_>,
    target: &Target,
    external: &External,
) -> Result<Option<Verdict>> {
    let waiting = |why: String| Ok(Some(Verdict::no("WaitingForDatabase", why)));
    if namespace.get(&target.kind.resource(), &target.name).await?.is_some() {
        return waiting(format!(
            "Holdfast runs an Etcd {} here, whose backups are stored under that name: give the external one another",
            target.name
        ));
    }
    match task_pod::find_secrets(namespace, external.tls_secret.iter().cloned().collect()).await? {
        Ok(_) => Ok(None),
        Err(missing) => waiting(missing.message),
    }
}

/// Returns the verdict on Completed.
pub(super) async fn advance(
    run: &Run<'_>,
    external: &External,
    status: &mut BackupStatus,
) -> Result<Verdict> {
    let (Run { namespace, backup, .. }, (owner, pod)) = (run, run.pod(JOB));
    let name = backup.spec.repository.clone().unwrap_or_default();
    let known = repository::find(*namespace, status.repository.insert(name.clone())).await?;
    if status.phase == Phase::Pending {
        let waiting = check_repository(name, known.as_ref(), status).err();
        let waiting = waiting.or(obstacle(*namespace, &backup.spec.target, external).await?);
        return Ok(waiting.or(run.queued(Work::Backup).await?).unwrap_or_else(|| {
            (status.phase, status.instance, status.started_at) =
                (Phase::Running, Some(pod), Some(Time(Timestamp::now())));
            running(status)
        }));
    }
    let Some(known) = known else {
        return Ok(fail(status, "the Repository was deleted during the backup".into()));
    };
    let task = ExternalTask {
        name: backup.spec.target.name.clone(),
        external: external.clone(),
        max_incrementals: backup.spec.manner.incrementals_allowed(),
        schedule: backup.labels().get(label::SCHEDULE).cloned(),
        verify: backup.spec.verify,
    };
    let task_pod = TaskPod {
        name: &pod,
        owner: &owner,
        location: Some(&known.location),
        account: Some((Kind::Etcd, &task.name)),
        command: "back-up-external",
        argument: Some(serde_json::to_string(&task)?),
        inputs: &json!(status.started_at).to_string(),
    };
    let live = namespace.get(&resource::<Pod>(), &pod).await?;
    let outcome = task_pod
        .advance_with(run.context, *namespace, live.as_ref(), |spec| {
            task_pod::equip_for_etcd(external, spec)
        })
        .await;
    let waiting_since = match live {
        Some(live) if live.data["status"]["phase"] == "Pending" => live.metadata.creation_timestamp,
        _ => status.started_at.clone().filter(|_| outcome.is_err()),
    };
    let is_overdue = objects::age(&json!(waiting_since)) > Some(START_PATIENCE);
    Ok(match outcome.unwrap_or_else(|error| Outcome::Pending(format!(": {error:#}"))) {
        Outcome::Succeeded(answer) => {
            let stored: Stored = serde_json::from_str(&answer)?;
            status.backup_id = stored.path.rsplit('/').next().map(str::to_owned);
            complete(status, stored)
        }
        Outcome::Failed(why) => fail(status, why),
        Outcome::Pending(problem) if is_overdue => {
            fail(status, format!("its pod did not start in 15 minutes{problem}"))
        }
        Outcome::Pending(problem) => Verdict::no("Running", running(status).message + &problem),
    })
}
