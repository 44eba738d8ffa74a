//! Holdfast's controllers. Each observes, asks for a plan, and applies it.
//!
//! What is decided on is read from the API server at that moment, but for small objects that seldom
//! change, which come from a cache. A plan that would delete anything is made again without that.

mod account;
mod backup;
mod compat;
mod controllers;
mod database;
pub mod install;
mod kube_api;
mod leader;
mod metrics;
mod objects;
mod pruning;
mod render;
mod repository;
mod restore;
mod schedule;
mod settings;
mod snapshot_controller;
mod task_pod;
mod teams;
#[cfg(test)]
mod tests;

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

/// All that a plan knows of the operator itself.
struct Install {
    image: String,
    /// The operator's own.
    namespace: String,
    settings: Settings,
}

impl Install {
    fn snapshot_namespace(&self) -> &str {
        self.settings.snapshot_controller_namespace.as_ref().unwrap_or(&self.namespace)
    }
}

struct Context {
    api: KubeApi,
    install: Install,
    metrics: Metrics,
    controllers: Controllers,
    turns: backup::Turns,
    stopwatches: database::Stopwatches,
    teams: teams::Directory,
}

impl Context {
    /// Each namespace that it serves, or one that stands for them all.
    fn scopes(&self) -> Vec<Namespace<'_>> {
        let listed = self.install.settings.namespaces.iter().map(String::as_str);
        let all = (!self.install.settings.is_confined()).then_some("");
        listed.chain(all).map(|name| self.api.namespace(name)).collect()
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
            api: KubeApi::new(client, leadership.clone()),
            install: Install {
                image: options.image,
                namespace: options.lease_namespace,
                settings: options.settings,
            },
            metrics: Metrics::new(),
            controllers: Controllers::new(),
            turns: backup::Turns::default(),
            stopwatches: database::Stopwatches::default(),
            teams: teams::Directory::default(),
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
