//! The agent's own sessions, over the server's socket.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Value};
use parking_lot::Mutex;

/// Undoes whatever a spec could do to these sessions.
const SETTINGS: &str = "SET NAMES utf8mb4, sql_mode = 'NO_ENGINE_SUBSTITUTION', autocommit = 1, completion_type = 0, \
                        transaction_read_only = 0, max_execution_time = 0, max_join_size = DEFAULT, sql_big_selects = 1, \
                        wait_timeout = 31536000, lock_wait_timeout = 31536000, time_zone = 'SYSTEM'";
/// The server has one place beyond `max_connections`, so these are held from its start on.
const KEPT: usize = 4;

pub const TOO_MANY_CONNECTIONS: u16 = 1040;
/// These say nothing about a statement: also a shutdown, a full disk, a lock, a kill and a read-only server.
const PASSING: [u16; 7] = [TOO_MANY_CONNECTIONS, 1053, 1114, 1205, 1213, 1290, 1317];

/// The server's own answer to a statement that it does not take.
#[derive(Debug)]
pub struct SqlError {
    pub code: u16,
    pub message: String,
}

impl std::fmt::Display for SqlError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

pub fn code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<SqlError>().map(|refusal| refusal.code)
}

/// `None` if the server has refused the statement itself.
pub fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if is_refusal(&error) => Ok(None),
        other => other.map(Some),
    }
}

pub fn is_refusal(error: &anyhow::Error) -> bool {
    code(error).is_some_and(|code| !PASSING.contains(&code)) && !locks_out(error)
}

/// Whether the agent's account is gone, locked or expired, or has been given a password or a limit.
pub fn locks_out(error: &anyhow::Error) -> bool {
    code(error).is_some_and(|code| [1045, 1130, 1226, 1820, 1862, 3032, 3118].contains(&code))
}

fn plain(error: mysql_async::Error) -> anyhow::Error {
    match error {
        mysql_async::Error::Server(error) => {
            anyhow!(SqlError { code: error.code, message: error.message })
        }
        other => anyhow!("the server does not answer ({other})"),
    }
}

pub fn literal(text: &str) -> String {
    Value::from(text).as_sql(false)
}

pub fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub struct Row(mysql_async::Row);

impl Row {
    /// By its number or its name. NULL is the empty text.
    pub fn text(&self, column: impl mysql_async::prelude::ColumnIndex) -> String {
        let bytes = self.0.get_opt::<Vec<u8>, _>(column).and_then(Result::ok).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

pub struct Session(Conn);

impl Session {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub async fn run(&mut self, statements: &(impl AsRef<[u8]> + Sync + ?Sized)) -> Result<()> {
        self.0.query_drop(statements.as_ref()).await.map_err(plain)
    }

    /// Also renews what the session knows of its state, which an error does not tell.
    pub async fn ping(&mut self) -> bool {
        self.0.ping().await.is_ok()
    }

    fn has(&self, flag: StatusFlags) -> bool {
        self.0.last_ok_packet().is_some_and(|packet| packet.status_flags().contains(flag))
    }

    pub fn is_in_transaction(&self) -> bool {
        self.has(StatusFlags::SERVER_STATUS_IN_TRANS)
    }

    pub fn commits_each_statement(&self) -> bool {
        self.has(StatusFlags::SERVER_STATUS_AUTOCOMMIT) && !self.is_in_transaction()
    }

    /// Those of the first statement.
    pub async fn rows(&mut self, statements: &str) -> Result<Vec<Row>> {
        let mut result = self.0.query_iter(statements).await.map_err(plain)?;
        let rows: Vec<mysql_async::Row> = result.collect().await.map_err(plain)?;
        result.drop_result().await.map_err(plain)?;
        Ok(rows.into_iter().map(Row).collect())
    }
}

pub struct Sessions {
    socket: PathBuf,
    /// `None` while none is to be kept.
    idle: Mutex<Option<Vec<Session>>>,
}

impl Sessions {
    pub fn new(socket: &Path) -> Self {
        Sessions { socket: socket.into(), idle: Mutex::default() }
    }

    pub async fn open(&self) -> Result<Session> {
        self.open_as(super::SUPERUSER, 16 << 20).await
    }

    pub async fn open_as(&self, user: &str, longest_statement: usize) -> Result<Session> {
        let options = OptsBuilder::default()
            .socket(Some(self.socket.to_string_lossy()))
            .user(Some(user))
            .max_allowed_packet(Some(longest_statement))
            .wait_timeout(Some(31_536_000))
            .init(vec![SETTINGS]);
        Conn::new(options).await.map(Session).map_err(plain)
    }

    /// Replaces the sessions with a server that is gone.
    pub async fn renew(&self) -> Result<()> {
        let sessions = futures::future::try_join_all((0..KEPT).map(|_| self.open())).await?;
        *self.idle.lock() = Some(sessions);
        Ok(())
    }

    /// A server that shuts down waits two seconds for any session that is left.
    pub fn release(&self) {
        self.idle.lock().take();
    }

    /// A session that fails, or is given up halfway, is not used again.
    pub async fn rows(&self, statements: &str) -> Result<Vec<Row>> {
        let idle = self.idle.lock().as_mut().and_then(Vec::pop);
        let mut session = match idle {
            Some(session) => session,
            None => self.open().await?,
        };
        let rows = session.rows(statements).await?;
        if let Some(idle) = self.idle.lock().as_mut().filter(|idle| idle.len() < KEPT) {
            idle.push(session);
        }
        Ok(rows)
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        self.rows(statements).await.map(drop)
    }

    pub async fn run_each(&self, statements: &[String]) -> Result<()> {
        if statements.is_empty() { Ok(()) } else { self.run(&statements.join("; ")).await }
    }

    /// The first column of every row, for a message. `None` if there is no row.
    pub async fn list(&self, query: &str) -> Result<Option<String>> {
        let rows = self.rows(query).await?;
        Ok(rows.iter().map(|row| row.text(0)).reduce(|all, one| all + ", " + &one))
    }

    /// Runs statements that this server alone is to know of. They wait for no replica, and not
    /// long for a client's lock.
    pub async fn run_unlogged(&self, statements: &str) -> Result<()> {
        self.run(&format!("SET sql_log_bin = 0, lock_wait_timeout = 3; {statements}; SET sql_log_bin = 1, lock_wait_timeout = 31536000")).await
    }

    pub async fn value(&self, expression: &str) -> Result<String> {
        Ok(self
            .rows(&format!("SELECT {expression}"))
            .await?
            .first()
            .context("the server gave no answer")?
            .text(0))
    }

    /// Ends the sessions that are `unwanted`, by their row of SHOW PROCESSLIST. Returns whether there were any.
    pub async fn kill(&self, unwanted: impl Fn(&Row) -> bool + Send) -> Result<bool> {
        const ALREADY_GONE: u16 = 1094;
        let ids: Vec<_> = self
            .rows("SHOW PROCESSLIST")
            .await?
            .iter()
            .filter(|row| unwanted(row))
            .map(|row| row.text("Id"))
            .collect();
        for id in &ids {
            match self.run(&format!("KILL {id}")).await {
                Err(error) if code(&error) != Some(ALREADY_GONE) => return Err(error),
                _ => {}
            }
        }
        Ok(!ids.is_empty())
    }
}
