//! From the planner's actions on a database's instances to writes.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::condition::Reason;
use holdfast_api::names::{annotation, key};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::{Bootstrap, Moves};
use holdfast_plan::database::{Action, DatabaseView, Plan, spread};
use holdfast_plan::kubernetes::{age, is_deleted, pod, pvc};
use holdfast_plan::{snapshot, storage};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::{Groups, Part, record};
use crate::database::observe::Observed;
use crate::database::render::pod::{Instance, instance};
use crate::kube_api::Write;
use crate::{Install, render};

/// A restore that keeps failing should not keep the storage system busy.
const RENEWAL_PAUSE: Duration = Duration::from_secs(30);

/// One group for each instance, and one for the record.
pub(super) fn groups(
    install: &Install,
    observed: &Observed,
    view: &DatabaseView,
    plan: &Plan,
) -> Vec<Vec<Write>> {
    let mut groups = BTreeMap::<Option<Ordinal>, Vec<Write>>::new();
    for action in &plan.actions {
        groups.entry(action.instance()).or_default().extend(write(install, observed, action));
    }
    let (moved, moves) = moves(observed, view, plan);
    if let Some(map) = observed.own.record.as_ref().filter(|_| moves != view.record_map.moves) {
        groups.entry(moved).or_default().push(record::note(map, key::MOVES, moves));
    }
    groups.into_values().collect()
}

fn write(
    install: &Install,
    observed @ Observed { own, .. }: &Observed,
    action: &Action,
) -> Option<Write> {
    Some(match action {
        // The last volume's report must go first, or it would be taken to be about this one.
        Action::CreateClaim(ordinal) if own.abandoned_reports().any(|one| one == *ordinal) => {
            return None;
        }
        Action::CreateClaim(ordinal) => Write::create(&new_claim(observed, *ordinal)),
        // The primary of the volumes that a Restore has set aside must be gone before the next routes.
        Action::CreatePod { .. } if own.outgoing.values().any(pod::is_ready) => return None,
        Action::CreatePod { ordinal, requested, image } => {
            let (claim, record_map) = (own.claims.get(ordinal)?, &own.record_map);
            let converts = record_map
                .converting()
                .and(record_map.record.as_ref())
                .is_some_and(|record| record.primary.ordinal == *ordinal);
            let wanted = Instance {
                ordinal: *ordinal,
                claim_uid: claim.metadata.uid.as_deref()?,
                snapshot: claim.annotations().get(annotation::SNAPSHOT).map(String::as_str),
                requested,
                image,
                old_image: record_map
                    .build
                    .as_ref()
                    .filter(|_| converts)
                    .map(|build| &*build.resolved),
            };
            Write::create(&instance(install, observed, &wanted))
        }
        Action::DeletePod(ordinal) => Write::delete(own.pods.get(ordinal)?),
        Action::AbandonPod(ordinal) => Write::abandon(own.pods.get(ordinal)?),
        Action::DeleteClaim(ordinal) => Write::delete(own.claims.get(ordinal)?),
        Action::Vacate(ordinal) => record::note(own.record.as_ref()?, key::VACATING, *ordinal),
        Action::Request(request) => record::note(own.record.as_ref()?, key::REQUEST, Some(request)),
        // A person's request may have taken its place.
        Action::WithdrawRequest => {
            Write::amend(own.record.as_ref()?, json!({"data": {key::REQUEST: null}}))
        }
    })
}

fn new_claim(Observed { database, own, .. }: &Observed, ordinal: Ordinal) -> PersistentVolumeClaim {
    let storage = own.storage(database);
    let mut claim =
        render::pvc::kept(&database.owner, &database.claim_names().instance(ordinal), &storage);
    // Once there is a database, the snapshot may be gone, and its log far behind.
    let decision = own.record_map.decision.as_ref().filter(|_| !own.record_map.has_data());
    let source = decision.and_then(|decision| decision.bootstrap.snapshot());
    let size = storage::room_to_copy(own.wanted_size(database), &own.sizes())
        .map_or(storage.size.0.to_string(), |bytes| bytes.to_string());
    claim.spec = Some(render::pvc::spec(
        size,
        storage.class_name.as_deref(),
        source.map(|source| &*source.name),
    ));
    claim
        .annotations_mut()
        .extend(source.map(|source| (annotation::SNAPSHOT.into(), source.id.clone())));
    if !own.volumes.ordinals(database.spec.common.instances).contains(&ordinal) {
        claim.annotations_mut().insert(annotation::TEMPORARY.into(), "true".into());
    }
    claim
}

/// The replica that the `plan` moves off a shared node, if any, and the moves that then count against another.
fn moves(
    observed: &Observed,
    view: &DatabaseView,
    plan: &Plan,
) -> (Option<Ordinal>, Option<Moves>) {
    let revision = observed.placement_revision();
    let earlier = spread::fruitless(view, &revision).cloned();
    if let [Action::DeletePod(ordinal) | Action::DeleteClaim(ordinal), ..] = &plan.actions[..]
        && let Some((_, Some(offer))) = observed.probes.relocations.get(ordinal)
        && plan.progressing.reason == Reason::Spreading
    {
        let offers =
            earlier.into_iter().flat_map(|moves| moves.offers).chain([offer.clone()]).collect();
        return (
            Some(*ordinal),
            Some(Moves { revision, crowding: view.crowding().unwrap_or_default(), offers }),
        );
    }
    (None, earlier)
}

/// Deletes the claims that hold no data and will not get their snapshot's, so that they are made anew.
/// There is a `bootstrap` only until the database has data.
pub(super) fn renew_for_snapshot(
    Observed { own, work, now, .. }: &Observed,
    bootstrap: Option<&Bootstrap>,
    writes: &mut Groups,
) {
    let wanted = bootstrap.and_then(Bootstrap::snapshot).map(|source| &source.id);
    for (ordinal, claim) in &own.claims {
        let is_spent = wanted.is_some()
            && own.report(*ordinal).is_some_and(|report| report.lacks_snapshot)
            && age(claim.metadata.creation_timestamp.as_ref(), *now) > Some(RENEWAL_PAUSE);
        // It would wait for ever for a snapshot that is gone.
        let made_from = claim.annotations().get(annotation::SNAPSHOT);
        let is_outdated = match pvc::source(claim) {
            _ if made_from.is_none() || pvc::volume(claim).is_some() => false,
            _ if bootstrap.is_some() => made_from != wanted,
            Some(name) if own.record_map.has_data() => {
                snapshot::usable(work.snapshots.get(name), name, made_from.map(String::as_str))
                    .is_err()
            }
            _ => false,
        };
        if is_spent || is_outdated {
            let pod = own.pods.get(ordinal).filter(|pod| !is_deleted(*pod)).map(Write::delete);
            writes.in_order(
                Part::Core,
                (!is_deleted(claim)).then(|| Write::delete(claim)).into_iter().chain(pod),
            );
        }
    }
}
