//! A write as a value, and carrying out a group of them.

use anyhow::{Context, Result, anyhow};
use holdfast_api::condition::Reason;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::{
    ApiResource, DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{ApiError, Live, MANAGER, Namespace, Watched, has_code, is_refusal};

#[derive(Clone, Debug)]
pub struct Write {
    resource: ApiResource,
    /// The name, and of an object that was read, its namespace, UID and version.
    target: ObjectMeta,
    verb: Verb,
    /// A refusal with this code leaves things as they should be.
    tolerated: Option<u16>,
    /// What to say before the API server's words, if it fails.
    purpose: Option<String>,
}

#[derive(Clone, Debug)]
enum Verb {
    Create(Value),
    Apply(Value),
    Merge(Value),
    ReplaceSpec(Value),
    Delete {
        at_once: bool,
    },
    Status {
        status: Value,
        is_quiet: bool,
    },
    /// The second is for a CRD that refuses the first.
    ForeignStatus(Value, Option<Value>),
    /// A failure is only logged: nothing should wait for an Event.
    Event(Value),
}

/// What a condition would show only for a moment.
pub struct Event<'a> {
    pub is_warning: bool,
    pub reason: Reason,
    /// Tells it from the object's other Events, and so makes it one however often it is recorded.
    pub id: &'a str,
    pub message: &'a str,
}

impl Write {
    fn new(object: &(impl Live + ?Sized), verb: Verb) -> Self {
        let ObjectMeta { name, namespace, uid, resource_version, .. } = object.metadata();
        let [name, namespace, uid, resource_version] =
            [name, namespace, uid, resource_version].map(Clone::clone);
        let target = ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() };
        Write { resource: object.api_resource(), target, verb, tolerated: None, purpose: None }
    }

    /// Fails if the name is taken.
    pub fn create(object: &(impl Live + Serialize)) -> Self {
        Write::new(object, Verb::Create(json!(object)))
    }

    pub fn apply(object: &(impl Live + Serialize), live: Option<&ObjectMeta>) -> Self {
        let mut write = Write::new(object, Verb::Apply(json!(object)));
        write.target.resource_version = live.and_then(|live| live.resource_version.clone());
        write
    }

    /// Merges `change` into this very object, and no later one of its name.
    pub fn merge(live: &(impl Live + ?Sized), mut change: Value) -> Self {
        change["metadata"]["uid"] = json!(live.metadata().uid);
        Write::new(live, Verb::Merge(change))
    }

    /// The same, unless it has changed since it was read.
    pub fn amend(live: &impl Live, mut change: Value) -> Self {
        change["metadata"]["resourceVersion"] = json!(live.metadata().resource_version);
        Write::merge(live, change)
    }

    /// Also removes whatever others have added to it.
    pub fn replace_spec(live: &impl Live, spec: Value) -> Self {
        Write::new(live, Verb::ReplaceSpec(spec))
    }

    /// Deletes this very object.
    pub fn delete(live: &(impl Live + ?Sized)) -> Self {
        Write::new(live, Verb::Delete { at_once: false }).tolerating(404)
    }

    /// The same, without waiting for a pod's node.
    pub fn abandon(live: &core::Pod) -> Self {
        Write::new(live, Verb::Delete { at_once: true }).tolerating(404)
    }

    /// Replaces the status, unless the object has changed since it was read. There is none if it is as `before`.
    pub fn status(
        live: &impl Live,
        before: &impl Serialize,
        status: &impl Serialize,
    ) -> Option<Self> {
        let status = Some(json!(status)).filter(|status| *status != json!(before))?;
        Some(Write::new(live, Verb::Status { status, is_quiet: false }).tolerating(404))
    }

    /// For a status that its own controller has no need to see again.
    pub fn quietly(mut self) -> Self {
        if let Verb::Status { is_quiet, .. } = &mut self.verb {
            *is_quiet = true;
        }
        self
    }

    /// For a kind whose CRD is another's, where others have written the status, and which may have no subresource for it.
    pub fn foreign_status(live: &impl Live, status: Value, fallback: Option<Value>) -> Self {
        Write::new(live, Verb::ForeignStatus(status, fallback))
    }

    pub fn event(
        about: &impl Live,
        Event { is_warning, reason, id, message }: Event,
        now: Timestamp,
    ) -> Self {
        let (ApiResource { api_version, kind, .. }, ObjectMeta { name, namespace, uid, .. }) =
            (about.api_resource(), about.metadata().clone());
        let unique = holdfast_api::fingerprint(json!([uid, reason.name(), id]).to_string());
        let event = core::Event {
            metadata: ObjectMeta {
                name: Some(format!("{:.200}{unique}", name.clone().unwrap_or_default() + ".")),
                namespace: namespace.clone().or(Some("default".into())),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(api_version),
                kind: Some(kind),
                name,
                namespace,
                uid,
                ..ObjectReference::default()
            },
            type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.name().into()),
            message: Some(message.into()),
            source: Some(EventSource { component: Some(MANAGER.into()), host: None }),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..core::Event::default()
        };
        Write::new(&event, Verb::Event(json!(event))).tolerating(409)
    }

    pub fn tolerating(self, code: u16) -> Self {
        Write { tolerated: Some(code), ..self }
    }

    pub fn failing_as(self, purpose: String) -> Self {
        Write { purpose: Some(purpose), ..self }
    }

    pub fn deletes(&self) -> bool {
        matches!(self.verb, Verb::Delete { .. })
    }

    fn log(&self) {
        let done = match &self.verb {
            Verb::Create(_) => "created",
            Verb::Apply(_) if self.target.resource_version.is_none() => "created",
            Verb::Delete { at_once: false } => "deleted",
            Verb::Delete { at_once: true } => "deleted, without waiting for its node,",
            _ => return,
        };
        tracing::info!("{done} the {} {}", self.resource.kind, self.name());
    }

    fn name(&self) -> &str {
        self.target.name.as_deref().unwrap_or_default()
    }
}

