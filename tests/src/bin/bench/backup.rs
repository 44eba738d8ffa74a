//! Backups and restores of one database by Holdfast and by pgBackRest, in turns.

use std::ops::Range;
use std::time::Duration;

use anyhow::ensure;
use holdfast_tests::clouds::SecureS3;
use holdfast_tests::{Sandbox, eventually};
use serde_json::{Value, json};

use crate::median;
use crate::pgbackrest::{self, DATA, EVENTS, Rig};

const MIB: f64 = (1 << 20) as f64;

struct Bench<'a> {
    rig: Rig<'a>,
    backups: usize,
}

/// A time, and a size in MiB.
type Figures = (Duration, f64);

pub async fn run(runs: usize, copies: u32) {
    let (sandbox, store) = (Sandbox::alone().await, SecureS3::start().await);
    let mut bench = Bench::prepare(&sandbox, &store, copies).await;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        ours.push(bench.holdfast("Full").await);
        theirs.push(bench.pgbackrest("full").await);
    }
    let data = bench.last_backup().await["stored"]["dataBytes"].as_f64().unwrap() / MIB;
    println!("{data:.0} MiB of data. The median of {runs}, and the range:\n");
    println!("| Work | Holdfast | pgBackRest | Speed | Size |\n|---|---|---|---|---|");
    row("full backup", &ours, &theirs);
    let [ours, theirs] = bench.restores(runs).await;
    row("restore", &ours, &theirs);

    let [ours, theirs] = bench.incrementals(0..runs, &["app".into()]).await;
    row("incremental", &ours, &theirs);
    bench.rig.report_memory().await;
    bench.report_drill().await;
    if copies < 2 {
        return;
    }

    bench.rig.begin_archive().await;
    let mut databases = Vec::from_iter((1..copies).map(|copy| format!("copy{copy}")));
    for name in &databases {
        bench.rig.sql(&format!("CREATE DATABASE {name} TEMPLATE app STRATEGY FILE_COPY")).await;
    }
    databases.push("app".into());
    let (ours, theirs) = (bench.holdfast("Full").await, bench.pgbackrest("full").await);
    row(&format!("full backup of {copies} times the data"), &[ours], &[theirs]);
    let [ours, theirs] = bench.incrementals(runs..2 * runs, &databases).await;
    row("incremental of that, with an archive", &ours, &theirs);
    bench.rig.report_memory().await;
}

fn row(work: &str, ours: &[Figures], theirs: &[Figures]) {
    let [ours, theirs] = [ours, theirs].map(|runs| {
        let (mut times, mut sizes): (Vec<_>, Vec<_>) = runs.iter().copied().unzip();
        times.sort_unstable();
        sizes.sort_by(f64::total_cmp);
        let (time, size) = (median(times.clone()), sizes[sizes.len() / 2]);
        (
            time,
            size,
            format!(
                "{time:.1?} ({:.1?} to {:.1?}), {size:.1} MiB",
                times[0],
                times[times.len() - 1]
            ),
        )
    });
    let (speed, size) = (theirs.0.div_duration_f64(ours.0), ours.1 / theirs.1);
    println!("| {work} | {} | {} | {speed:.2} | {size:.2} |", ours.2, theirs.2);
}

impl<'a> Bench<'a> {
    async fn prepare(sandbox: &'a Sandbox, store: &SecureS3, copies: u32) -> Self {
        let spec = json!({"storage": {"size": format!("{}Gi", 18 + 2 * copies)}, "parameters": {"wal_keep_size": 0}});
        let rig = Rig::start(sandbox, store, store.port, spec).await;
        crate::load::pgbench(&rig.db, "db-1", &["--initialize", "--scale=50"]).await;
        rig.db.sql(&format!("{EVENTS}; ALTER TABLE events ADD PRIMARY KEY (id)")).await;
        for statement in ["VACUUM FREEZE", "CHECKPOINT"] {
            rig.sql(statement).await;
        }
        Bench { rig, backups: 0 }
    }

    /// Each run first changes another hundredth of the large table's pages, in every database.
    async fn incrementals(
        &mut self,
        runs: Range<usize>,
        databases: &[String],
    ) -> [Vec<Figures>; 2] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for run in runs {
            let pages = format!("generate_series({run}, pg_relation_size('events') / 8192, 100)");
            let rows =
                format!("ctid = ANY (ARRAY(SELECT format('(%s,1)', page)::tid FROM {pages} page))");
            let update = format!("UPDATE events SET at = now() WHERE {rows}");
            for name in databases {
                let psql = format!("psql -h /holdfast-run -U postgres -d {name}");
                self.rig.shell(&format!("{psql} -c \"{update}\"")).await;
            }
            // The server then drops the WAL, as it would have by the time of a daily backup.
            self.rig.sql("CHECKPOINT").await;
            ours.push(self.holdfast("Incremental").await);
            theirs.push(self.pgbackrest("incr").await);
        }
        [ours, theirs]
    }

    async fn last_backup(&self) -> Value {
        self.rig.db.sandbox.get("Backup", &format!("b{}", self.backups)).await.unwrap()["status"]
            .take()
    }

    async fn holdfast(&mut self, method: &str) -> Figures {
        self.backups += 1;
        let spec = json!({"target": {"kind": "Postgres", "name": "db"}, "repository": "main", "method": method});
        let work = async {
            self.rig
                .db
                .sandbox
                .apply(Sandbox::manifest("Backup", &format!("b{}", self.backups), spec))
                .await;
            eventually("the backup", async || {
                let status = self.last_backup().await;
                assert_ne!(status["phase"], "Failed", "{status}");
                ensure!(status["phase"] == "Completed");
                Ok(status["stored"]["storedBytes"].as_f64().unwrap() / MIB)
            })
            .await
        };
        self.rig.timed(work).await
    }

    async fn pgbackrest(&self, kind: &str) -> Figures {
        let (time, _) = self
            .rig
            .timed(self.rig.shell(&format!("pgbackrest backup --type={kind} --pg1-path={DATA}")))
            .await;
        let info: Value = self.rig.shell("pgbackrest info --output=json").await.parse().unwrap();
        let last = info[0]["backup"].as_array().unwrap().last().unwrap();
        (time, last["info"]["repository"]["delta"].as_f64().unwrap() / MIB)
    }

    /// Each writes the files of its last backup to a folder of the database's volume.
    async fn restores(&self, runs: usize) -> [Vec<Figures>; 2] {
        let commands = [&pgbackrest::extract(), "pgbackrest restore --pg1-path=/data/out"];
        let mut figures = [Vec::new(), Vec::new()];
        for which in [0, 1].repeat(runs) {
            let (time, _) = self.rig.timed(self.rig.shell(commands[which])).await;
            let size = self.rig.shell("du -sm /data/out | cut -f1; rm -r /data/out").await;
            figures[which].push((time, size.trim().parse().unwrap()));
        }
        figures
    }

    async fn report_drill(&self) {
        let name = format!("b{}", self.backups);
        self.rig.db.sandbox.patch("backup", &name, json!({"spec": {"verify": true}})).await;
        self.rig.db.sandbox.wait_for("Backup", &name, "Verified", "DrillPassed", "").await;
        println!(
            "A drill of the last incremental backup: {}",
            self.last_backup().await["drill"]["result"]
        );
    }
}
