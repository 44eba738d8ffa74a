//! The objects that a database has, or whose names it would take.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::future::try_join_all;
use holdfast_api::database::{DeletionPolicy, Kind};
use holdfast_api::names::{Names, label};
use holdfast_api::protocol::record::Ordinal;
use holdfast_api::protocol::volumes::VolumeSet;
use holdfast_api::protocol::{Config, RecordMap, Report};
use holdfast_plan::kubernetes::is_rolled_out;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use super::Depth;
use crate::database::spec::Database;
use crate::kube_api::{Live, Namespace, Typed};
use crate::objects::{Owner, any};

type ByName<K> = BTreeMap<String, K>;

pub struct Own {
    pub record: Option<ConfigMap>,
    pub record_map: RecordMap,
    pub volumes: VolumeSet,
    pub pods: BTreeMap<Ordinal, Pod>,
    pub claims: BTreeMap<Ordinal, PersistentVolumeClaim>,
    /// The pods and the claims of the other sets of volumes.
    pub outgoing: BTreeMap<Ordinal, Pod>,
    pub kept: BTreeMap<Ordinal, PersistentVolumeClaim>,
    pub task_pods: ByName<Pod>,
    pub config: Option<ConfigMap>,
    /// What the agents were last told.
    pub last_config: Option<Config>,
    pub secrets: ByName<Secret>,
    /// The users' own, and for a staging database its target's.
    pub given_secrets: ByName<Secret>,
    /// Those of the users that the agents were last told of, and that the spec has dropped.
    pub former_secrets: ByName<Secret>,
    /// Every one with its labels, while `Retain` has yet to take effect.
    pub labelled_secrets: Vec<Secret>,
    pub account: Option<ServiceAccount>,
    pub role: Option<Role>,
    pub binding: Option<RoleBinding>,
    pub budget: Option<PodDisruptionBudget>,
    pub services: ByName<Service>,
    /// Those that the spec names, or the last config.
    pub aliases: ByName<Service>,
    pub slices: ByName<EndpointSlice>,
    pub poolers: ByName<Pooler>,
}

#[derive(Default)]
pub struct Pooler {
    pub service: Option<Service>,
    pub deployment: Option<Deployment>,
    pub budget: Option<PodDisruptionBudget>,
    pub binding: Option<RoleBinding>,
    pub role: Option<Role>,
    pub account: Option<ServiceAccount>,
    pub keys: Option<Secret>,
    /// Unless it is rolled out.
    pub pods: Vec<Pod>,
}

async fn by_name<K: Typed>(
    namespace: Namespace<'_>,
    names: impl IntoIterator<Item = String>,
) -> Result<ByName<K>> {
    let names = BTreeSet::from_iter(names);
    let found = try_join_all(names.iter().map(|name| namespace.get::<K>(name))).await?;
    Ok(names.into_iter().zip(found).filter_map(|(name, live)| Some((name, live?))).collect())
}

