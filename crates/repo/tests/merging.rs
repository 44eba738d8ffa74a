//! Merging the log, while it is written and read, on a store that fails.

mod unreliable;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::TryStreamExt;
use holdfast_api::backup::new_id;
use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::database::Origin;
use holdfast_api::protocol::record::{Epoch, Position};
use holdfast_plan::recovery::{Base, Chunk, History, Tier};
use holdfast_repo::{
    CHUNKS_PER_MERGE, Description, Follower, Key, LARGEST_CHUNK, Merger, Meter, Recovery,
    Repository,
};
use jiff::{Timestamp, ToSpan};
use unreliable::{Objects, Unreliable, folder};

/// The bytes of log in each chunk.
const STEP: u64 = 10;
const KEY: &str = include_str!("../../holdfast/tests/format-1/test.key");

/// The log that an epoch writes at these offsets.
fn log(epoch: Epoch, offsets: Range<u64>) -> Vec<u8> {
    offsets.map(|offset| (offset % 251 + epoch) as u8).collect()
}

/// A primary, and the archive that it writes.
struct Archive {
    repository: Repository,
    history: History,
    end: u64,
    time: Timestamp,
}

impl Archive {
    async fn begin(store: Arc<Unreliable>, key: Option<Key>) -> Self {
        let repository = Repository::new(store, key);
        let history = History { epoch: 1, forks: Vec::new() };
        repository.begin_lineage(&folder("own"), &Origin::default(), &[]).await.unwrap();
        repository.begin_epoch(&folder("own"), &history).await.unwrap();
        let archive = Archive { repository, history, end: 0, time: Timestamp::now() + 1.hour() };
        archive.back_up().await;
        archive
    }

    async fn back_up(&self) {
        let path = folder("own").backup(&new_id(self.time, "0"));
        let mut writer = self.repository.begin_backup(&path, 0).await.unwrap();
        writer.add_bytes("file", vec![1]).await.unwrap();
        let (epoch, log_end) = (self.history.epoch, self.end);
        writer.finish(Description { epoch, log_end, ..Description::default() }).await.unwrap();
    }

    async fn put(&mut self, length: u64, content: Vec<u8>) {
        let start = Position { epoch: self.history.epoch, offset: self.end };
        (self.end, self.time) = (self.end + length, self.time + 2.seconds());
        self.repository
            .put_chunk(&folder("own"), start, self.end, self.time, content)
            .await
            .unwrap();
    }

    async fn ship(&mut self, chunks: u64) {
        for _ in 0..chunks {
            self.put(STEP, log(self.history.epoch, self.end..self.end + STEP)).await;
        }
    }

    async fn fail_over(&mut self, at: u64) {
        self.history.forks.push(Position { epoch: self.history.epoch, offset: at });
        (self.history.epoch, self.end) = (self.history.epoch + 1, at);
        self.repository.begin_epoch(&folder("own"), &self.history).await.unwrap();
    }

    fn merger(&self) -> Merger {
        Merger::new(self.repository.clone(), folder("own"), self.history.clone())
    }

    async fn merge(&self) {
        assert_eq!(self.merger().catch_up().await.unwrap(), [""; 0]);
    }

    async fn chunks(&self, tier: Tier) -> Vec<Chunk> {
        let chunks = self.repository.contents(folder("own")).await.unwrap().lineage.chunks;
        chunks.into_iter().filter(|chunk| chunk.tier == tier).collect()
    }

    /// The same archive in another store.
    fn on(&self, store: Arc<Unreliable>) -> Self {
        let repository = Repository::new(store, self.repository.key().cloned());
        Archive { repository, history: self.history.clone(), ..*self }
    }

    async fn assert_whole(&self) {
        assert!(read(&plan(&self.repository, Goal::EndOfLog).await).await == log(1, 0..self.end));
    }
}

async fn plan(repository: &Repository, goal: Goal) -> Recovery {
    let query = Query::new(folder("own").database, goal);
    let planned = repository.plan(&query, |offset| offset.to_string()).await.unwrap();
    planned.map_err(|refusal| format!("{refusal:?}")).unwrap()
}

