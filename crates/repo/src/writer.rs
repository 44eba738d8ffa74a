//! Writing a backup: one tar stream, cut into parts that are read, encoded and stored in parallel.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tokio::task::JoinHandle;

use crate::manifest::{self, Description, Index, IndexedFile, Manifest, Object};
use crate::{Meter, Repository, codec};

const PART_BYTES: u64 = 8 << 20;
/// Bounds the files that are open at once.
const PIECES_PER_PART: usize = 400;
const BLOCK: u64 = 512;

enum Piece {
    Bytes(Vec<u8>),
    Range { file: Arc<File>, offset: u64, size: u64 },
}

pub struct BackupWriter {
    repository: Repository,
    path: String,
    /// Counts what is stored. Whoever adds the files says how much to expect.
    pub meter: Meter,
    started_at: Timestamp,
    index: Index,
    /// The part that is being filled.
    pieces: Vec<Piece>,
    part_size: u64,
    stream_size: u64,
    stored_bytes: u64,
    /// Each yields a part and its stored size, in the stream's order.
    uploads: VecDeque<JoinHandle<Result<(Object, u64)>>>,
}

impl Repository {
    /// Announces a backup in the folder `path`, which must be new.
    pub async fn begin_backup(&self, path: &str) -> Result<BackupWriter> {
        let started_at = Timestamp::now();
        let announcement = serde_json::json!({"startedAt": started_at});
        self.put_document(&format!("{path}/{}", manifest::STARTED), &announcement).await?;
        Ok(BackupWriter {
            repository: self.clone(),
            path: path.into(),
            meter: Meter::default(),
            started_at,
            index: Index::default(),
            pieces: Vec::new(),
            part_size: 0,
            stream_size: 0,
            stored_bytes: 0,
            uploads: VecDeque::new(),
        })
    }
}

impl BackupWriter {
    pub async fn add_folder(&mut self, path: &str) -> Result<()> {
        self.add_header(path, tar::EntryType::Directory, 0).await?;
        self.index.folders.push(path.into());
        Ok(())
    }

    pub async fn add_bytes(&mut self, path: &str, content: Vec<u8>) -> Result<()> {
        self.begin_file(path, content.len() as u64).await?;
        self.push(Piece::Bytes(content)).await?;
        self.pad().await
    }

    /// Adds a file at the size that it has now. It is read later, by [`Self::flush`] at the latest;
    /// if it has shrunk by then, zeros stand for the rest.
    pub async fn add_file(&mut self, path: &str, file: File) -> Result<()> {
        let total = file.metadata()?.len();
        self.begin_file(path, total).await?;
        let file = Arc::new(file);
        let mut offset = 0;
        while offset < total {
            let size = (total - offset).min(PART_BYTES - self.part_size);
            self.push(Piece::Range { file: file.clone(), offset, size }).await?;
            offset += size;
        }
        self.pad().await
    }

    /// Returns once all that was added has been read and stored.
    pub async fn flush(&mut self) -> Result<()> {
        self.cut_part().await?;
        self.await_uploads(0).await
    }

    /// Stores the manifest, which makes the backup exist.
    pub async fn finish(mut self, description: Description) -> Result<Manifest> {
        self.push(Piece::Bytes(vec![0; 2 * BLOCK as usize])).await?;
        self.flush().await?;

        let encrypted = self.repository.key.is_some();
        let json = serde_json::to_vec(&self.index)?;
        ensure!(
            json.len() as u64 <= manifest::LARGEST_INDEX,
            "the backup has too many files to be restored"
        );
        let name = format!("{}/{}", self.path, manifest::index_name(encrypted));
        let (index, index_bytes) =
            store(self.repository.clone(), name, vec![Piece::Bytes(json)]).await?;
        let manifest = Manifest {
            started_at: self.started_at,
            finished_at: Timestamp::now(),
            description,
            recipient: self.repository.key.as_ref().and_then(|key| key.name().cloned()),
            data_bytes: self.index.files.iter().map(|file| file.size).sum(),
            stored_bytes: self.stored_bytes + index_bytes,
            index,
        };
        let name = format!("{}/{}", self.path, manifest::MANIFEST);
        self.repository.put_document(&name, &manifest).await?;
        Ok(manifest)
    }

