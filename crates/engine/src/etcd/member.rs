//! One etcd server: its process, and what its agent asks of it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use holdfast_api::database::etcd::{Release, TlsMode};
use holdfast_api::names::path;
use holdfast_api::protocol::record::Ordinal;
use holdfast_net::Identity;
use holdfast_plan::raft::{Listed, restored_revision};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::process::Command;

use super::flags::{self, AGENT_PORT, CLIENT_AUTHORITIES, Place};
use super::log::Stamps;
use super::proto::{self, DEACTIVATE_ALARM, NO_SPACE_ALARM};
use super::restore::{DIVERGED, Restored, SURVIVOR, open, write};
use super::{Client, Quota, RaftMember, SNAPSHOT, client, server};
use crate::process::{self, Pause, Process};
use crate::{Home, Server, Settings, files};

/// For a call that Raft has to agree to.
const DEADLINE: Duration = Duration::from_secs(5);

pub struct LocalMember {
    pub(super) home: Home,
    pub(super) place: Place,
    pub(super) data: PathBuf,
    pub(super) process: Process,
    pub(super) settings: Mutex<Settings>,
    /// What the running server was started with.
    pub(super) launch: Mutex<Launch>,
    pub(super) stamps: Stamps,
    pub(super) restored: Mutex<Restored>,
    /// The state of its authentication, and the index of the log up to which that is known.
    pub(super) access: Mutex<Option<(u64, Option<String>)>>,
    client: Mutex<Client>,
    release: tokio::sync::OnceCell<Release>,
}

#[derive(Default, PartialEq)]
pub(super) struct Launch {
    flags: Vec<String>,
    pub(super) own_authorities: String,
    pub(super) provided_authorities: String,
    quota: u64,
}

impl LocalMember {
    pub fn new(mut home: Home) -> Result<Self> {
        home.copy_keys()?;
        Ok(LocalMember {
            place: Place { site: home.site.take(), run: home.run.clone() },
            data: home.volume.join("etcd"),
            process: Process::new("etcd", &home.run, server::is_complaint),
            settings: Mutex::default(),
            launch: Mutex::default(),
            stamps: Stamps::default(),
            restored: Mutex::default(),
            access: Mutex::default(),
            client: Mutex::new(connect(&home.identity())?),
            release: tokio::sync::OnceCell::new(),
            home,
        })
    }

    /// That of the image's server.
    pub(super) async fn release(&self) -> Result<Release> {
        let ask = async || {
            let banner = process::run(Command::new("etcd").arg("--version"), "").await?;
            let version =
                banner.lines().next().and_then(|line| line.rsplit(' ').next()?.parse().ok());
            version.context("the image's etcd does not tell its version: correct spec.image")
        };
        self.release.get_or_try_init(ask).await.copied()
    }

    pub(super) async fn launch_for(&self, settings: &Settings) -> Result<Launch> {
        let provided_authorities = match self.place.tls() {
            TlsMode::Provided => Identity::from_folder(Path::new(path::SERVER_TLS))?.authority,
            _ => String::new(),
        };
        Ok(Launch {
            flags: self.place.flags(settings, self.release().await?),
            own_authorities: self.home.identity().authority,
            provided_authorities,
            quota: flags::quota(settings),
        })
    }

    pub(super) async fn spawn(&self, members: &[Ordinal], more: &[String]) -> Result<()> {
        self.process.kill().await;
        let settings = self.settings.lock().clone();
        let launch = self.launch_for(&settings).await?;
        let authorities = launch.own_authorities.clone() + &launch.provided_authorities;
        files::replace(&self.home.run.join(CLIENT_AUTHORITIES), authorities)?;
        let mut command = self.command(&self.data, &launch, members);
        self.process.spawn(command.args(more))?;
        *self.launch.lock() = launch;
        self.reconnect()
    }

    pub(super) fn reconnect(&self) -> Result<()> {
        *self.client.lock() = self.second_client()?;
        Ok(())
    }

    pub(super) fn command(&self, data: &Path, launch: &Launch, members: &[Ordinal]) -> Command {
        let mut command = Command::new("etcd");
        command.current_dir(&self.home.run).arg("--data-dir").arg(data);
        command.args(self.place.identity_flags(members)).args(&launch.flags);
        // The garbage collector would otherwise let the heap grow to twice what is in use.
        command.envs(self.home.memory.map(|bytes| ("GOMEMLIMIT", (bytes / 4 * 3).to_string())));
        command
    }

    /// For a cluster of one.
    pub(super) async fn until_leading(&self) -> Result<()> {
        let mut pause = Pause::default();
        while !self
            .ask(async |client| client.status().await)
            .await
            .is_ok_and(|status| status.is_leader())
        {
            ensure!(
                self.is_running(),
                "the server did not start: {}",
                self.last_words().unwrap_or("it exited".into())
            );
            pause.wait().await;
        }
        Ok(())
    }

    pub fn client(&self) -> Client {
        self.client.lock().clone()
    }

    /// A connection of its own, for a stream that must not hold up the probes.
    pub(super) fn second_client(&self) -> Result<Client> {
        connect(&self.home.identity())
    }

    async fn ask<T>(&self, call: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
        tokio::time::timeout(DEADLINE, call(self.client()))
            .await
            .ok()
            .context("the server does not answer")?
    }

