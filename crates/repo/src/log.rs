//! The archived log: chunks whose names say all that planning a restore needs.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_plan::recovery::{Chunk, History, Tier};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::bundle::{self, Bundled};
use crate::{Folder, Key, Repository, codec};

pub const LARGEST_CHUNK: u64 = 64 << 20;
pub(crate) const EPOCH_NOTE: &str = "epoch.json";

/// Stored before any of an epoch's chunks.
#[derive(Serialize, Deserialize)]
pub(crate) struct EpochNote {
    pub forks: Vec<Position>,
}

/// A chunk that is ready to be stored.
pub struct Encoded {
    chunk: Chunk,
    stored: Vec<u8>,
}

impl Encoded {
    pub fn size(&self) -> usize {
        self.stored.len()
    }
}

impl Folder {
    pub(crate) fn log(&self) -> String {
        format!("{self}/log")
    }

    pub(crate) fn epoch_note(&self, epoch: Epoch) -> String {
        format!("{}/{epoch:016x}/{EPOCH_NOTE}", self.log())
    }

    pub(crate) fn chunk(&self, chunk: &Chunk) -> String {
        format!("{}/{:016x}/{}", self.log(), chunk.epoch, chunk_name(chunk))
    }
}

fn chunk_name(chunk: &Chunk) -> String {
    let (Chunk { digest, key, .. }, extent) = (chunk, extent_name(chunk));
    let (tier, extension) = (tier_name(chunk.tier), codec::extension(key.is_some()));
    let key = key.map_or(String::new(), |tag| format!("-{tag:08x}"));
    format!("{extent}-{digest:016x}{key}{tier}.{extension}")
}

pub(crate) fn extent_name(Chunk { start, end, time, .. }: &Chunk) -> String {
    format!("{start:016x}-{end:016x}-{}", time.as_millisecond())
}

fn tier_name(tier: Tier) -> &'static str {
    match tier {
        Tier::Single => "",
        Tier::Interim => ".interim.tar",
        Tier::Final => ".tar",
    }
}

/// The `start`, the `end` and the `time` with which a name begins.
pub(crate) fn parse_extent(name: &str) -> Option<Chunk> {
    let mut fields = name.split('-');
    let mut number = |radix| u64::from_str_radix(fields.next()?, radix).ok();
    let (start, end) = (number(16)?, number(16)?);
    let time = Timestamp::from_millisecond(number(10)?.try_into().ok()?).ok()?;
    (start <= end).then_some(Chunk { start, end, time, ..Chunk::default() })
}

pub(crate) fn parse_chunk_name(epoch: Epoch, name: &str) -> Option<Chunk> {
    let mut fields = name.split(['-', '.']).skip(3);
    let digest = u64::from_str_radix(fields.next()?, 16).ok()?;
    let key = u32::from_str_radix(fields.next()?, 16).ok();
    let extent = parse_extent(name)?;
    let tiers = [Tier::Single, Tier::Interim, Tier::Final].into_iter();
    let mut chunks = tiers.map(|tier| Chunk { epoch, digest, key, tier, ..extent });
    chunks.find(|chunk| chunk_name(chunk) == name)
}

fn digest(stored: &[u8]) -> u64 {
    Sha256::digest(stored).first_chunk().copied().map_or(0, u64::from_be_bytes)
}

impl Repository {
    /// Stores where an epoch forked, unless that is there and whole.
    pub async fn begin_epoch(&self, folder: &Folder, history: &History) -> Result<()> {
        let name = folder.epoch_note(history.epoch);
        match self.document::<EpochNote>(&name).await? {
            Some(Ok(stored)) => {
                ensure!(
                    stored.forks == history.forks,
                    "{name} tells of another history than this server's"
                );
                Ok(())
            }
            _ => self.put_document(&name, &EpochNote { forks: history.forks.clone() }).await,
        }
    }

    /// Stores the log from `start` up to `end`. [`Chunk::time`] says what `time` promises.
    pub async fn put_chunk(
        &self,
        folder: &Folder,
        start: Position,
        end: u64,
        time: Timestamp,
        content: Vec<u8>,
    ) -> Result<Chunk> {
        self.upload_chunk(folder, self.encode_chunk(start, end, time, content).await?).await
    }

