//! The controller of the kind SnapshotController.

pub mod crds;
mod plan;
mod platform;
pub mod workload;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::SnapshotController;
use holdfast_api::csi::controller::ManagementState;
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DynamicObject, ListParams};

use crate::Context;
use crate::controllers::Round;
use crate::kube_api::{Write, is_race};
use crate::objects::Owner;
use platform::Foreign;
use workload::NAME;

pub const NAME_LABEL: &str = "holdfast.dev/snapshot-controller";
/// The nodes and the platform's workloads change too often to be watched.
const PACE: Duration = Duration::from_secs(30);

struct Observed {
    now: Timestamp,
    controller: SnapshotController,
    owner: Owner,
    deployment: Option<Deployment>,
    pods: Vec<Pod>,
    /// In the order of [`workload::resources`], if the operator is to change them.
    objects: Vec<Option<DynamicObject>>,
    /// These three if it is to run the controller. Of the nodes, no more than two are counted.
    crds: Vec<Option<DynamicObject>>,
    foreign: Option<Foreign>,
    nodes: usize,
}

pub async fn reconcile(context: &Context, _: &str, name: &str) -> Result<Round> {
    let (cluster, mut has_changed) = (context.api.namespace(""), false);
    let Some(controller) =
        cluster.get::<SnapshotController>(name).await?.filter(|one| !is_deleted(one))
    else {
        return Ok(Round::default());
    };
    let observed = observe(context, controller).await?;
    let (writes, state) = plan::plan(&context.install, &observed);
    let done = cluster.apply_noting(&writes, &mut has_changed).await;
    // What was observed says nothing of a rollout that has only just begun.
    if has_changed && done.is_ok() || done.as_ref().is_err_and(is_race) {
        return Ok(Round::default().due_in(Duration::ZERO));
    }
    let status = plan::status(&observed, state, done.as_ref().err());
    let stored = cluster
        .apply(Write::status(&observed.controller, &observed.controller.status, &status).as_slice())
        .await;
    Ok(Round::polling(PACE).after(done).after(stored))
}

async fn observe(context: &Context, controller: SnapshotController) -> Result<Observed> {
    let (home, now) =
        (context.api.namespace(context.install.snapshot_namespace()), Timestamp::now());
    let (owner, cluster) = (Owner::new(&controller, NAME_LABEL), home.cluster());
    let state = Some(controller.spec.management_state)
        .filter(|_| context.install.settings.manage_snapshot_controller);
    let (deployment, pods) = (home.get(NAME).await?, home.list(&owner.selection()).await?);
    let mut observed = Observed {
        now,
        controller,
        owner,
        deployment,
        pods,
        objects: Vec::new(),
        crds: Vec::new(),
        foreign: None,
        nodes: 0,
    };
    if let Some(ManagementState::Managed | ManagementState::Removed) = state {
        for resource in workload::resources() {
            let within = if resource.kind.starts_with("Cluster") { cluster } else { home };
            observed.objects.push(within.get_in(&resource, NAME).await?);
        }
    }
    if let Some(ManagementState::Managed) = state {
        observed.crds = crds::observe(cluster).await?;
        observed.foreign = platform::find(home, &observed.crds, now).await?;
        observed.nodes = cluster.list::<Node>(&ListParams::default().limit(2)).await?.len();
    }
    Ok(observed)
}
