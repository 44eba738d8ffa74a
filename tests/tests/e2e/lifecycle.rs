//! Creating, using, deleting and adopting a database.

use anyhow::ensure;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::shell::Run;

#[tokio::test]
async fn three_instances_serve_an_application() {
    let sandbox = Sandbox::shared().await;
    let fields = json!({
        "version": 17,
        "resources": {"requests": {"cpu": 0.05}, "limits": {"memory": "256Mi"}},
        "parameters": {"max_connections": 60, "jit": false, "random_page_cost": 1.5, "my.note": "it's $HOME\\ é\nfsync = off"},
    });
    let db = sandbox.settled_database("db", fields).await;

    let status = db.status().await;
    assert_eq!([&status["origin"]["type"], &status["durability"]], ["Initialized", "Strict"]);
    db.wait_for("Durable", "Replicated", "2 volumes").await;
    let nodes =
        status["instances"].as_array().unwrap().iter().map(|instance| instance["node"].to_string());
    assert_eq!(nodes.collect::<std::collections::BTreeSet<_>>().len(), 3);
    assert!(status["image"].as_str().unwrap().contains("@sha256:"));
    assert_eq!(db.pod("db-3").await["spec"]["containers"][0]["image"], status["image"]);

    let settings = [
        "data_checksums",
        "shared_buffers",
        "max_connections",
        "jit",
        "random_page_cost",
        "my.note",
    ];
    let shown = db.sql(&settings.map(|name| format!("SHOW {name}")).join(";")).await;
    assert_eq!(shown, ["on", "64MB", "60", "off", "1.5", "it's $HOME\\ é\nfsync = off"]);
    assert_eq!(
        db.sql("SELECT system_user; SELECT rolsuper FROM pg_roles WHERE rolname = user").await,
        ["scram-sha-256:app", "f"]
    );

    let login = db.login().await;
    let mut wrong = login.clone();
    wrong.config.password("wrong");
    assert!(
        format!("{:#}", wrong.query("").await.unwrap_err())
            .contains("password authentication failed")
    );
    assert!(
        format!("{:#}", login.without_tls().query("").await.unwrap_err()).contains("no encryption")
    );

    db.sql("CREATE TABLE t AS SELECT 42 AS n").await;
    let reader = login.at(&db.service_address("db-ro").await);
    eventually("a replica to show the row", async || {
        ensure!(reader.query("SELECT pg_is_in_recovery(); SELECT n FROM t").await? == ["t", "42"]);
        Ok(())
    })
    .await;

    assert_eq!(
        sandbox.holdfast(&["connect", "db", "--", "-Atc", "SELECT user, n FROM t"]).await.unwrap(),
        "app|42\n"
    );
    let listed: Value =
        serde_json::from_str(&sandbox.holdfast(&["status", "-o", "json"]).await.unwrap()).unwrap();
    assert_eq!(listed[0]["status"]["primary"], "db-1");
    assert!(
        sandbox
            .holdfast(&["status", "dbb"])
            .await
            .unwrap_err()
            .to_string()
            .contains("(it has: db)")
    );
}

#[tokio::test]
async fn a_deleted_pod_comes_back_with_its_data() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;
    db.wait_for("Durable", "OneCopy", "").await;
    let judge = db.judge().await;
    sandbox.delete("pod", "db-1").await;
    judge.assert_nothing_lost().await;
}

