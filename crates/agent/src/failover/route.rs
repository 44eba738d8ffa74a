//! The write Service and its aliases, whose selectors the primary's agent owns.

use anyhow::{Result, ensure};
use futures::future::join_all;
use holdfast_api::protocol::record::Record;
use holdfast_plan::failover::Role;
use tokio::sync::Notify;

use super::{Agent, World};
use crate::environment::Route;
use crate::upkeep::PERIOD;

pub async fn observe(agent: &Agent) {
    let seen = |route| agent.update(|world| world.own.route = route);
    agent.router.watch(&agent.names().write_service(), &seen).await;
}

/// Points the write Service at this pod. The aliases go along, so that kube-proxy may take them in one change.
pub async fn take(agent: &Agent, record: &Record) -> Result<()> {
    let (name, aliases) =
        (agent.names().write_service(), agent.read(|world| world.config.routes.clone()));
    let own = async {
        let route = point(agent, &name, record).await?;
        agent.update(|world| world.own.route = Some(route));
        Ok(())
    };
    tokio::join!(own, join_all(aliases.iter().map(|alias| point(agent, alias, record)))).0
}

/// Opens an old primary as a replica, once the write Service no longer leads to it.
pub async fn admit_readers(agent: &Agent) {
    let due = |world: &World| {
        let (own, answers) = (&world.own, world.own.watch.vitals.is_some());
        let is_shut = own.turns_readers_away && matches!(own.role, Role::Following(_));
        (is_shut && answers && !world.may_get_writers()).then_some(own.watch.term)
    };
    loop {
        let term = agent.until(due).await;
        tokio::select! {
            biased;
            () = agent.until(|world| (world.own.watch.term != term).then_some(())) => {}
            admitted = agent.server.admit_readers() => match admitted {
                Ok(()) => agent.update(|world| world.own.turns_readers_away = false),
                Err(error) => {
                    tracing::warn!("cannot let readers in: {error:#}");
                    tokio::time::sleep(PERIOD).await;
                }
            },
        }
    }
}

/// Repairs the aliases. Only the primary watches them.
pub async fn keep_aliases(agent: &Agent) {
    let duty = |world: &World| {
        let record =
            world.record().filter(|_| !world.config.routes.is_empty() && world.is_open())?;
        Some((record.epoch, world.config.routes.clone()))
    };
    loop {
        let held = agent.until(duty).await;
        tokio::select! {
            _ = join_all(held.1.iter().map(|name| keep(agent, name))) => {}
            () = agent.until(|world| (duty(world).as_ref() != Some(&held)).then_some(())) => {}
        }
    }
}

async fn keep(agent: &Agent, name: &str) {
    let changed = Notify::new();
    let repair = async {
        loop {
            let record = agent.until(|world| world.record().filter(|_| world.is_open()).cloned());
            match point(agent, name, &record.await).await {
                Ok(_) => changed.notified().await,
                Err(error) => {
                    tracing::warn!("cannot route {name}: {error:#}");
                    tokio::time::sleep(PERIOD).await;
                }
            }
        }
    };
    let seen = |_| changed.notify_one();
    tokio::join!(agent.router.watch(name, &seen), repair);
}

/// Points a Service at this pod, unless a later epoch has it or it has been given away.
async fn point(agent: &Agent, name: &str, record: &Record) -> Result<Route> {
    let pod = agent.names().instance(agent.options.ordinal);
    let route = Route { lineage: record.lineage.clone(), epoch: record.epoch, pod };
    let allows = |held: Option<&Route>| {
        let is_later = |held: &Route| held.lineage == record.lineage && held.epoch > record.epoch;
        ensure!(!held.is_some_and(is_later), "{name} already selects the primary of a later epoch");
        Ok(())
    };
    agent.router.point(name, &route, &allows).await.map(|()| route)
}
