//! The agent's own sessions, over the server's socket.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

/// Undoes whatever a spec or a role's settings could do to these sessions.
const OPTIONS: &str = "-c search_path=pg_catalog -c synchronous_commit=local -c statement_timeout=0 -c lock_timeout=0 \
                       -c idle_session_timeout=0 -c default_transaction_read_only=off -c log_statement=none \
                       -c default_transaction_isolation=read\\ committed -c log_min_duration_statement=-1 \
                       -c log_min_error_statement=panic -c jit=off";

pub async fn connect(run: &Path) -> Result<Client, tokio_postgres::Error> {
    let mut config = tokio_postgres::Config::new();
    config.host_path(run).port(super::PORT).user(super::SUPERUSER).dbname("postgres");
    let (client, connection) =
        config.application_name("holdfast").options(OPTIONS).connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// A session that is opened again when it breaks. Only short queries may share it.
#[derive(Default)]
pub struct Shared(Mutex<Option<Arc<Client>>>);

impl Shared {
    pub async fn get(&self, run: &Path) -> Result<Arc<Client>> {
        let open = self.0.lock().clone().filter(|client| !client.is_closed());
        if let Some(client) = open {
            return Ok(client);
        }
        let client = Arc::new(connect(run).await?);
        *self.0.lock() = Some(client.clone());
        Ok(client)
    }
}

/// The one value that a query returns.
pub async fn value<T: FromSqlOwned>(client: &Client, query: &str) -> Result<T> {
    Ok(client.query_typed_one(query, &[]).await?.try_get(0)?)
}

/// The one position in the log that an expression gives.
pub async fn offset(client: &Client, expression: &str) -> Result<u64> {
    Ok(value::<i64>(client, &format!("SELECT ({expression} - '0/0')::int8")).await?.try_into()?)
}
