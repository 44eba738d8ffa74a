//! Giving PgBouncer its own password and its certificates, whenever they change.

use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::database::access::Login;
use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::names::Names;
use holdfast_net::Keyring;

use super::{Pooler, State};
use crate::environment::RecordStore;

/// The config tells when the instances' certificates change, but the pooler's can also change alone.
const REFRESH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

pub async fn follow(pooler: &Pooler) {
    let wanted = |state: &State| {
        let login = state.config.roster.logins.iter().find(|login| login.user == POOLER)?;
        Some((login.clone(), state.config.certificates.clone()))
    };
    let (mut changes, mut installed) = (pooler.state.subscribe(), None);
    loop {
        let (cue, mut pause) = (wanted(&changes.borrow()), REFRESH);
        if let Some((login, _)) = &cue
            && let Err(error) = install(pooler, login, &mut installed).await
        {
            tracing::warn!("{error:#}");
            pause = RETRY;
        }
        let changed = async { changes.wait_for(|state| wanted(state) != cue).await.map(drop) };
        if let Ok(Err(_)) = tokio::time::timeout(pause, changed).await {
            return;
        }
    }
}

async fn install(
    pooler: &Pooler,
    login: &Login,
    installed: &mut Option<(Keyring, String)>,
) -> Result<()> {
    let (keys, secret) = (keyring(pooler).await?, pooler.api.secret(&login.secret).await?);
    let password =
        secret.get("password").with_context(|| format!("{} has no password", login.secret))?;
    let next = (keys, String::from_utf8(password.clone())?);
    if installed.as_ref() != Some(&next) {
        pooler.bouncer.set_password(&next.1)?;
        pooler.bouncer.set_keys(&next.0)?;
        pooler.state.send_modify(|state| {
            (state.identity, state.credentials) = (next.0.own.clone(), state.credentials + 1)
        });
        *installed = Some(next);
    }
    Ok(())
}

async fn keyring(pooler: &Pooler) -> Result<Keyring> {
    let own = &Names(&pooler.options.database).poolers()[usize::from(pooler.options.reads)];
    let name = Names(own).tls_secret();
    let secret = pooler.api.secret(&name).await?;
    let keys = Keyring::read(|key| {
        let pem = secret.get(key).with_context(|| format!("the Secret {name} lacks {key}"))?;
        Ok(String::from_utf8(pem.clone())?)
    })?;
    keys.own.client_tls().and(keys.served().client_tls()).map(|_| keys)
}
