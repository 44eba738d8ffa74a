//! Replaying the archived log onto an unpacked backup.
//!
//! The server is given no recovery target. It gets a log that has been checked and cut at the
//! right record, and must end exactly there.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use holdfast_api::protocol::record::Position;
use holdfast_repo::Recovery;
use jiff::Timestamp;

use super::config::Duty;
use super::control::Control;
use super::instance::Instance;
use super::wal::{self, Spool, format_lsn};
use super::{sql, tablespaces};
use crate::process::Pause;
use crate::{Recovered, Server, files};

/// In the data folder, so that a wipe takes it along.
const SPOOL: &str = "holdfast_spool";
pub const SIGNAL: &str = "recovery.signal";
/// The volume need not hold all of the log at once.
const SEGMENTS_AHEAD: usize = 4;
/// Replay can outrun the restartpoints that remove its log. With less room, it waits for them.
const LEAST_ROOM: u64 = 192 << 20;
/// None comes if the log so far has no checkpoint.
const RESTARTPOINT_PATIENCE: Duration = Duration::from_secs(120);

/// It stops after the last commit in time, and not before the next: DROP DATABASE removes the
/// files before it commits.
pub async fn find_time(
    data: &Path,
    recovery: &Recovery,
    from: u64,
    time: Timestamp,
) -> Result<u64> {
    let (mut spool, mut stop, mut done) = (open(data, recovery, from).await?, from, false);
    let mut log = recovery.bytes_from(spool.filled());
    while !done {
        let (piece, failure) =
            log.try_next().await.map_or_else(|error| (None, Some(error)), |piece| (piece, None));
        (spool, stop, done) = files::blocking(move || {
            let (last, mut found) = (piece.is_none(), false);
            if add(&mut spool, piece)? || last {
                found = spool.scan(|record| {
                    let late = record.committed_at.is_some_and(|at| at > time.as_microsecond());
                    if !late && (record.committed_at.is_some() || record.start < from) {
                        stop = stop.max(record.end);
                    }
                    !late
                })?;
                spool.discard()?;
            }
            // A chunk that cannot be read does not matter if it lies after the time.
            failure.filter(|_| !found).map_or(Ok((spool, stop, found || last)), Err)
        })
        .await?;
    }
    Ok(stop)
}

pub async fn add_log(data: &Path, recovery: &Recovery) -> Result<u64> {
    let spool = prepare(data, recovery).await?;
    files::remove(&spool.last_of_backup())?;
    let end = deliver(spool, recovery, data.join("pg_wal"), None).await?;
    files::remove(&data.join(SPOOL))?;
    files::sync_volume(data).await?;
    Ok(end)
}

/// The same for a server that is not Holdfast's, which must write nothing outside `data`.
pub async fn extract_log(data: &Path, recovery: &Recovery) -> Result<u64> {
    let end = add_log(data, recovery).await?;
    let (folder, scratch) = (data.join("pg_wal"), data.join(SPOOL));
    let (history, start) = (recovery.plan.history.clone(), recovery.manifest.description.log_start);
    files::blocking(move || {
        std::fs::create_dir(&scratch)?;
        wal::measure(folder)?.confine_tablespaces(&history, start, end, &scratch)?;
        files::remove(&scratch)
    })
    .await?;
    let timeline = recovery.plan.history.epoch;
    // A hot standby would insist on the source's values of max_connections and its kin.
    // A subscription would take its source's slot.
    let settings = format!(
        "restore_command = 'false'\nrecovery_target_timeline = '{timeline}'\nhot_standby = off\n\
         max_logical_replication_workers = 0\n"
    );
    files::replace(&data.join("postgresql.auto.conf"), settings + tablespaces::IN_PLACE)?;
    files::sync_volume(data).await?;
    Ok(end)
}

pub async fn replay(instance: &Instance, recovery: &Recovery) -> Result<Recovered> {
    let (data, timeline) = (&instance.data, recovery.plan.history.epoch);
    // An earlier attempt may have left some.
    let (volume, own) = (instance.home.volume.clone(), data.clone());
    files::blocking(move || tablespaces::remove_orphans(&volume, &own)).await?;
    let spool = prepare(data, recovery).await?;
    let ready = data.join(SPOOL).join("ready");
    std::fs::create_dir(&ready)?;
    let last = spool.last_of_backup();
    // A primary's snapshot first goes through crash recovery, which reads only pg_wal.
    match last.file_name().filter(|_| recovery.from_snapshot) {
        Some(name) => files::replace(&data.join(SPOOL).join(name).with_extension("outdated"), "")?,
        None => files::remove(&last)?,
    }

    // A failure sends the server to pg_wal, and if the file is not there either, ends the replay.
    // Killing the server leaves this shell behind, so it watches its parent.
    let fetch = format!(
        "--restore_command=case %f in *.history) exit 1;; esac; \
         until [ -e {SPOOL}/ready/%f ] || {{ [ -e pg_wal/%f ] && [ ! -e {SPOOL}/%f.outdated ]; }} || [ -e {SPOOL}/ended ]; \
         do kill -0 $PPID || exit 1; sleep 0.01; done; rm -f {SPOOL}/%f.outdated; \
         [ -e {SPOOL}/ready/%f ] && mv {SPOOL}/ready/%f %p"
    );
    let floors = Control::read(instance).await?.capacities;
    instance.change(|config| (config.duty, config.floors) = (Duty::Sealed, floors)).await?;
    let options = [
        &*fetch,
        &format!("--recovery_target_timeline={timeline}"),
        "--listen_addresses=",
        "--hot_standby=off",
        "--fsync=off",
        "--wal_recycle=off",
        "--checkpoint_completion_target=0",
        // It would fetch any number of nearly empty segments, and replay none of their checkpoints meanwhile.
        "--recovery_prefetch=off",
        // A subscription or a scheduled job could reach a live database.
        "--max_logical_replication_workers=0",
        "--max_worker_processes=0",
    ];
    instance.start(&options).await?;
    let server = Replayer { instance, options: &options };
    let end = deliver(spool, recovery, ready, Some(&server)).await?;
    files::replace(&data.join(SPOOL).join("ended"), "")?;
    while instance.ready().await.is_err() {
        server.keep_running().await?;
    }
    let paused = disable_subscriptions(instance).await?;
    instance.stop(Duration::MAX).await;

    let control = Control::read(instance).await?;
    ensure!(control.shut_down, "the server did not stop cleanly after the replay");
    let reached =
        control.wal.history(control.timeline)?.pop().context("the replay began no timeline")?;
    ensure!(
        reached == Position { epoch: timeline, offset: end },
        "the replay stopped at {}, and not at {}",
        format_lsn(reached.offset),
        format_lsn(end)
    );
    files::remove(&data.join(SPOOL))?;
    files::sync_volume(data).await?;
    Ok(Recovered { end: Position { epoch: control.timeline, offset: end }, paused })
}

