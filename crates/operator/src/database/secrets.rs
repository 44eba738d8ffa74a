//! A database's certificates and its application's Secret. What exists is never generated again.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use holdfast_api::fingerprint;
use holdfast_engine::Account;
use holdfast_net::Authority;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;

use super::observe::Observed;
use super::spec::Database;
use crate::cluster::{Namespace, resource};
use crate::objects::secret_entries;

const APP: &str = "app";

/// Returns a revision that changes whenever a password may have.
pub async fn ensure(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<String> {
    let names = database.names();
    let tls = match observed.get::<Secret>(&names.tls_secret()) {
        Some(tls) => tls.clone(),
        None => {
            let services = [names.write_service(), names.read_service()];
            let suffixes = ["", ".{}", ".{}.svc", ".{}.svc.cluster.local"]
                .map(|suffix| suffix.replace("{}", namespace.name));
            let hosts = services.iter().flat_map(|service| {
                suffixes.iter().map(move |suffix| format!("{service}{suffix}"))
            });
            let hosts: Vec<_> = hosts.collect();
            let identity = authority(namespace, database, observed).await?.issue(&hosts)?;
            create(namespace, database, &names.tls_secret(), identity.entries()).await?
        }
    };

    let live = observed.get::<Secret>(&names.app_secret());
    // Volumes that another database will switch to must already take its password.
    let inherited = match (live, &database.prepares) {
        (None, Some(_)) => {
            namespace.get(&resource::<Secret>(), &database.claim_names().app_secret()).await?
        }
        _ => None,
    };
    let stored = live.or(inherited.as_ref()).map(secret_entries).transpose()?.unwrap_or_default();
    // A password that was put there from a file ends in a newline, which nobody would type.
    let password = stored
        .get("password")
        .map(|password| password.trim_end_matches(['\r', '\n']))
        .filter(|password| !password.is_empty());
    let password =
        password.map_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), 32), str::to_owned);
    let account = Account { user: APP.into(), password, database: APP.into() };
    let host = format!("{}.{}.svc", names.write_service(), namespace.name);
    let wanted = BTreeMap::from(
        [
            ("type", database.engine.scheme().to_owned()),
            ("uri", database.engine.uri(&host, &account)),
            ("host", host),
            ("port", database.engine.port().to_string()),
            ("username", account.user),
            ("password", account.password),
            ("database", account.database),
            ("ca.crt", entry(&tls, "ca.crt")?),
        ]
        .map(|(key, value)| (key.to_owned(), value)),
    );
    let app = match live {
        None => create(namespace, database, &names.app_secret(), wanted).await?,
        Some(live) if wanted.iter().all(|(key, value)| stored.get(key) == Some(value)) => live.clone(),
        Some(live) => {
            namespace.merge(live, json!({"metadata": {"resourceVersion": live.resource_version()}, "stringData": wanted})).await?
        }
    };
    Ok(fingerprint(json!([app.uid(), app.resource_version()]).to_string()))
}

async fn authority(
    namespace: Namespace<'_>,
    database: &Database,
    observed: &Observed,
) -> Result<Authority> {
    let name = database.names().authority_secret();
    if let Some(secret) = observed.get::<Secret>(&name) {
        return Ok(Authority {
            certificate: entry(secret, "ca.crt")?,
            key: entry(secret, "ca.key")?,
        });
    }
    let authority = Authority::generate()?;
    let entries = [
        ("ca.crt".into(), authority.certificate.clone()),
        ("ca.key".into(), authority.key.clone()),
    ];
    create(namespace, database, &name, entries.into()).await?;
    Ok(authority)
}

fn entry(secret: &DynamicObject, key: &str) -> Result<String> {
    secret_entries(secret)?.remove(key).with_context(|| {
        format!("the Secret {} has lost its key {key}: put it back", secret.name_any())
    })
}

async fn create(
    namespace: Namespace<'_>,
    database: &Database,
    name: &str,
    entries: BTreeMap<String, String>,
) -> Result<DynamicObject> {
    namespace
        .create(&database.owner.kept_object(
            &resource::<Secret>(),
            name,
            json!({"stringData": entries}),
        ))
        .await
}
