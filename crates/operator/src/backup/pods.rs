//! The pods that work for a Backup.

use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::backup::retention::Scope;
use holdfast_api::backup::{DrillTask, ExternalTask};
use holdfast_api::names::label;
use holdfast_plan::backup::{Job, View};
use holdfast_plan::kubernetes::pvc;
use holdfast_plan::snapshot;
use k8s_openapi::api::core::v1::{
    EphemeralVolumeSource, PersistentVolumeClaimSpec, PersistentVolumeClaimTemplate, Pod, Volume,
};
use kube::ResourceExt;
use serde_json::json;

use super::observe::Observed;
use super::writes::owner;
use crate::render::{self, server_pod};
use crate::task_pod::{self, TaskPod};
use crate::{Install, pruning};

pub fn build(
    install: &Install,
    Observed { view, account, neighbours, .. }: &Observed,
    job: Job,
    inputs: &str,
) -> Option<Pod> {
    let (backup, spec, status) = (&view.backup, &view.backup.spec, view.backup.status.as_ref()?);
    let (namespace, name, owner) =
        (backup.metadata.namespace.as_deref()?, &job.pod_name(backup), &owner(backup));
    let (account, location) =
        (account.as_ref(), view.repository.as_ref().map(|known| &known.location));
    let task = |command, argument| TaskPod {
        namespace,
        name,
        owner,
        location,
        account,
        command,
        argument,
    };
    match job {
        Job::External => {
            let external = spec.target.external.as_ref()?;
            let argument = json!(ExternalTask {
                name: spec.target.name.clone(),
                external: external.clone(),
                max_incrementals: spec.manner.incrementals_allowed(),
                schedule: backup.labels().get(label::SCHEDULE).cloned(),
                verify: spec.verify,
            });
            Some(
                task("back-up-external", Some(argument))
                    .build(install, inputs, |pod| task_pod::equip_for(external, pod)),
            )
        }
        Job::Drill => {
            let ((query, claim), database) = (
                drill_source(view, namespace)?,
                view.database.as_ref().map(|database| &database.spec),
            );
            let parameters = database.map(|spec| spec.parameters.clone()).unwrap_or_default();
            let task = query.map_or(task("read-volume", None), |query| {
                task("drill", Some(json!(DrillTask { query, parameters })))
            });
            let volume_claim_template =
                Some(PersistentVolumeClaimTemplate { metadata: None, spec: claim });
            let volume = Volume {
                name: "data".into(),
                ephemeral: Some(EphemeralVolumeSource { volume_claim_template }),
                ..Volume::default()
            };
            Some(task.build(install, inputs, |pod| {
                server_pod::attach_volumes(pod, volume);
                if let Some((kind, stored)) =
                    spec.target.kind.database().zip(status.stored.as_ref())
                {
                    server_pod::move_onto(
                        pod,
                        kind,
                        &stored.image.resolved,
                        database.and_then(|spec| spec.pod_template.as_ref()),
                    );
                }
            }))
        }
        Job::Delete => {
            let (repository, lineage) =
                (view.repository.as_ref()?, &status.stored.as_ref()?.lineage);
            let job = pruning::Job {
                namespace,
                pod: name,
                owner,
                account,
                target: &spec.target,
                repository,
                lineage,
                epoch: 0,
                backups: neighbours,
            };
            job.build(install, Scope::Backup(status.backup_id.clone()?), inputs)
        }
    }
}

/// What to restore, unless it is a plain claim, and a volume like the one that was backed up.
fn drill_source(
    View { backup, database, snapshot, claim, .. }: &View,
    namespace: &str,
) -> Option<(Option<Query>, PersistentVolumeClaimSpec)> {
    let (status, is_logical) = (backup.status.as_ref()?, backup.spec.manner.is_logical());
    // Where no log is archived, the end of the log is that of the backup.
    let goal =
        if status.repository.is_some() && !is_logical { Goal::EndOfLog } else { Goal::EndOfBackup };
    let stored = backup.spec.target.address(namespace).zip(status.stored.as_ref());
    let query = stored.clone().map(|(address, stored)| Query {
        lineage: Some(stored.lineage.clone()),
        ..Query::new(address, goal)
    });
    let class =
        database.as_ref().and_then(|database| database.spec.storage.volume.class_name.as_deref());
    let size = |bytes: u64| format!("{}Mi", bytes.div_ceil(1 << 20));
    let Some(taken) = &status.snapshot else {
        let (address, stored) = stored?;
        // The script may be larger than the data, or far smaller.
        let data_bytes = if is_logical { 0 } else { stored.data_bytes };
        let bytes = holdfast_engine::engine(address.kind).volume_bytes(
            data_bytes,
            u64::MAX,
            stored.volume_bytes,
        );
        return Some((
            query.map(|query| Query { backup_id: status.backup_id.clone(), ..query }),
            render::pvc::spec(size(bytes), class, None),
        ));
    };
    let note =
        snapshot::usable(snapshot.as_ref(), &taken.name, status.backup_id.as_deref()).ok()?;
    let spec = render::pvc::spec(
        size(note.volume_bytes),
        claim.as_ref().map_or(class, pvc::class),
        Some(&taken.name),
    );
    Some((query.map(|query| Query { snapshot: note.source(&taken.name), ..query }), spec))
}
