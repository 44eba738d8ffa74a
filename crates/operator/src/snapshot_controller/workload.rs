//! The objects that run the upstream snapshot controller.

use holdfast_api::csi;
use holdfast_api::csi::controller::{DEFAULT_IMAGE, SnapshotControllerSpec};
use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment,
};
use k8s_openapi::api::core::v1::{Container, PodSpec, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};

use crate::Install;
use crate::kube_api::{erase, resource};
use crate::objects::Owner;
use crate::render::rights::{self, rule};
use crate::render::{self, pod};

pub const NAME: &str = "holdfast-snapshot-controller";
/// It exits if the CRDs are missing, and has no probe. They are in place before it starts.
const MIN_READY_SECONDS: i32 = 5;
const EVERYTHING: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];

pub fn resources() -> [ApiResource; 7] {
    [
        resource::<ServiceAccount>(),
        resource::<ClusterRole>(),
        resource::<ClusterRoleBinding>(),
        resource::<Role>(),
        resource::<RoleBinding>(),
        resource::<PodDisruptionBudget>(),
        resource::<Deployment>(),
    ]
}

pub fn cluster_rules() -> Vec<PolicyRule> {
    vec![
        rule("", &["persistentvolumes"], &["get", "list", "watch"]),
        rule("", &["persistentvolumeclaims"], &["get", "list", "watch", "update"]),
        rule("", &["events"], &["list", "watch", "create", "update", "patch"]),
        rule(csi::GROUP, &["volumesnapshotclasses"], &["get", "list", "watch"]),
        rule(csi::GROUP, &["volumesnapshots", "volumesnapshotcontents"], EVERYTHING),
        rule(
            csi::GROUP,
            &["volumesnapshots/status", "volumesnapshotcontents/status"],
            &["update", "patch"],
        ),
    ]
}

/// In its own namespace.
pub fn lease_rule() -> PolicyRule {
    rule("coordination.k8s.io", &["leases"], EVERYTHING)
}

/// In the order of [`resources`].
pub fn build(
    install: &Install,
    owner: &Owner,
    spec: &SnapshotControllerSpec,
    replicas: u32,
) -> [DynamicObject; 7] {
    let home = install.snapshot_namespace();
    let (at_home, account) = (
        ObjectMeta { namespace: Some(home.into()), ..owner.metadata(NAME) },
        rights::account(NAME, Some(home)),
    );
    let (cluster_role, cluster_binding) =
        rights::grant_everywhere(owner.metadata(NAME), account.clone(), cluster_rules());
    let (role, binding) = rights::grant(at_home.clone(), account, vec![lease_rule()]);
    // An image that does not start takes no working pod away.
    let surge = RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(1)),
        max_unavailable: Some(IntOrString::Int(0)),
    };
    let deployment = DeploymentSpec {
        min_ready_seconds: Some(MIN_READY_SECONDS),
        strategy: Some(DeploymentStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(surge),
        }),
        ..render::deployment_spec(
            replicas.cast_signed(),
            &owner.labels,
            pod_spec(install, owner, spec),
        )
    };
    [
        erase(&ServiceAccount { metadata: at_home.clone(), ..ServiceAccount::default() }),
        erase(&cluster_role),
        erase(&cluster_binding),
        erase(&role),
        erase(&binding),
        erase(&render::budget(at_home.clone(), &owner.labels)),
        erase(&Deployment { metadata: at_home, spec: Some(deployment), status: None }),
    ]
}

fn pod_spec(install: &Install, owner: &Owner, spec: &SnapshotControllerSpec) -> PodSpec {
    let arguments = [
        &format!("--v={}", spec.log_level.verbosity()),
        "--leader-election=true",
        // Its default differs between releases, and it needs CRDs of its own.
        "--feature-gates=CSIVolumeGroupSnapshot=false",
    ];
    let container = Container {
        resources: Some(pod::requests("10m", "64Mi")),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..pod::container("controller", spec.image.as_deref().unwrap_or(DEFAULT_IMAGE), arguments)
    };
    let mut pod = PodSpec {
        service_account_name: Some(NAME.into()),
        affinity: Some(pod::apart(&owner.labels, &[pod::HOST])),
        enable_service_links: None,
        ..pod::restricted(pod::OWN_USER, container)
    };
    install.settings.localise(&mut pod);
    pod
}
