//! The agent in its pod: the real environment, and the tasks that only that has.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use holdfast_api::names::{Names, path};
use holdfast_api::protocol::Config;
use holdfast_engine::Topology;
use holdfast_engine::{Home, Server, Site};
use holdfast_net::Keyring;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::environment::Environment;
use crate::kube_api::KubeApi;
use crate::link::TlsLink;
use crate::mount::{self, Mount};
use crate::protocol::Protocol;
use crate::services::Services;
use crate::{
    Agent, Failover, Options, Raft, archive, backups, certificates, init, metrics, report,
    snapshots, sockets, tokens,
};

/// Runs until the pod is told to stop. Call it on the process's main thread.
pub fn run(options: Options) -> Result<()> {
    init::run_and_reap(async move || {
        let mut told_to_stop = init::stop_signals()?;
        let api = Arc::new(KubeApi::connect(&options.namespace, &options.database)?);
        let prepare = async {
            let waiting = report::locked_out(&options, &*api);
            if let Err(error) = mount::lock(Path::new(path::VOLUME), waiting).await {
                let mount = Mount { root: path::VOLUME.into(), data: Default::default() };
                return Err(report::unusable(&options, &*api, &mount, error).await);
            }
            anyhow::Ok(
                api.first_config(async |why| report::stalled(&options, &*api, &why).await).await,
            )
        };
        let config = tokio::select! {
            config = prepare => config?,
            () = &mut told_to_stop => return Ok(()),
        };
        let keys = Keyring::from_mount(Path::new(path::TLS))?;
        let home = home(&options, keys.clone());
        let pod = Pod { options, api, config, keys };
        match holdfast_engine::engine(pod.config.kind).topology() {
            Topology::Primary(engine) => {
                let server = engine.replicated(home)?;
                let port = holdfast_engine::engine(pod.config.kind).port();
                let ender = server.clone();
                tokio::spawn(async move {
                    let server = &*ender;
                    sockets::end_abandoned_sessions(port, |lost| server.end_sessions(lost)).await
                });
                pod.work::<Failover>(server, told_to_stop).await
            }
            Topology::Raft(engine) => pod.work::<Raft>(engine.member(home)?, told_to_stop).await,
        }
    })
}

fn home(options: &Options, keys: Keyring) -> Home {
    let service = Names(&options.database).write_service();
    Home {
        volume: path::VOLUME.into(),
        run: path::RUN.into(),
        keys: Mutex::new(keys),
        memory: holdfast_engine::memory_limit().or(options.memory),
        version: options.series.clone(),
        site: Some(Site {
            namespace: options.namespace.clone(),
            database: options.volumes_of.clone(),
            primary_host: format!("{service}.{}.svc", options.namespace),
            ordinal: options.ordinal,
            address: options.address,
            tls: options.tls,
        }),
    }
}

struct Pod {
    options: Options,
    api: Arc<KubeApi>,
    config: Config,
    /// The certificates that the server was created with.
    keys: Keyring,
}

impl Pod {
    async fn work<P: Protocol>(
        self,
        server: Arc<P::Server>,
        told_to_stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let Pod { options, api, config, keys } = self;
        let link = Arc::new(TlsLink { identity: watch::Sender::new(keys.own.clone()) });
        let environment = Environment {
            store: api.clone(),
            router: Arc::new(Services { api: api.clone(), kind: config.kind }),
            link: link.clone(),
            storage: Arc::new(Mount {
                root: path::VOLUME.into(),
                data: server.data_folder().into(),
            }),
            server,
            wall_clock: Box::new(Timestamp::now),
            random: rand::make_rng(),
        };
        let agent = &Agent::<P>::new(options, config, environment).await?;
        let leave = async {
            told_to_stop.await;
            agent.leave();
            std::future::pending().await
        };
        tokio::select! {
            result = agent.run() => result,
            result = link.serve(agent) => result,
            result = report::serve_probes(agent) => result,
            never = leave => never,
            () = certificates::run(agent, &api, &link, &keys) => Ok(()),
            () = tokens::run(agent) => Ok(()),
            () = metrics::follow(agent) => Ok(()),
            () = backups::run(agent) => Ok(()),
            () = snapshots::run(agent) => Ok(()),
            () = archive::run(agent) => Ok(()),
        }
    }
}
