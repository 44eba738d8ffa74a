//! The steps of a Restore.
//!
//! A staging database of the Restore's own restores the new volumes and replicates between them.
//! Then one write to the target's record switches to them, and the target's controller does the
//! rest. Until that write, deleting the Restore leaves the target as it was.

use std::collections::BTreeMap;

use holdfast_api::backup::Phase;
use holdfast_api::backup::restore::{Choice, RestoreStatus};
use holdfast_api::condition::{
    self, COMPLETED, HEALTHY, READY, Readiness, Reason, Unready, Verdict,
};
use holdfast_api::database::{AnyDatabase, DatabaseStatus};
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::{self, Ordinal, Record};
use holdfast_api::protocol::volumes::{Kept, VolumeSet};
use holdfast_api::{Restore, fingerprint};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

pub struct View {
    pub restore: Restore,
    pub database: Option<AnyDatabase>,
    pub record_map: RecordMap,
    /// Every Restore of this name's databases.
    pub rivals: Vec<Restore>,
    /// The UIDs of the database's claims that are not being deleted, in all its sets of volumes.
    pub claims: BTreeMap<Ordinal, String>,
    /// The numbers that any claim has in its name, a stranger's too.
    pub taken: Vec<Ordinal>,
    pub staging: Staging,
}

#[derive(Default)]
pub struct Staging {
    /// `None` unless it exists.
    pub status: Option<DatabaseStatus>,
    /// An object that shows that it has not yet stopped and given up its claims.
    pub remnant: Option<String>,
    /// As it was read after that.
    pub record_map: RecordMap,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    CreateStaging {
        first: Ordinal,
        choice: Box<Choice>,
    },
    /// Gives the staging database's claims to the target, and then stops it.
    HandOver,
    Switch(Box<Switch>),
    /// Deletes the staging database, and all that it made and has not handed over.
    CleanUp,
}

/// One write sets the present volumes aside, and puts `record` in force.
#[derive(Debug, PartialEq)]
pub struct Switch {
    pub volumes: VolumeSet,
    pub record: Record,
    pub kept: Kept,
}

#[derive(Debug)]
pub struct Step {
    pub action: Option<Action>,
    /// To be stored once that is done.
    pub status: RestoreStatus,
}

/// A step while it is being worked out, on a database that has data.
struct Draft<'a> {
    view: &'a View,
    name: &'a str,
    database: &'a AnyDatabase,
    record: &'a Record,
    volumes: VolumeSet,
    step: &'a mut Step,
}

/// It acts only on a status that has been stored, so that any step can be repeated.
pub fn next(view: &View, now: Timestamp) -> Step {
    let mut step = Step { action: None, status: view.restore.status.clone().unwrap_or_default() };
    if step.status.phase.is_finished() {
        return Step { action: Some(Action::CleanUp), ..step };
    }
    step.status.progress = None;
    let outcome = Draft::new(view, &mut step).and_then(|mut draft| draft.advance(now));
    Step { status: conclude(view, step.status, outcome, now), ..step }
}

/// The status after a step whose action has failed with `error`.
pub fn after_failure(view: &View, error: &str, now: Timestamp) -> RestoreStatus {
    match view.restore.status.clone().unwrap_or_default() {
        status if status.phase.is_finished() => status,
        status => conclude(view, status, Err(Unready::waiting(Reason::ApplyFailed, error)), now),
    }
}

fn conclude(
    view: &View,
    mut status: RestoreStatus,
    outcome: Readiness<String>,
    now: Timestamp,
) -> RestoreStatus {
    let verdict;
    (status.phase, verdict) = match outcome {
        Ok(message) => (Phase::Completed, Verdict::yes(Reason::Switched, message)),
        Err(Unready::Failed(why)) => (Phase::Failed, Verdict::no(Reason::Failed, why)),
        Err(Unready::Waiting(verdict)) => (status.phase, verdict),
    };
    let generation = view.restore.metadata.generation;
    RestoreStatus {
        observed_generation: generation,
        conditions: vec![verdict.to_condition(COMPLETED, &status.conditions, generation, now)],
        finished_at: status.phase.is_finished().then_some(Time(now)),
        ..status
    }
}

fn switching(message: impl Into<String>) -> Unready {
    Unready::waiting(Reason::Switching, message)
}

