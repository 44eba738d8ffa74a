//! The agent's own sessions, over the server's socket.

use std::path::Path;

use anyhow::Result;
use tokio::task::AbortHandle;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, Error, NoTls};

/// The database that they are in, whenever it lets them in.
pub const HOME: &str = "postgres";
/// Undoes whatever a spec or a role's settings could do to these sessions.
const OPTIONS: &str = "-c search_path=pg_catalog -c synchronous_commit=local -c statement_timeout=0 -c lock_timeout=0 \
                       -c idle_session_timeout=0 -c default_transaction_read_only=off -c log_statement=none \
                       -c default_transaction_isolation=read\\ committed -c log_min_duration_statement=-1 \
                       -c log_min_error_statement=panic -c jit=off -c role=none";

pub fn options(major: u32) -> String {
    if major >= 17 { format!("{OPTIONS} -c transaction_timeout=0") } else { OPTIONS.into() }
}

pub async fn connect(run: &Path, major: u32, database: &str) -> Result<Client, Error> {
    Ok(open(run, super::SUPERUSER, database, options(major)).await?.0)
}

/// Fires no event trigger. One on login could keep the agent out, or wait for the quorum.
/// The handle closes the session, and fails the queries that wait for it.
pub async fn connect_quietly(
    run: &Path,
    major: u32,
    user: &str,
    database: &str,
) -> Result<(Client, AbortHandle), Error> {
    let triggers = if major >= 17 { " -c event_triggers=off" } else { "" };
    open(run, user, database, options(major) + triggers).await
}

async fn open(
    run: &Path,
    user: &str,
    database: &str,
    options: String,
) -> Result<(Client, AbortHandle), Error> {
    let mut config = tokio_postgres::Config::new();
    config.host_path(run).port(super::PORT).user(user).dbname(database);
    let (client, connection) =
        config.application_name("holdfast").options(options).connect(NoTls).await?;
    Ok((client, tokio::spawn(connection).abort_handle()))
}

/// The one value that a query returns.
pub async fn value<T: FromSqlOwned>(client: &Client, query: &str) -> Result<T> {
    Ok(client.query_typed_one(query, &[]).await?.try_get(0)?)
}

/// The one position in the log that an expression gives.
pub async fn offset(client: &Client, expression: &str) -> Result<u64> {
    Ok(value::<i64>(client, &format!("SELECT ({expression} - '0/0')::int8")).await?.try_into()?)
}
