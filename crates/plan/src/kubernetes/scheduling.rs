//! Whether a pod or a volume can be on a node, by the rules of Kubernetes' scheduler.

use std::collections::BTreeMap;

use holdfast_api::quantity;
use k8s_openapi::api::core::v1::{
    Affinity, Node, NodeSelector, NodeSelectorTerm, PersistentVolume, Pod, Taint, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::pod::containers;

type Labels = BTreeMap<String, String>;

/// Whether a label's `value` meets one requirement of a selector.
fn meets(operator: &str, values: &Option<Vec<String>>, value: Option<&String>) -> bool {
    let values = values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn has_labels(wanted: &Option<Labels>, labels: &Labels) -> bool {
    wanted.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
}

/// `selector` is a required node affinity. Without one, every node will do.
pub fn selects(selector: Option<&NodeSelector>, node: &Node) -> bool {
    let holds = |term: &NodeSelectorTerm| {
        let [mut labels, mut fields] = [&term.match_expressions, &term.match_fields]
            .map(|list| list.iter().flatten().peekable());
        // The name is the only field that can be asked about, and an empty term selects nothing.
        labels.peek().or(fields.peek()).is_some()
            && labels.all(|one| meets(&one.operator, &one.values, node.labels().get(&one.key)))
            && fields.all(|one| meets(&one.operator, &one.values, node.metadata.name.as_ref()))
    };
    selector.is_none_or(|selector| selector.node_selector_terms.iter().any(holds))
}

/// The nodes on which a volume can be used, for [`selects`].
pub fn reach(volume: &PersistentVolume) -> Option<&NodeSelector> {
    volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()
}

fn affinity(pod: &Pod) -> Option<&Affinity> {
    pod.spec.as_ref()?.affinity.as_ref()
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, its: &str| {
        own.as_ref().is_none_or(|own| own.is_empty() || own == its)
    };
    let [own, its] =
        [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or_default());
    covers(&toleration.effect, &taint.effect)
        && covers(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || own == its)
}

/// Whether the pod may be on the node, whatever runs there.
pub fn admits(node: &Node, pod: &Pod) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let is_tolerated = |taint| spec.tolerations.iter().flatten().any(|one| tolerates(one, taint));
    let required = affinity(pod).and_then(|all| {
        all.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    // Even a taint that is only a wish outweighs the pods' wish to be apart.
    node.spec.iter().all(|node| {
        node.unschedulable != Some(true) && node.taints.iter().flatten().all(is_tolerated)
    }) && has_labels(&spec.node_selector, node.labels())
        && selects(required, node)
}

/// Whether the pod has to be near other pods.
pub fn needs_company(pod: &Pod) -> bool {
    affinity(pod)
        .and_then(|all| {
            all.pod_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .as_ref()?
                .first()
        })
        .is_some()
}

/// Whether the pod fits on the node beside the `residents` that run there.
pub fn fits(node: &Node, residents: &[Pod], pod: &Pod) -> bool {
    let taken = Vec::from_iter(residents.iter().map(requests));
    let allocatable =
        |name: &str| node.status.as_ref()?.allocatable.as_ref()?.get(name).map(amount);
    let has_room =
        requests(pod).into_iter().filter(|(_, wanted)| *wanted > 0).all(|(name, wanted)| {
            let taken = taken.iter().filter_map(|one| one.get(name));
            Some(taken.fold(wanted, |sum, one| sum.saturating_add(*one))) <= allocatable(name)
        });
    has_room && !residents.iter().any(|other| shuns(pod, other) || shuns(other, pod))
}

/// Two pods on one node are together by every topology.
fn shuns(pod: &Pod, other: &Pod) -> bool {
    let terms = affinity(pod).and_then(|all| {
        all.pod_anti_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    terms.into_iter().flatten().any(|term| {
        let is_in_scope = match &term.namespaces {
            _ if term.namespace_selector.is_some() => true,
            Some(names) => other.namespace().is_some_and(|name| names.contains(&name)),
            None => pod.namespace() == other.namespace(),
        };
        is_in_scope
            && term.label_selector.as_ref().is_some_and(|selector| {
                let mut expressions = selector.match_expressions.iter().flatten();
                has_labels(&selector.match_labels, other.labels())
                    && expressions
                        .all(|one| meets(&one.operator, &one.values, other.labels().get(&one.key)))
            })
    })
}

/// In thousandths.
fn amount(quantity: &Quantity) -> u64 {
    quantity::thousandths(&quantity.0).unwrap_or(0)
}

/// What a pod takes of each resource, in thousandths.
fn requests(pod: &Pod) -> BTreeMap<&str, u64> {
    let (mut total, (lasting, starters)) = (BTreeMap::from([("pods", 1000u64)]), containers(pod));
    let lasting = lasting.into_iter().map(|one| (one, true));
    for (container, lasts) in lasting.chain(starters.into_iter().map(|one| (one, false))) {
        for (name, wanted) in
            container.resources.iter().flat_map(|all| all.requests.iter().flatten())
        {
            let (sum, wanted) = (total.entry(name).or_default(), amount(wanted));
            *sum = if lasts { sum.saturating_add(wanted) } else { wanted.max(*sum) };
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

    fn object<K: serde::de::DeserializeOwned>(labels: Value, spec: Value) -> K {
        let metadata = json!({"name": "n1", "labels": labels});
        let status = json!({"allocatable": {"cpu": "2", "memory": "4Gi", "pods": "3"}});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
            .unwrap()
    }

    fn requirement(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"key": key, "operator": operator, "values": values})
    }

    #[test]
    fn a_node_must_meet_all_of_one_term() {
        let node = object(json!({"zone": "a", "disks": "4"}), json!({}));
        let [here, elsewhere] = ["a", "b"].map(|zone| requirement("zone", "In", &[zone, "c"]));
        for (terms, expected) in [
            (json!([{"matchExpressions": [here]}]), true),
            (json!([{"matchExpressions": [elsewhere]}, {"matchExpressions": [here]}]), true),
            (json!([{"matchExpressions": [here, elsewhere]}]), false),
            (json!([{"matchExpressions": [requirement("rack", "NotIn", &["r"])]}]), true),
            (json!([{"matchExpressions": [requirement("rack", "Exists", &[])]}]), false),
            (json!([{"matchExpressions": [requirement("zone", "DoesNotExist", &[])]}]), false),
            (json!([{"matchExpressions": [requirement("disks", "Gt", &["3"])]}]), true),
            (json!([{"matchExpressions": [requirement("disks", "Lt", &["4"])]}]), false),
            (json!([{"matchFields": [requirement("metadata.name", "In", &["n1"])]}]), true),
            (json!([{"matchFields": [requirement("metadata.name", "In", &["n2"])]}]), false),
            (json!([{}]), false),
        ] {
            let selector = serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap();
            assert_eq!(selects(Some(&selector), &node), expected, "{terms}");
        }
        assert!(selects(None, &node));
    }

    #[test]
    fn a_cordon_a_taint_or_the_pods_own_wishes_keep_it_off_a_node() {
        let tainted = json!({"taints": [{"key": "for", "value": "db", "effect": "NoSchedule"}]});
        let elsewhere = json!([{"matchExpressions": [requirement("pool", "In", &["web"])]}]);
        let elsewhere = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": elsewhere}}});
        for (node, pod, expected) in [
            (&json!({}), json!({"nodeSelector": {"pool": "db"}}), true),
            (&json!({}), json!({"nodeSelector": {"pool": "web"}}), false),
            (&json!({}), json!({"affinity": elsewhere}), false),
            (&json!({"unschedulable": true}), json!({}), false),
            (&tainted, json!({}), false),
            (&tainted, json!({"tolerations": [{"key": "for", "value": "db"}]}), true),
            (&tainted, json!({"tolerations": [{"key": "for", "value": "web"}]}), false),
            (&tainted, json!({"tolerations": [{"operator": "Exists"}]}), true),
            (
                &tainted,
                json!({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}),
                false,
            ),
        ] {
            let found = admits(
                &object(json!({"pool": "db"}), node.clone()),
                &object(json!({}), pod.clone()),
            );
            assert_eq!(found, expected, "{node} {pod}");
        }
    }

    #[test]
    fn a_pod_needs_room_and_no_neighbour_that_either_shuns() {
        let node = object(json!({}), json!({}));
        let asking = |requests: Value| -> Pod {
            let container = json!([{"resources": {"requests": requests}}]);
            object(
                json!({"app": "web"}),
                json!({"containers": container, "initContainers": container}),
            )
        };
        let small = asking(json!({"cpu": "500m"}));
        let beside = |count: usize, pod: &Pod| fits(&node, &vec![small.clone(); count], pod);
        assert!(beside(2, &asking(json!({"cpu": "1", "memory": "4Gi"}))));
        assert!(!beside(2, &asking(json!({"cpu": "1001m"}))));
        assert!(!beside(0, &asking(json!({"example.com/card": "1"}))));
        assert!(!beside(3, &asking(json!({}))));

        let shunning = |app: &str| -> Pod {
            let term = json!({"labelSelector": {"matchLabels": {"app": app}}});
            object(json!({}), json!({"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}))
        };
        assert!(beside(1, &shunning("other")) && !beside(1, &shunning("web")));
        assert!(!fits(&node, &[shunning("web")], &small));
    }
}
