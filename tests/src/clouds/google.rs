//! gcp-storage-emulator, behind what it lacks: TLS, a check of the token, and listing and deleting
//! through the XML API.

use std::collections::HashMap;

use axum::Router;
use axum::body::{Bytes, to_bytes};
use axum::extract::{Query, Request};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_net::Identity;
use serde_json::{Value, json};
use xtask::cmd;
use xtask::lab::S3_BUCKET;
use xtask::lab::network::HUB;
use xtask::shell::Run;

use super::Program;
use crate::server::{self, Server};

pub const TOKEN: &str = "a-token-for-google";
const ACCOUNT: &str = "backups@lab.test";

pub struct Emulator {
    front: Server,
    _program: Program,
}

impl Emulator {
    pub async fn start(identity: &Identity) -> Self {
        let program = Program::start(|port| {
            cmd!(
                "gcp-storage-emulator",
                "start",
                "-qM",
                "--default-bucket",
                S3_BUCKET,
                "--host",
                HUB,
                "--port",
                port.to_string()
            )
        })
        .await;
        let (client, emulator) = (server::plain_client(), format!("http://{HUB}:{}", program.port));
        let routes =
            Router::new().fallback(async move |request| answer(&client, &emulator, request).await);
        Emulator { front: Server::start(routes, Some(identity)).await, _program: program }
    }

    pub fn endpoint(&self) -> &str {
        &self.front.endpoint
    }
}

pub fn account_key() -> String {
    let key = cmd!("openssl", "genpkey", "-algorithm", "RSA").read().unwrap();
    json!({"type": "service_account", "client_email": ACCOUNT, "private_key_id": "1", "private_key": key}).to_string()
}

fn is_signed_in(request: &Request) -> Option<bool> {
    let token =
        request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")?;
    let Some(claims) = token.split('.').nth(1) else { return Some(token == TOKEN) };
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    Some(claims["iss"] == ACCOUNT)
}

fn refusal(status: StatusCode, code: &str) -> Response {
    (status, format!("<Error><Code>{code}</Code><Message>by the emulator</Message></Error>"))
        .into_response()
}

async fn answer(client: &reqwest::Client, emulator: &str, request: Request) -> Response {
    if is_signed_in(&request) != Some(true) {
        return refusal(StatusCode::FORBIDDEN, "AccessDenied");
    }
    let (request, body) = request.into_parts();
    let path = request.uri.path()[1..].to_owned();
    let (bucket, object) = path.split_once('/').unwrap_or((&path, ""));
    let objects = format!("{emulator}/storage/v1/b/{bucket}/o");
    if bucket != S3_BUCKET {
        return refusal(StatusCode::NOT_FOUND, "NoSuchBucket");
    }
    if object.is_empty() {
        let Query(query) = Query::<HashMap<String, String>>::try_from_uri(&request.uri).unwrap();
        let listing = client.get(objects).query(&query).send().await.unwrap();
        return as_xml(&listing.json().await.unwrap()).into_response();
    }
    let url = match request.method {
        Method::DELETE => format!("{objects}/{object}"),
        _ => format!("{emulator}/{path}"),
    };
    let body: Bytes = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let mut response = server::forward(client, url, request, body).await;
    for (name, value) in
        [(header::ETAG, "\"1\""), (header::LAST_MODIFIED, "Thu, 01 Jan 2026 00:00:00 GMT")]
    {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn as_xml(listing: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let all = |name: &str| listing[name].as_array().into_iter().flatten();
    let folders = all("prefixes")
        .map(|name| format!("<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>", text(name)));
    let objects = all("items").map(|item| {
        let [name, size, time] = ["name", "size", "updated"].map(|field| text(&item[field]));
        format!("<Contents><Key>{name}</Key><Size>{size}</Size><LastModified>{time}</LastModified></Contents>")
    });
    format!("<ListBucketResult>{}</ListBucketResult>", objects.chain(folders).collect::<String>())
}
