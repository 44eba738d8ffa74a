//! Getting the agent a session, whatever a superuser has done to its database or its role.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use holdfast_net::INTERNAL_NAME;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::SUPERUSER;
use super::sql::{self, HOME};

/// A new session waits for as long as its database is being dropped, renamed or copied, which must
/// not look like a hung server.
const PATIENCE: Duration = Duration::from_millis(400);
/// Half of the time after which a probe is given up.
const STUCK: Duration = Duration::from_secs(5);

pub struct Sessions {
    run: PathBuf,
    major: u32,
    shared: Mutex<Option<(Arc<Client>, AbortHandle)>>,
    /// A few of the users' databases, for when neither of the server's own lets anybody in.
    spare: Mutex<Vec<String>>,
    /// An attempt still waits for each of these. More of them would fill the server.
    overdue: Arc<Mutex<BTreeSet<String>>>,
}

struct Entered {
    client: Client,
    connection: AbortHandle,
    /// It is the superuser's, in [`HOME`]. Any other would be in somebody's way if it stayed.
    may_stay: bool,
}

impl Sessions {
    pub fn new(run: &Path, major: u32) -> Self {
        let spare = Mutex::new(vec!["app".into()]);
        Sessions {
            run: run.into(),
            major,
            shared: Mutex::default(),
            spare,
            overdue: Arc::default(),
        }
    }

    pub fn set_spare(&self, databases: Vec<String>) {
        *self.spare.lock() = databases;
    }

    pub async fn connect(&self) -> Result<Client, Error> {
        Ok(self.open().await?.client)
    }

    pub async fn shared(&self) -> Result<Arc<Client>, Error> {
        if let Some((client, _)) = self.shared.lock().clone().filter(|kept| !kept.0.is_closed()) {
            return Ok(client);
        }
        let Entered { client, connection, may_stay } = self.open().await?;
        let client = Arc::new(client);
        let mut shared = self.shared.lock();
        // Of two that were opened at once, all must share one, or a hang of the other would go unseen.
        if shared.as_ref().is_none_or(|kept| kept.0.is_closed()) {
            *shared = may_stay.then(|| (client.clone(), connection));
        }
        Ok(shared.as_ref().map_or(client, |kept| kept.0.clone()))
    }

    /// The shared session may be all that hangs, so `queries` that take long are tried on a new one.
    pub async fn probe<T, F: Future<Output = T>>(&self, queries: impl Fn() -> F) -> T {
        if let Ok(outcome) = timeout(STUCK, queries()).await {
            return outcome;
        }
        if let Some((_, connection)) = self.shared.lock().take() {
            connection.abort();
        }
        queries().await
    }

    /// Fails if the server turns new sessions away, but for being full or for the agent's roles,
    /// which no failover would cure.
    pub async fn are_admitted(&self) -> Result<()> {
        let harmless =
            [SqlState::TOO_MANY_CONNECTIONS, SqlState::INVALID_AUTHORIZATION_SPECIFICATION];
        match self.open().await {
            Err(error) if !error.code().is_some_and(|code| harmless.contains(code)) => {
                // A server that is shutting down waits for this session to end.
                self.shared.lock().take();
                Err(error
                    .as_db_error()
                    .map_or(anyhow!("{error}"), |refusal| anyhow!("{}", refusal.message())))
            }
            _ => Ok(()),
        }
    }

    /// Tries the next database whenever one refuses or is slow. The error is the first one's.
    async fn open(&self) -> Result<Entered, Error> {
        let mut databases = vec![HOME.to_owned(), "template1".to_owned()];
        databases.extend(self.spare.lock().clone());
        let overdue = self.overdue.lock().clone();
        databases.sort_by_key(|name| overdue.contains(name));

        let (mut databases, mut attempts) = (databases.into_iter(), FuturesUnordered::new());
        let mut refusal = None;
        loop {
            attempts.extend(databases.next().map(|name| self.attempt(name)));
            match timeout(PATIENCE, attempts.next()).await {
                Ok(Some(Err(error))) if is_particular(&error) => refusal = refusal.or(Some(error)),
                Ok(Some(outcome)) => return outcome,
                Ok(None) => return Err(refusal.expect("every attempt was refused")),
                Err(_) => {}
            }
        }
    }

    /// It runs on when its caller has gone elsewhere, since the server's process does too.
    async fn attempt(&self, database: String) -> Result<Entered, Error> {
        let (run, major, overdue) = (self.run.clone(), self.major, self.overdue.clone());
        let task = tokio::spawn(async move {
            let mut entry = pin!(enter(&run, major, &database));
            if let Ok(outcome) = timeout(PATIENCE, &mut entry).await {
                return outcome;
            }
            overdue.lock().insert(database.clone());
            let outcome = entry.await;
            overdue.lock().remove(&database);
            outcome
        });
        task.await.expect("nothing aborts the task")
    }
}

async fn enter(run: &Path, major: u32, database: &str) -> Result<Entered, Error> {
    match sql::connect_quietly(run, major, SUPERUSER, database).await {
        Err(error) if is_particular(&error) => {
            let other = sql::connect_quietly(run, major, INTERNAL_NAME, database).await;
            let (client, connection) = other.map_err(|_| error)?;
            Ok(Entered { client, connection, may_stay: false })
        }
        opened => opened.map(|(client, connection)| Entered {
            client,
            connection,
            may_stay: database == HOME,
        }),
    }
}

/// Whether another role, or another database, could fare better.
fn is_particular(error: &Error) -> bool {
    let general = [SqlState::TOO_MANY_CONNECTIONS, SqlState::CANNOT_CONNECT_NOW];
    error.code().is_some_and(|code| !general.contains(code))
}
