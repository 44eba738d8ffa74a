//! A Deployment of PgBouncer, and what goes with it.

use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::database::alias::Destination;
use holdfast_api::database::pooler::{self, DEFAULT_IMAGE};
use holdfast_api::fingerprint;
use holdfast_api::names::{CONTAINER, Names, annotation, label};
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{Container, PodSpec, Service, ServiceSpec};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::pod::{DEFAULT_CONTAINER, attach_keys, under_agent};
use super::services;
use crate::Install;
use crate::database::spec::Database;
use crate::kube_api::erase;
use crate::objects::{self, Labels};
use crate::render::pod::{self, HOST, ZONE};
use crate::render::rights::{self, only, rule};
use crate::render::{self, server_pod, template};

pub struct Pooler<'a> {
    pub database: &'a Database,
    pub name: &'a str,
    pub spec: &'a pooler::Pooler,
    pub is_for_reads: bool,
}

/// The labels of the pods of the pooler `name`. The database's own would make them count as instances.
pub fn pods(database: &Database, name: &str) -> Labels {
    objects::labels([(label::KIND, &*database.kind.to_string()), (label::POOLER, name)])
}

impl Pooler<'_> {
    /// It reads where the instances are, and its own two Secrets.
    pub fn rights(&self) -> (Role, RoleBinding) {
        let names = self.database.names();
        let rules = [
            only(
                &[names.config(), names.record()],
                rule("", &["configmaps"], &["get", "list", "watch"]),
            ),
            only(
                &[Names(self.name).tls_secret(), names.login_secret(POOLER)],
                rule("", &["secrets"], &["get"]),
            ),
        ];
        rights::grant(
            self.database.owner.metadata(self.name),
            rights::account(self.name, None),
            rules.into_iter().flatten().collect(),
        )
    }

    /// Its certificate names no instance and no role that signs in by one, so it gets the instances'
    /// offers and serves clients, and nothing else.
    pub fn hosts(&self) -> Vec<String> {
        let to = if self.is_for_reads { Destination::ReadPooler } else { Destination::Pooler };
        let aliases = self.database.spec.common.aliases.iter().filter(|alias| alias.to == to);
        let mut hosts = services::names_in_dns(
            self.database,
            aliases.map(|alias| alias.name.clone()).chain([self.name.into()]),
        );
        hosts.retain(|host| host != holdfast_net::INTERNAL_NAME);
        hosts
    }

    pub fn service(&self) -> Service {
        let spec = ServiceSpec {
            ports: Some(vec![services::client_port(self.database)]),
            ..services::selecting(pods(self.database, self.name))
        };
        services::service(self.database, self.name, spec, self.spec.service.as_ref())
    }

    pub fn budget(&self) -> PodDisruptionBudget {
        render::budget(self.database.owner.metadata(self.name), &pods(self.database, self.name))
    }

    pub fn replicas(&self) -> i32 {
        if self.database.spec.common.hibernated { 0 } else { self.spec.instances.into() }
    }

    /// Covers only what the user asked for, and the account that its pods run under.
    pub fn revision(&self) -> String {
        let pooler::Pooler { pooling, image, resources, pod_template, .. } = self.spec;
        fingerprint(json!([pooling, image, resources, pod_template, self.name]).to_string())
    }

    /// `restart` names the last request for new pods.
    pub fn deployment(&self, install: &Install, restart: Option<&String>) -> DynamicObject {
        let mut spec = render::deployment_spec(
            self.replicas(),
            &pods(self.database, self.name),
            self.pod(install),
        );
        spec.template.metadata.get_or_insert_default().annotations =
            Some(objects::labels([(DEFAULT_CONTAINER, CONTAINER)]));
        let spec = Some(DeploymentSpec { revision_history_limit: Some(1), ..spec });
        let mut deployment = erase(&Deployment {
            metadata: self.database.owner.metadata(self.name),
            spec,
            status: None,
        });
        deployment.annotations_mut().insert(annotation::REVISION.into(), self.revision());
        deployment
            .annotations_mut()
            .extend(restart.map(|time| (annotation::RESTART.into(), time.clone())));
        if let Some(given) = &self.spec.pod_template {
            template::apply(given, &install.settings, &mut deployment.data["spec"]["template"]);
        }
        deployment
    }

    fn pod(&self, install: &Install) -> PodSpec {
        let (database, resources) = (self.database, Some(pod::resources(&self.spec.resources)));
        let arguments = [format!("--database={}", database.name)]
            .into_iter()
            .chain(self.is_for_reads.then(|| "--reads".into()));
        let pooling = pod::verbatim(&json!(self.spec.pooling).to_string());
        let container = Container {
            env: Some(vec![
                pod::from_field("HOLDFAST_NAMESPACE", "metadata.namespace"),
                pod::variable("HOLDFAST_POOLING", &pooling),
            ]),
            resources: resources.clone(),
            ..under_agent(
                database,
                self.spec.image.as_deref().unwrap_or(DEFAULT_IMAGE),
                "pool",
                arguments.collect(),
            )
        };
        let mut spec = PodSpec {
            service_account_name: Some(self.name.into()),
            affinity: Some(pod::apart(&pods(database, self.name), &[ZONE, HOST])),
            init_containers: Some(vec![Container {
                resources,
                ..server_pod::agent_installer(&install.image)
            }]),
            ..pod::restricted(database.engine.user_id(), container)
        };
        server_pod::attach_agent_volumes(&mut spec);
        attach_keys(&mut spec, Names(self.name));
        install.settings.localise(&mut spec);
        spec
    }
}
