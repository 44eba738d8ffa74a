//! Backups that wait for their turn, and the failures of the controllers around them.

use holdfast_api::condition::{COMPLETED, PRUNED, READY};
use holdfast_api::database::Kind;
use serde_json::{Value, json};

use super::api_server::Accident;
use super::{Rig, cluster, until_idle};
use crate::controllers::Subject;

fn backup_of(database: &str) -> Value {
    json!({"target": {"kind": "Postgres", "name": database}, "repository": "main"})
}

fn schedule_of(database: &str) -> Value {
    let mut spec = json!({"schedule": "0 0 1 1 *", "verify": false});
    json_patch::merge(&mut spec, &backup_of(database));
    spec
}

async fn with_databases(count: usize) -> Rig {
    let mut rig = Rig::new();
    rig.add_repository();
    (0..count).for_each(|number| {
        rig.add_database(Kind::Postgres, &format!("db{number}"), json!({"instances": 1}))
    });
    rig.settle().await;
    rig.take_writes();
    rig
}

fn in_phase(rig: &Rig, phase: &str) -> usize {
    rig.server
        .state()
        .list("backups")
        .iter()
        .filter(|backup| backup["status"]["phase"] == phase)
        .count()
}

/// How many requests it takes, for each of them, to complete a Backup of so many databases at once.
async fn cost_of_midnight(count: usize) -> usize {
    let rig = with_databases(count).await;
    let test = async {
        until_idle().await;
        rig.take_writes();
        (0..count).for_each(|number| {
            rig.apply(Subject::Backup, &format!("b{number}"), backup_of(&format!("db{number}")))
        });
        for done in (0..count).step_by(8) {
            until_idle().await;
            assert_eq!((in_phase(&rig, "Completed"), in_phase(&rig, "Running")), (done, 8));
            cluster::advance(&mut rig.server.state());
        }
        until_idle().await;
    };
    rig.beside(test).await;
    assert_eq!(in_phase(&rig, "Completed"), count);
    rig.server.state().requests.len() / count
}

#[tokio::test(start_paused = true)]
async fn backups_that_wait_cost_no_requests_and_never_pass_the_cap() {
    let (few, many) = (cost_of_midnight(16).await, cost_of_midnight(48).await);
    assert!(many <= few + few / 4, "{few} and {many} requests for each");
}

#[tokio::test]
async fn a_backup_is_taken_once_whatever_befalls_a_write() {
    let take = async |accident| {
        let mut rig = with_databases(1).await;
        rig.server.state().accident = accident;
        rig.apply(Subject::Backup, "first", backup_of("db0"));
        rig.apply(Subject::Backup, "second", backup_of("db0"));
        rig.settle().await;
        assert_eq!(in_phase(&rig, "Completed"), 2, "{accident:?}");
        assert!(
            rig.get("configmaps", "db0-config").unwrap()["data"]["config"]
                .as_str()
                .unwrap()
                .contains(r#""backups":[]"#)
        );
        rig.take_writes().len()
    };
    for number in 0..take(None).await {
        take(Some((number, Accident::Refusal))).await;
        take(Some((number, Accident::Crash))).await;
    }
}

#[tokio::test]
async fn a_write_that_fails_is_shown_and_counts_as_a_failure() {
    let mut rig = with_databases(1).await;
    rig.apply(Subject::Restore, "back", backup_of("db0"));
    rig.apply(Subject::Repository, "other", json!({"volume": {"size": "1Gi"}}));
    let staging = format!(
        "POST postgreses/db0-r{:.6}",
        rig.get("restores", "back").unwrap()["metadata"]["uid"].as_str().unwrap()
    );
    rig.server
        .state()
        .forbidden
        .extend([staging, "POST persistentvolumeclaims/other-repository".into()]);
    rig.settle().await;
    for (subject, name, condition) in
        [(Subject::Restore, "back", COMPLETED), (Subject::Repository, "other", READY)]
    {
        assert_eq!(rig.condition(subject, name, condition).0, "False:ApplyFailed");
        assert!(rig.reconcile(subject, name).await.failure.is_some());
    }
}

#[tokio::test]
async fn a_read_that_is_refused_is_shown() {
    let mut rig = with_databases(1).await;
    rig.apply(Subject::Restore, "back", backup_of("db0"));
    rig.apply(Subject::Backup, "first", backup_of("db0"));
    rig.apply(Subject::Schedule, "nightly", schedule_of("db0"));
    let reads = ["GET repositories/main", "GET postgreses/db0"];
    rig.server.state().forbidden.extend(reads.map(String::from));
    rig.settle().await;
    for (subject, name, condition) in [
        (Subject::Restore, "back", COMPLETED),
        (Subject::Backup, "first", COMPLETED),
        (Subject::Schedule, "nightly", READY),
    ] {
        assert_eq!(rig.condition(subject, name, condition).0, "False:ApplyFailed", "{name}");
        assert!(rig.reconcile(subject, name).await.failure.is_some());
    }
}

#[tokio::test]
async fn a_schedule_takes_its_backups_although_it_cannot_read_what_retention_needs() {
    let mut rig = with_databases(1).await;
    rig.server.state().forbidden.push("GET restores/".into());
    let long_ago = json!({"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}});
    rig.apply(Subject::Schedule, "nightly", schedule_of("db0"));
    rig.merge("backupschedules", "nightly", long_ago);
    rig.settle().await;
    assert_eq!(in_phase(&rig, "Completed"), 1);
    assert_eq!(rig.condition(Subject::Schedule, "nightly", PRUNED).0, "False:ApplyFailed");
    assert!(rig.reconcile(Subject::Schedule, "nightly").await.failure.is_some());
}

#[tokio::test]
async fn a_backup_keeps_its_place_until_its_end_is_stored() {
    let mut rig = with_databases(1).await;
    for name in ["first", "second"] {
        rig.apply(Subject::Backup, name, backup_of("db0"));
    }
    // The first look only labels it.
    for _ in 0..2 {
        rig.reconcile(Subject::Backup, "first").await;
    }
    assert_eq!(in_phase(&rig, "Running"), 1);
    rig.server.state().forbidden.push("PATCH backups/first/status".into());
    rig.settle().await;
    assert_eq!(rig.condition(Subject::Backup, "second", COMPLETED).0, "False:Queued");

    rig.server.state().forbidden.pop();
    rig.settle().await;
    assert_eq!(in_phase(&rig, "Completed"), 2);
}
