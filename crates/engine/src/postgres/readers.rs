//! Ending the readers of a replica before they fill its volume, with the log that they keep it from
//! replaying or with their temporary files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use tokio_postgres::Client;
use walkdir::WalkDir;

use super::config::Duty;
use super::instance::Instance;
use super::{sql, tablespaces};
use crate::files::{self, Room};

/// Replaying less than a segment frees nothing.
const SEGMENT: u64 = 16 << 20;
/// About what a query writes between two looks.
const BURST: u64 = 256 << 20;
const TEMPORARY: &str = "pgsql_tmp";

/// The readers that replay waits for. The server tells which only where that is for a lock.
const IN_THE_WAY: &str = "
    FROM pg_stat_activity reader, pg_stat_activity replay
    WHERE replay.backend_type = 'startup' AND reader.backend_type = 'client backend'
      AND NOT (reader.application_name = 'holdfast' AND reader.client_port = -1)
      AND CASE WHEN replay.wait_event_type = 'Lock' THEN reader.pid IN (
                   SELECT held.pid FROM pg_locks held JOIN pg_locks wanted USING (database, relation)
                   WHERE wanted.pid = replay.pid AND NOT wanted.granted AND held.granted)
               WHEN replay.wait_event LIKE 'RecoveryConflict%' OR replay.wait_event_type LIKE 'Buffer%' THEN
                   reader.backend_xmin IS NOT NULL OR reader.xact_start IS NOT NULL
          END";

/// Replay needs room too, and frees its log only some time later, so this begins once the log that
/// waits has taken a third of the room. It lasts until replay has caught up.
fn must_hurry(hurries: bool, unapplied: u64, free: u64) -> bool {
    unapplied > SEGMENT && (hurries || unapplied > free / 2)
}

fn is_nearly_full(room: &Room) -> bool {
    room.free < (room.capacity / 10).max(BURST.min(room.capacity / 3))
}

pub async fn make_room(instance: &Instance) -> Result<()> {
    if !matches!(instance.duty(), Duty::Replica(_) | Duty::Standby(_)) {
        return Ok(());
    }
    let data = instance.data.clone();
    let (free, spiller) = files::blocking(move || {
        let room = files::room(&data)?;
        let largest = if is_nearly_full(&room) { largest_spiller(&data)? } else { None };
        Ok((room.free, largest.filter(|(_, bytes)| *bytes > room.free.max(SEGMENT))))
    })
    .await?;
    let session = instance.session().await?;
    if let Some((pid, _)) = spiller {
        tracing::warn!("a reader is ended, because its temporary files are filling the volume");
        session.execute("SELECT pg_terminate_backend($1)", &[&pid]).await?;
    }

    let query = "SELECT greatest(pg_last_wal_receive_lsn() - pg_last_wal_replay_lsn(), 0)::int8";
    let unapplied = sql::value::<i64>(&session, query).await?.unsigned_abs();
    let hurried = instance.config.lock().hurries;
    let hurries = must_hurry(hurried, unapplied, free);
    if hurries != hurried {
        instance.change(|config| config.hurries = hurries).await?;
    }
    if hurries {
        clear_the_way(&session, "the log that they hold up is filling the volume").await?;
    }
    Ok(())
}

/// An expression that is cheap enough for each probe.
pub const REPLAY_WAITS: &str = "EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE backend_type = 'startup'
    AND (wait_event_type = 'Lock' OR wait_event_type LIKE 'Buffer%' OR wait_event LIKE 'RecoveryConflict%'))";

/// Ends the readers that replay waits for. New settings do not end a wait that has begun.
pub async fn clear_the_way(session: &Client, because: &str) -> Result<()> {
    session.batch_execute("SELECT pg_wal_replay_resume() WHERE pg_is_wal_replay_paused()").await?;
    let end = format!("SELECT count(pg_terminate_backend(reader.pid)) {IN_THE_WAY}");
    let ended = sql::value::<i64>(session, &end).await?;
    if ended > 0 {
        tracing::warn!(ended, "readers are ended, because {because}");
    }
    Ok(())
}

/// The process with the most bytes in temporary files. Their names start with its ID.
fn largest_spiller(data: &Path) -> Result<Option<(i32, u64)>> {
    let versions = tablespaces::folders(data)?.into_iter();
    let folders = versions.chain([data.join("base")]).map(|at| at.join(TEMPORARY));
    let mut bytes = BTreeMap::<i32, u64>::new();
    for entry in folders.flat_map(std::fs::read_dir).flatten().flatten() {
        let name = entry.file_name();
        let pid = name.to_str().and_then(|name| name.strip_prefix(TEMPORARY)?.split('.').next());
        if let Some(pid) = pid.and_then(|digits| digits.parse().ok()) {
            let found =
                WalkDir::new(entry.path()).into_iter().flatten().flat_map(|one| one.metadata());
            let sizes = found.filter(|one| one.is_file()).map(|one| one.len());
            *bytes.entry(pid).or_default() += sizes.sum::<u64>();
        }
    }
    Ok(bytes.into_iter().max_by_key(|(_, bytes)| *bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_keep_their_delay_while_there_is_room_and_get_it_back_once_replay_has_caught_up() {
        let megabytes = [
            (false, 400, 900),
            (false, 460, 900),
            (true, 20, 900),
            (true, 10, 900),
            (false, 10, 1),
        ];
        let hurries =
            megabytes.map(|(now, unapplied, free)| must_hurry(now, unapplied << 20, free << 20));
        assert_eq!(hurries, [false, true, true, false, false]);
    }

    #[test]
    fn the_files_of_a_parallel_query_count_for_its_leader() {
        let data = tempfile::tempdir().unwrap();
        let folder = data.path().join("base/pgsql_tmp");
        std::fs::create_dir_all(folder.join("pgsql_tmp7.0.fileset")).unwrap();
        for (name, size) in
            [("pgsql_tmp7.1", 3), ("pgsql_tmp7.0.fileset/0.0", 3), ("pgsql_tmp8.0", 5)]
        {
            std::fs::write(folder.join(name), vec![0; size]).unwrap();
        }
        assert_eq!(largest_spiller(data.path()).unwrap(), Some((7, 6)));
    }
}
