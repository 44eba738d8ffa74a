//! Telling the agents of a standby or a clone what to follow, which of them leads, and when to promote.

use anyhow::Result;
use holdfast_api::backup::restore::Query;
use holdfast_api::condition::Verdict;
use holdfast_api::database::standby::{Source, Task};
use holdfast_api::names::key;
use holdfast_api::protocol::{Bootstrap, RecordMap};
use holdfast_plan::database::{DatabaseView, standby};
use serde_json::{Value, json};

use super::observe::Observed;
use super::spec::Database;
use crate::kube_api::Namespace;
use crate::repository;

pub fn has_copy(record_map: &RecordMap) -> bool {
    record_map
        .reports
        .values()
        .flat_map(|report| &report.standby)
        .any(|report| report.position.is_some())
}

/// Whether its first data is settled without a look into a repository.
pub fn needs_no_inquiry(database: &Database, record_map: &RecordMap) -> bool {
    let has_server = database.clone.is_some()
        || database.standby.as_ref().is_some_and(|one| one.server.is_some());
    let is_being_promoted = record_map.standby.as_ref().is_some_and(|task| !task.is_clone)
        && database.spec.restore.is_none();
    has_server || is_being_promoted || record_map.standby.is_some() && has_copy(record_map)
}

/// What the spec asks to follow. A `bootstrap` is what a look into its repository has found.
fn asked_for(database: &Database, bootstrap: Option<&Bootstrap>) -> Option<Source> {
    let Some(spec) = &database.standby else {
        return database.clone.clone().map(|remote| Source::Server { remote, slot: None });
    };
    match (spec.server.clone(), bootstrap) {
        (Some(remote), _) => Some(Source::Server { remote, slot: spec.slot.clone() }),
        (None, Some(Bootstrap::Restore { repository: Some(repository), query, .. })) => {
            // That backup may have expired by the time that a volume needs one.
            let query = Query { backup_id: None, ..query.clone() };
            Some(Source::Archive { repository: repository.clone(), query })
        }
        (None, _) => None,
    }
}

/// The task that the agents should have, but for its leader, and why it is not what the spec says.
pub async fn wanted(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    bootstrap: Option<&Bootstrap>,
) -> Result<(Option<Task>, Option<Verdict>)> {
    let (record_map, last) = (&observed.record_map, observed.record_map.standby.clone());
    if observed.has_data() {
        return Ok((last.filter(|_| record_map.record.is_none()), None));
    }
    let kept =
        last.clone().filter(|_| needs_no_inquiry(database, record_map)).map(|task| task.source);
    let (mut source, mut refusal) = (asked_for(database, bootstrap).or(kept.clone()), None);
    // The server notices by itself if another server has other data, but not if an archive has.
    if let Some(kept) = kept.filter(|_| has_copy(record_map)) {
        let fits = match (&kept, &database.standby) {
            (_, None) => true,
            (Source::Server { .. }, Some(spec)) => spec.server.is_some(),
            (Source::Archive { query, .. }, Some(spec)) => {
                let named = spec.source.as_deref().unwrap_or(&database.name);
                let own = holdfast_api::backup::restore::Address::new(
                    namespace.name,
                    database.kind,
                    named,
                );
                spec.repository.is_some()
                    && own.resolve(named) == query.database
                    && (spec.lineage.is_none() || spec.lineage == query.lineage)
            }
        };
        if !fits {
            let why = format!(
                "it is a copy of {kept}, and goes on following that: take the change back, or create another standby"
            );
            (source, refusal) = (Some(kept), Some(Verdict::no("SourceRefused", why)));
        }
    }
    if let Some(Source::Archive { repository, .. }) = &mut source {
        let name = database
            .standby
            .as_ref()
            .and_then(|spec| spec.repository.as_ref())
            .filter(|_| refusal.is_none());
        if let Some(known) = repository::find(namespace, name.unwrap_or(&repository.name)).await? {
            **repository = known.location;
        }
    }
    let task = source.map(|source| Task {
        source,
        major: database.series.parse().unwrap_or_default(),
        leader: last.as_ref().map_or(observed.volumes.first, |last| last.leader),
        is_clone: database.standby.is_none()
            && last.as_ref().is_none_or(|last| {
                last.is_clone || !has_copy(record_map) && database.clone.is_some()
            }),
        promote: database.standby.is_none(),
        pinned: last.is_some_and(|last| last.pinned),
    });
    Ok((task, refusal))
}

/// The entries of the record's ConfigMap that have to change for that.
pub fn entries(view: &DatabaseView, wanted: Option<Task>) -> Result<Option<Value>> {
    let wanted = wanted.map(|task| standby::steer(view, task));
    if wanted == view.record_map.standby {
        return Ok(None);
    }
    let mut data = json!({key::STANDBY: wanted.as_ref().map(serde_json::to_string).transpose()?});
    if let Some(task) = wanted.filter(|task| {
        view.record_map.standby.as_ref().is_some_and(|last| last.leader != task.leader)
    }) {
        data[key::FOUNDER] = json!(task.leader.to_string());
    }
    Ok(Some(data))
}
