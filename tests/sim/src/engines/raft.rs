//! What etcd's servers do by themselves: Raft, with pre-votes, learners and a leader that checks its quorum.
//!
//! A message arrives in the tick in which it is sent, or never. A change of members takes effect as it is applied.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_agent::Raft;
use holdfast_api::protocol::record::{Epoch, Ordinal};
use holdfast_engine::etcd::RaftMember;
use holdfast_plan::raft::Listed;
use rand::RngExt;

use super::{Data, Simulated};
use crate::environment::Port;
use crate::judge::Write;
use crate::state::State;
use crate::troubles::Traffic;

const ELECTION_TIMEOUT: Duration = Duration::from_secs(1);
const ENTRIES_PER_TICK: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// A cluster of one begins.
    Found(u64, Ordinal),
    Admit(u64, Ordinal),
    Promote(u64),
    Remove(u64),
    /// A server of this ID tells its member's name, which it does at each start.
    Publish(u64, u64),
}

/// What a member keeps on its volume, beside the log.
#[derive(Clone, Default)]
pub struct Stable {
    /// The epoch in which the cluster was founded, and what tells it from every other.
    pub founded: Epoch,
    pub cluster: u64,
    pub id: u64,
    pub term: u64,
    pub committed: usize,
    pub members: Vec<Listed>,
    removed: Vec<u64>,
}

#[derive(Default)]
pub struct Volatile {
    /// On a newcomer: the members that it was told of.
    pub joining: Vec<Ordinal>,
    pub leader: u64,
    /// It answers clients from then on.
    pub is_published: bool,
    pub heard_at: Duration,
    pub election_at: Duration,
    publish_at: Duration,
    /// On the leader: how much of the log each member has, and when it last said so.
    pub matched: BTreeMap<u64, (usize, Duration)>,
}

impl Stable {
    fn voters(&self) -> impl Iterator<Item = &Listed> + Clone {
        self.members.iter().filter(|member| !member.learner)
    }

    pub fn is_voter(&self) -> bool {
        self.voters().any(|voter| voter.id == self.id)
    }

    fn apply(&mut self, change: Change) {
        let listed =
            |id, ordinal, learner| Listed { id, ordinal: Some(ordinal), learner, started: false };
        match change {
            Change::Found(id, ordinal) => self.members = vec![listed(id, ordinal, false)],
            Change::Admit(id, ordinal) => self.members.push(listed(id, ordinal, true)),
            Change::Remove(id) => {
                self.members.retain(|member| member.id != id);
                self.removed.push(id);
            }
            Change::Promote(id) | Change::Publish(id, _) => {
                for member in self.members.iter_mut().filter(|member| member.id == id) {
                    member.learner &= change != Change::Promote(id);
                    member.started |= change != Change::Promote(id);
                }
            }
        }
    }
}

impl State {
    pub(super) fn stable(&self, pod: usize) -> Option<&Stable> {
        self.data(pod)?.raft.as_ref().filter(|stable| stable.id != 0)
    }

    fn stable_mut(&mut self, pod: usize) -> Option<&mut Stable> {
        self.data_mut(pod)?.raft.as_mut()
    }

    pub(super) fn volatile(&self, pod: usize) -> Option<&Volatile> {
        Some(&self.pods[pod].server()?.raft)
    }

    pub(super) fn volatile_mut(&mut self, pod: usize) -> Option<&mut Volatile> {
        Some(&mut self.pods[pod].server_mut()?.raft)
    }

    pub(super) fn leads(&self, pod: usize) -> bool {
        self.stable(pod)
            .zip(self.volatile(pod))
            .is_some_and(|(stable, own)| own.leader == stable.id)
    }

    /// Clients find a new cluster once it has been recorded, or its pod is ready.
    fn is_known(&self, pod: usize) -> bool {
        let mirror =
            self.volumes[self.pods[pod].volume].state.as_ref().and_then(|own| own.record.as_ref());
        mirror.is_some_and(|record| record.generation > 1) || self.pods[pod].unready_since.is_none()
    }

