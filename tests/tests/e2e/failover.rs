//! Losing the primary. A judge writes throughout, and no write that it saw acknowledged may be lost.

use std::time::Instant;

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::json;
use xtask::lab::Node;

on_each_engine! {
    core: [],
    core_for_postgres: [
        a_killed_server_is_failed_over,
        every_node_loses_power_at_once,
        a_cut_off_primary_closes_and_acknowledges_nothing_that_is_later_lost,
        the_primarys_node_loses_power_and_takes_the_operator_with_it,
        a_replica_that_missed_writes_is_promoted_only_by_force,
    ],
}

/// Waits for the Event that tells of a change of primary, and returns its message.
pub async fn event(db: &Database<'_>, reason: &str, cause: &str) -> String {
    let selector = format!("--field-selector=reason={reason}");
    eventually(&format!("a {reason} Event"), async || {
        let messages = db
            .sandbox
            .kubectl(&["get", "events", &selector, "-o", "jsonpath={.items[*].message}"])
            .await?;
        ensure!(messages.contains(cause), messages);
        Ok(messages)
    })
    .await
}

async fn the_primarys_node_loses_power_and_takes_the_operator_with_it(kind: Kind) {
    let sandbox = Sandbox::alone().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let node = db.node_of("db-1").await;
    sandbox.change_operator(1, Some(node)).await;
    let judge = db.judge().await;

    sandbox.power_off(node).await;
    let successor = db.successor_of("db-1").await;
    judge.assert_nothing_lost().await;
    assert_eq!(db.status().await["primary"], "db-1", "the operator was meant to be down");

    sandbox.power_on(node).await;
    db.settled().await;
    let message = event(&db, "Failover", "the primary was silent").await;
    assert!(
        message.starts_with(&format!("{successor} took over from db-1"))
            && message.contains("Writes were away for")
    );
    judge.assert_nothing_lost().await;
}

/// Cuts off the primary together with a client that has a session open, and counts the lost writes.
async fn cut_off_with_a_client(kind: Kind, instances: u8, durability: &str) -> usize {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox
        .settled_database("db", json!({"instances": instances, "durability": durability}))
        .await;
    let mut judge = db.judge().await;
    let (primary, replicas) = db.roles().await;
    let address = db.address_of(&primary).await;
    judge.add_session(db.login().await.at(&address).connect().await.unwrap());

    // Clients still reach the primary, but its peers and the API server do not.
    let (node, mut blocks) = (db.node_of(&primary).await, Vec::new());
    blocks.push(sandbox.block(node, xtask::lab::network::HUB, &address, "--sport 6443").await);
    for replica in &replicas {
        let other = db.address_of(replica).await;
        blocks.extend([
            sandbox.block(node, &other, &address, "").await,
            sandbox.block(node, &address, &other, "").await,
        ]);
    }
    let (successor, reader) = (db.successor_of(&primary).await, db.login().await.at(&address));
    eventually("the old primary to turn its readers away", async || {
        ensure!(reader.query("SELECT 1").await.is_err(), "it still answers");
        Ok(())
    })
    .await;
    for block in blocks {
        block.lift().await;
    }
    db.settled().await;
    assert_eq!(db.primary().await, successor);
    judge.writes_flow().await;
    judge.verdict().await.lost.len()
}

async fn a_cut_off_primary_closes_and_acknowledges_nothing_that_is_later_lost(kind: Kind) {
    assert_eq!(cut_off_with_a_client(kind, 3, "Strict").await, 0);
}

async fn a_killed_server_is_failed_over(kind: Kind) {
    fail_over_from(kind, &[("kill", "server was down")]).await;
}

/// Takes each fault with the cause that the Event must name.
async fn fail_over_from(kind: Kind, faults: &[(&str, &str)]) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    for &(fault, cause) in faults {
        let primary = db.primary().await;
        let (agent, server) = (db.agent(&primary).await, db.server(&primary).await);
        match fault {
            "kill" => server.signal(Signal::SIGKILL),
            "server" => server.pause(&sandbox),
            "pod" => [agent, server].into_iter().for_each(|one| one.pause(&sandbox)),
            _ => db.freeze_disk(&primary).await,
        }
        db.successor_of(&primary).await;
        judge.assert_nothing_lost().await;
        event(&db, "Failover", cause).await;
        sandbox.mend();
        db.settled().await;
    }
}

