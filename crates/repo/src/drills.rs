//! What drills have found, stored beside each backup or beside the log.

use std::collections::BTreeSet;

use anyhow::Result;
use holdfast_plan::recovery::Base;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::document::Parsed;
use crate::restore::Unreadable;
use crate::{Folder, Manifest, Repository, log};

const DRILL: &str = "drill.json";
const LONGEST_FINDING: usize = 400;

/// A check has found the data wrong, as opposed to having failed to look.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damaged(pub String);

/// Whether an error says something about the backup, and not only about this attempt.
pub fn is_damage(error: &anyhow::Error) -> bool {
    error.is::<Damaged>() || error.is::<Unreadable>()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    finished_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    damage: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct DamagedLog {
    /// Their paths within the log's folder.
    chunks: BTreeSet<String>,
}

impl Folder {
    pub(crate) fn damage_note(&self) -> String {
        format!("{}/damaged.json", self.log())
    }
}

impl Repository {
    /// Records that a backup has passed a drill, or else what the `failure` says of it or of the log.
    pub async fn note_drill(
        &self,
        folder: &Folder,
        base: &Base,
        failure: Option<&anyhow::Error>,
    ) -> Result<()> {
        if let Some(
            Unreadable::Missing(name) | Unreadable::Damaged(name) | Unreadable::Incomplete(name),
        ) = failure.and_then(anyhow::Error::downcast_ref)
            && let Some(chunk) = name.strip_prefix(&format!("{}/", folder.log()))
        {
            let mut chunks = self.damaged_chunks(folder).await?;
            chunks.insert(chunk.into());
            return self.put_document(&folder.damage_note(), &DamagedLog { chunks }).await;
        }
        if !failure.is_none_or(is_damage) {
            return Ok(());
        }
        let damage =
            failure.map(|error| format!("{error:#}").chars().take(LONGEST_FINDING).collect());
        let finding = Finding { finished_at: Timestamp::now(), damage };
        self.put_document(&format!("{}/{DRILL}", folder.backup(&base.id)), &finding).await?;
        if failure.is_some() {
            return Ok(());
        }
        // It has read all of the log after the backup, so what was noted of that has been mended.
        let mut chunks = self.damaged_chunks(folder).await?;
        let was_read = |path: &String| {
            let extent = path.rsplit('/').next().and_then(log::parse_extent);
            extent.is_some_and(|chunk| chunk.end > base.end.offset)
        };
        if chunks.extract_if(.., was_read).count() > 0 {
            self.put_document(&folder.damage_note(), &DamagedLog { chunks }).await?;
        }
        Ok(())
    }

    pub(crate) async fn damaged_chunks(&self, folder: &Folder) -> Result<BTreeSet<String>> {
        let note = self.document::<DamagedLog>(&folder.damage_note()).await?;
        Ok(note.and_then(Result::ok).unwrap_or_default().chunks)
    }

    /// The manifest of the backup in `path`, and all that is known of that backup.
    pub(crate) async fn backup(&self, path: &str) -> Result<Option<Parsed<(Manifest, Base)>>> {
        let name = format!("{path}/{DRILL}");
        let (manifest, finding) =
            tokio::try_join!(self.manifest(path), self.document::<Finding>(&name))?;
        let describe = |manifest: Manifest| {
            let mut base = manifest.base(path.rsplit('/').next().unwrap_or_default());
            if let Some(Ok(Finding { finished_at, damage })) = finding {
                (base.drilled_at, base.damage) = (Some(finished_at), base.damage.or(damage));
            }
            (manifest, base)
        };
        Ok(manifest.map(|parsed| parsed.map(describe)))
    }
}
