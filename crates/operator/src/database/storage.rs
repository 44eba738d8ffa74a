//! The size of a database's volumes, and the instances that stand by while those are replaced.

use anyhow::Result;
use holdfast_api::condition::Verdict;
use holdfast_api::database::Storage;
use holdfast_api::names::annotation;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::{self as plan, DatabaseView};
use holdfast_plan::storage::{self, PvcSize, Sizing, Wanted};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::spec::Database;
use crate::claims::{self, Growth};
use crate::events::{self, Event};
use crate::kube_api::Namespace;

/// While one is replaced, two others hold the data, and etcd keeps its quorum.
const WHILE_MOVING: u8 = 3;

fn wanted<'a>(database: &'a Database, observed: &Observed) -> Wanted<'a> {
    Wanted {
        bytes: database.volume_bytes.max(observed.volumes.least_bytes),
        grow_to: database.grow_to,
        class: database.spec.storage.volume.class_name.as_deref(),
    }
}

fn describe(observed: &Observed, ordinal: Ordinal) -> Option<PvcSize<'_>> {
    let claim = observed.claims.get(&ordinal)?;
    Some(PvcSize {
        asked: claims::asked(claim),
        capacity: claims::capacity(claim),
        class: claims::class(claim),
        disk: observed.record_map.reports.get(&ordinal).and_then(|report| report.disk.as_ref()),
    })
}

fn describe_all(observed: &Observed) -> Vec<PvcSize<'_>> {
    observed.claims.keys().filter_map(|ordinal| describe(observed, *ordinal)).collect()
}

pub fn sizing(database: &Database, observed: &Observed) -> Sizing {
    storage::size(wanted(database, observed), &describe_all(observed))
}

/// The size that the servers' limits follow.
pub fn usable_bytes(database: &Database, observed: &Observed) -> u64 {
    storage::usable(wanted(database, observed), &describe_all(observed))
}

pub fn new_claim(database: &Database, observed: &Observed, name: &str) -> DynamicObject {
    let mut claim = database.owner.claim(name, &in_force(database, observed));
    if let Some(bytes) = storage::room_to_copy(wanted(database, observed), &describe_all(observed))
    {
        claim.data["spec"]["resources"]["requests"]["storage"] = json!(bytes.to_string());
    }
    claim
}

/// The spec's, with the size that it has come to.
pub fn in_force(database: &Database, observed: &Observed) -> Storage {
    database.spec.storage.volume.sized(sizing(database, observed).bytes)
}

pub fn is_outdated(database: &Database, observed: &Observed, ordinal: Ordinal) -> bool {
    let (wanted, bytes) = (wanted(database, observed), sizing(database, observed).bytes);
    describe(observed, ordinal).is_some_and(|claim| claim.is_outdated(wanted, bytes))
}

/// The spec's number, or more while its volumes are replaced.
pub fn instances(database: &Database, observed: &Observed) -> u8 {
    let (spec, record_map) = (&database.spec, &observed.record_map);
    let Some(record) = record_map.record.as_ref().filter(|_| spec.instances < WHILE_MOVING) else {
        return spec.instances;
    };
    let own = observed.volumes.ordinals(spec.instances);
    let must_move = own.clone().any(|ordinal| is_outdated(database, observed, ordinal));
    let may_begin = database.closed_until.is_none() && !spec.paused && !spec.hibernated;
    let stands_by = observed.claims.iter().any(|(ordinal, claim)| {
        !own.contains(ordinal)
            && is_staying(claim)
            && claim.annotations().contains_key(annotation::TEMPORARY)
    });
    let has_arrived = |ordinal: Ordinal| {
        let (claim, pod) = (observed.claims.get(&ordinal)?, observed.pods.get(&ordinal)?);
        let report = record_map
            .reports
            .get(&ordinal)
            .filter(|one| pod.uid().as_ref() == Some(&one.pod_uid))?;
        let is_seated = |member: &_| record.primary == *member || record.is_voter(*member);
        report.member.filter(is_seated).filter(|_| report.has_data && is_staying(claim))
    };
    let under_way = stands_by && (must_move || own.clone().any(|one| has_arrived(one).is_none()));
    if under_way || must_move && may_begin { WHILE_MOVING } else { spec.instances }
}

fn is_staying(claim: &DynamicObject) -> bool {
    claim.metadata.deletion_timestamp.is_none()
}

pub fn refused(why: String) -> Verdict {
    Verdict::no("StorageNotChanged", why)
}

/// Returns why the volumes do not follow the spec, or not yet.
pub async fn grow(
    namespace: Namespace<'_>,
    object: &DynamicObject,
    database: &Database,
    observed: &Observed,
) -> Result<Option<Verdict>> {
    let (storage, mut refusal) = (in_force(database, observed), sizing(database, observed).refusal);
    for claim in observed.claims.values() {
        match claims::grow(namespace, claim, &storage).await? {
            Growth::None => {}
            Growth::Refused(why) => refusal = refusal.or(Some(why)),
            Growth::Begun => {
                let message = &format!("{} grows to {}", claim.name_any(), storage.size.0);
                let news = Event { is_warning: false, reason: "Growing", id: message, message };
                events::record(namespace, object, news).await;
            }
        }
    }
    // A file system grows only while it is mounted.
    let bytes = storage.size.bytes()?;
    let is_short = |claim: &&DynamicObject| claims::capacity(claim).is_some_and(|has| has < bytes);
    let short = observed.claims.values().find(is_short).filter(|_| !database.spec.hibernated);
    let waiting = |claim: &DynamicObject| {
        Verdict::yes("Growing", format!("{} has yet to reach {}", claim.name_any(), storage.size.0))
    };
    Ok(refusal.map(refused).or(short.map(waiting)))
}

/// The condition DiskPressure, given what [`grow`] has returned.
pub fn pressure(
    database: &Database,
    observed: &Observed,
    view: &DatabaseView,
    growth: Option<&Verdict>,
) -> Verdict {
    let has_reserve = database.grow_to > Some(sizing(database, observed).bytes);
    let cure = match growth {
        Some(refusal) if !refusal.holds => &refusal.message,
        None if !has_reserve => "raise spec.storage.size, or spec.storage.growTo",
        _ => "the volumes are growing",
    };
    plan::disk_pressure(view, cure)
}