impl<'a> Draft<'a> {
    fn new(view: &'a View, step: &'a mut Step) -> Readiness<Self> {
        let (target, record_map) = (&view.restore.spec.target, &view.record_map);
        let waiting = |why: &str| {
            Unready::waiting(
                Reason::WaitingForDatabase,
                format!("the {} {} {why}", target.kind, target.name),
            )
        };
        let database = view.database.as_ref().ok_or_else(|| waiting("does not exist"))?;
        if let Some(state) =
            database.suspension().or(record_map.converting().map(|_| "is being upgraded"))
        {
            return Err(waiting(state));
        }
        let (record, volumes) =
            (record_map.record.as_ref().zip(record_map.volumes)).ok_or_else(|| {
                waiting("has no data to replace: give a new database its data with spec.restore")
            })?;
        Ok(Draft { view, name: &target.name, database, record, volumes, step })
    }

    fn advance(&mut self, now: Timestamp) -> Readiness<String> {
        let (View { restore, record_map, .. }, name, status) =
            (self.view, self.name, &mut self.step.status);
        if record_map.switched_by == restore.uid() {
            status.switched_at.get_or_insert(Time(now));
            return self.arrival();
        }
        if status.switched_at.is_some() {
            return Err(Unready::failed(format!(
                "{name} was switched again before it took writes"
            )));
        }
        let Some(first) =
            status.first_instance.as_ref().and_then(|first| Names(name).ordinal(first))
        else {
            return self.begin();
        };
        let (volumes, record) = match (&restore.spec.undo, &status.origin) {
            (Some(undone), _) => {
                self.kept_before(undone).map(|kept| (kept.volumes, kept.record))?
            }
            (None, None) => return self.prepare(first),
            (None, Some(_)) => self.take_over()?,
        };
        if record.major != self.record.major {
            return Err(Unready::failed(
                "those volumes hold another major version than the database: restore into a new database",
            ));
        }
        self.step.action = Some(Action::Switch(Box::new(self.switch(volumes, record))));
        Err(switching(format!("{name} is moving to the other volumes")))
    }

    /// Waits for the database's earlier Restores, and chooses the volumes.
    fn begin(&mut self) -> Readiness<String> {
        let View { restore, rivals, taken, .. } = self.view;
        let turn = |one: &Restore| {
            let RestoreStatus { phase, switched_at, .. } = one.status.clone().unwrap_or_default();
            // One whose database does not come up must not stand in the way of its own undoing.
            (!phase.is_finished() && switched_at.is_none())
                .then(|| (phase == Phase::Pending, one.creation_timestamp(), one.name_any()))
        };
        if let Some((.., earlier)) =
            rivals.iter().filter_map(turn).min().filter(|(.., name)| *name != restore.name_any())
        {
            return Err(Unready::waiting(
                Reason::WaitingForRestore,
                format!("the Restore {earlier} comes first"),
            ));
        }
        let volumes = match &restore.spec.undo {
            Some(undone) => {
                let kept = self.kept_before(undone)?;
                self.step.status.origin = Some(kept.record.origin);
                kept.volumes
            }
            None => {
                VolumeSet::vacant(self.volumes.first, &[&taken[..], &[self.volumes.first]].concat())
                    .ok_or(Unready::failed(
                        "every number is taken by the claims of earlier restores: delete some",
                    ))?
            }
        };
        let status = &mut self.step.status;
        (status.phase, status.first_instance) =
            (Phase::Running, Some(Names(self.name).instance(volumes.first)));
        Err(Unready::waiting(Reason::Restoring, "it is starting"))
    }

    /// Notes the data's origin once the staging database has checked its volumes.
    fn prepare(&mut self, first: Ordinal) -> Readiness<String> {
        if self.view.staging.status.is_none() {
            self.step.action =
                Some(Action::CreateStaging { first, choice: Box::new(self.choice()?) });
        }
        let its = self.view.staging.status.clone().unwrap_or_default();
        self.step.status.progress = its.progress;
        Err(match condition::find(&its.conditions, HEALTHY) {
            Some(healthy) if healthy.status == "True" => {
                self.step.status.origin = its.origin;
                switching("the new volumes have been checked")
            }
            Some(healthy)
                if matches!(
                    Reason::of(healthy),
                    Some(Reason::RestoreRefused | Reason::CreationFailed)
                ) =>
            {
                Unready::failed(&healthy.message)
            }
            Some(healthy) if Reason::ApplyFailed.is_in(healthy) => {
                Unready::waiting(Reason::ApplyFailed, &healthy.message)
            }
            healthy => Unready::waiting(
                Reason::Restoring,
                healthy.map_or("it is starting", |one| &one.message),
            ),
        })
    }

