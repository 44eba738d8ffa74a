//! Restoring a database in place, and undoing that.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::{Value, json};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_dropped_table_comes_back_behind_the_same_service_and_that_can_be_undone,
    ],
}

const ROWS: &str = "SELECT n FROM t ORDER BY n";

/// What an application or a GitOps tool could notice.
async fn outside(db: &Database<'_>) -> Value {
    let [resource, secret] = [
        db.sandbox.get(&db.kind.to_string(), "db").await,
        db.sandbox.get("Secret", "db-app").await,
    ]
    .map(Result::unwrap);
    json!([
        resource["metadata"]["uid"],
        resource["metadata"]["generation"],
        secret["data"],
        db.service_address("db-rw").await
    ])
}

async fn names(sandbox: &Sandbox, kinds: &str) -> String {
    sandbox.kubectl(&["get", kinds, "--output=jsonpath={.items[*].metadata.name}"]).await.unwrap()
}

async fn only(sandbox: &Sandbox, kinds: &str, expected: &str) {
    eventually(kinds, async || {
        let found = names(sandbox, kinds).await;
        ensure!(found == expected, "there are {found}");
        Ok(())
    })
    .await;
}

async fn restore(db: &Database<'_>, options: &[&str]) -> anyhow::Result<String> {
    let done = db.sandbox.holdfast(&[&["restore", "db", "--timeout=3m"], options].concat()).await?;
    db.settled().await;
    Ok(done)
}

async fn a_dropped_table_comes_back_behind_the_same_service_and_that_can_be_undone(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({"instances": 2})).await;
    let before = outside(&db).await;
    db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
    let time = db.now().await;
    db.sql("DROP TABLE t; CREATE TABLE later (n int)").await;

    let error =
        restore(&db, &["--in-place", "--time=2020-01-01T00:00:00Z"]).await.unwrap_err().to_string();
    assert!(error.contains("outside the recovery window"), "{error}");
    only(&sandbox, &format!("{kind},pvc"), "db db-1 db-2").await;

    restore(&db, &["--in-place", "--time", &time]).await.unwrap();
    assert_eq!(db.sql(ROWS).await, ["1"]);
    assert_eq!(outside(&db).await, before);
    only(&sandbox, &format!("{kind},pods,pvc"), "db db-11 db-12 db-1 db-11 db-12 db-2").await;
    only(&sandbox, "secrets", "aws db-app db-ca db-tls").await;
    let status = db.status().await;
    assert!(
        status["origin"]["type"] == "Restored"
            && status["notes"][0].as_str().unwrap().ends_with("db-1, db-2"),
        "{status}"
    );
    db.sql("INSERT INTO t VALUES (2)").await;
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    db.recoverable().await;
    assert_eq!(db.status().await["recovery"]["windows"].as_array().unwrap().len(), 2);

    restore(&db, &["--undo"]).await.unwrap();
    assert_eq!(db.tables().await, ["later"]);
    assert_eq!(outside(&db).await, before);
}

mod long_tail {
    use holdfast_tests::faults::operator_pods;

    use super::*;

    on_each_engine! {
        core: [an_undo_is_known_to_the_repository_and_can_be_undone_while_the_claims_are_kept],
    }

    #[tokio::test]
    async fn lost_volumes_are_restored_while_the_operator_keeps_dying() {
        let sandbox = Sandbox::alone().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({})).await;
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        db.archived().await;
        sandbox.change_operator(0, None).await;
        sandbox
            .kubectl(&["delete", "pods,pvc", "--selector=holdfast.dev/database=db"])
            .await
            .unwrap();
        sandbox.change_operator(1, None).await;
        db.wait_for("Ready", "VolumesLost", "--in-place").await;

        sandbox
            .apply(Sandbox::manifest(
                "Restore",
                "r",
                json!({"target": {"kind": "Postgres", "name": "db"}}),
            ))
            .await;
        for field in ["firstInstance", "origin", "switchedAt"] {
            eventually(field, async || {
                ensure!(!sandbox.get("Restore", "r").await?["status"][field].is_null());
                Ok(())
            })
            .await;
            let (pod, _) = operator_pods().await.unwrap().remove(0);
            sandbox.kubectl(&["delete", "pod", &pod, "--namespace=holdfast-system"]).await.unwrap();
        }
        sandbox.wait_for("Restore", "r", "Completed", "Switched", "").await;
        db.settled().await;
        assert_eq!(db.sql(ROWS).await, ["1"]);
    }

    #[tokio::test]
    async fn an_applied_restore_brings_back_a_dropped_database_from_a_volume_repository() {
        let sandbox = Sandbox::shared().await;
        sandbox
            .apply(Sandbox::manifest("Repository", "main", json!({"volume": {"size": "1Gi"}})))
            .await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        db.wait_for("Recoverable", "NotArchived", "spec.backup.repository").await;
        db.edit(json!({"backup": {"repository": "main"}})).await;
        db.wait_for("Recoverable", "InsideNamespace", "destroyed with it").await;
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        let time = db.now().await;
        let drop = [
            "connect",
            "db",
            "--superuser",
            "--database=postgres",
            "--",
            "-c",
            "DROP DATABASE app WITH (FORCE)",
        ];
        sandbox.holdfast(&drop).await.unwrap();

        let request = json!({"target": {"kind": "Postgres", "name": "db"}, "time": time});
        sandbox.apply(Sandbox::manifest("Restore", "cancelled", request.clone())).await;
        sandbox.apply(Sandbox::manifest("Restore", "next", request)).await;
        sandbox.wait_for("Restore", "next", "Completed", "WaitingForRestore", "cancelled").await;
        sandbox.delete("restore", "cancelled").await;
        sandbox.wait_for("Restore", "next", "Completed", "Switched", "--undo next").await;
        assert_eq!(db.sql(ROWS).await, ["1"]);

        // With the record lost, the volumes that were set aside do not come back by themselves.
        let primary = db.primary().await;
        sandbox.delete("configmap", "db-record").await;
        db.settled().await;
        assert_eq!((db.primary().await, db.sql(ROWS).await), (primary, vec!["1".to_owned()]));
    }

    async fn an_undo_is_known_to_the_repository_and_can_be_undone_while_the_claims_are_kept(
        kind: Kind,
    ) {
        let sandbox = Sandbox::shared().await.of(kind);
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        let time = db.now().await;
        db.sql("DROP TABLE t; CREATE TABLE later (n int)").await;
        restore(&db, &["--in-place", "--time", &time]).await.unwrap();
        db.sql("INSERT INTO t VALUES (2)").await;
        db.recoverable().await;
        restore(&db, &["--undo"]).await.unwrap();

        // The repository knows which history is the live one.
        db.recoverable().await;
        assert_eq!(db.copy("copy", &[]).await.unwrap().tables().await, ["later"]);

        restore(&db, &["--undo"]).await.unwrap();
        assert_eq!(db.sql(ROWS).await, ["1", "2"]);
        sandbox.kubectl(&["delete", "pvc", "--selector=holdfast.dev/kept"]).await.unwrap();
        let error = restore(&db, &["--undo"]).await.unwrap_err().to_string();
        assert!(error.contains("the claim db-1 has been deleted"), "{error}");
    }
}
