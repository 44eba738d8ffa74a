//! The BackupSchedule controller. It creates Backups, and has what they replace removed.

mod own_repository;
mod retention;
mod snapshots;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::backup::schedule::{BackupScheduleSpec, LastDrill, ScheduleStatus};
use holdfast_api::backup::{BackupSpec, EXTERNAL_LINEAGE, Manner, Method, Phase, Target};
use holdfast_api::condition::{self, COMPLETED, Condition, PRUNED, READY, VERIFIED, Verdict};
use holdfast_api::database::{DatabaseStatus, DeletionPolicy};
use holdfast_api::names::label;
use holdfast_api::scalar::Age;
use holdfast_api::{Backup, BackupSchedule, fingerprint};
use holdfast_plan::schedule::{self, Run, Start, Step, Timetable};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::json;

use crate::backup::external;
use crate::controllers::{ANY, Recheck, Subject};
use crate::kube_api::{Namespace, erase, parse, resource};
use crate::metrics::Facts;
use crate::objects::apply_failed;
use crate::repository::{self, Known};
use crate::{Context, pruning};

/// How often one that waits for something unwatched looks again, and how often any does.
const WAITING: Duration = Duration::from_secs(2);
const RESTING: Duration = Duration::from_secs(300);
const VERIFY_EVERY: SignedDuration = SignedDuration::from_hours(7 * 24);

struct Schedule<'a> {
    context: &'a Context,
    namespace: Namespace<'a>,
    object: &'a DynamicObject,
    name: &'a str,
    spec: BackupScheduleSpec,
    /// As it will be written.
    status: ScheduleStatus,
    /// Its Backups, oldest first.
    backups: Vec<Backup>,
    now: Timestamp,
}

pub async fn reconcile(context: &Context, namespace: &str, name: &str) -> Result<Recheck> {
    let depend = |topics| context.controllers.depend(Subject::Schedule, namespace, name, topics);
    let namespace = context.cluster.namespace(namespace);
    let object = namespace.get(&resource::<BackupSchedule>(), name).await?;
    let Some(object) = object.filter(|object| object.metadata.deletion_timestamp.is_none()) else {
        depend(Vec::new());
        return Ok(None);
    };
    let BackupSchedule { spec, status, .. } = parse(&object)?;
    // A Backup is known by its database, once it has been given that label.
    depend(vec![
        ("Repository", ANY.into()),
        ("Backup", ANY.into()),
        ("Backup", spec.target.name.clone()),
    ]);
    let own = ListParams::default().labels(&format!("{}={name}", label::SCHEDULE));
    let mut backups = namespace.list_as::<Backup>(&own).await?;
    backups.retain(|backup| backup.metadata.deletion_timestamp.is_none());
    backups.sort_by_key(|backup| (backup.creation_timestamp(), backup.name_any()));
    let (status, now) = (status.unwrap_or_default(), Timestamp::now());
    let mut schedule =
        Schedule { context, namespace, object: &object, name, spec, status, backups, now };

    let ready = schedule.advance().await.unwrap_or_else(|error| apply_failed(&error));
    schedule.set(READY, &ready);
    let (mut status, generation) = (schedule.status, object.metadata.generation);
    status.conditions.iter_mut().for_each(|condition| condition.observed_generation = generation);
    status.observed_generation = generation;
    namespace.set_status(&resource::<BackupSchedule>(), &object, &status).await?;

    let held_up = [
        "WaitingForDatabase",
        "WaitingForRepository",
        "SetUpFailed",
        "ApplyFailed",
        "WaitingForRestore",
    ];
    // Retention has to stop for a restore that begins meanwhile.
    let waits = status.seen.retention.ends_with(retention::UNFINISHED)
        || status.conditions.iter().any(|condition| held_up.contains(&&*condition.reason));
    let until_due = status.next_run_at.and_then(|next| next.0.duration_since(now).try_into().ok());
    Ok(Some(until_due.unwrap_or(RESTING).min(if waits { WAITING } else { RESTING })))
}

