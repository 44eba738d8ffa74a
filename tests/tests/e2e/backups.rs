//! Repositories, backups and restores.

use std::collections::HashSet;

use anyhow::ensure;
use axum::http::{Method, StatusCode};
use holdfast_api::database::Kind;
use holdfast_tests::bucket::{new_key, stored};
use holdfast_tests::faults::Signal;
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Sandbox, assert_fails, eventually};
use serde_json::{Value, json};
use xtask::lab::{S3_ACCESS_KEY, S3_BUCKET, S3_ENDPOINT, S3_SECRET_KEY, network};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_backup_under_load_restores_every_write_from_before_it,
        an_encrypted_backup_in_s3_outlives_its_database_and_needs_its_key,
    ],
}

async fn a_backup_under_load_restores_every_write_from_before_it(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox
        .apply(Sandbox::manifest("Repository", "main", json!({"volume": {"size": "1Gi"}})))
        .await;
    let db = sandbox.settled_database("db", json!({"instances": 2})).await;
    db.fill().await;
    // A backup from a later epoch needs that timeline's history too.
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    let mut before = db.judge().await;
    before.stop();
    let _during = db.judge().await;
    let backup = db.back_up("first", &[]).await.unwrap();

    sandbox.holdfast(&["restore", "copy", "--backup", "first", "--timeout=3m"]).await.unwrap();
    let copy = sandbox.database("copy");
    assert_eq!(copy.digest().await, db.digest().await);
    assert!(before.verdict_at(&copy.login().await).await.lost.is_empty());
    let origin = json!({
        "type": "Restored",
        "source": format!("{}/db", sandbox.namespace),
        "lineage": db.status().await["lineage"],
        "backupID": backup["backupID"],
        "position": backup["stored"]["position"],
    });
    assert_eq!(copy.status().await["origin"], origin);
    assert_ne!(copy.login().await.config.get_password(), db.login().await.config.get_password());
    let (check, end) = copy.by_engine(
        ("CREATE EXTENSION amcheck; SELECT count(*) FROM bt_index_parent_check('ledger_pkey', true)", "1"),
        ("CHECK TABLE ledger", "OK"),
    );
    assert!(copy.sql_in("copy-1", check).await.unwrap().ends_with(end));

    copy.settled().await;
    sandbox.holdfast(&["switchover", "copy"]).await.unwrap();
    assert!(sandbox.holdfast(&["backups", "db"]).await.unwrap().contains("Completed"));
    let taken = sandbox.holdfast(&["restore", "db", "--backup", "first"]).await.unwrap_err();
    assert!(taken.to_string().contains("restore under another name"));
}

async fn an_encrypted_backup_in_s3_outlives_its_database_and_needs_its_key(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let key = new_key();
    sandbox.secret("key", json!({"identity": key})).await;
    sandbox.bucket(json!({"encryption": {"secret": "key"}})).await;
    let db =
        sandbox.settled_database("db", json!({"instances": 1, "deletionPolicy": "Delete"})).await;
    db.fill().await;
    let digest = db.digest().await;
    let backup = db.back_up("last", &[]).await.unwrap();
    sandbox.delete(&kind.to_string(), "db").await;
    assert!(
        stored(backup["stored"]["path"].as_str().unwrap())
            .join("part-00000000.tar.zst.age")
            .exists()
    );

    sandbox.secret("key", json!({"identity": new_key()})).await;
    let refused = sandbox
        .holdfast(&["restore", "copy", "--backup", "last", "--instances=1", "--timeout=3m"])
        .await;
    assert!(refused.unwrap_err().to_string().contains("wrong key"));
    sandbox.secret("key", json!({"identity": key})).await;
    let copy = sandbox.database("copy");
    copy.settled().await;
    assert_eq!(copy.digest().await, digest);
}

#[tokio::test]
async fn a_wrong_store_shows_its_own_error_until_it_is_mended() {
    let sandbox = Sandbox::shared().await;
    let fails_with = async |text: &str| {
        sandbox.wait_for("Repository", "main", "Ready", "CheckFailed", text).await
    };
    let edit =
        async |s3: Value| sandbox.patch("repository", "main", json!({"spec": {"s3": s3}})).await;
    sandbox.bucket(json!({})).await;

    edit(json!({"bucket": "missing"})).await;
    fails_with("NoSuchBucket").await;
    edit(json!({"bucket": S3_BUCKET, "endpoint": format!("http://{}:9", network::HUB)})).await;
    fails_with("Connection refused").await;
    edit(json!({"endpoint": S3_ENDPOINT, "credentials": {"secret": "other"}})).await;
    sandbox.wait_for("Repository", "main", "Ready", "SecretMissing", "other").await;
    sandbox.secret("other", json!({"AWS_ACCESS_KEY_ID": S3_ACCESS_KEY})).await;
    fails_with("no key AWS_SECRET_ACCESS_KEY").await;
    sandbox
        .patch("secret", "other", json!({"stringData": {"AWS_SECRET_ACCESS_KEY": "wrong"}}))
        .await;
    fails_with("SignatureDoesNotMatch").await;
    sandbox
        .patch("secret", "other", json!({"stringData": {"AWS_SECRET_ACCESS_KEY": S3_SECRET_KEY}}))
        .await;
    sandbox.wait_for("Repository", "main", "Ready", "Checked", "").await;
}

