//! The Deployments of PgBouncer in front of a Postgres, each with its Service and its budget.

mod identity;

use anyhow::Result;
use futures::future::try_join_all;
use holdfast_api::condition::Verdict;
use holdfast_api::database::Kind;
use holdfast_api::database::pooler::{DEFAULT_IMAGE, Pooler};
use holdfast_api::fingerprint;
use holdfast_api::names::{CONTAINER, Names, annotation, label, path};
use holdfast_api::protocol::Config;
use holdfast_plan::database::WAITING_FOR_WINDOW;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};

use super::certificates::Certificates;
use super::spec::Database;
use super::{pod, supporting};
use crate::kube_api::{Namespace, resource};
use crate::objects::{self, apply_failed, from_field};
use crate::{Context, pod_state, server_pod};

/// Where `kubectl rollout restart` leaves its mark.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

struct Wanted<'a> {
    database: &'a Database,
    name: String,
    spec: &'a Pooler,
    is_for_reads: bool,
}

/// Of the pods of the pooler `name`. The database's own label would make them count as instances.
pub fn selector(database: &Database, name: &str) -> Value {
    json!({label::KIND: database.kind.to_string(), label::POOLER: name})
}

/// In the order in which they are removed.
async fn objects_named(namespace: Namespace<'_>, name: &str) -> Result<[Option<DynamicObject>; 7]> {
    let secret = Names(name).tls_secret();
    let named = [
        (resource::<Service>(), name),
        (resource::<Deployment>(), name),
        (resource::<PodDisruptionBudget>(), name),
        (resource::<RoleBinding>(), name),
        (resource::<Role>(), name),
        (resource::<ServiceAccount>(), name),
        (resource::<Secret>(), &secret),
    ];
    let found = try_join_all(named.iter().map(|(resource, name)| namespace.get(resource, name)));
    let mut found = found.await?.into_iter();
    Ok(std::array::from_fn(|_| found.next().flatten()))
}

/// Returns the names of those that may exist from now on, and why one could not be removed.
/// Only those that the `last` config names are searched for, since most databases have none.
pub async fn remove_unwanted(
    namespace: Namespace<'_>,
    database: &Database,
    last: Option<&Config>,
) -> (Vec<String>, Option<anyhow::Error>) {
    let (mut remaining, mut trouble) = (Vec::new(), None);
    for (name, spec) in database.names().poolers().into_iter().zip(&database.poolers) {
        let may_exist =
            last.map_or(database.kind == Kind::Postgres, |last| last.poolers.contains(&name));
        if spec.is_some() {
            remaining.push(name);
        } else if may_exist && let Err(error) = remove(namespace, database, &name).await {
            remaining.push(name);
            trouble = Some(error);
        }
    }
    (remaining, trouble)
}

async fn remove(namespace: Namespace<'_>, database: &Database, name: &str) -> Result<()> {
    for live in objects_named(namespace, name).await?.iter().flatten() {
        if database.owner.conflict(live).is_none() {
            namespace.delete(live, false).await?;
        }
    }
    Ok(())
}

/// Returns what one of them waits for.
pub async fn ensure(
    context: &Context,
    namespace: Namespace<'_>,
    database: &Database,
    certificates: &Certificates,
) -> Option<Verdict> {
    let mut verdict = None;
    let named = database.names().poolers().into_iter().zip(&database.poolers);
    for ((name, spec), is_for_reads) in named.zip([false, true]) {
        let Some(spec) = spec else { continue };
        let outcome = Wanted { database, name, spec, is_for_reads }
            .ensure(context, namespace, certificates)
            .await;
        verdict = verdict.or(outcome.unwrap_or_else(|error| Some(apply_failed(&error))));
    }
    verdict
}

