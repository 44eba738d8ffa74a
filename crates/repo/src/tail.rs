//! Following the log of a lineage as it grows, without listing all of it each time.

use anyhow::{Context, Result, anyhow, ensure};
use holdfast_api::record::{Epoch, Position};
use holdfast_plan::recovery::{self, Lineage, Piece, Tail};

use crate::log::{self, EpochNote, LARGEST_CHUNK};
use crate::{Folder, Repository};

pub struct Follower {
    repository: Repository,
    folder: Folder,
    /// Where the last chunk that was of use starts.
    cursor: Option<u64>,
}

impl Follower {
    pub fn new(repository: Repository, folder: Folder) -> Self {
        Follower { repository, folder, cursor: None }
    }

    /// For a standby that has the log up to `end`, and has replayed it up to `replayed`.
    pub async fn tail(&mut self, end: Position, replayed: u64) -> Result<Tail> {
        let earliest = end.offset.saturating_sub(LARGEST_CHUNK);
        let plan = |lineage| recovery::tail(&lineage, end, replayed).map_err(|why| anyhow!(why));
        let from = self.cursor.unwrap_or(earliest).min(end.offset);
        let mut tail = plan(self.list(end.epoch, from).await?)?;
        // A new primary may have begun its chunk further back.
        if from > earliest && (tail.has_gap || tail.history.epoch != end.epoch) {
            tail = plan(self.list(end.epoch, earliest).await?)?;
        }
        let last = tail.log.last().map(|piece| piece.chunk.start);
        self.cursor = last.or(self.cursor);
        Ok(tail)
    }

    pub async fn read(&self, Piece { chunk, start, end }: Piece) -> Result<Vec<u8>> {
        let content = self.repository.chunk(&self.folder, chunk).await?;
        let piece = content.get((start - chunk.start) as usize..(end - chunk.start) as usize);
        piece.map(Vec::from).context("a chunk of the log is shorter than its name says")
    }

    /// The chunks that start at `from` or later, of `epoch` and the later ones.
    async fn list(&self, epoch: Epoch, from: u64) -> Result<Lineage> {
        let (Follower { repository, folder, .. }, mut lineage) = (self, Lineage::default());
        let names = repository.folders(&folder.log()).await?;
        ensure!(!names.is_empty(), "it holds no log of {folder}: correct the Repository");
        let epochs = names.iter().filter_map(|name| Epoch::from_str_radix(name, 16).ok());
        for epoch in epochs.filter(|one| *one >= epoch).collect::<Vec<_>>() {
            lineage.epochs.insert(epoch, None);
            let path = format!("{}/{epoch:016x}", folder.log());
            let mut note = |name: &str| lineage.chunks.extend(log::parse_chunk_name(epoch, name));
            let listed =
                repository.store.list_after(&path, &format!("{from:016x}"), &mut note).await;
            listed.with_context(|| format!("cannot list {path}"))?;
        }
        if let Some(mut latest) = lineage.epochs.last_entry() {
            let note = repository.document::<EpochNote>(&folder.epoch_note(*latest.key())).await?;
            *latest.get_mut() = note.and_then(Result::ok).map(|note| note.forks);
        }
        Ok(lineage)
    }
}
