//! Snapshots of any application's volume.

use anyhow::{Context, ensure};
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::images::TOOLBOX;
use xtask::shell::Run;

use super::{class, get, install, names, request, wait_for_snapshots};
use crate::admission::assert_refused;

const FILES: (&str, &str) = ("PersistentVolumeClaim", "files");

fn claim(name: &str, mut spec: Value) -> Value {
    (spec["accessModes"], spec["resources"]) =
        (json!(["ReadWriteOnce"]), json!({"requests": {"storage": "300Mi"}}));
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// Makes a claim, and returns what a script prints in it.
async fn on_new_claim(sandbox: &Sandbox, name: &str, spec: Value, script: &str) -> String {
    sandbox.apply(claim(name, spec)).await;
    sandbox.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "restartPolicy": "Never",
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "fsGroup": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "script",
            "image": format!("{}:{}", TOOLBOX.0, TOOLBOX.1),
            "command": ["/bin/busybox", "sh", "-ec", script],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}],
    }})).await;
    sandbox
        .kubectl(&["wait", "pod", name, "--for=jsonpath={.status.phase}=Succeeded", "--timeout=3m"])
        .await
        .unwrap();
    sandbox.kubectl(&["logs", name]).await.unwrap()
}

#[tokio::test]
async fn a_claim_gets_a_schedule_a_drill_and_retention_that_counts_only_ready_snapshots() {
    let sandbox = Sandbox::shared().await;
    let target = json!({"kind": FILES.0, "name": FILES.1});
    let mut spec = json!({"target": target, "schedule": "@every 3s", "retention": {"count": 2}});
    assert_refused(
        &sandbox,
        Sandbox::manifest("BackupSchedule", "s", spec.clone()),
        &["set method to Snapshot"],
    )
    .await;
    tokio::join!(
        install(&sandbox),
        on_new_claim(&sandbox, "files", json!({}), "umask 077; echo kept >/data/note")
    );
    spec["method"] = json!("Snapshot");
    sandbox.apply(Sandbox::manifest("BackupSchedule", "s", spec)).await;
    sandbox.wait_for("BackupSchedule", "s", "Verified", "DrillPassed", "read every file").await;
    let status = sandbox.get("BackupSchedule", "s").await.unwrap()["status"].take();
    let drilled = status["lastDrill"]["backup"].as_str().unwrap();
    assert!(!status["conditions"].to_string().contains("no right"), "{status}");
    sandbox.gone("Backup", drilled).await;

    let stuck = class(&sandbox, "stuck", json!({"readyAfter": "9999"})).await;
    sandbox.patch("backupschedule", "s", json!({"spec": {"snapshotClassName": stuck}})).await;
    let last = eventually("a run with that class", async || {
        let backups = sandbox.list("backups").await?;
        let found = backups
            .iter()
            .find(|backup| backup["spec"]["snapshotClassName"] == stuck)
            .context("there is none")?;
        Ok(found["metadata"]["name"].as_str().unwrap().to_owned())
    });
    let last = last.await;
    sandbox
        .wait_for("Backup", &last, "Completed", "Running", "waits for the driver to make it ready")
        .await;
    sandbox.wait_for("BackupSchedule", "s", "Ready", "WaitingForBackup", &last).await;
    let kept = eventually("two good snapshots, and the one that is not ready", async || {
        let kept = names(&sandbox, "volumesnapshots").await?;
        ensure!(kept.len() == 3 && kept == names(&sandbox, "backups").await?, "{kept:?}");
        Ok(kept)
    });
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": kept.await[0]});
    assert_eq!(
        on_new_claim(
            &sandbox,
            "again",
            json!({"dataSource": source}),
            "read line </data/note; echo $line"
        )
        .await,
        "kept\n"
    );

    sandbox
        .patch("backupschedule", "s", json!({"spec": {"snapshotClassName": null, "suspend": true}}))
        .await;
    sandbox.wait_for("BackupSchedule", "s", "Ready", "Suspended", "").await;
    sandbox
        .kubectl(&["delete", "pod/files", "pvc/files", &format!("backup/{last}")])
        .await
        .unwrap();
    on_new_claim(&sandbox, "files", json!({}), "true").await;
    sandbox.patch("backupschedule", "s", json!({"spec": {"suspend": false}})).await;
    sandbox
        .wait_for(
            "BackupSchedule",
            "s",
            "Pruned",
            "Pruned",
            "2 snapshots are kept. 2 more are of earlier data",
        )
        .await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_drivers_error_or_a_missing_class_fails_the_backup_and_only_delete_removes_a_snapshot()
     {
        let sandbox = Sandbox::shared().await;
        install(&sandbox).await;
        let hiccup =
            class(&sandbox, "hiccup", json!({"error": "try again", "errorFor": "2"})).await;
        request(&sandbox, "kept", FILES, json!({"snapshotClassName": hiccup})).await;
        sandbox.wait_for("Backup", "kept", "Completed", "WaitingForClaim", "files").await;
        on_new_claim(&sandbox, "files", json!({}), "true").await;
        sandbox.wait_for("Backup", "kept", "Completed", "Stored", "").await;

        let broken = class(&sandbox, "broken", json!({"error": "the array is full"})).await;
        request(&sandbox, "refused", FILES, json!({"snapshotClassName": broken})).await;
        request(&sandbox, "unknown", FILES, json!({"snapshotClassName": "none"})).await;
        request(&sandbox, "doomed", FILES, json!({"deletionPolicy": "Delete"})).await;
        let volume = sandbox.namespace.clone();
        sandbox.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": {
            "capacity": {"storage": "300Mi"}, "accessModes": ["ReadWriteOnce"], "csi": {"driver": "other.test", "volumeHandle": "a"},
        }})).await;
        sandbox
            .apply(claim("foreign", json!({"storageClassName": "", "volumeName": volume})))
            .await;
        sandbox.afterwards(move || cmd!("kubectl", "delete", "pv", volume, "--wait=false").run());
        request(&sandbox, "foreign", (FILES.0, "foreign"), json!({})).await;
        for (name, cause) in [
            ("unknown", "set snapshotClassName to one of"),
            ("refused", "the array is full"),
            ("foreign", "no VolumeSnapshotClass for the driver other.test"),
        ] {
            sandbox.wait_for("Backup", name, "Completed", "Failed", cause).await;
        }
        sandbox.wait_for("Backup", "doomed", "Completed", "Stored", "").await;
        wait_for_snapshots(&sandbox, &["doomed", "kept"]).await;
        assert!(
            get(&sandbox, &["volumesnapshot/kept"]).await.unwrap()["metadata"]["ownerReferences"]
                .is_null()
        );

        sandbox.kubectl(&["delete", "backup", "kept", "doomed"]).await.unwrap();
        wait_for_snapshots(&sandbox, &["kept"]).await;
        request(&sandbox, "kept", FILES, json!({})).await;
        sandbox
            .wait_for("Backup", "kept", "Completed", "Failed", "give the Backup another name")
            .await;
        wait_for_snapshots(&sandbox, &["kept"]).await;
    }
}
