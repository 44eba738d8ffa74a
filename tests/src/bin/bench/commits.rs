//! Commits a second under Strict, beside Patroni's and a plain semi-synchronous pair of MySQL's.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::faults::Process;
use holdfast_tests::patroni::Patroni;
use holdfast_tests::{Login, Sandbox, eventually};
use serde_json::json;

use crate::traffic::Traffic;
use crate::{busy, median};

const CLIENTS: usize = 16;
const LENGTH: Duration = Duration::from_secs(10);

pub async fn run(runs: usize) {
    let sandbox = Sandbox::alone().await;
    let db = sandbox.settled_database("db", busy::spec()).await;
    let (patroni, _) = Patroni::with_tls(&sandbox).await;
    patroni.in_sync().await;
    let volume = db.agent("db-1").await.path("/data");
    compare("PostgreSQL", "Patroni", [&db.fixed_login().await, &patroni.login], &volume, runs)
        .await;
    drop(sandbox);

    let (sandbox, mut spec) = (Sandbox::alone().await.of(Kind::MySQL), busy::spec());
    (spec["instances"], spec["durability"]) = (json!(2), json!("Strict"));
    spec["parameters"] = json!({"require_secure_transport": false});
    let db = sandbox.settled_database("db", spec).await;
    let image = db.pod("db-1").await["spec"]["containers"][0]["image"].take();
    let (ours, plain) =
        (db.fixed_login().await.without_tls(), plain_pair(&sandbox, image.as_str().unwrap()).await);
    let volume = db.agent("db-1").await.path("/data");
    compare("MySQL", "a plain pair", [&ours, &plain], &volume, runs).await;
}

/// The two take turns, with a pause after each in which the replicas can catch up.
async fn compare(ours: &str, theirs: &str, logins: [&Login; 2], volume: &Path, runs: usize) {
    let mut rates = [Vec::new(), Vec::new()];
    let mut syncs = Vec::new();
    for login in logins {
        login.query("CREATE TABLE entries (id int8 PRIMARY KEY, note text)").await.unwrap();
    }
    for side in [0, 1, 1, 0].into_iter().cycle().take(2 * runs) {
        let traffic = Traffic::of(logins[side], CLIENTS, || {
            let insert =
                |_| format!("INSERT INTO entries VALUES ({}, 'an entry');", rand::random::<i64>());
            format!("BEGIN; {} COMMIT", String::from_iter((0..10).map(insert)))
        });
        tokio::time::sleep(LENGTH).await;
        rates[side].push(traffic.commits_a_second().round() as u32);
        syncs.extend(sync_times(volume));
        drop(traffic);
        tokio::time::sleep(LENGTH).await;
    }
    let [own, other] = rates.clone().map(|rates| f64::from(median(rates)));
    println!(
        "{ours} makes {own} commits a second and {theirs} {other}: {:.2} of it ({rates:?}). A sync took {:.2?} meanwhile",
        own / other,
        median(syncs)
    );
}

fn sync_times(volume: &Path) -> Vec<Duration> {
    let mut file = tempfile::tempfile_in(volume).unwrap();
    let mut time = || {
        let started = Instant::now();
        file.write_all(&[0; 512])
            .and_then(|()| file.sync_data())
            .map(|()| started.elapsed())
            .unwrap()
    };
    (0..50).map(|_| time()).collect()
}

/// Two servers with MySQL's defaults, which never sync the relay log before they acknowledge, and as much memory.
async fn plain_pair(sandbox: &Sandbox, image: &str) -> Login {
    let mut addresses = Vec::new();
    for id in [1, 2] {
        let name = format!("plain-{id}");
        let server = "mysqld --no-defaults --datadir=/data/mysql --socket=/tmp/socket --mysqlx=OFF --secure-file-priv=NULL";
        let script = format!(
            "echo \"SET sql_log_bin = 0; CREATE DATABASE app; CREATE USER app IDENTIFIED BY 'lab'; GRANT ALL ON *.* TO app;\" | tr ';' '\\n' | sed '/./s/$/;/' >/tmp/init; \
             {server} --initialize-insecure --init-file=/tmp/init && exec {server} --skip-name-resolve --server-id={id} --gtid-mode=ON --enforce-gtid-consistency=ON \
             --innodb-buffer-pool-size=384M --innodb-redo-log-capacity=512M --innodb-read-io-threads=4 '--plugin-load-add=semisync_source.so;semisync_replica.so' \
             --rpl-semi-sync-source-enabled={} --rpl-semi-sync-replica-enabled=ON --rpl-semi-sync-source-timeout=1000000000",
            id == 1
        );
        let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "8Gi"}}}});
        let spec = json!({
            "securityContext": {"runAsNonRoot": true, "runAsUser": 999, "fsGroup": 999, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "mysql", "image": image, "command": ["sh", "-c", script],
                "resources": busy::spec()["resources"],
                "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tmp", "mountPath": "/tmp"}],
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
            "volumes": [{"name": "data", "ephemeral": {"volumeClaimTemplate": claim}}, {"name": "tmp", "emptyDir": {}}],
        });
        sandbox.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})).await;
        eventually("the server", async || Process::first_in(&sandbox.get("Pod", &name).await?))
            .await;
        addresses.push(sandbox.database(&name).address_of(&name).await);
    }
    let [source, replica] = [0, 1].map(|at| {
        let config = format!("host={} port=3306 user=app password=lab dbname=app", addresses[at]);
        Login::plain_mysql(config.parse().unwrap())
    });
    let follow = format!(
        "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{}', SOURCE_USER = 'app', SOURCE_PASSWORD = 'lab', SOURCE_SSL = 1, \
         SOURCE_AUTO_POSITION = 1, SOURCE_CONNECT_RETRY = 1; START REPLICA",
        addresses[0]
    );
    eventually("the replica", async || replica.query(&follow).await).await;
    eventually("the pair", async || {
        ensure!(
            source.query("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_clients'").await? == ["1"]
        );
        Ok(())
    })
    .await;
    source
}
