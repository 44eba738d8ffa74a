//! The BackupSchedule controller. It creates Backups, and has what they replace removed.

mod observe;
mod own_repository;
mod plan;
mod retention;
mod snapshots;

use anyhow::Result;
use holdfast_api::BackupSchedule;
use holdfast_api::condition::READY;
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;

use crate::Context;
use crate::controllers::{ANY, Round, Subject};
use crate::kube_api::{Write, is_race, is_refusal};
use crate::objects::{apply_failed, show_failure};

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Round> {
    let depend = |topics| context.controllers.depend(Subject::Schedule, namespace, name, topics);
    let namespace = context.api.namespace(namespace);
    let Some(schedule) =
        namespace.get::<BackupSchedule>(name).await?.filter(|schedule| !is_deleted(schedule))
    else {
        depend(Vec::new());
        return Ok(Round::default());
    };
    // A Backup is known by its database, once it has been given that label.
    depend(vec![
        ("Repository", ANY.into()),
        ("Backup", ANY.into()),
        ("Backup", schedule.spec.target.name.clone()),
    ]);
    let (observed, unread) = match observe::observe(namespace, schedule.clone(), Timestamp::now())
        .await
    {
        Err(error) if is_refusal(&error) => {
            let mut status = schedule.status.clone().unwrap_or_default();
            show_failure(&schedule, &mut status.conditions, READY, &error);
            namespace.apply(Write::status(&schedule, &schedule.status, &status).as_slice()).await?;
            return Err(error);
        }
        observed => observed?,
    };
    let plan = plan::plan(&context.install, &observed);

    let mut outcomes = [Ok(()), Ok(()), Ok(())];
    for (outcome, group) in outcomes.iter_mut().zip(plan.groups()) {
        *outcome = namespace.apply(group).await;
    }
    if outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(is_race)) {
        return Ok(outcomes.into_iter().fold(Round::default(), Round::after));
    }
    let (schedule, status) = (
        &observed.schedule,
        plan.conclude(outcomes.each_ref().map(|outcome| outcome.as_ref().err().map(apply_failed))),
    );
    if let Some(drill) = status.last_drill.as_ref().filter(|drill| drill.passed) {
        let target = &schedule.spec.target;
        context.metrics.note(namespace.name, target.kind, &target.name, |facts| {
            facts.drilled(Some(&drill.finished_at))
        });
    }
    let next_run =
        status.next_run_at.as_ref().map(|next| next.0).filter(|next| *next > observed.now);
    let round = Round::polling(plan::pace(&status)).due_at(next_run, Timestamp::now());
    let stored =
        namespace.apply(Write::status(schedule, &schedule.status, &status).as_slice()).await;
    Ok(outcomes.into_iter().chain([unread, stored]).fold(round, Round::after))
}