    async fn begin_file(&mut self, path: &str, size: u64) -> Result<()> {
        self.add_header(path, tar::EntryType::Regular, size).await?;
        self.index.files.push(IndexedFile { path: path.into(), offset: self.stream_size, size });
        Ok(())
    }

    async fn add_header(&mut self, path: &str, kind: tar::EntryType, size: u64) -> Result<()> {
        manifest::check_path(path)?;
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o700 } else { 0o600 });
        header.set_mtime(self.started_at.as_second().unsigned_abs());
        header.set_size(size);
        // Given no content, the builder writes only the header, with the extension for a long name.
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, path, std::io::empty())?;
        self.push(Piece::Bytes(std::mem::take(builder.get_mut()))).await
    }

    async fn pad(&mut self) -> Result<()> {
        match self.stream_size.next_multiple_of(BLOCK) - self.stream_size {
            0 => Ok(()),
            missing => self.push(Piece::Bytes(vec![0; missing as usize])).await,
        }
    }

    async fn push(&mut self, piece: Piece) -> Result<()> {
        self.part_size += piece.size();
        self.stream_size += piece.size();
        ensure!(
            self.part_size <= manifest::LARGEST_PART,
            "too much content for one part: add it as a file"
        );
        self.pieces.push(piece);
        if self.part_size >= PART_BYTES || self.pieces.len() >= PIECES_PER_PART {
            self.cut_part().await?;
        }
        Ok(())
    }

    async fn cut_part(&mut self) -> Result<()> {
        if self.pieces.is_empty() {
            return Ok(());
        }
        self.await_uploads(crate::parts_in_flight() - 1).await?;
        let number = self.index.parts.len() + self.uploads.len();
        let name =
            format!("{}/{}", self.path, manifest::part_name(number, self.repository.key.is_some()));
        self.part_size = 0;
        let pieces = std::mem::take(&mut self.pieces);
        self.uploads.push_back(tokio::spawn(store(self.repository.clone(), name, pieces)));
        Ok(())
    }

    async fn await_uploads(&mut self, leave: usize) -> Result<()> {
        while self.uploads.len() > leave
            && let Some(upload) = self.uploads.pop_front()
        {
            let (part, stored_bytes) = upload.await??;
            self.meter.advance(part.size);
            self.index.parts.push(part);
            self.stored_bytes += stored_bytes;
        }
        Ok(())
    }
}

impl Drop for BackupWriter {
    fn drop(&mut self) {
        self.uploads.iter().for_each(JoinHandle::abort);
    }
}

impl Piece {
    fn size(&self) -> u64 {
        match self {
            Piece::Bytes(bytes) => bytes.len() as u64,
            Piece::Range { size, .. } => *size,
        }
    }

    /// Fills `buffer`, which holds zeros and has this piece's size.
    fn read(&self, mut buffer: &mut [u8]) -> std::io::Result<()> {
        match self {
            Piece::Bytes(bytes) => buffer.copy_from_slice(bytes),
            Piece::Range { file, offset, .. } => {
                let mut offset = *offset;
                while let count @ 1.. = file.read_at(buffer, offset)? {
                    buffer = &mut buffer[count..];
                    offset += count as u64;
                }
            }
        }
        Ok(())
    }
}

async fn store(repository: Repository, name: String, pieces: Vec<Piece>) -> Result<(Object, u64)> {
    let key = repository.key.clone();
    let (object, stored) = tokio::task::spawn_blocking(move || {
        let size: u64 = pieces.iter().map(Piece::size).sum();
        let mut plain = vec![0; size as usize];
        let mut filled = 0;
        for piece in pieces {
            let end = filled + piece.size() as usize;
            piece.read(&mut plain[filled..end]).context("cannot read the database's files")?;
            filled = end;
        }
        let stored = codec::encode(&plain, key.as_ref())?;
        anyhow::Ok((Object { size, sha256: codec::sha256(&stored) }, stored))
    })
    .await??;
    let stored_bytes = stored.len() as u64;
    repository
        .store
        .put(&name, stored.into())
        .await
        .with_context(|| format!("cannot store {name}"))?;
    Ok((object, stored_bytes))
}
