//! Finding out what a repository holds: its databases, their lineages, backups and logs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use holdfast_api::backup;
use holdfast_api::backup::restore::{Address, Goal, Query};
use holdfast_api::database::{Kind, Origin, OriginKind};
use holdfast_plan::recovery::{self, History, Lineage, Unfinished};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::log::EpochNote;
use crate::log_reader::Extent;
use crate::manifest::{Announcement, STARTED};
use crate::{Manifest, Repository};

const READS_AT_ONCE: usize = 16;
const LINEAGES_AT_ONCE: usize = 4;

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
    pub origin: Option<Origin>,
    /// By the backup's ID.
    pub manifests: BTreeMap<String, Manifest>,
    /// Each names a document that is missing or cannot be used.
    pub damage: Vec<String>,
}

/// How much of a lineage to read.
#[derive(Clone, Copy)]
pub(crate) enum Reading<'a> {
    All,
    Outline,
    /// The backups from the newest back to one that suits, and the log from there on.
    For(&'a Query),
}

impl Reading<'_> {
    /// An ID tells when the backup began, by the operator's clock.
    fn may_need(self, id: &str) -> bool {
        let Reading::For(query) = self else { return true };
        match (&query.backup_id, query.goal) {
            (Some(named), _) => named == id,
            (None, Goal::Time(time)) => backup::time_of(id).is_none_or(|began| began <= time),
            _ => true,
        }
    }

    fn has_enough(self, lineage: &mut Lineage, history: &History) -> bool {
        let Reading::For(query) = self else { return false };
        lineage.pass_damage_on();
        lineage.backups.iter().any(|base| {
            history.includes(base.end)
                && recovery::suits(base, query)
                && base.parents.iter().all(|id| lineage.holds(id))
        })
    }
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
        for namespace in self.namespaces().await? {
            for kind in Kind::ALL {
                let names = self.folders(&format!("{namespace}/{kind}")).await?;
                let address = |name| Address { namespace: namespace.clone(), kind, name };
                databases.extend(names.into_iter().map(address));
            }
        }
        Ok(databases)
    }

    pub async fn lineages(&self, database: &Address) -> Result<Vec<Contents>> {
        self.read_lineages(database, Reading::All).await
    }

    /// The same with an [`outline`](Self::outline) of each.
    pub async fn outlines(&self, database: &Address) -> Result<Vec<Contents>> {
        self.read_lineages(database, Reading::Outline).await
    }

    /// The same with only the newest backups and log of each.
    pub async fn lineage_ends(&self, database: &Address) -> Result<Vec<Contents>> {
        let end = Query::new(database.clone(), Goal::EndOfLog);
        self.read_lineages(database, Reading::For(&end)).await
    }

    /// The top folders. Each stands for a namespace, or is somebody else's.
    pub async fn namespaces(&self) -> Result<Vec<String>> {
        self.folders("").await
    }

    pub(crate) async fn read_lineages(
        &self,
        database: &Address,
        reading: Reading<'_>,
    ) -> Result<Vec<Contents>> {
        let read = |lineage| {
            self.read_contents(Folder { database: database.clone(), lineage }, &[], reading)
        };
        let reads = Vec::from_iter(self.folders(&database.folder()).await?.into_iter().map(read));
        let mut lineages: Vec<_> =
            futures::stream::iter(reads).buffered(LINEAGES_AT_ONCE).try_collect().await?;
        lineages.sort_by_key(|contents| contents.lineage.created_at);
        Ok(lineages)
    }

    pub async fn contents(&self, folder: Folder) -> Result<Contents> {
        self.read_contents(folder, &[], Reading::All).await
    }

    /// The same in little memory, since one chunk stands for each unbroken run of them. That is
    /// enough to tell the windows, and no use for a restore.
    pub async fn outline(&self, folder: Folder) -> Result<Contents> {
        self.read_contents(folder, &[], Reading::Outline).await
    }

    /// Also looks for the backups in `known`, whether or not the store lists them.
    pub(crate) async fn read_contents(
        &self,
        folder: Folder,
        known: &[String],
        reading: Reading<'_>,
    ) -> Result<Contents> {
        let mut lineage = Lineage { id: folder.lineage.clone(), ..Lineage::default() };
        let mut damage = Vec::new();
        let missing = |name: &str| format!("{name} is missing");

        let (note, backups) = (folder.note(), folder.backup(""));
        let (note, listed, epochs) = tokio::try_join!(
            self.document::<LineageNote>(&note),
            self.folders(&backups),
            self.epochs(&folder)
        )?;
        let (history, mut origin) = (epochs.history.clone().unwrap_or_default(), None);
        match note.unwrap_or_else(|| Err(missing(&folder.note()))) {
            Ok(note) => {
                (lineage.created_at, origin) = (Some(note.created_at), Some(note.origin));
                (lineage.follows, lineage.ancestors) = (note.follows, note.ancestors);
            }
            Err(why) => damage.push(why),
        }

        let mut manifests = BTreeMap::new();
        let read = async |id: String| anyhow::Ok((self.backup(&folder.backup(&id)).await?, id));
        let mut ids = Vec::from_iter(BTreeSet::from_iter(listed.iter().chain(known).cloned()));
        ids.retain(|id| reading.may_need(id));
        for batch in ids.rchunks(READS_AT_ONCE) {
            for (backup, id) in try_join_all(batch.iter().cloned().map(read)).await? {
                match backup {
                    Some(Ok((manifest, base))) => {
                        match manifest.is_logical() {
                            true => lineage.dumps.push(base),
                            false => lineage.backups.push(base),
                        }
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
            if reading.has_enough(&mut lineage, &history) {
                break;
            }
        }
        for backups in [&mut lineage.backups, &mut lineage.dumps] {
            backups.sort_by(|one, other| one.id.cmp(&other.id));
        }
        lineage.pass_damage_on();

        let extent = match reading {
            Reading::All => Extent::default(),
            Reading::Outline => Extent { from: 0, is_outline: true },
            Reading::For(query) => Extent::around(recovery::needed_from(&lineage, &history, query)),
        };
        self.list_log(&folder, &epochs, extent, &mut lineage).await?;
        // The latest epoch's note has the whole history.
        if let Some(mut latest) = lineage.epochs.last_entry().filter(|last| last.get().is_none()) {
            let name = folder.epoch_note(*latest.key());
            match self.document::<EpochNote>(&name).await?.unwrap_or_else(|| Err(missing(&name))) {
                Ok(note) => *latest.get_mut() = Some(note.forks),
                Err(why) => damage.push(why),
            }
        }
        Ok(Contents { folder, lineage, origin, manifests, damage })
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
