//! The log that a replica has received and not applied: readers must not hold it up, and it must
//! not take the room that applying it needs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::instance::Instance;
use super::replica::GtidState;
use super::{SUPERUSER, sql};
use crate::files;

/// As long as a PostgreSQL replica waits for its readers.
const READER_PATIENCE: Duration = Duration::from_secs(30);
const APPLIER: &str = "system user";

/// Whether so much is unapplied that it waits for no reader.
pub fn is_large(unapplied: u64, volume: u64) -> bool {
    unapplied > volume / 16
}

fn is_starving(unapplied: u64, free: u64, volume: u64) -> bool {
    free < volume / 8 && unapplied > volume / 32
}

/// Whether the receiver must rest, since the applier needs the room that is left.
pub async fn starves(instance: &Instance, found: &GtidState) -> Result<bool> {
    let (data, volume) = (instance.data.clone(), instance.volume_bytes());
    let unapplied = found.unapplied_bytes();
    Ok(is_starving(unapplied, 0, volume)
        && is_starving(unapplied, files::blocking(move || files::room(&data)).await?.free, volume))
}

/// The applier has stood still at one transaction.
#[derive(Clone, Copy)]
pub struct Blockage {
    executed: u64,
    since: Instant,
    /// Every client has been ended once, so a new one is not to blame.
    cleared: bool,
}

struct Reader {
    id: String,
    /// A logical backup, or the superuser.
    is_own: bool,
    /// The performance schema, which may be off, says that the applier waits for it.
    blocks: bool,
    /// Of its transaction or its statement.
    age: Option<Duration>,
}

/// The likeliest to hold the lock. `LOCK TABLES` and `HANDLER` show only in the performance schema.
fn suspects(readers: &[Reader], waited: Duration, cleared: bool) -> Vec<&Reader> {
    // The server tells ages in whole seconds.
    let is_older = |one: &Reader| one.age.is_some_and(|age| age + Duration::from_secs(1) >= waited);
    let tests: [&dyn Fn(&Reader) -> bool; 3] =
        [&|one| one.blocks, &is_older, &|one| !one.is_own && !cleared];
    let mut groups =
        tests.iter().map(|test| Vec::from_iter(readers.iter().filter(|one| test(one))));
    groups.find(|group| !group.is_empty()).unwrap_or_default()
}

/// The clients' sessions, if the applier waits for a lock.
async fn readers(instance: &Instance) -> Result<Option<Vec<Reader>>> {
    let sql = &instance.sql;
    let sessions = sql.rows("SHOW PROCESSLIST").await?;
    let query = "SELECT trx_mysql_thread_id, timestampdiff(SECOND, trx_started, now()), trx_state \
                 FROM information_schema.innodb_trx";
    let transactions: BTreeMap<_, _> =
        sql.rows(query).await?.into_iter().map(|row| (row.text(0), row)).collect();
    let waits = |row: &sql::Row| {
        let (state, transaction) = (row.text("State"), transactions.get(&row.text("Id")));
        state.starts_with("Waiting for") && (state.ends_with(" lock") || state.ends_with(" flush"))
            || transaction.is_some_and(|one| one.text(2) == "LOCK WAIT")
    };
    if !sessions.iter().any(|row| row.text("User") == APPLIER && waits(row)) {
        return Ok(None);
    }
    let query = "SELECT holder.processlist_id FROM performance_schema.metadata_locks wanted \
                 JOIN performance_schema.threads applier ON applier.thread_id = wanted.owner_thread_id \
                 JOIN performance_schema.metadata_locks held USING (object_type, object_schema, object_name) \
                 JOIN performance_schema.threads holder ON holder.thread_id = held.owner_thread_id \
                 WHERE wanted.lock_status = 'PENDING' AND held.lock_status = 'GRANTED' AND applier.name LIKE 'thread/sql/replica%'";
    let holders: Vec<_> = sql.rows(query).await?.iter().map(|row| row.text(0)).collect();
    let reader = |row: &sql::Row| {
        let id = row.text("Id");
        let statement = (row.text("Command") != "Sleep").then(|| row.text("Time"));
        let age = transactions.get(&id).map(|one| one.text(1)).into_iter().chain(statement);
        Reader {
            is_own: row.text("User") == SUPERUSER,
            blocks: holders.contains(&id),
            age: age.filter_map(|seconds| seconds.parse().ok()).max().map(Duration::from_secs),
            id,
        }
    };
    // The agent's own statements, and a backup's clone, hold no lock that the applier needs.
    let is_client = |row: &&sql::Row| {
        let (user, id) = (row.text("User"), row.text("Id"));
        let may_hold = transactions.contains_key(&id) || holders.contains(&id);
        user != APPLIER && row.text("Command") != "Daemon" && (user != SUPERUSER || may_hold)
    };
    Ok(Some(sessions.iter().filter(is_client).map(reader).collect()))
}

