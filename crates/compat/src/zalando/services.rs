//! The Services, and the poolers behind some of them.

use std::collections::BTreeMap;

use holdfast_api::database::alias::Destination;
use holdfast_api::database::service::is_network;
use serde_json::{Value, json};

use crate::draft::{Draft, pod_template, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

/// What all of a cluster's Services share.
struct Shared {
    ranges: Vec<String>,
    annotations: BTreeMap<String, String>,
}

impl Shared {
    /// `switches` ask for a load balancer, and the first that is set decides.
    fn exposure(
        &self,
        spec: &mut Fields,
        switches: &[&str],
        annotated_by: Option<&str>,
        labels: &Value,
    ) -> Value {
        let set = Vec::from_iter(switches.iter().filter_map(|name| spec.flag(name)));
        let mut annotations = self.annotations.clone();
        annotations.extend(annotated_by.map(|field| spec.texts(field)).unwrap_or_default());
        let mut exposure = json!({"labels": labels, "annotations": annotations});
        if set.first() == Some(&true) {
            (exposure["type"], exposure["loadBalancerSourceRanges"]) =
                (json!("LoadBalancer"), json!(self.ranges));
        }
        tidy(exposure)
    }
}

pub fn add(draft: &Draft, spec: &mut Fields, native: &mut Value, has_replicas: bool) {
    let mut ranges = spec.words("allowedSourceRanges");
    for range in ranges.iter().filter(|range| !is_network(range)) {
        spec.refuse(
            "allowedSourceRanges",
            format!("{range:?} is not a network: write such as 10.0.0.0/8"),
        );
    }
    // With none, the older operator opens a load balancer to nobody.
    ranges.extend(ranges.is_empty().then(|| "127.0.0.1/32".into()));
    let (shared, labels) = (
        Shared { ranges, annotations: spec.texts("serviceAnnotations") },
        native["roleLabels"].clone(),
    );
    let master = shared.exposure(
        spec,
        &["enableMasterLoadBalancer", "useLoadBalancer"],
        Some("masterServiceAnnotations"),
        &labels["primary"],
    );
    let replica = shared.exposure(
        spec,
        &["enableReplicaLoadBalancer", "replicaLoadBalancer"],
        Some("replicaServiceAnnotations"),
        &labels["replica"],
    );
    let mut aliases = vec![
        draft.alias("", Destination::Primary, master),
        draft.alias("-repl", Destination::Replicas, replica),
    ];

    let wants_pooler = spec.flag("enableConnectionPooler").unwrap_or(spec.has("connectionPooler"));
    let wants_reads = spec.flag("enableReplicaConnectionPooler") == Some(true);
    if wants_reads && !has_replicas {
        spec.note(
            Weight::LeftOut,
            "enableReplicaConnectionPooler",
            "needs a replica: raise numberOfInstances",
        );
    }
    let settings = pooler(spec.within("connectionPooler"));
    for (is_wanted, field, suffix, to, switch, role) in [
        (
            wants_pooler,
            "pooler",
            "-pooler",
            Destination::Pooler,
            "enableMasterPoolerLoadBalancer",
            "primary",
        ),
        (
            wants_reads && has_replicas,
            "readPooler",
            "-pooler-repl",
            Destination::ReadPooler,
            "enableReplicaPoolerLoadBalancer",
            "replica",
        ),
    ] {
        let mut labels = labels[role].clone();
        (labels["application"], labels["connection-pooler"]) =
            (json!("db-connection-pooler"), json!(format!("{}{suffix}", draft.name())));
        let exposure = shared.exposure(spec, &[switch], None, &labels);
        if !is_wanted {
            continue;
        }
        native[field] = settings.clone();
        native[field]["podTemplate"] = pod_template(labels, Value::Null, json!({}));
        match to == Destination::Pooler && !draft.is_renamed() {
            true => native[field]["service"] = exposure,
            false => aliases.push(draft.alias(suffix, to, exposure)),
        }
    }
    native["aliases"] = aliases.into();
}

fn pooler(mut given: Fields) -> Value {
    given.dismiss(
        Weight::Changed,
        &["schema", "user"],
        "has no effect: the pooler looks passwords up as holdfast_pooler",
    );
    let why = "Holdfast starts PgBouncer itself: to run another image, set pooler.image in the annotation holdfast.dev/spec";
    given.dismiss(Weight::LeftOut, &["dockerImage"], why);
    let instances = given.number("numberOfInstances").unwrap_or(2).max(1);
    if instances > 32 {
        given.refuse("numberOfInstances", "must be at most 32: lower it");
    }
    let mode = given.text("mode").map(|mode| match &*mode {
        "session" => "Session",
        "transaction" => "Transaction",
        _ => {
            given.refuse("mode", "choose session or transaction");
            ""
        }
    });
    // It is the sum of all pods'.
    let connections = given
        .number("maxDBConnections")
        .map(|all| json!({"max_db_connections": (all / instances).max(1)}));
    tidy(
        json!({"instances": instances, "mode": mode, "parameters": connections, "resources": given.resources()}),
    )
}
