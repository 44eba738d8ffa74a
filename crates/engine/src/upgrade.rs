//! Converting a volume's data to the major version of the image.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use holdfast_api::protocol::record::Epoch;

/// What the data makes of the spec's version.
#[derive(Debug, PartialEq)]
pub enum VersionChange {
    /// New pods can run it as it is.
    Rolling,
    /// It has to be converted from the major version `held`.
    Major { held: u32, wanted: u32 },
    /// It stays on `running`, which is of `series`.
    Refused { running: String, series: String, why: String },
}

#[async_trait]
pub trait MajorUpgrade: Send + Sync {
    /// Makes the new version's folder, with a log in `epoch`. The old server last ran with `old_parameters`.
    async fn convert(&self, old_parameters: BTreeMap<String, String>, epoch: Epoch) -> Result<()>;
    /// Puts the new version's folder in the old one's place. It may be repeated.
    async fn finish(&self) -> Result<()>;
    /// Drops the new version's folder. It may be repeated.
    async fn revert(&self) -> Result<()>;
    /// On the new primary: gathers the planner's statistics, rough ones first.
    async fn analyze(&self) -> Result<()>;
}
