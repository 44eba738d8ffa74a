//! An instance's metrics. None costs the server a query, so they come also while it is full or down.

use std::time::Duration;

use holdfast_api::protocol::PROTOCOL;
use holdfast_api::protocol::record::Epoch;
use holdfast_engine::Server;
use holdfast_net::metrics::{Labels, Page};
use holdfast_net::{Keyring, certificate};
use holdfast_plan::timers::Lag;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use crate::protocol::Protocol;
use crate::{Agent, sockets};

const PERIOD: Duration = Duration::from_millis(500);

/// What only the metrics need. It changes too often to be part of the world.
#[derive(Clone, Default)]
pub struct Measures {
    /// Its capacity, and what is used of that.
    pub volume: Option<(u64, u64)>,
    pub archived_until: Option<Timestamp>,
    certificates_end: Option<Timestamp>,
    lag: Option<Duration>,
    /// How often this agent has taken over: unplanned, and planned.
    takeovers: [u64; 2],
}

impl Measures {
    pub fn note_keys(&mut self, keys: &Keyring) {
        let own = certificate::expiry(&keys.own.certificate);
        self.certificates_end = own.into_iter().chain(keys.server_end()).min();
    }
}

pub async fn follow<P: Protocol>(agent: &Agent<P>) {
    let (mut lag, mut counted) = (Lag::default(), None::<Epoch>);
    loop {
        let (behind, takeover) = agent.read(|world| {
            let behind =
                world.positions().map(|(primary, own)| lag.observe(primary, own, world.now));
            let takeover = world.record().and_then(|record| {
                let is_new = *counted.get_or_insert(record.epoch) < record.epoch;
                let succession = record.succession.filter(|_| is_new && P::is_serving(world))?;
                counted = Some(record.epoch);
                (succession.from != world.ordinal).then_some(succession.cause)
            });
            (behind, takeover)
        });
        {
            let mut measures = agent.measures.lock();
            measures.lag = behind;
            if let Some(cause) = takeover {
                measures.takeovers[usize::from(cause.is_planned())] += 1;
            }
        }
        tokio::time::sleep(PERIOD).await;
    }
}

pub async fn page<P: Protocol>(agent: &Agent<P>) -> Page {
    let (kind, primary, ready, stale, epoch) = agent.read(|world| {
        let epoch = world.record().map(|record| record.epoch as f64);
        (world.config.kind, P::is_serving(world), P::is_ready(world), P::is_stale(world), epoch)
    });
    let port = holdfast_engine::engine(kind).port();
    let connections = sockets::open_on(port).await.ok().map(|open| open.len() as f64);
    let (measures, options) = (agent.measures.lock().clone(), &agent.options);
    let delay = measures.archived_until.map(|until| Timestamp::now().duration_since(until));

    let mut page = Page::new(vec![
        ("namespace", options.namespace.clone()),
        ("kind", kind.to_string()),
        ("database", options.database.clone()),
        ("pod", agent.names().instance(options.ordinal)),
    ]);
    for (name, help, value) in [
        ("instance_primary", "Whether it takes the writes", Some(f64::from(primary))),
        ("instance_ready", "Whether it serves clients", Some(f64::from(ready))),
        ("instance_stale", "Whether it is too far behind to serve reads", Some(f64::from(stale))),
        ("instance_epoch", "Raised by every change of primary", epoch),
        ("agent_protocol", "The version of what the agent speaks", Some(PROTOCOL.into())),
        (
            "replication_lag_seconds",
            "The age of the oldest write that this replica has not applied",
            measures.lag.map(|lag| lag.as_secs_f64()),
        ),
        ("connections", "Open TCP connections to the server's port", connections),
        (
            "connections_limit",
            "The most that the server takes",
            agent.server.connection_limit().map(|limit| limit as f64),
        ),
        (
            "volume_capacity_bytes",
            "The file system's size",
            measures.volume.map(|(all, _)| all as f64),
        ),
        (
            "volume_used_bytes",
            "What is not free of it",
            measures.volume.map(|(_, used)| used as f64),
        ),
        (
            "archive_delay_seconds",
            "How long ago the archive last had every commit",
            delay.map(|delay| delay.as_secs_f64().max(0.0)),
        ),
        (
            "certificate_expiry_timestamp_seconds",
            "When the first of its certificates ends",
            measures.certificates_end.map(|end| end.as_second() as f64),
        ),
    ] {
        page.gauge(name, help, value);
    }
    let failovers = Family::<Labels, Counter>::default();
    for (planned, count) in [false, true].into_iter().zip(measures.takeovers) {
        failovers.get_or_create(&vec![("planned", planned.to_string())]).inc_by(count);
    }
    page.add("failovers", "How often this instance has taken over", failovers);
    page
}
