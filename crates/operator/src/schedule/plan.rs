//! What to write for a schedule, and what its status then says.

use std::time::Duration;

use holdfast_api::backup::archive::whole_second;
use holdfast_api::backup::schedule::{BackupScheduleSpec, LastDrill, ScheduleStatus};
use holdfast_api::backup::{BackupSpec, Manner, Method, Phase};
use holdfast_api::condition::{
    self, COMPLETED, Condition, PRUNED, READY, Reason, VERIFIED, Verdict,
};
use holdfast_api::database::DeletionPolicy;
use holdfast_api::names::label;
use holdfast_api::scalar::Age;
use holdfast_api::{Backup, fingerprint};
use holdfast_plan::repository::{self, Known};
use holdfast_plan::schedule::{self, Run, Start, Step, Timetable};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::observe::Observed;
use super::retention::{self, Pruning};
use super::{own_repository, snapshots};
use crate::kube_api::Write;
use crate::{Install, objects, pruning};

/// How often one that waits for something unwatched looks again, and how often any does.
const WAITING: Duration = Duration::from_secs(2);
const RESTING: Duration = Duration::from_secs(300);
const VERIFY_EVERY: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct Plan<'a> {
    pub observed: &'a Observed,
    pub spec: &'a BackupScheduleSpec,
    /// As it is before the run starts and anything is pruned.
    pub status: ScheduleStatus,
    /// Its Backups that stay, oldest first.
    pub backups: Vec<&'a Backup>,
    /// Makes or withdraws its own Repository, and deletes the Backups beyond its history.
    pub upkeep: Vec<Write>,
    /// The Backup of the run that is due, its name, and the time of the run after it.
    run: Option<(Write, String, Option<Timestamp>)>,
    pruning: Pruning,
    /// Why the next run cannot start on time.
    obstacle: Option<Verdict>,
}

pub fn plan<'a>(install: &Install, observed: &'a Observed) -> Plan<'a> {
    let mut plan = Plan {
        observed,
        spec: &observed.schedule.spec,
        status: observed.schedule.status.clone().unwrap_or_default(),
        backups: observed.backups.iter().collect(),
        upkeep: Vec::new(),
        run: None,
        pruning: Pruning::default(),
        obstacle: None,
    };
    plan.obstacle = plan.advance(install).err();
    plan
}

pub fn pace(status: &ScheduleStatus) -> Duration {
    use Reason::{
        ApplyFailed, SetUpFailed, WaitingForDatabase, WaitingForRepository, WaitingForRestore,
    };
    let is_held_up = |one| {
        matches!(
            Reason::of(one),
            Some(
                WaitingForDatabase
                    | WaitingForRepository
                    | SetUpFailed
                    | ApplyFailed
                    | WaitingForRestore
            )
        )
    };
    // Retention has to stop for a restore that begins meanwhile.
    let waits = status.seen.retention.ends_with(retention::UNFINISHED)
        || status.conditions.iter().any(is_held_up);
    if waits { WAITING } else { RESTING }
}

