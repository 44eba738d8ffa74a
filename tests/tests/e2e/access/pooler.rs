//! PgBouncer in front of the primary, and of the replicas.

use anyhow::ensure;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Login, Sandbox, assert_fails, eventually};
use serde_json::{Value, json};

use super::{admitted, login_of, to_pooler, turned_away};

/// Waits until a pooler leads to one of `pods`.
async fn leads_to(db: &Database<'_>, login: &Login, pods: &[String]) {
    let mut addresses = Vec::new();
    for pod in pods {
        addresses.push(db.address_of(pod).await);
    }
    eventually(&format!("the pooler to lead to {pods:?}"), async || {
        let found = login.query("SELECT host(inet_server_addr())").await?;
        ensure!(addresses.contains(&found[0]), "it leads to {found:?}");
        Ok(())
    })
    .await;
}

async fn pods_of(sandbox: &Sandbox, pooler: &str) -> String {
    let selector = format!("--selector=holdfast.dev/pooler={pooler}");
    sandbox.kubectl(&["get", "pods", &selector, "--output=name"]).await.unwrap()
}

#[tokio::test]
async fn the_poolers_know_every_user_and_follow_a_failover() {
    let sandbox = Sandbox::shared().await;
    let poolers =
        json!({"pooler": {"instances": 1}, "readPooler": {"instances": 1, "mode": "Session"}});
    let db = sandbox.settled_database("db", poolers).await;
    let app = db.login().await;
    let [writes, reads] =
        db.names().poolers().map(|name| app.through(&format!("{name}.{}.svc", sandbox.namespace)));
    let (primary, replicas) = db.roles().await;
    leads_to(&db, &writes, std::slice::from_ref(&primary)).await;
    leads_to(&db, &reads, &replicas).await;
    assert_fails(writes.without_tls().connect().await.map(drop), "SSL required");
    let mut console = writes.clone();
    console.config.dbname("pgbouncer");
    assert!(console.query("SHOW USERS").await.is_err());

    db.edit(json!({"users": [{"name": "new"}]})).await;
    db.settled().await;
    let new = to_pooler(&db, login_of(&db, "new").await).await;
    admitted(&new).await;
    db.edit(json!({"users": null})).await;
    turned_away(&new, "authentication failed").await;

    let judge = db.judge_with(writes.clone()).await;
    let idle = writes.connect().await.unwrap();
    let pods = pods_of(&sandbox, "db-pooler").await;
    db.agent(&primary).await.signal(Signal::SIGKILL);
    db.successor_of(&primary).await;
    judge.assert_nothing_lost().await;
    idle.query("INSERT INTO ledger VALUES (0)").await.unwrap();
    db.settled().await;
    leads_to(&db, &reads, &db.roles().await.1).await;
    assert_eq!(pods_of(&sandbox, "db-pooler").await, pods);

    db.edit(json!({"readPooler": null})).await;
    sandbox.gone("Service", "db-pooler-ro").await;
    judge.writes_flow().await;
    db.edit(json!({"pooler": null})).await;
    db.settled().await;
    for kind in [
        "deployments",
        "services",
        "poddisruptionbudgets",
        "secrets",
        "sa",
        "roles",
        "rolebindings",
    ] {
        assert!(
            !sandbox.kubectl(&["get", kind, "--output=name"]).await.unwrap().contains("pooler"),
            "{kind}"
        );
    }
}

mod long_tail {
    use super::*;

