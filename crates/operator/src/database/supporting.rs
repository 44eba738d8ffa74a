//! A database's objects that hold no data: its Services, its agents' rights and their config.

use std::collections::BTreeSet;

use anyhow::Result;
use holdfast_api::instance::{Config, Seed};
use holdfast_api::names::{key, label};
use holdfast_api::repository::Location;
use k8s_openapi::api::core::v1::{ConfigMap, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::spec::Database;
use crate::cluster::{Namespace, resource};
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
    let wanted = services(database)
        .into_iter()
        .chain(rights(database, config))
        .chain([budget(database, config), map]);
    for wanted in wanted {
        objects::ensure(namespace, observed.counterpart(&wanted), wanted).await?;
    }
    Ok(())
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

fn services(database: &Database) -> [DynamicObject; 2] {
    let (names, owner) = (database.names(), &database.owner);
    let ports = json!([{"name": database.engine.scheme(), "port": database.engine.port()}]);
    let mut replicas = owner.labels.clone();
    replicas.insert(label::ROLE.into(), "replica".into());
    // The primary's agent owns the write Service's selector, and no probe may delay or undo it.
    [
        (names.write_service(), json!({"ports": ports, "publishNotReadyAddresses": true})),
        (names.read_service(), json!({"ports": ports, "selector": replicas})),
    ]
    .map(|(name, spec)| owner.object(&resource::<Service>(), &name, json!({"spec": spec})))
}

/// The database's superuser can read the agent's token, so every right names its object.
fn rights(database: &Database, config: &Config) -> [DynamicObject; 2] {
    let (names, owner, name) = (database.names(), &database.owner, &database.name);
    let mut secrets = BTreeSet::from([names.app_secret()]);
    secrets.extend(config.backups.iter().flat_map(|task| task.repository.secrets()));
    secrets.extend(
        config.archive.iter().flat_map(|task| &task.repository).flat_map(Location::secrets),
    );
    if let Some(Seed::Restore { repository, .. }) = &config.seed {
        secrets.extend(repository.secrets());
    }
    let rule = |resource: &str, names: Vec<String>, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs});
    let rules = [
        rule("configmaps", vec![names.config()], &["get", "list", "watch"]),
        rule("configmaps", vec![names.record()], &["get", "list", "watch", "patch"]),
        rule("services", vec![names.write_service()], &["get", "list", "watch", "patch"]),
        rule("secrets", secrets.into_iter().collect(), &["get"]),
    ];
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": database.account.name}],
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
        "selector": {"matchLabels": database.owner.labels},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    });
    database.owner.object(&resource::<PodDisruptionBudget>(), &database.name, json!({"spec": spec}))
}
