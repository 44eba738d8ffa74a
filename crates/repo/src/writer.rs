//! Writing a backup: one tar stream, cut into parts that are read, encoded and stored in parallel.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::blocks::{BLOCK_BYTES, HASHES_PER_PAGE, Hash, Parent};
use crate::manifest::{
    self, Announcement, Child, Description, Index, IndexedFile, Manifest, Object, Part,
};
use crate::part::{self, Inspector, Packed, Piece, Source};
use crate::{ArchivedLog, Folder, Meter, Repository, codec};

/// Of what is read. Blocks that are known to be unchanged come on top, up to `LONGEST_PART`.
const PART_BYTES: u64 = 8 << 20;
const LONGEST_PART: u64 = manifest::LARGEST_PART - 2 * PART_BYTES;
/// Bounds the files that are open at once.
const PIECES_PER_PART: usize = 400;
const TAR_BLOCK: u64 = 512;

pub struct BackupWriter {
    repository: Repository,
    path: String,
    /// Counts what is stored. Whoever adds the files says how much to expect.
    pub meter: Meter,
    /// The lineage whose archived log may tell what has changed since the last backup.
    pub archive: Option<Folder>,
    started_at: Timestamp,
    parent: Option<Parent>,
    index: Index,
    /// The part that is being filled.
    pieces: Vec<Piece>,
    part_size: u64,
    part_unread: u64,
    stream_size: u64,
    stored_bytes: u64,
    /// In the stream's order.
    uploads: VecDeque<JoinHandle<Result<Uploaded>>>,
    /// The page of hashes that is being filled.
    hashes: Vec<Hash>,
    /// The one before it, on its way.
    hashes_upload: Option<JoinHandle<Result<(Object, u64)>>>,
    /// The manifest has been sent, and may arrive whatever the answer was.
    committed: bool,
}

struct Uploaded {
    part: Part,
    hashes: Vec<Hash>,
    stored_bytes: u64,
}

impl Repository {
    /// Announces a backup in the folder `path`, which must be new. It builds on the newest one
    /// beside it, unless that would make more than `max_incrementals` in a row.
    pub async fn begin_backup(&self, path: &str, max_incrementals: u8) -> Result<BackupWriter> {
        let writer = BackupWriter {
            repository: self.clone(),
            path: path.into(),
            meter: Meter::default(),
            archive: None,
            started_at: Timestamp::now(),
            parent: Parent::choose(self, path, max_incrementals).await?,
            index: Index::default(),
            pieces: Vec::new(),
            part_size: 0,
            part_unread: 0,
            stream_size: 0,
            stored_bytes: 0,
            uploads: VecDeque::new(),
            hashes: Vec::new(),
            hashes_upload: None,
            committed: false,
        };
        let announcement =
            Announcement { started_at: writer.started_at, parents: writer.parents() };
        self.put_document(&format!("{path}/{}", manifest::STARTED), &announcement).await?;
        if let Some(parent) = announcement.parents.last() {
            let child = Child { id: path.rsplit('/').next().unwrap_or_default().into() };
            self.put_document(
                &format!("{}/{}", manifest::sibling(path, parent), manifest::CHILD),
                &child,
            )
            .await?;
        }
        Ok(writer)
    }

    async fn put_object(&self, name: &str, stored: Vec<u8>) -> Result<()> {
        self.store.put(name, stored.into()).await.with_context(|| format!("cannot store {name}"))
    }
}

impl BackupWriter {
    pub async fn add_folder(&mut self, path: &str) -> Result<()> {
        self.add_header(path, tar::EntryType::Directory, 0).await?;
        self.index.folders.push(path.into());
        Ok(())
    }

    pub async fn add_bytes(&mut self, path: &str, content: Vec<u8>) -> Result<()> {
        self.add(path, content.len() as u64, Source::Memory(content), |_| true).await
    }

    /// Adds a file at the size that it has now. It is read later, by [`Self::flush`] at the latest;
    /// if it has shrunk by then, zeros stand for the rest.
    pub async fn add_file(&mut self, path: &str, file: File) -> Result<()> {
        self.add_pages(path, file, None, |_| true).await
    }

