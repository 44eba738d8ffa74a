//! Following the log of a lineage as it grows, without listing all of it each time.

use anyhow::{Result, anyhow, ensure};
use futures::StreamExt;
use futures::stream::BoxStream;
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::{self, Lineage, Tail};

use crate::log_reader::{self, Extent};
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
        let Follower { repository, folder, cursor } = self;
        let epochs = repository.epochs(folder).await?;
        ensure!(!epochs.listed.is_empty(), "it holds no log of {folder}: correct the Repository");
        let plan = async |extent: Extent| {
            let mut lineage = Lineage::default();
            repository.list_log(folder, &epochs, extent, &mut lineage).await?;
            recovery::tail(&lineage, end, replayed).map_err(|why| anyhow!(why))
        };
        let around = Extent::around(end.offset);
        let from = cursor.unwrap_or(around.from).min(end.offset);
        let mut tail = plan(Extent { from, ..around }).await?;
        // A merged chunk begins further back, and so may that of a new primary.
        if tail.has_gap || tail.history.epoch != end.epoch {
            tail = plan(around).await?;
        }
        *cursor = tail.log.last().map(|piece| piece.chunk.start).or(*cursor);
        Ok(tail)
    }

    /// Its bytes, a stored object at a time, each with the offset of the first.
    pub fn read<'a>(&'a self, tail: &'a Tail) -> BoxStream<'a, Result<(u64, Vec<u8>)>> {
        let log = self.repository.read_log(&self.folder, &tail.history, tail.log.clone(), 1);
        log.map(|pieces| log_reader::join(pieces?)).boxed()
    }
}