impl Wanted<'_> {
    async fn ensure(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        certificates: &Certificates,
    ) -> Result<Option<Verdict>> {
        let (Wanted { database, name, .. }, selector) = (self, self.selector());
        let live = objects_named(namespace, name).await?;
        if let Some(conflict) = live.iter().flatten().find_map(|live| database.owner.conflict(live))
        {
            return Ok(Some(Verdict::no("NameTaken", conflict)));
        }
        let [live_service, live_deployment, live_budget, binding, role, account, keys] = live;
        objects::ensure(
            namespace,
            keys.as_ref(),
            self.keys(namespace, certificates, keys.as_ref())?,
        )
        .await?;
        for (live, wanted) in [account, role, binding].into_iter().zip(self.rights()) {
            objects::ensure(namespace, live.as_ref(), wanted).await?;
        }
        let service = json!({"ports": supporting::ports(database), "selector": selector});
        let service = supporting::service(database, name, service, &self.spec.service);
        objects::ensure(namespace, live_service.as_ref(), service).await?;
        let budget = json!({"spec": {
            "maxUnavailable": 1,
            "selector": {"matchLabels": selector},
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        }});
        let budget = database.owner.object(&resource::<PodDisruptionBudget>(), name, budget);
        objects::ensure(namespace, live_budget.as_ref(), budget).await?;

        // A new pod ends its clients' connections, so a new operator leaves the template as it is.
        let wanted = self.deployment(context, live_deployment.as_ref());
        let differs = |live: &DynamicObject, key: &str| {
            live.annotations().get(key) != wanted.annotations().get(key)
        };
        let is_due = |live: &DynamicObject| {
            let may_restart = database.closed_until.is_none()
                || !objects::is_rolled_out(live)
                || self.replicas() == 0;
            differs(live, annotation::RESTART) || may_restart && differs(live, annotation::REVISION)
        };
        let deployment = match live_deployment.filter(|live| !is_due(live)) {
            None => namespace.apply(&wanted).await?,
            Some(live) if live.data["spec"]["replicas"] == self.replicas() => live,
            Some(live) => {
                namespace.merge(&live, json!({"spec": {"replicas": self.replicas()}})).await?
            }
        };
        if !objects::is_rolled_out(&deployment) {
            return self.why_incomplete(namespace, &deployment).await.map(Some);
        }
        let opening = database.closed_until.filter(|_| differs(&deployment, annotation::REVISION));
        Ok(opening.map(|opening| {
            let why = format!(
                "a change to {name} waits for the maintenance window that opens at {opening}"
            );
            Verdict::no(WAITING_FOR_WINDOW, why)
        }))
    }

    async fn why_incomplete(
        &self,
        namespace: Namespace<'_>,
        deployment: &DynamicObject,
    ) -> Result<Verdict> {
        let name = &self.name;
        let selection = ListParams::default().labels(&format!("{}={name}", label::POOLER));
        let pods = namespace.list(&resource::<Pod>(), &selection).await?;
        Ok(match pod_state::deployment_problem(deployment, &pods) {
            Some(why) => {
                Verdict::no("PoolerFailing", format!("a pod of {name} does not run: {why}"))
            }
            None => Verdict::yes("StartingPooler", format!("waiting for the pods of {name}")),
        })
    }

    fn selector(&self) -> Value {
        selector(self.database, &self.name)
    }

    fn replicas(&self) -> u8 {
        if self.database.spec.hibernated { 0 } else { self.spec.instances }
    }

    fn deployment(&self, context: &Context, live: Option<&DynamicObject>) -> DynamicObject {
        let Pooler { pooling, image, resources, pod_template, .. } = self.spec;
        let pod = self.pod(context);
        let spec = json!({
            "replicas": self.replicas(),
            "revisionHistoryLimit": 1,
            "selector": {"matchLabels": self.selector()},
            "template": {"metadata": {"labels": pod.labels(), "annotations": pod.annotations()}, "spec": pod.data["spec"]},
        });
        let mut deployment = self.database.owner.object(
            &resource::<Deployment>(),
            &self.name,
            json!({"spec": spec}),
        );
        // Pods that run under another account are replaced too.
        let account = &pod.data["spec"]["serviceAccountName"];
        let revision =
            fingerprint(json!([pooling, image, resources, pod_template, account]).to_string());
        let restart = live.and_then(|live| {
            live.data["spec"]["template"]["metadata"]["annotations"][RESTARTED_AT].as_str()
        });
        deployment.annotations_mut().insert(annotation::REVISION.into(), revision);
        deployment
            .annotations_mut()
            .extend(restart.map(|time| (annotation::RESTART.into(), time.into())));
        deployment
    }

    fn pod(&self, context: &Context) -> DynamicObject {
        let (database, resources) =
            (self.database, json!(self.spec.resources.clone().unwrap_or_default()));
        let mut install = server_pod::agent_installer(&context.image);
        install["resources"] = resources.clone();
        let spec = json!({
            "serviceAccountName": self.name,
            "enableServiceLinks": false,
            "securityContext": objects::pod_security(database.engine.user_id()),
            "affinity": pod::spread(&self.selector()),
            "initContainers": [install],
            "containers": [self.container(resources)],
            "volumes": [
                {"name": "programs", "emptyDir": {}},
                {"name": "run", "emptyDir": {"medium": "Memory"}},
                pod::tls_volume(Names(&self.name)),
            ],
        });
        let mut pod =
            DynamicObject::new(&self.name, &resource::<Pod>()).data(json!({"spec": spec}));
        if let Some(template) = &self.spec.pod_template {
            pod::apply(template, &mut pod);
        }
        context.settings.localise(&mut pod.data["spec"]);
        pod.labels_mut().extend([
            (label::KIND.into(), database.kind.to_string()),
            (label::POOLER.into(), self.name.clone()),
        ]);
        pod.annotations_mut().insert(pod::DEFAULT_CONTAINER.into(), CONTAINER.into());
        pod
    }

    fn container(&self, resources: Value) -> Value {
        let mut arguments = vec![format!("--database={}", self.database.name)];
        arguments.extend(self.is_for_reads.then(|| "--reads".into()));
        let pooling = objects::verbatim(&json!(self.spec.pooling).to_string());
        let mut container = json!({
            "image": self.spec.image.as_deref().unwrap_or(DEFAULT_IMAGE),
            "command": [server_pod::agent_program(), "agent", "pool"],
            "args": arguments,
            "env": [from_field("HOLDFAST_NAMESPACE", "metadata.namespace"), {"name": "HOLDFAST_POOLING", "value": pooling}],
            "resources": resources,
            "volumeMounts": [
                {"name": "programs", "mountPath": path::PROGRAMS, "readOnly": true},
                {"name": "run", "mountPath": path::RUN},
                {"name": "tls", "mountPath": path::TLS},
            ],
        });
        objects::merge(&mut container, &pod::under_agent(self.database));
        container
    }
}
