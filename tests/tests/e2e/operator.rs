//! Installing the operator, its Lease, and its health and metrics.

use anyhow::{Context, ensure};
use holdfast_tests::faults::{Process, Signal, operator_pods};
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};

const SYSTEM: &str = "--namespace=holdfast-system";

#[tokio::test]
async fn a_dry_run_prints_what_the_api_server_accepts() {
    let sandbox = Sandbox::shared().await;
    let print = async |extra: &[&str]| {
        sandbox
            .holdfast(
                &[&["install", "--image=example.com/holdfast:1", "--dry-run"], extra].concat(),
            )
            .await
            .unwrap()
    };
    let crds = |json: String| json.matches("\"CustomResourceDefinition\"").count();
    assert_eq!(
        [crds(print(&["-o=json"]).await), crds(print(&["-o=json", "--skip-crds"]).await)],
        [holdfast_api::crds().len(), 0]
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, print(&[]).await).unwrap();
    let path = file.path().to_string_lossy();
    let applied = sandbox
        .kubectl(&["apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", &path])
        .await
        .unwrap();
    let objects: Value = serde_json::from_str(&print(&["-o=json"]).await).unwrap();
    assert_eq!(applied.lines().count(), objects["items"].as_array().unwrap().len());
    assert_eq!(sandbox.kubectl(&["get", "deployments", "-o", "name"]).await.unwrap(), "");
}

#[tokio::test]
async fn the_controller_manager_has_checked_every_policy_against_the_schemas() {
    let sandbox = Sandbox::shared().await;
    eventually("its verdict", async || {
        let policies = sandbox.list("validatingadmissionpolicies").await?;
        let is_checked =
            |one: &Value| one["status"]["observedGeneration"] == one["metadata"]["generation"];
        ensure!(policies.len() == 5 && policies.iter().all(is_checked), "{policies:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn the_leader_serves_health_and_metrics() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.start_database("db", json!({"restore": {"backup": "none"}})).await;
    db.wait_for("Ready", "WaitingForBackup", "").await;
    let pod = sandbox.leading_operator().await.unwrap();
    assert_eq!(sandbox.page("holdfast-system", &pod, "healthz").await.unwrap(), "ok");
    let metrics = sandbox.page("holdfast-system", &pod, "metrics").await.unwrap();
    for line in [
        "holdfast_operator_leader 1",
        r#"holdfast_operator_reconciles_total{kind="Postgres",result="success"}"#,
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_standby_takes_over_from_a_paused_leader_which_then_steps_down() {
        let sandbox = Sandbox::alone().await;
        sandbox.change_operator(2, None).await;
        let (paused, _) = eventually("a leader", async || {
            let leader = sandbox.leading_operator().await?;
            operator_pods()
                .await?
                .into_iter()
                .find(|(pod, _)| *pod == leader)
                .context("there is none")
        })
        .await;
        let pod = sandbox.kubectl(&["get", SYSTEM, "pod", &paused, "-o", "json"]).await.unwrap();
        let process = Process::first_in(&serde_json::from_str(&pod).unwrap()).unwrap();
        process.pause(&sandbox);

        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        assert_ne!(sandbox.leading_operator().await.unwrap(), paused);
        process.signal(Signal::SIGCONT);
        eventually("the old leader to exit", async || {
            let log = sandbox.kubectl(&["logs", SYSTEM, &paused, "--previous"]).await?;
            ensure!(log.contains("another operator has taken the Lease"), log);
            Ok(())
        })
        .await;
        assert_ne!(sandbox.leading_operator().await.unwrap(), paused);
        db.settled().await;
    }
}
