//! Backups that run by themselves, and retention.

use anyhow::{Context, ensure};
use axum::http::StatusCode;
use holdfast_api::database::Kind;
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Sandbox, eventually};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_schedule_waits_for_its_database_makes_a_repository_and_follows_edits,
    ],
}

const KIND: &str = "BackupSchedule";

/// The schedule `often`, of the database `db`.
struct Schedule<'a>(&'a Sandbox);

impl<'a> Schedule<'a> {
    async fn apply(sandbox: &'a Sandbox, mut spec: Value) -> Self {
        spec["target"] = json!({"kind": sandbox.kind, "name": "db"});
        sandbox.apply(Sandbox::manifest(KIND, "often", spec)).await;
        Schedule(sandbox)
    }

    async fn edit(&self, spec: Value) {
        self.0.patch(KIND, "often", json!({"spec": spec})).await;
    }

    async fn wait_for(&self, condition: &str, reason: &str, text: &str) {
        self.0.wait_for(KIND, "often", condition, reason, text).await;
    }

    async fn status(&self) -> Value {
        self.0.get(KIND, "often").await.unwrap()["status"].take()
    }

    async fn next_run(&self) -> Timestamp {
        self.status().await["nextRunAt"].as_str().unwrap().parse().unwrap()
    }

    /// Waits until the namespace's Backups, oldest first, are as `wanted`.
    async fn backups(&self, what: &str, wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        eventually(what, async || {
            Some(self.0.list("backups").await?).filter(|all| wanted(all)).context("not yet")
        })
        .await
    }

    /// Suspends it, and waits for its last backup and its last retention.
    async fn rest(&self) {
        self.edit(json!({"suspend": true})).await;
        self.wait_for("Ready", "Suspended", "").await;
        self.backups("the last backup", |all| count(all, "Pending") + count(all, "Running") == 0)
            .await;
        // An edit that it has seen shows that it has seen the end of that backup too.
        let limit =
            self.0.get(KIND, "often").await.unwrap()["spec"]["historyLimit"].as_u64().unwrap();
        self.edit(json!({"historyLimit": limit + 1})).await;
        self.wait_for("Ready", "Suspended", "").await;
        eventually("retention to finish", async || {
            ensure!(!self.status().await["seen"]["retention"].as_str().unwrap().ends_with('?'));
            Ok(())
        })
        .await;
    }
}

fn count(backups: &[Value], phase: &str) -> usize {
    backups.iter().filter(|backup| backup["status"]["phase"] == phase).count()
}

async fn pass(moment: Timestamp) {
    tokio::time::sleep(moment.duration_since(Timestamp::now()).try_into().unwrap_or_default())
        .await;
}

async fn a_schedule_waits_for_its_database_makes_a_repository_and_follows_edits(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let schedule = Schedule::apply(&sandbox, json!({"schedule": "@every 5s"})).await;
    schedule.wait_for("Ready", "WaitingForDatabase", "db does not exist").await;

    sandbox
        .kubectl(&["create", "quota", "claims", "--hard=persistentvolumeclaims=1"])
        .await
        .unwrap();
    sandbox.settled_database("db", json!({"instances": 1})).await;
    schedule.wait_for("Ready", "SetUpFailed", "exceeded quota").await;
    sandbox.gone("Repository", "db-backups").await;
    sandbox.delete("quota", "claims").await;

    schedule.wait_for("Verified", "DrillPassed", "restored up to").await;
    schedule.rest().await;
    let (repository, status) =
        (sandbox.get("Repository", "db-backups").await.unwrap(), schedule.status().await);
    assert_eq!(repository["spec"]["volume"]["size"], "1Gi");
    let backups = sandbox.list("backups").await.unwrap();
    assert_eq!(status["lastBackup"], backups.last().unwrap()["metadata"]["name"]);
    assert!(status["lastRunAt"].is_string() && status["nextRunAt"].is_null());
    assert_eq!(backups.iter().filter(|backup| backup["spec"]["verify"] == true).count(), 1);

    sandbox.delete(KIND, "often").await;
    let schedule =
        Schedule::apply(&sandbox, json!({"schedule": "0 3 29 2 *", "timeZone": "Asia/Tokyo"}))
            .await;
    schedule.wait_for("Ready", "Scheduled", "-02-28T18:00:00Z, and goes to db-backups").await;
    assert_eq!(
        sandbox.get("Repository", "db-backups").await.unwrap()["metadata"]["uid"],
        repository["metadata"]["uid"]
    );
    schedule.edit(json!({"timeZone": "America/Lima"})).await;
    schedule.wait_for("Ready", "Scheduled", "-02-29T08:00:00Z").await;
    schedule.edit(json!({"schedule": "0 3 30 2 *"})).await;
    schedule.wait_for("Ready", "InvalidSpec", "").await;
    assert_eq!(sandbox.list("backups").await.unwrap().len(), backups.len());
}

