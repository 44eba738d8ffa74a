//! `holdfast load` beside the engine's own client, in turns on one database of three instances.

use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use holdfast_tests::{Database, Sandbox, blocking};
use serde_json::json;
use xtask::cmd;
use xtask::shell::Run;

use crate::median;

struct Shape {
    name: &'static str,
    tables: u32,
    rows: u32,
    /// For `pg_dump`, and for `mysqldump`.
    options: [&'static str; 2],
}

const SHAPES: [Shape; 3] = [
    Shape { name: "One table of a million rows", tables: 1, rows: 1_000_000, options: ["", ""] },
    Shape { name: "300 tables of 100 rows", tables: 300, rows: 100, options: ["", ""] },
    Shape {
        name: "5,000 rows, each in an `INSERT` of its own",
        tables: 1,
        rows: 5000,
        options: ["--inserts", "--skip-extended-insert"],
    },
];

fn table(db: &Database<'_>, number: u32, rows: u32) -> String {
    let first = db.by_engine("", "SET cte_max_recursion_depth = 1000000;");
    format!(
        "{first} CREATE TABLE t{number} (n int PRIMARY KEY, k int, body text); CREATE INDEX k{number} ON t{number} (k); \
         INSERT INTO t{number} WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {rows}) \
         SELECT n, n * 1999 % 10007, repeat(md5(concat(n)), 3) FROM s;"
    )
}

async fn timed(script: String, db: &Database<'_>, file: &std::path::Path) -> Duration {
    let mut shell = cmd!("sh", "-ec", script, "sh", db.sandbox.namespace, file);
    let started = Instant::now();
    blocking(move || shell.run()).await.unwrap();
    started.elapsed()
}

/// Also waits until the replicas have nothing left to do.
async fn empty(db: &Database<'_>) {
    let mark = rand::random::<u16>();
    let anew = db.by_engine(
        "DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION pg_database_owner",
        "DROP DATABASE app; CREATE DATABASE app; USE app",
    );
    db.sql_in("db-1", &format!("{anew}; CREATE VIEW mark AS SELECT {mark} n")).await.unwrap();
    for pod in ["db-2", "db-3"] {
        db.answers(pod, "SELECT n FROM mark", &mark.to_string()).await;
    }
    db.sql_in("db-1", "DROP VIEW mark").await.unwrap();
}

pub async fn run(kind: Kind, runs: usize) {
    let (sandbox, file) =
        (Sandbox::alone().await.of(kind), tempfile::NamedTempFile::new().unwrap());
    let spec = json!({"storage": {"size": "6Gi"}, "resources": {"limits": {"memory": "2Gi"}}});
    let db = sandbox.settled_database("db", spec).await;
    println!("| {kind} | Dump | `holdfast load` | The client | Ratio |\n|---|---|---|---|---|");
    for Shape { name, tables, rows, options } in SHAPES {
        empty(&db).await;
        for number in 0..tables {
            db.sql(&table(&db, number, rows)).await;
        }
        let tool = db.by_engine(
            format!("pg_dump --username=postgres {}", options[0]),
            format!("mysqldump --user=holdfast --set-gtid-purged=OFF {}", options[1]),
        );
        timed(format!("kubectl -n \"$1\" exec db-1 -- {tool} app > \"$2\""), &db, file.path())
            .await;
        let client = db.by_engine("-Xq --set=ON_ERROR_STOP=1", "--batch");
        let ways = [
            "holdfast -n \"$1\" load db \"$2\"".to_owned(),
            format!("holdfast -n \"$1\" connect db --superuser -- {client} < \"$2\""),
        ];
        let mut times: [Vec<Duration>; 2] = Default::default();
        for way in [0, 1, 1, 0].into_iter().cycle().take(2 * runs) {
            empty(&db).await;
            times[way].push(timed(ways[way].clone(), &db, file.path()).await);
            assert_eq!(
                db.sql(&format!("SELECT count(*) FROM t{}", tables - 1)).await,
                [rows.to_string()]
            );
        }
        let (size, [own, client]) =
            (file.path().metadata().unwrap().len() as f64 / 1e6, times.map(median));
        println!(
            "| {name} | {size:.1} MB | {own:.1?} | {client:.1?} | {:.2} |",
            client.div_duration_f64(own)
        );
    }
}
