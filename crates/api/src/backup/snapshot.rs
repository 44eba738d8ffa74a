//! A backup that is a volume snapshot. Its VolumeSnapshot carries all that a restore needs to know.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::TargetKind;
use crate::protocol::Build;
use crate::protocol::record::Epoch;

pub const FORMAT: u32 = 1;

/// The annotation `holdfast.dev/backup`. A snapshot is a backup once it has this, and is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    pub format: u32,
    pub id: String,
    pub kind: TargetKind,
    pub name: String,
    /// The UID of the claim that it was taken of.
    pub claim_uid: String,
    /// It shows a moment before this one.
    pub finished_at: Timestamp,
    pub volume_bytes: u64,
    /// `None` for a plain claim.
    pub database: Option<Contents>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub extent: Extent,
    pub image: Build,
    /// The Repository that the log after it is archived in.
    pub repository: Option<String>,
}

/// What the agent vouches for. Only the snapshot itself tells where its log ends, which is
/// between these two offsets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Extent {
    pub lineage: String,
    pub epoch: Epoch,
    pub log_start: u64,
    pub log_end: u64,
    /// Every commit up to `log_end` was acknowledged by then.
    pub finished_at: Timestamp,
    pub version: String,
    pub data_bytes: u64,
}

impl Note {
    /// Tells the data from that of another database, or claim, of the same name.
    pub fn lineage(&self) -> &str {
        self.database.as_ref().map_or(&self.claim_uid, |contents| &contents.extent.lineage)
    }

    /// `name` is that of its VolumeSnapshot.
    pub fn source(&self, name: &str) -> Option<Box<Source>> {
        let extent = self.database.as_ref()?.extent.clone();
        Some(Box::new(Source { name: name.into(), id: self.id.clone(), extent }))
    }

    pub fn read(text: &str) -> Result<Self, String> {
        let damaged = |error| format!("its annotation is damaged ({error})");
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if value["format"] != FORMAT {
            return Err(format!(
                "it has format {}, and this build reads {FORMAT}",
                value["format"]
            ));
        }
        serde_json::from_value(value).map_err(damaged)
    }
}

/// The snapshot that a restore starts from, in place of a stored backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// Of the VolumeSnapshot.
    pub name: String,
    pub id: String,
    pub extent: Extent,
}

/// Asks an agent to vouch for a snapshot of its volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: String,
    /// The run of the agent that was given the task.
    pub agent: String,
    pub is_cut: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// The volume has every write from before the task, so the snapshot can be cut.
    Prepared,
    Vouched(Extent),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// The VolumeSnapshot, which has the Backup's name.
    pub name: String,
    /// The claim that it is taken of.
    pub claim: String,
    /// Its VolumeSnapshotClass.
    pub class_name: String,
    /// Requested; Cut, once later writes are no part of it; Noted, once only the driver has work left.
    pub stage: Stage,
    /// Since when the driver has been reporting an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<k8s_openapi::apimachinery::pkg::apis::meta::v1::Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    Requested,
    Cut,
    Noted,
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"format":1,"id":"b","kind":"MySQL","name":"shop","claimUid":"u","finishedAt":"2026-03-01T09:30:00Z","volumeBytes":9,
            "database":{"image":{"requested":"a","resolved":"a@b"},"repository":"main","extent":{"lineage":"l","epoch":2,
            "logStart":5,"logEnd":7,"finishedAt":"2026-03-01T09:30:00Z","version":"8.4","dataBytes":3}}}"#;

    #[test]
    fn a_note_of_format_1_stays_readable_and_a_later_one_is_refused() {
        let extent = Note::read(FORMAT_1).unwrap().database.unwrap().extent;
        assert_eq!((extent.epoch, extent.log_start, extent.log_end), (2, 5, 7));
        assert!(Note::read(r#"{"format":2}"#).unwrap_err().contains("format 2"));
        assert!(Note::read("{").unwrap_err().contains("damaged"));
    }

    #[test]
    fn fuzzed_notes_survive_printing() {
        holdfast_fuzz::text(&[FORMAT_1], |text| {
            let note = Note::read(text).ok()?;
            assert_eq!(Note::read(&serde_json::to_string(&note).unwrap()), Ok(note));
            Some(())
        });
    }
}
