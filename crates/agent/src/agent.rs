//! What an agent's tasks share.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use holdfast_api::names::Names;
use holdfast_api::protocol::Config;
use holdfast_api::protocol::record::Ordinal;
use holdfast_engine::Server;
use holdfast_plan::founding::Volume;
use holdfast_repo::Meter;
use jiff::Timestamp;
use parking_lot::Mutex;
use rand::Rng;
use rand::rngs::StdRng;
use tokio::sync::watch;

use crate::environment::{Environment, Link, RecordStore, Router, Storage};
use crate::metrics::Measures;
use crate::peers::Heartbeat;
use crate::protocol::Protocol;
use crate::volume::VolumeState;
use crate::world::World;
use crate::{Options, disk, driver, peers, probe, record_map, report, upkeep};

pub struct Agent<P: Protocol> {
    pub options: Options,
    /// Differs at each start.
    pub id: String,
    pub store: Arc<dyn RecordStore>,
    pub router: Arc<dyn Router>,
    pub link: Arc<dyn Link<P::Beat>>,
    pub storage: Arc<dyn Storage>,
    pub server: Arc<P::Server>,
    pub wall_clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    random: Mutex<StdRng>,
    pub measures: Mutex<Measures>,
    /// What peers are told, and how often that has changed.
    pub heartbeat: watch::Sender<(u64, Heartbeat<P::Beat>)>,
    /// Held while a backup runs, since two would take twice the memory.
    pub backing_up: tokio::sync::Mutex<()>,
    shared: Mutex<Shared<P>>,
    saving: Arc<tokio::sync::Mutex<()>>,
}

struct Shared<P: Protocol> {
    world: World<P>,
    updates: u64,
    /// The tasks that wait for the next update. Dozens of waits share one task, and so one entry.
    waiting: Vec<Waker>,
}

impl<P: Protocol> Agent<P> {
    pub async fn new(
        options: Options,
        config: Config,
        environment: Environment<P>,
    ) -> Result<Arc<Self>> {
        let Environment { store, router, link, storage, server, wall_clock, mut random } =
            environment;
        let (claim, snapshot) = (&options.claim_uid, options.snapshot.as_deref());
        let volume = match VolumeState::open(&*storage, claim, snapshot, random.next_u64()).await {
            Ok(volume) => volume,
            Err(error) => return Err(report::unusable(&options, &*store, &*storage, error).await),
        };
        let record_map = store.last_known_record_map().without_expired_request(wall_clock());
        let world = World::new(&options, config, volume, record_map);
        Ok(Arc::new(Agent {
            options,
            id: crate::id_from(random.next_u64()),
            store,
            router,
            link,
            storage,
            server,
            wall_clock,
            random: Mutex::new(random),
            measures: Mutex::default(),
            heartbeat: watch::Sender::new((1, world.heartbeat())),
            backing_up: tokio::sync::Mutex::new(()),
            shared: Mutex::new(Shared { world, updates: 0, waiting: Vec::new() }),
            saving: Arc::default(),
        }))
    }

    /// Keeps the instance in its database, until it has been told to [`leave`](Self::leave) and has done so.
    pub async fn run(self: &Arc<Self>) -> Result<()> {
        tokio::select! {
            result = driver::run(self) => result,
            () = peers::listen(self) => Ok(()),
            () = record_map::observe(self) => Ok(()),
            () = probe::run(self) => Ok(()),
            () = P::attend(self) => Ok(()),
            () = upkeep::configure(self) => Ok(()),
            () = disk::run(self) => Ok(()),
            () = report::publish(self) => Ok(()),
            () = self.leave_once_departed() => Ok(()),
        }
    }

    /// The kubelet's signal may never come: the kubelet may be down, and a container's first process
    /// is deaf until it has set its handlers.
    async fn leave_once_departed(&self) {
        let uid = &self.options.pod_uid;
        self.until(|world| world.config.departed.contains(uid).then_some(())).await;
        self.leave();
        std::future::pending().await
    }

    /// Its pod is being deleted.
    pub fn leave(&self) {
        self.update(|world| world.leaving = true);
    }

    /// What the kubelet is told.
    pub fn is_ready(&self) -> bool {
        self.read(P::is_ready)
    }

