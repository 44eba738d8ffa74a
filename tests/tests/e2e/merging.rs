//! Merging the archived log. It takes over three minutes of commits until a log is merged.

mod long_tail {
    use anyhow::ensure;
    use holdfast_api::database::Kind;
    use holdfast_tests::{Database, Judge, Sandbox, Subject, eventually};
    use serde_json::json;

    on_each_engine! {
        core: [a_time_a_position_and_the_end_are_restored_from_merged_chunks],
    }

    /// Lets the judge write until the log so far has gone into a merged one, and then stops it.
    async fn merged(db: &Database<'_>, judge: &mut Judge<impl Subject>) {
        db.archived().await;
        let chunks = async || anyhow::Ok(db.archive().await?.lineage.chunks);
        // Those before it may be large, as when a backup has ended a segment.
        let written = chunks().await.unwrap().into_iter().filter(|chunk| chunk.has_content());
        let last = written.max().unwrap();
        eventually("a minute and a half of chunks", async || {
            ensure!(chunks().await?.len() > 50);
            Ok(())
        })
        .await;
        eventually("that chunk to go", async || {
            let now = chunks().await?;
            ensure!(!now.contains(&last) && now.len() < 50, "{now:?}");
            Ok(())
        })
        .await;
        judge.stop();
        db.archived().await;
        db.repo("verify", &[]).await.unwrap();
    }

    async fn a_time_a_position_and_the_end_are_restored_from_merged_chunks(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        let mut judge = db.judge().await;
        db.sql("CREATE TABLE t (n int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
        db.archived().await;
        db.sql("INSERT INTO t VALUES (2)").await;
        let position = db.position().await;
        db.sql("INSERT INTO t VALUES (3)").await;
        let time = db.now().await;
        db.sql("INSERT INTO t VALUES (4)").await;
        merged(&db, &mut judge).await;

        for (name, option, last) in [("position", position, "2"), ("time", time, "3")] {
            let copy = db.copy(name, &[&format!("--{name}={option}")]).await.unwrap();
            assert_eq!(copy.sql("SELECT max(n) FROM t").await, [last]);
        }
        let copy = db.copy("end", &[]).await.unwrap();
        assert_eq!(judge.verdict_at(&copy.fixed_login().await).await.lost, [0; 0]);
    }

    #[tokio::test]
    async fn a_revision_and_the_end_of_an_etcd_are_restored_from_merged_chunks() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({"instances": 1})).await;
        let (kv, mut judge) = (db.kv().await, db.kv_judge().await);
        db.archived().await;
        let revision = kv.put("moment", "1").await.to_string();
        kv.put("moment", "2").await;
        merged(&db, &mut judge).await;

        let copy = db.copy("revision", &["--revision", &revision]).await.unwrap();
        assert_eq!(copy.kv().await.show("moment").await, "moment=1");
        let copy = db.copy("end", &[]).await.unwrap();
        assert_eq!(judge.verdict_at(&copy.kv().await).await.lost, [0; 0]);
    }
}
