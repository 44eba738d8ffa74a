//! Getting a database back from its repository alone.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::bucket::{self, new_key};
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::json;

on_each_engine! {
    core: [],
    core_for_postgres: [
        one_manifest_installs_a_database_and_brings_it_back_after_a_wipe,
    ],
}

const ROWS: &str = "SELECT n FROM t ORDER BY n";

/// The rows at the first moment that it is Ready.
async fn first_rows(db: &Database<'_>) -> Vec<String> {
    db.wait_for("Ready", "Serving", "").await;
    db.sql(ROWS).await
}

async fn one_manifest_installs_a_database_and_brings_it_back_after_a_wipe(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let restore = json!({"repository": "main", "ifMissing": "Initialize"});
    let spec = json!({"instances": 1, "backup": {"repository": "main"}, "restore": restore});
    let install = async || {
        sandbox.bucket_credentials().await;
        sandbox.apply(bucket::manifest(json!({}))).await;
        // Other tests have left databases of the usual name in the bucket.
        sandbox.archived_database(&sandbox.namespace, spec.clone()).await
    };
    let db = install().await;
    db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
    db.archived().await;
    sandbox.wipe().await;
    assert_eq!(first_rows(&install().await).await, ["1"]);
}

async fn a_new_database_with_an_old_name_leaves_the_old_backups_whole(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let spec = json!({"instances": 1, "deletionPolicy": "Delete"});
    let db = sandbox.archived_database("db", spec.clone()).await;
    let old = db.status().await["lineage"].take();
    // Its last commit is shipped as its pod is deleted.
    db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
    sandbox.delete(&kind.to_string(), "db").await;
    eventually("its volume to go", async || {
        ensure!(sandbox.find("PersistentVolumeClaim", "db-1").await?.is_none());
        Ok(())
    })
    .await;

    sandbox.settled_database("db", spec).await;
    db.edit(json!({"backup": {"repository": "main"}})).await;
    db.recoverable().await;
    let error = db.copy("copy", &[]).await.err().unwrap().to_string();
    assert!(
        error.contains("several histories") && error.contains(old.as_str().unwrap()),
        "{error}"
    );
    let copy = sandbox.database("copy");
    copy.edit(json!({"restore": {"lineage": old}})).await;
    assert_eq!(first_rows(&copy).await, ["1"]);
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            a_wiped_database_waits_for_what_it_needs_and_comes_back_twice,
            a_new_database_with_an_old_name_leaves_the_old_backups_whole,
        ],
    }

    #[tokio::test]
    async fn a_recovery_passes_over_neither_another_namespaces_data_nor_its_own_newer_data() {
        let lost = Sandbox::shared().await;
        let (name, sandbox) = (&lost.namespace, lost.neighbour().await);
        lost.bucket(json!({})).await;
        let old = lost.archived_database(name, json!({"instances": 1})).await;
        old.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        old.archived().await;
        lost.wipe().await;
        let gone = jiff::Timestamp::now();
        eventually("its archive to count as abandoned", async || {
            ensure!(jiff::Timestamp::now().duration_since(gone).as_secs() > 70);
            Ok(())
        })
        .await;

        sandbox.bucket(json!({})).await;
        let restore = json!({"repository": "main", "ifMissing": "Initialize"});
        let backup = json!({"repository": "main", "verify": false});
        let mut spec = json!({"instances": 1, "backup": backup, "restore": restore});
        let (db, source) =
            (sandbox.start_database(name, spec.clone()).await, format!("{name}/{name}"));
        db.wait_for("Ready", "RestoreRefused", &format!("source to {source}")).await;
        db.edit(json!({"restore": {"source": source}})).await;
        assert_eq!(first_rows(&db).await, ["1"]);
        db.recoverable().await;
        db.sql("INSERT INTO t VALUES (2)").await;
        db.archived().await;

        spec["restore"]["source"] = json!(source);
        for (mend, rows) in [(json!({"source": null}), 2), (json!({"repeat": true}), 1)] {
            sandbox.wipe().await;
            sandbox.bucket(json!({})).await;
            sandbox.start_database(name, spec.clone()).await;
            db.wait_for("Ready", "DataInRepository", "has had this restore before").await;
            db.edit(json!({"restore": mend})).await;
            assert_eq!(first_rows(&db).await.len(), rows);
        }
    }

    #[tokio::test]
    async fn staging_copies_production_through_a_repository_that_it_cannot_write_to() {
        let (production, gateway) = (Sandbox::shared().await, Gateway::start().await);
        production.bucket(json!({})).await;
        let db = production.archived_database("db", json!({"instances": 1})).await;
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        db.archived().await;

        let (writes, written) = std::sync::mpsc::channel();
        gateway.treat(move |request| {
            if request.method != "GET" {
                writes.send(request.uri.clone()).unwrap();
            }
            Treatment::Pass
        });
        let staging = production.neighbour().await;
        staging.bucket(json!({"readOnly": true, "s3": {"endpoint": gateway.endpoint}})).await;
        let copy = staging
            .start_database("db", json!({"instances": 1, "restore": {"repository": "main"}}))
            .await;
        copy.wait_for("Ready", "RestoreRefused", "holds no Postgres").await;
        let source = format!("{}/db", production.namespace);
        copy.edit(json!({"restore": {"source": source}, "backup": {"repository": "main"}})).await;
        assert_eq!(first_rows(&copy).await, ["1"]);
        copy.wait_for("Recoverable", "ReadOnly", "main").await;
        let error = staging.holdfast(&["backup", "db"]).await.unwrap_err().to_string();
        assert!(error.contains("read-only"), "{error}");

        db.sql("INSERT INTO t VALUES (2)").await;
        db.archived().await;
        staging
            .holdfast(&["restore", "db", "--in-place", "--source", &source, "--timeout=3m"])
            .await
            .unwrap();
        assert_eq!(copy.sql(ROWS).await, ["1", "2"]);
        assert_eq!(written.try_iter().collect::<Vec<_>>(), [] as [&str; 0]);
    }

    async fn a_wiped_database_waits_for_what_it_needs_and_comes_back_twice(kind: Kind) {
        let (sandbox, key) = (Sandbox::shared().await.of(kind), json!({"identity": new_key()}));
        // Other tests have left databases of the usual name in the bucket.
        let name = &sandbox.namespace;
        let repository = bucket::manifest(json!({"encryption": {"secret": "key"}}));
        let restore = json!({"repository": "main", "ifMissing": "Initialize"});
        let spec = json!({"instances": 2, "backup": {"repository": "main"}, "restore": restore});
        sandbox.secret("key", key.clone()).await;
        sandbox.bucket_credentials().await;
        sandbox.apply(repository.clone()).await;
        let db = sandbox.archived_database(name, spec.clone()).await;
        let status = db.status().await;
        assert!(
            status["origin"] == json!({"type": "Initialized"}) && status["notes"].is_null(),
            "{status}"
        );
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        db.archived().await;

        sandbox.wipe().await;
        sandbox.start_database(name, spec.clone()).await;
        db.wait_for("Ready", "WaitingForRepository", "main does not exist").await;
        sandbox.apply(repository.clone()).await;
        db.wait_for("Ready", "WaitingForRepository", "the Secret aws").await;
        sandbox.bucket_credentials().await;
        db.wait_for("Ready", "WaitingForRepository", "the Secret key").await;
        sandbox.secret("key", json!({"identity": new_key()})).await;
        db.wait_for("Ready", "RestoreRefused", "wrong key").await;
        assert_eq!(
            sandbox.find("PersistentVolumeClaim", &format!("{name}-1")).await.unwrap(),
            None
        );
        sandbox.secret("key", key.clone()).await;
        assert_eq!(first_rows(&db).await, ["1"]);
        let origin = db.status().await["origin"].take();
        assert!(origin["type"] == "Restored" && origin["lineage"] == status["lineage"], "{origin}");
        db.recoverable().await;
        db.sql("INSERT INTO t VALUES (2)").await;
        db.archived().await;

        // A second loss finds the second lineage. Without spec.restore, nothing starts empty over it.
        sandbox.wipe().await;
        sandbox.bucket_credentials().await;
        sandbox.apply(repository).await;
        sandbox
            .start_database(name, json!({"instances": 2, "backup": {"repository": "main"}}))
            .await;
        sandbox.secret("key", key).await;
        db.wait_for("Ready", "DataInRepository", "set spec.restore to").await;
        db.edit(
            json!({"restore": {"repository": "main", "source": "gone", "ifMissing": "Initialize"}}),
        )
        .await;
        db.wait_for("Ready", "DataInRepository", "set spec.restore to").await;
        db.edit(json!({"restore": null})).await;
        sandbox.start_database(name, spec).await;
        assert_eq!(first_rows(&db).await, ["1", "2"]);

        db.edit(json!({"restore": {"source": "other"}})).await;
        db.settled().await;
        let notes = db.status().await["notes"].to_string();
        assert!(
            notes.contains("spec.restore is ignored")
                && notes.contains("would not bring back the latest"),
            "{notes}"
        );
    }
}
