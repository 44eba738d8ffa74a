//! The operator's decisions about a standby. It takes no writes, so its copies never diverge, and
//! any of them can lead until one is promoted.

use holdfast_api::condition::Verdict;
use holdfast_api::quantity;
use holdfast_api::record::Position;
use holdfast_api::standby::{Report, Task};

use super::rollout::{self, Action, UP_TO_DATE, volume_deleted};
use super::{Fleet, Instance};

impl Fleet<'_> {
    /// What it follows, until it has a record.
    pub fn standby(&self) -> Option<&Task> {
        self.board.standby.as_ref().filter(|_| self.record().is_none())
    }

    fn standing(&self, instance: &Instance) -> Option<&Report> {
        self.report(instance)?.standby.as_ref()
    }

    pub(super) fn follows(&self, instance: &Instance) -> bool {
        is_up(instance) && self.standing(instance).is_some_and(|report| report.follows)
    }

    fn leader(&self, task: &Task) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.ordinal == task.leader)
    }

    /// How far the instance's copy is, if it runs.
    fn copy(&self, instance: &Instance) -> Option<Position> {
        self.standing(instance).filter(|_| is_up(instance))?.position
    }
}

fn is_up(instance: &Instance) -> bool {
    instance.lost_for.is_none()
        && instance.pod.as_ref().is_some_and(|pod| pod.ready && !pod.deleting)
}

/// The task with the leader that it should have, pinned once that is ready to be promoted.
pub fn steer(fleet: &Fleet, task: Task) -> Task {
    let leader = fleet.leader(&task);
    let report = leader.and_then(|leader| fleet.standing(leader));
    let has_lost_its_copy = leader.is_none_or(|one| one.claim.is_none() || volume_deleted(one))
        || report.is_some_and(|report| report.position.is_none());
    let is_away = task.leader > fleet.last || leader.is_some_and(|one| one.lost_for.is_some());
    let others = fleet.instances.iter().filter(|one| {
        one.ordinal != task.leader && one.ordinal <= fleet.last && !volume_deleted(one)
    });
    let is_willing = task.promote && report.is_some_and(|report| report.may_promote);
    // An earlier leader may have come back with more of the log.
    let is_behind = |other: Position| {
        is_willing
            && report
                .and_then(|report| report.position)
                .is_some_and(|own| own.offset < other.offset)
    };
    match others.filter_map(|one| Some((fleet.copy(one)?, one.ordinal))).max() {
        Some((best, leader))
            if has_lost_its_copy || !task.pinned && (is_away || is_behind(best)) =>
        {
            Task { leader, pinned: false, ..task }
        }
        _ => {
            let has_turned_back =
                !task.promote && report.is_some_and(|report| report.follows && !report.may_promote);
            Task { pinned: task.pinned && !has_turned_back || is_willing, ..task }
        }
    }
}

pub(super) fn is_replaceable(fleet: &Fleet, task: &Task, instance: &Instance) -> bool {
    let is_sound = |leader: &Instance| fleet.copy(leader).is_some() && !volume_deleted(leader);
    instance.ordinal != task.leader && fleet.leader(task).is_some_and(is_sound)
}

pub(super) fn ready(fleet: &Fleet, task: &Task) -> Verdict {
    let (leader, source) = (fleet.leader(task), &task.source);
    let state = leader.map_or(String::new(), |leader| fleet.describe(leader));
    match leader.and_then(|leader| fleet.standing(leader)) {
        Some(Report { position: None, trouble: Some(why), .. }) => {
            Verdict::no("SourceUnusable", format!("cannot copy {source}: {why}"))
        }
        _ if task.pinned && leader.is_some_and(|leader| leader.lost_for.is_some()) => Verdict::no(
            "Promoting",
            format!("{state}. If it is gone for good, delete its claim, and another is promoted"),
        ),
        Some(Report { position: Some(_), .. }) if task.promote => Verdict::no("Promoting", state),
        Some(Report { position: Some(_), .. }) => Verdict::no(
            "Standby",
            format!("it follows {source}, and takes writes once spec.standby is removed"),
        ),
        _ => Verdict::no("Creating", state),
    }
}

