//! The agent of an etcd member. `holdfast_plan::raft` decides.

mod probe;
mod recovery;
mod state;
mod steps;

use std::sync::Arc;

use anyhow::Result;
use holdfast_api::protocol::record::{Epoch, RaftCluster, Record};
use holdfast_api::protocol::{Activity, Report};
use holdfast_api::quantity;
use holdfast_engine::etcd::{LOG_EPOCH, Quota, RaftMember};
use holdfast_plan::founding::Volume;
use holdfast_plan::raft::{self, Beat, Seat, Step};
use holdfast_plan::wait::Wait;
use jiff::Timestamp;

use crate::protocol::{Protocol, StepKind};
use crate::volume::VolumeState;
use crate::{archive, report};
pub use state::Raft;

type Agent = crate::Agent<Raft>;
type World = crate::world::World<Raft>;

impl Protocol for Raft {
    type Server = dyn RaftMember;
    type Beat = Beat;
    type Step = Step;
    const EXIT: Step = Step::Exit;

    fn found(record: &mut Record, volume: &mut VolumeState) {
        record.cluster = Some(RaftCluster { founded: record.epoch, version: None });
        volume.seat = Some(Seat::of_founder(record.epoch));
    }

    fn observe(world: &mut World, server: &Self::Server) {
        world.note_server(server);
    }

    fn beat(world: &World) -> Beat {
        world.beat()
    }

    fn next_step(world: &World) -> Step {
        world.with_view(raft::next)
    }

    fn step_kind(step: &Step) -> StepKind {
        match step {
            Step::Rest => StepKind::Rest,
            Step::Wait(_) => StepKind::Wait,
            Step::Bootstrap | Step::Refound => StepKind::Bootstrap,
            _ => StepKind::Work,
        }
    }

    async fn attempt(agent: &Arc<Agent>, step: &Step) -> Result<()> {
        steps::attempt(agent, step).await
    }

    async fn attend(agent: &Arc<Agent>) {
        tokio::join!(
            probe::watch_server(agent),
            probe::answer_audits(agent),
            probe::stamp_changes(agent)
        );
    }

    fn answers(world: &World) -> bool {
        world.own.run.answer.is_some()
    }

    fn is_serving(world: &World) -> bool {
        let is_recorded = world
            .record()
            .is_some_and(|record| record.primary == world.me() && record.election.is_none());
        is_recorded
            && world.with_view(|view| view.leader().is_some_and(|(leader, _)| leader == view.me))
    }

    fn applied(world: &World) -> Option<u64> {
        Some(world.status()?.applied)
    }

    fn quota(agent: &Agent) -> Option<Quota> {
        let data = agent.read(|world| Some(world.own.run.answer.as_ref()?.status.size_in_use))?;
        Some(agent.server.quota_with(data))
    }

    /// An election is over before the Service could follow. A lone member has nobody to stand in.
    fn is_ready(world: &World) -> bool {
        let electing = world.own.run.leaderless.length(world.now) < world.config.failover_after();
        let pausing = world.own.defragmenting && world.config.peers.len() > 1;
        let serves = |pulse: raft::Pulse| electing && pulse.current && !pulse.learner;
        // The operator may replace a founder whose first record was never stored.
        let is_stored = world.newest.as_ref().is_some_and(|record| record.generation > 1);
        world.pulse().is_some_and(serves) && is_stored && !pausing && !world.is_broken()
    }

    fn report(agent: &Agent, world: &World) -> Report {
        let (activity, message) = activity(agent, world);
        let (streaming, lost_primary) =
            world.with_view(|view| (view.followers(), view.leader().is_none()));
        let leads = activity == Activity::Serving;
        Report {
            activity,
            message,
            accounts: world.config.accounts.clone(),
            streaming: if leads { streaming } else { Vec::new() },
            lost_primary,
            alarm: world.status().filter(|_| leads).and_then(|status| {
                let quota = quantity::display(world.own.run.quota);
                status.has_no_space().then(|| format!(
                    "etcd has filled its quota of {quota}, and takes only reads and deletions. It is compacted and \
                     defragmented, and takes writes again below 90%. If this lasts, delete keys, or raise \
                     spec.storage.size or the parameter quota-backend-bytes"
                ))
            }),
            ..Report::default()
        }
    }

    fn archivist(world: &World) -> Option<(u64, Epoch)> {
        let settled =
            world.own.run.leading.length(world.now) > archive::SETTLE && Self::is_serving(world);
        Some((world.status().filter(|_| settled)?.term, LOG_EPOCH))
    }

    fn tenure(world: &World) -> Option<(u64, Epoch)> {
        let is_member =
            world.content() == Volume::Whole && world.fence().1.is_none() && !world.is_broken();
        is_member.then_some((world.volume.nonce, LOG_EPOCH))
    }

    async fn acknowledged(agent: &Agent) -> Option<(u64, Option<Timestamp>)> {
        let time = Timestamp::now();
        Some((agent.server.acknowledged().await.ok()?, Some(time)))
    }
}

fn activity(agent: &Agent, world: &World) -> (Activity, String) {
    let is_well = world.beat().is_well();
    let message = match Raft::next_step(world) {
        _ if is_well && Raft::is_serving(world) => return (Activity::Serving, "leader".into()),
        Step::Wait(wait @ Wait::Quorum(_)) if world.content() == Volume::Whole => {
            return (Activity::NoQuorum, wait.explain(agent.names()));
        }
        _ if is_well => return (Activity::Streaming, "follower".into()),
        _ if let Some(trouble) = report::trouble(agent, world) => trouble,
        Step::Wait(wait) => wait.explain(agent.names()),
        Step::Rest if world.pulse().is_some_and(|pulse| pulse.learner) => {
            "learner, waiting to be promoted".into()
        }
        Step::Rest if !world.own.defragmenting => "catching up with the leader".into(),
        _ => report::doing(world),
    };
    (Activity::Other, message)
}
