//! Upkeep that must never delay a failover: passwords, and the log that others still need.

use std::time::Duration;

use anyhow::Result;
use holdfast_api::database::access::Login;
use holdfast_api::protocol::hazard::{Hazard, HazardKind, OUT_OF_MEMORY};
use holdfast_engine::Passwords;
use tokio::time::Instant;

use super::{Agent, World, steps, upgrade};
use crate::repository;
use crate::upkeep::{PERIOD, repeat};

/// How soon the part of the roster that the server refused is tried again.
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);
const HAZARDS_PAUSE: Duration = Duration::from_secs(4);
const REFUSALS_TOLD: usize = 10;
/// A segment of PostgreSQL's log.
const SHIPPED_STRIDE: u64 = 16 << 20;

pub async fn run(agent: &Agent) {
    let (mut unarchived, mut accounts, mut shared) =
        (Unarchived::default(), Accounts::default(), None);
    tokio::join!(
        repeat(agent, async || accounts.apply(agent).await),
        repeat(agent, async || share_password(agent, &mut shared).await),
        repeat(agent, async || look_after_replicas(agent).await),
        repeat(agent, async || look_after_server(agent).await),
        repeat(agent, async || note_slots(agent).await),
        repeat(agent, async || note_hazards(agent).await),
        repeat(agent, async || upgrade::analyze(agent).await),
        repeat(agent, async || unarchived.retain(agent).await),
    );
}

async fn password(agent: &Agent, login: &Login) -> Result<String> {
    Ok(repository::secret(agent, &login.secret).await?.text("password")?.into())
}

#[derive(Default)]
struct Accounts {
    applied_at: Option<Instant>,
    /// Each is read once, however often a refusal is tried again.
    passwords: Vec<(Login, String)>,
}

impl Accounts {
    async fn apply(&mut self, agent: &Agent) -> Result<()> {
        let due = agent.read(|world| {
            let again = world.own.refused_accounts.is_some()
                && self.applied_at.is_none_or(|at| at.elapsed() > REFUSAL_PAUSE);
            (world.is_open() && (again || world.own.accounts != world.config.accounts))
                .then(|| (world.config.accounts.clone(), world.config.roster.clone()))
        });
        let Some((revision, roster)) = due else { return Ok(()) };
        self.passwords.retain(|(login, _)| roster.logins.contains(login));
        for login in &roster.logins {
            if !self.passwords.iter().any(|(known, _)| known == login) {
                self.passwords.push((login.clone(), password(agent, login).await?));
            }
        }
        let passwords =
            self.passwords.iter().map(|(login, text)| (login.user.clone(), text.clone()));
        let refusals = agent.server.apply_roster(&roster, &Passwords::from_iter(passwords)).await?;
        self.applied_at = Some(Instant::now());
        agent.update(|world| {
            (world.own.accounts, world.own.refused_accounts) = (revision, summary(&refusals))
        });
        Ok(())
    }
}

fn summary(refusals: &[String]) -> Option<String> {
    let told = refusals.iter().take(REFUSALS_TOLD).map(|one| format!("{one:.300}"));
    let more = refusals.len().checked_sub(REFUSALS_TOLD).filter(|more| *more > 0);
    told.chain(more.map(|more| format!("and {more} more"))).reduce(|all, one| all + "; " + &one)
}

async fn share_password(agent: &Agent, shared: &mut Option<Login>) -> Result<()> {
    let application = agent.read(|world| world.config.roster.logins.first().cloned());
    if let Some(login) = application.filter(|login| Some(login) != shared.as_ref()) {
        agent.server.share_password(&password(agent, &login).await?)?;
        *shared = Some(login);
    }
    Ok(())
}

async fn look_after_server(agent: &Agent) -> Result<()> {
    // Not at once, when it would hold up the clients' first commits.
    let settled = agent.read(|world| world.own.watch.vitals.is_some() && world.role_age() > PERIOD);
    if settled { agent.server.upkeep().await } else { Ok(()) }
}

async fn note_slots(agent: &Agent) -> Result<()> {
    if agent.read(|world| world.own.watch.vitals.is_some()) {
        let slots = agent.server.slots().await?;
        if agent.read(|world| world.own.slots != slots) {
            agent.update(|world| world.own.slots = slots);
        }
    }
    Ok(())
}

async fn note_hazards(agent: &Agent) -> Result<()> {
    let term =
        agent.until(|world| world.own.watch.vitals.as_ref().map(|_| world.own.watch.term)).await;
    let mut hazards = agent.server.hazards().await?;
    if agent.server.ran_out_of_memory() {
        hazards.push(Hazard { kind: HazardKind::Notice, message: OUT_OF_MEMORY.into() });
    }
    if agent.read(|world| world.own.hazards != hazards) {
        agent.update(|world| world.own.hazards = hazards);
    }
    agent.until_or(HAZARDS_PAUSE, |world| world.own.watch.term != term).await;
    Ok(())
}

/// Any instance may be the next primary, which must then ship what this one has not.
#[derive(Default)]
struct Unarchived {
    /// What the server was last told, and when.
    told: Option<(Retention, Instant)>,
}

/// In which term the log is to be kept from where.
type Retention = (u64, Option<u64>);

/// A trickle can wait. A burst cannot: until the server is told, shipped log counts against the
/// bound on what it keeps, and past that it drops the unshipped log too.
fn is_news(told: Retention, age: Duration, wanted: Retention) -> bool {
    let shipped = wanted.1.zip(told.1).map_or(0, |(now, then)| now.saturating_sub(then));
    told != wanted && (told.0 != wanted.0 || age > 3 * PERIOD || shipped >= SHIPPED_STRIDE)
}

impl Unarchived {
    async fn retain(&mut self, agent: &Agent) -> Result<()> {
        let wanted = agent.read(|world| {
            let settled = world.own.watch.vitals.is_some() && world.role_age() > PERIOD / 2;
            settled.then(|| {
                (world.own.watch.term, world.config.archive.as_ref().map(|_| world.archived.offset))
            })
        });
        let is_due = |wanted: &Retention| {
            self.told.is_none_or(|(told, at)| is_news(told, at.elapsed(), *wanted))
        };
        if let Some(wanted) = wanted.filter(is_due) {
            agent.server.retain_unarchived(wanted.1).await?;
            self.told = Some((wanted, Instant::now()));
        }
        Ok(())
    }
}

async fn look_after_replicas(agent: &Agent) -> Result<()> {
    let all_stream = |world: &World| world.streaming().len() + 1 >= world.config.peers.len();
    let Some(all_stream) = agent.read(|world| world.lead().map(|_| all_stream(world))) else {
        // Another primary may have changed the passwords by the time that this one leads again.
        agent.update(|world| world.own.accounts.clear());
        return Ok(());
    };
    steps::retain_log(agent).await?;
    let oldest = if all_stream { 0 } else { agent.server.oldest_offset().await? };
    agent.update(|world| world.own.watch.oldest_offset = oldest);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_shipped_log_is_released_at_once_and_a_trickle_later() {
        let told = (1, Some(100));
        assert!(is_news(told, PERIOD, (1, Some(100 + (16 << 20)))));
        assert!(!is_news(told, PERIOD, (1, Some(200))));
        assert!(is_news(told, 4 * PERIOD, (1, Some(200))));
        assert!(!is_news(told, 4 * PERIOD, told));
        assert!(is_news(told, PERIOD, (2, Some(100))));
    }
}
