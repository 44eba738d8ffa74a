//! Admission policies, for the rules that neither RBAC nor a CRD's schema can state.

use holdfast_api::database::Kind;
use holdfast_api::names::{annotation, key, label};
use holdfast_api::{GROUP, database::pod_template, database::pooler};
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec,
    ValidatingAdmissionPolicySpec as Spec, Validation, Variable,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::api::DynamicObject;
use serde_json::json;

use super::metadata;
use crate::kube_api::erase;

pub fn all() -> Vec<DynamicObject> {
    let specs =
        Kind::ALL.map(|kind| (format!("holdfast-{}", kind.resource().plural), database_spec(kind)));
    let policies = [
        ("holdfast-agent-record".to_owned(), agent_record()),
        ("holdfast-agent-route".to_owned(), agent_route()),
    ];
    let with_binding = |(name, spec): (String, Spec)| {
        let metadata = metadata(&name, None);
        let binding = ValidatingAdmissionPolicyBinding {
            metadata: metadata.clone(),
            spec: Some(ValidatingAdmissionPolicyBindingSpec {
                policy_name: Some(name),
                validation_actions: Some(vec!["Deny".into()]),
                ..Default::default()
            }),
        };
        let policy = ValidatingAdmissionPolicy { metadata, spec: Some(spec), status: None };
        [erase(&policy), erase(&binding)]
    };
    policies.into_iter().chain(specs).flat_map(with_binding).collect()
}

fn matching(group: &str, resource: &str, operations: &[&str]) -> MatchResources {
    let rule = NamedRuleWithOperations {
        api_groups: Some(vec![group.into()]),
        api_versions: Some(vec!["v1".into()]),
        resources: Some(vec![resource.into()]),
        operations: Some(operations.iter().map(|operation| (*operation).into()).collect()),
        ..Default::default()
    };
    MatchResources { resource_rules: Some(vec![rule]), ..Default::default() }
}

/// A schema's own rules cannot see into a map whose values may be of several types.
fn database_spec(kind: Kind) -> Spec {
    let refuse = |offenders: String, field: &str, why: &str| Validation {
        expression: format!("{offenders}.size() == 0"),
        message_expression: Some(format!(
            "'{field}.' + {offenders}[0] + {}",
            json!(format!(" {why}"))
        )),
        ..Default::default()
    };
    let variable = |name: &str, path: &str| Variable {
        name: name.into(),
        expression: format!("dyn(object).spec{path}.orValue({{}})"),
    };
    let mut validations = Vec::new();
    let mut variables = Vec::new();
    let poolers = ["pooler", "readPooler"].into_iter().filter(|_| kind.has_poolers());
    let poolers = poolers.map(|field| (field, format!(".{field}"), pooler::RESERVED));
    for (prefix, within, reserved) in
        [("own", String::new(), kind.reserved_parameters())].into_iter().chain(poolers)
    {
        let (field, path) = (format!("spec{within}.parameters"), within.replace('.', ".?"));
        variables.extend([
            variable(&format!("{prefix}Parameters"), &format!("{path}.?parameters")),
            variable(&format!("{prefix}Pod"), &format!("{path}.?podTemplate.?spec")),
        ]);
        let parameters = format!("variables.{prefix}Parameters");
        let mut refuse_parameter = |test: String, why: &str| {
            validations.push(refuse(format!("{parameters}.filter(name, {test})"), &field, why));
        };
        refuse_parameter(
            format!("!name.matches('^[A-Za-z][A-Za-z0-9{}]*$')", kind.parameter_punctuation()),
            "is not a parameter's name: correct or remove it",
        );
        refuse_parameter(
            format!(
                "!(type({parameters}[name]) in [dyn(string), dyn(int), dyn(double), dyn(bool)])"
            ),
            "must be a string, a number or a boolean: write a list as one string",
        );
        for reserved in reserved {
            refuse_parameter(
                format!("name.matches({})", json!(reserved.pattern(kind))),
                reserved.why,
            );
        }
        validations.push(refuse(
            format!(
                "variables.{prefix}Pod.filter(name, !(name in {}))",
                json!(pod_template::POD_FIELDS)
            ),
            &format!("spec{within}.podTemplate.spec"),
            &pod_template::refused_field(),
        ));
    }
    for amounts in ["requests", "limits"] {
        variables.push(variable(amounts, &format!(".?resources.?{amounts}")));
        let amount = format!("variables.{amounts}[name]");
        let malformed = format!(
            "!(type({amount}) in [dyn(string), dyn(int), dyn(double)]) || !isQuantity(string({amount}))"
        );
        let field = format!("spec.resources.{amounts}");
        validations.push(refuse(
            format!("variables.{amounts}.filter(name, {malformed})"),
            &field,
            "must be a quantity, such as 500m or 2Gi",
        ));
    }
    let excessive = "name in variables.limits && \
                     quantity(string(variables.requests[name])).isGreaterThan(quantity(string(variables.limits[name])))";
    validations.push(refuse(
        format!("variables.requests.filter(name, {excessive})"),
        "spec.resources.requests",
        "is above its limit: lower it",
    ));

    Spec {
        match_constraints: Some(matching(GROUP, &kind.resource().plural, &["CREATE", "UPDATE"])),
        variables: Some(variables),
        validations: Some(validations),
        ..Default::default()
    }
}

