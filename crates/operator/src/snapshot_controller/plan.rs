//! What to write for a SnapshotController, and its four conditions.

use holdfast_api::condition::{AVAILABLE, DEGRADED, PROGRESSING, Reason, UPGRADEABLE, Verdict};
use holdfast_api::csi::controller::{ControllerStatus, ManagementState};
use holdfast_plan::kubernetes::{deployment_condition, is_deleted, pod};
use holdfast_plan::snapshot_controller::{self as steps, Rollout};
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::platform::Foreign;
use super::workload::{self, NAME};
use super::{Observed, crds};
use crate::Install;
use crate::kube_api::{Live, MANAGER, Write};
use crate::objects::ensure;

const NOT_ALLOWED: &str = "the operator has no right to install CRDs and cluster roles: \
                           run `holdfast install` again with --manage-snapshot-controller";

pub(super) struct State {
    available: Verdict,
    progressing: Verdict,
    degraded: Option<Verdict>,
    /// What stands in the way of an upgrade.
    obstacle: Option<Verdict>,
}

pub(super) fn plan(install: &Install, observed: &Observed) -> (Vec<Write>, State) {
    let mut writes = Vec::new();
    let state = match observed.controller.spec.management_state {
        ManagementState::Unmanaged => State {
            progressing: Verdict::no(Reason::Unmanaged, "nothing is changed or repaired"),
            obstacle: Some(Verdict::no(
                Reason::Unmanaged,
                "an upgrade would leave the controller and the CRDs behind",
            )),
            ..as_it_is(observed)
        },
        _ if !install.settings.manage_snapshot_controller => State {
            progressing: Verdict::no(Reason::NotAllowed, NOT_ALLOWED),
            degraded: Some(Verdict::yes(Reason::NotAllowed, NOT_ALLOWED)),
            ..as_it_is(observed)
        },
        ManagementState::Removed => remove(
            observed,
            Verdict::no(
                Reason::Removed,
                "the controller is removed, and the CRDs and the snapshots stay",
            ),
            &mut writes,
        ),
        ManagementState::Managed => manage(install, observed, &mut writes),
    };
    (writes, state)
}

fn manage(install: &Install, observed: &Observed, writes: &mut Vec<Write>) -> State {
    if let Some(Foreign { what, runs, .. }) = observed
        .foreign
        .as_ref()
        .filter(|foreign| foreign.is_certain || observed.deployment.is_none())
    {
        let message = format!(
            "{what} is this cluster's snapshot controller, so it and the CRDs are left alone"
        );
        let degraded = (!runs).then(|| {
            Verdict::yes(
                Reason::ProvidedByPlatform,
                format!("{what} has no ready pod: mend or delete it"),
            )
        });
        return State {
            degraded,
            ..remove(
                observed,
                Verdict { holds: *runs, reason: Reason::ProvidedByPlatform, message },
                writes,
            )
        };
    }
    let (newer, mut state) =
        (crds::keep(&observed.owner, &observed.crds, writes), as_it_is(observed));
    if let Some(name) = crds::awaited(&observed.crds) {
        return State {
            progressing: Verdict::yes(
                Reason::InstallingCRDs,
                format!("waiting for the CRD {name}"),
            ),
            ..state
        };
    }
    let all = workload::build(
        install,
        &observed.owner,
        &observed.controller.spec,
        steps::replicas(observed.nodes),
    );
    for (live, wanted) in observed.objects.iter().map(Option::as_ref).zip(all) {
        if live.is_some_and(is_deleted) {
            let why =
                format!("waiting for the deleted {} {NAME} to go", wanted.api_resource().kind);
            return State { degraded: Some(Verdict::yes(Reason::ApplyFailed, why)), ..state };
        }
        // Applying takes back a change, but not an addition.
        writes.extend(
            live.filter(|live| has_foreign_spec(live))
                .map(|live| Write::replace_spec(live, wanted.data["spec"].clone())),
        );
        writes.extend(ensure(live, wanted));
    }

    state.degraded = state.degraded.or(observed.foreign.as_ref().map(|Foreign { what, .. }| {
        Verdict::yes(Reason::SecondController, format!("{what} looks like a second snapshot controller: delete it, or set managementState to Removed"))
    }));
    if !newer.is_empty() {
        let why = format!(
            "these CRDs are newer than Holdfast's, and are left alone: {}",
            newer.join(", ")
        );
        state.available.message += &format!("; {why}");
        state.obstacle = Some(Verdict::no(Reason::NewerCRDs, why));
    }
    let unmigrated = crds::unmigrated(&observed.crds).map(|name| {
        let mend = "write each of its objects again, and then set status.storedVersions to [v1]";
        Verdict::no(
            Reason::OldVersionStored,
            format!("the CRD {name} keeps an earlier version: {mend}"),
        )
    });
    State { obstacle: unmigrated.or(state.obstacle), ..state }
}

