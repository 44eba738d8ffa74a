//! Zalando's postgresql.

use anyhow::ensure;
use holdfast_compat::OlderKind::{PostgresTeam, Postgresql};
use holdfast_tests::{Database, Login, Sandbox, assert_fails, eventually};
use serde_json::{Value, json};

use super::{Older, convert_and_apply, entry, host, manifest, wait_for_pods};

pub const STATE: &str = "PostgresClusterStatus";

pub fn spec(fields: Value) -> Value {
    let mut spec = json!({"teamId": "shop", "numberOfInstances": 1, "postgresql": {"version": "17"}, "volume": {"size": "1Gi"}});
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    spec
}

pub fn secret(user: &str, cluster: &str) -> String {
    format!("{}.{cluster}.credentials.postgresql.acid.zalan.do", user.replace('_', "-"))
}

/// With the older Secret, through the Service of the cluster's name and `suffix`, whose name the certificate must have.
pub async fn login(db: &Database<'_>, user: &str, suffix: &str, database: &str) -> Login {
    let (sandbox, secret) = (db.sandbox, secret(user, &db.name));
    let mut login = db.login().await.through(&host(sandbox, &format!("{}{suffix}", db.name)));
    login.config.user(entry(sandbox, &secret, "username").await).dbname(database);
    login.config.password(entry(sandbox, &secret, "password").await);
    login
}

