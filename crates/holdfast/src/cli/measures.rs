//! What changes too often for a status, read from an agent's metrics by way of the API server.

use std::time::Duration;

use holdfast_api::names::port;
use kube::core::Request;

use super::session::Session;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Measures {
    /// Empty if the pod does not answer, or the caller may not use `pods/proxy`.
    pub page: String,
    /// The pod is the reason for that.
    pub is_silent: bool,
}

impl Measures {
    pub async fn of(session: &Session, pod: &str) -> Self {
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", session.namespace));
        let ask = async {
            let request = pods.get_subresource("proxy/metrics", &format!("{pod}:{}", port::PROBES));
            session.client.request_text(request.map_err(kube::Error::BuildRequest)?).await
        };
        match tokio::time::timeout(PATIENCE, ask).await {
            Ok(Ok(page)) => Measures { page, is_silent: false },
            Ok(Err(kube::Error::Api(status))) if status.is_forbidden() => Measures::default(),
            _ => Measures { page: String::new(), is_silent: true },
        }
    }

    /// `name` comes without its prefix.
    pub fn get(&self, name: &str) -> Option<f64> {
        let start = format!("holdfast_{name}{{");
        self.page.lines().find(|line| line.starts_with(&start))?.rsplit(' ').next()?.parse().ok()
    }
}
