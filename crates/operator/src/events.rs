//! Events, for what a condition would show only for a moment.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event as CoreEvent;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::kube_api::{MANAGER, Namespace, has_code, resource};

pub struct Event<'a> {
    pub is_warning: bool,
    pub reason: &'a str,
    /// Tells it from the object's other Events, and so makes it one however often it is recorded.
    pub id: &'a str,
    pub message: &'a str,
}

/// A failure is only logged: nothing should wait for an Event.
pub async fn record(namespace: Namespace<'_>, about: &DynamicObject, news: Event<'_>) {
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let mut involved = json!(about.types.clone().unwrap_or_default());
    (involved["namespace"], involved["name"], involved["uid"]) =
        (json!(about.namespace()), json!(about.name_any()), json!(about.uid()));
    let body = json!({
        "involvedObject": involved,
        "type": if news.is_warning { "Warning" } else { "Normal" },
        "reason": news.reason,
        "message": news.message,
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let unique = holdfast_api::fingerprint(json!([about.uid(), news.reason, news.id]).to_string());
    let name = format!("{:.200}{unique}", about.name_any() + ".");
    match namespace
        .or_default()
        .create(&DynamicObject::new(&name, &resource::<CoreEvent>()).data(body))
        .await
    {
        Err(error) if !has_code(&error, 409) => tracing::warn!("cannot record an Event: {error:#}"),
        _ => {}
    }
}
