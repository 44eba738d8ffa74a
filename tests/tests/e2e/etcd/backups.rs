//! Backups, the archive, drills and restores.

use holdfast_engine::etcd::proto::WatchReply;
use holdfast_tests::Sandbox;
use holdfast_tests::etcd::{Outside, put};
use jiff::Timestamp;
use serde_json::json;
use xtask::lab::images::etcd_program;

#[tokio::test]
async fn a_snapshot_under_writes_and_a_log_across_leaders_restore_every_revision() {
    let sandbox = Sandbox::shared().await;
    let db = sandbox.archived_etcd("kv", json!({})).await;
    let (kv, mut judges) = (db.kv().await, [db.kv_judge().await, db.kv_judge().await]);
    let grant = async |ttl| {
        kv.etcdctl(&["lease", "grant", ttl]).await.unwrap().split(' ').nth(1).unwrap().to_owned()
    };
    let early = grant("3000").await;
    kv.etcdctl(&["put", "leased/early", "x", "--lease", &early]).await.unwrap();

    let backup = db.back_up("b", &["--verify"]).await.unwrap();
    assert_eq!(backup["stored"]["version"], "3.5.16");
    let digest = db.archive().await.unwrap().manifests.pop_last().unwrap().1.description.digest;
    let revision = backup["stored"]["position"].as_str().unwrap().parse().unwrap();
    assert!(digest.unwrap().starts_with(&format!("{} keys", kv.pairs("", revision).await.len())));

    let late = grant("4000").await;
    kv.etcdctl(&["put", "leased/late", "x", "--lease", &late]).await.unwrap();
    let middle = kv.put("moment", "1").await;
    for _ in 0..4 {
        sandbox.holdfast(&["switchover", "kv"]).await.unwrap();
        judges[0].writes_flow().await;
    }
    kv.etcdctl(&["del", "leased/early"]).await.unwrap();
    judges.iter_mut().for_each(|judge| judge.stop());
    db.archived().await;
    let (time, by_then) = (Timestamp::now().to_string(), kv.pairs("", 0).await);
    kv.put("moment", "2").await;
    db.archived().await;
    db.repo("verify", &[]).await.unwrap();

    let middle_text = middle.to_string();
    let (by_revision, by_time) = (["--revision", &middle_text], ["--time", &time]);
    let (by_revision, by_time) =
        tokio::join!(db.copy("revision", &by_revision), db.copy("time", &by_time));
    let (by_revision, by_time) = (by_revision.unwrap().kv().await, by_time.unwrap().kv().await);
    assert!(by_revision.pairs("", 0).await == kv.pairs("", middle).await);
    assert!(by_time.pairs("", 0).await == by_then);
    for (lease, ttl) in [(&early, "TTL(3000s)"), (&late, "TTL(4000s)")] {
        assert!(by_revision.etcdctl(&["lease", "timetolive", lease]).await.unwrap().contains(ttl));
    }
    by_revision.etcdctl(&["lease", "revoke", &late]).await.unwrap();
    assert_eq!(by_revision.show("leased/").await, "leased/early=x");

    let folder = tempfile::tempdir().unwrap();
    db.repo("extract", &[folder.path().to_str().unwrap()]).await.unwrap();
    let outside =
        Outside::start(&etcd_program("etcd"), 1, Some(&folder.path().join("snapshot.db"))).await;
    assert!(outside.logins[0].pairs("", 0).await == kv.pairs("", 0).await);
}

mod long_tail {
    use anyhow::ensure;
    use futures::{StreamExt, TryStreamExt};
    use holdfast_tests::bucket::stored;
    use holdfast_tests::eventually;

    use super::*;

