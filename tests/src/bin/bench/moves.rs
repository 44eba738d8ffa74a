//! What each way of moving 1 GB of PostgreSQL costs its clients.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use holdfast_tests::legacy::Legacy;
use holdfast_tests::{Database, Judge, Sandbox};
use serde_json::{Value, json};

use crate::load::pgbench;
use crate::median;

/// A little over 1 GB.
const FILL: [&str; 4] = ["--initialize", "--scale=67", "--init-steps=dtGvp", "--quiet"];

#[derive(Default)]
struct Times(BTreeMap<&'static str, Vec<Duration>>);

impl Times {
    fn note(&mut self, what: &'static str, time: Duration) {
        println!("{what}: {time:.1?}");
        self.0.entry(what).or_default().push(time);
    }

    async fn of<T>(&mut self, what: &'static str, work: impl Future<Output = T>) {
        let started = Instant::now();
        work.await;
        self.note(what, started.elapsed());
    }
}

fn roomy(mut fields: Value) -> Value {
    (fields["storage"], fields["deletionPolicy"]) = (json!({"size": "4Gi"}), json!("Delete"));
    fields
}

pub async fn run(runs: usize) {
    let mut times = Times::default();
    for _ in 0..runs {
        upgrade(&mut times).await;
        move_in(&mut times).await;
    }
    println!("\n| Move | Median | Longest |\n|---|---|---|");
    for (what, times) in times.0 {
        println!(
            "| {what} | {:.1?} | {:.1?} |",
            median(times.clone()),
            times.iter().max().unwrap()
        );
    }
}

async fn gap(times: &mut Times, what: &'static str, judge: &Judge, work: impl Future<Output = ()>) {
    let started = Instant::now();
    work.await;
    judge.assert_nothing_lost().await;
    times.note(what, judge.longest_gap_since(started));
}

async fn upgrade(times: &mut Times) {
    let sandbox = Sandbox::alone().await;
    // It opens once in four years.
    let closed = json!([{"schedule": "0 0 29 2 *", "duration": "1m"}]);
    let db = sandbox
        .settled_database("db", roomy(json!({"version": "16", "maintenanceWindows": closed})))
        .await;
    pgbench(&db, "db-1", &FILL).await;
    db.settled().await;
    let judge = db.judge().await;

    db.edit(json!({"version": "17"})).await;
    db.wait_for("Progressing", "WaitingForWindow", "").await;
    db.sql("CREATE TABLE odd (p regproc)").await;
    let fail = async {
        db.edit(json!({"maintenanceWindows": null})).await;
        db.wait_for("Progressing", "UpgradeFailed", "").await;
        db.wait_for("Healthy", "Healthy", "").await;
    };
    gap(times, "A failed upgrade", &judge, fail).await;
    db.sql("DROP TABLE odd").await;
    db.edit(json!({"version": "16"})).await;
    db.settled().await;
    gap(times, "An upgrade of three instances", &judge, upgrade_to_17(&db)).await;
}

async fn upgrade_to_17(db: &Database<'_>) {
    db.edit(json!({"version": "17"})).await;
    db.upgraded_to(17).await;
}

async fn move_in(times: &mut Times) {
    let sandbox = Sandbox::alone().await;
    let legacy = Legacy::start(&sandbox, "16").await;
    sandbox
        .kubectl(
            &[&["exec", "old", "--", "pgbench", "--username=app"], &FILL[..], &["app"]].concat(),
        )
        .await
        .unwrap();
    let (judge, mut fields) = (Judge::start(legacy.login().await).await, roomy(Legacy::standby()));
    fields["version"] = json!("16");
    let db = sandbox.start_database("db", fields).await;
    times.of("Until three instances follow a server", db.following()).await;
    gap(times, "Moving in from a server", &judge, legacy.move_to(&db, &judge)).await;
    drop(judge);

    sandbox.delete("pod", "old").await;
    db.edit(json!({"instances": 1})).await;
    db.settled().await;
    gap(times, "An upgrade of one instance", &db.judge().await, upgrade_to_17(&db)).await;

    sandbox.bucket(json!({})).await;
    db.edit(json!({"backup": {"repository": "main"}})).await;
    db.recoverable().await;
    let fields = json!({"instances": 1, "standby": {"repository": "main", "source": "db"}});
    let standby = sandbox.start_database("far", roomy(fields)).await;
    standby.following().await;
    let promote = async {
        standby.edit(json!({"standby": null})).await;
        standby.wait_for("Ready", "Serving", "").await;
    };
    times.of("Promoting a standby of an archive", promote).await;
    sandbox.delete("postgres", "far").await;

    times.of("A logical backup", async { db.back_up("sql", &["--logical"]).await.unwrap() }).await;
    let restore = ["restore", "later", "--backup=sql", "--version=18"];
    times.of("Its restore", async { sandbox.holdfast(&restore).await.unwrap() }).await;
}
