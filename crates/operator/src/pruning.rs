//! The pod that removes backups from a repository, for a schedule or for a deleted Backup.

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::Target;
use holdfast_api::backup::retention::{Pruning, Scope};
use holdfast_api::names::{key, label};
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::repository::Known;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;

use crate::Install;
use crate::account::Account;
use crate::kube_api::{Namespace, Write};
use crate::objects::Owner;
use crate::task_pod::TaskPod;

/// They have to fit in the spec of a pod.
const MOST_KNOWN: usize = 1000;

pub struct Job<'a> {
    pub namespace: &'a str,
    pub pod: &'a str,
    pub owner: &'a Owner,
    pub account: Option<&'a Account>,
    pub target: &'a Target,
    pub repository: &'a Known,
    pub lineage: &'a str,
    pub epoch: Epoch,
    /// As [`backups_in`] returns them.
    pub backups: &'a [Backup],
}

pub fn of_target(target: &Target) -> ListParams {
    ListParams::default().fields(&format!("spec.target.name={}", target.name))
}

/// Oldest first.
pub async fn backups_in(
    namespace: Namespace<'_>,
    target: &Target,
    repository: &str,
) -> Result<Vec<Backup>> {
    let mut backups = namespace.list_valid::<Backup>(&of_target(target)).await?;
    backups.retain(|backup| is_in(backup, target, Some(repository)));
    backups.sort_by_key(ResourceExt::creation_timestamp);
    Ok(backups)
}

/// With no repository, whether it is a snapshot.
pub fn is_in(backup: &Backup, target: &Target, repository: Option<&str>) -> bool {
    let chosen = backup.status.as_ref().and_then(|status| status.repository.as_deref());
    let is_there = match backup.spec.manner.is_snapshot() {
        true => repository.is_none(),
        false => repository.is_some() && chosen.or(backup.spec.repository.as_deref()) == repository,
    };
    backup.spec.target.is(target) && is_there
}

impl Job<'_> {
    /// `None` for a plain claim, which has nothing in a repository.
    pub fn build(&self, install: &Install, scope: Scope, inputs: &str) -> Option<Pod> {
        let stored = |backup: &Backup| {
            let status = backup.status.clone()?;
            Some((status.stored?.lineage, status.backup_id?))
        };
        let pruning = Pruning {
            database: self.target.address(self.namespace)?,
            lineage: self.lineage.into(),
            epoch: self.epoch,
            known: self.backups.iter().rev().filter_map(stored).take(MOST_KNOWN).collect(),
            scope,
        };
        let Job { namespace, pod: name, owner, account, .. } = *self;
        let task = TaskPod {
            namespace,
            name,
            owner,
            account,
            location: Some(&self.repository.location),
            command: "prune",
            argument: Some(json!(pruning)),
        };
        Some(task.build(install, inputs, |_| {}))
    }
}

/// Says in the `record` that `pod` has been at work. The primary would otherwise go on advertising
/// times that are gone, or a backup that has failed its drill.
pub fn tell_primary(
    target: &Target,
    record: Option<&ConfigMap>,
    pod: Option<&Pod>,
) -> Option<Write> {
    let (map, uid) = (
        record.filter(|map| map.labels().get(label::DATABASE) == Some(&target.name))?,
        pod?.metadata.uid.as_ref(),
    );
    let is_told = map.data.as_ref().and_then(|data| data.get(key::PRUNED)) == uid;
    (!is_told).then(|| Write::merge(map, json!({"data": {key::PRUNED: uid}})).tolerating(404))
}
