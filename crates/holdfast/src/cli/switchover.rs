//! `holdfast switchover`. It asks the agents directly, so it works without the operator.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::condition::READY;
use holdfast_api::names::Names;
use holdfast_api::protocol::record::{Cause, Epoch, Ordinal, Record, Request};
use holdfast_api::protocol::{Activity, RecordMap};
use holdfast_engine::Topology;
use serde_json::json;

use super::agents::Agents;
use super::session::Session;
use super::wait::{self, Check};

#[derive(clap::Args)]
pub struct Switchover {
    /// The database
    name: String,
    /// The instance to promote [default: the replica that can serve soonest; with --force, the most advanced]
    #[arg(long, value_name = "POD")]
    to: Option<String>,
    /// Promote an instance even if it may lack acknowledged writes
    #[arg(long)]
    force: bool,
    /// With --force, do not ask first
    #[arg(long, requires = "force")]
    yes: bool,
    /// How long to wait for a replica to catch up, and for the new primary
    #[arg(long, default_value = "5m", value_parser = wait::parse_timeout)]
    timeout: Duration,
}

impl Switchover {
    pub async fn run(self, session: &Session) -> Result<()> {
        let database = session.database(&self.name).await?;
        let names = Names(&self.name);
        ensure!(
            !self.force
                || matches!(
                    holdfast_engine::engine(database.kind).topology(),
                    Topology::Primary(_)
                ),
            "etcd elects its own leader while it has a quorum: without one, run `holdfast recover {}`",
            self.name
        );
        let agents = Agents { session, names };
        let record_map = agents.record_map().await?;
        let to = self.to.as_ref().map(|pod| {
            let ordinal = names.ordinal(pod).filter(|ordinal| {
                record_map.reports.get(ordinal).is_some_and(|report| report.has_data)
            });
            ordinal
                .with_context(|| format!("{pod} is not an instance of {} that has data", self.name))
        });
        let to = to.transpose()?;

        if self.force {
            agents.confirm(
                &warning(names, record_map.record.as_ref(), database.why_not(READY)),
                self.yes,
            )?;
        }
        let patience = if self.force { Duration::ZERO } else { self.timeout };
        let ask = async |epoch, cause| {
            agents.request(Request { epoch, cause, to }, patience).await.map(|()| epoch)
        };
        let epoch = match &record_map.record {
            Some(record) if self.force => ask(record.epoch, Cause::Forced).await?,
            Some(record) => {
                check(names, &record_map, record, to)?;
                ask(record.epoch, Cause::Requested).await?
            }
            None if self.force => {
                let known =
                    record_map.reports.values().map(|report| report.epoch).max().unwrap_or(0);
                let record = agents.recover_record(to, self.timeout).await?;
                match (record.election, record.succession) {
                    (Some(claim), _) if claim.cause == Cause::Forced => record.epoch,
                    (None, Some(last)) if last.cause == Cause::Forced && record.epoch > known => {
                        known
                    }
                    _ => ask(record.epoch, Cause::Forced).await?,
                }
            }
            None => bail!("{} has no primary yet: see `holdfast status {0}`", self.name),
        };

        let primary = wait::until(self.timeout, async || self.outcome(&agents, epoch).await).await;
        if primary.is_err() {
            withdraw(&agents, Request { epoch, cause: Cause::Requested, to }).await?;
        }
        let primary = primary?;
        ensure!(
            to.is_none_or(|to| to == primary),
            "{} became the primary instead, as the safe choice",
            names.instance(primary)
        );
        let primary = names.instance(primary);
        session.format.print(&json!({"primary": primary}), &format!("{primary} is the primary."))
    }

    async fn outcome(&self, agents: &Agents<'_>, before: Epoch) -> Result<Check<Ordinal>> {
        let record_map = agents.record_map().await?;
        let record = record_map.record.as_ref().context("the record has gone")?;
        let primary = record.primary.ordinal;
        if record.epoch == before && record.election.is_none() && record_map.request.is_none() {
            bail!(
                "the primary found no replica to hand over to: see `holdfast status {}`",
                self.name
            );
        }
        let report = record_map.reports.get(&primary).filter(|report| report.epoch == record.epoch);
        let serving = report.is_some_and(|report| report.activity == Activity::Serving);
        Ok(match report {
            Some(report) if record.epoch == before && record.election.is_none() && serving => {
                Check::Waiting(format!(
                    "{}: {}",
                    Names(&self.name).instance(primary),
                    report.message
                ))
            }
            _ if record.epoch == before => {
                Check::Waiting("waiting for the agents to choose a primary".into())
            }
            // Under Strict, a lone survivor takes writes only once it has a replica again.
            _ if serving
                || self.force && record.quorum().voters.is_empty() && record.quorum().acks > 0 =>
            {
                Check::Done(primary)
            }
            Some(report) => Check::Waiting(format!(
                "{}: {}",
                Names(&self.name).instance(primary),
                report.message
            )),
            None => Check::Waiting("waiting for the new primary".into()),
        })
    }
}

/// Fails with the reason if the primary has not begun to hand over, so that it does not do so later.
async fn withdraw(agents: &Agents<'_>, request: Request) -> Result<()> {
    let still_serving = |record_map: &RecordMap| {
        let is_at_rest = record_map.record.as_ref()?.election.is_none();
        let report = record_map.primary_report()?;
        (is_at_rest && report.activity == Activity::Serving && record_map.request == Some(request))
            .then(|| report.message.clone())
    };
    match agents.withdraw(still_serving).await? {
        Some(state) => bail!(
            "the switchover is called off: try again later, or with a longer --timeout, and look for a reader that holds up the replica. Until now, the state was: {state}"
        ),
        None => Ok(()),
    }
}

fn check(names: Names, record_map: &RecordMap, record: &Record, to: Option<Ordinal>) -> Result<()> {
    let primary = names.instance(record.primary.ordinal);
    ensure!(to != Some(record.primary.ordinal), "{primary} is the primary already");
    let report = record_map.reports.get(&record.primary.ordinal);
    let report =
        report.filter(|report| report.activity == Activity::Serving && record.election.is_none());
    let report = report.with_context(|| {
        format!(
            "{primary} is not serving, so it cannot hand over: see `holdfast status {}`",
            names.0
        )
    })?;
    match to {
        Some(to) => ensure!(
            report.streaming.contains(&to),
            "{} is not streaming from {primary}",
            names.instance(to)
        ),
        None => ensure!(!report.streaming.is_empty(), "no replica is streaming from {primary}"),
    }
    Ok(())
}

fn warning(names: Names, record: Option<&Record>, why_not_ready: Option<&str>) -> String {
    let state = why_not_ready
        .map_or("The database is Ready, so a plain switchover would lose nothing.".into(), |why| {
            format!("Now: {why}")
        });
    let holders = record.map_or("the volumes that do not answer".into(), |record| {
        let acks = record.quorum().acks;
        format!("{} and {acks} of its replicas", names.instance(record.primary.ordinal))
    });
    format!(
        "{state}\n\
         Forcing promotes an instance that answers, whether or not it has every acknowledged write.\n\
         The latest writes are certain to be only on {holders}. Any that the promoted instance lacks may be lost \
         for good: the other volumes are rewound when they return.\n\
         Make sure that the old primary is really stopped. Under Strict, writes resume only once a second \
         instance has joined, or durability is set to Available."
    )
}
