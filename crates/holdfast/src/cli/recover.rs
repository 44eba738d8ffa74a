//! `holdfast recover`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::Restore;
use holdfast_api::backup::Target;
use holdfast_api::backup::restore::{Choice, RestoreSpec};
use holdfast_api::condition::{self, READY, Reason};
use holdfast_api::names::Names;
use holdfast_api::protocol::record::{Cause, Epoch, Record, Request, Switch};
use holdfast_api::protocol::{Activity, RecordMap};
use holdfast_engine::Topology;
use holdfast_plan::wait::Wait;
use kube::ResourceExt;
use kube::api::PostParams;

use super::agents::Agents;
use super::session::{self, Database, Session};
use super::status::one_line;
use super::wait::{self, Check};
use super::{backup, restore};

#[derive(clap::Args)]
pub struct Recover {
    /// The Etcd
    name: String,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
    /// How long to wait for the new cluster
    #[arg(long, default_value = "1h", value_parser = wait::parse_timeout)]
    timeout: Duration,
}

impl Recover {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (database, name) = (session.database(&self.name).await?, &self.name);
        ensure!(
            matches!(holdfast_engine::engine(database.kind).topology(), Topology::Raft(_)),
            "this is for etcd: for a {}, see `holdfast switchover --force`",
            database.kind
        );
        let agents = Agents { session, names: Names(name) };
        let record_map = agents.record_map().await?;
        let reason = condition::reason(&database.status.conditions, READY);
        ensure!(
            !matches!(
                reason,
                Some(
                    Reason::Serving
                        | Reason::WaitingForService
                        | Reason::QuotaFull
                        | Reason::TooFewReplicas
                )
            ) || is_leader_refuted(&record_map),
            "{name} has a quorum, and replaces lost members by itself: see `holdfast status {name}`"
        );
        ensure!(
            !record_map.reports.is_empty(),
            "no member has said what it holds yet: see `holdfast status {name}`"
        );
        if reason == Some(Reason::VolumesLost)
            || !record_map.reports.values().any(|report| report.has_data)
        {
            return self.restore(&agents, &database).await;
        }

        agents.confirm(&warning(&database), self.yes)?;
        let before = match record_map.record {
            Some(record) => record,
            None => agents.recover_record(None, self.timeout).await?,
        };
        agents
            .request(
                Request { epoch: before.epoch, cause: Cause::Forced, to: None },
                Duration::ZERO,
            )
            .await?;
        let record = wait::until(self.timeout, async || {
            outcome(agents.names, &agents.record_map().await?, before.epoch)
        })
        .await?;
        let Some(record) = record else { return self.restore(&agents, &database).await };
        let revision = record.origin.position.as_deref().unwrap_or("?");
        let source = match &record.origin.backup_id {
            Some(_) => "the archive, which was further than any volume".into(),
            None => format!("the volume of {}", agents.names.instance(record.primary.ordinal)),
        };
        let mut text = format!(
            "{name} takes writes again, with the data of {source}, up to revision {}. Any later write is lost.\n\
             The other members join by themselves.",
            one_line(revision)
        );
        if let Some(Switch { parents, unused_archive: Some(why), .. }) = &record.switch {
            text += &one_line(&format!(
                " The archive may hold later writes, in the lineage {}, and could not be used: {why}",
                parents.join(", ")
            ));
        }
        session.format.print(&record.origin, &text)
    }

    async fn restore(&self, agents: &Agents<'_>, database: &Database) -> Result<()> {
        let session = agents.session;
        let repository = backup::choose_repository(session, database.archive()).await;
        let repository = repository.with_context(|| {
            format!("no volume holds the data, and it is unclear where its backups are, so run `holdfast restore {} --in-place`", self.name)
        })?;
        let warning = format!(
            "No volume holds the data, so it is restored from the Repository {repository}. Any write that had not reached that is lost."
        );
        agents.confirm(&warning, self.yes)?;
        let choice = Choice { repository: Some(repository), ..Choice::default() };
        let mut request = Restore::new(
            "",
            RestoreSpec { target: Target::new(database.kind, &self.name), choice, undo: None },
        );
        request.metadata = session::named_or_dated(None, &self.name);
        let created = session.api().create(&PostParams::default(), &request).await?;
        restore::in_place::follow(session, &created.name_any(), self.timeout).await
    }
}

fn warning(database: &Database) -> String {
    let archive = database.archive().map_or(String::new(), |name| {
        format!(", or from the archive in {name} if that is further")
    });
    format!(
        "Now: {}\n\
         A recovery makes a new cluster from the most advanced volume that answers{archive}.\n\
         Acknowledged writes that it has not applied are lost, which may be the last few even if it was well. Watchers are told that their revision is compacted.\n\
         Make sure that the missing members are really stopped: cut off together, they would go on taking writes.",
        one_line(database.why_not(READY).unwrap_or("there is no quorum"))
    )
}

/// Status is as old as the operator's last look. A live leader would not list a follower that has lost it.
fn is_leader_refuted(record_map: &RecordMap) -> bool {
    let leader = record_map
        .record
        .as_ref()
        .and_then(|record| record_map.reports.get(&record.primary.ordinal));
    let is_stranded = |ordinal: &u8| {
        record_map.reports.get(ordinal).is_some_and(|report| report.activity == Activity::NoQuorum)
    };
    leader.is_none_or(|leader| {
        leader.activity != Activity::Serving || leader.streaming.iter().any(is_stranded)
    })
}

/// It is done with no record if no volume that answers has data.
fn outcome(names: Names, record_map: &RecordMap, before: Epoch) -> Result<Check<Option<Record>>> {
    let record = record_map.record.as_ref().context("the record has gone")?;
    if record.founded() <= before && record.election.is_none() {
        ensure!(
            record.epoch == before && record_map.request.is_some(),
            "the members have found a leader, so nothing was changed"
        );
        ensure!(
            record_map.clone().without_expired_request(jiff::Timestamp::now()).request.is_some(),
            "no member has answered, so nothing was changed"
        );
    }
    let no_survivor = Wait::NoSurvivor.explain(names);
    if record.election.is_some()
        && record_map.reports.values().any(|report| report.message == no_survivor)
    {
        return Ok(Check::Done(None));
    }
    let report =
        record_map.reports.get(&record.primary.ordinal).filter(|report| report.epoch > before);
    Ok(match report {
        Some(report) if report.activity == Activity::Serving => Check::Done(Some(record.clone())),
        Some(report) if report.activity == Activity::BootstrapFailed => {
            bail!("{}", one_line(&report.message))
        }
        Some(report) => Check::unfinished(&report.message, report.progress.clone()),
        None => {
            let states = record_map.reports.iter().map(|(ordinal, report)| {
                format!("{}: {}", names.instance(*ordinal), report.message)
            });
            Check::Waiting(states.collect::<Vec<_>>().join("; "))
        }
    })
}
