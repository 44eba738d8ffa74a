//! Reading every object that a database has, or would have.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::try_join_all;
use holdfast_api::instance::Board;
use holdfast_api::record::Ordinal;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};

use super::spec::Database;
use crate::cluster::{Namespace, parse, resource};

pub struct Observed {
    /// By kind and name.
    named: BTreeMap<(String, String), DynamicObject>,
    pub pods: BTreeMap<Ordinal, DynamicObject>,
    pub claims: BTreeMap<Ordinal, DynamicObject>,
    pub board: Board,
}

pub async fn observe(namespace: Namespace<'_>, database: &Database) -> Result<Observed> {
    let names = database.names();
    let wanted = [
        (resource::<ConfigMap>(), names.record()),
        (resource::<ConfigMap>(), names.config()),
        (resource::<Secret>(), names.app_secret()),
        (resource::<Secret>(), names.authority_secret()),
        (resource::<Secret>(), names.tls_secret()),
        (resource::<Service>(), names.write_service()),
        (resource::<Service>(), names.read_service()),
        (resource::<ServiceAccount>(), database.name.clone()),
        (resource::<Role>(), database.name.clone()),
        (resource::<RoleBinding>(), database.name.clone()),
        (resource::<PodDisruptionBudget>(), database.name.clone()),
    ];
    let (found, pods, claims) = futures::try_join!(
        try_join_all(wanted.iter().map(|(resource, name)| namespace.get(resource, name))),
        by_ordinal(namespace, database, resource::<Pod>()),
        by_ordinal(namespace, database, resource::<PersistentVolumeClaim>()),
    )?;
    let named = wanted
        .into_iter()
        .zip(found)
        .filter_map(|((resource, name), live)| Some(((resource.kind, name), live?)));
    let mut observed = Observed { named: named.collect(), pods, claims, board: Board::default() };
    if let Some(record) = observed.get::<ConfigMap>(&names.record()).cloned() {
        observed.set_record(record)?;
    }
    Ok(observed)
}

/// The database's own, and any stranger that holds a name which it needs.
async fn by_ordinal(
    namespace: Namespace<'_>,
    database: &Database,
    resource: ApiResource,
) -> Result<BTreeMap<Ordinal, DynamicObject>> {
    let names = database.names();
    let own = namespace.list(&resource, &database.owner.selection()).await?;
    let mut found: BTreeMap<_, _> = own
        .into_iter()
        .filter_map(|object| Some((names.ordinal(&object.name_any())?, object)))
        .collect();
    for ordinal in 1..=database.spec.instances {
        if !found.contains_key(&ordinal) {
            found.extend(
                namespace
                    .get(&resource, &names.instance(ordinal))
                    .await?
                    .map(|object| (ordinal, object)),
            );
        }
    }
    Ok(found)
}

impl Observed {
    pub fn get<K: k8s_openapi::Resource>(&self, name: &str) -> Option<&DynamicObject> {
        self.named.get(&(K::KIND.to_owned(), name.to_owned()))
    }

    /// The live counterpart of a wanted object.
    pub fn counterpart(&self, wanted: &DynamicObject) -> Option<&DynamicObject> {
        self.named.get(&(wanted.types.as_ref()?.kind.clone(), wanted.name_any()))
    }

    pub fn set_record(&mut self, map: DynamicObject) -> Result<()> {
        self.board = Board::read(&parse(&map)?);
        self.named.insert(("ConfigMap".into(), map.name_any()), map);
        Ok(())
    }

    pub fn everything(&self) -> impl Iterator<Item = &DynamicObject> {
        self.named.values().chain(self.pods.values()).chain(self.claims.values())
    }

    /// The wanted instances, and any others that still exist.
    pub fn ordinals(&self, database: &Database) -> BTreeSet<Ordinal> {
        (1..=database.spec.instances)
            .chain(self.claims.keys().copied())
            .chain(self.pods.keys().copied())
            .collect()
    }
}
