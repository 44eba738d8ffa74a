//! Removing backups and log. Whatever step it stops at, no backup has a manifest and lacks a part.

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, TryStreamExt};
use holdfast_api::backup::retention::{Pruned, Pruning, Scope};
use holdfast_plan::recovery::Lineage;
use holdfast_plan::retention::{self, Removal};
use jiff::Timestamp;

use crate::catalog::Reading;
use crate::log::EpochNote;
use crate::manifest::{CHILD, Child, MANIFEST, STARTED};
use crate::{Folder, Repository};

const DELETES_AT_ONCE: usize = 16;

impl Repository {
    /// Reads all that it decides on first, so that a failed listing removes nothing.
    pub async fn prune(&self, pruning: &Pruning) -> Result<Pruned> {
        let folder =
            |lineage: &str| Folder { database: pruning.database.clone(), lineage: lineage.into() };
        let known = |lineage: &str| -> Vec<String> {
            pruning.known.iter().filter(|(of, _)| of == lineage).map(|(_, id)| id.clone()).collect()
        };
        let read = async |id: &str| {
            anyhow::Ok(self.read_contents(folder(id), &known(id), Reading::All).await?.lineage)
        };

        let mut lineages = vec![read(&pruning.lineage).await?];
        // Without the latest history, a backup that a failover discarded could pass for a good one.
        let note =
            self.document::<EpochNote>(&folder(&pruning.lineage).epoch_note(pruning.epoch)).await?;
        lineages[0]
            .epochs
            .extend(note.map(|note| (pruning.epoch, note.ok().map(|note| note.forks))));
        let removals = match &pruning.scope {
            Scope::Backup(id) => {
                retention::plan_one(&lineages[0], id, Timestamp::now()).map(|one| vec![one])
            }
            Scope::Expired(rules) => {
                for ancestor in lineages[0].ancestors.clone() {
                    lineages.push(read(&ancestor).await?);
                }
                retention::plan(&lineages, &pruning.lineage, rules)
            }
        };

        let mut pruned = Pruned::default();
        for removal in removals.map_err(|why| anyhow!(why))? {
            let Some(lineage) = lineages.iter().find(|one| one.id == removal.lineage) else {
                continue;
            };
            self.remove(&folder(&lineage.id), lineage, &removal).await?;
            pruned.backups += removal.backups.len();
            pruned.leftovers += removal.leftovers.len();
            pruned.chunks += removal.chunks.len();
            let known = known(&lineage.id).into_iter();
            pruned
                .gone
                .extend(known.filter(|id| removal.backups.contains(id) || !lineage.holds(id)));
        }
        Ok(pruned)
    }

    async fn remove(&self, folder: &Folder, lineage: &Lineage, removal: &Removal) -> Result<()> {
        for id in &removal.backups {
            self.check_childless(folder, id).await?;
            self.delete(format!("{}/{MANIFEST}", folder.backup(id))).await?;
        }
        for id in removal.backups.iter().chain(&removal.leftovers) {
            self.remove_backup(&folder.backup(id)).await?;
        }
        self.delete_chunks(folder, &removal.chunks).await?;
        if removal.whole {
            for note in [Folder::quiet_note, Folder::epoch_note] {
                self.delete_all(lineage.epochs.keys().map(|epoch| note(folder, *epoch)).collect())
                    .await?;
            }
            self.delete(folder.damage_note()).await?;
            self.delete(folder.note()).await?;
        }
        Ok(())
    }

    async fn check_childless(&self, folder: &Folder, id: &str) -> Result<()> {
        let child = self.document(&format!("{}/{CHILD}", folder.backup(id))).await?;
        if let Some(Ok(Child { id: child })) = child {
            let is_gone = !matches!(self.manifest(&folder.backup(&child)).await?, Some(Ok(_)));
            ensure!(
                is_gone,
                "{id} stays, since {child} builds on it, which the store did not list"
            );
        }
        Ok(())
    }

    /// Empties the folder of a backup, unless a direct read finds its manifest.
    pub(crate) async fn remove_backup(&self, path: &str) -> Result<()> {
        if self.manifest(path).await?.is_some() {
            return Ok(());
        }
        let mut names = Vec::new();
        let mut note =
            |name: &str, _| names.extend((name != STARTED).then(|| format!("{path}/{name}")));
        self.store.list(path, &mut note).await.with_context(|| format!("cannot list {path}"))?;
        self.delete_all(names).await?;
        self.delete(format!("{path}/{STARTED}")).await
    }

    pub(crate) async fn delete_all(&self, names: Vec<String>) -> Result<()> {
        let deletes = futures::stream::iter(names).map(|name| self.delete(name));
        deletes.buffered(DELETES_AT_ONCE).try_collect().await
    }

    async fn delete(&self, name: String) -> Result<()> {
        self.store.delete(&name).await.with_context(|| format!("cannot delete {name}"))
    }
}
