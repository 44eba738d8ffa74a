//! An HTTP server of a test's own, on the lab's network.

use axum::Router;
use axum::body::Body;
use axum::http::request;
use axum::response::{IntoResponse, Response};
use axum_server::tls_rustls::RustlsConfig;
use holdfast_net::Identity;
use tokio::task::JoinHandle;
use xtask::lab::network::HUB;

pub struct Server {
    pub endpoint: String,
    task: JoinHandle<std::io::Result<()>>,
}

impl Server {
    pub async fn start(routes: Router, tls: Option<&Identity>) -> Self {
        let listener = std::net::TcpListener::bind((HUB, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, routes) = (listener.local_addr().unwrap(), routes.into_make_service());
        let server = axum_server::from_tcp(listener).unwrap();
        let Some(Identity { certificate, key, .. }) = tls.cloned() else {
            return Server {
                endpoint: format!("http://{address}"),
                task: tokio::spawn(server.serve(routes)),
            };
        };
        let tls = RustlsConfig::from_pem(certificate.into(), key.into()).await.unwrap();
        let server = server.acceptor(axum_server::tls_rustls::RustlsAcceptor::new(tls));
        Server { endpoint: format!("https://{address}"), task: tokio::spawn(server.serve(routes)) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn plain_client() -> reqwest::Client {
    holdfast_net::install_crypto();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// Sends a request on to `url`. The Host header goes along, since it may be signed.
pub async fn forward(
    client: &reqwest::Client,
    url: String,
    request: request::Parts,
    body: impl Into<reqwest::Body>,
) -> Response {
    let answer = client
        .request(request.method, url)
        .headers(request.headers)
        .body(body)
        .send()
        .await
        .unwrap();
    (answer.status(), answer.headers().clone(), Body::from(answer.bytes().await.unwrap()))
        .into_response()
}
