//! What can happen to a database, and how each history draws from that.

use std::time::Duration;

use holdfast_api::database::replication::{Durability, Mode};
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::{Cause, Record, Request};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::Engine;
use crate::judge::Culprit;
use crate::state::{NAME, Spec, State, Volume};
use crate::troubles::{Traffic, Trouble};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    CrashServer,
    CrashAgent,
    PowerOff,
    PauseServer,
    PauseAgent,
    /// A replica is busy with one long statement.
    HoldReplay,
    /// One of the first five strikes whichever agent takes one of the next steps.
    Ambush,

    StallDisk,
    FillDisk,
    /// Every server drops the log that no connected replica needs.
    DropLog,
    LoseVolume,
    /// The claim is replaced by a copy of its own volume, or of another instance's.
    CopyVolume,
    /// No server starts on it.
    DamageVolume,
    /// It takes no write ever again.
    FailDisk,
    /// It serves other data than its peers, as an audit would find.
    CorruptVolume,
    LoseNode,

    CutNode,
    /// One way, to or from one peer or all of them.
    BlockHeartbeats,
    BlockReplication,
    BlockApiServer,
    StopApiServer,
    StaleWatches,
    LoseAnswers,
    DeleteRecord,
    /// The API server comes back with an older record.
    RollBackRecord,
    StopOperator,

    Evict,
    DeletePodByForce,
    Switchover,
    Scale,
    ChangeDurability,
    Force,
}

const WEIGHTS: [(Fault, u32); 32] = [
    (Fault::CrashServer, 20),
    (Fault::CrashAgent, 10),
    (Fault::PowerOff, 20),
    (Fault::PauseServer, 6),
    (Fault::PauseAgent, 6),
    (Fault::HoldReplay, 6),
    (Fault::Ambush, 30),
    (Fault::StallDisk, 6),
    (Fault::FillDisk, 4),
    (Fault::DropLog, 15),
    (Fault::LoseVolume, 3),
    (Fault::CopyVolume, 2),
    (Fault::DamageVolume, 2),
    (Fault::FailDisk, 2),
    (Fault::CorruptVolume, 2),
    (Fault::LoseNode, 2),
    (Fault::CutNode, 12),
    (Fault::BlockHeartbeats, 8),
    (Fault::BlockReplication, 15),
    (Fault::BlockApiServer, 5),
    (Fault::StopApiServer, 4),
    (Fault::StaleWatches, 4),
    (Fault::LoseAnswers, 4),
    (Fault::DeleteRecord, 2),
    (Fault::RollBackRecord, 2),
    (Fault::StopOperator, 2),
    (Fault::Evict, 10),
    (Fault::DeletePodByForce, 3),
    (Fault::Switchover, 10),
    (Fault::Scale, 5),
    (Fault::ChangeDurability, 4),
    (Fault::Force, 2),
];
const SUDDEN: [Fault; 6] = [
    Fault::CrashServer,
    Fault::CrashAgent,
    Fault::PowerOff,
    Fault::PauseServer,
    Fault::PauseAgent,
    Fault::CutNode,
];

pub struct Ambush {
    steps_left: u32,
    fault: Fault,
    /// It waits for a step of the recorded primary's agent.
    awaits_primary: bool,
}

/// The faults of one history. With only some kinds, those meet far more often than among all.
pub struct Mix(Vec<(Fault, u32)>);

impl Mix {
    pub fn new(state: &mut State) -> Self {
        let is_raft = state.engine == Engine::Etcd;
        let applies = |fault: Fault| match fault {
            Fault::CorruptVolume => is_raft,
            Fault::DropLog | Fault::ChangeDurability | Fault::HoldReplay => !is_raft,
            _ => true,
        };
        let share = [0.2, 0.4, 1.0][state.random.random_range(0..3)];
        let mut is_drawn = |fault| fault == Fault::PowerOff || state.random.random_bool(share);
        Mix(WEIGHTS.into_iter().filter(|(fault, _)| applies(*fault) && is_drawn(*fault)).collect())
    }

    pub fn inflict(&self, state: &mut State) {
        let drawn = self.0.choose_weighted(&mut state.random, |(_, weight)| *weight);
        let fault = drawn.expect("every mix has a fault").0;
        let primary = state.api.record_map.record.as_ref().map(|record| record.primary.ordinal);
        let primary = primary.and_then(|ordinal| state.listed_pod(ordinal));
        let any = (0..state.pods.len()).choose(&mut state.random);
        if let Some(pod) = primary.filter(|_| state.random.random_bool(0.4)).or(any) {
            state.inflict(fault, pod);
        }
    }
}

