//! What an agent asks of PostgreSQL or MySQL. Where the real two differ, so do these.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use holdfast_api::database::access::Roster;
use holdfast_api::protocol::record::{Epoch, Position, Quorum};
use holdfast_engine::{
    Answer, LogLost, Passwords, ReplicaVitals, Replicated, Server, Upstream, Vitals,
};
use holdfast_repo::Recovery;

use super::Data;
use super::replication::{Duty, Primary, Replica};
use crate::Engine;
use crate::environment::Port;
use crate::state::State;

const SEAL_PATIENCE: Duration = Duration::from_secs(1);
const PROMOTION_SILENCE: Duration = Duration::from_secs(10);
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(1);

impl Port {
    fn is_mysql(&self) -> bool {
        self.sim.lock().engine == Engine::Mysql
    }

    fn is_primary(&self) -> bool {
        self.peek(|state, pod| state.primary(pod).is_some()) == Some(true)
    }

    async fn take_duty(&self, duty: Duty) -> Result<()> {
        let mut duty = Some(duty);
        self.step(2..40).await;
        self.ask_server(|state, pod| {
            state.pods[pod].server_mut()?.duty = duty.take()?;
            Some(Ok(()))
        })
        .await
    }

    async fn change_primary(&self, change: impl Fn(&mut Primary)) -> Result<()> {
        self.step(2..40).await;
        self.ask_server(|state, pod| {
            Some(state.primary_mut(pod).map(&change).context("it is not the primary"))
        })
        .await
    }

    /// Returns the end of the log, once that is durable.
    async fn settle(&self) -> Result<Position> {
        self.step(2..60).await;
        self.on_disk(|state, pod| {
            let data =
                state.data_mut(pod).filter(|data| !data.damaged).context("a file is damaged")?;
            data.synced = data.log.len();
            Ok(data.end())
        })
        .await
    }

    async fn lead(&self, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>> {
        let committed = self.settle().await?.offset as usize;
        let (quorum, senders) = (quorum.clone(), BTreeMap::new());
        self.take_duty(Duty::Primary(Primary { epoch, quorum, open: false, committed, senders }))
            .await?;
        self.with(|state, pod| Ok(state.data(pod).context("there is no data")?.forks(epoch))).await
    }

    /// Ends a primary's writes, and returns once every replica that is connected has them.
    pub(super) async fn send_the_rest(&self) -> Result<()> {
        self.ask_server(|state, pod| {
            state.pods[pod].server_mut()?.waiting.clear();
            let length = state.data(pod).map_or(0, |data| data.log.len());
            let Some(primary) = state.primary_mut(pod) else { return Some(Ok(())) };
            primary.open = false;
            let is_sent = primary.senders.values().all(|sender| sender.flushed >= length);
            (is_sent && !state.disk_stalls(pod)).then_some(Ok(()))
        })
        .await
    }

    /// Spends the time of a transfer from the primary, and returns its data.
    async fn fetch(&self, upstream: Upstream, millis: std::ops::Range<u64>) -> Result<Data> {
        let source = |state: &mut State, pod| {
            let source = state.source_of(Upstream { votes: false, ..upstream });
            let source = source
                .filter(|source| state.talk(pod, *source))
                .context("cannot reach the primary");
            let waits = source.as_ref().is_ok_and(|source| !state.works(*source));
            (!waits).then(|| {
                source.and_then(|source| state.data(source).cloned().context("it has no data"))
            })
        };
        self.until(source).await?;
        self.step(millis).await;
        let mut data = self.until(source).await?;
        data.log.truncate(data.synced);
        ensure!(!self.with(|state, pod| state.disk_is_full(pod)).await, "no space is left");
        Ok(data)
    }
}

impl Data {
    fn forks(&self, epoch: Epoch) -> Vec<Position> {
        let (mut forks, mut offset) = (Vec::new(), 0);
        for run in self.log.chunk_by(|a, b| a.epoch == b.epoch).filter(|run| run[0].epoch < epoch) {
            offset += run.len() as u64;
            forks.push(Position { epoch: run[0].epoch, offset });
        }
        forks
    }
}

#[async_trait]
impl Replicated for Port {
    fn hears_anonymously(&self) -> bool {
        self.is_mysql()
    }

