//! Holdfast's controllers. Each observes, asks for a plan, and applies it.
//!
//! Watches only say when to look. What a decision rests on is read from the API server at that
//! moment, so no copy of an object is kept, to be stale or to take memory.

mod account;
mod backup;
mod claims;
mod compat;
mod controllers;
mod database;
mod events;
pub mod install;
mod kube_api;
mod leader;
mod metrics;
mod objects;
mod pod_state;
mod pruning;
mod repository;
mod restore;
mod schedule;
mod scheduling;
mod server_pod;
mod settings;
mod snapshot_controller;
mod snapshots;
mod task_pod;
mod teams;

use std::sync::Arc;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use controllers::Controllers;
use kube_api::{KubeApi, Namespace};
use leader::Leadership;
use metrics::Metrics;
pub use settings::{Settings, parse_name};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The image that holds this binary, for the agents and the repositories' pods
    #[arg(long)]
    pub image: String,
    /// The namespace of the Lease
    #[arg(long, env = "HOLDFAST_NAMESPACE")]
    pub lease_namespace: String,
    /// This replica's name in the Lease
    #[arg(long, env = "HOLDFAST_POD")]
    pub identity: String,
    #[command(flatten)]
    pub settings: Settings,
}

struct Context {
    cluster: KubeApi,
    image: String,
    /// The operator's own.
    namespace: String,
    metrics: Metrics,
    settings: Settings,
    controllers: Controllers,
    running: backup::Running,
    shortages: database::Shortages,
    teams: teams::Directory,
    /// Held from counting what runs until one more is recorded as running.
    admitting: tokio::sync::Mutex<()>,
}

impl Context {
    fn snapshot_namespace(&self) -> &str {
        self.settings.snapshot_controller_namespace.as_ref().unwrap_or(&self.namespace)
    }

    /// Each namespace that it serves, or one that stands for them all.
    fn scopes(&self) -> Vec<Namespace<'_>> {
        let listed = self.settings.namespaces.iter().map(String::as_str);
        let all = (!self.settings.is_confined()).then_some("");
        listed.chain(all).map(|name| self.cluster.namespace(name)).collect()
    }
}

pub struct Operator {
    context: Arc<Context>,
    leadership: Arc<Leadership>,
}

impl Operator {
    pub fn new(client: kube::Client, options: Options) -> Self {
        let leadership =
            Arc::new(Leadership::new(client.clone(), &options.lease_namespace, options.identity));
        let context = Arc::new(Context {
            cluster: KubeApi::new(client, leadership.clone()),
            image: options.image,
            metrics: Metrics::new(),
            settings: options.settings,
            namespace: options.lease_namespace,
            controllers: Controllers::new(),
            running: backup::Running::default(),
            shortages: database::Shortages::default(),
            teams: teams::Directory::default(),
            admitting: tokio::sync::Mutex::new(()),
        });
        Operator { context, leadership }
    }

    /// Takes the Lease, and runs the controllers until it loses that.
    pub async fn lead(&self) -> Result<()> {
        self.leadership.acquire().await;
        self.context.metrics.leader.set(1);
        tokio::select! {
            lost = self.leadership.keep() => Err(lost),
            () = controllers::run(&self.context) => Ok(()),
        }
    }
}

/// Runs until it is told to stop, or loses its Lease.
pub async fn run(options: Options) -> Result<()> {
    options.settings.check()?;
    let mut config = kube::Config::infer().await?;
    // A retry could come after the Lease has run out. The controllers try again by themselves.
    config.default_retry = false;
    let operator = Operator::new(config.try_into()?, options);
    let mut terminate = signal(SignalKind::terminate())?;
    let result = tokio::select! {
        result = operator.lead() => result,
        result = metrics::serve(operator.context.clone()) => result,
        _ = terminate.recv() => Ok(()),
    };
    operator.leadership.release().await;
    result
}
