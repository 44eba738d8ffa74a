//! The controller of every kind of database.

mod aliases;
pub mod certificates;
mod drills;
pub mod first_data;
mod image;
mod instances;
mod logins;
mod loss;
mod notes;
pub mod observe;
mod pod;
mod poolers;
mod quota;
mod record;
mod secrets;
mod shortages;
mod slots;
mod source;
mod spec;
mod spread;
mod standby;
mod status;
mod storage;
mod supporting;
mod teams;
mod upgrade;
mod work;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{PROGRESSING, READY, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::names::annotation::PREPARES;
use holdfast_api::names::key;
use holdfast_api::protocol::Config;
use holdfast_plan::database::{self as plan, DatabaseView};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::DynamicObject;
use serde_json::json;

use crate::account::Account;
use crate::controllers::{RESTING, Recheck, Subject};
use crate::kube_api::Namespace;
use crate::objects::apply_failed;
use crate::{Context, repository, task_pod};
use first_data::Inquiry;
use observe::Observed;
pub use shortages::Shortages;
use spec::Database;

/// A database that waits for something unwatched looks again the less often, the longer nothing
/// has happened: from the first of these, up to the second while it has no data, or else the third.
const WAITING: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(30), Duration::from_secs(300)];

const INVALID: &str = "InvalidSpec";

/// Why no work can be done on a database for now, to follow its name in a sentence.
pub fn suspension(object: &DynamicObject) -> Option<&'static str> {
    let states = [("paused", "is paused"), ("hibernated", "is hibernated")];
    states.into_iter().find(|(field, _)| object.data["spec"][field] == true).map(|(_, state)| state)
}

pub async fn reconcile(
    context: &Context,
    kind: Kind,
    namespace: &str,
    name: &str,
) -> Result<Recheck> {
    let depend =
        |topics| context.controllers.depend(Subject::Database(kind), namespace, name, topics);
    let enrol = |teams| {
        if kind == Kind::Postgres {
            context.teams.enrol(namespace, name, teams);
        }
    };
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&kind.resource(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        depend(Vec::new());
        enrol(None);
        context.metrics.forget(namespace.name, kind.into(), name);
        context.shortages.note(namespace.name, kind, name, false);
        return Ok(None);
    };
    let status = status::Writer::new(context, namespace, kind, &object);

    let mut database = match Database::validate(kind, &object) {
        Ok(database) => database,
        Err(why) => {
            instances::retain_data(namespace, kind, &object).await?;
            return status.blocked(Verdict::no(INVALID, why)).await.map(|()| None);
        }
    };
    depend(database.dependencies());
    enrol(teams::asked_for(&database));
    let mut observed = observe::observe(namespace, &database).await?;
    let account = match database.prepares {
        None => observed.get::<ServiceAccount>(name).map(Account::of),
        Some(_) => Account::find(namespace, kind, &database.account.name).await?,
    };
    if let Some((target, _)) = database.prepares.as_ref().filter(|_| account.is_none()) {
        let why = format!(
            "the annotation {PREPARES} is a Restore's, and {target} is no {kind} here: remove it"
        );
        return status.blocked(Verdict::no(INVALID, why)).await.map(|()| Some(WAITING[1]));
    }
    database.account = account.unwrap_or(database.account);
    if let Some(conflict) = observed.everything().find_map(|live| database.owner.conflict(live)) {
        let pause = pace(&observed, &object, WAITING[1]);
        return status.blocked(Verdict::no("NameTaken", conflict)).await.map(|()| Some(pause));
    }
    if !upgrade::conclude(namespace, &database, &mut observed).await?
        || !image::note_refusal(namespace, &database, &mut observed).await?
    {
        return Ok(Some(Duration::ZERO));
    }
    let refusal =
        database.hold_back(&observed.record_map).or_else(|| database.go_back(&observed.record_map));
    let refusal = refusal.or(database.bad_window.clone().map(|why| Verdict::no(INVALID, why)));
    if database.spec.paused {
        instances::retain_data(namespace, kind, &object).await?;
        return look_on(context, namespace, &database, &observed, &status).await;
    }
    match converge(context, namespace, &mut database, &mut observed, &status, refusal).await {
        Err(error) => {
            status.blocked(apply_failed(&error)).await?;
            Err(error)
        }
        recheck => recheck,
    }
}

fn pace(observed: &Observed, object: &DynamicObject, longest: Duration) -> Duration {
    (observed.quiet_for(object) / 8).clamp(WAITING[0], longest)
}

