//! Creating, replacing and removing instances, with at most one taken down at a time.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::record::{Cause, Ordinal, Record, Request};
use holdfast_api::protocol::{Activity, Pressure, RecordMap, Report, Restart};
use jiff::Timestamp;

use super::removal::{self, is_replaceable, leave_deleted_volume, scale_down};
use super::{DatabaseView, Instance, Pod, spread, standby, upgrade, vacating};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    CreateClaim(Ordinal),
    /// `requested` is the image as a spec named it, and `image` what the pod runs.
    CreatePod {
        ordinal: Ordinal,
        requested: String,
        image: String,
    },
    DeletePod(Ordinal),
    /// Deletes a pod without waiting for its node.
    AbandonPod(Ordinal),
    DeleteClaim(Ordinal),
    /// Sets the replica that is to have no vote.
    Vacate(Option<Ordinal>),
    Request(Request),
    WithdrawRequest,
}

#[derive(Debug)]
pub struct Plan {
    pub actions: Vec<Action>,
    pub progressing: Verdict,
}

impl Action {
    /// The actions on one instance depend on each other: its pod must not go unless its claim has.
    pub fn instance(&self) -> Option<Ordinal> {
        match self {
            Action::CreateClaim(ordinal)
            | Action::CreatePod { ordinal, .. }
            | Action::DeletePod(ordinal)
            | Action::AbandonPod(ordinal)
            | Action::DeleteClaim(ordinal) => Some(*ordinal),
            Action::Vacate(_) | Action::Request(_) | Action::WithdrawRequest => None,
        }
    }
}

/// A primary may put off a handover for long, so the request stands only while it would be made again.
pub fn plan(view: &DatabaseView) -> Plan {
    let is_put_off = |request: &Request| {
        request.cause == Cause::Rollout
            && view.serving().is_some_and(|primary| primary.epoch == request.epoch)
    };
    let Some(pending) = view.record_map.request.filter(is_put_off) else { return next_steps(view) };
    let record_map = &RecordMap { request: None, ..view.record_map.clone() };
    let Plan { actions, progressing } = next_steps(&DatabaseView { record_map, ..view.clone() });
    let actions = match actions[..] {
        [Action::Request(request)] if request == pending => Vec::new(),
        _ => vec![Action::WithdrawRequest],
    };
    Plan { actions, progressing }
}

fn next_steps(view: &DatabaseView) -> Plan {
    if view.hibernated {
        return hibernate(view);
    }
    if let Some(converting) = view.record_map.converting() {
        return upgrade::replace_pods(view, converting);
    }
    let mut actions = Vec::new();
    let mut notes = Vec::new();
    if view.record_map.vacating.is_some() && vacating::under_way(view).is_none() {
        actions.push(Action::Vacate(None));
    }
    for instance in &view.instances {
        notes.extend(upkeep(view, instance, &mut actions));
    }
    // A voluntary step is judged on what was observed, so it waits while upkeep changes that.
    let mut voluntary = Vec::new();
    let change = view.record().and_then(|record| {
        leave_deleted_volume(view, record, &mut voluntary)
            .or_else(|| vacating::step(view, record, &mut voluntary))
            .or_else(|| scale_down(view, record, &mut voluntary))
            .or_else(|| view.can_make_pods.then(|| roll(view, record, &mut voluntary))?)
    });
    let change = change.or_else(|| Some(standby::change(view, view.standby()?, &mut voluntary)));
    let is_at_rest = change.as_ref().is_none_or(|change| change.reason == Reason::UpToDate);
    let spreading = (is_at_rest && view.can_make_pods).then(|| spread::step(view, &mut voluntary));
    let change = spreading.flatten().or(change);
    if actions.is_empty() {
        actions = voluntary;
    }
    let progressing = notes.into_iter().chain(change).next().unwrap_or_else(|| settling(view));
    Plan { actions, progressing }
}

/// The primary's pod goes last, so that it finds nobody to hand over to.
fn hibernate(view: &DatabaseView) -> Plan {
    let running = || view.instances.iter().filter(|one| one.pod.is_some());
    if let Some(primary) = running().find(|one| view.is_primary(one) && volume_deleted(one)) {
        let name = view.names.instance(primary.ordinal);
        let message = format!(
            "the claim {name} is being deleted, and would go with its pod: set spec.hibernated to false until the data has moved"
        );
        return Plan { actions: Vec::new(), progressing: Verdict::no(Reason::LastCopy, message) };
    }
    let replicas_run = running().any(|one| !view.is_primary(one) && one.lost_for.is_none());
    let due = running().filter(|one| !(replicas_run && view.is_primary(one)));
    let staying = due.clone().filter(|one| one.pod.as_ref().is_some_and(|pod| !pod.deleting));
    let progressing = match due.clone().next() {
        Some(instance) => Verdict::yes(Reason::Hibernating, view.describe(instance)),
        None => {
            Verdict::no(Reason::Hibernated, "every instance has stopped, and the volumes are kept")
        }
    };
    Plan { actions: staying.map(|one| Action::DeletePod(one.ordinal)).collect(), progressing }
}