    pub fn random(&self) -> u64 {
        self.random.lock().next_u64()
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.options.database)
    }

    pub fn read<T>(&self, look: impl FnOnce(&World<P>) -> T) -> T {
        look(&self.shared.lock().world)
    }

    /// Changes what no task waits for, and tells nobody.
    pub fn note<T>(&self, change: impl FnOnce(&mut World<P>) -> T) -> T {
        let world = &mut self.shared.lock().world;
        world.advance_clock();
        change(world)
    }

    /// Changes the world, and tells the peers and the other tasks.
    pub fn update<T>(&self, change: impl FnOnce(&mut World<P>) -> T) -> T {
        let Shared { world, updates, waiting } = &mut *self.shared.lock();
        world.advance_clock();
        let result = change(world);
        P::observe(world, &self.server);
        let heartbeat = world.heartbeat();
        self.heartbeat.send_if_modified(|(sequence, last)| {
            let differs = *last != heartbeat;
            *sequence += u64::from(differs);
            *last = heartbeat;
            differs
        });
        *updates += 1;
        waiting.drain(..).for_each(Waker::wake);
        result
    }

    /// Resolves as soon as `look` finds something.
    pub async fn until<T>(&self, mut look: impl FnMut(&World<P>) -> Option<T>) -> T {
        let mut seen = None;
        std::future::poll_fn(|context| {
            let Shared { world, updates, waiting } = &mut *self.shared.lock();
            if seen.replace(*updates) != Some(*updates)
                && let Some(found) = look(world)
            {
                return Poll::Ready(found);
            }
            if !waiting.iter().any(|waker| waker.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for `condition`, but no longer than `limit`.
    pub async fn until_or(&self, limit: Duration, mut condition: impl FnMut(&World<P>) -> bool) {
        let _ =
            tokio::time::timeout(limit, self.until(|world| condition(world).then_some(()))).await;
    }

    /// Does `work`, and meanwhile gives `note` the meter's percentage, and at last none.
    pub async fn metered<T>(
        &self,
        meter: &Meter,
        note: impl Fn(&mut World<P>, Option<u8>),
        work: impl Future<Output = T>,
    ) -> T {
        struct Finally<F: Fn()>(F);
        impl<F: Fn()> Drop for Finally<F> {
            fn drop(&mut self) {
                self.0();
            }
        }
        let _finally = Finally(|| self.update(|world| note(world, None)));
        let tell = async {
            loop {
                self.update(|world| note(world, Some(meter.percent())));
                // Each report costs the API server a round of the operator's reads.
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        };
        tokio::select! { outcome = work => outcome, never = tell => never }
    }

    /// Data is given up only for a primary's that is there now, and its last heartbeat may be seconds old.
    pub async fn hear_from(&self, ordinal: Ordinal) -> Result<()> {
        let (asked_at, patience) = self.note(|world| (world.now, world.config.failover_after()));
        let is_heard = |world: &World<P>| {
            world.peers.get(&ordinal).is_some_and(|peer| peer.contact.heard_at > asked_at)
        };
        self.until_or(patience, is_heard).await;
        ensure!(
            self.read(is_heard),
            "{} has fallen silent, so this volume is kept",
            self.names().instance(ordinal)
        );
        Ok(())
    }

    /// Empties the volume, which makes it another member. `stopping` tells the world that the server goes.
    pub async fn wipe(self: &Arc<Self>, stopping: impl FnOnce(&mut World<P>)) -> Result<()> {
        self.save(|volume| volume.content = Volume::Torn).await?;
        self.update(stopping);
        self.server.kill().await;
        self.storage.remove_data().await?;
        self.update(|world| world.failed_starts = 0);
        let emptied = self.save(|volume| {
            volume.content = Volume::Empty;
            volume.become_another_member(self.random());
        });
        emptied.await
    }

    /// Changes the volume's state. The world sees the change only once it is durable.
    pub async fn save(self: &Arc<Self>, change: impl FnOnce(&mut VolumeState)) -> Result<()> {
        let only_writer = self.saving.clone().lock_owned().await;
        let mut state = self.read(|world| world.volume.clone());
        change(&mut state);
        let agent = self.clone();
        // The write cannot be cancelled, so the lock and the update go with it.
        let write = tokio::spawn(async move {
            state.save(&*agent.storage).await?;
            agent.update(|world| world.volume = state);
            drop(only_writer);
            Ok(())
        });
        write.await?
    }
}
