//! Finding out what a repository holds: its databases, their lineages, backups and logs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use holdfast_api::backup;
use holdfast_api::database::{Kind, Origin, OriginKind};
use holdfast_api::restore::Address;
use holdfast_plan::recovery::{History, Lineage, Unfinished};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::log::EpochNote;
use crate::log_reader::Extent;
use crate::manifest::{Announcement, STARTED};
use crate::{Manifest, Repository};

const READS_AT_ONCE: usize = 32;

/// The folder of one lineage.
#[derive(Clone, Debug, PartialEq)]
pub struct Folder {
    pub database: Address,
    pub lineage: String,
}

impl Folder {
    pub fn backup(&self, id: &str) -> String {
        format!("{self}/backups/{id}")
    }

    pub(crate) fn note(&self) -> String {
        format!("{self}/lineage.json")
    }
}

impl std::fmt::Display for Folder {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.database.folder(), self.lineage)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LineageNote {
    created_at: Timestamp,
    /// Its parent, if it has one.
    origin: Origin,
    follows: Vec<String>,
    ancestors: Vec<String>,
}

/// A lineage, with what a plan does not need.
pub struct Contents {
    pub folder: Folder,
    pub lineage: Lineage,
    /// By the backup's ID.
    pub manifests: BTreeMap<String, Manifest>,
    /// Each names a document that is missing or cannot be used.
    pub damage: Vec<String>,
}

impl Repository {
    /// Notes where a lineage comes from, unless that is known. `replaced` are the lineages that
    /// end where a database is switched to this one.
    pub async fn begin_lineage(
        &self,
        folder: &Folder,
        origin: &Origin,
        replaced: &[String],
    ) -> Result<()> {
        if self.note(folder).await?.is_some() {
            return Ok(());
        }
        // Only data from somewhere says that the earlier histories of this name are over.
        let supersedes = origin.kind != OriginKind::Initialized || !replaced.is_empty();
        let mut follows = self.folders(&folder.database.folder()).await?;
        follows.retain(|other| supersedes && *other != folder.lineage);

        let parents = replaced.iter().chain(&origin.lineage).filter(|id| follows.contains(id));
        let mut ancestors: Vec<_> = parents.cloned().collect();
        for parent in ancestors.clone() {
            let note = self.note(&Folder { lineage: parent, ..folder.clone() }).await?;
            ancestors.extend(note.into_iter().flat_map(|note| note.ancestors));
        }
        let mut seen = BTreeSet::new();
        ancestors.retain(|id| seen.insert(id.clone()));
        let note = LineageNote {
            created_at: Timestamp::now(),
            origin: origin.clone(),
            follows,
            ancestors,
        };
        self.put_document(&folder.note(), &note).await
    }

    async fn note(&self, folder: &Folder) -> Result<Option<LineageNote>> {
        Ok(self.document(&folder.note()).await?.and_then(Result::ok))
    }

    pub async fn databases(&self) -> Result<Vec<Address>> {
        let mut databases = Vec::new();
        for namespace in self.folders("").await? {
            for kind in Kind::ALL {
                let names = self.folders(&format!("{namespace}/{kind}")).await?;
                let address = |name| Address { namespace: namespace.clone(), kind, name };
                databases.extend(names.into_iter().map(address));
            }
        }
        Ok(databases)
    }

    pub async fn lineages(&self, database: &Address) -> Result<Vec<Contents>> {
        self.read_lineages(database, |_, _| Extent::default()).await
    }

    pub(crate) async fn read_lineages(
        &self,
        database: &Address,
        extent: impl Fn(&Lineage, &History) -> Extent,
    ) -> Result<Vec<Contents>> {
        let mut lineages = Vec::new();
        for lineage in self.folders(&database.folder()).await? {
            let folder = Folder { database: database.clone(), lineage };
            lineages.push(self.read_contents(folder, &[], &extent).await?);
        }
        lineages.sort_by_key(|contents| contents.lineage.created_at);
        Ok(lineages)
    }

