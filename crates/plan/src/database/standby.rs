//! The operator's decisions about a standby. It takes no writes, so its copies never diverge, and
//! any of them can lead until one is promoted.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::standby::{Report, Task};
use holdfast_api::protocol::record::Position;
use holdfast_api::quantity;

use super::rollout::{self, Action, volume_deleted};
use super::{DatabaseView, Instance};

impl DatabaseView<'_> {
    /// What it follows, until it has a record.
    pub fn standby(&self) -> Option<&Task> {
        self.record_map.standby.as_ref().filter(|_| self.record().is_none())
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
pub fn steer(view: &DatabaseView, task: Task) -> Task {
    let leader = view.leader(&task);
    let report = leader.and_then(|leader| view.standing(leader));
    let has_lost_its_copy = leader.is_none_or(|one| one.claim.is_none() || volume_deleted(one))
        || report.is_some_and(|report| report.position.is_none());
    let is_away = task.leader > view.last || leader.is_some_and(|one| one.lost_for.is_some());
    let others = view.instances.iter().filter(|one| {
        one.ordinal != task.leader && one.ordinal <= view.last && !volume_deleted(one)
    });
    let is_willing = task.promote && report.is_some_and(|report| report.may_promote);
    // An earlier leader may have come back with more of the log.
    let is_behind = |other: Position| {
        is_willing
            && report
                .and_then(|report| report.position)
                .is_some_and(|own| own.offset < other.offset)
    };
    match others.filter_map(|one| Some((view.copy(one)?, one.ordinal))).max() {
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

pub(super) fn is_replaceable(view: &DatabaseView, task: &Task, instance: &Instance) -> bool {
    let is_sound = |leader: &Instance| view.copy(leader).is_some() && !volume_deleted(leader);
    instance.ordinal != task.leader && view.leader(task).is_some_and(is_sound)
}

pub(super) fn ready(view: &DatabaseView, task: &Task) -> Verdict {
    let (leader, source) = (view.leader(task), &task.source);
    let state = leader.map_or(String::new(), |leader| view.describe(leader));
    match leader.and_then(|leader| view.standing(leader)) {
        Some(Report { position: None, trouble: Some(why), .. }) => {
            Verdict::no(Reason::SourceUnusable, format!("cannot copy {source}: {why}"))
        }
        _ if task.pinned && leader.is_some_and(|leader| leader.lost_for.is_some()) => Verdict::no(
            Reason::Promoting,
            format!("{state}. If it is gone for good, delete its claim, and another is promoted"),
        ),
        Some(Report { position: Some(_), .. }) if task.promote => {
            Verdict::no(Reason::Promoting, state)
        }
        Some(Report { position: Some(_), .. }) => Verdict::no(
            Reason::Standby,
            format!("it follows {source}, and takes writes once spec.standby is removed"),
        ),
        _ => Verdict::no(Reason::Creating, state),
    }
}

/// The condition Following, unless it is no standby.
pub fn following(view: &DatabaseView) -> Option<Verdict> {
    let task = view.standby().filter(|task| !task.is_clone)?;
    let leader = view.leader(task).and_then(|leader| view.standing(leader));
    if let Some(why) = leader.and_then(|report| report.trouble.as_ref()) {
        return Some(Verdict::no(Reason::SourceUnusable, format!("{}: {why}", task.source)));
    }
    let wanted = view.instances.iter().filter(|one| one.ordinal <= view.last);
    let down: Vec<_> =
        wanted.filter(|one| !view.follows(one)).map(|one| view.describe(one)).collect();
    if !down.is_empty() {
        return Some(Verdict::no(Reason::Degraded, down.join("; ")));
    }
    let behind = leader.and_then(|report| report.behind_bytes).unwrap_or_default();
    let message = format!("it follows {}, {} behind", task.source, quantity::display(behind));
    Some(Verdict::yes(Reason::Following, message))
}

/// One voluntary step, and the condition Progressing.
pub(super) fn change(view: &DatabaseView, task: &Task, actions: &mut Vec<Action>) -> Verdict {
    let leader = view.leader(task).and_then(|leader| view.standing(leader));
    if task.promote
        && leader.is_some_and(|report| report.position.is_some() && report.trouble.is_none())
    {
        return Verdict::yes(Reason::Promoting, ready(view, task).message);
    }
    if let Some(refusal) = rollout::refused_parameters(view).or(rollout::refused_collation(view)) {
        return refusal;
    }
    let name = |instance: &Instance| view.names.instance(instance.ordinal);
    let has_copies = view.instances.iter().any(|one| view.copy(one).is_some());
    if let Some(surplus) = view.instances.last().filter(|one| one.ordinal > view.last) {
        if is_replaceable(view, task, surplus) {
            rollout::remove(surplus, actions);
        }
        return Verdict::yes(Reason::ScalingDown, format!("{} is being removed", name(surplus)));
    }
    let is_asked = |one: &Instance| {
        one.pod.as_ref().is_some_and(|pod| pod.restart_requested)
            || volume_deleted(one) && is_replaceable(view, task, one)
    };
    let is_due =
        |one: &&Instance| is_asked(one) || one.pod.as_ref().is_some_and(|pod| pod.outdated);
    let due = view.instances.iter().filter(is_due).filter(|_| view.can_make_pods);
    if let Some(next) = due.max_by_key(|one| (!is_up(one), one.ordinal != task.leader)) {
        if let Some(opening) = view.closed_until.filter(|_| is_up(next) && !is_asked(next)) {
            return rollout::waiting_for_window(opening);
        }
        let may_go = !is_up(next) || view.instances.iter().all(is_up);
        let is_last_copy = volume_deleted(next) && !is_replaceable(view, task, next);
        if may_go && !is_last_copy && next.pod.as_ref().is_some_and(|pod| !pod.deleting) {
            actions.push(Action::DeletePod(next.ordinal));
        }
        return Verdict::yes(Reason::RollingOut, format!("replacing the pod {}", name(next)));
    }
    match view.instances.iter().find(|one| view.copy(one).is_none()) {
        Some(one) if has_copies => Verdict::yes(Reason::Starting, view.describe(one)),
        Some(_) => Verdict::yes(Reason::Starting, ready(view, task).message),
        None if view.instances.iter().flat_map(|one| &one.claim).any(|claim| claim.outdated) => {
            Verdict::no(
                Reason::Standby,
                "the volumes are replaced as spec.storage asks once it is promoted",
            )
        }
        None => Verdict::no(Reason::UpToDate, "every instance runs the current spec"),
    }
}
