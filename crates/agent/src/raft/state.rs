//! What an agent knows of its member, and the planner's view of the world.

use std::time::Duration;

use holdfast_api::protocol::record::{Cause, Ordinal};
use holdfast_api::protocol::{BackupOutcome, Restart};
use holdfast_engine::etcd::RaftMember;
use holdfast_engine::etcd::proto::Status;
use holdfast_plan::raft::detection::{self, Damage};
use holdfast_plan::raft::upkeep::{self, History, Revisions, Space};
use holdfast_plan::raft::{
    Audit, Beat, Defragmentation, Finding, Lead, Listed, Pulse, Sealed, View,
};
use holdfast_plan::timers::{Stall, Stopwatch};

use super::World;

/// A member with more entries than this to apply answers too late to be of use.
const BACKLOG: u64 = 2500;
/// For how long a hand-over explains a change of leader.
const HAND_OVER: Duration = Duration::from_secs(5);
const DEFRAGMENTATION_PAUSE: Duration = Duration::from_secs(10);
/// The data is compared soon after the members that are well have changed, and then this often.
const AUDIT_DELAY: Duration = Duration::from_secs(5);
const AUDIT_PERIOD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Raft {
    pub run: Run,
    /// Counts the runs, so that an answer from an earlier one is not taken for this one's.
    pub runs: u64,
    pub damage: Damage,
    pub sealed: Option<Sealed>,
    pub handed_over: Option<(Cause, Duration)>,
    pub defragmenting: bool,
    /// When it was last defragmented, and at which revision.
    pub defragmented: Option<(Duration, u64)>,
    revisions: Revisions,
    archive: Stall,
    archive_stalled: Duration,
}

/// What holds for one run of the server.
#[derive(Default)]
pub struct Run {
    /// Unless it is stopped, or is being stopped.
    pub since: Option<Duration>,
    pub quota: u64,
    pub answer: Option<Answer>,
    /// It has never answered, and has other flags than it should.
    pub misconfigured: bool,
    pub leaderless: Stopwatch,
    pub leading: Stopwatch,
    pub finding: Option<Finding>,
    pub duties: Duties,
}

pub struct Answer {
    pub status: Status,
    /// On the leader.
    pub members: Vec<Listed>,
    /// When it was asked for, and when it came.
    pub asked_at: Duration,
    pub came_at: Duration,
}

/// What holds for one time as the leader.
#[derive(Default)]
pub struct Duties {
    pub compacted: u64,
    pub turn: Option<Ordinal>,
    audit: Option<Audit>,
    audit_due: Duration,
    well: Vec<Ordinal>,
}

impl World {
    /// The server is about to be stopped, so its exit is no failure.
    pub fn end_run(&mut self) {
        (self.own.run, self.own.runs) = (Run::default(), self.own.runs + 1);
    }

    pub fn note_server(&mut self, server: &dyn RaftMember) {
        let Some(since) = self.own.run.since else { return };
        if !server.is_running() {
            self.failed_starts += u32::from(self.own.run.answer.is_none());
            self.own.damage.crashes += u32::from(server.last_words().is_some());
            self.end_run();
        } else {
            self.own.damage.note_uptime(self.now - since);
        }
    }

    pub fn note_answer(&mut self, answer: Answer) {
        if self.own.run.answer.as_ref().is_some_and(|last| last.asked_at > answer.asked_at) {
            return;
        }
        let (now, keep, status) = (self.now, self.keep_history(), &answer.status);
        self.own.revisions.note(now, status.revision(), keep);
        let archived = self.archived.offset;
        self.own.archive_stalled =
            self.own.archive.observe(archived, archived < status.revision(), now);
        self.own.run.leaderless.observe(status.leader == 0, now);
        self.own.run.leading.observe(status.is_leader(), now);
        let audit = status
            .is_leader()
            .then(|| Audit { revision: status.revision(), index: status.committed });
        (self.own.run.answer, self.failed_starts) = (Some(answer), 0);
        match audit {
            Some(audit) => self.schedule_audit(audit),
            None => self.own.run.duties = Duties::default(),
        }

        let voters = self.record().map_or(0, |record| record.voters().count() + 1);
        let outvoted = self.with_view(|view| {
            view.me.finding.is_some_and(|mine| upkeep::is_outvoted(mine, view.peers, voters))
        });
        if outvoted && !std::mem::replace(&mut self.own.damage.outvoted, true) {
            tracing::error!("this member's data differs from the majority's, so it is replaced");
        }
    }

    fn schedule_audit(&mut self, audit: Audit) {
        let well = self.with_view(|view| view.followers());
        let duties = &mut self.own.run.duties;
        if duties.well != well {
            (duties.well, duties.audit_due) = (well, self.now + AUDIT_DELAY);
        } else if self.now >= duties.audit_due && well.len() >= 2 {
            (duties.audit, duties.audit_due) = (Some(audit), self.now + AUDIT_PERIOD);
        }
    }

