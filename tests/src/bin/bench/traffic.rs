//! An application's work: a gigabyte of accounts, writers that never pause, and readers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use holdfast_tests::Login;
use tokio::task::JoinSet;
use tokio::time::timeout;

const ACCOUNTS: u32 = 4_200_000;
const BATCH: u32 = 100_000;
const WRITERS: usize = 8;
const READERS: usize = 4;
/// As a pool that is set up by the docs gives up on a server.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The numbers from 1 to `count`, as the column `n`.
pub fn numbers(kind: Kind, count: u32) -> String {
    match kind {
        Kind::MySQL => format!(
            "(WITH RECURSIVE s (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 999) \
             SELECT a.n * 1000 + b.n + 1 AS n FROM s a, s b WHERE a.n < {}) numbers",
            count / 1000
        ),
        _ => format!("generate_series(1, {count}) n"),
    }
}

pub async fn fill(login: &Login, kind: Kind) {
    let session = login.connect().await.unwrap();
    let tables = "CREATE TABLE accounts (id int PRIMARY KEY, balance int, filler char(224)); \
                  CREATE TABLE history (id int8 PRIMARY KEY, account int)";
    session.query(tables).await.unwrap();
    for first in (0..ACCOUNTS).step_by(BATCH as usize) {
        let numbers = numbers(kind, BATCH);
        let rows = format!(
            "INSERT INTO accounts SELECT {first} + n, 0, repeat(concat(n + 1000000), 32) FROM {numbers}"
        );
        session.query(&rows).await.unwrap();
    }
}

/// Clients that run until this is dropped.
pub struct Traffic {
    clients: JoinSet<()>,
    commits: Arc<AtomicU64>,
    started: Instant,
}

impl Traffic {
    pub fn of(login: &Login, clients: usize, transaction: fn() -> String) -> Self {
        let (commits, started) = (Arc::<AtomicU64>::default(), Instant::now());
        let client = |_| repeat(login.clone(), transaction, Duration::ZERO, commits.clone());
        Traffic { clients: (0..clients).map(client).collect(), commits, started }
    }

    pub fn on_accounts(primary: &Login, replicas: &Login) -> Self {
        let mut traffic = Self::of(primary, WRITERS, || {
            let (account, id) = (rand::random_range(1..=ACCOUNTS), rand::random::<i64>());
            format!(
                "BEGIN; UPDATE accounts SET balance = balance + 1 WHERE id = {account}; INSERT INTO history VALUES ({id}, {account}); COMMIT"
            )
        });
        let report = || {
            let first = rand::random_range(1..ACCOUNTS);
            format!("SELECT sum(balance) FROM accounts WHERE id BETWEEN {first} AND {first} + 1000")
        };
        for _ in 0..READERS {
            let pause = Duration::from_millis(20);
            traffic.clients.spawn(repeat(replicas.clone(), report, pause, Arc::default()));
        }
        traffic
    }

    pub fn commits_a_second(&self) -> f64 {
        self.commits.load(Ordering::Relaxed) as f64 / self.started.elapsed().as_secs_f64()
    }
}

async fn repeat(login: Login, statements: fn() -> String, pause: Duration, done: Arc<AtomicU64>) {
    loop {
        if let Ok(Ok(session)) = timeout(PATIENCE, login.connect()).await {
            while let Ok(Ok(_)) = timeout(PATIENCE, session.query(&statements())).await {
                done.fetch_add(1, Ordering::Relaxed);
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
            }
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
