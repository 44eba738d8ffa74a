//! The first process of a pooler's pod. It asks the instances themselves what they serve, so it
//! follows a new primary with neither the API server nor a Service in between.

mod credentials;
mod offers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::{Router, routing};
use holdfast_api::database::pooler::{PoolMode, Pooling, Serves};
use holdfast_api::names::{path, port};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{Config, RecordMap};
use holdfast_engine::PgBouncer;
use holdfast_net::{Identity, Keyring};
use holdfast_plan::pooler::{Heard, targets};
use tokio::sync::watch;

use crate::environment::RecordStore;
use crate::kube_api::KubeApi;
use crate::sockets::end_abandoned_sessions;

pub(crate) const PATH: &str = "/v1/offer";
/// Clients keep coming until every node has taken the pod out of the Service.
const GOODBYE: Duration = Duration::from_secs(3);
/// Less than the pod's grace period.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(20);
const CONSOLE_PATIENCE: Duration = Duration::from_secs(10);

/// Which pooler this is. The operator sets these in the pod.
#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    database: String,
    /// It is in front of the replicas
    #[arg(long)]
    reads: bool,
    /// Its mode and parameters, as JSON
    #[arg(long, env = "HOLDFAST_POOLING", value_parser = |json: &str| serde_json::from_str::<Pooling>(json))]
    pooling: Pooling,
    #[arg(id = "pod-namespace", long, env = "HOLDFAST_NAMESPACE")]
    namespace: String,
}

struct Pooler {
    options: Options,
    id: String,
    api: KubeApi,
    bouncer: PgBouncer,
    state: watch::Sender<State>,
}

struct State {
    config: Config,
    addresses: BTreeMap<Ordinal, IpAddr>,
    identity: Identity,
    /// Counts the changes to PgBouncer's password and keys.
    credentials: u64,
    heard: BTreeMap<Ordinal, (IpAddr, Heard)>,
    /// The servers that PgBouncer may have a transaction on, or begin one.
    in_use: BTreeSet<IpAddr>,
    /// It has had a server. It stays ready without one, to hold clients.
    is_ready: bool,
}

impl State {
    fn note_record_map(&mut self, record_map: &RecordMap) {
        let reported = record_map
            .reports
            .iter()
            .filter_map(|(ordinal, report)| Some((*ordinal, report.address?)));
        self.addresses.extend(reported);
    }

    fn servers(&self, wanted: Serves) -> Vec<IpAddr> {
        let current = self.heard.iter().filter(|(ordinal, _)| self.config.peers.contains(ordinal));
        let heard = Vec::from_iter(current.map(|(_, (_, heard))| heard.clone()));
        targets(&heard, wanted)
            .iter()
            .filter_map(|ordinal| Some(self.heard.get(ordinal)?.0))
            .collect()
    }

    fn hears(&self, address: IpAddr) -> bool {
        self.heard.values().any(|(its, heard)| *its == address && !heard.is_silent)
    }
}

/// Runs until the pod is told to stop. Call it on the process's main thread.
pub fn run(options: Options) -> Result<()> {
    crate::init::run_and_reap(async move || {
        let mut told_to_stop = crate::init::stop_signals()?;
        let api = KubeApi::connect(&options.namespace, &options.database)?;
        let config = tokio::select! {
            config = api.first_config(async |_| {}) => config,
            () = &mut told_to_stop => return Ok(()),
        };
        let keys = Keyring::from_mount(Path::new(path::TLS))?;
        let bouncer = PgBouncer::new(Path::new(path::RUN), options.pooling.clone());
        bouncer.set_keys(&keys)?;
        let mut state = State {
            config,
            addresses: BTreeMap::new(),
            identity: keys.own,
            credentials: 0,
            heard: BTreeMap::new(),
            in_use: BTreeSet::new(),
            is_ready: false,
        };
        state.note_record_map(&api.last_known_record_map());
        let state = watch::Sender::new(state);
        let pooler = Arc::new(Pooler { options, id: crate::random_id(), api, bouncer, state });
        let new_config = |config| pooler.state.send_modify(|state| state.config = config);
        let new_record_map =
            |record_map| pooler.state.send_modify(|state| state.note_record_map(&record_map));
        let leave = async {
            told_to_stop.await;
            tokio::time::sleep(GOODBYE).await;
        };
        tokio::select! {
            result = pooler.steer() => result?,
            result = serve_probes(pooler.clone()) => result?,
            () = pooler.api.watch(&new_config, &new_record_map) => {}
            () = offers::listen(&pooler) => {}
            () = credentials::follow(&pooler) => {}
            () = end_abandoned_sessions(PgBouncer::PORT, |lost| pooler.bouncer.end_sessions(lost)) => {}
            () = leave => {}
        }
        pooler.bouncer.stop(SHUTDOWN_PATIENCE).await;
        Ok(())
    })
}

impl Pooler {
    async fn steer(&self) -> Result<()> {
        let wanted = if self.options.reads { Serves::Reads } else { Serves::Writes };
        let (mut changes, mut applied) = (self.state.subscribe(), None);
        let plan = |state: &State| Some((state.servers(wanted), state.credentials));
        changes
            .wait_for(|state| self.bouncer.has_password() && !state.servers(wanted).is_empty())
            .await?;
        let mut pause = holdfast_engine::Pause::default();
        loop {
            let mut servers = Vec::new();
            let next = plan(&self.state.borrow());
            // In the same step as the plan, so that no instance is told in between that it is free.
            self.state.send_modify(|state| {
                servers = state.servers(wanted);
                state.in_use.extend(&servers);
            });
            if next != applied || !self.bouncer.is_running() {
                tracing::info!(?servers, "routes its clients");
                let routed = tokio::time::timeout(
                    CONSOLE_PATIENCE,
                    self.bouncer.route(&servers, |address| self.state.borrow().hears(address)),
                );
                routed.await.context("PgBouncer hangs")??;
                (applied, pause) = (next, Default::default());
                self.state.send_modify(|state| state.is_ready = true);
            }
            let lingers = self.note_links(&servers).await?;
            tokio::select! {
                changed = async { changes.wait_for(|state| plan(state) != applied).await.map(drop) } => changed?,
                () = self.bouncer.stopped() => {}
                () = pause.wait(), if lingers => {}
            }
        }
    }

    /// Returns whether there are still connections to others than `servers`.
    async fn note_links(&self, servers: &[IpAddr]) -> Result<bool> {
        let mut links = self.bouncer.links().await?;
        links.retain(|link| !servers.contains(&link.address));
        // Their clients would wait for minutes, and keep the pool full. PgBouncer cannot end just these.
        if links.iter().any(|link| !link.is_idle && !self.state.borrow().hears(link.address)) {
            tracing::warn!(
                "starts PgBouncer again, to end the transactions on a server that is gone"
            );
            self.bouncer.kill().await;
            links.clear();
        }
        // No instance waits for a session to end.
        let awaited = links.iter().filter(|_| self.options.pooling.mode == PoolMode::Transaction);
        let in_use = awaited.map(|link| link.address).chain(servers.iter().copied()).collect();
        self.state.send_modify(|state| state.in_use = in_use);
        Ok(!links.is_empty())
    }
}

async fn serve_probes(pooler: Arc<Pooler>) -> Result<()> {
    let ready = move || {
        let is_ready = pooler.state.borrow().is_ready;
        async move { if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE } }
    };
    let routes = Router::new()
        .route("/readyz", routing::get(ready))
        .route("/livez", routing::get(async || ()));
    holdfast_net::serve_openly(port::PROBES, routes).await
}
