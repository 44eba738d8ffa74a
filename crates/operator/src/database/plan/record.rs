//! The operator's own entries in the record's ConfigMap.

use std::collections::BTreeMap;

use holdfast_api::condition::Reason;
use holdfast_api::database::standby::Task;
use holdfast_api::names::key;
use holdfast_api::protocol::upgrade::Upgrade;
use holdfast_api::protocol::volumes::VolumeSet;
use holdfast_api::protocol::{Build, SlotHistory};
use holdfast_plan::database::{image, slots};
use holdfast_plan::storage::SIZE_STEP;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use serde_json::json;

use super::bootstrap::Decided;
use crate::database::observe::Observed;
use crate::kube_api::{Event, Write};

/// `None` removes an entry.
#[derive(Default, Serialize)]
struct Changes(BTreeMap<String, Option<String>>);

impl Changes {
    fn set<T: Serialize + PartialEq>(&mut self, key: &str, stored: Option<&T>, wanted: Option<&T>) {
        if stored != wanted {
            self.0.insert(key.into(), wanted.map(text));
        }
    }

    fn write_to(self, map: &ConfigMap) -> Option<Write> {
        (!self.0.is_empty()).then(|| Write::amend(map, json!({"data": self})))
    }
}

/// An agent makes a write conditional on an entry by serialising what it has read, so the fields
/// must stay in their own order. A `Value` would sort them.
fn text(entry: impl Serialize) -> String {
    serde_json::to_string(&entry).expect("an entry's keys are text")
}

/// Writes one entry, whatever else has changed.
pub fn note(map: &ConfigMap, key: &str, value: Option<impl Serialize>) -> Write {
    Write::merge(map, json!({"data": {key: value.map(text)}}))
}

/// What decides which image the pods run, and so comes before all else.
pub fn precondition(observed @ Observed { database, own, .. }: &Observed) -> Option<Write> {
    let (record_map, mut changes) = (&own.record_map, Changes::default());
    let major = record_map.record.as_ref().and_then(|record| record.major);
    if let Some(done) = record_map.upgrade.as_ref().filter(|upgrade| Some(upgrade.major) == major) {
        changes.set(key::UPGRADE, Some(done), None);
        changes.set(key::IMAGE, None, Some(&done.build));
    } else if !database.spec.common.paused && record_map.converting().is_none() {
        // The pod that shows why an image is refused is about to go.
        let trials = observed.trials();
        let refused = image::refused(record_map, &database.asked_image(), &trials)
            .filter(|_| !database.spec.allow_collation_change);
        changes.set(key::REFUSED_IMAGE, record_map.refused_image.as_ref(), refused.as_ref());
        changes.set(
            key::IMAGE,
            record_map.build.as_ref(),
            image::last_good(record_map, &trials).as_ref(),
        );
    }
    changes.write_to(own.record.as_ref()?)
}

/// Creates the ConfigMap, or gives it these entries and those that follow from the instances.
pub fn amendment(
    observed: &Observed,
    decided: Option<&Decided>,
    upgrade: &Option<Upgrade>,
    standby: &Option<Task>,
    history: &SlotHistory,
) -> Vec<Write> {
    let Observed { database, own, .. } = observed;
    let (record_map, mut changes) = (&own.record_map, of_data(observed, decided));
    changes.set(key::UPGRADE, record_map.upgrade.as_ref(), upgrade.as_ref());
    changes.set(key::STANDBY, record_map.standby.as_ref(), standby.as_ref());
    if let Some((last, task)) = record_map.standby.as_ref().zip(standby.as_ref()) {
        changes.set(key::FOUNDER, Some(&last.leader), Some(&task.leader));
    }
    let [stored, wanted] = [&record_map.slots, history]
        .map(|slots| Some(slots).filter(|slots| **slots != SlotHistory::default()));
    changes.set(key::SLOTS, stored, wanted);

    let Some(map) = &own.record else {
        changes.set(key::GENERATION, None, Some(&0));
        // Where there are volumes, only their agents can tell whether they hold data.
        if own.claims.is_empty() {
            changes.set(key::FOUNDER, None, Some(&own.volumes.first));
            changes.0.insert(key::CREATED_FOR.into(), Some(database.owner.reference.uid.clone()));
        }
        let data =
            Some(changes.0.into_iter().filter_map(|(key, text)| Some((key, text?))).collect());
        let metadata = database.owner.kept_metadata(&database.names().record());
        return vec![Write::create(&ConfigMap { metadata, data, ..ConfigMap::default() })];
    };
    let losses = history
        .lost
        .iter()
        .filter(|one| one.is_certain && !record_map.slots.lost.contains(one))
        .map(|lost| {
            let (id, message) = (&format!("{}.{}", lost.name, lost.epoch), &slots::explain(lost));
            Write::event(
                observed.object,
                Event { is_warning: true, reason: Reason::SlotLost, id, message },
                observed.now,
            )
        });
    losses.chain(changes.write_to(map)).collect()
}

