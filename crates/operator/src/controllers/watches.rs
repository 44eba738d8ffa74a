//! Which changes wake which controller. The same watches fill the cache.

use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use holdfast_api::database::Kind;
use holdfast_api::names::{Names, label};
use holdfast_compat::OlderKind;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::runtime::watcher::{Config, Event, watcher};

use super::queue::Lane;
use super::{ANY, Subject};
use crate::kube_api::{Namespace, Watched, resource};
use crate::{Context, snapshot_controller};

/// One that grew with every failure would leave the operator deaf after a restart of the API server.
const PAUSE: Duration = Duration::from_millis(700);
const THE_SNAPSHOT_CONTROLLER: &str = "cluster";

pub async fn run(context: &Context) {
    let (every, settings) = (Config::default().page_size(200), &context.install.settings);
    let (ours, others) =
        (every.clone().labels(label::KIND), every.clone().labels(&format!("!{}", label::KIND)));
    let cached = [
        resource::<ConfigMap>(),
        resource::<Secret>(),
        resource::<Service>(),
        resource::<ServiceAccount>(),
        resource::<Role>(),
        resource::<RoleBinding>(),
        resource::<PodDisruptionBudget>(),
        resource::<Deployment>(),
    ];
    let whole = |scope, kind, config: &Config| {
        watch::<true>(context, scope, kind, config.clone()).boxed_local()
    };
    let metadata = |scope, kind, config: &Config| {
        watch::<false>(context, scope, kind, config.clone()).boxed_local()
    };
    let mut watches = Vec::new();
    for scope in context.scopes() {
        let served = |subject: &Subject| subject.is_namespaced() || scope.name.is_empty();
        watches.extend(Subject::served(settings).filter(served).map(|subject| match subject {
            Subject::Database(_) | Subject::Repository | Subject::Backup => {
                whole(scope, subject.resource(), &every)
            }
            _ => metadata(scope, subject.resource(), &every),
        }));
        watches.extend(cached.clone().map(|kind| whole(scope, kind, &ours)));
        watches.extend(
            [resource::<Pod>(), resource::<PersistentVolumeClaim>()]
                .map(|kind| metadata(scope, kind, &ours)),
        );
        // Users' own Secrets carry no label to select them by.
        watches.push(metadata(scope, resource::<Secret>(), &others));
    }
    if settings.manage_snapshot_controller {
        let cluster = context.api.namespace("");
        watches.extend(
            [resource::<ClusterRole>(), resource::<ClusterRoleBinding>()]
                .map(|kind| metadata(cluster, kind, &ours)),
        );
        watches.extend(snapshot_controller::crds::names().map(|name| {
            metadata(
                cluster,
                snapshot_controller::crds::resource(),
                &every.clone().fields(&format!("metadata.name={name}")),
            )
        }));
    }
    join_all(watches).await;
}

/// A record changes too often to be worth keeping, and is always read afresh.
fn is_record(kind: &ApiResource, object: &ObjectMeta) -> bool {
    let database = object.labels.as_ref().and_then(|labels| labels.get(label::DATABASE));
    kind.kind == "ConfigMap" && database.map(|name| Names(name).record()) == object.name
}

async fn watch<const WHOLE: bool>(
    context: &Context,
    scope: Namespace<'_>,
    kind: ApiResource,
    config: Config,
) {
    let (cache, is_of_all) = (WHOLE.then_some(&context.api.cache), config.label_selector.is_none());
    let begin = || watcher(scope.api::<Watched<WHOLE>>(&kind), config.clone()).boxed();
    let (mut events, mut last_error) = (begin(), None);
    let mut has_listed = false;
    while let Some(event) = events.next().await {
        let (object, exists, lane) = match event {
            Ok(Event::Apply(object)) => (object, true, Lane::Urgent),
            Ok(Event::Delete(object)) => (object, false, Lane::Urgent),
            Ok(Event::InitApply(object)) => (object, true, Lane::Routine),
            Ok(Event::Init) => {
                cache.inspect(|cache| cache.begin(&kind.kind, scope.name));
                continue;
            }
            Ok(Event::InitDone) => {
                cache.filter(|_| is_of_all).inspect(|cache| cache.complete(&kind.kind, scope.name));
                // A new list does not name what was deleted since the watch broke.
                if std::mem::replace(&mut has_listed, true) {
                    context.controllers.wake_all(Subject::all());
                }
                continue;
            }
            Err(error) => {
                cache.inspect(|cache| cache.interrupt(&kind.kind, scope.name));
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
                // A watch that merely resumes does not say when it has caught up.
                if WHOLE {
                    events = begin();
                }
                continue;
            }
        };
        last_error = None;
        let (json, object) = (object.json.as_deref(), object.meta());
        let json = json.filter(|_| exists && !is_record(&kind, object));
        let is_own_status = cache.is_some_and(|cache| cache.note(&kind.kind, object, json));
        let namespace = object.namespace.clone().unwrap_or_default();
        // These two hold for every namespace.
        if namespace == context.install.namespace
            && ["Repository", "PostgresTeam"].contains(&&*kind.kind)
        {
            let databases = OlderKind::ALL.into_iter().filter(|kind| kind.is_database());
            context.controllers.wake_all(databases.map(Subject::Older));
        }
        for (subject, name) in concerned(context, &kind.kind, &namespace, object) {
            if is_own_status && subject.kind() == kind.kind {
                continue;
            }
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
    object: &ObjectMeta,
) -> Vec<(Subject, String)> {
    let (name, labelled) = (object.name.clone().unwrap_or_default(), |label: &str| {
        object.labels.as_ref()?.get(label).cloned()
    });
    let engine = Kind::ALL.into_iter().find(|one| labelled(label::KIND) == Some(one.to_string()));
    let itself = Subject::served(&context.install.settings).find(|subject| subject.kind() == kind);
    let manifest = object.owner_references.iter().flatten().find_map(|owner| {
        let kind = context.install.settings.older.kinds().find(|kind| kind.name() == owner.kind)?;
        Some((Subject::Older(kind), owner.name.clone()))
    });
    let is_snapshot_crd = kind == "CustomResourceDefinition";
    let named = [
        itself.map(|subject| (subject, name.clone())),
        manifest.filter(|_| labelled(label::MANIFEST).is_some()),
        engine.map(Subject::Database).zip(labelled(label::DATABASE)),
        Some(Subject::Repository).zip(labelled(label::REPOSITORY)),
        Some(Subject::Schedule).zip(labelled(label::SCHEDULE)),
        Some(Subject::SnapshotController).zip(labelled(snapshot_controller::NAME_LABEL)),
        is_snapshot_crd.then(|| (Subject::SnapshotController, THE_SNAPSHOT_CONTROLLER.into())),
    ];
    let topics = match itself {
        // That of a claim's schedule concerns no other, which at midnight would be each waking all.
        Some(Subject::Backup) => Vec::from_iter(
            labelled(label::DATABASE).or(labelled(label::SCHEDULE).is_none().then(|| ANY.into())),
        ),
        _ => vec![name, ANY.into()],
    };
    let interests = context.controllers.interests.lock();
    let interested = topics.iter().flat_map(|topic| interests.in_topic(namespace, kind, topic));
    named.into_iter().flatten().chain(interested).collect()
}
