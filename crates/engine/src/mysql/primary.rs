//! A MySQL primary: promotion, the replicas that its commits wait for, and handing over.
//!
//! The server counts the acknowledgement of any replica that asks to give one. So only a voter has an
//! account to do that with, for one epoch, and the other replicas share one and do not ask.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::protocol::record::{Epoch, Member, Position, Quorum};
use holdfast_net::INTERNAL_NAME;

use super::instance::{Duty, Instance};
use super::note::{Note, Part};
use super::options::Purpose;
use super::own::{self, EPOCHS, REPLICA_ROLE};
use super::{backlog, events, replica, sql, strays, upkeep};
use crate::process::Pause;
use crate::{FORKS_TOLD, LogLost, Server, Vitals};

/// No secret: the certificate is the credential. But a password policy would refuse an empty one,
/// and looks at none that is given by its hash.
pub const OPEN_PASSWORD: &str = "certified";
const OPEN_HASH: &str = "$A$005$holdfastholdfasthold0cIotreSMGYtT.47cJ7ysupyRjnlaAdhCXaZrJV7VU/";
pub const ACCOUNT_PREFIX: &str = "hf.";
/// A statement on accounts that waits for a replica holds up every other.
const ACCOUNTS_PATIENCE: Duration = Duration::from_secs(10);
const PROMOTION_SILENCE: Duration = Duration::from_secs(10);
/// How long a handover waits for the replicas that its commits do not need.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(1);
const READERS_PAUSE: Duration = Duration::from_millis(250);

pub fn voter(member: Member, epoch: Epoch) -> String {
    format!("{ACCOUNT_PREFIX}{:x}.{epoch}", member.nonce)
}

pub fn learner(epoch: Epoch) -> String {
    format!("{ACCOUNT_PREFIX}learner.{epoch}")
}

pub struct SemiSync {
    pub is_on: bool,
    pub replicas: usize,
    pub waiting_commits: usize,
}

pub async fn semi_sync(instance: &Instance) -> Result<SemiSync> {
    let rows = instance.sql.rows("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_%'").await?;
    let value = |name: &str| {
        let row =
            rows.iter().find(|row| row.text(0).strip_prefix("Rpl_semi_sync_source_") == Some(name));
        row.map(|row| row.text(1)).context("the plugin for semi-synchronous replication is gone")
    };
    Ok(SemiSync {
        is_on: value("status")? == "ON",
        replicas: value("clients")?.parse()?,
        waiting_commits: value("wait_sessions")?.parse()?,
    })
}

pub async fn promote(
    instance: &Instance,
    epoch: Epoch,
    end: Position,
    quorum: &Quorum,
) -> Result<Vec<Position>> {
    if !instance.is_running() || instance.duty() != Duty::Sealed {
        replica::seal(instance).await?;
    }
    // A reader's lock would hold up the applier for as long as it likes.
    instance.take_duty(Duty::Unknown);
    tokio::time::timeout(PROMOTION_SILENCE, instance.sql.run("SET GLOBAL offline_mode = ON"))
        .await
        .context("the server hangs")??;
    instance.take_duty(Duty::Sealed);
    let (mut pause, mut looked_at) = (Pause::default(), Instant::now());
    let applied = loop {
        let found = tokio::time::timeout(PROMOTION_SILENCE, replica::standing(instance, ""))
            .await
            .context("the server hangs")??;
        let (count, sealed) = (found.all.count(), end.offset);
        ensure!(
            count >= sealed,
            LogLost(format!("its log has {count} transactions, and was sealed with {sealed}"))
        );
        ensure!(count == sealed, "its log has {count} transactions, and was sealed with {sealed}");
        if found.executed == found.all {
            break found;
        }
        if !found.applier_runs {
            instance.take_duty(Duty::Unknown);
            let goes_on = own::stand_in_for_accounts(instance).await?;
            ensure!(goes_on, "cannot apply the relay log: {}", found.applier_error);
            instance.sql.run("START REPLICA SQL_THREAD").await?;
            instance.take_duty(Duty::Sealed);
        }
        // A logical backup, or the superuser, is still in.
        if looked_at.elapsed() > READERS_PAUSE {
            backlog::end_readers(instance, &found, true).await?;
            looked_at = Instant::now();
        }
        pause.wait().await;
    };

    instance.take_duty(Duty::Unknown);
    if applied.applier_runs {
        replica::stop_applier(instance).await?;
    }
    strays::give_gtids(instance).await?;
    ensure!(!replica::sweep(instance).await?, "it was written to after it was sealed");
    let earlier = format!("SELECT epoch, began FROM {EPOCHS} ORDER BY epoch");
    // Without the table, only a member from before the forks in the note is cloned for nothing.
    let earlier = sql::unless_refused(instance.sql.rows(&earlier).await)?.unwrap_or_default();
    let earlier: Vec<_> = earlier
        .iter()
        .filter_map(|row| Some((row.text(0).parse().ok()?, row.text(1).parse().ok()?)))
        .collect();
    let noted = instance.change_note(|note| {
        (note.forks, note.epoch, note.part) = (forks(&earlier, note, end), epoch, Part::Primary);
        note.unswept = None;
    });
    lead(instance, &noted.await?, quorum).await
}

