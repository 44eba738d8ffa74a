//! The two objects that describe a backup.

use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use holdfast_api::backup::snapshot::Extent;
use holdfast_api::protocol::record::Position;
use holdfast_api::protocol::upgrade::Needs;
use holdfast_plan::recovery::Base;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::codec;

pub const STARTED: &str = "started.json";
pub const CHILD: &str = "child.json";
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
    /// For an incremental backup: the IDs of those that it builds on, the full one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<String>,
    pub data_bytes: u64,
    pub stored_bytes: u64,
    pub(crate) index: Object,
}

/// What was backed up. The repository stores it, and does not interpret it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub kind: String,
    /// The server's major version, or etcd's release.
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
    /// The schedule that took it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// The database took it for its archive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub automatic: bool,
    /// A digest of the content as the running server gave it, for a drill to compare with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// Only a logical backup has this: the size of the data that it stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loaded_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<Needs>,
    /// The pages whose checksums were wrong as they were read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
    /// Whether the pages have checksums, which can be turned on without a trace in the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksums: Option<bool>,
    /// A fingerprint of what the backup holds and the log does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unlogged: Option<String>,
}

/// Written first, so that retention spares what a running backup builds on.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    pub started_at: Timestamp,
    #[serde(default)]
    pub parents: Vec<String>,
}

/// Names the last backup that began to build on this one, since a listing may leave that out.
#[derive(Serialize, Deserialize)]
pub struct Child {
    pub id: String,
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
    pub parts: Vec<Part>,
    /// The pages that hold the hash of each block of each file.
    #[serde(default)]
    pub hashes: Vec<Object>,
    pub folders: Vec<String>,
    pub files: Vec<IndexedFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// In an incremental backup, an object of size 0 is not stored.
    #[serde(flatten)]
    pub object: Object,
    /// In an incremental backup: the length of the stream that the object holds the changes of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub covers: Option<u64>,
}

impl Part {
    pub fn length(&self) -> u64 {
        self.covers.unwrap_or(self.object.size)
    }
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

pub fn part_name(number: usize, incremental: bool, encrypted: bool) -> String {
    match incremental {
        false => format!("part-{number:08}.tar.{}", codec::extension(encrypted)),
        true => format!("changes-{number:08}.{}", codec::extension(encrypted)),
    }
}

pub fn hashes_name(number: usize, encrypted: bool) -> String {
    format!("hashes-{number:08}.{}", codec::extension(encrypted))
}

/// The folder of the backup `id`, which is of the same lineage as the one in `path`.
pub fn sibling(path: &str, id: &str) -> String {
    format!("{}/{id}", path.rsplit_once('/').map_or("", |(backups, _)| backups))
}

impl Manifest {
    /// Stands for a volume snapshot, of which the repository holds nothing.
    pub(crate) fn of_snapshot(extent: &Extent) -> Self {
        let Extent { epoch, log_start, log_end, finished_at, version, .. } = extent.clone();
        Manifest {
            started_at: finished_at,
            finished_at,
            description: Description {
                version,
                epoch,
                log_start,
                log_end,
                ..Description::default()
            },
            recipient: None,
            parents: Vec::new(),
            data_bytes: 0,
            stored_bytes: 0,
            index: Object { size: 0, sha256: String::new() },
        }
    }

    pub fn is_logical(&self) -> bool {
        self.description.loaded_bytes.is_some()
    }

    pub fn base(&self, id: &str) -> Base {
        let Description { epoch, log_end, .. } = self.description;
        let end = Position { epoch, offset: log_end };
        Base {
            id: id.into(),
            end,
            finished_at: self.finished_at,
            stored_bytes: self.stored_bytes,
            parents: self.parents.clone(),
            schedule: self.description.schedule.clone(),
            automatic: self.description.automatic,
            drilled_at: None,
            damage: self.description.damage.clone(),
            unlogged: self.description.unlogged.clone(),
        }
    }
}

impl Index {
    /// Accepts only an index whose files lie inside the target folder and inside the stream.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let index: Index = serde_json::from_slice(json).context("the index is damaged")?;
        let parts = index.parts.iter().flat_map(|part| [part.object.size, part.length()]);
        ensure!(
            parts.chain(index.hashes.iter().map(|page| page.size)).all(|size| size <= LARGEST_PART),
            "the index is damaged: a part is too large"
        );
        let length: u64 = index.parts.iter().map(Part::length).sum();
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
        #![proptest_config(holdfast_fuzz::seeded(256))]

        #[test]
        fn a_file_is_accepted_exactly_when_it_is_inside_the_stream(
            offset in prop_oneof![0..2000u64, any::<u64>()],
            size in prop_oneof![0..2000u64, any::<u64>()],
        ) {
            prop_assert_eq!(parse("f", offset, size).is_ok(), u128::from(offset) + u128::from(size) <= 1024);
        }
    }

    #[test]
    fn fuzzed_indexes_stay_inside_the_folder_and_the_stream() {
        let sample = r#"{"parts": [{"size": 1024, "sha256": ""}, {"size": 0, "covers": 512, "sha256": ""}], "folders": ["a"],
        "files": [{"path": "a/b", "offset": 512, "size": 100}, {"path": "c", "offset": 1024, "size": 512}]}"#;
        holdfast_fuzz::bytes(&[sample], |json| {
            let index = Index::parse(json).ok()?;
            let length: u64 = index.parts.iter().map(Part::length).sum();
            for IndexedFile { path, offset, size } in index.files {
                assert!(offset + size <= length);
                assert!(!path.starts_with('/') && path.split('/').all(|name| name != ".."));
            }
            Some(())
        });
    }
}
