//! Upgrading from the last release, with a database of each engine that it has made.

mod long_tail {
    use anyhow::ensure;
    use futures::future::join_all;
    use holdfast_api::database::Kind;
    use holdfast_tests::faults::{Signal, operator_image, operator_pods};
    use holdfast_tests::{Database, Sandbox, eventually};
    use serde_json::{Value, json};

    use crate::day_two::Writer;

    const PODS: [&str; 3] = ["db-1", "db-2", "db-3"];

    /// Each instance's UID, and how often its container has restarted.
    async fn lives(db: &Database<'_>) -> Vec<[Value; 2]> {
        let life = async |name| {
            let mut pod = db.pod(name).await;
            let restarts = pod["status"]["containerStatuses"][0]["restartCount"].take();
            [pod["metadata"]["uid"].take(), restarts]
        };
        join_all(PODS.map(life)).await
    }

    async fn runs_agent_of(db: &Database<'_>, pod: &str, image: &str) -> bool {
        db.pod(pod).await["spec"]["initContainers"][0]["image"] == image
    }

    async fn fail_over(db: &Database<'_>) {
        let primary = db.primary().await;
        let (agent, server) = (db.agent(&primary).await, db.server(&primary).await);
        agent.pause(db.sandbox);
        server.signal(Signal::SIGKILL);
        db.successor_of(&primary).await;
        agent.signal(Signal::SIGCONT);
        db.settled().await;
    }

    async fn lost_in_a_copy(db: &Database<'_>, writer: &mut Writer) -> Vec<i64> {
        match writer {
            Writer::Sql(judge) => judge.stop(),
            Writer::Keys(judge) => judge.stop(),
        }
        db.archived().await;
        let copy = db.copy("copy", &[]).await.unwrap();
        match writer {
            Writer::Sql(judge) => judge.verdict_at(&copy.login().await).await.lost,
            Writer::Keys(judge) => judge.verdict_at(&copy.kv().await).await.lost,
        }
    }

    #[tokio::test]
    async fn an_upgrade_restarts_nothing_and_old_and_new_agents_work_together() {
        let sandbox = Sandbox::alone().await;
        let new = operator_image().unwrap();
        sandbox.install_release().await;
        let spaces = join_all(Kind::ALL.map(async |kind| sandbox.neighbour().await.of(kind))).await;
        let mut databases = Vec::new();
        for space in &spaces {
            space.bucket(json!({})).await;
            let db = space.settled_database("db", json!({"backup": {"repository": "main"}})).await;
            db.recoverable().await;
            assert!(!runs_agent_of(&db, "db-1", &new).await);
            databases.push((Writer::start(&db).await, lives(&db).await, db));
        }

        sandbox.mend();
        eventually("the old operator to end", async || {
            ensure!(operator_pods().await?.len() == 1);
            Ok(())
        })
        .await;
        for (writer, before, db) in &databases {
            // Only the new operator can have seen this.
            db.edit(json!({"backup": {"verify": false}})).await;
            db.settled().await;
            db.recoverable().await;
            writer.assert_nothing_lost().await;
            assert_eq!(lives(db).await, *before, "{}", db.kind);
        }

        for (mut writer, _, db) in databases {
            let replica = db.roles().await.1.remove(0);
            db.sandbox.delete("pod", &replica).await;
            db.settled().await;
            assert!(runs_agent_of(&db, &replica, &new).await);
            // Once from an old agent, and once from the new one.
            fail_over(&db).await;
            if db.primary().await != replica {
                db.sandbox.holdfast(&["switchover", "db", "--to", &replica]).await.unwrap();
                db.settled().await;
            }
            fail_over(&db).await;
            writer.assert_nothing_lost().await;

            let backup = db.back_up("mixed", &["--verify"]).await.unwrap();
            assert_eq!(backup["drill"]["phase"], "Completed");
            assert_eq!(lost_in_a_copy(&db, &mut writer).await, [0; 0]);

            let writer = Writer::start(&db).await;
            db.sandbox.holdfast(&["restart", "db", "--timeout=4m"]).await.unwrap();
            writer.assert_nothing_lost().await;
            db.recoverable().await;
            for pod in PODS {
                assert!(runs_agent_of(&db, pod, &new).await, "{pod}");
            }
            db.sandbox.wipe().await;
        }
    }
}