    #[tokio::test]
    async fn an_etcd_that_was_closed_after_its_backup_is_restored_closed() {
        let sandbox = Sandbox::shared().await;
        let fields = json!({"instances": 1, "backup": {"verify": true}});
        let db = sandbox.archived_etcd("kv", fields).await;
        db.kv().await.put("a", "1").await;
        for command in [
            "user add root --no-password",
            "role add root",
            "user grant-role root root",
            "auth enable",
        ] {
            db.etcdctl(&Vec::from_iter(command.split(' '))).await.unwrap();
        }
        eventually("a backup that has that, and a proven one", async || {
            let mut archive = db.archive().await?;
            let newest = archive.manifests.pop_last().and_then(|(_, one)| one.description.unlogged);
            ensure!(newest.is_some_and(|state| state.contains("authentication on")));
            ensure!(archive.lineage.backups.iter().any(|base| base.proven_at().is_some()));
            Ok(())
        })
        .await;
        let copy = db.copy("copy", &[]).await.unwrap();
        let refused = eventually("an answer", async || {
            let why = format!("{:?}", copy.kv().await.try_pairs("a", 0).await);
            ensure!(why.contains("permission denied") || why.starts_with("Ok"), "{why}");
            Ok(why)
        });
        assert!(refused.await.contains("permission denied"));
    }

    /// The server answers within 7 s, and on a busy machine goes on deleting after that.
    async fn delete_many(kv: &holdfast_tests::etcd::Login) {
        let count = async || {
            let query = [
                "get",
                "--prefix",
                "many/",
                "--count-only",
                "--write-out=fields",
                "--command-timeout=15s",
            ];
            anyhow::Ok(
                kv.etcdctl(&query)
                    .await?
                    .lines()
                    .find_map(|line| line.strip_prefix("\"Count\" : ")?.parse::<u32>().ok()),
            )
        };
        assert_eq!(count().await.unwrap(), Some(200_000));
        if let Err(error) = kv.etcdctl(&["del", "--prefix", "many/", "--command-timeout=60s"]).await
        {
            assert!(error.to_string().contains("request timed out"), "{error}");
        }
        eventually("the keys to go", async || {
            ensure!(count().await? == Some(0));
            Ok(())
        })
        .await;
    }

