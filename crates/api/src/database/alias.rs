//! The names and labels by which applications knew a database before Holdfast ran it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::database::pod_template::Metadata;
use crate::database::service::{Exposure, ranges_rule};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    ranges_rule(),
    {
        "rule": "!self.headless || self.type == 'ClusterIP' && !has(self.port) && self.to != 'Primary'",
        "message": "a headless Service gives the pods' own addresses: remove type and port, and for the Primary, set hostname instead",
    },
    {
        "rule": "!has(self.hostname) || self.to == 'Primary' && self.type == 'ClusterIP'",
        "message": "a hostname is only a name in DNS for the primary: set to to Primary, and remove type",
    },
]))]
pub struct Alias {
    /// The Service's name.
    #[schemars(with = "DnsLabel")]
    pub name: String,
    /// Where it leads. Instances are all that are ready, and the only choice for etcd.
    pub to: Destination,
    /// The port that clients dial. Default: the server's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<u16>,
    /// Its name resolves to the address of each pod.
    #[serde(default)]
    pub headless: bool,
    /// HOSTNAME.NAME leads to the primary too, as the name of a StatefulSet's pod would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DnsLabel>")]
    pub hostname: Option<String>,
    #[serde(flatten)]
    pub exposure: Exposure,
}

#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 63, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
    "message": "must start with a letter and have only lower-case letters, digits and dashes",
}]))]
pub struct DnsLabel(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Destination {
    Primary,
    Replicas,
    Instances,
    Pooler,
    ReadPooler,
}

impl Alias {
    /// Whether the primary's agent owns its selector. One with a hostname has none.
    pub fn is_routed(&self) -> bool {
        self.to == Destination::Primary && self.hostname.is_none()
    }

    /// `offered` are the destinations that the database has, and `own` the names of its Services.
    pub fn check(&self, offered: &[Destination], own: &[String]) -> Result<(), String> {
        let name = &self.name;
        if own.contains(name) {
            return Err(format!("spec.aliases: {name} is the database's own Service: remove it"));
        }
        if !offered.contains(&self.to) {
            return Err(format!(
                "spec.aliases: {name} cannot lead to the {:?}: choose one of {offered:?}",
                self.to
            ));
        }
        self.exposure.metadata.check("spec.aliases")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RoleLabels {
    /// For the primary's pod, or that of etcd's leader.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub primary: BTreeMap<String, String>,
    /// For the others.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replica: BTreeMap<String, String>,
}

impl RoleLabels {
    pub fn check(&self) -> Result<(), String> {
        let labels = self.primary.clone().into_iter().chain(self.replica.clone()).collect();
        Metadata { labels, ..Metadata::default() }.check("spec.roleLabels")
    }

    /// A pod that has no role yet gets what both have.
    pub fn of(&self, role: Option<&str>) -> BTreeMap<String, String> {
        let mut labels =
            if role == Some("primary") { &self.primary } else { &self.replica }.clone();
        labels.retain(|name, value| role.is_some() || self.primary.get(name) == Some(value));
        labels
    }
}
