//! The [`Server`] trait for etcd.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use holdfast_api::protocol::Restart;
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_net::Keyring;
use holdfast_plan::recovery::History;
use holdfast_repo::store::Store;
use holdfast_repo::{BackupWriter, Description, Recovery};
use nix::sys::signal::Signal;

use super::backup::Snapshot;
use super::{Client, LOG_EPOCH, LocalMember, RaftMember, flags, log, proto, restore};
use crate::{Log, Recovered, Server, Settings, files};

/// A server that has accepted its flags gets as far as this folder, which cannot exist.
const NOWHERE: &str = "/dev/null/holdfast";
const PATIENCE: Duration = Duration::from_secs(30);

#[async_trait]
impl Server for LocalMember {
    fn data_folder(&self) -> &Path {
        &self.data
    }

    async fn check_image(&self) -> Result<()> {
        let (image, wanted) = (self.release().await?, &self.home.version);
        ensure!(
            image.to_string().starts_with(&format!("{wanted}.")),
            "the image has etcd {image}, and spec.version says {wanted}: correct spec.image"
        );
        Ok(())
    }

    async fn initialize(&self) -> Result<Epoch> {
        self.spawn(&[], &["--initial-cluster-state=new".into(), restore::new_cluster_token()])
            .await?;
        self.until_leading().await?;
        self.stop(PATIENCE).await;
        files::sync_volume(&self.data).await.map(|()| LOG_EPOCH)
    }

    async fn recover(&self, recovery: &Recovery) -> Result<Recovered> {
        self.restore(recovery).await?;
        Ok(Position { epoch: LOG_EPOCH, offset: recovery.plan.end }.into())
    }

    async fn import(&self, store: &dyn Store, path: &str) -> Result<Position> {
        let file =
            super::file::fetch(store, path, &self.data).await?.map_err(anyhow::Error::msg)?;
        self.restore_file().await?;
        Ok(Position { epoch: LOG_EPOCH, offset: file.revision })
    }

    async fn check_data(&self) -> Result<()> {
        self.check_file().await
    }

    /// No flag changes how the data is read.
    async fn prepare_drill(&self, _: BTreeMap<String, String>) -> Result<()> {
        Ok(())
    }

    async fn check_content(&self) -> Result<Option<String>> {
        self.check_by_server().await
    }

    async fn back_up(&self, writer: &mut BackupWriter, for_drill: bool) -> Result<Description> {
        let server = self.current_client().await?;
        // First, so that a change meanwhile brings another backup.
        let unlogged = self.unlogged().await?;
        let snapshot = Snapshot::fetch(&server, &self.home.volume, &writer.meter).await?;
        let description = snapshot.store(writer, for_drill.then_some(&server)).await?;
        Ok(Description { unlogged, ..description })
    }

    /// No watch tells of users, roles and their rights, or of whether they are in force.
    async fn unlogged(&self) -> Result<Option<String>> {
        let server = self.client();
        let ask = async {
            // The question itself goes through the log, so an idle cluster is asked only once.
            let before = server.status().await?.applied;
            if let Some((_, known)) = self.access.lock().clone().filter(|(at, _)| *at == before) {
                return Ok(known);
            }
            let proto::AuthStatus { enabled, revision } =
                server.call("Auth/AuthStatus", ()).await?;
            let state = if enabled { "on" } else { "off" };
            let answer = (enabled || revision > 1)
                .then(|| format!("authentication {state}, revision {revision}"));
            *self.access.lock() = Some((before + 1, answer.clone()));
            Ok(answer)
        };
        tokio::time::timeout(PATIENCE, ask).await.context("the server does not answer")?
    }

    async fn prepare_snapshot(&self) -> Result<(u64, String)> {
        let server = self.current_client().await?;
        let revision = self.acknowledged().await?;
        // A restore reads only its file, and it commits that before it sends any of it.
        server.snapshot().await?.next().await?;
        Ok((revision, server.status().await?.version))
    }

    async fn log_bound(&self) -> Result<u64> {
        self.acknowledged().await
    }

    async fn open_snapshot(&self, _: Epoch) -> Result<u64> {
        self.dissolve_into_backup().await
    }

    async fn history(&self, epoch: Epoch) -> Result<History> {
        Ok(History { epoch, forks: Vec::new() })
    }

