//! The agent's few dealings with the API server. Each call has a deadline, and none is retried.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::StreamExt;
use holdfast_api::names::{Names, key, path};
use holdfast_api::protocol::{Config, Entry, RecordMap};
use holdfast_engine::files;
use holdfast_net::Keyring;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::environment::{Change, RecordStore, Seen, Swap};

const DEADLINE: Duration = Duration::from_secs(2);
/// A webhook may take 30 s, and is cut short when the client leaves.
const LONGEST_DEADLINE: Duration = Duration::from_secs(35);
const POLL: Duration = Duration::from_millis(500);
/// Bounds how long a watch can be dead without anyone noticing.
const WATCH_SECONDS: u32 = 60;

pub struct KubeApi {
    maps: Api<ConfigMap>,
    pub services: Api<Service>,
    secrets: Api<Secret>,
    pub database: String,
    write_deadline: Mutex<Duration>,
    missed_at: Mutex<Option<Instant>>,
}

impl KubeApi {
    pub fn connect(namespace: &str, database: &str) -> Result<Self> {
        let mut config = kube::Config::incluster()?;
        config.default_retry = false;
        let client = Client::try_from(config)?;
        Ok(KubeApi {
            maps: Api::namespaced(client.clone(), namespace),
            services: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client, namespace),
            database: database.into(),
            write_deadline: Mutex::new(DEADLINE),
            missed_at: Mutex::default(),
        })
    }

    fn names(&self) -> Names<'_> {
        Names(&self.database)
    }

    /// A write gets twice as long as the last one took, for as long as reads are answered in time.
    pub async fn patiently<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let (started, deadline) = (Instant::now(), *self.write_deadline.lock());
        let outcome = call_within(deadline, request).await;
        *self.write_deadline.lock() = (2 * started.elapsed()).clamp(DEADLINE, LONGEST_DEADLINE);
        outcome
    }

    /// The config, or if that cannot be read, the one from before the agent restarted.
    /// `tell` is given the cause while there is only one that this build cannot read.
    pub async fn first_config(&self, tell: impl AsyncFn(String)) -> Config {
        let (name, mut last) = (self.names().config(), String::new());
        loop {
            let entry = call(self.maps.get(&name)).await.map(|map| Config::read(&map));
            let is_unreadable = matches!(entry, Ok(Entry::Unreadable(_)));
            let why = match entry {
                Ok(Entry::Present(config)) => return config,
                Ok(Entry::Unreadable(why)) => self.unreadable(&why),
                Ok(Entry::Absent) => format!("{name} is empty"),
                Err(error) => format!("cannot read {name}: {error:#}"),
            };
            if why != last {
                tracing::warn!("{why}");
            }
            if let Some(config) = recall(&name).and_then(|map| Config::read(&map).present()) {
                return config;
            }
            if is_unreadable {
                tell(why.clone()).await;
            }
            last = why;
            tokio::time::sleep(POLL).await;
        }
    }

    fn unreadable(&self, why: &str) -> String {
        format!(
            "{} {why}: replace this pod, so that it gets the operator's own agent",
            self.names().config()
        )
    }

    pub async fn watch_object<K>(&self, api: Api<K>, name: String, mut seen: impl FnMut(Option<K>))
    where
        K: kube::Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let config = watcher::Config::default()
            .fields(&format!("metadata.name={name}"))
            .timeout(WATCH_SECONDS);
        let mut events = watcher(api, config).boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Apply(object) | watcher::Event::InitApply(object)) => {
                    seen(Some(object))
                }
                Ok(watcher::Event::Delete(_)) => seen(None),
                Ok(watcher::Event::Init | watcher::Event::InitDone) => {}
                Err(error) => {
                    // That error is the API server's own word, such as that a watch is too old.
                    if !matches!(error, watcher::Error::WatchError(_)) {
                        *self.missed_at.lock() = Some(Instant::now());
                    }
                    tokio::time::sleep(2 * POLL).await;
                }
            }
        }
    }

    /// The database's certificates, checked.
    pub async fn keyring(&self) -> Result<Keyring> {
        let secret = self.secret(&self.names().tls_secret()).await?;
        let keys = Keyring::read(|key| {
            let pem = secret.get(key).with_context(|| format!("the certificates lack {key}"))?;
            Ok(String::from_utf8(pem.clone())?)
        })?;
        keys.own.client_tls().and(keys.served().client_tls()).map(|_| keys)
    }
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    call_within(DEADLINE, request).await
}

async fn call_within<T>(
    deadline: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(deadline, request).await.context("the API server did not answer")? {
        Err(kube::Error::Api(status)) => Err(anyhow::anyhow!(status.message)),
        other => Ok(other?),
    }
}

