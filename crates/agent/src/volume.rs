//! What an agent keeps on its volume, beside the database's files.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use holdfast_api::record::{Epoch, Record};
use holdfast_engine::files;
use holdfast_plan::founding::Volume;
use holdfast_plan::raft::Seat;
use holdfast_plan::upgrade::Phase;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const FORMAT: u32 = 1;
/// A file that is given up when the volume is full, since no step is taken before the state is saved.
const RESERVE: (&str, usize) = ("holdfast.reserve", 256 << 10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeState {
    format: u32,
    /// The claim that this was written on. On any other, the volume is a copy.
    claim_uid: String,
    pub nonce: u64,
    pub content: Volume,
    /// The last epoch that this volume began as the primary.
    pub led: Epoch,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seat: Option<Seat>,
    pub record: Option<Record>,
    /// How far a major upgrade of the data is, until it is finished or undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Phase>,
    /// On an empty one: the backup whose snapshot lies untouched in the data folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// The same, for good. Its claim says so for good too, also when that is made again for this volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made_from: Option<String>,
    /// The last parameters that the server ran with.
    pub proven_parameters: Option<BTreeMap<String, String>>,
    /// Why the stored state cannot be read. Nothing then touches the volume.
    #[serde(skip)]
    pub damage: Option<String>,
}

impl VolumeState {
    /// Reads the state, and gives a new or a copied volume its identity.
    pub fn open(
        volume: &Path,
        data: &Path,
        claim_uid: &str,
        snapshot: Option<&str>,
    ) -> Result<Self> {
        let path = file(volume);
        let blank = VolumeState {
            format: FORMAT,
            claim_uid: String::new(),
            nonce: 0,
            content: if data.exists() { Volume::Foreign } else { Volume::Empty },
            led: 0,
            seat: None,
            record: None,
            upgrade: None,
            snapshot: None,
            made_from: None,
            proven_parameters: None,
            damage: None,
        };
        let mut state = match std::fs::read(&path)
            .map(|json| serde_json::from_slice::<Value>(&json))
        {
            Ok(Ok(json)) => serde_json::from_value(json)
                .with_context(|| format!("cannot decode {}", path.display()))?,
            Ok(Err(error)) => {
                let damage = format!(
                    "{} is damaged ({error}), so the volume counts as lost",
                    path.display()
                );
                return Ok(VolumeState { content: Volume::Foreign, damage: Some(damage), ..blank });
            }
            Err(error) if error.kind() == ErrorKind::NotFound => blank.clone(),
            Err(error) => {
                return Err(error).with_context(|| format!("cannot read {}", path.display()));
            }
        };
        ensure!(
            state.format == FORMAT,
            "the volume was written by a newer Holdfast: upgrade the operator"
        );
        if state.claim_uid != claim_uid {
            // It is to be restored, and has no part in the database that it was taken of.
            if snapshot.is_some() && snapshot != state.made_from.as_deref() {
                let id = snapshot.map(str::to_owned);
                state = VolumeState {
                    content: Volume::Empty,
                    snapshot: id.clone(),
                    made_from: id,
                    ..blank
                };
            }
            state.claim_uid = claim_uid.into();
            state.become_another_member();
            state.save(volume)?;
        }
        Ok(state)
    }

    pub fn become_another_member(&mut self) {
        self.nonce = rand::random::<u64>() >> 11;
        (self.led, self.seat) = (0, None);
    }

    pub fn save(&self, volume: &Path) -> Result<()> {
        let (json, reserve) = (serde_json::to_vec_pretty(self)?, volume.join(RESERVE.0));
        if files::replace_durably(&file(volume), &json).is_err() {
            files::remove(&reserve)?;
            return files::replace_durably(&file(volume), json);
        }
        if !reserve.exists() && files::room(volume)?.free > 16 * RESERVE.1 as u64 {
            std::fs::write(reserve, vec![0; RESERVE.1])?;
        }
        Ok(())
    }
}

fn file(volume: &Path) -> PathBuf {
    volume.join("holdfast.json")
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn open(volume: &TempDir, claim: &str) -> VolumeState {
        VolumeState::open(volume.path(), &volume.path().join("data"), claim, None).unwrap()
    }

    #[test]
    fn a_copy_of_a_volume_is_another_member_with_the_same_data() {
        let volume = TempDir::new().unwrap();
        let original = VolumeState { content: Volume::Whole, led: 3, ..open(&volume, "a") };
        original.save(volume.path()).unwrap();
        assert_eq!(open(&volume, "a"), original);

        let copy = open(&volume, "b");
        assert_ne!(copy.nonce, original.nonce);
        assert_eq!((copy.content, copy.led), (Volume::Whole, 0));
    }

    #[test]
    fn a_volume_from_a_snapshot_forgets_its_source_once() {
        let volume = TempDir::new().unwrap();
        let restored = || VolumeState::open(volume.path(), volume.path(), "b", Some("id")).unwrap();
        VolumeState { content: Volume::Whole, ..open(&volume, "a") }.save(volume.path()).unwrap();
        assert_eq!((restored().content, restored().snapshot), (Volume::Empty, Some("id".into())));
        VolumeState { content: Volume::Whole, snapshot: None, ..restored() }
            .save(volume.path())
            .unwrap();
        assert_eq!((restored().content, restored().snapshot), (Volume::Whole, None));
        let rebound = VolumeState::open(volume.path(), volume.path(), "c", Some("id")).unwrap();
        assert_eq!((rebound.content, rebound.snapshot), (Volume::Whole, None));
    }

    #[test]
    fn a_damaged_state_is_reported_and_left_as_it_is() {
        let volume = TempDir::new().unwrap();
        std::fs::write(file(volume.path()), "{\0").unwrap();
        let state = open(&volume, "a");
        assert!(state.content == Volume::Foreign && state.damage.unwrap().contains("is damaged"));
        assert_eq!(std::fs::read(file(volume.path())).unwrap(), b"{\0");
    }

    #[test]
    fn data_that_holdfast_did_not_write_is_foreign() {
        let volume = TempDir::new().unwrap();
        std::fs::create_dir(volume.path().join("data")).unwrap();
        assert_eq!(open(&volume, "a").content, Volume::Foreign);
    }
}
