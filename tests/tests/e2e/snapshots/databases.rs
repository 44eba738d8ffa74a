//! Backing databases up by snapshots, and restoring them.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox, Subject, eventually};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{class, get, install, request, uninstall, wait_for_snapshots};

/// The lab's driver freezes a volume while it copies it, which must not pass for a failed disk.
fn spec(sandbox: &Sandbox, instances: u8) -> Value {
    match sandbox.kind {
        Kind::Etcd => json!({"instances": instances}),
        _ => json!({"instances": instances, "failover": {"after": "10s"}}),
    }
}

async fn sql(db: &Database<'_>) -> holdfast_tests::Login {
    db.login().await
}

/// Also checks that no instance had to be cloned.
async fn restored<'a>(sandbox: &'a Sandbox, instances: u8, restore: Value) -> Database<'a> {
    let mut fields = spec(sandbox, instances);
    fields["restore"] = restore;
    let copy = sandbox.settled_database("copy", fields).await;
    assert_eq!(copy.status().await["origin"]["type"], "Restored");
    for ordinal in 1..=instances {
        let name = format!("copy-{ordinal}");
        assert_eq!(
            sandbox.get("PersistentVolumeClaim", &name).await.unwrap()["spec"]["dataSource"]["name"],
            "b"
        );
        if ordinal > 1 && sandbox.kind != Kind::Etcd {
            let log = sandbox.kubectl(&["logs", &name]).await.unwrap();
            assert!(
                log.contains("started from the snapshot") && !log.contains("emptying the volume"),
                "{log}"
            );
        }
    }
    copy
}

async fn restore_to_a_time<S: Subject>(
    db: Database<'_>,
    instances: u8,
    login: impl AsyncFn(&Database) -> S,
) {
    let mut judge = db.judge_with(login(&db).await).await;
    let primary = db.primary().await;
    let backup = db.back_up("b", &["--snapshot", "--verify"]).await.unwrap();
    assert!(backup["instance"] != primary && backup["drill"]["phase"] == "Completed", "{backup}");
    db.sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    judge.writes_flow().await;
    judge.stop();
    db.archived().await;
    let (time, mut late) = (Timestamp::now(), db.judge_with(login(&db).await).await);
    late.stop();
    db.archived().await;

    db.sandbox.delete(&db.kind.to_string(), "db").await;
    let copy = restored(db.sandbox, instances, json!({"backup": "b", "time": time})).await;
    // The instance that is asked was a replica until now.
    db.sandbox.holdfast(&["switchover", "copy"]).await.unwrap();
    let (login, late) = (login(&copy).await, &late);
    assert_eq!(judge.verdict_at(&login).await.lost, [0; 0]);
    let late = late.verdict_at(&login).await;
    assert_eq!(late.lost.len(), late.acknowledged);
}

