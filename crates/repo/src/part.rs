//! The content of one part: a stretch of the tar stream, or only the blocks of it that have changed.
//!
//! Both directions go through a small buffer, which stays in the processor's cache.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::blocks::{self, BLOCK_BYTES, Hash, Known};
use crate::codec::{self, Key};
use crate::manifest::{Index, Object, Part};

const BUFFER_BYTES: u64 = codec::FRAME_BYTES as u64;

pub enum Piece {
    /// tar's headers and padding.
    Framing(Vec<u8>),
    /// From the start of a block on. `known` is about the same blocks.
    Content { source: Arc<Source>, offset: u64, size: u64, known: Vec<Known> },
}

/// Is shown each stretch of a file as it is stored, with its offset. That starts a block of 8 KiB.
pub type Inspector = Box<dyn Fn(u64, &[u8]) + Send + Sync>;

pub enum Source {
    File(File, Option<Inspector>),
    Memory(Vec<u8>),
}

impl Piece {
    pub fn size(&self) -> u64 {
        match self {
            Piece::Framing(bytes) => bytes.len() as u64,
            Piece::Content { size, .. } => *size,
        }
    }
}

impl Source {
    /// Zeros stand for what lies beyond the end.
    fn read(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        loop {
            let count = match self {
                Source::File(file, _) => file.read_at(buffer, offset)?,
                Source::Memory(bytes) => {
                    bytes.get(offset as usize..).unwrap_or_default().read(buffer)?
                }
            };
            (buffer, offset) = (&mut buffer[count..], offset + count as u64);
            if count == 0 || buffer.is_empty() {
                buffer.fill(0);
                return Ok(());
            }
        }
    }
}

pub struct Packed {
    pub part: Part,
    pub hashes: Vec<Hash>,
    /// Empty if nothing has changed.
    pub stored: Vec<u8>,
}

pub fn pack(pieces: &[Piece], incremental: bool, key: Option<&Key>) -> Result<Packed> {
    let (length, mut hashes) = (pieces.iter().map(Piece::size).sum(), Vec::new());
    let (size, stored) = if incremental {
        let mut changes = Vec::new();
        scan(pieces, &mut hashes, &mut io::sink(), |offset, block| {
            changes
                .extend([offset as u32, block.len() as u32].map(u32::to_be_bytes).as_flattened());
            changes.extend(block);
        })?;
        let stored = if changes.is_empty() { Vec::new() } else { codec::encode(&changes, key)? };
        (changes.len() as u64, stored)
    } else {
        (length, codec::encode_from(length, key, |out| scan(pieces, &mut hashes, out, |_, _| {}))?)
    };
    let object = Object { size, sha256: codec::sha256(&stored) };
    Ok(Packed { part: Part { object, covers: incremental.then_some(length) }, hashes, stored })
}

/// Reads each byte once, so that what is hashed is what is stored even if the server writes meanwhile.
fn scan(
    pieces: &[Piece],
    hashes: &mut Vec<Hash>,
    stream: &mut dyn Write,
    mut changed: impl FnMut(u64, &[u8]),
) -> Result<()> {
    let (mut buffer, mut position) = (vec![0; BUFFER_BYTES as usize], 0);
    for piece in pieces {
        match piece {
            Piece::Framing(bytes) => stream.write_all(bytes)?,
            Piece::Content { source, offset, size, known } => {
                let known = |at: u64| known.get((at / BLOCK_BYTES) as usize).copied();
                let unchanged = |at: u64| known(at).filter(|known| known.is_unchanged);
                let mut done = 0;
                while done < *size {
                    if let Some(Known { full, last: Some(last), .. }) = unchanged(done) {
                        hashes.push(last ^ full);
                        done += BLOCK_BYTES;
                        continue;
                    }
                    let most = (done + BUFFER_BYTES).min(*size);
                    let mut later = (done + BLOCK_BYTES..most).step_by(BLOCK_BYTES as usize);
                    let end = later.find(|at| unchanged(*at).is_some()).unwrap_or(most);
                    let filled = &mut buffer[..(end - done) as usize];
                    source
                        .read(filled, offset + done)
                        .context("cannot read the database's files")?;
                    if let Source::File(_, Some(inspect)) = &**source {
                        inspect(offset + done, filled);
                    }
                    let places = (done..).step_by(BLOCK_BYTES as usize);
                    for (at, block) in places.zip(filled.chunks(BLOCK_BYTES as usize)) {
                        let (hash, known) = (blocks::hash(block), known(at).unwrap_or_default());
                        if known.last != Some(hash) {
                            changed(position + at, block);
                        }
                        hashes.push(hash ^ known.full);
                    }
                    stream.write_all(filled)?;
                    done = end;
                }
            }
        }
        position += piece.size();
    }
    Ok(())
}

