//! Other people's admission webhooks, which change Holdfast's objects and hold its writes up.

mod long_tail {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    use holdfast_tests::Sandbox;
    use holdfast_tests::faults::Signal;
    use holdfast_tests::webhook::Webhook;
    use serde_json::{Value, json};

    #[tokio::test]
    async fn a_slow_one_that_adds_a_label_stops_no_failover() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let (judge, primary) = (db.judge().await, db.primary().await);
        let label =
            |_: &Value| json!([{"op": "add", "path": "/metadata/labels/team", "value": "shop"}]);
        let _webhook = Webhook::start(
            &sandbox,
            "UPDATE",
            &["configmaps", "services"],
            Duration::from_secs(3),
            label,
        )
        .await;
        holdfast_tests::eventually("the webhook to be called", async || {
            let trial = [
                "annotate",
                "service/db-ro",
                "a=b",
                "--dry-run=server",
                "--output=jsonpath={.metadata.labels.team}",
            ];
            anyhow::ensure!(sandbox.kubectl(&trial).await? == "shop");
            Ok(())
        })
        .await;

        db.agent(&primary).await.pause(&sandbox);
        db.server(&primary).await.signal(Signal::SIGKILL);
        db.successor_of(&primary).await;
        judge.assert_nothing_lost().await;
        assert_eq!(
            sandbox.get("Service", "db-rw").await.unwrap()["metadata"]["labels"]["team"],
            "shop"
        );
    }

    #[tokio::test]
    async fn one_that_protects_an_unwanted_pooler_holds_up_no_repair() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 1, "pooler": {"instances": 1}});
        let db = sandbox.settled_database("db", fields).await;
        let has_relented = Arc::new(AtomicBool::new(false));
        let asked = has_relented.clone();
        let protect = move |_: &Value| match asked.load(Ordering::SeqCst) {
            true => json!([]),
            false => json!("it is protected"),
        };
        let _webhook =
            Webhook::start(&sandbox, "DELETE", &["services"], Duration::ZERO, protect).await;
        holdfast_tests::eventually("the webhook to be called", async || {
            let trial = ["delete", "service/db-pooler", "--dry-run=server"];
            anyhow::ensure!(sandbox.kubectl(&trial).await.is_err());
            Ok(())
        })
        .await;

        db.edit(json!({"pooler": null})).await;
        db.wait_for("Progressing", "ApplyFailed", "it is protected").await;
        sandbox.delete("pod", "db-1").await;
        holdfast_tests::eventually("a new pod", async || db.sql_in("db-1", "SELECT 1").await).await;

        has_relented.store(true, Ordering::SeqCst);
        sandbox.gone("Deployment", "db-pooler").await;
        db.settled().await;
    }

    #[tokio::test]
    async fn a_sidecar_that_comes_first_is_taken_for_no_container_of_holdfasts() {
        let sandbox = Sandbox::shared().await;
        let inject = |pod: &Value| {
            let sidecar = json!({
                "name": "a-proxy",
                "image": "docker.io/library/postgres:18",
                "command": ["timeout", "--foreground", "600", "sleep", "600"],
                "securityContext": pod["spec"]["containers"][0]["securityContext"],
            });
            json!([{"op": "add", "path": "/spec/containers/0", "value": sidecar}])
        };
        let _webhook = Webhook::start(&sandbox, "CREATE", &["pods"], Duration::ZERO, inject).await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        let pod = db.pod("db-1").await;
        assert_eq!(pod["spec"]["containers"][0]["name"], "a-proxy");
        assert_eq!(db.status().await["image"], pod["status"]["containerStatuses"][1]["imageID"]);
        db.back_up("proven", &["--verify"]).await.unwrap();
    }
}