    pub async fn contents(&self, folder: Folder) -> Result<Contents> {
        self.read_contents(folder, &[], |_, _| Extent::default()).await
    }

    /// The same in little memory, since one chunk stands for each unbroken run of them. That is
    /// enough to tell the windows, and no use for a restore.
    pub async fn outline(&self, folder: Folder) -> Result<Contents> {
        self.read_contents(folder, &[], |_, _| Extent { from: 0, is_outline: true }).await
    }

    /// Also looks for the backups in `known`, whether or not the store lists them. `extent` is
    /// asked once the backups are known.
    pub(crate) async fn read_contents(
        &self,
        folder: Folder,
        known: &[String],
        extent: impl Fn(&Lineage, &History) -> Extent,
    ) -> Result<Contents> {
        let mut lineage = Lineage { id: folder.lineage.clone(), ..Lineage::default() };
        let mut damage = Vec::new();
        let missing = |name: &str| format!("{name} is missing");

        let note = self.document::<LineageNote>(&folder.note()).await?;
        match note.unwrap_or_else(|| Err(missing(&folder.note()))) {
            Ok(note) => {
                lineage.created_at = Some(note.created_at);
                (lineage.follows, lineage.ancestors) = (note.follows, note.ancestors);
            }
            Err(why) => damage.push(why),
        }

        let mut manifests = BTreeMap::new();
        let listed = self.folders(&folder.backup("")).await?;
        let read = async |id: String| anyhow::Ok((self.manifest(&folder.backup(&id)).await?, id));
        let ids: BTreeSet<_> = listed.iter().chain(known).cloned().collect();
        let reads: Vec<_> = ids.into_iter().map(read).collect();
        let found: Vec<_> =
            futures::stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        for (manifest, id) in found {
            match manifest {
                Some(Ok(manifest)) => {
                    let kind = if manifest.is_logical() {
                        &mut lineage.dumps
                    } else {
                        &mut lineage.backups
                    };
                    kind.push(manifest.base(&id));
                    manifests.insert(id, manifest);
                }
                Some(Err(why)) => {
                    damage.push(why.clone());
                    lineage.damaged_backups.insert(id, why);
                }
                None if listed.contains(&id) => {
                    lineage.unfinished.extend(self.unfinished(&folder, id).await?)
                }
                None => {}
            }
        }

        let epochs = self.epochs(&folder).await?;
        let extent = extent(&lineage, &epochs.history.clone().unwrap_or_default());
        self.list_log(&folder, &epochs, extent, &mut lineage).await?;
        // The latest epoch's note has the whole history.
        if let Some(mut latest) = lineage.epochs.last_entry().filter(|last| last.get().is_none()) {
            let name = folder.epoch_note(*latest.key());
            match self.document::<EpochNote>(&name).await?.unwrap_or_else(|| Err(missing(&name))) {
                Ok(note) => *latest.get_mut() = Some(note.forks),
                Err(why) => damage.push(why),
            }
        }
        Ok(Contents { folder, lineage, manifests, damage })
    }

    /// `None` for a folder that Holdfast did not make.
    async fn unfinished(&self, folder: &Folder, id: String) -> Result<Option<Unfinished>> {
        let announced = self.document(&format!("{}/{STARTED}", folder.backup(&id))).await?;
        let by_name =
            backup::time_of(&id).map(|started_at| Announcement { started_at, parents: Vec::new() });
        let announced = announced.and_then(Result::ok).or(by_name);
        Ok(announced.map(|Announcement { started_at, parents }| Unfinished {
            id,
            started_at,
            parents,
        }))
    }

    pub(crate) async fn folders(&self, path: &str) -> Result<Vec<String>> {
        let mut names = self.store.folders(path).await.context("cannot list the repository")?;
        names.sort_unstable();
        Ok(names)
    }
}