pub(super) fn volume_deleted(instance: &Instance) -> bool {
    instance.claim.as_ref().is_some_and(|claim| claim.deleting)
}

/// What one instance needs, whatever the state of the others.
fn upkeep(view: &DatabaseView, instance: &Instance, actions: &mut Vec<Action>) -> Option<Verdict> {
    let ordinal = instance.ordinal;
    if let Some(verdict) = removal::rebuild(view, instance, actions) {
        return Some(verdict);
    }
    match (&instance.claim, &instance.pod) {
        (None, None) => {
            actions.extend((ordinal <= view.last).then_some(Action::CreateClaim(ordinal)))
        }
        (Some(claim), None) if claim.deleting => {}
        (Some(claim), _) if claim.outdated && claim.unbound && !claim.deleting => {
            actions.push(Action::DeleteClaim(ordinal))
        }
        (Some(_), None) => actions.extend(create_pod(view, ordinal, actions)),
        (_, Some(pod)) if pod.deleting => {}
        (None, Some(_)) => actions.push(Action::DeletePod(ordinal)),
        (Some(claim), Some(pod)) => {
            // Replacing a pod that is stuck takes nothing down, and is how a bad change is undone.
            let would_differ =
                claim.deleting || pod.outdated && may_try_image(view, ordinal, actions);
            let in_vain = claim.deleting && claim.unbound;
            let may_go = is_stuck(view, instance, pod)
                && (!is_working(view, instance) || has_its_turn(view, instance, actions));
            let is_closed = !pod.ready && !claim.deleting && view.misreading(instance).is_some();
            // The claim would go with the pod, and no other instance has taken over.
            let holds_last_copy = claim.deleting
                && view.is_primary(instance)
                && view.record_map.reports.get(&ordinal).is_some_and(|report| report.has_data);
            let is_due = would_differ && !holds_last_copy && (may_go || is_closed);
            if pod.finished || in_vain || is_due {
                actions.push(Action::DeletePod(ordinal));
            }
        }
    }
    None
}

/// Whether a pod cannot get as far as starting its server.
fn is_stuck(view: &DatabaseView, instance: &Instance, pod: &Pod) -> bool {
    let has_no_server =
        |report: &Report| report.revision.is_empty() || report.activity == Activity::OtherVersion;
    pod.problem.is_some() || view.report(instance).is_some_and(has_no_server)
}

/// Whether its server does its work, which a broken sidecar does not keep it from.
fn is_working(view: &DatabaseView, instance: &Instance) -> bool {
    let activity = view.report(instance).map(|report| report.activity);
    instance.pod.as_ref().is_some_and(|pod| pod.agent_runs && !pod.deleting)
        && matches!(activity, Some(Activity::Serving | Activity::Streaming))
}

/// Working servers in pods that will never be ready go one at a time, and the primary last.
fn has_its_turn(view: &DatabaseView, instance: &Instance, planned: &[Action]) -> bool {
    let others = || view.instances.iter().filter(|other| other.ordinal != instance.ordinal);
    let is_too_soon = view.is_primary(instance)
        && (volume_deleted(instance) || others().flat_map(|one| &one.pod).any(|pod| pod.outdated));
    planned.is_empty() && !is_too_soon && others().all(|other| is_working(view, other))
}

/// One pod at a time tries a tag. The others run the build that it found, or else the last one.
fn create_pod(view: &DatabaseView, ordinal: Ordinal, planned: &[Action]) -> Option<Action> {
    let (requested, image) = match &view.record_map.build {
        Some(build) if build.requested == view.image => (&*build.requested, &*build.resolved),
        _ if may_try_image(view, ordinal, planned) => (view.image, view.image),
        last => last.as_ref().map(|build| (&*build.requested, &*build.resolved))?,
    };
    Some(Action::CreatePod { ordinal, requested: requested.into(), image: image.into() })
}

fn may_try_image(view: &DatabaseView, ordinal: Ordinal, planned: &[Action]) -> bool {
    let known = view.record_map.build.as_ref().is_some_and(|build| build.requested == view.image);
    let mut others =
        view.instances.iter().filter(|other| other.ordinal != ordinal).flat_map(|other| &other.pod);
    let being_tried = others.any(|pod| pod.image == view.image)
        || planned.iter().any(|action| matches!(action, Action::CreatePod { .. }));
    known || !being_tried
}

