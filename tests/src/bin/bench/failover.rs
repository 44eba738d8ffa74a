//! Outages, as a client of the write Service sees them.

use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use holdfast_tests::faults::{Process, Signal};
use holdfast_tests::{Database, Judge, Sandbox};
use serde_json::json;
use xtask::lab::Node;

use crate::median;
use holdfast_tests::patroni::Patroni;

/// kube-proxy applies one change a second, so a fault must not inherit the wait of the last one.
const QUIET: Duration = Duration::from_secs(2);

/// The share of Patroni's outage that Holdfast's should stay within, for each of [`Fault::ALL`].
const TARGETS: [u32; 5] = [4, 4, 2, 20, 20];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ServerKilled,
    Switchover,
    PodDeleted,
    CutOff,
    PowerLoss,
}

impl Fault {
    pub const ALL: [Fault; 5] = [
        Fault::ServerKilled,
        Fault::Switchover,
        Fault::PodDeleted,
        Fault::CutOff,
        Fault::PowerLoss,
    ];
}

/// A database of three instances that can be failed over.
pub trait Subject {
    async fn settled(&self);
    async fn judge(&self) -> Judge;
    /// The primary's pod.
    async fn primary(&self) -> String;
    async fn switch_over(&self);
}

impl Subject for Database<'_> {
    async fn settled(&self) {
        Database::settled(self).await;
    }

    async fn judge(&self) -> Judge {
        Database::judge(self).await
    }

    async fn primary(&self) -> String {
        Database::primary(self).await
    }

    async fn switch_over(&self) {
        self.sandbox.holdfast(&["switchover", &self.name]).await.unwrap();
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Peer {
    Patroni,
    Mysql,
}

pub async fn run(runs: usize, only: Option<Peer>) {
    let of = async |kind: Kind| {
        let sandbox = Sandbox::alone().await.of(kind);
        measure(&kind.to_string(), &sandbox, &sandbox.start_database("db", json!({})).await, runs)
            .await
    };
    let postgres = of(Kind::Postgres).await;
    if only != Some(Peer::Mysql) {
        let sandbox = Sandbox::alone().await;
        let patroni = Patroni::start(&sandbox, 3, false).await;
        compare_with_patroni(
            &postgres,
            &measure("Patroni", &sandbox, &patroni, runs).await,
            TARGETS,
        );
    }
    if only != Some(Peer::Patroni) {
        compare_engines(&of(Kind::MySQL).await, &postgres);
    }
}

fn outcome(is_met: bool) -> &'static str {
    if is_met { "met" } else { "missed" }
}

pub fn compare_with_patroni(holdfast: &[Duration], patroni: &[Duration], targets: [u32; 5]) {
    println!("\n| Fault | Holdfast | Patroni | Share | Target |\n|---|---|---|---|---|");
    for (((fault, divisor), ours), theirs) in
        Fault::ALL.iter().zip(targets).zip(holdfast).zip(patroni)
    {
        let (share, outcome) =
            (theirs.div_duration_f64(*ours), outcome(*ours * divisor <= *theirs));
        println!(
            "| {fault:?} | {ours:.2?} | {theirs:.2?} | 1/{share:.1} | 1/{divisor}, {outcome} |"
        );
    }
}

pub fn compare_engines(mysql: &[Duration], postgres: &[Duration]) {
    println!("\n| Fault | MySQL | PostgreSQL | Ratio | Target |\n|---|---|---|---|---|");
    for ((fault, mysql), postgres) in Fault::ALL.iter().zip(mysql).zip(postgres) {
        let ratio = mysql.div_duration_f64(*postgres);
        println!(
            "| {fault:?} | {mysql:.2?} | {postgres:.2?} | {ratio:.2} | 1.5, {} |",
            outcome(ratio <= 1.5)
        );
    }
}

/// The median outage for each of [`Fault::ALL`].
pub async fn measure(
    name: &str,
    sandbox: &Sandbox,
    subject: &impl Subject,
    runs: usize,
) -> Vec<Duration> {
    subject.settled().await;
    let judge = subject.judge().await;
    let mut medians = Vec::new();
    for fault in Fault::ALL {
        let mut gaps = Vec::new();
        for _ in 0..runs {
            // The varying part keeps the fault from always meeting a subject's timers at the same moment.
            tokio::time::sleep(QUIET + Duration::from_millis(rand::random_range(0..1000))).await;
            gaps.push(strike(sandbox, subject, &judge, fault).await);
            subject.settled().await;
        }
        medians.push(median(gaps.clone()));
        println!("{name}, {fault:?}: {gaps:.2?}");
    }
    let verdict = judge.verdict().await;
    println!("{name} lost {} of {} acknowledged writes", verdict.lost.len(), verdict.acknowledged);
    medians
}

/// Returns the longest gap between writes, once they flow again and the node is back.
pub async fn strike(
    sandbox: &Sandbox,
    subject: &impl Subject,
    judge: &Judge,
    fault: Fault,
) -> Duration {
    let primary = subject.primary().await;
    let pod = sandbox.get("Pod", &primary).await.unwrap();
    let node: Node = pod["spec"]["nodeName"].as_str().unwrap().parse().unwrap();
    let server = Process::server_of(&pod).unwrap();

    let started = Instant::now();
    match fault {
        Fault::PowerLoss => sandbox.power_off(node).await,
        Fault::CutOff => sandbox.cut(node).await,
        Fault::ServerKilled => server.signal(Signal::SIGKILL),
        Fault::Switchover => subject.switch_over().await,
        Fault::PodDeleted => sandbox.delete("pod", &primary).await,
    }
    // MySQL hands over without stopping, and the command has waited for the new primary.
    if !matches!(fault, Fault::CutOff | Fault::Switchover) {
        server.ended().await;
    }
    judge.writes_flow().await;
    let gap = judge.longest_gap_since(started);
    sandbox.power_on(node).await;
    gap
}
