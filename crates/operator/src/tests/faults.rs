//! What a database's controller does, and says, when part of the cluster fails it.

use holdfast_api::condition::{HEALTHY, PROGRESSING, READY};
use holdfast_api::database::Kind;
use holdfast_api::names::Names;
use serde_json::{Value, json};

use super::{LIST_SLICES, Rig};
use crate::controllers::Subject;

const POSTGRES: Subject = Subject::Database(Kind::Postgres);

async fn postgres() -> Rig {
    let rig = Rig::with_database(Kind::Postgres, json!({})).await;
    rig.take_writes();
    rig
}

fn too_many_rules() -> Value {
    let names = vec!["x".repeat(63); 64];
    json!({"pgHba": vec![json!({"databases": names, "users": names}); 128]})
}

fn edit_report(rig: &Rig, key: &str, change: Value) {
    let mut report: Value =
        rig.get("configmaps", "db-record").unwrap()["data"][key].as_str().unwrap().parse().unwrap();
    json_patch::merge(&mut report, &change);
    rig.merge("configmaps", "db-record", json!({"data": {key: report.to_string()}}));
}

#[tokio::test]
async fn a_pod_stays_while_its_claim_cannot_be_deleted() {
    let mut rig = postgres().await;
    rig.server.state().forbidden.push("DELETE persistentvolumeclaims/db-3".into());
    rig.merge("postgreses", "db", json!({"spec": {"instances": 2}}));
    rig.settle().await;
    let writes = rig.take_writes();
    assert!(
        writes.contains(&"DELETE persistentvolumeclaims/db-3".into())
            && !writes.contains(&"DELETE pods/db-3".into()),
        "{writes:#?}"
    );
    assert_eq!(rig.condition(POSTGRES, "db", PROGRESSING).0, "False:ApplyFailed");
    assert!(rig.reconcile(POSTGRES, "db").await.failure.is_some());
}

#[tokio::test]
async fn a_pod_is_repaired_although_a_supporting_object_cannot_be_written() {
    for (plural, name) in [
        ("poddisruptionbudgets", "db"),
        ("roles", "db"),
        ("configmaps", "db-config"),
        ("services", "db-ro"),
    ] {
        let mut rig = postgres().await;
        rig.server.state().forbidden.push(format!("PATCH {plural}/{name}"));
        rig.server.state().remove(plural, name);
        rig.server.state().remove("pods", "db-3");
        rig.settle().await;
        assert!(rig.get("pods", "db-3").is_some(), "{plural}");
        assert_eq!(
            [READY, PROGRESSING].map(|name| rig.condition(POSTGRES, "db", name).0),
            ["True:Serving", "False:ApplyFailed"]
        );
    }
}

#[tokio::test]
async fn a_stranger_with_a_pods_name_is_left_alone_and_named() {
    let mut rig = postgres().await;
    rig.server.state().remove("pods", "db-3");
    rig.merge("pods", "db-3", json!({"spec": {"containers": [{"name": "other"}]}}));
    rig.settle().await;
    let (state, message) = rig.condition(POSTGRES, "db", PROGRESSING);
    assert!(state == "False:NameTaken" && message.contains("the Pod db-3"), "{message}");
    assert!(!rig.take_writes().iter().any(|write| write.starts_with("DELETE")));
}

#[tokio::test]
async fn a_config_that_would_not_fit_is_refused_by_name_and_the_last_one_stays() {
    let mut rig = postgres().await;
    let config = rig.get("configmaps", "db-config");
    rig.merge("postgreses", "db", json!({"spec": too_many_rules()}));
    rig.settle().await;
    let (state, message) = rig.condition(POSTGRES, "db", PROGRESSING);
    assert!(state == "False:InvalidSpec" && message.contains("KiB for spec.pgHba"), "{message}");
    assert_eq!(
        (rig.get("configmaps", "db-config"), rig.condition(POSTGRES, "db", READY).0),
        (config, "True:Serving".into())
    );
}

