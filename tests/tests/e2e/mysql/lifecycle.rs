//! Creating and changing a MySQL.

use anyhow::ensure;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};

use holdfast_tests::assert_fails;

use super::sandbox;
use crate::admission::assert_refused;
use crate::rollout::{everywhere, roll};

#[tokio::test]
async fn a_wrong_spec_is_refused_with_the_field_and_the_mend() {
    let sandbox = sandbox().await;
    let grant = |grant: Value| json!({"users": [{"name": "u", "grants": [grant]}]});
    for (fields, expected) in [
        (json!({"version": "8.0.39"}), ["spec.version", "8.4 and later"]),
        (json!({"storage": {"size": "500Mi"}}), ["spec.storage.size", "at least 1G"]),
        (json!({"instances": 1, "durability": "Strict"}), ["spec.durability", "2 or more"]),
        (
            json!({"parameters": {"rpl_semi_sync_source_timeout": 1}}),
            ["spec.parameters.rpl_semi_sync_source_timeout", "spec.durability"],
        ),
        (
            json!({"parameters": {"Loose-Sync-Binlog": 0}}),
            ["spec.parameters.Loose-Sync-Binlog", "could lose"],
        ),
        (
            json!({"parameters": {"skip_log_bin": true}}),
            ["spec.parameters.skip_log_bin", "remove it"],
        ),
        (json!({"users": [{"name": "root"}]}), ["spec.users[0].name", "rootPasswordSecret"]),
        (json!({"users": [{"name": "a'b"}]}), ["spec.users[0].name", "lower-case"]),
        (json!({"users": [{"name": "a"}, {"name": "a"}]}), ["spec.users[1]", "Duplicate"]),
        (json!({"databases": [{"name": "MySQL"}]}), ["spec.databases[0].name", "the server's own"]),
        (grant(json!({"database": "*", "privileges": ["SUPER"]})), ["privileges[0]", "\"SELECT\""]),
        (
            grant(json!({"database": "*", "table": "t", "privileges": ["ALL"]})),
            ["grants[0]", "remove table"],
        ),
    ] {
        assert_refused(&sandbox, Sandbox::mysql_manifest("db", fields), &expected).await;
    }
    let of = |version: &str| {
        Sandbox::mysql_manifest("db", json!({"version": version, "restore": {"backup": "b"}}))
    };
    for version in ["8.4", "8.4.2"] {
        sandbox.apply(of(version)).await;
    }
    assert_refused(&sandbox, of("9"), &["spec.version", "method Logical"]).await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn nine_instances_start_and_a_commit_is_on_five() {
        let sandbox = Sandbox::alone().await.of(holdfast_api::database::Kind::MySQL);
        let db = sandbox.settled_database("db", json!({"instances": 9})).await;
        db.wait_for("Durable", "Replicated", "5 volumes").await;
        assert_eq!(db.sql("SELECT @@rpl_semi_sync_source_wait_for_replica_count").await, ["4"]);
        db.judge().await.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn version_9_serves_an_application_hands_over_and_passes_a_drill() {
        let sandbox = sandbox().await;
        sandbox.bucket(json!({})).await;
        let note = "SET @note = 'it''s $HOME é # \"x\"'";
        let spec = json!({
            "version": 9,
            "instances": 2,
            "resources": {"limits": {"memory": "1Gi"}},
            "parameters": {"max-connections": 60, "event_scheduler": false, "long_query_time": 1.5, "init_connect": note},
        });
        let db = sandbox.archived_database("db", spec).await;
        let shown = [
            "left(@@version, 2)",
            "@@innodb_buffer_pool_size >> 20",
            "@@max_connections",
            "@@event_scheduler",
            "@@init_connect",
        ];
        assert_eq!(
            db.sql(&shown.map(|value| format!("SELECT {value}")).join(";")).await,
            ["9.", "384", "60", "OFF", note]
        );

        let (login, mut wrong) = (db.login().await, db.login().await);
        wrong.config.password("wrong");
        assert_fails(wrong.query("DO 1").await, "Access denied");
        assert_fails(login.without_tls().query("DO 1").await, "insecure transport");
        assert_fails(
            login.query("CREATE TABLE m (n int) ENGINE = MyISAM").await,
            "MyISAM is disabled",
        );

        db.sql("CREATE TABLE t AS SELECT 42 AS n").await;
        let reader = login.at(&db.service_address("db-ro").await);
        eventually("a replica to show the row", async || {
            ensure!(
                reader.query("SELECT @@super_read_only; SELECT n FROM t").await? == ["1", "42"]
            );
            Ok(())
        })
        .await;
        let connect =
            ["connect", "db", "--instance=db-2", "--", "-NBe", "SELECT current_user(), n FROM t"];
        assert_eq!(sandbox.holdfast(&connect).await.unwrap(), "app@%\t42\n");

        let judge = db.judge().await;
        let backup = db.back_up("b", &["--verify"]).await.unwrap();
        assert_eq!([&backup["instance"], &backup["drill"]["phase"]], ["db-2", "Completed"]);
        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn parameters_are_set_where_they_can_be_rolled_where_not_and_a_bad_one_stops_at_one_replica()
     {
        let sandbox = sandbox().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        let servers = async || [db.server("db-1").await, db.server("db-2").await];
        let before = servers().await;

        for (value, shown) in [(json!("1M"), "1048576"), (Value::Null, "262144")] {
            roll(&db, json!({"parameters": {"sort_buffer_size": value}})).await;
            assert_eq!(everywhere(&db, "SELECT @@global.sort_buffer_size").await, [shown; 3]);
        }
        // The server sees the fault in the first two as it reads them, and in the last only as it starts.
        for (name, value, text) in [
            ("no_such", "1", "no_such"),
            ("sql_mode", "lax", "lax"),
            ("default_time_zone", "Atlantis", "Atlantis"),
        ] {
            db.edit(json!({"parameters": {name: value}})).await;
            db.wait_for("Progressing", "ParametersRefused", text).await;
            judge.writes_flow().await;
            roll(&db, json!({"parameters": null})).await;
        }
        assert_eq!(servers().await, before);

        roll(&db, json!({"parameters": {"back_log": 77}})).await;
        assert_eq!(everywhere(&db, "SELECT @@back_log").await, ["77"; 3]);
        assert_eq!(db.epoch().await, 2);
        judge.assert_nothing_lost().await;
    }
}
