//! PostgreSQL for teams: roles and databases, login with a token, and the pooler.

mod pooler;
mod roles;
mod teams;

use anyhow::ensure;
use holdfast_tests::{Database, Login, Sandbox, eventually};

/// Quotes, a space, what a shell, the kubelet or a URI would read, a backslash, and more than ASCII.
const ODD: &str = r#"O'Ne"il $(x) \ö;%41#=@/"#;

async fn login_of(db: &Database<'_>, user: &str) -> Login {
    let secret = db.sandbox.get("Secret", &db.names().login_secret(user)).await.unwrap();
    Login::from_secret(secret).unwrap()
}

/// The same login, to the pooler by its address and under the name that its certificate has.
pub async fn to_pooler(db: &Database<'_>, login: Login) -> Login {
    login.through("db-pooler").at(&db.service_address("db-pooler").await)
}

/// Waits until a login is let in, as `user`.
async fn admitted(login: &Login) {
    let user = login.config.get_user().unwrap();
    eventually(&format!("{user} to be let in"), async || {
        ensure!(login.query("SELECT session_user").await? == [user]);
        Ok(())
    })
    .await;
}

/// Waits until the server refuses a login, with these words.
async fn turned_away(login: &Login, text: &str) {
    eventually(&format!("a refusal: {text}"), async || {
        let outcome = login.query("SELECT 1").await.map_err(|error| format!("{error:#}"));
        ensure!(outcome.as_ref().is_err_and(|error| error.contains(text)), "{outcome:?}");
        Ok(())
    })
    .await;
}

/// The logs of the namespace's pods and of the operator, the Events, and the status.
async fn assert_never_told(sandbox: &Sandbox, secrets: &[&str]) {
    let mut told = sandbox.operator_log().await.unwrap();
    assert!(!told.is_empty());
    for command in [
        &["logs", "--selector=holdfast.dev/kind", "--tail=-1"][..],
        &["get", "events,postgres,configmaps", "--output=json"],
    ] {
        let text = sandbox.kubectl(command).await.unwrap();
        assert!(!text.is_empty(), "{command:?}");
        told += &text;
    }
    for secret in secrets {
        let line = told.lines().find(|line| line.contains(secret));
        assert_eq!(line, None, "{secret} was told");
    }
}
