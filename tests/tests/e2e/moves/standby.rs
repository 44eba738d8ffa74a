//! Standbys of a server and of an archive, their promotion, and clones.

use anyhow::ensure;
use holdfast_tests::legacy::Legacy;
use holdfast_tests::{Database, Sandbox, assert_fails, eventually};
use serde_json::{Value, json};

use crate::admission::assert_refused;

/// Waits until the standby's `pod` has the table.
async fn arrives(db: &Database<'_>, pod: &str, table: &str) {
    let query = format!("SELECT count(*) FROM {table}");
    let arguments =
        ["connect", &db.name, "--superuser", "--instance", pod, "--", "-XAtc", &query, "app"];
    eventually(&format!("{table} to reach {pod}"), async || db.sandbox.holdfast(&arguments).await)
        .await;
}

async fn promoted(db: &Database<'_>) -> Value {
    db.edit(json!({"standby": null})).await;
    db.settled().await;
    db.status().await["origin"].take()
}

fn says(origin: &Value, text: &str) -> bool {
    origin["message"].as_str().is_some_and(|message| message.contains(text))
}

#[tokio::test]
async fn a_running_server_moves_in_with_every_write_and_its_replicas_are_not_copied_again() {
    let sandbox = Sandbox::shared().await;
    let legacy = Legacy::start(&sandbox, "17").await;
    let judge = holdfast_tests::Judge::start_gently(legacy.login().await).await;
    let db = sandbox.start_database("db", Legacy::standby()).await;
    db.following().await;
    db.wait_for("Ready", "Standby", "old-rw:5432").await;
    assert_eq!(
        legacy.sql("postgres", "SELECT slot_name FROM pg_replication_slots").await,
        "holdfast"
    );
    let members = async || {
        Vec::from_iter(db.record_map().await.unwrap().reports.values().map(|one| one.member))
    };
    let before = members().await;

    legacy.move_to(&db, &judge).await;
    judge.assert_nothing_lost().await;
    db.settled().await;
    assert_eq!(members().await, before);
    let origin = db.status().await["origin"].take();
    assert!(
        origin["type"] == "Promoted" && says(&origin, "had shut down, and nothing"),
        "{origin}"
    );
    assert_eq!(db.sql("SHOW timezone; SHOW archive_mode").await, ["Europe/Berlin", "off"]);
    assert_refused(
        &sandbox,
        Sandbox::postgres_manifest("db", Legacy::standby()),
        &["cannot become a standby"],
    )
    .await;

    let judge = db.judge().await;
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn an_instance_whose_image_sorts_otherwise_serves_no_reads_until_that_is_allowed() {
        let sandbox = Sandbox::shared().await;
        let legacy = Legacy::start(&sandbox, "17").await;
        let db = sandbox.start_database("db", Legacy::standby()).await;
        db.following().await;
        let pretend = "UPDATE pg_database SET datcollversion = '2.17' WHERE datname = 'app';
                       CREATE TABLE pretended ()";
        legacy.sql("app", pretend).await;
        arrives(&db, "db-2", "pretended").await;
        sandbox.delete("Pod", "db-2").await;
        eventually("db-2 to notice", async || {
            ensure!(db.record_map().await?.reports[&2].sorted_otherwise.is_some());
            let pod = sandbox.get("Pod", "db-2").await?;
            ensure!(pod["status"]["containerStatuses"][0]["ready"] == false);
            Ok(())
        })
        .await;
        db.wait_for("Following", "Degraded", "sorts text in another order").await;
        db.edit(json!({"allowCollationChange": true})).await;
        db.following().await;
    }

    /// What lets another database copy this one.
    fn copyable(instances: u8) -> Value {
        json!({
            "instances": instances,
            "users": [{"name": "copier", "attributes": ["REPLICATION"]}],
            "pgHba": [{"users": ["copier"], "replication": true}],
        })
    }

    fn remote() -> Value {
        json!({"host": "source-rw", "secret": "source-user-copier"})
    }

    #[tokio::test]
    async fn a_source_that_will_not_do_is_named_before_anything_is_copied() {
        const ZONES: &str = "/usr/share/zoneinfo";
        let sandbox = Sandbox::shared().await;
        let mut fields = copyable(1);
        fields["version"] = json!("18");
        let mount = json!({"name": "zones", "mountPath": format!("{ZONES}/Old")});
        fields["podTemplate"] = json!({"spec": {
            "volumes": [{"name": "zones", "emptyDir": {}}],
            "containers": [{"name": "database", "volumeMounts": [mount]}],
        }});
        let source = sandbox.settled_database("source", fields).await;
        let clone = json!({"host": "source-rw", "port": 1, "secret": "missing"});
        let db = sandbox.start_database("db", json!({"instances": 1, "clone": clone})).await;
        let refused = async |text: &str| {
            db.wait_for("Ready", "SourceUnusable", text).await;
            assert!(!db.agent("db-1").await.path("/data/postgres").exists(), "{text}");
        };
        refused("the Secret missing does not exist").await;
        db.edit(json!({"clone": {"secret": "source-user-copier"}})).await;
        refused("port 1 failed").await;
        db.edit(json!({"clone": {"port": 5432}})).await;
        refused("it runs PostgreSQL 18, and spec.version says 17").await;

        // No two images here differ in these, so the source's catalogue is made to.
        let pretend = async |extension: &str, version: &str| {
            let statements = format!(
                "UPDATE pg_extension SET extname = '{extension}'; UPDATE pg_database SET datcollversion = {version} WHERE datname = 'app'"
            );
            source.sql_in("source-1", &statements).await.unwrap();
        };
        pretend("postgis", "'2.17'").await;
        let keep_time_in = async |zone: &str| {
            let statement = format!("ALTER ROLE ALL SET timezone = '{zone}'");
            source.sql_in("source-1", &statement).await.unwrap();
        };
        let zones = source.agent("source-1").await.path(ZONES);
        std::fs::copy(zones.join("Europe/Berlin"), zones.join("Old/Berlin")).unwrap();
        keep_time_in("Old/Berlin").await;
        db.edit(json!({"version": "18"})).await;
        refused("has the extension postgis, which the image lacks").await;
        refused("in collation version 2.17").await;
        refused("the time zone Old/Berlin, which the image lacks").await;
        keep_time_in("Europe/Berlin").await;
        pretend("plpgsql", "pg_database_collation_actual_version(oid)").await;
        db.settled().await;
    }

    #[tokio::test]
    async fn a_clone_has_every_write_from_before_and_can_be_upgraded() {
        let sandbox = Sandbox::shared().await;
        let legacy = Legacy::start(&sandbox, "16").await;
        let mut judge = holdfast_tests::Judge::start_gently(legacy.login().await).await;
        judge.stop();
        let db = sandbox
            .settled_database(
                "db",
                json!({"instances": 2, "version": "16", "clone": Legacy::remote()}),
            )
            .await;
        assert_eq!(db.status().await["origin"]["type"], "Cloned");
        assert_eq!(legacy.sql("postgres", "SELECT count(*) FROM pg_replication_slots").await, "0");

        // Its pages have no checksums, which the next version would have by default.
        db.edit(json!({"version": "18"})).await;
        db.upgraded_to(18).await;
        assert!(judge.verdict_at(&db.login().await).await.lost.is_empty());
        sandbox.bucket(json!({})).await;
        let drilled = db.back_up("drilled", &["--verify"]).await.unwrap();
        assert_eq!(drilled["drill"]["result"]["caveat"], "its pages have no checksums to test");
    }

    #[tokio::test]
    async fn a_standby_follows_a_failover_outlives_its_leader_and_says_what_it_left_behind() {
        let sandbox = Sandbox::shared().await;
        let source = sandbox.settled_database("source", copyable(2)).await;
        let fields = json!({"instances": 2, "standby": {"server": remote(), "slot": "far"}});
        let db = sandbox.start_database("db", fields).await;
        db.following().await;
        let mut judge = source.judge().await;
        sandbox.holdfast(&["switchover", "source"]).await.unwrap();
        source.sql("CREATE TABLE switched ()").await;
        arrives(&db, "db-2", "switched").await;

        sandbox.kubectl(&["delete", "pvc", "db-1", "--wait=false"]).await.unwrap();
        db.edit(json!({"version": "18", "parameters": {"max_connections": 150}})).await;
        db.wait_for("Progressing", "VersionRefused", "until it is promoted").await;
        db.edit(json!({"version": "17"})).await;
        judge.stop();
        source.sql("CREATE TABLE led ()").await;
        eventually("another leader, and the old one rebuilt", async || {
            let status = db.status().await;
            ensure!(status["standby"]["leader"] == "db-2", "{status}");
            ensure!(sandbox.get("PersistentVolumeClaim", "db-1").await?["metadata"]["deletionTimestamp"].is_null());
            ensure!(db.sql_in("db-1", "SHOW max_connections").await? == "150");
            Ok(())
        })
        .await;
        arrives(&db, "db-1", "led").await;

        // The source can still be asked how far it is, but no longer streams.
        let primary = source.primary().await;
        db.edit(json!({"standby": {"slot": format!("holdfast_replica_{}", if primary == "source-1" { 2 } else { 1 })}})).await;
        db.wait_for("Following", "SourceUnusable", "is active").await;
        source.fill().await;
        let origin = promoted(&db).await;
        assert!(
            origin["leftBehindBytes"].as_u64() > Some(3 << 20)
                && says(&origin, "of log was left behind"),
            "{origin}"
        );
        assert!(sandbox.events("Promoted").await.contains("left behind"));
        assert!(judge.verdict_at(&db.login().await).await.lost.is_empty());
    }

    #[tokio::test]
    async fn a_standby_of_an_archive_follows_a_failover_and_is_promoted_with_every_write() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let source = sandbox.archived_database("source", json!({"instances": 2})).await;
        let mut judge = source.judge().await;
        let standby = json!({"repository": "main", "source": "nobody"});
        let fields = json!({"instances": 2, "standby": standby, "backup": {"repository": "main"}});
        let db = sandbox.start_database("db", fields).await;
        db.wait_for("Ready", "RestoreRefused", "holds no Postgres").await;
        let promotion =
            ["patch", "postgres", "db", "--type=merge", r#"--patch={"spec": {"standby": null}}"#];
        assert_fails(sandbox.kubectl(&promotion).await, "nothing to promote");
        db.edit(json!({"standby": {"source": "source"}})).await;
        db.following().await;

        let primary = source.primary().await;
        source.server(&primary).await.signal(nix::sys::signal::Signal::SIGKILL);
        source.successor_of(&primary).await;
        source.sql("CREATE TABLE failed_over ()").await;
        arrives(&db, "db-2", "failed_over").await;
        db.edit(json!({"standby": {"source": "nobody"}})).await;
        db.wait_for("Progressing", "SourceRefused", "goes on following").await;
        db.edit(json!({"standby": {"source": "source"}})).await;

        sandbox.delete("pod", "db-1").await;
        source.churn(&source.primary().await, 8).await;
        judge.writes_flow().await;
        judge.stop();
        source.archived().await;
        eventually("the leader to be back", async || db.sql_in("db-1", "SELECT 1").await).await;
        let origin = promoted(&db).await;
        assert!(origin["leftBehindBytes"] == 0 && says(&origin, "all of the archive"), "{origin}");
        assert!(judge.verdict_at(&db.login().await).await.lost.is_empty());
        db.recoverable().await;
    }
}
