//! An immutable picture of a database, and of all that a plan for it depends on.

mod instances;
mod nodes;
mod own;
mod storage;
mod work;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{self, READY, Reason};
use holdfast_api::database::DatabaseStatus;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::database::spread::Relocation;
use holdfast_plan::kubernetes::{age, pod, quota};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DynamicObject, ListParams};

use super::render::pod as render;
use super::spec::{Database, Version};
use super::stopwatches::Sign;
use crate::account::Account;
use crate::kube_api::{Namespace, has_code};
use crate::{Context, teams};
pub use own::{Own, Pooler, data_objects};
pub use work::Work;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// The record, the pods and the claims are read afresh, and what is in the cache is taken from that.
    Usual,
    /// Everything is read afresh, and so is every name that a stranger could hold.
    Thorough,
}

pub struct Observed<'a> {
    pub now: Timestamp,
    pub object: &'a DynamicObject,
    pub previous: DatabaseStatus,
    pub database: Database,
    pub version: Version,
    /// `None` until there is a ServiceAccount.
    pub account: Option<Account>,
    pub own: Own,
    pub work: Work,
    pub teams: teams::Answers,
    pub probes: Probes,
}

/// What is looked up only for an instance that is not as it should be.
#[derive(Default)]
pub struct Probes {
    /// For how long each has been without its node or its volume.
    pub losses: BTreeMap<Ordinal, Duration>,
    /// The last warning about each pod that has not started, or about its claim.
    pub warnings: BTreeMap<Ordinal, String>,
    /// Why the API server would refuse the successor of a pod that is due to be replaced.
    pub objection: Option<String>,
    /// What can be done about each replica that shares a node, and a fingerprint of the nodes that could take it.
    pub relocations: BTreeMap<Ordinal, (Relocation, Option<String>)>,
    pub short_for: Option<Duration>,
    /// For a primary that is about to count as Ready: for how long its Service has led to it, if at all.
    pub routed_for: Option<Option<Duration>>,
}

/// Also returns how reading what lies beyond its own objects went. No plan may be made if that failed.
pub async fn observe<'a>(
    context: &Context,
    namespace: Namespace<'_>,
    object: &'a DynamicObject,
    database: Database,
    depth: Depth,
    now: Timestamp,
) -> Result<(Observed<'a>, Result<()>)> {
    let previous: DatabaseStatus =
        serde_json::from_value(object.data["status"].clone()).unwrap_or_default();
    let was_taken = condition::reason(&previous.conditions, READY) == Some(Reason::NameTaken);
    let depth = if was_taken { Depth::Thorough } else { depth };
    let kept = if depth == Depth::Usual { namespace.cached() } else { namespace };
    let mut own = Own::read(namespace, kept, &database, now).await?;
    own.add_strangers(namespace, &database, depth).await?;
    let account = match &database.prepares {
        None => own.account.as_ref().map(Account::of),
        Some((target, _)) => Account::find(kept, database.kind, target).await?,
    };
    let mut observed = Observed {
        now,
        object,
        previous,
        version: database.version(&own.record_map),
        account,
        work: Work::default(),
        teams: context.teams.answers(&database.teams().unwrap_or_default()),
        own,
        database,
        probes: Probes::default(),
    };
    let rest = async {
        let Observed { database, own, .. } = &observed;
        observed.work = Work::read(context, namespace, kept, database, own, now).await?;
        observed.probe(context, namespace).await
    };
    let rest = rest.await;
    Ok((observed, rest))
}