    /// The first half of that.
    pub async fn encode_chunk(
        &self,
        start: Position,
        end: u64,
        time: Timestamp,
        content: Vec<u8>,
    ) -> Result<Encoded> {
        ensure!(content.len() as u64 <= LARGEST_CHUNK, "too much log for one chunk");
        let time = Timestamp::from_millisecond(time.as_millisecond())?;
        let extent =
            Chunk { epoch: start.epoch, start: start.offset, end, time, ..Chunk::default() };
        self.encode_as(extent, content).await
    }

    /// Fills in the `digest` and the `key`.
    pub(crate) async fn encode_as(&self, extent: Chunk, content: Vec<u8>) -> Result<Encoded> {
        let (key, tag) = (self.key.clone(), self.key_tag());
        let encode = move || {
            let mut stored = codec::encode(&content, key.as_ref())?;
            stored.shrink_to_fit();
            Ok(Encoded { chunk: Chunk { digest: digest(&stored), key: tag, ..extent }, stored })
        };
        spawn_blocking(encode).await?
    }

    pub async fn upload_chunk(&self, folder: &Folder, encoded: Encoded) -> Result<Chunk> {
        let Encoded { chunk, stored } = encoded;
        let upload = self.store.put(&folder.chunk(&chunk), stored.into()).await;
        upload.context("cannot store the log").map(|()| chunk)
    }

    /// That of the key which new chunks are encrypted to.
    pub(crate) fn key_tag(&self) -> Option<u32> {
        self.key().and_then(Key::name).map(|name| codec::tag(name))
    }

    /// Stores part of the entry at `start`. See [`Chunk::attachment`].
    pub async fn put_attachment(
        &self,
        folder: &Folder,
        start: Position,
        number: u32,
        content: Vec<u8>,
    ) -> Result<()> {
        let time = Timestamp::from_millisecond(number.into())?;
        let chunk = self.put_chunk(folder, start, start.offset, time, content).await?;
        ensure!(chunk.attachment().is_some(), "one entry of the log is too large to archive");
        Ok(())
    }

    /// Whether this repository's key decrypts a chunk, if it needs one.
    pub fn opens(&self, chunk: &Chunk) -> bool {
        !chunk.has_content()
            || chunk.key.is_none_or(|tag| self.key().is_some_and(|key| key.opens(tag)))
    }

    pub async fn delete_chunks(&self, folder: &Folder, chunks: &[Chunk]) -> Result<()> {
        self.delete_all(chunks.iter().map(|chunk| folder.chunk(chunk)).collect()).await
    }

    /// The single chunks that a stored one consists of.
    pub(crate) async fn members(&self, folder: &Folder, chunk: Chunk) -> Result<Vec<Bundled>> {
        let intact = move |stored: &[u8]| digest(stored) == chunk.digest;
        let unpack = move |content: &mut dyn Read| match chunk.tier {
            Tier::Single => Ok(vec![(chunk, codec::read_all(content, LARGEST_CHUNK)?)]),
            _ => bundle::unpack(&chunk, content),
        };
        self.fetch(folder.chunk(&chunk), LARGEST_CHUNK, chunk.key.is_some(), intact, unpack).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_holdfast_writes_is_a_chunk() {
        let name =
            "0000000001000000-0000000001000060-1772357400250-00000000000000ab-000000cd.zst.age";
        let chunk = parse_chunk_name(2, name).unwrap();
        assert_eq!((chunk.start, chunk.end, chunk.key), (1 << 24, (1 << 24) + 0x60, Some(0xcd)));
        assert_eq!(chunk.time.to_string(), "2026-03-01T09:30:00.25Z");
        for (ending, tier) in [(".interim.tar.zst", Tier::Interim), (".tar.zst", Tier::Final)] {
            let merged = parse_chunk_name(2, &name.replace(".zst", ending));
            assert_eq!(merged, Some(Chunk { tier, ..chunk }));
        }
        for other in
            [&name[1..], &format!("{name}.bak"), &name.replace("01000060", "00000060"), "", "---."]
        {
            assert_eq!(parse_chunk_name(2, other), None, "{other}");
        }
    }

    #[test]
    fn fuzzed_names_are_only_those_of_their_chunks() {
        let name = "0000000001000000-0000000001000060-1772357400250-00000000000000ab";
        holdfast_fuzz::text(
            &[format!("{name}.zst"), format!("{name}-000000cd.tar.zst.age")],
            |name| {
                let chunk = parse_chunk_name(2, name)?;
                assert!(chunk.start <= chunk.end && chunk_name(&chunk) == name);
                Some(())
            },
        );
    }
}
