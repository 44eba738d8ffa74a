//! What a user adds to a database's pods.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::names::{CONTAINER, INSTALLER, label};

/// Whoever may edit a database must not gain another account, or the node.
pub const POD_FIELDS: [&str; 16] = [
    "affinity",
    "containers",
    "dnsConfig",
    "dnsPolicy",
    "hostAliases",
    "imagePullSecrets",
    "initContainers",
    "nodeSelector",
    "priorityClassName",
    "runtimeClassName",
    "schedulerName",
    "securityContext",
    "terminationGracePeriodSeconds",
    "tolerations",
    "topologySpreadConstraints",
    "volumes",
];
const SERVER_FIELDS: [&str; 6] =
    ["name", "env", "envFrom", "imagePullPolicy", "securityContext", "volumeMounts"];
const OWN_VOLUMES: [&str; 7] = ["data", "programs", "run", "server-tls", "shm", "tls", "tmp"];
/// Any other could reach the node, or storage that is not the namespace's.
const VOLUME_SOURCES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];
const HOST_ACCESS: [&str; 5] = [
    "/securityContext/privileged",
    "/securityContext/allowPrivilegeEscalation",
    "/securityContext/capabilities/add",
    "/securityContext/procMount",
    "/securityContext/windowsOptions",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplate {
    /// Added to each pod's.
    #[serde(default, skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
    /// Part of a pod's spec: scheduling, containers, initContainers, volumes, imagePullSecrets and
    /// securityContext. Lists are added to Holdfast's, and the container named database is the server's.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "any_object")]
    pub spec: Map<String, Value>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metadata {
    /// Labels, other than those under holdfast.dev/.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations, other than those under holdfast.dev/.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Metadata {
    fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.annotations.is_empty()
    }

    /// `field` is where in the resource it stands.
    pub fn check(&self, field: &str) -> Result<(), String> {
        let mut names = self.labels.keys().chain(self.annotations.keys());
        match names.find(|name| name.starts_with("holdfast.dev/")) {
            Some(name) => Err(format!("{field}: {name} is Holdfast's own: remove it")),
            None => Ok(()),
        }
    }
}

impl PodTemplate {
    /// Refuses what a pod must not have. Whether the rest is valid is for the API server to say.
    /// `within` is the field that it stands under.
    pub fn check(&self, within: &str) -> Result<(), String> {
        self.metadata.check(&format!("{within}.podTemplate.metadata"))?;
        self.check_spec().map_err(|why| format!("{within}.podTemplate.spec.{why}"))
    }

    fn check_spec(&self) -> Result<(), String> {
        if let Some(name) = self.spec.keys().find(|name| !POD_FIELDS.contains(&name.as_str())) {
            return Err(format!("{name} {}", refused_field()));
        }
        for (name, volume) in self.named("volumes")? {
            if OWN_VOLUMES.contains(&name) {
                return Err(format!("volumes: {name} is one of Holdfast's: choose another name"));
            }
            let mut fields = volume.as_object().into_iter().flat_map(Map::keys);
            let is_refused =
                |field: &&String| *field != "name" && !VOLUME_SOURCES.contains(&field.as_str());
            if let Some(source) = fields.find(is_refused) {
                return Err(format!(
                    "volumes: {name} would reach outside the namespace: remove its {source}, and use one of {}",
                    VOLUME_SOURCES.join(", ")
                ));
            }
        }
        for list in ["initContainers", "containers"] {
            for (name, container) in self.named(list)? {
                check_container(list, name, container)
                    .map_err(|why| format!("{list}: {name} {why}"))?;
            }
        }
        Ok(())
    }

    fn named(&self, list: &str) -> Result<Vec<(&str, &Value)>, String> {
        let items = match self.spec.get(list) {
            None | Some(Value::Null) => Some(Vec::new()),
            Some(Value::Array(items)) => {
                items.iter().map(|item| Some((item["name"].as_str()?, item))).collect()
            }
            Some(_) => None,
        };
        items.ok_or_else(|| format!("{list} must be a list, and each entry needs a name"))
    }
}

/// Follows the name of a field that is not one of [`POD_FIELDS`].
pub fn refused_field() -> String {
    format!("cannot be set: remove it. These can: {}", POD_FIELDS.join(", "))
}

fn check_container(list: &str, name: &str, container: &Value) -> Result<(), String> {
    let entries = |field: &str| container[field].as_array().into_iter().flatten();
    let is_set = |value: &Value| {
        !(value.is_null() || *value == false || *value == 0 || *value == Value::Array(Vec::new()))
    };
    if let Some(path) = HOST_ACCESS.iter().find(|path| container.pointer(path).is_some_and(is_set))
    {
        return Err(format!("would gain privileges: remove {}", path[1..].replace('/', ".")));
    }
    if entries("ports").any(|port| is_set(&port["hostPort"])) {
        return Err("would take a port of the node: remove its hostPort".into());
    }
    match (list, name) {
        (_, INSTALLER) | ("initContainers", CONTAINER) => {
            Err("is one of Holdfast's: choose another name".into())
        }
        (_, CONTAINER) => {
            let mut fields = container.as_object().into_iter().flat_map(Map::keys);
            let mut variables = entries("env").filter_map(|variable| variable["name"].as_str());
            if let Some(field) = fields.find(|field| !SERVER_FIELDS.contains(&field.as_str())) {
                Err(format!("cannot set {field}: it takes only {}", SERVER_FIELDS[1..].join(", ")))
            } else if let Some(own) = variables.find(|name| name.starts_with("HOLDFAST_")) {
                Err(format!("cannot set {own}, which is Holdfast's: remove it"))
            } else {
                Ok(())
            }
        }
        _ => Ok(()),
    }
}

/// Makes the selectors in a spec's template choose the pods of the database `to` in place of `from`.
pub fn rename(spec: &mut Value, from: &str, to: &str) {
    fn visit(value: &mut Value, is_name: bool, names: (&str, &str)) {
        match value {
            Value::String(text) if is_name && text == names.0 => *text = names.1.into(),
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, is_name, names)),
            Value::Object(fields) => {
                let is_expression = fields.get("key").is_some_and(|key| key == label::DATABASE);
                for (name, value) in fields {
                    visit(
                        value,
                        name == label::DATABASE || is_expression && name == "values",
                        names,
                    );
                }
            }
            _ => {}
        }
    }
    spec.get_mut("podTemplate").into_iter().for_each(|template| visit(template, false, (from, to)));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(template: Value) -> Result<(), String> {
        serde_json::from_value::<PodTemplate>(template).unwrap().check("spec")
    }

    #[test]
    fn the_account_the_node_and_holdfasts_own_parts_are_refused_by_name() {
        let side = |more: Value| json!({"containers": [{"name": "side", "securityContext": more}]});
        for (spec, words) in [
            (json!({"serviceAccountName": "admin"}), "serviceAccountName cannot be set"),
            (json!({"hostNetwork": true}), "hostNetwork cannot be set"),
            (json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}), "hostPath"),
            (json!({"volumes": [{"name": "data"}]}), "data is one of Holdfast's"),
            (json!({"volumes": {"name": "v"}}), "must be a list"),
            (json!({"containers": [7]}), "needs a name"),
            (side(json!({"privileged": true})), "securityContext.privileged"),
            (side(json!({"capabilities": {"add": ["SYS_ADMIN"]}})), "capabilities.add"),
            (json!({"initContainers": [{"name": "i", "ports": [{"hostPort": 22}]}]}), "hostPort"),
            (json!({"initContainers": [{"name": "agent"}]}), "agent is one of Holdfast's"),
            (json!({"containers": [{"name": "database", "image": "x"}]}), "cannot set image"),
            (
                json!({"containers": [{"name": "database", "env": [{"name": "HOLDFAST_X"}]}]}),
                "HOLDFAST_X",
            ),
        ] {
            let why = check(json!({"spec": spec})).unwrap_err();
            assert!(why.starts_with("spec.podTemplate.spec.") && why.contains(words), "{why}");
        }
        assert!(check(json!({"metadata": {"labels": {"holdfast.dev/role": "a"}}})).is_err());
        let harmless = side(json!({"privileged": false, "capabilities": {"add": []}}));
        assert_eq!(check(json!({"spec": harmless})), Ok(()));
    }

    #[test]
    fn a_copys_pods_keep_apart_from_each_other_and_not_from_the_originals() {
        let spec = |name: &str| {
            let selector = json!({
                "matchLabels": {label::DATABASE: name, "team": "db"},
                "matchExpressions": [{"key": label::DATABASE, "values": [name, "other"]}],
            });
            json!({"podTemplate": {"spec": {"affinity": [{"labelSelector": selector}]}}})
        };
        let mut renamed = spec("db");
        rename(&mut renamed, "db", "copy");
        assert_eq!(renamed, spec("copy"));
    }
}
