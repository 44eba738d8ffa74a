//! What an agent's tasks share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::Protocol;
use anyhow::Result;
use holdfast_api::instance::Config;
use holdfast_api::names::{Names, path};
use holdfast_engine::{Home, Server, Site, files};
use holdfast_net::{Identity, Keyring};
use holdfast_plan::founding::Volume;
use holdfast_repo::Meter;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Options;
use crate::cluster::Cluster;
use crate::metrics::Measures;
use crate::peers::Heartbeat;
use crate::volume::VolumeState;
use crate::world::World;

pub struct Agent<P: Protocol> {
    pub options: Options,
    /// Differs at each start.
    pub id: String,
    pub cluster: Cluster,
    pub identity: watch::Sender<Identity>,
    /// The certificates that the server was created with.
    pub first_keys: Keyring,
    pub measures: Mutex<Measures>,
    pub server: Arc<P::Server>,
    /// What peers are told, and how often that has changed.
    pub heartbeat: watch::Sender<(u64, Heartbeat<P::Beat>)>,
    /// Held while a backup runs, since two would take twice the memory.
    pub backing_up: tokio::sync::Mutex<()>,
    world: Mutex<World<P>>,
    changed: watch::Sender<()>,
    saving: Arc<tokio::sync::Mutex<()>>,
}

impl<P: Protocol> Agent<P> {
    pub fn new(
        options: Options,
        cluster: Cluster,
        config: Config,
        server: impl FnOnce(Home) -> Result<Arc<P::Server>>,
    ) -> Result<Arc<Self>> {
        let keys = Keyring::from_mount(Path::new(path::TLS))?;
        let service = Names(&options.database).write_service();
        let server = server(Home {
            volume: path::VOLUME.into(),
            run: path::RUN.into(),
            keys: Mutex::new(keys.clone()),
            memory: options.memory,
            version: options.series.clone(),
            site: Some(Site {
                namespace: options.namespace.clone(),
                database: options.volumes_of.clone(),
                primary_host: format!("{service}.{}.svc", options.namespace),
                ordinal: options.ordinal,
                address: options.address,
                tls: options.tls,
            }),
        })?;
        let volume = VolumeState::open(
            Path::new(path::VOLUME),
            server.data_folder(),
            &options.claim_uid,
            options.snapshot.as_deref(),
        )?;
        let world = World::new(&options, config, volume, cluster.last_known_board());
        Ok(Arc::new(Agent {
            options,
            id: crate::random_id(),
            cluster,
            identity: watch::Sender::new(keys.own.clone()),
            first_keys: keys,
            measures: Mutex::default(),
            server,
            heartbeat: watch::Sender::new((1, world.heartbeat())),
            backing_up: tokio::sync::Mutex::new(()),
            world: Mutex::new(world),
            changed: watch::Sender::new(()),
            saving: Arc::default(),
        }))
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.options.database)
    }

    pub fn read<T>(&self, look: impl FnOnce(&World<P>) -> T) -> T {
        look(&self.world.lock())
    }

    /// Changes the world, and tells the peers and the other tasks.
    pub fn update<T>(&self, change: impl FnOnce(&mut World<P>) -> T) -> T {
        let mut world = self.world.lock();
        world.advance_clock();
        let result = change(&mut world);
        P::observe(&mut world, &self.server);
        let heartbeat = world.heartbeat();
        self.heartbeat.send_if_modified(|(sequence, last)| {
            let differs = *last != heartbeat;
            *sequence += u64::from(differs);
            *last = heartbeat;
            differs
        });
        self.changed.send_replace(());
        result
    }

    /// Resolves as soon as `look` finds something.
    pub async fn until<T>(&self, mut look: impl FnMut(&World<P>) -> Option<T>) -> T {
        let mut changes = self.changed.subscribe();
        loop {
            if let Some(found) = self.read(&mut look) {
                return found;
            }
            // The sender is a field of `self`, so it cannot be gone.
            let _ = changes.changed().await;
        }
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

    /// Empties the volume, which makes it another member. `stopping` tells the world that the server goes.
    pub async fn wipe(self: &Arc<Self>, stopping: impl FnOnce(&mut World<P>)) -> Result<()> {
        self.save(|volume| volume.content = Volume::Torn).await?;
        self.update(stopping);
        self.server.kill().await;
        let data = self.server.data_folder().to_owned();
        files::blocking(move || files::remove(&data)).await?;
        self.update(|world| world.failed_starts = 0);
        let emptied = self.save(|volume| {
            volume.content = Volume::Empty;
            volume.become_another_member();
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
        files::blocking(move || {
            state.save(Path::new(path::VOLUME))?;
            agent.update(|world| world.volume = state);
            drop(only_writer);
            Ok(())
        })
        .await
    }
}