    #[tokio::test]
    async fn two_hundred_thousand_keys_go_in_one_request_and_a_restore_passes_that() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({"instances": 1})).await;
        let kv = db.kv().await;
        let client = kv.connected().await;
        let batch = |batch| {
            put(&client, (0..125).map(move |number| (format!("many/{batch}/{number}"), "x".into())))
        };
        let revisions: Vec<_> =
            futures::stream::iter(0..1600).map(batch).buffered(4).try_collect().await.unwrap();
        delete_many(&kv).await;
        kv.put("after", "1").await;
        db.archived().await;
        assert_eq!(db.archive().await.unwrap().manifests.len(), 1);
        assert_eq!(db.copy("past", &[]).await.unwrap().kv().await.show("").await, "after=1");

        // A file of Holdfast's own making takes deletions, a compaction and a defragmentation.
        let before = revisions.iter().max().unwrap().to_string();
        let copy = db.copy("before", &["--revision", &before]).await.unwrap();
        let kv = copy.kv().await;
        kv.connected().await;
        delete_many(&kv).await;
        let revision = kv.put("after", "2").await.to_string();
        kv.etcdctl(&["compact", "--physical", &revision, "--command-timeout=60s"]).await.unwrap();
        copy.back_up("b", &["--verify"]).await.unwrap();
    }

    #[tokio::test]
    async fn a_stalled_store_a_new_leader_and_a_restart_of_all_leave_no_gap() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({"keepHistory": "1s"})).await;
        let (kv, mut judge) = (db.kv().await, db.kv_judge().await);
        db.block_store(&["kv-1", "kv-2", "kv-3"]).await;
        sandbox.holdfast(&["switchover", "kv"]).await.unwrap();
        db.wait_for("Recoverable", "ArchiveFailing", "").await;
        sandbox.kubectl(&["delete", "pods", "--all"]).await.unwrap();
        sandbox.mend();
        judge.writes_flow().await;
        judge.stop();
        db.settled().await;
        db.recoverable().await;
        db.archived().await;
        assert_eq!(db.archive().await.unwrap().manifests.len(), 1);
        let copy = db.copy("copy", &[]).await.unwrap().kv().await;
        assert!(judge.verdict_at(&copy).await.lost.is_empty());
        assert!(copy.pairs("", 0).await == kv.pairs("", 0).await);
    }

    #[tokio::test]
    async fn with_authentication_on_backups_go_on_and_a_drill_goes_red_on_damage() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({"instances": 1})).await;
        for command in [
            "user add root --no-password",
            "user grant-role root root",
            "user add app --no-password",
            "user grant-role app root",
            "auth enable",
        ] {
            db.etcdctl(&command.split(' ').collect::<Vec<_>>()).await.unwrap();
        }
        assert!(db.etcdctl(&["get", "a"]).await.is_err());
        db.kv().await.put("a", "1").await;
        db.back_up("full", &[]).await.unwrap();
        db.kv().await.put("b", "2").await;
        let backup = db.back_up("changes", &["--incremental", "--verify"]).await.unwrap();
        assert_eq!(backup["stored"]["parents"].as_array().unwrap().len(), 1);
        let last = db.back_up("damaged", &[]).await.unwrap();
        db.kv().await.put("c", "3").await;
        db.archived().await;
        let copy = db.copy("copy", &[]).await.unwrap();
        assert_eq!(copy.kv().await.show("").await, "a=1 b=2 c=3");
        assert!(copy.etcdctl(&["get", "a"]).await.is_err());

        let part = format!("{}/part-00000000.tar.zst", last["stored"]["path"].as_str().unwrap());
        std::fs::remove_dir_all(stored(&part)).unwrap();
        sandbox.patch("backup", "damaged", json!({"spec": {"verify": true}})).await;
        sandbox.wait_for("Backup", "damaged", "Verified", "DrillFailed", "missing").await;
    }

    #[tokio::test]
    async fn a_backup_fails_with_its_cause_when_the_agent_dies() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.etcd("kv", json!({"instances": 1})).await;
        let agent = db.agent("kv-1").await;
        db.block_store(&["kv-1"]).await;
        let spec = json!({"target": {"kind": "Etcd", "name": "kv"}, "repository": "main"});
        sandbox.apply(Sandbox::manifest("Backup", "b", spec)).await;
        eventually("the backup to run", async || {
            ensure!(!sandbox.get("Backup", "b").await?["status"]["progress"].is_null());
            Ok(())
        })
        .await;
        agent.signal(holdfast_tests::faults::Signal::SIGKILL);
        sandbox.wait_for("Backup", "b", "Completed", "Failed", "during the backup").await;
    }

    #[tokio::test]
    async fn a_watcher_is_told_of_a_restore_in_place_and_of_its_undoing() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.archived_etcd("kv", json!({})).await;
        let kv = db.kv().await;
        let wanted = kv.put("a", "1").await.to_string();
        kv.put("a", "2").await;
        let mut seen = kv.put("b", "1").await;
        db.archived().await;

        for (options, expected) in
            [(&["--in-place", "--revision", &wanted][..], "a=1"), (&["--undo"], "a=2 b=1 c=1")]
        {
            seen = seen.max(kv.put("c", "1").await);
            let mut watch =
                kv.connected().await.watch::<WatchReply>(seen + 1, false).await.unwrap();
            sandbox
                .holdfast(&[&["restore", "kv", "--timeout=3m"], options].concat())
                .await
                .unwrap();
            db.settled().await;
            assert_eq!(kv.show("").await, expected);
            // Its stream has ended, so it goes on from where it was, as every client does.
            while watch.next().await.is_ok_and(|answer| answer.is_some()) {}
            let mut watch =
                kv.connected().await.watch::<WatchReply>(seen + 1, false).await.unwrap();
            watch.next().await.unwrap();
            assert!(watch.next().await.unwrap().unwrap().compacted > seen);
            db.recoverable().await;
        }
    }
}
