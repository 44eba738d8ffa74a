//! What a spec adds to pods and Services, and what a GitOps tool sees.

use anyhow::ensure;
use holdfast_tests::{Sandbox, eventually};
use serde_json::json;
use xtask::cmd;
use xtask::lab::images::TOOLBOX;
use xtask::shell::Run;

use super::uids;
use crate::admission::assert_refused;

#[tokio::test]
async fn a_template_and_services_are_followed_and_a_bad_one_replaces_no_pod() {
    let sandbox = Sandbox::shared().await;
    let tool = |name: &str, script: &str| {
        json!({"name": name, "image": format!("{}:{}", TOOLBOX.0, TOOLBOX.1), "command": ["/bin/busybox", "sh", "-c", script],
               "volumeMounts": [{"name": "notes", "mountPath": "/notes"}]})
    };
    let server = json!({"name": "database", "env": [{"name": "TEAM", "value": "shop"}], "volumeMounts": [{"name": "notes", "mountPath": "/notes"}]});
    let template = json!({"metadata": {"labels": {"team": "shop"}}, "spec": {
        "nodeSelector": {"kubernetes.io/hostname": "n2"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "pull"}],
        "volumes": [{"name": "notes", "emptyDir": {}}],
        "initContainers": [tool("prepare", "echo hello >/notes/note")],
        "containers": [tool("side", "trap exit TERM; /bin/busybox sleep 9999 & wait"), server],
    }});
    let service = json!({"type": "LoadBalancer", "annotations": {"lb": "inner"}, "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    let mut manifest = Sandbox::postgres_manifest(
        "db",
        json!({
            "instances": 1, "podTemplate": template, "service": service, "readService": {"type": "NodePort"},
            "storage": {"size": "1024Mi"}, "maintenanceWindows": [], "paused": false, "parameters": {"log_temp_files": 0, "jit": false},
        }),
    );
    manifest["metadata"]["labels"] = json!({"app.kubernetes.io/instance": "tracked"});
    manifest["metadata"]["annotations"] = json!({"argocd.argoproj.io/tracking-id": "tracked"});
    sandbox.apply(manifest.clone()).await;
    let db = sandbox.database("db");
    db.settled().await;

    let seen =
        sandbox.kubectl(&["exec", "db-1", "--", "sh", "-c", "echo $TEAM $(cat /notes/note)"]).await;
    assert_eq!(seen.unwrap(), "shop hello\n");
    let pod = db.pod("db-1").await;
    assert_eq!(
        [
            &pod["spec"]["nodeName"],
            &pod["metadata"]["labels"]["team"],
            &pod["spec"]["imagePullSecrets"][0]["name"]
        ],
        ["n2", "shop", "pull"]
    );
    let write = sandbox.get("Service", "db-rw").await.unwrap();
    assert_eq!(
        [&write["spec"]["loadBalancerSourceRanges"][0], &write["metadata"]["annotations"]["lb"]],
        ["10.0.0.0/8", "inner"]
    );
    assert_eq!(sandbox.get("Service", "db-ro").await.unwrap()["spec"]["type"], "NodePort");

    let children = "pods,pvc,services,secrets,configmaps,serviceaccounts,roles,rolebindings,pdb";
    assert!(
        !sandbox.kubectl(&["get", children, "--output=json"]).await.unwrap().contains("tracked")
    );
    let drift = cmd!("kubectl", "--namespace", sandbox.namespace, "diff", "--filename=-")
        .feed(&manifest.to_string());
    assert_eq!(drift.unwrap(), "");

    let before = uids(&sandbox, "pods").await;
    for (spec, reason, words) in [
        (json!({"tolerations": [{"kee": "a"}]}), "PodRefused", "kee"),
        (
            json!({"tolerations": null, "securityContext": {"runAsNonRoot": false}}),
            "PodRefused",
            "PodSecurity",
        ),
        (
            json!({"volumes": [{"name": "notes", "hostPath": {"path": "/"}}]}),
            "InvalidSpec",
            "hostPath",
        ),
    ] {
        db.edit(json!({"podTemplate": {"spec": spec}})).await;
        db.wait_for("Progressing", reason, words).await;
    }
    let quota = json!({"hard": {"pods": 1, "requests.ephemeral-storage": "1Mi"}});
    sandbox.apply(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": quota})).await;
    eventually("the quota to count", async || {
        ensure!(sandbox.get("ResourceQuota", "q").await?["status"]["used"]["pods"] == "1");
        Ok(())
    })
    .await;
    db.edit(json!({"podTemplate": null, "resources": {"requests": {"ephemeral-storage": "2Mi"}}}))
        .await;
    db.wait_for("Progressing", "PodRefused", "exceeded quota").await;
    assert_eq!(uids(&sandbox, "pods").await, before);

    // The quota has room for one pod, which the old one gives up.
    db.edit(json!({"resources": null, "service": null, "readService": null})).await;
    db.settled().await;
    assert_eq!(db.pod("db-1").await["spec"]["containers"].as_array().unwrap().len(), 1);
    let write = sandbox.get("Service", "db-rw").await.unwrap();
    assert!(
        write["spec"]["type"] == "ClusterIP" && write["metadata"]["annotations"]["lb"].is_null()
    );
    assert_eq!(db.sql("SELECT 1").await, ["1"]);
}

#[tokio::test]
async fn a_wrong_field_is_refused_with_its_mend() {
    let sandbox = Sandbox::shared().await;
    for (fields, words) in [
        (
            json!({"podTemplate": {"spec": {"serviceAccountName": "admin"}}}),
            ["serviceAccountName", "cannot be set"],
        ),
        (
            json!({"storage": {"size": "2Gi", "growTo": "1Gi"}}),
            ["spec.storage.growTo", "at least the size"],
        ),
        (
            json!({"service": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}),
            ["spec.service", "set type to LoadBalancer"],
        ),
        (
            json!({"service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.1"]}}),
            ["SourceRanges[0]", "prefix length"],
        ),
        (
            json!({"maintenanceWindows": [{"schedule": "Saturday", "duration": "1h"}]}),
            ["[0].schedule", "five cron fields"],
        ),
    ] {
        assert_refused(&sandbox, Sandbox::postgres_manifest("db", fields), &words).await;
    }
}

