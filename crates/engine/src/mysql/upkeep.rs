//! What is done for a MySQL primary about once a second.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use holdfast_api::protocol::record::Quorum;

use super::instance::{Duty, Instance};
use super::own::{self, EPOCHS};
use super::primary::{accounts, mark, seat, seated, semi_sync};
use super::{events, zones};

/// Rounds of upkeep for which commits may hold up the clone or the sign-in of the replica that they wait for.
const DEADLOCKED: u32 = 10;
const UPKEEP_PATIENCE: Duration = Duration::from_secs(1);
const ZONES_PATIENCE: Duration = Duration::from_secs(10);
/// A statement that is given up goes on waiting in the server, so the next would only join it.
const STALL_PAUSE: Duration = Duration::from_secs(20);

pub async fn run(instance: &Instance) -> Result<()> {
    watch_commits(instance).await?;
    let (count, stall) = (instance.executed().await?.count(), instance.state.lock().stall);
    let is_stalled = stall.is_some_and(|(at, since)| at == count && since.elapsed() < STALL_PAUSE);
    if is_stalled && semi_sync(instance).await?.waiting_commits > 0 {
        return Ok(());
    }
    let steered = async {
        let _steering = instance.steering.lock().await;
        let Duty::Primary(Some(quorum)) = instance.duty() else { return Ok(false) };
        let takes_writes = repair(instance, &quorum).await? && instance.state.lock().is_open;
        if takes_writes {
            events::upkeep(instance).await?;
        }
        anyhow::Ok(takes_writes)
    };
    // A change of the voters waits for this, which may itself wait for the voters.
    let Ok(takes_writes) = tokio::time::timeout(UPKEEP_PATIENCE, steered).await else {
        instance.state.lock().stall = Some((count, Instant::now()));
        return Ok(());
    };
    if takes_writes? {
        tokio::time::timeout(ZONES_PATIENCE, zones::load_if_empty(instance))
            .await
            .unwrap_or(Ok(()))?;
    }
    Ok(())
}

/// Repairs, on this server alone, what the replicas may need before they can acknowledge a repair.
pub async fn repair_unlogged(instance: &Instance) -> Result<()> {
    let statements = own::repairs_for_signing_in(instance).await?;
    if !statements.is_empty() {
        tracing::warn!("Holdfast's own account or role lacks something, and is repaired");
        for statement in &statements {
            let due = &mut instance.state.lock().unlogged_repairs;
            due.extend((!due.contains(statement)).then(|| statement.clone()));
        }
        instance.sql.run_unlogged(&statements.join("; ")).await?;
    }
    Ok(())
}

/// Repairs what Holdfast keeps in the server. Returns whether commits are being acknowledged.
async fn repair(instance: &Instance, quorum: &Quorum) -> Result<bool> {
    repair_unlogged(instance).await?;
    let (wanted, present) =
        (accounts(quorum, instance.note().await?.epoch), seated(instance).await?);
    if !wanted.iter().all(|name| present.contains(&(name.clone(), true))) {
        tracing::warn!("a replica's account was dropped or changed, and is created again");
        seat(instance, quorum).await?;
    }
    if semi_sync(instance).await?.replicas < quorum.acks {
        return Ok(false);
    }
    let mut statements = instance.state.lock().unlogged_repairs.clone();
    statements.extend(own::repairs_for_root(instance).await?);
    instance.sql.run_each(&statements).await?;
    instance.state.lock().unlogged_repairs.clear();
    if !own::has_epochs(instance).await? {
        tracing::warn!("the table {EPOCHS} was dropped or changed, and is created again");
        own::renew_epochs(instance).await?;
        mark(instance).await?;
    }
    Ok(true)
}

/// Restarts a server that no longer waits for its replicas, or that waits for one which waits for it.
async fn watch_commits(instance: &Instance) -> Result<()> {
    let _steering = instance.steering.lock().await;
    let Duty::Primary(Some(Quorum { acks: acks @ 1.., .. })) = instance.duty() else {
        return Ok(());
    };
    let look = async {
        let found = semi_sync(instance).await?;
        if found.waiting_commits == 0 || found.replicas >= acks {
            return anyhow::Ok((found.is_on, false));
        }
        // This hangs while the commit is of a statement on accounts.
        instance.sql.open().await.ok();
        Ok((
            found.is_on,
            instance
                .sql
                .rows("SHOW PROCESSLIST")
                .await?
                .iter()
                .any(|row| row.text("Command") == "clone"),
        ))
    };
    let (is_on, is_stuck) =
        tokio::time::timeout(UPKEEP_PATIENCE, look).await.unwrap_or(Ok((true, true)))?;
    let rounds = {
        let rounds = &mut instance.state.lock().stuck_rounds;
        *rounds = if is_stuck { *rounds + 1 } else { 0 };
        *rounds
    };
    let why = match is_on {
        false => "semi-synchronous replication was switched off",
        true if rounds >= DEADLOCKED => "its commits wait for a replica, which waits for them",
        true => return Ok(()),
    };
    instance.process.kill().await;
    bail!("the server is restarted, because {why}")
}