impl Observed<'_> {
    async fn probe(&mut self, context: &Context, namespace: Namespace<'_>) -> Result<()> {
        for (ordinal, pod) in self.own.pods.iter().filter(|(_, pod)| !pod::is_ready(pod)) {
            let (claim, report) = (self.own.claims.get(ordinal), self.own.report(*ordinal));
            let lost_for =
                nodes::lost_for(&context.install, namespace, pod, claim, report, self.now).await?;
            self.probes.losses.extend(lost_for.map(|time| (*ordinal, time)));
            let warning = nodes::last_warning(namespace, pod, claim, self.now).await;
            self.probes.warnings.extend(warning.map(|text| (*ordinal, text)));
        }
        if !self.database.spec.common.paused {
            self.probes.objection = self.try_successor(context, namespace).await?;
            self.probes.relocations = nodes::relocations(&context.install, namespace, self).await;
        }
        let (view, Database { kind, name, .. }) = (self.view(None), &self.database);
        let note = |sign, holds| context.stopwatches.note(namespace.name, *kind, name, sign, holds);
        let short_for = note(Sign::Shortage, view.shortage().is_some());
        let is_arriving =
            view.serving().is_some() && !condition::is_true(&self.previous.conditions, READY);
        let is_routed = if is_arriving && self.database.prepares.is_none() {
            self.is_routed(namespace).await?
        } else {
            None
        };
        let routed_for = note(Sign::Routed, is_routed == Some(true));
        (self.probes.short_for, self.probes.routed_for) =
            (short_for, is_routed.map(|_| routed_for));
        Ok(())
    }

    async fn try_successor(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
    ) -> Result<Option<String>> {
        let is_due = |pod: &holdfast_plan::database::Pod| pod.outdated || pod.restart_requested;
        let instances = self.view(None).instances;
        let due = instances.iter().find(|one| one.pod.as_ref().is_some_and(is_due));
        let Some(ordinal) = due.map(|one| one.ordinal) else { return Ok(None) };
        let image = &self.version.image;
        let trial = render::Instance {
            ordinal,
            claim_uid: "",
            snapshot: None,
            requested: image,
            image,
            old_image: None,
        };
        let objection =
            namespace.objection_to(&render::instance(&context.install, self, &trial)).await?;
        Ok(objection.filter(|why| !quota::fits_without(why, self.own.pods.get(&ordinal))))
    }

    /// `None` if the operator may not know.
    async fn is_routed(&self, namespace: Namespace<'_>) -> Result<Option<bool>> {
        let [(service, _), _] = self.database.engine.topology().services(self.database.names());
        let selection = ListParams::default()
            .labels(&format!("{}={service}", super::render::services::SERVICE_NAME));
        let slices = match namespace.list::<EndpointSlice>(&selection).await {
            Err(error) if has_code(&error, 403) => return Ok(None),
            slices => slices?,
        };
        let primary = self
            .own
            .record_map
            .record
            .as_ref()
            .and_then(|record| self.own.pods.get(&record.primary.ordinal));
        let is_primary =
            |uid: &Option<String>| primary.is_some_and(|pod: &Pod| pod.metadata.uid == *uid);
        Ok(Some(slices.iter().flat_map(|slice| slice.endpoints.iter()).any(|endpoint| {
            endpoint.conditions.as_ref().is_none_or(|conditions| conditions.ready != Some(false))
                && endpoint.target_ref.as_ref().is_some_and(|target| is_primary(&target.uid))
        })))
    }

    /// For how long nothing has been written to the database, its record, its pods or its claims.
    pub fn quiet_for(&self) -> Duration {
        let all = self.own.everything().map(|live| live.metadata()).chain([&self.object.metadata]);
        let last = all
            .flat_map(|metadata| metadata.managed_fields.iter().flatten())
            .filter_map(|entry| entry.time.as_ref())
            .max();
        age(last, self.now).unwrap_or_default()
    }

    /// What its pods run as, whether or not that exists yet.
    pub fn identity(&self) -> Account {
        self.account.clone().unwrap_or_else(|| Account::named(self.database.claim_names().0))
    }

    pub fn pod_revision(&self, image: &str) -> String {
        self.database.pod_revision(image, &self.version.series, &self.identity())
    }

    /// A condition as it stands, if it is about the present spec.
    pub fn condition(&self, name: &str) -> Option<&condition::Condition> {
        condition::find(&self.previous.conditions, name)
            .filter(|one| one.observed_generation == self.object.metadata.generation)
    }
}
