//! The steps of a Backup: it is taken, then drilled, and in the end perhaps deleted.

mod deletion;
mod drill;
mod external;
mod snapshot;
mod taking;

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_api::Backup;
use holdfast_api::backup::snapshot::Note;
use holdfast_api::backup::{BackupStatus, Phase};
use holdfast_api::condition::{
    self, COMPLETED, PRUNED, Readiness, Reason, Unready, VERIFIED, Verdict,
};
use holdfast_api::csi::VolumeSnapshot;
use holdfast_api::database::{AnyDatabase, Kind};
use holdfast_api::names::label;
use holdfast_api::protocol::RecordMap;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::kubernetes::is_deleted;
use crate::repository::Known;
use crate::task_pod;
pub use snapshot::claim_name;

/// A pod that cannot start must not keep its Backup's place for ever.
const START_PATIENCE: Duration = Duration::from_secs(15 * 60);

/// A Backup, and what its [`Stage`] depends on.
pub struct View {
    pub backup: Backup,
    pub database: Option<AnyDatabase>,
    pub record_map: RecordMap,
    /// The one that [`repository_name`] names.
    pub repository: Option<Known>,
    /// The pod of the instance that takes it is ready.
    pub is_instance_ready: bool,
    /// What it has to wait for before it may begin its backup, or its drill.
    pub queued: Option<Verdict>,
    /// What keeps any backup of its external target from starting.
    pub external_obstacle: Option<Verdict>,
    pub pods: BTreeMap<Job, Pod>,
    pub snapshot: Option<VolumeSnapshot>,
    /// The one that [`claim_name`] names.
    pub claim: Option<PersistentVolumeClaim>,
    /// The class for a snapshot of that claim, or why there is none.
    pub snapshot_class: Option<Result<String, String>>,
    /// The operator has rights in some namespaces only.
    pub is_confined: bool,
    pub is_namespace_ending: bool,
    /// Prints a position in a kind's log.
    pub format_offset: fn(Kind, u64) -> String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Taking,
    Drilling,
    Deleting,
    Resting,
}

/// What a pod can do for a Backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    External,
    Drill,
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    SetFinalizer(bool),
    /// Gives it the labels by which its changes wake its database's controller.
    Label,
    Pod(Job, task_pod::Action),
    /// Tells the primary that this pod has been at work in the repository.
    TellPrimary(Job),
    CreateSnapshot,
    AnnotateSnapshot(Box<Note>),
    /// Decides whether the snapshot is deleted with the Backup.
    OwnSnapshot(bool),
    DeleteSnapshot,
}

#[derive(Debug)]
pub struct Step {
    /// In this order.
    pub actions: Vec<Action>,
    /// To be stored once they are done. There is none if they change the Backup itself, or it is free to go.
    pub status: Option<BackupStatus>,
}

pub fn stage(backup: &Backup) -> Stage {
    let drill = backup.status.as_ref().and_then(|status| status.drill.as_ref());
    match backup.phase() {
        Phase::Pending | Phase::Running => Stage::Taking,
        _ if is_deleted(backup) => Stage::Deleting,
        Phase::Completed
            if backup.spec.verify && drill.is_none_or(|drill| !drill.phase.is_finished()) =>
        {
            Stage::Drilling
        }
        Phase::Completed | Phase::Failed => Stage::Resting,
    }
}

/// Until it starts, a Backup that names no Repository follows its database's.
pub fn repository_name<'a>(
    backup: &'a Backup,
    database: Option<&'a AnyDatabase>,
) -> Option<&'a str> {
    match backup.phase() {
        Phase::Pending => backup.spec.repository.as_deref().or_else(|| database?.spec.archive()),
        _ => backup.status.as_ref()?.repository.as_deref(),
    }
}

impl Job {
    pub fn pod_name(self, backup: &Backup) -> String {
        let job = match self {
            Job::External => "backup",
            Job::Drill => "drill",
            Job::Delete => "delete",
        };
        let (target, uid) =
            (backup.spec.target.name.replace('.', "-"), backup.uid().unwrap_or_default());
        format!("{target:.40}-{job}-{uid:.8}")
    }
}

/// A step while it is being worked out.
struct Draft<'a> {
    view: &'a View,
    backup: &'a Backup,
    now: Timestamp,
    status: BackupStatus,
    actions: Vec<Action>,
}