impl Namespace<'_> {
    /// Stops at the first write that fails. Sets `has_changed` once one has changed anything.
    pub async fn apply_noting(self, group: &[Write], has_changed: &mut bool) -> Result<()> {
        for write in group {
            match (self.perform(write).await, &write.purpose) {
                (Ok(is_new), _) => {
                    *has_changed |= is_new;
                    write.log();
                }
                (Err(error), _) if write.tolerated.is_some_and(|code| has_code(&error, code)) => {}
                (Err(error), _) if matches!(write.verb, Verb::Event(_)) => {
                    tracing::warn!("cannot record an Event: {error:#}")
                }
                (Err(error), Some(purpose)) => return Err(error).context(purpose.clone()),
                (Err(error), None) => return Err(error),
            }
        }
        Ok(())
    }

    pub async fn apply(self, group: &[Write]) -> Result<()> {
        self.apply_noting(group, &mut false).await
    }

    /// Why the API server would not create this, if so.
    pub async fn objection_to(self, object: &(impl Live + Serialize)) -> Result<Option<String>> {
        match self.post(&object.api_resource(), &json!(object), true).await {
            Err(error) if is_refusal(&error) => Ok(Some(format!("{error:#}"))),
            // What it is to replace has its name.
            Err(error) if !has_code(&error, 409) => Err(error),
            _ => Ok(None),
        }
    }

    /// Returns whether it has changed anything.
    async fn perform(self, write: &Write) -> Result<bool> {
        let (Write { resource, target, .. }, cache) = (write, &self.api.cache);
        let home = target.namespace.as_deref().map_or(self, |name| self.api.namespace(name));
        self.api.leadership.ensure_held()?;
        let stored = match &write.verb {
            Verb::Create(object) | Verb::Event(object) => {
                home.post(resource, object, false).await?
            }
            Verb::Apply(object) => home.patch(write, None, Patch::Apply(object)).await?,
            Verb::Merge(change) => home.patch(write, None, Patch::Merge(change)).await?,
            Verb::ReplaceSpec(spec) => {
                home.patch(
                    write,
                    None,
                    steps(json!([{"op": "replace", "path": "/spec", "value": spec}]))?,
                )
                .await?
            }
            Verb::Delete { at_once } => {
                let preconditions =
                    Some(Preconditions { uid: target.uid.clone(), resource_version: None });
                let params = DeleteParams {
                    preconditions,
                    grace_period_seconds: at_once.then_some(0),
                    ..DeleteParams::default()
                };
                return home
                    .send::<Watched<false>>(home.request(resource).delete(write.name(), &params)?)
                    .await
                    .map(|_| true);
            }
            Verb::Status { status, is_quiet } => home.set_status(write, status, *is_quiet).await?,
            Verb::ForeignStatus(status, fallback) => {
                match (home.replace_status(write, status).await, fallback) {
                    (Err(error), Some(plain)) if has_code(&error, 422) => {
                        home.replace_status(write, plain).await?
                    }
                    (stored, _) => stored?,
                }
            }
        };
        cache.written(&resource.kind, &stored);
        Ok(stored.resource_version != target.resource_version)
    }

    async fn post(
        self,
        resource: &ApiResource,
        object: &Value,
        dry_run: bool,
    ) -> Result<ObjectMeta> {
        let params = PostParams { field_manager: Some(MANAGER.into()), dry_run };
        let mut request = self.request(resource).create(&params, serde_json::to_vec(object)?)?;
        // A misspelt field of a podTemplate would otherwise be dropped.
        *request.uri_mut() = format!("{}&fieldValidation=Strict", request.uri()).parse()?;
        Ok(self.send::<Watched<false>>(request).await?.meta().clone())
    }

    async fn patch(
        self,
        write: &Write,
        subresource: Option<&str>,
        patch: Patch<&Value>,
    ) -> Result<ObjectMeta> {
        let (request, force) = (self.request(&write.resource), matches!(patch, Patch::Apply(_)));
        let params =
            PatchParams { field_manager: Some(MANAGER.into()), force, ..PatchParams::default() };
        let request = match subresource {
            Some(subresource) => {
                request.patch_subresource(subresource, write.name(), &params, &patch)?
            }
            None => request.patch(write.name(), &params, &patch)?,
        };
        Ok(self.send::<Watched<false>>(request).await?.meta().clone())
    }

    async fn set_status(self, write: &Write, status: &Value, is_quiet: bool) -> Result<ObjectMeta> {
        let (Write { resource, target, .. }, cache) = (write, &self.api.cache);
        let patch = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"resourceVersion": target.resource_version},
            "status": status,
        });
        if is_quiet {
            cache.expect_status(&resource.kind, target);
        }
        let stored = self.patch(write, Some("status"), Patch::Apply(&patch)).await;
        let is_new =
            stored.as_ref().is_ok_and(|stored| stored.resource_version != target.resource_version);
        if is_quiet && !is_new && cache.retract_status(&resource.kind, target) && stored.is_ok() {
            return Err(anyhow!(ApiError {
                code: 409,
                is_race: true,
                message: "it has changed meanwhile".into()
            }));
        }
        stored
    }

    async fn replace_status(self, write: &Write, status: &Value) -> Result<ObjectMeta> {
        let patch = steps(json!([
            {"op": "test", "path": "/metadata/uid", "value": write.target.uid},
            {"op": "add", "path": "/status", "value": status},
        ]))?;
        match self.patch(write, Some("status"), patch.clone()).await {
            Err(error) if has_code(&error, 404) => self.patch(write, None, patch).await,
            stored => stored,
        }
    }
}

fn steps(list: Value) -> Result<Patch<&'static Value>> {
    Ok(Patch::Json(serde_json::from_value(list)?))
}