    /// One pgbench keeps its connections and prepares its statements, and one connects each time.
    /// That blocks a thread, which must so have no other client in the middle of a transaction.
    fn pgbench_pod() -> Value {
        let container = |name: &str, options: &str| {
            json!({
                "name": name,
                "image": "docker.io/library/postgres:17",
                "command": Vec::from_iter(["pgbench", "--host=db-pooler", "--username=app", "--dbname=app"].into_iter().chain(options.split(' '))),
                "env": [{"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": "db-app", "key": "password"}}}],
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            })
        };
        let run = "--time=3600 --skip-some-updates --exit-on-abort --no-vacuum --progress=1";
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pgbench"}, "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 999, "seccompProfile": {"type": "RuntimeDefault"}},
            "initContainers": [container("tables", "--initialize")],
            "containers": [
                container("steady", &format!("{run} --client=8 --rate=40 --protocol=prepared")),
                container("dialling", &format!("{run} --client=2 --jobs=2 --rate=5 --connect")),
            ],
        }})
    }

    #[tokio::test]
    async fn pgbench_sees_no_error_across_ten_switchovers_and_a_rolling_restart() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"pooler": {}})).await;
        admitted(&to_pooler(&db, db.login().await).await).await;
        sandbox.apply(pgbench_pod()).await;
        sandbox
            .kubectl(&["wait", "--for=condition=Ready", "pod/pgbench", "--timeout=3m"])
            .await
            .unwrap();
        let goes_on = async || {
            let done = async || {
                db.sql("SELECT count(*) FROM pgbench_history").await[0].parse::<u32>().unwrap()
            };
            let before = done().await;
            let log = eventually("more transactions", async || {
                let log = sandbox.kubectl(&["logs", "pgbench", "--all-containers"]).await?;
                ensure!(log.contains("error") || done().await > before + 40);
                Ok(log)
            });
            let log = log.await;
            assert!(
                !log.contains("error")
                    && log
                        .lines()
                        .all(|line| !line.starts_with("progress") || line.contains(" 0 failed")),
                "{log}"
            );
        };
        goes_on().await;
        let epoch = db.epoch().await;
        for _ in 0..10 {
            sandbox.holdfast(&["switchover", "db"]).await.unwrap();
            db.settled().await;
            goes_on().await;
        }
        sandbox.holdfast(&["restart", "db", "--timeout=3m"]).await.unwrap();
        db.settled().await;
        goes_on().await;
        assert!(db.epoch().await >= epoch + 11);
        let states = db.pod("pgbench").await["status"]["containerStatuses"].take();
        assert!(
            states.as_array().unwrap().iter().all(|one| one["state"]["running"].is_object()),
            "{states}"
        );
        let is_balanced = "SELECT (SELECT sum(delta) FROM pgbench_history) = (SELECT sum(abalance) FROM pgbench_accounts)";
        assert_eq!(db.sql(is_balanced).await, ["t"]);
    }

    #[tokio::test]
    async fn the_pooler_follows_the_loss_of_the_primarys_node_with_no_operator() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let (primary, replicas) = db.roles().await;
        let placed = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": db.node_of(&replicas[0]).await.to_string()}}});
        db.edit(json!({"pooler": {"instances": 1, "podTemplate": placed}})).await;
        db.settled().await;
        let judge = db.judge_with(to_pooler(&db, db.login().await).await).await;
        sandbox.change_operator(0, None).await;
        sandbox.power_off(db.node_of(&primary).await).await;
        db.successor_of(&primary).await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn the_pooler_and_the_users_outlast_a_restore_in_place_and_a_new_authority() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "users": [{"name": "early"}]}))
            .await;
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        let (time, early) = (db.now().await, login_of(&db, "early").await);
        db.sql("DROP TABLE t").await;
        db.edit(json!({"pooler": {"instances": 1}, "users": [{"name": "late"}], "tls": {"overlap": "1s"}})).await;
        db.settled().await;
        let pods = pods_of(&sandbox, "db-pooler").await;

        sandbox.holdfast(&["restore", "db", "--in-place", "--time", &time]).await.unwrap();
        admitted(&to_pooler(&db, login_of(&db, "late").await).await).await;
        let before = to_pooler(&db, db.login().await).await;
        assert_eq!(before.query("TABLE t").await.unwrap(), ["1"]);
        turned_away(&early, "password authentication failed").await;

        sandbox.delete("secret", "db-ca").await;
        turned_away(&before, "certificate").await;
        db.settled().await;
        sandbox.holdfast(&["restart", "db", "--timeout=3m"]).await.unwrap();
        admitted(&to_pooler(&db, db.login().await).await).await;
        assert_eq!(pods_of(&sandbox, "db-pooler").await, pods);
    }

    #[tokio::test]
    async fn a_change_waits_for_its_window_and_a_pooler_that_cannot_run_says_why() {
        let sandbox = Sandbox::shared().await;
        let broken = json!({"instances": 1, "parameters": {"no_such_setting": 1}});
        let fields = json!({"instances": 1, "pooler": broken, "maintenanceWindows": crate::day_two::window_in(300)});
        let db = sandbox.start_database("db", fields).await;
        db.wait_for("Progressing", "PoolerFailing", "no_such_setting").await;
        db.edit(json!({"pooler": {"parameters": null}})).await;
        db.settled().await;
        let pooled = to_pooler(&db, db.login().await).await;
        admitted(&pooled).await;

        db.edit(json!({"pooler": {"parameters": {"max_client_conn": 1}}})).await;
        db.wait_for("Progressing", "WaitingForWindow", "db-pooler").await;
        let sessions = (pooled.connect().await.unwrap(), pooled.connect().await.unwrap());
        drop(sessions);
        db.edit(json!({"maintenanceWindows": null})).await;
        db.settled().await;
        // The old pod takes clients for a moment longer.
        eventually("a pod that takes only one", async || {
            let (_first, second) = (pooled.connect().await?, pooled.connect().await);
            ensure!(second.is_err_and(|error| format!("{error:#}").contains("max_client_conn")));
            Ok(())
        })
        .await;

        db.edit(json!({"hibernated": true})).await;
        eventually("its pods to go", async || {
            ensure!(pods_of(&sandbox, "db-pooler").await.is_empty());
            Ok(())
        })
        .await;
        db.edit(json!({"hibernated": false})).await;
        admitted(&pooled).await;
    }
}
