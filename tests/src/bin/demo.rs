//! `cargo xtask demo`: takes a database through a drill, a dropped table and the loss of its node.

use std::time::Instant;

use holdfast_tests::{Database, Sandbox};

const NAMESPACE: &str = "demo";
const DIGEST: &str = "SELECT count(*) || ' rows, md5 ' || md5(string_agg(orders::text, ',' ORDER BY id)) FROM orders";

#[tokio::main]
async fn main() {
    let sandbox = Sandbox::kept(NAMESPACE).await;
    let orders = create(&sandbox).await;
    prove_a_backup(&sandbox).await;
    drop_a_table(&orders).await;
    lose_a_node(&orders).await;

    step("The lab is still up. Try these next");
    for command in [
        format!("exec -- holdfast -n {NAMESPACE} status orders"),
        format!("exec -- holdfast -n {NAMESPACE} connect orders"),
        format!("exec -- holdfast -n {NAMESPACE} backups orders"),
        format!("exec -- holdfast -n {NAMESPACE} restore orders --undo"),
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
    orders.wait_for("Recoverable", "InsideNamespace", "").await;
    holdfast(sandbox, &["status", "orders"]).await;

    step("Write rows, with the URI from the Secret orders-app");
    orders.sql("CREATE TABLE orders AS SELECT id, md5(random()::text) AS item FROM generate_series(1, 100000) id").await;
    println!("  orders has {}", orders.sql(DIGEST).await[0]);
    orders
}

async fn prove_a_backup(sandbox: &Sandbox) {
    step("Take a backup, and prove it by restoring it onto a throwaway volume");
    holdfast(sandbox, &["backup", "orders", "--incremental", "--verify"]).await;
    step("Have that done every night");
    apply(sandbox, "backup-schedule.yaml").await;
    sandbox.wait_for("BackupSchedule", "orders-nightly", "Ready", "Scheduled", "").await;
    let schedule = sandbox.get("BackupSchedule", "orders-nightly").await.unwrap();
    println!("  The next run is at {}.", schedule["status"]["nextRunAt"].as_str().unwrap());
}

async fn drop_a_table(orders: &Database<'_>) {
    let (sandbox, before, time) = (orders.sandbox, orders.sql(DIGEST).await, orders.now().await);
    step("Drop the table");
    orders.sql("DROP TABLE orders").await;
    let lost = orders.login().await.query(DIGEST).await.unwrap_err();
    println!("  A query now gets: {}", lost.root_cause());
    holdfast(sandbox, &["backups", "orders"]).await;

    step("Get it back, behind the same Service and with the same Secret");
    holdfast(sandbox, &["restore", "orders", "--in-place", "--time", &time.replace(' ', "T")])
        .await;
    let after = orders.sql(DIGEST).await;
    println!("  Through orders-rw, orders has {}", after[0]);
    assert_eq!(before, after, "the rows differ");
    println!("  The rows are the same.");
    orders.settled().await;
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