#[tokio::test]
async fn an_object_that_cannot_be_decoded_holds_up_no_other() {
    let sandbox = Sandbox::shared().await;
    let backup = |name| {
        Sandbox::manifest("Backup", name, json!({"target": {"kind": "Postgres", "name": "db"}}))
    };
    sandbox.apply(backup("broken")).await;
    sandbox.wait_for("Backup", "broken", "Completed", "WaitingForDatabase", "").await;
    // The API server takes this time, which is later than any that Holdfast can hold.
    let status = r#"--patch={"status": {"startedAt": "9999-12-31T23:59:59Z"}}"#;
    sandbox
        .kubectl(&["patch", "backup/broken", "--subresource=status", "--type=merge", status])
        .await
        .unwrap();
    let stored = sandbox.get("Backup", "broken").await.unwrap();
    assert!(serde_json::from_value::<holdfast_api::Backup>(stored).is_err());
    sandbox.apply(backup("sound")).await;
    let nested = |levels: usize| {
        let affinity = (4..levels).fold(json!("its content"), |inner, _| json!({"a": inner}));
        json!({"restore": {"backup": "none"}, "podTemplate": {"spec": {"affinity": affinity}}})
    };
    sandbox.start_database("deep", nested(140)).await;
    let next = sandbox.start_database("next", nested(120)).await;
    next.wait_for("Ready", "WaitingForBackup", "").await;
    sandbox.wait_for("Backup", "sound", "Completed", "WaitingForDatabase", "").await;

    let log = eventually("the operator's log to name it", async || {
        let log = sandbox.operator_log().await?;
        let place = format!(r#""namespace":"{}","object":"deep""#, sandbox.namespace);
        ensure!(log.contains(&place));
        Ok(log)
    });
    assert!(!log.await.contains("its content"));
}
