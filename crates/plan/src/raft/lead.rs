//! What the leader's agent does: change the members one at a time, and keep the record true.

use holdfast_api::protocol::record::{
    Cause, Member, Ordinal, Quorum, RaftCluster, Record, Succession,
};

use super::{Beat, Defragmentation, Lead, Listed, Step, View, is_due};
use crate::founding::{Stored, Volume};

pub(super) fn lead(view: &View, record: &Record, lead: &Lead) -> Step {
    let must_go = match view.me {
        Beat { leaving: true, .. } => Some(Cause::PodDeleted),
        Beat { broken: true, .. } => Some(Cause::DiskFailed),
        _ => None,
    };
    if let Some(step) = must_go.and_then(|cause| hand_over(view, lead, None, cause)) {
        return step;
    }
    let paperwork = match view.stored {
        Stored::Current => {
            update_record(view, record, lead).or_else(|| answer_request(view, record, lead))
        }
        // Raft vouches for this copy.
        Stored::Lost { .. } => Some(Step::Republish(record.successor())),
        Stored::Unreachable => None,
    };
    // A promotion fails until the learner has caught up, which must hold up nothing else.
    paperwork
        .or_else(|| remove(view, lead))
        .or_else(|| admit(view, lead))
        .or_else(|| tidy(view, lead))
        .or_else(|| promote(view, record, lead))
        .unwrap_or(Step::Rest)
}

fn hand_over(view: &View, lead: &Lead, to: Option<Ordinal>, cause: Cause) -> Option<Step> {
    let is_fit = |beat: &&Beat| {
        let ordinal = beat.member.ordinal;
        beat.is_well()
            && !beat.leaving
            && beat.member != view.me.member
            && lead.turn != Some(ordinal)
            && to.map_or(
                view.instances.contains(&ordinal) && !view.doomed.contains(&ordinal),
                |to| to == ordinal,
            )
    };
    let successor = voters(lead).filter_map(|listed| view.holder(listed)).find(is_fit)?;
    Some(Step::HandOver(successor.id()?, cause))
}

fn voters(lead: &Lead) -> impl Iterator<Item = &Listed> + Clone {
    lead.members.iter().filter(|listed| !listed.learner)
}

fn is_wanted(view: &View, listed: &Listed) -> bool {
    listed.ordinal.is_some_and(|ordinal| view.instances.contains(&ordinal))
}

fn promotable<'a>(view: &View<'a>, listed: &Listed) -> Option<&'a Beat> {
    let is_ready = |beat: &&Beat| {
        beat.volume == Volume::Whole && beat.pulse.is_some() && !beat.broken && !beat.leaving
    };
    view.holder(listed).filter(is_ready).filter(|_| listed.learner && is_wanted(view, listed))
}

fn update_record(view: &View, record: &Record, lead: &Lead) -> Option<Step> {
    let me = view.me.member;
    let member = |listed: &Listed| {
        let ordinal = listed.ordinal?;
        let recorded = record.voters().chain([record.primary]).find(|one| one.ordinal == ordinal);
        view.holder(listed)
            .map(|beat| beat.member)
            .or(recorded)
            .or(Some(Member { ordinal, nonce: 0 }))
    };
    // A learner is recorded before it is promoted, so that the operator never removes a voter.
    let counted =
        lead.members.iter().filter(|listed| !listed.learner || promotable(view, listed).is_some());
    let mut others: Vec<_> = counted.filter_map(member).filter(|member| *member != me).collect();
    others.sort_unstable();

    let versions: Option<Vec<_>> =
        voters(lead).map(|listed| Some(view.holder(listed)?.pulse?.version)).collect();
    let version =
        versions.into_iter().flatten().min().or(record.cluster.and_then(|cluster| cluster.version));
    let mut next = Record {
        quorums: vec![Quorum { acks: others.len().div_ceil(2), voters: others }],
        cluster: Some(RaftCluster { founded: record.founded(), version }),
        ..record.clone()
    };
    if record.primary != me {
        let last = view.beats().find(|beat| beat.member == record.primary);
        let cause = match last {
            Some(Beat { handed_over: Some(cause), .. }) => *cause,
            Some(Beat { pulse: None, .. }) => Cause::ServerDown,
            _ => Cause::Election,
        };
        (next.epoch, next.primary) = (record.epoch.saturating_add(1), me);
        next.succession = Some(Succession { from: record.primary.ordinal, cause });
    }
    next.established = next.epoch;
    (next != *record).then(|| Step::Write(next.successor()))
}

fn answer_request(view: &View, record: &Record, lead: &Lead) -> Option<Step> {
    let request = view.request_for(record)?;
    Some(match request.to == Some(view.me.member.ordinal) {
        true if view.restart_pending => Step::Stop,
        _ => hand_over(view, lead, request.to, request.cause).unwrap_or(Step::DropRequest),
    })
}

