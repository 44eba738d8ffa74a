//! The controller of the older operators' kinds. It keeps the resources that a manifest translates
//! to, which their own controllers then run, and writes their status back in the older shape.

pub mod definitions;
mod export;
mod instances;
mod openshift;
mod report;
mod settings;
mod translated;

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::condition::{self, Verdict};
use holdfast_api::names::label;
use holdfast_compat::status::{self, Outcome, REFUSED};
use holdfast_compat::{OlderKind, Surroundings, Task, Translation, Weight, short_name, translate};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};

use crate::Context;
use crate::controllers::{ANY, RESTING, Recheck, Subject, Topic};
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, Owner};
pub use openshift::cluster_operators;
pub use settings::OlderSettings;

/// For what may go away unwatched, such as an older operator's pods.
const RETRY: std::time::Duration = std::time::Duration::from_secs(10);

struct Manifest<'a> {
    context: &'a Context,
    namespace: Namespace<'a>,
    kind: OlderKind,
    object: DynamicObject,
    owner: Owner,
}

pub async fn reconcile(
    context: &Context,
    kind: OlderKind,
    namespace: &str,
    name: &str,
) -> Result<Recheck> {
    let depend = |topics| context.controllers.depend(Subject::Older(kind), namespace, name, topics);
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&kind.resource(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        depend(Vec::new());
        return Ok(None);
    };
    let labels = [(label::MANIFEST_KIND, kind.name().into()), (label::MANIFEST, short_name(name))];
    // Only this kind makes pods. On a Backup, that label is the kind of its target.
    let of_pods = (kind == OlderKind::EtcdBackup).then(|| (label::KIND, kind.name().into()));
    let owner = Owner::labelling(&object, labels.into_iter().chain(of_pods));
    let manifest = Manifest { context, namespace, kind, object, owner };
    depend(manifest.topics());
    if !manifest.is_selected().await? {
        return manifest.release().await.map(|()| None);
    }
    manifest.serve().await
}

impl<'a> Manifest<'a> {
    /// An instance goes with its schedule for as long as that is there, so that neither is let go alone.
    async fn is_selected(&self) -> Result<bool> {
        let Some(selector) = &self.context.settings.older.serve_selector else { return Ok(true) };
        let (mut kind, mut name) = (self.kind.resource(), self.object.name_any());
        let schedules = OlderKind::MySQLBackupSchedule.resource();
        if let Some(schedule) = self.object.data["spec"]["schedule"]
            .as_str()
            .filter(|_| self.kind == OlderKind::MySQLBackupInstance)
            && self.namespace.find(&schedules, |one| one.name_any() == schedule).await?.is_some()
        {
            (kind, name) = (schedules, schedule.into());
        }
        let selection =
            ListParams::default().labels(selector).fields(&format!("metadata.name={name}"));
        Ok(!self.namespace.list(&kind, &selection).await?.is_empty())
    }

    /// Beside what it owns.
    fn topics(&self) -> Vec<Topic> {
        let related = self.kind.related().iter().map(|kind| (kind.name(), ANY.into()));
        let default = self
            .context
            .settings
            .older
            .default_repository
            .clone()
            .filter(|_| self.kind.is_database());
        let of_schedule =
            (self.kind == OlderKind::MySQLBackupSchedule).then(|| ("Repository", ANY.into()));
        related.chain(default.map(|name| ("Repository", name))).chain(of_schedule).collect()
    }

