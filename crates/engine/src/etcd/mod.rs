//! etcd 3.5 and 3.6, on the official image, which has `etcd`, `etcdctl` and `etcdutl` and no shell.

mod backup;
mod bolt;
mod client;
mod digest;
pub mod external;
pub mod file;
mod flags;
mod log;
mod member;
pub mod proto;
mod raft_member;
mod replay;
mod restore;
mod server;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::backup::restore::Goal;
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::raft::check_upgrade;
use holdfast_repo::Recovery;
use jiff::Timestamp;

use crate::{Backends, Consensus, Engine, Home, Server, Topology, VersionChange};
pub use client::Client;
use member::LocalMember;
pub use raft_member::{Quota, RaftMember};

/// The image's own client, which the pod's environment points at the server.
pub const CLIENT: &str = "etcdctl";
/// The user that may do all once etcd has users.
const ROOT: &str = "root";
pub const PEER_PORT: u16 = 2380;
const PORT: u16 = 2379;
/// Raft never discards a revision, so a lineage's log has one epoch.
pub const LOG_EPOCH: Epoch = 1;
/// The one file of a backup.
const SNAPSHOT: &str = "snapshot.db";

pub struct Etcd;

impl Consensus for Etcd {
    fn peers(&self) -> Backends {
        Backends::Peers { name: "etcd-server", port: PEER_PORT }
    }

    fn client(&self) -> Vec<String> {
        vec![CLIENT.into()]
    }

    fn member(&self, home: Home) -> Result<Arc<dyn RaftMember>> {
        Ok(Arc::new(LocalMember::new(home)?))
    }
}

#[async_trait]
impl Engine for Etcd {
    fn topology(&self) -> Topology {
        Topology::Raft(&Etcd)
    }

    fn certified_services(&self, names: Names, volumes: Names) -> Vec<String> {
        vec![names.client_service(), format!("*.{}", volumes.peer_service())]
    }

    fn version_change(&self, record_map: &RecordMap, version: &str) -> VersionChange {
        let refusal = || {
            let running = record_map.record.as_ref()?.cluster?.version?;
            let why = check_upgrade(running, version.parse().ok()?).err()?;
            Some(VersionChange::Refused {
                running: running.to_string(),
                series: running.series(),
                why,
            })
        };
        refusal().unwrap_or(VersionChange::Rolling)
    }

    fn official_image(&self, version: &str) -> String {
        format!("gcr.io/etcd-development/etcd:v{version}")
    }

    fn user_id(&self) -> i64 {
        65532
    }

    fn scheme(&self) -> &'static str {
        "etcd-client"
    }

    fn port(&self) -> u16 {
        PORT
    }

    fn certified_user(&self) -> &'static str {
        ROOT
    }

    fn pod_environment(&self) -> Vec<(&'static str, &'static str)> {
        vec![("ETCDCTL_ENDPOINTS", "unix:///holdfast-run/etcd.sock")]
    }

    fn parse_position(&self, text: &str) -> Option<Goal> {
        text.parse().ok().map(Goal::Position)
    }

    fn server(&self, home: Home) -> Result<Arc<dyn Server>> {
        Ok(Arc::new(LocalMember::new(home)?))
    }

    /// The data must fit the default quota, and a restore holds up to three copies of it. Revisions
    /// do not tell how large the log is.
    fn volume_bytes(&self, data: u64, log: u64, of: u64) -> u64 {
        let generous = data.saturating_mul(flags::QUOTA_SHARE + 1).saturating_add(512 << 20);
        let fitting = match (of, log) {
            (0, _) => generous,
            (_, 0) => generous.min(of),
            _ => of,
        };
        fitting.max(data.saturating_mul(3))
    }

    fn how_to_start(&self, _: &str, folder: &Path) -> String {
        format!(
            "Restore it with `etcdutl snapshot restore {}`. If clients have seen later revisions, add --bump-revision and --mark-compacted.",
            folder.join(SNAPSHOT).display()
        )
    }

    async fn find_time(
        &self,
        _: &Path,
        recovery: &Recovery,
        from: u64,
        time: Timestamp,
    ) -> Result<u64> {
        log::find_time(recovery, from, time).await
    }

    async fn add_log(&self, data: &Path, recovery: &Recovery) -> Result<u64> {
        if !recovery.plan.log.is_empty() {
            restore::merge(data, recovery, recovery.plan.end).await?;
        }
        Ok(recovery.plan.end)
    }
}