fn of_data(
    observed @ Observed { database, own, version, .. }: &Observed,
    decided: Option<&Decided>,
) -> Changes {
    let (record_map, mut changes) = (&own.record_map, Changes::default());
    let needed = decided
        .map(|decided| decided.least_bytes)
        .filter(|bytes| *bytes > database.spec.volume_bytes);
    let needed = needed.map_or(0, |bytes| bytes.div_ceil(SIZE_STEP).saturating_mul(SIZE_STEP));
    let volumes = VolumeSet { least_bytes: own.volumes.least_bytes.max(needed), ..own.volumes };
    changes.set(key::VOLUMES, record_map.volumes.as_ref(), Some(&volumes));
    let decision = decided.map(|decided| &decided.decision);
    let is_new = decision.is_some() && decision != record_map.decision.as_ref();
    changes.set(key::DECISION, None, decision.filter(|_| is_new));
    if record_map.record.is_some() && !record_map.is_bootstrapped && !own.awaits_shared_bootstrap()
    {
        changes.set(key::BOOTSTRAPPED, None, Some(&true));
    }
    // An upgrade's build is recorded only with the data's version.
    let may_move = version.upgrade.is_none() && record_map.converting().is_none();
    if is_new
        || may_move
            && record_map.build.as_ref().is_none_or(|build| build.requested != version.image)
    {
        let restored = decision
            .and_then(|decision| decision.image.clone())
            .filter(|build| build.requested == version.image);
        changes.set(key::IMAGE, None, restored.or(resolved(observed)).as_ref());
    }
    // A report that stayed would be taken to be about the instance's next volume.
    changes.0.extend(own.abandoned_reports().map(|ordinal| (key::report(ordinal), None)));
    changes
}

/// The build that the spec's image has turned out to be.
fn resolved(observed @ Observed { own, version, .. }: &Observed) -> Option<Build> {
    let record_map = &own.record_map;
    let fits = record_map.major().is_none_or(|major| major.to_string() == version.series);
    let is_empty = record_map.record.is_none() && !record_map.has_copy();
    image::proven(
        record_map,
        &version.image,
        record_map.build.is_none() && fits || is_empty,
        &observed.trials(),
    )
}

#[cfg(test)]
mod tests {
    use holdfast_api::protocol::upgrade::Stage;

    use super::*;

    #[test]
    fn an_upgrade_is_stored_as_the_text_that_an_agent_commits_it_on() {
        let since = jiff::Timestamp::UNIX_EPOCH;
        let upgrade = Upgrade {
            inputs: "inputs".into(),
            checked_at: since,
            major: 18,
            build: Build { requested: "postgres:18".into(), resolved: "postgres@sha256:1".into() },
            stage: Stage::Converting { since, epoch: 1 },
        };
        let mut changes = Changes::default();
        changes.set(key::UPGRADE, None, Some(&upgrade));
        assert_eq!(changes.0[key::UPGRADE], serde_json::to_string(&upgrade).ok());
    }
}
