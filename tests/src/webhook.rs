//! A mutating admission webhook for one sandbox.

use std::time::Duration;

use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_net::Authority;
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::network::HUB;
use xtask::shell::Run;

use crate::Sandbox;
use crate::server::Server;

const KIND: &str = "MutatingWebhookConfiguration";

pub struct Webhook {
    _server: Server,
}

impl Webhook {
    /// Answers after `delay`, with the JSON patch that `change` gives for an object. Text refuses it.
    pub async fn start(
        sandbox: &Sandbox,
        operation: &str,
        resources: &[&str],
        delay: Duration,
        change: impl Fn(&Value) -> Value + Clone + Send + Sync + 'static,
    ) -> Self {
        let routes = Router::new().fallback(async move |Json(mut review): Json<Value>| {
            tokio::time::sleep(delay).await;
            let request = review["request"].take();
            review["response"] = match change(&request["object"]) {
                Value::String(why) => json!({"allowed": false, "status": {"message": why}}),
                patch => json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}),
            };
            review["response"]["uid"] = request["uid"].clone();
            Json(review)
        });
        let identity = Authority::generate().unwrap().issue(&[HUB.into()]).unwrap();
        let server = Server::start(routes, Some(&identity)).await;

        let name = format!("{}-{}", sandbox.namespace, resources.join("-"));
        let webhook = json!({
            "name": "change.sandbox.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": sandbox.namespace}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources}],
            "clientConfig": {"url": server.endpoint, "caBundle": BASE64_STANDARD.encode(&identity.authority)},
        });
        sandbox.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": KIND, "metadata": {"name": name}, "webhooks": [webhook]})).await;
        sandbox.afterwards(move || cmd!("kubectl", "delete", KIND, name).run());
        Webhook { _server: server }
    }
}