async fn a_replica_that_missed_writes_is_promoted_only_by_force(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    db.block_log("db-1", "db-3").await;
    judge.writes_flow().await;
    for pod in ["db-2", "db-1"] {
        db.agent(pod).await.pause(&sandbox);
        db.server(pod).await.signal(Signal::SIGKILL);
    }
    db.wait_for("Ready", "NoPrimary", "only on the volumes of db-1 and db-2. If they are gone for good, run `holdfast switchover db --force`").await;
    let unconfirmed =
        sandbox.holdfast(&["switchover", "db", "--force"]).await.unwrap_err().to_string();
    assert!(
        unconfirmed.contains("may be lost") && unconfirmed.contains("nothing was changed"),
        "{unconfirmed}"
    );
    assert_eq!(db.primary().await, "db-1");

    sandbox.holdfast(&["switchover", "db", "--force", "--yes"]).await.unwrap();
    assert_eq!(db.primary().await, "db-3");
    for pod in ["db-1", "db-2"] {
        db.agent(pod).await.signal(Signal::SIGCONT);
    }
    db.settled().await;
    assert!(!judge.verdict().await.lost.is_empty(), "db-3 was meant to have missed writes");
}

async fn every_node_loses_power_at_once(kind: Kind) {
    let sandbox = Sandbox::alone().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let judge = db.judge().await;
    futures::future::join_all(Node::ALL.map(|node| sandbox.power_off(node))).await;
    futures::future::join_all(Node::ALL.map(|node| sandbox.power_on(node))).await;
    judge.assert_nothing_lost().await;
    db.settled().await;
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            a_hung_server_agent_or_disk_is_failed_over,
            under_async_the_same_cut_loses_writes_and_the_judge_sees_it,
            of_two_instances_the_replica_takes_over_only_when_it_has_caught_up,
            writes_go_on_without_the_api_server_and_one_replica,
            the_primarys_node_is_cut_off_and_returns,
            replication_is_blocked_in_one_direction_while_heartbeats_pass,
            the_candidate_dies_in_mid_failover,
            the_primary_dies_while_a_third_voter_joins,
            an_old_primary_with_a_longer_log_does_not_undo_its_successors_commits,
            the_primary_crashes_while_a_replica_is_down_and_restarts_intact,
            a_hung_primary_that_cannot_be_replaced_is_started_again,
            of_two_strict_instances_the_diverged_one_is_rewound_so_that_it_can_acknowledge,
        ],
    }

    async fn under_async_the_same_cut_loses_writes_and_the_judge_sees_it(kind: Kind) {
        assert!(cut_off_with_a_client(kind, 3, "Async").await > 0);
    }

    async fn of_two_instances_the_replica_takes_over_only_when_it_has_caught_up(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let judge = db.judge().await;

        // The replica stops, and the primary goes on alone. It comes back, but gets none of the log.
        let replica = db.agent("db-2").await;
        replica.pause(&sandbox);
        let block = db.block_log("db-1", "db-2").await;
        db.wait_for("Durable", "OneCopy", "").await;
        judge.writes_flow().await;
        replica.signal(Signal::SIGCONT);

        let primary = db.agent("db-1").await;
        primary.pause(&sandbox);
        db.server("db-1").await.signal(Signal::SIGKILL);
        eventually("the replica to refuse", async || {
            ensure!(db.record_map().await?.reports[&2].message.contains("no failover is safe"));
            Ok(())
        })
        .await;
        assert_eq!(db.primary().await, "db-1");
        primary.signal(Signal::SIGCONT);
        block.lift().await;
        db.settled().await;

        db.wait_for("Durable", "Replicated", "").await;
        db.server("db-1").await.signal(Signal::SIGKILL);
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
    }

    async fn writes_go_on_without_the_api_server_and_one_replica(kind: Kind) {
        let sandbox = Sandbox::alone().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        let (primary, replica, epoch) =
            (db.server("db-1").await, db.agent("db-2").await, db.epoch().await);
        sandbox.stop_api_server().await;
        replica.signal(Signal::SIGKILL);
        // Long enough for every time-out in the agents to have run out.
        let stopped = Instant::now();
        while stopped.elapsed().as_secs() < 8 {
            judge.writes_flow().await;
        }
        // Nobody can claim an epoch now, so a primary that crashes starts again where it is.
        primary.signal(Signal::SIGKILL);
        judge.assert_nothing_lost().await;
        sandbox.start_api_server().await;
        db.settled().await;
        assert_eq!(db.epoch().await, epoch);
    }

    async fn the_primarys_node_is_cut_off_and_returns(kind: Kind) {
        let sandbox = Sandbox::alone().await.of(kind);
        let db = sandbox.settled_database("db", json!({"instances": 5})).await;
        let judge = db.judge().await;
        let node = db.node_of("db-1").await;
        sandbox.cut(node).await;
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
        sandbox.heal(node).await;
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    async fn replication_is_blocked_in_one_direction_while_heartbeats_pass(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        for outbound in [true, false] {
            let (primary, replicas) = db.roles().await;
            for replica in &replicas {
                match outbound {
                    true => db.block_log(&primary, replica).await,
                    false => db.block_acknowledgements(replica, &primary).await,
                };
            }
            db.successor_of(&primary).await;
            judge.assert_nothing_lost().await;
            event(&db, "Failover", "got no acknowledgement").await;
            db.settled().await;
            sandbox.mend();
        }
    }

    async fn the_candidate_dies_in_mid_failover(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        // No replica can acknowledge either candidate's marker, so it dies promoted but unseen.
        let mut blocks = Vec::new();
        for (from, to) in [("db-2", "db-1"), ("db-2", "db-3"), ("db-3", "db-1"), ("db-3", "db-2")] {
            blocks.push(db.block_log(from, to).await);
        }
        db.server("db-1").await.signal(Signal::SIGKILL);
        let candidate = db.successor_of("db-1").await;
        eventually("the promotion", async || {
            ensure!(db.sql_in(&candidate, db.is_replica_query()).await? == "0");
            Ok(())
        })
        .await;
        // A killed agent can be back within two seconds, and rightly be chosen again.
        let (agent, server) = (db.agent(&candidate).await, db.server(&candidate).await);
        agent.pause(&sandbox);
        server.signal(Signal::SIGKILL);
        db.successor_of(&candidate).await;
        agent.signal(Signal::SIGKILL);
        for block in blocks {
            block.lift().await;
        }
        judge.assert_nothing_lost().await;
        db.settled().await;
        let last = db.by_engine(
            "SELECT ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int",
            "SELECT max(epoch) FROM mysql.holdfast_epochs",
        );
        assert_eq!(
            db.sql_in(&db.primary().await, last).await.unwrap(),
            db.epoch().await.to_string()
        );
    }

    #[tokio::test]
    async fn the_primary_dies_while_the_voters_change() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox
            .settled_database("db", json!({"instances": 2, "failover": {"after": "5s"}}))
            .await;
        let mut judge = db.judge().await;
        // Going from Async back to waiting needs a checkpoint, so a stopped checkpointer holds the change open.
        db.edit(json!({"durability": "Async"})).await;
        db.wait_for("Durable", "Async", "").await;
        db.settled().await;
        let checkpointer = db
            .sql_in("db-1", "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
            .await
            .unwrap();
        sandbox
            .kubectl(&["exec", "db-1", "--", "sh", "-c", &format!("kill -STOP {checkpointer}")])
            .await
            .unwrap();
        db.edit(json!({"durability": "Strict"})).await;
        eventually("both quorums to be recorded", async || {
            ensure!(db.record_map().await?.record.is_some_and(|record| record.quorums.len() == 2));
            Ok(())
        })
        .await;
        db.wait_for("Durable", "OneCopy", "").await;

        // Commits are not yet promised a second copy, so only those that have one are judged.
        judge.stop();
        let replica = db.login().await.at(&db.address_of("db-2").await);
        db.sql("CREATE TABLE fence ()").await;
        eventually("the replica to catch up", async || replica.query("TABLE fence").await).await;
        db.server("db-1").await.signal(Signal::SIGKILL);
        db.successor_of("db-1").await;
        db.settled().await;
        db.wait_for("Durable", "Replicated", "").await;
        assert!(judge.verdict().await.lost.is_empty());
    }

    async fn the_primary_dies_while_a_third_voter_joins(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let judge = db.judge().await;
        let server = db.server(&db.primary().await).await;
        db.edit(json!({"instances": 3})).await;
        eventually("the new instance to have data", async || {
            ensure!(db.record_map().await?.reports.get(&3).is_some_and(|report| report.has_data));
            Ok(())
        })
        .await;
        server.signal(Signal::SIGKILL);
        judge.assert_nothing_lost().await;
        db.settled().await;
    }

    async fn an_old_primary_with_a_longer_log_does_not_undo_its_successors_commits(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({"failover": {"after": "4s"}})).await;
        let judge = db.judge().await;
        let (old_agent, old_server) = (db.agent("db-1").await, db.server("db-1").await);
        old_agent.pause(&sandbox);
        let blocks = [db.block_log("db-1", "db-2").await, db.block_log("db-1", "db-3").await];
        db.write_unacknowledged("db-1").await;
        old_server.signal(Signal::SIGKILL);

        let successor = db.successor_of("db-1").await;
        judge.writes_flow().await;
        for block in blocks {
            block.lift().await;
        }
        eventually("the successor's marker to be recorded", async || {
            ensure!(
                db.record_map()
                    .await?
                    .record
                    .is_some_and(|record| record.established == record.epoch)
            );
            Ok(())
        })
        .await;
        db.agent(&successor).await.pause(&sandbox);
        db.server(&successor).await.signal(Signal::SIGKILL);
        old_agent.signal(Signal::SIGCONT);

        assert_ne!(db.successor_of(&successor).await, "db-1");
        judge.assert_nothing_lost().await;
        assert_eq!(db.tables().await, ["ledger"]);
        let kept = sandbox.kubectl(&["exec", "db-1", "--", "ls", "/data/diverged"]).await.unwrap();
        assert!(kept.starts_with(db.by_engine("00000001", "binlog.000001")), "{kept}");
    }

    async fn a_hung_primary_that_cannot_be_replaced_is_started_again(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let (judge, hung) = (db.judge().await, db.server("db-1").await);
        db.agent("db-3").await.pause(&sandbox);
        hung.pause(&sandbox);
        db.wait_for("Ready", "NoPrimary", "server hung").await;
        db.wait_for("Ready", "Serving", "").await;
        assert_ne!(db.server("db-1").await, hung);
        assert_eq!(db.epoch().await, 1);
        judge.assert_nothing_lost().await;
    }

    async fn the_primary_crashes_while_a_replica_is_down_and_restarts_intact(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        db.agent("db-3").await.pause(&sandbox);
        db.server("db-3").await.signal(Signal::SIGKILL);
        db.wait_for("Healthy", "Degraded", "db-3").await;
        db.server("db-1").await.signal(Signal::SIGKILL);
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_candidate_that_admits_no_session_yet_is_promoted() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        // A replica that restarts cannot open while a transaction with this many subtransactions runs.
        let long = db.login().await.connect().await.unwrap();
        let nested = "SAVEPOINT s; INSERT INTO nested DEFAULT VALUES;".repeat(100);
        long.query(&format!("BEGIN; CREATE TABLE nested (); {nested}")).await.unwrap();
        db.sql_in("db-1", "CHECKPOINT").await.unwrap();
        judge.writes_flow().await;
        for pod in ["db-2", "db-3"] {
            db.sql_in(pod, "CHECKPOINT").await.unwrap();
            db.server(pod).await.signal(Signal::SIGKILL);
            eventually("the replica to refuse sessions", async || {
                let refusal = db.sql_in(pod, "SELECT").await.err().map(|error| error.to_string());
                ensure!(refusal.is_some_and(|text| text.contains("not yet accepting connections")));
                Ok(())
            })
            .await;
        }
        db.server("db-1").await.signal(Signal::SIGKILL);
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_primary_that_turns_new_clients_away_is_replaced() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        // This asks for a shutdown that waits for every session to end.
        db.server("db-1").await.signal(Signal::SIGTERM);
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
    }

    async fn of_two_strict_instances_the_diverged_one_is_rewound_so_that_it_can_acknowledge(
        kind: Kind,
    ) {
        assert_eq!(cut_off_with_a_client(kind, 2, "Strict").await, 0);
    }

    #[tokio::test]
    async fn a_deleted_record_is_put_back_from_the_volumes() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let judge = db.judge().await;
        let before = db.record_map().await.unwrap().record.unwrap();
        sandbox.delete("configmap", "db-record").await;
        db.settled().await;
        let after = db.record_map().await.unwrap().record.unwrap();
        assert!(after.lineage == before.lineage && after.generation > before.generation);
        db.server("db-1").await.signal(Signal::SIGKILL);
        db.successor_of("db-1").await;
        judge.assert_nothing_lost().await;
    }

    async fn a_hung_server_agent_or_disk_is_failed_over(kind: Kind) {
        let faults = [("server", "server hung"), ("pod", "was silent"), ("disk", "disk failed")];
        fail_over_from(kind, &faults).await;
    }
}
