//! Backups that build on each other.

use std::collections::BTreeMap;
use std::fs;

use holdfast_repo::{Description, Manifest, Meter, Repository, store};
use proptest::prelude::*;
use tempfile::TempDir;

const BLOCK: usize = 8192;

type Files = BTreeMap<String, Vec<u8>>;

struct Chain {
    root: TempDir,
    repository: Repository,
    runtime: tokio::runtime::Runtime,
}

impl Chain {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let repository = Repository::new(store::folder(root.path()).unwrap(), None);
        Chain { root, repository, runtime: tokio::runtime::Runtime::new().unwrap() }
    }

    fn back_up(&self, number: usize, files: &Files, longest: u8) -> anyhow::Result<Manifest> {
        self.runtime.block_on(async {
            let mut writer =
                self.repository.begin_backup(&format!("backups/{number}"), longest).await?;
            for (name, content) in files {
                writer.add_bytes(name, content.clone()).await?;
            }
            writer.finish(Description::default()).await
        })
    }

    fn restore(&self, number: usize, manifest: &Manifest) -> anyhow::Result<Files> {
        let (folder, path) = (TempDir::new()?, format!("backups/{number}"));
        self.runtime.block_on(self.repository.restore(
            &path,
            manifest,
            folder.path(),
            &Meter::default(),
        ))?;
        let read = |entry: fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        };
        Ok(fs::read_dir(&folder)?.flatten().map(read).collect())
    }
}

#[derive(Clone, Debug)]
enum Change {
    Remove,
    Resize(usize, u8),
    Write(usize, u8),
}

fn changes() -> impl Strategy<Value = Vec<(u8, Change)>> {
    let place = || {
        (0..4usize, prop_oneof![Just(0), Just(1), 0..BLOCK])
            .prop_map(|(blocks, bytes)| blocks * BLOCK + bytes)
    };
    let change = prop_oneof![
        1 => Just(Change::Remove),
        3 => (place(), 0..2u8).prop_map(|(size, fill)| Change::Resize(size, fill)),
        2 => (place(), 0..3u8).prop_map(|(at, byte)| Change::Write(at, byte)),
    ];
    prop::collection::vec((0..3u8, change), 0..6)
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(40))]

    #[test]
    fn each_backup_of_a_bounded_chain_restores_exactly(rounds in prop::collection::vec(changes(), 1..8), longest in 1..6u8) {
        let (chain, mut files) = (Chain::new(), Files::new());
        for (number, round) in rounds.into_iter().enumerate() {
            for (name, change) in round {
                let content = files.entry(name.to_string()).or_default();
                match change {
                    Change::Remove => drop(files.remove(&name.to_string())),
                    Change::Resize(size, fill) => content.resize(size, fill),
                    Change::Write(at, byte) => content.get_mut(at).into_iter().for_each(|old| *old = byte),
                }
            }
            let manifest = chain.back_up(number, &files, longest).unwrap();
            prop_assert_eq!(manifest.parents.len(), number % (usize::from(longest) + 1));
            prop_assert!(chain.restore(number, &manifest).unwrap() == files, "backup {} differs", number);
        }
    }
}

#[test]
fn only_changed_blocks_are_stored_also_past_the_first_page_of_hashes() {
    let chain = Chain::new();
    // Each of these takes a hash, and the large file's start near the end of the first page.
    let mut files =
        Files::from([("a".into(), vec![0; 65_000 * BLOCK]), ("b".into(), vec![1; 2000 * BLOCK])]);
    chain.back_up(0, &files, 1).unwrap();
    files.get_mut("b").unwrap()[1999 * BLOCK] = 2;
    let manifest = chain.back_up(1, &files, 1).unwrap();
    let names = fs::read_dir(chain.root.path().join("backups/1"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    let count = |prefix| names.iter().filter(|name| name.starts_with(prefix)).count();
    assert_eq!(["changes-", "hashes-", "part-"].map(count), [1, 2, 0]);
    assert!(chain.restore(1, &manifest).unwrap() == files);
}

#[test]
fn a_block_that_is_known_to_be_unchanged_is_not_read_and_takes_no_room_in_a_part() {
    let (chain, file) = (Chain::new(), tempfile::NamedTempFile::new().unwrap());
    let mut content = vec![1; 9000 * BLOCK + 5];
    chain.back_up(0, &Files::from([("a".into(), content.clone())]), 2).unwrap();
    let is_named = |block: u64| block % 100 < 2;
    fs::write(&file, vec![2; 9003 * BLOCK]).unwrap();
    let manifest = chain.runtime.block_on(async {
        let mut writer = chain.repository.begin_backup("backups/1", 2).await?;
        writer.add_pages("a", file.reopen()?, None, is_named).await?;
        writer.finish(Description::default()).await
    });

    // The last backup has no block past 9000, so those are read too.
    content.resize(9003 * BLOCK, 2);
    let blocks = (0..).zip(content.chunks_mut(BLOCK));
    blocks.filter(|(number, _)| is_named(*number)).for_each(|(_, block)| block.fill(2));
    let files = Files::from([("a".into(), content)]);
    assert!(chain.restore(1, &manifest.unwrap()).unwrap() == files);
    let changes = |number: u32| {
        let names = fs::read_dir(chain.root.path().join(format!("backups/{number}"))).unwrap();
        names.flatten().filter(|one| one.file_name().to_string_lossy().contains("changes-")).count()
    };
    chain.back_up(2, &files, 2).unwrap();
    assert_eq!([1, 2].map(changes), [2, 0]);
}

#[test]
fn a_broken_chain_fails_its_restore_and_is_not_built_on() {
    let (chain, files) = (Chain::new(), Files::from([("a".into(), vec![1; 10])]));
    chain.back_up(0, &files, 5).unwrap();
    let manifest = chain.back_up(1, &files, 5).unwrap();
    fs::remove_file(chain.root.path().join("backups/0/manifest.json")).unwrap();
    assert!(
        chain.restore(1, &manifest).unwrap_err().to_string().contains("builds on the backup 0")
    );
    assert!(chain.back_up(2, &files, 5).unwrap().parents.is_empty());
}

/// `format-1` is a full backup and an incremental one. It is never written again.
#[test]
fn a_chain_of_format_1_restores_and_can_be_built_on() {
    let chain = Chain::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1/backups");
    let mut copy = std::process::Command::new("cp");
    assert!(copy.args(["-r", fixture]).arg(chain.root.path()).status().unwrap().success());
    let changed = [vec![1; BLOCK], vec![2; BLOCK], vec![1; 5]].concat();
    let files = Files::from([("changed".into(), changed), ("new".into(), vec![3; 7])]);
    let manifest = chain.runtime.block_on(chain.repository.manifest("backups/1")).unwrap();
    assert!(chain.restore(1, &manifest.unwrap().unwrap()).unwrap() == files);

    assert_eq!(chain.back_up(2, &files, 2).unwrap().parents, ["0", "1"]);
    assert!(!chain.root.path().join("backups/2/changes-00000000.zst").exists());
}
