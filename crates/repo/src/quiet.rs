//! How a quiet database moves its archive's time on: by one note, which it overwrites.
//!
//! Only that lets a restore to a time tell a quiet database from a missing log.

use anyhow::Result;
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_plan::recovery::Chunk;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Folder, Repository};

#[derive(Serialize, Deserialize)]
struct QuietNote {
    end: u64,
    time: Timestamp,
}

impl Folder {
    pub(crate) fn quiet_note(&self, epoch: Epoch) -> String {
        format!("{}/{epoch:016x}/quiet.json", self.log())
    }
}

impl Repository {
    /// Says that every commit before `time` lies before `end`.
    pub async fn note_quiet(&self, folder: &Folder, end: Position, time: Timestamp) -> Result<()> {
        let note = QuietNote { end: end.offset, time };
        if self.put_document(&folder.quiet_note(end.epoch), &note).await.is_ok() {
            return Ok(());
        }
        // A store that forbids deleting may forbid overwriting too.
        self.put_chunk(folder, end, end.offset, time, Vec::new()).await.map(drop)
    }

    /// Stores what the note says as a chunk, which no later note outdates.
    pub async fn keep_quiet_note(&self, folder: &Folder, epoch: Epoch) -> Result<()> {
        if let Some(Chunk { end, time, .. }) = self.quiet(folder, epoch).await? {
            self.put_chunk(folder, Position { epoch, offset: end }, end, time, Vec::new()).await?;
        }
        Ok(())
    }

    /// The empty chunk that the note stands for.
    pub(crate) async fn quiet(&self, folder: &Folder, epoch: Epoch) -> Result<Option<Chunk>> {
        let note = self.document(&folder.quiet_note(epoch)).await?.and_then(Result::ok);
        let chunk =
            |QuietNote { end, time }| Chunk { epoch, start: end, end, time, ..Chunk::default() };
        Ok(note.map(chunk).filter(|chunk| !chunk.has_content()))
    }
}
