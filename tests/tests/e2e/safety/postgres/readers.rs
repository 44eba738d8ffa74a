//! What clients do on a replica costs at most their own session.

mod long_tail {
    use holdfast_tests::{Sandbox, assert_fails};
    use serde_json::json;

    use super::super::life_of;

    #[tokio::test]
    async fn readers_are_ended_before_they_fill_a_replica() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 2, "storage": {"size": "600Mi"}, "parameters": {"max_standby_streaming_delay": -1}});
        let db = sandbox.settled_database("db", fields).await;
        db.sql("CREATE TABLE t (n int); CREATE TABLE other (n int)").await;
        db.answers("db-2", "SELECT pg_last_wal_receive_lsn() = pg_last_wal_replay_lsn()", "t")
            .await;
        let (login, life) =
            (db.login().await.at(&db.address_of("db-2").await), life_of(&db, "db-2").await);
        let write_more_than_fits = async || {
            for _ in 0..10 {
                db.churn("db-1", 4).await;
                db.sql("INSERT INTO other VALUES (1)").await;
                // The agent looks once a second.
                let limit = "SELECT pg_last_wal_receive_lsn() - pg_last_wal_replay_lsn() < 200e6";
                db.answers("db-2", limit, "t").await;
                db.sql_in("db-2", "CHECKPOINT").await.unwrap();
            }
        };

        let (reader, idler) = (login.connect().await.unwrap(), login.connect().await.unwrap());
        reader.query("BEGIN; SELECT FROM t").await.unwrap();
        db.sql("ALTER TABLE t ADD added int").await;
        write_more_than_fits().await;
        assert!(reader.query("SELECT 1").await.is_err());
        idler.query("SELECT added FROM t").await.unwrap();
        db.answers("db-2", "SHOW max_standby_streaming_delay", "-1").await;

        assert_fails(idler.query("SELECT pg_wal_replay_pause()").await, "permission denied");
        db.sql_in("db-2", "SELECT pg_wal_replay_pause()").await.unwrap();
        write_more_than_fits().await;

        // The cursor keeps its temporary files for as long as its session lasts.
        let spill = "DECLARE c CURSOR WITH HOLD FOR SELECT repeat('x', 1000) || n FROM generate_series(1, 150000) n";
        idler.query(spill).await.unwrap();
        db.fill_disk("db-2", 85).await;
        db.answers("db-2", "SELECT count(*) FROM pg_ls_tmpdir()", "0").await;
        assert!(idler.query("SELECT 1").await.is_err());
        assert_eq!(life_of(&db, "db-2").await, life);
    }
}
