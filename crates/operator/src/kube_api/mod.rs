//! The operator's reads and writes. Every write is a value first, and needs the Lease.

mod cache;
mod object;
mod watched;
mod write;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http;
use kube::api::{ApiResource, DynamicObject, GetParams, ListParams, ObjectList};
use kube::core::{DeserializeGuard, DynamicResourceScope, Request};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::leader::Leadership;
pub use cache::Cache;
pub use object::{Live, Typed, erase, parse, resource, resource_of};
pub use watched::Watched;
pub use write::{Event, Write};

pub const MANAGER: &str = "holdfast";
const DEADLINE: Duration = Duration::from_secs(10);

pub struct KubeApi {
    client: Client,
    leadership: Arc<Leadership>,
    pub cache: Cache,
}

impl KubeApi {
    pub fn new(client: Client, leadership: Arc<Leadership>) -> Self {
        KubeApi { client, leadership, cache: Cache::default() }
    }

    /// With an empty name, the objects that are in no namespace.
    pub fn namespace<'a>(&'a self, name: &'a str) -> Namespace<'a> {
        Namespace { api: self, name, may_recall: false }
    }
}

#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    api: &'a KubeApi,
    pub name: &'a str,
    may_recall: bool,
}

impl<'a> Namespace<'a> {
    /// The same, where one object is taken from the cache if that has it. Nothing may be deleted on its word.
    pub fn cached(self) -> Self {
        Namespace { may_recall: true, ..self }
    }

    /// For what is in no namespace.
    pub fn cluster(self) -> Namespace<'a> {
        self.api.namespace("")
    }

    pub fn api<K>(self, resource: &ApiResource) -> Api<K>
    where
        K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    {
        match self.name {
            "" => Api::all_with(self.api.client.clone(), resource),
            name => Api::namespaced_with(self.api.client.clone(), name, resource),
        }
    }

    fn request(self, resource: &ApiResource) -> Request {
        Request::new(DynamicObject::url_path(
            resource,
            Some(self.name).filter(|name| !name.is_empty()),
        ))
    }

    async fn send<T: DeserializeOwned>(self, request: http::Request<Vec<u8>>) -> Result<T> {
        let answer = tokio::time::timeout(DEADLINE, self.api.client.request(request)).await;
        match answer.context("the API server did not answer")? {
            Err(kube::Error::Api(status)) => Err(anyhow!(ApiError {
                code: status.code,
                is_race: status.reason == "Conflict",
                message: status.message
            })),
            other => Ok(other?),
        }
    }

    /// `None` also if the cluster lacks the kind.
    pub async fn get<K: Typed>(self, name: &str) -> Result<Option<K>> {
        self.get_in(&resource::<K>(), name).await
    }

    pub async fn get_in<T: DeserializeOwned>(
        self,
        resource: &ApiResource,
        name: &str,
    ) -> Result<Option<T>> {
        if let Some(known) = self
            .may_recall
            .then(|| self.api.cache.recall(&resource.kind, self.name, name))
            .flatten()
        {
            let decoded = known.map(|json| serde_json::from_slice(&json)).transpose();
            return decoded.with_context(|| format!("cannot decode the {} {name}", resource.kind));
        }
        match self.send(self.request(resource).get(name, &GetParams::default())?).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn list<K: Typed>(self, selection: &ListParams) -> Result<Vec<K>> {
        self.list_in(&resource::<K>(), selection).await
    }

    pub async fn list_in<T: DeserializeOwned + Clone>(
        self,
        resource: &ApiResource,
        selection: &ListParams,
    ) -> Result<Vec<T>> {
        Ok(self.send::<ObjectList<T>>(self.request(resource).list(selection)?).await?.items)
    }

    /// For a kind that users write: leaves out what cannot be decoded.
    pub async fn list_valid<K: Typed>(self, selection: &ListParams) -> Result<Vec<K>> {
        let all: Vec<DeserializeGuard<K>> = self.list_in(&resource::<K>(), selection).await?;
        Ok(all.into_iter().filter_map(|one| one.0.ok()).collect())
    }

    /// The first object of a kind that is `wanted`, in little memory however many there are.
    pub async fn find<K: Typed>(
        self,
        selection: ListParams,
        mut wanted: impl FnMut(&K) -> bool,
    ) -> Result<Option<K>> {
        let mut selection = selection.limit(200);
        loop {
            let page: ObjectList<K> =
                self.send(self.request(&resource::<K>()).list(&selection)?).await?;
            let found = page.items.into_iter().find(&mut wanted);
            selection.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if found.is_some() || selection.continue_token.is_none() {
                return Ok(found);
            }
        }
    }
}

/// The API server's refusal, in its own words.
#[derive(Debug)]
struct ApiError {
    code: u16,
    /// The object has changed since it was read.
    is_race: bool,
    message: String,
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

pub fn has_code(error: &anyhow::Error, code: u16) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|refusal| refusal.code == code)
}

/// Whether a write has lost to another, which is no failure: the next look sees that one.
pub fn is_race(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|refusal| refusal.is_race)
}

/// Whether the same request would be refused again.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    [400, 403, 422].into_iter().any(|code| has_code(error, code))
}
