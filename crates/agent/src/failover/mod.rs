//! The agent of a database with one primary and replicas. `holdfast_plan::failover` decides.

mod copy;
mod handover;
mod knock;
mod poolers;
mod probe;
mod progress;
mod route;
mod standby;
mod state;
mod steps;
mod upgrade;
mod upkeep;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use holdfast_api::protocol::record::{Cause, Epoch, Ordinal, Position, Record};
use holdfast_api::protocol::{Activity, Report};
use holdfast_engine::Replicated;
use holdfast_plan::failover::{Bulletin, Freshness, Role, Step};
use holdfast_plan::founding::{Stored, Volume};
use holdfast_plan::wait::Wait;
use jiff::Timestamp;

use crate::protocol::{Protocol, StepKind};
use crate::volume::VolumeState;
use crate::{archive, report};
pub use state::Failover;

type Agent = crate::Agent<Failover>;
type World = crate::world::World<Failover>;
type Heartbeat = crate::peers::Heartbeat<Bulletin>;

impl Protocol for Failover {
    type Server = dyn Replicated;
    type Beat = Bulletin;
    type Step = Step;
    const EXIT: Step = Step::Exit;

    fn found(record: &mut Record, volume: &mut VolumeState) {
        volume.led = record.epoch;
    }

    fn observe(world: &mut World, server: &Self::Server) {
        world.own.anonymous = server.hears_anonymously();
        world.note_server(server.is_running());
        world.own.selected_at = world.is_selected().then_some(world.now).or(world.own.selected_at);
        world.note_replication();
        world.note_handover();
    }

    fn hear(world: &mut World, heartbeat: &Heartbeat) {
        world.note_primary(heartbeat);
    }

    fn beat(world: &World) -> Bulletin {
        let evidence = world.evidence();
        Bulletin {
            own: world.beat(),
            fault: evidence.fault(),
            streaming: evidence.streaming(),
            oldest_offset: world.own.watch.oldest_offset,
            progress: world.own_progress(),
            hands_over: world.own.handover.is_some(),
        }
    }

    async fn knock(agent: &Agent, ordinal: Ordinal, address: IpAddr) {
        knock::while_late(agent, ordinal, address).await;
    }

    fn next_step(world: &World) -> Step {
        world.next_step()
    }

    fn step_kind(step: &Step) -> StepKind {
        match step {
            Step::Rest => StepKind::Rest,
            Step::Wait(_) => StepKind::Wait,
            Step::Bootstrap => StepKind::Bootstrap,
            _ => StepKind::Work,
        }
    }

    async fn attempt(agent: &Arc<Agent>, step: &Step) -> Result<()> {
        steps::attempt(agent, step).await
    }

    async fn attend(agent: &Arc<Agent>) {
        tokio::join!(
            probe::watch_server(agent),
            route::observe(agent),
            route::keep_aliases(agent),
            route::admit_readers(agent),
            upkeep::run(agent),
            upgrade::run(agent)
        );
    }

    fn routes() -> axum::Router<Arc<Agent>> {
        poolers::routes()
    }

    fn is_deposed(world: &World) -> bool {
        world.is_deposed()
    }

    fn answers(world: &World) -> bool {
        world.own.watch.vitals.is_some()
    }

    fn is_serving(world: &World) -> bool {
        world.is_open()
    }

    fn applied(world: &World) -> Option<u64> {
        let vitals = world.own.watch.vitals.as_ref()?;
        Some(if world.lead().is_some() { vitals.flushed } else { vitals.applied })
    }

    fn is_stale(world: &World) -> bool {
        world.own.freshness.verdict == Freshness::Stale && world.evidence().is_streaming()
    }

    /// A ready replica is in the read Service. The write Service takes no notice of readiness.
    fn is_ready(world: &World) -> bool {
        world.lead().is_some_and(|lead| lead.open || !world.missorts()) && !world.is_deposed()
            || world.serves_reads()
            || world.stands_by() && !world.missorts()
    }

