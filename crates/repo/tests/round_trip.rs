//! Backups written to a folder, and read back by Holdfast and by the standard tools.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use age::secrecy::ExposeSecret;
use holdfast_net::Authority;
use holdfast_repo::store::{self, Patience, volume};
use holdfast_repo::{Description, Key, Meter, Repository};
use tempfile::TempDir;

const BACKUP: &str = "ns/Postgres/db/lineage/backups/1";

#[allow(deprecated, reason = "this is the kind of key that age-keygen makes")]
fn identity() -> String {
    let key = age::x25519::Identity::generate();
    format!("# public key: {}\r\n{}\r\n", key.to_public(), key.to_string().expose_secret())
}

/// Files around the sizes at which blocks and parts are cut, and more than a part may hold open.
fn files() -> BTreeMap<String, Vec<u8>> {
    let content =
        |size: usize| (0..=250).collect::<Vec<u8>>().repeat(size / 251 + 1)[..size].to_vec();
    let sizes = [0, 1, 511, 512, 513, (8 << 20) - 512, 8 << 20, (17 << 20) + 3]
        .into_iter()
        .chain(1000..1300);
    let mut files: BTreeMap<_, _> =
        sizes.map(|size| (format!("data/{size}"), content(size))).collect();
    files.insert(format!("data/{} é'$x", "long".repeat(40)), content(7));
    files
}

struct Fixture {
    root: TempDir,
    identity: Option<String>,
}

impl Fixture {
    fn new(identity: Option<String>) -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("store")).unwrap();
        Fixture { root, identity }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn repository(&self) -> Repository {
        let key = self.identity.as_deref().map(|text| Key::parse(text).unwrap());
        Repository::new(store::folder(&self.path("store")).unwrap(), key)
    }

    async fn back_up(&self, repository: &Repository) {
        let mut writer = repository.begin_backup(BACKUP, 0).await.unwrap();
        writer.add_folder("data").await.unwrap();
        for (number, (name, content)) in files().into_iter().enumerate() {
            let source = self.path(&number.to_string());
            fs::write(&source, content).unwrap();
            writer.add_file(&name, File::open(&source).unwrap()).await.unwrap();
            fs::remove_file(source).unwrap();
        }
        assert_eq!(repository.manifest(BACKUP).await.unwrap(), None);
        writer.finish(Description::default()).await.unwrap();
    }

    async fn restore(&self, repository: &Repository) -> anyhow::Result<()> {
        let _ = fs::remove_dir_all(self.path("out"));
        let manifest = repository.manifest(BACKUP).await?.unwrap().map_err(anyhow::Error::msg)?;
        repository.restore(BACKUP, &manifest, &self.path("out"), &Meter::default()).await
    }
}

fn assert_holds_the_files(folder: &Path) {
    let files = files();
    assert_eq!(fs::read_dir(folder.join("data")).unwrap().count(), files.len());
    for (name, content) in files {
        assert!(fs::read(folder.join(&name)).unwrap() == content, "{name} differs");
    }
}

#[tokio::test]
async fn a_backup_restores_with_and_without_a_key() {
    for identity in [None, Some(identity())] {
        let fixture = Fixture::new(identity);
        fixture.back_up(&fixture.repository()).await;
        fixture.restore(&fixture.repository()).await.unwrap();
        assert_holds_the_files(&fixture.path("out"));
    }
}

