//! The kind SnapshotController.

use anyhow::ensure;
use holdfast_api::csi;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};
use xtask::lab::images::SNAPSHOT_CONTROLLER;

use super::{CONTROLLER, apply_controller, get, install, uninstall};
use crate::admission::assert_refused;

const SYSTEM: &str = "--namespace=holdfast-system";
const NAME: &str = "holdfast-snapshot-controller";
const OBJECTS: &str =
    "deployment,poddisruptionbudget,serviceaccount,role,rolebinding,clusterrole,clusterrolebinding";
const SNAPSHOTS: &str = "crd/volumesnapshots.snapshot.storage.k8s.io";
const STATUS_FIELDS: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties";

async fn edit(sandbox: &Sandbox, spec: Value) {
    sandbox.patch(CONTROLLER, "cluster", json!({"spec": spec})).await;
}

async fn wait_for(sandbox: &Sandbox, condition: &str, reason: &str, text: &str) {
    sandbox.wait_for(CONTROLLER, "cluster", condition, reason, text).await;
}

async fn status(sandbox: &Sandbox) -> Value {
    sandbox.get(CONTROLLER, "cluster").await.unwrap()["status"].take()
}

async fn change(sandbox: &Sandbox, object: &str, steps: Value) {
    sandbox
        .kubectl(&["patch", SYSTEM, object, "--type=json", "--patch", &steps.to_string()])
        .await
        .unwrap();
}

async fn wait_for_value(sandbox: &Sandbox, object: &str, pointer: &str, wanted: Value) {
    eventually(&format!("{pointer} of {object} to be {wanted}"), async || {
        let live = get(sandbox, &[SYSTEM, object]).await?;
        let found = live.pointer(pointer).unwrap_or(&Value::Null);
        ensure!(*found == wanted, "it is {found}");
        Ok(())
    })
    .await;
}

