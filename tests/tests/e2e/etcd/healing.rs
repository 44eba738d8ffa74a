//! Faults that leave a quorum, or only interrupt it.

use holdfast_tests::Sandbox;
use serde_json::json;

#[tokio::test]
async fn a_member_that_lost_its_volume_is_replaced() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.etcd("kv", json!({})).await;
    let judge = db.kv_judge().await;

    let leader = db.primary().await;
    let old = db.member_id(&leader).await.unwrap();
    db.destroy(&[&leader]).await;
    db.replaced(&leader, old).await;

    judge.assert_nothing_lost().await;
}

mod long_tail {
    use std::os::unix::fs::FileExt;

    use anyhow::{Context, ensure};
    use holdfast_tests::faults::Signal;
    use holdfast_tests::{Database, Subject, eventually};
    use xtask::lab::Node;

    use super::*;

    /// Kills a member's server, and edits its file before its agent starts it again.
    async fn tamper(db: &Database<'_>, pod: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let (agent, server) = (db.agent(pod).await, db.server(pod).await);
        agent.pause(db.sandbox);
        server.signal(Signal::SIGKILL);
        server.ended().await;
        let path = agent.path("/data/etcd/member/snap/db");
        let mut content = std::fs::read(&path).unwrap();
        edit(&mut content);
        std::fs::File::options().write(true).open(path).unwrap().write_all_at(&content, 0).unwrap();
        agent.signal(Signal::SIGCONT);
    }

    #[tokio::test]
    async fn a_member_that_is_damaged_or_holds_wrong_data_is_replaced() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        db.kv().await.put("witness", "the right value").await;
        let judge = db.kv_judge().await;

        let leader = db.primary().await;
        let old = db.member_id(&leader).await.unwrap();
        tamper(&db, &leader, |file| file[..8192].fill(0xee)).await;
        db.replaced(&leader, old).await;

        let follower = db.roles().await.1.remove(0);
        let old = db.member_id(&follower).await.unwrap();
        tamper(&db, &follower, |file| {
            let places: Vec<_> = file
                .windows(9)
                .enumerate()
                .filter(|(_, bytes)| bytes == b"the right")
                .map(|(at, _)| at)
                .collect();
            places.into_iter().for_each(|at| file[at..][..9].copy_from_slice(b"the wrong"));
        })
        .await;
        db.replaced(&follower, old).await;
        assert_eq!(db.member(&follower).await.show("witness").await, "witness=the right value");
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn the_leaders_node_loses_power_and_its_member_is_rebuilt_elsewhere() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.etcd("kv", json!({"failover": {"rebuildAfter": "1s"}})).await;
        let (judge, leader) = (db.kv_judge().await, db.primary().await);
        let (node, old) = (db.node_of(&leader).await, db.member_id(&leader).await.unwrap());
        // The operator may be on that node, and is not needed for writes to go on.
        let others = xtask::lab::Node::ALL.into_iter().find(|other| *other != node);
        sandbox.change_operator(1, others).await;

        sandbox.power_off(node).await;
        judge.assert_nothing_lost().await;

        db.replaced(&leader, old).await;
        assert_ne!(db.node_of(&leader).await, node);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_newcomer_whose_snapshot_does_not_come_joins_anew() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        // After so many, the log's start is gone, and a newcomer needs a snapshot.
        let kv = db.kv().await;
        for count in 0..600 {
            kv.put("count", &count.to_string()).await;
        }
        let (leader, followers) = db.roles().await;
        let (pod, old) = (&followers[0], db.member_id(&followers[0]).await.unwrap());
        let (from, to) = (db.address_of(&leader).await, db.address_of(pod).await);
        let block = sandbox.block(db.node_of(pod).await, &from, &to, "--dport 2380").await;
        tamper(&db, pod, |file| file[..8192].fill(0xee)).await;
        eventually("a second admission", async || {
            let log = sandbox.kubectl(&["logs", pod]).await?;
            let (_, since) = log.split_once("joins anew").context("it still waits")?;
            ensure!(since.contains("joining as a learner"), "it has only given up");
            Ok(())
        })
        .await;
        block.lift().await;
        db.replaced(pod, old).await;
        assert_eq!(db.member(pod).await.show("count").await, "count=599");
    }

    #[tokio::test]
    async fn a_stopped_server_a_stopped_agent_and_a_frozen_disk_lose_nothing() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        let (judge, leader) = (db.kv_judge().await, db.primary().await);
        let server = db.server(&leader).await;
        server.pause(&sandbox);
        db.successor_of(&leader).await;
        server.ended().await;
        db.settled().await;

        db.agent(&db.primary().await).await.pause(&sandbox);
        judge.writes_flow().await;
        sandbox.mend();
        db.settled().await;

        let leader = db.primary().await;
        db.freeze_disk(&leader).await;
        db.successor_of(&leader).await;
        db.wait_for("Healthy", "Degraded", &leader).await;
        judge.assert_nothing_lost().await;
        sandbox.mend();
        db.settled().await;
    }

    #[tokio::test]
    async fn a_leader_that_is_cut_off_with_its_client_acknowledges_nothing_that_is_lost() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.etcd("kv", json!({})).await;
        let (mut judge, (leader, followers)) = (db.kv_judge().await, db.roles().await);
        judge.add_session(db.member(&leader).await.open().await.unwrap());
        let own = db.address_of(&leader).await;
        for follower in &followers {
            let other = db.address_of(follower).await;
            sandbox.block(db.node_of(follower).await, &own, &other, "").await;
        }
        db.successor_of(&leader).await;
        judge.assert_nothing_lost().await;
        sandbox.mend();
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn it_needs_no_api_server_and_comes_back_when_all_nodes_lose_power() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.etcd("kv", json!({})).await;
        let (judge, server) = (db.kv_judge().await, db.server(&db.primary().await).await);
        sandbox.stop_api_server().await;
        server.signal(Signal::SIGKILL);
        judge.assert_nothing_lost().await;
        sandbox.start_api_server().await;
        db.settled().await;

        futures::future::join_all(Node::ALL.map(|node| sandbox.power_off(node))).await;
        futures::future::join_all(Node::ALL.map(|node| sandbox.power_on(node))).await;
        judge.assert_nothing_lost().await;
        db.settled().await;
    }
}
