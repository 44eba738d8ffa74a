//! The ConfigMap that holds the record, the reports and the operator's own notes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use super::record::{self, Epoch, Expiry, Member, Ordinal, Record, Request};
use super::upgrade::Upgrade;
use super::volumes::{Kept, VolumeSet};
use super::{Build, Decision, RefusedImage, Report, decode};
use crate::database::standby;
use crate::names::key;

/// What the operator remembers of a database's logical replication slots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotHistory {
    /// The last primary that was seen to serve and its epoch, unless it had no slot.
    pub holder: Option<(Member, Epoch)>,
    pub held: Vec<String>,
    pub lost: Vec<LostSlot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LostSlot {
    pub name: String,
    /// The first epoch whose primary was seen without it, and when that was.
    pub epoch: Epoch,
    pub since: jiff::Timestamp,
    /// That primary has had time to list its slots.
    pub is_certain: bool,
}

/// The moves of replicas off a shared node, since the last one that worked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moves {
    /// A fingerprint of what the spec asked of the pods and their volumes.
    pub revision: String,
    /// How many pairs of instances shared a node before the last.
    pub crowding: usize,
    /// For each, a fingerprint of the nodes that it was hoped to lead to.
    pub offers: Vec<String>,
}

/// The content of `NAME-record`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordMap {
    /// `None` also when it cannot be read, which `unreadable` then explains.
    pub record: Option<Record>,
    pub unreadable: Option<String>,
    /// The text that a write of the record compares with.
    pub generation: Option<String>,
    pub request: Option<Request>,
    pub request_expiry: Option<Expiry>,
    pub founder: Option<Ordinal>,
    pub created_for: Option<String>,
    pub build: Option<Build>,
    pub refused_image: Option<RefusedImage>,
    pub decision: Option<Decision>,
    pub is_bootstrapped: bool,
    pub standby: Option<standby::Task>,
    pub upgrade: Option<Upgrade>,
    pub volumes: Option<VolumeSet>,
    pub switched_by: Option<String>,
    pub pruned: Option<String>,
    pub moves: Option<Moves>,
    pub vacating: Option<Ordinal>,
    pub slots: SlotHistory,
    pub kept: Vec<Kept>,
    pub reports: BTreeMap<Ordinal, Report>,
}

impl RecordMap {
    /// Those of the `wanted` instances that should have a vote.
    pub fn seats(&self, wanted: impl Iterator<Item = Ordinal>) -> Vec<Ordinal> {
        wanted.filter(|ordinal| Some(*ordinal) != self.vacating).collect()
    }

    /// The UIDs of the pods that have reported, and are not among those that exist.
    pub fn departed(&self, existing: &[String]) -> Vec<String> {
        let reporters = self.reports.values().map(|report| &report.pod_uid);
        reporters.filter(|uid| !existing.contains(uid)).cloned().collect()
    }

    pub fn without_expired_request(mut self, now: jiff::Timestamp) -> RecordMap {
        self.request.take_if(|_| self.request_expiry.is_some_and(|expiry| expiry.until < now));
        self
    }

    pub fn read(map: &ConfigMap) -> RecordMap {
        let text = |name: &str| map.data.as_ref()?.get(name).cloned();
        let record = text(key::RECORD).map(|text| read_record(&text)).transpose();
        let names = map.data.iter().flat_map(BTreeMap::keys);
        let kept = names.clone().filter(|name| name.starts_with(key::KEPT_PREFIX));
        let ordinals = names.filter_map(|name| name.strip_prefix(key::REPORT_PREFIX)?.parse().ok());
        RecordMap {
            unreadable: record.as_ref().err().cloned(),
            record: record.unwrap_or(None),
            generation: text(key::GENERATION),
            request: decode(map, key::REQUEST),
            request_expiry: decode(map, key::REQUEST),
            founder: decode(map, key::FOUNDER),
            created_for: text(key::CREATED_FOR),
            build: decode(map, key::IMAGE),
            refused_image: decode(map, key::REFUSED_IMAGE),
            decision: decode(map, key::DECISION),
            is_bootstrapped: text(key::BOOTSTRAPPED).is_some(),
            standby: decode(map, key::STANDBY),
            upgrade: decode(map, key::UPGRADE),
            volumes: decode(map, key::VOLUMES),
            switched_by: text(key::SWITCHED_BY),
            pruned: text(key::PRUNED),
            moves: decode(map, key::MOVES),
            vacating: decode(map, key::VACATING),
            slots: decode(map, key::SLOTS).unwrap_or_default(),
            kept: kept.filter_map(|name| decode(map, name)).collect(),
            reports: ordinals
                .filter_map(|ordinal| Some((ordinal, decode(map, &key::report(ordinal))?)))
                .collect(),
        }
    }
}

pub(super) fn read_record(text: &str) -> Result<Record, String> {
    let value: serde_json::Value =
        serde_json::from_str(text).map_err(|error| format!("the record is not JSON ({error})"))?;
    if value["format"] != record::FORMAT {
        return Err(format!(
            "the record has format {}, and this build reads {}",
            value["format"],
            record::FORMAT
        ));
    }
    serde_json::from_value(value).map_err(|error| format!("the record is damaged ({error})"))
}
