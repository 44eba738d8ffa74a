//! Reading what a manifest translates with, and what it has become.

use anyhow::Result;
use holdfast_api::names::{Names, label};
use holdfast_api::{Backup, Repository};
use holdfast_compat::{OlderKind, Surroundings, Task, Translation, translate};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};

use super::openshift::{Release, cluster_operators};
use super::translated::{self, kind_of};
use super::{Manifest, export, instances};
use crate::kube_api::Namespace;
use crate::{Context, Install};

pub(super) struct Observed {
    pub manifest: Manifest,
    pub translation: Translation,
    pub release: Release,
    /// What it has become.
    pub translated: Vec<DynamicObject>,
    /// Whatever has the name of each of the translation's objects.
    pub namesakes: Vec<Option<DynamicObject>>,
    /// The default Repository in the operator's own namespace, and the copy of it here, if that is to be kept.
    pub default_repository: Option<(Repository, Option<Repository>)>,
    /// Before there is a database: one of the older operator's pods or claims, and the user's certificate.
    pub footprint: Option<String>,
    pub server_secret: Option<Secret>,
    pub export: Option<export::Observed>,
    /// The Backup of a schedule's last run.
    pub last_run: Option<Backup>,
    pub cluster_operator: Option<DynamicObject>,
}

pub(super) async fn observe(
    context: &Context,
    namespace: Namespace<'_>,
    manifest: Manifest,
) -> Result<Observed> {
    let (Install { settings, namespace: home, .. }, kind) = (&context.install, manifest.kind);
    let is_readable =
        (!settings.is_confined() || settings.namespaces.contains(home)) && home != namespace.name;
    let home = is_readable.then(|| context.api.namespace(home));
    let mut related: Vec<Value> = Vec::new();
    for kind in kind.related() {
        // A PostgresTeam of any other namespace could make its author a superuser here.
        for namespace in
            [namespace].into_iter().chain(home.filter(|_| *kind == OlderKind::PostgresTeam))
        {
            related.extend(
                namespace.list_in::<Value>(&kind.resource(), &ListParams::default()).await?,
            );
        }
    }
    let (default_name, mut has_default, mut default_repository) =
        (settings.older.default_repository.as_deref(), false, None);
    if let Some(name) = default_name.filter(|_| kind.is_database()) {
        let own = namespace.get::<Repository>(name).await?;
        has_default = own.is_some();
        if let Some(home) = home.filter(|_| own.as_ref().is_none_or(translated::is_copy)) {
            default_repository = home.get(name).await?.map(|model| (model, own));
        }
    }
    let release = Release::from_environment();
    let around = Surroundings {
        is_served: true,
        manifests: &related,
        default_repository: default_name.filter(|_| has_default || default_repository.is_some()),
        has_teams_api: settings.teams.teams_url.is_some(),
        snapshot_image: release.image.as_deref(),
    };
    let translation = translate(kind, &json!(manifest.object), around);
    let mut observed = Observed {
        translated: manifest.translated(namespace).await?,
        namesakes: Vec::new(),
        manifest,
        translation,
        release,
        default_repository,
        footprint: None,
        server_secret: None,
        export: None,
        last_run: None,
        cluster_operator: None,
    };
    observed.complete(&context.install, namespace).await.map(|()| observed)
}

impl Observed {
    /// Adds what the translation names.
    async fn complete(&mut self, install: &Install, namespace: Namespace<'_>) -> Result<()> {
        for wanted in &self.translation.objects {
            let (resource, name) = translated::address(wanted);
            self.namesakes.push(namespace.get_in(&resource, name).await?);
        }
        let database =
            self.translation.objects.first().filter(|_| self.manifest.kind.is_database());
        if let Some(wanted) = database
            .filter(|wanted| !self.translated.iter().any(|one| wanted["kind"] == kind_of(one)))
        {
            if let Some(labels) = &self.translation.footprint {
                self.footprint =
                    footprint(namespace, labels, translated::address(wanted).1).await?;
            }
            if let Some(name) = translated::server_secret(self.manifest.kind, wanted) {
                self.server_secret = namespace.get(name).await?;
            }
        }
        match (
            &self.translation.task,
            self.manifest.object.data["status"][instances::LAST_INSTANCE].as_str(),
        ) {
            (Some(Task::Export { repository, export }), _) => {
                self.export =
                    Some(export::observe(namespace, &self.manifest, repository, export).await?)
            }
            (Some(Task::Instances { .. }), Some(last)) => {
                self.last_run = namespace.get(last).await?
            }
            _ => {}
        }
        if self.manifest.kind == OlderKind::CSISnapshotController {
            self.cluster_operator = namespace
                .cluster()
                .get_in(&cluster_operators(), install.settings.older.cluster_operator())
                .await?;
        }
        Ok(())
    }
}

/// One of the older operator's pods or claims, unless the data has moved to Holdfast's volumes already.
async fn footprint(
    namespace: Namespace<'_>,
    labels: &str,
    database: &str,
) -> Result<Option<String>> {
    if namespace
        .get::<ConfigMap>(&Names(database).record())
        .await?
        .is_some_and(|map| map.labels().contains_key(label::DATABASE))
    {
        return Ok(None);
    }
    let theirs = ListParams::default().labels(&format!("{labels},!{}", label::KIND)).limit(1);
    let (pods, claims) = futures::try_join!(
        namespace.list::<Pod>(&theirs),
        namespace.list::<PersistentVolumeClaim>(&theirs)
    )?;
    let pod = pods.first().map(|pod| format!("the Pod {}", pod.name_any()));
    Ok(pod
        .or(claims.first().map(|claim| format!("the PersistentVolumeClaim {}", claim.name_any()))))
}

impl Manifest {
    /// An instance goes with its schedule for as long as that is there, so that neither is let go alone.
    pub(super) async fn is_selected(
        &self,
        install: &Install,
        namespace: Namespace<'_>,
    ) -> Result<bool> {
        let Some(selector) = &install.settings.older.serve_selector else { return Ok(true) };
        let (mut kind, mut name) = (self.kind.resource(), self.object.name_any());
        let schedules = OlderKind::MySQLBackupSchedule.resource();
        if let Some(schedule) = self.object.data["spec"]["schedule"]
            .as_str()
            .filter(|_| self.kind == OlderKind::MySQLBackupInstance)
            && namespace
                .list_in::<DynamicObject>(&schedules, &ListParams::default())
                .await?
                .iter()
                .any(|one| one.name_any() == schedule)
        {
            (kind, name) = (schedules, schedule.into());
        }
        let selection =
            ListParams::default().labels(selector).fields(&format!("metadata.name={name}"));
        Ok(!namespace.list_in::<Value>(&kind, &selection).await?.is_empty())
    }

    /// Without those of a deleted manifest of this name.
    pub(super) async fn translated(&self, namespace: Namespace<'_>) -> Result<Vec<DynamicObject>> {
        let mut all: Vec<DynamicObject> = Vec::new();
        for kind in self.kind.translated() {
            all.extend(
                namespace.list_in(&translated::resource(kind), &self.owner.selection()).await?,
            );
        }
        all.retain(|live| self.owner.has(live));
        Ok(all)
    }
}
