//! A PostgreSQL replica: cloning, rewinding, following and sealing.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::History;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;

use super::config::{self, Duty};
use super::control::Control;
use super::instance::{Instance, STANDBY_SIGNAL};
use super::tablespaces::{self, Locations};
use super::wal::{self, Wal};
use super::{readers, slots, sql};
use crate::process::Pause;
use crate::{LogLost, Server, Upstream, Vitals, files, process};

/// A server that takes longer to let go of its primary is killed.
const SEAL_PATIENCE: Duration = Duration::from_secs(1);

/// The folder on the volume with links to the segments, during a rewind.
const REWINDING: &str = "rewinding";
/// A replica has its first segment from a new primary by then.
const JOINING: Duration = Duration::from_secs(3);

fn connection(instance: &Instance, upstream: Upstream, purpose: &str) -> String {
    let host = &instance.config.lock().primary_host;
    config::connection(host, upstream, &instance.home.run, config::KEY_FILE, purpose)
}

pub async fn clone_primary(instance: &Instance, upstream: Upstream) -> Result<()> {
    // A rewind that was cut short has left these behind.
    let saved = instance.home.volume.join(REWINDING);
    files::blocking(move || files::remove(&saved)).await?;
    let slot = config::slot(upstream.member.ordinal);
    let source = connection(instance, upstream, "clone");
    copy(instance, &source, Some(&slot), tablespaces::ask(&source).await?).await
}

/// With no `slot`, a temporary one keeps the log meanwhile.
pub async fn copy(
    instance: &Instance,
    connection: &str,
    slot: Option<&str>,
    locations: Locations,
) -> Result<()> {
    let folders = || (instance.home.volume.clone(), instance.data.clone());
    let (volume, data) = folders();
    files::blocking(move || tablespaces::remove_orphans(&volume, &data)).await?;
    let mut copy = Command::new("pg_basebackup");
    copy.args(tablespaces::clone_options(&instance.home.volume, &locations));
    copy.args(["--checkpoint=fast", "--wal-method=stream", "--no-sync", "--no-manifest"]);
    copy.args(["--no-password", "--dbname", connection]);
    copy.args(slot.map(|slot| format!("--slot={slot}")));
    process::run(copy.arg("--pgdata").arg(&instance.data), "").await?;
    let (volume, data) = folders();
    files::blocking(move || tablespaces::receive(&volume, &data, locations)).await?;
    files::sync_volume(&instance.data).await
}

pub async fn prepare_rewind(
    instance: &Instance,
    upstream: Upstream,
    fork: Option<Position>,
    end: Position,
) -> Result<()> {
    // Until its first checkpoint, the primary's control file names the old timeline.
    let source = connection(instance, upstream, "rewind");
    process::run(Command::new("psql").args(["-Xwc", "CHECKPOINT", &source]), "").await?;
    // pg_rewind links to a tablespace that is new to this instance, but does not make its folder.
    let (locations, data) = (tablespaces::ask(&source).await?, instance.data.clone());
    files::blocking(move || tablespaces::make_way(&data, locations)).await?;
    instance.process.kill().await;

    let wal = instance.wal().await?;
    let kept = instance.home.volume.join("diverged");
    let room = instance.config.lock().settings.volume_bytes / 16;
    let saved = files::blocking(move || {
        files::remove(&kept)?;
        std::fs::create_dir(&kept)?;
        let start = fork.map_or(end.offset.saturating_sub(room), |fork| fork.offset);
        let names = wal.segments(end.epoch, start, end.offset.min(start.saturating_add(room)));
        for name in names.iter().filter(|name| wal.folder.join(name).exists()) {
            if let Err(error) = std::fs::copy(wal.folder.join(name), kept.join(name)) {
                files::remove(&kept)?;
                return Err(error.into());
            }
        }
        Ok(())
    });
    // It holds no acknowledged write, so a full disk is no reason to stay out of the database.
    if let Err(error) = saved.await {
        tracing::warn!("the diverged log was not kept: {error:#}");
    }
    Ok(())
}

pub async fn rewind(instance: &Instance, upstream: Upstream, fork: Position) -> Result<()> {
    if !Control::read(instance).await?.shut_down {
        // Its closing checkpoint must not remove the log that pg_rewind reads.
        instance.run_alone(&["--wal_keep_size=1TB"], "").await?;
    }
    // pg_rewind removes the segments that the primary no longer has, though replay starts in them.
    let (wal, saved) = (instance.wal().await?, instance.home.volume.join(REWINDING));
    let (own, links) = (wal.clone(), saved.clone());
    files::blocking(move || {
        files::remove(&links)?;
        std::fs::create_dir(&links)?;
        let names = files::list(&own.folder)?;
        let mut segments = names.iter().filter(|name| name.len() == 24);
        Ok(segments
            .try_for_each(|name| std::fs::hard_link(own.folder.join(name), links.join(name)))?)
    })
    .await?;

    let mut rewind = Command::new("pg_rewind");
    rewind.args([
        "--no-ensure-shutdown",
        "--no-sync",
        "--source-server",
        &connection(instance, upstream, "rewind"),
    ]);
    let rewound = process::run(rewind.arg("--target-pgdata").arg(&instance.data), "").await;

    let label = instance.data.join("backup_label");
    files::blocking(move || {
        let completed = rewound.and_then(|_| complete_log(&wal, &saved, &label, upstream, fork));
        files::remove(&saved).and(completed)
    })
    .await?;
    files::sync_volume(&instance.data).await
}

