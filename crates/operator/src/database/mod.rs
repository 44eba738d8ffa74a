//! The controller of every kind of database.

mod instances;
mod observe;
mod pod;
mod secrets;
mod spec;
mod status;
mod supporting;
mod work;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::Verdict;
use holdfast_api::database::Kind;
use holdfast_plan::fleet::{self, Fleet};

use crate::Context;
use crate::cluster::Namespace;
use crate::controllers::Recheck;
use observe::Observed;
use spec::Database;

/// How often a database that waits for something unwatched looks again.
const WAITING: Duration = Duration::from_secs(2);

pub async fn reconcile(
    context: &Context,
    kind: Kind,
    namespace: &str,
    name: &str,
) -> Result<Recheck> {
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&kind.resource(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        return Ok(None);
    };
    let status = status::Writer::new(namespace, kind, &object);

    let database = match Database::validate(kind, &object) {
        Ok(database) => database,
        Err(why) => return status.blocked(Verdict::no("InvalidSpec", why)).await.map(|()| None),
    };
    let mut observed = observe::observe(namespace, &database).await?;
    if let Some(conflict) = observed.everything().find_map(|live| database.owner.conflict(live)) {
        return status.blocked(Verdict::no("NameTaken", conflict)).await.map(|()| Some(WAITING));
    }
    match converge(context, namespace, &database, &mut observed, &status).await {
        Err(error) => {
            status.blocked(Verdict::no("ApplyFailed", format!("{error:#}"))).await?;
            Err(error)
        }
        recheck => recheck,
    }
}

async fn converge(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    observed: &mut Observed,
    status: &status::Writer<'_>,
) -> Result<Recheck> {
    let work = work::gather(namespace, database, observed).await?;
    // With no volume yet, none is made until the backup is known to fit it.
    if let Some(waiting) = work.obstacle.clone().filter(|_| observed.claims.is_empty()) {
        return status.blocked(waiting).await.map(|()| Some(WAITING));
    }
    let accounts = secrets::ensure(namespace, database, observed).await?;
    instances::ensure_record(namespace, database, observed, work.build.as_ref()).await?;
    let config = work.config(database, observed, accounts);
    supporting::ensure(namespace, database, observed, &config).await?;

    let fleet = Fleet {
        names: database.names(),
        size: database.spec.instances,
        mode: config.mode,
        rebuild_after: database.rebuild_after,
        image: &database.image,
        revision: &config.revision,
        accounts: &config.accounts,
        board: &observed.board,
        instances: instances::describe(context, database, observed).await?,
    };
    let plan = fleet::plan(&fleet);
    // One step that fails must neither hold up the others nor hide the database's state.
    let mut trouble = None;
    for action in &plan.actions {
        if let Err(error) = instances::perform(context, namespace, database, observed, action).await
        {
            trouble = trouble.or(Some(Verdict::no("ApplyFailed", format!("{error:#}"))));
        }
    }
    let storage = instances::maintain(namespace, database, observed, fleet.serving().is_some())
        .await
        .unwrap_or_else(|error| Some(format!("{error:#}")));
    let storage = storage
        .filter(|_| !plan.progressing.holds)
        .map(|why| Verdict::no("StorageNotChanged", why));

    let mut health = fleet::health(&fleet);
    if let Some(waiting) =
        work.obstacle.or(trouble.clone().filter(|_| observed.board.record.is_none()))
    {
        (health.ready, health.healthy) = (waiting.clone(), waiting);
    }
    let settled = health.healthy.holds && !plan.progressing.holds && trouble.is_none();
    status.report(&fleet, health, trouble.or(storage).unwrap_or(plan.progressing)).await?;
    Ok((!settled).then_some(WAITING))
}
