//! Compaction, defragmentation and the quota.

use anyhow::ensure;
use holdfast_tests::etcd::{Login, put};
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::json;

use super::pods;

const QUOTA: u64 = 16 << 20;

/// Writes half a megabyte at a time, until the cluster refuses.
async fn fill(kv: &Login, key: impl Fn(usize) -> String) {
    let client = kv.connected().await;
    for number in 0..200 {
        if let Err(error) = put(&client, [(key(number), vec![b'x'; 500_000].into())]).await {
            return assert!(error.to_string().contains("space exceeded"), "{error}");
        }
    }
    panic!("the quota never filled");
}

async fn takes_writes(kv: &Login) {
    eventually("a write", async || put(&kv.client()?, [("after".into(), "1".into())]).await).await;
}

async fn files_shrink_below(db: &Database<'_>, limit: u64) {
    for pod in ["kv-1", "kv-2", "kv-3"] {
        eventually("the file to shrink", async || {
            let size = db.member(pod).await.client()?.status().await?.size;
            ensure!(size < limit, "{pod} has {size} bytes");
            Ok(())
        })
        .await;
    }
    db.settled().await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn old_revisions_go_and_the_files_shrink_while_writes_go_on() {
        let sandbox = Sandbox::shared().await;
        let fields =
            json!({"keepHistory": "10s", "parameters": {"quota-backend-bytes": 4 * QUOTA}});
        let db = sandbox.etcd("kv", fields).await;
        let (kv, judge) = (db.kv().await, db.kv_judge().await);
        let (first, client) = (kv.put("k", "first").await, kv.connected().await);
        for _ in 0..40 {
            put(&client, [("k".into(), vec![b'x'; 500_000].into())]).await.unwrap();
        }
        files_shrink_below(&db, 12 << 20).await;
        assert!(kv.try_pairs("k", first).await.unwrap_err().to_string().contains("compacted"));
        judge.assert_nothing_lost().await;
        let events = sandbox
            .kubectl(&["get", "events", "--field-selector=reason=Switchover"])
            .await
            .unwrap();
        assert!(events.contains("to be defragmented"), "{events}");
    }

    #[tokio::test]
    async fn a_full_quota_is_freed_or_else_explained() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({"parameters": {"quota-backend-bytes": QUOTA}})).await;
        let (kv, before) = (db.kv().await, pods(&db).await);
        fill(&kv, |_| "history".into()).await;
        takes_writes(&kv).await;
        // A member whose file was not quite full has its turn only after the alarm.
        files_shrink_below(&db, QUOTA / 2).await;

        fill(&kv, |number| format!("live/{number}")).await;
        db.wait_for("Ready", "QuotaFull", "quota of 16.0 MiB").await;
        eventually("the deletion", async || kv.etcdctl(&["del", "--prefix", "live/"]).await).await;
        takes_writes(&kv).await;
        db.settled().await;
        assert_eq!(pods(&db).await, before);
    }
}
