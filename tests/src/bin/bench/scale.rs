//! The operator's memory and speed with many databases, and what settled ones cost the API server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use holdfast_api::{Backup, Postgres};
use holdfast_tests::faults::Process;
use holdfast_tests::{Sandbox, eventually};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};

const BACKUPS: usize = 20;
const EDITS: usize = 200;
const AT_ONCE: usize = 8;
const WATCHED: Duration = Duration::from_secs(120);
/// In MiB, as are the fields of [`Memory`].
const MOST_MEMORY: f64 = 100.0;

struct Memory {
    now: f64,
    most: f64,
}

impl std::fmt::Display for Memory {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{:.1} MiB resident, at most {:.1}", self.now, self.most)
    }
}

pub async fn run(counts: &[usize]) {
    let sandbox = Sandbox::alone().await;
    restart_operator(&sandbox, 0).await;
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!("idle: {}", memory(&sandbox).await);
    settled_cost(&sandbox).await;
    let (client, mut spaces) = (Client::try_default().await.unwrap(), Vec::new());
    for count in counts {
        // A hundred to a namespace, as teams would have them.
        sandbox.change_operator(0, None).await;
        while spaces.len() < count.div_ceil(100) {
            let space = sandbox.neighbour().await;
            populate(&client, &space.namespace, (count - 100 * spaces.len()).min(100))
                .await
                .unwrap();
            spaces.push(space);
        }
        let first = restart_operator(&sandbox, *count).await;
        let (created, peak) = (first.elapsed(), memory(&sandbox).await);
        let again = restart_operator(&sandbox, *count).await.elapsed();
        println!(
            "{count} databases: the new ones made in {created:.1?} ({peak}), all looked at after a restart in {again:.1?} ({})",
            memory(&sandbox).await
        );

        let mut times = Vec::new();
        for edit in 0..EDITS {
            let databases = Api::namespaced(client.clone(), &spaces[edit % spaces.len()].namespace);
            times.push(
                time_edit(&databases, &format!("db{}", edit % (*count).min(100)), count + edit)
                    .await
                    .unwrap(),
            );
        }
        times.sort_unstable();
        println!(
            "  an edit is acted on in {:.0?} (median), {:.0?} (99th percentile)",
            times[EDITS / 2],
            times[EDITS * 99 / 100 - 1]
        );
        let last = memory(&sandbox).await;
        println!("  after the edits: {last}");
        assert!(peak.most.max(last.most) <= MOST_MEMORY, "the operator's memory is not bounded");
    }
}

async fn populate(client: &Client, namespace: &str, count: usize) -> Result<()> {
    let (databases, backups) = (
        Api::<Postgres>::namespaced(client.clone(), namespace),
        Api::<Backup>::namespaced(client.clone(), namespace),
    );
    let create = async |number: usize| {
        let (name, post) = (format!("db{number}"), PostParams::default());
        let nowhere = json!({"podTemplate": {"spec": {"schedulerName": "none"}}});
        databases
            .create(&post, &serde_json::from_value(Sandbox::postgres_manifest(&name, nowhere))?)
            .await?;
        for backup in (0..BACKUPS).map(|backup| format!("{name}-{backup}")) {
            let mut manifest = Sandbox::manifest(
                "Backup",
                &backup,
                json!({"target": {"kind": "Postgres", "name": name}}),
            );
            manifest["metadata"]["labels"] =
                json!({"holdfast.dev/kind": "Postgres", "holdfast.dev/database": name});
            backups.create(&post, &serde_json::from_value(manifest)?).await?;
            let done = json!({"status": {"phase": "Completed", "observedGeneration": 1, "finishedAt": "2026-01-01T00:00:00Z"}});
            backups.patch_status(&backup, &PatchParams::default(), &Patch::Merge(done)).await?;
        }
        anyhow::Ok(())
    };
    stream::iter(0..count).map(create).buffer_unordered(AT_ONCE).try_collect().await
}

/// Returns when it began to lead, once it has looked at this many databases and their Backups.
async fn restart_operator(sandbox: &Sandbox, databases: usize) -> Instant {
    sandbox.change_operator(0, None).await;
    sandbox.change_operator(1, None).await;
    let metrics = async || {
        sandbox.page("holdfast-system", &sandbox.leading_operator().await?, "metrics").await
    };
    eventually("a leader", metrics).await;
    let started = Instant::now();
    loop {
        let page = eventually("the metrics", metrics).await;
        let lines = |start: &'static str| page.lines().filter(move |line| line.starts_with(start));
        // A database that waits for a node is soon due again, so its backlog says nothing.
        let seen = lines("holdfast_database_hibernated{").count();
        let backups = lines("holdfast_operator_reconciles_total{kind=\"Backup\"")
            .filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok());
        if seen >= databases && backups.sum::<usize>() >= databases * BACKUPS {
            return started;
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
async fn time_edit(databases: &Api<Postgres>, name: &str, value: usize) -> Result<Duration> {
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
    let before = requests(sandbox).await;
    tokio::time::sleep(WATCHED).await;
    println!(
        "every request that the API server finished in {WATCHED:?} with five settled databases, the lab's own included:"
    );
    let mut writes = Vec::new();
    for (what, count) in requests(sandbox).await {
        let more = count - before.get(&what).unwrap_or(&0);
        if more > 0 {
            println!("  {more:5} {what}");
            // The kubelets and the API server have Leases too, and the kubelets report on their nodes.
            let is_read = ["GET ", "LIST ", "WATCH "].iter().any(|verb| what.starts_with(verb));
            let is_heartbeat = what.ends_with(" leases") || what.ends_with(" nodes");
            writes.extend((!is_read && !is_heartbeat).then_some(what));
        }
    }
    assert!(writes.is_empty(), "settled databases cause writes: {writes:?}");
    space.wipe().await;
}

/// By verb and resource.
async fn requests(sandbox: &Sandbox) -> BTreeMap<String, u64> {
    let (page, mut counts) =
        (sandbox.kubectl(&["get", "--raw=/metrics"]).await.unwrap(), BTreeMap::new());
    for line in page.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
        let label = |name: &str| {
            line.split(&format!(",{name}=\""))
                .nth(1)
                .and_then(|rest| rest.split('"').next())
                .unwrap_or_default()
        };
        let count: Value = line.rsplit(' ').next().unwrap().parse().unwrap();
        if !label("resource").is_empty() {
            *counts.entry(format!("{} {}", label("verb"), label("resource"))).or_default() +=
                count.as_f64().unwrap() as u64;
        }
    }
    counts
}
