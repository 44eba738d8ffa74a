//! What the agents of a standby or a clone are to follow, and when they are to promote.

use std::collections::BTreeMap;

use holdfast_api::backup::restore::{Address, Query};
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::CheckedSpec;
use holdfast_api::database::standby::{Source, Task};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{Bootstrap, RecordMap};

use super::{DatabaseView, standby};
use crate::repository::Known;

pub struct View<'a> {
    pub database: &'a DatabaseView<'a>,
    pub spec: &'a CheckedSpec,
    /// Where it would be in a repository.
    pub address: Address,
    pub major: u32,
    pub first: Ordinal,
    /// What a look into the standby's repository has found.
    pub bootstrap: Option<&'a Bootstrap>,
    pub repositories: &'a BTreeMap<String, Known>,
}

#[derive(Debug)]
pub struct Step {
    pub task: Option<Task>,
    /// Why that is not what the spec says.
    pub refusal: Option<Verdict>,
}

/// Whether its first data is settled without a look into a repository.
pub fn is_settled(spec: &CheckedSpec, record_map: &RecordMap) -> bool {
    let has_server =
        spec.clone.is_some() || spec.standby.as_ref().is_some_and(|one| one.server.is_some());
    let is_being_promoted = record_map.standby.as_ref().is_some_and(|task| !task.is_clone)
        && spec.common.restore.is_none();
    has_server || is_being_promoted || record_map.standby.is_some() && record_map.has_copy()
}

pub fn next(view: &View) -> Step {
    let (task, refusal) = wanted(view);
    Step { task: task.map(|task| standby::steer(view.database, task)), refusal }
}

fn wanted(view: &View) -> (Option<Task>, Option<Verdict>) {
    let (spec, record_map) = (view.spec, view.database.record_map);
    let last = record_map.standby.as_ref();
    if record_map.has_data() {
        return (last.filter(|_| record_map.record.is_none()).cloned(), None);
    }
    let kept = last.filter(|_| is_settled(spec, record_map)).map(|task| task.source.clone());
    let (mut source, mut refusal) = (asked_for(view).or(kept.clone()), None);
    if let Some(kept) = kept.filter(|kept| record_map.has_copy() && !fits(view, kept)) {
        let why = format!(
            "it is a copy of {kept}, and goes on following that: take the change back, or create another standby"
        );
        (source, refusal) = (Some(kept), Some(Verdict::no(Reason::SourceRefused, why)));
    }
    if let Some(Source::Archive { repository, .. }) = &mut source {
        let name = spec
            .standby
            .as_ref()
            .and_then(|spec| spec.repository.as_ref())
            .filter(|_| refusal.is_none());
        if let Some(known) = view.repositories.get(name.unwrap_or(&repository.name)) {
            **repository = known.location.clone();
        }
    }
    let task = source.map(|source| Task {
        source,
        major: view.major,
        leader: last.map_or(view.first, |last| last.leader),
        is_clone: spec.standby.is_none()
            && last
                .is_none_or(|last| last.is_clone || !record_map.has_copy() && spec.clone.is_some()),
        promote: spec.standby.is_none(),
        pinned: last.is_some_and(|last| last.pinned),
    });
    (task, refusal)
}

fn asked_for(View { spec, bootstrap, .. }: &View) -> Option<Source> {
    let Some(standby) = &spec.standby else {
        return spec.clone.clone().map(|remote| Source::Server { remote, slot: None });
    };
    match (standby.server.clone(), bootstrap) {
        (Some(remote), _) => Some(Source::Server { remote, slot: standby.slot.clone() }),
        (None, Some(Bootstrap::Restore { repository: Some(repository), query, .. })) => {
            // That backup may have expired by the time that a volume needs one.
            let query = Query { backup_id: None, ..(**query).clone() };
            Some(Source::Archive { repository: repository.clone(), query })
        }
        (None, _) => None,
    }
}

/// The server notices by itself if another server has other data, but not if an archive has.
fn fits(View { spec, address, .. }: &View, copied: &Source) -> bool {
    match (copied, &spec.standby) {
        (_, None) => true,
        (Source::Server { .. }, Some(spec)) => spec.server.is_some(),
        (Source::Archive { query, .. }, Some(spec)) => {
            spec.repository.is_some()
                && address.resolve(spec.source.as_deref().unwrap_or(&address.name))
                    == query.database
                && (spec.lineage.is_none() || spec.lineage == query.lineage)
        }
    }
}
