//! Opening a Repository from inside its namespace, looking into one, and serving a `volume` one.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::instance::Build;
use holdfast_api::names::{self, path, port};
use holdfast_api::repository::Location;
use holdfast_api::restore::{Finding, Found, Goal, Query};
use holdfast_engine::files;
use holdfast_net::Identity;
use holdfast_plan::recovery::{self, Refusal};
use holdfast_repo::store::{self, Patience, S3, volume};
use holdfast_repo::{Key, Recovery, Repository};
use jiff::{SignedDuration, Timestamp};
use tokio::signal::unix::{SignalKind, signal};

use crate::Agent;

/// An archive that was written to this recently may be about to reach a time that has just passed.
const CATCH_UP: SignedDuration = SignedDuration::from_secs(15);
/// A termination message holds 4 KiB.
const LONGEST_REFUSAL: usize = 1800;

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
    let repository = Repository::new(store, key);
    Ok(if location.spec.read_only { repository.read_only() } else { repository })
}

pub(crate) async fn open_with_api(agent: &Agent, location: &Location) -> Result<Repository> {
    let credentials = SecretData::fetch(agent, &location.credentials_secret()).await?;
    let encryption = match location.encryption_secret() {
        Some(name) => Some(SecretData::fetch(agent, &name).await?),
        None => None,
    };
    open(location, &agent.options.namespace, &credentials, encryption.as_ref(), Patience::Long)
}

fn open_with_mounts(location: &Location, namespace: &str) -> Result<Repository> {
    let credentials = SecretData::mounted(location.credentials_secret(), path::CREDENTIALS)?;
    let encryption = location
        .encryption_secret()
        .map(|name| SecretData::mounted(name, path::ENCRYPTION))
        .transpose()?;
    open(location, namespace, &credentials, encryption.as_ref(), Patience::Brief)
}

/// Tries a repository with the Secrets that are mounted in this pod.
pub async fn check(location: &Location, namespace: &str) -> Result<()> {
    let repository = open_with_mounts(location, namespace)?;
    if !location.spec.read_only {
        repository.check_writing(&crate::random_id()).await?;
    }
    repository.check_reading().await
}

/// Plans a restore in the same way, and leaves the finding as this pod's termination message.
pub async fn survey(location: &Location, namespace: &str, query: Query) -> Result<()> {
    let repository = open_with_mounts(location, namespace)?.read_only();
    let engine = holdfast_engine::engine(query.database.kind);
    let finding = loop {
        let now = Timestamp::now();
        break match repository.plan(&query, |offset| engine.format_offset(offset)).await? {
            Ok(recovery) => Finding::Found(Box::new(found(query, recovery))),
            Err(Refusal::Missing) => Finding::Missing,
            Err(Refusal::Later { until, .. })
                if now.duration_since(until) < CATCH_UP
                    && matches!(query.goal, Goal::Time(time) if time <= now) =>
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            Err(Refusal::Later { why, .. } | Refusal::Other(why)) => {
                Finding::Refused(why[..why.floor_char_boundary(LONGEST_REFUSAL)].into())
            }
        };
    };
    std::fs::write(path::ANSWER, serde_json::to_vec(&finding)?).context("cannot leave the answer")
}

fn found(query: Query, recovery: Recovery) -> Found {
    let (log_bytes, Recovery { manifest, plan, .. }) = (recovery.log_bytes(), recovery);
    let backup = manifest.description;
    Found {
        query: Query { lineage: Some(plan.lineage), backup_id: Some(plan.base.id), ..query },
        version: backup.version,
        image: Build { requested: backup.requested_image, resolved: backup.image },
        volume_bytes: recovery::volume_bytes(manifest.data_bytes, log_bytes, backup.volume_bytes),
    }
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
