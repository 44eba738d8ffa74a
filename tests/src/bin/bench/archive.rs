//! Restoring from an old archive, and shipping a bulk load beside pgBackRest, through a distant store.

use std::time::{Duration, Instant};

use holdfast_api::backup::restore::Address;
use holdfast_api::database::Kind;
use holdfast_plan::recovery::History;
use holdfast_repo::store::Patience;
use holdfast_repo::{Contents, Key, Repository};
use holdfast_tests::clouds::SecureS3;
use holdfast_tests::{Sandbox, bucket};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::aging::Aging;
use crate::delay::Delay;
use crate::median;
use crate::pgbackrest::{self, DATA, EVENTS, Rig};

const SEGMENT: u64 = 16 << 20;
const DAY_BYTES: u64 = 59_000_000;
const A_DAY: &str = "DO $$ BEGIN PERFORM set_config('synchronous_commit', 'off', false);
    FOR second IN 1..86400 LOOP
        INSERT INTO ticks VALUES (second, (SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 15))); COMMIT;
        IF second % 300 = 0 THEN CHECKPOINT; END IF;
    END LOOP; END $$";
const REPLAY: &str = "postgres -D /data/out -c fsync=off -c listen_addresses= -k /tmp -p 5999 >/tmp/log 2>&1 & \
    until grep -q 'ready to accept' /tmp/log; do kill -0 $!; sleep 0.01; done; kill -INT $!; wait; sync -f /data/out";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Restoring,
    Shipping,
}

pub async fn run(part: Part, days: u64, runs: usize) {
    let (sandbox, store) = (Sandbox::alone().await, SecureS3::start().await);
    let delay = Delay::before(store.port).await;
    let spec = json!({"storage": {"size": "20Gi"}, "parameters": {"wal_keep_size": "2GB"}});
    let rig = Rig::start(&sandbox, &store, delay.port, spec).await;
    let (spec, keys) = (pgbackrest::repository(&store, store.port), bucket::credentials());
    let near = bucket::open(&spec, &keys, Some(&store.authority), Patience::Long).unwrap();
    let near = Repository::new(near, None);
    match part {
        Part::Restoring => restoring(&rig, &near, days, runs).await,
        Part::Shipping => shipping(&rig, &near, &delay, runs).await,
    }
}

async fn contents(rig: &Rig<'_>, bucket: &Repository) -> Contents {
    let namespace = rig.db.sandbox.namespace.clone();
    let database = Address { namespace, kind: Kind::Postgres, name: "db".into() };
    bucket.lineage_ends(&database).await.unwrap().remove(0)
}

fn segment_name(timeline: u64, number: u64) -> String {
    format!("{timeline:08X}{:08X}{:08X}", number >> 8, number & 0xff)
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    format!("{:.2?} ({:.2?} to {:.2?})", median(times.clone()), times[0], times[times.len() - 1])
}

/// The last day is a real server's. The earlier ones repeat its bytes, and are never replayed.
async fn restoring(rig: &Rig<'_>, bucket: &Repository, days: u64, runs: usize) {
    rig.sql("CREATE TABLE ticks (second int PRIMARY KEY, body text)").await;
    let first = rig.position().await;
    let skip = "PERFORM pg_logical_emit_message(false, '', ''), pg_switch_wal()";
    let segments = (days - 1) * DAY_BYTES / SEGMENT;
    rig.sql(&format!("DO $$ BEGIN FOR n IN 1..{segments} LOOP {skip}; END LOOP; END $$")).await;
    rig.db.back_up("base", &["--repository=main"]).await.unwrap();
    rig.sql(A_DAY).await;
    let (Contents { folder, lineage, .. }, end) =
        (contents(rig, bucket).await, rig.position().await);
    let (epoch, start) = (lineage.backups[0].end.epoch, lineage.backups[0].end.offset);
    let files = rig.db.agent("db-1").await.path(DATA).join("pg_wal");
    let read = |number| std::fs::read(files.join(segment_name(epoch, number))).unwrap();
    let wal = Vec::from_iter((start / SEGMENT..end.div_ceil(SEGMENT)).map(read)).concat();
    let wal = &wal[(start % SEGMENT) as usize..][..(end - start) as usize];

    let (today, started) = (lineage.backups[0].finished_at, Instant::now());
    let long_ago = today - SignedDuration::from_hours(24 * (days as i64 - 1));
    let mut aging = Aging::new(folder, History { epoch, forks: Vec::new() });
    aging.ship(first..start, long_ago, days - 1, wal, None).await;
    aging.ship(start..end, today, 1, wal, Some(Key::parse(&rig.key).unwrap())).await;
    let (objects, took) = (aging.names().await.len() as u64, started.elapsed());
    println!(
        "{days} days of {:.0} MB leave {objects} objects of log, and at most {} unmerged. That took {took:.0?}",
        wal.len() as f64 / 1e6,
        aging.most_unmerged
    );
    aging.upload(bucket.store()).await;
    aging.back_up(bucket, days / 7, first..start, today).await;
    println!("The first byte comes after {}", first_byte(rig, runs).await);
    aging.pad(bucket.store(), 9 * objects, 0..first, long_ago).await;
    aging.back_up(bucket, 9 * days / 7, 0..first, long_ago).await;
    println!("With the objects of {} days, after {}", 10 * days, first_byte(rig, runs).await);

    let (mut ours, mut local) = (Vec::new(), Vec::new());
    for run in 0..runs {
        ours.push(replay(rig, &format!("copy{run}")).await);
        rig.shell(&format!("rm -rf /data/out /tmp/log; {}; touch /tmp/log", pgbackrest::extract()))
            .await;
        local.push(rig.time_of(REPLAY).await);
    }
    let ratio = median(ours.clone()).div_duration_f64(median(local.clone()));
    let (ours, local) = (spread(ours), spread(local));
    println!(
        "A day's log is restored in {ours}, and from local files in {local}: {ratio:.2} times"
    );
}

