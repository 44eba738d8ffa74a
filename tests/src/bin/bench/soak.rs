//! Seeded random faults under several writers. They come in bursts that overlap, and the next burst
//! does not wait for the database to heal. At the end it must heal by itself and have every write,
//! and so must a restore from the archive.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_api::database::Kind;
use holdfast_tests::faults::{Process, Signal};
use holdfast_tests::{Database, Judge, Sandbox, Subject, blocking};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use xtask::lab::{Node, volumes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillServer,
    PauseServer,
    PauseAgent,
    FreezeDisk,
    BlockLog,
    BlockAcknowledgements,
    Switchover,
    DeletePod,
    DeletePodByForce,
    KillAgent,
    CutNode,
    PowerOff,
    StopApiServer,
}

/// Faults that take long to recover from are drawn less often.
const WEIGHTS: [(Fault, u32); 13] = [
    (Fault::KillServer, 8),
    (Fault::PauseServer, 3),
    (Fault::PauseAgent, 3),
    (Fault::FreezeDisk, 3),
    (Fault::BlockLog, 3),
    (Fault::BlockAcknowledgements, 3),
    (Fault::Switchover, 5),
    (Fault::DeletePod, 3),
    (Fault::DeletePodByForce, 1),
    (Fault::KillAgent, 1),
    (Fault::CutNode, 2),
    (Fault::PowerOff, 1),
    (Fault::StopApiServer, 1),
];

const WRITERS: usize = 4;
/// A burst lasts up to 20 s, the next may follow before any healing, and the kubelet holds a
/// container back for 10 s or more after its second crash.
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// An instance, as the API server last showed it.
struct Target {
    name: String,
    pod: Value,
    node: Node,
    address: String,
    volume: String,
}

pub async fn run(kind: Kind, faults: usize, seed: u64) {
    let sandbox = Sandbox::alone().await.of(kind);
    sandbox.bucket(json!({})).await;
    let db = sandbox.archived_database("db", json!({})).await;
    match kind {
        Kind::Etcd => soak(&db, async |db| db.kv().await, faults, seed).await,
        _ => soak(&db, async |db| db.fixed_login().await, faults, seed).await,
    }
}

async fn soak<S: Subject>(
    db: &Database<'_>,
    way_into: impl AsyncFn(&Database<'_>) -> S,
    faults: usize,
    seed: u64,
) {
    let (sandbox, login) = (db.sandbox, way_into(db).await);
    let mut judges = Vec::new();
    for _ in 0..WRITERS {
        judges.push(db.judge_with(login.clone()).await);
    }
    let (mut random, started) = (StdRng::seed_from_u64(seed), Instant::now());
    let (mut counts, mut targets) = (BTreeMap::<Fault, usize>::new(), Vec::new());

    while counts.values().sum::<usize>() < faults {
        let (burst, mut inflicted) = (Instant::now(), Vec::<(Fault, String, Node)>::new());
        for _ in 0..random.random_range(1..=5) {
            let fault = WEIGHTS.choose_weighted(&mut random, |(_, weight)| *weight).unwrap().0;
            let (at_primary, any) = (random.random_ratio(1, 2), random.random_range(0..3));
            if !inflicted.iter().any(|(earlier, ..)| *earlier == Fault::StopApiServer) {
                targets = look(db).await.unwrap_or(targets);
            }
            let Some(target) = targets.get(if at_primary { 0 } else { any }) else { continue };
            // The lab can do nothing more to a node that is off, and cannot cut the power to a frozen disk.
            let is_in_the_way = |(earlier, _, node): &(Fault, String, Node)| match earlier {
                Fault::PowerOff => *node == target.node || is_block(fault),
                Fault::FreezeDisk => *node == target.node && fault == Fault::PowerOff,
                _ => false,
            };
            if !inflicted.iter().any(is_in_the_way)
                && inflict(db, fault, target, &targets).await.is_ok()
            {
                *counts.entry(fault).or_default() += 1;
                inflicted.push((fault, target.name.clone(), target.node));
            }
            tokio::time::sleep(Duration::from_millis(random.random_range(0..1500))).await;
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(0..3000))).await;
        sandbox.mend();
        sandbox.start_api_server().await;
        for node in Node::ALL {
            sandbox.power_on(node).await;
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(0..8000))).await;

        let victims: Vec<_> =
            inflicted.iter().map(|(fault, pod, _)| format!("{fault:?} {pod}")).collect();
        let writes: usize = judges.iter().map(|judge| judge.acknowledged_since(burst)).sum();
        println!(
            "{:4} {writes:5} writes through {}",
            counts.values().sum::<usize>(),
            victims.join(", ")
        );
        assert!(judges[0].silence() < LONGEST_GAP, "writes have been away for too long");
    }
    let stopped = Instant::now();
    db.settled().await;
    let (healing, mut acknowledged) = (stopped.elapsed(), 0);
    for judge in &judges {
        judge.assert_nothing_lost().await;
        acknowledged += judge.verdict().await.acknowledged;
    }
    println!(
        "Seed {seed}, {:.0?}: none of {acknowledged} acknowledged writes lost, through {counts:?}\n\
         It reached epoch {}, and healed {healing:.1?} after the last burst. The longest gap was {:.1?}",
        started.elapsed(),
        db.epoch().await,
        judges[0].longest_gap_since(started),
    );

    assert!(judges[0].longest_gap_since(started) < LONGEST_GAP, "writes were away for too long");

    judges.iter_mut().for_each(Judge::stop);
    db.archived().await;
    db.recoverable().await;
    let copy = db.copy("copy", &[]).await.unwrap();
    for judge in &judges {
        assert_eq!(judge.verdict_at(&way_into(&copy).await).await.lost, [0; 0]);
    }
    let recovery = db.status().await["recovery"].take();
    println!(
        "A restore has them all: {}\nThe windows: {}",
        copy.status().await["origin"],
        recovery["windows"]
    );
}

