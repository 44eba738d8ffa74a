//! The API server: the record's ConfigMap, the config and the write Service.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use holdfast_agent::environment::{Change, RecordStore, Route, Router, Seen};
use holdfast_api::protocol::record::Record;
use holdfast_api::protocol::{Config, RecordMap};
use rand::RngExt;

use super::Port;
use crate::state::State;
use crate::troubles::Trouble;

const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Api {
    /// With no generation, the ConfigMap does not exist.
    pub record_map: Versioned<RecordMap>,
    pub config: Versioned<Option<Config>>,
    pub route: Versioned<Option<Route>>,
    /// What a backup of the API server holds.
    pub backup: RecordMap,
}

#[derive(Clone, Default)]
pub struct Versioned<T> {
    value: T,
    version: u64,
}

impl<T> std::ops::Deref for Versioned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl State {
    pub fn edit<T>(&mut self, object: fn(&mut Api) -> &mut Versioned<T>) -> &mut T {
        self.news.send_replace(());
        let object = object(&mut self.api);
        object.version += 1;
        &mut object.value
    }

    pub fn edit_record_map(&mut self) -> &mut RecordMap {
        self.edit(|api| &mut api.record_map)
    }

    fn apply(&mut self, change: Change) -> Result<RecordMap> {
        ensure!(self.api.record_map.generation.is_some(), "the ConfigMap does not exist");
        match change {
            Change::Record(swap) => {
                let is_current = self.api.record_map.generation.as_deref() == Some(swap.replacing);
                ensure!(is_current, "the record has changed");
                tracing::info!("writes {}", describe(swap.record));
                self.note_record(swap.record);
                let record_map = self.edit_record_map();
                record_map.generation = Some(swap.record.generation.to_string());
                (record_map.record, record_map.founder) = (Some(swap.record.clone()), None);
                record_map.request.take_if(|_| swap.drops_request);
            }
            Change::DropRequest => self.edit_record_map().request = None,
            Change::Report(ordinal, report) => {
                self.edit_record_map().reports.insert(ordinal, report.clone());
            }
        }
        Ok(self.api.record_map.value.clone())
    }
}

fn describe(record: &Record) -> String {
    let Record { generation, epoch, established, primary, .. } = record;
    let quorums = record.quorums.iter().map(|quorum| {
        let voters = Vec::from_iter(quorum.voters.iter().map(|voter| voter.ordinal));
        format!(", {} of {voters:?}", quorum.acks)
    });
    let claim =
        record.election.map(|claim| format!(", electing {} ({:?})", claim.epoch, claim.cause));
    let rest: String = quorums.chain(claim).collect();
    format!(
        "record {generation}: epoch {epoch}, established {established}, primary {}{rest}",
        primary.ordinal
    )
}

impl Port {
    async fn call<T>(&self, act: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let reaches = |state: &mut State, pod: usize| {
            let is_answered =
                !state.troubles.has(Trouble::LostAnswers) || state.random.random_bool(0.5);
            (state.troubles.reaches_api(state.pods[pod].node), is_answered)
        };
        self.sim.sleep(1..20).await;
        let (arrives, is_answered) = self.with(reaches).await;
        if arrives {
            let outcome = act(&mut self.sim.lock());
            if is_answered {
                self.sim.sleep(1..20).await;
                return outcome;
            }
        }
        tokio::time::sleep(DEADLINE).await;
        bail!("the API server did not answer")
    }

    async fn follow<T: Clone>(&self, object: fn(&Api) -> &Versioned<T>, seen: impl Fn(T)) {
        let (mut news, mut version) = (self.sim.lock().news.subscribe(), 0);
        loop {
            let next = self.with(|state, pod| {
                let node = state.pods[pod].node;
                let is_due = object(&state.api).version != version;
                (is_due && state.troubles.reaches_api(node)).then(|| {
                    let lags =
                        node.is_some_and(|node| state.troubles.has(Trouble::StaleWatches(node)));
                    (
                        object(&state.api).clone(),
                        state.millis(if lags { 1000..8000 } else { 1..30 }),
                    )
                })
            });
            match next.await {
                Some((next, lag)) => {
                    tokio::time::sleep(lag).await;
                    version = next.version;
                    seen(next.value);
                }
                None => drop(news.changed().await),
            }
        }
    }

    fn remember(&self, record_map: RecordMap) -> RecordMap {
        self.peek(|state, pod| state.pods[pod].remembered.1.clone_from(&record_map));
        record_map
    }
}

#[async_trait]
impl RecordStore for Port {
    fn last_known_record_map(&self) -> RecordMap {
        self.peek(|state, pod| state.pods[pod].remembered.1.clone()).unwrap_or_default()
    }

    async fn watch(&self, config: Seen<'_, Config>, record_map: Seen<'_, RecordMap>) {
        let new_config = |seen: Option<Config>| {
            self.peek(|state, pod| state.pods[pod].remembered.0.clone_from(&seen));
            seen.into_iter().for_each(config);
        };
        tokio::join!(
            self.follow(|api| &api.config, new_config),
            self.follow(|api| &api.record_map, |seen| record_map(self.remember(seen))),
        );
    }

    async fn read(&self) -> Result<RecordMap> {
        Ok(self.remember(self.call(|state| Ok(state.api.record_map.value.clone())).await?))
    }

    async fn read_config(&self) -> Result<Config> {
        self.call(|state| state.api.config.value.clone().context("there is no config")).await
    }

    async fn write(&self, change: Change<'_>) -> Result<RecordMap> {
        if matches!(change, Change::Record(_)) {
            self.step(0..2).await;
        }
        Ok(self.remember(self.call(|state| state.apply(change)).await?))
    }

    fn last_missed(&self) -> Option<Duration> {
        None
    }

    async fn secret(&self, name: &str) -> Result<BTreeMap<String, Vec<u8>>> {
        bail!("the Secret {name} does not exist")
    }
}

#[async_trait]
impl Router for Port {
    async fn watch(&self, _: &str, route: Seen<'_, Option<Route>>) {
        self.follow(|api| &api.route, route).await;
    }

    async fn point(
        &self,
        _: &str,
        route: &Route,
        allows: &(dyn for<'a> Fn(Option<&'a Route>) -> Result<()> + Sync),
    ) -> Result<()> {
        let held = self.call(|state| Ok(state.api.route.clone())).await?;
        allows(held.as_ref())?;
        self.step(0..2).await;
        self.call(|state| {
            ensure!(state.api.route.version == held.version, "the Service has changed");
            *state.edit(|api| &mut api.route) = Some(route.clone());
            Ok(())
        })
        .await
    }
}
