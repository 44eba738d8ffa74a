//! A backup of a cluster that Holdfast does not run, which a pod of its own takes.

use holdfast_api::backup::{Phase, Stored};
use holdfast_api::condition::{Readiness, Reason, Unready};
use serde_json::json;

use super::taking::{begin, check_repository, running, store};
use super::{Draft, Job, START_PATIENCE};
use crate::kubernetes::{age, pod};
use crate::task_pod;

pub(super) fn advance(draft: &mut Draft) -> Readiness<String> {
    let name = draft.backup.spec.repository.clone().unwrap_or_default();
    draft.status.repository = Some(name.clone());
    if draft.status.phase == Phase::Pending {
        check_repository(&name, draft.view)?;
        draft.view.external_obstacle.clone().map_or(Ok(()), Err)?;
        begin(draft)?;
        draft.status.instance = Some(Job::External.pod_name(draft.backup));
        return Err(running(draft).into());
    }
    if draft.view.repository.is_none() {
        return Err(Unready::failed("the Repository was deleted during the backup"));
    }
    if let Some(pending) = draft.pod(Job::External).filter(|live| pod::phase(live) == "Pending")
        && age(pending.metadata.creation_timestamp.as_ref(), draft.now) > Some(START_PATIENCE)
    {
        return Err(overdue(pod::problem(pending).as_deref()));
    }
    let inputs = json!(draft.status.started_at).to_string();
    let stored: Stored = task_pod::answer(draft.run(Job::External, &inputs, running(draft))?)?;
    draft.status.backup_id = stored.path.rsplit('/').next().map(str::to_owned);
    Ok(store(draft, stored))
}

/// Its pod cannot be made.
pub(super) fn hindered(draft: &Draft, error: &str) -> Unready {
    match age(draft.status.started_at.as_ref(), draft.now) > Some(START_PATIENCE) {
        true => overdue(Some(error)),
        false => Unready::waiting(Reason::ApplyFailed, error),
    }
}

fn overdue(problem: Option<&str>) -> Unready {
    let problem = problem.map_or(String::new(), |why| format!(": {why}"));
    Unready::failed(format!("its pod did not start in 15 minutes{problem}"))
}