async fn read(recovery: &Recovery) -> Vec<u8> {
    recovery.bytes_from(0).map_ok(|(_, bytes)| bytes).try_concat().await.unwrap()
}

async fn unmerged(chunks: u64) -> (Arc<Unreliable>, Archive) {
    let store = Unreliable::holding(Objects::new());
    let mut archive = Archive::begin(store.clone(), None).await;
    archive.ship(chunks).await;
    (store, archive)
}

#[tokio::test]
async fn hours_of_steady_commits_leave_few_objects_and_restore_to_any_position() {
    let (_, mut archive) = unmerged(0).await;
    let mut merger = archive.merger();
    for _ in 0..3 * 1800 / CHUNKS_PER_MERGE {
        archive.ship(CHUNKS_PER_MERGE).await;
        assert!(archive.chunks(Tier::Single).await.len() < 150);
        merger.catch_up().await.unwrap();
    }
    assert_eq!(archive.chunks(Tier::Final).await.len(), 3);
    assert!(archive.chunks(Tier::Interim).await.len() <= 16);
    archive.assert_whole().await;
    for end in [1, 10, 12_345, archive.end - 1] {
        assert!(
            read(&plan(&archive.repository, Goal::Position(end)).await).await == log(1, 0..end)
        );
    }

    let recovery = plan(&archive.repository, Goal::Position(25)).await;
    let pieces = recovery.log_from(5).map_ok(|(piece, content)| (piece.start, piece.end, content));
    let expected = [(5, 10, log(1, 0..10)), (10, 20, log(1, 10..20)), (20, 25, log(1, 20..30))];
    assert_eq!(pieces.try_collect::<Vec<_>>().await.unwrap(), expected);
}

#[tokio::test]
async fn a_search_for_a_time_begins_before_it() {
    let (_, mut archive) = unmerged(0).await;
    let (mut merger, mut marks) = (archive.merger(), Vec::new());
    for _ in 0..40 {
        archive.ship(7).await;
        marks.push((archive.time, archive.end));
        merger.catch_up().await.unwrap();
    }
    for (time, end) in marks {
        let plan = plan(&archive.repository, Goal::Time(time - 1.second())).await.plan;
        assert!(plan.search_from.unwrap() <= end - STEP && plan.end == archive.end);
    }
}

#[tokio::test]
async fn a_merge_that_stops_at_any_step_loses_nothing_and_is_finished_by_the_next() {
    let (store, archive) = unmerged(100).await;
    for fails_at in 0.. {
        let failing = Arc::new(Unreliable { fails_at, ..Unreliable::sound(store.objects()) });
        let _ = archive.on(failing.clone()).merger().catch_up().await;
        let left = archive.on(Unreliable::holding(failing.objects()));
        left.assert_whole().await;
        left.merge().await;
        left.assert_whole().await;
        assert_eq!(left.chunks(Tier::Single).await.len(), 8, "call {fails_at}");
        if failing.calls.load(Ordering::Relaxed) <= fails_at {
            break;
        }
    }
}

#[tokio::test]
async fn a_restore_that_was_planned_before_the_merges_finds_its_log_again() {
    let (_, mut archive) = unmerged(100).await;
    let of_singles = plan(&archive.repository, Goal::Position(995)).await;
    archive.merge().await;
    let of_interims = plan(&archive.repository, Goal::Position(995)).await;
    assert!(read(&of_singles).await == log(1, 0..995));
    archive.fail_over(archive.end).await;
    archive.merge().await;
    assert_eq!(archive.chunks(Tier::Interim).await, []);
    assert!(
        read(&of_singles).await == log(1, 0..995) && read(&of_interims).await == log(1, 0..995)
    );
}

#[tokio::test]
async fn a_listing_that_misses_a_merged_chunk_and_its_sources_is_made_again() {
    let (store, mut archive) = unmerged(0).await;
    for _ in 0..3 {
        archive.ship(100).await;
        archive.merge().await;
    }
    for missed in archive.chunks(Tier::Interim).await {
        let (name, misses) = (format!("{:016x}-", missed.start), AtomicUsize::new(0));
        let lists = move |_, other: &str| {
            !other.starts_with(&name) || misses.fetch_add(1, Ordering::Relaxed) > 0
        };
        let racing = Unreliable { lists: Box::new(lists), ..Unreliable::sound(store.objects()) };
        let outline = archive.on(Arc::new(racing)).repository.outline(folder("own")).await.unwrap();
        let spans = outline.lineage.spans(&archive.history);
        assert_eq!(
            Vec::from_iter(spans.iter().map(|span| (span.start, span.end))),
            [(0, archive.end)]
        );
    }
}

