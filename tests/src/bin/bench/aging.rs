//! Months of an archive, made on simulated time by the code that stores and merges a primary's chunks.

use std::ops::Range;

use futures::StreamExt;
use holdfast_api::backup::new_id;
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::History;
use holdfast_repo::store::{self, Store};
use holdfast_repo::{CHUNKS_PER_MERGE, Description, Folder, Key, Merger, Repository};
use jiff::{SignedDuration, Timestamp};

pub const CHUNKS_A_DAY: u64 = 43_200;
const PERIOD: SignedDuration = SignedDuration::from_secs(2);
const WEEK: SignedDuration = SignedDuration::from_hours(7 * 24);

/// The log of one lineage, in memory.
pub struct Aging {
    pub store: std::sync::Arc<dyn Store>,
    pub folder: Folder,
    pub history: History,
    /// The most encrypted single chunks that there were at once.
    pub most_unmerged: usize,
}

impl Aging {
    pub fn new(folder: Folder, history: History) -> Self {
        Aging { store: store::in_memory(), folder, history, most_unmerged: 0 }
    }

    /// Ships `offsets` evenly over so many days from `start` on. Each day has the bytes of `wal`.
    pub async fn ship(
        &mut self,
        offsets: Range<u64>,
        start: Timestamp,
        days: u64,
        wal: &[u8],
        key: Option<Key>,
    ) {
        let (repository, count) = (Repository::new(self.store.clone(), key), days * CHUNKS_A_DAY);
        repository.begin_epoch(&self.folder, &self.history).await.unwrap();
        let mut merger = Merger::new(repository.clone(), self.folder.clone(), self.history.clone());
        let reached = |chunks: u64| (offsets.end - offsets.start) * chunks / count;
        for number in 0..count {
            let (from, to) = (reached(number), reached(number + 1));
            let first = (from as usize % wal.len()).min(wal.len() - (to - from) as usize);
            let content = wal[first..][..(to - from) as usize].into();
            let position = Position { epoch: self.history.epoch, offset: offsets.start + from };
            let time = start + PERIOD * (number as i32 + 1);
            let stored =
                repository.put_chunk(&self.folder, position, offsets.start + to, time, content);
            stored.await.unwrap();
            if (number + 1) % CHUNKS_PER_MERGE != 0 {
                continue;
            }
            if repository.key().is_some() {
                let is_single = |name: &&String| !name.contains(".tar") && name.ends_with(".age");
                let singles = self.names().await.iter().filter(is_single).count();
                self.most_unmerged = self.most_unmerged.max(singles);
            }
            merger.catch_up().await.unwrap();
        }
    }

    pub async fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.store.list("", &mut |name, _| names.push(name.to_owned())).await.unwrap();
        names
    }

    pub async fn upload(&self, bucket: &dyn Store) {
        let copy = async |name: String| {
            let content = self.store.get(&name, u64::MAX).await.unwrap().unwrap();
            bucket.put(&name, content).await.unwrap();
        };
        futures::stream::iter(self.names().await).for_each_concurrent(8, copy).await;
    }

    /// Adds so many empty objects, named as merged chunks that fill `offsets` and end before `time`.
    pub async fn pad(&self, bucket: &dyn Store, count: u64, offsets: Range<u64>, time: Timestamp) {
        let reached = |chunks: u64| offsets.start + (offsets.end - offsets.start) * chunks / count;
        let log = format!("{}/log/{:016x}", self.folder, self.history.epoch);
        let add = async |number: u64| {
            let (start, end) = (reached(number), reached(number + 1));
            let time = time.as_millisecond() - (count - number) as i64;
            let name = format!("{log}/{start:016x}-{end:016x}-{time}-{:016x}.tar.zst", 0);
            bucket.put(&name, "".into()).await.unwrap();
        };
        futures::stream::iter(0..count).for_each_concurrent(8, add).await;
    }

    /// Adds an empty backup for each of the weeks before `time`, spread over `offsets`.
    pub async fn back_up(
        &self,
        bucket: &Repository,
        weeks: u64,
        offsets: Range<u64>,
        time: Timestamp,
    ) {
        for week in 0..weeks {
            let id = new_id(time - WEEK * (weeks - week) as i32, "0");
            let mut writer = bucket.begin_backup(&self.folder.backup(&id), 0).await.unwrap();
            let log_end = offsets.start + (offsets.end - offsets.start) * week / weeks;
            let description =
                Description { epoch: self.history.epoch, log_end, ..Description::default() };
            writer.finish(description).await.unwrap();
        }
    }
}