impl Schedule<'_> {
    /// Returns the verdict on Ready.
    async fn advance(&mut self) -> Result<Verdict> {
        let (timetable, verify_every) = match self.validate() {
            Ok(checked) => checked,
            Err(why) => {
                self.status.next_run_at = None;
                return Ok(Verdict::no("InvalidSpec", why));
            }
        };
        self.plan_next_run(&timetable);
        let (database, repository) = match self.destination().await? {
            Ok(found) => found,
            Err(waiting) => return Ok(waiting),
        };
        let place = repository.as_ref().map(|known| &*known.location.name);
        self.note_outcomes(place, database.lineage.as_deref());
        if let Some(drill) = self.status.last_drill.as_ref().filter(|drill| drill.passed) {
            let Target { kind, name, .. } = &self.spec.target;
            let note = |facts: &mut Facts| facts.drilled(Some(&drill.finished_at));
            self.context.metrics.note(self.namespace.name, *kind, name, note);
        }
        self.tidy(place).await?;

        let runs = self.runs();
        let step = schedule::Schedule {
            timetable: &timetable,
            now: self.now,
            next: self.status.next_run_at.as_ref().map(|time| time.0),
            runs: &runs,
            verify_every,
            last_drill: self.status.last_drill.as_ref(),
        }
        .step();
        let late = match step {
            Step::Rest => None,
            Step::WaitFor(backup) => Some(Verdict::no(
                "WaitingForBackup",
                format!("a run is due, and waits for {backup} to finish"),
            )),
            Step::Start(start) => self.start(start, place).await.map(|()| None)?,
        };
        let pruned = match &repository {
            Some(repository) => retention::advance(self, &database, repository).await,
            None => snapshots::prune(self, &database).await.map(Some),
        };
        if let Some(verdict) = pruned.unwrap_or_else(|error| Some(apply_failed(&error))) {
            self.set(PRUNED, &verdict);
        }
        Ok(late.unwrap_or_else(|| self.on_time(repository.as_ref())))
    }

    fn validate(&self) -> Result<(Timetable, Option<SignedDuration>), String> {
        let spec = &self.spec;
        let timetable =
            Timetable::parse(&spec.schedule, spec.time_zone.as_deref(), self.created_at())?;
        let every = spec.verify_every.as_ref().map_or(Ok(VERIFY_EVERY), Age::duration)?;
        retention::policy(spec)?;
        Ok((timetable, spec.verify.then_some(every)))
    }

    fn created_at(&self) -> Timestamp {
        self.object.creation_timestamp().map_or(self.now, |time| time.0)
    }

    fn backup_name(&self, slot: Timestamp) -> String {
        format!("{}-{}", self.name, slot.strftime("%Y%m%d-%H%M%S"))
    }

    /// An edit, or the end of a suspension, counts from now: it makes up for no slot.
    fn plan_next_run(&mut self, timetable: &Timetable) {
        let followed = fingerprint(json!([self.spec.schedule, self.spec.time_zone]).to_string());
        let since =
            if self.object.metadata.generation == Some(1) { self.created_at() } else { self.now };
        let planned =
            self.status.next_run_at.as_ref().filter(|_| self.status.seen.timetable == followed);
        let mut next = planned.map(|time| time.0).or_else(|| timetable.after(since));
        // The last operator may have stopped between creating a Backup and recording that.
        let name = next.map(|slot| self.backup_name(slot));
        if let Some(made) = self.backups.iter().find(|backup| backup.metadata.name == name) {
            (self.status.last_backup, self.status.last_run_at) = (name, made.creation_timestamp());
            next = timetable
                .after(made.creation_timestamp().map(|time| time.0).max(next).unwrap_or(self.now));
        }
        self.status.next_run_at = next.filter(|_| !self.spec.suspend).map(Time);
        self.status.seen.timetable = followed;
    }

    /// The database's status, and the name of the Repository that its backups go to, unless they are snapshots.
    async fn subject(&mut self) -> Result<Result<(DatabaseStatus, Option<String>), Verdict>> {
        let (target, named) = (&self.spec.target, self.spec.repository.clone());
        if let Some(reach) = &target.external {
            let status = DatabaseStatus {
                lineage: Some(EXTERNAL_LINEAGE.into()),
                ..DatabaseStatus::default()
            };
            let obstacle = external::obstacle(self.namespace, target, reach).await?;
            return Ok(obstacle.map_or(Ok((status, named)), Err));
        }
        let Some(database) = self.namespace.get(&target.kind.resource(), &target.name).await?
        else {
            let why = format!("the {} {} does not exist", target.kind, target.name);
            return Ok(Err(Verdict::no("WaitingForDatabase", why)));
        };
        let status = target
            .kind
            .database()
            .and_then(|_| serde_json::from_value(database.data["status"].clone()).ok());
        let status = status.unwrap_or_default();
        let archive = database.data["spec"]["backup"]["repository"].as_str().map(str::to_owned);
        Ok(match named.or(archive) {
            _ if self.spec.manner.is_snapshot() => Ok((status, None)),
            Some(name) => Ok((status, Some(name))),
            None => own_repository::ensure(self, &database).await?.map(|name| (status, Some(name))),
        })
    }

    /// The same, once a backup can go to that Repository.
    async fn destination(&mut self) -> Result<Result<(DatabaseStatus, Option<Known>), Verdict>> {
        let (database, name) = match self.subject().await? {
            Ok(subject) => subject,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        self.status.repository = name;
        let Some(name) = &self.status.repository else { return Ok(Ok((database, None))) };
        let known = repository::ready(self.namespace, name).await?;
        Ok(known.and_then(|known| match known.location.spec.read_only {
            true => Err(Verdict::no(
                "ReadOnly",
                format!("the Repository {} is read-only: name another", known.location.name),
            )),
            false => Ok((database, Some(known))),
        }))
    }

    /// Copies the latest outcomes into its own status, which outlasts the Backups.
    fn note_outcomes(&mut self, repository: Option<&str>, lineage: Option<&str>) {
        let subject = fingerprint(
            json!([self.spec.target, repository, lineage, self.spec.verify]).to_string(),
        );
        if self.status.seen.subject != subject {
            (self.status.last_drill, self.status.seen.subject) = (None, subject);
            self.status.conditions.retain(|condition| condition.type_ == READY);
        }
        let relevant = self
            .backups
            .iter()
            .filter(|backup| pruning::is_in(backup, &self.spec.target, repository));
        for backup in relevant.collect::<Vec<_>>() {
            let (name, Some(status), Some(created_at)) =
                (backup.name_any(), &backup.status, backup.creation_timestamp())
            else {
                continue;
            };
            let mut copy = |kind: &str| {
                if let Some(found) = condition::find(&status.conditions, kind) {
                    let message = format!("{name}: {}", found.message);
                    condition::set(
                        &mut self.status.conditions,
                        Condition { message, ..found.clone() },
                    );
                }
            };
            if status.phase.is_finished() {
                copy(COMPLETED);
            }
            let last = self.status.last_drill.as_ref().map(|last| &last.finished_at);
            let is_present_data = status.stored.as_ref().map(|stored| &*stored.lineage) == lineage;
            if let Some(drill) =
                status.drill.as_ref().filter(|_| self.spec.verify && is_present_data)
                && let Some(finished_at) =
                    drill.finished_at.clone().filter(|time| Some(time) > last)
            {
                copy(VERIFIED);
                let passed = drill.phase == Phase::Completed;
                self.status.last_drill = Some(LastDrill {
                    backup: name,
                    backup_created_at: created_at,
                    finished_at,
                    passed,
                });
            }
        }
    }

    fn runs(&self) -> Vec<Run> {
        let repository = self.status.repository.as_deref();
        let run = |backup: &Backup| Run {
            name: backup.name_any(),
            phase: backup.status.as_ref().map(|status| status.phase).unwrap_or_default(),
            awaits_drill: backup.awaits_drill()
                && pruning::is_in(backup, &self.spec.target, repository),
            failed_drill: backup.failed_its_drill(),
            deletes_data: backup.spec.deletion_policy == DeletionPolicy::Delete,
        };
        self.backups.iter().map(run).collect()
    }

    /// Deletes the Backups beyond its history, and one that an earlier spec has left waiting.
    async fn tidy(&mut self, repository: Option<&str>) -> Result<()> {
        let runs = self.runs();
        let surplus = schedule::surplus(&runs, self.spec.history_limit.into());
        for (run, backup) in runs.iter().zip(std::mem::take(&mut self.backups)) {
            let outdated = run.phase == Phase::Pending
                && !pruning::is_in(&backup, &self.spec.target, repository);
            if outdated || surplus.iter().any(|one| one.name == run.name) {
                self.namespace.delete(&erase(&backup)?, false).await?;
            } else {
                self.backups.push(backup);
            }
        }
        Ok(())
    }

    async fn start(&mut self, start: Start, repository: Option<&str>) -> Result<()> {
        let (name, target) = (self.backup_name(start.slot), self.spec.target.clone());
        let database =
            target.kind.database().map(|_| (label::DATABASE.into(), target.name.clone()));
        let labels =
            [(label::SCHEDULE.into(), self.name.into())].into_iter().chain(database).collect();
        let starts_over = start.full && self.spec.manner.method == Method::Incremental;
        let spec = BackupSpec {
            target,
            repository: repository.map(str::to_owned).or(self.spec.repository.clone()),
            manner: if starts_over { Manner::default() } else { self.spec.manner.clone() },
            verify: start.verify,
            deletion_policy: DeletionPolicy::Retain,
        };
        let mut backup = Backup::new(&name, spec);
        backup.metadata.labels = Some(labels);
        let made = self.namespace.create(&erase(&backup)?).await?;
        (self.status.last_backup, self.status.last_run_at) =
            (Some(name), made.creation_timestamp());
        self.status.next_run_at = start.next.map(Time);
        Ok(())
    }

    fn on_time(&self, repository: Option<&Known>) -> Verdict {
        let Some(next) = &self.status.next_run_at else {
            return Verdict::no("Suspended", "no backup is taken until spec.suspend is false");
        };
        let Some(repository) = repository else {
            let message = format!(
                "the next snapshot is taken at {}. Snapshots are deleted with this namespace",
                next.0
            );
            return Verdict::yes("Scheduled", message);
        };
        let name = &repository.location.name;
        let warning = match repository.location.spec.volume {
            Some(_) => {
                ", which is a volume in this namespace and is destroyed with it: prefer a bucket"
            }
            None => "",
        };
        Verdict::yes(
            "Scheduled",
            format!("the next backup starts at {}, and goes to {name}{warning}", next.0),
        )
    }

    fn set(&mut self, name: &str, verdict: &Verdict) {
        let condition = verdict.to_condition(name, &self.status.conditions, None, self.now);
        condition::set(&mut self.status.conditions, condition);
    }
}
