//! Maintenance windows, restarts, pauses and hibernation.

use holdfast_api::database::Kind;
use holdfast_tests::Sandbox;
use serde_json::json;

use super::{Writer, uids, window_in};

async fn a_change_waits_for_its_window_or_the_end_of_a_pause_and_hibernation_loses_nothing(
    kind: Kind,
) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox
        .settled_database(
            "db",
            json!({"maintenanceWindows": window_in(300), "deletionPolicy": "Delete"}),
        )
        .await;
    let (writer, first) = (Writer::start(&db).await, uids(&sandbox, "pods").await);
    db.edit(json!({"podTemplate": {"metadata": {"labels": {"team": "a"}}}})).await;
    db.wait_for("Progressing", "WaitingForWindow", "opens at").await;
    assert_eq!(uids(&sandbox, "pods").await, first);

    db.edit(
        json!({"paused": true, "maintenanceWindows": window_in(-1), "deletionPolicy": "Retain"}),
    )
    .await;
    db.wait_for("Progressing", "Paused", "").await;
    let data = sandbox.kubectl(&["get", "pvc,secrets", "--output=json"]).await.unwrap();
    assert!(!data.contains("ownerReferences"), "{data}");
    sandbox.delete("pod", &db.primary().await).await;
    db.wait_for("Healthy", "Degraded", "waiting for its pod").await;
    writer.assert_nothing_lost().await;
    assert_eq!(uids(&sandbox, "pods").await.len(), 2);
    let refusal = sandbox.holdfast(&["restart", "db"]).await.unwrap_err().to_string();
    assert!(refusal.contains("set spec.paused to false"), "{refusal}");

    db.edit(json!({"paused": false})).await;
    db.settled().await;
    let (rolled, claims) = (uids(&sandbox, "pods").await, uids(&sandbox, "pvc").await);
    assert!(first.iter().all(|(pod, uid)| rolled[pod] != *uid));

    db.edit(json!({"hibernated": true})).await;
    db.wait_for("Progressing", "Hibernated", "").await;
    db.wait_for("Ready", "Hibernated", "").await;
    assert!(uids(&sandbox, "pods").await.is_empty());
    db.edit(json!({"hibernated": false})).await;
    db.settled().await;
    writer.assert_nothing_lost().await;
    assert_eq!(uids(&sandbox, "pvc").await, claims);
}

mod long_tail {
    use super::*;

    on_all_engines!(
        a_change_waits_for_its_window_or_the_end_of_a_pause_and_hibernation_loses_nothing
    );

    #[tokio::test]
    async fn a_restart_waits_for_no_window_and_a_window_opens_by_itself() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox
            .settled_database("db", json!({"instances": 2, "maintenanceWindows": window_in(300)}))
            .await;
        let (writer, first) = (Writer::start(&db).await, uids(&sandbox, "pods").await);
        sandbox.holdfast(&["restart", "db", "--timeout=3m"]).await.unwrap();
        let restarted = uids(&sandbox, "pods").await;
        assert!(first.iter().all(|(pod, uid)| restarted[pod] != *uid));

        db.edit(
            json!({"maintenanceWindows": window_in(1), "parameters": {"max_connections": 120}}),
        )
        .await;
        db.settled().await;
        assert_eq!(db.sql("SHOW max_connections").await, ["120"]);

        // Down and up again in one moment.
        for instances in [1, 2] {
            db.edit(json!({"instances": instances})).await;
        }
        db.settled().await;
        writer.assert_nothing_lost().await;
    }
}
