//! What PostgreSQL's and MySQL's servers do by themselves: commit, send the log, and acknowledge it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_agent::Failover;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Epoch, Member, Quorum};
use holdfast_engine::{Replicated, Upstream};
use rand::RngExt;

use super::{Process, Simulated};
use crate::Engine;
use crate::environment::Port;
use crate::judge::Write;
use crate::state::State;
use crate::troubles::{Traffic, Trouble};

/// Either end gives up a connection on which it has heard nothing for this long.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ENTRIES_PER_TICK: usize = 40;

#[derive(Default)]
pub enum Duty {
    #[default]
    Sealed,
    Replica(Replica),
    Primary(Primary),
}

pub struct Replica {
    pub upstream: Upstream,
    /// The server that it is connected to, and when that was last heard.
    pub source: Option<(u64, Duration)>,
    pub lacks_log: bool,
}

pub struct Primary {
    pub epoch: Epoch,
    pub quorum: Quorum,
    pub open: bool,
    /// How much of the log has passed its quorum, or was there when it started.
    pub committed: usize,
    pub senders: BTreeMap<Member, Sender>,
}

pub struct Sender {
    /// The replica's server, and how that introduced itself.
    server: u64,
    pub upstream: Upstream,
    pub flushed: usize,
    pub caught_up: bool,
    heard_at: Duration,
}

impl Process {
    pub(super) fn primary(&self) -> Option<&Primary> {
        if let Duty::Primary(primary) = &self.duty { Some(primary) } else { None }
    }

    pub(super) fn replica(&self) -> Option<&Replica> {
        if let Duty::Replica(replica) = &self.duty { Some(replica) } else { None }
    }

    /// On a primary that lets clients in.
    pub fn open_epoch(&self) -> Option<Epoch> {
        self.primary().filter(|primary| primary.open).map(|primary| primary.epoch)
    }

    pub fn is_async(&self) -> bool {
        self.primary().is_some_and(|primary| primary.quorum.is_async())
    }
}

impl Primary {
    /// MySQL counts whoever has a voter's account and asks to be counted, and PostgreSQL goes by name.
    pub fn counted(&self, engine: Engine) -> impl Iterator<Item = &Sender> {
        self.senders.values().filter(move |Sender { upstream, .. }| {
            upstream.epoch == self.epoch
                && self.quorum.voters.contains(&upstream.member)
                && (engine != Engine::Mysql || upstream.votes)
        })
    }

    pub fn acknowledged(&self, engine: Engine, synced: usize) -> usize {
        let mut flushed: Vec<_> = self.counted(engine).map(|sender| sender.flushed).collect();
        flushed.sort_unstable_by(|a, b| b.cmp(a));
        self.quorum
            .acks
            .checked_sub(1)
            .map_or(synced, |last| flushed.get(last).copied().unwrap_or(0))
    }

    fn admits(&self, engine: Engine, upstream: Upstream) -> bool {
        engine != Engine::Mysql
            || upstream.epoch == self.epoch
                && (!upstream.votes || self.quorum.voters.contains(&upstream.member))
    }
}

impl State {
    pub(super) fn primary(&self, pod: usize) -> Option<&Primary> {
        self.pods[pod].server()?.primary()
    }

    pub(super) fn primary_mut(&mut self, pod: usize) -> Option<&mut Primary> {
        if let Duty::Primary(primary) = &mut self.pods[pod].server_mut()?.duty {
            Some(primary)
        } else {
            None
        }
    }

    fn replica_mut(&mut self, pod: usize) -> Option<&mut Replica> {
        if let Duty::Replica(replica) = &mut self.pods[pod].server_mut()?.duty {
            Some(replica)
        } else {
            None
        }
    }

    /// The pod at the upstream's address, if its primary would let this replica in.
    pub(super) fn source_of(&self, upstream: Upstream) -> Option<usize> {
        let source = self.pods.iter().position(|pod| pod.address() == upstream.address)?;
        self.primary(source)?.admits(self.engine, upstream).then_some(source)
    }

    pub(super) fn talk(&self, one: usize, other: usize) -> bool {
        self.passes(one, other, Traffic::Replication)
            && self.passes(other, one, Traffic::Replication)
    }

