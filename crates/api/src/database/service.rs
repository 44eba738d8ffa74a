//! How a database's Services are reached.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::pod_template::Metadata;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [ranges_rule()]))]
pub struct Exposure {
    /// The Service's type.
    #[serde(rename = "type", default)]
    pub kind: ServiceType,
    #[serde(flatten)]
    pub metadata: Metadata,
    /// The networks that the load balancer lets in, such as 10.0.0.0/8. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Network>", length(max = 100))]
    pub load_balancer_source_ranges: Vec<String>,
}

/// The rule of an [`Exposure`], also for a struct that it is part of.
pub(crate) fn ranges_rule() -> serde_json::Value {
    serde_json::json!({
        "rule": "self.type == 'LoadBalancer' || !has(self.loadBalancerSourceRanges) || self.loadBalancerSourceRanges.size() == 0",
        "message": "only a load balancer filters by source: set type to LoadBalancer, or remove loadBalancerSourceRanges",
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 50, "x-kubernetes-validations" = [{
    "rule": "isCIDR(self)",
    "message": "must be a network with its prefix length, such as 10.0.0.0/8 or 192.0.2.7/32",
}]))]
pub struct Network(pub String);

pub fn is_network(text: &str) -> bool {
    let fits = |(address, bits): (&str, &str)| {
        let most = if address.parse::<std::net::IpAddr>().ok()?.is_ipv4() { 32 } else { 128 };
        Some(bits.parse::<u8>().ok()? <= most)
    };
    text.split_once('/').and_then(fits) == Some(true)
}