    /// Makes a cluster of one from what the volume knows to be committed.
    pub(super) fn found_cluster(&mut self, pod: usize, founded: Epoch) {
        let (id, ordinal) = (self.new_id(), self.pods[pod].ordinal);
        let Some(data) = self.data_mut(pod) else { return };
        let last = data.raft.take().unwrap_or_default();
        data.log.truncate(last.committed);
        let mut stable = Stable {
            founded,
            cluster: id,
            id,
            term: last.term + 1,
            committed: last.committed + 1,
            ..Stable::default()
        };
        stable.apply(Change::Found(id, ordinal));
        (data.synced, data.raft) = (stable.committed, Some(stable));
        self.append(pod, last.term + 1, Some(Change::Found(id, ordinal)));
    }

    /// The pod in which a member of this pod's cluster works. Members find each other by their pods' names.
    pub(super) fn pod_of(&self, pod: usize, member: &Listed) -> Option<usize> {
        let other = self.listed_pod(member.ordinal?).filter(|other| self.works(*other))?;
        let (own, its) = (self.stable(pod)?, self.stable(other)?);
        (its.cluster == own.cluster && its.id == member.id).then_some(other)
    }

    /// Where this pod's proposals go.
    pub(super) fn leader_of(&self, pod: usize) -> Option<usize> {
        let leader = self.volatile(pod)?.leader;
        let is_it = |other: &usize| {
            self.works(*other)
                && self.leads(*other)
                && self.stable(*other).is_some_and(|its| its.id == leader)
        };
        (0..self.pods.len())
            .find(is_it)
            .filter(|other| self.passes(pod, *other, Traffic::Replication))
    }

    /// A newcomer asks the members that it was told of who it is.
    fn join(&mut self, pod: usize) -> Option<()> {
        let (told, ordinal) = (&self.volatile(pod)?.joining, Some(self.pods[pod].ordinal));
        let reachable = told.iter().filter_map(|other| self.listed_pod(*other));
        let mut reachable = reachable.filter(|other| self.works(*other) && self.talk(pod, *other));
        let own = reachable.find_map(|other| self.stable(other)).and_then(|its| {
            let own =
                its.members.iter().find(|member| member.ordinal == ordinal && !member.started)?;
            let (founded, cluster) = (its.founded, its.cluster);
            (its.members.len() == told.len()).then(|| Stable {
                founded,
                cluster,
                id: own.id,
                ..Stable::default()
            })
        });
        let volume = self.pods[pod].volume;
        match own.filter(|_| self.data(pod).is_none()) {
            Some(own) => {
                self.volumes[volume].data = Some(Data { raft: Some(own), ..Data::default() })
            }
            None => self.pods[pod].end_server(Some("discovery failed")),
        }
        Some(())
    }

    fn apply_up_to(&mut self, pod: usize, committed: usize) -> Option<()> {
        let server = self.pods[pod].server()?.id;
        let Data { log, raft: Some(stable), .. } = self.data_mut(pod)? else { return None };
        let mut is_published = false;
        for entry in log.iter().take(committed).skip(stable.committed) {
            entry.change.into_iter().for_each(|change| stable.apply(change));
            is_published |= entry.change == Some(Change::Publish(stable.id, server));
        }
        stable.committed = stable.committed.max(committed);
        self.volatile_mut(pod)?.is_published |= is_published;
        Some(())
    }

    pub(super) fn follow(&mut self, pod: usize, leader: u64, term: u64) -> Option<()> {
        let (now, timeout) = (self.now, ELECTION_TIMEOUT + self.millis(0..1000));
        self.stable_mut(pod)?.term = term;
        let server = self.pods[pod].server_mut()?;
        server.waiting.clear();
        (server.raft.leader, server.raft.election_at) = (leader, now + timeout);
        server.raft.heard_at = if leader == 0 { Duration::ZERO } else { now };
        Some(())
    }

