//! Major upgrades, from PostgreSQL 16.

use anyhow::ensure;
use holdfast_tests::{Database, Sandbox, assert_fails, eventually};
use serde_json::json;

use crate::admission::assert_refused;

async fn major(db: &Database<'_>) -> String {
    db.sql("SELECT current_setting('server_version_num')::int / 10000").await.concat()
}

#[tokio::test]
async fn an_upgrade_keeps_every_write_and_the_database_then_fails_over_and_restores() {
    let sandbox = Sandbox::shared().await;
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({"version": "16"})).await;
    db.fill().await;
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    let (judge, digest, before) = (db.judge().await, db.digest().await, db.status().await);

    db.edit(json!({"version": "17"})).await;
    db.upgraded_to(17).await;
    judge.assert_nothing_lost().await;
    assert_eq!((major(&db).await, db.digest().await), ("17".into(), digest.clone()));
    assert!(sandbox.events("Upgraded").await.contains("from PostgreSQL 16 to 17"));
    let backups = sandbox.list("backups").await.unwrap();
    assert!(backups.len() == 1 && backups[0]["status"]["stored"]["version"] == "16", "{backups:?}");
    eventually("the statistics", async || {
        ensure!(db.record_map().await?.record.is_some_and(|record| !record.unanalyzed));
        Ok(())
    })
    .await;
    let analyzed = "SELECT last_analyze IS NOT NULL FROM pg_stat_user_tables WHERE relname = 't'";
    assert_eq!(db.sql(analyzed).await, ["t"]);
    let downgrade = Sandbox::postgres_manifest("db", json!({"version": "16"}));
    assert_refused(&sandbox, downgrade, &["cannot go back"]).await;

    db.recoverable().await;
    assert_ne!(db.status().await["lineage"], before["lineage"]);
    let primary = db.primary().await;
    db.server(&primary).await.signal(nix::sys::signal::Signal::SIGKILL);
    db.successor_of(&primary).await;
    db.settled().await;
    judge.assert_nothing_lost().await;
    drop(judge);
    db.archived().await;
    let copy = db.copy("copy", &[]).await.unwrap();
    let writes = "SELECT count(*) FROM ledger";
    assert_eq!((copy.digest().await, copy.sql(writes).await), (digest, db.sql(writes).await));
}

mod long_tail {
    use super::*;

    const IN_THE_WAY: &str = "CREATE TABLE odd (p regproc)";

    #[tokio::test]
    async fn what_the_new_version_cannot_take_is_named_and_no_pod_is_touched() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"version": "16", "instances": 1})).await;
        let (judge, pod) = (db.judge().await, db.pod("db-1").await["metadata"]["uid"].take());
        // The lab's 17 and 18 have different releases of ICU.
        let sorted = sandbox.settled_database("sorted", json!({"instances": 1})).await;
        sorted.sql("CREATE TABLE names (name text COLLATE \"de-x-icu\" PRIMARY KEY)").await;
        sorted.edit(json!({"version": "18"})).await;
        sorted
            .wait_for("Progressing", "UpgradeRefused", "icu locale de in collation version")
            .await;
        sandbox.delete("postgres", "sorted").await;

        db.sql(IN_THE_WAY).await;
        db.edit(json!({"version": "17"})).await;
        db.wait_for("Progressing", "UpgradeRefused", "public.odd.p").await;
        db.edit(json!({"parameters": {"no_such_setting": 1}})).await;
        db.wait_for("Progressing", "UpgradeRefused", "no_such_setting").await;
        assert_eq!(db.pod("db-1").await["metadata"]["uid"], pod);

        db.sql("DROP TABLE odd").await;
        db.edit(json!({"parameters": null})).await;
        db.upgraded_to(17).await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn after_a_failed_upgrade_the_old_version_serves_every_write() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let windows = crate::day_two::window_in(300);
        let db = sandbox
            .archived_database("db", json!({"version": "16", "maintenanceWindows": windows}))
            .await;
        let (judge, lineage) = (db.judge().await, db.status().await["lineage"].take());
        db.edit(json!({"version": "18"})).await;
        db.wait_for("Progressing", "WaitingForWindow", "opens at").await;

        db.sql(IN_THE_WAY).await;
        db.edit(json!({"maintenanceWindows": null})).await;
        db.wait_for("Progressing", "UpgradeFailed", "public.odd.p").await;
        db.wait_for("Healthy", "Healthy", "").await;
        judge.assert_nothing_lost().await;
        db.recoverable().await;
        assert_eq!((major(&db).await, db.status().await["lineage"].take()), ("16".into(), lineage));
        assert!(sandbox.events("UpgradeFailed").await.contains("stays on PostgreSQL 16"));

        db.sql("DROP TABLE odd").await;
        db.edit(json!({"version": "16"})).await;
        db.settled().await;
        db.edit(json!({"version": "18"})).await;
        db.upgraded_to(18).await;
        judge.assert_nothing_lost().await;

        // What was archived before stays what it was.
        let name = sandbox.list("backups").await.unwrap()[0]["metadata"]["name"].take();
        let backup = format!("--backup={}", name.as_str().unwrap());
        assert_fails(
            sandbox.holdfast(&["restore", "db", "--in-place", &backup]).await,
            "is of Postgres 16",
        );
        sandbox
            .holdfast(&["restore", "old", &backup, "--version=16", "--instances=1"])
            .await
            .unwrap();
        assert_eq!(major(&sandbox.database("old")).await, "16");
    }

    #[tokio::test]
    async fn a_power_cut_after_the_files_are_linked_loses_nothing() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.settled_database("db", json!({"version": "16", "instances": 2})).await;
        db.fill().await;
        let (judge, digest, primary) = (db.judge().await, db.digest().await, db.primary().await);
        let node = db.node_of(&primary).await;
        db.edit(json!({"version": "18"})).await;
        let agent = eventually("the conversion", async || {
            let state = db.status().await["instances"].to_string();
            ensure!(state.contains("converting the data"), "{state}");
            Ok(db.agent(&primary).await)
        });
        let (agent, deadline) =
            (agent.await, std::time::Instant::now() + std::time::Duration::from_secs(60));
        while !agent.path("/data/postgres/global/pg_control.old").exists() {
            assert!(std::time::Instant::now() < deadline, "no file was linked");
            tokio::task::yield_now().await;
        }
        agent.signal(nix::sys::signal::Signal::SIGSTOP);
        sandbox.power_off(node).await;
        sandbox.power_on(node).await;

        db.wait_for("Progressing", "UpgradeFailed", "").await;
        db.wait_for("Healthy", "Healthy", "").await;
        judge.assert_nothing_lost().await;
        assert_eq!((major(&db).await, db.digest().await), ("16".into(), digest));
    }
}
