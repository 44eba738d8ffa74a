//! Team login, against a Teams API, a token-info URL and an issuer that the test runs.

use anyhow::ensure;
use holdfast_tests::identity::{API_TOKEN, Provider};
use holdfast_tests::{Database, Login, Sandbox, assert_fails, eventually};
use serde_json::json;

use super::{ODD, admitted, assert_never_told, turned_away};

const REFUSED: &str = "LDAP authentication failed";
/// In the operator's namespace.
const SECRET: &str = "teams";

async fn signed_in(db: &Database<'_>, user: &str, token: &str) -> Login {
    let mut login = db.login().await;
    login.config.user(user).password(token);
    login
}

async fn set_secret(sandbox: &Sandbox, provider: &Provider, token: &str) {
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET, "namespace": "holdfast-system"},
        "stringData": {"token": token, "ca.crt": provider.authority},
    });
    sandbox.try_apply(secret, &["--namespace=holdfast-system"]).await.unwrap();
}

#[tokio::test]
async fn members_sign_in_with_their_tokens_and_only_the_teams_api_decides_who_has_left() {
    let (sandbox, provider) = (Sandbox::alone().await, Provider::start().await);
    provider.set_team("analysts", &["ann", ODD]);
    provider.set_team(ODD, &["bob", "cay"]);
    set_secret(&sandbox, &provider, API_TOKEN).await;
    let flags = [
        format!("--namespaces={}", sandbox.namespace),
        format!("--teams-url={}", provider.url()),
        format!("--teams-secret={SECRET}"),
        "--teams-interval=1".into(),
        format!("--token-info-url={}/tokeninfo?access_token=", provider.url()),
        "--token-require=realm=/employees".into(),
    ];
    sandbox.reinstall(&flags.each_ref().map(String::as_str)).await;
    let teams = json!([{"name": "analysts"}, {"name": ODD, "access": "ReadWrite"}, {"name": "dba", "access": "Admin", "members": ["dan"]}]);
    let db = sandbox.settled_database("db", json!({"instances": 2, "teams": teams})).await;
    db.sql("CREATE TABLE t (n int)").await;

    let token = |user: &str| provider.opaque_token(json!({"uid": user, "realm": "/employees"}));
    let member = async |user: &str| signed_in(&db, user, &token(user)).await;
    let (ann, odd, bob, cay, dan) = (
        member("ann").await,
        member(ODD).await,
        member("bob").await,
        member("cay").await,
        member("dan").await,
    );
    assert!(ann.config.get_password().unwrap().len() >= 4096);
    let on_replica = ann.at(&db.address_of("db-2").await);
    for login in [&ann, &odd, &bob, &cay, &dan, &on_replica] {
        admitted(login).await;
    }
    bob.query("INSERT INTO t VALUES (1)").await.unwrap();
    assert_fails(bob.query("DROP TABLE t").await, "must be owner");
    assert_eq!(ann.query("TABLE t").await.unwrap(), ["1"]);
    assert_fails(ann.query("DELETE FROM t").await, "permission denied");
    assert_eq!(dan.query("SHOW is_superuser").await.unwrap(), ["on"]);

    let service = provider.opaque_token(json!({"uid": "ann", "realm": "/services"}));
    for wrong in [&token("bob"), &service, "hush-unknown"] {
        assert_fails(signed_in(&db, "ann", wrong).await.connect().await.map(drop), REFUSED);
    }
    for outsider in ["eve", "app", "postgres"] {
        assert_fails(
            member(outsider).await.connect().await.map(drop),
            "password authentication failed",
        );
    }
    assert_fails(ann.without_tls().connect().await.map(drop), "pg_hba.conf rejects");

    // The Secret is read at each use.
    set_secret(&sandbox, &provider, "hush-expired").await;
    db.wait_for("Progressing", "TeamsUnavailable", "401").await;
    set_secret(&sandbox, &provider, API_TOKEN).await;
    let session = on_replica.connect().await.unwrap();
    provider.set_team("analysts", &[ODD]);
    turned_away(&ann, "not permitted to log in").await;
    eventually("the leaver's session to end", async || {
        ensure!(session.query("SELECT 1").await.is_err());
        Ok(())
    })
    .await;
    assert_never_told(&sandbox, &["hush"]).await;

    // One leaves while the operator is down, and the next operator finds the API hanging.
    sandbox.change_operator(0, None).await;
    provider.set_team(ODD, &["bob"]);
    provider.set_hanging(true);
    sandbox.change_operator(1, None).await;
    db.edit(json!({"users": [{"name": "meanwhile"}]})).await;
    eventually("another change", async || sandbox.get("Secret", "db-user-meanwhile").await).await;
    admitted(&super::login_of(&db, "meanwhile").await).await;
    sandbox.holdfast(&["switchover", "db"]).await.unwrap();
    db.wait_for("Progressing", "TeamsUnavailable", "stay as they were").await;
    for login in [&odd, &bob, &cay] {
        admitted(login).await;
    }
    provider.set_hanging(false);
    turned_away(&cay, "not permitted to log in").await;
    admitted(&bob).await;
    db.settled().await;
    assert_never_told(&sandbox, &["hush"]).await;
}

mod long_tail {
    use super::*;

    #[tokio::test]
    async fn a_signed_token_is_checked_against_its_issuers_keys() {
        let (sandbox, provider) = (Sandbox::alone().await, Provider::start().await);
        let teams = json!([{"name": "own", "members": ["ann@example.com"]}]);
        let db = sandbox.start_database("db", json!({"instances": 1, "teams": teams})).await;
        db.wait_for("Progressing", "TeamsUnavailable", "--oidc-issuer").await;
        set_secret(&sandbox, &provider, "").await;
        let (issuer, secret) =
            (format!("--oidc-issuer={}", provider.url()), format!("--teams-secret={SECRET}"));
        sandbox
            .reinstall(&[&issuer, &secret, "--oidc-audience=db", "--token-user-field=email"])
            .await;
        db.settled().await;

        let now = jiff::Timestamp::now().as_second();
        let good = json!({"iss": provider.url(), "aud": "db", "exp": now + 3600, "email": "ann@example.com", "groups": "x".repeat(4096)});
        let with = async |token: &str| signed_in(&db, "ann@example.com", token).await;
        let token = provider.signed_token(&good);
        admitted(&with(&token).await).await;
        let mut wrong = vec![Provider::start().await.signed_token(&good), "hush".into()];
        for (field, value) in [
            ("iss", json!("other")),
            ("aud", json!("other")),
            ("exp", json!(now - 600)),
            ("exp", json!(null)),
            ("email", json!("bob")),
        ] {
            let mut claims = good.clone();
            claims[field] = value;
            wrong.push(provider.signed_token(&claims));
        }
        for token in &wrong {
            assert_fails(with(token).await.connect().await.map(drop), REFUSED);
        }

        provider.replace_key();
        let renewed = with(&provider.signed_token(&good)).await;
        admitted(&renewed).await;
        assert_fails(with(&token).await.connect().await.map(drop), REFUSED);
        drop(provider);
        admitted(&renewed).await;
        assert_never_told(&sandbox, &["hush", token.rsplit('.').next().unwrap()]).await;
    }
}