async fn after_bases_and_log_expire_the_earliest_advertised_time_restores(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({"instances": 1})).await;
    db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
    db.archived().await;
    let before = db.archive().await.unwrap();
    // The chunk that a backup ends at stays, and a backup of MySQL does not move the log on.
    db.sql("CREATE TABLE later (n int)").await;
    let spec = json!({"schedule": "@every 4s", "method": "Incremental", "maxIncrementals": 1, "verify": false, "retention": {"window": "6s"}});
    let schedule = Schedule::apply(&sandbox, spec).await;
    eventually("the first base and the first log to expire", async || {
        let now = db.archive().await?;
        assert!(now.manifests.values().all(|manifest| manifest.parents.len() <= 1));
        ensure!(before.manifests.keys().all(|id| !now.manifests.contains_key(id)));
        ensure!(now.lineage.chunks.iter().all(|chunk| !before.lineage.chunks.contains(chunk)));
        Ok(())
    })
    .await;
    schedule.rest().await;
    db.sql("INSERT INTO t VALUES (2)").await;
    db.archived().await;

    // The last retention may have removed only log, so the number of backups does not tell of it.
    let stored = db.archive().await.unwrap();
    let earliest = stored.lineage.windows()[0].from.0.to_string();
    eventually("status to follow", async || {
        let recovery = db.status().await["recovery"].take();
        let backups = recovery["backups"].as_array().map(Vec::len);
        ensure!(backups == Some(stored.manifests.len()), "{recovery}");
        ensure!(recovery["windows"][0]["from"] == earliest, "{recovery}");
        Ok(())
    })
    .await;
    let copy = db.copy("earliest", &["--time", &earliest]).await.unwrap();
    assert_eq!(copy.sql("TABLE t").await, ["1"]);
    db.repo("verify", &[]).await.unwrap();
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            after_bases_and_log_expire_the_earliest_advertised_time_restores,
            runs_never_overlap_and_failed_ones_never_cost_a_good_one,
            after_the_operator_was_down_one_run_makes_up_for_all,
        ],
    }

    async fn after_the_operator_was_down_one_run_makes_up_for_all(kind: Kind) {
        let sandbox = Sandbox::alone().await.of(kind);
        sandbox.bucket(json!({})).await;
        sandbox.settled_database("db", json!({"instances": 1})).await;
        let schedule = Schedule::apply(
            &sandbox,
            json!({"schedule": "@every 6s", "repository": "main", "verify": false}),
        )
        .await;
        schedule.wait_for("Completed", "Stored", "").await;
        sandbox.change_operator(0, None).await;
        let before = sandbox.list("backups").await.unwrap().len();
        pass(schedule.next_run().await + 13.seconds()).await;
        let back = Timestamp::now().strftime("often-%Y%m%d-%H%M%S").to_string();
        sandbox.change_operator(1, None).await;

        let all = schedule.backups("two more runs", |all| all.len() >= before + 2).await;
        let is_late = |backup: &&Value| backup["metadata"]["name"].as_str() <= Some(&back);
        assert_eq!(all[before..].iter().filter(is_late).count(), 1, "{all:?}");
    }

    #[tokio::test]
    async fn no_more_backups_and_drills_run_at_once_than_the_install_allows() {
        let (sandbox, gateway) = (Sandbox::alone().await, Gateway::start().await);
        sandbox.reinstall(&["--max-backups=1", "--max-drills=1"]).await;
        sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
        tokio::join!(
            sandbox.settled_database("a", json!({"instances": 1})),
            sandbox.settled_database("b", json!({"instances": 1}))
        );

        let hold = |request: &axum::http::request::Parts| match request.uri.path().contains("part-")
        {
            true => Treatment::Hold,
            false => Treatment::Pass,
        };
        gateway.treat(hold);
        for (name, reason, text) in [("a", "Running", ""), ("b", "Queued", "--max-backups=1")] {
            sandbox.holdfast(&["backup", name, "--name", name, "--no-wait"]).await.unwrap();
            sandbox.wait_for("Backup", name, "Completed", reason, text).await;
        }
        gateway.treat(|_| Treatment::Pass);
        sandbox.wait_for("Backup", "b", "Completed", "Stored", "").await;

        gateway.treat(hold);
        for (name, reason, text) in [("a", "Drilling", ""), ("b", "Queued", "--max-drills=1")] {
            sandbox.patch("backup", name, json!({"spec": {"verify": true}})).await;
            sandbox.wait_for("Backup", name, "Verified", reason, text).await;
        }
        gateway.treat(|_| Treatment::Pass);
        sandbox.wait_for("Backup", "b", "Verified", "DrillPassed", "").await;
    }

    #[tokio::test]
    async fn the_backup_that_an_archive_drilled_goes_with_what_it_stood_for() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        sandbox.archived_database("db", json!({"instances": 1, "backup": {"verify": true}})).await;
        let first = eventually("the first drill", async || {
            let first = sandbox.list("backups").await?.pop().context("there is no Backup")?;
            ensure!(first["status"]["drill"]["phase"] == "Completed");
            Ok(first["metadata"]["name"].as_str().unwrap().to_owned())
        });
        let first = first.await;
        Schedule::apply(&sandbox, json!({"schedule": "@every 6s", "retention": {"count": 1}}))
            .await;
        sandbox.gone("Backup", &first).await;
    }

    #[tokio::test]
    async fn a_red_drill_holds_retention_until_one_passes() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let function = "CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN";
        db.sql(&format!("CREATE TABLE t AS SELECT 1 AS n; {function} n; CREATE INDEX lying ON t (f(n)); {function} -n")).await;
        let spec = json!({"schedule": "@every 6s", "repository": "main", "method": "Incremental", "retention": {"count": 1}});
        let schedule = Schedule::apply(&sandbox, spec).await;
        schedule.wait_for("Verified", "DrillFailed", "lying").await;
        schedule.wait_for("Pruned", "DrillFailed", "nothing expires").await;
        let failed = db.archive().await.unwrap().manifests.into_keys().next().unwrap();

        db.sql("REINDEX INDEX lying").await;
        schedule.wait_for("Verified", "DrillPassed", "").await;
        eventually("the failed backup to expire", async || {
            ensure!(!db.archive().await?.manifests.contains_key(&failed));
            Ok(())
        })
        .await;
    }

    async fn runs_never_overlap_and_failed_ones_never_cost_a_good_one(kind: Kind) {
        let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
        sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let manual = db.back_up("manual", &[]).await.unwrap();
        gateway.treat_uploads("part-", Treatment::Hold);
        let spec = json!({"schedule": "@every 2s", "repository": "main", "verify": false, "retention": {"count": 2}, "historyLimit": 1});
        let schedule = Schedule::apply(&sandbox, spec).await;
        schedule.wait_for("Ready", "WaitingForBackup", "often-").await;
        pass(schedule.next_run().await + 4.seconds()).await;
        let first =
            schedule.backups("one run", |all| all.len() == 2 && count(all, "Running") == 1).await;
        let first = first.iter().find(|backup| backup["status"]["phase"] == "Running").unwrap();

        gateway.treat(|_| Treatment::Pass);
        eventually("the first run to expire", async || {
            let stored = db.archive().await?.manifests;
            ensure!(
                stored.len() >= 3
                    && !stored.contains_key(first["status"]["backupID"].as_str().unwrap())
            );
            Ok(())
        })
        .await;
        gateway.treat_uploads("part-", Treatment::Refuse(StatusCode::FORBIDDEN));
        schedule.backups("three failures", |all| count(all, "Failed") >= 3).await;
        schedule.wait_for("Completed", "Failed", "the store answered Refused").await;
        schedule.rest().await;

        let archive = db.archive().await.unwrap();
        assert!(
            archive.manifests.len() == 3 && archive.lineage.unfinished.is_empty(),
            "{:?}",
            archive.lineage
        );
        assert!(archive.manifests.contains_key(manual["backupID"].as_str().unwrap()));
        let backups = sandbox.list("backups").await.unwrap();
        assert!(count(&backups, "Failed") == 3 && count(&backups, "Completed") <= 3);
        db.repo("verify", &[]).await.unwrap();
    }
}
