//! The controller of the kind SnapshotController.

pub mod crds;
mod platform;
pub mod workload;

use std::time::Duration;

use anyhow::{Result, bail};
use holdfast_api::SnapshotController;
use holdfast_api::condition::{AVAILABLE, DEGRADED, PROGRESSING, UPGRADEABLE, Verdict};
use holdfast_api::csi::controller::{ControllerStatus, ManagementState, SnapshotControllerSpec};
use holdfast_plan::snapshot_controller::{self as plan, Rollout};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, ListParams};

use crate::controllers::Recheck;
use crate::kube_api::{MANAGER, Namespace, parse, resource};
use crate::objects::{self, Owner};
use crate::{Context, pod_state};
use workload::NAME;

pub const NAME_LABEL: &str = "holdfast.dev/snapshot-controller";
/// The nodes and the platform's workloads change too often to be watched.
const PACE: Duration = Duration::from_secs(30);
const NOT_ALLOWED: &str = "the operator has no right to install CRDs and cluster roles: \
                           run `holdfast install` again with --manage-snapshot-controller";

struct Manager<'a> {
    context: &'a Context,
    owner: Owner,
    spec: SnapshotControllerSpec,
}

/// What was found, in the terms of the four conditions.
struct State {
    available: Verdict,
    progressing: Verdict,
    degraded: Option<Verdict>,
    /// What stands in the way of an upgrade.
    obstacle: Option<Verdict>,
    deployment: Option<DynamicObject>,
}

pub async fn reconcile(context: &Context, _: &str, name: &str) -> Result<Recheck> {
    let (cluster, kind) = (context.cluster.namespace(""), resource::<SnapshotController>());
    let object = cluster.get(&kind, name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        return Ok(None);
    };
    let SnapshotController { spec, status, .. } = parse(&object)?;
    let manager = Manager { context, owner: Owner::new(&kind.kind, &object, NAME_LABEL), spec };
    let (state, pace) = match manager.converge().await {
        Ok(state) => (state, PACE),
        Err(error) => {
            let degraded = Some(Verdict::yes("ApplyFailed", format!("{error:#}")));
            (State { degraded, ..manager.look().await? }, PACE / 10)
        }
    };
    let status = state.into_status(status.unwrap_or_default(), object.metadata.generation);
    cluster.set_status(&kind, &object, &status).await.map(|()| Some(pace))
}

