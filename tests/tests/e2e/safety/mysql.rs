//! What only MySQL can show.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_api::protocol::hazard::HazardKind;
use holdfast_api::protocol::record::{Member, Ordinal};
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Login, Sandbox, Session, assert_fails, eventually};
use serde_json::json;

async fn sandbox() -> Sandbox {
    Sandbox::shared().await.of(Kind::MySQL)
}

async fn session_in(db: &Database<'_>, pod: &str) -> Session {
    db.login().await.at(&db.address_of(pod).await).connect().await.unwrap()
}

/// An instance that is cloned afresh becomes another member.
async fn members(db: &Database<'_>) -> Vec<Option<Member>> {
    db.record_map().await.unwrap().reports.values().map(|report| report.member).collect()
}

async fn shows(db: &Database<'_>, pod: &str, query: &str, expected: &str) {
    eventually(&format!("{expected:?} from {query} in {pod}"), async || {
        let found = db.sql_in(pod, query).await?;
        ensure!(found == expected, "{found}");
        Ok(())
    })
    .await;
}

async fn hazard(db: &Database<'_>, ordinal: Ordinal, kind: HazardKind, words: &str) {
    eventually(words, async || {
        let hazards = &db.record_map().await?.reports[&ordinal].hazards;
        let is_it = hazards.iter().any(|one| one.kind == kind && one.message.contains(words));
        ensure!(is_it, "{hazards:?}");
        Ok(())
    })
    .await;
}

async fn switch_over(db: &Database<'_>, to: &str) {
    db.sandbox.holdfast(&["switchover", "db", "--to", to]).await.unwrap();
    db.settled().await;
}

mod long_tail {
    use super::*;

    async fn readers_that_hold_up_a_replica_are_ended(performance_schema: bool) {
        let sandbox = sandbox().await;
        let spec =
            json!({"instances": 2, "parameters": {"performance_schema": performance_schema}});
        let db = sandbox.settled_database("db", spec).await;
        db.sql("CREATE TABLE t (n int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)").await;
        shows(&db, "db-2", "SELECT v FROM t", "1").await;

        // The first meets the limit on room, and the second the one on time.
        let cases = [
            ("BEGIN; TABLE t", "ALTER TABLE t ADD w int; UPDATE t SET v = 2", 12, "2"),
            ("BEGIN; SELECT * FROM t FOR SHARE", "UPDATE t SET v = 3", 0, "3"),
        ];
        let bystander = session_in(&db, "db-2").await;
        for (reads, writes, churn, expected) in cases {
            let reader = session_in(&db, "db-2").await;
            reader.query(reads).await.unwrap();
            db.sql(writes).await;
            db.churn("db-1", churn).await;
            shows(&db, "db-2", "SELECT v FROM t", expected).await;
            assert!(reader.query("DO 1").await.is_err());
            bystander.query("DO 1").await.unwrap();
        }

        // Only the performance schema tells who holds this lock.
        let reader = session_in(&db, "db-2").await;
        reader.query("LOCK TABLES t READ").await.unwrap();
        db.sql("UPDATE t SET v = 4").await;
        db.churn("db-1", 12).await;
        shows(&db, "db-2", "SELECT v FROM t", "4").await;
        assert_eq!(bystander.query("DO 1").await.is_ok(), performance_schema);

        let prepared = "XA START 'r'; TABLE t; XA END 'r'; XA PREPARE 'r'";
        session_in(&db, "db-2").await.query(prepared).await.unwrap();
        db.sql("ALTER TABLE t DROP w; UPDATE t SET v = 5").await;
        shows(&db, "db-2", "SELECT v FROM t", "5").await;
    }

    #[tokio::test]
    async fn readers_are_ended_with_the_performance_schema() {
        readers_that_hold_up_a_replica_are_ended(true).await;
    }

    #[tokio::test]
    async fn readers_are_ended_without_the_performance_schema() {
        readers_that_hold_up_a_replica_are_ended(false).await;
    }