/// Where a restore writes. Earlier backups of a chain may hold more than the last one wants.
#[derive(Default)]
pub struct Target {
    pub folder: PathBuf,
    /// The size of each wanted file, by its path.
    pub sizes: HashMap<String, u64>,
}

/// Writes a part, which lies at `start` in the stream of `index`, to the files that it belongs to.
pub fn unpack(
    content: &mut dyn Read,
    part: &Part,
    start: u64,
    index: &Index,
    target: &Target,
) -> Result<()> {
    let mut unpacker = Unpacker { content, index, target, buffer: vec![0; BUFFER_BYTES as usize] };
    let Some(covers) = part.covers else {
        return unpacker.stretch(start, start + part.object.size);
    };
    let mut left = part.object.size;
    while left > 0 {
        let mut header = [[0; 4]; 2];
        unpacker.content.read_exact(header.as_flattened_mut())?;
        let [offset, size] = header.map(|number| u64::from(u32::from_be_bytes(number)));
        ensure!(offset + size <= covers && 8 + size <= left, "a block lies outside of it");
        unpacker.stretch(start + offset, start + offset + size)?;
        left -= 8 + size;
    }
    Ok(())
}

struct Unpacker<'a> {
    content: &'a mut dyn Read,
    index: &'a Index,
    target: &'a Target,
    buffer: Vec<u8>,
}

impl Unpacker<'_> {
    /// Takes the content for the stream from `position` up to `end`.
    fn stretch(&mut self, mut position: u64, end: u64) -> Result<()> {
        let (files, target) = (&self.index.files, self.target);
        let first = files.partition_point(|file| file.offset + file.size <= position);
        for file in files[first..].iter().take_while(|file| file.offset < end) {
            let wanted = target.sizes.get(&file.path).map_or(0, |size| file.size.min(*size));
            let (from, to) = (file.offset.max(position), (file.offset + wanted).min(end));
            if from < to {
                self.pass(from - position, |_, _| Ok(()))?;
                let failure = || format!("cannot write {:?}", file.path);
                let opened = OpenOptions::new().write(true).open(target.folder.join(&file.path));
                let (opened, offset) = (opened.with_context(failure)?, from - file.offset);
                self.pass(to - from, |bytes, done| {
                    opened.write_all_at(bytes, offset + done).with_context(failure)
                })?;
                if to - from > BUFFER_BYTES {
                    // This starts the writing to disk, so that little is left for the sync at the end.
                    let advice = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
                    let _ = posix_fadvise(&opened, offset as i64, (to - from) as i64, advice);
                }
                position = to;
            }
        }
        self.pass(end - position, |_, _| Ok(()))
    }

    /// Hands the next `size` bytes to `take`, each time with how many came before.
    fn pass(&mut self, size: u64, take: impl Fn(&[u8], u64) -> Result<()>) -> Result<()> {
        for done in (0..size).step_by(self.buffer.len()) {
            let filled = &mut self.buffer[..BUFFER_BYTES.min(size - done) as usize];
            self.content.read_exact(filled)?;
            take(filled, done)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_changes_never_make_a_file_longer() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("f")).unwrap();
        let index = br#"{"parts": [{"size": 64, "sha256": ""}], "folders": [], "files": [{"path": "f", "offset": 8, "size": 40}]}"#;
        let index = Index::parse(index).unwrap();
        holdfast_fuzz::bytes(
            &[b"\0\0\0\x08\0\0\0\x03abc\0\0\0\x24\0\0\0\x06defghi"],
            move |mut changes| {
                let object = Object { size: changes.len() as u64, sha256: String::new() };
                let target =
                    Target { folder: folder.path().into(), sizes: [("f".into(), 30)].into() };
                let outcome =
                    unpack(&mut changes, &Part { object, covers: Some(64) }, 0, &index, &target);
                assert!(file.metadata().unwrap().len() <= 30);
                outcome.ok()
            },
        );
    }
}