fn copy_of(name: &str) -> PathBuf {
    Path::new(path::RUN).join(format!("{name}.json"))
}

fn remember(map: &ConfigMap) {
    if let Err(error) = serde_json::to_vec(map)
        .map_err(Into::into)
        .and_then(|json| files::replace(&copy_of(&map.name_any()), json))
    {
        tracing::warn!("{error:#}");
    }
}

fn recall(name: &str) -> Option<ConfigMap> {
    serde_json::from_slice(&std::fs::read(copy_of(name)).ok()?).ok()
}

#[async_trait]
impl RecordStore for KubeApi {
    fn last_known_record_map(&self) -> RecordMap {
        recall(&self.names().record()).as_ref().map(RecordMap::read).unwrap_or_default()
    }

    async fn watch(&self, config: Seen<'_, Config>, record_map: Seen<'_, RecordMap>) {
        let configs = self.watch_object(self.maps.clone(), self.names().config(), |map| {
            let Some(map) = map else { return };
            match Config::read(&map) {
                Entry::Present(decoded) => {
                    remember(&map);
                    config(decoded);
                }
                Entry::Unreadable(why) => tracing::warn!("{}", self.unreadable(&why)),
                Entry::Absent => {}
            }
        });
        let seen = |map: Option<ConfigMap>| record_map(note_record_map(map.as_ref()));
        tokio::join!(configs, self.watch_object(self.maps.clone(), self.names().record(), seen));
    }

    async fn read(&self) -> Result<RecordMap> {
        let map = call(self.maps.get_opt(&self.names().record())).await;
        let map = map.inspect_err(|_| {
            *self.write_deadline.lock() = DEADLINE;
            *self.missed_at.lock() = Some(Instant::now());
        })?;
        Ok(note_record_map(map.as_ref()))
    }

    async fn read_config(&self) -> Result<Config> {
        let name = self.names().config();
        let map =
            call(self.maps.get(&name)).await.with_context(|| format!("cannot read {name}"))?;
        match Config::read(&map) {
            Entry::Present(config) => Ok(config),
            Entry::Unreadable(why) => bail!(self.unreadable(&why)),
            Entry::Absent => bail!("{name} is empty"),
        }
    }

    async fn write(&self, change: Change<'_>) -> Result<RecordMap> {
        let patch = match change {
            Change::Record(swap) => Patch::Json(serde_json::from_value(operations(swap)?)?),
            Change::DropRequest => Patch::Merge(json!({"data": {key::REQUEST: null}})),
            Change::Report(ordinal, report) => Patch::Merge(
                json!({"data": {key::report(ordinal): serde_json::to_string(report)?}}),
            ),
        };
        let (name, parameters) = (self.names().record(), PatchParams::default());
        Ok(note_record_map(Some(
            &self.patiently(self.maps.patch(&name, &parameters, &patch)).await?,
        )))
    }

    fn last_missed(&self) -> Option<Duration> {
        self.missed_at.lock().map(|at| at.elapsed())
    }

    /// The operator grants the right to a Secret just before it is needed, so a refusal may pass.
    async fn secret(&self, name: &str) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut attempts = 10;
        loop {
            match call(self.secrets.get_opt(name)).await {
                Ok(secret) => {
                    let data =
                        secret.with_context(|| format!("the Secret {name} does not exist"))?.data;
                    return Ok(data
                        .into_iter()
                        .flatten()
                        .map(|(key, value)| (key, value.0))
                        .collect());
                }
                Err(error) if attempts == 0 => {
                    return Err(error.context(format!("cannot read the Secret {name}")));
                }
                Err(_) => attempts -= 1,
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

fn note_record_map(map: Option<&ConfigMap>) -> RecordMap {
    map.inspect(|map| remember(map)).map(RecordMap::read).unwrap_or_default()
}

/// The JSON patch that makes a swap.
fn operations(Swap { replacing, record, drops_request, provided }: Swap) -> Result<Value> {
    let at = |name: &str| format!("/data/{name}");
    let conditions = [(key::GENERATION, replacing)].into_iter().chain(provided);
    let mut patch: Vec<_> = conditions
        .map(|(name, value)| json!({"op": "test", "path": at(name), "value": value}))
        .collect();
    patch.extend([
        json!({"op": "add", "path": at(key::GENERATION), "value": record.generation.to_string()}),
        json!({"op": "add", "path": at(key::RECORD), "value": serde_json::to_string(record)?}),
    ]);
    // Removing a key that is not there is an error, so each is added first.
    for name in [key::FOUNDER].into_iter().chain(drops_request.then_some(key::REQUEST)) {
        patch.extend([
            json!({"op": "add", "path": at(name), "value": ""}),
            json!({"op": "remove", "path": at(name)}),
        ]);
    }
    Ok(patch.into())
}
