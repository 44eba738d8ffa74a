//! Continuous archiving, and restoring to any moment.

use anyhow::ensure;
use holdfast_api::database::Kind;
use holdfast_tests::bucket::{new_key, stored};
use holdfast_tests::faults::{Process, Signal};
use holdfast_tests::{Database, Sandbox, eventually};
use serde_json::json;

on_each_engine! {
    core: [
        a_time_is_restored_exactly_across_a_failover,
    ],
}

const TABLE: &str = "CREATE TABLE t (n int)";
const ROWS: &str = "SELECT n FROM t ORDER BY n";

async fn insert(db: &Database<'_>, row: u32) {
    db.sql(&format!("INSERT INTO t VALUES ({row})")).await;
}

async fn fail_over(db: &Database<'_>) {
    let primary = db.primary().await;
    let server = db.server(&primary).await;
    // Paused, it cannot restart and stay the primary.
    server.signal(Signal::SIGSTOP);
    db.successor_of(&primary).await;
    db.settled().await;
}

/// Moves the log on by whole segments, and lets every instance drop those that nothing holds.
async fn churn(db: &Database<'_>, pods: &[&str], segments: u32) {
    let primary = db.primary().await;
    if db.kind == Kind::MySQL {
        return db.churn(&primary, 5 * segments as usize).await;
    }
    let switch = "PERFORM pg_logical_emit_message(false, 'test', ''); PERFORM pg_switch_wal();";
    db.sql_in(
        &primary,
        &format!("DO $$BEGIN FOR i IN 1..{segments} LOOP {switch} END LOOP; END$$"),
    )
    .await
    .unwrap();
    for pod in [&*primary, &primary].iter().chain(pods) {
        db.sql_in(pod, "CHECKPOINT").await.unwrap();
    }
}

async fn a_time_is_restored_exactly_across_a_failover(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({})).await;
    db.sql(TABLE).await;
    insert(&db, 1).await;
    fail_over(&db).await;
    insert(&db, 2).await;
    let time = db.now().await;
    insert(&db, 3).await;
    db.archived().await;
    assert_eq!(db.copy("copy", &["--time", &time]).await.unwrap().sql(ROWS).await, ["1", "2"]);
}

async fn what_a_deposed_primary_wrote_is_never_restored(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({})).await;
    db.sql(TABLE).await;

    // Nobody can depose it yet, so it has time to archive what no replica has.
    let mut replicas = Vec::new();
    for pod in ["db-2", "db-3"] {
        replicas.push(db.agent(pod).await);
        db.agent(pod).await.pause(&sandbox);
        db.block_log("db-1", pod).await;
    }
    db.write_unacknowledged("db-1").await;
    // It then reaches nothing but the store, and so does not learn that it is deposed.
    let (node, address) = (db.node_of("db-1").await, db.address_of("db-1").await);
    sandbox.block(node, "0.0.0.0/0", &address, "! --sport 9000").await;
    sandbox.block(node, &address, "0.0.0.0/0", "! --dport 9000").await;
    replicas.iter().for_each(|agent| agent.signal(Signal::SIGCONT));
    db.successor_of("db-1").await;
    eventually("a write", async || db.login().await.query("INSERT INTO t VALUES (1)").await).await;
    db.archived().await;
    let copy = db.copy("strict", &[]).await.unwrap();
    assert_eq!([copy.sql(ROWS).await, copy.tables().await], [["1"], ["t"]]);
    sandbox.mend();

    // Under Async, it even archives what the failover then discards.
    db.edit(json!({"durability": "Async"})).await;
    db.settled().await;
    let (primary, replicas) = db.roles().await;
    for replica in &replicas {
        db.block_log(&primary, replica).await;
    }
    insert(&db, 99).await;
    db.archived().await;
    fail_over(&db).await;
    insert(&db, 2).await;
    db.archived().await;
    assert_eq!(db.sql(ROWS).await, ["1", "2"]);
    assert_eq!(db.copy("async", &[]).await.unwrap().sql(ROWS).await, ["1", "2"]);
}

