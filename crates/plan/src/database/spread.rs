//! Moving a replica off a node that it shares, once another node could take it.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::Moves;
use holdfast_api::protocol::hazard::HazardKind;

use super::removal::is_replaceable;
use super::rollout::{self, Action, volume_deleted};
use super::{DatabaseView, Instance, vacating};

/// How many moves may end where they began, each with other nodes on offer.
const ATTEMPTS: usize = 3;

/// What could be done about a replica that shares its node.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Relocation {
    #[default]
    Needless,
    /// Its volume can follow it to a node with fewer instances.
    Pod,
    /// There is such a node, where it would need a new volume.
    Volume,
    /// Why it has to stay.
    Impossible(String),
}

fn node_of(instance: &Instance) -> Option<&str> {
    instance.pod.as_ref()?.node.as_deref()
}

impl DatabaseView<'_> {
    /// How many instances run on a node.
    pub fn count_on(&self, node: &str) -> usize {
        self.instances.iter().filter(|one| node_of(one) == Some(node)).count()
    }

    /// How many pairs of instances share a node. `None` while any instance is not ready.
    pub fn crowding(&self) -> Option<usize> {
        let others_beside = |one: &Instance| {
            let is_well = self.is_ready(one) && !volume_deleted(one) && one.ordinal <= self.last;
            Some(self.count_on(node_of(one).filter(|_| is_well)?) - 1)
        };
        Some(self.instances.iter().map(others_beside).sum::<Option<usize>>()? / 2)
    }

    /// The replicas that share a node, with that. There are none while any instance is not ready.
    pub fn crowded(&self) -> Vec<(&Instance, &str)> {
        let leader = self.standby().map(|task| task.leader);
        let replicas = self.instances.iter().filter(|one| {
            self.crowding().is_some() && !self.is_primary(one) && leader != Some(one.ordinal)
        });
        let placed = replicas.filter_map(|one| Some((one, node_of(one)?)));
        placed.filter(|(_, node)| self.count_on(node) > 1).collect()
    }

    pub(super) fn relocation(&self, instance: &Instance) -> Relocation {
        let mut hazards = self.record_map.reports.values().flat_map(|report| &report.hazards);
        let stays =
            |why: &str| Relocation::Impossible(format!("it would need a new volume, and {why}"));
        match instance.pod.as_ref().map(|pod| pod.relocation.clone()).unwrap_or_default() {
            Relocation::Volume if self.instances.len() < 3 => {
                stays("it holds the only second copy: add a third instance")
            }
            Relocation::Volume if hazards.any(|hazard| hazard.kind == HazardKind::UncopiedData) => {
                stays("some data cannot be copied: see the condition Durable")
            }
            relocation => relocation,
        }
    }
}

/// The moves that count against another: those since the pods' spec changed or a move worked.
pub fn fruitless<'a>(view: &'a DatabaseView, revision: &str) -> Option<&'a Moves> {
    let moves = view.record_map.moves.as_ref().filter(|moves| moves.revision == revision)?;
    view.crowding().is_none_or(|now| now >= moves.crowding).then_some(moves)
}

/// Whether to move a replica in the hope of the nodes that `offer` stands for. The scheduler has
/// reasons that nobody else sees, and must not be asked the same thing for ever.
pub fn is_worth_trying(fruitless: Option<&Moves>, offer: &str) -> bool {
    fruitless.is_none_or(|moves| {
        moves.offers.len() < ATTEMPTS && !moves.offers.iter().any(|tried| tried == offer)
    })
}

pub(super) fn step(view: &DatabaseView, actions: &mut Vec<Action>) -> Option<Verdict> {
    let movable = view.crowded().into_iter().filter_map(|(one, node)| match view.relocation(one) {
        Relocation::Pod => Some((one, node, true)),
        Relocation::Volume if is_replaceable(view, one) => Some((one, node, false)),
        _ => None,
    });
    let (next, node, keeps_volume) =
        movable.max_by_key(|(one, node, keeps)| (*keeps, view.count_on(node), one.ordinal))?;
    if let Some(opening) = view.closed_until {
        return Some(rollout::waiting_for_window(opening));
    }
    let name = view.names.instance(next.ordinal);
    if let Some(why) = view.record().and_then(|record| rollout::obstacle(view, record, next)) {
        return Some(Verdict::yes(
            Reason::Spreading,
            format!("{name} leaves the node {node} after {why}"),
        ));
    }
    actions.push(match keeps_volume {
        true => Action::DeletePod(next.ordinal),
        false => vacating::begin(view, next.ordinal),
    });
    Some(Verdict::yes(
        Reason::Spreading,
        format!("moving {name} off the node {node}, which it shares"),
    ))
}

/// One for each shared node that no replica can leave.
pub fn notes(view: &DatabaseView) -> Vec<String> {
    let mut crowded = view.crowded();
    crowded.sort_by_key(|(_, node)| *node);
    let note = |replicas: &[(&Instance, &str)]| {
        let reasons = replicas.iter().map(|(one, node)| match view.relocation(one) {
            Relocation::Impossible(why) => Some((one.ordinal, *node, why)),
            _ => None,
        });
        let (ordinal, node, why) = reasons.collect::<Option<Vec<_>>>()?.pop()?;
        let (name, count) = (view.names.instance(ordinal), view.count_on(node));
        Some(format!(
            "the node {node} holds {count} instances, and {name} stays there, because {why}"
        ))
    };
    crowded.chunk_by(|one, next| one.1 == next.1).filter_map(note).collect()
}
