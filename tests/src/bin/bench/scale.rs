//! The operator's memory, speed and requests with many databases, beside the last release's.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use holdfast_api::{Backup, Postgres};
use holdfast_tests::faults::Process;
use holdfast_tests::{Sandbox, eventually};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;

use crate::midnight;
use crate::requests::Requests;

const BACKUPS: usize = 20;
const EDITS: usize = 200;
const ROUNDS: u64 = 50;
/// As teams would have them.
const PER_NAMESPACE: usize = 100;
const AT_ONCE: usize = 8;
const WATCHED: Duration = Duration::from_secs(120);
/// In MiB, as are the fields of [`Memory`].
const MOST_MEMORY: f64 = 64.0;

struct Memory {
    now: f64,
    most: f64,
}

impl std::fmt::Display for Memory {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{:.1} MiB resident, at most {:.1}", self.now, self.most)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Rounds,
    Schedules,
    Databases,
}

pub async fn run(count: usize, only: Option<Part>) {
    let (sandbox, is_due) = (Sandbox::alone().await, |part| only.is_none_or(|only| only == part));
    if is_due(Part::Rounds) {
        println!("This build, on an empty cluster:");
        restart_operator(&sandbox, 0).await;
        println!("  idle: {}", memory(&sandbox).await);
        settled_cost(&sandbox).await;
        sandbox.install_release().await;
        println!("The last release:");
        settled_cost(&sandbox).await;
        sandbox.mend();
    }
    if is_due(Part::Schedules) {
        let few = midnight::cost(&sandbox, count.div_ceil(10)).await;
        let many = midnight::cost(&sandbox, count).await;
        assert!(
            many <= few,
            "requests grow faster than schedules: {few:.1} and {many:.1} for each"
        );
    }
    if is_due(Part::Databases) {
        compare(sandbox, count).await;
    }
}

async fn compare(sandbox: Sandbox, count: usize) {
    let client = Client::try_default().await.unwrap();
    println!("This build:");
    let (made, spaces) = create(&sandbox, &client, count).await;
    for space in spaces {
        space.wipe().await;
    }

    sandbox.install_release().await;
    println!("The last release:");
    let (made_before, spaces) = create(&sandbox, &client, count).await;
    sandbox.change_operator(0, None).await;
    fill(&spaces, count, async |namespace, name| add_backups(&client, namespace, name).await).await;
    let seen_before = restart_and_edit(&sandbox, &client, &spaces, count).await;

    sandbox.mend();
    println!("This build:");
    // Its first look writes whatever it makes differently, which no later restart does.
    restart_operator(&sandbox, count).await;
    let seen = restart_and_edit(&sandbox, &client, &spaces, count).await;
    assert!(memory(&sandbox).await.most <= MOST_MEMORY, "the operator's memory is not bounded");
    println!(
        "It creates {:.1} times as fast, and looks after a restart {:.1} times as fast.",
        made_before.div_duration_f64(made),
        seen_before.div_duration_f64(seen)
    );
}

/// Does something for each of `count` names, which are spread over the `spaces`.
pub async fn fill(spaces: &[Sandbox], count: usize, work: impl AsyncFn(&str, &str) -> Result<()>) {
    let one = async |number: usize| {
        work(&spaces[number / PER_NAMESPACE].namespace, &format!("db{}", number % PER_NAMESPACE))
            .await
    };
    stream::iter(0..count).map(one).buffer_unordered(AT_ONCE).try_collect().await.unwrap()
}

pub async fn spaces_for(sandbox: &Sandbox, count: usize) -> Vec<Sandbox> {
    stream::iter(0..count.div_ceil(PER_NAMESPACE)).then(|_| sandbox.neighbour()).collect().await
}

/// The time from the first manifest until the last database has had its objects made.
async fn create(sandbox: &Sandbox, client: &Client, count: usize) -> (Duration, Vec<Sandbox>) {
    let spaces = spaces_for(sandbox, count).await;
    let started = Instant::now();
    fill(&spaces, count, async |namespace, name| {
        let nowhere = json!({"podTemplate": {"spec": {"schedulerName": "none"}}});
        let database = serde_json::from_value(Sandbox::postgres_manifest(name, nowhere))?;
        Api::<Postgres>::namespaced(client.clone(), namespace)
            .create(&PostParams::default(), &database)
            .await?;
        Ok(())
    })
    .await;
    until_seen(sandbox, count, 0).await;
    let time = started.elapsed();
    println!("  {count} databases made in {time:.1?} ({})", memory(sandbox).await);
    (time, spaces)
}

async fn add_backups(client: &Client, namespace: &str, name: &str) -> Result<()> {
    let backups = Api::<Backup>::namespaced(client.clone(), namespace);
    for backup in (0..BACKUPS).map(|backup| format!("{name}-{backup}")) {
        let spec = json!({"target": {"kind": "Postgres", "name": name}});
        let mut manifest = Sandbox::manifest("Backup", &backup, spec);
        manifest["metadata"]["labels"] =
            json!({"holdfast.dev/kind": "Postgres", "holdfast.dev/database": name});
        backups.create(&PostParams::default(), &serde_json::from_value(manifest)?).await?;
        let done = json!({"status": {"phase": "Completed", "observedGeneration": 1, "finishedAt": "2026-01-01T00:00:00Z"}});
        backups.patch_status(&backup, &PatchParams::default(), &Patch::Merge(done)).await?;
    }
    Ok(())
}