    async fn clone_primary(&self, upstream: Upstream) -> Result<()> {
        let source = self.fetch(upstream, 200..3000).await?;
        let copy = Data { oldest: source.synced.saturating_sub(1), consistent_at: 0, ..source };
        self.on_disk(|state, pod| {
            let volume = state.pods[pod].volume;
            state.volumes[volume].data = Some(copy);
        })
        .await;
        Ok(())
    }

    async fn join_from_snapshot(&self, _: &Recovery, _: Upstream) -> Result<u64> {
        bail!("the simulation has no snapshots")
    }

    async fn prepare_rewind(
        &self,
        upstream: Upstream,
        _: Option<Position>,
        _: Position,
    ) -> Result<()> {
        if !self.is_mysql() {
            self.fetch(upstream, 10..200).await?;
        }
        self.kill().await;
        Ok(())
    }

    async fn rewind(&self, upstream: Upstream, fork: Option<Position>) -> Result<()> {
        ensure!(!self.is_mysql(), "MySQL cannot undo transactions");
        let fork = fork.context("its log is from too many epochs ago")?.offset as usize;
        let source = self.fetch(upstream, 100..1500).await?;
        self.on_disk(|state, pod| {
            let data = state.data_mut(pod).context("there is no data")?;
            let shared = data.shared_with(&source).min(fork);
            ensure!(data.oldest.max(source.oldest) <= shared, "the log since the fork is gone");
            data.log.truncate(shared);
            (data.synced, data.consistent_at) = (shared, source.synced);
            Ok(())
        })
        .await
    }

    async fn follow(&self, upstream: Upstream, _: &[Position], _: bool) -> Result<()> {
        if !self.is_running() || self.is_primary() {
            self.launch().await?;
        }
        self.take_duty(Duty::Replica(Replica { upstream, source: None, lacks_log: false })).await
    }

    async fn admit_readers(&self) -> Result<()> {
        self.ask_server(|_, _| Some(Ok(()))).await
    }

    async fn seal(&self) -> Result<Position> {
        let lets_go = !self.is_primary()
            && matches!(
                tokio::time::timeout(SEAL_PATIENCE, self.take_duty(Duty::Sealed)).await,
                Ok(Ok(()))
            );
        match lets_go {
            true => {}
            // Only a running MySQL knows what its crash recovery keeps.
            false if self.is_mysql() => self.launch().await?,
            false => self.kill().await,
        }
        self.settle().await
    }

    async fn promote(&self, epoch: Epoch, end: Position, quorum: &Quorum) -> Result<Vec<Position>> {
        if !self.is_running() {
            self.launch().await?;
        }
        let answers = tokio::time::timeout(PROMOTION_SILENCE, self.take_duty(Duty::Sealed));
        answers.await.context("the server hangs")??;
        let found = self.settle().await?;
        ensure!(found.offset >= end.offset, LogLost(format!("its log ends at {found:?}")));
        ensure!(found == end, "its log ends at {found:?}, and was sealed at {end:?}");
        let is_applied = |state: &mut State, pod: usize| {
            (state.pods[pod].server()?.applied as u64 >= end.offset).then_some(Ok(()))
        };
        self.ask_server(is_applied).await?;
        if !self.is_mysql() {
            // PostgreSQL begins its timeline with a record.
            self.ask_server(|state, pod| state.append(pod, epoch, None).map(|_| Ok(()))).await?;
        }
        self.lead(epoch, quorum).await
    }

    async fn resume(&self, epoch: Epoch, quorum: &Quorum) -> Result<Vec<Position>> {
        self.launch().await?;
        self.lead(epoch, quorum).await
    }

    async fn require(&self, quorum: &Quorum) -> Result<()> {
        self.change_primary(|primary| primary.quorum = quorum.clone()).await
    }

