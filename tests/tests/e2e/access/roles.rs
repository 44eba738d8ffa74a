//! `users`, `databases`, `pgHba` and `initdb`.

use anyhow::ensure;
use holdfast_tests::{Database, Sandbox, assert_fails, eventually};
use serde_json::json;

use super::{ODD, admitted, assert_never_told, login_of, turned_away};
use crate::admission::assert_refused;

/// As the superuser, in the database postgres.
async fn value(db: &Database<'_>, query: &str) -> String {
    db.sql_in(&db.primary().await, query).await.unwrap()
}

#[tokio::test]
async fn rights_are_granted_and_revoked_and_removing_an_entry_drops_nothing() {
    let sandbox = Sandbox::shared().await;
    let shop = json!({
        "name": "shop", "owner": "boss", "roles": true,
        "schemas": [{"name": "sales", "roles": true}, {"name": "hr"}],
        "extensions": [{"name": "earthdistance"}, {"name": "hstore", "version": "1.7", "schema": "hr"}],
    });
    let users = json!([
        {"name": "boss", "attributes": ["CREATEDB", "BYPASSRLS"], "memberOf": ["pg_monitor"], "connectionLimit": 9},
        {"name": "clerk", "memberOf": ["shop_sales_writer"]},
        {"name": "analyst", "memberOf": ["analysts"]},
        {"name": "analysts", "login": false, "memberOf": ["shop_reader"]},
    ]);
    let fields = json!({"instances": 1, "users": users, "databases": [shop], "parameters": {"log_statement": "ddl"}});
    let db = sandbox.settled_database("db", fields).await;
    let (boss, clerk, mut analyst) =
        (login_of(&db, "boss").await, login_of(&db, "clerk").await, login_of(&db, "analyst").await);
    analyst.config.dbname("shop");
    admitted(&boss).await;
    assert_eq!(sandbox.find("Secret", "db-user-analysts").await.unwrap(), None);

    boss.query("CREATE TABLE sales.orders (id serial); CREATE TABLE hr.pay (n int); CREATE SCHEMA later; CREATE TABLE later.t ()").await.unwrap();
    clerk.query("INSERT INTO sales.orders DEFAULT VALUES").await.unwrap();
    assert_fails(clerk.query("TABLE hr.pay").await, "permission denied");
    assert_fails(clerk.query("DROP TABLE sales.orders").await, "must be owner");
    assert_eq!(
        analyst.query("TABLE sales.orders; TABLE hr.pay; TABLE later.t").await.unwrap(),
        ["1"]
    );
    assert_fails(analyst.query("DELETE FROM sales.orders").await, "permission denied");
    let extensions = "SELECT extname || ' ' || extnamespace::regnamespace FROM pg_extension WHERE extname <> 'plpgsql' ORDER BY 1; \
                      SELECT extversion FROM pg_extension WHERE extname = 'hstore'";
    assert_eq!(
        boss.query(extensions).await.unwrap(),
        ["cube public", "earthdistance public", "hstore hr", "1.7"]
    );
    let powers = "SELECT rolcreatedb, rolbypassrls, rolconnlimit, pg_has_role('boss', 'pg_monitor', 'USAGE') FROM pg_roles WHERE rolname = 'boss'";
    assert_eq!(value(&db, powers).await, "t|t|9|t");

    // A new agent applies the whole roster again.
    let catalogues =
        ["pg_authid", "pg_auth_members", "pg_database", "pg_shdescription", "pg_shdepend"];
    let versions = catalogues
        .map(|table| format!("SELECT sum(xmin::text::int8) FROM {table}"))
        .join(" UNION ALL ");
    let before = value(&db, &versions).await;
    sandbox.holdfast(&["restart", "db", "--timeout=3m"]).await.unwrap();
    db.settled().await;
    let log = sandbox.kubectl(&["logs", "db-1"]).await.unwrap();
    assert_eq!(log.lines().find(|line| line.contains("statement:")), None);
    assert_eq!(value(&db, &versions).await, before);

    admitted(&clerk).await;
    let session = clerk.connect().await.unwrap();
    let users = json!([{"name": "boss", "attributes": ["BYPASSRLS"]}, {"name": "analyst"}]);
    let shop = json!({"name": "shop", "owner": "boss", "roles": true, "extensions": [{"name": "hstore", "version": "1.8"}]});
    db.edit(json!({"users": users, "databases": [shop]})).await;
    db.settled().await;
    assert_eq!(value(&db, powers).await, "f|t|-1|f");
    assert_fails(analyst.query("TABLE sales.orders").await, "permission denied");
    turned_away(&clerk, "password authentication failed").await;
    eventually("the leaver's session to end", async || {
        ensure!(session.query("SELECT 1").await.is_err());
        Ok(())
    })
    .await;
    sandbox.gone("Secret", "db-user-clerk").await;
    assert_eq!(
        boss.query(extensions).await.unwrap(),
        ["cube public", "earthdistance public", "hstore hr", "1.8"]
    );

    db.edit(json!({"databases": null})).await;
    db.settled().await;
    assert_eq!(boss.query("TABLE sales.orders").await.unwrap(), ["1"]);
    let clinging = boss.connect().await.unwrap();
    clinging.query("BEGIN; ALTER ROLE CURRENT_USER PASSWORD 'mine'").await.unwrap();
    db.edit(json!({"users": null})).await;
    db.settled().await;
    turned_away(&boss, "password authentication failed").await;
    db.edit(json!({"users": [{"name": "boss"}], "databases": [{"name": "shop", "owner": "boss", "roles": true}]}))
        .await;
    db.settled().await;
    assert_eq!(login_of(&db, "boss").await.query("TABLE sales.orders").await.unwrap(), ["1"]);
}

