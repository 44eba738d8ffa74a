//! Growing a database's volumes.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_plan::kubernetes::pvc::{self, Growth};
use kube::ResourceExt;

use super::{Groups, Part};
use crate::database::observe::Observed;
use crate::kube_api::{Event, Write};
use crate::render;

/// Returns why the volumes do not follow the spec, or not yet.
pub(super) fn grow(
    Observed { database, own, object, now, .. }: &Observed,
    writes: &mut Groups,
) -> Option<Verdict> {
    let (storage, sizing) = (own.storage(database), own.sizing(database));
    let (size, mut refusal) = (&storage.size.0, sizing.refusal);
    for claim in own.claims.values() {
        match pvc::growth(claim, sizing.bytes) {
            Growth::None => {}
            Growth::Failed(why) => {
                refusal = refusal.or(Some(format!("{}: {why}", render::pvc::cannot_grow(claim))))
            }
            Growth::Due => {
                let message = &format!("{} grows to {size}", claim.name_any());
                let event =
                    Event { is_warning: false, reason: Reason::Growing, id: message, message };
                writes.in_order(
                    Part::Growth,
                    [render::pvc::resize(claim, &storage), Write::event(*object, event, *now)],
                );
            }
        }
    }
    // A file system grows only while it is mounted.
    let short = own
        .claims
        .values()
        .find(|claim| pvc::capacity(claim).is_some_and(|has| has < sizing.bytes));
    let waiting = short
        .filter(|_| !database.spec.common.hibernated)
        .map(|claim| format!("{} has yet to reach {size}", claim.name_any()));
    refusal
        .map(|why| Verdict::no(Reason::StorageNotChanged, why))
        .or(waiting.map(|what| Verdict::yes(Reason::Growing, what)))
}