/// `config` is what the agents have been told.
fn view<'a>(
    database: &'a Database,
    observed: &'a Observed,
    config: Option<&'a Config>,
    instances: Vec<plan::Instance>,
) -> DatabaseView<'a> {
    DatabaseView {
        names: database.names(),
        last: *observed.wanted(database).end(),
        mode: config.map_or(database.mode, |config| config.mode),
        rebuild_after: database.rebuild_after,
        hibernated: database.spec.hibernated && !database.spec.paused,
        can_make_pods: true,
        allow_collation_change: database.allow_collation_change,
        closed_until: database.closed_until,
        image: &database.image,
        revision: config.map_or("", |config| &config.revision),
        accounts: config.map_or("", |config| &config.accounts),
        record_map: &observed.record_map,
        routed_epoch: observed.routed_epoch(database).unwrap_or(0),
        instances,
    }
}

async fn find_archive(
    namespace: Namespace<'_>,
    database: &Database,
) -> Result<Option<repository::Known>> {
    match &database.spec.backup {
        Some(backup) => repository::find(namespace, &backup.repository).await,
        None => Ok(None),
    }
}

/// For a database that is paused.
async fn look_on(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    status: &status::Writer<'_>,
) -> Result<Recheck> {
    let (config, instances) =
        (observed.last_config(database), instances::describe(context, database, observed).await?);
    let view = view(database, observed, config.as_ref(), instances);
    let archive = find_archive(namespace, database).await?.map(|known| known.location);
    let paused = Verdict::no("Paused", "nothing is changed or repaired until spec.paused is false");
    let verdicts = [paused, plan::disk_pressure(&view, "nothing grows until spec.paused is false")];
    status.report(database, observed, &view, plan::health(&view), verdicts, archive.as_ref()).await
}

/// Takes a major upgrade one step on. While it converts, the `database` is that of the new version.
async fn advance_upgrade(
    context: &Context,
    namespace: Namespace<'_>,
    database: &mut Database,
    observed: &mut Observed,
    status: &status::Writer<'_>,
) -> Result<Option<Verdict>> {
    let progressing = status.condition(PROGRESSING);
    let was_upgrading =
        status.last(PROGRESSING).is_some_and(|one| one.reason.starts_with("Upgrad"));
    if database.upgrade.is_none() && observed.record_map.upgrade.is_none() && !was_upgrading {
        return Ok(None);
    }
    let view =
        view(database, observed, None, instances::describe(context, database, observed).await?);
    let (state, verdict) =
        upgrade::Course { context, namespace, database, view: &view, progressing }
            .advance()
            .await?;
    if state != observed.record_map.upgrade {
        let data = json!({key::UPGRADE: state.as_ref().map(serde_json::to_string).transpose()?});
        record::amend(namespace, database, observed, data).await?;
    }
    if let Some(state) = observed.record_map.upgrade.as_ref().filter(|state| state.is_converting())
    {
        (database.image, database.series) =
            (state.build.requested.clone(), state.major.to_string());
        database.upgrade = Some((state.major, database.image.clone()));
    }
    Ok(verdict)
}