#[tokio::test]
async fn names_and_passwords_stay_text_and_one_refusal_holds_up_nothing() {
    let sandbox = Sandbox::shared().await;
    let password = format!("hush-{ODD}");
    sandbox.secret("own", json!({"key": format!("\u{feff}{password}\r\n")})).await;
    let (user, long) =
        (json!({"name": ODD, "passwordSecret": {"name": "own", "key": "key"}}), "é".repeat(32));
    let database = json!({"name": ODD, "owner": ODD, "roles": true, "schemas": [{"name": ODD, "roles": true}], "extensions": [{"name": "citext", "schema": ODD}]});
    let broken = json!({"name": "app", "extensions": [{"name": "no'such"}, {"name": "pg_trgm"}]});
    let fields = json!({
        "instances": 1,
        "parameters": {"log_statement": "all"},
        "users": [{"name": "lost", "memberOf": ["nobody"]}, {"name": long}, user],
        "databases": [broken, database],
        "pgHba": [{"users": [ODD], "databases": [ODD], "plaintext": true}, {"method": "Reject", "users": [ODD]}],
        "pooler": {"instances": 1, "parameters": {"server_check_query": "SELECT '$(HOLDFAST_NAMESPACE) ;#'"}},
    });
    let db = sandbox.start_database("db", fields).await;
    for name in ["role lost", "extension no'such in app", &long] {
        db.wait_for("Progressing", "AccessRefused", name).await;
    }
    db.wait_for("Healthy", "Healthy", "").await;
    assert_eq!(db.sql("SELECT similarity('a', 'a')").await, ["1"]);

    let odd = login_of(&db, ODD).await;
    assert_eq!(odd.config.get_password(), Some(password.as_bytes()));
    let everything = "SELECT current_database(); SELECT nspname FROM pg_namespace n JOIN pg_extension ON extnamespace = n.oid WHERE extname = 'citext'";
    let pooled = super::to_pooler(&db, odd.clone()).await;
    for login in [&odd, &odd.without_tls(), &pooled] {
        admitted(login).await;
        assert_eq!(login.query(everything).await.unwrap(), [ODD; 2]);
    }
    let mut elsewhere = odd.clone();
    elsewhere.config.dbname("app");
    assert_fails(elsewhere.connect().await.map(drop), "pg_hba.conf rejects");
    assert_fails(db.login().await.without_tls().connect().await.map(drop), "no encryption");

    sandbox.secret("own", json!({"key": "hush-ﬁ\u{a0}again"})).await;
    turned_away(&odd, "password authentication failed").await;
    admitted(&login_of(&db, ODD).await).await;
    db.edit(json!({"users": [user], "databases": [database], "pgHba": null})).await;
    db.settled().await;
    turned_away(&odd.without_tls(), "no encryption").await;
    assert_never_told(&sandbox, &["hush-", "SCRAM-SHA-256$"]).await;
}