/// A reader's XA transaction keeps its tables locked once it is prepared, and then has no session
/// to end. It looks like one of the primary's, which only a restart keeps.
async fn waits_for_prepared(instance: &Instance) -> Result<bool> {
    let sessions = instance.sql.rows("SHOW PROCESSLIST").await?;
    let waits = |row: &sql::Row| {
        row.text("User") == APPLIER && row.text("State").ends_with("metadata lock")
    };
    Ok(sessions.iter().any(waits) && !instance.sql.rows("XA RECOVER").await?.is_empty())
}

/// Ends the readers that have held up the applier for too long. It is called about once a second.
pub async fn end_readers(instance: &Instance, found: &GtidState, is_urgent: bool) -> Result<()> {
    let executed = found.executed.count();
    let earlier = {
        let blockage = &mut instance.state.lock().blockage;
        let earlier = blockage.filter(|one| one.executed == executed);
        let fresh = Blockage { executed, since: Instant::now(), cleared: false };
        *blockage = (found.all.count() > executed).then(|| earlier.unwrap_or(fresh));
        earlier
    };
    let is_urgent = is_urgent || is_large(found.unapplied_bytes(), instance.volume_bytes());
    let is_due = |one: &Blockage| is_urgent || one.since.elapsed() >= READER_PATIENCE;
    let Some(blockage) = earlier.filter(is_due) else { return Ok(()) };

    let Some(readers) = readers(instance).await? else { return Ok(()) };
    let mut ended = suspects(&readers, blockage.since.elapsed(), blockage.cleared);
    if ended.is_empty() && waits_for_prepared(instance).await? {
        instance.process.kill().await;
        bail!("the server is restarted, because a prepared XA transaction holds up replication");
    }
    ended.retain(|one| is_urgent || !one.is_own);
    if ended.is_empty() {
        return Ok(());
    }
    tracing::warn!(sessions = ended.len(), "readers hold up replication, and are ended");
    instance.sql.kill(|row| ended.iter().any(|one| one.id == row.text("Id"))).await?;
    let cleared = ended.len() >= readers.iter().filter(|one| !one.is_own).count();
    instance.state.lock().blockage = Some(Blockage { cleared, ..blockage });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_holders_go_first_then_old_transactions_and_then_every_client_once() {
        let reader = |id: &str, is_own, blocks, age: Option<u64>| Reader {
            id: id.into(),
            is_own,
            blocks,
            age: age.map(Duration::from_secs),
        };
        let readers = [
            reader("holder", false, true, Some(40)),
            reader("old", false, false, Some(29)),
            reader("young", false, false, Some(5)),
            reader("idle", false, false, None),
            reader("backup", true, false, Some(5)),
        ];
        let ended = |from: usize, cleared| {
            let found = suspects(&readers[from..], READER_PATIENCE, cleared);
            found.iter().map(|one| &*one.id).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            [ended(0, false), ended(1, false), ended(2, false), ended(2, true)],
            ["holder", "old", "young idle", ""]
        );
    }

    #[test]
    fn only_unapplied_log_on_a_tight_volume_rests_the_receiver() {
        let cases = [(300, 500), (300, 100), (10, 0)];
        let rests = cases.map(|(unapplied, free)| is_starving(unapplied, free, 1000));
        assert_eq!(rests, [false, true, false]);
    }
}