impl Plan<'_> {
    /// Each goes on although another fails.
    pub fn groups(&self) -> [&[Write]; 3] {
        [
            &self.upkeep,
            self.run.as_ref().map_or(&[], |(write, ..)| std::slice::from_ref(write)),
            &self.pruning.writes,
        ]
    }

    /// The failures are those of its [`Plan::groups`].
    pub fn conclude(mut self, [upkeep, run, pruning]: [Option<Verdict>; 3]) -> ScheduleStatus {
        let (now, generation) = (self.observed.now, self.observed.schedule.metadata.generation);
        self.status.retry_at.take_if(|_| upkeep.is_some());
        if let Some((_, name, next)) = self.run.take().filter(|_| run.is_none()) {
            (self.status.last_backup, self.status.last_run_at, self.status.next_run_at) =
                (Some(name), Some(whole_second(now)), next.map(Time));
        }
        if let Some(seen) = self.pruning.seen.take().filter(|_| pruning.is_none()) {
            self.status.seen.retention = seen;
        }
        let ready = run.or(upkeep).or(self.obstacle.take()).unwrap_or_else(|| self.on_time());
        for (name, verdict) in [(PRUNED, pruning.or(self.pruning.verdict)), (READY, Some(ready))] {
            let Some(verdict) = verdict else { continue };
            let condition = verdict.to_condition(name, &self.status.conditions, None, now);
            condition::set(&mut self.status.conditions, condition);
        }
        self.status
            .conditions
            .iter_mut()
            .for_each(|condition| condition.observed_generation = generation);
        ScheduleStatus { observed_generation: generation, ..self.status }
    }

    fn advance(&mut self, install: &Install) -> Result<(), Verdict> {
        let (timetable, verify_every) = self.validate().map_err(|why| {
            self.status.next_run_at = None;
            Verdict::no(Reason::InvalidSpec, why)
        })?;
        self.plan_next_run(&timetable);
        let repository = self.destination()?;
        let place = repository.as_ref().map(|known| &*known.location.name);
        self.note_outcomes(place);
        self.tidy(place);
        self.pruning = match (&self.observed.surroundings, &repository) {
            (Err(why), _) => Pruning { verdict: Some(why.clone()), ..Pruning::default() },
            (Ok(around), Some(repository)) => retention::advance(install, self, around, repository),
            (Ok(around), None) => snapshots::prune(self, around),
        };
        let (next, last_drill) =
            (self.status.next_run_at.as_ref().map(|time| time.0), self.status.last_drill.as_ref());
        match (schedule::Schedule {
            timetable: &timetable,
            now: self.observed.now,
            next,
            runs: &self.runs(),
            verify_every,
            last_drill,
        })
        .step()
        {
            Step::Rest => {}
            Step::WaitFor(backup) => {
                return Err(Verdict::no(
                    Reason::WaitingForBackup,
                    format!("a run is due, and waits for {backup} to finish"),
                ));
            }
            Step::Start(start) => self.run = Some(self.start(start, place)),
        }
        Ok(())
    }

    fn validate(&self) -> Result<(Timetable, Option<SignedDuration>), String> {
        let spec = self.spec;
        let timetable =
            Timetable::parse(&spec.schedule, spec.time_zone.as_deref(), self.created_at())?;
        let every = spec.verify_every.as_ref().map_or(Ok(VERIFY_EVERY), Age::duration)?;
        retention::policy(spec)?;
        Ok((timetable, spec.verify.then_some(every)))
    }

    fn created_at(&self) -> Timestamp {
        self.observed.schedule.creation_timestamp().map_or(self.observed.now, |time| time.0)
    }

    fn backup_name(&self, slot: Timestamp) -> String {
        format!("{}-{}", self.observed.schedule.name_any(), slot.strftime("%Y%m%d-%H%M%S"))
    }

    /// An edit, or the end of a suspension, counts from now: it makes up for no slot.
    fn plan_next_run(&mut self, timetable: &Timetable) {
        let (followed, now) = (
            fingerprint(json!([self.spec.schedule, self.spec.time_zone]).to_string()),
            self.observed.now,
        );
        let since = if self.observed.schedule.metadata.generation == Some(1) {
            self.created_at()
        } else {
            now
        };
        let planned =
            self.status.next_run_at.as_ref().filter(|_| self.status.seen.timetable == followed);
        let mut next = planned.map(|time| time.0).or_else(|| timetable.after(since));
        // The last operator may have stopped between creating a Backup and recording that.
        let name = next.map(|slot| self.backup_name(slot));
        if let Some(made) = self.backups.iter().find(|backup| backup.metadata.name == name) {
            (self.status.last_backup, self.status.last_run_at) = (name, made.creation_timestamp());
            next = timetable
                .after(made.creation_timestamp().map(|time| time.0).max(next).unwrap_or(now));
        }
        self.status.next_run_at = next.filter(|_| !self.spec.suspend).map(Time);
        self.status.seen.timetable = followed;
    }

    /// The Repository that its backups go to, unless they are snapshots, once one can.
    fn destination(&mut self) -> Result<Option<Known>, Verdict> {
        let (observed, target) = (self.observed, &self.spec.target);
        observed.external_obstacle.clone().map_or(Ok(()), Err)?;
        if target.external.is_none() && observed.database.is_none() && observed.claim.is_none() {
            return Err(Verdict::no(
                Reason::WaitingForDatabase,
                format!("the {} {} does not exist", target.kind, target.name),
            ));
        }
        let named = observed.repository_name();
        if let Some(((name, true), database)) = named.as_ref().zip(observed.database.as_ref()) {
            own_repository::keep(self, database, name)?;
        }
        self.status.repository = named.map(|(name, _)| name);
        let (Some(name), known) = (&self.status.repository, observed.known()) else {
            return Ok(None);
        };
        match repository::ready(name, known.as_ref())?.location.spec.read_only {
            true => Err(Verdict::no(
                Reason::ReadOnly,
                format!("the Repository {name} is read-only: name another"),
            )),
            false => Ok(known),
        }
    }

    /// Copies the latest outcomes into its own status, which outlasts the Backups.
    fn note_outcomes(&mut self, repository: Option<&str>) {
        let (spec, lineage) = (self.spec, self.observed.lineage());
        let subject =
            fingerprint(json!([spec.target, repository, lineage, spec.verify]).to_string());
        if self.status.seen.subject != subject {
            (self.status.last_drill, self.status.seen.subject) = (None, subject);
            self.status.conditions.retain(|condition| condition.type_ == READY);
        }
        for backup in
            self.backups.iter().filter(|backup| pruning::is_in(backup, &spec.target, repository))
        {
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
            if let Some(drill) = status.drill.as_ref().filter(|_| spec.verify && is_present_data)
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
        let run = |backup: &&Backup| Run {
            name: backup.name_any(),
            phase: backup.phase(),
            awaits_drill: backup.awaits_drill()
                && pruning::is_in(backup, &self.spec.target, repository),
            failed_drill: backup.failed_its_drill(),
            deletes_data: backup.spec.deletion_policy == DeletionPolicy::Delete,
        };
        self.backups.iter().map(run).collect()
    }

    /// Deletes the Backups beyond its history, and one that an earlier spec has left waiting.
    fn tidy(&mut self, repository: Option<&str>) {
        let (runs, target) = (self.runs(), &self.spec.target);
        let surplus = schedule::surplus(&runs, self.spec.history_limit.into());
        let goes = |backup: &mut &Backup| {
            let is_outdated =
                backup.phase() == Phase::Pending && !pruning::is_in(backup, target, repository);
            is_outdated || surplus.iter().any(|one| one.name == backup.name_any())
        };
        self.upkeep.extend(self.backups.extract_if(.., goes).map(Write::delete));
    }

    fn start(&self, start: Start, repository: Option<&str>) -> (Write, String, Option<Timestamp>) {
        let (name, target, schedule) =
            (self.backup_name(start.slot), &self.spec.target, self.observed.schedule.name_any());
        let starts_over = start.full && self.spec.manner.method == Method::Incremental;
        let spec = BackupSpec {
            target: target.clone(),
            repository: repository.map(str::to_owned).or(self.spec.repository.clone()),
            manner: if starts_over { Manner::default() } else { self.spec.manner.clone() },
            verify: start.verify,
            deletion_policy: DeletionPolicy::Retain,
        };
        let (mut backup, kind) = (Backup::new(&name, spec), target.kind.to_string());
        let labels = [
            Some((label::SCHEDULE, &*schedule)),
            target.kind.database().map(|_| (label::DATABASE, &*target.name)),
            self.observed.database.as_ref().map(|_| (label::KIND, &*kind)),
        ];
        backup.metadata.labels = Some(objects::labels(labels.into_iter().flatten()));
        (Write::create(&backup), name, start.next)
    }

    fn on_time(&self) -> Verdict {
        let Some(Time(next)) = &self.status.next_run_at else {
            return Verdict::no(
                Reason::Suspended,
                "no backup is taken until spec.suspend is false",
            );
        };
        let Some(repository) = &self.observed.repository else {
            return Verdict::yes(
                Reason::Scheduled,
                format!(
                    "the next snapshot is taken at {next}. Snapshots are deleted with this namespace"
                ),
            );
        };
        let warning = match repository.spec.volume {
            Some(_) => {
                ", which is a volume in this namespace and is destroyed with it: prefer a bucket"
            }
            None => "",
        };
        Verdict::yes(
            Reason::Scheduled,
            format!(
                "the next backup starts at {next}, and goes to {}{warning}",
                repository.name_any()
            ),
        )
    }
}
