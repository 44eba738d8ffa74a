//! The condition Durable, and the notes on what the guarantee does not cover.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::hazard::{Hazard, HazardKind, OUT_OF_MEMORY};
use holdfast_api::protocol::record::{Member, Record};

use super::DatabaseView;

pub(super) fn durable(view: &DatabaseView, record: &Record) -> Verdict {
    let quorum = record.quorum();
    if let Some(verdict) = hazardous(view, record) {
        return verdict;
    }
    if quorum.is_async() {
        return Verdict::no(
            Reason::Async,
            "commits wait for no replica, so a failover can lose them",
        );
    }
    let members = || quorum.voters.iter().chain([&record.primary]).copied();
    let mut missing = Vec::from_iter(members().filter(|member| !has_volume(view, *member)));
    missing.sort_unstable();
    if !missing.is_empty() {
        let names = view.list(missing.iter().map(|member| member.ordinal));
        return Verdict::no(
            Reason::VolumeMissing,
            format!("commits count on volumes that are gone or out of reach: {names}"),
        );
    }
    if quorum.voters.is_empty() || record.quorums.iter().any(|leaving| leaving.acks == 0) {
        return Verdict::no(Reason::OneCopy, "commits are on the primary's volume only");
    }
    if let Some(why) = view.shortage() {
        return Verdict::no(Reason::TooFewReplicas, why);
    }
    let node_of = |member: Member| view.instance(member.ordinal)?.pod.as_ref()?.node.as_ref();
    if let Some(node) = node_of(record.primary) {
        let held = members().filter(|member| node_of(*member) == Some(node)).count();
        if held > quorum.acks {
            return Verdict::no(
                Reason::SharedNode,
                format!("node {node} holds {held} instances, so a commit may be on it alone"),
            );
        }
    }
    Verdict::yes(Reason::Replicated, format!("each commit is on {} volumes", quorum.acks + 1))
}

/// The last report counts, whichever pod wrote it, since a volume outlives its pods. The operator
/// removes a report together with its claim.
fn has_volume(view: &DatabaseView, member: Member) -> bool {
    let is_there = view.instance(member.ordinal).is_some_and(|instance| {
        let is_mounted = instance.pod.as_ref().is_some_and(|pod| !pod.deleting);
        instance.lost_for.is_none()
            && instance.claim.as_ref().is_some_and(|claim| !claim.deleting || is_mounted)
    });
    let report = view.record_map.reports.get(&member.ordinal);
    is_there && report.is_some_and(|report| report.member == Some(member) && !report.disk_failed)
}

fn hazardous(view: &DatabaseView, record: &Record) -> Option<Verdict> {
    // A commit that waits for nobody cannot be told of too early.
    let unguarded = (record.quorum().acks > 0)
        .then(|| (Reason::UnguardedCommits, told(view, HazardKind::UnguardedCommits)));
    let uncopied = (Reason::UncopiedData, told(view, HazardKind::UncopiedData));
    let found = Vec::from_iter([uncopied].into_iter().chain(unguarded));
    let (reason, _) = found.iter().find(|(_, messages)| !messages.is_empty())?;
    let messages = Vec::from_iter(found.iter().flat_map(|(_, messages)| messages.clone()));
    Some(Verdict::no(*reason, messages.join("; ")))
}

/// What the user should know, although the guarantee holds for the rest.
pub fn notices(view: &DatabaseView) -> Vec<String> {
    let starved = view
        .instances
        .iter()
        .filter(|one| one.pod.as_ref().is_some_and(|pod| pod.ran_out_of_memory));
    let starved =
        starved.map(|one| format!("{}: {OUT_OF_MEMORY}", view.names.instance(one.ordinal)));
    told(view, HazardKind::Notice).into_iter().chain(starved).collect()
}

/// Each hazard of a kind once, after the names of the instances that report it.
fn told(view: &DatabaseView, kind: HazardKind) -> Vec<String> {
    let reported = view.instances.iter().filter_map(|one| Some((one, view.report(one)?)));
    let mut distinct: Vec<&Hazard> = Vec::new();
    for hazard in reported.clone().flat_map(|(_, report)| &report.hazards) {
        if hazard.kind == kind && !distinct.contains(&hazard) {
            distinct.push(hazard);
        }
    }
    let sentence = |hazard: &Hazard| {
        let witnesses = reported.clone().filter(|(_, report)| report.hazards.contains(hazard));
        format!("{}: {}", view.list(witnesses.map(|(one, _)| one.ordinal)), hazard.message)
    };
    distinct.into_iter().map(sentence).collect()
}