#[tokio::test]
async fn two_mergers_a_standby_and_restores_work_at_once() {
    let (store, mut archive) = unmerged(0).await;
    let reader = archive.on(store);
    let (mut one, mut other) = (archive.merger(), archive.merger());
    let (mut follower, mut followed) =
        (Follower::new(reader.repository.clone(), folder("own")), Vec::new());
    for round in 0..60 {
        archive.ship(37).await;
        let (end, position) = (archive.end, Position { epoch: 1, offset: followed.len() as u64 });
        let restore = async { read(&plan(&reader.repository, Goal::Position(end)).await).await };
        let follow = async {
            // It falls behind now and then.
            if round % 5 == 4 {
                let tail = follower.tail(position, 0).await.unwrap();
                let bytes = follower.read(&tail).map_ok(|(_, bytes)| bytes);
                followed.extend(bytes.try_concat().await.unwrap());
            }
        };
        let (first, (), second, restored, ()) =
            tokio::join!(one.catch_up(), archive.ship(3), other.catch_up(), restore, follow);
        assert!(first.and(second).is_ok() && restored == log(1, 0..end));
    }
    assert!(followed.len() as u64 >= archive.end - 3 * STEP);
    assert!(followed == log(1, 0..followed.len() as u64));
    assert!(archive.chunks(Tier::Single).await.len() < 150);
}

#[tokio::test]
async fn where_deleting_is_forbidden_each_chunk_is_merged_once_and_restores_read_the_merged() {
    let store = Arc::new(Unreliable { deletes: false, ..Unreliable::sound(Objects::new()) });
    let mut archive = Archive::begin(store.clone(), None).await;
    let mut merger = archive.merger();
    for _ in 0..125 {
        archive.ship(CHUNKS_PER_MERGE).await;
        merger.catch_up().await.unwrap();
    }
    assert!(store.calls.load(Ordering::Relaxed) < 2000 * 9 / 4);
    let before = store.objects();
    archive.merge().await;
    assert!(store.objects() == before);
    assert!(plan(&archive.repository, Goal::EndOfLog).await.plan.log.len() < 120);
    archive.assert_whole().await;
}

#[tokio::test]
async fn an_epoch_is_merged_up_to_its_fork_and_what_a_failover_discarded_is_not_restored() {
    let (_, mut archive) = unmerged(120).await;
    archive.merge().await;
    archive.fail_over(1005).await;
    archive.ship(5).await;
    archive.fail_over(archive.end - 15).await;
    archive.ship(2).await;
    archive.merge().await;
    let merged = archive.chunks(Tier::Final).await;
    assert_eq!(Vec::from_iter(merged.iter().map(|one| (one.epoch, one.end))), [(2, 1035)]);
    let expected = [log(1, 0..1005), log(2, 1005..1040), log(3, 1040..1060)].concat();
    assert!(read(&plan(&archive.repository, Goal::EndOfLog).await).await == expected);
}

#[tokio::test]
async fn a_large_or_damaged_chunk_stays_and_the_rest_is_merged_around_it() {
    let (store, mut archive) = unmerged(5).await;
    let noise = |at: u64| twox_hash::XxHash64::oneshot(0, &at.to_le_bytes()).to_le_bytes();
    archive.put(1 << 20, (0..1 << 17).flat_map(noise).collect()).await;
    archive.ship(120).await;
    let damaged = archive.chunks(Tier::Single).await[10];
    let name = format!("/{:016x}-", damaged.start);
    let name = store.objects().into_keys().find(|path| path.contains(&name)).unwrap();
    store.objects.lock().unwrap().insert(name.clone(), "rot".into());

    let said = archive.merger().catch_up().await.unwrap();
    assert_eq!(said, [format!("{name} is damaged: its SHA-256 has changed")]);
    let singles = archive.chunks(Tier::Single).await;
    assert!(singles.len() == 10 && singles[0].start == 5 * STEP && singles[1] == damaged);
    let contents = archive.repository.contents(folder("own")).await.unwrap();
    assert_eq!(
        archive.repository.verify(&contents, &Meter::default(), |at| at.to_string()).await,
        said
    );
    for goal in [Goal::EndOfLog, Goal::Position(damaged.start + 1)] {
        let recovery = plan(&archive.repository, goal).await;
        let error = recovery.bytes_from(0).try_for_each(async |_| Ok(())).await.unwrap_err();
        assert_eq!(error.to_string(), said[0]);
    }
}