pub fn random_spec(engine: Engine, random: &mut StdRng) -> Spec {
    use Durability::{Async, Auto, Available, Strict};
    let instances = [1, 2, 2, 3, 3, 3, 3, 3, 5, 5][random.random_range(0..10)];
    let durability =
        [Auto, Auto, Auto, Strict, Strict, Available, Async][random.random_range(0..7)];
    match engine {
        Engine::Etcd => Spec { instances: instances | 1, durability: Auto },
        _ => Spec { instances, durability }.valid(),
    }
}

impl Spec {
    fn valid(self) -> Spec {
        let is_refused = self.instances == 1 && self.durability == Durability::Strict;
        Spec { durability: if is_refused { Durability::Auto } else { self.durability }, ..self }
    }
}

impl State {
    pub fn set_spec(&mut self, spec: Spec) {
        tracing::info!("{spec:?}");
        self.spec = spec;
        // etcd has no Strict: it begins with one member, and drops those that are broken.
        self.judge.may_go_alone |= spec.mode() != Mode::Strict || self.engine == Engine::Etcd;
        self.judge.may_be_async |= spec.mode() == Mode::Async;
    }

    /// Once the database is well, its mode is in force.
    pub fn hold_to_spec(&mut self) {
        (self.judge.may_go_alone, self.judge.may_be_async, self.judge.is_calm) =
            (false, false, false);
        self.set_spec(self.spec);
    }

    pub fn spring_ambush(&mut self, pod: usize) {
        let primary = self.api.record_map.record.as_ref().map(|record| record.primary.ordinal);
        let is_primary = primary == Some(self.pods[pod].ordinal);
        let is_due = |ambush: &mut Ambush| {
            ambush.steps_left -= u32::from(is_primary || !ambush.awaits_primary);
            ambush.steps_left == 0
        };
        if let Some(ambush) = self.ambush.take_if(is_due) {
            self.inflict(ambush.fault, pod);
        }
    }

    /// What `holdfast switchover --force` or, for etcd, `holdfast recover` asks for.
    pub fn force(&mut self, to: Option<u8>) {
        let epoch = self.api.record_map.record.as_ref().map_or(0, |record| record.epoch);
        self.request(Request { epoch, cause: Cause::Forced, to });
    }

    pub fn request(&mut self, request: Request) {
        if !self.troubles.has(Trouble::ApiAway) && self.api.record_map.generation.is_some() {
            tracing::info!("a person asks for {request:?}");
            self.edit_record_map().request = Some(request);
        }
    }

    fn inflict(&mut self, fault: Fault, pod: usize) {
        let length = match self.random.random_range(0..10) {
            0..3 => self.millis(100..1500),
            3..8 => self.millis(1500..7000),
            _ => self.millis(7000..40_000),
        };
        self.inflict_for(fault, pod, length);
    }

