//! The pods that back up an etcd through its clients' port, whoever runs it.

use std::io::Seek;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::backup::export::{Export, Exported};
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::Address;
use holdfast_api::backup::{self, EXTERNAL_LINEAGE, ExternalTask, Stored};
use holdfast_api::database::Origin;
use holdfast_api::database::etcd::{External, Release};
use holdfast_api::names::path;
use holdfast_engine::etcd::external::{self, Snapshot};
use holdfast_net::Identity;
use holdfast_plan::export;
use holdfast_repo::store::{Patience, Store};
use holdfast_repo::{BackupWriter, Description, Folder, Meter, Repository};
use jiff::Timestamp;

use crate::{backups, repository, task_pod};

pub async fn back_up(location: &Location, namespace: &str, task: ExternalTask) -> Result<()> {
    task_pod::answer(take(location, namespace, task).await)
}

fn identity(external: &External) -> Result<Option<Identity>> {
    let read = |name: &String| {
        Identity::from_folder(Path::new(path::TLS)).with_context(|| {
            format!("the Secret {name} needs the keys ca.crt, tls.crt and tls.key")
        })
    };
    external.tls_secret.as_ref().map(read).transpose()
}

/// Stores a plain snapshot, outside of the repository's format.
pub async fn export(location: &Location, namespace: &str, task: Export) -> Result<()> {
    let work = async {
        let repository = repository::open_with_mounts(location, namespace, Patience::Long)?;
        let seconds = task.timeout_seconds;
        let exported =
            tokio::time::timeout(Duration::from_secs(seconds.into()), upload(&repository, &task));
        let exported = exported.await.ok().with_context(|| {
            format!("the snapshot was not stored in {seconds} s: check the store, or raise backupPolicy.timeoutInSecond")
        })??;
        if let Some(keep) = task.keep {
            expire(repository.store(), &task.path, &exported.path, keep).await.with_context(
                || format!("{} is stored, but older ones cannot be removed", exported.path),
            )?;
        }
        Ok(exported)
    };
    task_pod::answer(work.await)
}

async fn upload(repository: &Repository, task: &Export) -> Result<Exported> {
    let (identity, meter) = (identity(&task.external)?, Meter::default());
    let (endpoints, scratch) = (&task.external.endpoints, Path::new(path::VOLUME));
    let (Snapshot { mut file, revision, version }, _) =
        external::snapshot(endpoints, identity.as_ref(), scratch, &meter).await?;
    let path = match task.interval_seconds {
        Some(_) => export::name(&task.path, revision, Timestamp::now()),
        None => task.path.clone(),
    };
    file.rewind()?;
    repository
        .store()
        .upload(&path, &mut file)
        .await
        .with_context(|| format!("cannot store {path}"))?;
    Ok(Exported { path, version, revision })
}

async fn expire(store: &dyn Store, stem: &str, latest: &str, keep: u32) -> Result<()> {
    let (folder, start) = stem.rsplit_once('/').unwrap_or(("", stem));
    let (within, mut paths) = (&stem[..stem.len() - start.len()], Vec::new());
    let mut note =
        |name: &str, _| paths.extend(name.starts_with(start).then(|| format!("{within}{name}")));
    store.list_after(folder, start, &mut note).await?;
    for path in export::expired(stem, &paths, latest, keep) {
        store.delete(path).await?;
    }
    Ok(())
}

async fn take(location: &Location, namespace: &str, task: ExternalTask) -> Result<Stored> {
    let ExternalTask { name, external, max_incrementals, schedule, verify } = task;
    let identity = identity(&external)?;
    let repository = repository::open_with_mounts(location, namespace, Patience::Long)?;
    let folder = Folder {
        database: Address::new(namespace, External::KIND, &name),
        lineage: EXTERNAL_LINEAGE.into(),
    };
    repository.begin_lineage(&folder, &Origin::default(), &[]).await?;

    let describe = async |writer: &mut BackupWriter| {
        let scratch = Path::new(path::VOLUME);
        let taken =
            external::back_up(&external.endpoints, identity.as_ref(), scratch, writer, verify)
                .await?;
        let release = taken.version.parse().unwrap_or(Release::OLDEST).max(Release::OLDEST);
        let image = external.image.unwrap_or_else(|| {
            holdfast_engine::engine(External::KIND).official_image(&release.to_string())
        });
        Ok(Description { requested_image: image.clone(), image, schedule, ..taken })
    };
    // A pod that is made again must not write where one on a lost node still does.
    let id = backup::new_id(Timestamp::now(), &crate::random_id());
    backups::store(&repository, &folder, &id, max_incrementals, &Meter::default(), describe).await
}
