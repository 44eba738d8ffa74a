//! Tablespaces, on every path that data takes.

mod long_tail {
    use holdfast_api::protocol::hazard::HazardKind;
    use holdfast_tests::faults::Signal;
    use holdfast_tests::legacy::Legacy;
    use holdfast_tests::{Database, Sandbox, eventually};
    use serde_json::json;

    use super::super::{life_of, reports, run_in};

    /// Makes the folder in this pod only, and a table of the tablespace's name with one row.
    async fn create(db: &Database<'_>, pod: &str, name: &str, location: &str) {
        db.sandbox.kubectl(&["exec", pod, "--", "mkdir", "-p", location]).await.unwrap();
        let statements = [
            &*format!("CREATE TABLESPACE {name} LOCATION '{location}'"),
            &format!("CREATE TABLE {name} TABLESPACE {name} AS SELECT '{name}' AS name"),
            "CHECKPOINT",
        ];
        run_in(db, pod, "app", &statements).await;
    }

    fn rows(names: &[&str]) -> String {
        let tables = Vec::from_iter(names.iter().map(|name| format!("(TABLE {name})")));
        format!("SELECT concat_ws(' ', {})", tables.join(", "))
    }

    async fn holds(db: &Database<'_>, pod: &str, names: &[&str]) {
        let query = ["exec", pod, "--", "psql", "-XAtc", &rows(names), "app"];
        let found = eventually(&format!("{pod} to have {names:?}"), async || {
            db.sandbox.kubectl(&query).await
        })
        .await;
        assert_eq!(found.trim(), names.join(" "));
    }

    async fn location(db: &Database<'_>, pod: &str, name: &str) -> String {
        let query = format!(
            "SELECT pg_tablespace_location(oid) FROM pg_tablespace WHERE spcname = '{name}'"
        );
        db.sql_in(pod, &query).await.unwrap()
    }

    async fn nonce(db: &Database<'_>, ordinal: u8) -> u64 {
        db.record_map().await.unwrap().reports[&ordinal].member.unwrap().nonce
    }