    fn keep_history(&self) -> Duration {
        self.config.keep_history_millis.map_or(Duration::MAX, Duration::from_millis)
    }

    /// The server's last answer, unless that is old or its disk takes no writes.
    fn answer(&self) -> Option<&Answer> {
        let after = self.config.failover_after();
        let recent =
            self.own.run.answer.as_ref().filter(|answer| self.now - answer.came_at < after);
        recent.filter(|_| !self.disk_stalls())
    }

    pub fn status(&self) -> Option<&Status> {
        self.answer().map(|answer| &answer.status)
    }

    fn space(&self, status: &Status) -> Space {
        Space { size: status.size, in_use: status.size_in_use, quota: self.own.run.quota }
    }

    pub fn pulse(&self) -> Option<Pulse> {
        let status = self.status()?;
        Some(Pulse {
            term: status.term,
            has_leader: status.leader != 0,
            learner: status.learner,
            current: status.committed.saturating_sub(status.applied) < BACKLOG,
            full: self.space(status).is_full(),
            version: status.version.parse().ok()?,
        })
    }

    pub fn is_broken(&self) -> bool {
        self.own.damage.is_fatal(self.failed_starts, self.own.run.since.is_some())
    }

    fn defragmentation(&self) -> Defragmentation {
        let is_running = |outcome: &BackupOutcome| matches!(outcome, BackupOutcome::Running(_));
        let backing_up =
            self.progress.measured.is_some() || self.progress.backups.values().any(is_running);
        let last = self.own.defragmented;
        let rested = last.is_none_or(|(at, _)| self.now - at >= DEFRAGMENTATION_PAUSE);
        let wants = |status: &Status| {
            let leads = self.heard().filter_map(|heartbeat| heartbeat.beat.lead.as_ref());
            let compacted =
                leads.map(|lead| lead.compacted).fold(self.own.run.duties.compacted, u64::max);
            let compacted_since =
                compacted >= status.revision() && last.is_none_or(|(_, at)| at < compacted);
            self.space(status).wants_defragmentation(status.has_no_space(), compacted_since)
        };
        match self.status() {
            _ if self.own.defragmenting => Defragmentation::Running,
            Some(status) if rested && !backing_up && wants(status) => Defragmentation::Wanted,
            _ => Defragmentation::Needless,
        }
    }

    pub fn beat(&self) -> Beat {
        let Duties { compacted, turn, audit, .. } = self.own.run.duties;
        let lead = |Answer { status, members, .. }: &Answer| Lead {
            members: members.clone(),
            index: status.applied,
            no_space: status.has_no_space(),
            compacted,
            turn,
            audit,
        };
        Beat {
            member: self.me(),
            generation: self.record().map_or(0, |record| record.generation),
            volume: self.content(),
            seat: self.volume.seat,
            pulse: self.pulse(),
            broken: self.is_broken(),
            disk_stalls: self.disk_stalls(),
            leaving: self.leaving,
            defragmentation: self.defragmentation(),
            finding: self.own.run.finding,
            sealed: self.own.sealed,
            handed_over: self
                .own
                .handed_over
                .filter(|(_, at)| self.now - *at < HAND_OVER)
                .map(|(cause, _)| cause),
            lead: self.answer().filter(|answer| answer.status.is_leader()).map(lead),
        }
    }

    fn compactable(&self) -> Option<u64> {
        let status = self.status()?;
        History {
            revisions: &self.own.revisions,
            now: self.now,
            keep: self.keep_history(),
            latest: status.revision(),
            compacted: self.own.run.duties.compacted,
            archived: self.config.archive.as_ref().map(|_| self.archived.offset),
            archive_stalled: self.own.archive_stalled,
            space: self.space(status),
            no_space: status.has_no_space(),
        }
        .compactable()
    }

    pub fn with_view<T>(&self, look: impl FnOnce(&View) -> T) -> T {
        let peers: Vec<_> = self.heard().map(|heartbeat| heartbeat.beat.clone()).collect();
        let silence = self.own.run.answer.as_ref().map(|answer| self.now - answer.came_at);
        look(&View {
            me: &self.beat(),
            record: self.record(),
            stored: self.stored,
            request: self.record_map.request,
            peers: &peers,
            instances: &self.config.instances,
            existing: &self.config.peers,
            doomed: &self.config.doomed,
            can_bootstrap: self.config.bootstrap.is_some(),
            running: self.own.run.since.is_some(),
            hung: detection::is_hung(silence, self.own.run.misconfigured),
            restart_pending: self.progress.restart != Restart::NotNeeded,
            patient: self.claim_age() < 2 * self.config.failover_after(),
            compactable: self.compactable(),
        })
    }
}
