//! The steps of a major upgrade: a pod checks it, a Backup precedes it, and then the agents convert.

use std::time::Duration;

use holdfast_api::Backup;
use holdfast_api::backup::Phase;
use holdfast_api::condition::{self, COMPLETED, Condition, Reason, Unready, Verdict};
use holdfast_api::names::Names;
use holdfast_api::protocol::Build;
use holdfast_api::protocol::upgrade::{Stage, Upgrade};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{DatabaseView, upgrade};
use crate::kubernetes::{age, pod};
use crate::task_pod;

/// One that has waited longer, as for a maintenance window, is checked and backed up again.
const CHECK_LASTS: Duration = Duration::from_secs(3600);

/// What the spec asks for.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub from: u32,
    pub to: u32,
    pub image: String,
    /// A fingerprint of all that the check depends on.
    pub inputs: String,
}

pub struct View<'a> {
    pub database: &'a DatabaseView<'a>,
    pub wanted: Option<&'a Wanted>,
    /// The pod that checks it, or why its name cannot be used.
    pub pod: Result<Option<&'a Pod>, String>,
    /// The one that [`backup_name`] names.
    pub backup: Option<&'a Backup>,
    /// Where that would go. With nowhere, none is taken.
    pub repository: Option<&'a str>,
    /// The condition Progressing, as it stands.
    pub progressing: Option<&'a Condition>,
}

#[derive(Debug, Default)]
pub struct Step {
    /// What to keep beside the record.
    pub state: Option<Upgrade>,
    /// What to say of it, unless the plan for the pods does.
    pub verdict: Option<Verdict>,
    pub pod: Option<task_pod::Action>,
    /// The name of a Backup to create, and its Repository.
    pub backup: Option<(String, String)>,
}

pub fn backup_name(names: Names, state: &Upgrade) -> String {
    format!("{}-before-{}-{}", names.0, state.major, state.checked_at.strftime("%Y%m%d-%H%M%S"))
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let dismissal = task_pod::dismissal(view.pod.clone().unwrap_or(None), now);
    let Some(wanted) = view.wanted.filter(|_| !view.database.hibernated) else {
        return Step { pod: dismissal, ..Step::default() };
    };
    let Some(state) =
        view.database.record_map.upgrade.as_ref().filter(|state| state.inputs == wanted.inputs)
    else {
        return check(view, wanted, now);
    };
    let failure = match &state.stage {
        Stage::Checked => return Step { pod: dismissal, ..prepare(view, state, now) },
        Stage::Converting { since, epoch } => upgrade::failure(
            view.database,
            *epoch,
            age(Some(&Time(*since)), now).unwrap_or_default(),
        ),
        Stage::Failed(why) => Some(why.clone()),
    };
    let (old, stage) = (wanted.from, failure.clone().map_or(state.stage.clone(), Stage::Failed));
    let verdict = failure.map(|why| {
        let message = format!("the upgrade failed, and it stays on PostgreSQL {old}. To try again, set spec.version to {old} and then back. {why}");
        Verdict::no(Reason::UpgradeFailed, message)
    });
    Step { state: Some(Upgrade { stage, ..state.clone() }), verdict, ..Step::default() }
}

fn telling(verdict: Verdict) -> Step {
    Step { verdict: Some(verdict), ..Step::default() }
}

fn upgrading(message: impl Into<String>) -> Step {
    telling(Verdict::yes(Reason::Upgrading, message))
}

fn check(view: &View, Wanted { from, to, image, inputs }: &Wanted, now: Timestamp) -> Step {
    let refuse = |why: &str| {
        telling(Verdict::no(
            Reason::UpgradeRefused,
            format!("it stays on PostgreSQL {from}, since {to} fails its check: {why}"),
        ))
    };
    if view.database.serving().is_none() || view.database.record_map.build.is_none() {
        return upgrading("the upgrade's check waits for a primary");
    }
    let live = match &view.pod {
        Ok(live) => *live,
        Err(conflict) => return refuse(conflict),
    };
    let running =
        format!("the pod {} is checking PostgreSQL {to}", view.database.names.upgrade_check());
    let refused = view.progressing.filter(|one| Reason::UpgradeRefused.is_in(one));
    match task_pod::advance(live, inputs, Verdict::yes(Reason::Upgrading, running), now) {
        (_, Ok(_)) => {
            let resolved =
                live.and_then(|live| pod::resolved_image(live, task_pod::CONTAINER, image));
            let build =
                Build { requested: image.clone(), resolved: resolved.unwrap_or(image.clone()) };
            let state = Upgrade {
                inputs: inputs.clone(),
                checked_at: now,
                major: *to,
                build,
                stage: Stage::Checked,
            };
            Step {
                state: Some(state),
                ..upgrading(format!("PostgreSQL {to} has passed its check"))
            }
        }
        (_, Err(Unready::Failed(why))) => {
            Step { pod: task_pod::repetition(live, refused, now), ..refuse(&why) }
        }
        // The last answer stands while it is asked for again.
        (pod, Err(Unready::Waiting(running))) => Step {
            pod,
            ..telling(condition::standing(refused, &[Reason::UpgradeRefused]).unwrap_or(running))
        },
    }
}

/// From the check until the conversion begins.
fn prepare(view: &View, state: &Upgrade, now: Timestamp) -> Step {
    let staying = |step: Step| Step { state: Some(state.clone()), ..step };
    if let Some(waiting) = upgrade::obstacle(view.database) {
        return staying(telling(waiting));
    }
    let status = view.backup.map(|backup| backup.status.clone().unwrap_or_default());
    let since = match &status {
        Some(status) => status.finished_at.clone().filter(|_| status.phase == Phase::Completed),
        None => Some(Time(state.checked_at)),
    };
    if age(since.as_ref(), now) > Some(CHECK_LASTS) {
        return upgrading("it is checked again");
    }
    let name = backup_name(view.database.names, state);
    let completed =
        status.as_ref().and_then(|status| condition::find(&status.conditions, COMPLETED));
    let told = completed.map_or("it is starting", |one| &one.message);
    let waiting = upgrading(format!("the upgrade waits for the Backup {name}: {told}"));
    match (status.as_ref().map(|status| status.phase), view.repository) {
        (None, Some(repository)) => {
            staying(Step { backup: Some((name, repository.into())), ..waiting })
        }
        (Some(Phase::Pending | Phase::Running), _) => staying(waiting),
        (Some(Phase::Failed), _) => {
            let why =
                format!("the Backup {name} failed ({told}): mend that, and delete it to try again");
            staying(telling(Verdict::no(Reason::UpgradeRefused, why)))
        }
        (Some(Phase::Completed), _) | (None, None) => {
            let stage = Stage::Converting {
                since: now,
                epoch: view.database.record().map_or(0, |one| one.epoch),
            };
            Step { state: Some(Upgrade { stage, ..state.clone() }), ..Step::default() }
        }
    }
}
