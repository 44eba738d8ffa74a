//! A PostgreSQL primary: promotion, the replicas that its commits wait for, and their slots.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::protocol::record::{Epoch, Ordinal, Position, Quorum};
use nix::sys::signal::Signal;

use super::config::{self, Duty};
use super::instance::{Instance, STANDBY_SIGNAL};
use super::wal::{Wal, format_lsn};
use super::{readers, replica, sql};
use crate::process::Pause;
use crate::{FORKS_TOLD, LogLost, ReplicaVitals, Server, Vitals, files};

/// Replay may take any time, but a server that is replaying still answers, if only to refuse.
const PROMOTION_SILENCE: Duration = Duration::from_secs(10);

pub async fn promote(
    instance: &Instance,
    epoch: Epoch,
    end: Position,
    quorum: &Quorum,
) -> Result<Vec<Position>> {
    let closed = Duty::Primary { epoch, quorum: quorum.clone(), open: false };
    if !instance.is_running() {
        // Left to itself, it would aim for the last of the history files that are written below.
        let target = format!("--recovery_target_timeline={}", end.epoch);
        replica::start(instance, closed.clone(), &[&target]).await?;
    }
    instance.waiting_unproven.store(false, Ordering::SeqCst);
    let revision = instance.change(|config| config.duty = closed).await?;

    // The server takes the first number without a history file. Filling the gap makes that the
    // epoch, so two candidates never share a timeline.
    let wal = instance.wal().await?;
    let own = wal.clone();
    files::blocking(move || own.fill_history(end.epoch + 1..epoch)).await?;

    leave_recovery(instance).await?;
    instance.reloaded(revision).await?;
    instance.change(|config| config.floors.clear()).await?;

    let forks = forks(instance, wal.clone(), epoch).await?;
    let began = forks.last().map_or(0, |fork| fork.offset);
    let mismatch = || {
        format!(
            "its log ended at {}, and was sealed at {}",
            format_lsn(began),
            format_lsn(end.offset)
        )
    };
    ensure!(began >= end.offset, LogLost(mismatch()));
    ensure!(began == end.offset, mismatch());

    instance.segment_is_shared.store(true, Ordering::SeqCst);
    // Primaries that come and go this quickly never get to their upkeep.
    if forks.iter().filter(|fork| wal.same_segment(fork.offset, began)).count() >= 3 {
        leave_shared_segment(instance).await?;
    }
    Ok(forks)
}

/// Each promotion copies the current segment, and the server drops the copies only once the log
/// has moved on. On a quiet database they would fill the volume.
pub async fn leave_shared_segment(instance: &Instance) -> Result<()> {
    if instance.segment_is_shared.load(Ordering::SeqCst)
        && matches!(instance.duty(), Duty::Primary { .. })
    {
        instance.connect().await?.batch_execute("SELECT pg_switch_wal()").await?;
        instance.segment_is_shared.store(false, Ordering::SeqCst);
    }
    Ok(())
}

/// Asks as `pg_ctl promote` does, since a replica that has just started may admit no session yet.
pub async fn leave_recovery(instance: &Instance) -> Result<()> {
    let (request, started) = (instance.data.join("promote"), Instant::now());
    let mut pause = Pause::default();
    loop {
        // A server that is still starting deletes the file unread.
        tokio::fs::write(&request, "").await?;
        instance.process.signal(Signal::SIGUSR1);
        pause.wait().await;
        let answer = async {
            if started.elapsed() > Duration::from_secs(1) {
                instance.connect().await?;
            }
            let session = instance.session().await?;
            let replay = session
                .query_typed_one(
                    &format!("SELECT pg_is_in_recovery(), {}", readers::REPLAY_WAITS),
                    &[],
                )
                .await?;
            if replay.try_get(1)? {
                readers::clear_the_way(&session, "this replica is being promoted").await?;
            }
            anyhow::Ok(replay.try_get(0)?)
        };
        match tokio::time::timeout(PROMOTION_SILENCE, answer).await.context("the server hangs")? {
            Ok(false) => return files::remove(&request),
            _ => instance.ensure_running()?,
        }
    }
}

