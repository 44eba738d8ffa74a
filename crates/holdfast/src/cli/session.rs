//! A command's connection to the cluster, and the look-ups that commands share.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::database::{DatabaseStatus, Kind};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DynamicObject, ListParams, ObjectMeta};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use serde::de::DeserializeOwned;

use super::{Format, Global};

pub struct Session {
    pub client: Client,
    pub namespace: String,
    pub format: Format,
}

pub struct Database {
    pub kind: Kind,
    pub object: DynamicObject,
    pub status: DatabaseStatus,
}

impl Database {
    fn new(kind: Kind, object: DynamicObject) -> Self {
        Database {
            kind,
            status: serde_json::from_value(object.data["status"].clone()).unwrap_or_default(),
            object,
        }
    }

    /// The Repository that its log is archived to.
    pub fn archive(&self) -> Option<&str> {
        self.object.data["spec"]["backup"]["repository"].as_str()
    }

    /// The message of a condition that is not true, or `None` if it is.
    pub fn why_not(&self, name: &str) -> Option<&str> {
        match holdfast_api::condition::find(&self.status.conditions, name) {
            Some(condition) => (condition.status != "True").then_some(&condition.message),
            None => Some("the operator has not looked at it yet"),
        }
    }
}

impl Session {
    pub async fn open(global: &Global) -> Result<Self> {
        let options =
            KubeConfigOptions { context: global.context.clone(), ..KubeConfigOptions::default() };
        let config = async {
            anyhow::Ok(match &global.kubeconfig {
                Some(file) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?
                }
                None if global.context.is_some() => Config::from_kubeconfig(&options).await?,
                None => Config::infer().await?,
            })
        };
        let mut config = config
            .await
            .context("cannot find a cluster: check --kubeconfig, --context or KUBECONFIG")?;
        config.read_timeout = Some(Duration::from_secs(30));
        let namespace = global.namespace.clone().unwrap_or(config.default_namespace.clone());
        check_name(&namespace)?;
        Ok(Session { client: config.try_into()?, namespace, format: global.output })
    }

    pub fn api<K: kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub fn api_of(&self, kind: Kind) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &kind.resource())
    }

    pub async fn databases(&self) -> Result<Vec<Database>> {
        let mut databases = Vec::new();
        for kind in Kind::ALL {
            let objects = list(&self.api_of(kind), &ListParams::default()).await?;
            databases.extend(objects.into_iter().map(|object| Database::new(kind, object)));
        }
        Ok(databases)
    }

    pub async fn find_database(&self, name: &str) -> Result<Option<Database>> {
        check_name(name)?;
        for kind in Kind::ALL {
            if let Some(object) = self.api_of(kind).get_opt(name).await? {
                return Ok(Some(Database::new(kind, object)));
            }
        }
        Ok(None)
    }

    pub async fn database(&self, name: &str) -> Result<Database> {
        match self.find_database(name).await? {
            Some(database) => Ok(database),
            None => {
                let others: Vec<_> = self
                    .databases()
                    .await?
                    .iter()
                    .map(|database| database.object.name_any())
                    .collect();
                let others = if others.is_empty() { "none".into() } else { others.join(", ") };
                bail!(
                    "there is no database {name} in the namespace {} (it has: {others})",
                    self.namespace
                )
            }
        }
    }
}

/// Lists one of Holdfast's kinds.
pub async fn list<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    selection: &ListParams,
) -> Result<Vec<K>> {
    match api.list(selection).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            bail!("Holdfast is not installed in this cluster: run `holdfast install`")
        }
        other => Ok(other?.items),
    }
}

pub fn named_or_dated(name: Option<String>, database: &str) -> ObjectMeta {
    let stem = format!("{database}-{}-", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
    ObjectMeta { generate_name: name.is_none().then_some(stem), name, ..ObjectMeta::default() }
}

/// Names go into URLs and selectors.
pub fn check_name(name: &str) -> Result<()> {
    let allowed = |letter: char| {
        letter.is_ascii_lowercase() || letter.is_ascii_digit() || "-.".contains(letter)
    };
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.chars().all(allowed),
        "{name:?} is not a Kubernetes name: use lower-case letters, digits and dashes"
    );
    Ok(())
}