    async fn confirm(&self) -> Result<()> {
        self.step(1..10).await;
        let mut marker = None;
        self.ask_server(|state, pod| {
            let Some(primary) = state.primary(pod) else {
                return Some(Err(anyhow::anyhow!("it is not the primary")));
            };
            let acknowledged = primary.acknowledged(state.engine, state.data(pod)?.synced);
            let has_voters = primary.counted(state.engine).count() >= primary.quorum.acks;
            if marker.is_none() && (has_voters || state.engine != Engine::Mysql) {
                marker = state.append(pod, primary.epoch, None);
            }
            (marker?.0 < acknowledged).then_some(Ok(()))
        })
        .await
    }

    async fn open(&self) -> Result<()> {
        self.change_primary(|primary| primary.open = true).await?;
        self.with(|state, pod| {
            state.primary(pod).map(|one| one.epoch).map(|epoch| state.judge_primary(pod, epoch))
        })
        .await;
        Ok(())
    }

    async fn hand_over(&self, patience: Duration) {
        if !self.is_mysql() {
            return self.stop(patience).await;
        }
        let _ = tokio::time::timeout(STRAGGLER_PATIENCE, self.send_the_rest()).await;
        if !matches!(tokio::time::timeout(patience, self.take_duty(Duty::Sealed)).await, Ok(Ok(())))
        {
            self.kill().await;
        }
    }

    async fn apply_roster(&self, _: &Roster, _: &Passwords) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn retain_unarchived(&self, _: Option<u64>) -> Result<()> {
        Ok(())
    }

    async fn upkeep(&self) -> Result<()> {
        Ok(())
    }

    async fn oldest_offset(&self) -> Result<u64> {
        self.on_disk(|state, pod| Ok(state.data(pod).context("there is no data")?.oldest as u64))
            .await
    }

    fn lacks_log(&self) -> bool {
        self.peek(|state, pod| Some(state.pods[pod].server()?.replica()?.lacks_log)).flatten()
            == Some(true)
    }

    async fn knock(&self, address: IpAddr, hear: &(dyn Fn(Answer) + Sync)) {
        let reached = |state: &mut State, me| {
            let peer = state.pods.iter().position(|pod| pod.address() == address)?;
            state.talk(me, peer).then(|| state.server_is_awake(peer))
        };
        if let Some(is_awake) = self.with(reached).await {
            self.sim.sleep(1..8).await;
            hear(if is_awake { Answer::Server } else { Answer::Kernel });
        }
    }

    fn ran_out_of_memory(&self) -> bool {
        false
    }

    async fn vitals(&self, _: bool) -> Result<Vitals> {
        self.ask_server(|state, pod| Some(vitals(state, pod).context("the server is starting up")))
            .await
    }
}

fn vitals(state: &State, pod: usize) -> Option<Vitals> {
    let (server, data) = (state.pods[pod].server()?, state.data(pod)?);
    let flushed = Some(data.synced as u64).filter(|_| data.synced >= data.consistent_at)?;
    let Some(primary) = server.primary() else {
        let receiving = server.replica().is_some_and(|replica| replica.source.is_some());
        return Some(Vitals {
            flushed,
            applied: server.applied as u64,
            receiving,
            ..Vitals::default()
        });
    };
    if state.engine == Engine::Mysql {
        let committed = primary.committed as u64;
        let waits = primary.quorum.acks > 0 && committed < flushed;
        return Some(Vitals {
            flushed: committed + u64::from(waits),
            committed: Some(committed),
            ..Vitals::default()
        });
    }
    let senders = primary.senders.values().filter(|sender| sender.upstream.epoch == primary.epoch);
    let replicas = senders.map(|sender| ReplicaVitals {
        member: sender.upstream.member,
        flushed: sender.flushed as u64,
        pulse: 0,
        caught_up: sender.caught_up,
    });
    let writing = data.synced < data.log.len();
    Some(Vitals { flushed, writing, replicas: replicas.collect(), ..Vitals::default() })
}
