//! What the agent needs of real kubelets, kernels and servers.

mod long_tail {
    use std::fs::{File, TryLockError};

    use anyhow::ensure;
    use holdfast_api::database::Kind;
    use holdfast_tests::faults::{Process, Signal};
    use holdfast_tests::{Database, Sandbox, Subject, blocking, eventually};
    use serde_json::json;

    use crate::failover::event;

    async fn delete_by_force<S: Subject>(db: &Database<'_>, login: S) {
        let judge = db.judge_with(login).await;
        let (agent, server) = (db.agent("db-1").await, db.server("db-1").await);
        let lock = File::open(agent.path("/data")).unwrap().try_lock();
        assert!(matches!(lock, Err(TryLockError::WouldBlock)) && server.holds_lock());

        // Paused, it leaves its server running for as long as the kubelet lets it.
        agent.pause(db.sandbox);
        db.sandbox
            .kubectl(&["delete", "pod", "db-1", "--force", "--grace-period=0"])
            .await
            .unwrap();
        server.ended().await;
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_pod_that_is_deleted_by_force_keeps_its_successor_off_the_volume() {
        for kind in [Kind::Postgres, Kind::MySQL, Kind::Etcd] {
            let sandbox = Sandbox::shared().await.of(kind);
            let db = sandbox.settled_database("db", json!({"instances": 1})).await;
            match kind {
                Kind::Etcd => delete_by_force(&db, db.kv().await).await,
                _ => delete_by_force(&db, db.fixed_login().await).await,
            }
        }
    }

    #[tokio::test]
    async fn a_primary_that_outlives_its_pod_is_replaced_and_stops() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let (judge, server) = (db.judge().await, db.server("db-1").await);
        Process::kubelet_of(db.node_of("db-1").await).unwrap().pause(&sandbox);
        sandbox.kubectl(&["delete", "pod", "db-1", "--force", "--grace-period=0"]).await.unwrap();
        db.successor_of("db-1").await;
        judge.writes_flow().await;
        server.ended().await;
        sandbox.mend();
        db.settled().await;
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn a_pod_that_waits_for_its_volume_says_so() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let agent = db.agent("db-1").await;
        let volume = File::open(agent.path("/data")).unwrap();
        let taken = blocking(move || Ok(volume.lock().map(|()| volume)?));
        let (held, deleted) = tokio::join!(taken, sandbox.kubectl(&["delete", "pod", "db-1"]));
        deleted.unwrap();
        eventually("status to name the wait", async || {
            let status = sandbox.holdfast(&["status", "db"]).await?;
            ensure!(status.contains("an earlier pod to leave the volume"), "{status}");
            Ok(())
        })
        .await;
        drop(held.unwrap());
        db.settled().await;
    }

    #[tokio::test]
    async fn an_event_names_no_length_for_an_outage_that_the_api_server_had_a_part_in() {
        let sandbox = Sandbox::alone().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let (agent, server) = (db.agent("db-1").await, db.server("db-1").await);
        sandbox.stop_api_server().await;
        agent.pause(&sandbox);
        server.signal(Signal::SIGKILL);
        sandbox.start_api_server().await;
        let message = event(&db, "Failover", "took over from db-1").await;
        assert!(!message.contains("away"), "{message}");
    }
}
