//! The objects that install Holdfast.

mod policies;
mod rights;

use anyhow::Result;
use holdfast_api::names::port;
use holdfast_compat::Family;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::Settings;
pub use crate::kube_api::resource_of;
use crate::objects::{self, OWN_USER, from_field};
pub use crate::objects::{condition, is_rolled_out};
pub use crate::pod_state::deployment_problem;
use crate::snapshot_controller::workload;

/// The name of the operator's Deployment, and of most of what goes with it.
pub const NAME: &str = "holdfast";
/// That of its Role in each namespace that it is confined to.
const CONFINED_ROLE: &str = "holdfast-operator";
/// And in the snapshot controller's, where that is another.
const SNAPSHOT_ROLE: &str = "holdfast-snapshot-lease";

/// What differs between installs.
pub struct Install<'a> {
    pub image: &'a str,
    pub namespace: &'a str,
    pub replicas: u8,
    pub settings: &'a Settings,
}

/// The parts that no option changes, which the Helm chart includes as files.
pub fn fixed_parts() -> Result<Value> {
    Ok(json!({
        "crds": crds()?,
        "policies": policies::all(),
        "rights": {
            "namespaced": rights::namespaced(),
            "clusterWide": rights::cluster_wide(),
            "lease": [rights::lease()],
            "snapshotController": rights::snapshot_controller(),
            "snapshotControllerLease": [workload::lease_rule()],
            "older": by_family(|family| rights::older(family).into()),
            "olderCRDs": by_family(rights::older_crds),
        },
    }))
}

fn by_family(rules: fn(Family) -> Value) -> Value {
    Family::ALL.into_iter().map(|family| (family.to_string(), rules(family))).collect()
}

pub fn crds() -> Result<Vec<DynamicObject>> {
    let to_object = |crd| {
        let mut object: DynamicObject = serde_json::from_value(serde_json::to_value(crd)?)?;
        object.metadata.labels = Some(serde_json::from_value(labels())?);
        Ok(object)
    };
    holdfast_api::crds().into_iter().map(to_object).collect()
}

/// Everything but the CRDs, in the order in which to apply it.
pub fn operator(install: &Install) -> Result<Vec<DynamicObject>> {
    const RBAC: &str = "rbac.authorization.k8s.io/v1";
    let Install { namespace, settings, .. } = *install;
    let grant = |kind: &str, name: &str, within: Option<&str>, rules: Vec<Value>| {
        let binding = binding(kind, name, NAME, namespace);
        [
            object(RBAC, kind, name, within, json!({"rules": rules})),
            object(RBAC, &format!("{kind}Binding"), name, within, binding),
        ]
    };
    settings.check()?;
    let older = &settings.older;
    let served = Vec::from_iter(
        rights::namespaced().into_iter().chain(older.families().flat_map(rights::older)),
    );
    let (mut everywhere, mut at_home) =
        ([served.clone(), rights::cluster_wide()].concat(), vec![rights::lease()]);
    // They are part of the same roles, so that an install without them takes them away again.
    let elsewhere =
        settings.snapshot_controller_namespace.as_deref().filter(|other| *other != namespace);
    if settings.manage_snapshot_controller {
        everywhere.extend(rights::snapshot_controller());
        at_home.extend(elsewhere.is_none().then(workload::lease_rule));
    }
    everywhere.extend(older.families().filter(|_| !older.skip_older_crds).map(rights::older_crds));
    everywhere.extend(
        older
            .serve
            .contains(&Family::OpenShift)
            .then(|| rights::cluster_operator(older.cluster_operator())),
    );
    at_home.extend(settings.teams.teams_secret.as_deref().map(rights::secret));
    let mut objects = vec![
        object("v1", "Namespace", namespace, None, json!({})),
        object("v1", "ServiceAccount", NAME, Some(namespace), json!({})),
    ];
    if !settings.is_confined() {
        objects.extend(grant("ClusterRole", NAME, None, everywhere));
    }
    for within in &settings.namespaces {
        objects.extend(grant("Role", CONFINED_ROLE, Some(within), served.clone()));
    }
    if elsewhere.is_some() {
        objects.extend(grant("Role", SNAPSHOT_ROLE, elsewhere, vec![workload::lease_rule()]));
    }
    objects.extend(grant("Role", NAME, Some(namespace), at_home));
    objects.extend(policies::all());
    let budget = json!({"spec": {
        "selector": {"matchLabels": labels()},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }});
    objects.extend([
        object("policy/v1", "PodDisruptionBudget", NAME, Some(namespace), budget),
        object("apps/v1", "Deployment", NAME, Some(namespace), deployment(install)),
    ]);
    Ok(serde_json::from_value(objects.into())?)
}

fn labels() -> Value {
    json!({"app.kubernetes.io/name": NAME})
}

fn object(
    api_version: &str,
    kind: &str,
    name: &str,
    namespace: Option<&str>,
    mut body: Value,
) -> Value {
    body["apiVersion"] = json!(api_version);
    body["kind"] = json!(kind);
    body["metadata"] = json!({"name": name, "namespace": namespace, "labels": labels()});
    body
}

/// Binds the role of this `kind` and `name` to an account.
pub(crate) fn binding(kind: &str, name: &str, account: &str, namespace: &str) -> Value {
    json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
    })
}

pub(crate) fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

fn deployment(Install { image, replicas, settings, .. }: &Install) -> Value {
    let mut container =
        objects::own_container("operator", image, json!(["operator", format!("--image={image}")]));
    objects::append(&mut container["args"], settings.arguments().into_iter().map(Value::from));
    container["env"] = json!([
        from_field("HOLDFAST_NAMESPACE", "metadata.namespace"),
        from_field("HOLDFAST_POD", "metadata.name")
    ]);
    container["ports"] = json!([{"name": "metrics", "containerPort": port::PROBES}]);
    let health = json!({"path": "/healthz", "port": "metrics"});
    container["readinessProbe"] =
        json!({"httpGet": health, "periodSeconds": 1, "timeoutSeconds": 5});
    container["livenessProbe"] =
        json!({"httpGet": health, "failureThreshold": 6, "timeoutSeconds": 5});
    let selector = json!({"matchLabels": labels()});
    let mut pod = json!({
        "serviceAccountName": NAME,
        "enableServiceLinks": false,
        "securityContext": objects::pod_security(OWN_USER),
        "affinity": objects::apart(&selector, &["kubernetes.io/hostname"]),
        "containers": [container],
    });
    settings.localise(&mut pod);
    let template = json!({"metadata": {"labels": labels()}, "spec": pod});
    json!({"spec": {"replicas": replicas, "selector": selector, "template": template}})
}