/// Returns the restart's time.
async fn restart_and_edit(
    sandbox: &Sandbox,
    client: &Client,
    spaces: &[Sandbox],
    count: usize,
) -> Duration {
    let time = restart_operator(sandbox, count).await;
    println!("  all looked at after a restart in {time:.1?} ({})", memory(sandbox).await);
    let mut times = Vec::new();
    for edit in 0..EDITS {
        let databases = Api::namespaced(client.clone(), &spaces[edit % spaces.len()].namespace);
        let name = format!("db{}", edit % (count / spaces.len()));
        times.push(time_edit(&databases, &name).await.unwrap());
    }
    times.sort_unstable();
    println!(
        "  an edit is acted on in {:.0?} (median), {:.0?} (99th percentile) ({})",
        times[EDITS / 2],
        times[EDITS * 99 / 100 - 1],
        memory(sandbox).await
    );
    time
}

/// The time from when it leads until it has looked at this many databases and their Backups.
async fn restart_operator(sandbox: &Sandbox, databases: usize) -> Duration {
    sandbox.change_operator(0, None).await;
    sandbox.change_operator(1, None).await;
    metrics(sandbox).await;
    let started = Instant::now();
    until_seen(sandbox, databases, databases * BACKUPS).await;
    started.elapsed()
}

async fn metrics(sandbox: &Sandbox) -> String {
    eventually("the leader's metrics", async || {
        sandbox.page("holdfast-system", &sandbox.leading_operator().await?, "metrics").await
    })
    .await
}

fn rounds(page: &str, kind: &str) -> usize {
    let start = format!("holdfast_operator_reconciles_total{{kind=\"{kind}\"");
    let lines = page.lines().filter(|line| line.starts_with(&start));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum()
}

async fn until_seen(sandbox: &Sandbox, databases: usize, backups: usize) {
    let started = Instant::now();
    loop {
        let page = metrics(sandbox).await;
        // A database that waits for a node is soon due again, so its backlog says nothing.
        let seen = page.matches("\nholdfast_database_hibernated{").count();
        if seen >= databases && rounds(&page, "Backup") >= backups {
            return;
        }
        assert!(started.elapsed() < Duration::from_secs(3600), "the backlog does not end");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn memory(sandbox: &Sandbox) -> Memory {
    let name = sandbox.leading_operator().await.unwrap();
    let pod = sandbox
        .kubectl(&["get", "--namespace=holdfast-system", "pod", &name, "--output=json"])
        .await
        .unwrap();
    let process = Process::first_in(&pod.parse().unwrap()).unwrap();
    let [now, most] = ["VmRSS", "VmHWM"].map(|field| {
        process.status(field).trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    });
    Memory { now, most }
}

/// The status is written last, so by then the agents' config has the change.
async fn time_edit(databases: &Api<Postgres>, name: &str) -> Result<Duration> {
    let value = databases.get(name).await?.metadata.generation.unwrap_or_default();
    let (started, change) =
        (Instant::now(), json!({"spec": {"parameters": {"work_mem": 4096 + value}}}));
    let generation = databases
        .patch(name, &PatchParams::default(), &Patch::Merge(change))
        .await?
        .metadata
        .generation;
    while databases.get(name).await?.status.context("it has no status")?.observed_generation
        != generation
    {
        ensure!(started.elapsed() < Duration::from_secs(60), "the edit is not acted on");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(started.elapsed())
}

async fn settled_cost(sandbox: &Sandbox) {
    let space = sandbox.neighbour().await;
    space.bucket(json!({})).await;
    for number in 1..=5 {
        space.archived_database(&format!("db{number}"), json!({})).await;
    }
    tokio::time::sleep(Duration::from_secs(20)).await;
    let before = Requests::so_far(sandbox).await;
    tokio::time::sleep(WATCHED).await;
    let quiet = before.since(sandbox).await;
    assert!(quiet.writes().is_empty(), "settled databases cause writes: {:?}", quiet.writes());

    let before = Requests::so_far(sandbox).await;
    let databases =
        Api::<Postgres>::namespaced(Client::try_default().await.unwrap(), &space.namespace);
    for round in 0..ROUNDS {
        let touch =
            Patch::Merge(json!({"metadata": {"annotations": {"round": round.to_string()}}}));
        databases.patch("db1", &PatchParams::default(), &touch).await.unwrap();
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    let made = before.since(sandbox).await;
    println!(
        "  five settled databases cause no write, and a round of one makes {:.1} requests",
        (made.total() - ROUNDS) as f64 / ROUNDS as f64
    );
    space.wipe().await;
}