#[tokio::test]
async fn what_cannot_be_read_in_the_record_is_told_and_not_overwritten() {
    let rig = postgres().await;
    edit_report(&rig, "report-3", json!({"protocol": 2}));
    rig.reconcile(POSTGRES, "db").await;
    assert!(rig.condition(POSTGRES, "db", HEALTHY).1.contains("db-3: its report is in protocol 2"));

    rig.merge("configmaps", "db-record", json!({"data": {"volumes": "{"}}));
    rig.take_writes();
    rig.reconcile(POSTGRES, "db").await;
    assert_eq!(rig.condition(POSTGRES, "db", PROGRESSING).0, "False:RecordUnreadable");
    assert_eq!(rig.take_writes(), ["PATCH postgreses/db/status"]);
}

#[tokio::test]
async fn a_database_that_has_never_run_with_its_parameters_is_not_healthy() {
    let rig = postgres().await;
    edit_report(&rig, "report-1", json!({"refusedParameters": "could not access file \"absent\""}));
    rig.reconcile(POSTGRES, "db").await;
    assert_eq!(
        [HEALTHY, PROGRESSING].map(|name| rig.condition(POSTGRES, "db", name).0),
        ["True:Healthy", "False:ParametersRefused"]
    );
    rig.merge("postgreses", "db", json!({"status": null}));
    for _ in 0..2 {
        rig.reconcile(POSTGRES, "db").await;
        assert_eq!(rig.condition(POSTGRES, "db", HEALTHY).0, "False:ParametersRefused");
    }
}

#[tokio::test(start_paused = true)]
async fn it_is_ready_only_once_its_service_has_led_to_the_primary_for_a_second() {
    let mut rig = Rig::new();
    rig.server.state().forbidden.retain(|request| request != LIST_SLICES);
    rig.add_database(Kind::Postgres, "db", json!({"instances": 1}));
    rig.settle().await;
    let ready = async |after: u64| {
        tokio::time::advance(std::time::Duration::from_secs(after)).await;
        rig.reconcile(POSTGRES, "db").await;
        rig.condition(POSTGRES, "db", READY).0
    };
    assert_eq!(ready(60).await, "False:WaitingForService");
    let endpoint = json!({"addresses": ["10.0.0.1"], "targetRef": {"uid": rig.get("pods", "db-1").unwrap()["metadata"]["uid"]}});
    rig.merge("endpointslices", "any", json!({"metadata": {"labels": {"kubernetes.io/service-name": "db-rw"}}, "endpoints": [endpoint]}));
    assert_eq!([ready(0).await, ready(2).await], ["False:WaitingForService", "True:Serving"]);
}