    /// `is_transfer` if the leader has asked for it, which overrules the others' faith in that.
    pub(super) fn campaign(&mut self, pod: usize, is_transfer: bool) -> Option<()> {
        let term = self.stable(pod)?.term;
        self.follow(pod, 0, term);
        let (own, end) = (self.stable(pod).filter(|own| own.is_voter())?, self.data(pod)?.end());
        let peers = own
            .voters()
            .filter(|voter| voter.id != own.id)
            .filter_map(|voter| self.pod_of(pod, voter));
        let grants = |other: &usize| {
            let has_faith = self
                .volatile(*other)
                .is_some_and(|its| its.leader != 0 && self.now - its.heard_at < ELECTION_TIMEOUT);
            self.talk(pod, *other)
                && (is_transfer || !has_faith)
                && self.data(*other).is_some_and(|its| its.end() <= end)
        };
        let voters: Vec<_> = peers.filter(grants).chain([pod]).collect();
        (2 * voters.len() > own.voters().count()).then_some(())?;
        let (id, founded) = (own.id, own.founded);
        let term =
            voters.iter().filter_map(|voter| self.stable(*voter)).map(|its| its.term).max()? + 1;
        for voter in voters {
            self.follow(voter, id, term);
        }
        tracing::info!("db-{} leads term {term}", self.pods[pod].ordinal);
        self.volatile_mut(pod)?.matched.clear();
        if self.is_known(pod) {
            self.judge_primary(pod, founded);
        }
        self.append(pod, term, None).map(drop)
    }

    fn replicate(&mut self, pod: usize, member: &Listed) -> Option<()> {
        let other = self
            .pod_of(pod, member)
            .filter(|other| *other != pod && self.passes(pod, *other, Traffic::Replication))?;
        let (answers, now) = (self.passes(other, pod, Traffic::Replication), self.now);
        let (&Stable { id, term, committed, .. }, its_term) =
            (self.stable(pod)?, self.stable(other)?.term);
        if its_term > term {
            return answers.then(|| self.follow(pod, 0, its_term))?;
        }
        self.follow(other, id, term);
        let (own, its) = (self.data(pod)?, self.data(other)?);
        let shared = own.shared_with(its);
        let entries = own.log[shared..own.log.len().min(shared + ENTRIES_PER_TICK)].to_vec();
        let matched = shared + entries.len();
        if !entries.is_empty() {
            let its = self.data_mut(other)?;
            its.log.splice(shared.., entries);
            its.synced = its.synced.min(shared);
            self.sync(other)?;
        }
        self.apply_up_to(other, committed.min(matched));
        answers
            .then(|| self.volatile_mut(pod)?.matched.insert(member.id, (matched, now)))?
            .map(drop)
    }

    fn lead(&mut self, pod: usize) -> Option<()> {
        for member in self.stable(pod)?.members.clone() {
            if self.leads(pod) {
                self.replicate(pod, &member);
            }
        }
        self.leads(pod).then_some(())?;
        let (data, own, volatile) = (self.data(pod)?, self.stable(pod)?, self.volatile(pod)?);
        let standing = |voter: &Listed| match voter.id == own.id {
            true => (data.synced, self.now),
            false => volatile.matched.get(&voter.id).copied().unwrap_or_default(),
        };
        let (mut lengths, mut times): (Vec<_>, Vec<_>) = own.voters().map(standing).unzip();
        lengths.sort_unstable();
        times.sort_unstable();
        let majority = lengths.len().checked_sub(1)? / 2;
        let (term, epoch, agreed) = (own.term, own.founded, lengths[majority]);
        let is_own = agreed > 0 && data.log[agreed - 1].epoch == term;
        let heard_at = volatile.heard_at.max(times[majority]);
        if self.now - heard_at > ELECTION_TIMEOUT {
            return self.follow(pod, 0, term);
        }
        self.volatile_mut(pod)?.heard_at = heard_at;
        if is_own {
            self.apply_up_to(pod, agreed);
            let waiting = &mut self.pods[pod].server_mut()?.waiting;
            for write in waiting.extract_if(.., |write| write.index < agreed).collect::<Vec<_>>() {
                self.acknowledge(pod, write, false);
            }
        }
        if self.volatile(pod)?.is_published
            && self.is_known(pod)
            && self.random.random_bool(self.load)
        {
            let (index, id) = self.append(pod, term, None)?;
            self.pods[pod].server_mut()?.waiting.push(Write { index, id, epoch, destroyed: false });
        }
        Some(())
    }

