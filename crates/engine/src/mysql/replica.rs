//! A MySQL replica: following, sealing, and keeping its two threads running.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::protocol::record::Position;

use super::gate::Gate;
use super::gtid::GtidSet;
use super::instance::{Duty, Instance};
use super::note::Part;
use super::options::{self, Purpose};
use super::{ADMIN_PORT, backlog, own, primary, seeding, sql, strays};
use crate::{LogLost, Server, Upstream, Vitals, files};

/// A server that takes longer to let go of its primary is killed.
const SEAL_PATIENCE: Duration = Duration::from_secs(2);
/// An applier that is in a transaction whose end never came would wait a minute for it.
const STOP_PATIENCE: Duration = Duration::from_millis(200);
/// A replica is given up when its applier has stopped this often in a row.
const STOPPED_FOR_GOOD: u32 = 5;

/// What a server has received and applied.
#[derive(Default)]
pub struct GtidState {
    pub executed: GtidSet,
    /// With what is only in the relay log.
    pub all: GtidSet,
    has_channel: bool,
    connected: bool,
    receiver_runs: bool,
    pub applier_runs: bool,
    pulse: u64,
    pub applier_error: String,
    relay_bytes: u64,
}

impl GtidState {
    /// It is 0 while only a part of one transaction has come, since the applier then waits for more.
    pub fn unapplied_bytes(&self) -> u64 {
        if self.all == self.executed { 0 } else { self.relay_bytes }
    }
}

pub async fn standing(instance: &Instance, channel: &str) -> Result<GtidState> {
    let rows = instance.sql.rows("SHOW REPLICA STATUS").await?;
    let Some(row) = rows.iter().find(|row| row.text("Channel_Name") == channel) else {
        let executed = instance.executed().await?;
        return Ok(GtidState { all: executed.clone(), executed, ..GtidState::default() });
    };
    let number = |column: &str| row.text(column).parse::<u64>().unwrap_or(0);
    let executed: GtidSet = row.text("Executed_Gtid_Set").parse()?;
    Ok(GtidState {
        all: row.text("Retrieved_Gtid_Set").parse::<GtidSet>()?.union(&executed),
        executed,
        has_channel: true,
        connected: row.text("Replica_IO_Running") == "Yes",
        receiver_runs: row.text("Replica_IO_Running") != "No",
        applier_runs: row.text("Replica_SQL_Running") == "Yes",
        pulse: number("Read_Source_Log_Pos"),
        relay_bytes: number("Relay_Log_Space").saturating_sub(number("Relay_Log_Pos")),
        applier_error: row.text("Last_SQL_Error"),
    })
}

pub async fn seal(instance: &Instance) -> Result<Position> {
    if instance.is_running() && matches!(instance.duty(), Duty::Sealed | Duty::Replica) {
        match tokio::time::timeout(SEAL_PATIENCE, stop_receiving(instance)).await {
            Ok(Ok(standing)) => return conclude(instance, &standing.all).await,
            Ok(Err(error)) => tracing::info!("the server is restarted to seal it: {error:#}"),
            Err(_) => tracing::warn!("the server does not answer, and is restarted to seal it"),
        }
    }
    // Only a running server knows what its crash recovery keeps.
    instance.start(Purpose::Serving).await?;
    // It counts what it finds in its files, which the last one may not have synced.
    files::sync_volume(&instance.data).await?;
    let standing = stop_receiving(instance).await?;
    conclude(instance, &standing.all).await
}

async fn stop_receiving(instance: &Instance) -> Result<GtidState> {
    let _steering = instance.steering.lock().await;
    instance.take_duty(Duty::Unknown);
    let mut found = standing(instance, "").await?;
    if found.receiver_runs {
        instance.sql.run("STOP REPLICA IO_THREAD").await?;
        found = standing(instance, "").await?;
    }
    instance.state.lock().gate = None;
    if found.has_channel && !found.applier_runs && instance.note().await?.part == Part::Replica {
        // This also proves that the server could read its relay log, and so has counted that.
        instance
            .sql
            .run("START REPLICA SQL_THREAD")
            .await
            .context("the relay log cannot be read")?;
    }
    instance.take_duty(Duty::Sealed);
    Ok(found)
}

pub async fn sweep(instance: &Instance) -> Result<bool> {
    let _steering = instance.steering.lock().await;
    strays::sweep(instance).await
}

async fn conclude(instance: &Instance, all: &GtidSet) -> Result<Position> {
    let log = instance.relay_log.clone();
    files::blocking(move || Ok(log.sync_from(None).map(drop)?)).await?;
    let own = all.count_of(instance.state.lock().uuid);
    let note = instance.change_note(|note| {
        if note.part == Part::Primary {
            (note.part, note.own_transactions) = (Part::Neither, own);
        }
    });
    let note = note.await?;
    if own > note.own_transactions || sweep(instance).await? {
        instance.keep_diverged_log().await;
        bail!(
            "it has errant transactions, written while it was a replica, and is cloned afresh once a primary serves"
        );
    }
    Ok(note.position(all.count()))
}

