//! Everything that is slow and nothing that is broken: there may be no failover.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use holdfast_tests::faults::Signal;
use holdfast_tests::{Database, Sandbox};
use serde_json::json;
use tokio::time::sleep;
use xtask::lab::Node;

use crate::{busy, traffic};

const BUSY_THREADS: usize = 50;
const PAUSE: Duration = Duration::from_secs(3);

static BURNING: AtomicBool = AtomicBool::new(true);

pub async fn run(minutes: u32) {
    let sandbox = Sandbox::alone().await;
    let (neighbour, mut spec) = (sandbox.neighbour().await.of(Kind::MySQL), busy::spec());
    spec["resources"] = json!({"limits": {"memory": "1Gi"}});
    let (postgres, mysql) = tokio::join!(
        sandbox.settled_database("db", spec.clone()),
        neighbour.settled_database("db", spec)
    );
    let traffic = tokio::join!(busy::put_to_work(&postgres), busy::put_to_work(&mysql));
    let judges = [postgres.judge().await, mysql.judge().await];
    let epochs = [postgres.epoch().await, mysql.epoch().await];
    let (first, second) = (torment(&postgres).await, torment(&mysql).await);

    for node in Node::ALL {
        sandbox.lose_packets(node, 0.01).await;
    }
    for _ in 0..BUSY_THREADS {
        std::thread::spawn(|| {
            while BURNING.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
        });
    }
    let started = Instant::now();
    let end = started + Duration::from_mins(minutes.into());
    let large = tokio::join!(first(end), second(end));
    BURNING.store(false, Ordering::Relaxed);
    sandbox.mend();

    let mut failovers = 0;
    let each = [(&postgres, traffic.0, large.0), (&mysql, traffic.1, large.1)];
    for ((db, traffic, large), (judge, epoch)) in each.into_iter().zip(judges.iter().zip(epochs)) {
        let changes = db.epoch().await - epoch;
        println!(
            "{}: {changes} failovers in {minutes} minutes, with {:.0} commits a second, {large} large ones, and at most {:.1?} between two writes",
            db.kind,
            traffic.commits_a_second(),
            judge.longest_gap_since(started)
        );
        judge.assert_nothing_lost().await;
        failovers += changes;
    }
    assert_eq!(failovers, 0);
}

/// Pauses the primary's agent at times, and commits 250 MB at once. That returns how often it has.
async fn torment(db: &Database<'_>) -> impl AsyncFnOnce(Instant) -> u32 + use<> {
    let (agent, login) = (db.agent(&db.primary().await).await, db.fixed_login().await);
    let table = db.by_engine(
        "CREATE TABLE bulk (n int PRIMARY KEY, filler char(1000))",
        "CREATE TABLE bulk (n int PRIMARY KEY, filler text)",
    );
    db.sql(table).await;
    let numbers = traffic::numbers(db.kind, 250_000);
    let insert = format!(
        "TRUNCATE bulk; INSERT INTO bulk SELECT n, repeat(concat(n + 1000000000), 100) FROM {numbers}"
    );
    async move |end| {
        let pauses = async {
            while Instant::now() < end {
                sleep(Duration::from_millis(rand::random_range(10_000..30_000))).await;
                agent.signal(Signal::SIGSTOP);
                sleep(PAUSE).await;
                agent.signal(Signal::SIGCONT);
            }
        };
        let mut large = 0;
        let inserts = async {
            loop {
                large += u32::from(login.query(&insert).await.is_ok());
                sleep(Duration::from_secs(30)).await;
            }
        };
        tokio::select! { () = pauses => {}, never = inserts => never }
        large
    }
}