#[tokio::test]
async fn a_wrong_or_missing_key_is_named() {
    let mut fixture = Fixture::new(Some(identity()));
    fixture.back_up(&fixture.repository()).await;
    for (identity, expected) in [(Some(identity()), "wrong key"), (None, "is encrypted")] {
        fixture.identity = identity;
        let error = format!("{:#}", fixture.restore(&fixture.repository()).await.unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
    let error = format!("{:#}", Key::parse("hunter2").err().unwrap());
    assert!(error.contains("age-keygen") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn after_a_rotation_the_first_key_encrypts_and_both_decrypt() {
    let (old, new) = (identity(), identity());
    let [mut before, mut after] =
        [old.clone(), format!("{new}{old}")].map(|keys| Fixture::new(Some(keys)));
    for fixture in [&mut before, &mut after] {
        fixture.back_up(&fixture.repository()).await;
        fixture.identity = Some(format!("{new}{old}"));
        fixture.restore(&fixture.repository()).await.unwrap();
    }
    for (key, opens) in [(new, true), (old, false)] {
        after.identity = Some(key);
        assert_eq!(after.restore(&after.repository()).await.is_ok(), opens);
    }
}

#[tokio::test]
async fn a_read_only_repository_takes_no_write() {
    let fixture = Fixture::new(None);
    let error = fixture.repository().read_only().begin_backup(BACKUP, 0).await.err().unwrap();
    assert!(format!("{error:#}").contains("read-only"));
    assert_eq!(fs::read_dir(fixture.path("store")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_flipped_truncated_oversized_or_missing_object_fails_the_restore() {
    let fixture = Fixture::new(None);
    let repository = fixture.repository();
    fixture.back_up(&repository).await;
    for name in ["part-00000001.tar.zst", "index.json.zst", "manifest.json"] {
        let object = fixture.path("store").join(BACKUP).join(name);
        let good = fs::read(&object).unwrap();
        let mut flipped = good.clone();
        flipped[good.len() / 2] ^= 1;
        for damaged in
            [Some(&flipped[..]), Some(&good[..good.len() - 1]), Some(&vec![b' '; 10 << 20]), None]
        {
            if damaged.is_none() && name == "manifest.json" {
                continue;
            }
            damaged
                .map_or_else(|| fs::remove_file(&object), |content| fs::write(&object, content))
                .unwrap();
            let error = fixture.restore(&repository).await.unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
        fs::write(object, good).unwrap();
    }
}

#[tokio::test]
async fn a_file_that_shrinks_while_it_is_read_is_padded() {
    let fixture = Fixture::new(None);
    let repository = fixture.repository();
    fs::write(fixture.path("source"), b"abcdef").unwrap();
    let mut writer = repository.begin_backup(BACKUP, 0).await.unwrap();
    writer.add_file("f", File::open(fixture.path("source")).unwrap()).await.unwrap();
    fs::write(fixture.path("source"), b"abc").unwrap();
    writer.finish(Description::default()).await.unwrap();
    fixture.restore(&repository).await.unwrap();
    assert_eq!(fs::read(fixture.path("out/f")).unwrap(), b"abc\0\0\0");
}

#[tokio::test]
async fn a_served_volume_admits_only_its_own_certificates() {
    holdfast_net::install_crypto();
    let fixture = Fixture::new(None);
    let issue = || Authority::generate().unwrap().issue(&["127.0.0.1".into()]).unwrap();
    let own = issue();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (server, routes) =
        (own.clone(), volume::routes(store::folder(&fixture.path("store")).unwrap()));
    tokio::spawn(async move { server.serve(listener, routes).await });

    let store = volume::connect(&address, &own, Patience::Brief).unwrap();
    let repository = Repository::new(store.clone(), None);
    repository.check_writing("me").await.unwrap();
    fixture.back_up(&repository).await;
    fixture.restore(&repository).await.unwrap();
    assert_holds_the_files(&fixture.path("out"));
    assert_eq!(repository.databases().await.unwrap()[0].to_string(), "ns/db");
    let mut names = Vec::new();
    store.list("ns/Postgres/db", &mut |name, _| names.push(name.to_owned())).await.unwrap();
    assert!(names.is_sorted() && names.contains(&"lineage/backups/1/manifest.json".into()));

    let stranger = holdfast_net::Identity { authority: own.authority, ..issue() };
    let stranger =
        Repository::new(volume::connect(&address, &stranger, Patience::Brief).unwrap(), None);
    assert!(stranger.manifest(BACKUP).await.is_err());
}

/// `cargo xtask test --unit` leaves these out, since it installs nothing.
mod standard_tools {
    use super::*;

    #[tokio::test]
    async fn age_zstd_and_tar_restore_it_without_holdfast() {
        let key =
            Command::new("age-keygen").output().expect("install age, or run `cargo xtask test`");
        let fixture = Fixture::new(Some(String::from_utf8(key.stdout).unwrap()));
        fixture.back_up(&fixture.repository()).await;
        fs::write(fixture.path("key"), fixture.identity.as_ref().unwrap()).unwrap();
        let script = format!(
            "for part in store/{BACKUP}/part-*; do age -d -i key $part; done | zstd -d | tar x"
        );
        let mut shell = Command::new("bash");
        assert!(
            shell
                .args(["-eo", "pipefail", "-c", &script])
                .current_dir(&fixture.root)
                .status()
                .unwrap()
                .success()
        );
        assert_holds_the_files(fixture.root.path());
    }
}
