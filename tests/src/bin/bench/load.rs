//! A database under pgbench: its speed, and the agent's memory.

use std::collections::BTreeMap;

use holdfast_tests::{Database, Sandbox};
use serde_json::json;

/// Runs pgbench in a pod, against the write Service as the application.
pub async fn pgbench(db: &Database<'_>, pod: &str, options: &[&str]) -> String {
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
    let db = sandbox.settled_database("db", json!({"storage": {"size": "4Gi"}})).await;
    pgbench(&db, "db-1", &["--initialize", "--scale=10"]).await;
    db
}

fn figure<'a>(report: &'a str, label: &str) -> &'a str {
    report.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()).unwrap()
}

pub async fn throughput(seconds: u32, runs: usize) {
    let sandbox = Sandbox::alone().await;
    let db = prepared(&sandbox).await;
    for pod in ["db-1", "db-2"] {
        let agent = db.agent(pod).await;
        let [resident, own] = ["VmRSS", "RssAnon"].map(|field| agent.status(field));
        println!(
            "The idle agent of {pod}: {resident} resident, of which {own} is not the binary's own pages"
        );
    }
    // The modes take turns, since the database and the machine drift over a run.
    let mut rates = BTreeMap::<(u32, &str), Vec<f64>>::new();
    for durability in ["Strict", "Async", "Async", "Strict"].into_iter().cycle().take(2 * runs) {
        db.edit(json!({"durability": durability})).await;
        db.settled().await;
        assert_eq!(db.status().await["durability"], durability);
        for clients in [1, 8] {
            let options = ["--client", &clients.to_string(), "--time", &seconds.to_string()];
            let rate = figure(&pgbench(&db, "db-1", &options).await, "tps = ").parse().unwrap();
            rates.entry((clients, durability)).or_default().push(rate);
        }
    }
    println!("\n| Clients | Durability | Transactions a second | Range | Mean latency |");
    println!("|---|---|---|---|---|");
    for ((clients, durability), mut rates) in rates {
        rates.sort_by(f64::total_cmp);
        let [least, median, most] = [0, rates.len() / 2, rates.len() - 1].map(|at| rates[at]);
        let latency = 1000.0 * f64::from(clients) / median;
        println!(
            "| {clients} | {durability} | {median:.0} | {least:.0} to {most:.0} | {latency:.2} ms |"
        );
    }
}