async fn first_byte(rig: &Rig<'_>, runs: usize) -> String {
    let script = format!(
        "{} >/dev/null & until grep -qs 1 /data/out/PG_VERSION; do kill -0 $!; sleep 0.01; done",
        pgbackrest::extract()
    );
    let mut times = Vec::new();
    for _ in 0..runs {
        rig.shell("rm -rf /data/out").await;
        times.push(rig.time_of(&script).await);
    }
    spread(times)
}

/// From the unpacked backup until the server has replayed the log and stopped, as its agent tells.
async fn replay(rig: &Rig<'_>, name: &str) -> Duration {
    let (sandbox, restore) = (rig.db.sandbox, json!({"repository": "main", "source": "db"}));
    let spec = json!({"instances": 1, "image": pgbackrest::image(), "restore": restore, "deletionPolicy": "Delete"});
    let (copy, pod) = (sandbox.settled_database(name, spec).await, format!("{name}-1"));
    assert_eq!(copy.sql_in(&pod, "SELECT count(*) FROM ticks").await.unwrap(), "86400");
    let log = sandbox.kubectl(&["logs", &pod]).await.unwrap();
    let line: Value =
        log.lines().find(|line| line.contains("replayed the log")).unwrap().parse().unwrap();
    sandbox.delete("Postgres", name).await;
    sandbox.gone("Pod", &pod).await;
    Duration::from_millis(line["millis"].as_u64().unwrap())
}

/// Each finds the whole load waiting, so that neither competes with the server for the cores.
async fn shipping(rig: &Rig<'_>, bucket: &Repository, delay: &Delay, runs: usize) {
    rig.begin_archive().await;
    let Contents { folder, lineage, .. } = contents(rig, bucket).await;
    let epoch = lineage.backups[0].end.epoch;
    let (log, mut ours, mut theirs) =
        (format!("{folder}/log/{epoch:016x}"), Vec::new(), Vec::new());
    for run in 0..runs {
        rig.sql("SELECT pg_switch_wal()").await;
        let start = rig.position().await;
        delay.is_open.send_replace(false);
        for statement in [EVENTS, "SELECT pg_switch_wal()", "CHECKPOINT"] {
            rig.sql(statement).await;
        }
        let end = rig.position().await;
        let shipped = async {
            delay.is_open.send_replace(true);
            let (after, mut reached) = (format!("{:016x}", end - SEGMENT), 0);
            while reached < end {
                tokio::time::sleep(Duration::from_millis(50)).await;
                let mut note = |name: &str, _| {
                    let end = name.get(17..33).and_then(|hex| u64::from_str_radix(hex, 16).ok());
                    reached = reached.max(end.unwrap_or(0));
                };
                bucket.store().list_after(&log, &after, &mut note).await.unwrap();
            }
        };
        ours.push(rig.timed(shipped).await.0);
        // A backup of the empty database keeps the archive from taking one meanwhile.
        rig.sql("DROP TABLE events").await;
        rig.db.back_up(&format!("b{run}"), &[]).await.unwrap();

        let names = (start.div_ceil(SEGMENT)..end / SEGMENT).map(|at| segment_name(epoch, at));
        let each = format!("cd /data/peer/pg_wal; for name in {}", Vec::from_iter(names).join(" "));
        rig.shell(&format!(
            "rm -rf /data/peer; mkdir -p /data/peer/global /data/peer/pg_wal/archive_status; cp {DATA}/global/pg_control /data/peer/global
             {each}; do ln {DATA}/pg_wal/$name; touch archive_status/$name.ready; done"
        ))
        .await;
        let push = "pgbackrest archive-push --archive-async --process-max=4 --spool-path=/data/peer/spool --pg1-path=/data/peer";
        let script = format!("{each}; do {push} $PWD/$name; rm archive_status/$name.ready; done");
        theirs.push(rig.time_of(&script).await);
        if run == 0 {
            println!("A load writes {} MiB of WAL", (end - start) >> 20);
        }
    }
    let ratio = median(theirs.clone()).div_duration_f64(median(ours.clone()));
    let (ours, theirs) = (spread(ours), spread(theirs));
    println!("Holdfast ships it in {ours}, and pgBackRest in {theirs}: {ratio:.2} times as fast");
    rig.report_memory().await;
}
