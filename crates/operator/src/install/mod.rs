//! The objects that install Holdfast.

mod policies;
mod rights;

use anyhow::Result;
use holdfast_api::names::port;
use holdfast_compat::Family;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, Namespace, PodSpec, Probe, ServiceAccount};
use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::{Value, json};

use crate::Settings;
use crate::kube_api::erase;
pub use crate::kube_api::resource_of;
use crate::objects::{self, Labels};
use crate::render::rights::{account, grant, grant_everywhere};
use crate::render::{self, pod};
pub use crate::snapshot_controller::crds::is_established;
use crate::snapshot_controller::workload;

/// The name of the operator's Deployment, and of most of what goes with it.
pub const NAME: &str = "holdfast";
/// That of its Role in each namespace that it is confined to.
const CONFINED_ROLE: &str = "holdfast-operator";
/// And in the snapshot controller's, where that is another.
const SNAPSHOT_ROLE: &str = "holdfast-snapshot-lease";

/// What differs between installs.
pub struct Options<'a> {
    pub image: &'a str,
    pub namespace: &'a str,
    pub replicas: u8,
    pub settings: &'a Settings,
}

/// The parts that no option changes, which the Helm chart includes as files.
pub fn fixed_parts() -> Value {
    json!({
        "crds": crds(),
        "policies": policies::all(),
        "rights": {
            "namespaced": rights::namespaced(),
            "clusterWide": rights::cluster_wide(),
            "lease": [rights::lease()],
            "snapshotController": rights::snapshot_controller(),
            "snapshotControllerLease": [workload::lease_rule()],
            "older": by_family(|family| json!(rights::older(family))),
            "olderCRDs": by_family(|family| json!(rights::older_crds(family))),
        },
    })
}

fn by_family(rules: fn(Family) -> Value) -> Value {
    Family::ALL.into_iter().map(|family| (family.to_string(), rules(family))).collect()
}

pub fn crds() -> Vec<DynamicObject> {
    let labelled = |mut crd: DynamicObject| {
        crd.metadata.labels = Some(labels());
        crd
    };
    holdfast_api::crds().iter().map(erase).map(labelled).collect()
}

/// Everything but the CRDs, in the order in which to apply it.
pub fn operator(install: &Options) -> Result<Vec<DynamicObject>> {
    let Options { namespace, settings, .. } = *install;
    let grant_in = |within: &str, name: &str, rules: Vec<PolicyRule>| {
        let (role, binding) =
            grant(metadata(name, Some(within)), account(NAME, Some(namespace)), rules);
        [erase(&role), erase(&binding)]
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
    let own = metadata(NAME, Some(namespace));
    let mut objects = vec![
        erase(&Namespace { metadata: metadata(namespace, None), ..Namespace::default() }),
        erase(&ServiceAccount { metadata: own.clone(), ..ServiceAccount::default() }),
    ];
    if !settings.is_confined() {
        let (role, binding) =
            grant_everywhere(metadata(NAME, None), account(NAME, Some(namespace)), everywhere);
        objects.extend([erase(&role), erase(&binding)]);
    }
    objects.extend(
        settings
            .namespaces
            .iter()
            .flat_map(|within| grant_in(within, CONFINED_ROLE, served.clone())),
    );
    objects.extend(
        elsewhere
            .into_iter()
            .flat_map(|within| grant_in(within, SNAPSHOT_ROLE, vec![workload::lease_rule()])),
    );
    objects.extend(grant_in(namespace, NAME, at_home));
    objects.extend(policies::all());
    let spec = Some(render::deployment_spec(install.replicas.into(), &labels(), pod_spec(install)));
    objects.extend([
        erase(&render::budget(own.clone(), &labels())),
        erase(&Deployment { metadata: own, spec, status: None }),
    ]);
    Ok(objects)
}

fn labels() -> Labels {
    objects::labels([("app.kubernetes.io/name", NAME)])
}

fn metadata(name: &str, namespace: Option<&str>) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        namespace: namespace.map(str::to_owned),
        labels: Some(labels()),
        ..ObjectMeta::default()
    }
}

fn pod_spec(Options { image, settings, .. }: &Options) -> PodSpec {
    let arguments =
        ["operator".into(), format!("--image={image}")].into_iter().chain(settings.arguments());
    let health = pod::http_probe("/healthz", IntOrString::String("metrics".into()));
    let container = Container {
        env: Some(vec![
            pod::from_field("HOLDFAST_NAMESPACE", "metadata.namespace"),
            pod::from_field("HOLDFAST_POD", "metadata.name"),
        ]),
        ports: Some(vec![pod::port("metrics", port::PROBES)]),
        readiness_probe: Some(Probe { period_seconds: Some(1), ..health.clone() }),
        liveness_probe: Some(Probe { failure_threshold: Some(6), ..health }),
        ..pod::own_container("operator", image, arguments)
    };
    let mut spec = PodSpec {
        service_account_name: Some(NAME.into()),
        affinity: Some(pod::apart(&labels(), &[pod::HOST])),
        ..pod::restricted(pod::OWN_USER, container)
    };
    settings.localise(&mut spec);
    spec
}
