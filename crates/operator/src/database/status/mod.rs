//! A database's status and its Events, from what was observed, planned and written.

mod announcements;
mod facts;
mod notes;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{
    self, DISK_PRESSURE, DURABLE, FOLLOWING, HEALTHY, PROGRESSING, READY, RECOVERABLE, Reason,
    SLOTS_SYNCED, Verdict,
};
use holdfast_api::database::replication::Durability;
use holdfast_api::database::{DatabaseStatus, Kind};
use holdfast_api::names::annotation;
use holdfast_plan::database::conditions::{self, Conclusion};
use holdfast_plan::database::{self as steps, DatabaseView, Health};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::Failures;
use super::observe::Observed;
use super::plan::{Course, Outcome, Part};
use crate::controllers::{RESTING, Round};
use crate::kube_api::{Namespace, Write};
use crate::metrics::Facts;
use crate::objects::apply_failed;
use crate::{Context, Install};

/// A database that waits for something unwatched looks again the less often, the longer nothing
/// has happened: from the first of these, up to the second while it is blocked, or else the third.
const WAITING: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(30), Duration::from_secs(300)];
/// A primary seats a voter in the record at once, and lists it in its report well within this.
const REPORT_DELAY: Duration = Duration::from_secs(2);
/// kube-proxy applies one change a second.
const PROXY_DELAY: Duration = Duration::from_millis(1100);
const ROUTE_PACE: Duration = Duration::from_millis(200);

pub struct Status<'a> {
    kind: Kind,
    object: &'a DynamicObject,
    previous: DatabaseStatus,
    now: Timestamp,
}

pub struct Report<'a> {
    of: &'a Status<'a>,
    /// `None` leaves the last one as it is.
    status: Option<DatabaseStatus>,
    events: Vec<Write>,
}

impl<'a> Status<'a> {
    pub fn of(kind: Kind, object: &'a DynamicObject, now: Timestamp) -> Self {
        let previous = serde_json::from_value(object.data["status"].clone()).unwrap_or_default();
        Status { kind, object, previous, now }
    }

