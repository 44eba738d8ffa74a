//! The operator: its real plan for the pods and claims, on what the simulation shows it.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_api::names::Names;
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{Bootstrap, Build, Config, PROTOCOL};
use holdfast_plan::database::spread::Relocation;
use holdfast_plan::database::{self, Action, DatabaseView, Instance};
use serde_json::json;

use crate::state::{FAILOVER_AFTER, NAME, Pod, Pvc, REBUILD_AFTER, Sim, State, Volume};
use crate::troubles::Trouble;

const IMAGE: &str = "image";
const ACCOUNTS: &str = "accounts";

pub async fn run(sim: &Sim) {
    let is_away = |state: &State| {
        state.troubles.has(Trouble::ApiAway) || state.troubles.has(Trouble::OperatorAway)
    };
    loop {
        sim.sleep(50..500).await;
        let (actions, seen) = {
            let mut state = sim.lock();
            if is_away(&state) {
                continue;
            }
            release_claims(&mut state);
            ensure_record(&mut state);
            ensure_config(&mut state);
            (with_view(&state, database::plan).actions, identities(&state))
        };
        // The world moves on between a look and its consequences.
        for action in actions {
            sim.sleep(5..150).await;
            let mut state = sim.lock();
            if !is_away(&state) {
                perform(&mut state, &seen, action);
            }
        }
    }
}

/// What deletions have as their precondition: the claims' volumes, and the pods' UIDs.
struct Identities {
    volumes: Vec<usize>,
    pods: Vec<u64>,
}

fn identities(state: &State) -> Identities {
    Identities {
        volumes: state.claims.values().map(|claim| claim.volume).collect(),
        pods: state.pods.iter().map(|pod| pod.uid).collect(),
    }
}

/// Kubernetes keeps a claim for as long as a pod uses it.
fn release_claims(state: &mut State) {
    let pods = &state.pods;
    let is_used = |claim: &Pvc| pods.iter().any(|pod| pod.listed && pod.volume == claim.volume);
    state.claims.retain(|_, claim| !claim.deleting || is_used(claim));
}

fn ordinals(state: &State) -> BTreeSet<Ordinal> {
    let pods = state.pods.iter().filter(|pod| pod.listed).map(|pod| pod.ordinal);
    (1..=state.spec.instances).chain(state.claims.keys().copied()).chain(pods).collect()
}

fn ensure_record(state: &mut State) {
    if state.api.record_map.generation.is_none() {
        let founder = state.claims.is_empty().then_some(1);
        let record_map = state.edit_record_map();
        (record_map.generation, record_map.founder) = (Some("0".into()), founder);
    }
    if state.api.record_map.build.is_none() {
        state.edit_record_map().build =
            Some(Build { requested: IMAGE.into(), resolved: IMAGE.into() });
    }
    let claimed = Vec::from_iter(state.claims.keys().copied());
    if state.api.record_map.reports.keys().any(|ordinal| !claimed.contains(ordinal)) {
        state.edit_record_map().reports.retain(|ordinal, _| claimed.contains(ordinal));
    }
}

fn ensure_config(state: &mut State) {
    let mut config = state.api.config.as_ref().cloned().unwrap_or_else(|| first_config(state));
    config.instances = state.api.record_map.seats(1..=state.spec.instances);
    config.peers = ordinals(state).into_iter().collect();
    config.mode = state.spec.mode();
    config.revision = format!("{:?}{:?}{}", config.instances, config.peers, config.mode);
    config.bootstrap = state.api.record_map.record.is_none().then_some(Bootstrap::Empty);
    let listed = state.pods.iter().filter(|pod| pod.listed);
    let uids = Vec::from_iter(listed.clone().map(|pod| pod.uid.to_string()));
    config.departed = state.api.record_map.departed(&uids);
    let doomed = state.claims.iter().filter(|(_, claim)| claim.deleting);
    config.doomed = doomed.map(|(ordinal, _)| *ordinal).collect();
    config.nodes = listed.filter_map(|pod| Some((pod.ordinal, pod.node?.to_string()))).collect();
    if state.api.config.as_ref() != Some(&config) {
        *state.edit(|api| &mut api.config) = Some(config);
    }
}

fn first_config(state: &State) -> Config {
    let config = json!({
        "protocol": PROTOCOL, "revision": "", "kind": state.engine.kind(), "instances": [], "peers": [],
        "mode": state.spec.mode(), "failoverAfterMillis": FAILOVER_AFTER.as_millis() as u64,
        "unreachableAfterMillis": (state.engine != crate::Engine::Etcd).then_some(700), "maxReplicaLagMillis": 10_000,
        "keepHistoryMillis": 20_000, "volumeBytes": 1 << 30, "parameters": {}, "accounts": ACCOUNTS, "backups": [],
    });
    serde_json::from_value(config).expect("these are the fields that a config needs")
}

