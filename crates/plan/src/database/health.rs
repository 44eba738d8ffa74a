//! A database's conditions.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::Record;
use holdfast_api::protocol::{Activity, Report};

use super::DatabaseView;
use super::durable::durable;
use crate::wait::Wait;

#[derive(Debug)]
pub struct Health {
    pub ready: Verdict,
    pub healthy: Verdict,
    pub durable: Verdict,
    /// The mode in force, which trails the spec's until the replicas allow it.
    pub mode: Option<Mode>,
}

pub fn health(view: &DatabaseView) -> Health {
    let ready = ready(view);
    let healthy = if ready.holds { healthy(view) } else { ready.clone() };
    let record = view.record();
    let durable = record
        .map_or(Verdict::no(Reason::NoData, "the database has no data yet"), |record| {
            durable(view, record)
        });
    Health { ready, healthy, durable, mode: record.map(|record| mode_in_force(view.mode, record)) }
}

fn ready(view: &DatabaseView) -> Verdict {
    let everyone =
        || view.instances.iter().map(|one| view.describe(one)).collect::<Vec<_>>().join("; ");
    if view.hibernated && view.serving().is_none() {
        return Verdict::no(Reason::Hibernated, "no instance runs until spec.hibernated is false");
    }
    if let Some(why) = &view.record_map.unreadable {
        return Verdict::no(Reason::RecordUnreadable, format!("{why}. {}", everyone()));
    }
    if let Some(task) = view.standby() {
        return super::standby::ready(view, task);
    }
    let Some(record) = view.record() else {
        let failed = |report: &Report| report.activity == Activity::BootstrapFailed;
        return match view.instances.iter().find(|one| view.report(one).is_some_and(failed)) {
            Some(instance) => Verdict::no(Reason::CreationFailed, view.describe(instance)),
            None => Verdict::no(Reason::Creating, everyone()),
        };
    };
    let primary = view.names.instance(record.primary.ordinal);
    match (view.serving(), record.election) {
        (Some(_), _) if let Some(why) = view.shortage() => Verdict::no(Reason::TooFewReplicas, why),
        (Some(report), _) if report.accounts.is_empty() => Verdict::no(
            Reason::ApplyingPasswords,
            format!("{primary} has yet to apply the Secrets' passwords"),
        ),
        (Some(Report { alarm: Some(alarm), .. }), _) => Verdict::no(Reason::QuotaFull, alarm),
        (Some(_), _) => Verdict::yes(Reason::Serving, format!("{primary} takes writes")),
        (None, _) if let Some(upgrade) = view.record_map.converting() => {
            Verdict::no(Reason::Upgrading, format!("to {}. {}", upgrade.major, everyone()))
        }
        (None, _)
            if view
                .instances
                .iter()
                .all(|one| view.report(one).is_some_and(|report| !report.has_data)) =>
        {
            Verdict::no(Reason::VolumesLost, Wait::NoSurvivor.explain(view.names))
        }
        (None, Some(claim)) => {
            Verdict::no(Reason::ChoosingPrimary, format!("{}. {}", claim.cause, everyone()))
        }
        (None, None) => {
            let stranded = |report: &Report| report.activity == Activity::NoQuorum;
            match view.instances.iter().find(|one| view.report(one).is_some_and(stranded)) {
                Some(survivor) => Verdict::no(Reason::QuorumLost, view.describe(survivor)),
                None => Verdict::no(Reason::NoPrimary, everyone()),
            }
        }
    }
}

fn healthy(view: &DatabaseView) -> Verdict {
    let wanted = || view.instances.iter().filter(|instance| instance.ordinal <= view.last);
    let down: Vec<_> = wanted()
        .filter(|one| !view.is_ready(one) || view.is_stale(one))
        .map(|one| view.describe(one))
        .collect();
    if down.is_empty() {
        Verdict::yes(Reason::Healthy, "every instance is ready")
    } else {
        Verdict::no(Reason::Degraded, down.join("; "))
    }
}

fn mode_in_force(wanted: Mode, record: &Record) -> Mode {
    let quorum = record.quorum();
    match wanted {
        _ if quorum.is_async() => Mode::Async,
        Mode::Strict if quorum.acks == 0 => Mode::Available,
        Mode::Async if quorum.acks > 0 => Mode::Strict,
        wanted => wanted,
    }
}
