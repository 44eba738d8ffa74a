//! What an agent asks of etcd. Its file never fills or needs defragmenting here.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use holdfast_api::protocol::record::Ordinal;
use holdfast_engine::etcd::proto::{Header, Status};
use holdfast_engine::etcd::{Quota, RaftMember};
use holdfast_plan::raft::Listed;

use super::raft::{Change, Stable};
use crate::environment::Port;
use crate::state::State;

const DEADLINE: Duration = Duration::from_secs(5);
const QUOTA: u64 = 1 << 28;
const SIZE: u64 = 1 << 20;

impl Stable {
    /// Each new cluster begins far ahead of the last.
    fn first_revision(&self) -> u64 {
        self.founded << 32
    }

    fn revision(&self) -> u64 {
        self.first_revision() + self.committed as u64
    }
}

impl Port {
    /// A server that has yet to catch up with its cluster lets its clients wait.
    async fn ask_member<T>(
        &self,
        mut look: impl FnMut(&mut State, usize) -> Option<Result<T>>,
    ) -> Result<T> {
        let answer = self.ask_server(|state, pod| {
            state.volatile(pod)?.is_published.then(|| look(state, pod))?
        });
        tokio::time::timeout(DEADLINE, answer).await.context("the server does not answer")?
    }

    /// Has the leader take up a change of members, if it passes that one's `check`, and waits until it is applied here.
    async fn propose(
        &self,
        change: Change,
        check: impl Fn(&State, usize) -> Result<()>,
    ) -> Result<()> {
        self.step(1..20).await;
        let mut proposed = None;
        self.ask_member(|state, pod| {
            if proposed.is_none() {
                let leader = state.leader_of(pod)?;
                let (log, its) = (&state.data(leader)?.log, state.stable(leader)?);
                let mut pending = log.iter().skip(its.committed).filter_map(|entry| entry.change);
                if pending.any(|change| !matches!(change, Change::Publish(..))) {
                    return Some(Err(anyhow!("another change of members is under way")));
                }
                if let Err(refusal) = check(state, leader) {
                    return Some(Err(refusal));
                }
                proposed = state.append(leader, its.term, Some(change));
            }
            let ((index, id), data) = (proposed?, state.data(pod)?);
            (index < state.stable(pod)?.committed && data.log[index].id == id).then_some(Ok(()))
        })
        .await
    }
}

fn listed(state: &State, pod: usize) -> &[Listed] {
    state.stable(pod).map_or(&[], |stable| &stable.members)
}

#[async_trait]
impl RaftMember for Port {
    async fn start(&self, members: &[Ordinal]) -> Result<()> {
        // The real process starts, and only then gives up.
        let _ = self.launch().await;
        self.with(|state, pod| {
            state.volatile_mut(pod)?.joining = members.into();
            state.follow(pod, 0, state.stable(pod)?.term)
        })
        .await;
        Ok(())
    }

    async fn status(&self) -> Result<Status> {
        self.ask_member(|state, pod| {
            let own = state.stable(pod)?;
            Some(Ok(Status {
                header: Some(Header {
                    cluster_id: own.cluster,
                    member_id: own.id,
                    revision: own.revision(),
                }),
                version: "3.5.26".into(),
                size: SIZE,
                size_in_use: SIZE,
                leader: state.volatile(pod)?.leader,
                committed: own.committed as u64,
                applied: own.committed as u64,
                term: own.term,
                errors: Vec::new(),
                learner: !own.is_voter(),
            }))
        })
        .await
    }

    async fn is_bare(&self) -> Result<bool> {
        Ok(self.on_disk(|state, pod| state.data(pod).is_none_or(|data| data.log.is_empty())).await)
    }

    async fn acknowledged(&self) -> Result<u64> {
        self.ask_member(|state, pod| Some(Ok(state.stable(state.leader_of(pod)?)?.revision())))
            .await
    }

    async fn hash(&self, revision: u64) -> Result<Option<(i64, u32)>> {
        self.ask_member(|state, pod| {
            let (data, own) = (state.data(pod)?, state.stable(pod)?);
            let last = revision
                .checked_sub(own.first_revision() + 1)
                .filter(|_| revision <= own.revision());
            let flaw = if data.corrupt { !(own.id as u32) } else { 0 };
            Some(Ok(last.map(|last| (0, data.log[last as usize].id as u32 ^ flaw))))
        })
        .await
    }