pub async fn follow(
    instance: &Instance,
    upstream: Upstream,
    forks: &[Position],
    is_open: bool,
) -> Result<()> {
    if !instance.is_running() || instance.duty() != Duty::Sealed {
        instance.start(Purpose::Serving).await?;
        stop_receiving(instance).await?;
    }
    let _steering = instance.steering.lock().await;
    instance.take_duty(Duty::Unknown);
    seeding::check_clone(instance).await?;
    // On a server that has handed over, the applier's commits would wait for replicas of its own.
    primary::wait_for(instance, 0).await?;
    let before = standing(instance, "").await?;
    let user = if upstream.votes {
        primary::voter(upstream.member, upstream.epoch)
    } else {
        primary::learner(upstream.epoch)
    };
    let gate = Gate::open((upstream.address, ADMIN_PORT).into(), Some(&instance.relay_log))?;
    let source = format!(
        "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{}', SOURCE_PORT = {}, SOURCE_USER = '{user}', SOURCE_PASSWORD = '{}'",
        gate.address.ip(),
        gate.address.port(),
        primary::OPEN_PASSWORD
    );
    instance.state.lock().gate = Some(gate);
    if before.applier_runs {
        // While the applier runs, this keeps the relay log.
        instance.sql.run(&source).await?;
    } else {
        // The primary has all that the relay log has, so an applier that is stuck needs a clone anyway.
        ensure!(
            before.all == before.executed,
            LogLost(format!("it cannot apply its relay log: {}", before.applier_error))
        );
        let tls = options::certificates()
            .map(|(name, file)| format!(", SOURCE_SSL_{name} = {}", sql::literal(&file)))
            .concat();
        let rest = "SOURCE_AUTO_POSITION = 1, SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 86400";
        instance
            .sql
            .run(&format!("RESET REPLICA ALL; {source}, {rest}, SOURCE_SSL = 1{tls}"))
            .await?;
    }
    let kept = standing(instance, "").await?.all.count();
    ensure!(
        kept >= before.all.count(),
        LogLost("its applier stopped as it changed primary, which emptied the relay log".into())
    );

    let follows = instance.change_note(|note| {
        (note.part, note.epoch, note.forks) = (Part::Replica, upstream.epoch, forks.into())
    });
    follows.await?;
    let threads = if backlog::starves(instance, &before).await? { "SQL_THREAD" } else { "" };
    let start = format!(
        "SET GLOBAL rpl_semi_sync_replica_enabled = {}, offline_mode = {}; START REPLICA {threads}",
        upstream.votes, !is_open
    );
    strays::withhold_gtids(instance).await?;
    instance.sql.run(&start).await?;
    instance.take_duty(Duty::Replica);
    Ok(())
}

/// Stops an applier that has applied every whole transaction.
pub async fn stop_applier(instance: &Instance) -> Result<()> {
    let hurry = async {
        loop {
            tokio::time::sleep(STOP_PATIENCE).await;
            instance.sql.kill(|row| row.text("User") == "system user").await?;
        }
    };
    tokio::select! { stopped = instance.sql.run("STOP REPLICA") => stopped, failed = hurry => failed }
}

pub async fn upkeep(instance: &Instance) -> Result<()> {
    let _steering = instance.steering.lock().await;
    if instance.duty() != Duty::Replica {
        return Ok(());
    }
    let (found, allowed) = (standing(instance, "").await?, instance.note().await?.own_transactions);
    // On a full volume, the rest must not wait for this.
    let swept = strays::sweep(instance).await;
    let starves = backlog::starves(instance, &found).await?;
    let newly_errant = {
        let mut state = instance.state.lock();
        state.stopped_rounds = if found.applier_runs { 0 } else { state.stopped_rounds + 1 };
        state.starves = starves;
        let errant = found.all.count_of(state.uuid) > allowed || matches!(swept, Ok(true));
        !std::mem::replace(&mut state.errant, errant) && errant
    };
    if newly_errant {
        tracing::error!("this replica has errant transactions, and is cloned afresh");
        instance.keep_diverged_log().await;
    }
    backlog::end_readers(instance, &found, starves).await?;
    if !found.applier_runs {
        if own::stand_in_for_accounts(instance).await? {
            instance.state.lock().stopped_rounds = 0;
        }
        instance.sql.run("START REPLICA SQL_THREAD").await?;
    }
    if starves && found.receiver_runs {
        tracing::warn!("unapplied log is filling the volume, so no more is received for now");
        instance.sql.run("STOP REPLICA IO_THREAD").await?;
    } else if !starves && !found.receiver_runs {
        instance.sql.run("START REPLICA IO_THREAD").await?;
    }
    swept.map(drop)
}

pub async fn vitals(instance: &Instance) -> Result<Vitals> {
    let found = standing(instance, "").await?;
    let state = instance.state.lock();
    Ok(Vitals {
        flushed: found.all.count(),
        applied: found.executed.count(),
        receiving: found.connected && found.applier_runs,
        pulse: found.pulse,
        broken: state.stopped_rounds >= STOPPED_FOR_GOOD
            || instance.relay_log.is_damaged.load(Ordering::SeqCst),
        errant: state.errant,
        ..Vitals::default()
    })
}
