//! The Repository controller: serves a `volume` repository, and checks that any repository works.

mod check;
mod server;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::condition::{READY, Verdict};
use holdfast_api::names::label;
use holdfast_api::repository::{Location, RepositoryStatus};
use jiff::Timestamp;

use crate::Context;
use crate::cluster::{parse, resource};
use crate::controllers::Recheck;
use crate::objects::Owner;

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&resource::<Repository>(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        return Ok(None);
    };
    let repository: Repository = parse(&object)?;
    let previous = repository.status.unwrap_or_default();
    let owner = Owner::new("Repository", &object, label::REPOSITORY);
    let location = Location { name: name.into(), spec: repository.spec };

    let attempt = async {
        let (waiting, note) = server::ensure(context, namespace, &owner, &location).await?;
        match waiting {
            Some(waiting) => anyhow::Ok((waiting, None)),
            None => check::run(context, namespace, &owner, &location, &previous, note).await,
        }
    };
    let (verdict, checked) = attempt
        .await
        .unwrap_or_else(|error| (Verdict::no("ApplyFailed", format!("{error:#}")), None));
    let generation = object.metadata.generation;
    let conditions =
        vec![verdict.to_condition(READY, &previous.conditions, generation, Timestamp::now())];
    let status = RepositoryStatus { observed_generation: generation, conditions, checked };
    namespace.set_status(&resource::<Repository>(), &object, &status).await?;
    Ok((!verdict.holds).then_some(Duration::from_secs(5)))
}
