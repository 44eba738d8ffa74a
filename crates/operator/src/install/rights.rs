//! What the operator may do.

use holdfast_api::database::Kind;
use holdfast_api::{GROUP, csi};
use holdfast_compat::{Family, OlderKind};
use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::compat;
use crate::render::rights::rule;
use crate::snapshot_controller::{crds, workload};

/// In each namespace that it serves.
pub fn namespaced() -> Vec<PolicyRule> {
    const MANAGE: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
    let databases_and = |others: &[&str]| {
        let databases = Kind::ALL.into_iter().map(|kind| kind.resource().plural);
        Vec::from_iter(databases.chain(others.iter().map(|plural| plural.to_string())))
    };
    let all = databases_and(&["repositories", "backups", "backupschedules", "restores"]);
    let statuses = all.iter().map(|plural| format!("{plural}/status"));
    vec![
        rule(GROUP, &all, &["get", "list", "watch"]),
        // A Restore prepares its volumes with a database of its own, and a schedule makes the others.
        rule(GROUP, &databases_and(&["backups", "repositories"]), &["create", "delete"]),
        rule(GROUP, &Vec::from_iter(statuses.chain(["backups".into()])), &["patch"]),
        // The right to delete is also what changing an object's owner needs.
        rule(
            "",
            &[
                "pods",
                "persistentvolumeclaims",
                "services",
                "secrets",
                "configmaps",
                "serviceaccounts",
            ],
            MANAGE,
        ),
        rule(csi::GROUP, &["volumesnapshots"], &["get", "list", "create", "patch", "delete"]),
        rule(
            "discovery.k8s.io",
            &["endpointslices"],
            &["get", "list", "create", "patch", "delete"],
        ),
        // OpenShift asks for this where an endpoint is a Service's address.
        rule("discovery.k8s.io", &["endpointslices/restricted"], &["create"]),
        rule("", &["events"], &["list", "create"]),
        rule("apps", &["deployments"], MANAGE),
        rule("policy", &["poddisruptionbudgets"], MANAGE),
        rule("rbac.authorization.k8s.io", &["roles", "rolebindings"], MANAGE),
    ]
}

/// Unless it is confined to namespaces.
pub fn cluster_wide() -> Vec<PolicyRule> {
    vec![
        rule(GROUP, &["snapshotcontrollers"], &["get", "list", "watch"]),
        rule(GROUP, &["snapshotcontrollers/status"], &["patch"]),
        rule("", &["namespaces", "persistentvolumes"], &["get"]),
        rule("", &["nodes"], &["get", "list"]),
        rule(csi::GROUP, &["volumesnapshotclasses"], &["list"]),
    ]
}

/// In its own namespace.
pub fn lease() -> PolicyRule {
    rule("coordination.k8s.io", &["leases"], &["get", "create", "update"])
}

/// There too.
pub fn secret(name: &str) -> PolicyRule {
    named("", &["secrets"], &["get"], vec![name.into()])
}

fn named(group: &str, resources: &[&str], verbs: &[&str], names: Vec<String>) -> PolicyRule {
    PolicyRule { resource_names: Some(names), ..rule(group, resources, verbs) }
}

/// Wherever it serves a family's manifests.
pub fn older(family: Family) -> Vec<PolicyRule> {
    let plurals = Vec::from_iter(family.kinds().map(|kind| kind.resource().plural));
    let statuses = Vec::from_iter(plurals.iter().map(|plural| format!("{plural}/status")));
    let translated: &[&str] = match family {
        Family::Etcd => &["etcds", "backupschedules", "repositories", "restores"],
        Family::Zalando => &["postgreses", "backupschedules", "repositories"],
        Family::Grtl => &["mysqls", "backupschedules", "repositories", "backups"],
        Family::OpenShift => &["snapshotcontrollers"],
    };
    let mut rules = vec![
        // Where their CRD has no subresource for it, the status is written as part of the whole.
        rule(family.group(), &plurals, &["get", "list", "watch", "patch"]),
        rule(family.group(), &statuses, &["patch"]),
        rule(GROUP, translated, &["create", "patch", "delete"]),
    ];
    rules.extend(
        (family == Family::Grtl)
            .then(|| rule(family.group(), &["mysqlbackupinstances"], &["create"])),
    );
    rules
}

pub fn older_crds(family: Family) -> PolicyRule {
    let names = Vec::from_iter(family.kinds().map(OlderKind::crd_name));
    named(
        "apiextensions.k8s.io",
        &["customresourcedefinitions"],
        &["get", "create", "patch"],
        names,
    )
}

pub fn cluster_operator(name: &str) -> PolicyRule {
    let resources = ["clusteroperators", "clusteroperators/status"];
    named(
        &compat::cluster_operators().group,
        &resources,
        &["get", "create", "patch"],
        vec![name.into()],
    )
}

/// The operator can grant only what it holds itself.
pub fn snapshot_controller() -> Vec<PolicyRule> {
    let (rbac, roles) = ("rbac.authorization.k8s.io", ["clusterroles", "clusterrolebindings"]);
    let install = ["get", "list", "watch", "create", "patch"];
    let mut rules = vec![
        named(
            "apiextensions.k8s.io",
            &["customresourcedefinitions"],
            &install,
            crds::names().into(),
        ),
        named(rbac, &roles, &["get", "create", "patch", "delete"], vec![workload::NAME.into()]),
        rule(rbac, &roles, &["list", "watch"]),
        rule("", &["nodes"], &["list"]),
        rule("apps", &["statefulsets"], &["list"]),
        rule("coordination.k8s.io", &["leases"], &["list"]),
    ];
    rules.extend(workload::cluster_rules());
    rules
}
