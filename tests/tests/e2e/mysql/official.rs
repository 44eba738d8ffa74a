//! What users are used to from the official image.

mod long_tail {
    use anyhow::ensure;
    use holdfast_tests::eventually;
    use serde_json::json;

    use super::super::sandbox;

    #[tokio::test]
    async fn xa_recover_and_mysqldump_work_for_the_application() {
        let sandbox = sandbox().await;
        let grant =
            json!({"database": "*", "privileges": ["FLUSH_TABLES", "PROCESS", "XA_RECOVER_ADMIN"]});
        let spec = json!({"instances": 2, "users": [{"name": "app", "grants": [grant]}]});
        let db = sandbox.settled_database("db", spec).await;
        db.sql("XA RECOVER; CREATE TABLE t (n int); INSERT INTO t VALUES (1)").await;

        let dump = "mysqldump --defaults-file=/holdfast-run/app.cnf --user=app --single-transaction app 2>&1";
        let dump = sandbox.kubectl(&["exec", "db-1", "--", "sh", "-c", dump]).await.unwrap();
        assert!(dump.contains("INSERT INTO `t` VALUES (1)") && !dump.contains("denied"), "{dump}");
    }

    #[tokio::test]
    async fn sort_files_and_the_slow_log_stay_on_the_volume_and_settings_follow_the_real_limit() {
        let sandbox = sandbox().await;
        let limits = json!({"limits": [{"type": "Container", "default": {"memory": "1Gi"}}]});
        sandbox.apply(json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": limits})).await;
        let parameters = json!({"slow_query_log": true, "long_query_time": 0});
        let db =
            sandbox.settled_database("db", json!({"instances": 1, "parameters": parameters})).await;
        let settings = "SELECT concat(@@tmpdir, ' ', @@innodb_buffer_pool_size >> 20)";
        assert_eq!(db.sql(settings).await, ["/data/tmp 384"]);

        let file = db.agent("db-1").await.path(&db.sql("SELECT @@slow_query_log_file").await[0]);
        db.sql(&format!("DO '{}'", "x".repeat(1 << 20))).await;
        assert!(!file.with_added_extension("1").exists());
        for _ in 0..16 {
            db.sql(&format!("DO '{}'", "x".repeat(1 << 20))).await;
        }
        eventually("a new file", async || {
            ensure!(file.with_added_extension("1").exists() && file.metadata()?.len() < 8 << 20);
            Ok(())
        })
        .await;
    }

    #[tokio::test]
    async fn a_tagged_gtid_is_archived_across_a_switchover_and_can_end_a_restore() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 2})).await;
        db.sql("CREATE TABLE t (n int)").await;
        let tagged = |row| {
            format!(
                "SET gtid_next = 'AUTOMATIC:batch'; INSERT INTO t VALUES ({row}); SELECT @@server_uuid"
            )
        };
        db.sql_in("db-1", &tagged(1)).await.unwrap();
        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        db.back_up("later", &[]).await.unwrap();
        let server = db.sql_in("db-2", &tagged(2)).await.unwrap();
        db.sql_in("db-2", &tagged(3)).await.unwrap();
        db.archived().await;
        let copy = db.copy("copy", &["--gtid", &format!("{server}:batch:1")]).await.unwrap();
        assert_eq!(copy.sql("SELECT n FROM t ORDER BY n").await, ["1", "2"]);
    }
}