    #[tokio::test]
    async fn a_replica_that_is_full_of_unapplied_log_starts_and_applies_it() {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let (before, primary) = (members(&db).await, db.primary().await);
        db.churn(&primary, 4).await;
        shows(&db, "db-2", "SELECT count(*) FROM churn", "1").await;

        // Without the performance schema, the agent cannot tell this session from its own.
        let lock = db.sql_in("db-2", "LOCK TABLES churn READ; DO sleep(600)");
        let fill = async {
            let sleeping =
                "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'";
            shows(&db, "db-2", sleeping, "1").await;
            db.churn(&primary, 12).await;
            db.sql("CREATE TABLE last (n int)").await;
            hazard(&db, 2, HazardKind::Notice, "not yet applied").await;
            db.fill_disk("db-2", 90).await;
            let receivers = "SELECT count(*) FROM information_schema.processlist WHERE state LIKE 'Waiting for source%'";
            shows(&db, "db-2", receivers, "0").await;
            let (agent, server) = (db.agent("db-2").await, db.server("db-2").await);
            agent.pause(&sandbox);
            server.signal(Signal::SIGKILL);
            server.ended().await;
            db.fill_disk("db-2", 100).await;
            agent.signal(Signal::SIGCONT);
        };
        assert_fails(tokio::join!(lock, fill).0, "Lost connection");
        shows(&db, "db-2", "SELECT count(*) FROM last", "0").await;
        db.settled().await;
        assert_eq!(members(&db).await, before);
    }

    #[tokio::test]
    async fn what_a_read_only_server_logs_costs_no_replica_no_failover_and_no_restore() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let grants = json!([{"database": "*", "privileges": ["FLUSH_TABLES"]}]);
        let spec = json!({"users": [{"name": "app", "grants": grants}]});
        let db = sandbox.archived_database("db", spec).await;
        let (judge, before) = (db.judge().await, members(&db).await);
        let strays = "REPAIR TABLE ledger; ANALYZE TABLE ledger UPDATE HISTOGRAM ON id; ANALYZE TABLE none; FLUSH TABLES; \
                      CREATE TEMPORARY TABLE IF NOT EXISTS x (n int); OPTIMIZE TABLE x";
        let readers = [session_in(&db, "db-2").await, session_in(&db, "db-3").await];
        let stray = async || {
            for reader in &readers {
                reader.query(strays).await.unwrap();
            }
        };
        shows(&db, "db-2", "SHOW TABLES", "ledger").await;
        shows(&db, "db-3", "SHOW TABLES", "ledger").await;
        let strays_meanwhile = async {
            loop {
                stray().await;
                judge.writes_flow().await;
            }
        };
        tokio::select! {
            backup = db.back_up("b", &["--verify"]) => assert_eq!(backup.unwrap()["instance"], "db-2"),
            () = strays_meanwhile => {}
        }

