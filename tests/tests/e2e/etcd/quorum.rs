//! Losing the quorum for good, and `holdfast recover`.

use anyhow::{Result, ensure};
use holdfast_tests::faults::operator_pods;
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::json;

async fn recover(db: &Database<'_>) -> Result<String> {
    db.sandbox.holdfast(&["recover", &db.name, "--yes", "--timeout=3m"]).await
}

#[tokio::test]
async fn two_of_three_volumes_are_destroyed_and_the_operator_restarts_during_the_recovery() {
    let sandbox = Sandbox::alone().await;
    let db = sandbox.etcd("kv", json!({})).await;
    let kv = db.kv().await;
    let revision = kv.put("a", "1").await;
    assert!(recover(&db).await.unwrap_err().to_string().contains("has a quorum"));
    assert_eq!(db.member("kv-2").await.show("").await, "a=1");

    db.destroy(&["kv-1", "kv-3"]).await;
    db.wait_for("Ready", "QuorumLost", "without the members kv-1 and kv-3").await;
    let refusal = sandbox.holdfast(&["recover", "kv"]).await.unwrap_err().to_string();
    assert!(refusal.contains("are lost") && refusal.contains("add --yes"), "{refusal}");

    let restart = async {
        eventually("the recovery to begin", async || {
            let record = db.record_map().await?.record;
            ensure!(record.is_some_and(|record| record.election.is_some() || record.founded() > 1));
            Ok(())
        })
        .await;
        let (pod, _) = operator_pods().await.unwrap().remove(0);
        sandbox.kubectl(&["delete", "pod", &pod, "--namespace=holdfast-system"]).await.unwrap();
    };
    let (said, ()) = tokio::join!(recover(&db), restart);
    let said = said.unwrap();
    assert!(said.contains(&format!("the volume of kv-2, up to revision {revision}")), "{said}");
    db.settled().await;
    assert!(kv.put("b", "2").await > revision + 1_000_000_000);
    assert_eq!(db.member("kv-3").await.show("").await, "a=1 b=2");
}

mod long_tail {
    use super::*;

    /// Keeps a follower from the others, and returns it and them.
    async fn leave_one_behind(db: &Database<'_>) -> (String, Vec<String>) {
        let (leader, mut others) = db.roles().await;
        let behind = others.remove(0);
        db.kv().await.put("a", "1").await;
        assert_eq!(db.member(&behind).await.show("").await, "a=1");
        others.push(leader);
        let (node, own) = (db.node_of(&behind).await, db.address_of(&behind).await);
        for other in &others {
            for port in ["--sport 2380", "--dport 2380"] {
                db.sandbox.block(node, &db.address_of(other).await, &own, port).await;
            }
        }
        db.member(&others[0]).await.put("b", "2").await;
        (behind, others)
    }

    #[tokio::test]
    async fn the_most_advanced_survivor_wins_and_the_other_is_set_aside() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({"instances": 5})).await;
        let (behind, others) = leave_one_behind(&db).await;
        db.destroy(&[&others[1], &others[2], &others[3]]).await;
        db.wait_for("Ready", "QuorumLost", "").await;
        assert!(recover(&db).await.unwrap().contains(&format!("the volume of {}", others[0])));
        sandbox.mend();
        db.settled().await;
        assert_eq!(db.member(&behind).await.show("").await, "a=1 b=2");
        assert!(db.agent(&behind).await.path("/data/diverged.db").exists());
    }

    #[tokio::test]
    async fn the_archive_is_used_if_it_is_further_than_the_survivor_or_there_is_none() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({})).await;
        let (kv, (_, others)) = (db.kv().await, leave_one_behind(&db).await);
        db.archived().await;
        db.destroy(&[&others[0], &others[1]]).await;
        db.wait_for("Ready", "QuorumLost", "").await;

        sandbox.mend();
        assert!(recover(&db).await.unwrap().contains("the archive"));
        db.settled().await;
        kv.put("c", "3").await;
        assert_eq!(kv.show("").await, "a=1 b=2 c=3");

        db.recoverable().await;
        db.archived().await;
        db.destroy(&["kv-1", "kv-2", "kv-3"]).await;
        db.wait_for("Ready", "VolumesLost", "").await;
        recover(&db).await.unwrap();
        db.settled().await;
        assert_eq!(kv.show("").await, "a=1 b=2 c=3");
    }
}
