//! The resources that a manifest has become: making them, keeping them, and letting them go.

use anyhow::Result;
use holdfast_api::Restore;
use holdfast_api::condition::{self, Verdict};
use holdfast_api::names::{Names, label};
use holdfast_compat::status::{self, OLDER_OPERATOR, REFUSED, SERVED};
use holdfast_compat::{NAME_ANNOTATION, OlderKind, Translation};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::GroupVersionKind;
use serde_json::{Value, json};

use super::Manifest;
use crate::database::certificates;
use crate::kube_api::{has_code, resource};
use crate::objects;

const NOT_SELECTED: &str = "NotSelected";

fn native(kind: &str) -> ApiResource {
    let ApiResource { group, version, .. } = resource::<Restore>();
    ApiResource::from_gvk(&GroupVersionKind::gvk(&group, &version, kind))
}

pub fn kind_of(object: &DynamicObject) -> &str {
    object.types.as_ref().map_or("", |types| &types.kind)
}

fn describe(object: &DynamicObject) -> String {
    format!("the {} {}", kind_of(object), object.name_any())
}

pub fn served(live: &[DynamicObject]) -> Verdict {
    let all = live.iter().map(describe).reduce(|all, one| all + " and " + &one);
    Verdict::yes(
        "Served",
        all.map_or("Holdfast acts on it".into(), |all| format!("it runs as {all}")),
    )
}

impl Manifest<'_> {
    /// Without those of a deleted manifest of this name.
    pub(super) async fn translated(&self) -> Result<Vec<DynamicObject>> {
        let mut all = Vec::new();
        for kind in self.kind.translated() {
            all.extend(self.namespace.list(&native(kind), &self.owner.selection()).await?);
        }
        all.retain(|live| self.owner.conflict(live).is_none());
        Ok(all)
    }

    /// What keeps the database from being created.
    pub(super) async fn obstacle(
        &self,
        translation: &Translation,
        live: &[DynamicObject],
    ) -> Result<Option<Verdict>> {
        let Some(wanted) = translation.objects.first().filter(|_| self.kind.is_database()) else {
            return Ok(None);
        };
        let name = wanted["metadata"]["name"].as_str().unwrap_or_default();
        if let Some(running) = live.iter().find(|one| wanted["kind"] == kind_of(one)) {
            let why = format!(
                "it runs as {}, and a database cannot be renamed: put {NAME_ANNOTATION} back",
                describe(running)
            );
            return Ok((running.name_any() != name).then(|| Verdict::no(REFUSED, why)));
        }
        if let Some(labels) = &translation.footprint
            && let Some(theirs) = self.older_operators(labels, name).await?
        {
            let why = format!(
                "{theirs} is the older operator's, so nothing is created: to move its data, \
                 name the new database in the annotation {NAME_ANNOTATION}, and follow docs/older-operators.md"
            );
            return Ok(Some(Verdict::no(OLDER_OPERATOR, why)));
        }
        // Holdfast itself would go on with a certificate of its own.
        match wanted["spec"]["tls"]["serverSecret"]
            .as_str()
            .filter(|_| self.kind == OlderKind::Postgresql)
        {
            Some(secret) => {
                let checked = certificates::server_identity(self.namespace, name, secret).await?;
                Ok(checked.err().map(|why| Verdict::no(certificates::REFUSED, why)))
            }
            None => Ok(None),
        }
    }

    /// One of its pods or claims, unless the data has moved to Holdfast's volumes already.
    async fn older_operators(&self, labels: &str, database: &str) -> Result<Option<String>> {
        let record =
            self.namespace.get(&resource::<ConfigMap>(), &Names(database).record()).await?;
        if record.is_some_and(|map| map.labels().contains_key(label::DATABASE)) {
            return Ok(None);
        }
        let theirs = ListParams::default().labels(&format!("{labels},!{}", label::KIND)).limit(1);
        for kind in [resource::<Pod>(), resource::<PersistentVolumeClaim>()] {
            if let Some(found) = self.namespace.list(&kind, &theirs).await?.first() {
                return Ok(Some(describe(found)));
            }
        }
        Ok(None)
    }

    pub(super) async fn apply(
        &self,
        wanted: &[Value],
        live: &mut Vec<DynamicObject>,
    ) -> Result<Verdict> {
        let mut kept = Vec::new();
        for object in wanted {
            let kind = native(object["kind"].as_str().unwrap_or_default());
            let (name, body) = (
                object["metadata"]["name"].as_str().unwrap_or_default(),
                json!({"spec": object["spec"]}),
            );
            // The backups on a schedule's volume outlive the schedule.
            let object = match self.kind {
                OlderKind::MySQLBackupSchedule => self.owner.kept_object(&kind, name, body),
                _ => self.owner.object(&kind, name, body),
            };
            let present = self.namespace.get(&kind, name).await?;
            if let Some(conflict) = present.as_ref().and_then(|one| self.owner.conflict(one)) {
                return Ok(Verdict::no("NameTaken", conflict));
            }
            match objects::ensure(self.namespace, present.as_ref(), object).await {
                Ok(applied) => kept.push(applied),
                Err(error) => {
                    // A field that the schema lacks is told as a fault of the server's.
                    let is_invalid =
                        has_code(&error, 422) || format!("{error}").contains("typed patch object");
                    let reason = if is_invalid { REFUSED } else { "ApplyFailed" };
                    return Ok(Verdict::no(
                        reason,
                        format!("cannot apply the {} {name}: {error:#}", kind.kind),
                    ));
                }
            }
        }
        for before in std::mem::replace(live, kept) {
            if kind_of(&before) == "BackupSchedule"
                && !live.iter().any(|one| one.uid() == before.uid())
            {
                self.namespace.delete(&before, false).await?;
            }
        }
        Ok(served(live))
    }

    /// What a manifest became goes on by itself once the selector no longer takes that, and outlives it.
    pub(super) async fn release(&self) -> Result<()> {
        let live = self.translated().await?;
        let owned = Vec::from_iter(live.iter().filter(|one| !one.owner_references().is_empty()));
        let last = status::conditions_in(&self.object.data["status"]);
        if owned.is_empty()
            && condition::find(&last, SERVED).is_none_or(|served| served.reason == NOT_SELECTED)
        {
            return Ok(());
        }
        for one in &owned {
            self.owner.set_owns(self.namespace, one, false).await?;
        }
        let why = "--serve-selector no longer takes it, so what it became goes on without it";
        let status = status::released(
            &json!(self.object),
            Verdict::no(NOT_SELECTED, why),
            jiff::Timestamp::now(),
        );
        self.report(&status).await
    }
}