    pub fn drop_log(&mut self) {
        for pod in 0..self.pods.len() {
            let senders =
                self.primary(pod).into_iter().flat_map(|primary| primary.senders.values());
            let needed = senders.filter(|one| self.now - one.heard_at < Duration::from_millis(500));
            let needed = needed.map(|sender| sender.flushed).min().unwrap_or(usize::MAX);
            if self.works(pod)
                && let Some(data) = self.data_mut(pod)
            {
                data.oldest = data.oldest.max(needed.min(data.synced.saturating_sub(3)));
            }
        }
    }

    /// A connection ends at once where the other end's node can say that the server has let go of it.
    fn drop_connections(&mut self, pod: usize) -> Option<()> {
        let is_over = |server: u64, heard_at: Duration, is_held: &dyn Fn(&Process) -> bool| {
            let holder =
                self.pods.iter().filter_map(|pod| pod.server()).find(|one| one.id == server);
            self.now - heard_at > CONNECTION_TIMEOUT || holder.is_some_and(|one| !is_held(one))
        };
        let was_told = |upstream: Upstream, server: u64| {
            let mut pods = (0..self.pods.len()).filter(|other| {
                let one = &self.pods[*other];
                if self.primary(pod).is_some() {
                    one.ordinal == upstream.member.ordinal
                } else {
                    one.address() == upstream.address
                }
            });
            pods.any(|other| {
                self.passes(other, pod, Traffic::Replication)
                    && self.pods[other].server().is_none_or(|one| one.id != server)
            })
        };
        match &self.pods[pod].server()?.duty {
            Duty::Primary(primary) => {
                let ended = primary.senders.iter().filter(|(_, sender)| {
                    let follows = |one: &Process| {
                        one.replica().is_some_and(|own| own.upstream == sender.upstream)
                    };
                    is_over(sender.server, sender.heard_at, &follows)
                        || was_told(sender.upstream, sender.server)
                        || !primary.admits(self.engine, sender.upstream)
                });
                for member in ended.map(|(member, _)| *member).collect::<Vec<_>>() {
                    self.primary_mut(pod)?.senders.remove(&member);
                }
            }
            Duty::Replica(Replica { upstream, source: Some((server, heard_at)), .. }) => {
                let leads = |one: &Process| {
                    one.primary().is_some_and(|own| own.admits(self.engine, *upstream))
                };
                if is_over(*server, *heard_at, &leads) || was_told(*upstream, *server) {
                    self.replica_mut(pod)?.source = None;
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Acknowledges what the replica has synced, and then fetches more.
    fn receive(&mut self, pod: usize) -> Option<()> {
        let (server, now) = (self.pods[pod].server()?, self.now);
        let (id, Replica { upstream, source: connection, .. }) = (server.id, server.replica()?);
        let (upstream, source) = (*upstream, self.source_of(*upstream)?);
        let source_id = self.pods[source].server().filter(|_| self.server_is_awake(source))?.id;
        let (own, its) = (self.data(pod)?, self.data(source)?);
        let (flushed, length, available) = (own.synced, own.log.len(), its.synced);
        let is_connected = connection.is_some_and(|(server, _)| server == source_id)
            && self
                .primary(source)?
                .senders
                .get(&upstream.member)
                .is_some_and(|one| one.server == id);
        if !is_connected {
            let (lacks_log, has_diverged) = (length < its.oldest, own.shared_with(its) < length);
            self.talk(pod, source).then_some(())?;
            self.replica_mut(pod)?.lacks_log = lacks_log;
            (!lacks_log && !has_diverged).then_some(())?;
            self.replica_mut(pod)?.source = Some((source_id, now));
            let sender = Sender { server: id, upstream, flushed, caught_up: false, heard_at: now };
            self.primary_mut(source)?.senders.insert(upstream.member, sender);
            return Some(());
        }
        if length < its.oldest {
            self.replica_mut(pod)?.source = None;
            return self.primary_mut(source)?.senders.remove(&upstream.member).map(drop);
        }
        if self.passes(pod, source, Traffic::Replication) {
            let sender = self.primary_mut(source)?.senders.get_mut(&upstream.member)?;
            (sender.flushed, sender.heard_at) = (flushed, now);
            sender.caught_up |= length + ENTRIES_PER_TICK >= available;
        }
        if self.passes(source, pod, Traffic::Replication) {
            self.replica_mut(pod)?.source = Some((source_id, now));
            let end = available.clamp(length, length + ENTRIES_PER_TICK);
            let entries = self.data(source)?.log[length..end].to_vec();
            self.data_mut(pod)?.log.extend(entries);
        }
        Some(())
    }

    fn replay(&mut self, pod: usize) -> Option<()> {
        let (id, synced) = (self.pods[pod].server()?.id, self.data(pod)?.synced);
        if !self.troubles.has(Trouble::ReplayHeld(id)) || self.primary(pod).is_some() {
            self.pods[pod].server_mut()?.applied = synced;
        }
        Some(())
    }

    fn commit(&mut self, pod: usize) -> Option<()> {
        let primary = self.primary(pod)?;
        let (epoch, open, is_async) = (primary.epoch, primary.open, primary.quorum.is_async());
        let acknowledged = primary.acknowledged(self.engine, self.data(pod)?.synced);
        self.primary_mut(pod)?.committed = acknowledged.max(primary.committed);
        let waiting = &mut self.pods[pod].server_mut()?.waiting;
        for write in waiting.extract_if(.., |write| write.index < acknowledged).collect::<Vec<_>>()
        {
            self.acknowledge(pod, write, is_async);
        }
        // Clients that all wait send no more.
        if open && self.pods[pod].server()?.waiting.len() < 16 && self.random.random_bool(self.load)
        {
            let (index, id) = self.append(pod, epoch, None)?;
            self.pods[pod].server_mut()?.waiting.push(Write { index, id, epoch, destroyed: false });
        }
        Some(())
    }

    /// When it cannot write its log, MySQL waits and the others exit.
    pub(super) fn sync(&mut self, pod: usize) -> Option<()> {
        let is_full = self.disk_is_full(pod);
        (!is_full || self.engine != Engine::Mysql).then_some(())?;
        let data = self.data_mut(pod)?;
        if is_full && data.synced < data.log.len() {
            data.log.truncate(data.synced);
            self.pods[pod].end_server(Some("no space is left"));
            return None;
        }
        data.synced = data.log.len();
        Some(())
    }
}

impl Simulated for Failover {
    fn server(port: Port) -> Arc<dyn Replicated> {
        Arc::new(port)
    }

    fn tick(state: &mut State) {
        for pod in 0..state.pods.len() {
            if state.works(pod) && state.sync(pod).is_some() {
                state.drop_connections(pod);
                state.replay(pod);
                state.receive(pod).or_else(|| state.commit(pod));
            }
        }
    }

    /// The primary has every write, and so have any of N voters that leave fewer than W out.
    fn can_form_quorum(state: &State) -> bool {
        let Some(record) = state.newest_record() else { return state.can_be_founded() };
        if state
            .api
            .route
            .as_ref()
            .is_some_and(|route| route.lineage == record.lineage && route.epoch > record.epoch)
        {
            return false;
        }
        let is_sound = |member: &&Member| state.sound_member(member.ordinal) == Some(**member);
        let suffices = |quorum: &Quorum| {
            let sound = quorum.voters.iter().filter(is_sound).count();
            sound > 0 && (quorum.acks == 0 || quorum.voters.len() - sound < quorum.acks)
        };
        if state
            .api
            .record_map
            .record
            .as_ref()
            .is_none_or(|stored| stored.generation < record.generation)
        {
            // Nobody can know what came after a lost record, if the lost volumes alone could have gone on.
            let excludes = |quorum: &Quorum| {
                quorum.voters.is_empty()
                    || quorum.acks > 0
                        && quorum.voters.iter().filter(is_sound).count() >= quorum.acks
                    || quorum.voters.iter().all(|voter| is_sound(&voter))
            };
            return is_sound(&&record.primary) && record.quorums.iter().any(excludes);
        }
        is_sound(&&record.primary) || record.quorums.iter().all(suffices)
    }

    fn ailment(state: &State) -> Option<String> {
        let mut primaries = (0..state.pods.len()).filter_map(|pod| state.primary(pod));
        let (Some(primary), None) = (primaries.next(), primaries.next()) else {
            return Some("there is not exactly one primary".into());
        };
        let replicas = usize::from(state.spec.instances) - 1;
        let voting = primary.counted(state.engine).filter(|sender| sender.caught_up).count();
        let is_async = state.spec.mode() == Mode::Async;
        let acks = if is_async { 0..=0 } else { replicas.div_ceil(2)..=replicas };
        let is_whole = voting == replicas && primary.quorum.voters.len() == replicas;
        (!is_whole || !acks.contains(&primary.quorum.acks))
            .then(|| format!("{voting} replicas vote, and commits wait for {:?}", primary.quorum))
    }
}
