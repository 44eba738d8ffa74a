//! A database's conditions.

use holdfast_api::condition::Verdict;
use holdfast_api::instance::{Activity, Report};
use holdfast_api::record::Record;
use holdfast_api::replication::Mode;

use super::Fleet;
use super::durable::durable;
use crate::wait::Wait;

/// Reasons of Ready that others act on.
pub const HIBERNATED: &str = "Hibernated";
pub const QUOTA_FULL: &str = "QuotaFull";
pub const QUORUM_LOST: &str = "QuorumLost";
pub const TOO_FEW_REPLICAS: &str = "TooFewReplicas";
pub const VOLUMES_LOST: &str = "VolumesLost";

#[derive(Debug)]
pub struct Health {
    pub ready: Verdict,
    pub healthy: Verdict,
    pub durable: Verdict,
    /// The mode in force, which trails the spec's until the replicas allow it.
    pub mode: Option<Mode>,
}

pub fn health(fleet: &Fleet) -> Health {
    let ready = ready(fleet);
    let healthy = if ready.holds { healthy(fleet) } else { ready.clone() };
    let record = fleet.record();
    let durable = record.map_or(Verdict::no("NoData", "the database has no data yet"), |record| {
        durable(fleet, record)
    });
    Health { ready, healthy, durable, mode: record.map(|record| mode_in_force(fleet.mode, record)) }
}

fn ready(fleet: &Fleet) -> Verdict {
    let everyone =
        || fleet.instances.iter().map(|one| fleet.describe(one)).collect::<Vec<_>>().join("; ");
    if fleet.hibernated && fleet.serving().is_none() {
        return Verdict::no(HIBERNATED, "no instance runs until spec.hibernated is false");
    }
    if let Some(why) = &fleet.board.unreadable {
        return Verdict::no("RecordUnreadable", format!("{why}. {}", everyone()));
    }
    if let Some(task) = fleet.standby() {
        return super::standby::ready(fleet, task);
    }
    let Some(record) = fleet.record() else {
        let failed = |report: &Report| report.activity == Activity::SeedFailed;
        return match fleet.instances.iter().find(|one| fleet.report(one).is_some_and(failed)) {
            Some(instance) => Verdict::no("CreationFailed", fleet.describe(instance)),
            None => Verdict::no("Creating", everyone()),
        };
    };
    let primary = fleet.names.instance(record.primary.ordinal);
    match (fleet.serving(), record.claim) {
        (Some(_), _) if let Some(why) = fleet.shortage() => Verdict::no(TOO_FEW_REPLICAS, why),
        (Some(report), _) if report.accounts.is_empty() => Verdict::no(
            "ApplyingPasswords",
            format!("{primary} has yet to apply the Secrets' passwords"),
        ),
        (Some(Report { alarm: Some(alarm), .. }), _) => Verdict::no(QUOTA_FULL, alarm),
        (Some(_), _) => Verdict::yes("Serving", format!("{primary} takes writes")),
        (None, _) if let Some(upgrade) = fleet.converting() => {
            Verdict::no("Upgrading", format!("to {}. {}", upgrade.major, everyone()))
        }
        (None, _)
            if fleet
                .instances
                .iter()
                .all(|one| fleet.report(one).is_some_and(|report| !report.has_data)) =>
        {
            Verdict::no(VOLUMES_LOST, Wait::NoSurvivor.explain(fleet.names))
        }
        (None, Some(claim)) => {
            Verdict::no("ChoosingPrimary", format!("{}. {}", claim.cause, everyone()))
        }
        (None, None) => {
            let stranded = |report: &Report| report.activity == Activity::NoQuorum;
            match fleet.instances.iter().find(|one| fleet.report(one).is_some_and(stranded)) {
                Some(survivor) => Verdict::no(QUORUM_LOST, fleet.describe(survivor)),
                None => Verdict::no("NoPrimary", everyone()),
            }
        }
    }
}

fn healthy(fleet: &Fleet) -> Verdict {
    let wanted = || fleet.instances.iter().filter(|instance| instance.ordinal <= fleet.last);
    let down: Vec<_> =
        wanted().filter(|one| !fleet.is_ready(one)).map(|one| fleet.describe(one)).collect();
    if down.is_empty() {
        Verdict::yes("Healthy", "every instance is ready")
    } else {
        Verdict::no("Degraded", down.join("; "))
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
