//! The roles, databases, schemas and extensions of the roster. A roster that is in effect runs no statement.

mod contents;
mod roles;
mod verifier;
mod wanted;

use anyhow::{Error, Result};
use holdfast_api::database::access::Roster;
pub use holdfast_api::database::access::postgres::MEMBERS;
use holdfast_api::database::access::postgres::POOLER;
use tokio_postgres::Client;
use tokio_postgres::error::{Severity, SqlState};

use super::instance::Instance;
use super::{primary, sql};
use crate::Passwords;
use wanted::Wanted;

/// What the server has refused, each with what it was about.
#[derive(Default)]
struct Refusals(Vec<String>);

impl Refusals {
    /// Keeps a refusal, and passes on any other failure.
    fn note<T>(
        &mut self,
        subject: &str,
        outcome: Result<T, impl Into<Error>>,
    ) -> Result<Option<T>> {
        let error = match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error.into(),
        };
        let words = error.downcast_ref().and_then(tokio_postgres::Error::as_db_error);
        // A session that is ended is not the statement's fault.
        let is_about_it = |words: &&tokio_postgres::error::DbError| {
            words.parsed_severity() == Some(Severity::Error)
                || !words.code().code().starts_with("57")
        };
        match words.filter(is_about_it) {
            Some(words) => self.0.push(format!("{subject}: {}", words.message())),
            None => return Err(error),
        }
        Ok(None)
    }
}

/// One entry that waits for a lock must not hold up the others, or the clients behind it.
async fn connect(instance: &Instance, database: &str) -> Result<Client> {
    let session = sql::connect(&instance.home.run, instance.major, database).await?;
    session.batch_execute("SET lock_timeout = '1s'").await?;
    Ok(session)
}

pub async fn apply(
    instance: &Instance,
    roster: &Roster,
    passwords: &Passwords,
) -> Result<Vec<String>> {
    let session = connect(instance, sql::HOME).await?;
    let (spec, held) = (roster.postgres.clone().unwrap_or_default(), roles::held(&session).await?);
    let wanted = Wanted::new(&spec.with_app(), passwords, &held);
    let mut refusals = Refusals(wanted.refusals.clone());

    let mut demoted = Vec::new();
    for change in roles::changes(&wanted.roles, &held, instance.major) {
        let outcome = session.batch_execute(&change.statement).await;
        // A role's own open transaction could put the change off for ever.
        let is_blocked = outcome
            .as_ref()
            .is_err_and(|error| error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE));
        let done = refusals.note(&format!("role {}", change.role), outcome)?;
        demoted.extend((change.revokes && (done.is_some() || is_blocked)).then_some(change.role));
    }
    // A session that has taken a role with SET ROLE would keep it.
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = ANY($1) AND client_port IS NOT NULL";
    session.execute(end, &[&demoted]).await?;
    if passwords.contains_key(POOLER) {
        refusals.note("the pooler", show_verifiers_to_pooler(&session).await)?;
    }

    for database in &wanted.databases {
        let subject = format!("database {}", database.name);
        let made = refusals.note(&subject, contents::ensure_database(&session, database).await)?;
        if made.is_some()
            && database.has_contents()
            && let Some(inside) =
                refusals.note(&subject, connect(instance, &database.name).await)?
        {
            contents::ensure(&inside, database, &mut refusals).await?;
        }
    }
    let end = sql::offset(&session, "pg_current_wal_flush_lsn()").await?;
    primary::acknowledged(instance, end).await.map(|()| refusals.0)
}

async fn show_verifiers_to_pooler(session: &Client) -> Result<()> {
    let query =
        format!("SELECT has_column_privilege('{POOLER}', 'pg_authid', 'rolpassword', 'SELECT')");
    if !sql::value::<bool>(session, &query).await? {
        let columns = "rolname, rolpassword, rolcanlogin, rolvaliduntil";
        session
            .batch_execute(&format!("GRANT SELECT ({columns}) ON pg_authid TO {POOLER}"))
            .await?;
    }
    Ok(())
}

/// On any instance, since a replica learns of a leaver only through the log.
pub async fn end_sessions_of_leavers(instance: &Instance) -> Result<()> {
    let query = r#"SELECT pg_terminate_backend(a.pid) FROM pg_stat_get_activity(NULL) a JOIN pg_authid r ON r.oid = a.usesysid
                   WHERE NOT r.rolcanlogin AND a.client_port IS NOT NULL AND shobj_description(r.oid, 'pg_authid') LIKE '{"holdfast"%'"#;
    Ok(instance.session().await?.batch_execute(query).await?)
}
