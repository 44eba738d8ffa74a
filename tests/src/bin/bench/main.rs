//! `cargo xtask bench`: measurements and soaks. `docs/benchmarks.md` has the current figures.

mod aging;
mod archive;
mod backup;
mod busy;
mod commits;
mod delay;
mod dumps;
mod etcd;
mod failover;
mod load;
mod midnight;
mod moves;
mod mysqldump;
mod patroni;
mod pgbackrest;
mod pooler;
mod recovery;
mod requests;
mod scale;
mod soak;
mod strain;
mod traffic;

use std::time::Instant;

use clap::{Parser, ValueEnum};
use holdfast_api::database::Kind;
use holdfast_tests::Sandbox;
use serde_json::json;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
enum Bench {
    /// The time from applying three instances to Healthy
    Start {
        #[arg(long, default_value_t = 5)]
        runs: usize,
    },
    /// The longest gap between acknowledged writes after each fault, for PostgreSQL beside Patroni's and MySQL's
    Failover {
        #[arg(long, default_value_t = 5)]
        runs: usize,
        /// Compare with only one of them
        #[arg(long)]
        beside: Option<failover::Peer>,
    },
    /// The same with a gigabyte of data under load, commits a second, and whether mere strain fails over
    Busy {
        /// Measure only these
        #[arg(long, value_delimiter = ',')]
        only: Vec<busy::Part>,
        #[arg(long, default_value_t = 5)]
        runs: usize,
        /// How long the strain lasts
        #[arg(long, default_value_t = 30)]
        minutes: u32,
    },
    /// The idle gaps through the pooler, beside the write Service's
    Pooler {
        #[arg(long, default_value_t = 3)]
        runs: usize,
    },
    /// pgbench under Strict and under Async, and the agent's memory
    Throughput {
        #[arg(long, default_value_t = 8)]
        seconds: u32,
        #[arg(long, default_value_t = 5)]
        runs: usize,
    },
    /// How far the archive trails the commits, and the outage of a restore in place
    Recovery {
        #[arg(long, default_value_t = 40)]
        commits: usize,
        #[arg(long, default_value_t = 5)]
        restores: usize,
    },
    /// Full and incremental backups and restores beside pgBackRest's, the agent's memory, and MySQL's beside mysqldump
    Backup {
        /// Measure only this one
        #[arg(long)]
        engine: Option<Engine>,
        #[arg(long, default_value_t = 5)]
        runs: usize,
        /// Also measure with this many times the data. Each takes 2.2 GiB of disk
        #[arg(long, default_value_t = 10)]
        copies: u32,
    },
    /// An archive of many days and its restore, and shipping beside pgBackRest's, through a store with 30 ms of delay
    Archive {
        /// Measure only this
        #[arg(long)]
        only: Option<archive::Part>,
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(2..))]
        days: u64,
        #[arg(long, default_value_t = 3)]
        runs: usize,
    },
    /// The longest gap between acknowledged writes in an upgrade and in a move, and the times of a logical backup
    Moves {
        #[arg(long, default_value_t = 3)]
        runs: usize,
    },
    /// `holdfast load` beside the engine's own client
    Load {
        /// postgres or mysql
        #[arg(long, default_value = "postgres")]
        engine: Kind,
        #[arg(long, default_value_t = 3)]
        runs: usize,
    },
    /// A rolling restart of etcd under load, and its backup beside `etcdctl snapshot save`
    Etcd {
        #[arg(long, default_value_t = 5)]
        runs: usize,
    },
    /// The operator beside the last release's, with this many databases of 20 Backups each, and as many schedules
    Scale {
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..))]
        databases: u16,
        #[arg(long)]
        only: Option<scale::Part>,
    },
    /// Random faults under load: no write may be lost, and no help may be needed
    Soak {
        /// postgres, mysql or etcd
        #[arg(long, default_value = "postgres")]
        engine: Kind,
        #[arg(long, default_value_t = 200)]
        faults: usize,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Engine {
    Postgres,
    Mysql,
}

#[tokio::main]
async fn main() {
    match Bench::parse() {
        Bench::Start { runs } => start(runs).await,
        Bench::Failover { runs, beside } => failover::run(runs, beside).await,
        Bench::Pooler { runs } => pooler::run(runs).await,
        Bench::Throughput { seconds, runs } => load::throughput(seconds, runs).await,
        Bench::Recovery { commits, restores } => recovery::run(commits, restores).await,
        Bench::Backup { engine, runs, copies } => {
            if engine != Some(Engine::Mysql) {
                backup::run(runs, copies).await;
            }
            if engine != Some(Engine::Postgres) {
                mysqldump::run(runs).await;
            }
        }
        Bench::Archive { only, days, runs } => {
            for part in only.as_ref().map_or(archive::Part::value_variants(), std::slice::from_ref)
            {
                archive::run(*part, days, runs).await;
            }
        }
        Bench::Moves { runs } => moves::run(runs).await,
        Bench::Load { engine, runs } => dumps::run(engine, runs).await,
        Bench::Etcd { runs } => etcd::run(runs).await,
        Bench::Soak { engine, faults, seed } => soak::run(engine, faults, seed).await,
        Bench::Scale { databases, only } => scale::run(databases.into(), only).await,
        Bench::Busy { only, runs, minutes } => busy::run(&only, runs, minutes).await,
    }
}

async fn start(runs: usize) {
    let mut times = Vec::new();
    for _ in 0..runs {
        let sandbox = Sandbox::shared().await;
        let started = Instant::now();
        let db = sandbox.start_database("db", json!({})).await;
        db.wait_for("Healthy", "Healthy", "").await;
        times.push(started.elapsed());
    }
    println!(
        "Healthy after {:.1} s, the median of {times:.1?}",
        median(times.clone()).as_secs_f64()
    );
}

fn median<T: Ord + Copy + Default>(mut times: Vec<T>) -> T {
    times.sort_unstable();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
