//! Asking other people's servers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Certificate, Client, RequestBuilder, redirect};
use serde_json::Value;

const LONGEST_ANSWER: usize = 1 << 20;

/// Trusts the public authorities, which an image may lack, and those in `authority`.
/// It follows no redirect, which could take a token elsewhere.
pub fn client(authority: Option<&str>) -> Result<Client> {
    let private = authority.unwrap_or_default().trim_start_matches('\u{feff}');
    let mut roots =
        Certificate::from_pem_bundle(private.as_bytes()).context("ca.crt is not PEM")?;
    for root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        roots.push(Certificate::from_der(root)?);
    }
    let client = Client::builder().no_proxy().redirect(redirect::Policy::none());
    Ok(client.tls_certs_only(roots).timeout(Duration::from_secs(10)).build()?)
}

/// The JSON of an answer with status 200. No error repeats the URL or the answer, where a token may be.
pub async fn json(request: RequestBuilder) -> Result<Value> {
    let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
    ensure!(response.status() == 200, "it answered {}", response.status());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend(chunk);
        ensure!(body.len() <= LONGEST_ANSWER, "its answer is over 1 MiB");
    }
    serde_json::from_slice(&body).ok().context("its answer is not JSON")
}
