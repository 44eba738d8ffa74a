//! Slow processes, readers, replicas that lag, and clients that are lost.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox, assert_fails, eventually};
use serde_json::json;

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_replica_that_lags_leaves_the_read_service_and_a_switchover_waits_for_it,
    ],
}

async fn readers_of(db: &Database<'_>, expected: &[&str]) {
    let names =
        "--output=jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].targetRef.name}";
    eventually("the read Service", async || {
        let slices =
            ["get", "endpointslices", "--selector=kubernetes.io/service-name=db-ro", names];
        let listed = db.sandbox.kubectl(&slices).await?;
        let mut pods = Vec::from_iter(listed.split_whitespace());
        pods.sort_unstable();
        ensure!(pods == expected, "{pods:?}");
        Ok(())
    })
    .await;
}

fn patient_with_readers(kind: Kind) -> serde_json::Value {
    if kind == Kind::Postgres { json!({"max_standby_streaming_delay": -1}) } else { json!({}) }
}

async fn a_replica_that_lags_leaves_the_read_service_and_a_switchover_waits_for_it(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let fields = json!({"maxReplicaLag": "3s", "parameters": patient_with_readers(kind)});
    let db = sandbox.settled_database("db", fields).await;
    let (judge, reader) = (db.judge().await, db.hold_up_replay("db-2").await);

    let switchover = ["switchover", "db", "--to", "db-2", "--timeout", "3s"];
    assert_fails(sandbox.holdfast(&switchover).await, "has nearly caught up, which db-2 has not");
    assert_eq!((db.record_map().await.unwrap().request, db.epoch().await), (None, 1));
    db.wait_for("Healthy", "Degraded", "db-2: replica, over 3s behind, and so out of db-ro").await;
    readers_of(&db, &["db-3"]).await;

    assert_eq!(sandbox.holdfast(&["switchover", "db"]).await.unwrap(), "db-3 is the primary.\n");
    drop(reader);
    db.settled().await;
    readers_of(&db, &["db-1", "db-2"]).await;
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use std::time::Instant;

    use holdfast_tests::Login;
    use xtask::lab::network::HUB;

    use super::*;
    use crate::access::to_pooler;
    use crate::failover::event;

    on_each_engine! {
        core: [
            a_silent_agent_beside_a_working_server_is_replaced_only_later,
            a_promotion_ends_the_reader_in_its_way,
            a_deleted_primary_serves_until_its_successor_has_caught_up,
            a_lost_clients_locks_are_released_whether_or_not_an_answer_is_on_its_way,
        ],
    }

    async fn a_silent_agent_beside_a_working_server_is_replaced_only_later(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let paused_at = Instant::now();
        db.agent("db-1").await.pause(&sandbox);
        db.successor_of("db-1").await;
        assert!(paused_at.elapsed().as_secs() >= 29, "it was taken for a dead node");
        event(&db, "Failover", "the primary was silent").await;
        sandbox.mend();
        db.settled().await;
    }

    async fn a_promotion_ends_the_reader_in_its_way(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let fields = json!({"instances": 2, "durability": "Strict", "parameters": patient_with_readers(kind)});
        let db = sandbox.settled_database("db", fields).await;
        let (judge, reader) = (db.judge().await, db.hold_up_replay("db-2").await);
        judge.writes_flow().await;
        db.agent("db-1").await.signal(Signal::SIGKILL);
        assert_eq!(db.successor_of("db-1").await, "db-2");
        judge.assert_nothing_lost().await;
        assert!(reader.query("SELECT 1").await.is_err());
        event(&db, "Failover", "server was down").await;
    }

    async fn a_deleted_primary_serves_until_its_successor_has_caught_up(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let fields = json!({"instances": 2, "parameters": patient_with_readers(kind)});
        let db = sandbox.settled_database("db", fields).await;
        let (judge, reader) = (db.judge().await, db.hold_up_replay("db-2").await);
        sandbox.kubectl(&["delete", "pod", "db-1", "--wait=false"]).await.unwrap();
        eventually("the primary to wait", async || {
            let message = db.record_map().await?.reports.remove(&1).map(|report| report.message);
            ensure!(message.is_some_and(|text| text.contains("which db-2 has not")));
            Ok(())
        })
        .await;
        judge.writes_flow().await;
        assert_eq!(db.epoch().await, 1);
        drop(reader);
        event(&db, "Switchover", "db-2 took over from db-1").await;
        judge.assert_nothing_lost().await;
    }

    async fn a_lost_clients_locks_are_released_whether_or_not_an_answer_is_on_its_way(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        lose_two_clients(&db, db.login().await, "db-1").await;
    }

    #[tokio::test]
    async fn a_pooler_releases_a_lost_clients_locks_too() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 1, "pooler": {"instances": 1}});
        let db = sandbox.settled_database("db", fields).await;
        let pods =
            ["get", "pods", "--selector=holdfast.dev/pooler", "-ojsonpath={..metadata.name}"];
        let pooler = sandbox.kubectl(&pods).await.unwrap();
        lose_two_clients(&db, to_pooler(&db, db.login().await).await, &pooler).await;
    }

    /// `login` leads to `pod`.
    async fn lose_two_clients(db: &Database<'_>, login: Login, pod: &str) {
        db.sql("CREATE TABLE t (n int PRIMARY KEY); INSERT INTO t VALUES (1), (2)").await;
        let (sandbox, address) = (db.sandbox, db.address_of(pod).await);
        let (idle, busy) = (login.connect().await.unwrap(), login.connect().await.unwrap());
        idle.query("BEGIN; DELETE FROM t WHERE n = 1").await.unwrap();
        busy.query("BEGIN; DELETE FROM t WHERE n = 2").await.unwrap();

        // The second is answered once the first has been ended.
        let (node, lock) = (db.node_of(pod).await, "SELECT n FROM t WHERE n = 1 FOR UPDATE");
        let table = db.by_engine("", "app.");
        let port = format!("--dport {}", db.by_engine(5432, 3306));
        let cut = async {
            let waits = db.by_engine(
                "SELECT count(*) FROM pg_locks WHERE NOT granted",
                "SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'SELECT n FROM t%'",
            );
            db.answers("db-1", waits, "1").await;
            sandbox.block(node, HUB, &address, &port).await;
        };
        tokio::select! { answer = busy.query(lock) => panic!("{answer:?}"), () = cut => {} }
        let both = format!("SELECT n FROM {table}t ORDER BY n FOR UPDATE NOWAIT");
        eventually("the locks", async || {
            let options = ["connect", "db", "--", db.by_engine("-XAtc", "-NBe"), &both];
            ensure!(sandbox.holdfast(&options).await? == "1\n2\n");
            Ok(())
        })
        .await;
    }

    #[tokio::test]
    async fn a_reader_does_not_keep_a_replica_from_acknowledging_its_new_primary() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"parameters": patient_with_readers(Kind::Postgres)});
        let db = sandbox.settled_database("db", fields).await;
        let (judge, reader) = (db.judge().await, db.hold_up_replay("db-2").await);
        judge.writes_flow().await;
        db.agent("db-1").await.pause(&sandbox);
        db.server("db-1").await.signal(Signal::SIGKILL);
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
        assert!(reader.query("SELECT 1").await.is_err());
    }

    #[tokio::test]
    async fn a_backup_outlasts_its_replicas_lag_and_does_not_begin_on_one_that_lags() {
        let sandbox = Sandbox::shared().await.of(Kind::MySQL);
        sandbox.bucket(json!({})).await;
        let db =
            sandbox.settled_database("db", json!({"instances": 2, "maxReplicaLag": "8s"})).await;
        let (_judge, reader) = (db.judge().await, db.hold_up_replay("db-2").await);
        let lag = async {
            readers_of(&db, &[]).await;
            drop(reader);
        };
        let (first, ()) = tokio::join!(db.back_up("first", &[]), lag);
        assert_eq!(first.unwrap()["instance"], "db-2");

        db.settled().await;
        let _reader = db.hold_up_replay("db-2").await;
        db.wait_for("Healthy", "Degraded", "behind").await;
        assert_eq!(db.back_up("second", &[]).await.unwrap()["instance"], "db-1");
    }

    #[tokio::test]
    async fn status_names_a_query_that_ran_out_of_memory() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 1, "resources": {"limits": {"memory": "400Mi"}}});
        let db = sandbox.settled_database("db", fields).await;
        let greedy =
            "SELECT array_agg(repeat('x', 1000) || n) IS NULL FROM generate_series(1, 900000) n";
        assert!(db.login().await.query(greedy).await.is_err());
        eventually("the note", async || {
            let status = db.status().await.to_string();
            ensure!(status.contains("db-1: its server has been killed for want of memory"), status);
            Ok(())
        })
        .await;
    }
}
