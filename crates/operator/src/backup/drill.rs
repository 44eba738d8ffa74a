//! A Backup's restore drill: a pod on the image that wrote it, with a volume that goes when the pod does.

use std::time::Duration;

use anyhow::{Context as _, Result};
use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::backup::{BackupStatus, Drill, DrillTask, Phase, Proof};
use holdfast_api::condition::Verdict;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{Run, Work};
use crate::kube_api::{has_code, resource};
use crate::task_pod::{self, Outcome, TaskPod};
use crate::{objects, pod_state, pruning, repository, server_pod, snapshots};

pub(super) const JOB: &str = "drill";
/// One that cannot start, or never ends, must not keep its place for ever.
pub(super) const START_PATIENCE: Duration = Duration::from_secs(15 * 60);
const PATIENCE: Duration = Duration::from_secs(48 * 3600);

/// Returns the verdict on Verified, unless that is final already.
pub(super) async fn advance(run: &Run<'_>, status: &mut BackupStatus) -> Result<Option<Verdict>> {
    let mut drill = status.drill.clone().unwrap_or_default();
    if drill.phase.is_finished() {
        return run.dismiss(JOB).await.map(|()| None);
    }
    let verdict = if drill.phase == Phase::Pending {
        let waiting = match &status.repository {
            Some(name) => repository::ready(run.namespace, name).await?.err(),
            None => None,
        };
        waiting.or(run.queued(Work::Drill).await?).unwrap_or_else(|| {
            (drill.phase, drill.started_at) = (Phase::Running, Some(Time(Timestamp::now())));
            Verdict::no("Drilling", "the drill is starting")
        })
    } else {
        let running_for = objects::age(&json!(drill.started_at));
        match follow(run, status, &drill).await {
            Ok(Outcome::Succeeded(answer)) => pass(&mut drill, serde_json::from_str(&answer)?),
            Ok(Outcome::Failed(why)) => fail(&mut drill, why),
            Ok(Outcome::Pending(_)) if running_for > Some(PATIENCE) => {
                fail(&mut drill, "it was given up after two days".into())
            }
            Ok(Outcome::Pending(problem)) => Verdict::no(
                "Drilling",
                format!("the pod {} is restoring it{problem}", run.pod(JOB).1),
            ),
            Err(error)
                if running_for > Some(PATIENCE)
                    || running_for > Some(START_PATIENCE) && is_refusal(&error) =>
            {
                fail(&mut drill, format!("its pod was refused: {error:#}"))
            }
            Err(error) => objects::apply_failed(&error),
        }
    };
    status.drill = Some(drill);
    Ok(Some(verdict))
}

fn is_refusal(error: &anyhow::Error) -> bool {
    [400, 403, 422].into_iter().any(|code| has_code(error, code))
}

fn pass(drill: &mut Drill, proof: Proof) -> Verdict {
    let [restored, checked] =
        [proof.restore_millis, proof.check_millis].map(|millis| millis as f64 / 1000.0);
    let mut message = match &*proof.position {
        "" => format!("made a volume from it, and read every file in {checked:.1} s"),
        position => {
            format!("restored up to {position} in {restored:.1} s, and checked in {checked:.1} s")
        }
    };
    message.extend(proof.caveat.as_ref().map(|caveat| format!(", but {caveat}")));
    (drill.phase, drill.finished_at, drill.result) =
        (Phase::Completed, Some(Time(Timestamp::now())), Some(proof));
    Verdict::yes("DrillPassed", message)
}

fn fail(drill: &mut Drill, why: String) -> Verdict {
    (drill.phase, drill.finished_at) = (Phase::Failed, Some(Time(Timestamp::now())));
    Verdict::no("DrillFailed", why)
}

