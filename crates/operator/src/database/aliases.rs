//! The Services of `spec.aliases`, and the labels of `spec.roleLabels`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use holdfast_api::GROUP;
use holdfast_api::condition::Verdict;
use holdfast_api::database::alias::{Alias, Destination};
use holdfast_api::names::{annotation, label};
use holdfast_api::protocol::Config;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::observe::Observed;
use super::spec::Database;
use super::{poolers, supporting};
use crate::kube_api::{Namespace, resource};
use crate::objects;

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";

#[derive(Default)]
pub struct Aliases {
    /// The names of those that are this database's.
    pub own: Vec<String>,
    pub routes: Vec<String>,
    /// Another database's Service could select the pods by the labels that it knows.
    is_contested: bool,
    pub verdict: Option<Verdict>,
}

/// One that fails holds up nothing else. Only the `last` config tells which there were.
pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    last: Option<&Config>,
) -> Aliases {
    let (wanted, mut found) = (&database.spec.aliases, Aliases::default());
    let failed = |error: anyhow::Error| Some(objects::apply_failed(&error));
    let earlier = last.map_or(&[][..], |last| &last.aliases);
    for name in earlier.iter().filter(|name| !wanted.iter().any(|alias| alias.name == **name)) {
        if let Err(error) = remove(namespace, database, name).await {
            found.own.push(name.clone());
            found.verdict = failed(error);
        }
    }
    for alias in wanted {
        let (is_own, verdict) = match ensure_one(namespace, database, observed, alias).await {
            Ok(conflict) => (conflict.is_none(), conflict),
            Err(error) => (earlier.contains(&alias.name), failed(error)),
        };
        found.own.extend(is_own.then(|| alias.name.clone()));
        found.routes.extend((is_own && alias.is_routed()).then(|| alias.name.clone()));
        found.is_contested |= !is_own;
        found.verdict = found.verdict.or(verdict);
    }
    found
}

async fn remove(namespace: Namespace<'_>, database: &Database, name: &str) -> Result<()> {
    match namespace.get(&resource::<Service>(), name).await? {
        Some(live) if database.owner.conflict(&live).is_none() => {
            namespace.delete(&live, false).await
        }
        _ => Ok(()),
    }
}

/// Returns who else has the name.
async fn ensure_one(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    alias: &Alias,
) -> Result<Option<Verdict>> {
    let mut live = namespace.get(&resource::<Service>(), &alias.name).await?;
    if let Some(conflict) = live.as_ref().and_then(|live| database.owner.conflict(live)) {
        let labels = database.owner.selector().replace(',', " ");
        let why = format!("{conflict}. To hand it over with its address, label it {labels}");
        return Ok(Some(Verdict::no("NameTaken", why)));
    }
    let spec = spec(database, alias);
    if let Some(unfit) = live.take_if(|live| cannot_become(&live.data["spec"], &spec)) {
        namespace.delete(&unfit, false).await?;
    }
    // A Service has one controller, and the last one's deletion would take it along.
    if let Some(live) = live
        .as_mut()
        .filter(|live| live.owner_references().iter().any(|one| one.uid != database.uid))
    {
        let owners = json!({"metadata": {"ownerReferences": [database.owner.reference()]}});
        *live = namespace.merge(live, owners).await?;
    }
    // A selector that has more than the wanted one is not the same.
    live.take_if(|live| {
        spec["selector"].is_object() && live.data["spec"]["selector"] != spec["selector"]
    });
    let wanted = supporting::service(database, &alias.name, spec, &Some(alias.exposure.clone()));
    let service = objects::ensure(namespace, live.as_ref(), wanted).await?;

    let write_service = observed.get::<Service>(&database.names().write_service());
    let address = write_service.and_then(|live| live.data["spec"]["clusterIP"].as_str());
    if let Some((hostname, address)) = alias.hostname.as_ref().zip(address) {
        let live = namespace.get(&resource::<EndpointSlice>(), &alias.name).await?;
        let is_ours =
            |live: &DynamicObject| live.labels().get(MANAGED_BY).is_some_and(|by| by == GROUP);
        ensure!(
            live.as_ref().is_none_or(is_ours),
            "the EndpointSlice {} is another's: delete it",
            alias.name
        );
        objects::ensure(namespace, live.as_ref(), name_in_dns(&service, hostname, address)).await?;
    }
    Ok(None)
}

