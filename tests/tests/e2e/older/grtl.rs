//! grtl's MySQLCluster and its backups.

use anyhow::Context;
use holdfast_api::database::Kind;
use holdfast_compat::OlderKind::{MySQLBackupInstance, MySQLBackupSchedule, MySQLCluster};
use holdfast_tests::{Login, Sandbox, eventually};
use serde_json::json;

use super::zalando::answers;
use super::{Older, host, wait_for_pods};

pub const PASSWORD: &str = "root's own";

pub fn root(sandbox: &Sandbox, name: &str, port: u16) -> Login {
    let mut config = tokio_postgres::Config::new();
    config.host(host(sandbox, name)).port(port).user("root").password(PASSWORD).dbname("app");
    Login::plain_mysql(config)
}

#[tokio::test]
async fn the_first_pods_name_leads_to_whichever_is_the_primary() {
    let sandbox = Sandbox::shared().await.of(Kind::MySQL);
    sandbox.secret("root", json!({"password": PASSWORD})).await;
    let older =
        Older::create(&sandbox, MySQLCluster, "my", json!({"secret": "root", "port": 3307})).await;
    older.wait_for("Healthy", "Healthy", "").await;
    let db = sandbox.database("my");
    db.settled().await;
    wait_for_pods(&sandbox, "app=my", &["my-1", "my-2"]).await;
    let judge = db.judge_with(root(&sandbox, "my-0.my", 3307)).await;
    answers(&root(&sandbox, "my-read", 3307), "SELECT count(*) > 0 FROM ledger", "1").await;
    sandbox.holdfast(&["switchover", "my"]).await.unwrap();
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_schedule_gets_its_volume_and_makes_instances_that_restore_and_can_be_deleted() {
        let sandbox = Sandbox::shared().await.of(Kind::MySQL);
        sandbox.secret("root", json!({"password": PASSWORD})).await;
        let spec = json!({"secret": "root", "replicas": 1, "storage": "2Gi", "image": "mysql:8.4"});
        let cluster = Older::create(&sandbox, MySQLCluster, "my", spec).await;
        cluster.wait_for("BackedUp", "NoBackups", "").await;
        cluster.wait_for("Healthy", "Healthy", "").await;
        answers(
            &root(&sandbox, "my-0.my", 3306),
            "CREATE TABLE IF NOT EXISTS t (n int PRIMARY KEY) AS SELECT 7 AS n; SELECT n FROM t",
            "7",
        )
        .await;

        let schedule = Older::create(
            &sandbox,
            MySQLBackupSchedule,
            "nightly",
            json!({"cluster": "my", "time": "0 0 29 2 *"}),
        )
        .await;
        schedule.wait_for("Ready", "Checked", "").await;
        let claim = sandbox.get("PersistentVolumeClaim", "nightly-repository").await.unwrap();
        assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "2Gi");
        cluster.until("backups", |status| !status.to_string().contains("NoBackups")).await;
        schedule.patch(json!({"spec": {"time": "* * * * *"}})).await;
        let status =
            schedule.until("an instance", |status| status["lastInstance"].is_string()).await;
        schedule.delete().await;
        let name = status["lastInstance"].as_str().unwrap();
        jiff::civil::DateTime::strptime("nightly-%Y-%m-%d-%H-%M-%S", name).unwrap();
        let instance = Older { sandbox: &sandbox, kind: MySQLBackupInstance, name: name.into() };
        assert_eq!(instance.wait_for("Verified", "DrillPassed", "").await["phase"], "Completed");

        let spec = json!({"secret": "root", "replicas": 1, "fromBackup": name});
        Older::create(&sandbox, MySQLCluster, "copy", spec)
            .await
            .wait_for("Healthy", "Healthy", "")
            .await;
        answers(&root(&sandbox, "copy-read", 3306), "SELECT n FROM t", "7").await;

        let path = sandbox.get("Backup", name).await.unwrap()["status"]["stored"]["path"].take();
        let server = eventually("the repository's pod", async || {
            let pods = sandbox.list("pods").await?;
            let is_it = |pod: &serde_json::Value| {
                pod["metadata"]["name"].as_str().unwrap().starts_with("nightly-repository")
            };
            holdfast_tests::faults::Process::first_in(
                &pods.into_iter().find(is_it).context("there is none")?,
            )
        });
        let stored = server.await.path(&format!("/data/{}/manifest.json", path.as_str().unwrap()));
        assert!(stored.exists());
        instance.delete().await;
        sandbox.gone("Backup", name).await;
        assert!(!stored.exists());
    }

    #[tokio::test]
    async fn an_instance_that_the_older_operator_has_run_is_not_run_again() {
        let sandbox = Sandbox::shared().await;
        let mut manifest = crate::older::manifest(
            MySQLBackupInstance,
            "old",
            json!({"schedule": "s", "cluster": "my"}),
        );
        manifest["metadata"]["labels"] = json!({"holdfast.dev/serve": "false"});
        let older = Older::apply(&sandbox, manifest).await;
        let done = r#"--patch={"status": {"phase": "Completed"}}"#;
        sandbox
            .kubectl(&["patch", "mbi", "old", "--subresource=status", "--type=merge", done])
            .await
            .unwrap();
        older.patch(json!({"metadata": {"labels": null}})).await;
        assert_eq!(older.wait_for("Served", "LeftAlone", "").await["phase"], "Completed");
        assert_eq!(sandbox.find("Backup", "old").await.unwrap(), None);
    }
}
