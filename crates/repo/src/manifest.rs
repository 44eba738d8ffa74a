//! The two objects that describe a backup.

use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use holdfast_api::record::Position;
use holdfast_plan::recovery::Base;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::codec;

pub const STARTED: &str = "started.json";
pub const MANIFEST: &str = "manifest.json";
pub const LARGEST_INDEX: u64 = 512 << 20;
pub const LARGEST_PART: u64 = 64 << 20;

/// Written last: a backup exists once its manifest does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
    #[serde(flatten)]
    pub description: Description,
    /// The public key that the other objects are encrypted to, if they are.
    pub recipient: Option<String>,
    pub data_bytes: u64,
    pub stored_bytes: u64,
    pub(crate) index: Object,
}

/// What was backed up. The repository stores it, and does not interpret it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub kind: String,
    /// The server's major version.
    pub version: String,
    /// The build that ran, and the image as the spec named it.
    pub image: String,
    pub requested_image: String,
    /// The size of the volume that it was on.
    pub volume_bytes: u64,
    /// The stretch of the log that the backup carries, in the epoch that wrote it.
    pub epoch: u64,
    pub log_start: u64,
    pub log_end: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// Before compression.
    pub size: u64,
    /// Of the object as stored.
    pub sha256: String,
}

/// The parts of the tar stream, and where each file is in it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Index {
    pub parts: Vec<Object>,
    pub folders: Vec<String>,
    pub files: Vec<IndexedFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct IndexedFile {
    pub path: String,
    /// Where its content starts in the stream.
    pub offset: u64,
    pub size: u64,
}

pub fn index_name(encrypted: bool) -> String {
    format!("index.json.{}", codec::extension(encrypted))
}

pub fn part_name(number: usize, encrypted: bool) -> String {
    format!("part-{number:08}.tar.{}", codec::extension(encrypted))
}

impl Manifest {
    pub fn base(&self, id: &str) -> Base {
        let Description { epoch, log_end, .. } = self.description;
        let end = Position { epoch, offset: log_end };
        Base { id: id.into(), end, finished_at: self.finished_at, stored_bytes: self.stored_bytes }
    }
}

impl Index {
    /// Accepts only an index whose files lie inside the target folder and inside the stream.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let index: Index = serde_json::from_slice(json).context("the index is damaged")?;
        ensure!(
            index.parts.iter().all(|part| part.size <= LARGEST_PART),
            "the index is damaged: a part is too large"
        );
        let length: u64 = index.parts.iter().map(|part| part.size).sum();
        let mut previous_end = 0;
        for file in &index.files {
            let end = file
                .offset
                .checked_add(file.size)
                .filter(|end| file.offset >= previous_end && *end <= length);
            previous_end = end.with_context(|| {
                format!("the index is damaged: {:?} is outside the stream", file.path)
            })?;
        }
        index
            .folders
            .iter()
            .chain(index.files.iter().map(|file| &file.path))
            .try_for_each(|path| check_path(path))?;
        Ok(index)
    }
}

pub fn check_path(path: &str) -> Result<()> {
    let plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(plain && !path.is_empty(), "the path {path:?} leaves the backup's folder");
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn parse(path: &str, offset: u64, size: u64) -> Result<Index> {
        let files = [json!({"path": path, "offset": offset, "size": size})];
        let index = json!({"parts": [{"size": 1024, "sha256": ""}], "folders": [], "files": files});
        Index::parse(index.to_string().as_bytes())
    }

    #[test]
    fn a_path_that_leaves_the_folder_is_refused() {
        assert!(parse("base/1", 512, 512).is_ok());
        for path in ["../x", "/etc/x", "a/../../x", "", "."] {
            assert!(parse(path, 512, 1).unwrap_err().to_string().contains("leaves"), "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_file_is_accepted_exactly_when_it_is_inside_the_stream(
            offset in prop_oneof![0..2000u64, any::<u64>()],
            size in prop_oneof![0..2000u64, any::<u64>()],
        ) {
            prop_assert_eq!(parse("f", offset, size).is_ok(), u128::from(offset) + u128::from(size) <= 1024);
        }
    }
}
