//! Which changes wake which controller. Each kind is watched once, and nothing of it is kept.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use holdfast_api::database::Kind;
use holdfast_api::names::label;
use holdfast_compat::OlderKind;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::ResourceExt;
use kube::api::ApiResource;
use kube::runtime::watcher::{Config, Event, watcher};

use super::meta::Meta;
use super::queue::Lane;
use super::{ANY, Subject};
use crate::kube_api::{Namespace, resource};
use crate::{Context, snapshot_controller};

/// One that grew with every failure would leave the operator deaf after a restart of the API server.
const PAUSE: Duration = Duration::from_millis(700);
const THE_SNAPSHOT_CONTROLLER: &str = "cluster";

pub async fn run(context: &Context) {
    let every = Config::default().page_size(200);
    let ours = every.clone().labels(label::KIND);
    let owned = [
        resource::<Pod>(),
        resource::<PersistentVolumeClaim>(),
        resource::<ConfigMap>(),
        resource::<Service>(),
        resource::<ServiceAccount>(),
        resource::<Role>(),
        resource::<RoleBinding>(),
        resource::<PodDisruptionBudget>(),
        resource::<Deployment>(),
    ];
    let mut watches = Vec::new();
    for scope in context.scopes() {
        let served = |subject: &Subject| subject.is_namespaced() || scope.name.is_empty();
        let main = Subject::served(&context.settings).filter(served).map(Subject::resource);
        // Users' own Secrets carry no label to select them by.
        watches.extend(main.chain([resource::<Secret>()]).map(|kind| (scope, kind, every.clone())));
        watches.extend(owned.clone().map(|kind| (scope, kind, ours.clone())));
    }
    if context.settings.manage_snapshot_controller {
        let (cluster, crds) = (context.cluster.namespace(""), snapshot_controller::crds::names());
        let roles = [resource::<ClusterRole>(), resource::<ClusterRoleBinding>()];
        watches.extend(roles.map(|kind| (cluster, kind, ours.clone())));
        watches.extend(crds.map(|name| {
            let named = every.clone().fields(&format!("metadata.name={name}"));
            (cluster, snapshot_controller::crds::resource(), named)
        }));
    }
    join_all(watches.into_iter().map(|(scope, kind, config)| watch(context, scope, kind, config)))
        .await;
}

async fn watch(context: &Context, scope: Namespace<'_>, kind: ApiResource, config: Config) {
    let (mut events, mut last_error) = (watcher(scope.api::<Meta>(&kind), config).boxed(), None);
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        let (object, lane) = match event {
            Ok(Event::Apply(object) | Event::Delete(object)) => (object, Lane::Urgent),
            Ok(Event::InitApply(object)) => (object, Lane::Routine),
            Ok(Event::Init) => continue,
            // A new list does not name what was deleted since the watch broke.
            Ok(Event::InitDone) => {
                if std::mem::replace(&mut has_listed, true) {
                    context.controllers.wake_all(Subject::all());
                }
                continue;
            }
            Err(error) => {
                let error = Some(error.to_string());
                if error != last_error {
                    tracing::warn!(
                        kind = kind.kind,
                        namespace = scope.name,
                        error,
                        "a watch failed"
                    );
                }
                last_error = error;
                tokio::time::sleep(PAUSE).await;
                continue;
            }
        };
        last_error = None;
        let namespace = object.namespace().unwrap_or_default();
        // These two hold for every namespace.
        if namespace == context.namespace && ["Repository", "PostgresTeam"].contains(&&*kind.kind) {
            let databases = OlderKind::ALL.into_iter().filter(|kind| kind.is_database());
            context.controllers.wake_all(databases.map(Subject::Older));
        }
        for (subject, name) in concerned(context, &kind.kind, &namespace, &object) {
            let within = if subject.is_namespaced() { &namespace } else { "" };
            context.controllers.wake(subject, (within.into(), name), lane);
        }
    }
}

/// The object itself, those that its labels name, and those that have an interest in it.
fn concerned(
    context: &Context,
    kind: &str,
    namespace: &str,
    object: &Meta,
) -> Vec<(Subject, String)> {
    let (name, labelled) = (object.name_any(), |label: &str| object.labels().get(label).cloned());
    let engine = Kind::ALL.into_iter().find(|one| labelled(label::KIND) == Some(one.to_string()));
    let itself = Subject::served(&context.settings).find(|subject| subject.kind() == kind);
    let manifest = object.owner_references().iter().find_map(|owner| {
        let kind = context.settings.older.kinds().find(|kind| kind.name() == owner.kind)?;
        Some((Subject::Older(kind), owner.name.clone()))
    });
    let is_snapshot_crd = kind == "CustomResourceDefinition";
    let named = [
        itself.map(|subject| (subject, name.clone())),
        manifest.filter(|_| object.labels().contains_key(label::MANIFEST)),
        engine.map(Subject::Database).zip(labelled(label::DATABASE)),
        Some(Subject::Repository).zip(labelled(label::REPOSITORY)),
        Some(Subject::Schedule).zip(labelled(label::SCHEDULE)),
        Some(Subject::SnapshotController).zip(labelled(snapshot_controller::NAME_LABEL)),
        is_snapshot_crd.then(|| (Subject::SnapshotController, THE_SNAPSHOT_CONTROLLER.into())),
    ];
    let topics = match itself {
        Some(Subject::Backup) => vec![labelled(label::DATABASE).unwrap_or(ANY.into())],
        _ => vec![name, ANY.into()],
    };
    let interests = context.controllers.interests.lock();
    let interested = topics.iter().flat_map(|topic| interests.in_topic(namespace, kind, topic));
    named.into_iter().flatten().chain(interested).collect()
}
