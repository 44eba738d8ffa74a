//! The [`Server`] and [`Replicated`] traits for PostgreSQL.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use holdfast_api::database::access::Roster;
use holdfast_api::protocol::hazard::Hazard;
use holdfast_api::protocol::record::{Epoch, Ordinal, Position, Quorum};
use holdfast_api::protocol::{Pressure, Restart, Slot};
use holdfast_net::{INTERNAL_NAME, Keyring};
use holdfast_plan::recovery::History;
use holdfast_repo::{BackupWriter, Damaged, Description, Recovery};
use nix::sys::signal::Signal;
use tokio::process::Command;

use super::config::{CAPACITIES, Config, Duty};
use super::control::Control;
use super::instance::Instance;
use super::standby::PostgresStandby;
use super::upgrade::{self, PgUpgrade};
use super::{
    accounts, archive, backup, checksums, drill, dump, hazards, needs, preload, primary, readers,
    recovery, repair, replica, slots, snapshot,
};
use crate::{
    Answer, Log, MajorUpgrade, Passwords, Recovered, Replicated, Server, Settings, Standby,
    Upstream, Vitals, files, process, replicated,
};

#[async_trait]
impl Server for Instance {
    fn data_folder(&self) -> &Path {
        &self.data
    }

    async fn check_image(&self) -> Result<()> {
        let banner = process::run(Command::new("postgres").arg("--version"), "").await?;
        let digits = banner.trim_start_matches(|letter: char| !letter.is_ascii_digit());
        let image: String = digits.chars().take_while(char::is_ascii_digit).collect();
        let wanted = &self.home.version;
        ensure!(
            image == *wanted,
            "the image has PostgreSQL {image}, and spec.version says {wanted}: correct spec.image"
        );
        let data = upgrade::major_of(&self.data).await.unwrap_or(self.major);
        ensure!(
            data <= self.major,
            "the volume holds data of PostgreSQL {data}: set spec.version to that"
        );
        Ok(())
    }

    async fn initialize(&self) -> Result<Epoch> {
        self.initdb(&["--data-checksums".into()]).await?;
        let role = format!("CREATE ROLE {INTERNAL_NAME} SUPERUSER REPLICATION LOGIN\n");
        self.run_alone(&["--fsync=off", "--shared_preload_libraries="], &role).await?;
        files::sync_volume(&self.data).await?;
        Ok(1)
    }

    async fn recover(&self, recovery: &Recovery) -> Result<Recovered> {
        recovery::replay(self, recovery).await
    }

    async fn check_data(&self) -> Result<()> {
        // Data that came from another server may have none.
        if !Control::read(self).await?.has_checksums {
            return Ok(());
        }
        let mut check = Command::new("pg_checksums");
        match process::run(check.arg("--check").arg(&self.data).env("LC_ALL", "C"), "").await {
            Err(error) if checksums::names_a_table(&error.to_string()) => {
                Err(Damaged(error.to_string()).into())
            }
            other => other.map(drop),
        }
    }

    async fn prepare_drill(&self, parameters: BTreeMap<String, String>) -> Result<()> {
        drill::prepare(self, parameters).await
    }

    async fn check_content(&self) -> Result<Option<String>> {
        drill::check_content(self).await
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
        Ok((snapshot::prepare(self).await?, self.home.version.clone()))
    }

    async fn log_bound(&self) -> Result<u64> {
        snapshot::log_bound(self).await
    }

    async fn open_snapshot(&self, epoch: Epoch) -> Result<u64> {
        snapshot::open(self, epoch).await
    }

    async fn history(&self, epoch: Epoch) -> Result<History> {
        let wal = self.wal().await?;
        Ok(History { epoch, forks: files::blocking(move || wal.history(epoch)).await? })
    }

    async fn read_log(&self, history: &History, start: u64, end: u64) -> Result<Option<Log>> {
        let (wal, history) = (self.wal().await?, history.clone());
        files::blocking(move || Ok(archive::read(&wal, &history, start, end)?.map(Log::from))).await
    }

    async fn unarchived_from(&self) -> Result<Option<u64>> {
        archive::slot_position(self).await
    }

    async fn configure(&self, settings: &Settings) -> Result<()> {
        let candidate =
            Config { major: self.major, settings: settings.clone(), ..Config::default() };
        candidate.check()?;
        if !settings.parameters.is_empty() {
            let (run, file) = (&self.home.run, self.home.run.join("candidate.conf"));
            files::replace(&file, candidate.server_file(None, run, self.home.memory))?;
            // The server would first complain that this is missing.
            files::replace(&run.join("postgresql.auto.conf"), "")?;
            let mut check = self.program("postgres");
            check
                .args(["-C", "port", "-D"])
                .arg(run)
                .arg(format!("--config-file={}", file.display()));
            process::run(&mut check, "")
                .await
                .map_err(|error| anyhow!(complaint(&error.to_string())))?;
        }
        // Some values are tried only as a session starts, and then keep every client out.
        let serving = self.is_running() && self.session().await.is_ok();
        let mut previous = settings.clone();
        let revision =
            self.change(|config| std::mem::swap(&mut config.settings, &mut previous)).await?;
        if serving
            && self.reloaded(revision).await.is_ok()
            && let Err(refusal) = self.sessions.are_admitted().await
            && self.is_running()
        {
            self.change(|config| config.settings = previous).await?;
            return Err(refusal);
        }
        Ok(())
    }

