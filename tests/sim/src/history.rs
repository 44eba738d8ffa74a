//! One history: bursts of faults, after each of which the database must heal.

use std::sync::Arc;
use std::time::Duration;

use holdfast_api::database::replication::Mode;
use holdfast_plan::database;
use rand::RngExt;

use crate::engines::Simulated;
use crate::faults::Mix;
use crate::state::{Sim, State};
use crate::{Tally, kubelet, operator, trials};

const TICK: Duration = Duration::from_millis(25);
const TICKS_PER_PROBE: u32 = 8;
const BURSTS: usize = 3;
/// By then, whatever was under way when the faults stopped has had its effect.
const AFTERMATH: Duration = Duration::from_secs(15);
/// It allows for a lost node's instances to be rebuilt, one after another.
const HEALING: Duration = Duration::from_secs(120);

pub async fn run<P: Simulated>(state: State) -> Result<Tally, String> {
    let sim = Sim::new(state);
    let mut tally = Tally { histories: 1, ..Tally::default() };
    tokio::select! {
        () = keep_time::<P>(&sim) => {}
        () = operator::run(&sim) => {}
        () = torment::<P>(&sim, &mut tally) => {}
    }
    let mut state = sim.lock();
    // The agents and the simulation hold each other.
    let pods = std::mem::take(&mut state.pods);
    (tally.acknowledged, tally.simulated) = (state.judge.acknowledged, state.now);
    let outcome = state.judge.failure.take().map_or(Ok(tally), Err);
    drop(state);
    drop(pods);
    outcome
}

/// Returns once a promise is broken.
async fn keep_time<P: Simulated>(sim: &Arc<Sim>) {
    while sim.lock().judge.failure.is_none() {
        for _ in 0..TICKS_PER_PROBE {
            tokio::time::sleep(TICK).await;
            let state = &mut *sim.lock();
            state.end_troubles(state.now);
            P::tick(state);
        }
        sim.lock().judge_reads(TICKS_PER_PROBE * TICK);
        kubelet::tick::<P>(sim);
    }
}

async fn torment<P: Simulated>(sim: &Sim, tally: &mut Tally) {
    let (mix, is_born_in_peace) = {
        let state = &mut *sim.lock();
        state.set_spec(state.spec);
        (Mix::new(state), state.random.random_bool(0.9))
    };
    if is_born_in_peace && !heal::<P>(sim, tally).await {
        return;
    }
    if is_born_in_peace && sim.lock().random.random_bool(0.3) {
        trials::run(sim).await;
        if !heal::<P>(sim, tally).await {
            return;
        }
    }
    for _ in 0..BURSTS {
        let faults = sim.lock().random.random_range(1..=16);
        for _ in 0..faults {
            let pause = {
                let state = &mut *sim.lock();
                if state.random.random_bool(0.2) {
                    state.api.backup = (*state.api.record_map).clone();
                }
                mix.inflict(state);
                [0..400, 400..3000, 3000..15_000][[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 2]
                    [state.random.random_range(0..16)]]
                .clone()
            };
            tally.faults += 1;
            sim.sleep(pause).await;
        }
        {
            let mut state = sim.lock();
            tracing::info!("the faults stop");
            state.ambush = None;
            state.end_troubles(Duration::MAX - TICK);
        }
        if !heal::<P>(sim, tally).await {
            return;
        }
    }
}

/// Returns whether the history can go on.
async fn heal<P: Simulated>(sim: &Sim, tally: &mut Tally) -> bool {
    let (stopped_at, had_quorum) = {
        let state = sim.lock();
        // What was begun before a volume's loss could be known may yet cost another.
        let is_informed = state.judge.destroyed_at.is_none_or(|at| state.now - at > AFTERMATH);
        (state.now, is_informed && P::can_form_quorum(&state))
    };
    let mut outcome = recovers::<P>(sim, AFTERMATH).await;
    if outcome.is_err() && (had_quorum || P::can_form_quorum(&sim.lock())) {
        outcome = recovers::<P>(sim, HEALING - AFTERMATH).await;
    } else if outcome.is_err() {
        if !has_data(&sim.lock()) {
            tally.destroyed += 1;
            return false;
        }
        tally.forced += 1;
        sim.lock().judge.is_calm = true;
        return verdict(sim, force::<P>(sim).await);
    }
    tally.longest_healing = tally.longest_healing.max(sim.lock().now - stopped_at);
    verdict(sim, outcome)
}

fn has_data(state: &State) -> bool {
    state.claims.values().any(|claim| {
        let mirror = state.volumes[claim.volume].state.as_ref().and_then(|own| own.record.as_ref());
        // A copy of a founder that was given up holds another database.
        let is_foreign = mirror.is_some_and(|record| record.lineage != state.judge.lineage);
        state.sound_data(claim.volume).is_some() && !is_foreign
    })
}

/// Does as status advises. With the record gone or outdated, the first request only has that put back.
async fn force<P: Simulated>(sim: &Sim) -> Result<(), String> {
    sim.lock().force(None);
    if recovers::<P>(sim, AFTERMATH).await.is_err() && !P::can_form_quorum(&sim.lock()) {
        sim.lock().force(None);
    }
    recovers::<P>(sim, HEALING).await
}

fn verdict(sim: &Sim, outcome: Result<(), String>) -> bool {
    let mut state = sim.lock();
    let Err(ailment) = outcome else {
        state.hold_to_spec();
        return true;
    };
    let status = operator::with_view(&state, |view| {
        let states =
            view.instances.iter().map(|one| format!("\n  {}: {}", one.ordinal, view.state(one)));
        database::plan(view).progressing.message + &states.collect::<String>()
    });
    state.judge.fail(format!("it does not heal: {ailment}. Status says: {status}"));
    false
}

async fn recovers<P: Simulated>(sim: &Sim, patience: Duration) -> Result<(), String> {
    let since = sim.lock().now;
    loop {
        tokio::time::sleep(10 * TICK).await;
        let state = sim.lock();
        match ailment::<P>(&state, since) {
            None => {
                tracing::info!("it has healed");
                return Ok(());
            }
            Some(ailment) if state.now - since >= patience => return Err(ailment),
            Some(_) => {}
        }
    }
}

fn ailment<P: Simulated>(state: &State, since: Duration) -> Option<String> {
    let size = usize::from(state.spec.instances);
    let Some((_, nodes)) = state.judge.last_commit.filter(|(at, _)| *at > since) else {
        return Some("no write is acknowledged".into());
    };
    if let Some(ailment) = P::ailment(state) {
        return Some(ailment);
    }
    if state.pods.len() != size || state.claims.len() != size {
        return Some(format!("it has {} pods and {} claims", state.pods.len(), state.claims.len()));
    }
    let spans_nodes = state.pods.iter().any(|pod| pod.node != state.pods[0].node);
    if nodes < 2
        && spans_nodes
        && state.spec.mode() != Mode::Async
        && state.engine != crate::Engine::Etcd
    {
        return Some("a commit rests on one node".into());
    }
    let is_crowded = |free| {
        state
            .pods
            .iter()
            .flat_map(|pod| pod.node)
            .any(|node| state.pods_on(node) > state.pods_on(free) + 1)
    };
    if size >= 3 && state.freest_node().is_some_and(is_crowded) {
        return Some("instances share a node beside a free one".into());
    }
    let health = operator::with_view(state, database::health).healthy;
    let is_settled = state.api.record_map.record.as_ref().is_some_and(|record| {
        record.election.is_none() && record.quorums.len() == 1 && record.established == record.epoch
    });
    (!health.holds || !is_settled).then(|| format!("it works, and yet {}", health.message))
}
