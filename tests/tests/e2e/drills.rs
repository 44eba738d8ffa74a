//! Restore drills, incremental backups, and what deleting a Backup does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::ensure;
use axum::http::Method;
use holdfast_api::database::Kind;
use holdfast_tests::bucket::{self, stored};
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_drill_only_reads_cleans_up_and_goes_red_on_a_flipped_bit,
        incrementals_restore_across_a_switchover_and_only_delete_removes_one,
    ],
}

fn path(backup: &Value) -> &str {
    backup["stored"]["path"].as_str().unwrap()
}

async fn drill_again(sandbox: &Sandbox, name: &str, reason: &str, text: &str) -> Value {
    let drill = async || anyhow::Ok(sandbox.get("Backup", name).await?["status"]["drill"].take());
    sandbox.patch("backup", name, json!({"spec": {"verify": false}})).await;
    eventually("the last drill to be forgotten", async || {
        ensure!(drill().await?.is_null());
        Ok(())
    })
    .await;
    sandbox.patch("backup", name, json!({"spec": {"verify": true}})).await;
    sandbox.wait_for("Backup", name, "Verified", reason, text).await;
    drill().await.unwrap()
}

async fn a_drill_only_reads_cleans_up_and_goes_red_on_a_flipped_bit(kind: Kind) {
    let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
    sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
    let db =
        sandbox.settled_database("db", json!({"instances": 1, "deletionPolicy": "Delete"})).await;
    db.fill().await;
    let backup = db.back_up("b", &[]).await.unwrap();
    // It needs nothing of the database.
    sandbox.delete(&kind.to_string(), "db").await;
    let wrote = Arc::new(AtomicBool::new(false));
    let seen = wrote.clone();
    gateway.treat(move |request| {
        seen.fetch_or(request.method != Method::GET, Ordering::Relaxed);
        Treatment::Pass
    });

    let proof = drill_again(&sandbox, "b", "DrillPassed", "and checked in").await["result"].take();
    assert_eq!(proof["position"], backup["stored"]["position"]);
    assert!(proof["restoreMillis"].as_u64() > Some(0) && proof["checkMillis"].as_u64() > Some(0));

    let (store, part) =
        (bucket::store().unwrap(), format!("{}/part-00000001.tar.zst", path(&backup)));
    let mut content = store.get(&part, u64::MAX).await.unwrap().unwrap().to_vec();
    // A part of empty pages is only a few hundred bytes.
    let middle = content.len() / 2;
    content[middle] ^= 1;
    store.put(&part, content.into()).await.unwrap();
    drill_again(&sandbox, "b", "DrillFailed", "part-00000001.tar.zst is damaged").await;
    assert!(sandbox.events("DrillFailed").await.contains("is damaged"));
    assert!(sandbox.holdfast(&["backups", "db"]).await.unwrap().contains("is damaged"));
    store.delete(&part).await.unwrap();
    drill_again(&sandbox, "b", "DrillFailed", "part-00000001.tar.zst is missing").await;

    assert!(!wrote.load(Ordering::Relaxed));
    eventually("its pod and its volume to go", async || {
        let left = sandbox.kubectl(&["get", "pods,pvc", "--output=name"]).await?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await;
}

async fn incrementals_restore_across_a_switchover_and_only_delete_removes_one(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.settled_database("db", json!({"instances": 2})).await;
    db.fill().await;
    db.sql("CREATE TABLE dropped AS TABLE t").await;
    let full = db.back_up("full", &["--incremental"]).await.unwrap();
    db.sql("UPDATE t SET hash = 'new' WHERE n % 9999 = 0; DROP TABLE dropped").await;
    let middle = db.back_up("middle", &["--incremental"]).await.unwrap();
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    db.sql("DELETE FROM t WHERE n > 40000; CREATE INDEX by_hash ON t (hash)").await;
    db.sql(db.by_engine("VACUUM t", "OPTIMIZE TABLE t")).await;
    let last = db.back_up("last", &["--incremental"]).await.unwrap();
    assert_eq!(last["stored"]["parents"], json!([full["backupID"], middle["backupID"]]));
    let bytes = |backup: &Value| backup["stored"]["storedBytes"].as_u64().unwrap();
    assert!(bytes(&middle) < bytes(&full) / 2, "{middle} {full}");

    let delete = async |name: &str, policy: &str| {
        sandbox.patch("backup", name, json!({"spec": {"deletionPolicy": policy}})).await;
        sandbox.wait_for("Backup", name, "Completed", "Stored", "").await;
        sandbox.kubectl(&["delete", "backup", name, "--wait=false"]).await.unwrap();
    };
    delete("full", "Retain").await;
    delete("middle", "Delete").await;
    sandbox
        .wait_for("Backup", "middle", "Pruned", "Failed", last["backupID"].as_str().unwrap())
        .await;
    let copy = sandbox
        .settled_database("copy", json!({"instances": 1, "restore": {"backup": "last"}}))
        .await;
    assert_eq!(copy.digest().await, db.digest().await);

    delete("last", "Delete").await;
    sandbox.gone("Backup", "middle").await;
    assert_eq!(
        [&full, &middle, &last].map(|backup| stored(path(backup)).exists()),
        [true, false, false]
    );
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_drill_replays_the_log_and_finds_damage_that_the_database_had() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "parameters": {"max_connections": 300, "shared_preload_libraries": "pg_stat_statements"}}))
            .await;
        let function = |body: &str| {
            format!("CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN {body}")
        };
        db.fill().await;
        db.sql(&format!("{}; CREATE INDEX lying ON t (f(n))", function("n"))).await;
        let forbid = "CREATE FUNCTION forbid() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no'; END$$;
                      CREATE EVENT TRIGGER forbid ON ddl_command_start WHEN TAG IN ('CREATE EXTENSION') EXECUTE FUNCTION forbid()";
        db.sql_in("db-1", forbid).await.unwrap();
        let backup = db.back_up("b", &["--verify"]).await.unwrap();
        assert_eq!(backup["drill"]["phase"], "Completed");
        assert_eq!(
            db.sql("SELECT count(*) FROM pg_extension WHERE extname = 'amcheck'").await,
            ["0"]
        );

        // Only the log has this, and no checksum can tell.
        db.sql(&function("-n")).await;
        db.archived().await;
        drill_again(&sandbox, "b", "DrillFailed", "lying").await;

        let (store, archive, mut names) =
            (bucket::store().unwrap(), db.archive().await.unwrap(), Vec::new());
        let written = archive.lineage.chunks.iter().filter(|chunk| chunk.end > chunk.start);
        let range = written
            .max_by_key(|chunk| chunk.end)
            .map(|last| format!("{:016x}-{:016x}", last.start, last.end))
            .unwrap();
        let log = format!("{}/log", archive.folder);
        store.list(&log, &mut |name, _| names.push(format!("{log}/{name}"))).await.unwrap();
        store
            .put(names.iter().find(|name| name.contains(&range)).unwrap(), "".into())
            .await
            .unwrap();
        drill_again(&sandbox, "b", "DrillFailed", &range).await;

        let file = db.sql("DROP INDEX lying; SELECT pg_relation_filepath('t')").await.remove(0);
        db.sql_in("db-1", "VACUUM FREEZE").await.unwrap();
        let rot = format!(
            "CHECKPOINT; COPY (SELECT 'x' WHERE false) TO PROGRAM 'printf rot | dd of={file} bs=1 seek=8000 conv=notrunc'"
        );
        db.sql_in("db-1", &rot).await.unwrap();
        let error = db.back_up("rotten", &["--verify"]).await.unwrap_err().to_string();
        assert!(error.contains("failed its drill") && error.contains("checksum"), "{error}");
    }
}
