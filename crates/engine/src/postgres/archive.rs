//! Reading the log for the archive, and keeping it until then. The server's own archiver hands
//! over whole segments only, so it is not used.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use holdfast_api::protocol::Pressure;
use holdfast_plan::recovery::History;

use super::instance::Instance;
use super::sql;
use super::wal::{Wal, format_lsn};
use crate::files::{self, Room};

pub const SLOT: &str = "holdfast_archive";
const LARGEST_READ: u64 = 4 << 20;

pub fn read(wal: &Wal, history: &History, start: u64, end: u64) -> Result<Option<(u64, Vec<u8>)>> {
    let segment = wal.segment_around(start);
    let (path, end) =
        (wal.segment_in(history, start), end.min(segment.end).min(start + LARGEST_READ));
    let mut content = vec![0; (end - start).try_into()?];
    match File::open(&path).and_then(|file| file.read_exact_at(&mut content, start - segment.start))
    {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    }
    // The server renames a segment before it writes to it again.
    Ok(path.try_exists()?.then_some((end, content)))
}

pub async fn slot_position(instance: &Instance) -> Result<Option<u64>> {
    let query = format!(
        "SELECT (min(restart_lsn) - '0/0')::int8 FROM pg_replication_slots WHERE slot_name = '{SLOT}'"
    );
    Ok(sql::value::<Option<i64>>(&*instance.session().await?, &query).await?.map(i64::unsigned_abs))
}

/// The slot that is furthest behind, and by how many bytes.
pub async fn furthest_slot(instance: &Instance) -> Result<Option<(Pressure, u64)>> {
    let query = "SELECT slot_name::text, (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                                               ELSE pg_current_wal_lsn() END - restart_lsn)::int8
                 FROM pg_replication_slots WHERE restart_lsn IS NOT NULL ORDER BY restart_lsn LIMIT 1";
    let rows = instance.session().await?.query_typed(query, &[]).await?;
    let Some(row) = rows.first() else { return Ok(None) };
    let (name, bytes): (String, i64) = (row.try_get(0)?, row.try_get(1)?);
    let holder = if name == SLOT { Pressure::Archive } else { Pressure::Slot(name) };
    Ok(Some((holder, bytes.try_into().unwrap_or(0))))
}

/// How much log the slots may hold, where the archive's is `behind` by so many bytes, and the
/// log's folder holds `held`. The server has one limit for all slots, so this raises it only as
/// far as the archive needs. It is 0 while the usual quarter of the volume will do.
fn room(behind: u64, held: u64, max_wal_size: u64, Room { capacity, free }: Room) -> u64 {
    let step = (capacity / 16).max(1);
    // Log is removed only at a checkpoint, and may grow by that size until the next.
    let most = (held + free).saturating_sub(step + max_wal_size.max(2 * step));
    if behind < 2 * step { 0 } else { (behind + 4 * step).min(most) / step * step }
}

async fn measure_room(instance: &Instance, behind: Option<u64>, max_wal_size: u64) -> Result<u64> {
    let folder = instance.data.join("pg_wal");
    files::blocking(move || {
        let size = |entry: std::fs::DirEntry| entry.metadata().map_or(0, |found| found.len());
        let held = std::fs::read_dir(&folder)?.flatten().map(size).sum();
        Ok(room(behind.unwrap_or(held), held, max_wal_size, files::room(&folder)?))
    })
    .await
}

/// The first checkpoint comes before anybody can ask how far the slot is behind.
pub async fn room_at_start(instance: &Instance) -> Result<u64> {
    let has_slot = instance.data.join("pg_replslot").join(SLOT).exists();
    if has_slot { measure_room(instance, None, 0).await } else { Ok(0) }
}

/// Lets the log that waits for the archive take the volume until that is nearly full.
pub async fn make_room(instance: &Instance) -> Result<()> {
    let query = format!(
        "SELECT greatest(max(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                                  ELSE pg_current_wal_lsn() END - restart_lsn), 0)::int8,
                pg_size_bytes(current_setting('max_wal_size'))
         FROM pg_replication_slots WHERE slot_name = '{SLOT}'"
    );
    let row = instance.session().await?.query_typed_one(&query, &[]).await?;
    let [behind, max_wal_size] = [row.try_get(0)?, row.try_get(1)?].map(i64::unsigned_abs);
    let (last, volume) = {
        let config = instance.config.lock();
        (config.archive_room, config.settings.volume_bytes)
    };
    let room = if behind < volume / 8 {
        0
    } else {
        measure_room(instance, Some(behind), max_wal_size).await?
    };
    if room != last {
        instance.change(|config| config.archive_room = room).await?;
    }
    Ok(())
}

pub async fn keep_slot(instance: &Instance, from: Option<u64>) -> Result<()> {
    let mut last = instance.unarchived.lock().await;
    *last = from;
    set_slot(instance, from).await
}

/// For one that somebody has dropped. While the store is away, no news from the archive would make it again.
pub async fn restore_slot(instance: &Instance) -> Result<()> {
    match instance.unarchived.try_lock() {
        Ok(last) if last.is_some() => set_slot(instance, *last).await,
        _ => Ok(()),
    }
}

async fn set_slot(instance: &Instance, from: Option<u64>) -> Result<()> {
    let slot = format!("FROM pg_replication_slots WHERE slot_name = '{SLOT}'");
    let drop = format!("SELECT pg_drop_replication_slot(slot_name) {slot}");
    let statements = match from.map(format_lsn) {
        None => drop,
        Some(lsn) => format!(
            "{drop} AND (wal_status = 'lost' OR restart_lsn IS NULL);
             SELECT pg_create_physical_replication_slot('{SLOT}', true) WHERE NOT EXISTS (SELECT {slot});
             SELECT pg_replication_slot_advance(slot_name, '{lsn}') {slot} AND restart_lsn < '{lsn}'"
        ),
    };
    // Making a slot syncs a file, which must not hold up the session that the probes share.
    Ok(instance.connect().await?.batch_execute(&statements).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_that_waits_for_the_archive_may_take_all_but_the_end_of_the_volume() {
        let with = |behind, data: u64| {
            room(behind, behind, 200, Room { capacity: 1600, free: 1600 - data - behind })
        };
        let rooms = [(100, 200), (300, 200), (900, 200), (1200, 200), (300, 1000)];
        assert_eq!(rooms.map(|(behind, data)| with(behind, data)), [0, 700, 1100, 1100, 300]);
        assert_eq!(room(900, 900, 800, Room { capacity: 1600, free: 500 }), 500);
    }
}