    /// Says why the controller goes no further. A database that runs is then of unknown health.
    pub fn blocked(&self, why: Verdict) -> Report<'_> {
        let generation = self.object.metadata.generation;
        let conditions =
            [READY, HEALTHY, DURABLE, RECOVERABLE, PROGRESSING, DISK_PRESSURE].map(|name| {
                let convert = if self.previous.primary.is_some() && name != PROGRESSING {
                    Verdict::to_unknown
                } else {
                    Verdict::to_condition
                };
                convert(&why, name, &self.previous.conditions, generation, self.now)
            });
        let status = DatabaseStatus {
            observed_generation: generation,
            conditions: conditions.into(),
            ..self.previous.clone()
        };
        Report { of: self, status: Some(status), events: Vec::new() }
    }

    fn unchanged(&self) -> Report<'_> {
        Report { of: self, status: None, events: Vec::new() }
    }

    pub(super) fn conclude(
        &self,
        install: &Install,
        observed: &Observed,
        outcome: Outcome,
        failures: &Failures,
    ) -> (Report<'_>, Round) {
        let pace = |longest| Round::polling((observed.quiet_for() / 8).clamp(WAITING[0], longest));
        let postponed = observed.probes.short_for.and_then(|time| REPORT_DELAY.checked_sub(time));
        let (report, round) = match (outcome, failures.of(Part::Core).map(apply_failed)) {
            (Outcome::Amending | Outcome::Blocked(_), Some(why))
            | (Outcome::Blocked(why), None) => return (self.blocked(why), pace(WAITING[1])),
            (Outcome::Amending, None) => return (self.unchanged(), pace(WAITING[0])),
            (Outcome::Paused, _) => {
                let view = observed.view(observed.own.last_config.as_ref());
                let paused = Verdict::no(
                    Reason::Paused,
                    "nothing is changed or repaired until spec.paused is false",
                );
                let pressure =
                    steps::disk_pressure(&view, "nothing grows until spec.paused is false");
                (
                    self.report(install, observed, &view, steps::health(&view), [paused, pressure]),
                    Round::default(),
                )
            }
            (Outcome::Converging(course), _) => {
                let (report, is_settled, due) = self.follow(install, observed, *course, failures);
                (
                    report,
                    if is_settled { Round::polling(RESTING) } else { pace(WAITING[2]) }.due_in(due),
                )
            }
        };
        (if postponed.is_some() { self.unchanged() } else { report }, round.due_in(postponed))
    }

    /// Also returns whether it is settled, and when the passing of time next changes anything.
    fn follow(
        &self,
        install: &Install,
        observed: &Observed,
        course: Course,
        failures: &Failures,
    ) -> (Report<'_>, bool, Option<Duration>) {
        let (
            Course { config, change, mut findings, deadline },
            Observed { database, own, probes, .. },
        ) = (course, observed);
        let mut view = observed.view(Some(&config));
        findings.failure = findings.failure.or(failures.of(Part::Core).map(apply_failed));
        // The agents may not have been told.
        if let Some(told) = own.last_config.as_ref().filter(|_| findings.failure.is_some()) {
            view.mode = told.mode;
        }
        findings.aliases = failures.of(Part::Aliases).map(apply_failed).or(findings.aliases);
        findings.poolers = failures.of(Part::Poolers).map(apply_failed).or(findings.poolers);
        findings.growth = failures
            .of(Part::Growth)
            .map(|error| Verdict::no(Reason::StorageNotChanged, format!("{error:#}")))
            .or(findings.growth);
        let until_routed = probes.routed_for.and_then(|time| match time {
            Some(time) => PROXY_DELAY.checked_sub(time),
            None => Some((observed.quiet_for() / 8).clamp(ROUTE_PACE, WAITING[1])),
        });
        findings.unrouted = until_routed.map(|_| {
            let [(service, _), _] = database.engine.topology().services(database.names());
            Verdict::no(
                Reason::WaitingForService,
                format!("the Service {service} has yet to lead to the instance that takes writes"),
            )
        });
        let cure = match &findings.growth {
            Some(refusal) if !refusal.holds => &refusal.message,
            None if database.spec.grow_to <= Some(own.sizing(database).bytes) => {
                "raise spec.storage.size, or spec.storage.growTo"
            }
            _ => "the volumes are growing",
        };
        let pressure = steps::disk_pressure(&view, cure);
        let was_healthy = condition::is_true(&self.previous.conditions, HEALTHY);
        let Conclusion { health, progressing, is_settled } =
            conditions::conclude(&view, change, findings, was_healthy);

        let deadline =
            deadline.map(|time| time.duration_since(self.now).try_into().unwrap_or_default());
        let rebuilds = probes
            .losses
            .values()
            .filter_map(|time| database.spec.rebuild_after.checked_sub(*time));
        let due = rebuilds.chain(deadline).chain(until_routed).min();
        (self.report(install, observed, &view, health, [progressing, pressure]), is_settled, due)
    }

    fn report(
        &self,
        install: &Install,
        observed: &Observed,
        view: &DatabaseView,
        health: Health,
        [progressing, pressure]: [Verdict; 2],
    ) -> Report<'_> {
        let earlier = facts::earlier(observed);
        let facts = DatabaseStatus {
            durability: health.mode,
            notes: notes::of(install, observed, view),
            ..facts::of(observed, view, &earlier)
        };
        let verdicts = [
            (READY, Some(health.ready)),
            (HEALTHY, Some(health.healthy)),
            (DURABLE, Some(health.durable)),
            (RECOVERABLE, Some(facts::recoverable(observed, view, &earlier, &facts))),
            (PROGRESSING, Some(progressing)),
            (DISK_PRESSURE, Some(pressure)),
            (FOLLOWING, steps::standby::following(view)),
            (SLOTS_SYNCED, steps::slots::slots_synced(view, self.now)),
        ];
        let generation = self.object.metadata.generation;
        let conditions = verdicts.into_iter().filter_map(|(name, verdict)| {
            Some(verdict?.to_condition(name, &self.previous.conditions, generation, self.now))
        });
        let status = DatabaseStatus {
            observed_generation: generation,
            conditions: conditions.collect(),
            ..facts
        };
        Report {
            of: self,
            events: announcements::of(observed, view, earlier.epoch, &status),
            status: Some(status),
        }
    }
}

impl Report<'_> {
    pub async fn publish(mut self, context: &Context, namespace: Namespace<'_>) -> Result<()> {
        let (Status { kind, object, .. }, Some(status)) = (self.of, &self.status) else {
            return Ok(());
        };
        let note = |facts: &mut Facts| {
            facts.set_conditions(&status.conditions);
            let spec = &object.data["spec"];
            facts.archived = Some(spec["backup"].is_object());
            facts.replicated = Some(
                spec["instances"].as_u64() > Some(1)
                    && spec["durability"] != json!(Durability::Async),
            );
            let last = status.recovery.as_ref().and_then(|recovery| recovery.backups.last());
            facts.backed_up(last.map(|backup| &backup.finished_at));
        };
        // A staging database is meant to take no writes, and must raise no alert.
        if !object.annotations().contains_key(annotation::PREPARES) {
            context.metrics.note(namespace.name, (*kind).into(), &object.name_any(), note);
        }
        self.events
            .extend(Write::status(*object, &object.data["status"], status).map(Write::quietly));
        namespace.apply(&self.events).await
    }
}
