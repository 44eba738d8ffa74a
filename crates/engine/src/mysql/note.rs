//! What the agent notes in the data folder about the log, which the server does not keep.

use std::path::Path;

use anyhow::{Context, Result};
use holdfast_api::protocol::record::{Epoch, Ordinal, Position};
use holdfast_plan::recovery::History;
use serde::{Deserialize, Serialize};

use crate::files;

const FILE: &str = "holdfast-server.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    /// The first two numbers of the version that wrote the data.
    pub series: String,
    /// The instance that the server's IDs were drawn for.
    pub ordinal: Option<Ordinal>,
    /// A server ignores the events that carry its own, so no two of one history may share one.
    pub server_id: u32,
    pub part: Part,
    /// The epoch that it last led or followed, and where the ones before that end.
    pub epoch: Epoch,
    pub forks: Vec<Position>,
    /// How many transactions it had committed first when it last stopped being the primary.
    pub own_transactions: u64,
    /// The first file of the binary log that may hold a stray.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unswept: Option<String>,
    /// A stray has changed its data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub written_to: bool,
    /// It is a clone that has not been searched for tables which came without their rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unchecked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Primary,
    /// Its relay log may hold what it has acknowledged and not yet applied.
    Replica,
    /// It is a fresh copy, or has been the primary.
    Neither,
}

/// A server that is started with none has the ID 1.
fn new_id() -> u32 {
    rand::random_range(2..u32::MAX)
}

impl Note {
    pub fn new(series: String, epoch: Epoch) -> Self {
        Note {
            series,
            ordinal: None,
            server_id: new_id(),
            part: Part::Neither,
            epoch,
            forks: Vec::new(),
            own_transactions: 0,
            unswept: None,
            written_to: false,
            unchecked: false,
        }
    }

    pub fn move_to(&mut self, ordinal: Option<Ordinal>) {
        if self.ordinal != ordinal {
            (self.ordinal, self.server_id, self.own_transactions) = (ordinal, new_id(), 0);
        }
    }

    pub fn history(&self) -> History {
        History { epoch: self.epoch, forks: self.forks.clone() }
    }

    /// The position of a log of this history that holds `count` transactions.
    pub fn position(&self, count: u64) -> Position {
        Position { epoch: self.history().writer_before(count), offset: count }
    }

    pub async fn read(data: &Path) -> Result<Self> {
        let file = data.join(FILE);
        let json = tokio::fs::read(&file)
            .await
            .with_context(|| format!("cannot read {}", file.display()))?;
        serde_json::from_slice(&json).with_context(|| format!("{} is damaged", file.display()))
    }

    pub async fn write(&self, data: &Path) -> Result<()> {
        let (file, json) = (data.join(FILE), serde_json::to_vec_pretty(self)?);
        files::blocking(move || files::replace_durably(&file, json)).await
    }
}
