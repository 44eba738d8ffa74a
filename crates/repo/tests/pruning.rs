//! Retention on a store that lists too little, or fails.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use holdfast_api::backup::new_id;
use holdfast_api::database::{Kind, Origin};
use holdfast_api::record::Position;
use holdfast_api::restore::Address;
use holdfast_api::retention::{Policy, Pruned, Pruning, Rules, Scope};
use holdfast_plan::recovery::History;
use holdfast_repo::store::{Store, Visitor};
use holdfast_repo::{Description, Folder, Meter, Repository};
use jiff::{Timestamp, ToSpan};

const CHUNKS_PER_BACKUP: u64 = 300;

/// A store in memory. It lists the names that `lists` accepts, and fails from call `fails_at` on.
struct Unreliable {
    objects: Mutex<BTreeMap<String, Bytes>>,
    lists: fn(usize) -> bool,
    fails_at: usize,
    calls: AtomicUsize,
}

impl Unreliable {
    fn new(
        objects: BTreeMap<String, Bytes>,
        lists: fn(usize) -> bool,
        fails_at: usize,
    ) -> Arc<Self> {
        Arc::new(Unreliable { objects: objects.into(), lists, fails_at, calls: 0.into() })
    }

    fn call<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Bytes>) -> T) -> Result<T> {
        ensure!(self.calls.fetch_add(1, Ordering::Relaxed) < self.fails_at, "the store is down");
        Ok(work(&mut self.objects.lock().unwrap()))
    }

    fn objects(&self) -> BTreeMap<String, Bytes> {
        self.objects.lock().unwrap().clone()
    }

    fn listing(&self, folder: &str, shown: fn(&str) -> Option<&str>) -> Result<Vec<String>> {
        let prefix = format!("{}/", folder.trim_end_matches('/'));
        let mut names: Vec<String> = self.call(|all| {
            all.keys().filter_map(|path| Some(shown(path.strip_prefix(&prefix)?)?.into())).collect()
        })?;
        names.dedup();
        Ok(names
            .into_iter()
            .enumerate()
            .filter(|(number, _)| (self.lists)(*number))
            .map(|(_, name)| name)
            .collect())
    }
}

#[async_trait]
impl Store for Unreliable {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.call(|all| all.insert(path.into(), content)).map(drop)
    }

    async fn get(&self, path: &str, _: u64) -> Result<Option<Bytes>> {
        self.call(|all| all.get(path).cloned())
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.call(|all| all.remove(path)).map(drop)
    }

    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()> {
        self.listing(folder, |name| Some(name))?.iter().for_each(|name| visit(name));
        Ok(())
    }

    async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        self.listing(folder, |name| Some(name.split_once('/')?.0))
    }
}

fn folder(lineage: &str) -> Folder {
    Folder {
        database: Address { namespace: "ns".into(), kind: Kind::Postgres, name: "db".into() },
        lineage: lineage.into(),
    }
}

/// Two databases of one name. Each has five backups in chains of two, a log, and an unfinished backup.
async fn history() -> BTreeMap<String, Bytes> {
    let store = Unreliable::new(BTreeMap::new(), |_| true, usize::MAX);
    let repository = Repository::new(store.clone(), None);
    for folder in [folder("earlier"), folder("own")] {
        repository.begin_lineage(&folder, &Origin::default(), &[]).await.unwrap();
        repository.begin_epoch(&folder, &History { epoch: 1, forks: Vec::new() }).await.unwrap();
        let begin = async |number: u64, longest| {
            let id = new_id(Timestamp::UNIX_EPOCH, &number.to_string());
            repository.begin_backup(&folder.backup(&id), longest).await.unwrap()
        };
        for number in 0..5 {
            let (mut writer, log_end) = (begin(number, 1).await, number * CHUNKS_PER_BACKUP);
            writer.add_bytes("file", vec![number as u8]).await.unwrap();
            let schedule = Some("nightly".into());
            writer
                .finish(Description { epoch: 1, log_end, schedule, ..Description::default() })
                .await
                .unwrap();
            for offset in log_end..log_end + CHUNKS_PER_BACKUP {
                let start = Position { epoch: 1, offset };
                repository
                    .put_chunk(&folder, start, offset + 1, Timestamp::now(), vec![0])
                    .await
                    .unwrap();
            }
        }
        begin(9, 0).await;
    }
    store.objects()
}

async fn keep_two(store: Arc<Unreliable>, hours_later: i64) -> Result<Pruned> {
    let policies = [("nightly".into(), Policy { count: Some(2), window: None })].into();
    let rules = Rules { now: Timestamp::now() + hours_later.hours(), policies, ..Rules::default() };
    let Folder { database, lineage } = folder("own");
    Repository::new(store, None)
        .prune(&Pruning {
            database,
            lineage,
            epoch: 1,
            known: [].into(),
            scope: Scope::Expired(rules),
        })
        .await
}

async fn assert_every_backup_is_whole(objects: BTreeMap<String, Bytes>) {
    let repository = Repository::new(Unreliable::new(objects, |_| true, usize::MAX), None);
    let mut contents = repository.contents(folder("own")).await.unwrap();
    contents.lineage.chunks.clear();
    assert_eq!(
        repository.verify(&contents, &Meter::default(), |offset| offset.to_string()).await,
        [""; 0]
    );
}

#[tokio::test]
async fn a_short_or_failed_listing_never_costs_what_a_whole_one_keeps() {
    let all = history().await;
    let whole = Unreliable::new(all.clone(), |_| true, usize::MAX);
    let pruned = keep_two(whole.clone(), 1).await.unwrap();
    // The older of the two builds on a third, and the log is kept from the older on.
    assert_eq!(
        (pruned.backups, pruned.leftovers, pruned.chunks),
        (2, 0, 3 * CHUNKS_PER_BACKUP as usize - 1)
    );
    let needed = whole.objects();
    assert!(
        all.keys().filter(|path| path.contains("/earlier/")).all(|path| needed.contains_key(path))
    );

    let listings: [fn(usize) -> bool; 6] =
        [|_| false, |n| n % 2 == 0, |n| n % 2 == 1, |n| n < 3, |n| n >= 3, |n| n < 1000];
    let short = listings.map(|lists| Unreliable::new(all.clone(), lists, usize::MAX));
    let failing =
        (0..45).chain([500]).map(|fails_at| Unreliable::new(all.clone(), |_| true, fails_at));
    for (case, store) in short.into_iter().chain(failing).enumerate() {
        let outcome = keep_two(store.clone(), 1).await;
        assert!(outcome.is_err() || store.fails_at == usize::MAX, "case {case}");
        let left = store.objects();
        assert!(needed.keys().all(|path| left.contains_key(path)), "case {case}");
        assert_every_backup_is_whole(left).await;
    }
}

#[tokio::test]
async fn what_an_unfinished_backup_left_is_swept_once_it_cannot_be_running() {
    let store = Unreliable::new(history().await, |_| true, usize::MAX);
    assert_eq!(keep_two(store.clone(), 49).await.unwrap().leftovers, 0);
    assert_eq!(keep_two(store.clone(), 51).await.unwrap().leftovers, 1);
    let left: Vec<_> = store.objects().into_keys().filter(|path| path.contains("Z-9/")).collect();
    assert!(left.len() == 1 && left[0].contains("/earlier/"), "{left:?}");
}
