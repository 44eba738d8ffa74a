//! Users' replication slots. From PostgreSQL 17 on, the server copies logical ones to the replicas.

use anyhow::Result;
use holdfast_api::protocol::Slot;

use super::archive;
use super::config::Duty;
use super::instance::{Instance, STANDBY_SIGNAL};
use crate::files;

/// The logical ones that last.
pub async fn list(instance: &Instance) -> Result<Vec<Slot>> {
    if !instance.config.lock().started_logical {
        return Ok(Vec::new());
    }
    let query = "SELECT slot_name::text, coalesce((j->'failover')::bool, false),
                        wal_status IS DISTINCT FROM 'lost' AND j->>'invalidation_reason' IS NULL
                 FROM pg_replication_slots s, to_jsonb(s) j
                 WHERE slot_type = 'logical' AND NOT temporary ORDER BY 1 LIMIT 100";
    let rows = instance.session().await?.query_typed(query, &[]).await?;
    let slot = |row: &tokio_postgres::Row| {
        Ok(Slot { name: row.try_get(0)?, failover: row.try_get(1)?, usable: row.try_get(2)? })
    };
    rows.iter().map(slot).collect()
}

/// Before a stopped server starts as a replica. Their consumers have moved on with the Service,
/// so these would keep its log for ever.
pub async fn drop_from_time_as_primary(instance: &Instance) -> Result<()> {
    let data = instance.data.clone();
    files::blocking(move || {
        if data.join(STANDBY_SIGNAL).exists() {
            return Ok(());
        }
        let folder = data.join("pg_replslot");
        let names = files::list(&folder)?;
        let mut others = names.iter().filter(|name| *name != archive::SLOT);
        others.try_for_each(|name| files::remove(&folder.join(name)))
    })
    .await
}

/// One that an interrupted promotion has left on a replica would stop all copying.
pub async fn make_way_for_copies(instance: &Instance) -> Result<()> {
    if instance.config.lock().syncs_slots() && matches!(instance.duty(), Duty::Replica(_)) {
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
                    WHERE failover AND NOT synced AND (SELECT status FROM pg_stat_wal_receiver) = 'streaming'";
        instance.session().await?.batch_execute(drop).await?;
    }
    Ok(())
}
