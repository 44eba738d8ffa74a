//! Restoring into a new database.

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::backup::Phase;
use holdfast_api::condition::{self, HEALTHY, Reason};
use holdfast_api::database::Kind;
use holdfast_api::names::{Names, label};
use holdfast_api::{Backup, Repository};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim};
use kube::api::{DynamicObject, ListParams, PostParams};
use serde_json::{Value, json};

use super::Restore;
use crate::cli::session::{self, Session};
use crate::cli::wait::{self, Check};
use crate::cli::{backup, status};

#[derive(clap::Args)]
#[command(next_help_heading = "For a new database")]
#[group(conflicts_with_all = ["in_place", "undo"])]
pub struct Shape {
    /// How many instances it has [default: as many as the source]
    #[arg(long)]
    instances: Option<u8>,
    /// The size of its volumes, which grow to fit the data [default: the source's, or else 1Gi]
    #[arg(long)]
    size: Option<String>,
    /// Its version. Needed only where neither the source nor a Backup is in this namespace
    #[arg(long)]
    version: Option<String>,
    /// Its kind, which is needed in the same case [default: Postgres]
    #[arg(long)]
    kind: Option<Kind>,
}

impl Restore {
    pub(super) async fn copy(self, session: &Session) -> Result<()> {
        let name = &self.database;
        self.check_name_is_unused(session).await?;
        let (kind, spec) = self.spec(session).await?;
        let manifest = DynamicObject::new(name, &kind.resource()).within(&session.namespace);
        let manifest = manifest.data(json!({"spec": spec}));
        if self.dry_run {
            return session.format.print(&manifest, &serde_saphyr::to_string(&manifest)?);
        }

        let created = session.api_of(kind).create(&PostParams::default(), &manifest).await?;
        if self.no_wait {
            return session.format.print(&created, &format!("{kind} {name} created."));
        }
        let database = wait::until(self.timeout, async || {
            let database = session.database(name).await?;
            let reason = condition::reason(&database.status.conditions, HEALTHY);
            match database.why_not(HEALTHY).map(status::one_line) {
                None => Ok(Check::Done(database)),
                Some(why)
                    if matches!(reason, Some(Reason::RestoreRefused | Reason::CreationFailed)) =>
                {
                    bail!(
                        "{why}. The {kind} {name} stays, and tries again until you mend or delete it"
                    )
                }
                Some(why) => Ok(Check::unfinished(&why, database.status.progress)),
            }
        });
        status::show(session, &database.await?).await
    }

    /// The source's spec, or if that is not here, the least that will do.
    async fn spec(&self, session: &Session) -> Result<(Kind, Value)> {
        let mut spec = json!({"storage": {"size": "1Gi"}});
        let (mut kind, mut source) =
            (self.shape.kind.unwrap_or_default(), self.selection.source.clone());
        if let Some(name) = &self.backup {
            session::check_name(name)?;
            let backup = session.api::<Backup>().get_opt(name).await?;
            let backup = backup
                .with_context(|| format!("there is no Backup {name}: see `holdfast backups`"))?;
            kind = backup.spec.target.kind.database().with_context(|| {
                format!("the Backup {name} is of a plain claim: name the VolumeSnapshot {name} as the dataSource of a new claim")
            })?;
            let completed = backup.status.clone().filter(|status| status.phase == Phase::Completed);
            let stored = completed.and_then(|status| status.stored);
            let stored = stored.with_context(|| {
                format!("the Backup {name} has not completed: {}", backup::message(&backup))
            })?;
            let version = kind.version_for(stored.version);
            (spec["version"], spec["image"]) = (json!(version), json!(stored.image.requested));
            source = Some(backup.spec.target.name);
        }
        let own_namespace = format!("{}/", session.namespace);
        let local = source.as_deref().map(|source| source.trim_start_matches(&own_namespace));
        let live = match local.filter(|name| !name.contains('/')) {
            Some(name) => session.find_database(name).await?,
            None => None,
        };
        if let Some(live) = &live {
            (kind, spec) = (live.kind, live.object.data["spec"].clone());
            kind.leave_out_of_copy(&mut spec);
        }
        ensure!(
            self.shape.kind.is_none_or(|given| given == kind),
            "the source is of the kind {kind}: leave out --kind"
        );

        let mut choice = self.choice(live.as_ref())?;
        // A copy is not archived unasked, but a database that comes back under its own name is.
        spec.as_object_mut().and_then(|fields| fields.remove("backup"));
        if choice.backup.is_none() {
            let wanted =
                choice.repository.as_deref().or(live.as_ref().and_then(|live| live.archive()));
            let repository = backup::choose_repository(session, wanted).await?;
            let comes_back = local.is_none_or(|name| name == self.database);
            if comes_back && !session.api::<Repository>().get(&repository).await?.spec.read_only {
                spec["backup"] = json!({"repository": repository});
            }
            choice.repository = Some(repository);
        }
        spec["restore"] = json!(choice);
        self.shape.apply(&mut spec);
        ensure!(
            !spec["version"].is_null(),
            "there is no database here to take the spec from: name one with --source, or give the --kind and --version \
             that `holdfast repo list` shows"
        );
        Ok((kind, spec))
    }

    /// What a deleted database left behind would be adopted, and the backup ignored.
    async fn check_name_is_unused(&self, session: &Session) -> Result<()> {
        let name = &self.database;
        ensure!(
            session.find_database(name).await?.is_none(),
            "the database {name} exists: add --in-place to replace its data, or restore under another name"
        );
        let selector = format!("{}={name}", label::DATABASE);
        let claims = session
            .api::<PersistentVolumeClaim>()
            .list_metadata(&ListParams::default().labels(&selector))
            .await?;
        let record = session.api::<ConfigMap>().get_metadata_opt(&Names(name).record()).await?;
        ensure!(
            claims.items.is_empty() && record.is_none(),
            "a deleted database {name} has left its data: restore under another name, or destroy that data \
             with `kubectl delete pvc,configmap -n {} -l {selector}`",
            session.namespace
        );
        Ok(())
    }
}

impl Shape {
    fn apply(&self, spec: &mut Value) {
        if let Some(instances) = self.instances {
            spec["instances"] = json!(instances);
            if instances == 1 && spec["durability"] == "Strict" {
                spec["durability"] = json!("Auto");
            }
        }
        if let Some(size) = &self.size {
            spec["storage"] = json!({"size": size, "className": spec["storage"]["className"]});
        }
        if let Some(version) = &self.version {
            // The source's official image goes with the source's version.
            let official = |kind| {
                holdfast_engine::engine(kind)
                    .official_image(spec["version"].as_str().unwrap_or_default())
            };
            if Kind::ALL.into_iter().any(|kind| spec["image"] == official(kind)) {
                spec.as_object_mut().and_then(|fields| fields.remove("image"));
            }
            spec["version"] = json!(version);
        }
    }
}
