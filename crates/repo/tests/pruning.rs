//! Retention on a store that lists too little, or fails.

mod unreliable;

use std::sync::Arc;

use anyhow::Result;
use holdfast_api::backup::new_id;
use holdfast_api::backup::retention::{Policy, Pruned, Pruning, Rules, Scope};
use holdfast_api::database::Origin;
use holdfast_api::protocol::record::Position;
use holdfast_plan::recovery::History;
use holdfast_repo::{Description, Folder, Meter, Repository};
use jiff::{Timestamp, ToSpan};
use unreliable::{Objects, Unreliable, folder};

const CHUNKS_PER_BACKUP: u64 = 300;

/// Two databases of one name. Each has five backups in chains of two, a log, and an unfinished backup.
async fn history() -> Objects {
    let store = Unreliable::holding(Objects::new());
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

async fn assert_every_backup_is_whole(objects: Objects) {
    let repository = Repository::new(Unreliable::holding(objects), None);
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
    let whole = Unreliable::holding(all.clone());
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
    let short = listings.map(|lists| Unreliable {
        lists: Box::new(move |at, _| lists(at)),
        ..Unreliable::sound(all.clone())
    });
    let failing = (0..45)
        .chain([500])
        .map(|fails_at| Unreliable { fails_at, ..Unreliable::sound(all.clone()) });
    for (case, store) in short.into_iter().chain(failing).map(Arc::new).enumerate() {
        let outcome = keep_two(store.clone(), 1).await;
        assert!(outcome.is_err() || store.fails_at == usize::MAX, "case {case}");
        let left = store.objects();
        assert!(needed.keys().all(|path| left.contains_key(path)), "case {case}");
        assert_every_backup_is_whole(left).await;
    }
}

#[tokio::test]
async fn what_an_unfinished_backup_left_is_swept_once_it_cannot_be_running() {
    let store = Unreliable::holding(history().await);
    assert_eq!(keep_two(store.clone(), 49).await.unwrap().leftovers, 0);
    assert_eq!(keep_two(store.clone(), 51).await.unwrap().leftovers, 1);
    let left: Vec<_> = store.objects().into_keys().filter(|path| path.contains("Z-9/")).collect();
    assert!(left.len() == 1 && left[0].contains("/earlier/"), "{left:?}");
}
