//! Outages of a large database under load, also while its replicas cannot apply the log.

use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use holdfast_tests::patroni::Patroni;
use holdfast_tests::{Database, Sandbox};
use serde_json::{Value, json};

use crate::failover::{Fault, Subject, compare_engines, compare_with_patroni, measure, strike};
use crate::traffic::{self, Traffic};
use crate::{commits, median, strain};

/// The share of Patroni's outage that Holdfast's should stay within, for each of [`Fault::ALL`].
const TARGETS: [u32; 5] = [3, 5, 4, 12, 12];
/// For so long, a reader has held up replay when the fault strikes.
const HELD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Postgres,
    Patroni,
    Mysql,
    Commits,
    Strain,
}

pub fn spec() -> Value {
    json!({"storage": {"size": "8Gi"}, "resources": {"requests": {"memory": "1Gi"}}})
}

pub async fn run(parts: &[Part], runs: usize, minutes: u32) {
    let has = |part| parts.is_empty() || parts.contains(&part);
    let postgres =
        if has(Part::Postgres) { of_holdfast(Kind::Postgres, runs).await } else { Vec::new() };
    if has(Part::Patroni) {
        compare_with_patroni(&postgres, &of_patroni(runs).await, TARGETS);
    }
    if has(Part::Mysql) {
        compare_engines(&of_holdfast(Kind::MySQL, runs).await, &postgres);
    }
    if has(Part::Commits) {
        commits::run(runs).await;
    }
    if has(Part::Strain) {
        strain::run(minutes).await;
    }
}

/// Fills the database, and starts its clients.
pub async fn put_to_work(db: &Database<'_>) -> Traffic {
    let login = db.fixed_login().await;
    traffic::fill(&login, db.kind).await;
    let readers = db.service_address(&db.names().read_service()).await;
    Traffic::on_accounts(&login, &db.login().await.at(&readers))
}

async fn of_holdfast(kind: Kind, runs: usize) -> Vec<Duration> {
    let sandbox = Sandbox::alone().await.of(kind);
    let db = sandbox.settled_database("db", spec()).await;
    let traffic = put_to_work(&db).await;
    let outages = measure(&kind.to_string(), &sandbox, &db, runs).await;
    println!("{kind} made {:.0} commits a second", traffic.commits_a_second());

    let judge = db.judge().await;
    let mut hindered = vec![(false, Fault::Switchover), (false, Fault::ServerKilled)];
    if kind == Kind::MySQL {
        hindered.extend([(true, Fault::Switchover), (true, Fault::PodDeleted)]);
    }
    for (alters, fault) in hindered {
        let mut gaps = Vec::new();
        for _ in 0..if alters { 1 } else { runs } {
            if alters {
                let started = Instant::now();
                db.sql("ALTER TABLE accounts ENGINE = InnoDB").await;
                println!("The ALTER took {:.0?}", started.elapsed());
                gaps.push(strike(&sandbox, &db, &judge, fault).await);
            } else {
                let reader = db.hold_up_replay(&db.roles().await.1[0]).await;
                tokio::time::sleep(HELD).await;
                gaps.push(strike(&sandbox, &db, &judge, fault).await);
                drop(reader);
            }
            db.settled().await;
        }
        let usual = outages[fault as usize];
        let ratio = median(gaps.clone()).div_duration_f64(usual);
        let why = if alters { "after a long ALTER" } else { "with one replica's replay blocked" };
        println!("{kind}, {fault:?} {why}: {gaps:.2?}, {ratio:.1} times the usual (at most 2)");
    }
    judge.assert_nothing_lost().await;
    outages
}

async fn of_patroni(runs: usize) -> Vec<Duration> {
    let sandbox = Sandbox::alone().await;
    let (patroni, replicas) = Patroni::with_tls(&sandbox).await;
    patroni.settled().await;
    traffic::fill(&patroni.login, Kind::Postgres).await;
    let traffic = Traffic::on_accounts(&patroni.login, &replicas);
    let outages = measure("Patroni", &sandbox, &patroni, runs).await;
    println!("Patroni made {:.0} commits a second", traffic.commits_a_second());
    outages
}
