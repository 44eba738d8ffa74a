//! Whether a pod or a volume can be on a node, by the rules of Kubernetes' scheduler.

use std::collections::BTreeMap;

use holdfast_api::quantity;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// Whether a label's `value` meets one requirement of a selector.
fn meets(requirement: &Value, value: Option<&str>) -> bool {
    let values = &requirement["values"];
    let is_listed = value.is_some_and(|value| items(values).any(|one| one == value));
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values[0].as_str()));
    match requirement["operator"].as_str().unwrap_or_default() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn meets_all(requirements: &Value, object: &DynamicObject) -> bool {
    items(requirements).all(|one| {
        let value = one["key"].as_str().and_then(|key| object.labels().get(key));
        meets(one, value.map(String::as_str))
    })
}

fn has_labels(labels: &Value, object: &DynamicObject) -> bool {
    let mut wanted = labels.as_object().into_iter().flatten();
    wanted.all(|(key, value)| object.labels().get(key).is_some_and(|own| value == own))
}

/// `selector` is a required node affinity. Without one, every node will do.
pub fn selects(selector: &Value, node: &DynamicObject) -> bool {
    let holds = |term: &Value| {
        let (labels, fields) = (&term["matchExpressions"], &term["matchFields"]);
        // The name is the only field that can be asked about, and an empty term selects nothing.
        items(labels).chain(items(fields)).next().is_some()
            && meets_all(labels, node)
            && items(fields).all(|one| meets(one, node.metadata.name.as_deref()))
    };
    selector.is_null() || items(&selector["nodeSelectorTerms"]).any(holds)
}

/// The nodes on which a PersistentVolume can be used, for [`selects`].
pub fn reach(volume: &DynamicObject) -> &Value {
    &volume.data["spec"]["nodeAffinity"]["required"]
}

/// The nodes that the pod's node selector leaves.
pub fn pool_of(pod: &DynamicObject) -> ListParams {
    let labels = pod.data["spec"]["nodeSelector"].as_object().into_iter().flatten();
    let terms = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?)));
    ListParams::default().labels(&Vec::from_iter(terms).join(","))
}

/// Whether the pod may be on the node, whatever runs there.
pub fn admits(node: &DynamicObject, pod: &DynamicObject) -> bool {
    let spec = &pod.data["spec"];
    let is_tolerated = |taint: &Value| {
        items(&spec["tolerations"]).any(|toleration| {
            let text = |of: &Value, field: &str| of[field].as_str().unwrap_or_default().to_owned();
            let agrees = |field: &str| text(toleration, field) == text(taint, field);
            let covers = |field: &str| text(toleration, field).is_empty() || agrees(field);
            covers("effect")
                && covers("key")
                && (toleration["operator"] == "Exists" || agrees("value"))
        })
    };
    // Even a taint that is only a wish outweighs the pods' wish to be apart.
    node.data["spec"]["unschedulable"] != true
        && items(&node.data["spec"]["taints"]).all(is_tolerated)
        && has_labels(&spec["nodeSelector"], node)
        && selects(&spec["affinity"]["nodeAffinity"][REQUIRED], node)
}

/// Whether the pod has to be near other pods.
pub fn needs_company(pod: &DynamicObject) -> bool {
    items(&pod.data["spec"]["affinity"]["podAffinity"][REQUIRED]).next().is_some()
}

/// Whether the pod fits on the node beside the `residents` that run there.
pub fn fits(node: &DynamicObject, residents: &[DynamicObject], pod: &DynamicObject) -> bool {
    let taken = Vec::from_iter(residents.iter().map(requests));
    let has_room =
        requests(pod).into_iter().filter(|(_, wanted)| *wanted > 0).all(|(name, wanted)| {
            let taken = taken.iter().filter_map(|one| one.get(name));
            let needed = taken.fold(wanted, |sum, one| sum.saturating_add(*one));
            needed <= amount(&node.data["status"]["allocatable"][name])
        });
    has_room && !residents.iter().any(|other| shuns(pod, other) || shuns(other, pod))
}

/// Two pods on one node are together by every topology.
fn shuns(pod: &DynamicObject, other: &DynamicObject) -> bool {
    items(&pod.data["spec"]["affinity"]["podAntiAffinity"][REQUIRED]).any(|term| {
        let (selector, namespaces) = (&term["labelSelector"], &term["namespaces"]);
        let is_in_scope = match namespaces.is_array() {
            _ if term["namespaceSelector"].is_object() => true,
            true => items(namespaces).any(|one| *one == json!(other.namespace())),
            false => pod.namespace() == other.namespace(),
        };
        is_in_scope
            && selector.is_object()
            && has_labels(&selector["matchLabels"], other)
            && meets_all(&selector["matchExpressions"], other)
    })
}

/// In thousandths.
fn amount(quantity: &Value) -> u64 {
    quantity.as_str().and_then(quantity::thousandths).unwrap_or(0)
}

/// What a pod takes of each resource, in thousandths.
fn requests(pod: &DynamicObject) -> BTreeMap<&str, u64> {
    let spec = &pod.data["spec"];
    let (sidecars, starters): (Vec<_>, Vec<_>) =
        items(&spec["initContainers"]).partition(|one| one["restartPolicy"] == "Always");
    let mut total = BTreeMap::from([("pods", 1000u64)]);
    let lasting = items(&spec["containers"]).chain(sidecars).map(|one| (one, true));
    for (container, lasts) in lasting.chain(starters.into_iter().map(|one| (one, false))) {
        for (name, wanted) in container["resources"]["requests"].as_object().into_iter().flatten() {
            let (sum, wanted) = (total.entry(name).or_default(), amount(wanted));
            *sum = if lasts { sum.saturating_add(wanted) } else { wanted.max(*sum) };
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(labels: Value, spec: Value) -> DynamicObject {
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
            assert_eq!(selects(&json!({"nodeSelectorTerms": terms}), &node), expected, "{terms}");
        }
        assert!(selects(&Value::Null, &node));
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
        let asking = |requests: Value| {
            let container = json!([{"resources": {"requests": requests}}]);
            object(
                json!({"app": "web"}),
                json!({"containers": container, "initContainers": container}),
            )
        };
        let small = asking(json!({"cpu": "500m"}));
        let beside =
            |count: usize, pod: &DynamicObject| fits(&node, &vec![small.clone(); count], pod);
        assert!(beside(2, &asking(json!({"cpu": "1", "memory": "4Gi"}))));
        assert!(!beside(2, &asking(json!({"cpu": "1001m"}))));
        assert!(!beside(0, &asking(json!({"example.com/card": "1"}))));
        assert!(!beside(3, &asking(json!({}))));

        let shunning = |app: &str| {
            let term = json!({"labelSelector": {"matchLabels": {"app": app}}});
            object(json!({}), json!({"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}))
        };
        assert!(beside(1, &shunning("other")) && !beside(1, &shunning("web")));
        assert!(!fits(&node, &[shunning("web")], &small));
    }
}
