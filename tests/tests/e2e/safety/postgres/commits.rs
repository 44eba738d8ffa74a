//! A commit that waits for the quorum, and whatever could end that wait.

use holdfast_tests::{Database, Sandbox, assert_fails};
use serde_json::json;
use tokio::task::JoinHandle;

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
const ROWS: &str = "SELECT n FROM t ORDER BY n";

/// Its one replica can stay unheard for the whole test, with no failover.
async fn pair<'a>(sandbox: &'a Sandbox, version: &str) -> Database<'a> {
    let fields = json!({
        "version": version, "instances": 2, "durability": "Strict", "failover": {"after": "5m"},
        "parameters": {"max_prepared_transactions": 5, "shared_preload_libraries": "pg_stat_statements"},
    });
    let db = sandbox.settled_database("db", fields).await;
    db.sql("CREATE TABLE t (n int PRIMARY KEY)").await;
    db
}

/// Sends the statements one by one on a new session, and does not wait for them.
async fn send(db: &Database<'_>, statements: &[&'static str]) -> JoinHandle<anyhow::Result<()>> {
    let (session, statements) = (db.login().await.connect().await.unwrap(), statements.to_vec());
    tokio::spawn(async move {
        for statement in statements {
            session.query(statement).await?;
        }
        Ok(())
    })
}

async fn nothing_ends_the_wait(version: &str) {
    let sandbox = Sandbox::shared().await;
    let db = pair(&sandbox, version).await;
    assert_eq!(db.sql("SHOW pg_stat_statements.max").await, ["5000"]);
    db.sql("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'kept'").await;
    db.sql("BEGIN; INSERT INTO t VALUES (0); PREPARE TRANSACTION 'undone'").await;

    let block = db.block_log("db-1", "db-2").await;
    let cancelled = [
        send(&db, &["COMMIT PREPARED 'kept'"]).await,
        send(&db, &["ROLLBACK PREPARED 'undone'"]).await,
        send(&db, &["BEGIN", "INSERT INTO t VALUES (-1)", "PREPARE TRANSACTION 'new'"]).await,
        send(&db, &["INSERT INTO t VALUES (2)", "SELECT 'the cancel is not kept for this'"]).await,
    ];
    let block_of_code =
        "DO $$ BEGIN INSERT INTO t VALUES (3); COMMIT; PERFORM pg_sleep(1000); END $$";
    let procedure = send(&db, &[block_of_code]).await;
    let ended = send(&db, &["SET application_name = ended", "INSERT INTO t VALUES (4)"]).await;
    db.answers("db-1", &format!("SELECT count(*) {WAITING}"), "6").await;
    db.sql(&format!(
        "SELECT CASE application_name WHEN 'ended' THEN pg_terminate_backend(pid) ELSE pg_cancel_backend(pid) END {WAITING}"
    ))
    .await;

    let retry = send(&db, &["INSERT INTO t VALUES (4) ON CONFLICT DO NOTHING"]).await;
    let blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'";
    db.answers("db-1", blocked, "1").await;
    let slow = "SET statement_timeout = 50; SELECT pg_sleep(1000)";
    assert_fails(db.login().await.query(slow).await, "statement timeout");
    assert_eq!(db.sql(&format!("SELECT count(*) {WAITING}")).await, ["6"]);
    assert!(db.sql(ROWS).await.is_empty());

    block.lift().await;
    for client in cancelled.into_iter().chain([retry]) {
        client.await.unwrap().unwrap();
    }
    assert_fails(procedure.await.unwrap(), "canceling statement");
    db.answers(
        "db-1",
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'ended'",
        "0",
    )
    .await;
    ended.abort();
    assert_eq!(db.sql(ROWS).await, ["1", "2", "3", "4"]);
}

#[tokio::test]
async fn a_cancelled_commit_neither_succeeds_nor_shows_before_the_quorum_has_it() {
    nothing_ends_the_wait("17").await;
}

mod long_tail {
    use anyhow::ensure;
    use holdfast_api::protocol::hazard::HazardKind;
    use holdfast_tests::eventually;
    use nix::sys::signal::Signal;

    use super::super::reports;
    use super::*;

    #[tokio::test]
    async fn the_same_holds_on_16() {
        nothing_ends_the_wait("16").await;
    }

    #[tokio::test]
    async fn the_same_holds_on_18() {
        nothing_ends_the_wait("18").await;
    }

    #[tokio::test]
    async fn a_stop_does_not_wait_for_a_stuck_commit_which_stays_hidden_after_the_restart() {
        let sandbox = Sandbox::shared().await;
        let db = pair(&sandbox, "17").await;
        db.edit(json!({"parameters": {"wal_sender_timeout": "2s"}})).await;
        db.settled().await;
        let (replica_agent, replica) = (db.agent("db-2").await, db.address_of("db-2").await);
        replica_agent.pause(&sandbox);
        let block =
            sandbox.block(db.node_of("db-2").await, "0.0.0.0/0", &replica, "--sport 5432").await;
        let client = send(&db, &["INSERT INTO t VALUES (1)"]).await;
        db.answers("db-1", &format!("SELECT count(*) {WAITING}"), "1").await;
        // With a replica that streams, the agent would stay until that has taken over.
        eventually("the replica to be missed", async || {
            ensure!(db.record_map().await?.reports[&1].streaming.is_empty());
            Ok(())
        })
        .await;

        let logs = sandbox.kubectl(&["logs", "--follow", "db-1"]);
        let (logs, ()) = tokio::join!(logs, async {
            let agent = db.agent("db-1").await;
            agent.signal(Signal::SIGTERM);
            agent.ended().await;
        });
        assert!(logs.unwrap().contains("a commit waits for replicas that do not answer"));
        assert_fails(client.await.unwrap(), "");

        // Crash recovery has made the row visible, so no client may be let in.
        let login = db.login().await.at(&db.address_of("db-1").await);
        db.answers("db-1", "SELECT pg_is_in_recovery()", "f").await;
        assert_fails(login.query(ROWS).await, "pg_hba.conf");
        block.lift().await;
        replica_agent.signal(Signal::SIGCONT);
        assert_eq!(db.sql(ROWS).await, ["1"]);
    }

    #[tokio::test]
    async fn a_server_that_cannot_load_the_library_starts_and_says_so() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        // The next copy of the library is written into nothing, and the one after it as usual.
        let link =
            ["exec", "db-1", "--", "ln", "-s", "/dev/null", "/holdfast-run/holdfast.so.partial"];
        sandbox.kubectl(&link).await.unwrap();
        db.server("db-1").await.signal(Signal::SIGKILL);
        reports(&db, &[(HazardKind::UnguardedCommits, "could not load library")]).await;
        db.sql("CREATE TABLE t ()").await;

        db.server("db-1").await.signal(Signal::SIGKILL);
        reports(&db, &[]).await;
    }
}
