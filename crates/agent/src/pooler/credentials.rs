//! Giving PgBouncer its own password and the database's certificates, whenever they change.

use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::access::Login;
use holdfast_api::access::postgres::POOLER;

use super::{Pooler, State};

pub async fn follow(pooler: &Pooler) {
    let wanted = |state: &State| {
        let login = state.config.roster.logins.iter().find(|login| login.user == POOLER)?;
        Some((login.clone(), state.config.certificates.clone()))
    };
    let (mut changes, mut installed) = (pooler.state.subscribe(), None);
    loop {
        let changed = changes
            .wait_for(|state| wanted(state).is_some_and(|next| Some(next) != installed))
            .await;
        let Ok(Some(next)) = changed.map(|state| wanted(&state)) else { return };
        match install(pooler, &next.0).await {
            Ok(()) => installed = Some(next),
            Err(error) => {
                tracing::warn!("{error:#}");
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}

async fn install(pooler: &Pooler, login: &Login) -> Result<()> {
    let (keys, secret) =
        (pooler.cluster.keyring().await?, pooler.cluster.secret(&login.secret).await?);
    let password =
        secret.get("password").with_context(|| format!("{} has no password", login.secret))?;
    pooler.bouncer.set_password(str::from_utf8(password)?)?;
    pooler.bouncer.set_keys(&keys)?;
    pooler.state.send_modify(|state| {
        (state.identity, state.credentials) = (keys.own, state.credentials + 1)
    });
    Ok(())
}
