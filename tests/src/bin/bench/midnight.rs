//! Many schedules that fire in the same minute, and the requests that this makes.

use std::time::Duration;

use holdfast_api::{Backup, BackupSchedule};
use holdfast_tests::Sandbox;
use jiff::{Timestamp, ToSpan, Unit};
use kube::api::{ListParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use xtask::cmd;
use xtask::shell::Run;

use crate::requests::Requests;
use crate::scale::{fill, spaces_for};

/// Long enough for every Backup to have been made and to have joined the queue.
const WATCHED: Duration = Duration::from_secs(150);

const EVERY_NODE: &str = "--selector=kubernetes.io/hostname";

/// Returns the requests for each schedule.
pub async fn cost(sandbox: &Sandbox, count: usize) -> f64 {
    let (spaces, client) = (spaces_for(sandbox, count).await, Client::try_default().await.unwrap());
    for space in &spaces {
        space.bucket(json!({})).await;
        space.wait_for("Repository", "main", "Ready", "Checked", "").await;
    }
    // The first Backups then keep their places, so that all the others have to queue.
    sandbox.afterwards(|| cmd!("kubectl", "uncordon", EVERY_NODE).run());
    sandbox.kubectl(&["cordon", EVERY_NODE]).await.unwrap();
    let ahead = (60 + i64::try_from(count).unwrap() / 20).seconds();
    let midnight = (Timestamp::now() + ahead).round(Unit::Minute).unwrap();
    fill(&spaces, count, async |namespace, name| {
        let target = json!({"kind": "Etcd", "name": name, "external": {"endpoints": ["http://127.0.0.1:1"]}});
        let schedule = midnight.strftime("%-M %-H * * *").to_string();
        let spec = json!({"target": target, "repository": "main", "schedule": schedule, "verify": false});
        let schedule = serde_json::from_value(Sandbox::manifest("BackupSchedule", name, spec))?;
        Api::<BackupSchedule>::namespaced(client.clone(), namespace)
            .create(&PostParams::default(), &schedule)
            .await?;
        Ok(())
    })
    .await;
    let wait = Duration::try_from(midnight.duration_since(Timestamp::now()));
    tokio::time::sleep(wait.expect("the schedules were not made in time")).await;
    let before = Requests::so_far(sandbox).await;
    tokio::time::sleep(WATCHED).await;
    let requests = before.since(sandbox).await.total();
    let mut made = 0;
    for space in &spaces {
        let backups = Api::<Backup>::namespaced(client.clone(), &space.namespace);
        made += backups.list_metadata(&ListParams::default()).await.unwrap().items.len();
    }
    assert!(made >= count, "only {made} of {count} schedules have fired");
    println!("  {count} schedules: {requests} requests in the {WATCHED:?} after they fire");
    for space in &spaces {
        space.wipe().await;
    }
    sandbox.mend();
    requests as f64 / count as f64
}
