//! Heartbeats between pods, over mutual TLS.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use axum::extract::{Query, State};
use axum::{Json, routing};
use holdfast_api::names::port;
use holdfast_net::{INTERNAL_NAME, Identity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::Agent;
use crate::environment::{Connection, Link};
use crate::peers::Heartbeat;
use crate::protocol::Protocol;

const PATH: &str = "/v1/heartbeat";

pub struct TlsLink {
    pub identity: watch::Sender<Identity>,
}

#[derive(Serialize, Deserialize)]
struct Poll {
    /// The sequence number of the last answer.
    seen: u64,
}

impl TlsLink {
    pub async fn serve<P: Protocol>(&self, agent: &Arc<Agent<P>>) -> Result<()> {
        let answer = async |State(agent): State<Arc<Agent<P>>>, Query(poll): Query<Poll>| {
            Json(agent.answer(poll.seen).await)
        };
        let routes = P::routes().route(PATH, routing::get(answer)).with_state(agent.clone());
        holdfast_net::serve_changing(&self.identity, holdfast_net::listen(port::PEERS)?, routes)
            .await
    }
}

impl<B: DeserializeOwned> Link<B> for TlsLink {
    fn connect(&self, address: IpAddr, patience: Duration) -> Result<Box<dyn Connection<B>>> {
        Ok(Box::new(self.identity.borrow().client_of(address)?.connect_timeout(patience).build()?))
    }
}

#[async_trait]
impl<B: DeserializeOwned> Connection<B> for reqwest::Client {
    async fn ask(&self, seen: u64) -> Result<(u64, Heartbeat<B>)> {
        let request = self.get(format!("https://{INTERNAL_NAME}:{}{PATH}", port::PEERS));
        Ok(request.query(&Poll { seen }).send().await?.error_for_status()?.json().await?)
    }
}