struct Replayer<'a> {
    instance: &'a Instance,
    options: &'a [&'a str],
}

impl Replayer<'_> {
    /// The source may have made more room for prepared transactions since the backup. The server
    /// notes that as it replays, and stops only once it needs the room.
    async fn keep_running(&self) -> Result<()> {
        let Replayer { instance, options } = self;
        let Err(error) = instance.ensure_running() else { return Ok(()) };
        let Ok(Control { capacities, .. }) = Control::read(instance).await else {
            return Err(error);
        };
        let mut floors = instance.config.lock().floors.clone();
        if capacities.iter().all(|(name, value)| floors.get(name) >= Some(value)) {
            return Err(error);
        }
        floors.iter_mut().for_each(|(name, floor)| *floor = capacities[name].max(*floor));
        instance.change(|config| config.floors = floors).await?;
        instance.start(options).await
    }
}

/// Each would take its source's slot on the publisher, and with it the source's rows.
pub async fn disable_subscriptions(instance: &Instance) -> Result<Option<String>> {
    let disable = "WITH disabled AS (UPDATE pg_subscription SET subenabled = false WHERE subenabled RETURNING subname)
                   SELECT string_agg(subname, ', ' ORDER BY subname) FROM disabled";
    let names = sql::value::<Option<String>>(&instance.connect().await?, disable).await?;
    Ok(names.map(|names| {
        format!("these subscriptions were disabled, so that they take nothing from the source: {names:.400}")
    }))
}

async fn open(data: &Path, recovery: &Recovery, from: u64) -> Result<Spool> {
    let (backup, folder, base) = (data.join("pg_wal"), data.join(SPOOL), recovery.plan.base.end);
    files::blocking(move || Spool::open(wal::measure(backup)?, folder, base, from)).await
}

async fn prepare(data: &Path, recovery: &Recovery) -> Result<Spool> {
    let spool = open(data, recovery, 0).await?;
    spool.write_history(&recovery.plan.history)?;
    files::replace(&data.join(SIGNAL), "")?;
    Ok(spool)
}

/// Returns whether that has completed a segment.
fn add(spool: &mut Spool, piece: Option<(u64, Vec<u8>)>) -> Result<bool> {
    let Some((start, bytes)) = piece else { return Ok(false) };
    ensure!(start == spool.filled(), "the log is missing from {} on", format_lsn(spool.filled()));
    spool.add(&bytes)
}

/// Moves the log into `folder`, no faster than `server` takes it. Returns the end of its last record.
async fn deliver(
    mut spool: Spool,
    recovery: &Recovery,
    folder: PathBuf,
    server: Option<&Replayer<'_>>,
) -> Result<u64> {
    let (mut log, mut crowded_since) = (recovery.bytes_from(spool.filled()), None);
    loop {
        let piece = log.try_next().await?;
        recovery.meter.advance(piece.as_ref().map_or(0, |(_, bytes)| bytes.len() as u64));
        let (last, history, target) =
            (piece.is_none(), recovery.plan.history.clone(), folder.clone());
        spool = files::blocking(move || {
            if add(&mut spool, piece)? || last {
                spool.scan(|_| true)?;
                spool.hand_over(&history, &target, last)?;
            }
            Ok(spool)
        })
        .await?;
        if last {
            return spool.read().context("the log holds no record");
        }
        let mut pause = Pause::default();
        while let Some(server) = server
            && (files::list(&folder)?.len() >= SEGMENTS_AHEAD
                || awaits_room(&server.instance.data, &mut crowded_since)?)
        {
            server.keep_running().await?;
            pause.wait().await;
        }
    }
}

fn awaits_room(data: &Path, crowded_since: &mut Option<Instant>) -> Result<bool> {
    let free = files::room(data)?.free;
    let size = |entry: std::fs::DirEntry| entry.metadata().map_or(0, |found| found.len());
    if free >= LEAST_ROOM
        || std::fs::read_dir(data.join("pg_wal"))?.flatten().map(size).sum::<u64>() <= free
    {
        *crowded_since = None;
        return Ok(false);
    }
    Ok(crowded_since.get_or_insert_with(Instant::now).elapsed() < RESTARTPOINT_PATIENCE)
}