/// A replica's note has only the latest forks, so the others come from the epochs' rows.
fn forks(began: &[(Epoch, u64)], note: &Note, end: Position) -> Vec<Position> {
    let known = note.history().of(end.epoch).forks;
    let first = known.first().map_or(end.epoch, |fork| fork.epoch);
    let older = began.windows(2).map(|pair| Position { epoch: pair[0].0, offset: pair[1].1 });
    older.filter(|fork| fork.epoch < first).chain(known).chain([end]).collect()
}

pub async fn resume(instance: &Instance, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>> {
    let note = instance.change_note(|note| note.part = Part::Primary).await?;
    ensure!(note.epoch == epoch, "the data is of epoch {}, in epoch {epoch}", note.epoch);
    instance.start(Purpose::Serving).await?;
    lead(instance, &note, quorum).await
}

/// From here on the agent can write, and a client still cannot.
async fn lead(instance: &Instance, note: &Note, quorum: &Quorum) -> Result<Vec<Position>> {
    instance.sql.run("SET GLOBAL offline_mode = ON, super_read_only = OFF").await?;
    instance.take_duty(Duty::Primary(None));
    require(instance, quorum).await?;
    Ok(note.forks[note.forks.len().saturating_sub(FORKS_TOLD)..].into())
}

pub async fn require(instance: &Instance, quorum: &Quorum) -> Result<()> {
    let _steering = instance.steering.lock().await;
    ensure!(matches!(instance.duty(), Duty::Primary(_)), "the server is not the primary");
    instance.take_duty(Duty::Primary(None));
    let seating = async {
        if sql::unless_refused(seat(instance, quorum).await)?.is_some() {
            return Ok(());
        }
        upkeep::repair_unlogged(instance).await?;
        seat(instance, quorum).await
    };
    let Ok(seated) = tokio::time::timeout(ACCOUNTS_PATIENCE, seating).await else {
        instance.process.kill().await;
        bail!("the voters' accounts could not be changed in time, so the server is restarted");
    };
    seated.map(|()| drop(instance.take_duty(Duty::Primary(Some(quorum.clone())))))
}

/// At each point between these steps, a commit that passes has satisfied the old quorum or the new.
pub async fn seat(instance: &Instance, quorum: &Quorum) -> Result<()> {
    let (sql, epoch) = (&instance.sql, instance.note().await?.epoch);
    if quorum.acks == 0 {
        wait_for(instance, 0).await?;
    }
    let (wanted, present) = (accounts(quorum, epoch), seated(instance).await?);
    let list = |names: &[&String], rest: &str| {
        Vec::from_iter(names.iter().map(|name| sql::literal(name) + rest)).join(", ")
    };
    let unwanted = present.iter().filter(|(name, is_sound)| !is_sound || !wanted.contains(name));
    let unwanted = Vec::from_iter(unwanted.map(|(name, _)| name));
    if !unwanted.is_empty() {
        sql.run_unlogged(&format!("DROP USER {}", list(&unwanted, ""))).await?;
    }
    let mut pause = Pause::default();
    while sql
        .kill(|row| {
            row.text("User").starts_with(ACCOUNT_PREFIX) && !wanted.contains(&row.text("User"))
        })
        .await?
    {
        pause.wait().await;
    }
    wait_for(instance, quorum.acks).await?;
    let missing = wanted.iter().filter(|name| !present.contains(&((*name).clone(), true)));
    let missing = Vec::from_iter(missing);
    if !missing.is_empty() {
        let created =
            list(&missing, &format!(" IDENTIFIED WITH caching_sha2_password AS '{OPEN_HASH}'"));
        let rest = format!(
            "DEFAULT ROLE {REPLICA_ROLE} REQUIRE SUBJECT '/CN={INTERNAL_NAME}' PASSWORD EXPIRE NEVER"
        );
        // Only an account that has this right itself is out of root's reach.
        let guard = format!("GRANT SYSTEM_USER ON *.* TO {}", list(&missing, ""));
        sql.run_unlogged(&format!("CREATE USER {created} {rest}; {guard}")).await?;
    }
    Ok(())
}

pub fn accounts(quorum: &Quorum, epoch: Epoch) -> Vec<String> {
    quorum.voters.iter().map(|member| voter(*member, epoch)).chain([learner(epoch)]).collect()
}

/// The replicas' accounts, and whether each is as it was created.
pub async fn seated(instance: &Instance) -> Result<Vec<(String, bool)>> {
    let query = format!(
        "SELECT user, {} AND authentication_string = '{OPEN_HASH}' AND x509_subject = '/CN={INTERNAL_NAME}' \
         AND x509_issuer = '' AND ssl_cipher = '' \
         AND user IN (SELECT user FROM mysql.default_roles WHERE default_role_user = '{REPLICA_ROLE}') \
         AND user IN (SELECT to_user FROM mysql.role_edges WHERE from_user = '{REPLICA_ROLE}') \
         AND user IN (SELECT user FROM mysql.global_grants WHERE priv = 'SYSTEM_USER') \
         FROM mysql.user WHERE user LIKE '{ACCOUNT_PREFIX}%' AND host = '%'",
        own::IS_USABLE
    );
    Ok(instance
        .sql
        .rows(&query)
        .await?
        .iter()
        .map(|row| (row.text(0), row.text(1) == "1"))
        .collect())
}

/// With 0, the commits that are waiting report success. That takes a second while a replica is connected.
pub async fn wait_for(instance: &Instance, replicas: usize) -> Result<()> {
    let change = match replicas {
        0 => "rpl_semi_sync_source_enabled = OFF".into(),
        _ => format!(
            "rpl_semi_sync_source_wait_for_replica_count = {replicas}, rpl_semi_sync_source_enabled = ON"
        ),
    };
    instance.sql.run(&format!("SET GLOBAL {change}")).await
}

pub async fn confirm(instance: &Instance) -> Result<()> {
    let Duty::Primary(Some(quorum)) = instance.duty() else {
        bail!("the server is not the primary")
    };
    // A commit that waits holds up a clone, which may be of the very replica that it waits for.
    let mut pause = Pause::default();
    while semi_sync(instance).await?.replicas < quorum.acks {
        pause.wait().await;
    }
    mark(instance).await?;
    ensure!(
        quorum.acks == 0 || semi_sync(instance).await?.is_on,
        "the marker did not wait for a replica"
    );
    Ok(())
}

pub async fn mark(instance: &Instance) -> Result<()> {
    let Note { epoch, forks, .. } = instance.note().await?;
    let began = forks.last().map_or(0, |fork| fork.offset);
    let marker = format!(
        "INSERT INTO {EPOCHS} VALUES ({epoch}, {began}, 1) ON DUPLICATE KEY UPDATE markers = markers + 1"
    );
    if sql::unless_refused(instance.sql.run(&marker).await)?.is_none() {
        tracing::warn!("the table {EPOCHS} takes no marker, and is created again");
        own::renew_epochs(instance).await?;
        instance.sql.run(&marker).await?;
    }
    Ok(())
}

pub async fn open(instance: &Instance) -> Result<()> {
    instance.sql.run("SET GLOBAL read_only = OFF, offline_mode = OFF").await?;
    instance.state.lock().is_open = true;
    Ok(())
}

/// Ends the clients' sessions first, so that none hears of a commit that is then let go unacknowledged.
pub async fn close(instance: &Instance) -> Result<()> {
    instance.sql.run("SET GLOBAL offline_mode = ON").await?;
    events::set_scheduler(instance, false).await?;
    instance.sql.run("SET GLOBAL read_only = ON").await
}

/// Leaves the server running and sealed, with all of its log on every replica that keeps up.
pub async fn hand_over(instance: &Instance) -> Result<()> {
    let _steering = instance.steering.lock().await;
    let Duty::Primary(Some(quorum)) = instance.take_duty(Duty::Unknown) else {
        bail!("the voters were being changed")
    };
    close(instance).await?;
    wait_for(instance, semi_sync(instance).await?.replicas.max(quorum.acks)).await?;
    let mut marked = std::pin::pin!(async {
        events::hand_over(instance).await?;
        mark(instance).await
    });
    match tokio::time::timeout(STRAGGLER_PATIENCE, &mut marked).await {
        Ok(outcome) => outcome?,
        // No client is left to be told of a commit.
        Err(_) => tokio::try_join!(wait_for(instance, 0), marked).map(drop)?,
    }
    instance.sql.run("SET GLOBAL super_read_only = ON").await?;
    instance.take_duty(Duty::Sealed);
    Ok(())
}

/// A commit shows in `gtid_executed` only once it is acknowledged.
pub async fn vitals(instance: &Instance) -> Result<Vitals> {
    let waits = semi_sync(instance).await?.waiting_commits > 0;
    let committed = instance.executed().await?.count();
    Ok(Vitals {
        flushed: committed + u64::from(waits),
        committed: Some(committed),
        ..Vitals::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_promotion_knows_every_fork_and_leaves_out_the_epochs_that_its_log_never_entered() {
        let at = |epoch, offset| Position { epoch, offset };
        let note = Note { forks: vec![at(4, 30), at(5, 40)], ..Note::new("8.4".into(), 7) };
        let began = [(1, 0), (2, 10), (4, 20), (5, 30)];
        assert_eq!(note.position(35), at(5, 35));
        assert_eq!(forks(&began, &note, at(5, 35)), [at(1, 10), at(2, 20), at(4, 30), at(5, 35)]);
        assert_eq!([40, 41].map(|count| note.position(count).epoch), [5, 7]);
    }

    #[test]
    fn a_voters_account_fits_the_servers_limit() {
        assert!(voter(Member { ordinal: 9, nonce: u64::MAX >> 11 }, 9_999_999_999).len() <= 32);
    }
}
