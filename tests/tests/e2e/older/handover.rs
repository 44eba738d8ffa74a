//! The documented move from a Patroni cluster, and the way back.

mod long_tail {
    use std::time::Instant;

    use anyhow::ensure;
    use holdfast_compat::OlderKind::Postgresql;
    use holdfast_tests::patroni::{NAME, PASSWORD, Patroni};
    use holdfast_tests::{Judge, Sandbox, eventually};
    use serde_json::{Value, json};

    use crate::older::zalando::{STATE, secret, spec};
    use crate::older::{Older, wait_for_pods};

    const THEIRS: &str = "application=spilo,!holdfast.dev/kind";
    const ENDS_IN_A_SHUTDOWN: &str = "CHECKPOINT; SELECT (checkpoint_lsn = redo_lsn \
        AND pg_last_wal_replay_lsn() - checkpoint_lsn < 200) FROM pg_control_checkpoint()";

    async fn run(sandbox: &Sandbox, command: &str) {
        sandbox.kubectl(&Vec::from_iter(command.split(' '))).await.unwrap();
    }

    async fn patroni_confirms(sandbox: &Sandbox, query: &str) {
        let password = format!("PGPASSWORD={PASSWORD}");
        let psql = [
            "exec",
            "patroni-0",
            "--",
            "env",
            &password,
            "psql",
            "-XAtqc",
            query,
            "-hlocalhost",
            "-Upostgres",
        ];
        eventually(query, async || {
            ensure!(sandbox.kubectl(&psql).await?.trim() == "t");
            Ok(())
        })
        .await;
    }

    /// Patroni keeps its settings in an annotation.
    async fn set_standby_cluster(sandbox: &Sandbox, source: Value) {
        let endpoints = sandbox.get("Endpoints", "patroni-config").await.unwrap();
        let mut config: Value =
            endpoints["metadata"]["annotations"]["config"].as_str().unwrap().parse().unwrap();
        config["standby_cluster"] = source;
        config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        sandbox
            .patch(
                "endpoints",
                "patroni-config",
                json!({"metadata": {"annotations": {"config": config.to_string()}}}),
            )
            .await;
    }

    #[tokio::test]
    async fn the_service_and_the_secrets_go_over_from_patroni_and_back_with_every_write() {
        let sandbox = Sandbox::shared().await;
        for user in ["postgres", "standby"] {
            sandbox
                .secret(&secret(user, NAME), json!({"username": user, "password": PASSWORD}))
                .await;
        }
        let secrets = async || sandbox.get("Secret", &secret("postgres", NAME)).await.unwrap();
        let patroni = Patroni::start(&sandbox, 2, true).await;
        patroni.in_sync().await;
        // As with Zalando's enable_owner_references.
        let uid = sandbox.get("ServiceAccount", NAME).await.unwrap()["metadata"]["uid"].take();
        let owner = json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": NAME, "uid": uid, "controller": true});
        sandbox.patch("Service", NAME, json!({"metadata": {"ownerReferences": [owner]}})).await;
        let (judge, untouched) =
            (Judge::start_gently(patroni.login.clone()).await, secrets().await);

        let rules = ["host all all 0.0.0.0/0 md5", "hostssl replication standby all md5"];
        let older = Older::create(
            &sandbox,
            Postgresql,
            NAME,
            spec(json!({"numberOfInstances": 2, "patroni": {"pg_hba": rules}})),
        )
        .await;
        older.wait_for("Served", "OlderOperator", "the Pod patroni-0").await;
        assert_eq!(sandbox.find("Postgres", NAME).await.unwrap(), None);
        older.patch(json!({"metadata": {"annotations": {"holdfast.dev/name": "new"}}, "spec": {"standby": {"standby_host": NAME}}})).await;
        older.wait_for("Following", "Following", "").await;
        older
            .wait_for(
                "Progressing",
                "NameTaken",
                "label it holdfast.dev/database=new holdfast.dev/kind=Postgres",
            )
            .await;
        wait_for_pods(&sandbox, "application=spilo", &["patroni-0", "patroni-1"]).await;

        run(&sandbox, "scale statefulset/patroni --replicas=1").await;
        wait_for_pods(&sandbox, &format!("{THEIRS},spilo-role=master"), &["patroni-0"]).await;
        wait_for_pods(&sandbox, THEIRS, &["patroni-0"]).await;
        judge.writes_flow().await;
        let db = sandbox.database("new");
        let position = patroni.login.query("SELECT pg_current_wal_lsn()").await.unwrap().remove(0);
        patroni_confirms(
            &sandbox,
            &format!("SELECT flush_lsn >= '{position}' FROM pg_stat_replication"),
        )
        .await;
        let started = Instant::now();
        run(&sandbox, "scale statefulset/patroni --replicas=0").await;
        sandbox.gone("Pod", "patroni-0").await;
        run(&sandbox, "label service/patroni holdfast.dev/database=new holdfast.dev/kind=Postgres")
            .await;
        older.patch(json!({"spec": {"standby": null}})).await;
        judge.assert_nothing_lost().await;
        println!(
            "moving from Patroni took writes away for {:.1?}",
            judge.longest_gap_since(started)
        );
        db.settled().await;
        older.reaches(STATE, json!("Running")).await;
        assert_eq!(db.status().await["origin"]["leftBehindBytes"], 0);
        wait_for_pods(&sandbox, "application=spilo", &["new-1", "new-2"]).await;
        sandbox.holdfast(&["switchover", "new"]).await.unwrap();
        judge.assert_nothing_lost().await;

        older
            .patch(
                json!({"metadata": {"annotations": {"holdfast.dev/spec": "{roleLabels: null}"}}}),
            )
            .await;
        wait_for_pods(&sandbox, "application=spilo", &[]).await;
        set_standby_cluster(&sandbox, json!({"host": "new-rw", "port": 5432})).await;
        run(&sandbox, "scale statefulset/patroni --replicas=1").await;
        let position = db.sql("SELECT pg_current_wal_lsn()").await.remove(0);
        patroni_confirms(&sandbox, &format!("SELECT pg_last_wal_replay_lsn() >= '{position}'"))
            .await;
        patroni_confirms(&sandbox, &ENDS_IN_A_SHUTDOWN.replace("SELECT", "SELECT NOT")).await;
        let started = Instant::now();
        older.patch(json!({"spec": {"numberOfInstances": 0}})).await;
        wait_for_pods(&sandbox, "holdfast.dev/database=new", &[]).await;
        patroni_confirms(&sandbox, ENDS_IN_A_SHUTDOWN).await;
        let labels = json!({"holdfast.dev/database": null, "holdfast.dev/kind": null});
        sandbox.patch("Service", NAME, json!({"metadata": {"labels": labels, "ownerReferences": null}, "spec": {"selector": null}})).await;
        run(&sandbox, "delete endpointslices --selector kubernetes.io/service-name=patroni").await;
        set_standby_cluster(&sandbox, Value::Null).await;
        judge.assert_nothing_lost().await;
        println!("going back took writes away for {:.1?}", judge.longest_gap_since(started));

        older.delete().await;
        sandbox.gone("Service", "new-rw").await;
        judge.assert_nothing_lost().await;
        assert_eq!(secrets().await, untouched);
    }
}