pub fn next(view: &View, now: Timestamp) -> Step {
    let (mut draft, backup) = (Draft::new(view, now), &view.backup);
    if backup.phase().is_finished() {
        draft.dismiss(Job::External);
    }
    if !deletion::keep_finalizer(&mut draft) {
        return Step { actions: draft.actions, status: None };
    }
    if view.database.is_some() && !backup.labels().contains_key(label::KIND) {
        return Step { actions: vec![Action::Label], status: None };
    }
    if backup.phase().is_finished() {
        snapshot::tidy(&mut draft);
    }
    match stage(backup) {
        Stage::Taking => {
            let outcome = match &backup.spec.target.external {
                None if backup.spec.manner.is_snapshot() => snapshot::advance(&mut draft),
                None => taking::advance(&mut draft),
                Some(_) => external::advance(&mut draft),
            };
            draft.conclude(outcome);
        }
        Stage::Drilling => drill::advance(&mut draft),
        Stage::Resting => drill::tidy(&mut draft),
        Stage::Deleting if draft.status.drill.is_some() => drill::tidy(&mut draft),
        Stage::Deleting => deletion::advance(&mut draft),
    }
    let is_released = draft.actions.contains(&Action::SetFinalizer(false));
    Step {
        actions: std::mem::take(&mut draft.actions),
        status: (!is_released).then(|| draft.finish()),
    }
}

/// The status after a step whose actions have failed with `error`. It `is_refusal` if trying again is in vain.
pub fn after_failure(view: &View, error: &str, is_refusal: bool, now: Timestamp) -> BackupStatus {
    let (mut draft, failed) = (Draft::new(view, now), Verdict::no(Reason::ApplyFailed, error));
    match stage(&view.backup) {
        Stage::Taking
            if view.backup.spec.target.external.is_some()
                && view.backup.phase() == Phase::Running =>
        {
            let outcome = external::hindered(&draft, error);
            draft.conclude(Err(outcome));
        }
        Stage::Taking => draft.set(COMPLETED, &failed),
        Stage::Drilling => drill::hindered(&mut draft, failed, is_refusal),
        Stage::Deleting => draft.set(PRUNED, &failed),
        Stage::Resting => {}
    }
    draft.finish()
}

impl<'a> Draft<'a> {
    fn new(view: &'a View, now: Timestamp) -> Self {
        let status = view.backup.status.clone().unwrap_or_default();
        Draft { view, backup: &view.backup, now, status, actions: Vec::new() }
    }

    fn time(&self) -> Option<Time> {
        Some(Time(self.now))
    }

    fn pod(&self, job: Job) -> Option<&'a Pod> {
        self.view.pods.get(&job)
    }

    fn act_on_pod(&mut self, job: Job, action: Option<task_pod::Action>) {
        self.actions.extend(action.map(|action| Action::Pod(job, action)));
    }

    fn dismiss(&mut self, job: Job) {
        self.act_on_pod(job, task_pod::dismissal(self.pod(job), self.now));
    }

    fn run(&mut self, job: Job, inputs: &str, running: Verdict) -> Readiness<String> {
        let (action, outcome) = task_pod::advance(self.pod(job), inputs, running, self.now);
        self.act_on_pod(job, action);
        outcome
    }

    /// The `outcome` of taking the backup says what was stored.
    fn conclude(&mut self, outcome: Readiness<String>) {
        let verdict = match outcome {
            Ok(stored) => {
                self.status.phase = Phase::Completed;
                Verdict::yes(Reason::Stored, stored)
            }
            Err(Unready::Failed(why)) => {
                self.status.phase = Phase::Failed;
                Verdict::no(Reason::Failed, why)
            }
            Err(Unready::Waiting(verdict)) => verdict,
        };
        if self.status.phase.is_finished() {
            self.status.finished_at.get_or_insert(Time(self.now));
        }
        self.set(COMPLETED, &verdict);
    }

    fn set(&mut self, name: &str, verdict: &Verdict) {
        let is_open = name == VERIFIED
            && self.status.drill.as_ref().is_some_and(|drill| !drill.phase.is_finished());
        let convert = if is_open { Verdict::to_unknown } else { Verdict::to_condition };
        let condition = convert(verdict, name, &self.status.conditions, None, self.now);
        condition::set(&mut self.status.conditions, condition);
    }

    fn finish(mut self) -> BackupStatus {
        match deletion::refusal(self.view) {
            Some(refusal) => self.set(PRUNED, &refusal),
            None => self.status.conditions.retain(|one| !Reason::Confined.is_in(one)),
        }
        // What a finished run has found holds for any later spec.
        let generation = self.backup.metadata.generation;
        self.status.conditions.iter_mut().for_each(|one| one.observed_generation = generation);
        BackupStatus { observed_generation: generation, ..self.status }
    }
}