    #[tokio::test]
    async fn one_reaches_replicas_that_run_are_rewound_or_are_cloned() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({})).await;
        let (judge, life, member) =
            (db.judge().await, life_of(&db, "db-2").await, nonce(&db, 1).await);
        create(&db, "db-1", "early", "/data/new/a=b").await;
        holds(&db, "db-2", &["early"]).await;
        assert_eq!(life_of(&db, "db-2").await, life);

        let (agent, server) = (db.agent("db-1").await, db.server("db-1").await);
        agent.pause(&sandbox);
        let successor = db.successor_of("db-1").await;
        judge.writes_flow().await;
        db.write_unacknowledged("db-1").await;
        server.signal(Signal::SIGKILL);
        create(&db, &successor, "late", "/data/late").await;
        agent.signal(Signal::SIGCONT);
        db.settled().await;
        holds(&db, "db-1", &["early", "late"]).await;
        assert_eq!(nonce(&db, 1).await, member);

        create(&db, &successor, "around", "/data/new").await;
        sandbox.delete("pvc", "db-1").await;
        db.settled().await;
        assert_ne!(nonce(&db, 1).await, member);
        holds(&db, "db-1", &["early", "late", "around"]).await;
        assert_eq!(location(&db, "db-1", "early").await, "/data/new/a=b");
        judge.assert_nothing_lost().await;
    }

    #[tokio::test]
    async fn one_is_backed_up_drilled_restored_and_extracted() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        let names = ["early", "inside", "outside", "late"];
        create(&db, "db-1", "early", "/data/early").await;
        create(&db, "db-1", "inside", "/data/postgres/inside").await;
        create(&db, "db-1", "outside", "/tmp/outside").await;
        db.back_up("b", &["--verify"]).await.unwrap();
        sandbox.wait_for("Backup", "b", "Verified", "DrillPassed", "").await;
        create(&db, "db-1", "late", "/data/late").await;
        db.archived().await;

        let copy = db.copy("copy", &[]).await.unwrap();
        holds(&copy, "copy-1", &names).await;
        assert_eq!(location(&copy, "copy-1", "early").await, "/data/early");
        assert!(location(&copy, "copy-1", "outside").await.starts_with("/data/tablespaces/"));

        let folder = tempfile::tempdir().unwrap();
        let data = folder.path().join("data").display().to_string();
        db.repo("extract", &[&data]).await.unwrap();
        let links =
            "SELECT count(*) FROM pg_tablespace WHERE pg_tablespace_location(oid) LIKE '/%'";
        let found = db.ask_extracted(&data, &[&rows(&names), links]).await;
        assert_eq!(found, names.join(" ") + "\n0\n");
    }

    #[tokio::test]
    async fn one_is_upgraded_also_from_inside_the_data_folder() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"version": "16", "instances": 2})).await;
        create(&db, "db-1", "beside", "/data/beside").await;
        create(&db, "db-1", "inside", "/data/postgres/inside").await;
        db.edit(json!({"version": "17"})).await;
        db.upgraded_to(17).await;
        for pod in ["db-1", "db-2"] {
            holds(&db, pod, &["beside", "inside"]).await;
            let folders =
                sandbox.kubectl(&["exec", pod, "--", "ls", "/data/beside"]).await.unwrap();
            assert!(folders.starts_with("PG_17_") && folders.lines().count() == 1, "{folders}");
        }
    }

    #[tokio::test]
    async fn one_outside_the_volume_is_named_and_stops_no_write() {
        let sandbox = Sandbox::shared().await;
        let db =
            sandbox.settled_database("db", json!({"instances": 2, "durability": "Strict"})).await;
        create(&db, "db-1", "fleeting", "/tmp/fleeting").await;
        reports(&db, &[(HazardKind::UncopiedData, "fleeting in /tmp/fleeting")]).await;
        holds(&db, "db-2", &["fleeting"]).await;

        sandbox.delete("pod", "db-2").await;
        db.settled().await;
        holds(&db, "db-2", &["fleeting"]).await;
        assert!(location(&db, "db-2", "fleeting").await.starts_with("/data/tablespaces/"));
    }

    #[tokio::test]
    async fn a_replica_without_the_library_gets_one_by_starting_again() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 2})).await;
        let link =
            ["exec", "db-2", "--", "ln", "-s", "/dev/null", "/holdfast-run/holdfast.so.partial"];
        sandbox.kubectl(&link).await.unwrap();
        db.server("db-2").await.signal(Signal::SIGKILL);
        db.answers("db-2", "SHOW shared_preload_libraries", "").await;
        // The next start goes without the library too.
        sandbox.kubectl(&link).await.unwrap();
        create(&db, "db-1", "plain", "/data/plain").await;
        holds(&db, "db-2", &["plain"]).await;
    }

    #[tokio::test]
    async fn a_server_that_moves_in_brings_its_own_onto_the_volume() {
        let sandbox = Sandbox::shared().await;
        let old = Legacy::start(&sandbox, "17").await;
        sandbox.kubectl(&["exec", "old", "--", "mkdir", "/tmp/theirs"]).await.unwrap();
        old.sql("app", "CREATE TABLESPACE theirs LOCATION '/tmp/theirs'").await;
        old.sql("app", "CREATE TABLE theirs TABLESPACE theirs AS SELECT 'theirs'").await;
        let mut fields = Legacy::standby();
        fields["instances"] = json!(2);
        let db = sandbox.start_database("db", fields).await;
        db.following().await;
        for pod in ["db-1", "db-2"] {
            holds(&db, pod, &["theirs"]).await;
            assert!(location(&db, pod, "theirs").await.starts_with("/data/tablespaces/"));
        }
    }
}
