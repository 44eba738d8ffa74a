//! What the operator and a database's agents tell each other, through two ConfigMaps.

mod config;
pub mod hazard;
mod image;
pub mod record;
mod record_map;
mod report;
pub mod upgrade;
pub mod volumes;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use config::{ArchiveTask, BackupTask, Bootstrap, Config, Decision};
pub use image::{Build, RefusedImage};
pub use record_map::{LostSlot, Moves, RecordMap, SlotHistory};
pub use report::{
    Activity, ArchiveReport, BackupOutcome, Disk, Pressure, Report, Restart, Slot, Unproven,
};

/// The version of [`Config`], [`Report`] and the agents' heartbeats. Pods keep their agent when the
/// operator is upgraded, so a field may only be added, with a default, and none may change its meaning.
pub const PROTOCOL: u32 = 1;

/// What a ConfigMap has under one key.
#[derive(Debug, PartialEq)]
pub enum Entry<T> {
    Absent,
    /// With why, as the end of a sentence.
    Unreadable(String),
    Present(T),
}

impl<T: DeserializeOwned> Entry<T> {
    fn read(map: &ConfigMap, key: &str) -> Self {
        match map
            .data
            .as_ref()
            .and_then(|data| data.get(key))
            .map(|text| serde_json::from_str(text))
        {
            None => Entry::Absent,
            Some(Ok(value)) => Entry::Present(value),
            Some(Err(error)) => Entry::Unreadable(format!("is damaged ({error})")),
        }
    }

    /// For a message that says which version of the protocol it is in.
    fn read_message(map: &ConfigMap, key: &str, version: fn(&T) -> u32) -> Self {
        #[derive(Deserialize)]
        struct Header {
            protocol: u32,
        }
        let entry = Self::read(map, key);
        let version = match &entry {
            Entry::Present(message) => Some(version(message)),
            _ => Entry::<Header>::read(map, key).present().map(|header| header.protocol),
        };
        match version.filter(|version| *version > PROTOCOL) {
            Some(version) => Entry::Unreadable(format!(
                "is in protocol {version}, and this build speaks {PROTOCOL}"
            )),
            None => entry,
        }
    }

    pub fn present(self) -> Option<T> {
        match self {
            Entry::Present(value) => Some(value),
            Entry::Absent | Entry::Unreadable(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::record::Member;
    use super::record_map::read_record;
    use super::*;

    const FORMAT_1: &str = r#"{"format":1,"generation":7,"lineage":"l","origin":{"type":"Initialized"},"epoch":2,
                "primary":{"ordinal":2,"nonce":20},"established":2,
                "quorums":[{"voters":[{"ordinal":1,"nonce":10}],"acks":1}],
                "claim":{"epoch":3,"cause":"Silent"},"succession":{"from":1,"cause":"Requested"}}"#;

    fn record_map(record: &str) -> RecordMap {
        let data = [
            ("record", record),
            ("report-2", r#"{"activity":"FromTheFuture"}"#),
            ("report-3", "{"),
        ];
        RecordMap::read(&ConfigMap {
            data: Some(data.map(|(k, v)| (k.into(), v.into())).into()),
            ..Default::default()
        })
    }

    #[test]
    fn a_record_of_format_1_stays_readable() {
        let record_map = record_map(FORMAT_1);
        let record = record_map.record.unwrap();
        assert!(record.is_voter(Member { ordinal: 1, nonce: 10 }));
        assert_eq!(record.election.unwrap().epoch, 3);
        assert_eq!(record_map.reports.keys().collect::<Vec<_>>(), [&2]);
    }

    #[test]
    fn a_message_that_cannot_be_read_is_not_taken_for_none() {
        let data = [
            ("report-1", r#"{"protocol":2}"#),
            ("report-2", r#"{"protocol":2,"epoch":"reshaped"}"#),
            ("report-3", "{"),
            ("volumes", "[]"),
            ("config", r#"{"protocol":2}"#),
        ];
        let map = ConfigMap {
            data: Some(data.map(|(key, text)| (key.into(), text.into())).into()),
            ..Default::default()
        };
        let RecordMap { reports, unreadable_reports, unreadable_note, .. } = RecordMap::read(&map);
        let newer = "is in protocol 2, and this build speaks 1";
        assert!(reports.is_empty() && unreadable_reports[&3].starts_with("is damaged"));
        assert_eq!([&unreadable_reports[&1], &unreadable_reports[&2]], [newer; 2]);
        assert!(unreadable_note.unwrap().starts_with("volumes is damaged"));
        assert_eq!(Config::read(&map), Entry::Unreadable(newer.into()));
        assert_eq!(Config::read(&ConfigMap::default()), Entry::Absent);
    }

    #[test]
    fn protocol_1_stays_readable_with_fields_that_are_missing_or_unknown() {
        let config = r#"{"protocol":1,"revision":"r","kind":"Postgres","instances":[1],"peers":[1],"mode":"Strict",
            "failoverAfterMillis":2000,"volumeBytes":1,"parameters":{},"accounts":"a","backups":[],"later":{}}"#;
        assert_eq!(serde_json::from_str::<Config>(config).unwrap().revision, "r");
        let report = r#"{"protocol":1,"podUid":"u","activity":"Serving","later":[],
            "disk":{"capacity":2,"needed":1,"pressure":"Later"}}"#;
        let Report { activity, disk, .. } = serde_json::from_str(report).unwrap();
        assert_eq!((activity, disk.unwrap().pressure), (Activity::Serving, Some(Pressure::Data)));
    }

    #[test]
    fn a_newer_or_damaged_record_is_not_taken_for_none() {
        assert!(record_map(r#"{"format":2}"#).unreadable.unwrap().contains("format 2"));
        assert!(record_map("nonsense").unreadable.unwrap().contains("not JSON"));
    }

    #[test]
    fn fuzzed_records_are_usable_or_else_said_to_be_unreadable() {
        holdfast_fuzz::text(&[FORMAT_1], |text| {
            let RecordMap { record, unreadable, .. } = record_map(text);
            assert_ne!(record.is_some(), unreadable.is_some());
            let record = record?;
            assert!(record.quorum().voters.iter().all(|voter| record.is_voter(*voter)));
            assert_eq!(read_record(&serde_json::to_string(&record).unwrap()), Ok(record));
            Some(())
        });
    }
}