#[tokio::test]
async fn the_bucket_and_a_rotated_key_are_enough_for_a_plain_server() {
    let (sandbox, folder) = (Sandbox::shared().await, tempfile::TempDir::new().unwrap());
    let (old, new) = (new_key(), new_key());
    sandbox.secret("key", json!({"identity": old})).await;
    sandbox.bucket(json!({"encryption": {"secret": "key"}})).await;
    let db = sandbox.archived_database("db", json!({"instances": 1})).await;
    db.sql(TABLE).await;
    sandbox.secret("key", json!({"identity": format!("{new}{old}")})).await;
    eventually("a base backup under the new key", async || {
        ensure!(db.archive().await?.manifests.len() == 2);
        Ok(())
    })
    .await;
    insert(&db, 1).await;
    let time = db.now().await;
    insert(&db, 2).await;
    db.archived().await;

    let [key, data] = ["key", "data"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&key, format!("{new}{old}")).unwrap();
    assert!(db.repo("verify", &["--key", &key]).await.unwrap().contains("Backups: 2."));
    std::fs::write(&key, &new).unwrap();
    db.repo("extract", &[&data, "--key", &key, "--time", &time]).await.unwrap();

    let statements = ["INSERT INTO t VALUES (3)", ROWS, "SHOW max_logical_replication_workers"];
    assert_eq!(db.ask_extracted(&data, &statements).await, "INSERT 0 1\n1\n3\n0\n");

    // With the new key taken away again, the log since the rotation is of no use.
    sandbox.secret("key", json!({"identity": old})).await;
    eventually("a window that the old key opens", async || {
        let recovery = db.status().await["recovery"].take();
        let (from, backups) =
            (recovery["windows"][0]["from"].as_str(), recovery["backups"].as_array());
        ensure!(
            backups.is_some_and(|all| all.len() == 1) && from > Some(&time.replace(' ', "T")),
            "{recovery}"
        );
        Ok(())
    })
    .await;
    assert_eq!(db.copy("copy", &[]).await.unwrap().sql(ROWS).await, ["1", "2"]);
}

mod long_tail {
    use std::time::Instant;

    use anyhow::bail;
    use holdfast_tests::gateway::{Gateway, Treatment};

    use super::*;

    on_each_engine! {
        core: [
            a_time_a_position_and_the_end_are_restored_exactly_across_failovers,
            what_a_deposed_primary_wrote_is_never_restored,
            a_store_that_stalls_across_a_failover_gets_the_log_with_no_gap,
            a_quiet_database_hardly_calls_the_store_and_is_restored_to_now,
        ],
    }

