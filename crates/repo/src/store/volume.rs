//! A store that another pod serves from its volume, over mutual TLS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use bytes::Bytes;
use holdfast_net::Identity;
use reqwest::{Method, StatusCode};
use serde::Deserialize;

use super::{Patience, Store, Visitor};
use crate::{codec, manifest};

/// Tells "no such object" from a 404 for a route that the server does not have.
const ABSENT: StatusCode = StatusCode::GONE;

#[derive(Deserialize)]
struct Listing {
    folder: String,
    after: Option<String>,
}

pub fn routes(store: Arc<dyn Store>) -> Router {
    type Stored = State<Arc<dyn Store>>;
    let limit = codec::largest_encoding(manifest::LARGEST_INDEX);
    let get = async move |State(store): Stored, Path(path): Path<String>| {
        respond(store.get(&path, limit).await.map(|found| found.ok_or(ABSENT)))
    };
    let put = async |State(store): Stored, Path(path): Path<String>, content: Bytes| {
        respond(store.put(&path, content).await)
    };
    let delete =
        async |State(store): Stored, Path(path): Path<String>| respond(store.delete(&path).await);
    let entries = async |State(store): Stored, Query(listing): Query<Listing>| {
        respond(lines(&*store, listing, |name, size| format!("{size} {name}\n")).await)
    };
    // For the agents of repository format 1, which run on until their pods are replaced.
    let names = async |State(store): Stored, Query(listing): Query<Listing>| {
        respond(lines(&*store, listing, |name, _| format!("{name}\n")).await)
    };
    let folders = async |State(store): Stored, Query(Listing { folder, .. })| {
        respond(store.folders(&folder).await.map(Json))
    };
    Router::new()
        .route("/v1/entries", axum::routing::get(entries))
        .route("/v1/objects", axum::routing::get(names))
        .route("/v1/folders", axum::routing::get(folders))
        .route("/v1/objects/{*path}", axum::routing::get(get).put(put).delete(delete))
        .layer(DefaultBodyLimit::max(limit as usize))
        .with_state(store)
}

async fn lines(
    store: &dyn Store,
    listing: Listing,
    line: fn(&str, u64) -> String,
) -> Result<String> {
    let (Listing { folder, after }, mut entries) = (listing, Vec::new());
    let mut note = |name: &str, size| entries.push((name.to_owned(), size));
    match after.filter(|after| !after.is_empty()) {
        Some(after) => store.list_after(&folder, &after, &mut note).await?,
        None => store.list(&folder, &mut note).await?,
    }
    // In order, as a bucket lists them.
    entries.sort_unstable();
    Ok(entries.iter().map(|(name, size)| line(name, *size)).collect())
}

fn respond(result: Result<impl IntoResponse>) -> Response {
    result
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))
        .into_response()
}

/// The store that is served at `authority`, a host and a port.
pub fn connect(authority: &str, identity: &Identity, patience: Patience) -> Result<Arc<dyn Store>> {
    let http = identity
        .client()?
        .connect_timeout(Duration::from_secs(2))
        .timeout(Duration::from_secs(300))
        .build()?;
    let attempts = if patience == Patience::Brief { 10 } else { 120 };
    Ok(Arc::new(Client { http, base: format!("https://{authority}/v1/").parse()?, attempts }))
}

struct Client {
    http: reqwest::Client,
    base: url::Url,
    attempts: u32,
}

impl Client {
    async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<reqwest::Response> {
        let mut url = self.base.join("objects")?;
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path.split('/'));
        }
        self.request(method, url, body).await
    }

    async fn listing(&self, route: &str, folder: &str, after: &str) -> Result<reqwest::Response> {
        let mut url = self.base.join(route)?;
        url.query_pairs_mut().append_pair("folder", folder).append_pair("after", after);
        self.request(Method::GET, url, Bytes::new()).await
    }

    /// Waits out a restart of the server. Every request can be repeated.
    async fn request(
        &self,
        method: Method,
        url: url::Url,
        body: Bytes,
    ) -> Result<reqwest::Response> {
        let mut attempts_left = self.attempts;
        loop {
            attempts_left -= 1;
            match self.http.request(method.clone(), url.clone()).body(body.clone()).send().await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if response.status() == ABSENT && method == Method::GET => {
                    return Ok(response);
                }
                Ok(response) => bail!(
                    "the repository answered {}: {}",
                    response.status(),
                    response.text().await?
                ),
                Err(error) if attempts_left == 0 || error.is_timeout() && !error.is_connect() => {
                    return Err(error.into());
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    }
}

#[async_trait]
impl Store for Client {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.send(Method::PUT, path, content).await.map(drop)
    }

    async fn get(&self, path: &str, limit: u64) -> Result<Option<Bytes>> {
        let response = self.send(Method::GET, path, Bytes::new()).await?;
        if response.status() == ABSENT {
            return Ok(None);
        }
        super::check_size(response.content_length().unwrap_or(u64::MAX), limit)?;
        Ok(Some(response.bytes().await?))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, Bytes::new()).await.map(drop)
    }

    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()> {
        self.list_after(folder, "", visit).await
    }

    async fn list_after(&self, folder: &str, after: &str, visit: Visitor<'_>) -> Result<()> {
        let (mut response, mut pending) =
            (self.listing("entries", folder, after).await?, Vec::new());
        while let Some(more) = response.chunk().await? {
            pending.extend(more);
            let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            for line in str::from_utf8(&pending[..whole])?.lines() {
                let entry =
                    line.split_once(' ').and_then(|(size, name)| Some((name, size.parse().ok()?)));
                // Somebody else's file may have a line break in its name.
                entry.into_iter().for_each(|(name, size)| visit(name, size));
            }
            pending.drain(..whole);
        }
        Ok(())
    }

    async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.listing("folders", folder, "").await?.json().await?)
    }
}
