//! Backups of an etcd that Holdfast does not run. It is the machine's own, which is older.

use std::path::Path;

use anyhow::ensure;
use holdfast_tests::etcd::{Outside, put};
use holdfast_tests::faults::Signal;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};
use xtask::lab::Host;
use xtask::lab::images::etcd_program;
use xtask::lab::network::HUB;

async fn spec_of(sandbox: &Sandbox, outside: &Outside) -> Value {
    sandbox.secret("client", json!(outside.logins[0].identity.clone().unwrap().entries())).await;
    let endpoints: Vec<_> = outside.logins.iter().map(|login| &login.endpoint).collect();
    let target = json!({"kind": "Etcd", "name": "plane", "external": {"endpoints": endpoints, "tlsSecret": "client"}});
    json!({"target": target, "repository": "main", "verify": true})
}

#[tokio::test]
async fn the_most_advanced_member_is_backed_up_while_one_is_down_and_one_is_behind() {
    let sandbox = Sandbox::shared().await;
    sandbox.bucket(json!({})).await;
    let outside = Outside::start(Path::new("etcd"), 3, None).await;
    outside.process(0).signal(Signal::SIGSTOP);
    // More than its sockets hold for it.
    let (ahead, mut revision) = (&outside.logins[2], 0);
    for number in 0..30 {
        let pair = (format!("k{number}"), vec![b'x'; 500_000].into());
        revision =
            eventually("a write", async || put(&ahead.client()?, [pair.clone()]).await).await;
    }
    let expected = ahead.pairs("", 0).await;
    for port in &outside.peer_ports {
        for side in ["--sport", "--dport"] {
            sandbox.block_on(Host::Hub, HUB, HUB, &format!("{side} {port}")).await;
        }
    }
    outside.process(0).signal(Signal::SIGCONT);
    outside.process(1).signal(Signal::SIGKILL);

    sandbox.apply(Sandbox::manifest("Backup", "b", spec_of(&sandbox, &outside).await)).await;
    sandbox.wait_for("Backup", "b", "Verified", "DrillPassed", &format!("up to {revision} ")).await;
    assert!(outside.logins[0].client().unwrap().status().await.unwrap().revision() < revision);

    let folder = tempfile::tempdir().unwrap();
    let said = sandbox
        .etcd_named("plane")
        .repo("extract", &[folder.path().to_str().unwrap()])
        .await
        .unwrap();
    assert!(said.contains("etcdutl snapshot restore"), "{said}");
    let restored =
        Outside::start(&etcd_program("etcd"), 1, Some(&folder.path().join("snapshot.db"))).await;
    assert!(restored.logins[0].pairs("", 0).await == expected);

    sandbox
        .holdfast(&["restore", "kv", "--backup=b", "--instances=1", "--timeout=3m"])
        .await
        .unwrap();
    assert!(sandbox.etcd_named("kv").kv().await.pairs("", 0).await == expected);
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_schedule_drills_and_expires_them_and_says_why_one_fails() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let outside = Outside::start(Path::new("etcd"), 1, None).await;
        outside.logins[0].put("a", "1").await;
        let mut spec = spec_of(&sandbox, &outside).await;
        (spec["schedule"], spec["retention"]) = (json!("@every 10s"), json!({"count": 1}));
        // The last backup that was proven never expires.
        spec["verifyEvery"] = json!("10s");
        sandbox.apply(Sandbox::manifest("BackupSchedule", "often", spec)).await;
        sandbox.wait_for("BackupSchedule", "often", "Verified", "DrillPassed", "").await;
        let first = sandbox.list("backups").await.unwrap().remove(0)["status"]["backupID"].take();
        eventually("the first backup to expire", async || {
            let listed = sandbox.etcd_named("plane").repo("list", &[]).await?;
            ensure!(
                listed.contains("external") && !listed.contains(first.as_str().unwrap()),
                "{listed}"
            );
            Ok(())
        })
        .await;

        outside.process(0).signal(Signal::SIGKILL);
        sandbox
            .wait_for("BackupSchedule", "often", "Completed", "Failed", "Connection refused")
            .await;
    }
}
