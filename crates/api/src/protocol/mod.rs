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

/// The JSON under one key of a ConfigMap, if it is there and well formed.
pub fn decode<T: DeserializeOwned>(map: &ConfigMap, key: &str) -> Option<T> {
    serde_json::from_str(map.data.as_ref()?.get(key)?).ok()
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