/// Puts back what a replay needs up to the fork. The server would wait for ever for a missing segment.
fn complete_log(
    wal: &Wal,
    saved: &Path,
    label: &Path,
    upstream: Upstream,
    fork: Position,
) -> Result<()> {
    // There is none if there was nothing to rewind.
    let label = std::fs::read_to_string(label).unwrap_or_default();
    let start =
        label.strip_prefix("START WAL LOCATION: ").and_then(|rest| rest.split_whitespace().next());
    let mut offset = start.map_or(Ok(fork.offset), wal::parse_lsn)?;
    let history = History { epoch: upstream.epoch, forks: wal.history(upstream.epoch)? };
    while offset <= fork.offset {
        let segment = wal.segment_in(&history, offset);
        offset = wal.segment_around(offset).end;
        // Its own copy is the primary's only where all of it comes before the fork.
        let own =
            segment.file_name().map(|name| saved.join(name)).filter(|_| offset <= fork.offset);
        ensure!(
            segment.exists() || own.is_some_and(|own| std::fs::rename(own, &segment).is_ok()),
            "neither has the log from the last checkpoint before the two forked"
        );
    }
    Ok(())
}

pub async fn follow(instance: &Instance, upstream: Upstream) -> Result<()> {
    let was_replica = !matches!(instance.duty(), Duty::Primary { .. });
    if instance.is_running() && (!was_replica || !abandoned_files(instance).await?.is_empty()) {
        instance.process.kill().await;
    }
    files::replace(
        &instance.home.run.join(config::receiver_key(upstream)),
        instance.home.identity().key,
    )?;
    instance.config.lock().joined_at = Some(Instant::now());
    if instance.is_running() {
        instance.change(|config| config.duty = Duty::Replica(upstream)).await.map(drop)
    } else {
        // Replay would die at the first change to one of its tables.
        let (volume, data) = (instance.home.volume.clone(), instance.data.clone());
        if let Some(location) = files::blocking(move || tablespaces::lost(&volume, &data)).await? {
            bail!(LogLost(format!("the tablespace in {} has lost its files", location.display())));
        }
        slots::drop_from_time_as_primary(instance).await?;
        start(instance, Duty::Replica(upstream), &[]).await
    }
}

/// It makes no copy that a seal has removed, and does not yield, so no seal can come between.
pub fn renew_receiver_keys(instance: &Instance) -> Result<()> {
    let (run, key) = (&instance.home.run, instance.home.identity().key);
    let is_copy =
        |name: &String| name.starts_with(config::RECEIVER_KEY_PREFIX) && name.ends_with(".key");
    files::list(run)?
        .into_iter()
        .filter(is_copy)
        .try_for_each(|name| files::replace(&run.join(name), &key))
}

pub async fn start(instance: &Instance, duty: Duty, options: &[&str]) -> Result<()> {
    let (data, abandoned) = (instance.data.clone(), abandoned_files(instance).await?);
    files::blocking(move || {
        abandoned.iter().try_for_each(|file| files::remove(file))?;
        // Slots from its time as the primary would hold its log for ever.
        let slots = data.join("pg_replslot");
        for slot in files::list(&slots)?.iter().filter(|slot| slot.starts_with(config::SLOT_PREFIX))
        {
            files::remove(&slots.join(slot))?;
        }
        files::replace_durably(&data.join(STANDBY_SIGNAL), "")
    })
    .await?;
    let floors = Control::read(instance).await?.capacities;
    instance.change(|config| (config.duty, config.floors) = (duty, floors)).await?;
    instance.start(options).await
}

/// Files of timelines that the log never entered. The server would aim for the last of them.
async fn abandoned_files(instance: &Instance) -> Result<Vec<std::path::PathBuf>> {
    let (control, data) = (Control::read(instance).await?, instance.data.clone());
    files::blocking(move || {
        // A fresh copy has its source's files, and has yet to replay up to them.
        if data.join("backup_label").exists() {
            return Ok(Vec::new());
        }
        let last = control.wal.last_timeline(control.timeline)?.epoch;
        let later = |name: &String| {
            name.get(..8).and_then(|hex| u64::from_str_radix(hex, 16).ok()) > Some(last)
        };
        let names = files::list(&control.wal.folder)?;
        Ok(names.into_iter().filter(later).map(|name| control.wal.folder.join(name)).collect())
    })
    .await
}

