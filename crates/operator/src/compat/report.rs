//! An older manifest's status, under whichever CRD the cluster has for it, its Events, and the runs that the status is the timer of.

use holdfast_api::condition::{self, Condition, PROGRESSING, Reason, Verdict};
use holdfast_compat::status::{BACKED_UP, HONOURED, Outcome, SERVED, conditions_in};
use holdfast_compat::{OlderKind, Task};
use serde_json::{Value, json};

use super::observe::Observed;
use super::translated::kind_of;
use super::{Manifest, RETRY, export, instances, openshift};
use crate::Install;
use crate::controllers::{RESTING, Round};
use crate::kube_api::{Event, Write};

/// The writes are in order: a run is recorded only once it has been started.
pub(super) fn plan(
    install: &Install,
    observed @ Observed { manifest, translation, .. }: &Observed,
    served: Verdict,
) -> (Vec<Write>, Round) {
    let (kind, mut writes) = (manifest.kind, Vec::new());
    let named = observed.namesakes.iter().flatten().filter(|one| manifest.owner.has(*one));
    let native = named
        .chain(&observed.translated)
        .find(|one| Some(&kind_of(one)) == kind.translated().first())
        .map(|one| json!(one));
    let mut pause = if served.holds || served.reason == Reason::Refused { RESTING } else { RETRY };
    let task = translation.task.as_ref().filter(|_| served.holds);
    let mut status = Outcome {
        kind,
        manifest: &json!(manifest.object),
        translation,
        served,
        native: native.as_ref(),
        now: manifest.now,
    }
    .status();
    match (task, &observed.export) {
        (Some(Task::Export { export, .. }), Some(seen)) => {
            pause = export::advance(install, manifest, export, seen, &mut status, &mut writes)
        }
        (Some(Task::Instances { cluster, schedule }), _) => {
            pause = instances::advance(observed, cluster, schedule, &mut status, &mut writes)
        }
        _ => {}
    }
    let mut forwarded = None;
    if kind == OlderKind::CSISnapshotController {
        status["version"] =
            observed.release.version_of(native.as_ref(), &manifest.object.data["status"]);
        forwarded = observed
            .cluster_operator
            .as_ref()
            .and_then(|live| openshift::report(install, live, &observed.release, &status));
        pause = 6 * RETRY;
    }
    writes.extend(of_status(manifest, status).into_iter().chain(forwarded));
    (writes, Round::polling(pause))
}

/// Adds a task's condition to a new `status`. With no verdict, the last one stands.
pub(super) fn tell(manifest: &Manifest, status: &mut Value, name: &str, verdict: Option<Verdict>) {
    let last = conditions_in(&manifest.object.data["status"]);
    let told = verdict
        .map(|verdict| verdict.to_condition(name, &last, None, manifest.now))
        .or(condition::find(&last, name).cloned());
    if let Some(conditions) = status["conditions"].as_array_mut() {
        conditions.extend(told.map(|one| json!(one)));
    }
}

/// The reason of the Event that a new condition is worth, if any.
fn event_for(one: &Condition, all: &[Condition]) -> Option<Reason> {
    let is_false = one.status == "False";
    Reason::of(one).filter(|reason| match &*one.type_ {
        SERVED | BACKED_UP => is_false,
        // A refusal is told once.
        HONOURED => {
            (is_false || *reason == Reason::FieldsChanged)
                && condition::find(all, SERVED).is_some_and(|served| !Reason::Refused.is_in(served))
        }
        PROGRESSING => matches!(reason, Reason::AccessRefused | Reason::NameTaken),
        _ => false,
    })
}

pub(super) fn of_status(Manifest { object, now, .. }: &Manifest, status: Value) -> Vec<Write> {
    let (before, conditions) = (conditions_in(&object.data["status"]), conditions_in(&status));
    let events = conditions.iter().filter(|one| !before.contains(one)).filter_map(|one| {
        let event = Event {
            is_warning: one.status == "False",
            reason: event_for(one, &conditions)?,
            id: &one.message,
            message: &one.message,
        };
        Some(Write::event(object, event, *now))
    });
    // Zalando's own CRD takes only texts there. The Events tell the rest.
    let mut plain = status.as_object().cloned().unwrap_or_default();
    plain.remove("conditions");
    events
        .chain(
            (object.data["status"] != status)
                .then(|| Write::foreign_status(object, status, Some(plain.into()))),
        )
        .collect()
}