fn spec(database: &Database, alias: &Alias) -> Value {
    let (scheme, port) = (database.engine.scheme(), database.engine.port());
    // By its name, the port leaves out the database's pods that run no server.
    let ports = json!([{"name": scheme, "port": alias.port.unwrap_or(port), "targetPort": scheme}]);
    let (mut spec, [writes, reads]) = (json!({"ports": ports}), database.names().poolers());
    match alias.to {
        Destination::Primary => spec["publishNotReadyAddresses"] = json!(true),
        Destination::Instances => spec["selector"] = json!(database.owner.labels),
        Destination::Replicas => spec["selector"] = supporting::replicas(database),
        Destination::Pooler => spec["selector"] = poolers::selector(database, &writes),
        Destination::ReadPooler => spec["selector"] = poolers::selector(database, &reads),
    }
    if alias.headless || alias.hostname.is_some() {
        spec["clusterIP"] = json!("None");
    }
    spec
}

/// A Service keeps its address for life, and the endpoints of a selector that it loses.
fn cannot_become(live: &Value, wanted: &Value) -> bool {
    let shape = |spec: &Value| (spec["clusterIP"] == "None").then(|| spec["selector"].is_null());
    shape(live) != shape(wanted)
}

/// It resolves to the write Service, so no cache of DNS has to follow a failover.
fn name_in_dns(service: &DynamicObject, hostname: &str, address: &str) -> DynamicObject {
    let (name, port) = (service.name_any(), &service.data["spec"]["ports"][0]);
    let mut slice = DynamicObject::new(&name, &resource::<EndpointSlice>()).data(json!({
        "addressType": if address.contains(':') { "IPv6" } else { "IPv4" },
        "endpoints": [{"addresses": [address], "hostname": hostname, "conditions": {"ready": true}}],
        "ports": [{"name": port["name"], "port": port["port"]}],
    }));
    slice
        .labels_mut()
        .extend([("kubernetes.io/service-name".into(), name), (MANAGED_BY.into(), GROUP.into())]);
    slice.owner_references_mut().push(objects::reference_to(service));
    slice
}

/// The ports that the write Service needs for the aliases that resolve to it.
pub fn ports_in_dns(database: &Database) -> impl Iterator<Item = Value> {
    let own = database.engine.port();
    let named = database.spec.aliases.iter().filter(|alias| alias.hostname.is_some());
    let ports = std::collections::BTreeSet::from_iter(named.filter_map(|alias| alias.port));
    let others = ports.into_iter().filter(move |port| *port != own);
    others
        .map(move |port| json!({"name": format!("alias-{port}"), "port": port, "targetPort": own}))
}

impl Aliases {
    /// The change to a pod's metadata that gives it the labels of its `role`, if it needs any.
    pub fn relabel(
        &self,
        database: &Database,
        pod: &DynamicObject,
        role: Option<&str>,
    ) -> Option<Value> {
        let given = database.spec.role_labels.as_ref().filter(|_| !self.is_contested);
        let wanted = given.map(|labels| labels.of(role)).unwrap_or_default();
        let names = wanted.keys().cloned().reduce(|all, name| all + "," + &name);
        let before = pod.annotations().get(annotation::ROLE_LABELS);
        let former = before.into_iter().flat_map(|names| names.split(','));
        let mut labels = BTreeMap::from_iter(former.map(|name| (name, None)));
        labels.extend(wanted.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
        labels.insert(label::ROLE, role);
        labels.retain(|name, value| pod.labels().get(*name).map(String::as_str) != *value);
        (!labels.is_empty() || before != names.as_ref())
            .then(|| json!({"labels": labels, "annotations": {annotation::ROLE_LABELS: names}}))
    }
}
