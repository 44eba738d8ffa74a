//! When a schedule takes a backup, which backups it drills, and which Backup objects it forgets.

mod timetable;

use holdfast_api::backup::Phase;
use holdfast_api::backup::schedule::LastDrill;
use jiff::{SignedDuration, Timestamp};

pub use timetable::Timetable;

const FAILURES_SHOWN: usize = 3;
/// Only its object tells retention that a stored backup has failed its drill.
const FAILED_DRILLS_KEPT: usize = 100;

/// One of a schedule's Backup objects.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub name: String,
    pub phase: Phase,
    pub awaits_drill: bool,
    pub failed_drill: bool,
    /// Deleting the object would delete what it stored.
    pub deletes_data: bool,
}

pub struct Schedule<'a> {
    pub timetable: &'a Timetable,
    pub now: Timestamp,
    /// The slot that is due next, as it was last planned.
    pub next: Option<Timestamp>,
    /// Oldest first.
    pub runs: &'a [Run],
    /// `None` if it runs no drills.
    pub verify_every: Option<SignedDuration>,
    pub last_drill: Option<&'a LastDrill>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    /// A slot is due, and this Backup has not finished.
    WaitFor(String),
    Start(Start),
}

#[derive(Debug, PartialEq)]
pub struct Start {
    pub slot: Timestamp,
    /// The slot after it. Those that have passed meanwhile are covered by this run.
    pub next: Option<Timestamp>,
    pub verify: bool,
    /// It must not build on earlier backups, which may be what went wrong.
    pub full: bool,
}

impl Schedule<'_> {
    pub fn step(&self) -> Step {
        let Some(slot) = self.next.filter(|slot| *slot <= self.now) else { return Step::Rest };
        if let Some(unfinished) = self.runs.iter().find(|run| !run.phase.is_finished()) {
            return Step::WaitFor(unfinished.name.clone());
        }
        let next = self.timetable.after(self.now);
        let passed = self.last_drill.filter(|drill| drill.passed);
        // If it waited for the next slot, would the last drill be too old by then?
        let is_due = |every: SignedDuration| {
            passed
                .zip(next)
                .is_none_or(|(drill, next)| next.duration_since(drill.backup_created_at.0) > every)
        };
        let drilling = self.runs.iter().any(|run| run.awaits_drill);
        let failed = self.runs.last().is_some_and(|run| run.phase == Phase::Failed);
        Step::Start(Start {
            slot,
            next,
            verify: !drilling && self.verify_every.is_some_and(is_due),
            full: failed || self.last_drill.is_some() && passed.is_none() && !drilling,
        })
    }
}

/// The finished runs beyond the history that is kept. `runs` are oldest first.
pub fn surplus(runs: &[Run], history_limit: usize) -> Vec<&Run> {
    let beyond = |phase: Phase, failed_drill: bool, limit: usize| {
        let alike = runs
            .iter()
            .rev()
            .filter(move |run| run.phase == phase && run.failed_drill == failed_drill);
        alike.skip(limit).filter(|run| !run.awaits_drill && !run.deletes_data)
    };
    beyond(Phase::Completed, false, history_limit)
        .chain(beyond(Phase::Completed, true, FAILED_DRILLS_KEPT))
        .chain(beyond(Phase::Failed, false, FAILURES_SHOWN))
        .collect()
}

#[cfg(test)]
mod tests;