    #[tokio::test]
    async fn volumes_are_sized_to_fit_and_take_more_log_than_they_hold() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        // The load must not outrun the archive, or a later backup leaves little to replay.
        let parameters = json!({"max_slot_wal_keep_size": "512MB"});
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "parameters": parameters}))
            .await;
        // One record that spans segments, and then 250 MB of rows.
        db.sql_in("db-1", "SELECT pg_logical_emit_message(true, 'test', repeat('x', 40000000))")
            .await
            .unwrap();
        db.sql("CREATE TABLE t AS SELECT n, repeat('x', 1000) FROM generate_series(1, 230000) n")
            .await;
        for _ in 0..8 {
            db.archived().await;
            churn(&db, &[], 8).await;
        }
        insert(&db, 0).await;
        let time = db.now().await;
        db.sql("DELETE FROM t WHERE n < 9").await;

        // The replayed log piles up while nothing removes it, and must not fill the volume.
        let stall = async {
            let find =
                async || Process::titled(&sandbox.get("Pod", "copy-1").await?, "checkpointer");
            let checkpointer = eventually("the replay to start", find).await;
            checkpointer.pause(&sandbox);
            eventually("the volume to be nearly full", async || {
                let free = sandbox
                    .kubectl(&["exec", "copy-1", "--", "df", "-m", "--output=avail", "/data"])
                    .await?;
                ensure!(free.lines().last().unwrap().trim().parse::<u32>()? <= 192);
                Ok(())
            })
            .await;
            tokio::time::sleep(std::time::Duration::from_secs(10)).await;
            checkpointer.signal(Signal::SIGCONT);
        };
        let options = ["--size=256Mi", "--time", &time];
        let copy = tokio::join!(db.copy("copy", &options), stall).0.unwrap();
        assert_eq!(copy.sql("SELECT count(*) FROM t").await, ["230001"]);
        let claim = sandbox.get("PersistentVolumeClaim", "copy-1").await.unwrap();
        assert_eq!(claim["spec"]["resources"]["requests"]["storage"], "1Gi");
        copy.settled().await;
        assert!(
            copy.status().await["notes"][0].as_str().unwrap().contains("to fit the restored data")
        );
    }

    #[tokio::test]
    async fn log_that_waits_for_the_store_may_take_most_of_the_volume() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({"instances": 1})).await;
        db.block_store(&["db-1"]).await;
        db.sql(TABLE).await;
        for round in 1..=3 {
            churn(&db, &[], 8).await;
            let limit = "SELECT setting FROM pg_settings WHERE name = 'max_slot_wal_keep_size'";
            eventually("room for the next round", async || {
                ensure!(db.sql(limit).await[0].parse::<u32>()? > 128 * round + 150);
                Ok(())
            })
            .await;
        }
        // It must keep that log through its first checkpoint too.
        db.agent("db-1").await.signal(Signal::SIGKILL);
        eventually("a write", async || db.login().await.query("INSERT INTO t VALUES (1)").await)
            .await;
        churn(&db, &[], 1).await;
        sandbox.mend();
        db.archived().await;
        let archive = db.archive().await.unwrap().lineage;
        assert_eq!((archive.windows().len(), archive.backups.len()), (1, 1));
        assert_eq!(db.copy("copy", &[]).await.unwrap().sql(ROWS).await, ["1"]);
    }

    async fn a_quiet_database_hardly_calls_the_store_and_is_restored_to_now(kind: Kind) {
        let (sandbox, gateway) = (Sandbox::shared().await.of(kind), Gateway::start().await);
        sandbox.bucket(json!({"s3": {"endpoint": gateway.endpoint}})).await;
        // In its first minutes, PostgreSQL would analyse its catalogs, which is a write.
        let parameters = (kind == Kind::Postgres).then(|| json!({"autovacuum": "off"}));
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "parameters": parameters}))
            .await;
        db.sql(TABLE).await;
        let (calls, called) = std::sync::mpsc::channel();
        gateway.treat(move |request| {
            let _ = calls.send((Instant::now(), request.uri.path().to_owned()));
            Treatment::Pass
        });
        let mut all = Vec::new();
        // The pauses grow. At 36 s, there are 100 calls in an hour.
        for seconds in [10, 20, 36] {
            eventually("a longer pause", async || {
                all.extend(called.try_iter());
                let [.., (before, _), (last, path)] = &all[..] else { bail!("too few calls") };
                ensure!((*last - *before).as_secs() >= seconds && path.ends_with("quiet.json"));
                Ok(())
            })
            .await;
        }
        db.recoverable().await;
        let copy = db.copy("copy", &["--time", &db.now().await]).await.unwrap();
        assert_eq!(copy.tables().await, ["t"]);
    }

    #[tokio::test]
    async fn a_gap_in_the_log_is_shown_refused_and_bridged_by_a_new_backup() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let parameters = json!({"wal_keep_size": 0, "max_slot_wal_keep_size": "32MB"});
        let db = sandbox
            .archived_database("db", json!({"instances": 1, "parameters": parameters}))
            .await;
        let quiet_until = eventually("the archive to end with an empty chunk", async || {
            let chunks = db.archive().await?.lineage.chunks;
            let last = chunks.into_iter().max_by_key(|chunk| chunk.time).unwrap();
            ensure!(!last.has_content());
            Ok(last.time)
        })
        .await;
        db.block_store(&["db-1"]).await;
        db.sql(TABLE).await;
        churn(&db, &[], 6).await;
        let in_the_gap = db.now().await;
        sandbox.mend();
        eventually("a second window", async || {
            ensure!(db.status().await["recovery"]["windows"][1].is_object());
            Ok(())
        })
        .await;
        let first = db.archive().await.unwrap().lineage.windows().remove(0);
        assert!(first.until.unwrap().0.as_second() >= quiet_until.as_second());
        let error = db.copy("refused", &["--time", &in_the_gap]).await.err().unwrap().to_string();
        assert!(error.contains(", and from "), "{error}");
        insert(&db, 1).await;
        db.archived().await;
        assert_eq!(db.copy("copy", &[]).await.unwrap().sql(ROWS).await, ["1"]);

        let archive = db.archive().await.unwrap();
        insert(&db, 2).await;
        db.archived().await;
        let last = archive
            .lineage
            .chunks
            .iter()
            .filter(|chunk| chunk.end > chunk.start)
            .max_by_key(|chunk| chunk.end)
            .unwrap();
        let log = stored(&format!("{}/log/{:016x}", archive.folder, last.epoch));
        let names = std::fs::read_dir(log).unwrap().map(|entry| entry.unwrap().path());
        let range = format!("{:016x}-{:016x}", last.start, last.end);
        names
            .filter(|path| path.to_string_lossy().contains(&range))
            .for_each(|path| std::fs::remove_dir_all(path).unwrap());
        let error = db.copy("short", &[]).await.err().unwrap().to_string();
        assert!(error.contains("its end cannot be reached"), "{error}");
    }

    async fn a_store_that_stalls_across_a_failover_gets_the_log_with_no_gap(kind: Kind) {
        let (sandbox, pods) = (Sandbox::shared().await.of(kind), ["db-1", "db-2", "db-3"]);
        sandbox.bucket(json!({})).await;
        let spec = if kind == Kind::Postgres {
            json!({"parameters": {"wal_keep_size": 0}})
        } else {
            json!({})
        };
        let db = sandbox.archived_database("db", spec).await;
        db.block_store(&pods).await;
        db.sql(TABLE).await;
        churn(&db, &pods, 4).await;
        insert(&db, 1).await;
        db.wait_for("Recoverable", "ArchiveFailing", "the log is not being archived").await;
        fail_over(&db).await;
        churn(&db, &pods, 2).await;
        if kind == Kind::MySQL {
            // Files that begin in one second.
            let file = "REPLACE INTO churn VALUES (2, random_bytes(8)); FLUSH BINARY LOGS;";
            db.sql_in(&db.primary().await, &file.repeat(6)).await.unwrap();
        }
        insert(&db, 2).await;

        sandbox.mend();
        db.archived().await;
        db.recoverable().await;
        let recovery = db.status().await["recovery"].take();
        assert_eq!(
            ["windows", "backups"].map(|list| recovery[list].as_array().unwrap().len()),
            [1, 1]
        );
        assert_eq!(db.copy("copy", &[]).await.unwrap().sql(ROWS).await, ["1", "2"]);

        // What has been archived is let go of.
        for pod in pods {
            let end = db.position().await;
            let (released, yes) = db.by_engine(
                (format!("SELECT '{end}' - restart_lsn < 1000000 FROM pg_replication_slots WHERE slot_name = 'holdfast_archive'"), "t"),
                ("SELECT @@gtid_purged <> ''".into(), "1"),
            );
            eventually("the log to be let go of", async || {
                ensure!(db.sql_in(pod, &released).await? == yes);
                Ok(())
            })
            .await;
        }
    }

    async fn a_time_a_position_and_the_end_are_restored_exactly_across_failovers(kind: Kind) {
        let sandbox = Sandbox::shared().await.of(kind);
        sandbox.bucket(json!({})).await;
        let db = sandbox.archived_database("db", json!({})).await;
        db.sql(TABLE).await;
        insert(&db, 1).await;
        sandbox.holdfast(&["backup", "db", "--name=second", "--timeout=3m"]).await.unwrap();
        insert(&db, 2).await;
        let position = db.position().await;
        insert(&db, 3).await;
        fail_over(&db).await;
        insert(&db, 4).await;
        let time = db.now().await;
        insert(&db, 5).await;
        fail_over(&db).await;
        insert(&db, 6).await;
        sandbox.holdfast(&["backup", "db", "--name=third", "--timeout=3m"]).await.unwrap();
        insert(&db, 7).await;
        db.archived().await;

        let copy = db.copy("at-time", &["--time", &time]).await.unwrap();
        assert_eq!(copy.sql(ROWS).await, ["1", "2", "3", "4"]);
        let second = sandbox.get("Backup", "second").await.unwrap();
        assert_eq!(copy.status().await["origin"]["backupID"], second["status"]["backupID"]);
        let copy = db.copy("at-position", &["--position", &position]).await.unwrap();
        assert_eq!(copy.sql(ROWS).await, ["1", "2"]);
        let restore = json!({"backup": "second", "to": "EndOfLog"});
        let copy =
            sandbox.settled_database("at-end", json!({"instances": 2, "restore": restore})).await;
        assert_eq!(copy.sql(ROWS).await, db.sql(ROWS).await);
        sandbox.holdfast(&["switchover", "at-end"]).await.unwrap();

        let earliest =
            db.status().await["recovery"]["windows"][0]["from"].as_str().unwrap().to_owned();
        let window = format!("can be restored to any time from {earliest} to ");
        for (name, time, why) in [
            ("early", "2020-01-01T00:00:00Z", "outside the recovery window"),
            ("late", "2100-01-01T00:00:00Z", "outside the recovery window"),
            ("nowhere", "2026-03-01 09:30", "has no zone"),
        ] {
            let error = db.copy(name, &["--time", time]).await.err().unwrap().to_string();
            assert!(error.contains(why) && error.contains(&window), "{error}");
            assert_eq!(
                sandbox.find("PersistentVolumeClaim", &format!("{name}-1")).await.unwrap(),
                None
            );
        }
        let late = sandbox.database("late");
        late.edit(json!({"restore": {"time": earliest}})).await;
        late.settled().await;

        let listed = sandbox.holdfast(&["backups", "db"]).await.unwrap();
        assert!(listed.contains("●━") && listed.matches("Completed").count() == 3, "{listed}");
    }
}
