//! Replicas that fall behind, diverge or are lost, and how they come back.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::{Value, json};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_replica_whose_claim_is_deleted_is_rebuilt,
    ],
}

async fn wait_for_readers(db: &Database<'_>, expected: &[&str]) {
    let ready = "jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].targetRef.name}";
    eventually(&format!("the read Service to hold {expected:?}"), async || {
        let listed = db
            .sandbox
            .kubectl(&[
                "get",
                "endpointslices",
                "-l",
                "kubernetes.io/service-name=db-ro",
                "-o",
                ready,
            ])
            .await?;
        let mut pods: Vec<_> = listed.split_whitespace().collect();
        pods.sort_unstable();
        ensure!(pods == expected, "it holds {pods:?}");
        Ok(())
    })
    .await;
}

async fn nonce(db: &Database<'_>, ordinal: u8) -> u64 {
    db.record_map().await.unwrap().reports[&ordinal].member.unwrap().nonce
}

/// Has the primary write and drop log. MySQL keeps a file for as long as a replica is connected to it.
async fn outrun(db: &Database<'_>, pod: &str, count: usize) {
    db.churn(pod, count).await;
    eventually("the log to be purged", async || {
        ensure!(
            db.kind != Kind::MySQL || !db.sql_in(pod, "SELECT @@gtid_purged").await?.is_empty()
        );
        Ok(())
    })
    .await;
}

/// The smallest volumes, whose share for the log is soon used up.
fn small(kind: Kind) -> Value {
    match kind {
        Kind::MySQL => json!({"storage": {"size": "1G"}, "parameters": {"net_write_timeout": 3}}),
        _ => json!({"storage": {"size": "500Mi"}, "parameters": {"wal_sender_timeout": "3s"}}),
    }
}

