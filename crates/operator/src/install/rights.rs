//! What the operator may do.

use holdfast_api::{GROUP, csi};
use serde_json::{Value, json};

use super::rule;
use crate::snapshot_controller::{crds, workload};

/// In each namespace that it serves.
pub fn namespaced() -> Vec<Value> {
    const MANAGE: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
    vec![
        rule(
            GROUP,
            &[
                "postgreses",
                "mysqls",
                "etcds",
                "repositories",
                "backups",
                "backupschedules",
                "restores",
            ],
            &["get", "list", "watch"],
        ),
        // A Restore prepares its volumes with a database of its own, and a schedule makes the others.
        rule(
            GROUP,
            &["postgreses", "mysqls", "etcds", "backups", "repositories"],
            &["create", "delete"],
        ),
        rule(
            GROUP,
            &[
                "postgreses/status",
                "mysqls/status",
                "etcds/status",
                "repositories/status",
                "backups/status",
                "backupschedules/status",
                "restores/status",
                "backups",
            ],
            &["patch"],
        ),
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
        rule("", &["events"], &["create"]),
        rule("apps", &["deployments"], MANAGE),
        rule("policy", &["poddisruptionbudgets"], MANAGE),
        rule("rbac.authorization.k8s.io", &["roles", "rolebindings"], MANAGE),
    ]
}

/// Unless it is confined to namespaces.
pub fn cluster_wide() -> Vec<Value> {
    vec![
        rule(GROUP, &["snapshotcontrollers"], &["get", "list", "watch"]),
        rule(GROUP, &["snapshotcontrollers/status"], &["patch"]),
        rule("", &["namespaces", "nodes", "persistentvolumes"], &["get"]),
        rule(csi::GROUP, &["volumesnapshotclasses"], &["list"]),
    ]
}

/// In its own namespace.
pub fn lease() -> Value {
    rule("coordination.k8s.io", &["leases"], &["get", "create", "update"])
}

/// There too.
pub fn secret(name: &str) -> Value {
    json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": [name], "verbs": ["get"]})
}

/// The operator can grant only what it holds itself.
pub fn snapshot_controller() -> Vec<Value> {
    let named = |group: &str, resources: &[&str], verbs: &[&str], names: Value| {
        let mut rule = rule(group, resources, verbs);
        rule["resourceNames"] = names;
        rule
    };
    let (rbac, roles) = ("rbac.authorization.k8s.io", ["clusterroles", "clusterrolebindings"]);
    let install = ["get", "list", "watch", "create", "patch"];
    let mut rules = vec![
        named(
            "apiextensions.k8s.io",
            &["customresourcedefinitions"],
            &install,
            json!(crds::names()),
        ),
        named(rbac, &roles, &["get", "create", "patch", "delete"], json!([workload::NAME])),
        rule(rbac, &roles, &["list", "watch"]),
        rule("", &["nodes"], &["list"]),
        rule("apps", &["statefulsets"], &["list"]),
        rule("coordination.k8s.io", &["leases"], &["list"]),
    ];
    rules.extend(workload::cluster_rules());
    rules
}
