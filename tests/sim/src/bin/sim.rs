//! `cargo xtask bench sim`: many histories, or one in full.

use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use holdfast_sim::{Engine, Findings, Tally};

#[derive(Parser)]
#[command(
    bin_name = "cargo xtask bench sim",
    about = "Simulated faults: no write may be lost, and nothing may be stuck"
)]
struct Options {
    /// Only this one
    #[arg(long)]
    engine: Option<Engine>,
    /// For each protocol. PostgreSQL and MySQL share theirs
    #[arg(long, default_value_t = 1_000_000)]
    faults: u64,
    #[arg(long, default_value_t = 0)]
    first_seed: u64,
    /// Stop an engine's run once this many histories have failed
    #[arg(long, default_value_t = 10)]
    failures: usize,
    /// Print the history of this seed
    #[arg(long, value_name = "SEED", requires = "engine")]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let engines = options.engine.as_ref().map_or(Engine::value_variants(), std::slice::from_ref);
    let passed = engines.iter().filter(|engine| match options.replay {
        Some(seed) => replay(**engine, seed),
        None => explore(**engine, &options),
    });
    if passed.count() == engines.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn replay(engine: Engine, seed: u64) -> bool {
    let (outcome, transcript) = holdfast_sim::replay(engine, seed);
    println!(
        "{transcript}{}",
        outcome.as_ref().map_or("It broke a promise.", |_| "It kept every promise.")
    );
    outcome.is_ok()
}

fn explore(engine: Engine, options: &Options) -> bool {
    let sharing = if engine != Engine::Etcd && options.engine.is_none() { 2 } else { 1 };
    let (started, wanted) = (Instant::now(), options.faults.div_ceil(sharing));
    let printed = AtomicUsize::new(0);
    let Findings { tally, failures } = holdfast_sim::explore(engine, options.first_seed, |found| {
        for (seed, why) in &found.failures[printed.swap(found.failures.len(), Relaxed)..] {
            println!("{engine:?}, seed {seed}: {why}");
        }
        found.tally.faults >= wanted || found.failures.len() >= options.failures
    });
    let Tally { histories, faults, acknowledged, forced, destroyed, simulated, longest_healing } =
        tally;
    println!(
        "{engine:?}: {} histories failed, and {histories} passed with {faults} faults and {acknowledged} acknowledged writes.\n  \
         {:.1} h simulated in {:.0?}. The longest healing took {longest_healing:.1?}. \
         The faults left no quorum {forced} times, and no data {destroyed} times.",
        failures.len(),
        simulated.as_secs_f64() / 3600.0,
        started.elapsed(),
    );
    failures.is_empty()
}
