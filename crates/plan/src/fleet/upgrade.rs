//! The operator's decisions about a major upgrade, from when it has been checked.

use std::time::Duration;

use holdfast_api::condition::Verdict;
use holdfast_api::instance::Activity;
use holdfast_api::record::Epoch;
use holdfast_api::upgrade::Upgrade;

use super::rollout::{self, Action, Plan, volume_deleted};
use super::{Fleet, Instance};

/// Until the primary's new pod runs, which leaves time to pull an image.
const PATIENCE: Duration = Duration::from_secs(600);
/// A pod of the primary that cannot start has taken writes away, and is not waited for as long.
const PATIENCE_WITHOUT_WRITES: Duration = Duration::from_secs(60);

impl Fleet<'_> {
    /// The upgrade that has the pods to itself.
    pub(super) fn converting(&self) -> Option<&Upgrade> {
        self.board.upgrade.as_ref().filter(|upgrade| upgrade.is_converting())
    }

    fn runs_new_image(&self, instance: &Instance) -> bool {
        self.report(instance).is_some_and(|report| report.activity == Activity::OtherVersion)
    }
}

/// What an upgrade that has been checked waits for.
pub fn obstacle(fleet: &Fleet) -> Option<Verdict> {
    if let Some(opening) = fleet.closed_until {
        return Some(rollout::waiting_for_window(opening));
    }
    let is_down = |one: &&Instance| !fleet.is_ready(one) || volume_deleted(one);
    let is_settled = fleet.record().is_some_and(|record| {
        record.established == record.epoch
            && fleet.board.request.is_none_or(|request| request.epoch != record.epoch)
    });
    let what = match fleet.instances.iter().find(is_down) {
        Some(down) => fleet.describe(down),
        None if fleet.serving().is_some_and(|report| !report.slots.is_empty()) => {
            "the logical replication slots to be dropped".into()
        }
        None if fleet.board.vacating.is_some() => "a replica's move to a new volume".into(),
        None if is_settled => return None,
        None => "a switchover".into(),
    };
    Some(Verdict::yes("Upgrading", format!("the upgrade waits for {what}")))
}

/// Why a conversion that began in `epoch`, `age` ago, is given up.
pub fn failure(fleet: &Fleet, epoch: Epoch, age: Duration) -> Option<String> {
    let (record, primary) = (fleet.record()?, fleet.primary()?);
    let is_stuck = primary.pod.as_ref().is_some_and(|pod| pod.problem.is_some());
    match fleet.report(primary).and_then(|report| report.upgrade_failure.clone()) {
        Some(why) => Some(why),
        None if record.epoch != epoch || record.claim.is_some() => {
            Some("the primary changed meanwhile".into())
        }
        None if primary.lost_for.is_some() => Some("the primary lost its node or volume".into()),
        None if is_stuck && age > PATIENCE_WITHOUT_WRITES => Some(fleet.describe(primary)),
        None if age > PATIENCE && !fleet.runs_new_image(primary) => {
            let late = fleet.instances.iter().filter(|one| !fleet.runs_new_image(one));
            let late: Vec<_> = late.map(|one| fleet.describe(one)).collect();
            Some(format!("its pods did not start in ten minutes ({})", late.join("; ")))
        }
        None => None,
    }
}

/// The replicas that commits can do without go first, and the rest together with the primary.
pub(super) fn replace_pods(fleet: &Fleet, upgrade: &Upgrade) -> Plan {
    let (build, mut actions) = (&upgrade.build, Vec::new());
    let bare = fleet.instances.iter().filter(|one| one.pod.is_none() && one.claim.is_some());
    actions.extend(bare.filter(|one| !volume_deleted(one)).map(|one| Action::CreatePod {
        ordinal: one.ordinal,
        requested: build.requested.clone(),
        image: build.resolved.clone(),
    }));

    let is_old =
        |one: &&Instance| one.pod.as_ref().is_some_and(|pod| pod.outdated && !pod.deleting);
    let old: Vec<_> = fleet.instances.iter().filter(is_old).collect();
    // One that has not heard of the upgrade would hand over, or take over.
    let all_know =
        old.iter().all(|one| fleet.report(one).is_some_and(|its| its.revision == fleet.revision));
    let needed = fleet.record().map_or(0, |record| record.quorum().acks);
    let spare: Vec<_> =
        fleet.instances.iter().filter(|one| !fleet.is_primary(one)).skip(needed).collect();
    let is_interrupted = !old.iter().any(|one| fleet.is_primary(one));
    let going = match is_interrupted || spare.iter().all(|one| fleet.runs_new_image(one)) {
        true => old,
        false => spare.into_iter().filter(is_old).collect(),
    };
    if all_know {
        actions.extend(going.iter().map(|one| Action::DeletePod(one.ordinal)));
    }
    let state = fleet.primary().map_or(String::new(), |primary| fleet.describe(primary));
    let message = format!("the pods are being replaced for PostgreSQL {}. {state}", upgrade.major);
    Plan { actions, progressing: Verdict::yes("Upgrading", message) }
}
