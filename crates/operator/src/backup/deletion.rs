//! Deleting the stored backup with its object, where `deletionPolicy` asks for that.

use anyhow::Result;
use holdfast_api::backup::retention::Scope;
use holdfast_api::backup::{BackupStatus, Phase};
use holdfast_api::condition::{self, PRUNED, Verdict};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::FINALIZER;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::Run;
use crate::kube_api::resource;
use crate::pruning::{self, Job};
use crate::repository;
use crate::task_pod::{self, Outcome};

pub(super) const CONFINED: &str = "Confined";

/// A snapshot goes with its owner.
fn needs_finalizer(run: &Run) -> bool {
    run.backup.spec.deletion_policy == DeletionPolicy::Delete
        && !run.backup.spec.manner.is_snapshot()
}

/// The end of a namespace would take away the Role that could release the finalizer.
pub(super) fn refusal(run: &Run) -> Option<Verdict> {
    let why = "the stored backup stays when this object is deleted, since the operator is confined to namespaces: leave it to a schedule's retention";
    (needs_finalizer(run) && run.context.settings.is_confined()).then(|| Verdict::no(CONFINED, why))
}

/// Sets or removes the finalizer, and returns whether the Backup still has a future.
pub(super) async fn keep_finalizer(run: &mut Run<'_>) -> Result<bool> {
    let (held, deleting) = (has_finalizer(run), run.object.metadata.deletion_timestamp.is_some());
    let mut wanted = needs_finalizer(run) && refusal(run).is_none();
    if deleting && wanted {
        // The end of a namespace is held up by nothing, and is the worst moment to lose a backup.
        let namespace = run
            .context
            .cluster
            .namespace("")
            .get(&resource::<Namespace>(), run.namespace.name)
            .await?;
        let phase = run.backup.status.as_ref().map(|status| status.phase);
        wanted = held
            && matches!(phase, Some(Phase::Running | Phase::Completed))
            && namespace.is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_none());
    }
    if wanted != held {
        run.object = set_finalizer(run, wanted).await?;
    }
    Ok(wanted || !deleting)
}

fn has_finalizer(run: &Run) -> bool {
    run.object.finalizers().iter().any(|name| name == FINALIZER)
}

async fn set_finalizer(run: &Run<'_>, wanted: bool) -> Result<kube::api::DynamicObject> {
    let others =
        run.object.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers: Vec<_> = others.chain(wanted.then_some(FINALIZER)).collect();
    let metadata =
        json!({"resourceVersion": run.object.resource_version(), "finalizers": finalizers});
    run.namespace.merge(&run.object, json!({"metadata": metadata})).await
}

/// Returns the verdict on Pruned, or none once the object is free to go.
pub(super) async fn advance(run: &Run<'_>, status: &BackupStatus) -> Result<Option<Verdict>> {
    let (namespace, target) = (run.namespace, &run.backup.spec.target);
    let known =
        repository::find(namespace, status.repository.as_deref().unwrap_or_default()).await?;
    let writable = known.filter(|known| !known.location.spec.read_only);
    let (Some(known), Some(stored), Some(id)) = (writable, &status.stored, &status.backup_id)
    else {
        return set_finalizer(run, false).await.map(|_| None);
    };
    let (owner, pod) = run.pod("delete");
    let live = namespace.get(&resource::<Pod>(), &pod).await?;
    let backups = pruning::backups_in(namespace, target, &known.location.name).await?;
    let job = Job {
        pod: &pod,
        owner: &owner,
        target,
        repository: &known,
        lineage: &stored.lineage,
        epoch: 0,
        backups: &backups,
    };
    let before = condition::find(&status.conditions, PRUNED);
    Ok(
        match job.advance(run.context, namespace, live.as_ref(), Scope::Backup(id.clone())).await? {
            Outcome::Succeeded(_) => set_finalizer(run, false).await.map(|_| None)?,
            Outcome::Failed(why) => {
                task_pod::repeat_later(namespace, live.as_ref(), before).await?;
                Some(Verdict::no(
                    "Failed",
                    format!("{why}. To delete only the object, set deletionPolicy to Retain"),
                ))
            }
            Outcome::Pending(problem) => {
                Some(match before.filter(|before| before.reason == "Failed") {
                    Some(failed) => Verdict::no("Failed", &failed.message),
                    None => Verdict::no(
                        "Pruning",
                        format!("the pod {pod} is deleting the stored backup{problem}"),
                    ),
                })
            }
        },
    )
}
