//! The Repository controller: serves a `volume` repository, and checks that any repository works.

mod check;
mod room;
mod server;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::backup::repository::{Location, RepositoryStatus, Room};
use holdfast_api::condition::{self, DISK_PRESSURE, READY, Verdict};
use holdfast_api::names::label;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::Context;
use crate::controllers::{RESTING, Recheck, Subject};
use crate::events::{self, Event};
use crate::kube_api::{Namespace, parse, resource};
use crate::objects::{Owner, apply_failed};
use server::Served;

/// How often a volume's room is measured.
const MEASURING: Duration = Duration::from_secs(30);

/// A Repository, as the other controllers need it.
pub struct Known {
    pub location: Location,
    /// Changes with its settings and its Secrets.
    pub revision: Option<String>,
    /// Follows its name in a sentence.
    pub why_not_ready: Option<String>,
}

pub async fn find(namespace: Namespace<'_>, name: &str) -> Result<Option<Known>> {
    let Some(repository) = namespace.get_as::<Repository>(name).await? else { return Ok(None) };
    let status = repository.status.unwrap_or_default();
    let ready = condition::find(&status.conditions, READY);
    let why_not_ready =
        match ready.filter(|ready| ready.observed_generation == repository.metadata.generation) {
            Some(ready) if ready.status == "True" => None,
            Some(ready) => Some(format!("is not ready: {}", ready.message)),
            None => Some("has not been checked yet".into()),
        };
    let location = Location { name: name.into(), spec: repository.spec };
    Ok(Some(Known { location, revision: status.checked, why_not_ready }))
}

/// The Repository, once it is ready.
pub async fn ready(namespace: Namespace<'_>, name: &str) -> Result<Result<Known, Verdict>> {
    Ok(match find(namespace, name).await? {
        None => Err(waiting(name, "does not exist")),
        Some(Known { why_not_ready: Some(why), .. }) => Err(waiting(name, &why)),
        Some(known) => Ok(known),
    })
}

pub fn waiting(name: &str, why: &str) -> Verdict {
    Verdict::no("WaitingForRepository", format!("the Repository {name} {why}"))
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let depend = |topics| context.controllers.depend(Subject::Repository, namespace, name, topics);
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&resource::<Repository>(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        depend(Vec::new());
        return Ok(None);
    };
    let repository: Repository = parse(&object)?;
    let previous = repository.status.unwrap_or_default();
    let owner = Owner::new("Repository", &object, label::REPOSITORY);
    let location = Location { name: name.into(), spec: repository.spec };
    depend(location.secrets().into_iter().map(|secret| ("Secret", secret)).collect());

    let mut disk = None;
    let attempt = async {
        let (waiting, note);
        Served { waiting, note, disk } =
            server::ensure(context, namespace, &owner, &location, room::last(&previous)).await?;
        match waiting {
            Some(waiting) => anyhow::Ok((waiting, None)),
            None => check::run(context, namespace, &owner, &location, &previous, note).await,
        }
    };
    let (verdict, checked) = attempt.await.unwrap_or_else(|error| (apply_failed(&error), None));
    let generation = object.metadata.generation;
    let (earlier, now) = (&previous.conditions, Timestamp::now());
    let mut conditions = vec![verdict.to_condition(READY, earlier, generation, now)];
    if let Some(disk) = &disk {
        let pressure = room::verdict(disk);
        if pressure.holds && !condition::is_true(earlier, DISK_PRESSURE) {
            let id = &object.resource_version().unwrap_or_default();
            let news =
                Event { is_warning: true, reason: DISK_PRESSURE, id, message: &pressure.message };
            events::record(namespace, &object, news).await;
        }
        conditions.push(match disk {
            Ok(_) => pressure.to_condition(DISK_PRESSURE, earlier, generation, now),
            Err(_) => pressure.to_unknown(DISK_PRESSURE, earlier, generation, now),
        });
    }
    let room = disk
        .and_then(Result::ok)
        .map(|disk| Room { capacity_bytes: disk.capacity, used_bytes: disk.needed });
    let status = RepositoryStatus { observed_generation: generation, conditions, room, checked };
    namespace.set_status(&resource::<Repository>(), &object, &status).await?;
    let resting = if location.spec.volume.is_some() { MEASURING } else { RESTING };
    Ok(Some(if verdict.holds { resting } else { Duration::from_secs(5) }))
}