    pub fn inflict_for(&mut self, fault: Fault, pod: usize, length: Duration) {
        let (ordinal, volume) = (self.pods[pod].ordinal, self.pods[pod].volume);
        let Some(node) = self.pods[pod].node else { return };
        tracing::info!("FAULT {fault:?} at {NAME}-{ordinal}");
        let is_api_up = !self.troubles.has(Trouble::ApiAway);
        match fault {
            Fault::CrashServer => self.pods[pod].end_server(None),
            Fault::CrashAgent => self.end_container(pod),
            Fault::PowerOff => {
                self.begin(Trouble::Off(node), length);
                self.power_off(node);
            }
            Fault::PauseServer => {
                if let Some(server) = self.pods[pod].server() {
                    self.begin(Trouble::Paused(server.id), length);
                }
            }
            Fault::HoldReplay => {
                if let Some(server) = self.pods[pod].server() {
                    self.begin(Trouble::ReplayHeld(server.id), length);
                }
            }
            Fault::PauseAgent => {
                if let Some(container) = &self.pods[pod].container {
                    container.switch.pause(true);
                    self.begin(Trouble::Paused(container.id), length);
                }
            }
            Fault::Ambush => {
                self.ambush = Some(Ambush {
                    steps_left: self.random.random_range(1..50),
                    fault: SUDDEN[self.random.random_range(0..SUDDEN.len())],
                    awaits_primary: self.random.random_bool(0.5),
                });
                // Agents take steps when something has happened.
                let first = SUDDEN[self.random.random_range(0..3)];
                self.inflict(first, pod);
            }

            Fault::StallDisk => self.begin(Trouble::Stalled(volume), length),
            Fault::FillDisk => self.begin(Trouble::Full(volume), length),
            Fault::DropLog => self.drop_log(),
            Fault::LoseVolume => self.replace_volume(pod, Volume::default()),
            Fault::CopyVolume => {
                let other = self.random.random_range(0..self.volumes.len());
                let source = if self.random.random_bool(0.5) { volume } else { other };
                let mut copy = Volume {
                    node: None,
                    deleted: false,
                    failed: false,
                    ..self.volumes[source].clone()
                };
                copy.data.iter_mut().for_each(|data| data.log.truncate(data.synced));
                self.replace_volume(pod, copy);
            }
            Fault::DamageVolume | Fault::FailDisk => {
                self.volumes[volume].failed |= fault == Fault::FailDisk;
                self.data_mut(pod).into_iter().for_each(|data| data.damaged = true);
                self.pods[pod].end_server(Some("a file is damaged"));
            }
            Fault::CorruptVolume => {
                self.data_mut(pod).into_iter().for_each(|data| data.corrupt = true)
            }
            Fault::LoseNode => {
                self.begin(Trouble::Lost(node), Duration::MAX);
                self.power_off(node);
                self.nodes += 1;
            }

            Fault::CutNode => self.begin(Trouble::Cut(node), length),
            Fault::BlockHeartbeats => self.block(node, Traffic::Heartbeats, length),
            Fault::BlockReplication => self.block(node, Traffic::Replication, length),
            Fault::BlockApiServer => self.begin(Trouble::ApiBlocked(node), length),
            Fault::StopApiServer => self.begin(Trouble::ApiAway, length),
            Fault::StaleWatches => self.begin(Trouble::StaleWatches(node), length),
            Fault::LoseAnswers => self.begin(Trouble::LostAnswers, length),
            Fault::DeleteRecord => *self.edit_record_map() = RecordMap::default(),
            Fault::RollBackRecord => {
                // An agent that is no further than the backup cannot tell that anything was lost.
                let generation =
                    |record: &Option<Record>| record.as_ref().map_or(0, |one| one.generation);
                let backup = generation(&self.api.backup.record);
                let in_use = self
                    .pods
                    .iter()
                    .map(|pod| pod.volume)
                    .chain(self.claims.values().map(|one| one.volume));
                let mut mirrors = in_use.filter_map(|volume| self.volumes[volume].state.as_ref());
                if backup == generation(&self.api.record_map.record)
                    || mirrors.all(|one| generation(&one.record) > backup)
                {
                    *self.edit_record_map() = self.api.backup.clone();
                }
            }
            Fault::StopOperator => self.begin(Trouble::OperatorAway, length),

            Fault::Evict | Fault::DeletePodByForce if is_api_up => {
                let by_force = fault == Fault::DeletePodByForce;
                self.pods[pod].forgotten |= by_force && self.random.random_bool(0.5);
                self.delete_pod(pod, by_force);
            }
            Fault::Evict | Fault::DeletePodByForce => {}
            Fault::Switchover => {
                let Some(record) = &self.api.record_map.record else { return };
                let to = Some(ordinal).filter(|ordinal| *ordinal != record.primary.ordinal);
                self.request(Request { epoch: record.epoch, cause: Cause::Requested, to });
            }
            Fault::Scale => {
                let instances = random_spec(self.engine, &mut self.random).instances;
                self.set_spec(Spec { instances, ..self.spec }.valid());
            }
            Fault::ChangeDurability => {
                let durability = random_spec(self.engine, &mut self.random).durability;
                self.set_spec(Spec { durability, ..self.spec }.valid());
            }
            Fault::Force => {
                let has_data =
                    self.api.record_map.reports.get(&ordinal).is_some_and(|one| one.has_data);
                let is_named =
                    has_data && self.engine != Engine::Etcd && self.random.random_bool(0.5);
                self.force(is_named.then_some(ordinal));
            }
        }
        if matches!(
            fault,
            Fault::LoseVolume
                | Fault::CopyVolume
                | Fault::DamageVolume
                | Fault::FailDisk
                | Fault::LoseNode
        ) {
            self.judge.destroyed_at = Some(self.now);
            self.count_copies(Culprit::Fault);
        }
    }

    fn block(&mut self, node: usize, traffic: Traffic, length: Duration) {
        let mut others: Vec<_> = self.pods.iter().filter_map(|pod| pod.node).collect();
        others.retain(|other| *other != node);
        if self.random.random_bool(0.5) {
            others = others.choose(&mut self.random).copied().into_iter().collect();
        }
        let is_inward = self.random.random_bool(0.5);
        for other in others {
            let (from, to) = if is_inward { (other, node) } else { (node, other) };
            self.begin(Trouble::Blocked(from, to, traffic), length);
        }
    }

    fn replace_volume(&mut self, pod: usize, replacement: Volume) {
        let (ordinal, volume) = (self.pods[pod].ordinal, self.pods[pod].volume);
        if self.claims.get(&ordinal).is_none_or(|claim| claim.volume != volume) {
            return;
        }
        for user in 0..self.pods.len() {
            if self.pods[user].volume == volume {
                self.end_container(user);
                self.delete_pod(user, true);
            }
        }
        self.volumes[volume].deleted = true;
        self.new_claim(ordinal, replacement);
    }
}
