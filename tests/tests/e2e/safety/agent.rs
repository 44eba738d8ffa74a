//! What the agent needs of real kubelets, kernels and servers.

mod long_tail {
    use std::fs::{File, TryLockError};

    use holdfast_api::database::Kind;
    use holdfast_tests::faults::Signal;
    use holdfast_tests::{Database, Sandbox, Subject};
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