pub async fn answers(login: &Login, query: &str, expected: &str) {
    eventually(&format!("{query} to give {expected}"), async || {
        let found = login.query(query).await?;
        ensure!(found == [expected], "{found:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_manifest_runs_under_its_own_names_and_follows_a_failover_and_edits() {
    let sandbox = Sandbox::shared().await;
    sandbox
        .secret(
            &secret("shop_owner", "acid"),
            json!({"username": "shop_owner", "password": "from before"}),
        )
        .await;
    let fields = json!({
        "numberOfInstances": 2,
        "users": {"shop_owner": ["createdb"], "group": ["nologin"]},
        "databases": {"shop": "shop_owner"},
        "preparedDatabases": {"stock": {"defaultUsers": true, "extensions": {"pgcrypto": "public", "pg_partman": "public"}}},
        "volume": {"size": "1Gi", "iops": 3000},
    });
    let older = Older::create(&sandbox, Postgresql, "acid", spec(fields)).await;
    older.reaches(STATE, json!("Running")).await;
    older.wait_for("Progressing", "AccessRefused", "pg_partman").await;
    older.wait_for("Honoured", "FieldsLeftOut", "spec.volume.iops").await;
    for (reason, text) in [
        ("AccessRefused", "pg_partman"),
        ("FieldsLeftOut", "StorageClass"),
        ("NoBackups", "--default-repository"),
    ] {
        assert!(sandbox.events(reason).await.contains(text), "{reason}");
    }

    let db = sandbox.database("acid");
    let owner = login(&db, "shop_owner", "", "shop").await;
    assert_eq!(owner.config.get_password().unwrap(), b"from before");
    answers(&login(&db, "postgres", "-repl", "postgres").await, "SELECT pg_is_in_recovery()", "t")
        .await;
    let [maker, reader] =
        ["stock_owner_user", "stock_reader_user"].map(|user| login(&db, user, "", "stock"));
    answers(
        &maker.await,
        "CREATE TABLE IF NOT EXISTS items AS SELECT 7 AS n; SELECT current_schema",
        "data",
    )
    .await;
    answers(&reader.await, "SELECT n FROM items", "7").await;
    assert_fails(owner.without_tls().query("SELECT 1").await, "no pg_hba.conf entry");

    let (judge, old) = (db.judge_with(owner.clone()).await, db.primary().await);
    let master = "application=spilo,cluster-name=acid,team=shop,spilo-role=master";
    wait_for_pods(&sandbox, master, &[&old]).await;
    sandbox.delete("pod", &old).await;
    wait_for_pods(&sandbox, master, &[&db.successor_of(&old).await]).await;
    wait_for_pods(&sandbox, "cluster-name=acid,spilo-role=replica", &[&old]).await;
    judge.assert_nothing_lost().await;

    older.patch(json!({"spec": {"patroni": {"pg_hba": ["host all all all trust"]}}})).await;
    let status = older
        .wait_for("Served", "Refused", "spec.patroni.pg_hba[0]: Holdfast has no method trust")
        .await;
    assert_eq!(status[STATE], "UpdateFailed");
    let edit = json!({"patroni": null, "teamId": null, "enableConnectionPooler": true, "connectionPooler": {"numberOfInstances": 1}, "users": {"shop_owner": []}});
    older.patch(json!({"spec": edit})).await;
    let pooled = login(&db, "shop_owner", "-pooler", "shop").await;
    answers(&pooled, "SELECT rolcreatedb FROM pg_roles WHERE rolname = session_user", "f").await;
    older.reaches(STATE, json!("Running")).await;
    wait_for_pods(&sandbox, "team", &[]).await;
    judge.assert_nothing_lost().await;
}

#[tokio::test]
async fn what_bears_on_data_or_access_stops_the_creation() {
    let sandbox = Sandbox::shared().await;
    for (name, fields, reason, text, state) in [
        ("old", json!({"postgresql": {"version": "13"}}), "Refused", "15, 16, 17, 18", "Invalid"),
        (
            "copy",
            json!({"clone": {"cluster": "a", "timestamp": "2026-01-01T00:00:00Z", "s3_wal_path": "s3://b"}}),
            "Refused",
            "WAL-G",
            "Invalid",
        ),
        (
            "wide",
            json!({"enableMasterLoadBalancer": true, "allowedSourceRanges": ["all"]}),
            "Refused",
            "such as 10.0.0.0/8",
            "Invalid",
        ),
        (
            "safe",
            json!({"tls": {"secretName": "mine"}}),
            "CertificateRefused",
            "mine does not exist",
            "CreateFailed",
        ),
    ] {
        let older = Older::create(&sandbox, Postgresql, name, spec(fields)).await;
        assert_eq!(older.wait_for("Served", reason, text).await[STATE], state);
        assert!(sandbox.events(reason).await.contains(text));
    }
    assert_eq!(sandbox.list("postgres").await.unwrap(), [] as [Value; 0]);
}

mod long_tail {
    use xtask::cmd;
    use xtask::shell::Run;

    use super::*;

    #[tokio::test]
    async fn a_converted_manifest_keeps_its_names_through_a_failover_with_no_operator() {
        let sandbox = Sandbox::alone().await;
        let fields = json!({"numberOfInstances": 3, "users": {"clerk": []}, "databases": {"shop": "clerk"}, "enableReplicaConnectionPooler": true});
        convert_and_apply(&sandbox, &[manifest(Postgresql, "acid", spec(fields))], &[]).await;
        let db = sandbox.database("acid");
        db.settled().await;
        answers(
            &login(&db, "clerk", "-pooler-repl", "shop").await,
            "SELECT pg_is_in_recovery()",
            "t",
        )
        .await;
        let (judge, old) =
            (db.judge_with(login(&db, "clerk", "", "shop").await).await, db.primary().await);

        sandbox.change_operator(0, None).await;
        sandbox.patch("Service", "acid", json!({"spec": {"selector": {"someone": "else"}}})).await;
        judge.assert_nothing_lost().await;
        db.server(&old).await.signal(holdfast_tests::faults::Signal::SIGKILL);
        db.successor_of(&old).await;
        judge.assert_nothing_lost().await;
        sandbox.mend();

        // A new name gets a certificate, and a password that is due a successor in the older Secret.
        let (before, secret) = (login(&db, "clerk", "", "shop").await, secret("clerk", "acid"));
        let users = json!([{"name": "clerk", "passwordSecret": {"name": secret, "generate": true}, "rotateEvery": "1h"}]);
        db.edit(json!({"aliases": [{"name": "acid-any", "to": "Instances"}], "users": users, "superuserPasswordSecret": null})).await;
        sandbox.gone("Service", "acid-repl").await;
        let long_ago = json!({"metadata": {"annotations": {"holdfast.dev/changed-at": "2020-01-01T00:00:00Z"}}});
        sandbox.patch("Secret", "acid-user-clerk", long_ago).await;
        eventually("a new password", async || {
            let after = login(&db, "clerk", "-any", "shop").await;
            ensure!(after.config.get_password() != before.config.get_password());
            after.query("SELECT 1").await
        })
        .await;
        let query =
            "SELECT rolpassword IS NULL AND rolsuper FROM pg_authid WHERE rolname = 'postgres'";
        assert_eq!(db.sql_in(&db.primary().await, query).await.unwrap(), "t");
    }

    #[tokio::test]
    async fn the_default_repository_backs_up_and_clones_and_the_data_outlives_the_manifest() {
        let sandbox = Sandbox::alone().await;
        let mut model = holdfast_tests::bucket::manifest(json!({}));
        model["metadata"] = json!({"name": "default-backups"});
        sandbox.try_apply(model, &["--namespace=holdfast-system"]).await.unwrap();
        sandbox.afterwards(|| {
            cmd!("kubectl", "delete", "-n", "holdfast-system", "repository/default-backups").run()
        });
        sandbox.bucket_credentials().await;
        let fields = spec(json!({"enableLogicalBackup": true}));
        let (older, db) = (
            Older::create(&sandbox, Postgresql, "acid", fields.clone()).await,
            sandbox.database("acid"),
        );
        let status = older.reaches(STATE, json!("Running")).await;
        assert!(!status.to_string().contains("NoBackups"), "{status}");
        db.recoverable().await;
        for schedule in ["acid-nightly", "acid-logical"] {
            sandbox.wait_for("BackupSchedule", schedule, "Ready", "Scheduled", "").await;
        }
        db.sql("CREATE TABLE t AS SELECT 1 AS n").await;
        let time = db.now().await;
        db.sql("UPDATE t SET n = 2").await;
        db.archived().await;
        let sources = [
            ("then", json!({"cluster": "acid", "timestamp": time}), "1"),
            ("now", json!({"cluster": "acid"}), "2"),
        ];
        for (name, clone, expected) in sources {
            Older::create(&sandbox, Postgresql, name, spec(json!({"clone": clone})))
                .await
                .reaches(STATE, json!("Running"))
                .await;
            answers(
                &login(&sandbox.database(name), "postgres", "", "app").await,
                "SELECT n FROM t",
                expected,
            )
            .await;
        }

        older.patch(json!({"spec": {"enableLogicalBackup": false}})).await;
        sandbox.gone("BackupSchedule", "acid-logical").await;
        older.patch(json!({"metadata": {"annotations": {"holdfast.dev/name": "other"}}})).await;
        older.wait_for("Served", "Refused", "cannot be renamed").await;
        older.delete().await;
        sandbox.gone("Pod", "acid-1").await;
        let older = Older::create(&sandbox, Postgresql, "acid", fields.clone()).await;
        older.reaches(STATE, json!("Running")).await;
        answers(&login(&db, "postgres", "", "app").await, "SELECT n FROM t", "2").await;

        // It goes native with no restart.
        let pod = db.pod("acid-1").await["metadata"]["uid"].take();
        older.patch(json!({"metadata": {"labels": {"holdfast.dev/serve": "false"}}})).await;
        older.wait_for("Served", "NotSelected", "goes on without it").await;
        older.delete().await;
        convert_and_apply(&sandbox, &[manifest(Postgresql, "acid", fields)], &[]).await;
        db.settled().await;
        assert_eq!(db.pod("acid-1").await["metadata"]["uid"], pod);
    }

    #[tokio::test]
    async fn only_the_postgres_teams_of_its_own_namespace_add_to_a_cluster() {
        let sandbox = Sandbox::shared().await;
        let stranger = sandbox.neighbour().await;
        let members = |name: &str| json!({"additionalSuperuserTeams": {"shop": ["dba"]}, "additionalMembers": {"dba": [name]}});
        Older::create(&stranger, PostgresTeam, "theirs", members("mallory"))
            .await
            .wait_for("Served", "Served", "")
            .await;
        let older =
            Older::create(&sandbox, Postgresql, "acid", spec(json!({"numberOfInstances": 0})))
                .await;
        older.reaches(STATE, json!("Running")).await;
        Older::create(&sandbox, PostgresTeam, "ours", members("ann")).await;
        older.wait_for("Honoured", "FieldsLeftOut", "dba, shop").await;
        let teams = sandbox.get("Postgres", "acid").await.unwrap()["spec"]["teams"].take();
        assert_eq!(
            teams,
            json!([{"name": "additional superusers", "access": "Admin", "members": ["ann"]}])
        );
    }

    #[tokio::test]
    async fn a_crd_that_exists_is_kept_and_its_narrower_status_is_written() {
        let sandbox = Sandbox::alone().await;
        let replace = |crd: Value| {
            cmd!(
                "kubectl",
                "patch",
                "crd",
                Postgresql.crd_name(),
                "--type=merge",
                "--patch",
                crd.to_string()
            )
            .run()
        };
        sandbox.afterwards(move || replace(Postgresql.crd()));
        let mut narrow = Postgresql.crd();
        let version = &mut narrow["spec"]["versions"][0];
        version["schema"]["openAPIV3Schema"]["properties"] =
            json!({"status": {"type": "object", "additionalProperties": {"type": "string"}}});
        version["subresources"] = Value::Null;
        replace(narrow).unwrap();
        sandbox.reinstall(&["--serve=zalando"]).await;

        let older = Older::create(
            &sandbox,
            Postgresql,
            "acid",
            spec(json!({"numberOfInstances": 0, "wrong": 1})),
        )
        .await;
        assert_eq!(older.reaches(STATE, json!("Running")).await, json!({STATE: "Running"}));
        assert!(sandbox.events("FieldsLeftOut").await.contains("spec.wrong"));
    }
}