    /// The spec's, in terms that mean the same to a database of another name.
    fn choice(&self) -> Readiness<Choice> {
        let (mut choice, own) = (
            self.view.restore.spec.choice.clone(),
            self.database.spec.archive().map(str::to_owned),
        );
        if choice.backup.is_none() && choice.file.is_none() {
            // In its own repository, it is clear which history is this database's.
            if choice.source.is_none() && (choice.repository.is_none() || choice.repository == own)
            {
                choice.lineage.get_or_insert(self.record.archive_lineage().into());
            }
            choice.source.get_or_insert(self.name.into());
            let missing = format!(
                "{} has no spec.backup.repository: name a backup or a repository",
                self.name
            );
            choice.repository = Some(choice.repository.or(own).ok_or(Unready::Failed(missing))?);
        }
        Ok(choice)
    }

    /// The staging database's volumes and its last record, once it has stopped.
    fn take_over(&mut self) -> Readiness<(VolumeSet, Record)> {
        let View { staging, claims, .. } = self.view;
        if let Some(object) = &staging.remnant {
            self.step.action = Some(Action::HandOver);
            return Err(switching(format!("waiting for {object} to go")));
        }
        let is_whole = |(volumes, record): &(VolumeSet, Record)| {
            let mut members = record.voters().chain([record.primary]);
            members.all(|member| {
                volumes.contains(member.ordinal) && claims.contains_key(&member.ordinal)
            })
        };
        let prepared = staging.record_map.volumes.zip(staging.record_map.record.clone());
        prepared.filter(is_whole).ok_or(Unready::failed(
            "a new claim, or the record of them, was deleted before the switch",
        ))
    }

    /// The names and the UIDs of a set's claims.
    fn claims_of(&self, volumes: VolumeSet) -> Vec<(String, String)> {
        let own = self.view.claims.iter().filter(|(ordinal, _)| volumes.contains(**ordinal));
        own.map(|(ordinal, uid)| (Names(self.name).instance(*ordinal), uid.clone())).collect()
    }

    /// The set that the Restore `undone` replaced.
    fn kept_before(&self, undone: &str) -> Readiness<Kept> {
        let sets = &self.view.record_map.kept;
        // A name may have been used twice.
        let Some(kept) = sets
            .iter()
            .filter(|kept| kept.replaced_by == undone)
            .max_by_key(|kept| kept.record.generation)
        else {
            let others = Vec::from_iter(sets.iter().map(|kept| kept.replaced_by.as_str()));
            let others = if others.is_empty() { "none".into() } else { others.join(", ") };
            return Err(Unready::failed(format!(
                "no volumes are kept from before the Restore {undone} (those that can be undone: {others})"
            )));
        };
        let present = self.claims_of(kept.volumes);
        match kept.claims.iter().find(|claim| !present.contains(claim)) {
            Some((name, _)) => Err(Unready::failed(format!(
                "the claim {name} has been deleted: restore to a time before {undone} instead"
            ))),
            None => Ok(kept.clone()),
        }
    }

    fn switch(&self, volumes: VolumeSet, record: Record) -> Switch {
        let restore = &self.view.restore;
        let kept = Kept {
            volumes: self.volumes,
            record: self.record.clone(),
            claims: self.claims_of(self.volumes),
            replaced_by: restore.name_any(),
        };
        let record = Record {
            // Above both, so that no write of an agent of the old volumes can succeed.
            generation: record.generation.max(self.record.generation).saturating_add(1),
            switch: Some(record::Switch {
                lineage: format!("{:.12}", fingerprint(restore.uid().unwrap_or_default())),
                parents: [self.record, &record].map(|one| one.archive_lineage().to_owned()).into(),
                unused_archive: None,
            }),
            ..record
        };
        let needs_recovery = restore.spec.undo.is_some() && record.follows_raft();
        Switch {
            volumes,
            record: if needs_recovery { crate::raft::after_undo(record) } else { record },
            kept,
        }
    }

    /// After the switch: whether the database takes writes again.
    fn arrival(&self) -> Readiness<String> {
        let (name, own, status) = (self.name, self.view.restore.name_any(), &self.database.status);
        let is_current = status.lineage.as_deref() == Some(self.record.archive_lineage());
        match condition::find(&status.conditions, READY).filter(|_| is_current) {
            Some(ready) if ready.status == "True" => Ok(format!(
                "{name} runs on the other volumes. To go back: holdfast restore {name} --undo {own}"
            )),
            ready => Err(switching(
                ready.map_or(format!("{name} is starting"), |ready| ready.message.clone()),
            )),
        }
    }
}