fn agent_record() -> Spec {
    let own = format!(
        "name in {} || name.startsWith('{}')",
        json!([key::RECORD, key::GENERATION, key::REQUEST]),
        key::REPORT_PREFIX
    );
    let retired = format!("name == '{}' && !(name in object.data)", key::FOUNDER);
    agent_policy(
        "configmaps",
        &others(),
        [
            (
                same_except(".?data", &format!("{own} || {retired}")),
                "only the record and the reports",
            ),
            (same_except("", "name in ['data', 'metadata']"), "only the data"),
        ],
    )
}

fn agent_route() -> Spec {
    let selects = |name: &str| {
        format!("object.spec.selector['{name}'] == oldObject.metadata.labels['{name}']")
    };
    agent_policy(
        "services",
        // Any other could steer a load balancer.
        &format!("name in {}", json!([annotation::LINEAGE, annotation::EPOCH])),
        [
            (same_except(".?spec", "name == 'selector'"), "only the selector"),
            (
                format!("{} && {}", selects(label::DATABASE), selects(label::KIND)),
                "the selector only to its own pods",
            ),
        ],
    )
}

/// A policy sees what a mutating webhook adds as the agent's own change, and must not stop a failover for it.
fn others() -> String {
    format!("!name.startsWith('{GROUP}/')")
}

/// Applies to a database's own ServiceAccount, whose token its superuser can read.
fn agent_policy(resource: &str, free_annotations: &str, rules: [(String, &str); 2]) -> Spec {
    let free = "name in ['annotations', 'labels', 'managedFields', 'resourceVersion']";
    let metadata = [
        (same_except(".?metadata", free), "no owner or finalizer"),
        (same_except(".?metadata.?labels", &others()), "no label that Holdfast sets"),
        (same_except(".?metadata.?annotations", free_annotations), "no other annotation"),
    ];
    let validations = rules.into_iter().chain(metadata);
    let validations = validations.map(|(rule, what)| Validation {
        expression: rule,
        message: Some(format!("an agent may change {what}")),
        ..Default::default()
    });
    let account = format!(
        "('system:serviceaccount:' + request.namespace + ':' + oldObject.metadata.?labels[?'{}'].orValue(''))",
        label::DATABASE
    );
    // A Restore's own database runs under its target's account, and has that name and a suffix.
    let is_agent = format!(
        "request.userInfo.username == {account} || {account}.matches('-r[0-9a-f]{{6}}$') && \
         request.userInfo.username.startsWith({account}.substring(0, {account}.size() - 8))"
    );
    let is_labelled = LabelSelectorRequirement {
        key: label::DATABASE.into(),
        operator: "Exists".into(),
        values: None,
    };
    let selector = LabelSelector { match_expressions: Some(vec![is_labelled]), match_labels: None };
    Spec {
        match_constraints: Some(MatchResources {
            object_selector: Some(selector),
            ..matching("", resource, &["UPDATE"])
        }),
        match_conditions: Some(vec![MatchCondition { name: "agent".into(), expression: is_agent }]),
        validations: Some(validations.collect()),
        ..Default::default()
    }
}

/// The old and the new map at `path` agree in every key but those whose `name` is `free`.
fn same_except(path: &str, free: &str) -> String {
    let at = |object: &str| {
        if path.is_empty() {
            format!("dyn({object})")
        } else {
            format!("dyn({object}){path}.orValue({{}})")
        }
    };
    let (new, old) = (at("object"), at("oldObject"));
    format!(
        "{new}.all(name, {free} || name in {old} && {new}[name] == {old}[name]) && {old}.all(name, {free} || name in {new})"
    )
}
