//! Logical backups, and restoring them into a later major version.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::{Sandbox, assert_fails, eventually};
use serde_json::json;

on_each_engine! {
    core: [],
    core_for_postgres: [a_logical_backup_passes_its_drill_and_restores_into_a_later_version],
}

async fn a_logical_backup_passes_its_drill_and_restores_into_a_later_version(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox
        .settled_database("db", json!({"instances": 2, "users": [{"name": "reader"}]}))
        .await;
    db.fill().await;
    db.sql("CREATE VIEW few AS SELECT n FROM t WHERE n < 3; CREATE TABLE odd (t varchar(20)); INSERT INTO odd VALUES ('ü''😀')").await;
    let primary = db.primary().await;
    let by_hand = db.by_engine(
        "CREATE ROLE \"by hand\"",
        "CREATE USER 'by hand' IDENTIFIED BY 'x'; GRANT SELECT ON app.t TO 'by hand'; \
         CREATE TABLE gone (n int); GRANT SELECT ON app.gone TO 'by hand'; DROP TABLE gone",
    );
    db.sql_in(&primary, by_hand).await.unwrap();
    let mut judge = db.judge().await;
    judge.stop();

    let status = db.back_up("sql", &["--logical", "--verify"]).await.unwrap();
    assert!(status["stored"]["storedBytes"].as_u64() < Some(4 << 20), "{status}");
    let later = db.by_engine("18", "9");
    let restore =
        ["restore", "later", "--backup=sql", "--instances=2", "--timeout=3m", "--version", later];
    sandbox.holdfast(&restore).await.unwrap();
    let copy = sandbox.database("later");
    assert!(
        copy.sql("SELECT version()").await[0].trim_start_matches("PostgreSQL ").starts_with(later)
    );
    assert!(judge.verdict_at(&copy.login().await).await.lost.is_empty());
    assert_eq!(copy.digest().await, db.digest().await);
    assert_eq!(copy.sql("SELECT count(*) FROM few; SELECT t FROM odd").await, ["2", "ü'😀"]);
    let role = db.by_engine("SELECT rolname FROM pg_roles", "SHOW GRANTS FOR 'by hand'");
    assert!(
        copy.sql_in("later-2", role).await.unwrap().contains(db.by_engine("by hand", "`app`.`t`"))
    );

    copy.back_up("newer", &["--logical"]).await.unwrap();
    let back = ["restore", "back", "--backup=newer", "--version", db.by_engine("17", "8.4")];
    assert_fails(sandbox.holdfast(&back).await, "that version, or a later one");

    let folder = tempfile::tempdir().unwrap();
    db.repo("extract", &[folder.path().to_str().unwrap()]).await.unwrap();
    assert!(std::fs::read_to_string(folder.path().join("dump.sql")).unwrap().contains("😀"));
    assert!(db.repo("verify", &[]).await.unwrap().contains("Problems: 0"));
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_schedule_of_them_expires_its_own_and_no_other_backup_builds_on_one() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        let spec = json!({
            "target": {"kind": "Postgres", "name": "db"},
            "schedule": "@every 10s", "method": "Logical", "retention": {"count": 1}, "verify": false,
        });
        sandbox.apply(Sandbox::manifest("BackupSchedule", "sql", spec)).await;
        let dumps = async || {
            anyhow::Ok(Vec::from_iter(
                db.archive().await?.lineage.dumps.into_iter().map(|one| one.id),
            ))
        };
        let first =
            eventually("the first", async || dumps().await?.pop().ok_or(anyhow::anyhow!("none")))
                .await;
        eventually("the first to expire", async || {
            let now = dumps().await?;
            ensure!(!now.is_empty() && !now.contains(&first), "{now:?}");
            Ok(())
        })
        .await;
        sandbox.patch("BackupSchedule", "sql", json!({"spec": {"suspend": true}})).await;

        let base = db.archive().await.unwrap().lineage.backups.remove(0).id;
        let incremental = db.back_up("blocks", &["--incremental"]).await.unwrap();
        assert_eq!(incremental["stored"]["parents"], json!([base]));
        db.sql("CREATE TABLE last ()").await;
        db.archived().await;
        assert_eq!(db.copy("copy", &[]).await.unwrap().tables().await, ["last"]);
    }
}
