//! What changes too often for a status, read from an agent's metrics by way of the API server.

use std::time::Duration;

use holdfast_api::names::port;
use kube::core::Request;

use super::session::Session;

const PATIENCE: Duration = Duration::from_secs(2);

/// Empty if the pod does not answer, or the caller may not use `pods/proxy`.
pub struct Measures(pub String);

impl Measures {
    pub async fn of(session: &Session, pod: &str) -> Self {
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", session.namespace));
        let ask = async {
            let request = pods.get_subresource("proxy/metrics", &format!("{pod}:{}", port::PROBES));
            session.client.request_text(request.ok()?).await.ok()
        };
        Measures(tokio::time::timeout(PATIENCE, ask).await.ok().flatten().unwrap_or_default())
    }

    /// `name` comes without its prefix.
    pub fn get(&self, name: &str) -> Option<f64> {
        let start = format!("holdfast_{name}{{");
        self.0.lines().find(|line| line.starts_with(&start))?.rsplit(' ').next()?.parse().ok()
    }
}
