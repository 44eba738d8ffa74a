//! Stand-ins for the rest of a cluster, in which everything works at once: volumes, kubelets and agents.

use holdfast_api::protocol::{Config, PROTOCOL};
use serde_json::{Value, json};

use super::api_server::State;

const DATABASE: &str = "holdfast.dev/database";

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn advance(state: &mut State) {
    for claim in state.list("persistentvolumeclaims") {
        let status = json!({"phase": "Bound", "capacity": claim["spec"]["resources"]["requests"]});
        state.merge(
            "persistentvolumeclaims",
            name_of(&claim),
            json!({"spec": {"volumeName": name_of(&claim)}, "status": status}),
        );
    }
    for deployment in state.list("deployments") {
        let (count, generation) =
            (&deployment["spec"]["replicas"], &deployment["metadata"]["generation"]);
        let status = json!({"observedGeneration": generation, "replicas": count, "updatedReplicas": count, "readyReplicas": count});
        state.merge("deployments", name_of(&deployment), json!({"status": status}));
    }
    for pod in state.list("pods") {
        let container = &pod["spec"]["containers"][0];
        let answer = if container["args"][1] == "search" { r#""missing""# } else { "done" };
        let run = match pod["spec"]["restartPolicy"].as_str() {
            Some("Never") => json!({"terminated": {"exitCode": 0, "message": answer}}),
            _ => json!({"running": {}}),
        };
        let status = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": container["name"], "imageID": "sha256:a", "state": run}],
        });
        state.merge(
            "pods",
            name_of(&pod),
            json!({"spec": {"nodeName": format!("node-of-{}", name_of(&pod))}, "status": status}),
        );
    }
    for map in state.list("configmaps") {
        if let Some(config) = map["data"]["config"].as_str() {
            run_agents(
                state,
                map["metadata"]["labels"][DATABASE].as_str().unwrap(),
                &serde_json::from_str(config).unwrap(),
            );
        }
    }
}

/// The first instance leads, and every other that should have a vote streams from it.
fn run_agents(state: &mut State, database: &str, config: &Config) {
    let uid_of = |ordinal: u8| {
        Some(state.get("pods", &format!("{database}-{ordinal}"))?["metadata"]["uid"].clone())
    };
    let running = Vec::from_iter(
        config.peers.iter().filter_map(|ordinal| Some((*ordinal, uid_of(*ordinal)?))),
    );
    let Some(&(primary, _)) = running.first() else { return };
    let streaming = Vec::from_iter(
        running[1..]
            .iter()
            .map(|(ordinal, _)| *ordinal)
            .filter(|one| config.instances.contains(one)),
    );
    let member = |ordinal: u8| json!({"ordinal": ordinal, "nonce": ordinal});
    let quorum = json!({"voters": Vec::from_iter(streaming.iter().copied().map(member)), "acks": streaming.len().min(1)});
    let record = json!({
        "format": 1, "generation": 1, "lineage": "first", "origin": {"type": "Initialized"},
        "epoch": 1, "established": 1, "primary": member(primary), "quorums": [quorum],
    });
    let mut data = json!({"record": record.to_string(), "generation": "1", "founder": null});
    for (ordinal, uid) in running {
        let backups = Value::from_iter(config.backups.iter().map(|task| {
            let stored = json!({
                "path": task.id, "lineage": "first", "dataBytes": 1, "storedBytes": 1, "volumeBytes": 1,
                "position": "1", "version": "17", "image": task.image,
            });
            (task.id.clone(), json!({"completed": stored}))
        }));
        let report = json!({
            "protocol": PROTOCOL, "podUid": uid, "agent": "run", "member": member(ordinal), "epoch": 1, "hasData": true,
            "activity": if ordinal == primary { "Serving" } else { "Streaming" }, "message": "it runs", "streaming": streaming,
            "revision": config.revision, "accounts": config.accounts, "certificates": config.certificates, "backups": backups,
        });
        data[format!("report-{ordinal}")] = json!(report.to_string());
    }
    state.merge("configmaps", &format!("{database}-record"), json!({"data": data}));
}
