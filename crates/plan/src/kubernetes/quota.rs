//! Whether a pod that a ResourceQuota refuses would fit once the one that it replaces has gone.

use std::collections::BTreeMap;

use holdfast_api::quantity;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::pod::containers;

/// `refusal` is the API server's: `exceeded quota: Q, requested: A=1,B=2, used: …, limited: …`.
pub fn fits_without(refusal: &str, old: Option<&Pod>) -> bool {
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
        let others = used.get(name).unwrap_or(&0).saturating_sub(share(old, name));
        limited.get(name).is_none_or(|limit| others.saturating_add(*amount) <= *limit)
    })
}

/// In thousandths, by the name that a quota has for it.
fn share(pod: &Pod, name: &str) -> u64 {
    if name.ends_with("pods") {
        return 1000;
    }
    let amount = |one: &Container| {
        let resources = one.resources.as_ref()?;
        let amount = match name.strip_prefix("limits.") {
            Some(resource) => resources.limits.as_ref()?.get(resource),
            None => resources.requests.as_ref()?.get(name.trim_start_matches("requests.")),
        };
        quantity::thousandths(&amount?.0)
    };
    let (lasting, starters) = containers(pod);
    let together = lasting.into_iter().filter_map(amount).fold(0, u64::saturating_add);
    starters.into_iter().filter_map(amount).fold(together, u64::max)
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
