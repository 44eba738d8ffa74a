//! The Secrets that a database's clients get.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use holdfast_api::condition::Verdict;
use holdfast_api::database::access::{APP, Roster};
use holdfast_api::database::etcd::{Tls, TlsMode};
use holdfast_api::fingerprint;
use holdfast_net::Identity;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::certificates::{Certificates, REFUSED};
use super::logins;
use super::observe::Observed;
use super::spec::Database;
use crate::kube_api::{Namespace, resource};
use crate::objects::secret_entries;

const TLS_KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

pub type Entries = BTreeMap<String, String>;

/// What the Secrets give the agents.
#[derive(Default)]
pub struct Accounts {
    pub roster: Roster,
    /// Changes whenever the roster or a password may have.
    pub revision: String,
    /// Why a Secret of the user's cannot be used.
    pub trouble: Option<Verdict>,
    /// When the next password is to be rotated.
    pub deadline: Option<Timestamp>,
}

pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
    certificates: &Certificates,
) -> Result<Accounts> {
    let names = database.names();
    if let Some(engine) = holdfast_engine::relational(database.kind) {
        let authorities = certificates.keys.served().authority;
        return logins::ensure(namespace, database, observed, engine, &authorities).await;
    }
    let (name, settings) =
        (names.app_secret(), database.etcd.as_ref().map(|etcd| etcd.tls.clone()));
    let live = observed.get::<Secret>(&name);
    let stored = live.map(secret_entries).transpose()?.unwrap_or_default();
    let wanted =
        endpoints(namespace, database, settings.unwrap_or_default(), &stored, certificates).await;
    let (wanted, trouble) = match wanted {
        // Members that run keep their certificates, and must still be looked after.
        Err(error) if live.is_some() => (stored, Some(Verdict::no(REFUSED, format!("{error:#}")))),
        wanted => (wanted?, None),
    };
    let revision = write(namespace, database, &name, live, wanted, &TLS_KEYS, None).await?;
    Ok(Accounts { revision, trouble, ..Accounts::default() })
}

/// Gives a Secret the `wanted` entries, and of the `optional` keys no other. Returns its revision.
/// `annotations` go with a change.
pub(super) async fn write(
    namespace: Namespace<'_>,
    database: &Database,
    name: &str,
    live: Option<&DynamicObject>,
    wanted: Entries,
    optional: &[&str],
    annotations: Option<Value>,
) -> Result<String> {
    let stored = live.map(secret_entries).transpose()?.unwrap_or_default();
    let outdated =
        optional.iter().filter(|key| stored.contains_key(**key) && !wanted.contains_key(**key));
    let outdated: BTreeMap<_, _> = outdated.map(|key| (key, ())).collect();
    let secret = match live {
        None => {
            let body = json!({"stringData": wanted});
            namespace.create(&database.owner.kept_object(&resource::<Secret>(), name, body)).await?
        }
        Some(live)
            if outdated.is_empty()
                && wanted.iter().all(|(key, value)| stored.get(key) == Some(value)) =>
        {
            live.clone()
        }
        Some(live) => {
            let metadata = json!({"resourceVersion": live.resource_version(), "annotations": annotations.unwrap_or(json!({}))});
            namespace
                .merge(live, json!({"metadata": metadata, "data": outdated, "stringData": wanted}))
                .await?
        }
    };
    Ok(fingerprint(json!([secret.uid(), secret.resource_version()]).to_string()))
}

/// What a client of etcd needs.
async fn endpoints(
    namespace: Namespace<'_>,
    database: &Database,
    tls: Tls,
    stored: &Entries,
    certificates: &Certificates,
) -> Result<Entries> {
    let mut entries = match (tls.mode, tls.server_secret) {
        (TlsMode::None, _) => Entries::new(),
        (_, Some(server)) => {
            let authority = provided(namespace, &server, None).await?.authority;
            match tls.client_secret {
                Some(client) => provided(namespace, &client, Some(authority)).await?.entries(),
                None => [("ca.crt".into(), authority)].into(),
            }
        }
        _ => certificates.in_step(stored, |authority| authority.issue_to(APP))?.entries(),
    };
    let scheme = if tls.mode == TlsMode::None { "http" } else { "https" };
    let (service, port) = (database.names().client_service(), database.engine.port());
    entries
        .insert("endpoints".into(), format!("{scheme}://{service}.{}.svc:{port}", namespace.name));
    Ok(entries)
}

async fn provided(
    namespace: Namespace<'_>,
    name: &str,
    authority: Option<String>,
) -> Result<Identity> {
    identity_in(name, namespace.get(&resource::<Secret>(), name).await?.as_ref(), authority)
}

/// One of the user's own certificates, checked before any pod is given it.
pub fn identity_in(
    name: &str,
    secret: Option<&DynamicObject>,
    authority: Option<String>,
) -> Result<Identity> {
    let secret =
        secret.with_context(|| format!("spec.tls: the Secret {name} does not exist: create it"))?;
    let mut entries = secret_entries(secret)?;
    entries.extend(authority.map(|pem| ("ca.crt".into(), pem)));
    let identity = Identity::read(|key| {
        entries.get(key).cloned().with_context(|| format!("it has no key {key}"))
    });
    let checked = identity.and_then(|identity| identity.client_tls().map(|_| identity));
    checked.with_context(|| format!("spec.tls: mend the Secret {name}"))
}