pub async fn resume(instance: &Instance, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>> {
    instance.process.kill().await;
    instance.waiting_unproven.store(false, Ordering::SeqCst);
    let closed = Duty::Primary { epoch, quorum: quorum.clone(), open: false };
    instance.change(|config| (config.duty, config.floors) = (closed, Default::default())).await?;
    let signal = instance.data.join(STANDBY_SIGNAL);
    files::blocking(move || files::remove(&signal)).await?;
    instance.start(&[]).await?;
    instance.ready().await?;
    forks(instance, instance.wal().await?, epoch).await
}

/// Checks that the server writes on the epoch's timeline, and returns where the earlier ones end.
async fn forks(instance: &Instance, wal: Wal, epoch: Epoch) -> Result<Vec<Position>> {
    let query = "SELECT left(pg_walfile_name(pg_current_wal_insert_lsn()), 8)";
    let timeline = Epoch::from_str_radix(
        &sql::value::<String>(&*instance.session().await?, query).await?,
        16,
    )?;
    ensure!(timeline == epoch, "the server is on timeline {timeline}, in epoch {epoch}");
    let mut forks = files::blocking(move || wal.history(epoch)).await?;
    Ok(forks.split_off(forks.len().saturating_sub(FORKS_TOLD)))
}

pub async fn require(instance: &Instance, wanted: &Quorum) -> Result<()> {
    let changed = instance.change(|config| {
        if let Duty::Primary { quorum, .. } = &mut config.duty {
            instance
                .waiting_unproven
                .fetch_or(quorum.acks == 0 && wanted.acks > 0, Ordering::SeqCst);
            *quorum = wanted.clone();
        }
    });
    instance.reloaded(changed.await?).await
}

pub async fn confirm(instance: &Instance) -> Result<()> {
    let Duty::Primary { epoch, quorum, .. } = instance.duty() else {
        bail!("the server is not the primary")
    };
    if instance.waiting_unproven.load(Ordering::SeqCst) {
        // Commits start to wait only once the checkpointer has reloaded, which a checkpoint proves.
        instance.connect().await?.batch_execute("CHECKPOINT").await?;
        instance.waiting_unproven.store(false, Ordering::SeqCst);
    }
    let session = instance.session().await?;
    // Each sender reloads by itself, and until it has, that of a removed voter releases commits.
    let counted =
        "SELECT array(SELECT application_name FROM pg_stat_replication WHERE sync_priority > 0)";
    let is_voter = |name: &String| {
        config::member_named(name, epoch).is_some_and(|member| quorum.voters.contains(&member))
    };
    let mut pause = Pause::default();
    while !sql::value::<Vec<String>>(&session, counted).await?.iter().all(is_voter) {
        pause.wait().await;
    }
    session
        .batch_execute(&format!(
            "SELECT pg_logical_emit_message(true, 'holdfast', 'epoch {epoch}')"
        ))
        .await?;
    acknowledged(instance, sql::offset(&session, "pg_current_wal_flush_lsn()").await?).await
}

/// Returns once the quorum in force has the log up to `offset`.
pub async fn acknowledged(instance: &Instance, offset: u64) -> Result<()> {
    let mut pause = Pause::default();
    loop {
        let Duty::Primary { epoch, quorum, .. } = instance.duty() else {
            bail!("the server is no longer the primary")
        };
        if vitals(instance, epoch).await?.acknowledged(&quorum) >= offset {
            return Ok(());
        }
        pause.wait().await;
    }
}

pub async fn keep_slots(instance: &Instance, replicas: &[Ordinal]) -> Result<()> {
    let session = instance.session().await?;
    let query = "SELECT slot_name::text, active, coalesce(wal_status = 'lost', false) FROM pg_replication_slots";
    let mut missing: Vec<_> = replicas.iter().copied().map(config::slot).collect();
    for row in session.query_typed(query, &[]).await? {
        let (name, active, lost): (String, bool, bool) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        if name.starts_with(config::SLOT_PREFIX) && !active && (lost || !missing.contains(&name)) {
            session.execute("SELECT pg_drop_replication_slot($1)", &[&name]).await?;
        } else {
            missing.retain(|wanted| *wanted != name);
        }
    }
    for name in missing {
        session.execute("SELECT pg_create_physical_replication_slot($1, true)", &[&name]).await?;
    }
    Ok(())
}

pub async fn vitals(instance: &Instance, epoch: Epoch) -> Result<Vitals> {
    // Only the instances' certificate may speak for a replica. Its role may have been dropped since.
    let query = "SELECT (pg_current_wal_flush_lsn() - '0/0')::int8,
                        EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE wait_event ILIKE ANY ('{WALWrite,WALSync}')),
                        a.application_name, (s.flush_lsn - '0/0')::int8, s.state = 'streaming'
                 FROM (VALUES (0)) AS one LEFT JOIN (
                     pg_stat_get_wal_senders() s JOIN pg_stat_get_activity(NULL) a USING (pid)
                 ) ON a.ssl_client_dn = '/CN=holdfast'";
    let mut vitals = Vitals::default();
    for row in instance.session().await?.query_typed(query, &[]).await? {
        vitals.flushed = row.try_get::<_, i64>(0)?.try_into()?;
        vitals.writing = row.try_get(1)?;
        let member =
            row.try_get::<_, Option<&str>>(2)?.and_then(|name| config::member_named(name, epoch));
        if let (Some(member), Some(flushed)) = (member, row.try_get::<_, Option<i64>>(3)?) {
            vitals.replicas.push(ReplicaVitals {
                member,
                flushed: flushed.try_into()?,
                pulse: 0,
                caught_up: row.try_get(4)?,
            });
        }
    }
    Ok(vitals)
}
