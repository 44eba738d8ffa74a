//! Planned changes of primary: on request, when its pod is deleted, and when its node is drained.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::{Sandbox, eventually};
use serde_json::json;
use xtask::cmd;
use xtask::shell::Run;

use crate::failover::event;

on_each_engine! {
    core: [
        a_switchover_loses_nothing_even_under_async,
    ],
}

async fn a_switchover_loses_nothing_even_under_async(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({"durability": "Async"})).await;
    db.wait_for("Durable", "Async", "").await;
    let judge = db.judge().await;
    let members = async || {
        db.record_map()
            .await
            .unwrap()
            .reports
            .values()
            .map(|report| report.member)
            .collect::<Vec<_>>()
    };
    let before = members().await;

    assert_eq!(
        sandbox.holdfast(&["switchover", "db", "--to", "db-3"]).await.unwrap(),
        "db-3 is the primary.\n"
    );
    event(&db, "Switchover", "db-3 took over from db-1").await;
    db.settled().await;
    for (target, expected) in
        [("db-3", "is the primary already"), ("db-7", "not an instance of db")]
    {
        let error =
            sandbox.holdfast(&["switchover", "db", "--to", target]).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    sandbox.delete("pod", "db-3").await;
    event(&db, "Switchover", "the primary's pod was deleted").await;
    db.settled().await;
    judge.assert_nothing_lost().await;
    assert_eq!(members().await, before, "no volume should have been cloned afresh");
}

#[tokio::test]
async fn a_drain_finishes_and_never_takes_a_second_instance() {
    let sandbox = Sandbox::alone().await;
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    let node = db.node_of("db-1").await.to_string();
    let cordoned = node.clone();
    sandbox.afterwards(move || cmd!("kubectl", "uncordon", cordoned).run());

    sandbox
        .kubectl(&["drain", &node, "--delete-emptydir-data", "--force", "--timeout=3m"])
        .await
        .unwrap();
    event(&db, "Switchover", "took over from db-1").await;
    judge.assert_nothing_lost().await;
    let second = db.node_of("db-2").await.to_string();
    let drain = [
        "drain",
        &second,
        "--delete-emptydir-data",
        "--force",
        "--dry-run=server",
        "--timeout=1s",
        "--pod-selector=holdfast.dev/database",
    ];
    assert!(sandbox.kubectl(&drain).await.unwrap_err().to_string().contains("disruption budget"));

    sandbox.mend();
    db.settled().await;
    eventually("the budget to allow the next drain", async || {
        ensure!(
            sandbox
                .kubectl(&["get", "pdb", "db", "-o", "jsonpath={.status.disruptionsAllowed}"])
                .await?
                == "1"
        );
        Ok(())
    })
    .await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn many_promotions_of_a_quiet_database_do_not_fill_its_volumes() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"storage": {"size": "450Mi"}})).await;
        let judge = db.judge().await;
        // One segment each would be more than a volume holds.
        for _ in 0..26 {
            sandbox.holdfast(&["switchover", "db", "--timeout=3m"]).await.unwrap();
            db.settled().await;
        }
        judge.assert_nothing_lost().await;
    }
}
