//! The Restore controller. Its steps are in `holdfast_plan::restore`.

mod observe;
mod writes;

use anyhow::Result;
use holdfast_api::Restore;
use holdfast_api::condition::COMPLETED;
use holdfast_plan::kubernetes::is_deleted;
use holdfast_plan::restore as steps;
use jiff::Timestamp;

use crate::Context;
use crate::controllers::{Round, pace};
use crate::kube_api::{Write, is_race, is_refusal};
use crate::objects::show_failure;

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Round> {
    let namespace = context.api.namespace(namespace);
    let Some(restore) =
        namespace.get::<Restore>(name).await?.filter(|restore| !is_deleted(restore))
    else {
        return Ok(Round::default());
    };
    let is_finished = restore.status.as_ref().is_some_and(|status| status.phase.is_finished());
    let observed = match observe::observe(namespace, restore.clone()).await {
        Err(error) if is_refusal(&error) && !is_finished => {
            let mut status = restore.status.clone().unwrap_or_default();
            show_failure(&restore, &mut status.conditions, COMPLETED, &error);
            namespace.apply(Write::status(&restore, &restore.status, &status).as_slice()).await?;
            return Err(error);
        }
        observed => observed?,
    };
    let (view, now) = (&observed.view, Timestamp::now());
    let step = steps::next(view, now);
    let done = namespace.apply(&writes::of(&observed, step.action)).await;
    let status = match &done {
        Err(error) if !is_race(error) => steps::after_failure(view, &format!("{error:#}"), now),
        _ => step.status,
    };
    let stored = namespace
        .apply(Write::status(&view.restore, &view.restore.status, &status).as_slice())
        .await;
    let poll = (!status.phase.is_finished())
        .then(|| pace(view.restore.metadata.creation_timestamp.as_ref(), now));
    Ok(Round::polling(poll).after(done).after(stored))
}
