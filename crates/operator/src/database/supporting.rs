//! A database's objects that hold no data: its Services, its agents' rights and their config.

use std::collections::BTreeSet;

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::database::service::Exposure;
use holdfast_api::names::{key, label};
use holdfast_api::protocol::{Bootstrap, Config};
use holdfast_engine::etcd::PEER_PORT;
use k8s_openapi::api::core::v1::{ConfigMap, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::observe::Observed;
use super::spec::Database;
use crate::kube_api::{Namespace, resource};
use crate::objects;

pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    config: &Config,
) -> Result<()> {
    let data = json!({"data": {key::CONFIG: serde_json::to_string(config)?}});
    let map = database.owner.object(&resource::<ConfigMap>(), &database.names().config(), data);
    // In this order: a binding needs its Role, and the config sends agents to Secrets that it allows.
    for wanted in rights(database, config).into_iter().chain([budget(database, config), map]) {
        objects::ensure(namespace, observed.counterpart(&wanted), wanted).await?;
    }
    Ok(())
}

/// A quota or a policy may refuse what a user asks of one, so each is tried.
pub async fn ensure_services(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<()> {
    let mut result = Ok(());
    for wanted in services(database) {
        let ensured = objects::ensure(namespace, observed.counterpart(&wanted), wanted).await;
        result = result.and(ensured.map(drop));
    }
    result
}

/// It comes before all else, since a look into a repository may have to sign in with it.
pub async fn ensure_account(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<()> {
    if database.prepares.is_none() {
        let wanted =
            database.owner.object(&resource::<ServiceAccount>(), &database.name, json!({}));
        objects::ensure(namespace, observed.counterpart(&wanted), wanted).await?;
    }
    Ok(())
}

fn services(database: &Database) -> Vec<DynamicObject> {
    let ports = ports(database);
    let mut write_ports = ports.clone();
    objects::append(&mut write_ports, super::aliases::ports_in_dns(database));
    let specs = match database.etcd {
        // The primary's agent owns the write Service's selector, and no probe may delay or undo it.
        None => [
            json!({"ports": write_ports, "publishNotReadyAddresses": true}),
            json!({"ports": ports, "selector": replicas(database)}),
        ],
        Some(_) => [
            json!({"ports": ports, "selector": own_pods_with(database, label::PEERS, &database.name)}),
            json!({
                "clusterIP": "None",
                "publishNotReadyAddresses": true,
                "ports": [ports[0], {"name": "etcd-server", "port": PEER_PORT}],
                "selector": {label::PEERS: database.name},
            }),
        ],
    };
    let exposures = [&database.spec.service, &database.read_service];
    let named = database.service_names().into_iter().zip(specs).zip(exposures);
    named.map(|((name, spec), exposure)| service(database, &name, spec, exposure)).collect()
}

fn own_pods_with(database: &Database, label: &str, value: &str) -> Value {
    let mut selector = json!(database.owner.labels);
    selector[label] = json!(value);
    selector
}

pub fn replicas(database: &Database) -> Value {
    own_pods_with(database, label::ROLE, "replica")
}

pub fn ports(database: &Database) -> Value {
    json!([{"name": database.engine.scheme(), "port": database.engine.port()}])
}

pub fn service(
    database: &Database,
    name: &str,
    spec: Value,
    exposure: &Option<Exposure>,
) -> DynamicObject {
    let mut service = database.owner.object(&resource::<Service>(), name, json!({"spec": spec}));
    let Exposure { kind, metadata, load_balancer_source_ranges } =
        exposure.clone().unwrap_or_default();
    service.data["spec"]["type"] = json!(kind);
    if !load_balancer_source_ranges.is_empty() {
        service.data["spec"]["loadBalancerSourceRanges"] = json!(load_balancer_source_ranges);
    }
    service.labels_mut().extend(metadata.labels);
    service.annotations_mut().extend(metadata.annotations);
    service
}

/// The database's superuser can read the agent's token, so every right names its object.
fn rights(database: &Database, config: &Config) -> [DynamicObject; 2] {
    let names = database.names();
    let has_logins = database.etcd.is_none();
    let mut secrets =
        BTreeSet::from_iter(config.roster.logins.iter().map(|login| login.secret.clone()));
    secrets.insert(names.tls_secret());
    secrets.extend(config.backups.iter().flat_map(|task| task.repository.secrets()));
    secrets.extend(
        config.archive.iter().flat_map(|task| &task.repository).flat_map(Location::secrets),
    );
    secrets.extend(config.standby.iter().flat_map(|task| task.source.secrets()));
    for bootstrap in config.bootstrap.iter().chain(&config.shared_bootstrap) {
        if let Bootstrap::Restore { repository: Some(repository), .. } = bootstrap {
            secrets.extend(repository.secrets());
        }
    }
    let rules = vec![
        rule("configmaps", vec![names.config()], &["get", "list", "watch"]),
        rule("configmaps", vec![names.record()], &["get", "list", "watch", "patch"]),
        rule(
            "services",
            has_logins
                .then(|| names.write_service())
                .into_iter()
                .chain(config.routes.clone())
                .collect(),
            &["get", "list", "watch", "patch"],
        ),
        rule("secrets", secrets.into_iter().collect(), &["get"]),
    ];
    grant(database, &database.name, &database.account.name, rules)
}

pub fn rule(resource: &str, names: Vec<String>, verbs: &[&str]) -> Value {
    json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs})
}

/// The Role `name`, and its binding to an account.
pub fn grant(
    database: &Database,
    name: &str,
    account: &str,
    mut rules: Vec<Value>,
) -> [DynamicObject; 2] {
    let owner = &database.owner;
    // A rule without names would be about every object.
    rules.retain(|rule| rule["resourceNames"] != json!([]));
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account}],
    });
    [
        owner.object(&resource::<Role>(), name, json!({"rules": rules})),
        owner.object(&resource::<RoleBinding>(), name, binding),
    ]
}

/// Any one instance may be evicted, the primary too: it hands over as it goes.
fn budget(database: &Database, config: &Config) -> DynamicObject {
    let spec = json!({
        "minAvailable": config.peers.len().saturating_sub(1),
        // A pod that checks an upgrade has the database's labels too.
        "selector": {"matchLabels": database.owner.labels, "matchExpressions": [{"key": label::INSTANCE, "operator": "Exists"}]},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    });
    database.owner.object(&resource::<PodDisruptionBudget>(), &database.name, json!({"spec": spec}))
}
