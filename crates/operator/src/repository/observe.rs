//! Reading a Repository's server, its Secrets and the pod that checks it.

use anyhow::Result;
use holdfast_api::Repository;
use holdfast_api::backup::repository::{Location, RepositoryStatus};
use holdfast_api::names::{self, label};
use holdfast_api::protocol::Disk;
use holdfast_plan::kubernetes::is_rolled_out;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Secret, Service};

use super::room;
use crate::kube_api::{Live, Namespace};
use crate::objects::{Owner, any};
use crate::task_pod::{self, Mounted};

pub struct Observed {
    pub now: Timestamp,
    pub repository: Repository,
    pub previous: RepositoryStatus,
    pub location: Location,
    pub owner: Owner,
    pub namespace: String,
    pub server: Server,
    /// Once the server runs.
    pub disk: Option<Result<Disk>>,
    pub secrets: Mounted,
    pub check: Option<Pod>,
}

/// The objects that serve a `volume` repository. They all have this name.
pub struct Server {
    pub name: String,
    pub claim: Option<PersistentVolumeClaim>,
    pub secret: Option<Secret>,
    pub service: Option<Service>,
    pub deployment: Option<Deployment>,
    /// Unless it is rolled out.
    pub pods: Vec<Pod>,
}

impl Server {
    pub fn objects(&self) -> impl Iterator<Item = &dyn Live> {
        [any(&self.claim), any(&self.secret), any(&self.service), any(&self.deployment)]
            .into_iter()
            .flatten()
    }

    pub fn host(&self, namespace: &str) -> String {
        format!("{}.{namespace}.svc", self.name)
    }

    pub fn check_pod(&self) -> String {
        format!("{}-check", self.name)
    }
}

pub async fn observe(
    namespace: Namespace<'_>,
    repository: Repository,
    location: Location,
    now: Timestamp,
) -> Result<Observed> {
    let (owner, previous) =
        (Owner::new(&repository, label::REPOSITORY), repository.status.clone().unwrap_or_default());
    let name = names::repository_server(&location.name);
    let (service, deployment) = futures::try_join!(namespace.get(&name), namespace.get(&name))?;
    let (mut server, mut disk) =
        (Server { name, claim: None, secret: None, service, deployment, pods: Vec::new() }, None);
    if location.spec.volume.is_some() {
        (server.claim, server.secret) =
            futures::try_join!(namespace.get(&server.name), namespace.get(&server.name))?;
        match &server {
            _ if owner.name_taken(server.objects()).is_some() => {}
            Server {
                secret: Some(secret), service: Some(service), deployment: Some(pods), ..
            } if is_rolled_out(pods) => {
                disk = Some(
                    room::measure(
                        &server.host(namespace.name),
                        service,
                        secret,
                        room::last(&previous),
                    )
                    .await,
                );
            }
            _ => server.pods = namespace.list(&owner.selection()).await?,
        }
    }
    let (secrets, check) = (
        task_pod::find_secrets(namespace, location.secrets()).await?,
        namespace.get(&server.check_pod()).await?,
    );
    Ok(Observed {
        now,
        repository,
        previous,
        location,
        owner,
        namespace: namespace.name.into(),
        server,
        disk,
        secrets,
        check,
    })
}
