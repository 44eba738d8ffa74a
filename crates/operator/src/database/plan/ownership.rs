//! The owners and the labels of a database's pods, and of the objects that hold its data.

use std::collections::BTreeMap;

use holdfast_api::database::Kind;
use holdfast_api::names::{annotation, label};
use holdfast_plan::kubernetes::is_deleted;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::database::observe::Observed;
use crate::database::spec::Database;
use crate::kube_api::{Live, Write};
use crate::objects::{Owner, any};

fn set_owns<'a>(owner: &Owner, all: impl Iterator<Item = &'a dyn Live>, owns: bool) -> Vec<Write> {
    let own = all.filter(|live| live.metadata().deletion_timestamp.is_none() && owner.has(*live));
    own.filter_map(|live| owner.set_owns(live, owns)).map(|write| write.tolerating(404)).collect()
}

/// For a database whose spec cannot be used.
pub fn retain(kind: Kind, object: &DynamicObject, data: &[Box<dyn Live>]) -> Vec<Write> {
    set_owns(&Owner::of_database(kind, &object.metadata), data.iter().map(Box::as_ref), false)
}

/// Follows `deletionPolicy`.
pub(super) fn of_data(Observed { database, own, .. }: &Observed) -> Vec<Write> {
    let sources =
        database.spec.access.holders.iter().flat_map(|user| &user.password.password_secret);
    let generated = sources
        .filter(|source| source.generate)
        .filter_map(|source| own.given_secrets.get(&source.name));
    let secrets = own.secrets.values().chain(generated).chain(&own.labelled_secrets);
    let secrets =
        BTreeMap::from_iter(secrets.map(|secret| (secret.name_any(), secret as &dyn Live)));
    let claims = own.claims.values().chain(own.kept.values()).map(|claim| claim as &dyn Live);
    set_owns(
        &database.owner,
        secrets.into_values().chain(any(&own.record)).chain(claims),
        database.deletes_data(),
    )
}

/// While an alias `is_contested`, another database's Service could select the pods by the labels that it knows.
pub(super) fn of_instances(
    Observed { database, own, .. }: &Observed,
    is_contested: bool,
    is_serving: bool,
) -> Vec<Write> {
    let mut writes = set_owns(&database.owner, own.pods.values().map(|pod| pod as _), true);
    // A role changes the read Service, and kube-proxy applies one change a second. In a failover,
    // that of the write Service must come first.
    let primary =
        own.record_map.record.as_ref().filter(|_| is_serving).map(|record| record.primary.ordinal);
    for (ordinal, pod) in own.pods.iter().filter(|(_, pod)| !is_deleted(*pod)) {
        let role = match primary.is_some() || own.record_map.standby.is_some() {
            true => Some(if primary == Some(*ordinal) { "primary" } else { "replica" }),
            false => pod.labels().get(label::ROLE).map(String::as_str),
        };
        writes.extend(relabel(database, pod, role, is_contested));
    }
    writes.extend(own.outgoing.values().filter(|pod| !is_deleted(*pod)).map(Write::delete));
    for (claims, is_kept) in [(&own.claims, false), (&own.kept, true)] {
        let mislabelled =
            claims.values().filter(|claim| claim.labels().contains_key(label::KEPT) != is_kept);
        writes.extend(mislabelled.map(|claim| {
            Write::merge(
                claim,
                json!({"metadata": {"labels": {label::KEPT: is_kept.then_some("true")}}}),
            )
        }));
    }
    writes
}

/// Gives a pod the labels of its `role`, unless it has them.
fn relabel(
    database: &Database,
    pod: &Pod,
    role: Option<&str>,
    is_contested: bool,
) -> Option<Write> {
    let given = database.spec.common.role_labels.as_ref().filter(|_| !is_contested);
    let wanted = given.map(|labels| labels.of(role)).unwrap_or_default();
    let names = wanted.keys().cloned().reduce(|all, name| all + "," + &name);
    let before = pod.annotations().get(annotation::ROLE_LABELS);
    let former = before.into_iter().flat_map(|names| names.split(','));
    let mut labels = BTreeMap::from_iter(former.map(|name| (name, None)));
    labels.extend(wanted.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
    labels.insert(label::ROLE, role);
    labels.retain(|name, value| pod.labels().get(*name).map(String::as_str) != *value);
    let change =
        json!({"metadata": {"labels": labels, "annotations": {annotation::ROLE_LABELS: names}}});
    (!labels.is_empty() || before != names.as_ref())
        .then(|| Write::merge(pod, change).tolerating(404))
}
