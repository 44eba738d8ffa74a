//! Changes of spec, and taking them back.

use holdfast_api::database::Kind;
use holdfast_tests::{Database, Sandbox};
use serde_json::{Value, json};
use xtask::lab::images::OTHER_POSTGRES_BUILD;

on_each_engine! {
    core: [],
    core_for_postgres: [
        scaling_changes_the_voters_and_moves_the_primary_out_of_the_way,
        a_minor_upgrade_rolls_the_replicas_and_then_switches_over,
    ],
}

const PODS: [&str; 3] = ["db-1", "db-2", "db-3"];

pub async fn everywhere(db: &Database<'_>, statement: &str) -> Vec<String> {
    futures::future::try_join_all(PODS.map(|pod| db.sql_in(pod, statement))).await.unwrap()
}

/// Waits for a change to be done, and checks meanwhile that two pods always run.
pub async fn roll(db: &Database<'_>, change: Value) {
    db.edit(change).await;
    let watch = async {
        loop {
            let pods = futures::future::try_join_all(PODS.map(|pod| db.sandbox.find("Pod", pod)))
                .await
                .unwrap();
            let runs = |pod: &&Value| {
                pod["status"]["phase"] == "Running"
                    && pod["metadata"]["deletionTimestamp"].is_null()
            };
            assert!(
                pods.iter().flatten().filter(runs).count() >= 2,
                "two instances are down at once"
            );
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    };
    tokio::select! { () = db.settled() => {}, () = watch => {} }
}

#[tokio::test]
async fn parameters_reload_where_they_can() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    let started = everywhere(&db, "SELECT pg_postmaster_start_time()").await;

    for (value, shown) in [(json!("9MB"), "9MB"), (Value::Null, "4MB")] {
        roll(&db, json!({"parameters": {"work_mem": value}})).await;
        assert_eq!(everywhere(&db, "SHOW work_mem").await, [shown; 3]);
    }
    assert_eq!(everywhere(&db, "SELECT pg_postmaster_start_time()").await, started);
    let altered = db.sql_in("db-1", "ALTER SYSTEM SET synchronous_standby_names = ''").await;
    assert!(altered.unwrap_err().to_string().contains("ALTER SYSTEM is not allowed"));
    judge.assert_nothing_lost().await;
}

async fn a_minor_upgrade_rolls_the_replicas_and_then_switches_over(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    let old = db.status().await["image"].clone();
    roll(
        &db,
        json!({"version": db.by_engine(OTHER_POSTGRES_BUILD, "8.4.2"), "resources": {"limits": {"memory": "512Mi"}}}),
    )
    .await;

    let new = db.status().await["image"].clone();
    assert_ne!(new, old);
    assert_eq!(db.pod("db-1").await["spec"]["containers"][0]["image"], new);
    let (query, size) = db.by_engine(
        ("SHOW shared_buffers", "128MB"),
        ("SELECT @@innodb_buffer_pool_size >> 20", "128"),
    );
    assert_eq!(everywhere(&db, query).await, [size; 3]);
    assert_eq!(db.epoch().await, 2);
    judge.assert_nothing_lost().await;
}

