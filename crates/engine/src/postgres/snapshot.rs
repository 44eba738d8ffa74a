//! Volume snapshots of PostgreSQL. The data and the log share the volume, so a snapshot is what a
//! power cut would leave, and the server needs no backup mode.

use anyhow::{Result, ensure};
use holdfast_api::protocol::record::Epoch;
use holdfast_repo::Recovery;

use super::config::Duty;
use super::instance::{Instance, STANDBY_SIGNAL};
use super::{recovery, replica, sql};
use crate::files;

/// The end of a record that is on the volume.
pub async fn prepare(instance: &Instance) -> Result<u64> {
    // A restore then has little to replay.
    instance.connect().await?.batch_execute("CHECKPOINT").await?;
    offset(instance, "pg_last_wal_replay_lsn()").await
}

pub async fn log_bound(instance: &Instance) -> Result<u64> {
    let written = "(SELECT written_lsn FROM pg_stat_wal_receiver)";
    offset(
        instance,
        &format!("greatest({written}, pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())"),
    )
    .await
}

/// A primary commits a record, since the end of what it has flushed may lie inside one.
async fn offset(instance: &Instance, of_replica: &str) -> Result<u64> {
    let expression = match instance.duty() {
        Duty::Primary { .. } => "pg_logical_emit_message(true, 'holdfast', 'snapshot')",
        _ => of_replica,
    };
    sql::offset(&instance.connect().await?, expression).await
}

pub async fn open(instance: &Instance, epoch: Epoch) -> Result<u64> {
    instance.tidy().await?;
    let (end, wal, data) =
        (replica::durable_end(instance, None).await?, instance.wal().await?, instance.data.clone());
    ensure!(end.epoch == epoch, "its log ends on timeline {}, and not on {epoch}", end.epoch);
    files::blocking(move || {
        let slots = data.join("pg_replslot");
        files::list(&slots)?.iter().try_for_each(|slot| files::remove(&slots.join(slot)))?;
        files::remove(&data.join(STANDBY_SIGNAL))?;
        wal.remove_after(end)
    })
    .await?;
    Ok(end.offset)
}

/// The server replays the log as it starts as a replica.
pub async fn join(instance: &Instance, recovery: &Recovery) -> Result<u64> {
    let offset = recovery::add_log(&instance.data, recovery).await?;
    files::remove(&instance.data.join(recovery::SIGNAL))?;
    Ok(offset)
}
