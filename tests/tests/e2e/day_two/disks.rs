//! Volumes that fill, and volumes that are replaced.

use anyhow::ensure;
use axum::http::StatusCode;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::gateway::{Gateway, Treatment};
use holdfast_tests::{Database, Sandbox, etcd, eventually};
use serde_json::json;
use xtask::cmd;
use xtask::lab::volumes::PROVISIONER;
use xtask::shell::Run;

use super::{Writer, uids};

/// Adds a megabyte that does not compress.
async fn write_much(db: &Database<'_>) -> anyhow::Result<()> {
    if db.kind == Kind::Etcd {
        let value = Vec::from_iter(std::iter::repeat_with(rand::random::<u8>).take(1 << 20));
        let pair = (format!("much-{}", rand::random::<u64>()), value.into());
        return etcd::put(&db.kv().await.client()?, [pair]).await.map(drop);
    }
    let statements = db.by_engine(
        "CREATE TABLE IF NOT EXISTS much (t text); INSERT INTO much SELECT md5(random()::text) FROM generate_series(1, 20000)",
        "CREATE TABLE IF NOT EXISTS much (n serial, t longblob); INSERT INTO much (t) VALUES (repeat(random_bytes(1000), 1000))",
    );
    db.login().await.query(statements).await.map(drop)
}

/// It goes on filling, since the server and then the file system may still be freeing old log.
async fn fill_until_blamed(db: &Database<'_>, pod: &str, reason: &str, words: &str) {
    eventually(reason, async || {
        db.fill_disk(pod, 85).await;
        let found = db.sandbox.condition(&db.kind.to_string(), "db", "DiskPressure").await?;
        ensure!(found["reason"] == reason && found["message"].to_string().contains(words), found);
        Ok(())
    })
    .await;
}

async fn full_disks_lose_nothing_and_a_resize_cures_them(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let (writer, claims) = (Writer::start(&db).await, uids(&sandbox, "pvc").await);
    for pod in claims.keys() {
        db.fill_disk(pod, 100).await;
    }
    db.wait_for("DiskPressure", "Data", "raise spec.storage.size").await;
    assert!(sandbox.events("DiskPressure").await.contains("has filled"));
    let overfill = eventually("the database to stop taking writes", async || {
        let attempt =
            tokio::time::timeout(std::time::Duration::from_secs(10), write_much(&db)).await;
        ensure!(!matches!(attempt, Ok(Ok(()))), "it still takes them");
        Ok(())
    });
    overfill.await;

    db.edit(json!({"storage": {"size": "2Gi"}})).await;
    db.wait_for("DiskPressure", "Room", "").await;
    eventually("writes", async || write_much(&db).await).await;
    db.settled().await;
    writer.assert_nothing_lost().await;
    assert_eq!(uids(&sandbox, "pvc").await, claims);
}

async fn a_server_starts_on_a_full_volume(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({"instances": 1})).await;
    let (agent, server) = (db.agent("db-1").await, db.server("db-1").await);
    let reserve = agent.path("/data/holdfast.start-reserve");
    write_much(&db).await.unwrap();
    let held = reserve.metadata().unwrap().len();

    // What the server frees as it dies is taken too.
    agent.pause(&sandbox);
    server.signal(Signal::SIGKILL);
    server.ended().await;
    db.fill_disk("db-1", 100).await;
    agent.signal(Signal::SIGCONT);
    eventually("the data to be read", async || match kind {
        Kind::Etcd => db.kv().await.try_pairs("much-", 0).await.map(drop),
        _ => db.login().await.query("SELECT count(*) FROM much").await.map(drop),
    })
    .await;
    assert!(reserve.metadata().unwrap().len() < held);

    db.edit(json!({"storage": {"size": "2Gi"}})).await;
    eventually("the reserve to be held again", async || {
        ensure!(reserve.metadata()?.len() > held);
        Ok(())
    })
    .await;
    eventually("writes", async || write_much(&db).await).await;
}

async fn a_lone_instance_moves_to_another_class_which_refuses_to_grow(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let (class, doomed) = (sandbox.namespace.clone(), sandbox.namespace.clone());
    sandbox.apply(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": class},
                         "provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer"})).await;
    sandbox.afterwards(move || cmd!("kubectl", "delete", "storageclass", doomed).run());
    let db = sandbox
        .start_database(
            "db",
            json!({"instances": 1, "storage": {"size": "1Gi", "className": "misspelt"}}),
        )
        .await;
    db.wait_for("Ready", "Creating", "Unschedulable").await;
    db.edit(json!({"storage": {"className": "lab"}})).await;
    db.settled().await;
    let writer = Writer::start(&db).await;

    db.edit(json!({"storage": {"className": class}})).await;
    db.settled().await;
    writer.assert_nothing_lost().await;
    let claims = sandbox.list("pvc").await.unwrap();
    assert_eq!(
        Vec::from_iter(claims.iter().map(|claim| &claim["spec"]["storageClassName"])),
        [&json!(class)]
    );

    let before = uids(&sandbox, "pvc").await;
    db.edit(json!({"storage": {"size": "2Gi"}})).await;
    db.wait_for("Progressing", "StorageNotChanged", "db-1 cannot grow").await;
    db.edit(json!({"storage": {"size": "1Gi"}})).await;
    db.settled().await;
    assert_eq!(uids(&sandbox, "pvc").await, before);
}

async fn a_broken_archive_is_named_as_the_cause(kind: Kind) {
    let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
    sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
    let size = if kind == Kind::MySQL { "1G" } else { "400Mi" };
    let db =
        sandbox.archived_database("db", json!({"instances": 1, "storage": {"size": size}})).await;
    let writer = Writer::start(&db).await;
    gateway.treat(|_| Treatment::Refuse(StatusCode::FORBIDDEN));
    db.churn("db-1", db.by_engine(4, 60)).await;
    fill_until_blamed(&db, "db-1", "Archive", "see the condition Recoverable").await;
    db.edit(json!({"storage": {"growTo": "1500Mi"}})).await;
    db.wait_for("DiskPressure", "Room", "").await;
    assert!(sandbox.events("Growing").await.contains("db-1 grows to"));
    if kind == Kind::Postgres {
        // Twice the volume's size.
        db.churn("db-1", 64).await;
    }
    gateway.treat(|_| Treatment::Pass);
    db.recoverable().await;
    writer.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    on_all_engines!(
        full_disks_lose_nothing_and_a_resize_cures_them,
        a_server_starts_on_a_full_volume,
        a_lone_instance_moves_to_another_class_which_refuses_to_grow
    );

    mod archive {
        on_each_engine!(core: [a_broken_archive_is_named_as_the_cause]);
        use super::a_broken_archive_is_named_as_the_cause;
    }

    #[tokio::test]
    async fn three_instances_move_to_smaller_volumes_and_a_slot_that_fills_one_is_named() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let writer = Writer::start(&db).await;
        db.edit(json!({"storage": {"size": "500Mi"}})).await;
        db.settled().await;
        writer.assert_nothing_lost().await;
        for claim in sandbox.list("pvc").await.unwrap() {
            assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "500Mi");
        }

        let primary = db.primary().await;
        db.sql_in(&primary, "SELECT pg_create_physical_replication_slot('forgotten', true)")
            .await
            .unwrap();
        db.churn(&primary, 4).await;
        fill_until_blamed(&db, &primary, "Slot", "the replication slot forgotten").await;
    }
}
