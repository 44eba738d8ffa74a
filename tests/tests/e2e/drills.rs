//! Restore drills, incremental backups, and what deleting a Backup does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail, ensure};
use axum::http::Method;
use holdfast_api::database::Kind;
use holdfast_tests::bucket::{self, stored};
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Database, Sandbox, assert_fails, eventually};
use serde_json::{Value, json};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_drill_writes_only_its_result_cleans_up_and_goes_red_on_a_flipped_bit,
        incrementals_restore_across_a_switchover_and_only_delete_removes_one,
    ],
}

fn path(backup: &Value) -> &str {
    backup["stored"]["path"].as_str().unwrap()
}

async fn forget_drill(sandbox: &Sandbox, name: &str) {
    sandbox.patch("backup", name, json!({"spec": {"verify": false}})).await;
    eventually("the last drill to be forgotten", async || {
        ensure!(sandbox.get("Backup", name).await?["status"]["drill"].is_null());
        Ok(())
    })
    .await;
}

async fn drill_again(sandbox: &Sandbox, name: &str, reason: &str, text: &str) -> Value {
    forget_drill(sandbox, name).await;
    sandbox.patch("backup", name, json!({"spec": {"verify": true}})).await;
    sandbox.wait_for("Backup", name, "Verified", reason, text).await;
    sandbox.get("Backup", name).await.unwrap()["status"]["drill"].take()
}

