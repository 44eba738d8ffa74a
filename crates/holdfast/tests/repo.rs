//! `holdfast repo`, on a repository of format 1 that a real database wrote. Every later build must
//! read it, so it is never written again.
//!
//! It holds PostgreSQL 17 with only the database `postgres`: a base backup, a row, a switchover
//! and two more rows.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// What the server said of the time and the end of its log, after each row.
const ROWS: [(&str, &str); 3] = [
    ("2026-12-25 10:46:56.002563+00", "0/6021808"),
    ("2026-12-25 10:47:13.837757+00", "0/7002D48"),
    ("2026-12-25 10:47:17.982643+00", "0/7003130"),
];

/// A copy of the repository, to damage at will.
struct Copy(TempDir);

impl Copy {
    fn new() -> Self {
        let (original, copy) = (
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1"),
            Copy(TempDir::new().unwrap()),
        );
        assert!(
            Command::new("cp")
                .arg("-r")
                .arg(original)
                .arg(copy.path("store"))
                .status()
                .unwrap()
                .success()
        );
        copy
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn object(&self, part_of_name: &str) -> PathBuf {
        let mut paths = walkdir::WalkDir::new(self.path("store"))
            .into_iter()
            .map(|entry| entry.unwrap().into_path());
        paths.find(|path| path.to_string_lossy().contains(part_of_name)).unwrap()
    }

    /// Its JSON, or else all that it printed.
    fn run(&self, verb: &str, options: &[&str]) -> Result<Value, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_holdfast"));
        command
            .args(["repo", verb, "store", "--key=store/test.key", "--output=json"])
            .args(options);
        let output = command.current_dir(&self.0).output().unwrap();
        match output.status.code() {
            Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
            Some(1) => Err(String::from_utf8([output.stdout, output.stderr].concat()).unwrap()),
            _ => panic!("{output:?}"),
        }
    }

    fn extract(&self, options: &[&str]) -> Result<Value, String> {
        let _ = fs::remove_dir_all(self.path("out"));
        let extracted = self.run("extract", &[&["out"], options].concat());
        assert_eq!(self.path("out").exists(), extracted.is_ok());
        extracted.map(|mut origin| origin["position"].take())
    }
}

#[test]
fn format_1_is_listed_verified_and_extracted_to_the_commit() {
    let copy = Copy::new();
    let window = json!({"lineage": "5f92a68b8e5f", "from": "2026-12-25T10:46:47Z", "until": "2026-12-25T10:47:33Z"});
    assert_eq!(copy.run("list", &[]).unwrap()[0]["windows"], json!([window]));
    assert_eq!(copy.run("verify", &[]), Ok(json!({"backups": 1, "chunks": 31, "problems": []})));
    for (time, position) in ROWS {
        assert_eq!(copy.extract(&["--time", time]).unwrap(), position);
    }
    assert_eq!(copy.extract(&["--position=0/7002D50"]).unwrap(), ROWS[1].1);
    assert_eq!(copy.extract(&["--to=end-of-backup"]).unwrap(), "0/5000120");
    assert_eq!(copy.extract(&[]).unwrap(), "0/7004138");
    assert_eq!(fs::read_to_string(copy.path("out/PG_VERSION")).unwrap(), "17\n");
    assert!(copy.run("extract", &["out"]).unwrap_err().contains("is not empty"));
    assert!(copy.path("out/PG_VERSION").exists());
}

#[test]
fn a_time_that_cannot_be_restored_is_refused_with_the_window() {
    let copy = Copy::new();
    for time in ["2026-12-25T10:46:46Z", "2026-12-25T10:47:34Z", "2026-12-25T10:47:00", "noon"] {
        let error = copy.extract(&["--time", time]).unwrap_err();
        assert!(error.contains("from 2026-12-25T10:46:47Z to 2026-12-25T10:47:33Z"), "{error}");
    }
}

#[test]
fn no_damage_to_an_object_gives_a_short_restore_or_passes_verification() {
    let copy = Copy::new();
    for name in [
        "manifest.json",
        "index.json",
        "part-00000003",
        "2/epoch.json",
        "6000060-0000000006021808",
        "7002c30-0000000007002d48",
    ] {
        let object = copy.object(name);
        let good = fs::read(&object).unwrap();
        let mut flipped = good.clone();
        flipped[good.len() / 2] ^= 1;
        for damaged in [Some(&flipped[..]), Some(&good[..good.len() / 2]), None] {
            damaged
                .map_or_else(|| fs::remove_file(&object), |content| fs::write(&object, content))
                .unwrap();
            assert!(copy.extract(&[]).is_err() && copy.run("verify", &[]).is_err(), "{name}");
        }
        fs::write(object, good).unwrap();
    }
}

#[test]
fn damage_after_the_time_does_not_matter() {
    let copy = Copy::new();
    fs::write(copy.object("7003c20-0000000007003eb8"), "damaged").unwrap();
    assert_eq!(copy.extract(&["--time", ROWS[1].0]).unwrap(), ROWS[1].1);
    assert!(copy.extract(&["--time=2026-12-25T10:47:33Z"]).unwrap_err().contains("is damaged"));
}

#[test]
fn the_key_is_read_as_editors_save_it_and_a_wrong_one_is_named() {
    let copy = Copy::new();
    let (file, key) =
        (copy.path("store/test.key"), fs::read_to_string(copy.path("store/test.key")).unwrap());
    for saved in [format!("\u{feff}{}", key.replace('\n', "\r\n")), key.replace('\n', "\r")] {
        fs::write(&file, saved).unwrap();
        assert!(copy.run("verify", &[]).is_ok());
    }
    fs::write(&file, "AGE-SECRET-KEY-1YP9QHCMRSS8S5PZ6E09HKCW9D5NNNT5EXFZMKRK8T2SSPSCT38FQ5AXWZG")
        .unwrap();
    for error in [copy.extract(&[]), copy.run("verify", &[])].map(Result::unwrap_err) {
        assert!(error.contains("wrong key: the backup needs the identity of age1spyj"), "{error}");
    }
}