#[tokio::test]
async fn from_a_cluster_with_no_crds_to_a_restored_and_verified_database() {
    let sandbox = Sandbox::alone().await;
    tokio::join!(uninstall(&sandbox), sandbox.bucket(json!({})));
    let db = sandbox.archived_database("db", spec(&sandbox, 2)).await;
    let refusal = db.back_up("early", &["--snapshot"]).await.unwrap_err().to_string();
    assert!(refusal.contains("no volume snapshot CRDs"), "{refusal}");
    install(&sandbox).await;
    restore_to_a_time(db, 2, sql).await;
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [a_snapshot_and_the_log_restore_three_instances_to_a_time, a_primarys_snapshot_goes_on_to_the_end_of_a_long_log, a_snapshot_is_enough_with_no_repository_and_no_backup_object],
    }

    async fn a_primarys_snapshot_goes_on_to_the_end_of_a_long_log(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        tokio::join!(install(&sandbox), sandbox.bucket(json!({})));
        let db = sandbox.archived_database("db", spec(&sandbox, 1)).await;
        let mut judge = db.judge().await;
        db.back_up("b", &["--snapshot"]).await.unwrap();
        db.churn("db-1", 4).await;
        judge.writes_flow().await;
        judge.stop();
        db.archived().await;

        let copy = restored(&sandbox, 2, json!({"backup": "b", "to": "EndOfLog"})).await;
        sandbox.holdfast(&["switchover", "copy"]).await.unwrap();
        assert_eq!(judge.verdict_at(&copy.login().await).await.lost, [0; 0]);
    }

    async fn restore_alone<S: Subject>(
        kind: Kind,
        instances: u8,
        login: impl AsyncFn(&Database) -> S,
    ) {
        let sandbox = Sandbox::shared().await.of(kind);
        let ((), db) =
            tokio::join!(install(&sandbox), sandbox.settled_database("db", spec(&sandbox, 1)));
        let [mut before, mut during] =
            [db.judge_with(login(&db).await).await, db.judge_with(login(&db).await).await];
        before.stop();
        let slow = class(&sandbox, "slow", json!({"cutAfter": "2", "readyAfter": "6"})).await;
        db.back_up("b", &[&format!("--snapshot={slow}"), "--verify"]).await.unwrap();
        during.assert_nothing_lost().await;
        during.stop();
        sandbox.delete("backup", "b").await;
        sandbox.delete(&kind.to_string(), "db").await;

        let refused = sandbox
            .start_database("other", json!({"restore": {"backup": "b", "to": "EndOfLog"}}))
            .await;
        refused.wait_for("Ready", "RestoreRefused", "only its own end can be restored").await;
        let copy = restored(&sandbox, instances, json!({"backup": "b"})).await;
        assert_eq!(before.verdict_at(&login(&copy).await).await.lost, [0; 0]);
    }

    async fn a_snapshot_is_enough_with_no_repository_and_no_backup_object(kind: Kind) {
        restore_alone(kind, 2, sql).await;
    }

    #[tokio::test]
    async fn etcds_snapshot_is_enough_too() {
        restore_alone(Kind::Etcd, 1, kv).await;
    }

    #[tokio::test]
    async fn a_failed_snapshot_leaves_nothing_and_a_good_one_restores_in_place() {
        let sandbox = Sandbox::shared().await;
        let ((), db) =
            tokio::join!(install(&sandbox), sandbox.settled_database("db", spec(&sandbox, 2)));
        db.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (1)").await;
        let broken = class(&sandbox, "broken", json!({"error": "the array is full"})).await;
        request(&sandbox, "refused", ("Postgres", "db"), json!({"snapshotClassName": broken}))
            .await;
        sandbox.wait_for("Backup", "refused", "Completed", "Failed", "the array is full").await;

        let never = class(&sandbox, "never", json!({"cutAfter": "9999"})).await;
        request(&sandbox, "disturbed", ("Postgres", "db"), json!({"snapshotClassName": never}))
            .await;
        sandbox
            .wait_for(
                "Backup",
                "disturbed",
                "Completed",
                "Running",
                "waits for the driver to cut it",
            )
            .await;
        db.server("db-2").await.signal(Signal::SIGKILL);
        sandbox.wait_for("Backup", "disturbed", "Completed", "Failed", "during the").await;
        wait_for_snapshots(&sandbox, &[]).await;

        db.settled().await;
        db.back_up("b", &["--snapshot"]).await.unwrap();
        db.sql("DROP TABLE t").await;
        sandbox
            .holdfast(&["restore", "db", "--in-place", "--backup=b", "--timeout=3m"])
            .await
            .unwrap();
        assert_eq!(db.sql("TABLE t").await, ["1"]);

        sandbox.delete("volumesnapshot", "b").await;
        let copy = sandbox.start_database("copy", json!({"restore": {"backup": "b"}})).await;
        copy.wait_for(
            "Ready",
            "RestoreRefused",
            "the VolumeSnapshot b cannot be restored: it is gone",
        )
        .await;
    }

    #[tokio::test]
    async fn a_restore_that_fails_halfway_starts_over_on_a_new_volume() {
        let sandbox = Sandbox::shared().await;
        let ((), db) =
            tokio::join!(install(&sandbox), sandbox.settled_database("db", spec(&sandbox, 1)));
        db.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (1)").await;
        db.back_up("b", &["--snapshot"]).await.unwrap();
        let fields = json!({"instances": 1, "restore": {"backup": "b"}, "parameters": {"shared_preload_libraries": "missing"}});
        let copy = sandbox.start_database("copy", fields).await;
        let claim =
            async || anyhow::Ok(get(&sandbox, &["pvc/copy-1"]).await?["metadata"]["uid"].take());
        let first = eventually("the claim", claim).await;
        copy.wait_for("Ready", "CreationFailed", "missing").await;
        copy.edit(json!({"parameters": null})).await;
        copy.settled().await;
        assert_eq!(copy.sql("TABLE t").await, ["1"]);
        assert_ne!(claim().await.unwrap(), first);
    }

    #[tokio::test]
    async fn a_schedules_snapshots_keep_their_log_through_another_schedules_retention() {
        let sandbox = Sandbox::shared().await;
        tokio::join!(install(&sandbox), sandbox.bucket(json!({})));
        let db = sandbox.archived_database("db", spec(&sandbox, 1)).await;
        let mut judge = db.judge().await;
        let run = async |name: &str, method: &str, runs: usize| {
            let target = json!({"kind": "Postgres", "name": "db"});
            let spec = json!({"target": target, "schedule": "@every 5s", "method": method, "verify": false, "retention": {"count": 1}});
            sandbox.apply(Sandbox::manifest("BackupSchedule", name, spec)).await;
            let mut seen = std::collections::BTreeSet::new();
            eventually("the schedule's runs", async || {
                let status = sandbox.get("BackupSchedule", name).await?["status"].take();
                seen.extend(status["lastBackup"].as_str().map(str::to_owned));
                ensure!(seen.len() > runs);
                Ok(())
            })
            .await;
            sandbox.patch("backupschedule", name, json!({"spec": {"suspend": true}})).await;
            sandbox.wait_for("BackupSchedule", name, "Pruned", "Pruned", "").await;
        };
        run("snap", "Snapshot", 1).await;
        run("full", "Full", 2).await;
        judge.stop();
        db.archived().await;

        let snapshot =
            super::super::names(&sandbox, "volumesnapshots").await.unwrap().pop().unwrap();
        let copy = sandbox
            .settled_database(
                "copy",
                json!({"instances": 1, "restore": {"backup": snapshot, "to": "EndOfLog"}}),
            )
            .await;
        assert_eq!(judge.verdict_at(&copy.login().await).await.lost, [0; 0]);
    }

    async fn kv(db: &Database<'_>) -> holdfast_tests::etcd::Login {
        db.kv().await
    }

    async fn restore_three_to_a_time<S: Subject>(kind: Kind, login: impl AsyncFn(&Database) -> S) {
        let sandbox = Sandbox::shared().await.of(kind);
        tokio::join!(install(&sandbox), sandbox.bucket(json!({})));
        restore_to_a_time(sandbox.archived_database("db", spec(&sandbox, 3)).await, 3, login).await;
    }

    async fn a_snapshot_and_the_log_restore_three_instances_to_a_time(kind: Kind) {
        restore_three_to_a_time(kind, sql).await;
    }

    #[tokio::test]
    async fn a_snapshot_and_the_log_restore_three_members_to_a_time() {
        restore_three_to_a_time(Kind::Etcd, kv).await;
    }
}
