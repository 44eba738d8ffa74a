//! The real agents and the operator's real plans, on fake servers, disks and time.
//!
//! A seed decides a whole history: the database's size and mode, every delay, and every fault.
//! `judge` checks that no acknowledged write is lost, and `history` that the database heals.

mod engines;
mod environment;
mod faults;
mod history;
mod judge;
mod kubelet;
mod operator;
mod state;
mod transcript;
mod trials;
mod troubles;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use holdfast_agent::{Failover, Raft};
use holdfast_api::database::Kind;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::runtime::{Builder, RngSeed};
use tokio::task::LocalSet;
use tracing::subscriber::{NoSubscriber, with_default};

use state::State;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Postgres,
    Mysql,
    Etcd,
}

impl Engine {
    fn kind(self) -> Kind {
        match self {
            Engine::Postgres => Kind::Postgres,
            Engine::Mysql => Kind::MySQL,
            Engine::Etcd => Kind::Etcd,
        }
    }
}

/// What happened in histories that kept every promise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub histories: u64,
    pub faults: u64,
    pub acknowledged: u64,
    /// How often the faults left no quorum, so that a person had to force one, or left no data at all.
    pub forced: u64,
    pub destroyed: u64,
    pub simulated: Duration,
    /// From the end of the faults until every instance was well, with no help.
    pub longest_healing: Duration,
}

impl Tally {
    fn add(&mut self, other: Tally) {
        self.histories += other.histories;
        self.faults += other.faults;
        self.acknowledged += other.acknowledged;
        self.forced += other.forced;
        self.destroyed += other.destroyed;
        self.simulated += other.simulated;
        self.longest_healing = self.longest_healing.max(other.longest_healing);
    }
}

#[derive(Debug, Default)]
pub struct Findings {
    pub tally: Tally,
    /// The seeds that broke a promise, and how.
    pub failures: Vec<(u64, String)>,
}

/// Runs the histories from `first_seed` on, on every core, until the findings are `enough`.
pub fn explore(
    engine: Engine,
    first_seed: u64,
    enough: impl Fn(&Findings) -> bool + Sync,
) -> Findings {
    let (next, findings) = (AtomicU64::new(first_seed), Mutex::new(Findings::default()));
    let work = || {
        while !enough(&findings.lock()) {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            match run(engine, seed) {
                Ok(tally) => findings.lock().tally.add(tally),
                Err(why) => findings.lock().failures.push((seed, why)),
            }
        }
    };
    std::thread::scope(|threads| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            // Without a subscriber of its own, a thread would switch off the lines of another's replay.
            threads.spawn(|| with_default(NoSubscriber::new(), work));
        }
    });
    findings.into_inner()
}

/// Runs one history, and also returns all that happened in it, a line each.
pub fn replay(engine: Engine, seed: u64) -> (Result<Tally, String>, String) {
    transcript::record(|| run(engine, seed))
}

fn run(engine: Engine, seed: u64) -> Result<Tally, String> {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()));
    let runtime = builder.build().expect("a runtime without I/O needs nothing that can fail");
    let state = State::new(engine, StdRng::seed_from_u64(seed));
    let history = async {
        transcript::start_clock();
        match engine {
            Engine::Etcd => history::run::<Raft>(state).await,
            _ => history::run::<Failover>(state).await,
        }
    };
    LocalSet::new().block_on(&runtime, history)
}