    /// The same, but of the blocks that the last backup has, it reads only those that
    /// `may_have_changed`, which is given their numbers.
    pub async fn add_pages(
        &mut self,
        path: &str,
        file: File,
        inspector: Option<Inspector>,
        may_have_changed: impl Fn(u64) -> bool,
    ) -> Result<()> {
        let size = file.metadata()?.len();
        self.add(path, size, Source::File(file, inspector), may_have_changed).await
    }

    /// The backup that this one builds on and the log after that, if the log may stand in for reading.
    pub fn since_parent(&self) -> Option<(&Description, ArchivedLog<'_>)> {
        let log = ArchivedLog { repository: &self.repository, folder: self.archive.as_ref()? };
        Some((&self.parent.as_ref()?.description, log))
    }

    /// Returns once all that was added has been read and stored.
    pub async fn flush(&mut self) -> Result<()> {
        self.cut_part().await?;
        self.await_uploads(0).await
    }

    /// Stores the manifest, which makes the backup exist.
    pub async fn finish(&mut self, description: Description) -> Result<Manifest> {
        self.push(Piece::Framing(vec![0; 2 * TAR_BLOCK as usize])).await?;
        self.flush().await?;
        self.store_hashes(self.hashes.len()).await?;
        self.await_hashes().await?;

        let json = serde_json::to_vec(&self.index)?;
        ensure!(
            json.len() as u64 <= manifest::LARGEST_INDEX,
            "the backup has too many files to be restored"
        );
        let name = manifest::index_name(self.repository.key.is_some());
        let (index, stored_bytes) = self.store(&name, json).await?;
        self.stored_bytes += stored_bytes;
        let parents = self.parents();
        self.repository.chain(&self.path, &parents).await?.map_err(|why| anyhow!(why))?;
        let manifest = Manifest {
            started_at: self.started_at,
            finished_at: Timestamp::now(),
            description,
            recipient: self.repository.key.as_ref().and_then(|key| key.name().cloned()),
            parents,
            data_bytes: self.index.files.iter().map(|file| file.size).sum(),
            stored_bytes: self.stored_bytes,
            index,
        };
        self.committed = true;
        let name = format!("{}/{}", self.path, manifest::MANIFEST);
        self.repository.put_document(&name, &manifest).await?;
        Ok(manifest)
    }

    /// Removes what a backup that has failed has stored, so that it does not fill the store.
    pub async fn discard(mut self) -> Result<()> {
        futures::future::join_all(self.uploads.iter_mut()).await;
        futures::future::join_all(self.hashes_upload.iter_mut()).await;
        if self.committed { Ok(()) } else { self.repository.remove_backup(&self.path).await }
    }

    fn parents(&self) -> Vec<String> {
        self.parent.as_ref().map(|parent| parent.chain.clone()).unwrap_or_default()
    }

    async fn add(
        &mut self,
        path: &str,
        total: u64,
        source: Source,
        may_have_changed: impl Fn(u64) -> bool,
    ) -> Result<()> {
        self.add_header(path, tar::EntryType::Regular, total).await?;
        let file = IndexedFile { path: path.into(), offset: self.stream_size, size: total };
        self.index.files.push(file);
        let (source, mut offset) = (Arc::new(source), 0);
        while offset < total {
            let room = PART_BYTES - (self.part_size - self.part_unread);
            let size = (total - offset).min(room.next_multiple_of(BLOCK_BYTES));
            let mut known = match &mut self.parent {
                Some(parent) => parent.known(path, offset, size).await?,
                None => Vec::new(),
            };
            let whole_blocks = offset / BLOCK_BYTES..(offset + size) / BLOCK_BYTES;
            for (number, known) in whole_blocks.zip(&mut known) {
                known.is_unchanged = known.last.is_some() && !may_have_changed(number);
                self.part_unread += u64::from(known.is_unchanged) * BLOCK_BYTES;
            }
            self.push(Piece::Content { source: source.clone(), offset, size, known }).await?;
            offset += size;
        }
        match self.stream_size.next_multiple_of(TAR_BLOCK) - self.stream_size {
            0 => Ok(()),
            missing => self.push(Piece::Framing(vec![0; missing as usize])).await,
        }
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
        self.push(Piece::Framing(std::mem::take(builder.get_mut()))).await
    }