impl Own {
    /// `kept` is for what may come from the cache.
    pub(super) async fn read(
        namespace: Namespace<'_>,
        kept: Namespace<'_>,
        database: &Database,
        now: Timestamp,
    ) -> Result<Self> {
        let (names, name, selection) =
            (database.names(), &database.name, database.owner.selection());
        let (record_name, config_name) = (names.record(), names.config());
        let holders = &database.spec.access.holders;
        let logins = Vec::from_iter(holders.iter().map(|user| names.login_secret(&user.name)));
        let own_secrets = [names.app_secret(), names.authority_secret(), names.tls_secret()]
            .into_iter()
            .chain(logins.clone());
        let inherited = holders
            .iter()
            .filter(|_| database.prepares.is_some())
            .map(|user| database.claim_names().login_secret(&user.name));
        let account =
            async { if database.prepares.is_none() { kept.get(name).await } else { Ok(None) } };
        // Before the pods, so that every report is of a pod that was there to be listed.
        let record = namespace.get::<ConfigMap>(&record_name).await?;
        let (
            pods,
            claims,
            config,
            secrets,
            given_secrets,
            account,
            role,
            binding,
            budget,
            services,
        ) = futures::try_join!(
            namespace.list::<Pod>(&selection),
            namespace.list::<PersistentVolumeClaim>(&selection),
            kept.get::<ConfigMap>(&config_name),
            by_name(kept, own_secrets),
            by_name(kept, database.given_secrets().cloned().chain(inherited)),
            account,
            kept.get(name),
            kept.get(name),
            kept.get(name),
            by_name(kept, database.services().into_iter().map(|(name, _)| name)),
        )?;
        let record_map =
            record.as_ref().map(RecordMap::read).unwrap_or_default().without_expired_request(now);
        let last_config = config.as_ref().and_then(|map| Config::read(map).present());
        let last = last_config.as_ref();

        let (aliases, former) =
            (&database.spec.common.aliases, last.iter().flat_map(|last| &last.roster.logins));
        let alias_names = aliases
            .iter()
            .map(|alias| &alias.name)
            .chain(last.iter().flat_map(|last| &last.aliases));
        let (former_secrets, aliases, slices, poolers) = futures::try_join!(
            by_name(
                kept,
                former.map(|login| login.secret.clone()).filter(|secret| !logins.contains(secret))
            ),
            by_name(kept, alias_names.cloned()),
            by_name(
                kept,
                aliases
                    .iter()
                    .filter(|alias| alias.hostname.is_some())
                    .map(|alias| alias.name.clone())
            ),
            Pooler::read_all(namespace, kept, database, last, !record_map.reports.is_empty()),
        )?;
        let is_owned = record.as_ref().is_some_and(|map| !map.owner_references().is_empty());
        let labelled_secrets = match is_owned && !database.deletes_data() {
            true => namespace.list(&selection).await?,
            false => Vec::new(),
        };

        let claims = claims
            .into_iter()
            .filter_map(|claim| Some((database.claim_names().ordinal(&claim.name_any())?, claim)));
        let claims = BTreeMap::from_iter(claims);
        let volumes = record_map.volumes.unwrap_or_else(|| infer_volumes(database, &claims));
        let (claims, kept) =
            claims.into_iter().partition(|(ordinal, _)| volumes.contains(*ordinal));
        let (mut instances, mut task_pods) = (Vec::new(), ByName::new());
        for pod in pods {
            match names.ordinal(&pod.name_any()) {
                Some(ordinal) => instances.push((ordinal, pod)),
                None => drop(task_pods.insert(pod.name_any(), pod)),
            }
        }
        let (pods, outgoing) =
            instances.into_iter().partition(|(ordinal, _)| volumes.contains(*ordinal));
        Ok(Own {
            record,
            record_map,
            volumes,
            pods,
            claims,
            outgoing,
            kept,
            task_pods,
            config,
            last_config,
            secrets,
            given_secrets,
            former_secrets,
            labelled_secrets,
            account,
            role,
            binding,
            budget,
            services,
            aliases,
            slices,
            poolers,
        })
    }

    /// A stranger may hold a name that is needed. Where there is a claim, its pod's name is looked up
    /// only if a pod has reported, which may have lost its labels, or once a pod could not be made.
    pub(super) async fn add_strangers(
        &mut self,
        namespace: Namespace<'_>,
        database: &Database,
        depth: Depth,
    ) -> Result<()> {
        let (names, is_thorough) = (database.names(), depth == Depth::Thorough);
        for ordinal in self.wanted(database) {
            let has_reported = self.record_map.reports.contains_key(&ordinal);
            if self.claims.contains_key(&ordinal) && !has_reported && !is_thorough {
                continue;
            }
            if !self.pods.contains_key(&ordinal) {
                self.pods.extend(
                    namespace.get(&names.instance(ordinal)).await?.map(|pod| (ordinal, pod)),
                );
            }
            if !self.claims.contains_key(&ordinal) {
                self.claims.extend(
                    namespace
                        .get(&database.claim_names().instance(ordinal))
                        .await?
                        .map(|claim| (ordinal, claim)),
                );
            }
        }
        if is_thorough {
            let tasks = names.bootstrap_pods().into_iter().chain([names.upgrade_check()]);
            let strangers =
                by_name(namespace, tasks.filter(|name| !self.task_pods.contains_key(name))).await?;
            self.task_pods.extend(strangers);
        }
        Ok(())
    }

