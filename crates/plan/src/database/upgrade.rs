//! The operator's decisions about a major upgrade, from when it has been checked.

use std::time::Duration;

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::Activity;
use holdfast_api::protocol::record::Epoch;
use holdfast_api::protocol::upgrade::Upgrade;

use super::rollout::{self, Action, Plan, volume_deleted};
use super::{DatabaseView, Instance};

/// Until the primary's new pod runs, which leaves time to pull an image.
const PATIENCE: Duration = Duration::from_secs(600);
/// A pod of the primary that cannot start has taken writes away, and is not waited for as long.
const PATIENCE_WITHOUT_WRITES: Duration = Duration::from_secs(60);

impl DatabaseView<'_> {
    fn runs_new_image(&self, instance: &Instance) -> bool {
        self.report(instance).is_some_and(|report| report.activity == Activity::OtherVersion)
    }
}

/// What an upgrade that has been checked waits for.
pub fn obstacle(view: &DatabaseView) -> Option<Verdict> {
    if let Some(opening) = view.closed_until {
        return Some(rollout::waiting_for_window(opening));
    }
    let is_down = |one: &&Instance| !view.is_ready(one) || volume_deleted(one);
    let is_settled = view.record().is_some_and(|record| {
        record.established == record.epoch
            && view.record_map.request.is_none_or(|request| request.epoch != record.epoch)
    });
    let what = match view.instances.iter().find(is_down) {
        Some(down) => view.describe(down),
        None if view.serving().is_some_and(|report| !report.slots.is_empty()) => {
            "the logical replication slots to be dropped".into()
        }
        None if view.record_map.vacating.is_some() => "a replica's move to a new volume".into(),
        None if is_settled => return None,
        None => "a switchover".into(),
    };
    Some(Verdict::yes(Reason::Upgrading, format!("the upgrade waits for {what}")))
}

/// Why a conversion that began in `epoch`, `age` ago, is given up.
pub fn failure(view: &DatabaseView, epoch: Epoch, age: Duration) -> Option<String> {
    let (record, primary) = (view.record()?, view.primary()?);
    let is_stuck = primary.pod.as_ref().is_some_and(|pod| pod.problem.is_some());
    match view.report(primary).and_then(|report| report.upgrade_failure.clone()) {
        Some(why) => Some(why),
        None if record.epoch != epoch || record.election.is_some() => {
            Some("the primary changed meanwhile".into())
        }
        None if primary.lost_for.is_some() => Some("the primary lost its node or volume".into()),
        None if is_stuck && age > PATIENCE_WITHOUT_WRITES => Some(view.describe(primary)),
        None if age > PATIENCE && !view.runs_new_image(primary) => {
            let late = view.instances.iter().filter(|one| !view.runs_new_image(one));
            let late: Vec<_> = late.map(|one| view.describe(one)).collect();
            Some(format!("its pods did not start in ten minutes ({})", late.join("; ")))
        }
        None => None,
    }
}

/// The replicas that commits can do without go first, and the rest together with the primary.
pub(super) fn replace_pods(view: &DatabaseView, upgrade: &Upgrade) -> Plan {
    let (build, mut actions) = (&upgrade.build, Vec::new());
    let bare = view.instances.iter().filter(|one| one.pod.is_none() && one.claim.is_some());
    actions.extend(bare.filter(|one| !volume_deleted(one)).map(|one| Action::CreatePod {
        ordinal: one.ordinal,
        requested: build.requested.clone(),
        image: build.resolved.clone(),
    }));

    let is_old =
        |one: &&Instance| one.pod.as_ref().is_some_and(|pod| pod.outdated && !pod.deleting);
    let old: Vec<_> = view.instances.iter().filter(is_old).collect();
    // One that has not heard of the upgrade would hand over, or take over.
    let all_know =
        old.iter().all(|one| view.report(one).is_some_and(|its| its.revision == view.revision));
    let needed = view.record().map_or(0, |record| record.quorum().acks);
    let spare: Vec<_> =
        view.instances.iter().filter(|one| !view.is_primary(one)).skip(needed).collect();
    let is_interrupted = !old.iter().any(|one| view.is_primary(one));
    let going = match is_interrupted || spare.iter().all(|one| view.runs_new_image(one)) {
        true => old,
        false => spare.into_iter().filter(is_old).collect(),
    };
    if all_know {
        actions.extend(going.iter().map(|one| Action::DeletePod(one.ordinal)));
    }
    let state = view.primary().map_or(String::new(), |primary| view.describe(primary));
    let message = format!("the pods are being replaced for PostgreSQL {}. {state}", upgrade.major);
    Plan { actions, progressing: Verdict::yes(Reason::Upgrading, message) }
}
