//! Writing a database's status, and the Event for each change of primary.

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{
    self, Condition, DISK_PRESSURE, DURABLE, FOLLOWING, HEALTHY, PROGRESSING, READY, RECOVERABLE,
    SLOTS_SYNCED, Verdict,
};
use holdfast_api::database::replication::Durability;
use holdfast_api::database::standby::StandbyStatus;
use holdfast_api::database::{DatabaseStatus, InstanceStatus, Kind, Origin, OriginKind};
use holdfast_api::names::annotation;
use holdfast_api::protocol::record::Epoch;
use holdfast_plan::database::{self as plan, DatabaseView, Health};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::spec::{Database, held_major};
use super::{notes, upgrade};
use crate::Context;
use crate::controllers::Recheck;
use crate::events::{self, Event};
use crate::kube_api::Namespace;
use crate::metrics::Facts;

pub struct Writer<'a> {
    context: &'a Context,
    namespace: Namespace<'a>,
    kind: Kind,
    pub object: &'a DynamicObject,
    previous: DatabaseStatus,
}

impl<'a> Writer<'a> {
    pub fn new(
        context: &'a Context,
        namespace: Namespace<'a>,
        kind: Kind,
        object: &'a DynamicObject,
    ) -> Self {
        let previous = serde_json::from_value(object.data["status"].clone()).unwrap_or_default();
        Writer { context, namespace, kind, object, previous }
    }

