//! Everything that the planner could tell one agent to do, over all that the agent could believe.

use holdfast_api::protocol::record::{Cause, Ordinal, Record, Request};
use holdfast_plan::failover::{self, Beat, Role, Step, View};
use holdfast_plan::founding::Stored;

use crate::Database;
use crate::state::State;

#[derive(Clone, Copy, PartialEq)]
enum Belief {
    AllIsWell,
    PrimaryHasFailed,
    SwitchoverIsWanted,
    LastInstanceIsLeaving,
    LogIsGone,
}

pub fn possible_steps(model: &Database, state: &State, at: usize) -> Vec<Step> {
    let node = &state.nodes[at];
    let Some(record) = &node.mirror else { return Vec::new() };
    let (left, leads) = (&state.budget, record.primary == node.member);
    let beliefs = [
        (Belief::AllIsWell, true),
        (Belief::PrimaryHasFailed, !leads && left.claims > 0 && record.election.is_none()),
        (Belief::SwitchoverIsWanted, leads && left.claims > 0 && record.election.is_none()),
        (Belief::LastInstanceIsLeaving, leads && model.budget.voter_changes > 0),
        (Belief::LogIsGone, !leads && left.lost_volumes > 0),
    ];
    let others = state.nodes.iter().enumerate().filter(|(other, _)| *other != at);
    let fresh: Vec<_> = others.map(|(_, other)| other.beat()).collect();
    let stale = state
        .delayed
        .as_ref()
        .filter(|old| old.member.ordinal != node.member.ordinal && !fresh.contains(old));

    let mut steps = Vec::new();
    for (belief, _) in beliefs.into_iter().filter(|(_, possible)| *possible) {
        for delayed in [None].into_iter().chain(stale.map(Some)) {
            for heard in 0..1u32 << fresh.len() {
                let peers = fresh.iter().enumerate().filter(|(bit, _)| heard >> bit & 1 == 1).map(
                    |(_, beat)| {
                        delayed
                            .filter(|old| old.member.ordinal == beat.member.ordinal)
                            .unwrap_or(beat)
                            .clone()
                    },
                );
                let step = plan(model, state, at, record, belief, peers.collect());
                if !matches!(step, Step::Rest | Step::Wait(_) | Step::DropRequest)
                    && !steps.contains(&step)
                {
                    steps.push(step);
                }
            }
        }
    }
    steps
}

fn plan(
    model: &Database,
    state: &State,
    at: usize,
    record: &Record,
    belief: Belief,
    mut peers: Vec<Beat>,
) -> Step {
    let mut me = Beat { stranded: belief == Belief::LogIsGone, ..state.nodes[at].beat() };
    if belief == Belief::PrimaryHasFailed {
        let replicas =
            peers.iter_mut().chain([&mut me]).filter(|beat| beat.member != record.primary);
        replicas.for_each(|beat| beat.suspects = Some(Cause::Silent));
    }
    let existing: Vec<Ordinal> = (1..=model.instances).collect();
    let following = peers.iter().filter(|beat| beat.role == Role::Following(record.epoch));
    let streaming: Vec<_> = following.map(|beat| beat.member).collect();
    let absent: Vec<_> = record.voters().filter(|voter| !streaming.contains(voter)).collect();

    // One more acknowledgement than commits really wait for is one seal fewer in an election.
    let electing =
        model.seal_one_too_few && (record.election.is_some() || belief == Belief::PrimaryHasFailed);
    let shifted = |record: &Record, by: isize| {
        let mut record = record.clone();
        record
            .quorums
            .iter_mut()
            .for_each(|quorum| quorum.acks = quorum.acks.saturating_add_signed(by));
        record
    };
    let misread = electing.then(|| shifted(record, 1));
    let step = failover::next(&View {
        me: &me,
        led: state.nodes[at].led,
        record: Some(misread.as_ref().unwrap_or(record)),
        stored: Stored::Current,
        request: (belief == Belief::SwitchoverIsWanted).then_some(Request {
            epoch: record.epoch,
            cause: Cause::Requested,
            to: None,
        }),
        peers: &peers,
        instances: &existing
            [..existing.len() - usize::from(belief == Belief::LastInstanceIsLeaving)],
        existing: &existing,
        doomed: &[],
        mode: model.mode,
        can_bootstrap: false,
        stands_by: false,
        upgrading: false,
        election_age: u32::MAX,
        streaming: &streaming,
        close: &streaming,
        absent: &absent,
        neighbours: &[],
        routed: true,
        routed_epoch: 0,
        restart_pending: false,
        receiving: false,
        vetted: true,
    });
    match step {
        Step::Write(next) if electing => Step::Write(shifted(&next, -1)),
        step => step,
    }
}
