//! Reading back all that a lineage holds.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures::StreamExt;
use holdfast_plan::recovery::{Chunk, Piece};

use crate::{Contents, Folder, Manifest, Meter, Repository, manifest};

impl Contents {
    /// What [`Repository::verify`] adds to its meter.
    pub fn bytes(&self) -> u64 {
        let backups = self.manifests.values().map(|manifest| manifest.data_bytes);
        let log = self.lineage.chunks.iter().map(|chunk| chunk.end - chunk.start);
        backups.chain(log).fold(0, u64::saturating_add)
    }
}

impl Repository {
    /// Fetches, checks and decodes every object, and returns all that is wrong.
    pub async fn verify(
        &self,
        contents: &Contents,
        meter: &Meter,
        show: impl Fn(u64) -> String,
    ) -> Vec<String> {
        let (Contents { folder, lineage, .. }, mut problems) = (contents, contents.damage.clone());
        for base in lineage.backups.iter().chain(&lineage.dumps) {
            let path = folder.backup(&base.id);
            problems.extend(base.damage.as_ref().map(|why| format!("the backup {path}: {why}")));
        }
        for (id, manifest) in &contents.manifests {
            let path = folder.backup(id);
            if let Err(error) = self.verify_backup(&path, manifest, meter).await {
                problems.push(format!("the backup {path}: {error:#}"));
            }
        }

        // An empty chunk may stand for a quiet note.
        let chunks = lineage.chunks.iter().copied().filter(Chunk::has_content);
        let (chunks, locked): (Vec<_>, Vec<_>) = chunks.partition(|chunk| self.opens(chunk));
        if !locked.is_empty() {
            problems.push(format!(
                "{folder}: wrong key, or none, for {} of the log's chunks",
                locked.len()
            ));
        }
        problems.extend(self.verify_chunks(folder, chunks, meter).await);

        let spans = lineage.history().map(|history| lineage.spans(&history)).unwrap_or_default();
        problems.extend(spans.windows(2).map(|pair| {
            format!(
                "{folder}: the log is missing from {} to {}",
                show(pair[0].end),
                show(pair[1].start)
            )
        }));
        problems
    }

    /// In place of one that has been merged since it was listed, it reads the merged one.
    async fn verify_chunks(
        &self,
        folder: &Folder,
        mut due: Vec<Chunk>,
        meter: &Meter,
    ) -> Vec<String> {
        let read = async |chunk: Chunk| {
            let read =
                self.pieces(folder, Piece { chunk, start: chunk.start, end: chunk.end }).await;
            meter.advance(chunk.end - chunk.start);
            read.err().map(|error| (chunk, format!("{error:#}")))
        };
        let (mut problems, mut seen) = (Vec::new(), BTreeSet::new());
        while !due.is_empty() {
            seen.extend(due.iter().copied());
            let reads =
                futures::stream::iter(due.drain(..)).map(read).buffered(crate::parts_in_flight());
            let failures: Vec<_> = reads.filter_map(std::future::ready).collect().await;
            let now =
                if failures.is_empty() { None } else { self.contents(folder.clone()).await.ok() };
            for (failed, why) in failures {
                match now.as_ref().map(|now| &now.lineage.chunks) {
                    Some(listed) if listed.binary_search(&failed).is_err() => {
                        let holds = |one: &&Chunk| {
                            one.epoch == failed.epoch
                                && (one.start..one.end).contains(&failed.start)
                        };
                        due.extend(listed.iter().filter(holds).filter(|one| seen.insert(**one)));
                    }
                    _ => problems.push(why),
                }
            }
        }
        problems
    }

    async fn verify_backup(&self, path: &str, manifest: &Manifest, meter: &Meter) -> Result<()> {
        self.chain(path, &manifest.parents).await?.map_err(|why| anyhow!(why))?;
        let (index, encrypted) = (self.index(path, manifest).await?, manifest.recipient.is_some());
        for (number, page) in index.hashes.iter().enumerate() {
            let name = format!("{path}/{}", manifest::hashes_name(number, encrypted));
            self.fetch_whole(name, page.clone(), encrypted).await?;
        }
        self.read_parts(path, manifest, Arc::new(index), &Arc::default(), meter).await
    }
}
