//! A way into the lab's S3 server that can refuse requests, or hold them up.

use std::sync::Arc;

use axum::Router;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::{Method, StatusCode, request};
use axum::response::{IntoResponse, Response};
use holdfast_net::Identity;
use parking_lot::Mutex;
use xtask::lab::S3_ENDPOINT;

use crate::server::{self, Server};

#[derive(Clone, Copy)]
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
    _server: Server,
}

impl Gateway {
    pub async fn start() -> Self {
        Self::start_with(None).await
    }

    pub async fn start_with(tls: Option<&Identity>) -> Self {
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Treatment::Pass)));
        let (shared, client) = (rule.clone(), server::plain_client());
        let routes =
            Router::new().fallback(move |request| forward(client.clone(), shared.clone(), request));
        let server = Server::start(routes, tls).await;
        Gateway { endpoint: server.endpoint.clone(), rule, _server: server }
    }

    pub fn treat(&self, rule: impl FnMut(&request::Parts) -> Treatment + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    /// Treats the uploads whose paths contain `text` so, and passes all else.
    pub fn treat_uploads(&self, text: &'static str, treatment: Treatment) {
        self.treat(move |request| {
            match request.method == Method::PUT && request.uri.path().contains(text) {
                true => treatment,
                false => Treatment::Pass,
            }
        });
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
    // A client that takes this for its proxy names the host too.
    let path = request.uri.path_and_query().map_or("/", |path| path.as_str());
    server::forward(&client, format!("{S3_ENDPOINT}{path}"), request, body).await
}