#[tokio::test]
async fn a_claim_that_gets_no_volume_is_explained_by_its_events() {
    let rig = Rig::new();
    rig.add_database(Kind::Postgres, "db", json!({"instances": 1}));
    for _ in 0..2 {
        rig.reconcile(POSTGRES, "db").await;
    }
    let unscheduled = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let status = json!({"phase": "Pending", "conditions": [unscheduled]});
    rig.merge(
        "pods",
        "db-1",
        json!({"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}, "status": status}),
    );
    let claim =
        json!({"uid": rig.get("persistentvolumeclaims", "db-1").unwrap()["metadata"]["uid"]});
    rig.merge("events", "one", json!({"involvedObject": claim, "type": "Warning", "reason": "ProvisioningFailed", "message": "no such class"}));
    rig.reconcile(POSTGRES, "db").await;
    assert_eq!(
        rig.condition(POSTGRES, "db", READY).1,
        "db-1: Unschedulable (ProvisioningFailed: no such class)"
    );
}

#[tokio::test]
async fn no_claim_is_made_while_its_predecessors_report_stays() {
    let mut rig = postgres().await;
    rig.server.state().forbidden.push("PATCH configmaps/db-record".into());
    for plural in ["pods", "persistentvolumeclaims"] {
        rig.server.state().remove(plural, "db-3");
    }
    rig.reconcile(POSTGRES, "db").await;
    assert_eq!(rig.get("persistentvolumeclaims", "db-3"), None);
    rig.server.state().forbidden.pop();
    rig.settle().await;
    assert!(rig.get("pods", "db-3").is_some());
}

#[tokio::test]
async fn a_dropped_users_secret_stays_while_the_edit_cannot_be_applied() {
    let mut rig = Rig::with_database(Kind::Postgres, json!({"users": [{"name": "a"}]})).await;
    let [old, new] = ["a", "b"].map(|user| Names("db").login_secret(user));
    rig.server.state().forbidden.push(format!("POST secrets/{new}"));
    rig.merge("postgreses", "db", json!({"spec": {"users": [{"name": "b"}]}}));
    rig.settle().await;
    assert!(rig.get("secrets", &old).is_some());
    rig.server.state().forbidden.pop();
    rig.settle().await;
    assert!(rig.get("secrets", &old).is_none() && rig.get("secrets", &new).is_some());
}

#[tokio::test]
async fn a_pod_that_loses_its_labels_is_not_told_to_leave() {
    let mut rig = postgres().await;
    let config = rig.get("configmaps", "db-config");
    rig.merge("pods", "db-1", json!({"metadata": {"labels": null}}));
    rig.settle().await;
    assert_eq!(rig.get("configmaps", "db-config"), config);
    assert_eq!(rig.condition(POSTGRES, "db", PROGRESSING).0, "False:NameTaken");
}

#[tokio::test]
async fn volumes_grow_although_the_repository_cannot_be_read() {
    let mut rig = postgres().await;
    rig.server.state().forbidden.push("GET repositories/main".into());
    let spec = json!({"storage": {"size": "2Gi"}, "backup": {"repository": "main"}});
    rig.merge("postgreses", "db", json!({"spec": spec}));
    rig.settle().await;
    let claim = rig.get("persistentvolumeclaims", "db-1").unwrap();
    assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "2Gi");
    assert_eq!(rig.condition(POSTGRES, "db", PROGRESSING).0, "False:ApplyFailed");
}

#[tokio::test]
async fn retain_covers_a_secret_that_the_spec_no_longer_names() {
    let user = json!({"name": "a", "passwordSecret": {"name": "given", "generate": true}});
    let spec = json!({"deletionPolicy": "Delete", "users": [user]});
    let mut rig = Rig::with_database(Kind::Postgres, spec).await;
    let has_owner = |rig: &Rig| {
        rig.get("secrets", "given").unwrap()["metadata"]["ownerReferences"][0].is_object()
    };
    assert!(has_owner(&rig));
    rig.merge("postgreses", "db", json!({"spec": {"deletionPolicy": "Retain", "users": null}}));
    rig.settle().await;
    assert!(!has_owner(&rig));
}

#[tokio::test]
async fn the_status_names_no_durability_that_the_agents_were_not_told() {
    let mut rig = Rig::with_database(Kind::Postgres, json!({"durability": "Available"})).await;
    rig.server.state().forbidden.push("PATCH configmaps/db-config".into());
    rig.merge("postgreses", "db", json!({"spec": {"durability": "Strict"}}));
    rig.settle().await;
    assert_eq!(rig.get("postgreses", "db").unwrap()["status"]["durability"], "Available");
}

#[tokio::test]
async fn an_edit_that_cannot_be_applied_holds_up_neither_repairs_nor_backups() {
    for edit in [json!({"users": [{"name": "b"}]}), too_many_rules()] {
        let mut rig = postgres().await;
        let refused = format!("POST secrets/{}", Names("db").login_secret("b"));
        rig.server.state().forbidden.push(refused);
        rig.merge("postgreses", "db", json!({"spec": edit}));
        rig.server.state().remove("roles", "db");
        rig.add_repository();
        let backup = json!({"target": {"kind": "Postgres", "name": "db"}, "repository": "main"});
        rig.apply(Subject::Backup, "first", backup);
        rig.settle().await;
        assert!(rig.get("roles", "db").is_some());
        assert_eq!(rig.get("backups", "first").unwrap()["status"]["phase"], "Completed");
        assert_ne!(rig.condition(POSTGRES, "db", PROGRESSING).0, "False:UpToDate");
    }
}
