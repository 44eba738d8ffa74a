//! Running each kind's controller when something that concerns it has changed, or its time has come.
//!
//! kube's own Controller would keep a copy of every object, watch each kind once for each
//! controller, and have an edit wait behind a thousand routine rounds.

mod interests;
mod queue;
mod round;
mod watches;

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use anyhow::Result;
use futures::StreamExt;
use futures::future::{LocalBoxFuture, join_all};
use futures::stream::FuturesUnordered;
use holdfast_api::database::Kind;
use holdfast_api::{Backup, BackupSchedule, Repository, Restore, SnapshotController};
use holdfast_compat::OlderKind;
use kube::api::ApiResource;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Instrument;

use crate::kube_api::resource;
use crate::{
    Context, Settings, backup, compat, database, repository, restore, schedule,
    snapshot_controller, teams,
};
use interests::Interests;
pub use interests::{ANY, Topic};
pub use queue::Key;
use queue::{Lane, Queue};
pub use round::{Round, pace};

/// For what waits for nothing. Certificates still age, and only what has a timer is woken after a gap in a watch.
pub const RESTING: Duration = Duration::from_secs(12 * 3600);
/// Changes come in bursts.
const DEBOUNCE: Duration = Duration::from_millis(30);
/// What changed during its round rests for as long as that took, up to this, which spares a busy API server.
const LONGEST_REST: Duration = Duration::from_millis(500);

/// A kind that has a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Database(Kind),
    Repository,
    Backup,
    Schedule,
    Restore,
    SnapshotController,
    Older(OlderKind),
}

impl Subject {
    fn native() -> impl Iterator<Item = Subject> {
        let others = [
            Subject::Repository,
            Subject::Backup,
            Subject::Schedule,
            Subject::Restore,
            Subject::SnapshotController,
        ];
        Kind::ALL.map(Subject::Database).into_iter().chain(others)
    }

    pub fn all() -> impl Iterator<Item = Subject> {
        Subject::native().chain(OlderKind::ALL.map(Subject::Older))
    }

    /// Those that this install looks after.
    pub fn served(settings: &Settings) -> impl Iterator<Item = Subject> {
        Subject::native().chain(settings.older.kinds().map(Subject::Older))
    }

    fn is_namespaced(self) -> bool {
        !matches!(
            self,
            Subject::SnapshotController | Subject::Older(OlderKind::CSISnapshotController)
        )
    }

    pub fn resource(self) -> ApiResource {
        match self {
            Subject::Database(kind) => kind.resource(),
            Subject::Repository => resource::<Repository>(),
            Subject::Backup => resource::<Backup>(),
            Subject::Schedule => resource::<BackupSchedule>(),
            Subject::Restore => resource::<Restore>(),
            Subject::SnapshotController => resource::<SnapshotController>(),
            Subject::Older(kind) => kind.resource(),
        }
    }

    pub fn kind(self) -> String {
        self.resource().kind
    }

    pub fn reconcile<'a>(
        self,
        context: &'a Context,
        (namespace, name): &'a Key,
    ) -> LocalBoxFuture<'a, Result<Round>> {
        match self {
            Subject::Database(kind) => {
                Box::pin(database::reconcile(context, kind, namespace, name))
            }
            Subject::Repository => Box::pin(repository::reconcile(context, namespace, name)),
            Subject::Backup => Box::pin(backup::reconcile(context, namespace, name)),
            Subject::Schedule => Box::pin(schedule::reconcile(context, namespace, name)),
            Subject::Restore => Box::pin(restore::reconcile(context, namespace, name)),
            Subject::SnapshotController => {
                Box::pin(snapshot_controller::reconcile(context, namespace, name))
            }
            Subject::Older(kind) => Box::pin(compat::reconcile(context, kind, namespace, name)),
        }
    }
}

pub struct Controllers {
    queues: HashMap<Subject, (Mutex<Queue>, Notify)>,
    interests: Mutex<Interests>,
}

impl Controllers {
    pub fn new() -> Self {
        let queues = Subject::all().map(|subject| (subject, Default::default())).collect();
        Controllers { queues, interests: Mutex::default() }
    }

    /// Has a resource woken by these objects, and no others without its label. Call it before reading them.
    pub fn depend(&self, subject: Subject, namespace: &str, name: &str, topics: Vec<Topic>) {
        self.interests.lock().set(subject, (namespace.into(), name.into()), topics);
    }

    pub fn backlog(&self, subject: Subject) -> usize {
        self.queues[&subject].0.lock().overdue(Instant::now())
    }

    fn has_first_looks(&self) -> bool {
        self.queues.values().any(|(queue, _)| queue.lock().has_first_looks())
    }

    /// For a change that no watch tells of.
    pub fn remind(&self, subject: Subject, key: Key) {
        self.wake(subject, key, Lane::Routine);
    }

    fn wake(&self, subject: Subject, key: Key, lane: Lane) {
        let (queue, added) = &self.queues[&subject];
        queue.lock().add(key, lane, Instant::now() + DEBOUNCE);
        added.notify_one();
    }

    fn wake_all(&self, subjects: impl Iterator<Item = Subject>) {
        for (queue, added) in subjects.map(|subject| &self.queues[&subject]) {
            queue.lock().hasten(Instant::now() + DEBOUNCE);
            added.notify_one();
        }
    }
}

pub async fn run(context: &Context) {
    tokio::join!(
        watches::run(context),
        teams::run(context),
        compat::definitions::install(context),
        join_all(Subject::served(&context.install.settings).map(|subject| work(context, subject)))
    );
}

async fn work(context: &Context, subject: Subject) {
    let (queue, added) = &context.controllers.queues[&subject];
    let mut running = FuturesUnordered::new();
    loop {
        let first_looks_wait = context.controllers.has_first_looks();
        let next_start = {
            let mut queue = queue.lock();
            let keys = std::iter::from_fn(|| queue.start(Instant::now(), first_looks_wait));
            running.extend(keys.map(|key| reconcile(context, subject, key)));
            queue.next_start()
        };
        let timer = tokio::time::sleep_until(next_start.unwrap_or_else(Instant::now));
        tokio::select! {
            Some((key, round)) = running.next() => {
                let mut queue = queue.lock();
                let pause = round.pause(queue.count_failures(&key, round.failure.is_some()));
                queue.finish(key, pause.and_then(|pause| Instant::now().checked_add(pause)));
            }
            () = added.notified() => {}
            () = timer, if next_start.is_some() => {}
        }
    }
}

async fn reconcile(context: &Context, subject: Subject, key: Key) -> (Key, Round) {
    let (started, kind) = (Instant::now(), subject.kind());
    let span = tracing::info_span!("reconcile", kind, namespace = key.0, object = key.1);
    let round = subject.reconcile(context, &key).instrument(span.clone()).await;
    let round = round.unwrap_or_else(|error| Round::default().after(Err(error)));
    context.metrics.count(&kind, round.failure.is_none(), started.elapsed());
    if let Some(error) = &round.failure {
        span.in_scope(|| tracing::warn!("{error:#}"));
    }
    if context.controllers.queues[&subject].0.lock().is_due(&key) {
        tokio::time::sleep(started.elapsed().min(LONGEST_REST)).await;
    }
    (key, round)
}