    /// Those that it cannot do without.
    pub fn everything(&self) -> impl Iterator<Item = &dyn Live> {
        fn all<'a, K: Live + 'a>(
            objects: impl Iterator<Item = &'a K>,
        ) -> impl Iterator<Item = &'a dyn Live> {
            objects.map(|object| object as &dyn Live)
        }
        let single = [
            any(&self.config),
            any(&self.record),
            any(&self.budget),
            any(&self.role),
            any(&self.binding),
            any(&self.account),
        ];
        let named = all(self.secrets.values()).chain(all(self.services.values()));
        single
            .into_iter()
            .flatten()
            .chain(named)
            .chain(all(self.pods.values()))
            .chain(all(self.claims.values()))
    }

    /// The instances of which nothing but a report is left.
    pub fn abandoned_reports(&self) -> impl Iterator<Item = Ordinal> {
        let RecordMap { reports, unreadable_reports, .. } = &self.record_map;
        reports.keys().chain(unreadable_reports.keys()).copied().filter(|one| {
            !(self.claims.contains_key(one)
                || self.pods.contains_key(one)
                || self.outgoing.contains_key(one))
        })
    }

    /// The report of the agent in the instance's present pod.
    pub fn report(&self, ordinal: Ordinal) -> Option<&Report> {
        let uid = self.pods.get(&ordinal)?.metadata.uid.as_ref()?;
        self.record_map.reports.get(&ordinal).filter(|report| report.pod_uid == *uid)
    }
}

/// The set in use, with no ConfigMap to say so. One that was set aside never comes back by itself.
fn infer_volumes(
    database: &Database,
    claims: &BTreeMap<Ordinal, PersistentVolumeClaim>,
) -> VolumeSet {
    let in_use = claims.iter().find(|(_, claim)| !claim.labels().contains_key(label::KEPT));
    let known =
        database.prepares.as_ref().map(|(_, first)| first).or(in_use.map(|(ordinal, _)| ordinal));
    let vacant = || VolumeSet::vacant(1, &claims.keys().copied().collect::<Vec<_>>());
    known.copied().map(VolumeSet::containing).or_else(vacant).unwrap_or(VolumeSet::containing(1))
}

impl Pooler {
    /// Most databases have none, so one that is not wanted is searched for only if the `last` config
    /// names it, or is lost although the database `has_run`.
    async fn read_all(
        namespace: Namespace<'_>,
        kept: Namespace<'_>,
        database: &Database,
        last: Option<&Config>,
        has_run: bool,
    ) -> Result<ByName<Self>> {
        let mut all = ByName::new();
        for (name, spec) in database.names().poolers().into_iter().zip(&database.spec.poolers) {
            if spec.is_none()
                && !last.map_or(has_run && database.kind.has_poolers(), |last| {
                    last.poolers.contains(&name)
                })
            {
                continue;
            }
            let secret = Names(&name).tls_secret();
            let (service, deployment, budget, binding, role, account, keys) = futures::try_join!(
                kept.get(&name),
                kept.get(&name),
                kept.get(&name),
                kept.get(&name),
                kept.get(&name),
                kept.get(&name),
                kept.get(&secret)
            )?;
            let mut pooler = Pooler {
                service,
                deployment,
                budget,
                binding,
                role,
                account,
                keys,
                pods: Vec::new(),
            };
            if pooler.deployment.as_ref().is_some_and(|live| !is_rolled_out(live)) {
                pooler.pods = namespace
                    .list(&ListParams::default().labels(&format!("{}={name}", label::POOLER)))
                    .await?;
            }
            all.insert(name, pooler);
        }
        Ok(all)
    }

    /// In the order in which they are removed.
    pub fn objects(&self) -> impl Iterator<Item = &dyn Live> {
        let Pooler { service, deployment, budget, binding, role, account, keys, .. } = self;
        [
            any(service),
            any(deployment),
            any(budget),
            any(binding),
            any(role),
            any(account),
            any(keys),
        ]
        .into_iter()
        .flatten()
    }
}

/// What holds the data of a database whose spec may not be usable, unless that is to go with it.
pub async fn data_objects(
    namespace: Namespace<'_>,
    kind: Kind,
    object: &DynamicObject,
) -> Result<Vec<Box<dyn Live>>> {
    fn boxed<K: Live + 'static>(all: Vec<K>) -> impl Iterator<Item = Box<dyn Live>> {
        all.into_iter().map(|one| Box::new(one) as Box<dyn Live>)
    }
    if object.data["spec"]["deletionPolicy"] == json!(DeletionPolicy::Delete) {
        return Ok(Vec::new());
    }
    let selection = Owner::of_database(kind, &object.metadata).selection();
    let record =
        selection.clone().fields(&format!("metadata.name={}", Names(&object.name_any()).record()));
    let (claims, secrets, maps) = futures::try_join!(
        namespace.list::<PersistentVolumeClaim>(&selection),
        namespace.list::<Secret>(&selection),
        namespace.list::<ConfigMap>(&record),
    )?;
    Ok(boxed(claims).chain(boxed(secrets)).chain(boxed(maps)).collect())
}
