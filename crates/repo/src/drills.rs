//! What drills have found, stored beside each backup.

use anyhow::Result;
use holdfast_plan::recovery::Base;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::document::Parsed;
use crate::restore::Unreadable;
use crate::{Manifest, Repository};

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

impl Repository {
    /// Records that the backup in `path` has passed a drill, or else its `damage`.
    pub async fn note_drill(&self, path: &str, damage: Option<&str>) -> Result<()> {
        let damage = damage.map(|text| format!("{text:.LONGEST_FINDING$}"));
        let finding = Finding { finished_at: Timestamp::now(), damage };
        self.put_document(&format!("{path}/{DRILL}"), &finding).await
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
