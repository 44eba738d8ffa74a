//! The database that prepares a Restore's volumes.

use anyhow::Result;
use holdfast_api::Restore;
use holdfast_api::backup::restore::{Choice, RestoreStatus};
use holdfast_api::condition::{self, HEALTHY};
use holdfast_api::database::pod_template;
use holdfast_api::database::{DatabaseStatus, Kind};
use holdfast_api::names::{Names, annotation, label};
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::Ordinal;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, ListParams};
use serde_json::json;

use super::{Step, Target};
use crate::database::first_data;
use crate::kube_api::{Namespace, resource};
use crate::objects::Owner;

pub struct StagingDatabase<'a> {
    namespace: Namespace<'a>,
    kind: Kind,
    name: String,
    /// The Restore, which owns it and what it leaves behind.
    restore: OwnerReference,
}

impl<'a> StagingDatabase<'a> {
    pub fn of(namespace: Namespace<'a>, restore: &Restore, object: &DynamicObject) -> Self {
        let (target, uid) = (&restore.spec.target, restore.uid().unwrap_or_default());
        let name = format!("{:.42}-r{uid:.6}", target.name);
        StagingDatabase {
            namespace,
            kind: target.kind,
            name,
            restore: Owner::new("Restore", object, label::DATABASE).reference(),
        }
    }

    /// Notes the data's origin in `status` once the volumes are ready.
    pub(super) async fn prepare(
        &self,
        restore: &Restore,
        target: &Target,
        first: Ordinal,
        status: &mut RestoreStatus,
    ) -> Result<Step> {
        let live = match self.namespace.get(&self.kind.resource(), &self.name).await? {
            Some(live) => live,
            None => match self.manifest(restore, target, first) {
                Ok(manifest) => self.namespace.create(&manifest).await?,
                Err(why) => return Ok(Step::Failed(why)),
            },
        };
        let its: DatabaseStatus =
            serde_json::from_value(live.data["status"].clone()).unwrap_or_default();
        status.progress = its.progress;
        Ok(match condition::find(&its.conditions, HEALTHY) {
            Some(healthy) if healthy.status == "True" => {
                status.origin = its.origin;
                Step::Going("Switching", "the new volumes have been checked".into())
            }
            Some(healthy)
                if [first_data::REFUSED, "CreationFailed"].contains(&&*healthy.reason) =>
            {
                Step::Failed(healthy.message.clone())
            }
            healthy => Step::Going(
                "Restoring",
                healthy.map_or("it is starting".into(), |one| one.message.clone()),
            ),
        })
    }

    fn manifest(
        &self,
        restore: &Restore,
        target: &Target,
        first: Ordinal,
    ) -> Result<DynamicObject, String> {
        let (name, mut spec) = (&restore.spec.target.name, target.object.data["spec"].clone());
        let mut choice: Choice = restore.spec.choice.clone();
        if choice.backup.is_none() && choice.file.is_none() {
            let own = spec["backup"]["repository"].as_str().map(str::to_owned);
            // In its own repository, it is clear which history is this database's.
            if choice.source.is_none() && (choice.repository.is_none() || choice.repository == own)
            {
                choice.lineage.get_or_insert(target.record.archive_lineage().into());
            }
            choice.source.get_or_insert(name.clone());
            let missing =
                format!("{name} has no spec.backup.repository: name a backup or a repository");
            choice.repository = Some(choice.repository.or(own).ok_or(missing)?);
        }
        self.kind.leave_out_of_copy(&mut spec);
        pod_template::rename(&mut spec, name, &self.name);
        if let Some(build) = &target.record_map.build {
            spec["image"] = json!(build.resolved);
        }
        // The spec may ask for an upgrade that has not happened.
        if let Some(major) = target.record.major {
            spec["version"] = json!(major.to_string());
        }
        (spec["restore"], spec["backup"], spec["deletionPolicy"]) =
            (json!(choice), json!(null), json!("Retain"));

        let mut manifest =
            DynamicObject::new(&self.name, &self.kind.resource()).data(json!({"spec": spec}));
        manifest.annotations_mut().insert(annotation::PREPARES.into(), Names(name).instance(first));
        manifest.owner_references_mut().push(self.restore.clone());
        Ok(manifest)
    }

    /// Gives its claims to the target and stops it. Returns its last record, or what has yet to stop.
    pub(super) async fn hand_over(&self, target: &Target) -> Result<Result<RecordMap, String>> {
        let mut labels = target.owner.labels.clone();
        labels.insert(label::KEPT.into(), "true".into());
        for claim in self.objects(&resource::<PersistentVolumeClaim>()).await? {
            self.namespace
                .merge(&claim, json!({"metadata": {"labels": labels, "ownerReferences": null}}))
                .await?;
        }
        if self.delete().await? {
            return Ok(Err(format!("the {} {}", self.kind, self.name)));
        }
        if let Some(pod) = self.objects(&resource::<Pod>()).await?.first() {
            return Ok(Err(format!("the pod {}", pod.name_any())));
        }
        let map = self.namespace.get_as::<ConfigMap>(&Names(&self.name).record()).await?;
        Ok(Ok(map.as_ref().map(RecordMap::read).unwrap_or_default()))
    }

    /// Deletes it, and all that it made and has not handed over.
    pub async fn remove(&self) -> Result<()> {
        self.delete().await?;
        for resource in
            [resource::<PersistentVolumeClaim>(), resource::<Secret>(), resource::<ConfigMap>()]
        {
            for object in self.objects(&resource).await? {
                if object.owner_references().contains(&self.restore) {
                    self.namespace.delete(&object, false).await?;
                }
            }
        }
        Ok(())
    }

    /// Returns whether it was still there.
    async fn delete(&self) -> Result<bool> {
        let live = self.namespace.get(&self.kind.resource(), &self.name).await?;
        let Some(live) = live.filter(|live| live.owner_references().contains(&self.restore)) else {
            return Ok(false);
        };
        self.namespace.delete(&live, false).await.map(|()| true)
    }

    async fn objects(&self, resource: &ApiResource) -> Result<Vec<DynamicObject>> {
        let selector = format!("{}={},{}={}", label::KIND, self.kind, label::DATABASE, self.name);
        self.namespace.list(resource, &ListParams::default().labels(&selector)).await
    }
}