pub fn with_view<T>(state: &State, look: impl FnOnce(&DatabaseView) -> T) -> T {
    let (route, lineage) = (
        state.api.route.as_ref(),
        state.api.record_map.record.as_ref().map(|record| &record.lineage),
    );
    look(&DatabaseView {
        names: Names(NAME),
        last: state.spec.instances,
        mode: state.spec.mode(),
        rebuild_after: REBUILD_AFTER,
        hibernated: false,
        can_make_pods: true,
        allow_collation_change: false,
        closed_until: None,
        image: IMAGE,
        revision: state.api.config.as_ref().map_or("", |config| &config.revision),
        accounts: ACCOUNTS,
        record_map: &state.api.record_map,
        routed_epoch: route
            .filter(|route| Some(&route.lineage) == lineage)
            .map_or(0, |route| route.epoch),
        instances: ordinals(state).into_iter().map(|ordinal| describe(state, ordinal)).collect(),
    })
}

fn describe(state: &State, ordinal: Ordinal) -> Instance {
    let pod = state.listed_pod(ordinal).map(|pod| &state.pods[pod]);
    let lost_for = |pod: &Pod| {
        let report = state
            .api
            .record_map
            .reports
            .get(&ordinal)
            .filter(|its| its.pod_uid == pod.uid.to_string());
        let has_failed = report.is_some_and(|report| report.disk_failed);
        let node = pod.node.or(state.volumes[pod.volume].node)?;
        let since =
            pod.unready_since.filter(|_| has_failed || !state.troubles.reaches_api(Some(node)))?;
        Some(state.now - since)
    };
    Instance {
        ordinal,
        claim: state.claims.get(&ordinal).map(|claim| database::Pvc {
            deleting: claim.deleting,
            unbound: state.volumes[claim.volume].node.is_none(),
            ..Default::default()
        }),
        pod: pod.map(|pod| database::Pod {
            uid: pod.uid.to_string(),
            node: pod.node.map(|node| node.to_string()),
            image: IMAGE.into(),
            deleting: pod.deleted_at.is_some(),
            ready: pod.unready_since.is_none(),
            agent_runs: pod.container.is_some(),
            relocation: match pod.node.zip(state.freest_node()) {
                Some((own, free)) if state.pods_on(free) + 1 < state.pods_on(own) => {
                    Relocation::Volume
                }
                _ => Relocation::Needless,
            },
            ..Default::default()
        }),
        lost_for: pod.and_then(lost_for),
    }
}

fn perform(state: &mut State, seen: &Identities, action: Action) {
    tracing::info!("operator: {action:?}");
    let claim = |state: &State, ordinal| {
        state
            .claims
            .get(&ordinal)
            .map(|claim| claim.volume)
            .filter(|one| seen.volumes.contains(one))
    };
    match action {
        Action::CreateClaim(ordinal) if !state.claims.contains_key(&ordinal) => {
            state.new_claim(ordinal, Volume::default());
        }
        Action::CreatePod { ordinal, .. } if state.listed_pod(ordinal).is_none() => {
            let Some(volume) = claim(state, ordinal) else { return };
            let pod = Pod {
                uid: state.new_id(),
                ordinal,
                volume,
                node: None,
                listed: true,
                forgotten: false,
                deleted_at: None,
                unready_since: Some(state.now),
                reported_at: state.now,
                due: state.now + Duration::from_millis(500),
                container: None,
                remembered: Default::default(),
            };
            state.pods.push(pod);
        }
        Action::DeletePod(ordinal) | Action::AbandonPod(ordinal) => {
            let pod =
                state.listed_pod(ordinal).filter(|pod| seen.pods.contains(&state.pods[*pod].uid));
            if let Some(pod) = pod {
                state.delete_pod(pod, matches!(action, Action::AbandonPod(_)));
            }
        }
        Action::DeleteClaim(ordinal) => {
            if let Some(volume) = claim(state, ordinal) {
                state.claims.insert(ordinal, Pvc { volume, deleting: true });
                state.judge_deletion(volume);
            }
        }
        Action::Vacate(ordinal) => state.edit_record_map().vacating = ordinal,
        Action::Request(request) => state.edit_record_map().request = Some(request),
        Action::WithdrawRequest => state.edit_record_map().request = None,
        Action::CreateClaim(_) | Action::CreatePod { .. } => {}
    }
}

impl State {
    pub fn new_claim(&mut self, ordinal: Ordinal, volume: Volume) {
        self.claims.insert(ordinal, Pvc { volume: self.volumes.len(), deleting: false });
        self.volumes.push(volume);
    }

    pub fn delete_pod(&mut self, pod: usize, by_force: bool) {
        let pod = &mut self.pods[pod];
        pod.deleted_at.get_or_insert(self.now);
        pod.listed &= !by_force;
    }
}