    /// A condition, if it is about the present spec.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.last(name).filter(|one| one.observed_generation == self.object.metadata.generation)
    }

    /// Whichever spec it was about.
    pub fn last(&self, name: &str) -> Option<&Condition> {
        condition::find(&self.previous.conditions, name)
    }

    /// Says why the controller goes no further. A database that runs is then of unknown health.
    pub async fn blocked(&self, why: Verdict) -> Result<()> {
        let names = [READY, HEALTHY, DURABLE, RECOVERABLE, PROGRESSING, DISK_PRESSURE];
        let mut status = self.status(names.map(|name| (name, why.clone())), self.previous.clone());
        if self.previous.primary.is_some() {
            for condition in
                status.conditions.iter_mut().filter(|condition| condition.type_ != PROGRESSING)
            {
                *condition = why.to_unknown(
                    &condition.type_,
                    &self.previous.conditions,
                    condition.observed_generation,
                    Timestamp::now(),
                );
            }
        }
        self.write(&status).await
    }

    async fn write(&self, status: &DatabaseStatus) -> Result<()> {
        let note = |facts: &mut Facts| {
            facts.set_conditions(&status.conditions);
            let spec = &self.object.data["spec"];
            facts.archived = Some(spec["backup"].is_object());
            let is_async = spec["durability"] == json!(Durability::Async);
            facts.replicated = Some(spec["instances"].as_u64() > Some(1) && !is_async);
            let last = status.recovery.as_ref().and_then(|recovery| recovery.backups.last());
            facts.backed_up(last.map(|backup| &backup.finished_at));
        };
        // A Restore's own database is meant to take no writes, and must raise no alert.
        if !self.object.annotations().contains_key(annotation::PREPARES) {
            let name = self.object.name_any();
            self.context.metrics.note(self.namespace.name, self.kind.into(), &name, note);
        }
        self.namespace.set_status(&self.kind.resource(), self.object, status).await
    }

    /// Returns when to come back, if it is too early to tell.
    pub async fn report(
        &self,
        database: &Database,
        observed: &Observed,
        view: &DatabaseView<'_>,
        health: Health,
        [progressing, pressure]: [Verdict; 2],
        archive: Option<&Location>,
    ) -> Result<Recheck> {
        let (shortages, is_short) = (&self.context.shortages, view.shortage().is_some());
        if let Some(delay) =
            shortages.note(self.namespace.name, self.kind, &database.name, is_short)
        {
            return Ok(Some(delay));
        }
        let record = view.record();
        let instances = view.instances.iter().map(|instance| InstanceStatus {
            name: view.names.instance(instance.ordinal),
            ready: view.is_ready(instance),
            state: view.state(instance),
            node: instance.pod.as_ref().and_then(|pod| pod.node.clone()),
        });
        let instances: Vec<_> = instances.collect();
        let adopted = view.record_map.created_for != self.object.uid();
        let origin = record.map(|record| match adopted {
            true => Origin { kind: OriginKind::Adopted, ..Origin::default() },
            false => record.origin.clone(),
        });
        let lineage = record
            .map(|record| record.archive_lineage().to_owned())
            .or(self.previous.lineage.clone());
        // Nothing that was said of other volumes holds for these.
        let earlier = Some(self.previous.clone())
            .filter(|status| status.lineage == lineage)
            .unwrap_or_default();
        let epoch = view.serving().map(|report| report.epoch).or(earlier.epoch);
        if let Some(last) = earlier.epoch {
            self.announce(view, last).await;
        }
        let wanted = database.spec.backup.as_ref().map(|backup| backup.repository.as_str());
        let report = view.primary().and_then(|primary| view.report(primary)?.archive.as_ref());
        let recovery = report.map(|report| report.recovery.clone()).or(earlier.recovery);
        let recovery =
            recovery.filter(|recovery| archive.is_some_and(|one| one.name == recovery.repository));
        let was_recoverable =
            condition::find(&earlier.conditions, RECOVERABLE).filter(|one| one.status == "True");
        let recoverable = plan::recoverable(
            wanted,
            archive,
            report,
            recovery.is_some() && was_recoverable.is_some(),
        );
        let facts = DatabaseStatus {
            primary: record.map(|record| view.names.instance(record.primary.ordinal)),
            epoch,
            major_version: held_major(view.record_map),
            standby: standby_status(database, view),
            durability: health.mode,
            origin: earlier.origin.or(origin),
            lineage,
            recovery,
            progress: view.instances.iter().find_map(|one| view.report(one)?.progress.clone()),
            notes: notes::of(self.context, database, observed, view),
            image: view.record_map.build.as_ref().map(|build| build.resolved.clone()),
            ready_instances: instances
                .iter()
                .filter(|instance| instance.ready)
                .count()
                .try_into()
                .ok(),
            instances,
            ..DatabaseStatus::default()
        };
        if pressure.holds && !condition::is_true(&self.previous.conditions, DISK_PRESSURE) {
            let id = &self.object.resource_version().unwrap_or_default();
            let news =
                Event { is_warning: true, reason: DISK_PRESSURE, id, message: &pressure.message };
            events::record(self.namespace, self.object, news).await;
        }
        let verdicts = [
            (READY, health.ready),
            (HEALTHY, health.healthy),
            (DURABLE, health.durable),
            (RECOVERABLE, recoverable),
            (PROGRESSING, progressing),
            (DISK_PRESSURE, pressure),
        ];
        let occasional = [
            (FOLLOWING, plan::standby::following(view)),
            (SLOTS_SYNCED, plan::slots::slots_synced(view, Timestamp::now())),
        ];
        let occasional =
            occasional.into_iter().filter_map(|(name, verdict)| Some((name, verdict?)));
        let status = self.status(verdicts.into_iter().chain(occasional), facts);
        self.announce_moves(&status).await;
        self.write(&status).await.map(|()| None)
    }

    /// A promotion, and an upgrade that is done or has failed.
    async fn announce_moves(&self, status: &DatabaseStatus) {
        let (before, mut all) = (&self.previous, Vec::new());
        if let Some(origin) = status.origin.as_ref().filter(|_| before.standby.is_some()) {
            all.push((origin.left_behind_bytes > Some(0), "Promoted", origin.to_string()));
        }
        if let Some((old, new)) =
            before.major_version.zip(status.major_version).filter(|(old, new)| old < new)
        {
            all.push((
                false,
                "Upgraded",
                format!("The data was converted from PostgreSQL {old} to {new}."),
            ));
        }
        let progressing = condition::find(&status.conditions, PROGRESSING);
        let is_news = self.last(PROGRESSING).is_none_or(|one| one.reason != upgrade::FAILED);
        if let Some(failed) = progressing.filter(|one| one.reason == upgrade::FAILED && is_news) {
            all.push((true, upgrade::FAILED, failed.message.clone()));
        }
        for (is_warning, reason, message) in all {
            let id = &json!([status.lineage, status.observed_generation]).to_string();
            events::record(
                self.namespace,
                self.object,
                Event { is_warning, reason, id, message: &message },
            )
            .await;
        }
    }

    fn status<'n>(
        &self,
        verdicts: impl IntoIterator<Item = (&'n str, Verdict)>,
        facts: DatabaseStatus,
    ) -> DatabaseStatus {
        let (generation, now) = (self.object.metadata.generation, Timestamp::now());
        let conditions = verdicts.into_iter().map(|(name, verdict)| {
            verdict.to_condition(name, &self.previous.conditions, generation, now)
        });
        DatabaseStatus {
            observed_generation: generation,
            conditions: conditions.collect(),
            ..facts
        }
    }

    async fn announce(&self, view: &DatabaseView<'_>, last: Epoch) {
        if let Some((record, told)) = view.record().zip(plan::announcement(view, last)) {
            let news = Event {
                is_warning: !told.is_planned,
                reason: told.reason,
                id: &format!("{}.{}", record.lineage, record.epoch),
                message: &told.message,
            };
            events::record(self.namespace, self.object, news).await;
        }
    }
}

fn standby_status(database: &Database, view: &DatabaseView) -> Option<StandbyStatus> {
    let task = view.standby().filter(|task| !task.is_clone)?;
    let report = view
        .record_map
        .reports
        .get(&task.leader)
        .and_then(|report| report.standby.clone())
        .unwrap_or_default();
    Some(StandbyStatus {
        source: task.source.to_string(),
        leader: view.names.instance(task.leader),
        position: report.position.map(|position| database.engine.format_offset(position.offset)),
        behind_bytes: report.behind_bytes,
        last_commit_at: report.last_commit_at,
    })
}