    async fn read_log(&self, _: &History, start: u64, end: u64) -> Result<Option<Log>> {
        Ok(log::read(&self.second_client()?, &self.stamps, start, end).await?.map(Log::from))
    }

    async fn configure(&self, settings: &Settings) -> Result<()> {
        let gates = settings.parameters.get("feature-gates").map_or("", String::as_str);
        if let Some(gate) = flags::corruption_check(gates) {
            bail!(
                "the feature gate {gate} stops the whole cluster for one corrupt member, which Holdfast replaces by itself"
            );
        }
        if !settings.parameters.is_empty() {
            let mut trial =
                self.command(Path::new(NOWHERE), &self.launch_for(settings).await?, &[]);
            let output = tokio::time::timeout(
                PATIENCE,
                trial.stdin(Stdio::null()).kill_on_drop(true).output(),
            );
            let log = output.await.context("the server hangs on these parameters")??.stderr;
            let log = String::from_utf8_lossy(&log);
            if !log.lines().any(|line| is_complaint(line) && line.contains(NOWHERE)) {
                return Err(anyhow!(
                    log.lines()
                        .find(|line| is_complaint(line))
                        .map_or("it exits without a word".into(), complaint)
                ));
            }
        }
        *self.settings.lock() = settings.clone();
        Ok(())
    }

    async fn restart_needed(&self) -> Result<Restart> {
        let settings = self.settings.lock().clone();
        let wanted = self.launch_for(&settings).await?;
        Ok(match &*self.launch.lock() {
            running if *running == wanted => Restart::NotNeeded,
            running if running.provided_authorities != wanted.provided_authorities => {
                Restart::Urgent
            }
            _ => Restart::Needed,
        })
    }

    /// It reads its certificate for each connection, but the authorities only as it starts.
    async fn use_keys(&self, keys: Keyring) -> Result<()> {
        self.home.replace_keys(keys)?;
        self.reconnect()
    }

    fn has_stale_keys(&self) -> bool {
        self.is_running() && self.launch.lock().own_authorities != self.home.identity().authority
    }

    fn is_running(&self) -> bool {
        self.process.pid().is_some()
    }

    async fn exited(&self) {
        self.process.next_exit().await;
    }

    fn last_words(&self) -> Option<String> {
        self.process.log_tail().first().map(|line| complaint(line))
    }

    async fn stop(&self, patience: Duration) {
        self.process.stop(Signal::SIGTERM, patience).await;
    }

    async fn kill(&self) {
        self.process.kill().await;
    }
}

impl LocalMember {
    /// Returns once the server has every acknowledged write.
    async fn current_client(&self) -> Result<Client> {
        self.acknowledged().await.context("the member cannot tell that it has every write")?;
        // The socket spares both ends TLS, but etcd's own authentication knows nobody on it.
        let socket = Client::unix(self.home.run.join(flags::SOCKET));
        if socket.acknowledged().await.is_ok() { Ok(socket) } else { self.second_client() }
    }
}

/// Whether a line of the server's log says why it gives up.
pub(super) fn is_complaint(line: &str) -> bool {
    const STARTS: [&str; 6] = [
        r#"{"level":"fatal""#,
        r#"{"level":"panic""#,
        "panic: ",
        "fatal error: ",
        "flag provided",
        "invalid ",
    ];
    STARTS.iter().any(|start| line.starts_with(start))
        || line.contains(r#""msg":"failed to verify flags""#)
}

/// Such a line's message and its error, without the rest.
fn complaint(line: &str) -> String {
    // A long line is cut off, and so is no longer JSON as a whole.
    let field = |name: &str| {
        let (_, rest) = line.split_once(&format!("\"{name}\":"))?;
        serde_json::Deserializer::from_str(rest).into_iter::<String>().next()?.ok()
    };
    let words: Vec<_> = ["msg", "error"].into_iter().filter_map(field).collect();
    if words.is_empty() { line.into() } else { words.join(": ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_is_the_message_and_the_error_even_of_a_line_that_was_cut() {
        let line = r#"{"level":"fatal","ts":"x","msg":"discovery failed","error":"no \"wal\"","stacktrace":"go.etc"#;
        assert!(
            is_complaint(line) && !is_complaint(r#"{"level":"warn","msg":"invalid auth token"}"#)
        );
        assert_eq!(complaint(line), r#"discovery failed: no "wal""#);
        assert_eq!(
            complaint("flag provided but not defined: -x"),
            "flag provided but not defined: -x"
        );
    }
}