async fn scaling_changes_the_voters_and_moves_the_primary_out_of_the_way(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;
    let judge = db.judge().await;
    db.edit(json!({"instances": 3})).await;
    db.settled().await;
    assert_eq!(db.status().await["durability"], "Strict");
    sandbox.holdfast(&["switchover", "db", "--to=db-3"]).await.unwrap();

    // Down and up again in one moment, and then down for good.
    for instances in [2, 3] {
        db.edit(json!({"instances": instances})).await;
    }
    db.settled().await;
    db.edit(json!({"instances": 1})).await;
    db.settled().await;
    assert_eq!(db.primary().await, "db-1");
    assert_eq!(
        sandbox.kubectl(&["get", "pvc", "-o", "name"]).await.unwrap(),
        "persistentvolumeclaim/db-1\n"
    );
    let left = db.by_engine(
        "SELECT count(*) FROM pg_replication_slots",
        "SELECT count(*) FROM mysql.user WHERE user RLIKE '^hf[.][0-9a-f]'",
    );
    db.answers("db-1", left, "0").await;
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            strict_waits_for_a_replica_and_available_goes_on,
        ],
    }

    async fn strict_waits_for_a_replica_and_available_goes_on(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db =
            sandbox.settled_database("db", json!({"instances": 2, "durability": "Strict"})).await;
        let judge = db.judge().await;
        db.agent("db-2").await.pause(&sandbox);
        db.block_log("db-1", "db-2").await;
        db.wait_for("Ready", "NoPrimary", "writes wait for a replica").await;
        let waiting = std::time::Instant::now();
        db.wait_for("Durable", "TooFewReplicas", "db-2").await;
        assert_eq!(judge.acknowledged_since(waiting), 0);

        db.edit(json!({"durability": "Available"})).await;
        judge.assert_nothing_lost().await;
        db.wait_for("Durable", "OneCopy", "").await;
    }

    /// The lab's images have one C library, so the data is made to name another.
    #[tokio::test]
    async fn a_pod_that_sorts_differently_stops_a_rollout_and_a_clone_until_that_is_allowed() {
        let sandbox = Sandbox::shared().await;
        let user = json!({"name": "copier", "attributes": ["REPLICATION"]});
        let spec = json!({"instances": 2, "users": [user], "pgHba": [{"users": ["copier"], "replication": true}]});
        let db = sandbox.settled_database("db", spec).await;
        db.sql_in("db-1", "UPDATE pg_database SET datcollversion = '2.17' WHERE datname = 'app'")
            .await
            .unwrap();
        let source = json!({"host": "db-rw", "secret": "db-user-copier"});
        let clone = sandbox.start_database("clone", json!({"instances": 1, "clone": source})).await;
        let primary = db.pod("db-1").await["metadata"]["uid"].take();
        db.edit(json!({"podTemplate": {"metadata": {"labels": {"a": "b"}}}})).await;
        db.wait_for(
            "Progressing",
            "CollationChanged",
            "image of db-2 may sort text in another order than the indexes of app",
        )
        .await;
        assert_eq!(db.pod("db-1").await["metadata"]["uid"], primary);
        holdfast_tests::eventually("the clone's refusal", async || {
            let status = clone.status().await.to_string();
            anyhow::ensure!(status.contains("in collation version 2.17"), status);
            Ok(())
        })
        .await;

        for allowed in [&clone, &db] {
            allowed.edit(json!({"allowCollationChange": true})).await;
            allowed.settled().await;
            assert!(allowed.status().await["notes"].to_string().contains("REINDEX"));
        }
        db.sql("ALTER DATABASE app REFRESH COLLATION VERSION").await;
        db.edit(json!({"allowCollationChange": false})).await;
        db.settled().await;
        assert!(db.status().await["notes"].is_null());
    }

    #[tokio::test]
    async fn a_single_instance_restarts_in_place() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let (judge, uid) = (db.judge().await, db.pod("db-1").await["metadata"]["uid"].clone());
        db.edit(json!({"parameters": {"shared_buffers": "40MB"}})).await;
        db.settled().await;
        assert_eq!(db.sql("SHOW shared_buffers").await, ["40MB"]);
        assert_eq!(db.pod("db-1").await["metadata"]["uid"], uid);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_bad_change_stops_at_one_replica_and_can_be_taken_back() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        let untouched = async || {
            [db.pod("db-1").await, db.pod("db-2").await].map(|pod| pod["metadata"]["uid"].clone())
        };
        let before = untouched().await;

        for (field, bad, condition, reason, text) in [
            (
                "parameters",
                json!({"work_mem": "lots"}),
                "Progressing",
                "ParametersRefused",
                "\"work_mem\"",
            ),
            (
                "parameters",
                json!({"shared_preload_libraries": "absent"}),
                "Progressing",
                "ParametersRefused",
                "\"absent\"",
            ),
            (
                "parameters",
                json!({"session_preload_libraries": "missing"}),
                "Progressing",
                "ParametersRefused",
                "\"missing\"",
            ),
            ("image", json!("localhost/absent:1"), "Healthy", "Degraded", "localhost/absent"),
            (
                "resources",
                json!({"requests": {"cpu": 1000}}),
                "Healthy",
                "Degraded",
                "Unschedulable",
            ),
        ] {
            db.edit(json!({field: bad})).await;
            db.wait_for(condition, reason, text).await;
            judge.writes_flow().await;
            roll(&db, json!({field: null})).await;
        }
        assert_eq!(untouched().await, before);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_parameter_that_cannot_be_reloaded_rolls_the_instances() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;

        // A replica may not have fewer than its primary, so going up and going down need opposite orders.
        for (value, shown) in [(json!(150), "150"), (Value::Null, "100")] {
            roll(&db, json!({"parameters": {"max_connections": value}})).await;
            assert_eq!(everywhere(&db, "SHOW max_connections").await, [shown; 3]);
        }
        judge.assert_nothing_lost().await;
        assert_eq!(
            db.epoch().await,
            2,
            "one switchover going up, and a restart in place going down"
        );
    }
}