/// The claim goes first: one that is being deleted gets no new pod.
pub(super) fn remove(instance: &Instance, actions: &mut Vec<Action>) {
    if instance.claim.as_ref().is_some_and(|claim| !claim.deleting) {
        actions.push(Action::DeleteClaim(instance.ordinal));
    }
    if instance.pod.as_ref().is_some_and(|pod| !pod.deleting) {
        actions.push(Action::DeletePod(instance.ordinal));
    }
}

pub(super) fn refused_parameters(view: &DatabaseView) -> Option<Verdict> {
    let why = view.instances.iter().find_map(|instance| {
        let report = view.report(instance).filter(|report| report.revision == view.revision)?;
        Some(format!(
            "{}: {}",
            view.names.instance(instance.ordinal),
            report.refused_parameters.as_ref()?
        ))
    })?;
    let message = format!(
        "the server refuses spec.parameters, and runs with the last good ones, if it has had any. {why}"
    );
    Some(Verdict::no(Reason::ParametersRefused, message))
}

/// With no other image to go back to, each new pod would be closed too, so none is replaced.
pub(super) fn refused_collation(view: &DatabaseView) -> Option<Verdict> {
    let has_image = |one: &&Instance| one.pod.as_ref().is_some_and(|pod| pod.image == view.image);
    let why = view.instances.iter().filter(has_image).find_map(|one| view.misreading(one))?;
    let message = format!(
        "{why}: name a tag of the data's distribution, such as 17-bookworm, or set spec.allowCollationChange and rebuild them"
    );
    Some(Verdict::no(Reason::CollationChanged, message))
}

pub(super) fn waiting_for_window(opening: Timestamp) -> Verdict {
    let message = format!("a change waits for the maintenance window that opens at {opening}");
    Verdict::no(Reason::WaitingForWindow, message)
}

fn roll(view: &DatabaseView, record: &Record, actions: &mut Vec<Action>) -> Option<Verdict> {
    if let Some(refusal) = refused_parameters(view) {
        return Some(refusal);
    }
    if let Some(refusal) = refused_collation(view) {
        return Some(refusal);
    }
    let restart = |instance: &Instance| {
        view.report(instance).map_or(Restart::NotNeeded, |report| report.restart)
    };
    let is_asked = |instance: &Instance| {
        instance.pod.as_ref().is_some_and(|pod| pod.restart_requested || volume_deleted(instance))
    };
    let needs_pod = |instance: &Instance| {
        is_asked(instance) || instance.pod.as_ref().is_some_and(|pod| pod.outdated)
    };
    let mut due = view.instances.iter().filter(|one| {
        needs_pod(one)
            || vacating::is_outdated(one)
            || matches!(restart(one), Restart::Needed | Restart::Urgent | Restart::NeededFirst)
    });
    // etcd takes up a larger quota only as it starts.
    let disks = view.instances.iter().filter_map(|one| view.report(one)?.disk.as_ref());
    let needs_room = disks
        .flat_map(|disk| &disk.pressure)
        .any(|cause| matches!(cause, Pressure::Quota | Pressure::QuotaInForce));
    let allowed = due.clone().filter(|one| {
        view.closed_until.is_none()
            || is_asked(one)
            || !view.is_ready(one)
            || view.misreading(one).is_some()
            || restart(one) == Restart::Urgent
            || needs_room && restart(one) != Restart::NotNeeded
    });
    // Replicas before the primary, and of them first one that is down anyway or reads wrongly.
    let Some(next) = allowed.max_by_key(|one| {
        let is_down = !view.is_ready(one);
        let misreads = view.misreading(one).is_some();
        (!view.is_primary(one), is_down, misreads, volume_deleted(one), one.ordinal)
    }) else {
        return due.next().and(view.closed_until).map(waiting_for_window);
    };
    let name = view.names.instance(next.ordinal);
    let rolling = |message: String| Some(Verdict::yes(Reason::RollingOut, message));

    if let Some(why) = obstacle(view, record, next) {
        return rolling(format!("{name} is next, after {why}"));
    }
    let alone = view.instances.len() == 1;
    if alone && volume_deleted(next) {
        let message =
            format!("the claim {name} is being deleted, and holds the only copy: add an instance");
        return Some(Verdict::no(Reason::LastCopy, message));
    }
    if !view.is_primary(next) || alone && needs_pod(next) {
        // With fewer than three, the data would have one copy until the new volume is filled.
        let may_move = view.closed_until.is_none() && view.instances.len() >= 3;
        if vacating::is_outdated(next)
            && !volume_deleted(next)
            && may_move
            && is_replaceable(view, next)
        {
            // One that is down acknowledges nothing, and may need the new volume to come back.
            actions.push(match view.is_ready(next) {
                true => vacating::begin(view, next.ordinal),
                false => Action::DeleteClaim(next.ordinal),
            });
            return rolling(format!("moving {name} to a new volume"));
        }
        if !needs_pod(next) && restart(next) == Restart::NotNeeded {
            return rolling(format!("{name} waits to be moved to a new volume"));
        }
        actions.extend(
            next.pod.as_ref().filter(|pod| !pod.deleting).map(|_| Action::DeletePod(next.ordinal)),
        );
        rolling(format!("replacing the pod {name}"))
    } else if !needs_pod(next)
        && (alone && restart(next) != Restart::NotNeeded || restart(next) == Restart::NeededFirst)
    {
        let request =
            Request { epoch: record.epoch, cause: Cause::Rollout, to: Some(next.ordinal) };
        actions.push(Action::Request(request));
        rolling(format!("restarting the server of {name}"))
    } else {
        actions.extend(hand_over(view, record));
        rolling(format!("switching over from {}", view.describe(next)))
    }
}

