//! Whether a pod that a ResourceQuota refuses would fit once the one that it replaces has gone.

use std::collections::BTreeMap;

use holdfast_api::quantity;
use kube::api::DynamicObject;
use serde_json::Value;

/// `refusal` is the API server's: `exceeded quota: Q, requested: A=1,B=2, used: …, limited: …`.
pub fn fits_without(refusal: &str, old: Option<&DynamicObject>) -> bool {
    let amounts = |label: &str| -> Option<BTreeMap<&str, u64>> {
        let list = refusal.split_once(label)?.1.split(", ").next()?;
        let pairs = list.split(',').map(|pair| pair.split_once('='));
        pairs.map(|pair| Some((pair?.0, quantity::thousandths(pair?.1)?))).collect()
    };
    let (true, Some(old)) = (refusal.contains("exceeded quota"), old) else { return false };
    let [Some(requested), Some(used), Some(limited)] =
        ["requested: ", "used: ", "limited: "].map(amounts)
    else {
        return true;
    };
    requested.iter().all(|(name, amount)| {
        let others = used.get(name).unwrap_or(&0).saturating_sub(share(&old.data["spec"], name));
        limited.get(name).is_none_or(|limit| others.saturating_add(*amount) <= *limit)
    })
}

/// In thousandths, by the name that a quota has for it.
fn share(pod: &Value, name: &str) -> u64 {
    if name.ends_with("pods") {
        return 1000;
    }
    let limit = name.strip_prefix("limits.").map(|rest| ("limits", rest));
    let (bound, resource) = limit.unwrap_or(("requests", name.trim_start_matches("requests.")));
    let amount = |one: &Value| quantity::thousandths(one["resources"][bound][resource].as_str()?);
    let [first, lasting] =
        ["initContainers", "containers"].map(|list| pod[list].as_array().into_iter().flatten());
    let sidecars = first.clone().filter(|one| one["restartPolicy"] == "Always");
    let together = lasting.chain(sidecars).filter_map(amount).fold(0, u64::saturating_add);
    first.filter_map(amount).fold(together, u64::max)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_old_pods_share_is_counted_as_free() {
        let container = json!([{"resources": {"requests": {"cpu": "500m"}}}]);
        let spec = json!({"initContainers": container, "containers": container});
        let old = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let fits = |cpu: &str| {
            let refusal = format!(
                "pods \"db-1\" is forbidden: exceeded quota: q, requested: pods=1,requests.cpu={cpu}, \
                 used: pods=3,requests.cpu=1500m, limited: pods=3,requests.cpu=2"
            );
            fits_without(&refusal, Some(&old))
        };
        assert_eq!(["500m", "1", "1001m"].map(fits), [true, true, false]);
        assert!(!fits_without("violates PodSecurity", Some(&old)));
    }
}
