//! A Backup's restore drill: a pod on the image that wrote it, with a volume that goes when the pod does.

use std::time::Duration;

use holdfast_api::backup::{Drill, Phase, Proof};
use holdfast_api::condition::{Readiness, Reason, Unready, VERIFIED, Verdict};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{Action, Draft, Job, START_PATIENCE};
use crate::kubernetes::{age, is_deleted, pod};
use crate::{repository, snapshot, task_pod};

/// One that never ends must not keep its place for ever.
const PATIENCE: Duration = Duration::from_secs(48 * 3600);

pub(super) fn advance(draft: &mut Draft) {
    let mut drill = draft.status.drill.clone().unwrap_or_default();
    let outcome = match drill.phase {
        Phase::Pending => start(draft, &mut drill),
        _ => follow(draft, &drill),
    };
    conclude(draft, drill, outcome);
}

/// Removes the pod of one that has ended, and forgets one that is no longer asked for.
pub(super) fn tidy(draft: &mut Draft) {
    draft.dismiss(Job::Drill);
    if !draft.backup.spec.verify || is_deleted(draft.backup) {
        draft.status.drill = None;
        draft.status.conditions.retain(|condition| condition.type_ != VERIFIED);
    }
}

/// Its pod cannot be made.
pub(super) fn hindered(draft: &mut Draft, failed: Verdict, is_refusal: bool) {
    let drill = draft.status.drill.clone().unwrap_or_default();
    let patience = if is_refusal { START_PATIENCE } else { PATIENCE };
    let outcome = match age(drill.started_at.as_ref(), draft.now) > Some(patience) {
        true => Unready::failed(format!("its pod was refused: {}", failed.message)),
        false => failed.into(),
    };
    conclude(draft, drill, Err(outcome));
}

fn conclude(draft: &mut Draft, mut drill: Drill, outcome: Readiness<Proof>) {
    let verdict = match outcome {
        Ok(proof) => {
            let verdict = Verdict::yes(Reason::DrillPassed, describe(&proof));
            (drill.phase, drill.finished_at, drill.result) =
                (Phase::Completed, draft.time(), Some(proof));
            verdict
        }
        Err(Unready::Failed(why)) => {
            (drill.phase, drill.finished_at) = (Phase::Failed, draft.time());
            Verdict::no(Reason::DrillFailed, why)
        }
        Err(Unready::Waiting(verdict)) => verdict,
    };
    draft.status.drill = Some(drill);
    draft.set(VERIFIED, &verdict);
}

fn describe(proof: &Proof) -> String {
    let [restored, checked] =
        [proof.restore_millis, proof.check_millis].map(|millis| millis as f64 / 1000.0);
    let mut message = match &*proof.position {
        "" => format!("made a volume from it, and read every file in {checked:.1} s"),
        position => {
            format!("restored up to {position} in {restored:.1} s, and checked in {checked:.1} s")
        }
    };
    message.extend(proof.caveat.as_ref().map(|caveat| format!(", but {caveat}")));
    message
}

fn start(draft: &Draft, drill: &mut Drill) -> Readiness<Proof> {
    if let Some(name) = &draft.status.repository {
        repository::ready(name, draft.view.repository.as_ref())?;
    }
    draft.view.queued.clone().map_or(Ok(()), Err)?;
    (drill.phase, drill.started_at) = (Phase::Running, draft.time());
    Err(Unready::waiting(Reason::Drilling, "the drill is starting"))
}

fn follow(draft: &mut Draft, drill: &Drill) -> Readiness<Proof> {
    check_source(draft)?;
    if let Some(stuck) = draft.pod(Job::Drill).filter(|live| is_stuck(draft, drill, live)) {
        let why =
            stuck.status.as_ref().and_then(|status| status.message.clone()).or(pod::problem(stuck));
        let why = why.unwrap_or("its volume or a Secret is not ready".into());
        return Err(Unready::failed(format!("its pod did not start in 15 minutes: {why}")));
    }
    let running = format!("the pod {} is restoring it", Job::Drill.pod_name(draft.backup));
    match draft.run(
        Job::Drill,
        &json!(drill.started_at).to_string(),
        Verdict::no(Reason::Drilling, running),
    ) {
        Err(Unready::Waiting(_)) if age(drill.started_at.as_ref(), draft.now) > Some(PATIENCE) => {
            Err(Unready::failed("it was given up after two days"))
        }
        Err(Unready::Waiting(running)) => Err(running.into()),
        ended => {
            draft
                .actions
                .extend(draft.status.snapshot.is_none().then_some(Action::TellPrimary(Job::Drill)));
            task_pod::answer(ended?)
        }
    }
}

fn check_source(Draft { view, status, .. }: &Draft) -> Readiness<()> {
    if status.repository.is_some() && view.repository.is_none() {
        return Err(Unready::failed("the Repository was deleted during the drill"));
    }
    let Some(taken) = &status.snapshot else {
        return status.stored.as_ref().map(drop).ok_or(Unready::failed("nothing is stored"));
    };
    snapshot::usable(view.snapshot.as_ref(), &taken.name, status.backup_id.as_deref())
        .map_err(Unready::Failed)?;
    match view.claim.as_ref().and_then(|claim| claim.spec.as_ref()?.volume_mode.as_deref()) {
        Some("Block") => {
            Err(Unready::failed("a raw block volume has no files to read: set verify to false"))
        }
        _ => Ok(()),
    }
}

fn is_stuck(draft: &Draft, drill: &Drill, live: &Pod) -> bool {
    let since = match pod::phase(live) {
        "Pending" => &live.metadata.creation_timestamp,
        // One that its node turns away is made again at once, so its own age says nothing.
        "Failed" if task_pod::ending(live).is_none() && !pod::is_evicted(live) => &drill.started_at,
        _ => return false,
    };
    age(since.as_ref(), draft.now) > Some(START_PATIENCE)
}
