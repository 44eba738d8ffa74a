//! A superuser drops or alters what Holdfast keeps among the data.

mod long_tail {
    use holdfast_tests::faults::Process;
    use holdfast_tests::{Sandbox, eventually};
    use serde_json::json;

    use super::super::{life_of, run_in};

    const IN_ORDER: &str = "SELECT count(*) FROM pg_roles WHERE rolname IN ('postgres', 'holdfast') AND rolsuper AND rolcanlogin";

    #[tokio::test]
    async fn a_lone_server_is_not_restarted_when_only_the_agents_session_hangs() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let (life, pod) = (life_of(&db, "db-1").await, db.pod("db-1").await);
        let session = Process::titled(&pod, "postgres postgres [local]").unwrap();
        session.pause(&sandbox);
        let pid = session.status("NSpid").split_whitespace().last().unwrap().to_owned();
        let successors = format!(
            "SELECT count(*) FROM pg_stat_activity
             WHERE pid NOT IN (pg_backend_pid(), {pid}) AND query LIKE '%WALWrite,WALSync%'"
        );
        db.answers("db-1", &successors, "1").await;
        db.edit(json!({"parameters": {"work_mem": "7MB"}})).await;
        db.settled().await;
        db.answers("db-1", "SHOW work_mem", "7MB").await;
        assert_eq!(life_of(&db, "db-1").await, life);
    }

    #[tokio::test]
    async fn holdfasts_database_roles_and_slot_come_back_with_no_failover() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"pooler": {"instances": 1}})).await;
        db.settled().await;
        let (judge, epoch) = (db.judge().await, db.epoch().await);
        let pooled =
            db.login().await.through("db-pooler").at(&db.service_address("db-pooler").await);

        let end_agent = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres' AND pid <> pg_backend_pid()";
        let mishaps: [&[&str]; _] = [
            &["DROP DATABASE postgres WITH (FORCE)"],
            &[
                "ALTER DATABASE postgres ALLOW_CONNECTIONS false",
                end_agent,
                "ALTER DATABASE template1 ALLOW_CONNECTIONS false",
            ],
            &["DROP DATABASE postgres WITH (FORCE)"],
            &["ALTER ROLE postgres NOLOGIN", end_agent],
            &["ALTER ROLE postgres NOLOGIN; ALTER ROLE holdfast NOLOGIN NOSUPERUSER"],
            &["ALTER ROLE holdfast RENAME TO other"],
            &["DROP ROLE holdfast"],
            &[
                "ALTER ROLE holdfast_pooler NOLOGIN",
                "REVOKE CONNECT ON DATABASE postgres FROM PUBLIC",
                end_agent,
            ],
        ];
        for statements in mishaps {
            run_in(&db, "db-1", "app", statements).await;
            db.answers("db-1", IN_ORDER, "2").await;
            let home = ["exec", "db-1", "--", "psql", "-c", "SELECT 1", "postgres"];
            eventually("the database postgres", async || sandbox.kubectl(&home).await).await;
            eventually("a login through the pooler", async || pooled.query("SELECT 1").await).await;
            judge.writes_flow().await;
        }

        // This holds the database's lock for five seconds, while it waits for the agent to leave.
        let rename =
            ["exec", "db-1", "--", "psql", "-c", "ALTER DATABASE postgres RENAME TO other", "app"];
        holdfast_tests::assert_fails(
            sandbox.kubectl(&rename).await,
            "being accessed by other users",
        );

        let blocks = db.block_store(&["db-1"]).await;
        db.sql_in(
            "db-1",
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active",
        )
        .await
        .unwrap();
        db.answers("db-1", "SELECT count(*) FROM pg_replication_slots", "3").await;
        for block in blocks {
            block.lift().await;
        }
        db.settled().await;
        assert_eq!(db.epoch().await, epoch);

        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        db.settled().await;
        judge.assert_nothing_lost().await;
    }
}
