//! A client that writes without pause, and remembers every write that was acknowledged.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::task::{JoinHandle, JoinSet};

use crate::{Login, eventually};

#[derive(Clone, Copy)]
struct Pace {
    /// Between two writes.
    pause: Duration,
    /// During an outage it dials afresh this often.
    redial: Duration,
}

/// The client's own time-outs add nothing to an outage.
const EAGER: Pace = Pace { pause: Duration::from_millis(5), redial: Duration::from_millis(50) };
/// Beside other tests, so many syncs and handshakes would swamp the machine.
const GENTLE: Pace = Pace { pause: Duration::from_millis(30), redial: Duration::from_millis(500) };
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// A write that hangs is listened to for this long, in case its acknowledgement comes late.
const WRITE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Ledger {
    next_id: AtomicI64,
    /// Each write's id, when it was sent and when it was acknowledged, in the order of the last.
    acknowledged: Mutex<Vec<(i64, Instant, Instant)>>,
}

/// A way into a database that can hold a ledger.
pub trait Subject: Clone + Send + Sync + 'static {
    type Session: Send + Sync + 'static;

    fn prepare(&self) -> impl Future<Output = Result<()>>;
    fn open(&self) -> impl Future<Output = Result<Self::Session>> + Send;
    fn write(session: &Self::Session, id: i64) -> impl Future<Output = Result<()>> + Send;
    /// Every ID, from a server that is sure to have them all.
    fn stored(&self) -> impl Future<Output = Result<BTreeSet<i64>>>;
}

pub struct Judge<S: Subject = Login> {
    login: S,
    ledger: Arc<Ledger>,
    writers: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
pub struct Verdict {
    pub acknowledged: usize,
    pub lost: Vec<i64>,
}

impl<S: Subject> Judge<S> {
    pub async fn start(login: S) -> Self {
        Self::at_pace(EAGER, login).await
    }

    pub async fn start_gently(login: S) -> Self {
        Self::at_pace(GENTLE, login).await
    }

    async fn at_pace(pace: Pace, login: S) -> Self {
        eventually("the ledger", async || login.prepare().await).await;
        // Judges may share a database, so each has a range of its own.
        let first = i64::from(rand::random::<u32>()) << 30;
        let ledger = Arc::new(Ledger { next_id: AtomicI64::new(first), ..Ledger::default() });
        let writers = vec![tokio::spawn(keep_writing(login.clone(), ledger.clone(), pace))];
        let judge = Judge { login, ledger, writers };
        judge.writes_flow().await;
        judge
    }

    /// Also writes over this one session, for as long as it lasts.
    pub fn add_session(&mut self, mut client: S::Session) {
        let ledger = self.ledger.clone();
        self.writers.push(tokio::spawn(async move {
            while let Ok(same) = write::<S>(&ledger, client).await {
                client = same;
                tokio::time::sleep(EAGER.pause).await;
            }
        }));
    }

    /// How many writes that were sent after `moment` have been acknowledged.
    pub fn acknowledged_since(&self, moment: Instant) -> usize {
        let acknowledged = self.ledger.acknowledged.lock();
        acknowledged
            .iter()
            .rev()
            .take_while(|(.., at)| *at > moment)
            .filter(|(_, sent, _)| *sent > moment)
            .count()
    }

    /// Returns once writes that are sent from now on are being acknowledged.
    pub async fn writes_flow(&self) {
        let now = Instant::now();
        eventually("writes to be acknowledged", async || {
            ensure!(self.acknowledged_since(now) >= 20, "too few are");
            Ok(())
        })
        .await;
    }

    /// The time since the last acknowledgement.
    pub fn silence(&self) -> Duration {
        self.ledger.acknowledged.lock().last().map_or(Duration::ZERO, |last| last.2.elapsed())
    }

    /// The longest time between two acknowledgements, of those that end after `moment`.
    pub fn longest_gap_since(&self, moment: Instant) -> Duration {
        let acknowledged = self.ledger.acknowledged.lock();
        let recent = acknowledged.windows(2).rev().take_while(|pair| pair[1].2 > moment);
        recent.map(|pair| pair[1].2 - pair[0].2).max().unwrap_or_default()
    }

    /// Looks for every write acknowledged so far, in the database that `login` leads to.
    pub async fn verdict_at(&self, login: &S) -> Verdict {
        let acknowledged: Vec<_> =
            self.ledger.acknowledged.lock().iter().map(|(id, ..)| *id).collect();
        let stored = eventually("the ledger to be read", async || login.stored().await).await;
        Verdict {
            acknowledged: acknowledged.len(),
            lost: acknowledged.into_iter().filter(|id| !stored.contains(id)).collect(),
        }
    }

    pub async fn verdict(&self) -> Verdict {
        self.verdict_at(&self.login).await
    }

    pub async fn assert_nothing_lost(&self) {
        self.writes_flow().await;
        let verdict = self.verdict().await;
        assert!(verdict.lost.is_empty(), "acknowledged writes are lost: {verdict:?}");
    }

    pub fn stop(&mut self) {
        self.writers.drain(..).for_each(|writer| writer.abort());
    }
}

impl<S: Subject> Drop for Judge<S> {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn keep_writing<S: Subject>(login: S, ledger: Arc<Ledger>, pace: Pace) {
    let mut attempts = JoinSet::new();
    let mut session: Option<S::Session> = None;
    loop {
        let (login, ledger, open) = (login.clone(), ledger.clone(), session.take());
        attempts.spawn(async move {
            let client = match open {
                Some(client) => client,
                None => tokio::time::timeout(CONNECT_LIMIT, login.open()).await??,
            };
            tokio::time::timeout(WRITE_LIMIT, write::<S>(&ledger, client)).await?
        });
        let first_success = async {
            while let Some(result) = attempts.join_next().await {
                if let Ok(Ok(client)) = result {
                    return client;
                }
            }
            std::future::pending().await
        };
        if let Ok(client) = tokio::time::timeout(pace.redial, first_success).await {
            session = Some(client);
            tokio::time::sleep(pace.pause).await;
            // Only one session is kept, however many got through.
            while attempts.try_join_next().is_some() {}
        }
    }
}

async fn write<S: Subject>(ledger: &Ledger, client: S::Session) -> Result<S::Session> {
    let (id, sent) = (ledger.next_id.fetch_add(1, Ordering::SeqCst), Instant::now());
    S::write(&client, id).await?;
    ledger.acknowledged.lock().push((id, sent, Instant::now()));
    Ok(client)
}