pub async fn seal(instance: &Instance) -> Result<Position> {
    if matches!(instance.duty(), Duty::Primary { .. }) {
        instance.process.kill().await;
    }
    remove_receiver_keys(&instance.home.run)?;
    instance.change(|config| config.duty = Duty::Sealed).await?;

    if instance.is_running() {
        match tokio::time::timeout(SEAL_PATIENCE, stop_receiver(instance)).await {
            Ok(Ok(replayed)) => {
                let end = durable_end(instance, Some(replayed)).await?;
                // Replay goes on meanwhile, and could have recycled the segment where the search began.
                let check = tokio::time::timeout(SEAL_PATIENCE, self::replayed(instance)).await;
                if check.is_ok_and(|replayed| replayed.is_ok_and(|replayed| replayed <= end.offset))
                {
                    return Ok(end);
                }
            }
            Ok(Err(error)) => tracing::info!("the server is killed to seal it: {error:#}"),
            Err(_) => tracing::warn!("the server does not answer, and is killed to seal it"),
        }
    }
    instance.process.kill().await;
    durable_end(instance, None).await
}

fn remove_receiver_keys(run: &Path) -> Result<()> {
    let names = files::list(run)?;
    let mut keys = names.iter().filter(|name| name.starts_with(config::RECEIVER_KEY_PREFIX));
    keys.try_for_each(|name| files::remove(&run.join(name)))
}

/// A receiver that could still read its key is listed by now, and no later one can connect.
async fn stop_receiver(instance: &Instance) -> Result<u64> {
    // A promotion would wait for the worker that syncs slots, and that for a dead primary.
    let query = "SELECT array(SELECT pid FROM pg_stat_activity WHERE backend_type IN ('walreceiver', 'slotsync worker'))";
    for pid in sql::value::<Vec<i32>>(&*instance.session().await?, query)
        .await?
        .into_iter()
        .map(Pid::from_raw)
    {
        let mut pause = Pause::default();
        while kill(pid, Signal::SIGTERM).is_ok() {
            pause.wait().await;
        }
    }
    replayed(instance).await
}

async fn replayed(instance: &Instance) -> Result<u64> {
    sql::offset(&*instance.session().await?, "pg_last_wal_replay_lsn()").await
}

pub async fn durable_end(instance: &Instance, replayed: Option<u64>) -> Result<Position> {
    let control = Control::read(instance).await?;
    let checkpoint = Position { epoch: control.timeline, offset: control.redo };
    files::blocking(move || control.wal.durable_end(checkpoint, replayed)).await
}

pub async fn finish_joining(instance: &Instance) -> Result<()> {
    if instance.config.lock().joined_at.is_some_and(|at| at.elapsed() > JOINING) {
        instance.change(|config| config.joined_at = None).await?;
    }
    Ok(())
}

/// Follows the primary's capacities: down once it has lowered them, and up when replay stops for them.
pub async fn track_capacities(instance: &Instance) -> Result<()> {
    let raised = instance.config.lock().is_raised_by_floors();
    if raised || sql::value(&*instance.session().await?, "SELECT pg_is_wal_replay_paused()").await?
    {
        let floors = Control::read(instance).await?.capacities;
        if floors != instance.config.lock().floors {
            let unless_promoted = |config: &mut config::Config| {
                if !matches!(config.duty, Duty::Primary { .. }) {
                    config.floors = floors;
                }
            };
            instance.change(unless_promoted).await?;
        }
    }
    Ok(())
}

pub async fn vitals(instance: &Instance) -> Result<Vitals> {
    let query =
        "SELECT (greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0')::int8,
                        (pg_last_wal_replay_lsn() - '0/0')::int8,
                        coalesce((pg_stat_get_wal_receiver()).status = 'streaming', false)";
    let session = instance.session().await?;
    let row = session.query_typed_one(query, &[]).await?;
    // The server connects to a primary only once it has replayed all that it has, and commits may wait for that.
    if !row.try_get::<_, bool>(2)?
        && matches!(instance.duty(), Duty::Replica(_))
        && sql::value(&session, &format!("SELECT {}", readers::REPLAY_WAITS)).await?
    {
        readers::clear_the_way(&session, "they keep this replica from its primary").await?;
    }
    Ok(Vitals {
        flushed: row.try_get::<_, i64>(0)?.try_into()?,
        applied: row.try_get::<_, i64>(1)?.try_into()?,
        receiving: row.try_get(2)?,
        ..Vitals::default()
    })
}