#[tokio::test]
async fn sources_that_are_put_back_beside_a_damaged_merged_chunk_are_read_and_merged_anew() {
    let (store, archive) = unmerged(100).await;
    let (mut objects, before) =
        (store.objects(), archive.repository.contents(folder("own")).await.unwrap());
    archive.merge().await;
    let merged = store.objects().into_keys().find(|path| path.contains(".interim.")).unwrap();
    objects.insert(merged.clone(), "rot".into());
    let damage = [format!("{merged} is damaged: its SHA-256 has changed")];

    // A check that was begun before the merge reads the merged chunk in place of its sources.
    store.objects.lock().unwrap().insert(merged, "rot".into());
    assert_eq!(
        archive.repository.verify(&before, &Meter::default(), |at| at.to_string()).await,
        damage
    );

    let archive = archive.on(Unreliable::holding(objects));
    archive.assert_whole().await;
    assert_eq!(archive.merger().catch_up().await.unwrap(), damage);
    assert_eq!(archive.chunks(Tier::Single).await.len(), 8);
    archive.assert_whole().await;
}

#[tokio::test]
async fn chunks_that_are_large_only_once_unpacked_stay_as_they_are() {
    let (_, mut archive) = unmerged(3).await;
    archive.put(1, vec![0; 3 << 20]).await;
    archive.ship(100).await;
    archive.merge().await;
    assert_eq!(archive.chunks(Tier::Single).await[0].start, 3 * STEP);
    assert_eq!(archive.chunks(Tier::Single).await.len(), 1 + 8);
}

#[tokio::test]
async fn a_merged_chunk_is_final_once_it_holds_2_mib() {
    let (_, mut archive) = unmerged(0).await;
    for _ in 0..110 {
        archive.put(1 << 18, log(1, archive.end..archive.end + (1 << 18))).await;
    }
    archive.merge().await;
    let merged = archive.chunks(Tier::Final).await;
    assert_eq!(
        Vec::from_iter(merged.iter().map(|one| (one.start, one.end))),
        [(0, 2 << 20), (2 << 20, 4 << 20)]
    );
    archive.assert_whole().await;
}

#[tokio::test]
async fn a_restore_lists_none_of_the_log_long_before_its_backup_unless_it_needs_that() {
    let (store, mut archive) = unmerged(50).await;
    archive.put(2 * LARGEST_CHUNK, Vec::new()).await;
    archive.ship(1).await;
    archive.back_up().await;
    archive.ship(3).await;
    let listed = Arc::new(AtomicUsize::new(0));
    let counted = listed.clone();
    let lists = move |_, name: &str| {
        counted.fetch_add(name.ends_with(".zst").into(), Ordering::Relaxed);
        true
    };
    let store = Unreliable { lists: Box::new(lists), ..Unreliable::sound(store.objects()) };
    let repository = Repository::new(Arc::new(store), None);
    let restored = read(&plan(&repository, Goal::EndOfLog).await).await;
    assert!(restored == log(1, archive.end - 3 * STEP..archive.end));
    assert_eq!(listed.load(Ordering::Relaxed), 4);
    assert!(read(&plan(&repository, Goal::Position(123)).await).await == log(1, 0..123));
}

