//! The modelled world, and what each action does to it.

use std::sync::Arc;

use holdfast_api::database::Origin;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Epoch, Member, Position, Quorum, Record};
use holdfast_plan::failover::{Beat, Lead, Role, Step};
use holdfast_plan::founding::{self, Volume};

use crate::{Action, Budget, Database};

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct State {
    /// As the API server has it.
    pub record: Arc<Record>,
    pub nodes: Vec<Node>,
    pub budget: Budget,
    pub delayed: Option<Beat>,
    /// The writes whose clients were told of success.
    pub acknowledged: Vec<Position>,
    pub acknowledged_stale_write: bool,
    pub acknowledged_one_copy: bool,
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Node {
    pub member: Member,
    content: Volume,
    pub led: Epoch,
    pub mirror: Option<Arc<Record>>,
    /// The epoch that wrote each entry. With its place, that identifies the entry.
    log: Vec<Epoch>,
    pub role: Role,
    /// On a primary: how much of the log each replica has said that it has.
    received: Vec<(Member, usize)>,
    /// On a primary: the length of the log at its marker, and the writes whose clients wait.
    marker: usize,
    waiting: Vec<Position>,
}

impl Node {
    pub fn generation(&self) -> u64 {
        self.mirror.as_ref().map_or(0, |record| record.generation)
    }

    fn epoch(&self) -> Epoch {
        self.mirror.as_ref().map_or(0, |record| record.epoch)
    }

    pub fn beat(&self) -> Beat {
        let (member, epoch, generation) = (self.member, self.epoch(), self.generation());
        Beat {
            member,
            epoch,
            generation,
            volume: self.content,
            role: self.role.clone(),
            suspects: None,
            leaving: false,
            stranded: false,
            disk_stalls: false,
            missorts: false,
            slots: 0,
            delay: 0,
        }
    }

    fn end(&self) -> Position {
        Position { epoch: self.log.last().copied().unwrap_or(0), offset: self.log.len() as u64 }
    }

    fn has(&self, entry: Position) -> bool {
        self.log.get(entry.offset as usize - 1) == Some(&entry.epoch)
    }

    pub fn has_news_for(&self, replica: &Node) -> bool {
        !self.received.contains(&(replica.member, self.log.len()))
    }

    /// How much of the log the quorum that commits wait for has.
    fn acknowledged_length(&self) -> usize {
        let Role::Leading(Lead { requires: Some(quorum), .. }) = &self.role else { return 0 };
        let copies = |length| {
            self.received
                .iter()
                .filter(|(member, has)| *has >= length && quorum.voters.contains(member))
                .count()
        };
        (0..=self.log.len()).rfind(|length| copies(*length) >= quorum.acks).unwrap_or(0)
    }

    fn stop(&mut self, role: Role) {
        (self.role, self.marker) = (role, 0);
        self.received.clear();
        self.waiting.clear();
    }

    fn lead(&mut self) {
        let Some(record) = self.mirror.clone() else { return };
        let ends = self.log.windows(2).enumerate().filter(|(_, pair)| pair[0] != pair[1]);
        let forks =
            ends.map(|(at, pair)| Position { epoch: pair[0], offset: at as u64 + 1 }).collect();
        let requires = Some(record.quorum().clone());
        self.role = Role::Leading(Lead {
            epoch: record.epoch,
            forks,
            requires,
            confirmed: false,
            open: false,
        });
        (self.led, self.marker) = (record.epoch, self.log.len());
    }

    fn wipe(&mut self) {
        self.stop(Role::Stopped);
        (self.content, self.led) = (Volume::Empty, 0);
        self.member.nonce += 1;
        self.log.clear();
    }
}

impl State {
    /// Instance 1 is the primary, and all others are its voters.
    pub fn settled(model: &Database) -> Self {
        let members: Vec<_> =
            (1..=model.instances).map(|ordinal| Member { ordinal, nonce: 0 }).collect();
        let origin = Origin::default();
        let acks = if model.mode == Mode::Async { 0 } else { members.len() / 2 };
        let record = Arc::new(Record {
            established: 1,
            quorums: vec![Quorum { voters: members[1..].into(), acks }],
            ..founding::first_record(members[0], 1, model.mode, String::new(), origin)
        });
        let replica = |member: &Member| Node {
            member: *member,
            content: Volume::Whole,
            led: 0,
            mirror: Some(record.clone()),
            log: vec![1],
            role: Role::Following(1),
            received: Vec::new(),
            marker: 0,
            waiting: Vec::new(),
        };
        let mut nodes: Vec<_> = members.iter().map(replica).collect();
        nodes[0].lead();
        nodes[0].received = members[1..].iter().map(|member| (*member, 1)).collect();
        let mut state = State {
            record,
            nodes,
            budget: model.budget,
            delayed: None,
            acknowledged: Vec::new(),
            acknowledged_stale_write: false,
            acknowledged_one_copy: false,
        };
        state.apply(Action::Do(0, Step::Confirm));
        state
    }

    /// The running primary of an epoch, deposed or not.
    fn leader_of(&self, epoch: Epoch) -> Option<&Node> {
        self.nodes
            .iter()
            .find(|node| matches!(&node.role, Role::Leading(lead) if lead.epoch == epoch))
    }

    /// Whether a step would succeed, and is within the budget.
    pub fn allows(&self, at: usize, step: &Step) -> bool {
        let node = &self.nodes[at];
        match step {
            Step::Write(next) => {
                node.generation() == self.record.generation
                    && (self.budget.claims > 0 || next.election.is_none())
                    && (self.budget.voter_changes > 0 || !self.is_voter_change(next))
            }
            Step::Confirm => node.acknowledged_length() >= node.marker,
            Step::Clone | Step::Rewind => self.leader_of(node.epoch()).is_some(),
            _ => true,
        }
    }

    fn is_voter_change(&self, next: &Record) -> bool {
        next.epoch == self.record.epoch && next.quorum() != self.record.quorum()
    }

    pub fn apply(&mut self, action: Action) {
        match action {
            Action::Do(at, step) => self.perform(at, step),
            Action::CrashDuring(at, step) => {
                let node = &mut self.nodes[at];
                match step {
                    Step::Promote => node.log.push(node.epoch()),
                    _ => node.content = Volume::Torn,
                }
                self.apply(Action::Crash(at));
            }
            Action::Crash(at) => {
                self.budget.crashes -= 1;
                self.nodes[at].stop(Role::Stopped);
            }
            Action::LoseVolume(at) => {
                self.budget.lost_volumes -= 1;
                self.nodes[at].wipe();
                self.nodes[at].mirror = None;
            }
            Action::Learn(at, from) => {
                self.nodes[at].mirror =
                    from.map_or(Some(self.record.clone()), |peer| self.nodes[peer].mirror.clone());
            }
            Action::Delay(at) => {
                self.budget.delayed_beats -= 1;
                self.delayed = Some(self.nodes[at].beat());
            }
            Action::Write(at) => {
                self.budget.writes -= 1;
                let node = &mut self.nodes[at];
                node.log.push(node.led);
                node.waiting.push(node.end());
            }
            Action::Replicate { from, to } => {
                let next = self.nodes[from].log.get(self.nodes[to].log.len()).copied();
                let replica = &mut self.nodes[to];
                replica.log.extend(next);
                replica.content = Volume::Whole;
                let receipt = (replica.member, replica.log.len());
                let received = &mut self.nodes[from].received;
                received.retain(|(member, _)| *member != receipt.0);
                received.push(receipt);
                received.sort_unstable();
            }
        }
        self.answer_clients();
    }

    fn perform(&mut self, at: usize, step: Step) {
        let epoch = self.nodes[at].epoch();
        let source = self.leader_of(epoch).map(|leader| leader.log.clone()).unwrap_or_default();
        if let Step::Write(next) = &step {
            self.budget.claims -= u8::from(next.election.is_some());
            self.budget.voter_changes -= u8::from(self.is_voter_change(next));
        }
        let node = &mut self.nodes[at];
        match (step, &mut node.role) {
            (Step::Write(next), _) => self.record = Arc::new(next),
            (Step::Seal(epoch), _) => node.stop(Role::Sealed { epoch, end: node.end() }),
            (Step::Follow, role) => *role = Role::Following(epoch),
            (Step::Clone | Step::Rewind, _) => {
                node.stop(Role::Stopped);
                (node.log, node.content) = (source, Volume::Copied(epoch));
            }
            (Step::Wipe, _) => {
                self.budget.lost_volumes -= u8::from(
                    node.content == Volume::Whole || node.content == Volume::Copied(epoch),
                );
                node.wipe();
            }
            (Step::Promote, _) => {
                node.log.push(epoch);
                node.lead();
            }
            (Step::Resume, _) => node.lead(),
            (Step::Retire, _) => node.stop(Role::Retired(epoch)),
            (Step::Require(quorum), Role::Leading(lead)) => {
                (lead.requires, lead.confirmed, node.marker) =
                    (Some(quorum), false, node.log.len());
            }
            // Opening follows at once, and is no step of its own here.
            (Step::Confirm, Role::Leading(lead)) => {
                (lead.confirmed, lead.open, node.marker) = (true, true, 0)
            }
            (step, role) => unreachable!("the planner asked for {step:?} of {role:?}"),
        }
    }

    fn answer_clients(&mut self) {
        for at in 0..self.nodes.len() {
            let safe = self.nodes[at].acknowledged_length() as u64;
            let answered: Vec<_> =
                self.nodes[at].waiting.extract_if(.., |entry| entry.offset <= safe).collect();
            for entry in answered {
                self.acknowledged_one_copy |=
                    self.nodes[at].received.iter().all(|(_, has)| (*has as u64) < entry.offset);
                self.acknowledged_stale_write |=
                    self.recorded_primary().is_some_and(|primary| !primary.has(entry));
                self.acknowledged.push(entry);
            }
        }
    }

    /// `None` if its volume was lost.
    fn recorded_primary(&self) -> Option<&Node> {
        self.nodes.iter().find(|node| node.member == self.record.primary)
    }

    pub fn primaries_have_every_write(&self) -> bool {
        self.acknowledged.iter().all(|entry| {
            let later = |node: &&Node| matches!(&node.role, Role::Leading(lead) if lead.epoch >= entry.epoch);
            self.nodes.iter().filter(later).chain(self.recorded_primary()).all(|node| node.has(*entry))
        })
    }

    pub fn replicas_agree(&self) -> bool {
        self.nodes.iter().all(|node| match node.role {
            Role::Following(epoch) => {
                self.leader_of(epoch).is_none_or(|leader| leader.log.starts_with(&node.log))
            }
            _ => true,
        })
    }

    pub fn is_rewinding(&self) -> bool {
        self.nodes
            .iter()
            .any(|node| matches!(node.content, Volume::Copied(_)) && node.member.nonce == 0)
    }
}
