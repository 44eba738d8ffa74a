//! Volume snapshots, against the lab's stand-ins for a driver and for the upstream controller.

mod claims;
mod controller;
mod databases;

use anyhow::{Result, ensure};
use holdfast_api::csi;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::volumes::PROVISIONER;
use xtask::shell::Run;

const CONTROLLER: &str = "SnapshotController";

/// Any object, by kubectl's name for it.
async fn get(sandbox: &Sandbox, arguments: &[&str]) -> Result<Value> {
    Ok(sandbox.kubectl(&[&["get", "--output=json"], arguments].concat()).await?.parse()?)
}

async fn apply_controller(sandbox: &Sandbox) {
    let manifest = Sandbox::manifest(CONTROLLER, "cluster", json!({}));
    sandbox.try_apply(manifest, &["--server-side"]).await.unwrap();
}

/// Returns once snapshots can be taken.
async fn install(sandbox: &Sandbox) {
    apply_controller(sandbox).await;
    sandbox.wait_for(CONTROLLER, "cluster", "Available", "Running", "").await;
    eventually("the driver's class", async || get(sandbox, &["volumesnapshotclass/lab"]).await)
        .await;
}

/// Leaves a cluster that has never heard of snapshots, now and when the test ends.
pub async fn uninstall(sandbox: &Sandbox) {
    let remove = || {
        let delete = || cmd!("kubectl", "delete", "--ignore-not-found", "--cascade=foreground");
        delete().arg("snapshotcontroller/cluster").run()?;
        // Its owner goes first, and until it follows the controller counts as installed.
        let selector = "--selector=holdfast.dev/snapshot-controller";
        delete().args(["deployment", "--all-namespaces", selector]).run()?;
        delete()
            .arg("crd")
            .args(csi::crds().map(|crd| crd["metadata"]["name"].as_str().unwrap().to_owned()))
            .run()
    };
    sandbox.assert_alone();
    sandbox.afterwards(remove);
    // A round that is still at work for an earlier test would bring the CRDs back.
    let idle = Sandbox::manifest(CONTROLLER, "cluster", json!({"managementState": "Unmanaged"}));
    sandbox.try_apply(idle, &["--server-side", "--force-conflicts"]).await.unwrap();
    sandbox.wait_for(CONTROLLER, "cluster", "Progressing", "Unmanaged", "").await;
    remove().unwrap();
}

/// A class with which the lab's driver makes this kind of trouble.
async fn class(sandbox: &Sandbox, name: &str, parameters: Value) -> String {
    let name = format!("{}-{name}", sandbox.namespace);
    let (version, doomed) = (csi::classes().api_version, name.clone());
    let class = json!({"apiVersion": version, "kind": "VolumeSnapshotClass", "metadata": {"name": name},
                       "driver": PROVISIONER, "deletionPolicy": "Delete", "parameters": parameters});
    sandbox.apply(class).await;
    sandbox.afterwards(move || cmd!("kubectl", "delete", "volumesnapshotclass", doomed).run());
    name
}

async fn request(sandbox: &Sandbox, name: &str, (kind, target): (&str, &str), mut spec: Value) {
    (spec["target"], spec["method"]) = (json!({"kind": kind, "name": target}), json!("Snapshot"));
    sandbox.apply(Sandbox::manifest("Backup", name, spec)).await;
}

async fn names(sandbox: &Sandbox, kind: &str) -> Result<Vec<String>> {
    Ok(sandbox
        .list(kind)
        .await?
        .iter()
        .map(|one| one["metadata"]["name"].as_str().unwrap().to_owned())
        .collect())
}

async fn wait_for_snapshots(sandbox: &Sandbox, expected: &[&str]) {
    eventually(&format!("the snapshots to be {expected:?}"), async || {
        let mut found = names(sandbox, "volumesnapshots").await?;
        found.sort();
        ensure!(found == expected, "{found:?}");
        Ok(())
    })
    .await;
}
