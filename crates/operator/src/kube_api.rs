//! The operator's reads and writes. Every write goes through here, and needs the Lease.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::core::{DynamicResourceScope, GroupVersionKind, Request};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::leader::Leadership;

pub const MANAGER: &str = "holdfast";
const DEADLINE: Duration = Duration::from_secs(10);

pub fn resource<K: kube::Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// The resource of an object, by the usual plural of its kind.
pub fn resource_of(object: &DynamicObject) -> Result<ApiResource> {
    let types = object.types.as_ref().context("the object has no kind")?;
    Ok(ApiResource::from_gvk(&GroupVersionKind::try_from(types)?))
}

pub fn parse<K: DeserializeOwned>(object: &DynamicObject) -> Result<K> {
    let parsed = serde_json::to_value(object).and_then(serde_json::from_value);
    parsed.with_context(|| format!("cannot decode {}", object.name_any()))
}

pub fn erase(object: &impl Serialize) -> Result<DynamicObject> {
    Ok(serde_json::from_value(serde_json::to_value(object)?)?)
}

pub struct KubeApi {
    client: Client,
    leadership: Arc<Leadership>,
}

impl KubeApi {
    pub fn new(client: Client, leadership: Arc<Leadership>) -> Self {
        KubeApi { client, leadership }
    }

    fn client(&self) -> Client {
        self.client.clone()
    }

    /// With an empty name, the objects that are in no namespace.
    pub fn namespace<'a>(&'a self, name: &'a str) -> Namespace<'a> {
        Namespace { cluster: self, name }
    }
}

#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    cluster: &'a KubeApi,
    pub name: &'a str,
}