async fn converge(
    context: &Context,
    namespace: Namespace<'_>,
    database: &mut Database,
    observed: &mut Observed,
    status: &status::Writer<'_>,
    refusal: Option<Verdict>,
) -> Result<Recheck> {
    let last = observed.last_config(database);
    let teams = teams::complete(context, database, last.as_ref());
    let upgrading = advance_upgrade(context, namespace, database, observed, status).await?;
    let database = &*database;
    // First, since nothing else that fails may keep a full disk from its cure.
    let growth = storage::grow(namespace, status.object, database, observed).await;
    supporting::ensure_account(namespace, database, observed).await?;
    let (first_data, obstacle) =
        match observed.has_data() || standby::needs_no_inquiry(database, &observed.record_map) {
            true => (None, None),
            false => match (Inquiry {
                context,
                namespace,
                database,
                observed,
                ready: status.condition(READY),
            })
            .decide()
            .await?
            {
                Ok(first_data) => (Some(first_data), None),
                // With no volume yet, none is made until it is known what goes on it.
                Err(waiting) if observed.claims.is_empty() => {
                    let pause = pace(observed, status.object, WAITING[1]);
                    return status.blocked(waiting).await.map(|()| Some(pause));
                }
                Err(waiting) => (None, Some(waiting)),
            },
        };
    let certificates = certificates::ensure(namespace, status.object, database, observed).await?;
    let accounts = secrets::ensure(namespace, database, observed, &certificates).await?;
    record::ensure(namespace, database, observed, first_data.as_ref()).await?;
    if obstacle.is_none() {
        for pod in database.names().bootstrap_pods() {
            task_pod::dismiss(namespace, observed.get::<Pod>(&pod)).await?;
        }
    }
    let archive = find_archive(namespace, database).await?;
    let bootstrap = first_data.map(|first| first.decision.bootstrap);
    let (task, unfollowed) =
        standby::wanted(namespace, database, observed, bootstrap.as_ref()).await?;
    let bootstrap = bootstrap.filter(|_| task.is_none());
    let mut instances = instances::describe(context, database, observed).await?;
    if let Some(data) = standby::entries(&view(database, observed, None, instances.clone()), task)?
    {
        record::amend(namespace, database, observed, data).await?;
    }
    let now = Timestamp::now();
    let history = plan::slots::history(&view(database, observed, None, instances.clone()), now);
    let slots_due = plan::slots::deadline(&history, now);
    slots::remember(namespace, status.object, database, observed, history).await?;
    instances::renew_for_snapshot(namespace, observed, bootstrap.as_ref()).await?;
    let config = work::config(
        context,
        namespace,
        database,
        observed,
        &accounts,
        bootstrap,
        archive.as_ref(),
    );
    let config = config.await?;
    let aliases = aliases::ensure(namespace, database, observed, last.as_ref()).await;
    let (poolers, unremoved) = poolers::remove_unwanted(namespace, database, last.as_ref()).await;
    let config = Config {
        certificates: certificates.revision(),
        aliases: aliases.own.clone(),
        routes: aliases.routes.clone(),
        poolers,
        ..config
    };
    // One step that fails must neither hold up the others nor hide the database's state.
    let mut trouble =
        supporting::ensure_services(namespace, database, observed).await.err().or(unremoved);
    // The config sends a pooler to its Secret, which must have the new certificates by then.
    let pooling = poolers::ensure(context, namespace, database, &certificates).await;
    supporting::ensure(namespace, database, observed, &config).await?;

    let objection =
        instances::try_successor(context, namespace, database, observed, &mut instances).await?;
    let mut view = DatabaseView {
        can_make_pods: objection.is_none(),
        ..view(database, observed, Some(&config), instances)
    };
    let survey = spread::Survey { context, database, observed };
    let offers = survey.complete(&mut view).await;
    let (plan, refusal) = (plan::plan(&view), objection.or(refusal).or(unfollowed).or(upgrading));
    let mut performed = Ok(());
    for action in &plan.actions {
        performed =
            performed.and(instances::perform(context, namespace, database, observed, action).await);
    }
    if performed.is_ok() {
        performed = survey.remember(namespace, &view, &plan, offers).await;
    }
    trouble =
        trouble.or(performed.err()).or(drills::ensure(namespace, database, &view).await.err());
    let trouble = trouble.as_ref().map(apply_failed);
    let maintained =
        instances::maintain(namespace, database, observed, &aliases, view.serving().is_some())
            .await;
    let growth = growth.and_then(|growth| maintained.map(|()| growth));
    let growth = growth.unwrap_or_else(|error| Some(storage::refused(format!("{error:#}"))));
    let pressure = storage::pressure(database, observed, &view, growth.as_ref());

    let mut health = plan::health(&view);
    if let Some(waiting) =
        obstacle.or(trouble.clone().filter(|_| observed.record_map.record.is_none()))
    {
        (health.ready, health.healthy) = (waiting.clone(), waiting);
    }
    // These wait for their turn while a change is under way. One that is held back hides only a wait.
    let is_up_to_date = plan.progressing.reason == plan::UP_TO_DATE;
    let is_unwatched = growth.is_some()
        || view.crowding() > Some(0)
        || aliases.verdict.is_some()
        || pooling.as_ref().is_some_and(|one| one.reason != plan::WAITING_FOR_WINDOW);
    let lesser = [growth, accounts.trouble, certificates.verdict, aliases.verdict, pooling, teams];
    let lesser = lesser.into_iter().flatten().find(|one| {
        let waits =
            [certificates::WAITING_FOR_CLIENTS, plan::WAITING_FOR_WINDOW, teams::UNAVAILABLE];
        let is_wait = one.holds || waits.contains(&one.reason);
        is_up_to_date || !plan.progressing.holds && !is_wait
    });
    let follows = plan::standby::following(&view).is_some_and(|following| following.holds);
    let is_well = health.healthy.holds || view.hibernated || follows;
    let settled = is_well
        && !plan.progressing.holds
        && trouble.is_none()
        && refusal.is_none()
        && !is_unwatched;
    let progressing = trouble.or(refusal).or(lesser).unwrap_or(plan.progressing);
    let archive = archive.map(|known| known.location);
    let postponed = status
        .report(database, observed, &view, health, [progressing, pressure], archive.as_ref())
        .await?;

    let deadlines = [database.closed_until, certificates.deadline, accounts.deadline, slots_due]
        .into_iter()
        .flatten();
    let deadlines =
        deadlines.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
    let rebuilds =
        view.instances.iter().filter_map(|one| database.rebuild_after.checked_sub(one.lost_for?));
    let usual = if settled { RESTING } else { pace(observed, status.object, WAITING[2]) };
    Ok(deadlines.chain(rebuilds).chain(postponed).chain([usual]).min())
}