    async fn restart_needed(&self) -> Result<Restart> {
        let is_primary = matches!(self.duty(), Duty::Primary { .. });
        if self.undo_alter_system().await? {
            self.change(|_| {}).await?;
        }
        if !is_primary {
            replica::finish_joining(self).await?;
            replica::track_capacities(self).await?;
        }
        let config = self.config.lock().clone();
        let none_now =
            if config.is_raised_by_floors() { Restart::AfterPrimary } else { Restart::NotNeeded };
        if !self.restart_unknown.load(Ordering::SeqCst) {
            return Ok(none_now);
        }
        self.reloaded(config.revision).await?;
        // The server keeps the flag of a parameter that was added to the file and taken out again.
        let query = "SELECT name, setting FROM pg_settings WHERE pending_restart AND
                     (source = 'configuration file' OR lower(name) IN (SELECT lower(name) FROM pg_file_settings))";
        let pending = self.session().await?.query_typed(query, &[]).await?;
        let lowered = pending.iter().any(|row| {
            let (name, current): (&str, &str) = (row.get(0), row.get(1));
            CAPACITIES.iter().any(|(known, ..)| *known == name)
                && config.capacity(name) < current.parse().ok()
        });
        if pending.is_empty() && self.config.lock().revision == config.revision {
            self.restart_unknown.store(false, Ordering::SeqCst);
        }
        Ok(match pending.len() {
            0 => none_now,
            _ if lowered && is_primary => Restart::NeededFirst,
            _ => Restart::Needed,
        })
    }

    async fn use_keys(&self, keys: Keyring) -> Result<()> {
        self.home.replace_keys(keys)?;
        replica::renew_receiver_keys(self)?;
        self.change(|_| {}).await.map(drop)
    }

    async fn log_holder(&self) -> Result<Option<(Pressure, u64)>> {
        archive::furthest_slot(self).await
    }

    fn connection_limit(&self) -> Option<u64> {
        self.config.lock().capacity("max_connections")
    }

    fn is_running(&self) -> bool {
        self.process.pid().is_some()
    }

    async fn exited(&self) {
        self.process.next_exit().await;
    }

    fn last_words(&self) -> Option<String> {
        let fatal = |line: &&String| line.contains("FATAL:") || line.contains("PANIC:");
        let to_a_session = |line: &&String| {
            ["the database system is", "terminating", "could not connect"]
                .iter()
                .any(|text| line.contains(text))
        };
        self.process
            .log_tail()
            .iter()
            .rev()
            .filter(fatal)
            .find(|line| !to_a_session(line))
            .map(|line| complaint(line))
    }

    async fn stop(&self, patience: Duration) {
        let stopped = self.process.stop(Signal::SIGINT, patience);
        let waits = matches!(self.duty(), Duty::Primary { quorum, .. } if quorum.acks > 0);
        let Some(server) = self.process.pid().filter(|_| waits) else { return stopped.await };
        tokio::select! {
            () = stopped => {}
            // Ending only its wait would show the commit to others. Every acknowledged one is on the quorum.
            () = preload::commit_is_stuck(server) => {
                tracing::warn!("a commit waits for replicas that do not answer, so the server is killed");
                self.process.kill().await;
            }
        }
    }

    async fn kill(&self) {
        self.process.kill().await;
    }
}

/// The first message in a stretch of the server's log, without its time and level.
pub fn complaint(log: &str) -> String {
    let message = ["LOG:  ", "FATAL:  ", "PANIC:  "].iter().find_map(|level| log.split_once(level));
    let message = message.map_or(log, |(_, message)| message);
    let ends =
        [" in file \"", " GMT [", " UTC ["].iter().filter_map(|mark| message.find(mark)).min();
    let message = &message[..ends.unwrap_or(message.len())];
    // What is left of the next line is its time stamp.
    message
        .trim_end_matches(|letter: char| {
            ends.is_some() && (letter.is_ascii_digit() || "-:. ".contains(letter))
        })
        .to_owned()
}

#[async_trait]
impl Replicated for Instance {
    fn hears_anonymously(&self) -> bool {
        false
    }

    async fn clone_primary(&self, upstream: Upstream) -> Result<()> {
        replica::clone_primary(self, upstream).await
    }

    async fn join_from_snapshot(&self, recovery: &Recovery, _: Upstream) -> Result<u64> {
        snapshot::join(self, recovery).await
    }