/// The condition Following, unless it is no standby.
pub fn following(fleet: &Fleet) -> Option<Verdict> {
    let task = fleet.standby().filter(|task| !task.is_clone)?;
    let leader = fleet.leader(task).and_then(|leader| fleet.standing(leader));
    if let Some(why) = leader.and_then(|report| report.trouble.as_ref()) {
        return Some(Verdict::no("SourceUnusable", format!("{}: {why}", task.source)));
    }
    let wanted = fleet.instances.iter().filter(|one| one.ordinal <= fleet.last);
    let down: Vec<_> =
        wanted.filter(|one| !fleet.follows(one)).map(|one| fleet.describe(one)).collect();
    if !down.is_empty() {
        return Some(Verdict::no("Degraded", down.join("; ")));
    }
    let behind = leader.and_then(|report| report.behind_bytes).unwrap_or_default();
    let message = format!("it follows {}, {} behind", task.source, quantity::display(behind));
    Some(Verdict::yes("Following", message))
}

/// One voluntary step, and the condition Progressing.
pub(super) fn change(fleet: &Fleet, task: &Task, actions: &mut Vec<Action>) -> Verdict {
    let leader = fleet.leader(task).and_then(|leader| fleet.standing(leader));
    if task.promote
        && leader.is_some_and(|report| report.position.is_some() && report.trouble.is_none())
    {
        return Verdict::yes("Promoting", ready(fleet, task).message);
    }
    if let Some(refusal) = rollout::refused_parameters(fleet).or(rollout::refused_collation(fleet))
    {
        return refusal;
    }
    let name = |instance: &Instance| fleet.names.instance(instance.ordinal);
    let has_copies = fleet.instances.iter().any(|one| fleet.copy(one).is_some());
    if let Some(surplus) = fleet.instances.last().filter(|one| one.ordinal > fleet.last) {
        if is_replaceable(fleet, task, surplus) {
            rollout::remove(surplus, actions);
        }
        return Verdict::yes("ScalingDown", format!("{} is being removed", name(surplus)));
    }
    let is_asked = |one: &Instance| {
        one.pod.as_ref().is_some_and(|pod| pod.restart_requested)
            || volume_deleted(one) && is_replaceable(fleet, task, one)
    };
    let is_due =
        |one: &&Instance| is_asked(one) || one.pod.as_ref().is_some_and(|pod| pod.outdated);
    let due = fleet.instances.iter().filter(is_due).filter(|_| fleet.can_make_pods);
    if let Some(next) = due.max_by_key(|one| (!is_up(one), one.ordinal != task.leader)) {
        if let Some(opening) = fleet.closed_until.filter(|_| is_up(next) && !is_asked(next)) {
            return rollout::waiting_for_window(opening);
        }
        let may_go = !is_up(next) || fleet.instances.iter().all(is_up);
        let is_last_copy = volume_deleted(next) && !is_replaceable(fleet, task, next);
        if may_go && !is_last_copy && next.pod.as_ref().is_some_and(|pod| !pod.deleting) {
            actions.push(Action::DeletePod(next.ordinal));
        }
        return Verdict::yes("RollingOut", format!("replacing the pod {}", name(next)));
    }
    match fleet.instances.iter().find(|one| fleet.copy(one).is_none()) {
        Some(one) if has_copies => Verdict::yes("Starting", fleet.describe(one)),
        Some(_) => Verdict::yes("Starting", ready(fleet, task).message),
        None if fleet.instances.iter().flat_map(|one| &one.claim).any(|claim| claim.outdated) => {
            Verdict::no(
                "Standby",
                "the volumes are replaced as spec.storage asks once it is promoted",
            )
        }
        None => Verdict::no(UP_TO_DATE, "every instance runs the current spec"),
    }
}
