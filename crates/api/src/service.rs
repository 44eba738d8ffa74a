//! How a database's Services are reached.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pod_template::Metadata;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.type == 'LoadBalancer' || !has(self.loadBalancerSourceRanges) || self.loadBalancerSourceRanges.size() == 0",
    "message": "only a load balancer filters by source: set type to LoadBalancer, or remove loadBalancerSourceRanges",
}]))]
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
