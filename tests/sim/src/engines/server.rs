//! What every fake server does alike. Backups are not simulated.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use holdfast_api::protocol::Restart;
use holdfast_api::protocol::record::Epoch;
use holdfast_engine::{Log, Server, Settings};
use holdfast_net::Keyring;
use holdfast_plan::recovery::History;
use holdfast_repo::{BackupWriter, Description, Recovery};

use super::{Data, Process};
use crate::Engine;
use crate::environment::Port;

const NO_BACKUPS: &str = "the simulation has no backups";

impl Port {
    /// Starts the server afresh, with no duty.
    pub(super) async fn launch(&self) -> Result<()> {
        self.kill().await;
        self.step(50..600).await;
        self.on_disk(|state, pod| {
            let (id, is_full) = (state.new_id(), state.disk_is_full(pod));
            let refusal = match state.data(pod) {
                Some(data) if data.damaged => Some("a file is damaged"),
                _ if state.volumes[state.pods[pod].volume].failed => Some("input/output error"),
                _ => is_full.then_some("no space is left"),
            };
            let Some(container) = &mut state.pods[pod].container else { return Ok(()) };
            container.last_words = refusal;
            if let Some(why) = refusal {
                bail!("the server did not start: {why}");
            }
            container.server = Some(Process {
                id,
                waiting: Vec::new(),
                duty: Default::default(),
                applied: 0,
                raft: Default::default(),
                stale_for: Duration::ZERO,
            });
            Ok(())
        })
        .await
    }
}

#[async_trait]
impl Server for Port {
    async fn initialize(&self) -> Result<Epoch> {
        self.step(100..1000).await;
        self.on_disk(|state, pod| {
            let volume = state.pods[pod].volume;
            state.volumes[volume].data = Some(Data::default());
            match state.engine {
                Engine::Etcd => state.found_cluster(pod, 1),
                _ => drop(state.append(pod, 1, None)),
            }
            state.data_mut(pod).into_iter().for_each(|data| data.synced = data.log.len());
        })
        .await;
        Ok(1)
    }

    fn is_running(&self) -> bool {
        self.peek(|state, pod| state.pods[pod].server().is_some()) == Some(true)
    }

    async fn exited(&self) {
        let exits =
            self.with(|state, pod| Some(state.pods[pod].container.as_ref()?.exits.subscribe()));
        if let Some(mut exits) = exits.await
            && exits.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    fn last_words(&self) -> Option<String> {
        self.peek(|state, pod| state.pods[pod].container.as_ref()?.last_words)?.map(str::to_owned)
    }

    async fn stop(&self, patience: Duration) {
        let _ = tokio::time::timeout(patience, self.send_the_rest()).await;
        self.kill().await;
    }

    async fn kill(&self) {
        self.with(|state, pod| state.pods[pod].end_server(None)).await;
    }

    fn data_folder(&self) -> &Path {
        Path::new("")
    }

    async fn check_image(&self) -> Result<()> {
        Ok(())
    }

    async fn configure(&self, _: &Settings) -> Result<()> {
        Ok(())
    }

    async fn restart_needed(&self) -> Result<Restart> {
        Ok(Restart::NotNeeded)
    }

    async fn use_keys(&self, _: Keyring) -> Result<()> {
        Ok(())
    }

    async fn recover(&self, _: &Recovery) -> Result<holdfast_engine::Recovered> {
        bail!(NO_BACKUPS)
    }

    async fn check_data(&self) -> Result<()> {
        bail!(NO_BACKUPS)
    }

    async fn prepare_drill(&self, _: BTreeMap<String, String>) -> Result<()> {
        bail!(NO_BACKUPS)
    }

    async fn check_content(&self) -> Result<Option<String>> {
        bail!(NO_BACKUPS)
    }

    async fn back_up(&self, _: &mut BackupWriter, _: bool) -> Result<Description> {
        bail!(NO_BACKUPS)
    }

    async fn prepare_snapshot(&self) -> Result<(u64, String)> {
        bail!(NO_BACKUPS)
    }

    async fn log_bound(&self) -> Result<u64> {
        bail!(NO_BACKUPS)
    }

    async fn open_snapshot(&self, _: Epoch) -> Result<u64> {
        bail!(NO_BACKUPS)
    }

    async fn history(&self, _: Epoch) -> Result<History> {
        bail!(NO_BACKUPS)
    }

    async fn read_log(&self, _: &History, _: u64, _: u64) -> Result<Option<Log>> {
        bail!(NO_BACKUPS)
    }
}
