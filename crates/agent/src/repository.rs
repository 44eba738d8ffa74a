//! Opening a Repository from inside its namespace.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use holdfast_api::backup::repository::Location;
use holdfast_api::names::{self, path, port};
use holdfast_engine::files;
use holdfast_net::Identity;
use holdfast_repo::store::{self, KeySource, Keys, Patience, volume};
use holdfast_repo::{Key, Repository};

use crate::Agent;
use crate::protocol::Protocol;

pub async fn secret<P: Protocol>(agent: &Agent<P>, name: &str) -> Result<Keys> {
    Ok(Keys { source: KeySource::Secret(name.into()), values: agent.store.secret(name).await? })
}

pub async fn open_with_api<P: Protocol>(
    agent: &Agent<P>,
    location: &Location,
) -> Result<Repository> {
    let mut secrets = BTreeMap::new();
    for name in location.secrets() {
        secrets.insert(name.clone(), secret(agent, &name).await?);
    }
    open(location, &agent.options.namespace, &secrets, Patience::Long)
}

pub fn open_with_mounts(
    location: &Location,
    namespace: &str,
    patience: Patience,
) -> Result<Repository> {
    let mut secrets = BTreeMap::new();
    for name in location.secrets() {
        let folder = Path::new(path::SECRETS).join(&name);
        let read = |key: String| Some((key.clone(), std::fs::read(folder.join(key)).ok()?));
        let values = files::list(&folder)?.into_iter().filter_map(read).collect();
        secrets.insert(name.clone(), Keys { source: KeySource::Secret(name), values });
    }
    open(location, namespace, &secrets, patience)
}

fn open(
    location: &Location,
    namespace: &str,
    secrets: &BTreeMap<String, Keys>,
    patience: Patience,
) -> Result<Repository> {
    let [credentials, authority, encryption] =
        [location.credentials_secret(), location.authority_secret(), location.encryption_secret()]
            .map(|name| secrets.get(&name?));
    let store = match location.spec.cloud() {
        Some(cloud) => {
            let authority = authority.map(|secret| secret.text("ca.crt")).transpose()?;
            let workload = Keys::from_environment(KeySource::Pod);
            store::open(cloud, credentials.unwrap_or(&workload), authority, patience)?
        }
        None => {
            let secret = credentials.context("the repository has no certificate")?;
            let server = names::repository_server(&location.name);
            let identity = Identity::read(|key| secret.text(key).map(str::to_owned))?;
            volume::connect(
                &format!("{server}.{namespace}.svc:{}", port::PEERS),
                &identity,
                patience,
            )?
        }
    };
    let key = encryption.map(|secret| Key::parse(secret.text("identity")?)).transpose()?;
    let repository = Repository::new(store, key);
    Ok(if location.spec.read_only { repository.read_only() } else { repository })
}
