//! `cargo xtask demo`: takes a database through a backup, a restore and the loss of its node.

use std::time::Instant;

use holdfast_tests::{Database, Sandbox};

const NAMESPACE: &str = "demo";
const DIGEST: &str = "SELECT count(*) || ' rows, md5 ' || md5(string_agg(orders::text, ',' ORDER BY id)) FROM orders";

#[tokio::main]
async fn main() {
    let sandbox = Sandbox::kept(NAMESPACE).await;
    let orders = create(&sandbox).await;
    back_up_and_restore(&orders).await;
    lose_a_node(&orders).await;

    step("The lab is still up. Try these next");
    for command in [
        format!("exec -- holdfast -n {NAMESPACE} status orders"),
        format!("exec -- holdfast -n {NAMESPACE} connect orders"),
        format!("exec -- holdfast -n {NAMESPACE} switchover orders"),
        format!("exec -- kubectl -n {NAMESPACE} get holdfast,pods"),
        "down".into(),
    ] {
        println!("  cargo xtask lab {command}");
    }
}

async fn create(sandbox: &Sandbox) -> Database<'_> {
    step("Start PostgreSQL with three instances, and a repository for its backups");
    let started = Instant::now();
    apply(sandbox, "postgres.yaml").await;
    apply(sandbox, "repository-volume.yaml").await;
    let orders = sandbox.database("orders");
    orders.settled().await;
    println!("  Healthy after {:.1} s.", started.elapsed().as_secs_f64());
    holdfast(sandbox, &["status", "orders"]).await;

    step("Write rows, with the URI from the Secret orders-app");
    orders.sql("CREATE TABLE orders AS SELECT id, md5(random()::text) AS item FROM generate_series(1, 100000) id").await;
    println!("  orders has {}", orders.sql(DIGEST).await[0]);
    orders
}

async fn back_up_and_restore(orders: &Database<'_>) {
    let sandbox = orders.sandbox;
    step("Back it up while it runs");
    holdfast(sandbox, &["backup", "orders", "--name", "first"]).await;
    holdfast(sandbox, &["backups"]).await;

    step("Restore the backup into a second database, and compare");
    holdfast(sandbox, &["restore", "orders-copy", "--backup", "first", "--instances", "1"]).await;
    let (original, copy) =
        (orders.sql(DIGEST).await, sandbox.database("orders-copy").sql(DIGEST).await);
    println!("  orders      has {}\n  orders-copy has {}", original[0], copy[0]);
    assert_eq!(original, copy, "the copy differs");
    println!("  The rows are the same.");
}

async fn lose_a_node(orders: &Database<'_>) {
    step("Cut the power of the primary's node, while a client writes");
    let judge = orders.judge().await;
    let primary = orders.primary().await;
    let (node, started) = (orders.node_of(&primary).await, Instant::now());
    println!("  $ cargo xtask lab stop {node}");
    orders.sandbox.power_off(node).await;
    let successor = orders.successor_of(&primary).await;
    judge.writes_flow().await;
    let (outage, verdict) = (judge.longest_gap_since(started), judge.verdict().await);
    println!(
        "  {successor} took over from {primary}. Writes were away for {:.2} s.",
        outage.as_secs_f64()
    );
    println!("  Of {} acknowledged writes, {} are lost.", verdict.acknowledged, verdict.lost.len());
    assert!(verdict.lost.is_empty());

    step("Power it on again: the old primary rejoins as a replica");
    println!("  $ cargo xtask lab start {node}");
    orders.sandbox.power_on(node).await;
    orders.settled().await;
    holdfast(orders.sandbox, &["status", "orders"]).await;
}

fn step(title: &str) {
    println!("\n== {title}");
}

async fn apply(sandbox: &Sandbox, example: &str) {
    println!("  $ kubectl apply -f examples/{example}");
    let file = xtask::cargo::workspace().join("examples").join(example);
    sandbox.kubectl(&["apply", "-f", &file.to_string_lossy()]).await.unwrap();
}

async fn holdfast(sandbox: &Sandbox, arguments: &[&str]) {
    println!("  $ holdfast {}", arguments.join(" "));
    for line in sandbox.holdfast(arguments).await.unwrap().lines() {
        println!("{}", format!("    {line}").trim_end());
    }
}