#[tokio::test]
async fn deleting_keeps_the_data_until_the_policy_says_delete() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.settled_database("db", json!({"instances": 2})).await;
    let judge = db.judge().await;

    // Applied again at once, while the old pods are still being collected. The judge's login is the old one.
    sandbox.delete("postgres", "db").await;
    let db = sandbox.settled_database("db", json!({"instances": 2})).await;
    assert_eq!(db.status().await["origin"]["type"], "Adopted");
    let verdict = judge.verdict_at(&db.login().await).await;
    assert!(verdict.acknowledged > 0 && verdict.lost.is_empty(), "{verdict:?}");

    let owned = async |expected: usize| {
        let count = [
            "get",
            "pvc,secret,configmap",
            "-l",
            "holdfast.dev/database",
            "-o",
            "jsonpath={..ownerReferences[*].name}",
        ];
        eventually("the owners to follow the policy", async || {
            ensure!(sandbox.kubectl(&count).await?.split_whitespace().count() == expected);
            Ok(())
        })
        .await;
    };
    for (policy, count) in [("Delete", 7), ("Retain", 1), ("Delete", 7)] {
        db.edit(json!({"deletionPolicy": policy})).await;
        owned(count).await;
    }
    sandbox.delete("postgres", "db").await;
    eventually("everything to go", async || {
        let left = sandbox
            .kubectl(&[
                "get",
                "pvc,secret,configmap,pod,service",
                "-l",
                "holdfast.dev/database",
                "-o",
                "name",
            ])
            .await?;
        ensure!(left.is_empty(), left);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_name_that_another_holds_blocks_creation() {
    let sandbox = Sandbox::shared().await;
    sandbox.secret("db-app", json!({"password": "theirs"})).await;
    let before = sandbox.get("Secret", "db-app").await.unwrap();
    let db = sandbox.start_database("db", json!({"instances": 1})).await;
    db.wait_for("Ready", "NameTaken", "Secret db-app").await;
    assert_eq!(sandbox.get("Secret", "db-app").await.unwrap(), before);
    assert_eq!(sandbox.kubectl(&["get", "pod,pvc,service", "-o", "name"]).await.unwrap(), "");

    sandbox.delete("secret", "db-app").await;
    db.settled().await;
}

#[tokio::test]
async fn an_edited_password_and_a_deleted_service_are_followed() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;
    let password = r#"it's a "new" pa$$\word@é/?"#;
    sandbox
        .patch("secret", "db-app", json!({"stringData": {"password": format!("{password}\n")}}))
        .await;
    sandbox.delete("service", "db-rw").await;
    eventually("the new password to work", async || {
        let login = db.login().await;
        ensure!(login.config.get_password() == Some(password.as_bytes()));
        let service = sandbox.get("Service", "db-rw").await?;
        let login = login.at(service["spec"]["clusterIP"].as_str().unwrap());
        tokio::time::timeout(std::time::Duration::from_secs(2), login.connect()).await?
    })
    .await;
    assert!(!sandbox.kubectl(&["logs", "db-1"]).await.unwrap().contains("SCRAM-SHA"));
}

#[tokio::test]
async fn a_volume_has_a_real_limit_and_grows() {
    let sandbox = Sandbox::shared().await;
    let db =
        sandbox.settled_database("db", json!({"instances": 1, "storage": {"size": "400Mi"}})).await;
    let mebibytes = async || {
        let output =
            sandbox.kubectl(&["exec", "db-1", "--", "df", "-BM", "--output=size", "/data"]).await?;
        anyhow::Ok(
            output
                .lines()
                .last()
                .unwrap_or_default()
                .trim()
                .trim_end_matches('M')
                .parse::<u64>()?,
        )
    };
    assert!(mebibytes().await.unwrap() <= 400);
    db.edit(json!({"storage": {"size": "1G"}})).await;
    eventually("the volume to grow", async || {
        ensure!(mebibytes().await? > 800);
        Ok(())
    })
    .await;
    db.fill_disk("db-1", 85).await;
    db.wait_for("DiskPressure", "Data", "raise spec.storage.size").await;
    db.edit(json!({"storage": {"size": "500Mi"}})).await;
    db.wait_for("Progressing", "StorageNotChanged", "the volumes keep their").await;

    db.edit(json!({"storage": {"growTo": "1200Mi"}})).await;
    db.wait_for("DiskPressure", "Room", "").await;
    db.settled().await;
    assert!(db.status().await["notes"].to_string().contains("1200Mi"));
    assert!((1100..=1200).contains(&mebibytes().await.unwrap()));
}

#[tokio::test]
async fn the_lab_has_no_way_out() {
    let _sandbox = Sandbox::shared().await;
    let links = cmd!("ip", "-brief", "link").read().unwrap();
    let names = links.lines().filter_map(|line| line.split(['@', ' ']).next());
    let wired: Vec<_> = names
        .filter(|name| links.lines().any(|line| line.starts_with(name) && line.contains(",UP")))
        .collect();
    assert!(wired.iter().all(|name| ["lo", "br0", "n1", "n2", "n3"].contains(name)), "{links}");
    assert_eq!(cmd!("ip", "route", "show", "default").read().unwrap(), "");
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn nine_instances_start_and_a_commit_is_on_five() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox
            .settled_database("db", json!({"instances": 9, "storage": {"size": "500Mi"}}))
            .await;
        db.wait_for("Durable", "Replicated", "5 volumes").await;
        db.judge().await.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_database_whose_volumes_are_gone_does_not_start_empty() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        sandbox.kubectl(&["delete", "pvc", "db-1", "--wait=false"]).await.unwrap();
        db.wait_for("Progressing", "LastCopy", "db-1").await;
        sandbox.delete("pod", "db-1").await;
        db.wait_for("Ready", "VolumesLost", "--in-place").await;
    }
}
