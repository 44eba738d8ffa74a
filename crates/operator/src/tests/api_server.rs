//! A stand-in for the API server, in memory: objects, versions, selectors, patches and watches.
//! It applies no defaults and no schemas, and collects no garbage.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, Request, Response};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

type Refusal = (u16, &'static str);
type Query = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    /// By plural and name, since the tests use one namespace.
    pub objects: BTreeMap<(String, String), Value>,
    version: u64,
    watches: Vec<(String, Query, UnboundedSender<String>)>,
    /// Such as `DELETE pods/db-1`, but for watches and the Lease.
    pub requests: Vec<String>,
    /// The requests that a policy refuses.
    pub forbidden: Vec<String>,
    /// What befalls the write with this number, counted from 0.
    pub accident: Option<(usize, Accident)>,
    /// The operator is taken to have died, so that nothing more of it arrives.
    pub is_cut_off: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accident {
    Refusal,
    /// The write takes effect, and the operator dies before it hears of that.
    Crash,
}

impl ApiServer {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn client(&self) -> kube::Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let server = server.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect_bytes().await.unwrap())
                    .unwrap_or_default();
                Ok::<_, Infallible>(server.state().answer(Request::from_parts(head, body)))
            }
        });
        kube::Client::new(service, "default")
    }
}

/// The type comes first, as from the real server.
fn event(change: &str, object: &Value) -> String {
    format!("{{\"type\": \"{change}\", \"object\": {object}}}\n")
}

fn is_selected(object: &Value, query: &Query) -> bool {
    let terms = |name: &str| {
        query.get(name).into_iter().flat_map(|all| all.split(',')).filter(|term| !term.is_empty())
    };
    let label = |name: &str| &object["metadata"]["labels"][name];
    let has_labels =
        terms("labelSelector").all(|term| match (term.split_once('='), term.strip_prefix('!')) {
            (Some((name, value)), _) => label(name) == value,
            (None, Some(name)) => label(name).is_null(),
            (None, None) => !label(term).is_null(),
        });
    let mut fields = terms("fieldSelector").filter_map(|term| term.split_once('='));
    has_labels
        && fields.all(|(path, value)| {
            object.pointer(&format!("/{}", path.replace('.', "/"))).is_some_and(|own| own == value)
        })
}