impl Namespace<'_> {
    pub fn api<K>(self, resource: &ApiResource) -> Api<K>
    where
        K: kube::Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    {
        match self.name {
            "" => Api::all_with(self.cluster.client(), resource),
            name => Api::namespaced_with(self.cluster.client(), name, resource),
        }
    }

    /// Where the Events of an object that is in no namespace go.
    pub fn or_default(self) -> Self {
        if self.name.is_empty() { Namespace { name: "default", ..self } } else { self }
    }

    fn reader(self, resource: &ApiResource) -> Api<DynamicObject> {
        self.api(resource)
    }

    fn writer(self, resource: &ApiResource) -> Result<Api<DynamicObject>> {
        self.cluster.leadership.ensure_held()?;
        Ok(self.api(resource))
    }

    pub async fn get(self, resource: &ApiResource, name: &str) -> Result<Option<DynamicObject>> {
        call(self.reader(resource).get_opt(name)).await
    }

    pub async fn get_as<K>(self, name: &str) -> Result<Option<K>>
    where
        K: kube::Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.get(&resource::<K>(), name).await?.as_ref().map(parse).transpose()
    }

    pub async fn list(
        self,
        resource: &ApiResource,
        selection: &ListParams,
    ) -> Result<Vec<DynamicObject>> {
        let mut items = call(self.reader(resource).list(selection)).await?.items;
        // The items of a list come without their kind.
        let types = kube::core::TypeMeta {
            api_version: resource.api_version.clone(),
            kind: resource.kind.clone(),
        };
        items.iter_mut().for_each(|item| item.types = Some(types.clone()));
        Ok(items)
    }

    /// Leaves out what cannot be decoded.
    pub async fn list_as<K>(self, selection: &ListParams) -> Result<Vec<K>>
    where
        K: kube::Resource<DynamicType = ()> + DeserializeOwned,
    {
        Ok(self.list(&resource::<K>(), selection).await?.iter().flat_map(parse).collect())
    }

    /// The first object of a kind that is `wanted`, in little memory however many there are.
    pub async fn find(
        self,
        resource: &ApiResource,
        wanted: impl FnMut(&DynamicObject) -> bool,
    ) -> Result<Option<DynamicObject>> {
        self.find_among(resource, ListParams::default(), wanted).await
    }

    pub async fn find_among(
        self,
        resource: &ApiResource,
        selection: ListParams,
        mut wanted: impl FnMut(&DynamicObject) -> bool,
    ) -> Result<Option<DynamicObject>> {
        let mut selection = selection.limit(200);
        loop {
            let page = call(self.reader(resource).list(&selection)).await?;
            let found = page.items.into_iter().find(&mut wanted);
            selection.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if found.is_some() || selection.continue_token.is_none() {
                return Ok(found);
            }
        }
    }

    /// Fails if the name is taken.
    pub async fn create(self, object: &DynamicObject) -> Result<DynamicObject> {
        self.post(object, false).await
    }

    /// Why the API server would not create this, if so.
    pub async fn objection_to(self, object: &DynamicObject) -> Result<Option<String>> {
        let Err(error) = self.post(object, true).await else { return Ok(None) };
        match error.downcast_ref() {
            // What it is to replace has its name.
            Some(ApiError { code: 409, .. }) => Ok(None),
            Some(ApiError { code: 400 | 403 | 422, message }) => Ok(Some(message.clone())),
            _ => Err(error),
        }
    }

    async fn post(self, object: &DynamicObject, dry_run: bool) -> Result<DynamicObject> {
        let post = PostParams { field_manager: Some(MANAGER.into()), dry_run };
        let api = self.writer(&resource_of(object)?)?;
        let mut request =
            Request::new(api.resource_url()).create(&post, serde_json::to_vec(object)?)?;
        // A misspelt field of a podTemplate would otherwise be dropped.
        *request.uri_mut() = format!("{}&fieldValidation=Strict", request.uri()).parse()?;
        call(self.cluster.client.request(request)).await
    }

    pub async fn apply(self, object: &DynamicObject) -> Result<DynamicObject> {
        let patch = Patch::Apply(serde_json::to_value(object)?);
        call(self.writer(&resource_of(object)?)?.patch(
            &object.name_any(),
            &PatchParams::apply(MANAGER).force(),
            &patch,
        ))
        .await
    }

    /// Merges `change` into this very object, and no later one of its name.
    pub async fn merge(self, live: &DynamicObject, mut change: Value) -> Result<DynamicObject> {
        change["metadata"]["uid"] = json!(live.uid());
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        call(self.writer(&resource_of(live)?)?.patch(
            &live.name_any(),
            &params,
            &Patch::Merge(change),
        ))
        .await
    }

    /// Also removes whatever others have added to it.
    pub async fn replace_spec(self, live: &DynamicObject, spec: &Value) -> Result<()> {
        let steps =
            serde_json::from_value(json!([{"op": "replace", "path": "/spec", "value": spec}]))?;
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let (api, name) = (self.writer(&resource_of(live)?)?, live.name_any());
        call(api.patch(&name, &params, &Patch::Json::<()>(steps))).await.map(drop)
    }

    /// Deletes this very object. `at_once` does not wait for a pod's node.
    pub async fn delete(self, live: &DynamicObject, at_once: bool) -> Result<()> {
        let params = DeleteParams {
            preconditions: Some(Preconditions { uid: live.uid(), resource_version: None }),
            grace_period_seconds: at_once.then_some(0),
            ..DeleteParams::default()
        };
        call(self.writer(&resource_of(live)?)?.delete_opt(&live.name_any(), &params))
            .await
            .map(drop)
    }

    /// Replaces the status, unless it is the same already or the object has changed since it was read.
    pub async fn set_status(
        self,
        resource: &ApiResource,
        live: &DynamicObject,
        status: &impl Serialize,
    ) -> Result<()> {
        let status = serde_json::to_value(status)?;
        if live.data["status"] == status {
            return Ok(());
        }
        let patch = Patch::Apply(json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"resourceVersion": live.resource_version()},
            "status": status,
        }));
        let (api, name, params) =
            (self.writer(resource)?, live.name_any(), PatchParams::apply(MANAGER).force());
        match call(api.patch_status(&name, &params, &patch)).await {
            // The change that came between wakes the controller again.
            Err(error) if has_code(&error, 409) || has_code(&error, 404) => Ok(()),
            other => other.map(drop),
        }
    }

    /// The same for a kind whose CRD is another's, where others have written the status, and which may have no subresource for it.
    pub async fn replace_status(
        self,
        resource: &ApiResource,
        live: &DynamicObject,
        status: &Value,
    ) -> Result<()> {
        if live.data["status"] == *status {
            return Ok(());
        }
        let patch = Patch::Json::<()>(serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": live.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]))?);
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let (api, name) = (self.writer(resource)?, live.name_any());
        match call(api.patch_status(&name, &params, &patch)).await {
            Err(error) if has_code(&error, 404) => {
                call(api.patch(&name, &params, &patch)).await.map(drop)
            }
            other => other.map(drop),
        }
    }
}

/// The API server's refusal, in its own words.
#[derive(Debug)]
struct ApiError {
    code: u16,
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

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(DEADLINE, request).await.context("the API server did not answer")? {
        Err(kube::Error::Api(status)) => {
            Err(anyhow!(ApiError { code: status.code, message: status.message }))
        }
        other => Ok(other?),
    }
}
