//! Listing and reading the log, while its chunks are being merged.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::recovery::{self, Chunk, History, Lineage, Piece};

use crate::log::{self, EpochNote, LARGEST_CHUNK};
use crate::restore::Unreadable;
use crate::{Folder, Repository};

const LISTINGS_AT_ONCE: usize = 16;

/// What one stored object gives: pieces with no gap or overlap, each with the whole content of its single chunk.
pub type Pieces = Vec<(Piece, Vec<u8>)>;

/// How much of a lineage's log to list.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    /// The chunks that start here or later.
    pub from: u64,
    /// One chunk stands for each unbroken run of them, and one that has failed a drill is a gap.
    pub is_outline: bool,
}

impl Extent {
    /// All that holds `offset` or comes after it.
    pub fn around(offset: u64) -> Self {
        // No chunk spans more, since each transaction or revision takes a byte at the least.
        Extent { from: offset.saturating_sub(LARGEST_CHUNK), is_outline: false }
    }
}

/// The folders of a lineage's log, and the history that the last of them tells.
pub(crate) struct Epochs {
    pub listed: Vec<Epoch>,
    pub history: Option<History>,
    /// That one's quiet note. It is read before the chunks are listed, so that it is never ahead of them.
    pub quiet: Option<Chunk>,
}

impl Repository {
    pub(crate) async fn epochs(&self, folder: &Folder) -> Result<Epochs> {
        let names = self.folders(&folder.log()).await?;
        let epochs = names.iter().filter_map(|name| Epoch::from_str_radix(name, 16).ok());
        let (listed, mut history, mut quiet) = (Vec::from_iter(epochs), None, None);
        if let Some(&epoch) = listed.iter().max() {
            let (name, note);
            name = folder.epoch_note(epoch);
            (note, quiet) =
                tokio::try_join!(self.document::<EpochNote>(&name), self.quiet(folder, epoch))?;
            history = note.and_then(Result::ok).map(|note| History { epoch, forks: note.forks });
        }
        Ok(Epochs { listed, history, quiet })
    }

    /// Visits the chunks that start at `from` or later, with their stored sizes. Returns whether the
    /// folder has any of Holdfast's objects.
    pub(crate) async fn list_epoch(
        &self,
        folder: &Folder,
        epoch: Epoch,
        from: u64,
        mut visit: impl FnMut(Chunk, u64) + Send,
    ) -> Result<bool> {
        let (path, mut is_used) = (format!("{}/{epoch:016x}", folder.log()), false);
        let mut note = |name: &str, bytes: u64| {
            let chunk = log::parse_chunk_name(epoch, name).map(|chunk| visit(chunk, bytes));
            is_used |= chunk.is_some() || name == log::EPOCH_NOTE;
        };
        let listed = self.store.list_after(&path, &format!("{from:016x}"), &mut note).await;
        listed.with_context(|| format!("cannot list {path}")).map(|()| is_used)
    }

    /// Adds the epochs and the chunks to `lineage`, whose backups say where the log should begin.
    ///
    /// A listing can pass a merged chunk's place before that is stored, and reach its sources after
    /// they have gone. So a gap counts only once another listing has closed no more of it.
    pub(crate) async fn list_log(
        &self,
        folder: &Folder,
        Epochs { listed, history, quiet }: &Epochs,
        extent: Extent,
        lineage: &mut Lineage,
    ) -> Result<()> {
        let known = history.clone().unwrap_or_default();
        let is_needed = |epoch: &Epoch| {
            extent.from == 0 || *epoch > known.epoch || known.shares(*epoch) >= Some(extent.from)
        };
        let backed_up = lineage.backups.iter().map(|base| base.end.offset).max().unwrap_or(0);
        // A restore tries them all the same, since they may have been put back.
        let damaged = &match extent.is_outline {
            true => self.damaged_chunks(folder).await?,
            false => BTreeSet::new(),
        };
        let list = |epoch: Epoch| {
            let fork = known.shares(epoch).unwrap_or(u64::MAX);
            async move {
                let (mut chunks, mut recent_bytes) = (Vec::<Chunk>::new(), 0);
                let note = |chunk: Chunk, bytes: u64| {
                    if damaged.iter().any(|name| folder.chunk(&chunk).ends_with(name)) {
                        return;
                    }
                    recent_bytes +=
                        if (backed_up..fork).contains(&chunk.start) { bytes } else { 0 };
                    let last = chunks.last_mut().filter(|_| extent.is_outline);
                    if !last.is_some_and(|last| last.absorb(&chunk, fork)) {
                        chunks.push(chunk);
                    }
                };
                let is_used = self.list_epoch(folder, epoch, extent.from, note).await?;
                anyhow::Ok(is_used.then_some((epoch, chunks, recent_bytes)))
            }
        };
        let mut last_starts = None;
        loop {
            let lists = Vec::from_iter(listed.iter().copied().filter(is_needed).map(list));
            let mut found = futures::stream::iter(lists).buffered(LISTINGS_AT_ONCE);
            lineage.recent_log_bytes = 0;
            while let Some(one) = found.try_next().await? {
                let Some((epoch, chunks, recent_bytes)) = one else { continue };
                lineage.recent_log_bytes += recent_bytes;
                let forks = history.as_ref().filter(|history| history.epoch == epoch);
                lineage.epochs.insert(epoch, forks.map(|history| history.forks.clone()));
                lineage.chunks.extend(chunks);
            }
            // One from before all of the listed log would look like a gap.
            let first = lineage.chunks.iter().map(|chunk| chunk.start).min();
            lineage.chunks.extend(quiet.filter(|note| note.end >= first.unwrap_or(0)));
            lineage.chunks.sort_unstable();
            lineage.chunks.dedup();

            let starts = Vec::from_iter(lineage.spans(&known).iter().map(|span| span.start));
            let mut ends = lineage.backups.iter().map(|base| base.end.offset);
            let is_whole = match starts[..] {
                [] => true,
                [start] => !ends.any(|end| (extent.from..start).contains(&end)),
                _ => false,
            };
            if is_whole || last_starts.replace(starts.clone()) == Some(starts) {
                return Ok(());
            }
        }
    }

