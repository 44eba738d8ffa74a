//! A database under pgbench: its speed, and whether mere load makes it fail over.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use holdfast_tests::{Database, Sandbox};
use serde_json::json;

static BURNING: AtomicBool = AtomicBool::new(true);

/// Runs pgbench in a pod, against the write Service as the application.
async fn pgbench(db: &Database<'_>, pod: &str, options: &[&str]) -> String {
    let password =
        String::from_utf8_lossy(db.login().await.config.get_password().unwrap()).into_owned();
    let target =
        format!("host={} user=app dbname=app password={password}", db.names().write_service());
    db.sandbox
        .kubectl(&[&["exec", pod, "--", "pgbench"], options, &[&target]].concat())
        .await
        .unwrap()
}

async fn prepared(sandbox: &Sandbox) -> Database<'_> {
    let db = sandbox.postgres("db", json!({"storage": {"size": "4Gi"}})).await;
    pgbench(&db, "db-1", &["--initialize", "--scale=10"]).await;
    db
}

fn figure<'a>(report: &'a str, label: &str) -> &'a str {
    report.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()).unwrap()
}

pub async fn throughput(seconds: u32) {
    let sandbox = Sandbox::alone().await;
    let db = prepared(&sandbox).await;
    for pod in ["db-1", "db-2"] {
        let agent = db.agent(pod).await;
        let [resident, own] = ["VmRSS", "RssAnon"].map(|field| agent.status(field));
        println!(
            "The idle agent of {pod}: {resident} resident, of which {own} is not the binary's own pages"
        );
    }
    println!(
        "\n| Durability | Clients | Transactions a second | Mean latency |\n|---|---|---|---|"
    );
    for durability in ["Strict", "Async"] {
        db.edit(json!({"durability": durability})).await;
        db.settled().await;
        assert_eq!(db.status().await["durability"], durability);
        for clients in ["1", "8"] {
            let report =
                pgbench(&db, "db-1", &["--client", clients, "--time", &seconds.to_string()]).await;
            let rate: f64 = figure(&report, "tps = ").parse().unwrap();
            println!(
                "| {durability} | {clients} | {rate:.0} | {} ms |",
                figure(&report, "latency average = ")
            );
        }
    }
}

pub async fn saturation(minutes: u32) {
    let sandbox = Sandbox::alone().await;
    let db = prepared(&sandbox).await;
    let (judge, epoch, started) = (db.judge().await, db.epoch().await, Instant::now());
    let burners = 2 * std::thread::available_parallelism().unwrap().get();
    for _ in 0..burners {
        std::thread::spawn(|| {
            while BURNING.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
        });
    }
    let report = pgbench(&db, "db-1", &["--client=8", "--time", &(minutes * 60).to_string()]).await;
    BURNING.store(false, Ordering::Relaxed);

    let failovers = db.epoch().await - epoch;
    println!(
        "{minutes} minutes with {burners} busy threads and pgbench at {} transactions a second: {failovers} failovers, \
         and at most {:.2?} between two writes",
        figure(&report, "tps = "),
        judge.longest_gap_since(started)
    );
    assert_eq!(failovers, 0);
    judge.assert_nothing_lost().await;
}
