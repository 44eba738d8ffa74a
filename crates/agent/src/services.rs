//! Routes, as the selectors and annotations of Services.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use holdfast_api::database::Kind;
use holdfast_api::names::{annotation, label};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::environment::{Route, Router, Seen};
use crate::kube_api::{KubeApi, call};

pub struct Services {
    pub api: Arc<KubeApi>,
    pub kind: Kind,
}

#[async_trait]
impl Router for Services {
    async fn watch(&self, service: &str, route: Seen<'_, Option<Route>>) {
        let seen = |service: Option<Service>| route(service.as_ref().and_then(route_of));
        self.api.watch_object(self.api.services.clone(), service.into(), seen).await;
    }

    async fn point(
        &self,
        name: &str,
        route: &Route,
        allows: &(dyn for<'a> Fn(Option<&'a Route>) -> Result<()> + Sync),
    ) -> Result<()> {
        let (services, database) = (&self.api.services, &self.api.database);
        let service = call(services.get(name)).await?;
        ensure!(
            service.labels().get(label::DATABASE) == Some(database),
            "{name} is not this database's"
        );
        let present = route_of(&service);
        allows(present.as_ref())?;

        let held = service.spec.as_ref().and_then(|spec| spec.selector.clone()).unwrap_or_default();
        let wanted = BTreeMap::from([
            (label::KIND.to_owned(), self.kind.to_string()),
            (label::DATABASE.to_owned(), database.clone()),
            (label::INSTANCE.to_owned(), route.pod.clone()),
        ]);
        if present.as_ref() == Some(route) && held == wanted {
            return Ok(());
        }
        let keys = held.keys().chain(wanted.keys());
        let patch = Patch::Merge(json!({
            "metadata": {
                "resourceVersion": service.resource_version(),
                "annotations": {annotation::LINEAGE: route.lineage, annotation::EPOCH: route.epoch.to_string()},
            },
            "spec": {"selector": BTreeMap::from_iter(keys.map(|key| (key, wanted.get(key))))},
        }));
        self.api.patiently(services.patch(name, &PatchParams::default(), &patch)).await.map(drop)
    }
}

fn route_of(service: &Service) -> Option<Route> {
    let annotations = service.annotations();
    let pod =
        service.spec.as_ref()?.selector.as_ref().and_then(|selector| selector.get(label::INSTANCE));
    Some(Route {
        lineage: annotations.get(annotation::LINEAGE)?.clone(),
        epoch: annotations.get(annotation::EPOCH)?.parse().ok()?,
        pod: pod.cloned().unwrap_or_default(),
    })
}
