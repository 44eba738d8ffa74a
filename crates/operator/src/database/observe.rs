//! Reading every object that a database has, or would have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use holdfast_api::names::{Names, annotation, key, label};
use holdfast_api::protocol::record::{Epoch, Ordinal};
use holdfast_api::protocol::volumes::VolumeSet;
use holdfast_api::protocol::{self, Config, RecordMap};
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde_json::json;

use super::spec::Database;
use super::storage;
use crate::kube_api::{Namespace, parse, resource};
use crate::objects::{self, Owner};

type Instances = BTreeMap<Ordinal, DynamicObject>;

pub struct Observed {
    /// By kind and name.
    named: BTreeMap<(String, String), DynamicObject>,
    pub volumes: VolumeSet,
    pub pods: Instances,
    pub claims: Instances,
    /// The pods and the claims of the other sets of volumes.
    pub outgoing: Instances,
    pub kept: Instances,
    pub record_map: RecordMap,
}

pub async fn observe(namespace: Namespace<'_>, database: &Database) -> Result<Observed> {
    let names = database.names();
    let [source_survey, archive_survey] = names.bootstrap_pods();
    let mut wanted = vec![
        (resource::<ConfigMap>(), names.record()),
        (resource::<ConfigMap>(), names.config()),
        (resource::<Secret>(), names.app_secret()),
        (resource::<Secret>(), names.authority_secret()),
        (resource::<Secret>(), names.tls_secret()),
        (resource::<Pod>(), source_survey),
        (resource::<Pod>(), archive_survey),
        (resource::<ServiceAccount>(), database.name.clone()),
        (resource::<Role>(), database.name.clone()),
        (resource::<RoleBinding>(), database.name.clone()),
        (resource::<PodDisruptionBudget>(), database.name.clone()),
    ];
    wanted.extend(database.service_names().into_iter().map(|name| (resource::<Service>(), name)));
    let logins = database.access.holders.iter().skip(1).map(|user| names.login_secret(&user.name));
    wanted.extend(logins.map(|name| (resource::<Secret>(), name)));
    let (found, pods, claims) = futures::try_join!(
        try_join_all(wanted.iter().map(|(resource, name)| namespace.get(resource, name))),
        by_ordinal(namespace, &database.owner, names, resource::<Pod>()),
        by_ordinal(
            namespace,
            &database.owner,
            database.claim_names(),
            resource::<PersistentVolumeClaim>()
        ),
    )?;
    let named = wanted
        .into_iter()
        .zip(found)
        .filter_map(|((resource, name), live)| Some(((resource.kind, name), live?)));
    let named: BTreeMap<_, _> = named.collect();
    let record = named.get(&(ConfigMap::KIND.into(), names.record())).map(parse).transpose()?;
    let record_map = record
        .as_ref()
        .map(RecordMap::read)
        .unwrap_or_default()
        .without_expired_request(jiff::Timestamp::now());

    let volumes = record_map.volumes.unwrap_or_else(|| infer_volumes(database, &claims));
    let in_use = |(ordinal, _): &(Ordinal, DynamicObject)| volumes.contains(*ordinal);
    let (pods, outgoing) = pods.into_iter().partition(in_use);
    let (claims, kept) = claims.into_iter().partition(in_use);
    let mut observed = Observed { named, pods, claims, outgoing, kept, volumes, record_map };

    // A stranger may hold a name that is needed.
    for ordinal in observed.wanted(database) {
        for (found, resource, names) in [
            (&mut observed.pods, resource::<Pod>(), names),
            (&mut observed.claims, resource::<PersistentVolumeClaim>(), database.claim_names()),
        ] {
            if !found.contains_key(&ordinal) {
                let stranger = namespace.get(&resource, &names.instance(ordinal)).await?;
                found.extend(stranger.map(|object| (ordinal, object)));
            }
        }
    }
    Ok(observed)
}

