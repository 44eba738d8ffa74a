//! The ConfigMap that holds the record, the reports and the operator's own notes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::{self, Epoch, Expiry, Member, Ordinal, Record, Request};
use super::upgrade::Upgrade;
use super::volumes::{Kept, VolumeSet};
use super::{Build, Decision, Entry, RefusedImage, Report};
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
    /// An entry of the operator's that it cannot do without and cannot read, and why.
    pub unreadable_note: Option<String>,
    pub reports: BTreeMap<Ordinal, Report>,
    /// With why, as the end of a sentence.
    pub unreadable_reports: BTreeMap<Ordinal, String>,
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

    /// Whether the database has ever had data.
    pub fn has_data(&self) -> bool {
        self.is_bootstrapped
            || self.record.is_some()
            || self.reports.values().any(|report| report.has_data)
    }

    /// Whether an instance of a standby has a copy of its source.
    pub fn has_copy(&self) -> bool {
        self.reports
            .values()
            .flat_map(|report| &report.standby)
            .any(|report| report.position.is_some())
    }

    /// The major version of the data, once there is some and if its kind has such versions.
    pub fn major(&self) -> Option<u32> {
        match &self.record {
            Some(record) => record.major,
            None => self.standby.as_ref().filter(|_| self.has_copy()).map(|task| task.major),
        }
    }

    /// The last report of the instance that the record names as the primary.
    pub fn primary_report(&self) -> Option<&Report> {
        self.reports.get(&self.record.as_ref()?.primary.ordinal)
    }

    /// The upgrade that has the pods to itself.
    pub fn converting(&self) -> Option<&Upgrade> {
        self.upgrade.as_ref().filter(|upgrade| upgrade.is_converting())
    }

    pub fn read(map: &ConfigMap) -> RecordMap {
        let text = |name: &str| map.data.as_ref()?.get(name).cloned();
        let record = text(key::RECORD).map(|text| read_record(&text)).transpose();
        let names = map.data.iter().flat_map(BTreeMap::keys);
        let kept = names.clone().filter(|name| name.starts_with(key::KEPT_PREFIX));
        let (mut reports, mut unreadable_reports) = (BTreeMap::new(), BTreeMap::new());
        for ordinal in names.filter_map(|name| name.strip_prefix(key::REPORT_PREFIX)?.parse().ok())
        {
            match Entry::read_message(map, &key::report(ordinal), |report: &Report| report.protocol)
            {
                Entry::Present(report) => drop(reports.insert(ordinal, report)),
                Entry::Unreadable(why) => drop(unreadable_reports.insert(ordinal, why)),
                Entry::Absent => {}
            }
        }
        let mut notes = Notes { map, unreadable: None };
        RecordMap {
            unreadable: record.as_ref().err().cloned(),
            record: record.unwrap_or(None),
            generation: text(key::GENERATION),
            // These are asked for or worked out again, so a damaged one is as good as none.
            request: Entry::read(map, key::REQUEST).present(),
            request_expiry: Entry::read(map, key::REQUEST).present(),
            founder: Entry::read(map, key::FOUNDER).present(),
            moves: Entry::read(map, key::MOVES).present(),
            vacating: Entry::read(map, key::VACATING).present(),
            slots: Entry::read(map, key::SLOTS).present().unwrap_or_default(),
            created_for: text(key::CREATED_FOR),
            build: notes.read(key::IMAGE),
            refused_image: notes.read(key::REFUSED_IMAGE),
            decision: notes.read(key::DECISION),
            is_bootstrapped: text(key::BOOTSTRAPPED).is_some(),
            standby: notes.read(key::STANDBY),
            upgrade: notes.read(key::UPGRADE),
            volumes: notes.read(key::VOLUMES),
            switched_by: text(key::SWITCHED_BY),
            pruned: text(key::PRUNED),
            kept: kept.filter_map(|name| notes.read(name)).collect(),
            unreadable_note: notes.unreadable,
            reports,
            unreadable_reports,
        }
    }
}

struct Notes<'a> {
    map: &'a ConfigMap,
    unreadable: Option<String>,
}

impl Notes<'_> {
    fn read<T: DeserializeOwned>(&mut self, key: &str) -> Option<T> {
        let entry = Entry::read(self.map, key);
        if let Entry::Unreadable(why) = &entry {
            self.unreadable = Some(format!("{key} {why}"));
        }
        entry.present()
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