async fn a_replica_whose_claim_is_deleted_is_rebuilt(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    let before = nonce(&db, 2).await;
    sandbox.delete("pvc", "db-2").await;
    db.settled().await;
    assert_ne!(nonce(&db, 2).await, before);
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            writes_resume_when_the_only_other_instance_needs_log_that_is_gone,
            a_replica_that_stops_streaming_leaves_the_read_service_and_cannot_fill_the_disk,
            an_old_primary_is_cloned_once_its_successor_has_dropped_the_log_since_the_fork,
            an_instance_whose_node_never_returns_is_rebuilt_elsewhere,
            a_primary_whose_volume_is_lost_is_replaced_and_rebuilt,
        ],
    }

    #[tokio::test]
    async fn an_old_primary_that_lacks_the_log_for_a_rewind_is_cloned() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"storage": {"size": "500Mi"}, "parameters": {"max_slot_wal_keep_size": "16MB"}})).await;
        let judge = db.judge().await;
        let (agent, before) = (db.agent("db-1").await, nonce(&db, 1).await);

        // With its agent stopped, the deposed server goes on, and recycles the log from before the fork.
        agent.pause(&sandbox);
        db.successor_of("db-1").await;
        judge.writes_flow().await;
        db.churn("db-1", 12).await;
        agent.signal(Signal::SIGCONT);
        db.settled().await;
        assert_ne!(nonce(&db, 1).await, before);
        judge.assert_nothing_lost().await;
    }

    async fn an_old_primary_is_cloned_once_its_successor_has_dropped_the_log_since_the_fork(
        kind: Kind,
    ) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", small(kind)).await;
        let judge = db.judge().await;
        let (agent, before) = (db.agent("db-1").await, nonce(&db, 1).await);
        agent.pause(&sandbox);
        let successor = db.successor_of("db-1").await;
        judge.writes_flow().await;
        outrun(&db, &successor, 24).await;
        agent.signal(Signal::SIGCONT);
        db.settled().await;
        assert_ne!(nonce(&db, 1).await, before);
        judge.assert_nothing_lost().await;
    }

    async fn writes_resume_when_the_only_other_instance_needs_log_that_is_gone(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", small(kind)).await;
        let (judge, before) = (db.judge().await, nonce(&db, 3).await);
        let stop = async |pod| {
            let (agent, server) = (db.agent(pod).await, db.server(pod).await);
            agent.pause(&sandbox);
            server.signal(Signal::SIGKILL);
            agent
        };
        let late = stop("db-3").await;
        outrun(&db, "db-1", 24).await;
        let first_segment = "SELECT min(name) > '000000010000000000000008' FROM pg_ls_waldir()";
        eventually("the replica to drop its log too", async || {
            let query = db.by_engine(
                format!("CHECKPOINT; {first_segment}"),
                "SELECT @@gtid_purged <> ''".into(),
            );
            ensure!(db.sql_in("db-2", &query).await?.ends_with(['t', '1']));
            Ok(())
        })
        .await;
        stop("db-1").await;
        late.signal(Signal::SIGCONT);

        assert_eq!(db.successor_of("db-1").await, "db-2");
        judge.assert_nothing_lost().await;
        assert_ne!(nonce(&db, 3).await, before);
    }

    async fn an_instance_whose_node_never_returns_is_rebuilt_elsewhere(kind: Kind) {
        let sandbox = Sandbox::alone().await.of(kind);
        let db = sandbox.settled_database("db", json!({"failover": {"rebuildAfter": "10s"}})).await;
        let node = db.node_of("db-1").await;
        sandbox.change_operator(1, Some(db.node_of("db-2").await)).await;
        let judge = db.judge().await;

        sandbox.power_off(node).await;
        db.wait_for("Progressing", "WaitingForNode", "rebuilt after 10s").await;
        db.settled().await;
        assert_ne!(db.node_of("db-1").await, node);
        db.wait_for("Durable", "Replicated", "").await;
        judge.assert_nothing_lost().await;
    }

    async fn a_primary_whose_volume_is_lost_is_replaced_and_rebuilt(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({"failover": {"rebuildAfter": "5s"}})).await;
        let judge = db.judge().await;
        let (node, volume) = db.volume("db-1").await;
        xtask::lab::volumes::fail(node, &volume).unwrap();
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
        db.settled().await;
        assert_ne!(db.volume("db-1").await.1, volume);
    }

    async fn a_replica_that_stops_streaming_leaves_the_read_service_and_cannot_fill_the_disk(
        kind: Kind,
    ) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", small(kind)).await;
        let judge = db.judge().await;
        wait_for_readers(&db, &["db-2", "db-3"]).await;
        let before = nonce(&db, 3).await;

        let block = db.block_log("db-1", "db-3").await;
        wait_for_readers(&db, &["db-2"]).await;
        // More log than the volume holds, or for MySQL than it keeps.
        outrun(&db, "db-1", db.by_engine(36, 24)).await;
        judge.writes_flow().await;

        block.lift().await;
        db.settled().await;
        wait_for_readers(&db, &["db-2", "db-3"]).await;
        assert_ne!(
            nonce(&db, 3).await,
            before,
            "its log was gone, so it should have been cloned afresh"
        );
        assert_eq!(db.primary().await, "db-1");
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_rewind_keeps_the_log_of_a_long_checkpoint_that_the_new_primary_has_dropped() {
        let sandbox = Sandbox::shared().await;
        let db =
            sandbox.settled_database("db", json!({"parameters": {"wal_keep_size": "16MB"}})).await;
        let before = nonce(&db, 1).await;
        db.sql("CREATE TABLE t AS SELECT generate_series(1, 200000)").await;
        let spread_over_segments = async {
            eventually("the checkpoint to begin", async || {
                let waits = db.sql_in("db-1", "SELECT wait_event FROM pg_stat_activity").await?;
                ensure!(waits.contains("CheckpointWriteDelay"));
                Ok(())
            })
            .await;
            let switches =
                "SELECT pg_logical_emit_message(false, 'churn', ''), pg_switch_wal();".repeat(2);
            db.sql_in("db-1", &switches).await.unwrap();
            db.edit(json!({"parameters": {"checkpoint_completion_target": 0}})).await;
        };
        tokio::join!(
            db.sql_in("db-1", "SELECT pg_backup_start('slowly', false)"),
            spread_over_segments
        )
        .0
        .unwrap();
        let judge = db.judge().await;

        // Its replicas drop the segments in which that checkpoint began, while it is away.
        let agent = db.agent("db-1").await;
        agent.pause(&sandbox);
        let successor = db.successor_of("db-1").await;
        judge.writes_flow().await;
        db.sql_in("db-1", "SET synchronous_commit = local; CREATE TABLE diverged ()")
            .await
            .unwrap();
        let release =
            "SELECT pg_replication_slot_advance('holdfast_replica_1', pg_current_wal_lsn())";
        for statement in [release, "CHECKPOINT"] {
            db.sql_in(&successor, statement).await.unwrap();
        }
        agent.signal(Signal::SIGCONT);
        db.settled().await;
        assert_eq!(nonce(&db, 1).await, before, "it should have been rewound, not cloned");
        judge.assert_nothing_lost().await;
    }
}