async fn wait_for_objects(sandbox: &Sandbox, count: usize) {
    eventually(&format!("{count} objects"), async || {
        let found = sandbox
            .kubectl(&["get", SYSTEM, OBJECTS, NAME, "--ignore-not-found", "--output=name"])
            .await?;
        ensure!(found.lines().count() == count, found);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn it_is_installed_repaired_rolled_left_alone_and_removed() {
    let sandbox = Sandbox::alone().await;
    uninstall(&sandbox).await;
    assert_refused(
        &sandbox,
        Sandbox::manifest(CONTROLLER, "other", json!({})),
        &["set metadata.name to cluster"],
    )
    .await;
    install(&sandbox).await;
    wait_for(&sandbox, "Progressing", "UpToDate", "").await;
    let (repository, [first, second]) = SNAPSHOT_CONTROLLER;
    assert_eq!(
        (&status(&sandbox).await["version"], &status(&sandbox).await["readyReplicas"]),
        (&json!(first), &json!(2))
    );

    let (deployment, role) = (format!("deployment/{NAME}"), format!("clusterrole/{NAME}"));
    sandbox
        .kubectl(&[
            "delete",
            SYSTEM,
            "poddisruptionbudget,clusterrolebinding,role",
            NAME,
            "--wait=false",
        ])
        .await
        .unwrap();
    wait_for_objects(&sandbox, 7).await;
    let field = format!("{STATUS_FIELDS}/readyToUse");
    for (object, pointer, step, original) in [
        (&*deployment, "/spec/replicas", json!({"op": "replace", "value": 3}), json!(2)),
        (&deployment, "/spec/paused", json!({"op": "add", "value": true}), Value::Null),
        (&role, "/rules/0/verbs/0", json!({"op": "replace", "value": "delete"}), json!("get")),
        (
            SNAPSHOTS,
            &format!("{field}/type"),
            json!({"op": "replace", "value": "string"}),
            json!("boolean"),
        ),
    ] {
        let mut step: Value = step;
        step["path"] = json!(pointer);
        change(&sandbox, object, json!([step])).await;
        wait_for_value(&sandbox, object, pointer, original).await;
    }

    edit(&sandbox, json!({"image": format!("{repository}:missing")})).await;
    wait_for(&sandbox, "Degraded", "PodFailing", "missing").await;
    wait_for(&sandbox, "Upgradeable", "PodFailing", "").await;
    wait_for(&sandbox, "Available", "Running", "").await;
    assert_eq!(status(&sandbox).await["version"], first);
    edit(&sandbox, json!({"image": format!("{repository}:{second}"), "logLevel": "Trace"})).await;
    wait_for(&sandbox, "Progressing", "UpToDate", "").await;
    wait_for(&sandbox, "Upgradeable", "AsExpected", "").await;
    assert_eq!(status(&sandbox).await["version"], second);
    wait_for_value(
        &sandbox,
        &deployment,
        "/spec/template/spec/containers/0/args/0",
        json!("--v=6"),
    )
    .await;

    edit(&sandbox, json!({"managementState": "Unmanaged"})).await;
    wait_for(&sandbox, "Progressing", "Unmanaged", "").await;
    change(&sandbox, &deployment, json!([{"op": "replace", "path": "/spec/replicas", "value": 0}]))
        .await;
    wait_for(&sandbox, "Available", "NoPod", "").await;
    wait_for_value(&sandbox, &deployment, "/spec/replicas", json!(0)).await;

    let spec = json!({"source": {"persistentVolumeClaimName": "a"}});
    sandbox.apply(json!({"apiVersion": csi::snapshots().api_version, "kind": "VolumeSnapshot", "metadata": {"name": "s"}, "spec": spec})).await;
    edit(&sandbox, json!({"managementState": "Removed"})).await;
    wait_for(&sandbox, "Available", "Removed", "").await;
    wait_for_objects(&sandbox, 0).await;
    sandbox.kubectl(&["delete", CONTROLLER, "cluster", "--cascade=foreground"]).await.unwrap();
    get(&sandbox, &["volumesnapshot/s"]).await.unwrap();
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn without_the_wide_rights_it_says_how_to_give_them() {
        let sandbox = Sandbox::alone().await;
        uninstall(&sandbox).await;
        sandbox.reinstall(&[]).await;

        apply_controller(&sandbox).await;
        wait_for(&sandbox, "Degraded", "NotAllowed", "--manage-snapshot-controller").await;
        let account = "--as=system:serviceaccount:holdfast-system:holdfast";
        assert!(
            sandbox
                .kubectl(&[
                    "auth",
                    "can-i",
                    account,
                    "list",
                    "volumesnapshotcontents.snapshot.storage.k8s.io"
                ])
                .await
                .is_err()
        );
        assert!(
            sandbox.kubectl(&["auth", "can-i", account, "list", "clusterroles"]).await.is_err()
        );
        sandbox.kubectl(&["auth", "can-i", account, "list", "pods"]).await.unwrap();
    }

    #[tokio::test]
    async fn what_the_platform_has_is_left_alone_and_a_stored_version_is_kept() {
        let sandbox = Sandbox::alone().await;
        uninstall(&sandbox).await;
        let [mut newer, _, mut older] = csi::crds();
        newer.pointer_mut(STATUS_FIELDS).unwrap()["later"] = json!({"type": "string"});
        older["spec"]["versions"][0]["name"] = json!("v1beta1");
        for crd in [newer, older] {
            sandbox.try_apply(crd, &["--server-side"]).await.unwrap();
        }
        let image = format!("--image={}:v6", SNAPSHOT_CONTROLLER.0);
        sandbox.kubectl(&["create", "deployment", "theirs", &image, "--replicas=0"]).await.unwrap();
        apply_controller(&sandbox).await;
        wait_for(
            &sandbox,
            "Available",
            "ProvidedByPlatform",
            &format!("{}/theirs", sandbox.namespace),
        )
        .await;
        wait_for_objects(&sandbox, 0).await;
        assert!(
            get(&sandbox, &["crd/volumesnapshotcontents.snapshot.storage.k8s.io"]).await.is_err()
        );

        sandbox.delete("deployment", "theirs").await;
        edit(&sandbox, json!({"logLevel": "Debug"})).await;
        wait_for(
            &sandbox,
            "Available",
            "Running",
            "newer than Holdfast's, and are left alone: volumesnapshots.",
        )
        .await;
        wait_for(&sandbox, "Upgradeable", "OldVersionStored", "volumesnapshotclasses").await;
        wait_for_value(
            &sandbox,
            SNAPSHOTS,
            &format!("{STATUS_FIELDS}/later/type"),
            json!("string"),
        )
        .await;
        let classes = "crd/volumesnapshotclasses.snapshot.storage.k8s.io";
        wait_for_value(&sandbox, classes, "/status/storedVersions", json!(["v1beta1", "v1"])).await;

        sandbox.kubectl(&["create", "deployment", "late", &image, "--replicas=0"]).await.unwrap();
        edit(&sandbox, json!({"logLevel": "Trace"})).await;
        wait_for(&sandbox, "Degraded", "SecondController", "/late").await;
        wait_for_objects(&sandbox, 7).await;
        let spec = json!({"renewTime": format!("{:.6}", jiff::Timestamp::now())});
        sandbox.apply(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "snapshot-controller-leader"}, "spec": spec})).await;
        edit(&sandbox, json!({"logLevel": "Normal"})).await;
        wait_for(&sandbox, "Available", "ProvidedByPlatform", "the holder of the Lease").await;
        wait_for_objects(&sandbox, 0).await;
        // The next test must not find them in a namespace that is still being deleted.
        sandbox
            .kubectl(&["delete", "deployment/late", "lease/snapshot-controller-leader"])
            .await
            .unwrap();
    }
}
