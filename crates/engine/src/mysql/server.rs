//! The [`Server`] and [`Replicated`] traits for MySQL.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use holdfast_api::database::access::Roster;
use holdfast_api::database::is_of_series;
use holdfast_api::protocol::hazard::Hazard;
use holdfast_api::protocol::record::{Epoch, Position, Quorum};
use holdfast_api::protocol::{Pressure, Restart};
use holdfast_net::Keyring;
use holdfast_plan::recovery::History;
use holdfast_repo::{BackupWriter, Description, Recovery};
use nix::sys::signal::Signal;

use super::instance::{self, Duty, Instance};
use super::{
    CLIENT_FILE, accounts, backup, chunk, dump, hazards, log_files, options, own, primary,
    query_logs, recovery, replica, seeding, snapshot, sql, tuning, upkeep,
};
use crate::{
    Answer, Log, Passwords, Replicated, Server, Settings, Upstream, Vitals, files, replicated,
};

const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
const PURGE_PATIENCE: Duration = Duration::from_secs(2);

#[async_trait]
impl Server for Instance {
    fn data_folder(&self) -> &Path {
        &self.data
    }

    async fn check_image(&self) -> Result<()> {
        let (image, wanted) = (instance::series().await?, &self.home.version);
        ensure!(
            is_of_series(&image, wanted),
            "the image has MySQL {image}, and spec.version says {wanted}: correct spec.image"
        );
        let data = self.note().await.map_or(image.clone(), |note| note.series);
        ensure!(
            data == image,
            "the volume holds data of MySQL {data}, and the image has {image}: set spec.version to \"{data}\""
        );
        Ok(())
    }

    async fn initialize(&self) -> Result<Epoch> {
        seeding::initialize(self).await
    }

    async fn recover(&self, recovery: &Recovery) -> Result<crate::Recovered> {
        recovery::replay(self, recovery).await.map(Into::into)
    }

    async fn check_data(&self) -> Result<()> {
        recovery::check_tables(self).await
    }

    async fn prepare_drill(&self, parameters: BTreeMap<String, String>) -> Result<()> {
        let mut options = options::tunable(&Settings { parameters, ..Settings::default() }, None);
        options.retain(|name, _| {
            [options::FORMATIVE, options::PERMISSIVE].as_flattened().contains(&&**name)
        });
        // A logical backup has no files, and so no label.
        if self.data.exists() {
            options.retain(|name, _| !options::FORMATIVE.contains(&&**name));
            options.extend(backup::Label::read(&self.data)?.options);
        }
        self.state.lock().settings.parameters = options;
        Ok(())
    }

    /// CHECK TABLE has tested the structures as it read them.
    async fn check_content(&self) -> Result<Option<String>> {
        Ok(None)
    }

    async fn back_up(&self, writer: &mut BackupWriter, _: bool) -> Result<Description> {
        backup::take(self, writer).await
    }

    async fn dump(&self, writer: &mut BackupWriter) -> Result<Description> {
        dump::take(self, writer).await
    }

    async fn load(&self, recovery: &Recovery) -> Result<Epoch> {
        dump::load(self, recovery).await
    }

    async fn prepare_snapshot(&self) -> Result<(u64, String)> {
        Ok((snapshot::prepare(self).await?, self.note().await?.series))
    }

    async fn log_bound(&self) -> Result<u64> {
        snapshot::log_bound(self).await
    }

    async fn open_snapshot(&self, _: Epoch) -> Result<u64> {
        snapshot::open(self).await
    }

    async fn history(&self, epoch: Epoch) -> Result<History> {
        Ok(self.note().await?.history().of(epoch))
    }

    async fn read_log(&self, _: &History, start: u64, end: u64) -> Result<Option<Log>> {
        let _in_use = self.log_in_use.read().await;
        let (log, hint) = (self.log_files().await?, self.state.lock().cursor.take());
        let Some(stretch) = files::blocking(move || log.read(hint, start, end)).await? else {
            return Ok(None);
        };
        self.state.lock().cursor = Some(stretch.to.clone());
        files::blocking(move || chunk::encode(stretch).map(Some)).await
    }

