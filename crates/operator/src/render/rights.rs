//! Roles and their bindings.

use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use kube::api::ObjectMeta;

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().to_owned()).collect()
}

pub fn rule(group: &str, resources: &[impl AsRef<str>], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(owned(resources)),
        verbs: owned(verbs),
        ..PolicyRule::default()
    }
}

/// There is none for no `names`, since a rule without any would be about every object.
pub fn only(names: &[impl AsRef<str>], rule: PolicyRule) -> Option<PolicyRule> {
    (!names.is_empty()).then(|| PolicyRule { resource_names: Some(owned(names)), ..rule })
}

/// A ServiceAccount. With no namespace, it is in that of the binding.
pub fn account(name: &str, namespace: Option<&str>) -> Subject {
    Subject {
        kind: "ServiceAccount".into(),
        name: name.into(),
        namespace: namespace.map(str::to_owned),
        api_group: None,
    }
}

fn reference(kind: &str, metadata: &ObjectMeta) -> RoleRef {
    RoleRef {
        api_group: "rbac.authorization.k8s.io".into(),
        kind: kind.into(),
        name: metadata.name.clone().unwrap_or_default(),
    }
}

/// A Role, and a binding of the same name.
pub fn grant(metadata: ObjectMeta, to: Subject, rules: Vec<PolicyRule>) -> (Role, RoleBinding) {
    let binding = RoleBinding {
        metadata: metadata.clone(),
        role_ref: reference("Role", &metadata),
        subjects: Some(vec![to]),
    };
    (Role { metadata, rules: Some(rules) }, binding)
}

pub fn grant_everywhere(
    metadata: ObjectMeta,
    to: Subject,
    rules: Vec<PolicyRule>,
) -> (ClusterRole, ClusterRoleBinding) {
    let binding = ClusterRoleBinding {
        metadata: metadata.clone(),
        role_ref: reference("ClusterRole", &metadata),
        subjects: Some(vec![to]),
    };
    (ClusterRole { metadata, rules: Some(rules), aggregation_rule: None }, binding)
}
