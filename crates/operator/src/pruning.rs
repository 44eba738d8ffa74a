//! The pod that removes backups from a repository, for a schedule or for a deleted Backup.

use anyhow::{Context as _, Result};
use holdfast_api::backup::Target;
use holdfast_api::backup::retention::{Pruning, Scope};
use holdfast_api::names::{Names, key, label};
use holdfast_api::protocol::record::Epoch;
use holdfast_api::{Backup, fingerprint};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use crate::Context;
use crate::kube_api::{Namespace, resource};
use crate::objects::Owner;
use crate::repository::Known;
use crate::task_pod::{Outcome, TaskPod};

/// They have to fit in the spec of a pod.
const MOST_KNOWN: usize = 1000;

pub struct Job<'a> {
    pub pod: &'a str,
    pub owner: &'a Owner,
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
    let mut backups = namespace.list_as::<Backup>(&of_target(target)).await?;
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
    /// A running pod is stopped when this changes. New backups do not change it, or a pod that
    /// takes longer than they do would never finish.
    pub fn inputs(&self, scope: &Scope) -> String {
        let asked = match scope {
            Scope::Expired(rules) => json!(rules.policies),
            Scope::Backup(id) => json!(id),
        };
        fingerprint(
            json!([self.repository.location, self.repository.revision, self.lineage, asked])
                .to_string(),
        )
    }

    pub async fn advance(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        live: Option<&DynamicObject>,
        scope: Scope,
    ) -> Result<Outcome> {
        let stored = |backup: &Backup| {
            let status = backup.status.clone()?;
            Some((status.stored?.lineage, status.backup_id?))
        };
        let inputs = &self.inputs(&scope);
        let pruning = Pruning {
            database: self.target.address(namespace.name).context("a claim has no repository")?,
            lineage: self.lineage.into(),
            epoch: self.epoch,
            known: self.backups.iter().rev().filter_map(stored).take(MOST_KNOWN).collect(),
            scope,
        };
        let task_pod = TaskPod {
            name: self.pod,
            owner: self.owner,
            location: Some(&self.repository.location),
            account: Some((pruning.database.kind, &self.target.name)),
            command: "prune",
            argument: Some(serde_json::to_string(&pruning)?),
            inputs,
        };
        let outcome = task_pod.advance(context, namespace, live).await?;
        if !matches!(outcome, Outcome::Pending(_)) {
            tell_primary(namespace, self.target, live).await?;
        }
        Ok(outcome)
    }
}

/// Says that `pod` has been at work. The primary would otherwise go on advertising times that are gone,
/// or a backup that has failed its drill.
pub async fn tell_primary(
    namespace: Namespace<'_>,
    target: &Target,
    pod: Option<&DynamicObject>,
) -> Result<()> {
    let Some(pod) = pod else { return Ok(()) };
    let map = namespace.get(&resource::<ConfigMap>(), &Names(&target.name).record()).await?;
    if let Some(map) = map.filter(|map| map.labels().get(label::DATABASE) == Some(&target.name)) {
        namespace.merge(&map, json!({"data": {key::PRUNED: pod.uid()}})).await?;
    }
    Ok(())
}