/// Why `next` may not be taken down yet.
pub(super) fn obstacle(view: &DatabaseView, record: &Record, next: &Instance) -> Option<String> {
    let others = || view.instances.iter().filter(|instance| instance.ordinal != next.ordinal);
    if let Some(down) = others().find(|instance| !view.is_ready(instance)) {
        return Some(view.describe(down));
    }
    let behind =
        |one: &&Instance| view.report(one).is_some_and(|report| report.revision != view.revision);
    if let Some(instance) = view.instances.iter().filter(|one| view.is_ready(one)).find(behind) {
        return Some(format!("{} has read the new spec", view.names.instance(instance.ordinal)));
    }
    let switching = view.record_map.request.is_some_and(|request| request.epoch == record.epoch);
    let seated = |one: &Instance| view.is_primary(one) || is_voter(view, record, one);
    (switching || record.election.is_some() || !others().all(seated))
        .then(|| "the voters have settled".to_owned())
}

fn is_voter(view: &DatabaseView, record: &Record, instance: &Instance) -> bool {
    let member = view.report(instance).and_then(|report| report.member);
    member.is_some_and(|member| record.quorums.iter().all(|quorum| quorum.voters.contains(&member)))
}

/// The agents' ranking chooses. Those of version 0.1.0 know nothing of deleted claims or of slots, so where
/// replicas differ in that, the best is named.
pub(super) fn hand_over(view: &DatabaseView, record: &Record) -> Option<Action> {
    let slots_lost = |one: &Instance| {
        let is_fit = one.ordinal <= view.last
            && !volume_deleted(one)
            && view.is_ready(one)
            && is_voter(view, record, one);
        is_fit.then(|| view.slots_lacking(one).count())
    };
    let mut replicas = view.instances.iter().filter(|one| !view.is_primary(one));
    let (least, best) =
        replicas.clone().filter_map(|one| Some((slots_lost(one)?, one.ordinal))).min()?;
    let to = replicas.any(|one| slots_lost(one) != Some(least)).then_some(best);
    let request = Request { epoch: record.epoch, cause: Cause::Rollout, to };
    view.record_map
        .request
        .is_none_or(|pending| pending.epoch != record.epoch)
        .then_some(Action::Request(request))
}

/// With no change to make: whether every instance has arrived.
fn settling(view: &DatabaseView) -> Verdict {
    let arrived = |instance: &&Instance| {
        let report = view.report(instance).filter(|report| report.revision == view.revision);
        report.is_some_and(|report| report.has_data && report.restart == Restart::NotNeeded)
    };
    match view.instances.iter().find(|instance| !arrived(instance)) {
        Some(instance) => Verdict::yes(Reason::Starting, view.describe(instance)),
        None if view.serving().is_some_and(|report| report.accounts != view.accounts) => {
            Verdict::yes(
                Reason::ApplyingPasswords,
                "the primary has yet to apply a change of access",
            )
        }
        None if let Some(why) =
            view.serving().and_then(|report| report.refused_accounts.as_ref()) =>
        {
            Verdict::no(
                Reason::AccessRefused,
                format!("of the users, databases and teams, all is applied but this: {why}"),
            )
        }
        None => Verdict::no(Reason::UpToDate, "every instance runs the current spec"),
    }
}
