//! The promises about writes and reads, checked on the fake disks and servers. Nothing here asks the planner.

use std::time::Duration;

use holdfast_api::protocol::record::{Cause, Epoch, Ordinal, Record};

use crate::engines::Data;
use crate::kubelet::NOTICING;
use crate::state::{NAME, Pod, REBUILD_AFTER, State, VolumeId};

/// A primary that has been replaced must turn its readers away within this time.
const STALE_READS: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Judge {
    /// The first broken promise.
    pub failure: Option<String>,
    pub acknowledged: u64,
    /// When a client of the write Service was last told of a commit, and the nodes that had it.
    pub last_commit: Option<(Duration, usize)>,
    /// The latest epoch that has acknowledged a write.
    latest: Epoch,
    pub lineage: String,
    promised: Vec<Write>,
    /// What is acknowledged in earlier epochs is not promised, since a person has forced this one.
    forced: Epoch,
    /// No fault has struck for a while, and a person forces a choice as status advises.
    pub is_calm: bool,
    /// Since the database was last well, the spec has allowed commits that are on one volume.
    pub may_go_alone: bool,
    pub may_be_async: bool,
    /// When a fault last destroyed a volume.
    pub destroyed_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Write {
    /// Its place in the log, and what tells it from other entries in that place.
    pub index: usize,
    pub id: u64,
    /// Of the primary that acknowledged it. For etcd, the epoch in which its cluster was founded.
    pub epoch: Epoch,
    /// Faults have destroyed every copy. Still only a person may go on without it.
    pub destroyed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Culprit {
    Fault,
    Agent,
    Operator,
}

impl Judge {
    pub fn fail(&mut self, why: String) {
        tracing::info!("FAILS: {why}");
        self.failure.get_or_insert(why);
    }
}

impl Data {
    fn has(&self, write: &Write) -> bool {
        self.log.get(write.index).is_some_and(|entry| entry.id == write.id)
    }
}

impl State {
    /// The server in `pod` has told a client of a commit. `is_async` if it waited for nobody by choice.
    pub fn acknowledge(&mut self, pod: usize, write: Write, is_async: bool) {
        let holders = self.volumes.iter().filter(|one| {
            one.data.as_ref().is_some_and(|data| data.has(&write) && write.index < data.synced)
        });
        let (copies, nodes) = holders.fold((0, 0u64), |(copies, nodes), one| {
            (copies + 1, nodes | 1 << (one.node.unwrap_or(0) % 64))
        });
        let selected = format!("{NAME}-{}", self.pods[pod].ordinal);
        if self.api.route.as_ref().is_none_or(|route| route.pod == selected) {
            self.judge.last_commit = Some((self.now, nodes.count_ones() as usize));
        }
        self.judge.acknowledged += 1;
        self.judge.latest = self.judge.latest.max(write.epoch);
        if copies < 2 && !self.judge.may_go_alone || is_async && !self.judge.may_be_async {
            self.judge.fail(format!("{selected} acknowledged {write:?} with one copy"));
        }
        if is_async || write.epoch < self.judge.forced || self.is_recorded_async() {
            return;
        }
        self.judge.promised.push(write);
        for other in 0..self.pods.len() {
            let epoch = self.pods[other].server().and_then(|server| server.open_epoch());
            if epoch > Some(write.epoch) && !self.data(other).is_some_and(|data| data.has(&write)) {
                self.judge
                    .fail(format!("{selected} acknowledged {write:?}, which its successor lacks"));
            }
        }
    }

    fn is_recorded_async(&self) -> bool {
        self.api
            .record_map
            .record
            .iter()
            .flat_map(|record| &record.quorums)
            .any(|one| one.is_async())
    }

    /// The server in `pod` begins to take writes in `epoch`.
    pub fn judge_primary(&mut self, pod: usize, epoch: Epoch) {
        let is_missing = |write: &&Write| {
            write.epoch <= epoch && !self.data(pod).is_some_and(|data| data.has(write))
        };
        if let Some(write) = self.judge.promised.iter().find(is_missing) {
            let why = format!("{NAME}-{} takes writes without {write:?}", self.pods[pod].ordinal);
            self.judge.fail(why);
        }
    }

    /// Lets go of the promises that a person's choice ends, as this record is stored.
    pub fn note_record(&mut self, record: &Record) {
        let last = self.api.record_map.record.as_ref();
        let is_new = last.is_none_or(|last| last.epoch < record.epoch);
        let is_forced = record.succession.is_some_and(|one| one.cause == Cause::Forced);
        // Where faults have left no trace of a forced epoch, a person may force it once more.
        let was_asked =
            last.and_then(|last| last.election).is_some_and(|claim| claim.cause == Cause::Forced);
        if is_forced && is_new && (was_asked || record.epoch > self.judge.forced) {
            // Amid faults, the agents may not hear the best volume. Otherwise they must choose it.
            let counts =
                |ordinal: &&Ordinal| self.judge.is_calm || **ordinal == record.primary.ordinal;
            let volumes =
                self.claims.keys().filter(counts).map(|ordinal| self.claims[ordinal].volume);
            let sound =
                volumes.filter_map(|volume| self.sound_data(volume)).filter(|data| !data.corrupt);
            // A new cluster of etcd is made from what the survivor knew to be committed.
            let survives = |write: &&Write| {
                sound.clone().any(|data| data.has(write) && write.index < data.kept_by_force())
            };
            self.judge.promised = self.judge.promised.iter().filter(survives).copied().collect();
            self.judge.forced = record.epoch;
        }
        if record.quorums.iter().any(|quorum| quorum.is_async()) {
            self.judge.promised.clear();
        }
        // With every volume and the record gone, nothing tells the database from a new one.
        if std::mem::replace(&mut self.judge.lineage, record.lineage.clone()) != record.lineage {
            (self.judge.latest, self.judge.forced) = (0, 0);
            self.judge.promised.retain(|write| !write.destroyed);
        }
    }

    /// After a change that may have cost a copy.
    pub fn count_copies(&mut self, culprit: Culprit) {
        let mut promised = std::mem::take(&mut self.judge.promised);
        let sound: Vec<_> =
            (0..self.volumes.len()).filter_map(|one| self.sound_data(one)).collect();
        let mut lost = None;
        for write in promised.iter_mut().filter(|write| !write.destroyed) {
            write.destroyed = !sound.iter().any(|data| data.has(write));
            lost = lost.or(Some(*write).filter(|write| write.destroyed));
        }
        self.judge.promised = promised;
        if let Some(write) = lost.filter(|_| culprit != Culprit::Fault) {
            self.judge.fail(format!("the {culprit:?} destroyed the last copy of {write:?}"));
        }
    }

    /// Who answers for a decision that rests on what was true at `informed_at`.
    pub fn blame(&self, decider: Culprit, informed_at: Duration) -> Culprit {
        if self.judge.destroyed_at > Some(informed_at) { Culprit::Fault } else { decider }
    }

    /// The operator deletes a claim.
    pub fn judge_deletion(&mut self, volume: VolumeId) {
        let culprit = self
            .blame(Culprit::Operator, self.now.saturating_sub(NOTICING + Duration::from_secs(1)));
        let is_overdue = |pod: &Pod| {
            pod.unready_since.is_some_and(|since| self.now - since >= 2 * REBUILD_AFTER)
        };
        let has_waited = self.pods.iter().any(|pod| pod.volume == volume && is_overdue(pod));
        if culprit != Culprit::Fault && !self.judge.may_go_alone && !has_waited {
            self.judge_second_copy(volume);
        }
        self.volumes[volume].deleted = true;
        self.count_copies(culprit);
    }

    /// It must not leave a write with one copy while a sound replica has yet to catch up.
    fn judge_second_copy(&mut self, volume: VolumeId) {
        let others = self.claims.iter().filter(|(_, claim)| !claim.deleting);
        let sound: Vec<_> =
            others.filter_map(|(at, one)| Some((*at, self.sound_data(one.volume)?))).collect();
        let is_reachable = |(ordinal, _): &&(_, _)| {
            self.listed_pod(*ordinal)
                .is_some_and(|pod| self.troubles.reaches_api(self.pods[pod].node))
        };
        let is_endangered = |write: &&Write| {
            self.sound_data(volume).is_some_and(|data| data.has(write))
                && sound.iter().filter(|(_, data)| data.has(write)).count() < 2
                && sound.iter().filter(is_reachable).any(|(_, data)| !data.has(write))
        };
        if let Some(write) = self.judge.promised.iter().find(is_endangered) {
            let why = format!(
                "the operator deleted volume {volume}, with the only other copy of {write:?}"
            );
            self.judge.fail(why);
        }
    }

    /// Only the time counts in which its agent could have acted.
    pub fn judge_reads(&mut self, elapsed: Duration) {
        for pod in 0..self.pods.len() {
            let is_awake = self.agent_is_awake(pod) && self.server_is_awake(pod);
            let (latest, forced, ordinal) =
                (self.judge.latest, self.judge.forced, self.pods[pod].ordinal);
            let Some(server) = self.pods[pod].server_mut() else { continue };
            let is_stale =
                server.open_epoch().is_some_and(|epoch| (forced..latest).contains(&epoch));
            server.stale_for = match is_stale && is_awake && !server.is_async() {
                true => server.stale_for + elapsed,
                false => Duration::ZERO,
            };
            if server.stale_for > STALE_READS {
                self.judge
                    .fail(format!("{NAME}-{ordinal} still serves reads, though it was replaced"));
            }
        }
    }
}
