//! Putting back what Holdfast keeps among the users' data, after a superuser has dropped or altered it.

use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::database::access::postgres::POOLER;
use holdfast_net::INTERNAL_NAME;
use serde::Deserialize;
use tokio_postgres::Client;

use super::config::Duty;
use super::instance::Instance;
use super::sql::{self, HOME};
use super::{SUPERUSER, accounts, archive};

/// The limit of connections that marks a database whose drop has begun.
const HALF_DROPPED: i32 = -2;
/// The roster waits for the quorum, which may be waiting for the next repair.
const ROSTER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Facts {
    home: Option<Home>,
    /// Of Holdfast's two: those that exist, and those that can do their work.
    roles: Vec<String>,
    fit_roles: Vec<String>,
    pooler_is_fit: bool,
    has_archive_slot: bool,
    spare_databases: Vec<String>,
}

#[derive(Deserialize)]
struct Home {
    is_open: bool,
    limit: i32,
    bars_pooler: bool,
}

async fn facts(session: &Client) -> Result<Facts> {
    let own = format!("FROM pg_roles WHERE rolname IN ('{SUPERUSER}', '{INTERNAL_NAME}')");
    let query = format!(
        "SELECT json_build_object(
             'home', (SELECT json_build_object('is_open', datallowconn, 'limit', datconnlimit, 'bars_pooler',
                          has_database_privilege(to_regrole('{POOLER}'), oid, 'CONNECT') IS FALSE)
                      FROM pg_database WHERE datname = '{HOME}'),
             'roles', array(SELECT rolname {own}),
             'fit_roles', array(SELECT rolname {own} AND rolsuper AND rolcanlogin),
             'pooler_is_fit', current_database() <> '{HOME}' OR EXISTS (SELECT FROM pg_roles WHERE rolname = '{POOLER}'
                                  AND rolcanlogin AND has_column_privilege(oid, 'pg_authid', 'rolpassword', 'SELECT')),
             'has_archive_slot', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '{}'),
             'spare_databases', array(SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate
                                      AND datname <> '{HOME}' ORDER BY oid LIMIT 3))::text",
        archive::SLOT
    );
    Ok(serde_json::from_str(&sql::value::<String>(session, &query).await?)?)
}

fn statements(facts: &Facts) -> Vec<String> {
    let mut statements = Vec::new();
    for role in [SUPERUSER, INTERNAL_NAME] {
        let [exists, is_fit] =
            [&facts.roles, &facts.fit_roles].map(|names| names.iter().any(|name| name == role));
        let verb = if exists { "ALTER" } else { "CREATE" };
        statements
            .extend((!is_fit).then(|| format!("{verb} ROLE {role} SUPERUSER REPLICATION LOGIN")));
    }
    // The agent's own sessions may be in template1 meanwhile.
    let create = format!("CREATE DATABASE {HOME} TEMPLATE template0");
    match facts.home {
        None => statements.push(create),
        Some(Home { limit: HALF_DROPPED, .. }) => {
            statements.extend([format!("DROP DATABASE {HOME}"), create]);
        }
        Some(Home { is_open, limit, bars_pooler }) => {
            let wanted = [
                (!is_open, format!("ALTER DATABASE {HOME} ALLOW_CONNECTIONS true")),
                (limit == 0, format!("ALTER DATABASE {HOME} CONNECTION LIMIT -1")),
                (bars_pooler, format!("GRANT CONNECT ON DATABASE {HOME} TO {POOLER}")),
            ];
            statements
                .extend(wanted.into_iter().filter_map(|(is_due, text)| is_due.then_some(text)));
        }
    }
    statements
}

pub async fn run(instance: &Instance) -> Result<()> {
    let facts = facts(&*instance.session().await?).await?;
    let statements = statements(&facts);
    instance.sessions.set_spare(facts.spare_databases);
    if matches!(instance.duty(), Duty::Primary { .. }) && !statements.is_empty() {
        return mend(instance, &statements).await;
    }
    if !facts.has_archive_slot {
        archive::restore_slot(instance).await?;
    }
    if !facts.pooler_is_fit
        && let Ok(last) = instance.roster.try_lock()
        && let Some((roster, passwords)) = last.as_ref().filter(|(_, all)| all.contains_key(POOLER))
        && matches!(instance.duty(), Duty::Primary { open: true, .. })
    {
        let applied = accounts::apply(instance, roster, passwords);
        tokio::time::timeout(ROSTER_PATIENCE, applied)
            .await
            .context("cannot repair the pooler's role")??;
    }
    Ok(())
}

async fn mend(instance: &Instance, statements: &[String]) -> Result<()> {
    // With both roles locked out, only the session that is open already can help.
    let session = match instance.connect().await {
        Ok(own) => own.into(),
        Err(_) => instance.session().await?,
    };
    // Whoever holds a lock is still at work, and what they leave may need no repair.
    session.batch_execute("SET lock_timeout = '50ms'").await?;
    let mended = async {
        for statement in statements {
            session
                .batch_execute(statement)
                .await
                .with_context(|| format!("cannot {statement}"))?;
            tracing::warn!("repaired what Holdfast needs in the data: {statement}");
        }
        Ok(())
    };
    let mended = mended.await;
    session.batch_execute("RESET lock_timeout").await?;
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(change: impl FnOnce(&mut Facts)) -> Vec<String> {
        let roles = vec!["postgres".to_owned(), "holdfast".to_owned()];
        let mut facts = Facts {
            home: Some(Home { is_open: true, limit: 5, bars_pooler: false }),
            fit_roles: roles.clone(),
            roles,
            pooler_is_fit: true,
            has_archive_slot: true,
            spare_databases: Vec::new(),
        };
        change(&mut facts);
        statements(&facts)
    }

    #[test]
    fn only_what_is_broken_is_touched() {
        assert!(after(|_| {}).is_empty());
        assert_eq!(
            after(|facts| (facts.roles, facts.fit_roles) = (vec!["postgres".into()], Vec::new())),
            [
                "ALTER ROLE postgres SUPERUSER REPLICATION LOGIN",
                "CREATE ROLE holdfast SUPERUSER REPLICATION LOGIN"
            ]
        );
    }

    #[test]
    fn the_database_is_dropped_only_to_finish_a_drop() {
        let with = |limit| {
            after(|facts| facts.home = Some(Home { is_open: false, limit, bars_pooler: false }))
        };
        assert_eq!(with(-1), ["ALTER DATABASE postgres ALLOW_CONNECTIONS true"]);
        assert_eq!(
            with(-2),
            ["DROP DATABASE postgres", "CREATE DATABASE postgres TEMPLATE template0"]
        );
    }
}