async fn a_drill_writes_only_its_result_cleans_up_and_goes_red_on_a_flipped_bit(kind: Kind) {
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
        let is_result = request.uri.path().ends_with("/drill.json");
        seen.fetch_or(request.method != Method::GET && !is_result, Ordering::Relaxed);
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

/// The Backup that the operator has made for the archive's newest one, once that has passed its drill.
async fn proven(db: &Database<'_>) -> Value {
    eventually("the newest backup to be proven", async || {
        let newest = db.archive().await?.lineage.backups.pop().context("there is no backup")?;
        let all = db.sandbox.list("backups").await?;
        let [only] = &all[..] else { bail!("there are {} Backups", all.len()) };
        let status = &only["status"];
        ensure!(status["backupID"] == newest.id && status["drill"]["phase"] == "Completed");
        assert!(newest.proven_at().is_some() && status["drill"]["result"]["caveat"].is_null());
        Ok(only.clone())
    })
    .await
}

async fn an_archive_drills_itself_and_replaces_a_backup_that_fails(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db =
        sandbox.archived_database("db", json!({"instances": 1, "backup": {"verify": true}})).await;
    let first = proven(&db).await;

    let part = format!("{}/part-00000000.tar.zst", path(&first["status"]));
    bucket::store().unwrap().delete(&part).await.unwrap();
    let name = first["metadata"]["name"].as_str().unwrap();
    forget_drill(&sandbox, name).await;
    sandbox.patch("backup", name, json!({"spec": {"verify": true}})).await;
    sandbox.gone("Backup", name).await;
    let second = proven(&db).await;
    assert!(second["status"]["stored"]["parents"].is_null());
    db.recoverable().await;
    let failed = db.archive().await.unwrap().lineage.backups.remove(0);
    assert!(failed.damage.unwrap().contains("is missing"));
    let listed: Value = db.repo("list", &["-o", "json"]).await.unwrap().parse().unwrap();
    assert_eq!([0, 1].map(|at| &listed[0]["backups"][at]["drill"]), ["Damaged", "Passed"]);
    assert_eq!(db.status().await["recovery"]["backups"].as_array().unwrap().len(), 1);
}

async fn a_backup_names_a_rotten_page_and_restores_avoid_it(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({"instances": 1})).await;
    db.fill().await;
    let digest = db.digest().await;
    let write_out =
        db.by_engine(["VACUUM FREEZE", "CHECKPOINT"], ["USE app", "FLUSH TABLES t FOR EXPORT"]);
    for statement in write_out {
        db.sql_in("db-1", statement).await.unwrap();
    }
    let (file, page) = match kind {
        Kind::MySQL => ("mysql/app/t.ibd".into(), 10),
        _ => (format!("postgres/{}", db.sql("SELECT pg_relation_filepath('t')").await[0]), 21),
    };
    let rot = format!("printf rot | dd of=/data/{file} bs=1 seek=175000 conv=notrunc");
    sandbox.kubectl(&["exec", "db-1", "--", "sh", "-c", &rot]).await.unwrap();

    let finding = format!("the page {page} of {} has a wrong", file.split_once('/').unwrap().1);
    assert_fails(db.back_up("rotten", &[]).await, &finding);
    db.wait_for("Recoverable", "BackupDamaged", &finding).await;
    db.archived().await;
    assert_eq!(db.copy("copy", &[]).await.unwrap().digest().await, digest);
    assert!(db.repo("verify", &[]).await.is_err());

    db.sql("DROP TABLE t").await;
    db.back_up("sound", &["--incremental"]).await.unwrap();
    db.recoverable().await;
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

    on_each_engine! {
        core: [
            an_archive_drills_itself_and_replaces_a_backup_that_fails,
            a_backup_names_a_rotten_page_and_restores_avoid_it,
        ],
    }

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
    }

    #[tokio::test]
    async fn what_cannot_be_checked_is_no_damage_but_holds_an_upgrade_back() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"version": "16", "instances": 1})).await;
        db.sql(
            "CREATE TABLE t AS SELECT 1 AS n;
             CREATE FUNCTION same(n int) RETURNS int IMMUTABLE RETURN n;
             CREATE FUNCTION calls(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN same(n); END';
             CREATE FUNCTION lasts(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN
                 PERFORM pg_sleep(9999) WHERE current_setting('fsync') = 'off'; RETURN n; END$$;
             CREATE INDEX unqualified ON t (calls(n)); CREATE INDEX endless ON t (lasts(n))",
        )
        .await;
        let drill = db.back_up("b", &["--verify"]).await.unwrap()["drill"].take();
        let caveat = drill["result"]["caveat"].as_str().unwrap();
        assert!(caveat.contains("public.unqualified") && caveat.contains("1 more"), "{caveat}");

        db.edit(json!({"version": "17"})).await;
        db.wait_for("Progressing", "UpgradeRefused", "public.t in the database app cannot be")
            .await;
        db.sql("DROP INDEX endless; ALTER FUNCTION calls SET search_path = public").await;
        db.upgraded_to(17).await;
    }

    #[tokio::test]
    async fn a_replay_makes_room_for_the_prepared_transactions_that_came_after_its_backup() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        db.back_up("b", &[]).await.unwrap();
        db.edit(json!({"parameters": {"max_prepared_transactions": 5}})).await;
        db.settled().await;
        db.sql("BEGIN; CREATE TABLE t AS SELECT 1 AS n; PREPARE TRANSACTION 'one'").await;
        db.churn("db-1", 6).await;
        db.archived().await;
        drill_again(&sandbox, "b", "DrillPassed", "").await;
        let copy = db.copy("copy", &[]).await.unwrap();
        copy.sql("COMMIT PREPARED 'one'").await;
        assert_eq!(copy.sql("TABLE t").await, ["1"]);
    }

    #[tokio::test]
    async fn an_incremental_backup_reads_only_the_pages_that_the_wal_names() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let spec = json!({"instances": 1, "parameters": {"wal_keep_size": 0}});
        let db = sandbox.archived_database("db", spec).await;
        let run = async |statements: &[&str]| {
            for statement in statements {
                db.sql_in("db-1", statement).await.unwrap();
            }
        };
        db.fill().await;
        // The WAL is only read while it is smaller than the data.
        db.sql(
            "CREATE TABLE still (n int, filler text) WITH (fillfactor = 10, autovacuum_enabled = off);
                INSERT INTO still SELECT n, repeat('x', 700) FROM generate_series(1, 12000) n",
        )
        .await;
        run(&["VACUUM FREEZE"]).await;
        db.back_up("full", &[]).await.unwrap();
        let file = db.sql("SELECT pg_relation_filepath('still')").await.remove(0);
        let rot = format!("printf rot | dd of=/data/postgres/{file} bs=1 seek=175000 conv=notrunc");
        sandbox.kubectl(&["exec", "db-1", "--", "sh", "-c", &rot]).await.unwrap();

        run(&[
            "DELETE FROM t WHERE n > 30000",
            "VACUUM t",
            "INSERT INTO t SELECT n, 'again' FROM generate_series(30001, 35000) n",
            "UPDATE t SET hash = 'new' WHERE n % 999 = 0",
            "CREATE DATABASE other STRATEGY FILE_COPY",
            "SELECT pg_switch_wal()",
        ])
        .await;
        let segment = "SELECT min(name) FROM pg_ls_waldir() WHERE length(name) = 24";
        let needed =
            db.archive().await.unwrap().manifests.pop_last().unwrap().1.description.log_start;
        eventually("the server to drop some of that WAL", async || {
            db.sql_in("db-1", "CHECKPOINT").await?;
            let oldest = db.sql_in("db-1", segment).await?;
            ensure!(u64::from_str_radix(&oldest[16..], 16)? << 24 > needed, "it has {oldest}");
            Ok(())
        })
        .await;
        let backup = db.back_up("changes", &["--incremental", "--verify"]).await.unwrap();
        assert_eq!(backup["stored"]["parents"].as_array().unwrap().len(), 1);
        let copy = json!({"instances": 1, "restore": {"backup": "changes"}});
        assert_eq!(sandbox.settled_database("copy", copy).await.digest().await, db.digest().await);
        assert_fails(db.back_up("all", &[]).await, "the page 21 of");
    }
}
