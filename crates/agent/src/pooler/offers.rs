//! Keeping a request open to every instance.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_api::database::pooler::{Offer, Poll, Serves};
use holdfast_api::names::port;
use holdfast_api::protocol::record::Ordinal;
use holdfast_net::INTERNAL_NAME;
use holdfast_plan::pooler::Heard;

use super::{PATH, Pooler, State};
use crate::peers::Listeners;

const RETRY: Duration = Duration::from_millis(100);

pub async fn listen(pooler: &Arc<Pooler>) {
    let wanted = |state: &State| {
        let known =
            state.addresses.iter().filter(|(ordinal, _)| state.config.peers.contains(ordinal));
        Vec::from_iter(known.map(|(ordinal, address)| (*ordinal, *address)))
    };
    let (mut listeners, mut changes) = (Listeners::default(), pooler.state.subscribe());
    loop {
        let changed = changes.wait_for(|state| !listeners.are(&wanted(state))).await;
        let Ok(instances) = changed.map(|state| wanted(&state)) else { return };
        // An instance with another address is in another pod.
        pooler.state.send_modify(|state| {
            state.heard.retain(|ordinal, (address, _)| instances.contains(&(*ordinal, *address)));
        });
        listeners.keep(instances, |ordinal, address| listen_to(pooler.clone(), ordinal, address));
    }
}

async fn listen_to(pooler: Arc<Pooler>, ordinal: Ordinal, address: IpAddr) {
    let mut heard_at = Instant::now();
    loop {
        let Err(error) = converse(&pooler, ordinal, address, &mut heard_at).await;
        pooler.state.send_if_modified(|state| {
            let is_overdue = heard_at.elapsed() >= state.config.failover_after();
            let fell_silent =
                state.heard.get_mut(&ordinal).filter(|(_, heard)| is_overdue && !heard.is_silent);
            let Some((_, heard)) = fell_silent else { return false };
            tracing::info!(instance = ordinal, "lost an instance: {error:#}");
            heard.is_silent = true;
            true
        });
        tokio::time::sleep(RETRY).await;
    }
}

async fn converse(
    pooler: &Pooler,
    ordinal: Ordinal,
    address: IpAddr,
    heard_at: &mut Instant,
) -> Result<Infallible> {
    let client = pooler.state.borrow().identity.client_of(address)?.build()?;
    let url = format!("https://{INTERNAL_NAME}:{}{PATH}", port::PEERS);
    let mut seen = None::<Offer>;
    loop {
        let (is_in_use, patience) = {
            let state = pooler.state.borrow();
            (state.in_use.contains(&address), state.config.failover_after())
        };
        let released =
            !is_in_use && seen.as_ref().is_some_and(|offer| offer.serves == Serves::Nothing);
        let poll = Poll { pooler: pooler.id.clone(), seen, released };
        let request = client.post(&url).json(&poll).timeout(patience);
        let offer: Offer = request.send().await?.error_for_status()?.json().await?;
        ensure!(offer.ordinal == ordinal, "another instance has its address now");
        if poll.seen.as_ref() != Some(&offer) {
            let heard = Heard { offer: offer.clone(), is_silent: false };
            pooler.state.send_modify(|state| drop(state.heard.insert(ordinal, (address, heard))));
        }
        (seen, *heard_at) = (Some(offer), Instant::now());
    }
}