async fn a_restore_waits_for_its_backup_and_refuses_a_failed_or_damaged_one(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let copy = sandbox
        .start_database("copy", json!({"instances": 1, "restore": {"backup": "failing"}}))
        .await;
    copy.wait_for("Ready", "WaitingForBackup", "failing does not exist").await;
    sandbox.bucket(json!({})).await;
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;

    // With the store out of reach, the backup is still running when its agent dies.
    db.block_store(&["db-1"]).await;
    sandbox.holdfast(&["backup", "db", "--name=failing", "--no-wait"]).await.unwrap();
    sandbox.wait_for("Backup", "failing", "Completed", "Running", "db-1").await;
    db.agent("db-1").await.signal(Signal::SIGKILL);
    sandbox.wait_for("Backup", "failing", "Completed", "Failed", "db-1").await;
    assert!(sandbox.events("BackupFailed").await.contains("db-1"));
    copy.wait_for("Ready", "RestoreRefused", "failing failed").await;
    assert_eq!(sandbox.find("PersistentVolumeClaim", "copy-1").await.unwrap(), None);

    sandbox.mend();
    db.settled().await;
    let path =
        db.back_up("damaged", &[]).await.unwrap()["stored"]["path"].as_str().unwrap().to_owned();
    std::fs::remove_dir_all(stored(&path).join("part-00000001.tar.zst")).unwrap();
    copy.edit(json!({"restore": {"backup": "damaged"}})).await;
    copy.wait_for("Ready", "CreationFailed", "part-00000001.tar.zst is missing").await;

    db.fill().await;
    db.back_up("good", &[]).await.unwrap();
    copy.edit(json!({"restore": {"backup": "good"}})).await;
    copy.settled().await;
    assert_eq!(copy.digest().await, db.digest().await);
}

async fn a_backup_that_is_cut_short_fails_with_the_cause_and_leaves_no_manifest(kind: Kind) {
    let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
    sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;

    gateway.treat_uploads("part-00000002", Treatment::Hold);
    sandbox.holdfast(&["backup", "db", "--name=killed", "--no-wait"]).await.unwrap();
    eventually("the backup to be under way", async || {
        let status = sandbox.get("Backup", "killed").await?["status"].take();
        ensure!(status["progress"]["percent"].as_u64() > Some(0), "{status}");
        Ok(())
    })
    .await;
    let server = db.server("db-1").await;
    server.signal(Signal::SIGKILL);
    eventually("the agent to start another", async || {
        ensure!(db.server("db-1").await != server);
        Ok(())
    })
    .await;
    gateway.treat_uploads("manifest.json", Treatment::Refuse(StatusCode::FORBIDDEN));
    sandbox.wait_for("Backup", "killed", "Completed", "Failed", "during the backup").await;

    db.settled().await;
    let error = sandbox.holdfast(&["backup", "db", "--timeout=3m"]).await.unwrap_err().to_string();
    assert!(error.contains("manifest.json: the store answered Refused"), "{error}");
    assert!(db.archive().await.unwrap().lineage.is_empty());
}