/// `format-2` has a chunk of each tier, encrypted. It is never written again.
#[tokio::test]
async fn a_log_of_format_2_restores() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-2");
    let store = holdfast_repo::store::folder(root.as_ref()).unwrap();
    let repository = Repository::new(store, Some(Key::parse(KEY).unwrap())).read_only();
    let recovery = plan(&repository, Goal::EndOfLog).await;
    let tiers = Vec::from_iter(recovery.plan.log[..3].iter().map(|piece| piece.chunk.tier));
    assert_eq!(tiers, [Tier::Final, Tier::Interim, Tier::Single]);
    assert!(read(&recovery).await == [log(1, 0..30), log(2, 30..990)].concat());

    assert_eq!(recovery.plan.time.unwrap().to_string(), "2027-01-02T19:00:00Z");
    assert_eq!(recovery.plan.base.proven_at().unwrap().to_string(), "2027-01-02T18:40:00Z");
    let outline = repository.outlines(&folder("own").database).await.unwrap().remove(0).lineage;
    let spans = outline.spans(&recovery.plan.history);
    assert_eq!(Vec::from_iter(spans.iter().map(|span| span.end)), [970, 990]);
}

/// `cargo xtask test --unit` leaves these out, since it installs nothing.
mod standard_tools {
    #[test]
    fn age_zstd_and_tar_open_a_merged_chunk() {
        let script = "age -d -i ../holdfast/tests/format-1/test.key tests/format-2/*/*/*/*/log/*1/*.tar.zst.age \
                      | zstd -d | tar xO";
        let mut shell = std::process::Command::new("bash");
        let output = shell.args(["-eo", "pipefail", "-c", script]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.stdout, super::log(1, 0..30));
    }
}

#[tokio::test]
async fn a_chunk_that_fails_a_drill_ends_the_window_and_leaves_the_backup_sound() {
    let (store, archive) = unmerged(5).await;
    let name = store.objects().into_keys().filter(|name| name.contains("/log/")).nth(2).unwrap();
    let intact = store.objects.lock().unwrap().insert(name.clone(), "rot".into()).unwrap();
    let recovery = plan(&archive.repository, Goal::EndOfLog).await;
    let failure = recovery.bytes_from(0).try_collect::<Vec<_>>().await.unwrap_err();
    let (repository, base) = (&archive.repository, &recovery.plan.base);
    repository.note_drill(&folder("own"), base, Some(&failure)).await.unwrap();

    let lineage = repository.outline(folder("own")).await.unwrap().lineage;
    let spans = lineage.spans(&archive.history).into_iter().map(|span| (span.start, span.end));
    assert_eq!(Vec::from_iter(spans), [(0, 20), (30, 50)]);
    assert!(lineage.backups[0].is_sound() && lineage.backups[0].drilled_at.is_none());
    store.objects.lock().unwrap().insert(name, intact);
    archive.assert_whole().await;
    repository.note_drill(&folder("own"), base, None).await.unwrap();
    let lineage = repository.outline(folder("own")).await.unwrap().lineage;
    assert_eq!(lineage.spans(&archive.history).len(), 1);
}

#[tokio::test]
async fn a_missing_attachment_ends_the_window_at_its_chunk() {
    let (_, archive) = unmerged(3).await;
    let (recovery, own) = (plan(&archive.repository, Goal::EndOfLog).await, folder("own"));
    let failure = recovery.attachment(&recovery.plan.log[1].chunk, 1).await.unwrap_err();
    archive.repository.note_drill(&own, &recovery.plan.base, Some(&failure)).await.unwrap();
    let spans = archive.repository.outline(own).await.unwrap().lineage.spans(&archive.history);
    assert_eq!(Vec::from_iter(spans.iter().map(|span| span.end)), [10, 30]);
}

#[tokio::test]
async fn nothing_builds_on_a_chain_whose_full_backup_has_failed_its_drill() {
    let (_, archive) = unmerged(0).await;
    let parents = async |id: &str| {
        let mut writer =
            archive.repository.begin_backup(&folder("own").backup(id), 6).await.unwrap();
        writer.add_bytes("file", vec![1]).await.unwrap();
        writer.finish(Description::default()).await.unwrap().parents
    };
    let full = Base { id: parents("a").await.remove(0), ..Base::default() };
    let failure = holdfast_repo::Damaged("a page".into()).into();
    archive.repository.note_drill(&folder("own"), &full, Some(&failure)).await.unwrap();
    assert_eq!(parents("b").await, [""; 0]);
}
