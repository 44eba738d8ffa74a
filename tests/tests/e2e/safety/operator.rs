//! What the operator must notice and repair.

use std::collections::BTreeSet;

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::Node;
use xtask::shell::Run;

async fn condition(db: &Database<'_>, name: &str) -> Value {
    db.sandbox.condition(&db.kind.to_string(), &db.name, name).await.unwrap()
}

async fn noted(db: &Database<'_>, text: &str) {
    eventually(&format!("the note: {text}"), async || {
        let notes = db.status().await["notes"].to_string();
        ensure!(notes.contains(text), notes);
        Ok(())
    })
    .await;
}

/// Gives a node a label of the sandbox's own, whose key this returns.
async fn enlist(sandbox: &Sandbox, node: Node) -> String {
    let key = format!("lab.holdfast.dev/{}", sandbox.namespace);
    let mut unlabel = cmd!("kubectl", "label", "node", node.to_string(), format!("{key}-"));
    sandbox.afterwards(move || unlabel.run());
    sandbox.kubectl(&["label", "node", &node.to_string(), &format!("{key}=yes")]).await.unwrap();
    key
}

async fn spread_out(db: &Database<'_>) {
    eventually("a node for each instance", async || {
        let status = db.status().await;
        let instances = status["instances"].as_array().into_iter().flatten();
        let nodes = BTreeSet::from_iter(instances.filter_map(|one| one["node"].as_str()));
        ensure!(nodes.len() == 3, "{status}");
        Ok(())
    })
    .await;
    db.settled().await;
    db.wait_for("Durable", "Replicated", "").await;
    assert!(db.status().await["notes"].is_null());
}

async fn ready_and_durable_end_with_the_replicas_and_with_the_volumes(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    for replica in db.roles().await.1 {
        db.agent(&replica).await.pause(&sandbox);
        db.server(&replica).await.signal(Signal::SIGKILL);
    }
    match kind {
        Kind::Etcd => db.wait_for("Ready", "QuorumLost", "").await,
        _ => db.wait_for("Durable", "TooFewReplicas", "a commit needs 1, and 0 can").await,
    }
    assert_eq!(condition(&db, "Ready").await["status"], "False");
    sandbox.mend();
    db.settled().await;
    db.wait_for("Durable", "Replicated", "").await;

    db.edit(json!({"paused": true})).await;
    db.wait_for("Progressing", "Paused", "").await;
    sandbox.kubectl(&["delete", "pvc,pods", "--all"]).await.unwrap();
    db.wait_for("Durable", "VolumeMissing", "db-1, db-2, db-3").await;
    db.edit(json!({"paused": false})).await;
    db.wait_for("Ready", "VolumesLost", "").await;
    db.wait_for("Durable", "VolumeMissing", "db-1, db-2, db-3").await;
}

async fn instances_that_share_a_node_spread_out_once_another_is_free(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let [first, second, third] = Node::ALL;
    enlist(&sandbox, first).await;
    let pool = json!({"spec": {"nodeSelector": {enlist(&sandbox, second).await: "yes"}}});
    let fields = json!({"podTemplate": pool, "failover": {"rebuildAfter": "30s"}});
    let db = sandbox.settled_database("db", fields).await;
    noted(&db, "no node with fewer is up and allowed for its pod").await;
    let judge = crate::day_two::Writer::start(&db).await;
    enlist(&sandbox, third).await;
    spread_out(&db).await;
    judge.assert_nothing_lost().await;
}

mod long_tail {
    use super::*;

    on_each_engine! {
        core: [
            ready_and_durable_end_with_the_replicas_and_with_the_volumes,
            instances_that_share_a_node_spread_out_once_another_is_free,
        ],
    }

    mod etcd {
        use super::super as file;
        on_each_engine!(@tests Etcd, file:
            ready_and_durable_end_with_the_replicas_and_with_the_volumes
            instances_that_share_a_node_spread_out_once_another_is_free
        );
    }