async fn a_plain_store_will_do_even_if_it_fails_each_read_once(kind: Kind) {
    let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
    let mut seen = HashSet::new();
    gateway.treat(move |request| {
        let has =
            |name: &str| request.headers.keys().any(|header| header.as_str().starts_with(name));
        let multipart = request.uri.query().is_some_and(|query| query.contains("upload"));
        if multipart
            || ["if-", "x-amz-trailer", "x-amz-checksum", "x-amz-sdk-checksum"].into_iter().any(has)
        {
            Treatment::Refuse(StatusCode::BAD_REQUEST)
        } else if request.method == Method::GET && seen.insert(request.uri.to_string()) {
            Treatment::Refuse(StatusCode::SERVICE_UNAVAILABLE)
        } else {
            Treatment::Pass
        }
    });
    sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
    let db = sandbox.archived_database("db", json!({"instances": 1})).await;
    db.fill().await;
    db.archived().await;
    assert_eq!(db.copy("copy", &[]).await.unwrap().digest().await, db.digest().await);
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            a_backup_that_is_cut_short_fails_with_the_cause_and_leaves_no_manifest,
            a_plain_store_will_do_even_if_it_fails_each_read_once,
            a_restore_waits_for_its_backup_and_refuses_a_failed_or_damaged_one,
        ],
    }

    #[tokio::test]
    async fn an_unreachable_store_fails_the_backup_with_that_cause() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        db.back_up("before", &[]).await.unwrap();
        db.block_store(&["db-1"]).await;
        let error = db.back_up("during", &["--incremental"]).await.unwrap_err().to_string();
        assert!(error.contains(S3_ENDPOINT) && error.contains("timed out"), "{error}");
        sandbox.mend();
        assert!(db.repo("verify", &[]).await.unwrap().contains("Backups: 1."));
    }

    #[tokio::test]
    async fn a_volume_repository_warns_as_it_fills_and_grows_if_it_may() {
        let sandbox = Sandbox::shared().await;
        let volume = json!({"volume": {"size": "300Mi"}});
        sandbox.apply(Sandbox::manifest("Repository", "main", volume)).await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let pressure = async |reason, text| {
            sandbox.wait_for("Repository", "main", "DiskPressure", reason, text).await;
            let room = sandbox.get("Repository", "main").await.unwrap()["status"]["room"].take();
            ["capacityBytes", "usedBytes"].map(|field| room[field].as_u64().unwrap())
        };
        let [capacity, used] = pressure("Room", "are in use").await;
        let bytes = capacity * 85 / 100 - used;
        let noise = format!("COPY (SELECT 1) TO PROGRAM 'head -c {bytes} /dev/urandom >noise'");
        db.sql_in("db-1", &noise).await.unwrap();
        db.back_up("large", &[]).await.unwrap();
        pressure("NearlyFull", "spec.volume.growTo").await;
        assert!(sandbox.events("DiskPressure").await.contains("are in use"));

        sandbox.patch("repository", "main", json!({"spec": {"volume": {"growTo": "2Gi"}}})).await;
        assert!(pressure("Room", "").await[0] > capacity * 4 / 3);
        db.back_up("next", &["--incremental"]).await.unwrap();
    }

    #[tokio::test]
    async fn a_logical_backup_takes_twenty_thousand_tables() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        db.sql(
            "DO $$BEGIN FOR n IN 1..20000 LOOP
                 EXECUTE format('CREATE TABLE t%s ()', n); IF n % 500 = 0 THEN COMMIT; END IF;
             END LOOP; END$$",
        )
        .await;
        db.back_up("all", &["--logical"]).await.unwrap();
        db.edit(json!({"parameters": {"max_locks_per_transaction": 10}})).await;
        db.settled().await;
        assert_fails(db.back_up("cramped", &["--logical"]).await, "max_locks_per_transaction");
    }

    #[tokio::test]
    async fn a_full_repository_fails_the_backup_and_keeps_the_earlier_one() {
        let sandbox = Sandbox::shared().await;
        let repository =
            Sandbox::manifest("Repository", "main", json!({"volume": {"size": "300Mi"}}));
        sandbox.apply(repository.clone()).await;
        let db = sandbox
            .settled_database("db", json!({"instances": 1, "storage": {"size": "2Gi"}}))
            .await;
        db.fill().await;
        let digest = db.digest().await;
        db.back_up("small", &[]).await.unwrap();

        let noise = "COPY (SELECT 1) TO PROGRAM 'head -c 300M /dev/urandom >noise'";
        db.sql_in("db-1", noise).await.unwrap();
        let error =
            sandbox.holdfast(&["backup", "db", "--timeout=3m"]).await.unwrap_err().to_string();
        assert!(error.contains("No space left"), "{error}");
        // What it had stored is gone, so there is room for the next one.
        db.sql_in("db-1", "COPY (SELECT 1) TO PROGRAM 'truncate -s 50M noise'").await.unwrap();
        db.back_up("next", &[]).await.unwrap();

        // Deleting the Repository keeps its volume, and applying it again finds the backups.
        sandbox.delete("repository", "main").await;
        sandbox.gone("Service", "main-repository").await;
        sandbox.apply(repository).await;
        let copy = sandbox
            .settled_database("copy", json!({"instances": 1, "restore": {"backup": "small"}}))
            .await;
        assert_eq!(copy.digest().await, digest);
    }
}