    async fn order(&self, method: &str, request: impl prost::Message + 'static) -> Result<()> {
        self.ask(async |client| client.call(method, request).await).await
    }
}

#[async_trait]
impl RaftMember for LocalMember {
    async fn start(&self, members: &[Ordinal]) -> Result<()> {
        self.spawn(members, &["--initial-cluster-state=existing".into()]).await
    }

    async fn status(&self) -> Result<proto::Status> {
        self.client().status().await
    }

    async fn is_bare(&self) -> Result<bool> {
        const BLOCK_BYTES: u64 = 512;
        const BARE_BYTES: u64 = 1 << 20;
        let folder = self.data.join("member/snap");
        files::blocking(move || {
            // The files are longer than what they hold.
            let blocks = |name: &String| Ok(folder.join(name).metadata()?.blocks());
            let blocks = files::list(&folder)?.iter().map(blocks).sum::<Result<u64>>()?;
            Ok(blocks * BLOCK_BYTES < BARE_BYTES)
        })
        .await
    }

    async fn acknowledged(&self) -> Result<u64> {
        self.ask(async |client| client.acknowledged().await).await
    }

    async fn hash(&self, revision: u64) -> Result<Option<(i64, u32)>> {
        match self.client().call("Maintenance/HashKV", proto::Hash { revision }).await {
            Ok(proto::HashReply { hash, compacted }) => Ok(Some((compacted, hash))),
            Err(error) if client::is_in_the_future(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn members(&self) -> Result<Vec<Listed>> {
        let reply: proto::MembersReply = self.client().call("Cluster/MemberList", ()).await?;
        let listed = |member: proto::MemberInfo| Listed {
            id: member.id,
            ordinal: member.peer_urls.iter().find_map(|url| self.place.ordinal_of(url)),
            learner: member.learner,
            started: !member.name.is_empty(),
        };
        Ok(reply.members.into_iter().map(listed).collect())
    }

    async fn admit(&self, ordinal: Ordinal) -> Result<()> {
        self.order(
            "Cluster/MemberAdd",
            proto::AddMember { peer_urls: vec![self.place.peer_url(ordinal)], learner: true },
        )
        .await
    }

    async fn promote(&self, id: u64) -> Result<()> {
        self.order("Cluster/MemberPromote", proto::Id { id }).await
    }

    async fn remove(&self, id: u64) -> Result<()> {
        self.order("Cluster/MemberRemove", proto::Id { id }).await
    }

    async fn hand_over(&self, id: u64) -> Result<()> {
        self.order("Maintenance/MoveLeader", proto::Id { id }).await
    }

    fn quota(&self) -> u64 {
        self.launch.lock().quota
    }

    fn quota_with(&self, data: u64) -> Quota {
        let follows = !self.settings.lock().parameters.contains_key(flags::QUOTA);
        let volume_filled = follows.then(|| data.saturating_mul(flags::QUOTA_SHARE));
        Quota { data, in_force: self.quota(), volume_filled }
    }

    async fn compact(&self, revision: u64, physical: bool) -> Result<()> {
        match self.order("KV/Compact", proto::Compaction { revision, physical }).await {
            Err(error) if client::is_compacted(&error) => Ok(()),
            other => other,
        }
    }

    async fn defragment(&self) -> Result<()> {
        self.client().call("Maintenance/Defragment", ()).await
    }

    async fn disarm(&self) -> Result<()> {
        const METHOD: &str = "Maintenance/Alarm";
        let reply: proto::AlarmsReply =
            self.ask(async |client| client.call(METHOD, ()).await).await?;
        for proto::Alarm { member, kind } in
            reply.alarms.into_iter().filter(|alarm| alarm.kind == NO_SPACE_ALARM)
        {
            self.order(METHOD, proto::AlarmRequest { action: DEACTIVATE_ALARM, member, kind })
                .await?;
        }
        Ok(())
    }

    async fn stamp_changes(&self) -> Result<()> {
        self.stamps.follow(&self.second_client()?).await
    }

    fn forget_stamps(&self, archived: u64) {
        self.stamps.forget_up_to(archived);
    }

    async fn stored_revision(&self) -> Result<u64> {
        Ok(open(self.surviving_file()).await?.revision())
    }

    async fn dissolve(&self) -> Result<()> {
        let (data, file) = (self.data.clone(), self.surviving_file());
        files::blocking(move || {
            std::fs::create_dir_all(&data)?;
            if file.exists() {
                std::fs::rename(file, data.join(SURVIVOR))?;
            }
            let others = files::list(&data)?.into_iter().filter(|name| name != SURVIVOR);
            others.into_iter().try_for_each(|name| files::remove(&data.join(name)))
        })
        .await
    }

    async fn refound(&self) -> Result<()> {
        let replay = open(self.data.join(SURVIVOR)).await?;
        let revision = restored_revision(replay.revision(), Timestamp::now());
        write(replay, self.data.join(SNAPSHOT), revision).await?;
        self.install().await?;
        files::remove(&self.data.join(SURVIVOR))
    }

    fn set_aside(&self) -> Result<()> {
        let survivor = self.data.join(SURVIVOR);
        if survivor.exists() {
            std::fs::rename(survivor, self.home.volume.join(DIVERGED))?;
        }
        Ok(())
    }
}

fn connect(identity: &Identity) -> Result<Client> {
    Client::tcp("127.0.0.1", AGENT_PORT, Some(identity.loopback_tls()?))
}