    /// Reads one stored object, for the part of it that `piece` uses.
    pub(crate) async fn pieces(&self, folder: &Folder, piece: Piece) -> Result<Pieces> {
        let (mut pieces, mut reached) = (Vec::new(), piece.start);
        for (chunk, content) in self.members(folder, piece.chunk).await? {
            let end = chunk.end.min(piece.end);
            if (chunk.start..end).contains(&reached) {
                pieces.push((Piece { chunk, start: reached, end }, content));
                reached = end;
            }
        }
        let name = || folder.chunk(&piece.chunk);
        ensure!(reached == piece.end, "{} holds less of the log than its name says", name());
        Ok(pieces)
    }

    /// Reads `log`, which is of `history`. For a chunk that is gone or damaged, it looks for others.
    pub(crate) fn read_log<'a>(
        &'a self,
        folder: &'a Folder,
        history: &'a History,
        log: Vec<Piece>,
        at_once: usize,
    ) -> BoxStream<'a, Result<Pieces>> {
        let end = log.last().map_or(0, |piece| piece.end);
        let read = move |log: Vec<Piece>| {
            let fetch = move |piece| async move { (piece, self.pieces(folder, piece).await) };
            futures::stream::iter(log).map(fetch).buffered(at_once).boxed()
        };
        type Reads<'a> = BoxStream<'a, (Piece, Result<Pieces>)>;
        let next = move |(mut reads, mut failed): (Reads<'a>, Vec<Chunk>)| async move {
            while let Some((piece, outcome)) = reads.next().await {
                match outcome {
                    Err(error) if error.is::<Unreadable>() => {
                        failed.push(piece.chunk);
                        let log =
                            self.plan_again(folder, history, piece.start..end, &failed).await?;
                        reads = read(log.ok_or(error)?);
                    }
                    pieces => return Ok(Some((pieces?, (reads, failed)))),
                }
            }
            Ok(None)
        };
        futures::stream::try_unfold((read(log), Vec::new()), next).boxed()
    }

    /// The same for one piece.
    pub async fn read_piece(
        &self,
        folder: &Folder,
        history: &History,
        piece: Piece,
    ) -> Result<Pieces> {
        self.read_log(folder, history, vec![piece], 1).try_concat().await
    }

    /// The log at these offsets, if other chunks hold what the `failed` ones did.
    async fn plan_again(
        &self,
        folder: &Folder,
        history: &History,
        offsets: Range<u64>,
        failed: &[Chunk],
    ) -> Result<Option<Vec<Piece>>> {
        let listed = history.forks.iter().map(|fork| fork.epoch).chain([history.epoch]).collect();
        let epochs = Epochs { listed, history: Some(history.clone()), quiet: None };
        // A listing may miss the very first chunk too, and then shows no gap after it.
        for _ in 0..2 {
            let mut lineage = Lineage::default();
            self.list_log(folder, &epochs, Extent::around(offsets.start), &mut lineage).await?;
            lineage.chunks.retain(|chunk| !failed.contains(chunk));
            if let Some(log) = recovery::stretch(&lineage, history, offsets.clone()) {
                return Ok(Some(log));
            }
        }
        Ok(None)
    }
}

/// The log of one lineage, whose offsets count its bytes.
#[derive(Clone, Copy)]
pub struct ArchivedLog<'a> {
    pub(crate) repository: &'a Repository,
    pub(crate) folder: &'a Folder,
}

impl<'a> ArchivedLog<'a> {
    /// The bytes at these offsets, in order.
    pub async fn read(
        self,
        history: &'a History,
        offsets: Range<u64>,
    ) -> Result<BoxStream<'a, Result<Vec<u8>>>> {
        let ArchivedLog { repository, folder } = self;
        let log = repository.plan_again(folder, history, offsets, &[]).await?;
        let log = log.context("the repository does not hold all of that log")?;
        let pieces = repository.read_log(folder, history, log, crate::parts_in_flight());
        Ok(pieces.map(|pieces| Ok(join(pieces?)?.1)).boxed())
    }
}

/// For a log whose offsets count its bytes: where the pieces start, and their bytes.
pub(crate) fn join(pieces: Pieces) -> Result<(u64, Vec<u8>)> {
    let (first, mut bytes) = (pieces.first().map_or(0, |(piece, _)| piece.start), Vec::new());
    for (Piece { chunk, start, end }, mut content) in pieces {
        ensure!(
            content.len() as u64 == chunk.end - chunk.start,
            "the chunk {} of the log is not what its name says",
            log::extent_name(&chunk)
        );
        content.truncate((end - chunk.start) as usize);
        content.drain(..(start - chunk.start) as usize);
        if bytes.is_empty() { bytes = content } else { bytes.append(&mut content) }
    }
    Ok((first, bytes))
}