    /// The operator's own namespace, if that is another and may be read.
    fn home(&self) -> Option<Namespace<'a>> {
        let Context { settings, namespace: home, cluster, .. } = self.context;
        let is_served = !settings.is_confined() || settings.namespaces.contains(home);
        (is_served && home != self.namespace.name).then(|| cluster.namespace(home))
    }

    /// A PostgresTeam of any other namespace could make its author a superuser here.
    async fn related(&self) -> Result<Vec<Value>> {
        let mut manifests = Vec::new();
        for kind in self.kind.related() {
            let home = self.home().filter(|_| *kind == OlderKind::PostgresTeam);
            for namespace in [self.namespace].into_iter().chain(home) {
                let found = namespace.list(&kind.resource(), &ListParams::default()).await?;
                manifests.extend(found.iter().map(|one| json!(one)));
            }
        }
        Ok(manifests)
    }

    /// Its name, if there is one. A copy has the spec alone: no Secret leaves its namespace.
    async fn default_repository(&self) -> Result<Option<&'a str>> {
        let name = self.context.settings.older.default_repository.as_deref();
        let Some(name) = name.filter(|_| self.kind.is_database()) else { return Ok(None) };
        let own = self.namespace.get(&resource::<Repository>(), name).await?;
        let is_copy = |own: &DynamicObject| {
            own.labels().contains_key(label::MANIFEST)
                && !own.labels().contains_key(label::MANIFEST_KIND)
        };
        if let Some(home) = self.home().filter(|_| own.as_ref().is_none_or(is_copy))
            && let Some(model) = home.get(&resource::<Repository>(), name).await?
        {
            let mut copy = DynamicObject::new(name, &resource::<Repository>())
                .data(json!({"spec": model.data["spec"]}));
            copy.labels_mut().insert(label::MANIFEST.into(), "default".into());
            objects::ensure(self.namespace, own.as_ref(), copy).await?;
            return Ok(Some(name));
        }
        Ok(own.map(|_| name))
    }

    async fn serve(&self) -> Result<Recheck> {
        let (manifest, release) = (json!(self.object), openshift::Release::from_environment());
        let around = Surroundings {
            is_served: true,
            manifests: &self.related().await?,
            default_repository: self.default_repository().await?,
            has_teams_api: self.context.settings.teams.teams_url.is_some(),
            snapshot_image: release.image.as_deref(),
        };
        let (translation, mut live) =
            (translate(self.kind, &manifest, around), self.translated().await?);
        let served = self.keep(&translation, &mut live).await?;
        let native = live
            .iter()
            .find(|one| Some(&translated::kind_of(one)) == self.kind.translated().first());
        let (native, now) = (native.map(|native| json!(native)), Timestamp::now());
        let mut recheck = if served.holds || served.reason == REFUSED { RESTING } else { RETRY };
        let task = translation.task.as_ref().filter(|_| served.holds);
        let outcome = Outcome {
            kind: self.kind,
            manifest: &manifest,
            translation: &translation,
            served,
            native: native.as_ref(),
            now,
        };
        let mut status = outcome.status();
        match task {
            Some(Task::Export { repository, export }) => {
                recheck = export::advance(self, repository, export, &mut status).await?;
            }
            Some(Task::Instances { cluster, schedule }) => {
                recheck = instances::advance(self, cluster, schedule, &mut status).await?;
            }
            None => {}
        }
        if self.kind == OlderKind::CSISnapshotController {
            status["version"] = release.version_of(native.as_ref(), &self.object.data["status"]);
            self.report(&status).await?;
            return openshift::report(self.context, &release, &status)
                .await
                .map(|()| Some(6 * RETRY));
        }
        self.report(&status).await.map(|()| Some(recheck))
    }

    /// Adds a chore's condition to a new `status`. With no verdict, the last one stands.
    fn tell(&self, status: &mut Value, name: &str, verdict: Option<Verdict>) {
        let last = status::conditions_in(&self.object.data["status"]);
        let told = verdict.map(|verdict| verdict.to_condition(name, &last, None, Timestamp::now()));
        let told = told.or(condition::find(&last, name).cloned());
        objects::append(&mut status["conditions"], told.map(|one| json!(one)));
    }

    /// Returns the verdict on Served, and leaves in `live` what there then is.
    async fn keep(
        &self,
        translation: &Translation,
        live: &mut Vec<DynamicObject>,
    ) -> Result<Verdict> {
        if self.kind != OlderKind::EtcdBackup
            && status::is_spent(self.kind, &self.object.data["status"])
        {
            for native in live.iter() {
                self.owner.set_owns(self.namespace, native, true).await?;
            }
            return Ok(match live.is_empty() {
                true => Verdict::yes(
                    "LeftAlone",
                    "it has run under the older operator, or its result is gone, and it is not run again",
                ),
                false => translated::served(live),
            });
        }
        if let Some(why) = translation.of_weight(Weight::Refused) {
            return Ok(Verdict::no(REFUSED, why));
        }
        if let Some(obstacle) = self.obstacle(translation, live).await? {
            return Ok(obstacle);
        }
        self.apply(&translation.objects, live).await
    }
}