async fn follow(run: &Run<'_>, status: &BackupStatus, drill: &Drill) -> Result<Outcome> {
    let known = match &status.repository {
        Some(name) => match repository::find(run.namespace, name).await? {
            None => {
                return Ok(Outcome::Failed("the Repository was deleted during the drill".into()));
            }
            known => known,
        },
        None => None,
    };
    let source = match source(run, status).await? {
        Ok(source) => source,
        Err(why) => return Ok(Outcome::Failed(why)),
    };
    let ((owner, pod), target) = (run.pod(JOB), &run.backup.spec.target);
    let live = run.namespace.get(&resource::<Pod>(), &pod).await?;
    let is_stuck = |live: &&kube::api::DynamicObject| {
        let (status, created_at) = (&live.data["status"], &live.metadata.creation_timestamp);
        let never_ran = task_pod::ending(live).is_null();
        let since = match status["phase"].as_str() {
            Some("Pending") => created_at,
            // One that its node turns away is made again at once, so its own age says nothing.
            Some("Failed") if never_ran && status["reason"] != "Evicted" => &drill.started_at,
            _ => return false,
        };
        objects::age(&json!(since)) > Some(START_PATIENCE)
    };
    if let Some(stuck) = live.as_ref().filter(is_stuck) {
        let why = stuck.data["status"]["message"]
            .as_str()
            .map(str::to_owned)
            .or(pod_state::problem(stuck))
            .unwrap_or("its volume or a Secret is not ready".into());
        return Ok(Outcome::Failed(format!("its pod did not start in 15 minutes: {why}")));
    }
    let parameters =
        run.database.as_ref().and_then(|database| database.data["spec"].get("parameters"));
    let parameters = serde_json::from_value(parameters.cloned().unwrap_or(json!({})))?;
    let task = source.query.map(|query| DrillTask { query, parameters });
    let task_pod = TaskPod {
        name: &pod,
        owner: &owner,
        location: known.as_ref().map(|known| &known.location),
        account: known.as_ref().and(target.kind.database()).map(|kind| (kind, &*target.name)),
        command: if task.is_some() { "drill" } else { "read-volume" },
        argument: task.as_ref().map(serde_json::to_string).transpose()?,
        inputs: &json!(drill.started_at).to_string(),
    };
    let volume = json!({"ephemeral": {"volumeClaimTemplate": {"spec": source.claim}}});
    let adapt = |spec: &mut Value| {
        objects::append(&mut spec["volumes"], server_pod::volumes(volume));
        objects::append(&mut spec["containers"][0]["volumeMounts"], server_pod::mounts());
        if let Some((kind, stored)) = target.kind.database().zip(status.stored.as_ref()) {
            let template =
                run.database.as_ref().map(|one| &one.data["spec"]["podTemplate"]["spec"]);
            server_pod::move_onto(
                spec,
                kind,
                &stored.image.resolved,
                template.unwrap_or(&Value::Null),
            );
        }
    };
    let outcome = task_pod.advance_with(run.context, run.namespace, live.as_ref(), adapt).await?;
    if status.snapshot.is_none() && !matches!(outcome, Outcome::Pending(_)) {
        pruning::tell_primary(run.namespace, target, live.as_ref()).await?;
    }
    Ok(outcome)
}

struct Source {
    /// `None` for a plain claim.
    query: Option<Query>,
    /// The spec of a volume like the one that was backed up.
    claim: Value,
}

/// The inner error is why the drill fails.
async fn source(run: &Run<'_>, status: &BackupStatus) -> Result<Result<Source, String>> {
    // Where no log is archived, the end of the log is that of the backup.
    let is_logical = run.backup.spec.manner.is_logical();
    let goal =
        if status.repository.is_some() && !is_logical { Goal::EndOfLog } else { Goal::EndOfBackup };
    let stored = run.backup.spec.target.address(run.namespace.name).zip(status.stored.as_ref());
    let mut query = stored.clone().map(|(database, stored)| Query {
        lineage: Some(stored.lineage.clone()),
        ..Query::new(database, goal)
    });
    let class =
        run.database.as_ref().map(|database| &database.data["spec"]["storage"]["className"]);
    let mut claim = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class});

    let bytes = if let Some(progress) = &status.snapshot {
        let note =
            match snapshots::usable(run.namespace, &progress.name, status.backup_id.as_deref())
                .await?
            {
                Ok(note) => note,
                Err(why) => return Ok(Err(why)),
            };
        query.iter_mut().for_each(|query| query.snapshot = note.source(&progress.name));
        if let Some(original) =
            run.namespace.get(&resource::<PersistentVolumeClaim>(), &progress.claim).await?
        {
            if original.data["spec"]["volumeMode"] == "Block" {
                return Ok(Err(
                    "a raw block volume has no files to read: set verify to false".into()
                ));
            }
            claim["storageClassName"] = original.data["spec"]["storageClassName"].clone();
        }
        claim["dataSource"] = objects::snapshot_source(&progress.name);
        note.volume_bytes
    } else {
        let (database, stored) = stored.context("nothing is stored")?;
        query.iter_mut().for_each(|query| query.backup_id = status.backup_id.clone());
        holdfast_engine::engine(database.kind).volume_bytes(
            // The script may be larger than the data, or far smaller.
            if is_logical { 0 } else { stored.data_bytes },
            u64::MAX,
            stored.volume_bytes,
        )
    };
    claim["resources"] = json!({"requests": {"storage": format!("{}Mi", bytes.div_ceil(1 << 20))}});
    Ok(Ok(Source { query, claim }))
}