impl Manager<'_> {
    async fn converge(&self) -> Result<State> {
        let cluster = self.context.cluster.namespace("");
        match self.spec.management_state {
            ManagementState::Unmanaged => {
                let progressing = Verdict::no("Unmanaged", "nothing is changed or repaired");
                let obstacle = Verdict::no(
                    "Unmanaged",
                    "an upgrade would leave the controller and the CRDs behind",
                );
                return Ok(State { progressing, obstacle: Some(obstacle), ..self.look().await? });
            }
            _ if !self.context.settings.manage_snapshot_controller => {
                let progressing = Verdict::no("NotAllowed", NOT_ALLOWED);
                return Ok(State {
                    progressing,
                    degraded: Some(Verdict::yes("NotAllowed", NOT_ALLOWED)),
                    ..self.look().await?
                });
            }
            ManagementState::Removed => {
                let why = "the controller is removed, and the CRDs and the snapshots stay";
                return self.remove(Verdict::no("Removed", why)).await;
            }
            ManagementState::Managed => {}
        }
        let mut crds = crds::observe(cluster).await?;
        let mut foreign = platform::find(self.context, &crds).await?;
        let is_installed = self.look().await?.deployment.is_some();
        if let Some(platform::Foreign { what, runs, .. }) =
            foreign.take_if(|foreign| foreign.is_certain || !is_installed)
        {
            let message = format!(
                "{what} is this cluster's snapshot controller, so it and the CRDs are left alone"
            );
            let mut state =
                self.remove(Verdict { holds: runs, reason: "ProvidedByPlatform", message }).await?;
            state.degraded = (!runs).then(|| {
                Verdict::yes(
                    "ProvidedByPlatform",
                    format!("{what} has no ready pod: mend or delete it"),
                )
            });
            return Ok(state);
        }
        let newer = crds::ensure(cluster, &self.owner, &mut crds).await?;
        if let Some(name) = crds::awaited(&crds) {
            let progressing = Verdict::yes("InstallingCRDs", format!("waiting for the CRD {name}"));
            return Ok(State { progressing, ..self.look().await? });
        }
        self.deploy().await?;

        let mut state = self.look().await?;
        state.degraded = state.degraded.or(foreign.map(|foreign| {
            let why = format!("{} looks like a second snapshot controller: delete it, or set managementState to Removed", foreign.what);
            Verdict::yes("SecondController", why)
        }));
        if !newer.is_empty() {
            let why = format!(
                "these CRDs are newer than Holdfast's, and are left alone: {}",
                newer.join(", ")
            );
            state.available.message += &format!("; {why}");
            state.obstacle = Some(Verdict::no("NewerCRDs", why));
        }
        let unmigrated = crds::unmigrated(&crds).map(|name| {
            let mend =
                "write each of its objects again, and then set status.storedVersions to [v1]";
            Verdict::no(
                "OldVersionStored",
                format!("the CRD {name} keeps an earlier version: {mend}"),
            )
        });
        Ok(State { obstacle: unmigrated.or(state.obstacle), ..state })
    }

    fn home(&self, resource: &ApiResource) -> Namespace<'_> {
        let is_global = resource.kind.starts_with("Cluster");
        self.context.cluster.namespace(if is_global {
            ""
        } else {
            self.context.snapshot_namespace()
        })
    }

    async fn deploy(&self) -> Result<()> {
        let cluster = self.context.cluster.namespace("");
        let nodes = cluster.list(&resource::<Node>(), &ListParams::default().limit(2)).await?;
        let all = workload::build(
            &self.owner,
            self.context.snapshot_namespace(),
            &self.spec,
            plan::replicas(nodes.len()),
        );
        for (resource, mut wanted) in workload::resources().iter().zip(all) {
            if let Some(pod) = wanted.data.pointer_mut("/spec/template/spec") {
                self.context.settings.localise(pod);
            }
            let home = self.home(resource);
            let live = home.get(resource, NAME).await?;
            if live.as_ref().is_some_and(|live| live.metadata.deletion_timestamp.is_some()) {
                bail!("waiting for the deleted {} {NAME} to go", resource.kind);
            }
            // Applying takes back a change, but not an addition.
            if let Some(live) = live.as_ref().filter(|live| has_foreign_spec(live)) {
                home.replace_spec(live, &wanted.data["spec"]).await?;
            }
            objects::ensure(home, live.as_ref(), wanted).await?;
        }
        Ok(())
    }

    async fn remove(&self, available: Verdict) -> Result<State> {
        for resource in workload::resources().iter().rev() {
            if let Some(live) = self.home(resource).get(resource, NAME).await? {
                self.home(resource).delete(&live, false).await?;
            }
        }
        let progressing = Verdict::no(available.reason, "there is nothing to roll out");
        Ok(State { available, progressing, degraded: None, obstacle: None, deployment: None })
    }

    /// The Deployment as it is.
    async fn look(&self) -> Result<State> {
        let home = self.home(&resource::<Deployment>());
        let deployment = home.get(&resource::<Deployment>(), NAME).await?;
        let pods = home.list(&resource::<Pod>(), &self.owner.selection()).await?;
        let staying = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let mut rollout = deployment.as_ref().map(rollout).unwrap_or_default();
        rollout.problem = staying.filter_map(pod_state::problem).next().or(rollout.problem);
        let degraded = rollout.problem.clone().map(|why| Verdict::yes("PodFailing", why));
        let obstacle =
            degraded.as_ref().map(|_| Verdict::no("PodFailing", "mend the controller first"));
        Ok(State {
            available: rollout.available(),
            progressing: rollout.progressing(),
            degraded,
            obstacle,
            deployment,
        })
    }
}

fn has_foreign_spec(live: &DynamicObject) -> bool {
    live.managed_fields().iter().any(|entry| {
        entry.manager.as_deref() != Some(MANAGER)
            && entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some())
    })
}

fn count(value: &serde_json::Value) -> u32 {
    value.as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0)
}

fn rollout(deployment: &DynamicObject) -> Rollout {
    let status = &deployment.data["status"];
    let failures = [("ReplicaFailure", "True"), ("Progressing", "False")].into_iter();
    let mut failures = failures.map(|(name, bad)| (objects::condition(deployment, name), bad));
    Rollout {
        wanted: count(&deployment.data["spec"]["replicas"]),
        observed: status["observedGeneration"].as_i64() == deployment.metadata.generation,
        total: count(&status["replicas"]),
        updated: count(&status["updatedReplicas"]),
        available: count(&status["availableReplicas"]),
        problem: failures
            .find(|(found, bad)| found["status"] == *bad)
            .and_then(|(found, _)| found["message"].as_str().map(str::to_owned)),
    }
}

impl State {
    fn into_status(self, before: ControllerStatus, generation: Option<i64>) -> ControllerStatus {
        let verdicts = [
            (AVAILABLE, self.available),
            (PROGRESSING, self.progressing),
            (
                DEGRADED,
                self.degraded.unwrap_or(Verdict::no("AsExpected", "nothing needs attention")),
            ),
            (
                UPGRADEABLE,
                self.obstacle.unwrap_or(Verdict::yes("AsExpected", "nothing stands in the way")),
            ),
        ];
        let now = Timestamp::now();
        let version = self.deployment.as_ref().and_then(|live| {
            let image = live.data["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
            image
                .filter(|_| rollout(live).is_complete())
                .map(|image| plan::version(image).into())
                .or(before.version)
        });
        ControllerStatus {
            observed_generation: generation,
            conditions: verdicts
                .map(|(name, verdict)| {
                    verdict.to_condition(name, &before.conditions, generation, now)
                })
                .into(),
            ready_replicas: self
                .deployment
                .map_or(0, |live| count(&live.data["status"]["readyReplicas"])),
            version,
        }
    }
}
