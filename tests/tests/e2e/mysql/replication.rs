//! The traps of semi-synchronous replication.

use anyhow::ensure;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Session, eventually};
use serde_json::json;

use super::sandbox;

/// A reader's lock, which keeps a replica from applying what it acknowledges.
async fn hold_up(db: &Database<'_>, pod: &str) -> Session {
    let session = db.login().await.at(&db.address_of(pod).await).connect().await.unwrap();
    eventually("the table", async || session.query("LOCK TABLES ledger READ").await).await;
    session
}

/// Runs a statement for which the agent kills the server, which may then never answer.
async fn provoke(db: &Database<'_>, pod: &str, statement: &str) {
    let server = db.server(pod).await;
    if let Err(error) = db.sql_in(pod, statement).await {
        assert!(error.to_string().contains("Lost connection"), "{error}");
    }
    server.ended().await;
}

#[tokio::test]
async fn writes_that_are_only_in_the_relay_logs_survive_a_crash_of_every_server() {
    let sandbox = sandbox().await;
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    let _locks = [hold_up(&db, "db-2").await, hold_up(&db, "db-3").await];
    judge.writes_flow().await;

    let servers = [db.server("db-1").await, db.server("db-2").await, db.server("db-3").await];
    db.agent("db-1").await.pause(&sandbox);
    servers.iter().for_each(|server| server.signal(Signal::SIGKILL));
    db.successor_of("db-1").await;
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use futures::future::join_all;
    use holdfast_api::database::Kind;
    use holdfast_tests::Sandbox;
    use xtask::lab::Node;

    use super::*;

    #[tokio::test]
    async fn they_survive_a_loss_of_power_too_that_the_primary_never_returns_from() {
        let sandbox = Sandbox::alone().await.of(Kind::MySQL);
        let db = sandbox.settled_database("db", json!({})).await;
        let (judge, lost) = (db.judge().await, db.node_of("db-1").await);
        let _locks = [hold_up(&db, "db-2").await, hold_up(&db, "db-3").await];
        judge.writes_flow().await;

        // The disks forget what was not synced.
        join_all(Node::ALL.map(|node| sandbox.power_off(node))).await;
        let others = Node::ALL.into_iter().filter(|node| *node != lost);
        join_all(others.map(|node| sandbox.power_on(node))).await;
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_restarted_voter_catches_up_under_eight_writers() {
        let sandbox = Sandbox::alone().await.of(Kind::MySQL);
        let db = sandbox.settled_database("db", json!({})).await;
        let mut writers = Vec::new();
        for _ in 0..8 {
            writers.push(db.judge().await);
        }
        db.agent("db-2").await.signal(Signal::SIGKILL);
        db.wait_for("Healthy", "Degraded", "db-2").await;
        db.settled().await;
        assert_eq!(db.epoch().await, 1);
        for writer in &writers {
            writer.assert_nothing_lost().await;
        }
    }

    #[tokio::test]
    async fn a_full_server_is_not_failed_over_and_still_takes_a_replica() {
        let sandbox = sandbox().await;
        let db = sandbox
            .settled_database("db", json!({"instances": 2, "parameters": {"max_connections": 10}}))
            .await;
        let (judge, login, mut sessions) = (db.judge().await, db.login().await, Vec::new());
        while let Ok(session) = login.connect().await {
            sessions.push(session);
        }
        db.edit(json!({"instances": 3})).await;
        db.wait_for("Healthy", "Healthy", "").await;
        drop(sessions);
        db.settled().await;
        assert_eq!(db.epoch().await, 1);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_statement_on_accounts_does_not_lock_out_the_replica_that_it_waits_for() {
        let sandbox = sandbox().await;
        let db =
            sandbox.settled_database("db", json!({"instances": 2, "durability": "Strict"})).await;
        let replica = db.agent("db-2").await;
        replica.pause(&sandbox);
        db.server("db-2").await.signal(Signal::SIGKILL);
        assert!(db.sql_in("db-1", "CREATE USER waiting").await.is_err());
        replica.signal(Signal::SIGCONT);
        db.settled().await;
    }

    #[tokio::test]
    async fn a_replica_whose_server_hangs_is_started_again() {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let (judge, hung) = (db.judge().await, db.server("db-2").await);
        hung.pause(&sandbox);
        db.wait_for("Healthy", "Degraded", "db-2").await;
        db.settled().await;
        assert_ne!(db.server("db-2").await, hung);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_replica_whose_server_cannot_start_is_cloned_afresh() {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let (judge, agent) = (db.judge().await, db.agent("db-2").await);
        std::fs::remove_file(agent.path("/data/mysql/mysql.ibd")).unwrap();
        let server = db.server("db-2").await;
        server.signal(Signal::SIGKILL);
        db.wait_for("Healthy", "Degraded", "db-2").await;
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn the_only_voter_of_a_strict_pair_is_cloned_while_commits_wait_for_it() {
        let sandbox = sandbox().await;
        let db =
            sandbox.settled_database("db", json!({"instances": 2, "durability": "Strict"})).await;
        let judge = db.judge().await;
        sandbox.kubectl(&["delete", "pvc,pod", "db-2"]).await.unwrap();
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn an_errant_replica_is_cloned_afresh_and_a_primary_that_stops_waiting_is_replaced() {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        let member = async || anyhow::Ok(db.record_map().await?.reports[&3].member);
        let before = member().await.unwrap();
        provoke(&db, "db-3", "SET GLOBAL super_read_only = OFF; CREATE TABLE errant (n int)").await;
        eventually("the replica to be wiped", async || {
            ensure!(member().await? != before);
            Ok(())
        })
        .await;
        db.settled().await;
        assert_eq!(db.sql_in("db-3", "SHOW TABLES").await.unwrap(), "ledger");
        let kept = sandbox.kubectl(&["exec", "db-3", "--", "ls", "/data/diverged"]).await.unwrap();
        assert!(kept.starts_with("binlog."), "{kept}");

        let _locks = [hold_up(&db, "db-2").await, hold_up(&db, "db-3").await];
        judge.writes_flow().await;
        provoke(&db, "db-1", "SET GLOBAL rpl_semi_sync_source_enabled = OFF").await;
        db.settled().await;
        assert_eq!(db.sql("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_status'").await, ["ON"]);
        judge.writes_flow().await;
    }
}