    #[tokio::test]
    async fn a_rolling_restart_leaves_durable_alone() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        db.wait_for("Durable", "Replicated", "").await;
        let before = condition(&db, "Durable").await["lastTransitionTime"].take();
        sandbox.holdfast(&["restart", "db", "--timeout=3m"]).await.unwrap();
        db.settled().await;
        assert_eq!(condition(&db, "Durable").await["lastTransitionTime"], before);
    }

    /// The lab's volumes belong to one host, so one in a zone with no node left is made by hand.
    #[tokio::test]
    async fn an_instance_whose_zone_has_no_node_is_rebuilt() {
        let sandbox = Sandbox::shared().await;
        let (name, zone) = (sandbox.namespace.clone(), "topology.kubernetes.io/zone");
        let term =
            json!({"matchExpressions": [{"key": zone, "operator": "In", "values": ["gone"]}]});
        let mut delete = cmd!("kubectl", "delete", "pv", name, "--wait=false");
        sandbox.afterwards(move || delete.run());
        let spec = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": "lab",
            "claimRef": {"namespace": name, "name": "db-2"},
            "local": {"path": "/nowhere"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        });
        let metadata = json!({"name": name});
        sandbox.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})).await;

        let db = sandbox.start_database("db", json!({"instances": 2})).await;
        db.wait_for("Progressing", "WaitingForNode", "db-2 has lost its node or volume").await;
        db.edit(json!({"failover": {"rebuildAfter": "5s"}})).await;
        db.settled().await;
        assert_ne!(db.volume("db-2").await.1, name);
    }

    /// The operator does not work out a spread constraint, which here rules out the third node.
    #[tokio::test]
    async fn a_replica_that_the_scheduler_puts_back_is_left_there() {
        let sandbox = Sandbox::shared().await;
        enlist(&sandbox, Node::ALL[0]).await;
        let key = enlist(&sandbox, Node::ALL[1]).await;
        let constraint =
            json!({"topologyKey": key, "maxSkew": 9, "whenUnsatisfiable": "DoNotSchedule"});
        let template = json!({"spec": {"topologySpreadConstraints": [constraint]}});
        let fields = json!({"podTemplate": template, "failover": {"rebuildAfter": "30s"}});
        let db = sandbox.start_database("db", fields).await;
        noted(&db, "the scheduler has put a replica back").await;
        db.settled().await;
        assert_eq!(db.record_map().await.unwrap().moves.unwrap().offers.len(), 1);
    }

    #[tokio::test]
    async fn the_instances_spread_out_again_when_a_lost_node_comes_back() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.settled_database("db", json!({"failover": {"rebuildAfter": "10s"}})).await;
        let node = db.node_of("db-3").await;
        sandbox.change_operator(1, Some(db.node_of("db-1").await)).await;
        let judge = db.judge().await;
        sandbox.power_off(node).await;
        db.wait_for("Durable", "VolumeMissing", "db-3").await;
        noted(&db, "holds 2 instances").await;
        sandbox.power_on(node).await;
        spread_out(&db).await;
        judge.assert_nothing_lost().await;
    }

    /// The lab's images have one C library, so the data is made to name another for a while.
    #[tokio::test]
    async fn a_pod_whose_image_sorts_differently_goes_back_to_the_last() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let (last, next) =
            (db.status().await["image"].take(), "docker.io/library/postgres:17-trixie");
        let pretend = async |version: &str| {
            let change =
                format!("UPDATE pg_database SET datcollversion = {version} WHERE datname = 'app'");
            db.sql_in("db-1", &change).await.unwrap();
        };
        let goes_back = async |name: &str, label: &str| {
            eventually("a new pod on the last image", async || {
                let pod = sandbox.get("Pod", name).await?;
                ensure!(pod["spec"]["containers"][0]["image"] == last);
                ensure!(pod["metadata"]["labels"]["round"] == label);
                db.sql_in(name, "SELECT 1").await
            })
            .await;
            db.wait_for("Progressing", "CollationChanged", &format!("since {next} may sort")).await;
            assert_eq!(db.status().await["image"], last);
        };
        let round = |label: &str| json!({"metadata": {"labels": {"round": label}}});
        pretend("'2.17'").await;
        db.edit(json!({"image": next, "podTemplate": round("1")})).await;
        goes_back("db-2", "1").await;

        pretend("pg_database_collation_actual_version(oid)").await;
        db.edit(json!({"podTemplate": round("2")})).await;
        goes_back("db-1", "2").await;
        goes_back("db-2", "2").await;

        db.edit(json!({"allowCollationChange": true})).await;
        db.settled().await;
        assert_eq!(db.record_map().await.unwrap().build.unwrap().requested, next);
    }

    #[tokio::test]
    async fn a_slot_that_a_switchover_loses_is_named_until_it_is_back() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 2, "parameters": {"wal_level": "logical"}});
        let db = sandbox.settled_database("db", fields).await;
        let create = async || {
            let create = "SELECT pg_create_logical_replication_slot('feed', 'pgoutput')";
            db.sql_in(&db.primary().await, create).await.unwrap();
            db.wait_for("SlotsSynced", "NotFailoverSlot", "feed").await;
        };
        create().await;
        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        db.wait_for("SlotsSynced", "SlotLost", "lacks the slot feed").await;
        eventually("the Event", async || {
            ensure!(sandbox.events("SlotLost").await.contains("lacks the slot feed"));
            Ok(())
        })
        .await;
        create().await;
    }
}