        // The successor must send the other replica, and the archive, the log around its strays.
        let readers = [session_in(&db, "db-2").await, session_in(&db, "db-3").await];
        let (behind, unarchived) =
            (db.block_log("db-1", "db-3").await, db.block_store(&["db-1"]).await);
        for reader in readers.iter().cycle().take(4) {
            judge.writes_flow().await;
            reader.query(strays).await.unwrap();
        }
        db.sql("CREATE TABLE last AS SELECT 1 AS n").await;
        let primary = db.agent("db-1").await;
        primary.pause(&sandbox);
        db.server("db-1").await.signal(Signal::SIGKILL);
        assert_eq!(db.successor_of("db-1").await, "db-2");
        judge.writes_flow().await;
        assert_eq!(members(&db).await, before);
        for block in unarchived.into_iter().chain([behind]) {
            block.lift().await;
        }
        primary.signal(Signal::SIGCONT);
        judge.assert_nothing_lost().await;
        db.archived().await;
        assert_eq!(db.copy("copy", &[]).await.unwrap().sql("TABLE last").await, ["1"]);
    }

    #[tokio::test]
    async fn what_a_clone_cannot_copy_is_named_and_no_replica_is_made_without_it() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let spec = json!({"instances": 1, "parameters": {"disabled_storage_engines": ""}});
        let db = sandbox.settled_database("db", spec).await;
        db.sql("CREATE TABLE old (n int) ENGINE = MyISAM; INSERT INTO old VALUES (1), (2), (3)")
            .await;
        hazard(&db, 1, HazardKind::UncopiedData, "app.old (MyISAM)").await;
        db.edit(json!({"instances": 2})).await;
        eventually("the clone to be refused", async || {
            let status = db.status().await.to_string();
            ensure!(status.contains("a clone leaves these tables empty"), "{status}");
            Ok(())
        })
        .await;
        assert!(db.sql_in("db-2", "TABLE old").await.is_err());

        db.sql("ALTER TABLE old ENGINE = InnoDB").await;
        let elsewhere = [
            "CREATE TABLESPACE s ADD DATAFILE '/data/s.ibd'",
            "CREATE UNDO TABLESPACE u ADD DATAFILE '/data/u.ibu'",
            "CREATE TABLE d (n int) DATA DIRECTORY = '/data'",
        ];
        for statement in elsewhere {
            assert_fails(db.sql_in("db-1", statement).await, "known directory");
        }
        let inside = "CREATE TABLESPACE s ADD DATAFILE 's.ibd'; ALTER TABLE old TABLESPACE s; \
                      CREATE UNDO TABLESPACE u ADD DATAFILE '/data/mysql/app/u.ibu'";
        db.sql_in("db-1", inside).await.unwrap();
        db.settled().await;
        switch_over(&db, "db-2").await;
        assert_eq!(db.sql("TABLE old").await, ["1", "2", "3"]);

        db.sql_in("db-2", "CREATE TABLESPACE fixed ADD DATAFILE '/data/mysql/fixed.ibd'")
            .await
            .unwrap();
        hazard(&db, 2, HazardKind::UncopiedData, "folder: /data/mysql/fixed.ibd.").await;
        assert_fails(db.back_up("fixed", &[]).await, "/data/mysql/fixed.ibd");
        db.sql_in("db-2", "DROP TABLESPACE fixed").await.unwrap();
        db.back_up("good", &["--verify"]).await.unwrap();
        eventually("the hazards to end", async || {
            ensure!(
                db.record_map().await?.reports.values().all(|report| report.hazards.is_empty())
            );
            Ok(())
        })
        .await;
    }

    #[tokio::test]
    async fn a_commit_that_is_cancelled_is_neither_confirmed_nor_visible_before_a_replica_has_it() {
        let sandbox = sandbox().await;
        let spec = json!({"instances": 2, "durability": "Strict", "failover": {"after": "5m"}});
        let db = sandbox.settled_database("db", spec).await;
        let login = db.login().await.at(&db.address_of("db-1").await);
        db.sql("CREATE TABLE t (n int PRIMARY KEY); XA START 'y'; INSERT INTO t VALUES (4); XA END 'y'; XA PREPARE 'y'").await;
        let (watcher, block) = (login.connect().await.unwrap(), db.block_log("db-1", "db-2").await);

        let waiting = async |count: usize| {
            let query = "SELECT id FROM information_schema.processlist WHERE command <> 'Sleep' AND id <> connection_id()";
            let listed = async || {
                let ids = watcher.query(query).await?;
                ensure!(ids.len() == count, "{ids:?}");
                Ok(ids)
            };
            eventually("the commits to wait", listed).await
        };
        let write = |statements: &'static str| {
            let login: Login = login.clone();
            tokio::spawn(async move { login.query(statements).await })
        };
        let mut writes = vec![write("INSERT INTO t VALUES (1)")];
        waiting(1).await;
        writes.extend([
            write("SET max_execution_time = 1; INSERT INTO t VALUES (2)"),
            write("XA START 'x'; INSERT INTO t VALUES (3); XA END 'x'; XA PREPARE 'x'"),
            write("XA COMMIT 'y'"),
        ]);
        let committing = "SELECT count(*) FROM information_schema.processlist WHERE user = 'app' \
                          AND (state LIKE '%handler commit' OR info LIKE 'XA PREPARE%' OR info LIKE 'XA COMMIT%')";
        shows(&db, "db-1", committing, "3").await;
        for kind in ["QUERY", "CONNECTION"] {
            for id in waiting(4).await {
                watcher.query(&format!("KILL {kind} {id}")).await.unwrap();
            }
            let retry = "SET innodb_lock_wait_timeout = 1; INSERT IGNORE INTO t VALUES (1)";
            assert_fails(watcher.query(retry).await, "Lock wait timeout");
            assert_eq!(watcher.query("TABLE t").await.unwrap(), [""; 0]);
        }
        for write in writes {
            assert!(write.await.unwrap().is_err());
        }
        db.sql_in("db-1", "SET GLOBAL offline_mode = ON; SET GLOBAL offline_mode = OFF")
            .await
            .unwrap();
        assert_eq!(login.query("TABLE t").await.unwrap(), [""; 0]);
        block.lift().await;
        shows(&db, "db-2", "SELECT group_concat(n ORDER BY n) FROM t", "1,2,4").await;
    }

    #[tokio::test]
    async fn what_holdfast_keeps_in_the_server_is_repaired_while_the_application_is_served() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        sandbox.secret("root", json!({"password": "r00t"})).await;
        let spec =
            json!({"instances": 2, "durability": "Strict", "rootPasswordSecret": {"name": "root"}});
        let db = sandbox.archived_database("db", spec).await;
        let (judge, before) = (db.judge().await, members(&db).await);
        let root =
            Login::from_secret(sandbox.get("Secret", "db-user-root").await.unwrap()).unwrap();

        assert_fails(root.query("DROP USER 'hf.learner.1'").await, "SYSTEM_USER");
        assert_fails(root.query("UNINSTALL PLUGIN clone").await, "can not be unloaded");
        root.query("DROP TABLE mysql.holdfast_epochs; DROP ROLE holdfast_root").await.unwrap();
        eventually("root's rights", async || root.query("CREATE USER IF NOT EXISTS visitor").await)
            .await;
        shows(&db, "db-2", "SELECT epoch FROM mysql.holdfast_epochs", "1").await;

        let own = "SELECT concat(count(DISTINCT user), ' ', sum(priv = 'CLONE_ADMIN')) FROM mysql.global_grants WHERE user LIKE 'holdfast%'";
        for damage in [
            "DROP USER 'hf.learner.1'; DROP ROLE holdfast_replica",
            "ALTER USER holdfast@localhost IDENTIFIED BY 'lost' ACCOUNT LOCK",
            "DROP USER holdfast@localhost",
        ] {
            db.sql_in("db-1", damage).await.unwrap();
            shows(&db, "db-1", own, "3 1").await;
            judge.writes_flow().await;
        }
        db.sql("CREATE TABLE last AS SELECT 1 AS n").await;
        shows(&db, "db-2", "TABLE last", "1").await;
        assert_eq!(db.epoch().await, 1);
        db.archived().await;
        let copy = db.copy("copy", &[]).await.unwrap();
        assert_eq!(copy.sql("TABLE last").await, ["1"]);

        // With no time for a repair, the successor finds the damage.
        let agent = db.agent("db-1").await;
        agent.pause(&sandbox);
        let damage = "ALTER TABLE mysql.holdfast_epochs ADD more int NOT NULL; DROP ROLE holdfast_replica; DROP USER holdfast@localhost";
        db.sql_in("db-1", damage).await.unwrap();
        assert_eq!(db.successor_of("db-1").await, "db-2");
        agent.signal(Signal::SIGCONT);
        db.settled().await;
        judge.assert_nothing_lost().await;
        assert_eq!(members(&db).await[1], before[1]);
    }

    #[tokio::test]
    async fn exactly_the_enabled_events_run_on_each_primary() {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let event = |name: &str, state: &str| {
            format!(
                "CREATE EVENT {name} ON SCHEDULE EVERY 1 SECOND {state} DO REPLACE INTO ticks VALUES (concat('{name} ', current_user(), ' ', @@hostname));"
            )
        };
        let table = "CREATE TABLE ticks (tick varchar(50) PRIMARY KEY);";
        db.sql(&[table.into(), event("a", "ENABLE"), event("b", "DISABLE")].concat()).await;
        let ticks = "SELECT group_concat(tick ORDER BY tick) FROM ticks";
        shows(&db, "db-1", ticks, "a app@% db-1").await;
        switch_over(&db, "db-2").await;
        shows(&db, "db-2", ticks, "a app@% db-1,a app@% db-2").await;
        assert_eq!(db.sql_in("db-1", "SELECT @@event_scheduler").await.unwrap(), "OFF");

        db.sql("ALTER EVENT a DISABLE; ALTER EVENT b ENABLE").await;
        shows(&db, "db-2", "SELECT name FROM mysql.holdfast_events WHERE enabled", "b").await;
        // The agent cannot note this one.
        let agent = db.agent("db-2").await;
        let session = session_in(&db, "db-2").await;
        agent.pause(&sandbox);
        session.query(&event("c", "ENABLE")).await.unwrap();
        let successor = db.successor_of("db-2").await;
        agent.signal(Signal::SIGCONT);
        let own = format!("{ticks} WHERE tick LIKE '% {successor}'");
        db.settled().await;
        db.sql_in(&successor, "DELETE FROM ticks").await.unwrap();
        shows(&db, &successor, &own, &format!("b app@% {successor}")).await;
        let ordinal = db.record_map().await.unwrap().record.unwrap().primary.ordinal;
        hazard(&db, ordinal, HazardKind::Notice, "primary: app.c.").await;
    }

    #[tokio::test]
    async fn time_zones_are_there_from_the_start_and_are_loaded_where_they_are_not() {
        let sandbox = sandbox().await;
        let spec = json!({"instances": 2, "parameters": {"default_time_zone": "Europe/Berlin"}});
        let db = sandbox.settled_database("db", spec).await;
        let summer = "SELECT convert_tz('2030-07-01 12:00', 'UTC', @@time_zone)";
        assert_eq!(db.sql(summer).await, ["2030-07-01 14:00:00"]);

        db.sql_in("db-1", "TRUNCATE mysql.time_zone_name").await.unwrap();
        let other = "SELECT convert_tz('1970-01-02 12:00', 'UTC', 'Asia/Kolkata')";
        shows(&db, "db-1", other, "1970-01-02 17:30:00").await;
        shows(&db, "db-2", other, "1970-01-02 17:30:00").await;
    }
}
