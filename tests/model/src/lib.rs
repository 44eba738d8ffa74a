//! A model of one database for stateright. The agents are the real planner; the API server, the
//! database servers and the network are modelled.
//!
//! Nothing is assumed about time. At every step an agent may hear any subset of its peers, hear an
//! old beat of one, know an old record, and suspect a healthy primary. Any message may be lost.

mod agents;
mod state;

use holdfast_api::database::replication::Mode;
use holdfast_plan::failover::{Role, Step};
use stateright::{Model, Property};

use state::State;

#[derive(Clone, Copy, Debug)]
pub struct Database {
    pub instances: u8,
    pub mode: Mode,
    pub budget: Budget,
    /// Agents do nothing more once a successor is chosen, which keeps large elections searchable.
    pub election_only: bool,
    /// Plants a bug: an election takes N - W sealed replicas for a quorum.
    pub seal_one_too_few: bool,
}

/// How often each thing may happen in one run, which keeps the states finite.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct Budget {
    pub writes: u8,
    pub claims: u8,
    pub crashes: u8,
    pub lost_volumes: u8,
    pub voter_changes: u8,
    pub delayed_beats: u8,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Do(usize, Step),
    /// Half of a step is on the volume, and then the instance crashes.
    CrashDuring(usize, Step),
    Crash(usize),
    LoseVolume(usize),
    /// Mirror the record of the API server, or of a peer.
    Learn(usize, Option<usize>),
    /// This instance's present beat may be heard at any later time.
    Delay(usize),
    Write(usize),
    Replicate {
        from: usize,
        to: usize,
    },
}

pub const NO_LOSS: &str = "every later primary has every acknowledged write";
pub const NO_STALE_ACKNOWLEDGEMENT: &str =
    "a deposed primary acknowledges nothing that its successor lacks";
pub const FAILOVER_AFTER_WRITE: &str = "a successor is chosen, and a write is acknowledged";
pub const WRITE_AFTER_FAILOVER: &str = "a successor acknowledges a write";
pub const REWIND: &str = "a diverged volume is rewound";
pub const FAILOVER_DURING_CHANGE: &str = "a primary is chosen while the voters change";

impl Model for Database {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State::settled(self)]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        let left = &state.budget;
        for (at, node) in state.nodes.iter().enumerate() {
            if let Role::Leading(lead) = &node.role {
                actions.extend((lead.open && left.writes > 0).then_some(Action::Write(at)));
                let behind = |to: &usize| {
                    state.nodes[*to].role == Role::Following(lead.epoch)
                        && node.has_news_for(&state.nodes[*to])
                };
                actions.extend(
                    (0..state.nodes.len())
                        .filter(behind)
                        .map(|to| Action::Replicate { from: at, to }),
                );
            }
            if self.election_only && state.record.epoch > 1 {
                continue;
            }
            // An agent that knows of a newer record mirrors it first, but it may not know.
            if node.generation() < state.record.generation {
                actions.push(Action::Learn(at, None));
            }
            let between = |peer: &usize| {
                (node.generation() + 1..state.record.generation)
                    .contains(&state.nodes[*peer].generation())
            };
            actions.extend(
                (0..state.nodes.len()).filter(between).map(|peer| Action::Learn(at, Some(peer))),
            );

            for step in agents::possible_steps(self, state, at)
                .into_iter()
                .filter(|step| state.allows(at, step))
            {
                if left.crashes > 0 && matches!(step, Step::Promote | Step::Rewind) {
                    actions.push(Action::CrashDuring(at, step.clone()));
                }
                actions.push(Action::Do(at, step));
            }
            actions.extend(
                (left.crashes > 0 && node.role != Role::Stopped).then_some(Action::Crash(at)),
            );
            actions.extend((left.lost_volumes > 0).then_some(Action::LoseVolume(at)));
            // Only votes and a primary's word are relied on.
            let matters = matches!(node.role, Role::Sealed { .. } | Role::Leading(_));
            actions.extend((left.delayed_beats > 0 && matters).then_some(Action::Delay(at)));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        next.apply(action);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(NO_LOSS, |_, state: &State| state.primaries_have_every_write()),
            Property::always(NO_STALE_ACKNOWLEDGEMENT, |_, state: &State| {
                !state.acknowledged_stale_write
            }),
            Property::always(
                "a replica's log is a beginning of its primary's",
                |_, state: &State| state.replicas_agree(),
            ),
            Property::always(
                "under Strict, an acknowledged write had two copies",
                |model: &Self, state: &State| {
                    model.mode != Mode::Strict || !state.acknowledged_one_copy
                },
            ),
            // These show that the runs reach what the properties above are about.
            Property::sometimes(FAILOVER_AFTER_WRITE, |_, state: &State| {
                state.record.epoch > 1 && !state.acknowledged.is_empty()
            }),
            Property::sometimes(WRITE_AFTER_FAILOVER, |_, state: &State| {
                state.acknowledged.iter().any(|entry| entry.epoch > 1)
            }),
            Property::sometimes(REWIND, |_, state: &State| state.is_rewinding()),
            Property::sometimes(FAILOVER_DURING_CHANGE, |_, state: &State| {
                state.record.quorums.len() > 1 && state.record.established < state.record.epoch
            }),
        ]
    }
}