    async fn configure(&self, settings: &Settings) -> Result<()> {
        tuning::configure(self, settings).await
    }

    async fn restart_needed(&self) -> Result<Restart> {
        tuning::apply(self).await
    }

    async fn use_keys(&self, keys: Keyring) -> Result<()> {
        // The server counts it as an error that Holdfast's authority has not signed a user's
        // certificate. Theirs must not join that one, where it could vouch for a replica.
        let reload = "ALTER INSTANCE RELOAD TLS FOR CHANNEL mysql_admin; ALTER INSTANCE RELOAD TLS NO ROLLBACK ON ERROR";
        let load = async |keys: Keyring| {
            self.home.replace_keys(keys)?;
            if !self.is_running() {
                return Ok(true);
            }
            self.sql.run(reload).await?;
            let served = self.sql.rows("SHOW GLOBAL STATUS LIKE 'Ssl_server_not_after'").await?;
            anyhow::Ok(served.iter().any(|row| !row.text(1).is_empty()))
        };
        if !load(keys.clone()).await? {
            load(Keyring { server: None, ..keys }).await?;
            bail!("the server cannot use the certificate of spec.tls.serverSecret: see its log");
        }
        Ok(())
    }

    /// The archive keeps the binary log beyond its share, and the applier the relay log.
    async fn log_holder(&self) -> Result<Option<(Pressure, u64)>> {
        let (data, (share, needed_from)) = (self.data.clone(), self.log_allowance());
        let sizes = move || Ok((log_files::total_bytes(&data)?, log_files::relay_bytes(&data)?));
        let (all, unapplied) = files::blocking(sizes).await?;
        let unarchived = if needed_from == u64::MAX { 0 } else { all.saturating_sub(share) };
        let holders = [(Pressure::Archive, unarchived), (Pressure::Unapplied, unapplied)];
        Ok(holders.into_iter().max_by_key(|(_, bytes)| *bytes))
    }

    fn connection_limit(&self) -> Option<u64> {
        const SERVERS_DEFAULT: u64 = 151;
        let state = self.state.lock();
        state.running.get("max_connections").map_or(Some(SERVERS_DEFAULT), |text| text.parse().ok())
    }

    fn is_running(&self) -> bool {
        self.process.pid().is_some()
    }

    async fn exited(&self) {
        self.process.next_exit().await;
    }

    fn last_words(&self) -> Option<String> {
        self.last_error()
    }

    /// A server that shuts down lets its waiting commits go, so a primary's clients must be gone first.
    async fn stop(&self, patience: Duration) {
        let closed = async || {
            tokio::time::timeout(CLOSE_PATIENCE, primary::close(self))
                .await
                .is_ok_and(|closed| closed.is_ok())
        };
        if matches!(self.take_duty(Duty::Unknown), Duty::Primary(_)) && !closed().await {
            return self.kill().await;
        }
        self.sql.release();
        self.process.stop(Signal::SIGTERM, patience).await;
    }

    async fn kill(&self) {
        self.process.kill().await;
        self.helper.process.kill().await;
    }
}

#[async_trait]
impl Replicated for Instance {
    fn hears_anonymously(&self) -> bool {
        true
    }

    async fn clone_primary(&self, upstream: Upstream) -> Result<()> {
        self.relay_log.is_damaged.store(false, Ordering::SeqCst);
        seeding::clone_primary(self, upstream).await
    }

    async fn join_from_snapshot(&self, recovery: &Recovery, upstream: Upstream) -> Result<u64> {
        snapshot::join(self, recovery, upstream.epoch).await
    }

    async fn prepare_rewind(&self, _: Upstream, _: Option<Position>, _: Position) -> Result<()> {
        self.process.kill().await;
        self.keep_diverged_log().await;
        Ok(())
    }

