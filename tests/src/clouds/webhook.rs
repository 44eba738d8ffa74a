//! Stands in for the clouds' webhooks, which give new pods a token and say where to trade it.

use std::sync::Arc;

use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_net::Identity;
use serde_json::{Value, json};
use xtask::cmd;
use xtask::shell::Run;

use super::tokens::{AUDIENCE, Tokens};
use crate::Sandbox;
use crate::server::Server;

pub struct Webhook {
    _server: Server,
}

impl Webhook {
    /// Changes the sandbox's pods that run as `account`.
    pub async fn start(
        sandbox: &Sandbox,
        identity: &Identity,
        tokens: Arc<Tokens>,
        account: &'static str,
    ) -> Self {
        let routes = Router::new().fallback(async move |Json(mut review): Json<Value>| {
            let request = review["request"].take();
            let pod = &request["object"];
            let spec = match pod["spec"]["serviceAccountName"] == account {
                true => with_identity(pod, &tokens),
                false => pod["spec"].clone(),
            };
            let patch = BASE64_STANDARD.encode(json!([{"op": "replace", "path": "/spec", "value": spec}]).to_string());
            review["response"] = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
            Json(review)
        });
        let server = Server::start(routes, Some(identity)).await;

        let name = sandbox.namespace.clone();
        let webhook = json!({
            "name": "identity.cloud.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "clientConfig": {"url": server.endpoint, "caBundle": BASE64_STANDARD.encode(&identity.authority)},
        });
        const KIND: &str = "MutatingWebhookConfiguration";
        sandbox.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": KIND, "metadata": {"name": name}, "webhooks": [webhook]})).await;
        sandbox.afterwards(move || cmd!("kubectl", "delete", KIND, name).run());
        Webhook { _server: server }
    }
}

fn with_identity(pod: &Value, tokens: &Tokens) -> Value {
    let (mut spec, labels) = (pod["spec"].clone(), &pod["metadata"]["labels"]);
    let push = |list: &mut Value, item: Value| {
        *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect()
    };
    let source = json!({"serviceAccountToken": {"path": "token", "audience": AUDIENCE}});
    push(&mut spec["volumes"], json!({"name": "identity", "projected": {"sources": [source]}}));
    let container = &mut spec["containers"][0];
    push(&mut container["volumeMounts"], json!({"name": "identity", "mountPath": "/identity"}));
    for (cloud, asked) in [
        ("s3", true),
        ("gcs", true),
        ("azure", labels["azure.workload.identity/use"] == "true"),
        ("oss", labels["pod-identity.alibabacloud.com/injection"] == "on"),
    ] {
        let variables = tokens.variables(cloud, "/identity/token");
        for (name, value) in variables.as_object().filter(|_| asked).into_iter().flatten() {
            push(&mut container["env"], json!({"name": name, "value": value}));
        }
    }
    spec
}