/// The instances that have an address, and of them the primary first.
async fn look(db: &Database<'_>) -> Result<Vec<Target>> {
    let primary =
        db.record_map().await?.record.map(|record| db.names().instance(record.primary.ordinal));
    let (pods, claims) =
        (db.sandbox.list("Pod").await?, db.sandbox.list("PersistentVolumeClaim").await?);
    let target = |pod: Value| {
        let name =
            pod["metadata"]["name"].as_str().filter(|name| db.names().ordinal(name).is_some())?;
        let claim = claims.iter().find(|claim| claim["metadata"]["name"] == name)?;
        Some(Target {
            name: name.into(),
            node: pod["spec"]["nodeName"].as_str()?.parse().ok()?,
            address: pod["status"]["podIP"].as_str()?.into(),
            volume: claim["spec"]["volumeName"].as_str()?.into(),
            pod,
        })
    };
    let mut targets: Vec<_> = pods.into_iter().filter_map(target).collect();
    targets.sort_by_key(|target| Some(&target.name) != primary.as_ref());
    Ok(targets)
}

fn is_block(fault: Fault) -> bool {
    matches!(fault, Fault::BlockLog | Fault::BlockAcknowledgements)
}

/// Fails if earlier faults have left nothing for this one to strike. It is then not counted.
async fn inflict(db: &Database<'_>, fault: Fault, target: &Target, all: &[Target]) -> Result<()> {
    let (sandbox, Target { name, pod, node, address, volume }) = (db.sandbox, target);
    let (node, port) = (*node, db.log_port());
    let others = all.iter().filter(|other| other.name != *name);
    match fault {
        Fault::KillServer => Process::server_of(pod)?.signal(Signal::SIGKILL),
        Fault::KillAgent => Process::first_in(pod)?.signal(Signal::SIGKILL),
        Fault::PauseServer => Process::server_of(pod)?.pause(sandbox),
        Fault::PauseAgent => Process::first_in(pod)?.pause(sandbox),
        Fault::FreezeDisk => {
            let [frozen, thawed] = [volume, volume].map(String::clone);
            blocking(move || volumes::freeze(node, &frozen)).await?;
            sandbox.afterwards(move || volumes::thaw(node, &thawed));
        }
        Fault::BlockLog => {
            for other in others {
                sandbox
                    .block(other.node, address, &other.address, &format!("--sport {port}"))
                    .await;
            }
        }
        Fault::BlockAcknowledgements => {
            for other in others {
                sandbox.block(node, &other.address, address, &format!("--dport {port}")).await;
            }
        }
        // After another fault it may rightly refuse, or be unable to finish until that is undone.
        Fault::Switchover => {
            drop(sandbox.holdfast(&["switchover", &db.name, "--timeout=2s"]).await)
        }
        Fault::DeletePod => drop(sandbox.kubectl(&["delete", "pod", name, "--wait=false"]).await?),
        Fault::DeletePodByForce => {
            sandbox
                .kubectl(&["delete", "pod", name, "--wait=false", "--force", "--grace-period=0"])
                .await?;
        }
        Fault::CutNode => sandbox.cut(node).await,
        Fault::PowerOff => sandbox.power_off(node).await,
        Fault::StopApiServer => sandbox.stop_api_server().await,
    }
    Ok(())
}
