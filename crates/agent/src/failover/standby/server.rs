//! The leader of a standby that streams from a server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_api::database::standby::Remote;
use holdfast_engine::Link;

use super::promotion::Parting;
use super::{Agent, PACE, engine, is_to_promote, keep_up, look, say, start};
use crate::repository;

/// How often a source that does not stream is asked why.
const DIAGNOSIS_PACE: Duration = Duration::from_secs(3);
const CHECK_PACE: Duration = Duration::from_secs(30);
/// A source that takes a connection and then says nothing must not hold up a promotion.
pub const SOURCE_PATIENCE: Duration = Duration::from_secs(5);

/// Returns once it is to be promoted.
pub async fn lead(agent: &Arc<Agent>, remote: &Remote, slot: Option<&str>) -> Result<Parting> {
    let standby = engine(agent)?;
    let link = async || {
        standby.link_to_server(remote, slot, &repository::secret(agent, &remote.secret).await?)
    };
    let mut current = match link().await {
        Ok(link) => Some(link),
        // The Secret may have gone with the source.
        Err(_) if super::has_copy(agent) => None,
        Err(error) => return Err(error),
    };
    let copy = async {
        say(agent, "checking and copying the source");
        standby.copy_server(&link().await?).await
    };
    start(agent, current.as_ref(), copy).await?;
    let is_clone =
        agent.read(|world| world.config.standby.as_ref().is_some_and(|task| task.is_clone));
    if is_clone {
        say(agent, "checking the copy");
        return standby.check_copy().await.map(|()| Parting::Clone);
    }

    let (mut trouble, mut diagnosed_at) = (None, Instant::now());
    let check = async {
        while !agent.read(|world| world.own.standby.lacking == Some(None)) {
            agent.until(|world| world.stands_by().then_some(())).await;
            let lacking = standby.check_copy().await.err().map(|error| format!("{error:#}"));
            agent.update(|world| world.own.standby.lacking = Some(lacking));
            // The check itself may have failed, as when the server restarted.
            tokio::time::sleep(CHECK_PACE).await;
        }
    };
    look(agent, None).await?;
    let watch = async {
        loop {
            let standing = look(agent, trouble.clone()).await?;
            keep_up(agent, current.as_ref(), true).await?;
            if agent.read(is_to_promote) {
                return anyhow::Ok(());
            }
            if standing.is_some_and(|standing| standing.receiving) {
                (trouble, diagnosed_at) = (None, Instant::now());
            } else if diagnosed_at.elapsed() > DIAGNOSIS_PACE {
                // Its Secret may have changed.
                let diagnosis = async {
                    let fresh = link().await?;
                    if current.as_ref() != Some(&fresh) {
                        standby.follow(Some(&fresh)).await?;
                    }
                    diagnose(agent, current.insert(fresh)).await
                };
                let why = diagnosis.await.err().map(|error| format!("{error:#}"));
                (trouble, diagnosed_at) = (why.or(standby.complaint()), Instant::now());
            }
            agent.until_or(PACE, is_to_promote).await;
        }
    };
    tokio::select! {
        watched = watch => watched?,
        never = async { check.await; std::future::pending().await } => never,
    }
    Ok(current.map_or(Parting::Unknown("its Secret cannot be used".into()), Parting::Server))
}

/// Notes where the source's log ends, if it is still that of this copy.
pub async fn ask_for_end(agent: &Agent, link: &Link) -> Result<u64> {
    let answer = tokio::time::timeout(SOURCE_PATIENCE, engine(agent)?.identify(link)).await;
    let (system, end) = answer.map_err(|_| anyhow::anyhow!("it does not answer"))??;
    let own = agent.read(|world| world.own.standby.standing.map(|standing| standing.system));
    ensure!(
        own.is_none_or(|own| own == system),
        "it holds other data than was copied: correct spec.standby, or create the standby anew"
    );
    agent.update(|world| world.own.standby.known_end = world.own.standby.known_end.max(end));
    Ok(end)
}

async fn diagnose(agent: &Agent, link: &Link) -> Result<()> {
    ask_for_end(agent, link).await?;
    ensure!(
        !agent.server.lacks_log(),
        "it no longer has the log that the standby needs: create the standby anew, with spec.standby.slot"
    );
    tokio::time::timeout(SOURCE_PATIENCE, engine(agent)?.ensure_slot(link)).await?
}
