//! Making a cluster of one member from a backup or from a survivor's file, and testing a copy.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use holdfast_plan::raft::restored_revision;
use holdfast_repo::{Damaged, Recovery};
use jiff::Timestamp;
use tokio::process::Command;

use super::digest::Digest;
use super::log::Chunk;
use super::replay::{Content, Replay};
use super::{LocalMember, RaftMember, SNAPSHOT};
use crate::{Server, files, process};

/// All but the last are in the data folder.
const MEMBER: &str = "member";
const LIVE_FILE: &str = "member/snap/db";
pub(super) const SURVIVOR: &str = "survivor.db";
pub(super) const DIVERGED: &str = "diverged.db";

/// What a restore has made.
#[derive(Default)]
pub struct Restored {
    revision: u64,
    content: Content,
    /// The snapshot's digest, and the source's at the same revision, if that gave one.
    digests: Option<(String, String)>,
}

/// Replaces the snapshot in `data` by one that has the log too, and is at `revision`.
pub async fn merge(data: &Path, recovery: &Recovery, revision: u64) -> Result<Restored> {
    let (snapshot, start) = (data.join(SNAPSHOT), recovery.plan.base.end.offset);
    let mut replay = open(snapshot.clone()).await?;
    ensure!(
        replay.revision() == start,
        "the snapshot is at revision {}, and its manifest says {start}",
        replay.revision()
    );
    let digests = Some(replay.content()?.digest.to_string())
        .zip(recovery.manifest.description.digest.clone());

    let mut log = recovery.log_from(start);
    while let Some((piece, content)) = log.try_next().await? {
        replay = files::blocking(move || replay.apply(Chunk::of(piece, content)?).map(|()| replay))
            .await?;
        recovery.meter.advance(piece.end - piece.start);
    }
    ensure!(
        replay.revision() == recovery.plan.end,
        "the log ends at revision {}",
        replay.revision()
    );
    let content = write(replay, snapshot, revision).await?;
    Ok(Restored { revision, content, digests })
}

pub(super) async fn open(file: PathBuf) -> Result<Replay> {
    files::blocking(move || {
        Replay::open(&file).with_context(|| format!("cannot read {}", file.display()))
    })
    .await
}

pub(super) async fn write(replay: Replay, snapshot: PathBuf, revision: u64) -> Result<Content> {
    files::blocking(move || {
        let (content, partial) = (replay.content()?, snapshot.with_added_extension("partial"));
        replay.write(&partial, revision).context("cannot write the new snapshot")?;
        std::fs::rename(partial, snapshot)?;
        Ok(content)
    })
    .await
}

impl LocalMember {
    pub(super) async fn restore(&self, recovery: &Recovery) -> Result<()> {
        let revision = restored_revision(recovery.plan.end, Timestamp::now());
        let restored = merge(&self.data, recovery, revision).await?;
        *self.restored.lock() = restored;
        self.install().await
    }

    /// The same for a snapshot that is in place, and has no log.
    pub(super) async fn restore_file(&self) -> Result<()> {
        let snapshot = self.data.join(SNAPSHOT);
        let replay = open(snapshot.clone()).await?;
        let revision = restored_revision(replay.revision(), Timestamp::now());
        let content = write(replay, snapshot, revision).await?;
        *self.restored.lock() = Restored { revision, content, digests: None };
        self.install().await
    }

    /// Turns the snapshot into a member's files.
    pub(super) async fn install(&self) -> Result<()> {
        let (snapshot, scratch) = (self.data.join(SNAPSHOT), self.data.join("restoring"));
        let mut command = Command::new("etcdutl");
        command.args(["snapshot", "restore"]).arg(&snapshot).arg("--data-dir").arg(&scratch);
        command.args(self.place.identity_flags(&[])).arg(new_cluster_token());
        process::run(&mut command, "").await?;
        files::sync_volume(&self.data).await?;
        std::fs::rename(scratch.join(MEMBER), self.data.join(MEMBER))?;
        files::blocking(move || {
            [scratch, snapshot].iter().try_for_each(|path| files::remove(path))
        })
        .await?;
        files::sync_volume(&self.data).await
    }

    /// The file that holds this volume's data, also in the middle of a recovery.
    pub(super) fn surviving_file(&self) -> PathBuf {
        Some(self.data.join(LIVE_FILE))
            .filter(|file| file.exists())
            .unwrap_or(self.data.join(SURVIVOR))
    }

    /// The same, where the data is then restored as a backup's is. Returns its revision.
    pub(super) async fn dissolve_into_backup(&self) -> Result<u64> {
        self.dissolve().await?;
        let revision = self.stored_revision().await?;
        std::fs::rename(self.data.join(SURVIVOR), self.data.join(SNAPSHOT))?;
        Ok(revision)
    }

    pub(super) async fn check_file(&self) -> Result<()> {
        let content = open(self.data.join(LIVE_FILE)).await?.content()?;
        ensure!(
            content == self.restored.lock().content,
            Damaged("the member's file differs from the snapshot".into())
        );
        Ok(())
    }

    /// Has a server say what the restored files hold.
    pub(super) async fn check_by_server(&self) -> Result<Option<String>> {
        let Restored { revision, content, digests } = std::mem::take(&mut *self.restored.lock());
        if let Some((own, source)) = digests.as_ref().filter(|(own, source)| own != source) {
            anyhow::bail!(Damaged(format!(
                "the snapshot holds {own}, and the source held {source}"
            )));
        }
        let started = Instant::now();
        self.start(&[]).await?;
        let checked = async {
            self.until_leading().await?;
            let server = self.client();
            for lease in content.leases {
                let ttl = server.granted_ttl(lease.id).await?;
                let has_run_out =
                    ttl.is_none() && started.elapsed().as_secs() >= lease.ttl.unsigned_abs();
                ensure!(
                    ttl == Some(lease.ttl) || has_run_out,
                    "the lease {:x} is missing, or has another TTL",
                    lease.id
                );
            }
            let digest = Digest::ask(&server, revision).await?;
            ensure!(
                digest == content.digest,
                Damaged(format!("the server holds {digest}, and should hold {}", content.digest))
            );
            Ok(digests.is_none().then(|| "the source gave no digest with this backup, so it was compared only with itself".into()))
        };
        let checked = checked.await;
        self.kill().await;
        checked
    }
}

/// It decides the IDs of the cluster and of its first member, which no earlier one may share.
pub(super) fn new_cluster_token() -> String {
    format!("--initial-cluster-token={}", Timestamp::now().as_nanosecond())
}