    async fn members(&self) -> Result<Vec<Listed>> {
        self.ask_member(|state, pod| Some(Ok(listed(state, pod).into()))).await
    }

    async fn admit(&self, ordinal: Ordinal) -> Result<()> {
        let id = self.sim.lock().new_id();
        let check = |state: &State, leader| {
            let is_in_the_way = |one: &Listed| one.learner || one.ordinal == Some(ordinal);
            ensure!(
                !listed(state, leader).iter().any(is_in_the_way),
                "too many learners, or the URL exists"
            );
            Ok(())
        };
        self.propose(Change::Admit(id, ordinal), check).await
    }

    async fn promote(&self, id: u64) -> Result<()> {
        let check = |state: &State, leader| {
            let matched =
                state.volatile(leader).and_then(|its| its.matched.get(&id)).map_or(0, |one| one.0);
            let is_in_sync =
                state.data(leader).is_some_and(|data| 10 * matched >= 9 * data.log.len());
            let is_learner = listed(state, leader).iter().any(|one| one.id == id && one.learner);
            ensure!(is_learner && is_in_sync, "only a learner that is in sync can be promoted");
            Ok(())
        };
        self.propose(Change::Promote(id), check).await
    }

    async fn remove(&self, id: u64) -> Result<()> {
        let check = |state: &State, leader| {
            ensure!(listed(state, leader).iter().any(|one| one.id == id), "member not found");
            Ok(())
        };
        self.propose(Change::Remove(id), check).await
    }

    async fn hand_over(&self, id: u64) -> Result<()> {
        self.step(1..20).await;
        self.ask_member(|state, pod| {
            if !state.leads(pod) {
                return Some(Err(anyhow!("not the leader")));
            }
            let successor =
                state.pod_of(pod, listed(state, pod).iter().find(|one| one.id == id)?)?;
            let is_current = state.stable(successor)?.term <= state.stable(pod)?.term;
            (is_current && state.works(pod) && state.talk(pod, successor)).then_some(())?;
            // The leader takes no writes meanwhile, so its successor catches up.
            let (own, its) = (state.data(pod)?, state.data(successor)?);
            let shared = own.shared_with(its);
            let rest = own.log[shared..].to_vec();
            state.data_mut(successor)?.log.splice(shared.., rest);
            state.sync(successor)?;
            state.campaign(successor, true).map(Ok)
        })
        .await
    }

    fn quota(&self) -> u64 {
        QUOTA
    }

    fn quota_with(&self, data: u64) -> Quota {
        Quota { data, in_force: QUOTA, volume_filled: None }
    }

    async fn compact(&self, _: u64, _: bool) -> Result<()> {
        self.step(1..20).await;
        self.acknowledged().await.map(drop)
    }

    async fn defragment(&self) -> Result<()> {
        bail!("its file has no free pages")
    }

    async fn disarm(&self) -> Result<()> {
        bail!("there is no alarm")
    }

    async fn stamp_changes(&self) -> Result<()> {
        bail!("the simulation has no archive")
    }

    fn forget_stamps(&self, _: u64) {}

    async fn stored_revision(&self) -> Result<u64> {
        self.step(10..200).await;
        self.on_disk(|state, pod| {
            let data = state.data(pod).filter(|data| !data.damaged);
            Ok(data.and_then(|data| data.raft.as_ref()).context("cannot read the file")?.revision())
        })
        .await
    }

    async fn dissolve(&self) -> Result<()> {
        self.step(5..50).await;
        self.on_disk(|state, pod| state.data_mut(pod)?.raft.as_mut().map(|stable| stable.id = 0))
            .await;
        Ok(())
    }

    async fn refound(&self) -> Result<()> {
        self.stored_revision().await?;
        self.on_disk(|state, pod| {
            ensure!(!state.disk_is_full(pod), "no space is left");
            let mirror = state.volumes[state.pods[pod].volume]
                .state
                .as_ref()
                .and_then(|own| own.record.as_ref());
            state.found_cluster(pod, mirror.context("there is no record")?.founded());
            Ok(())
        })
        .await
    }

    fn set_aside(&self) -> Result<()> {
        Ok(())
    }
}