    async fn push(&mut self, piece: Piece) -> Result<()> {
        self.part_size += piece.size();
        self.stream_size += piece.size();
        self.pieces.push(piece);
        if self.part_size - self.part_unread >= PART_BYTES
            || self.part_size >= LONGEST_PART
            || self.pieces.len() >= PIECES_PER_PART
        {
            self.cut_part().await?;
        }
        Ok(())
    }

    async fn cut_part(&mut self) -> Result<()> {
        if self.pieces.is_empty() {
            return Ok(());
        }
        self.await_uploads(crate::parts_in_flight() - 1).await?;
        let (repository, incremental) = (self.repository.clone(), self.parent.is_some());
        let (number, key) = (self.index.parts.len() + self.uploads.len(), repository.key.clone());
        let name =
            format!("{}/{}", self.path, manifest::part_name(number, incremental, key.is_some()));
        (self.part_size, self.part_unread) = (0, 0);
        let pieces = std::mem::take(&mut self.pieces);
        self.uploads.push_back(tokio::spawn(async move {
            let Packed { part, hashes, stored } =
                spawn_blocking(move || part::pack(&pieces, incremental, key.as_ref())).await??;
            let stored_bytes = stored.len() as u64;
            if stored_bytes > 0 {
                repository.put_object(&name, stored).await?;
            }
            Ok(Uploaded { part, hashes, stored_bytes })
        }));
        Ok(())
    }

    async fn await_uploads(&mut self, leave: usize) -> Result<()> {
        while self.uploads.len() > leave
            && let Some(upload) = self.uploads.pop_front()
        {
            let Uploaded { part, hashes, stored_bytes } = upload.await??;
            self.meter.advance(part.length());
            self.index.parts.push(part);
            self.stored_bytes += stored_bytes;
            self.hashes.extend(hashes);
            if self.hashes.len() > HASHES_PER_PAGE {
                self.store_hashes(HASHES_PER_PAGE).await?;
            }
        }
        Ok(())
    }

    async fn store_hashes(&mut self, count: usize) -> Result<()> {
        self.await_hashes().await?;
        let name = manifest::hashes_name(self.index.hashes.len(), self.repository.key.is_some());
        let page: Vec<_> = self.hashes.drain(..count).map(Hash::to_be_bytes).collect();
        self.hashes_upload = Some(tokio::spawn(self.store(&name, page.into_flattened())));
        Ok(())
    }

    async fn await_hashes(&mut self) -> Result<()> {
        if let Some(upload) = self.hashes_upload.take() {
            let (page, stored_bytes) = upload.await??;
            self.index.hashes.push(page);
            self.stored_bytes += stored_bytes;
        }
        Ok(())
    }

    /// Gives the object's description, and its stored size.
    fn store(
        &self,
        name: &str,
        content: Vec<u8>,
    ) -> impl Future<Output = Result<(Object, u64)>> + use<> {
        let (repository, name) = (self.repository.clone(), format!("{}/{name}", self.path));
        async move {
            let (key, size) = (repository.key.clone(), content.len() as u64);
            let encode = move || {
                codec::encode(&content, key.as_ref()).map(|stored| (codec::sha256(&stored), stored))
            };
            let (sha256, stored) = spawn_blocking(encode).await??;
            let stored_bytes = stored.len() as u64;
            repository.put_object(&name, stored).await?;
            Ok((Object { size, sha256 }, stored_bytes))
        }
    }
}

impl Drop for BackupWriter {
    fn drop(&mut self) {
        self.uploads.iter().for_each(JoinHandle::abort);
        self.hashes_upload.iter().for_each(JoinHandle::abort);
    }
}