    fn step(&mut self, pod: usize) -> Option<()> {
        let Some(own) = self.stable(pod) else { return self.join(pod) };
        let knows_of_removal = |other: usize| {
            // A leader outlives its own removal for long enough to tell the others.
            self.stable(other).is_some_and(|its| its.removed.contains(&own.id))
                && !(other == pod && self.leads(pod))
                && self.works(other)
                && self.talk(pod, other)
        };
        if (0..self.pods.len()).any(knows_of_removal) {
            self.pods[pod].end_server(None);
            return None;
        }
        let (publication, now) = (Change::Publish(own.id, self.pods[pod].server()?.id), self.now);
        self.sync(pod)?;
        let volatile = self.volatile(pod)?;
        if !volatile.is_published
            && now >= volatile.publish_at
            && let Some(leader) = self.leader_of(pod)
        {
            self.append(leader, self.stable(leader)?.term, Some(publication));
            self.volatile_mut(pod)?.publish_at = now + ELECTION_TIMEOUT;
        }
        match self.leads(pod) {
            true => self.lead(pod),
            false if now >= self.volatile(pod)?.election_at => self.campaign(pod, false),
            false => None,
        }
    }
}

impl Simulated for Raft {
    fn server(port: Port) -> Arc<dyn RaftMember> {
        Arc::new(port)
    }

    fn tick(state: &mut State) {
        for pod in 0..state.pods.len() {
            if state.works(pod) {
                state.step(pod);
            }
        }
    }

    /// Each sound member must find a majority of its voters sound, whichever changes in its log take effect.
    fn can_form_quorum(state: &State) -> bool {
        let seated = state.claims.values().filter(|claim| {
            state.volumes[claim.volume].state.as_ref().is_some_and(|own| own.seat.is_some())
                && !state.is_unopened_copy(claim.volume)
        });
        let sound =
            seated.filter_map(|claim| state.sound_data(claim.volume)).filter(|data| !data.corrupt);
        let mut sound: Vec<_> =
            sound.filter_map(|data| Some((data, data.raft.as_ref()?))).collect();
        let Some(record) = state.newest_record() else { return state.can_be_founded() };
        sound.retain(|(_, stable)| stable.founded >= record.founded());
        let has_majority = |stable: &Stable| {
            let is_sound = |voter: &&Listed| sound.iter().any(|(_, its)| its.id == voter.id);
            2 * stable.voters().filter(is_sound).count() > stable.voters().count()
        };
        let stays_so = |(data, stable): &(&Data, &Stable)| {
            let mut later = (*stable).clone();
            let mut changes =
                data.log.iter().skip(stable.committed).filter_map(|entry| entry.change);
            has_majority(stable)
                && changes.all(|change| {
                    later.apply(change);
                    has_majority(&later)
                })
        };
        !sound.is_empty() && sound.iter().all(stays_so)
    }

    fn ailment(state: &State) -> Option<String> {
        let Some(leader) = (0..state.pods.len()).find(|pod| state.leads(*pod)) else {
            return Some("there is no leader".into());
        };
        let members = &state.stable(leader)?.members;
        let takes_part = |member: &&Listed| {
            let pod = state.pod_of(leader, member).filter(|_| !member.learner);
            pod.is_some_and(|pod| state.leader_of(pod) == Some(leader))
        };
        let size = usize::from(state.spec.instances);
        (members.len() != size || members.iter().filter(takes_part).count() != size)
            .then(|| format!("the members are {members:?}"))
    }
}
