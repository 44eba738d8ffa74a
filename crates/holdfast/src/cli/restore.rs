//! `holdfast restore`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::Backup;
use holdfast_api::backup::Phase;
use holdfast_api::condition::{self, HEALTHY};
use holdfast_api::names::{Names, label};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim};
use kube::api::{DynamicObject, ListParams, PostParams};
use serde_json::{Value, json};

use super::session::{self, Progress, Session};
use super::{backup, status};

#[derive(clap::Args)]
pub struct Restore {
    /// The name of the new database
    name: String,
    /// The Backup to restore
    #[arg(long)]
    backup: String,
    /// How many instances it has [default: as many as the database that was backed up]
    #[arg(long)]
    instances: Option<u8>,
    /// The size of its volumes [default: that database's, or else twice the backup's]
    #[arg(long)]
    size: Option<String>,
    /// Print the manifest, and create nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the database is created
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for it to be Healthy
    #[arg(long, default_value = "24h", value_parser = session::parse_timeout)]
    timeout: Duration,
}

impl Restore {
    pub async fn run(self, session: &Session) -> Result<()> {
        let name = &self.name;
        session::check_name(&self.backup)?;
        let backup = session.api::<Backup>().get_opt(&self.backup).await?;
        let backup = backup.with_context(|| {
            format!("there is no Backup {}: see `holdfast backups`", self.backup)
        })?;
        let kind = backup.spec.target.kind;
        let manifest = DynamicObject::new(name, &kind.resource()).within(&session.namespace);
        let manifest = manifest.data(json!({"spec": self.spec(session, &backup).await?}));
        self.check_name_is_unused(session).await?;
        if self.dry_run {
            return session.format.print(&manifest, &serde_saphyr::to_string(&manifest)?);
        }

        let created = session.api_of(kind).create(&PostParams::default(), &manifest).await?;
        if self.no_wait {
            return session.format.print(&created, &format!("{kind} {name} created."));
        }
        let database = session::wait(self.timeout, async || {
            let database = session.database(name).await?;
            let reason = condition::find(&database.status.conditions, HEALTHY)
                .map(|healthy| &*healthy.reason);
            match database.why_not(HEALTHY).map(status::one_line) {
                None => Ok(Progress::Done(database)),
                Some(why) if matches!(reason, Some("RestoreRefused" | "CreationFailed")) => {
                    bail!(
                        "{why}. The {kind} {name} stays, and tries again until you mend or delete it"
                    )
                }
                Some(why) => Ok(Progress::Waiting(why)),
            }
        });
        status::show(session, &database.await?)
    }

    /// The spec of the database that was backed up, or if that is gone, one that fits the backup.
    async fn spec(&self, session: &Session, backup: &Backup) -> Result<Value> {
        let completed = backup.status.clone().filter(|status| status.phase == Phase::Completed);
        let stored = completed.and_then(|status| status.stored);
        let stored = stored.with_context(|| {
            format!("the Backup {} has not completed: {}", self.backup, backup::message(backup))
        })?;
        let mut spec = match session.find_database(&backup.spec.target.name).await? {
            Some(source) => source.object.data["spec"].clone(),
            None => {
                let gibibytes = stored.data_bytes.saturating_mul(2).div_ceil(1 << 30).max(1);
                json!({"version": stored.version, "image": stored.image.requested, "storage": {"size": format!("{gibibytes}Gi")}})
            }
        };
        spec["restore"] = json!({"backup": self.backup});
        if let Some(instances) = self.instances {
            spec["instances"] = json!(instances);
            if instances == 1 && spec["durability"] == "Strict" {
                spec["durability"] = json!("Auto");
            }
        }
        if let Some(size) = &self.size {
            spec["storage"]["size"] = json!(size);
        }
        Ok(spec)
    }

    /// What a deleted database left behind would be adopted, and the backup ignored.
    async fn check_name_is_unused(&self, session: &Session) -> Result<()> {
        let name = &self.name;
        ensure!(
            session.find_database(name).await?.is_none(),
            "the database {name} exists: restore under another name"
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