/// The set in use, with no ConfigMap to say so. One that was set aside never comes back by itself.
fn infer_volumes(database: &Database, claims: &Instances) -> VolumeSet {
    let in_use = claims.iter().find(|(_, claim)| !claim.labels().contains_key(label::KEPT));
    let known =
        database.prepares.as_ref().map(|(_, first)| first).or(in_use.map(|(ordinal, _)| ordinal));
    let vacant = || VolumeSet::vacant(1, &claims.keys().copied().collect::<Vec<_>>());
    known.copied().map(VolumeSet::containing).or_else(vacant).unwrap_or(VolumeSet::containing(1))
}

pub async fn by_ordinal(
    namespace: Namespace<'_>,
    owner: &Owner,
    names: Names<'_>,
    resource: ApiResource,
) -> Result<Instances> {
    let own = namespace.list(&resource, &owner.selection()).await?;
    Ok(own
        .into_iter()
        .filter_map(|object| Some((names.ordinal(&object.name_any())?, object)))
        .collect())
}

impl Observed {
    pub fn get<K: Resource>(&self, name: &str) -> Option<&DynamicObject> {
        self.named.get(&(K::KIND.to_owned(), name.to_owned()))
    }

    /// The epoch in which the write Service was last routed, if that was in the record's lineage.
    pub fn routed_epoch(&self, database: &Database) -> Option<Epoch> {
        let notes = self.get::<Service>(&database.names().write_service())?.annotations();
        let is_own = *notes.get(annotation::LINEAGE)? == self.record_map.record.as_ref()?.lineage;
        notes.get(annotation::EPOCH)?.parse().ok().filter(|_| is_own)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &DynamicObject> {
        self.named.iter().filter(|((kind, _), _)| kind == Secret::KIND).map(|(_, secret)| secret)
    }

    /// The live counterpart of a wanted object.
    pub fn counterpart(&self, wanted: &DynamicObject) -> Option<&DynamicObject> {
        self.named.get(&(wanted.types.as_ref()?.kind.clone(), wanted.name_any()))
    }

    pub fn set_record(&mut self, map: DynamicObject) -> Result<()> {
        let record_map = RecordMap::read(&parse(&map)?);
        let volumes = record_map.volumes.unwrap_or(self.volumes);
        ensure!(volumes.first == self.volumes.first, "a Restore has just switched the volumes");
        (self.record_map, self.volumes) = (record_map, volumes);
        self.named.insert(("ConfigMap".into(), map.name_any()), map);
        Ok(())
    }

    pub fn has_data(&self) -> bool {
        let RecordMap { record, reports, is_bootstrapped, .. } = &self.record_map;
        *is_bootstrapped || record.is_some() || reports.values().any(|report| report.has_data)
    }

    /// Whether a volume that was made from a snapshot has yet to be restored.
    pub fn awaits_shared_bootstrap(&self) -> bool {
        let waits = |(ordinal, claim): (&Ordinal, &DynamicObject)| {
            claim.annotations().contains_key(annotation::SNAPSHOT)
                && !self.record_map.reports.get(ordinal).is_some_and(|report| report.has_data)
        };
        !self.record_map.is_bootstrapped && self.claims.iter().any(waits)
    }

    pub fn everything(&self) -> impl Iterator<Item = &DynamicObject> {
        self.named.values().chain(self.pods.values()).chain(self.claims.values())
    }

    pub fn wanted(&self, database: &Database) -> std::ops::RangeInclusive<Ordinal> {
        self.volumes.ordinals(storage::instances(database, self))
    }

    /// What the agents were last told.
    pub fn last_config(&self, database: &Database) -> Option<Config> {
        protocol::decode(
            &parse(self.get::<ConfigMap>(&database.names().config())?).ok()?,
            key::CONFIG,
        )
    }

    /// For how long nothing has been written to any of its objects, or to `own`.
    pub fn quiet_for(&self, own: &DynamicObject) -> Duration {
        let writes = self.everything().chain([own]).flat_map(ResourceExt::managed_fields);
        objects::age(&json!(writes.map(|entry| &entry.time).max())).unwrap_or_default()
    }

    /// The wanted instances, and any others that still exist.
    pub fn ordinals(&self, database: &Database) -> BTreeSet<Ordinal> {
        self.wanted(database)
            .chain(self.claims.keys().copied())
            .chain(self.pods.keys().copied())
            .collect()
    }
}
