//! Looking into a repository, before a database gets its first data.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::{Address, Finding, Found, Goal, Query, Search};
use holdfast_api::names::path;
use holdfast_api::protocol::Build;
use holdfast_engine::etcd;
use holdfast_plan::recovery::{self, Refusal};
use holdfast_repo::store::Patience;
use holdfast_repo::{Contents, Recovery, Repository};
use jiff::{SignedDuration, Timestamp};

use crate::repository::open_with_mounts;
use crate::task_pod::{answer, shortened};

/// An archive that was written to this recently is in use, and may be about to reach a time that has just passed.
const CATCH_UP: SignedDuration = SignedDuration::from_secs(70);
const NAMESPACES_AT_ONCE: usize = 8;

pub async fn run(location: &Location, namespace: &str, task: (Search, Query)) -> Result<()> {
    let (search, query) = task;
    let repository = open_with_mounts(location, namespace, Patience::Brief)?.read_only();
    if let Search::Heir(own) = &search {
        return answer(heir(&repository, &query, own).await);
    }
    if let Some(file) = query.file.clone() {
        let repository = open_with_mounts(location, namespace, Patience::Long)?;
        return answer(search_file(&repository, &file, query).await);
    }
    let finding = loop {
        let now = Timestamp::now();
        break match holdfast_engine::plan(&repository, &query).await? {
            Ok(recovery) => Finding::Found(Box::new(found(query, recovery))),
            Err(Refusal::Missing) if search == Search::DataOrNamesake => {
                namesake(&repository, &query.database).await
            }
            Err(Refusal::Missing) => Finding::Missing,
            Err(Refusal::Later { until, .. })
                if now.duration_since(until) < CATCH_UP
                    && matches!(query.goal, Goal::Time(time) if time <= now) =>
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            Err(Refusal::Later { why, .. } | Refusal::Other(why)) => {
                Finding::Refused(shortened(&why))
            }
        };
    };
    answer(Ok(finding))
}

/// A manifest that still names a past restore would pass over all that came after that.
async fn heir(repository: &Repository, query: &Query, own: &Address) -> Result<Finding> {
    let lineages = repository.lineage_ends(own).await?;
    let is_heir = |one: &Contents| {
        !one.lineage.is_empty()
            && one.origin.as_ref().is_some_and(|origin| recovery::repeats(query, own, origin))
    };
    let last = last_active(&lineages).filter(|_| lineages.iter().any(is_heir));
    Ok(last.map_or(Finding::Missing, |time| {
        Finding::Refused(format!("{own} has had this restore before, and went on until {time:.0}"))
    }))
}

/// A recovery into another namespace would otherwise find nothing, and start empty. What these
/// credentials may not read is not this database's.
async fn namesake(repository: &Repository, own: &Address) -> Finding {
    let look = async |namespace: String| {
        let other = Address { namespace, ..own.clone() };
        let last = last_active(&repository.lineage_ends(&other).await.ok()?)?;
        (Timestamp::now().duration_since(last) > CATCH_UP).then_some((last, other))
    };
    let looks = futures::stream::iter(repository.namespaces().await.unwrap_or_default()).map(look);
    let found: Vec<_> = looks.buffered(NAMESPACES_AT_ONCE).collect().await;
    let latest = found.into_iter().flatten().max_by_key(|(last, _)| *last);
    latest.map_or(Finding::Missing, |(last, other)| {
        Finding::Refused(format!(
            "the Repository holds no {own}, but it holds {other}, which ends at {last:.0}. To get that data, set \
             spec.restore.source to {other}. To start empty, set it to {}",
            own.name
        ))
    })
}

fn last_active(lineages: &[Contents]) -> Option<Timestamp> {
    lineages.iter().filter_map(|one| one.lineage.last_active()).max()
}

async fn search_file(repository: &Repository, path: &str, query: Query) -> Result<Finding> {
    let file = match etcd::file::fetch(repository.store(), path, Path::new(path::VOLUME)).await? {
        Ok(file) => file,
        Err(why) => return Ok(Finding::Refused(shortened(&why))),
    };
    let (engine, version) =
        (holdfast_engine::engine(query.database.kind), file.release.to_string());
    let image = engine.official_image(&version);
    Ok(Finding::Found(Box::new(Found {
        query,
        logical: false,
        version,
        image: Build { requested: image.clone(), resolved: image },
        volume_bytes: engine.volume_bytes(file.bytes, 0, 0),
    })))
}

fn found(query: Query, recovery: Recovery) -> Found {
    let (log_bytes, Recovery { manifest, plan, .. }) = (recovery.log_bytes(), recovery);
    let (engine, backup) = (holdfast_engine::engine(query.database.kind), manifest.description);
    let data_bytes = backup.loaded_bytes.unwrap_or(manifest.data_bytes);
    Found {
        query: Query { lineage: Some(plan.lineage), backup_id: Some(plan.base.id), ..query },
        logical: backup.loaded_bytes.is_some(),
        version: backup.version,
        image: Build { requested: backup.requested_image, resolved: backup.image },
        volume_bytes: engine.volume_bytes(data_bytes, log_bytes, backup.volume_bytes),
    }
}
