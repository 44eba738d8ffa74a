//! Opening a Repository from inside its namespace, checking one, and serving a `volume` one.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use holdfast_api::names::{self, path, port};
use holdfast_api::repository::Location;
use holdfast_engine::files;
use holdfast_net::Identity;
use holdfast_repo::store::{self, Patience, S3, volume};
use holdfast_repo::{Key, Repository};
use tokio::signal::unix::{SignalKind, signal};

use crate::Agent;

pub(crate) struct SecretData {
    name: String,
    entries: BTreeMap<String, Vec<u8>>,
}

impl SecretData {
    pub async fn fetch(agent: &Agent, name: &str) -> Result<Self> {
        Ok(SecretData { name: name.into(), entries: agent.cluster.secret(name).await? })
    }

    fn mounted(name: String, folder: &str) -> Result<Self> {
        let read =
            |key: String| Some((key.clone(), std::fs::read(Path::new(folder).join(key)).ok()?));
        Ok(SecretData {
            name,
            entries: files::list(Path::new(folder))?.into_iter().filter_map(read).collect(),
        })
    }

    pub fn text(&self, key: &str) -> Result<String> {
        let name = &self.name;
        let value = self
            .entries
            .get(key)
            .with_context(|| format!("the Secret {name} has no key {key}: add it"))?;
        String::from_utf8(value.clone())
            .ok()
            .with_context(|| format!("{key} in the Secret {name} is not UTF-8 text"))
    }
}

fn open(
    location: &Location,
    namespace: &str,
    credentials: &SecretData,
    encryption: Option<&SecretData>,
    patience: Patience,
) -> Result<Repository> {
    let store = match &location.spec.s3 {
        Some(s3) => S3 {
            bucket: &s3.bucket,
            prefix: s3.prefix.as_deref(),
            region: s3.region.as_deref(),
            endpoint: s3.endpoint.as_deref(),
            access_key_id: &credentials.text("AWS_ACCESS_KEY_ID")?,
            secret_access_key: &credentials.text("AWS_SECRET_ACCESS_KEY")?,
        }
        .open(patience)?,
        None => {
            let address = format!(
                "{}.{namespace}.svc:{}",
                names::repository_server(&location.name),
                port::PEERS
            );
            volume::connect(&address, &Identity::read(|key| credentials.text(key))?, patience)?
        }
    };
    let key = encryption.map(|secret| Key::parse(&secret.text("identity")?)).transpose()?;
    Ok(Repository::new(store, key))
}

pub(crate) async fn open_with_api(agent: &Agent, location: &Location) -> Result<Repository> {
    let credentials = SecretData::fetch(agent, &location.credentials_secret()).await?;
    let encryption = match location.encryption_secret() {
        Some(name) => Some(SecretData::fetch(agent, &name).await?),
        None => None,
    };
    open(location, &agent.options.namespace, &credentials, encryption.as_ref(), Patience::Long)
}

/// Tries a repository with the Secrets that are mounted in this pod.
pub async fn check(location: &Location, namespace: &str) -> Result<()> {
    let credentials = SecretData::mounted(location.credentials_secret(), path::CREDENTIALS)?;
    let encryption = location
        .encryption_secret()
        .map(|name| SecretData::mounted(name, path::ENCRYPTION))
        .transpose()?;
    open(location, namespace, &credentials, encryption.as_ref(), Patience::Brief)?
        .check(&crate::random_id())
        .await
}

/// Serves this pod's volume as a store, until the pod is told to stop.
pub async fn serve() -> Result<()> {
    let identity = Identity::from_folder(Path::new(path::TLS))?;
    let routes = volume::routes(store::folder(Path::new(path::VOLUME))?);
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = identity.serve(holdfast_net::listen(port::PEERS)?, routes) => result,
        _ = terminate.recv() => Ok(()),
    }
}
