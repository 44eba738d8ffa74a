//! What an agent keeps on its volume, beside the database's files.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use holdfast_api::names::path::STATE_FILE;
use holdfast_api::protocol::record::{Epoch, Record};
use holdfast_plan::founding::Volume;
use holdfast_plan::raft::Seat;
use holdfast_plan::upgrade::Phase;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::environment::Storage;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeState {
    format: u32,
    /// The claim that this was written on. On any other, the volume is a copy.
    pub claim_uid: String,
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
    pub async fn open(
        storage: &dyn Storage,
        claim_uid: &str,
        snapshot: Option<&str>,
        random: u64,
    ) -> Result<Self> {
        let blank = VolumeState {
            format: FORMAT,
            claim_uid: String::new(),
            nonce: 0,
            content: if storage.has_data().await { Volume::Foreign } else { Volume::Empty },
            led: 0,
            seat: None,
            record: None,
            upgrade: None,
            snapshot: None,
            made_from: None,
            proven_parameters: None,
            damage: None,
        };
        let stored = storage.read_state().await?;
        let mut state = match stored.map(|json| serde_json::from_slice::<Value>(&json)) {
            Some(Ok(json)) => serde_json::from_value(json)
                .with_context(|| format!("cannot decode the volume's {STATE_FILE}"))?,
            Some(Err(error)) => {
                let damage = format!(
                    "the volume's {STATE_FILE} is damaged ({error}), so the volume counts as lost"
                );
                return Ok(VolumeState { content: Volume::Foreign, damage: Some(damage), ..blank });
            }
            None => blank.clone(),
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
            state.become_another_member(random);
            state.save(storage).await?;
        }
        Ok(state)
    }

    pub fn become_another_member(&mut self, random: u64) {
        self.nonce = random >> 11;
        (self.led, self.seat) = (0, None);
    }

    pub async fn save(&self, storage: &dyn Storage) -> Result<()> {
        storage.write_state(serde_json::to_vec_pretty(self)?).await
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::mount::Mount;

    fn mount() -> (TempDir, Mount) {
        let folder = TempDir::new().unwrap();
        let mount = Mount { root: folder.path().into(), data: folder.path().join("data") };
        (folder, mount)
    }

    async fn open(mount: &Mount, claim: &str, snapshot: Option<&str>) -> VolumeState {
        VolumeState::open(mount, claim, snapshot, rand::random()).await.unwrap()
    }

    #[tokio::test]
    async fn a_copy_of_a_volume_is_another_member_with_the_same_data() {
        let (_folder, mount) = mount();
        let original =
            VolumeState { content: Volume::Whole, led: 3, ..open(&mount, "a", None).await };
        original.save(&mount).await.unwrap();
        assert_eq!(open(&mount, "a", None).await, original);

        let copy = open(&mount, "b", None).await;
        assert_ne!(copy.nonce, original.nonce);
        assert_eq!((copy.content, copy.led), (Volume::Whole, 0));
    }

    #[tokio::test]
    async fn a_volume_from_a_snapshot_forgets_its_source_once() {
        let (_folder, mount) = mount();
        let source = VolumeState { content: Volume::Whole, ..open(&mount, "a", None).await };
        source.save(&mount).await.unwrap();
        std::fs::create_dir(&mount.data).unwrap();
        let restored = open(&mount, "b", Some("id")).await;
        assert_eq!((restored.content, restored.snapshot.as_deref()), (Volume::Empty, Some("id")));
        let filled = VolumeState { content: Volume::Whole, snapshot: None, ..restored };
        filled.save(&mount).await.unwrap();
        for claim in ["b", "c"] {
            let again = open(&mount, claim, Some("id")).await;
            assert_eq!((again.content, again.snapshot), (Volume::Whole, None));
        }
    }

    #[tokio::test]
    async fn a_damaged_state_is_reported_and_left_as_it_is() {
        let (_folder, mount) = mount();
        std::fs::write(mount.root.join(STATE_FILE), "{\0").unwrap();
        let state = open(&mount, "a", None).await;
        assert!(state.content == Volume::Foreign && state.damage.unwrap().contains("is damaged"));
        assert_eq!(mount.read_state().await.unwrap().unwrap(), b"{\0");
    }

    #[tokio::test]
    async fn data_that_holdfast_did_not_write_is_foreign() {
        let (_folder, mount) = mount();
        std::fs::create_dir(&mount.data).unwrap();
        assert_eq!(open(&mount, "a", None).await.content, Volume::Foreign);
    }
}
