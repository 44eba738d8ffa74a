//! When an instance's volume may be deleted: to rebuild the instance, or to scale down.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::record::Record;

use super::rollout::{Action, hand_over, remove, volume_deleted};
use super::{DatabaseView, Instance, standby};

/// `None` unless the instance has lost its node or its volume.
pub(super) fn rebuild(
    view: &DatabaseView,
    instance: &Instance,
    actions: &mut Vec<Action>,
) -> Option<Verdict> {
    let ordinal = instance.ordinal;
    let name = view.names.instance(ordinal);
    if let Some(lost_for) =
        instance.lost_for.filter(|_| instance.claim.is_some() || instance.pod.is_some())
    {
        let due = lost_for >= view.rebuild_after;
        let begun = instance.claim.as_ref().is_none_or(|claim| claim.deleting);
        let is_needless = is_replaceable(view, instance) && is_spare(view, instance)
            || has_founded_nothing(view, instance);
        if begun || due && is_needless {
            actions.extend((!begun).then_some(Action::DeleteClaim(ordinal)));
            actions.extend(instance.pod.as_ref().map(|_| Action::AbandonPod(ordinal)));
            return Some(Verdict::yes(
                Reason::Rebuilding,
                format!("{name} is being rebuilt on a new volume"),
            ));
        }
        let when = if due && view.record().is_none() && view.standby().is_none() {
            "if you delete its claim, since nothing shows that its volume is empty".to_owned()
        } else if due {
            "once a primary, and a replica if one can, are known to have all its data".to_owned()
        } else {
            format!("after {}s (spec.failover.rebuildAfter)", view.rebuild_after.as_secs())
        };
        if instance.pod.is_some() {
            return Some(Verdict::yes(
                Reason::WaitingForNode,
                format!("{name} has lost its node or volume, and is rebuilt {when}"),
            ));
        }
    }
    None
}

/// A founder takes no write before its record is stored, and the others would wait for it for ever.
/// The record may have been rolled back, so one of them must say that it has never seen any.
fn has_founded_nothing(view: &DatabaseView, instance: &Instance) -> bool {
    let others =
        view.record_map.reports.iter().filter(|(ordinal, _)| **ordinal != instance.ordinal);
    view.record_map.founder == Some(instance.ordinal)
        && view.standby().is_none()
        && view.routed_epoch == 0
        && others.map(|(_, report)| report.epoch).max() == Some(0)
}

/// Whether a replica has caught up with the primary, or else none could. Until then this volume may
/// hold the only second copy, and its node may yet come back.
fn is_spare(view: &DatabaseView, instance: &Instance) -> bool {
    let Some(primary) = view.primary() else { return true };
    let streaming = view.report(primary).map_or(&[][..], |report| &report.streaming);
    let mut replicas = view.instances.iter().filter(|one| !view.is_primary(one));
    let is_up = |one: &&Instance| one.lost_for.is_none() && !volume_deleted(one);
    let has_data =
        |one: &Instance| view.record_map.reports.get(&one.ordinal).is_some_and(|its| its.has_data);
    let can_catch_up = |one: &Instance| match one.lost_for {
        // Of several that are lost, one goes first.
        Some(lost_for) => {
            volume_deleted(one) || one.ordinal < instance.ordinal && lost_for >= view.rebuild_after
        }
        // Whatever keeps an empty volume from being filled would keep another too.
        None if !has_data(one) => true,
        None => instance.lost_for < Some(view.rebuild_after.saturating_mul(2)),
    };
    replicas.clone().filter(is_up).any(|one| streaming.contains(&one.ordinal))
        || !replicas.any(|one| (one.ordinal <= view.last || has_data(one)) && can_catch_up(one))
}

/// Whether a live primary has every acknowledged write, so that this volume is not the last copy.
pub(super) fn is_replaceable(view: &DatabaseView, instance: &Instance) -> bool {
    if let Some(task) = view.standby() {
        return standby::is_replaceable(view, task, instance);
    }
    let (Some(record), Some(primary)) = (view.record(), view.primary()) else { return false };
    let alive = primary.lost_for.is_none()
        && primary.claim.as_ref().is_some_and(|claim| !claim.deleting)
        && primary.pod.as_ref().is_some_and(|pod| pod.ready)
        && view.report(primary).is_some_and(|report| report.member == Some(record.primary));
    // A record that has been rolled back may name a replica as the primary.
    let is_current = record.election.is_none() && view.routed_epoch <= record.epoch;
    alive && is_current && !view.is_primary(instance)
}

/// No other volume is given up under a primary whose own is being deleted, so this waits for none of them.
pub(super) fn leave_deleted_volume(
    view: &DatabaseView,
    record: &Record,
    actions: &mut Vec<Action>,
) -> Option<Verdict> {
    let primary = view.primary().filter(|primary| volume_deleted(primary))?;
    actions.push(hand_over(view, record)?);
    Some(Verdict::yes(
        Reason::RollingOut,
        format!("switching over from {}", view.describe(primary)),
    ))
}

/// Whether an instance that the config leaves out has lost its vote.
pub(super) fn is_unneeded(view: &DatabaseView, record: &Record, instance: &Instance) -> bool {
    // The primary must have seen that config, or it could give the seat back.
    view.serving().is_some_and(|report| report.revision == view.revision)
        && is_replaceable(view, instance)
        && !record.voters().any(|voter| voter.ordinal == instance.ordinal)
}

pub(super) fn scale_down(
    view: &DatabaseView,
    record: &Record,
    actions: &mut Vec<Action>,
) -> Option<Verdict> {
    let mut surplus = view.instances.iter().rev().filter(|instance| instance.ordinal > view.last);
    let instance = surplus.clone().find(|one| !view.is_primary(one)).or(surplus.next())?;
    let name = view.names.instance(instance.ordinal);
    let waiting = |what: &str| {
        Some(Verdict::yes(Reason::ScalingDown, format!("{name} is removed once {what}")))
    };

    if view.is_primary(instance) {
        actions.extend(hand_over(view, record));
        return waiting("another instance is the primary");
    }
    if !is_unneeded(view, record, instance) {
        return waiting("commits no longer rely on it");
    }
    remove(instance, actions);
    waiting("it has stopped")
}