    async fn prepare_rewind(
        &self,
        upstream: Upstream,
        fork: Option<Position>,
        end: Position,
    ) -> Result<()> {
        replica::prepare_rewind(self, upstream, fork, end).await
    }

    async fn rewind(&self, upstream: Upstream, fork: Option<Position>) -> Result<()> {
        replica::rewind(self, upstream, fork.context("its log is from too many epochs ago")?).await
    }

    async fn follow(&self, upstream: Upstream, _: &[Position], is_open: bool) -> Result<()> {
        self.config.lock().turns_readers_away = !is_open;
        // Another primary may change the passwords.
        if let Ok(mut last) = self.roster.try_lock() {
            *last = None;
        }
        replica::follow(self, upstream).await
    }

    async fn admit_readers(&self) -> Result<()> {
        self.reloaded(self.change(|config| config.turns_readers_away = false).await?).await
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
        let opened = self.change(|config| {
            if let Duty::Primary { open, .. } = &mut config.duty {
                *open = true;
            }
        });
        self.reloaded(opened.await?).await
    }

    async fn prepare_to_stop(&self) -> Result<()> {
        // The last one, for which writes are away, has what was written during the one before.
        let session = self.connect().await?;
        for _ in 0..3 {
            let started = Instant::now();
            session.batch_execute("CHECKPOINT").await.context("the checkpoint failed")?;
            if started.elapsed() < Duration::from_millis(200) {
                break;
            }
        }
        Ok(())
    }

    async fn hand_over(&self, patience: Duration) {
        self.stop(patience).await;
    }

    async fn apply_roster(&self, roster: &Roster, passwords: &Passwords) -> Result<Vec<String>> {
        let mut last = self.roster.lock().await;
        *last = Some((roster.clone(), passwords.clone()));
        accounts::apply(self, roster, passwords).await
    }

    async fn retain_unarchived(&self, from: Option<u64>) -> Result<()> {
        archive::keep_slot(self, from).await
    }

    async fn retain_log_for(&self, replicas: &[Ordinal]) -> Result<()> {
        primary::keep_slots(self, replicas).await
    }

    async fn upkeep(&self) -> Result<()> {
        // One that keeps failing must not hold up the others.
        let outcomes = [
            readers::make_room(self).await,
            archive::make_room(self).await,
            repair::run(self).await,
            primary::leave_shared_segment(self).await,
            slots::make_way_for_copies(self).await,
            accounts::end_sessions_of_leavers(self).await,
        ];
        outcomes.into_iter().collect()
    }

    async fn oldest_offset(&self) -> Result<u64> {
        let wal = self.wal().await?;
        files::blocking(move || wal.oldest_offset()).await
    }

    fn lacks_log(&self) -> bool {
        self.process.log_tail().iter().any(|line| line.contains("has already been removed"))
    }

    async fn vitals(&self, afresh: bool) -> Result<Vitals> {
        let queries = || async {
            if afresh {
                self.sessions.are_admitted().await?;
            }
            let vitals = match self.duty() {
                Duty::Primary { epoch, .. } => primary::vitals(self, epoch).await?,
                _ => replica::vitals(self).await?,
            };
            Ok(Vitals { sorted_otherwise: needs::sorted_otherwise(self).await, ..vitals })
        };
        self.sessions.probe(queries).await
    }

    async fn knock(&self, address: IpAddr, hear: &(dyn Fn(Answer) + Sync)) {
        const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
        replicated::knock((address, super::PORT).into(), &SSL_REQUEST, hear).await;
    }

    async fn end_sessions(&self, clients: Vec<SocketAddr>) -> Result<()> {
        let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE client_addr = $1 AND client_port = $2";
        for client in clients {
            self.session().await?.execute(end, &[&client.ip(), &i32::from(client.port())]).await?;
        }
        Ok(())
    }

    async fn slots(&self) -> Result<Vec<Slot>> {
        slots::list(self).await
    }

    async fn hazards(&self) -> Result<Vec<Hazard>> {
        hazards::list(self).await
    }

    fn standby(&self) -> Option<Box<dyn Standby + '_>> {
        Some(Box::new(PostgresStandby(self)))
    }

    fn upgrade(&self) -> Option<Box<dyn MajorUpgrade + '_>> {
        Some(Box::new(PgUpgrade(self)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_is_the_servers_first_message() {
        let log = r#"postgres failed: 2026-01-02 03:04:05.678 GMT [7] LOG:  invalid value for parameter "work_mem": "lots" 2026-01-02 03:04:05.679 GMT [7] FATAL:  configuration file "/r/c" contains errors"#;
        assert_eq!(complaint(log), r#"invalid value for parameter "work_mem": "lots""#);
        assert_eq!(complaint("x [7] FATAL:  no space for 16"), "no space for 16");
    }
}
