//! The Repository controller: serves a `volume` repository, and checks that any repository works.

mod observe;
mod plan;
mod room;
mod server;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::condition::READY;
use holdfast_plan::kubernetes::is_deleted;
use holdfast_plan::repository::Known;
use jiff::Timestamp;

use crate::Context;
use crate::controllers::{RESTING, Round, Subject};
use crate::kube_api::{Namespace, Write, is_race, is_refusal};
use crate::objects::{apply_failed, show_failure};

/// How often a volume's room is measured.
const MEASURING: Duration = Duration::from_secs(30);
const WAITING: Duration = Duration::from_secs(5);

pub async fn find(namespace: Namespace<'_>, name: &str) -> Result<Option<Known>> {
    Ok(namespace.get::<Repository>(name).await?.map(Known::from))
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Round> {
    let depend = |topics| context.controllers.depend(Subject::Repository, namespace, name, topics);
    let namespace = context.api.namespace(namespace);
    let Some(repository) =
        namespace.get::<Repository>(name).await?.filter(|repository| !is_deleted(repository))
    else {
        depend(Vec::new());
        return Ok(Round::default());
    };
    let location = Known::from(repository.clone()).location;
    depend(location.secrets().into_iter().map(|secret| ("Secret", secret)).collect());
    let observed =
        match observe::observe(namespace, repository.clone(), location, Timestamp::now()).await {
            Err(error) if is_refusal(&error) => {
                let mut status = repository.status.clone().unwrap_or_default();
                status.checked = None;
                show_failure(&repository, &mut status.conditions, READY, &error);
                namespace
                    .apply(Write::status(&repository, &repository.status, &status).as_slice())
                    .await?;
                return Err(error);
            }
            observed => observed?,
        };
    let mut plan = plan::plan(&context.install, &observed);

    let grown = namespace.apply(plan.growth.as_slice()).await;
    plan.note = grown.as_ref().err().map(|error| format!("{error:#}")).or(plan.note);
    // A class that cannot grow is no failure of the Repository's, and the note names it.
    let grown = grown.or_else(|error| if is_refusal(&error) { Ok(()) } else { Err(error) });
    let done = namespace.apply(&plan.writes).await;
    let failure = done.as_ref().err().filter(|error| !is_race(error)).map(apply_failed);
    let (writes, is_ready) = plan::report(&observed, plan, failure);
    let resting = if observed.location.spec.volume.is_some() { MEASURING } else { RESTING };
    Ok(Round::polling(if is_ready { resting } else { WAITING })
        .after(done)
        .after(grown)
        .after(namespace.apply(&writes).await))
}
