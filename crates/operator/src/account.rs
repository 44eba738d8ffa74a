//! A database's ServiceAccount, as a cloud's workload identity sees it.

use std::collections::BTreeMap;

use anyhow::Result;
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_api::names::label;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::ResourceExt;
use serde_json::json;

use crate::kube_api::Namespace;

/// The annotations that make a cloud's webhook change new pods, and the label that it also needs on them.
const WEBHOOKS: [(&str, Option<(&str, &str)>); 3] = [
    ("eks.amazonaws.com/", None),
    ("azure.workload.identity/", Some(("azure.workload.identity/use", "true"))),
    ("pod-identity.alibabacloud.com/", Some(("pod-identity.alibabacloud.com/injection", "on"))),
];

#[derive(Clone, Default)]
pub struct Account {
    pub name: String,
    annotations: BTreeMap<String, String>,
}

impl Account {
    pub fn named(name: &str) -> Self {
        Account { name: name.into(), ..Account::default() }
    }

    /// Only one that is labelled as this database's, since users choose the name.
    pub async fn find(namespace: Namespace<'_>, kind: Kind, name: &str) -> Result<Option<Self>> {
        let is_its = |live: &ServiceAccount| {
            [(label::KIND, &*kind.to_string()), (label::DATABASE, name)]
                .iter()
                .all(|(key, value)| live.labels().get(*key).is_some_and(|own| own == value))
        };
        let live = namespace.get(name).await?;
        Ok(live.filter(is_its).as_ref().map(Self::of))
    }

    pub fn of(live: &ServiceAccount) -> Self {
        let mut annotations = live.annotations().clone();
        annotations.retain(|name, _| WEBHOOKS.iter().any(|(prefix, _)| name.starts_with(prefix)));
        Account { name: live.name_any(), annotations }
    }

    /// Changes whenever a pod has to be made anew to get its identity.
    pub fn revision(&self) -> Option<String> {
        (!self.annotations.is_empty()).then(|| fingerprint(json!(self.annotations).to_string()))
    }

    pub fn assign(&self, pod: &mut Pod) {
        pod.spec.get_or_insert_default().service_account_name = Some(self.name.clone());
        let used = WEBHOOKS
            .iter()
            .filter(|(prefix, _)| self.annotations.keys().any(|name| name.starts_with(prefix)));
        pod.labels_mut().extend(
            used.filter_map(|(_, label)| *label).map(|(name, value)| (name.into(), value.into())),
        );
    }
}