impl State {
    pub fn get(&self, plural: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(plural.into(), name.into()))
    }

    pub fn list(&self, plural: &str) -> Vec<Value> {
        self.objects
            .iter()
            .filter(|((its, _), _)| its == plural)
            .map(|(_, object)| object.clone())
            .collect()
    }

    pub fn writes(&self) -> Vec<String> {
        self.requests.iter().filter(|request| !request.starts_with("GET")).cloned().collect()
    }

    /// Merges `change` into an object, or makes one of it.
    pub fn merge(&mut self, plural: &str, name: &str, change: Value) -> Value {
        let mut object =
            self.get(plural, name).cloned().unwrap_or(json!({"metadata": {"name": name}}));
        json_patch::merge(&mut object, &change);
        self.store(plural, name, object)
    }

    pub fn remove(&mut self, plural: &str, name: &str) -> Option<Value> {
        let mut object = self.objects.remove(&(plural.into(), name.into()))?;
        self.publish(plural, "DELETED", &mut object);
        Some(object)
    }

    fn store(&mut self, plural: &str, name: &str, mut object: Value) -> Value {
        let texts = object
            .as_object_mut()
            .and_then(|fields| fields.remove("stringData"))
            .unwrap_or_default();
        for (key, text) in texts.as_object().into_iter().flatten() {
            object["data"][key] = json!(ByteString(text.as_str().unwrap().into()));
        }
        let before = self.get(plural, name).cloned().unwrap_or_default();
        if before == object {
            return object;
        }
        let generation = before["metadata"]["generation"].as_u64().unwrap_or(0)
            + u64::from(before["spec"] != object["spec"]);
        let metadata = &mut object["metadata"];
        (metadata["generation"], metadata["namespace"]) = (json!(generation), json!("shop"));
        if before.is_null() {
            metadata["uid"] = json!(format!("{:08}-uid", self.version));
            metadata["creationTimestamp"] =
                metadata.get("creationTimestamp").cloned().unwrap_or(json!(Timestamp::now()));
        }
        self.publish(plural, "MODIFIED", &mut object);
        self.objects.insert((plural.into(), name.into()), object.clone());
        object
    }

    fn publish(&mut self, plural: &str, change: &str, object: &mut Value) {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        for (.., watch) in self
            .watches
            .iter()
            .filter(|(its, query, _)| its == plural && is_selected(object, query))
        {
            let _ = watch.unbounded_send(event(change, object));
        }
    }

    fn answer(&mut self, request: Request<Value>) -> Response<Body> {
        let query: Query =
            url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let path = request.uri().path().to_owned();
        let steps = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 });
        let (plural, rest) = match &Vec::from_iter(steps)[..] {
            ["namespaces", _, plural, rest @ ..] | [plural, rest @ ..] => (*plural, rest.join("/")),
            [] => panic!("{path}"),
        };
        if query.contains_key("watch") {
            return self.watch(plural, query);
        }
        let name = request.body()["metadata"]["name"]
            .as_str()
            .filter(|_| rest.is_empty())
            .unwrap_or(&rest)
            .to_owned();
        let what = format!("{} {plural}/{name}", request.method());
        let is_counted = plural != "leases" && !query.contains_key("dryRun");
        let accident = self.accident.take_if(|(number, _)| {
            is_counted
                && request.method() != Method::GET
                && *number == self.requests.iter().filter(|one| !one.starts_with("GET")).count()
        });
        self.requests.extend((is_counted && !self.is_cut_off).then(|| what.clone()));
        let mut outcome = match accident {
            _ if self.is_cut_off => Err((503, "ServiceUnavailable")),
            Some((_, Accident::Refusal)) => Err((403, "Forbidden")),
            _ if self.forbidden.contains(&what) => Err((403, "Forbidden")),
            _ if query.contains_key("dryRun") => Ok(request.body().clone()),
            _ => self.perform(plural, &name, &query, request),
        };
        if let Some((_, Accident::Crash)) = accident {
            (self.is_cut_off, outcome) = (true, Err((503, "ServiceUnavailable")));
        }
        let (code, body) = outcome.map_or_else(
            |(code, reason)| (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": format!("{what}: {reason}")})),
            |object| (200, object),
        );
        Response::builder().status(code).body(body.to_string().into()).unwrap()
    }

    fn watch(&mut self, plural: &str, query: Query) -> Response<Body> {
        let (sender, events) = unbounded();
        let version = |value: &str| value.parse::<u64>().unwrap();
        let is_newer = |object: &Value| {
            version(object["metadata"]["resourceVersion"].as_str().unwrap())
                > version(&query["resourceVersion"])
        };
        for object in self
            .list(plural)
            .into_iter()
            .filter(|object| is_newer(object) && is_selected(object, &query))
        {
            sender.unbounded_send(event("MODIFIED", &object)).unwrap();
        }
        self.watches.push((plural.into(), query, sender));
        Response::new(Body::from_stream(events.map(Ok::<_, Infallible>)))
    }

    fn perform(
        &mut self,
        plural: &str,
        target: &str,
        query: &Query,
        request: Request<Value>,
    ) -> Result<Value, Refusal> {
        let (name, body) = (target.trim_end_matches("/status"), request.body());
        let (live, missing) = (self.get(plural, name).cloned(), (404, "NotFound"));
        let agrees = |asked: &Value, field: &str| {
            asked[field].is_null()
                || live.as_ref().is_none_or(|live| live["metadata"][field] == asked[field])
        };
        if !(agrees(&body["metadata"], "resourceVersion")
            && agrees(&body["metadata"], "uid")
            && agrees(&body["preconditions"], "uid"))
        {
            return Err((409, "Conflict"));
        }
        let style =
            request.headers().get("content-type").map_or("", |style| style.to_str().unwrap());
        let object = match (request.method().as_str(), live) {
            ("GET", _) if name.is_empty() => {
                let items = Vec::from_iter(
                    self.list(plural).into_iter().filter(|object| is_selected(object, query)),
                );
                return Ok(
                    json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": items}),
                );
            }
            ("GET", live) => return live.ok_or(missing),
            ("POST", Some(_)) => return Err((409, "AlreadyExists")),
            ("POST" | "PUT", _) => body.clone(),
            ("DELETE", _) => return self.remove(plural, name).ok_or(missing),
            (_, None) if style.contains("apply") && name == target => body.clone(),
            (_, None) => return Err(missing),
            (_, Some(mut live)) => {
                if name != target {
                    live["status"] = body["status"].clone();
                } else {
                    json_patch::merge(&mut live, body);
                }
                live
            }
        };
        Ok(self.store(plural, name, object))
    }
}
