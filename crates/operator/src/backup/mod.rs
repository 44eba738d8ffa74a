//! The Backup controller. Its steps are in `holdfast_plan::backup`.

mod observe;
mod pods;
mod snapshot_class;
mod turns;
mod writes;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::{BackupStatus, Phase};
use holdfast_api::condition::{self, COMPLETED, VERIFIED};
use holdfast_api::names::Names;
use holdfast_plan::backup::{self as steps, Stage, View};
use jiff::Timestamp;

use crate::Context;
use crate::controllers::{Round, Subject, pace};
use crate::kube_api::{Namespace, Write, has_code, is_race, is_refusal};
use crate::objects::show_failure;
pub use observe::external_obstacle;
use observe::{Observed, observe};
pub use turns::Turns;

/// A running one is woken by its agent.
const RUNNING_PACE: Duration = Duration::from_secs(3);
/// One that is queued is woken when its turn comes.
const QUEUED_PACE: Duration = Duration::from_secs(300);

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Round> {
    context.turns.leave_queue(namespace, name);
    let round = look(context, context.api.namespace(namespace), name).await;
    if round.as_ref().is_err_and(|error| has_code(error, 403)) {
        context.turns.lose_sight_of(namespace, name).await;
    }
    if !round.as_ref().is_ok_and(|round| round.failure.is_none()) {
        context.turns.leave_queue(namespace, name);
    }
    for key in context.turns.due(&context.install.settings) {
        context.controllers.remind(Subject::Backup, key);
    }
    round
}

async fn look(context: &Context, namespace: Namespace<'_>, name: &str) -> Result<Round> {
    let (install, turns) = (&context.install, &context.turns);
    let depend = |topics| context.controllers.depend(Subject::Backup, namespace.name, name, topics);
    // Most Backups have long finished, and the cache is enough to show that they need nothing.
    if let Some(backup) = namespace
        .cached()
        .get::<Backup>(name)
        .await?
        .filter(|one| steps::stage(one) == Stage::Resting)
    {
        let (observed, now) =
            (observe(context, namespace.cached(), backup).await?, Timestamp::now());
        let step = steps::next(&observed.view, now);
        if step.status == observed.view.backup.status
            && writes::of_actions(install, &observed, &step.actions).is_empty()
        {
            depend(Vec::new());
            turns.forget(namespace.name, name);
            note_success(context, namespace, &observed.view);
            return Ok(Round::default());
        }
    }
    let Some(backup) = namespace.get::<Backup>(name).await? else {
        depend(Vec::new());
        turns.forget(namespace.name, name);
        return Ok(Round::default());
    };
    // An agent reports on a backup in its database's record.
    let record = ("ConfigMap", Names(&backup.spec.target.name).record());
    depend(Vec::from_iter((backup.phase() == Phase::Running).then_some(record)));
    turns.note(&backup, backup.status.as_ref());
    let mut observed = match observe(context, namespace, backup.clone()).await {
        Err(error) if is_refusal(&error) && !backup.phase().is_finished() => {
            let mut status = backup.status.clone().unwrap_or_default();
            show_failure(&backup, &mut status.conditions, COMPLETED, &error);
            namespace.apply(Write::status(&backup, &backup.status, &status).as_slice()).await?;
            return Err(error);
        }
        observed => observed?,
    };

    // Nothing is awaited from asking for its turn until it has taken that.
    observed.view.queued = turns.obstacle(&observed.view.backup, &install.settings);
    let (observed @ Observed { view, .. }, now) = (&observed, Timestamp::now());
    let step = steps::next(view, now);
    turns.reserve(&view.backup, step.status.as_ref());

    let done = namespace.apply(&writes::of_actions(install, observed, &step.actions)).await;
    let status = match &done {
        Err(error) if is_race(error) => None,
        Err(error) => {
            Some(steps::after_failure(view, &format!("{error:#}"), is_refusal(error), now))
        }
        Ok(()) => step.status,
    };
    let stored = namespace
        .apply(
            &status
                .as_ref()
                .map(|status| writes::of_status(&view.backup, status, now))
                .unwrap_or_default(),
        )
        .await;
    // A write that seems to have failed may have been made, so the place is kept until the next look.
    let status = status.as_ref().filter(|_| stored.is_ok());
    if status.is_some() {
        turns.note(&view.backup, status);
    }
    let status = status.or(view.backup.status.as_ref());
    note_success(context, namespace, view);
    Ok(Round::polling(
        status.map_or(Some(pace(None, now)), |status| poll(&view.backup, status, now)),
    )
    .after(done)
    .after(stored))
}

fn poll(backup: &Backup, status: &BackupStatus, now: Timestamp) -> Option<Duration> {
    let open_drill = status.drill.as_ref().filter(|drill| !drill.phase.is_finished());
    let drilled_since = open_drill
        .and(condition::find(&status.conditions, VERIFIED))
        .map(|one| &one.last_transition_time);
    let taken_since =
        backup.metadata.creation_timestamp.as_ref().filter(|_| !status.phase.is_finished());
    let since = drilled_since.or(backup.metadata.deletion_timestamp.as_ref()).or(taken_since)?;
    Some(match status.phase {
        _ if turns::is_queued(status) => QUEUED_PACE,
        Phase::Running if !backup.spec.manner.is_snapshot() => RUNNING_PACE,
        _ => pace(Some(since), now),
    })
}

fn note_success(context: &Context, namespace: Namespace<'_>, View { backup, database, .. }: &View) {
    let target = &backup.spec.target;
    let is_gone =
        database.is_none() && target.kind.database().is_some() && target.external.is_none();
    if let Some(status) =
        backup.status.as_ref().filter(|status| status.phase == Phase::Completed && !is_gone)
    {
        context.metrics.note(namespace.name, target.kind, &target.name, |facts| {
            facts.backed_up(status.finished_at.as_ref());
            let passed = status.drill.as_ref().filter(|drill| drill.phase == Phase::Completed);
            facts.drilled(passed.and_then(|drill| drill.finished_at.as_ref()));
        });
    }
}
