//! Keeping the Services of `spec.aliases`. One that fails holds up nothing else.

use holdfast_api::GROUP;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::alias::Alias;
use holdfast_plan::kubernetes::is_deleted;
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use kube::ResourceExt;
use serde_json::json;

use super::{Groups, Part};
use crate::database::observe::Observed;
use crate::database::render::services::{self, MANAGED_BY, NO_ADDRESS};
use crate::kube_api::Write;
use crate::objects::{self, ensure};

#[derive(Default)]
pub(super) struct Aliases {
    /// The names of those that are this database's. Only the config remembers them.
    pub own: Vec<String>,
    pub routes: Vec<String>,
    /// One that it asks for is not its own.
    pub is_contested: bool,
    pub verdict: Option<Verdict>,
}

pub(super) fn plan(
    observed @ Observed { database, own, .. }: &Observed,
    writes: &mut Groups,
) -> Aliases {
    let (wanted, owner, mut found) =
        (&database.spec.common.aliases, &database.owner, Aliases::default());
    for (name, live) in
        own.aliases.iter().filter(|(name, _)| !wanted.iter().any(|alias| alias.name == **name))
    {
        if owner.has(live) && !is_deleted(live) {
            writes.in_order(Part::Aliases, [Write::delete(live)]);
            found.own.push(name.clone());
        }
    }
    for alias in wanted {
        let live = own.aliases.get(&alias.name);
        let verdict = match live.and_then(|live| owner.conflict(live)) {
            Some(conflict) => {
                let labels = objects::selector(&owner.labels).replace(',', " ");
                Some(Verdict::no(
                    Reason::NameTaken,
                    format!("{conflict}. To hand it over with its address, label it {labels}"),
                ))
            }
            None => keep(observed, alias, live, writes),
        };
        let was_own =
            own.last_config.as_ref().is_some_and(|last| last.aliases.contains(&alias.name));
        let is_own = live.map_or(was_own, |live| owner.has(live));
        found.own.extend(is_own.then(|| alias.name.clone()));
        found
            .routes
            .extend((is_own && live.is_some() && alias.is_routed()).then(|| alias.name.clone()));
        found.is_contested |= !is_own;
        found.verdict = found.verdict.or(verdict);
    }
    found
}

fn keep(
    Observed { database, own, .. }: &Observed,
    alias: &Alias,
    live: Option<&Service>,
    writes: &mut Groups,
) -> Option<Verdict> {
    let wanted = services::alias(database, alias);
    let spec = wanted.spec.clone().unwrap_or_default();
    let Some((live, has)) = live
        .and_then(|live| Some((live, live.spec.as_ref()?)))
        .filter(|(_, has)| shape(has) == shape(&spec))
    else {
        let unfit = live.filter(|live| !is_deleted(*live)).map(Write::delete);
        writes.in_order(Part::Aliases, unfit.into_iter().chain(ensure(None::<&Service>, wanted)));
        return None;
    };
    // A Service has one controller, and the last one's deletion would take it along.
    let reference = &database.owner.reference;
    let has_other_owner = live.owner_references().iter().any(|one| one.uid != reference.uid);
    let adoption = has_other_owner
        .then(|| Write::merge(live, json!({"metadata": {"ownerReferences": [reference]}})));
    // A selector that has more than the wanted one is not the same.
    let is_alike = spec.selector.is_none() || spec.selector == has.selector;
    writes.in_order(
        Part::Aliases,
        adoption.into_iter().chain(ensure(Some(live).filter(|_| is_alike), wanted)),
    );

    let write_service =
        own.services.get(&database.names().write_service()).filter(|_| alias.hostname.is_some())?;
    let (address, slice) =
        (write_service.spec.as_ref()?.cluster_ip.as_ref()?, own.slices.get(&alias.name));
    if slice.is_some_and(|slice| slice.labels().get(MANAGED_BY).is_none_or(|by| by != GROUP)) {
        return Some(Verdict::no(
            Reason::NameTaken,
            format!("the EndpointSlice {} is another's: delete it", alias.name),
        ));
    }
    writes.in_order(
        Part::Aliases,
        ensure(slice, services::name_in_dns(database, alias, live, address)),
    );
    None
}

/// What a Service cannot change: it keeps its address for life, and the endpoints of a selector that it loses.
fn shape(spec: &ServiceSpec) -> Option<bool> {
    (spec.cluster_ip.as_deref() == Some(NO_ADDRESS)).then_some(spec.selector.is_none())
}
