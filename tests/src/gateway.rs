//! A way into the lab's S3 server that can refuse requests, or hold them up.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{StatusCode, request};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use xtask::lab::{S3_ENDPOINT, network};

pub enum Treatment {
    Pass,
    Refuse(StatusCode),
    /// It is asked again until it says otherwise.
    Hold,
}

type Rule = Box<dyn FnMut(&request::Parts) -> Treatment + Send>;

pub struct Gateway {
    pub endpoint: String,
    rule: Arc<Mutex<Rule>>,
    server: JoinHandle<()>,
}

impl Gateway {
    pub async fn start() -> Self {
        let listener = TcpListener::bind((network::HUB, 0)).await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Treatment::Pass)));
        let (shared, client) =
            (rule.clone(), reqwest::Client::builder().no_proxy().build().unwrap());
        let routes =
            Router::new().fallback(move |request| forward(client.clone(), shared.clone(), request));
        let server = tokio::spawn(async move { axum::serve(listener, routes).await.unwrap() });
        Gateway { endpoint, rule, server }
    }

    pub fn treat(&self, rule: impl FnMut(&request::Parts) -> Treatment + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn forward(client: reqwest::Client, rule: Arc<Mutex<Rule>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let Ok(body) = to_bytes(body, usize::MAX).await else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    loop {
        let treatment = rule.lock()(&request);
        match treatment {
            Treatment::Pass => break,
            Treatment::Refuse(status) => {
                let document =
                    "<Error><Code>Refused</Code><Message>by the gateway</Message></Error>";
                return (status, document).into_response();
            }
            Treatment::Hold => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
    // The Host header goes along, since it is signed.
    let url = format!("{S3_ENDPOINT}{}", request.uri);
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