#[tokio::test]
async fn a_password_is_rotated_and_initdb_is_fixed() {
    let sandbox = Sandbox::shared().await;
    let initdb = json!({"encoding": "LATIN1", "locale": "C", "icuLocale": "de-DE"});
    let db = sandbox
        .settled_database(
            "db",
            json!({"instances": 1, "initdb": initdb, "users": [{"name": "job"}]}),
        )
        .await;
    let chosen = "SELECT concat_ws(' ', pg_encoding_to_char(encoding), datcollate, datlocale) FROM pg_database WHERE datname = 'app'";
    assert_eq!(db.sql(chosen).await, ["LATIN1 C de-DE"]);
    let changed = Sandbox::postgres_manifest("db", json!({"instances": 1}));
    assert_refused(&sandbox, changed, &["spec.initdb cannot change"]).await;

    let (app, mut job) = (db.login().await, login_of(&db, "job").await);
    let session = job.connect().await.unwrap();
    db.edit(json!({"users": [{"name": "job", "rotateEvery": "4s"}]})).await;
    for _ in 0..2 {
        turned_away(&job, "password authentication failed").await;
        job = eventually("the new password to work", async || {
            let login = login_of(&db, "job").await;
            login.connect().await.map(|_| login)
        })
        .await;
    }
    session.query("SELECT 1").await.unwrap();
    admitted(&app).await;
}

#[tokio::test]
async fn what_could_not_work_is_refused_with_the_mend() {
    let sandbox = Sandbox::shared().await;
    for (fields, expected) in [
        (json!({"users": [{"name": "postgres"}]}), ["spec.users[0].name", "choose another"]),
        (
            json!({"users": [{"name": "a", "attributes": ["ROOT"]}]}),
            ["spec.users[0].attributes", "SUPERUSER"],
        ),
        (
            json!({"users": [{"name": "a", "rotateEvery": "1d", "passwordSecret": {"name": "s"}}]}),
            ["spec.users[0]", "remove rotateEvery"],
        ),
        (json!({"users": [{"name": "app", "login": false}]}), ["spec.users[0]", "remove login"]),
        (
            json!({"databases": [{"name": "template1"}]}),
            ["spec.databases[0].name", "choose another"],
        ),
        (json!({"teams": [{"name": ".."}]}), ["spec.teams[0].name", "correct it"]),
        (json!({"pgHba": [{"address": "everyone"}]}), ["spec.pgHba[0].address", "10.0.0.0/8"]),
        (json!({"pgHba": [{"method": "Trust"}]}), ["spec.pgHba[0].method", "Scram"]),
        (json!({"instances": 1, "readPooler": {}}), ["spec.readPooler", "set instances to 2"]),
        (
            json!({"pooler": {"parameters": {"auth_type": "any"}}}),
            ["spec.pooler.parameters.auth_type", "remove it"],
        ),
        (
            json!({"readPooler": {"podTemplate": {"spec": {"hostNetwork": true}}}}),
            ["spec.readPooler.podTemplate.spec.hostNetwork", ""],
        ),
    ] {
        assert_refused(&sandbox, Sandbox::postgres_manifest("db", fields), &expected).await;
    }
}
