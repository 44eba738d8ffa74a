//! What a clone cannot back up, and what the binary log's replay must take.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::{Sandbox, assert_fails, blocking, eventually};
use serde_json::json;
use xtask::cmd;
use xtask::shell::Run;

use super::sandbox;

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn transactions_that_depend_on_each_other_replay_in_order_across_servers() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 2})).await;
        db.sql("CREATE TABLE t (n int PRIMARY KEY, v int); INSERT INTO t VALUES (0, 0)").await;
        let step = |n| {
            format!(
                "INSERT INTO t VALUES ({n}, 1); UPDATE t SET v = (v * 31 + {n}) % 9973; DELETE FROM t WHERE n = {n};"
            )
        };
        for steps in [300, 100] {
            db.sql(&(1..=steps).map(step).collect::<String>()).await;
            // The next primary's file then numbers its transactions from far below this one's.
            db.sql_in(&db.roles().await.1[0], "FLUSH BINARY LOGS").await.unwrap();
            sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        }
        db.archived().await;
        assert_eq!(
            db.copy("copy", &[]).await.unwrap().sql("TABLE t").await,
            db.sql("TABLE t").await
        );
    }

    #[tokio::test]
    async fn a_table_that_a_clone_leaves_empty_a_full_volume_and_a_rotten_page_are_named() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let parameters = json!({"disabled_storage_engines": "", "lower_case_table_names": 1});
        let db =
            sandbox.settled_database("db", json!({"instances": 1, "parameters": parameters})).await;
        let shell = async |script: &str| {
            sandbox.kubectl(&["exec", "db-1", "--", "sh", "-ec", script]).await.unwrap()
        };
        db.sql("CREATE TABLE old (n int) ENGINE = MyISAM").await;
        assert_fails(db.back_up("myisam", &[]).await, "app.old (MyISAM)");
        db.sql("ALTER TABLE old ENGINE = InnoDB").await;

        let filler = db.agent("db-1").await.path("/data/filler");
        let free =
            shell("df -Pm /data").await.split_whitespace().nth(10).unwrap().parse::<u32>().unwrap();
        cmd!("fallocate", "--length", format!("{}MiB", free - 100), filler).run().unwrap();
        assert_fails(db.back_up("full", &[]).await, "raise spec.storage.size");
        shell("rm /data/filler").await;

        db.fill().await;
        assert_eq!(db.back_up("good", &["--verify"]).await.unwrap()["drill"]["phase"], "Completed");
        db.sql_in("db-1", "FLUSH TABLES t FOR EXPORT").await.unwrap();
        shell("printf rot | dd of=/data/mysql/app/t.ibd bs=1 seek=200000 conv=notrunc").await;
        assert_fails(db.back_up("rotten", &["--verify"]).await, "the page 12 of app/t.ibd");
    }

    #[tokio::test]
    async fn transactions_of_a_quarter_of_the_memory_restore_at_the_first_try() {
        let sandbox = Sandbox::alone().await.of(Kind::MySQL);
        sandbox.bucket(json!({})).await;
        let spec = json!({"instances": 1, "storage": {"size": "6Gi"}, "resources": {"limits": {"memory": "1Gi"}}});
        let db = sandbox.archived_database("db", spec.clone()).await;
        db.sql("CREATE TABLE t (n serial, filler text)").await;
        let rows = "SET cte_max_recursion_depth = 250000; INSERT INTO t (filler) \
                    WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 250000) \
                    SELECT repeat(md5(n), 32) FROM s";
        for _ in 0..3 {
            db.sql(rows).await;
        }
        db.archived().await;

        let mut spec = spec;
        spec["restore"] = json!({"repository": "main", "source": "db"});
        let copy = sandbox.start_database("copy", spec).await;
        eventually("the replay to be partly done", async || {
            let status = copy.status().await.to_string();
            let is_shown = |percent| status.contains(&format!(r#""percent":{percent},"#));
            ensure!(
                status.contains("replaying the log") && [25, 50, 75].iter().any(is_shown),
                "{status}"
            );
            Ok(())
        })
        .await;
        copy.settled().await;
        assert_eq!(copy.sql("SELECT count(*) FROM t").await, ["750000"]);
        assert_eq!(copy.pod("copy-1").await["status"]["containerStatuses"][0]["restartCount"], 0);
    }

    #[tokio::test]
    async fn a_transaction_larger_than_a_chunk_is_restored_and_the_bucket_is_enough_for_a_plain_server()
     {
        let (sandbox, folder) = (sandbox().await, tempfile::TempDir::new().unwrap());
        sandbox.bucket(json!({})).await;
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "storage": {"size": "2Gi"}}))
            .await;
        db.sql("CREATE TABLE t (n int PRIMARY KEY, filler longblob); INSERT INTO t VALUES (0, '')")
            .await;
        let (small, data) = (db.position().await, folder.path().join("data").display().to_string());
        let rows: Vec<_> = (1..=70).map(|row| format!("({row}, repeat('x', 1 << 20))")).collect();
        db.sql(&format!("INSERT INTO t VALUES {}; INSERT INTO t VALUES (71, 'x')", rows.join(",")))
            .await;
        db.archived().await;
        const SIZE: &str = "SELECT concat(count(*), ' ', sum(length(filler))) FROM t";
        assert_eq!(db.copy("copy", &[]).await.unwrap().sql(SIZE).await, db.sql(SIZE).await);
        assert!(db.repo("verify", &[]).await.unwrap().contains("Backups: 1."));
        assert_fails(
            db.repo("extract", &[&data, "--gtid", &format!("{small}000")]).await,
            "does not hold that transaction",
        );

        db.repo("extract", &[&data, "--gtid", &small]).await.unwrap();
        let script = r#"tar cC "$1" . | kubectl -n "$2" exec -i db-1 -- sh -c 'mkdir /data/plain && tar xC /data/plain'"#;
        let mut copy = cmd!("sh", "-c", script, "sh", data, sandbox.namespace);
        blocking(move || copy.run()).await.unwrap();
        let shell = async |script: &str| {
            sandbox.kubectl(&["exec", "db-1", "--", "sh", "-ec", script]).await
        };
        let start = "mysqld --datadir=/data/plain --gtid-mode=ON --enforce-gtid-consistency --relay-log=relay --skip-replica-start \
                     --skip-networking --mysqlx=OFF --socket=/tmp/s --secure-file-priv=NULL >/tmp/log 2>&1 &";
        shell(start).await.unwrap();
        let client = "mysql --user=holdfast --socket=/tmp/s -NB";
        eventually("the server", async || shell(&format!("{client} -e 'DO 1'")).await).await;
        assert_eq!(
            shell(&format!("{client} </data/plain/replay.sql; {client} -e 'SELECT n FROM app.t'"))
                .await
                .unwrap(),
            "0\n"
        );
    }
}