    async fn rewind(&self, _: Upstream, _: Option<Position>) -> Result<()> {
        bail!("it has transactions that the primary lacks, and MySQL cannot undo them")
    }

    async fn follow(&self, upstream: Upstream, forks: &[Position], is_open: bool) -> Result<()> {
        replica::follow(self, upstream, forks, is_open).await
    }

    async fn admit_readers(&self) -> Result<()> {
        let _steering = self.steering.lock().await;
        ensure!(self.duty() == Duty::Replica, "the server is no longer a replica");
        self.sql.run("SET GLOBAL offline_mode = OFF").await
    }

    async fn seal(&self) -> Result<Position> {
        replica::seal(self).await
    }

    async fn promote(&self, epoch: Epoch, end: Position, quorum: &Quorum) -> Result<Vec<Position>> {
        primary::promote(self, epoch, end, quorum).await
    }

    async fn resume(&self, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>> {
        primary::resume(self, epoch, quorum).await
    }

    async fn require(&self, quorum: &Quorum) -> Result<()> {
        primary::require(self, quorum).await
    }

    async fn confirm(&self) -> Result<()> {
        primary::confirm(self).await
    }

    async fn open(&self) -> Result<()> {
        primary::open(self).await
    }

    async fn hand_over(&self, patience: Duration) {
        let handed = tokio::time::timeout(patience, primary::hand_over(self)).await;
        if let Err(error) = handed.map_err(anyhow::Error::from).flatten() {
            tracing::warn!("the server cannot hand over, and is killed: {error:#}");
            self.kill().await;
        }
    }

    async fn apply_roster(&self, roster: &Roster, passwords: &Passwords) -> Result<Vec<String>> {
        accounts::apply(self, roster, passwords).await
    }

    fn share_password(&self, password: &str) -> Result<()> {
        let escaped = password
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
            .replace('\r', r"\r");
        files::replace(
            &self.home.run.join(CLIENT_FILE),
            format!("[client]\npassword=\"{escaped}\"\n"),
        )
    }

    async fn retain_unarchived(&self, from: Option<u64>) -> Result<()> {
        self.state.lock().needed_from = from.unwrap_or(u64::MAX);
        Ok(())
    }

    async fn upkeep(&self) -> Result<()> {
        let is_primary = matches!(self.duty(), Duty::Primary(_));
        let kept = if is_primary { upkeep::run(self).await } else { replica::upkeep(self).await };
        if is_primary && kept.is_ok() {
            self.state.lock().refused_rounds = 0;
        } else {
            own::watch_account(self).await?;
        }
        // It must not hold up the next round.
        let purge = async { query_logs::rotate(self).await.and(self.purge_log().await) };
        tokio::time::timeout(PURGE_PATIENCE, purge).await.unwrap_or(Ok(())).and(kept)
    }

    async fn knock(&self, address: IpAddr, hear: &(dyn Fn(Answer) + Sync)) {
        replicated::knock((address, super::ADMIN_PORT).into(), &[], hear).await;
    }

    async fn end_sessions(&self, clients: Vec<SocketAddr>) -> Result<()> {
        let hosts =
            Vec::from_iter(clients.iter().map(|one| format!("{}:{}", one.ip(), one.port())));
        self.sql.kill(|row| hosts.contains(&row.text("Host"))).await.map(drop)
    }

    async fn hazards(&self) -> Result<Vec<Hazard>> {
        hazards::find(self).await
    }

    async fn oldest_offset(&self) -> Result<u64> {
        Ok(self.log_files().await?.purged.count())
    }

    async fn vitals(&self, afresh: bool) -> Result<Vitals> {
        // A server that is merely full is no reason to fail over, and upkeep repairs the account.
        if afresh
            && let Err(error) = self.sql.open().await
            && sql::code(&error) != Some(sql::TOO_MANY_CONNECTIONS)
            && !sql::locks_out(&error)
        {
            return Err(error);
        }
        match self.duty() {
            Duty::Primary(_) => primary::vitals(self).await,
            _ => replica::vitals(self).await,
        }
    }
}