fn remove(observed: &Observed, available: Verdict, writes: &mut Vec<Write>) -> State {
    writes.extend(
        observed
            .objects
            .iter()
            .rev()
            .flatten()
            .filter(|live| !is_deleted(*live))
            .map(Write::delete),
    );
    let progressing = Verdict::no(available.reason, "there is nothing to roll out");
    State { available, progressing, degraded: None, obstacle: None }
}

/// By the Deployment alone.
fn as_it_is(Observed { deployment, pods, .. }: &Observed) -> State {
    let mut rollout = deployment.as_ref().map(rollout).unwrap_or_default();
    rollout.problem =
        pods.iter().filter(|one| !is_deleted(*one)).find_map(pod::problem).or(rollout.problem);
    let degraded = rollout.problem.clone().map(|why| Verdict::yes(Reason::PodFailing, why));
    let obstacle =
        degraded.as_ref().map(|_| Verdict::no(Reason::PodFailing, "mend the controller first"));
    State { available: rollout.available(), progressing: rollout.progressing(), degraded, obstacle }
}

fn has_foreign_spec(live: &DynamicObject) -> bool {
    live.managed_fields().iter().any(|entry| {
        entry.manager.as_deref() != Some(MANAGER)
            && entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some())
    })
}

fn count(replicas: Option<i32>) -> u32 {
    replicas.and_then(|count| count.try_into().ok()).unwrap_or(0)
}

fn rollout(deployment: &Deployment) -> Rollout {
    let status = deployment.status.clone().unwrap_or_default();
    let failure = |(name, bad): (&str, &str)| {
        deployment_condition(deployment, name).filter(|found| found.status == bad)
    };
    Rollout {
        wanted: count(deployment.spec.as_ref().and_then(|spec| spec.replicas)),
        observed: status.observed_generation == deployment.metadata.generation,
        total: count(status.replicas),
        updated: count(status.updated_replicas),
        available: count(status.available_replicas),
        problem: [("ReplicaFailure", "True"), ("Progressing", "False")]
            .into_iter()
            .find_map(failure)
            .and_then(|found| found.message.clone()),
    }
}

/// `state` holds unless the plan's writes have met with a `failure`.
pub(super) fn status(
    observed @ Observed { controller, deployment, now, .. }: &Observed,
    state: State,
    failure: Option<&anyhow::Error>,
) -> ControllerStatus {
    let state = failure.map_or(state, |error| State {
        degraded: Some(Verdict::yes(Reason::ApplyFailed, format!("{error:#}"))),
        ..as_it_is(observed)
    });
    let (before, generation) =
        (controller.status.clone().unwrap_or_default(), controller.metadata.generation);
    let verdicts = [
        (AVAILABLE, state.available),
        (PROGRESSING, state.progressing),
        (
            DEGRADED,
            state.degraded.unwrap_or(Verdict::no(Reason::AsExpected, "nothing needs attention")),
        ),
        (
            UPGRADEABLE,
            state.obstacle.unwrap_or(Verdict::yes(Reason::AsExpected, "nothing stands in the way")),
        ),
    ];
    let version = deployment.as_ref().and_then(|live| {
        let image = live
            .spec
            .as_ref()
            .and_then(|spec| spec.template.spec.as_ref()?.containers.first()?.image.as_deref());
        image
            .filter(|_| rollout(live).is_complete())
            .map(|image| steps::version(image).into())
            .or(before.version.clone())
    });
    ControllerStatus {
        observed_generation: generation,
        conditions: verdicts
            .map(|(name, verdict)| verdict.to_condition(name, &before.conditions, generation, *now))
            .into(),
        ready_replicas: count(
            deployment.as_ref().and_then(|live| live.status.as_ref()?.ready_replicas),
        ),
        version,
    }
}
