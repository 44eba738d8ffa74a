//! Team login. PostgreSQL passes a member's name and password on to its agent, as an LDAP bind on
//! loopback, and the agent finds out whether that password is an access token of that member.

mod ldap;
mod oidc;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::access::client_auth::{TokenCheck, TokenSource};
use holdfast_api::names::port;
use holdfast_engine::BIND_PREFIX;
use holdfast_net::web;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};

use crate::Agent;
use crate::protocol::Protocol;

/// The server has no deadline of its own but `authentication_timeout`.
const PATIENCE: Duration = Duration::from_secs(25);

/// Listens for as long as the config has a check.
pub async fn run<P: Protocol>(agent: &Agent<P>) {
    loop {
        let check = agent.until(|world| world.config.client_auth.tokens.clone()).await;
        let changed = |world: &crate::world::World<P>| {
            world.config.client_auth.tokens.as_ref() != Some(&check)
        };
        tokio::select! {
            () = agent.until(|world| changed(world).then_some(())) => {}
            Err(error) = serve(check.clone()) => {
                tracing::warn!("no token can be checked: {error:#}");
                agent.until_or(Duration::from_secs(5), changed).await;
            }
        }
    }
}

async fn serve(check: TokenCheck) -> Result<()> {
    let client = web::client(check.authority.as_deref())?;
    let checker = Arc::new(Checker { check, client, keys: oidc::Keys::default() });
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port::TOKENS)).await?;
    loop {
        let (stream, checker) = (listener.accept().await?.0, checker.clone());
        tokio::spawn(tokio::time::timeout(PATIENCE, async move { checker.answer(stream).await }));
    }
}

struct Checker {
    check: TokenCheck,
    client: reqwest::Client,
    keys: oidc::Keys,
}

impl Checker {
    async fn answer(&self, mut stream: TcpStream) -> Result<()> {
        let bind = ldap::Bind::read(&mut stream).await?;
        let user = bind.name.strip_prefix(BIND_PREFIX).context("it is not from the server")?;
        let outcome = self
            .claims(bind.password.trim())
            .await
            .and_then(|claims| judge(&self.check, &claims, user));
        match &outcome {
            Ok(()) => tracing::info!(user, "accepted a token"),
            Err(error) => tracing::info!(user, "refused a token: {error:#}"),
        }
        bind.answer(&mut stream, outcome.is_ok()).await
    }

    async fn claims(&self, token: &str) -> Result<Value> {
        let request = match &self.check.source {
            TokenSource::Oidc { issuer, audience } => {
                return self.keys.verify(&self.client, issuer, audience, token).await;
            }
            TokenSource::Info { url } if url.ends_with('=') => {
                self.client.get(format!("{url}{}", utf8_percent_encode(token, NON_ALPHANUMERIC)))
            }
            TokenSource::Info { url } => self.client.get(url).bearer_auth(token),
        };
        web::json(request).await.context("the token-info URL")
    }
}

fn judge(check: &TokenCheck, claims: &Value, user: &str) -> Result<()> {
    fn holds(claim: &Value, wanted: &str) -> bool {
        match claim {
            Value::String(text) => text == wanted,
            Value::Array(items) => items.iter().any(|item| holds(item, wanted)),
            Value::Bool(_) | Value::Number(_) => {
                wanted.parse::<Value>().is_ok_and(|wanted| wanted == *claim)
            }
            Value::Null | Value::Object(_) => false,
        }
    }
    ensure!(claims["active"] != false, "it is no longer active");
    ensure!(
        claims[&check.user_field] == user,
        "its field {} does not name this user",
        check.user_field
    );
    for (field, wanted) in &check.required {
        ensure!(holds(&claims[field], wanted), "its field {field} is not {wanted}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_must_be_the_users_own_and_have_every_required_field() {
        let check = TokenCheck {
            source: TokenSource::Info { url: String::new() },
            user_field: "uid".into(),
            required: [("scope".into(), "db".into()), ("verified".into(), "true".into())].into(),
            authority: None,
        };
        let good = json!({"uid": "ann", "scope": ["mail", "db"], "verified": true});
        assert!(judge(&check, &good, "ann").is_ok());
        for (field, value) in [
            ("uid", json!("Ann")),
            ("uid", json!(["ann"])),
            ("scope", json!("dba")),
            ("verified", json!(null)),
            ("active", json!(false)),
        ] {
            let mut claims = good.clone();
            claims[field] = value;
            assert!(judge(&check, &claims, "ann").is_err(), "{claims}");
        }
        assert!(judge(&check, &json!("ann"), "ann").is_err());
    }
}
