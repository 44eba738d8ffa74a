//! Logical replication through failovers.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use holdfast_tests::{Database, Login, Sandbox, Subject, eventually};
use nix::sys::signal::Signal;
use serde_json::json;

/// A database that copies the source's ledger by a subscription, as any consumer of a slot would.
#[derive(Clone)]
struct Subscriber(Login);

impl Subscriber {
    async fn has_all_of(&self, source: &Database<'_>) {
        const WRITES: &str = "SELECT id FROM ledger";
        let wanted = BTreeSet::from_iter(source.sql(WRITES).await);
        eventually("the subscriber to have every write", async || -> Result<()> {
            let found = BTreeSet::from_iter(self.0.query(WRITES).await?);
            ensure!(wanted.is_subset(&found), "it lacks {}", wanted.difference(&found).count());
            Ok(())
        })
        .await;
    }
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_subscriber_misses_nothing_through_a_lost_node_and_a_switchover() {
        let sandbox = Sandbox::alone().await;
        let fields = json!({
            "parameters": {"wal_level": "logical"},
            "users": [{"name": "capture", "attributes": ["REPLICATION"], "memberOf": ["pg_read_all_data"]}],
        });
        let db = sandbox.start_database("db", fields).await;
        let users = json!([{"name": "app", "attributes": ["SUPERUSER"]}]);
        let parameters = json!({"wal_receiver_timeout": "3s"});
        let sink = sandbox
            .settled_database(
                "sink",
                json!({"instances": 1, "users": users, "parameters": parameters}),
            )
            .await;
        db.settled().await;
        if db.node_of(&db.primary().await).await == sink.node_of("sink-1").await {
            sandbox.holdfast(&["switchover", "db"]).await.unwrap();
            db.settled().await;
        }
        let (judge, subscriber) = (db.judge().await, Subscriber(sink.login().await));
        subscriber.0.prepare().await.unwrap();
        db.sql("CREATE PUBLICATION writes FOR TABLE ledger").await;
        let secret = serde_json::from_value::<k8s_openapi::api::core::v1::Secret>(
            sandbox.get("Secret", "db-user-capture").await.unwrap(),
        );
        let password =
            String::from_utf8(secret.unwrap().data.unwrap().remove("password").unwrap().0).unwrap();
        let host = db.service_address("db-rw").await;
        let connection =
            format!("host={host} user=capture password={password} dbname=app connect_timeout=2");
        sink.sql(&format!(
            "CREATE SUBSCRIPTION feed CONNECTION '{connection}' PUBLICATION writes WITH (failover)"
        ))
        .await;
        db.wait_for("SlotsSynced", "Synced", "feed").await;

        let primary = db.primary().await;
        let node = db.node_of(&primary).await;
        sandbox.power_off(node).await;
        db.successor_of(&primary).await;
        judge.writes_flow().await;
        db.wait_for("SlotsSynced", "Paused", &format!("until {primary} streams again")).await;
        sandbox.power_on(node).await;
        db.settled().await;
        db.wait_for("SlotsSynced", "Synced", "feed").await;
        subscriber.has_all_of(&db).await;

        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        db.settled().await;
        db.wait_for("SlotsSynced", "Synced", "feed").await;
        let primary = db.primary().await;
        db.server(&primary).await.signal(Signal::SIGKILL);
        db.successor_of(&primary).await;
        judge.assert_nothing_lost().await;
        subscriber.has_all_of(&db).await;

        let plain = "SELECT pg_create_logical_replication_slot('plain', 'pgoutput')";
        db.sql_in(&db.primary().await, plain).await.unwrap();
        db.wait_for("SlotsSynced", "NotFailoverSlot", "a failover loses plain").await;
        db.edit(json!({"version": "18"})).await;
        db.wait_for("Progressing", "UpgradeRefused", "logical replication slots").await;
    }

    #[tokio::test]
    async fn a_restored_subscriber_takes_nothing_from_its_sources_slot() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let users = json!([{"name": "app", "attributes": ["SUPERUSER"]}]);
        let fields =
            json!({"instances": 1, "users": users, "parameters": {"wal_level": "logical"}});
        let db = sandbox.start_database("db", fields.clone()).await;
        let sink = sandbox.archived_database("sink", fields).await;
        db.settled().await;
        let (uri, table) = (
            sandbox.entries("db-app").await.remove("uri").unwrap(),
            "CREATE TABLE ledger (id int)",
        );
        db.sql(&format!("{table}; CREATE PUBLICATION writes FOR TABLE ledger")).await;
        sink.sql(table).await;
        sink.sql(&format!("CREATE SUBSCRIPTION feed CONNECTION '{uri}' PUBLICATION writes")).await;
        sink.archived().await;

        let copy = sink.copy("rescue", &[]).await.unwrap();
        assert_eq!(copy.sql("SELECT subenabled FROM pg_subscription").await, ["f"]);
        assert!(copy.status().await["notes"].to_string().contains("from the source: feed"));
        sink.sql("ALTER SUBSCRIPTION feed DISABLE").await;
        db.sql("INSERT INTO ledger SELECT generate_series(1, 100)").await;
        sink.sql("ALTER SUBSCRIPTION feed ENABLE").await;
        Subscriber(sink.login().await).has_all_of(&db).await;
        assert_eq!(copy.sql("SELECT count(*) FROM ledger").await, ["0"]);
    }
}