fn remove(view: &View, lead: &Lead) -> Option<Step> {
    let is_lost = |listed: &Listed| {
        let occupant = view.peers.iter().find(|beat| Some(beat.member.ordinal) == listed.ordinal);
        match view.holder(listed) {
            Some(holder) => holder.broken && holder.pulse.is_none(),
            // Silence is the operator's to judge, which then gives the instance an empty volume.
            None => occupant.is_some() && (listed.started || !listed.learner),
        }
    };
    let is_alive = |listed: &&Listed| {
        view.holder(listed).is_some_and(|beat| beat.pulse.is_some() && !beat.leaving)
    };
    let leaves_a_quorum = |going: &&Listed| {
        let rest = voters(lead).filter(|listed| listed.id != going.id);
        going.learner || 2 * rest.clone().filter(is_alive).count() > rest.count()
    };
    let is_joining = |beat: &Beat| {
        view.instances.contains(&beat.member.ordinal)
            && beat.volume != Volume::Foreign
            && !voters(lead).any(|listed| Some(listed.id) == beat.id())
    };
    // A surplus member may hold one of the last copies, until those that stay have theirs.
    let is_spare = |listed: &&Listed| {
        listed.learner || !is_alive(listed) || !view.peers.iter().any(is_joining)
    };
    let others = lead.members.iter().filter(|listed| Some(listed.id) != view.me.id());
    let going = others
        .filter(|listed| !is_wanted(view, listed) && is_spare(listed) || is_lost(listed))
        .filter(leaves_a_quorum);
    going
        .max_by_key(|listed| (!is_alive(listed), listed.ordinal))
        .map(|listed| Step::Remove(listed.id))
}

/// etcd takes one learner at a time, so one whose agent or disk has gone makes way.
fn admit(view: &View, lead: &Lead) -> Option<Step> {
    let is_waiting = |beat: &&Beat| {
        let ordinal = beat.member.ordinal;
        beat.volume == Volume::Empty
            && !beat.leaving
            && !beat.disk_stalls
            && view.instances.contains(&ordinal)
            && !lead.members.iter().any(|listed| listed.ordinal == Some(ordinal))
    };
    let newcomer = view.peers.iter().find(is_waiting)?;
    match lead.members.iter().find(|listed| listed.learner) {
        None => Some(Step::Admit(newcomer.member.ordinal)),
        Some(learner) => {
            let is_heard = view
                .peers
                .iter()
                .any(|beat| Some(beat.member.ordinal) == learner.ordinal && !beat.disk_stalls);
            (!is_heard && !view.patient).then_some(Step::Remove(learner.id))
        }
    }
}

fn promote(view: &View, record: &Record, lead: &Lead) -> Option<Step> {
    let is_recorded = |listed: &&Listed| {
        promotable(view, listed).is_some_and(|beat| record.is_voter(beat.member))
    };
    lead.members.iter().find(is_recorded).map(|listed| Step::Promote(listed.id))
}

/// Compaction, then defragmentation of one member at a time, then the end of an alarm.
fn tidy(view: &View, lead: &Lead) -> Option<Step> {
    if let Some(revision) = view.compactable {
        return Some(Step::Compact(revision));
    }
    let members = || lead.members.iter().filter_map(|listed| view.holder(listed));
    let in_state = |state| members().filter(move |beat: &&Beat| beat.defragmentation == state);
    if let Some(turn) = lead.turn {
        let is_done = |beat: &Beat| {
            beat.member.ordinal != turn || beat.defragmentation == Defragmentation::Needless
        };
        return match is_due(view.me, lead) {
            true => Some(Step::Defragment),
            false => members().all(is_done).then_some(Step::GiveTurn(None)),
        };
    }
    if in_state(Defragmentation::Running).next().is_some() {
        return None;
    }
    // With a member down, one that pauses could cost the quorum. After an alarm, writes are away anyhow.
    let all_well = lead
        .members
        .iter()
        .all(|listed| view.holder(listed).is_some_and(|beat| beat.is_well() && !beat.leaving));
    let wanting =
        in_state(Defragmentation::Wanted).min_by_key(|beat| beat.member == view.me.member);
    match wanting.filter(|_| all_well || lead.no_space) {
        Some(beat) => {
            let mine = beat.member == view.me.member;
            let first = hand_over(view, lead, None, Cause::Defragmentation).filter(|_| mine);
            first.or(Some(Step::GiveTurn(Some(beat.member.ordinal))))
        }
        None => (lead.no_space
            && !members().any(|beat| beat.pulse.is_some_and(|pulse| pulse.full)))
        .then_some(Step::Disarm),
    }
}