    fn report(agent: &Agent, world: &World) -> Report {
        let (activity, message) = activity(agent, world);
        let outage = world
            .own
            .outage
            .filter(|(of, _)| world.record().is_some_and(|record| record.epoch == *of));
        Report {
            activity,
            message,
            accounts: world.own.accounts.clone(),
            refused_accounts: world.own.refused_accounts.clone(),
            streaming: world.streaming().iter().map(|member| member.ordinal).collect(),
            lost_primary: world.evidence().suspicion().is_some(),
            outage_millis: outage.and_then(|(_, outage)| Some(outage?.as_millis() as u64)),
            standby: world.standby_report(),
            upgrade_failure: world.own.upgrade.failure.clone(),
            slots: world.own.slots.clone(),
            hazards: world.own.hazards.clone(),
            sorted_otherwise: world.own.sorted_otherwise.clone(),
            ..Report::default()
        }
    }

    fn archivist(world: &World) -> Option<(u64, Epoch)> {
        let lead = world.lead().filter(|lead| {
            lead.open && !world.is_deposed() && world.role_age() > archive::SETTLE
        })?;
        // The config names the old image for as long as it asks for the upgrade.
        let has_old_config = world.config.upgrade.is_some() && !world.is_upgrade_ordered();
        (!has_old_config).then_some((world.own.watch.term, lead.epoch))
    }

    async fn acknowledged(agent: &Agent) -> Option<(u64, Option<Timestamp>)> {
        let quorum = |world: &World| world.lead().filter(|lead| lead.confirmed)?.requires.clone();
        let (before, time) = (agent.read(quorum)?, Timestamp::now());
        let seen = agent.read(|world| world.own.watch.acknowledged);
        let end = agent.server.vitals(false).await.ok()?.acknowledged(&before);
        let undisputed = |world: &World| {
            let heard =
                world.streaming().iter().filter(|member| before.voters.contains(member)).count();
            let recorded = before.is_async() && world.stored == Stored::Current;
            heard >= before.acks.max(before.voters.len().min(1)) || recorded
        };
        let (after, undisputed) = agent.read(|world| (quorum(world), undisputed(world)));
        // When all pods are deleted together, the replicas may be gone before this last look.
        let (end, time) =
            if end >= seen { (end, undisputed.then_some(time)) } else { (seen, None) };
        (after.as_ref() == Some(&before) && end > 0).then_some((end, time))
    }

    fn tenure(world: &World) -> Option<(u64, Epoch)> {
        let epoch = match &world.own.role {
            Role::Leading(lead) => lead.epoch,
            Role::Following(epoch) => *epoch,
            _ => return None,
        };
        (world.content() == Volume::Whole).then_some((world.own.watch.term, epoch))
    }

    async fn catch_up(agent: &Agent) -> Result<()> {
        progress::catch_up(agent).await
    }

    async fn vouch_for(agent: &Agent, end: Position) -> Result<()> {
        progress::vouch_for(agent, end).await
    }
}

fn activity(agent: &Agent, world: &World) -> (Activity, String) {
    if let Some(message) = world.between_versions() {
        return (Activity::OtherVersion, message);
    }
    let message = match (world.evidence().fault(), world.next_step()) {
        (_, Step::StandBy) if let Some(trouble) = &world.own.standby.report.trouble => {
            trouble.clone()
        }
        (None, Step::Wait(wait @ Wait::Successor(_))) if world.is_open() => {
            return (Activity::Serving, wait.explain(agent.names()));
        }
        (None, _) if world.is_open() => return (Activity::Serving, "primary".into()),
        _ if world.missorts() => Wait::Collation.explain(agent.names()),
        (None, _) if world.serves_reads() => {
            return (Activity::Streaming, "replica, streaming".into());
        }
        (None, _) if Failover::is_stale(world) => {
            let limit =
                jiff::SignedDuration::try_from(world.config.max_replica_lag()).unwrap_or_default();
            let message = format!(
                "replica, over {limit:#} behind, and so out of {} until it has caught up",
                agent.names().read_service()
            );
            return (Activity::Streaming, message);
        }
        (None, _) if world.evidence().is_streaming() => "replica, catching up".into(),
        _ if let Some(trouble) = report::trouble(agent, world) => trouble,
        (Some(Cause::StreamStalled), _) => "writes wait for a replica's acknowledgement".into(),
        (Some(fault @ (Cause::ServerHung | Cause::DiskFailed)), _) => fault.to_string(),
        (_, Step::Wait(wait)) => wait.explain(agent.names()),
        (_, Step::Rest) => "replica, not streaming".into(),
        _ => report::doing(world),
    };
    (Activity::Other, message)
}
