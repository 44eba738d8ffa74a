//! The operator's decisions about one database's pods and volumes, for every engine.

pub mod conditions;
mod disks;
mod durable;
mod health;
pub mod image;
mod recoverable;
mod removal;
mod rollout;
pub mod slots;
pub mod source;
pub mod spread;
pub mod standby;
mod succession;
mod upgrade;
pub mod upgrade_steps;
mod vacating;

use std::time::Duration;

use holdfast_api::database::replication::Mode;
use holdfast_api::names::Names;
use holdfast_api::protocol::record::{Epoch, Ordinal, Record};
use holdfast_api::protocol::{Activity, RecordMap, Report};
use jiff::Timestamp;

pub use disks::disk_pressure;
pub use durable::notices;
pub use health::{Health, health};
pub use recoverable::recoverable;
pub use rollout::{Action, Plan, plan};
use spread::Relocation;
pub use succession::{Announcement, announcement};

/// A database, as observed.
#[derive(Clone, Debug)]
pub struct DatabaseView<'a> {
    pub names: Names<'a>,
    /// The last instance that the database should have.
    pub last: Ordinal,
    pub mode: Mode,
    pub rebuild_after: Duration,
    pub hibernated: bool,
    /// False if the API server is known to refuse the pod that the spec asks for.
    pub can_make_pods: bool,
    pub allow_collation_change: bool,
    /// When the next maintenance window opens, unless restarts are allowed now.
    pub closed_until: Option<Timestamp>,
    /// The image as the spec names it.
    pub image: &'a str,
    /// The revisions of the config and of the passwords that the agents should have.
    pub revision: &'a str,
    pub accounts: &'a str,
    pub record_map: &'a RecordMap,
    /// That of the write Service's route, if it is of the record's lineage, and otherwise 0.
    pub routed_epoch: Epoch,
    /// The wanted instances and any others that exist, by ordinal.
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, Default)]
pub struct Instance {
    pub ordinal: Ordinal,
    pub claim: Option<Pvc>,
    pub pod: Option<Pod>,
    /// For how long its node or its volume has been gone.
    pub lost_for: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Pvc {
    pub deleting: bool,
    /// The spec asks for a smaller volume, or another class.
    pub outdated: bool,
    /// It has never had a volume.
    pub unbound: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub uid: String,
    pub node: Option<String>,
    /// The image that the spec named when the pod was made.
    pub image: String,
    /// The spec now asks for a different pod.
    pub outdated: bool,
    /// Someone has asked for a restart since it was made.
    pub restart_requested: bool,
    pub deleting: bool,
    /// It was evicted or shut down, and will not run again.
    pub finished: bool,
    pub ready: bool,
    /// Whatever its other containers do.
    pub agent_runs: bool,
    /// What keeps it from running, in Kubernetes' words.
    pub problem: Option<String>,
    /// The last warning among its Events or its claim's, while it has not started.
    pub warning: Option<String>,
    /// Its container has been started again, after the kernel killed it for want of memory.
    pub ran_out_of_memory: bool,
    pub relocation: Relocation,
}

impl DatabaseView<'_> {
    pub fn record(&self) -> Option<&Record> {
        self.record_map.record.as_ref()
    }

    pub fn primary(&self) -> Option<&Instance> {
        self.instance(self.record()?.primary.ordinal)
    }

    fn instance(&self, ordinal: Ordinal) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.ordinal == ordinal)
    }

    fn is_primary(&self, instance: &Instance) -> bool {
        self.record().is_some_and(|record| record.primary.ordinal == instance.ordinal)
    }

    /// The report of the agent in the instance's present pod.
    pub fn report(&self, instance: &Instance) -> Option<&Report> {
        let pod = instance.pod.as_ref()?;
        self.record_map.reports.get(&instance.ordinal).filter(|report| report.pod_uid == pod.uid)
    }

    /// The primary's report, while it lets clients in and no commit of theirs has stalled.
    pub fn serving(&self) -> Option<&Report> {
        self.leading().filter(|report| report.activity == Activity::Serving)
    }

    /// The primary's report, while it runs in its role.
    fn leading(&self) -> Option<&Report> {
        let (record, primary) = (self.record()?, self.primary()?);
        let report = self.report(primary)?;
        // A dead primary leaves its last report behind. A live one would not list a replica that lost it.
        let refuted = self.instances.iter().any(|replica| {
            report.streaming.contains(&replica.ordinal)
                && self
                    .report(replica)
                    .is_some_and(|its| its.lost_primary && its.epoch == record.epoch)
        });
        let up = primary.pod.as_ref().is_some_and(|pod| pod.ready);
        let current = record.election.is_none() && report.epoch == record.epoch;
        (up && current && !refuted).then_some(report)
    }

    /// Says that too few voters stream for a commit to be acknowledged. An idle primary has no
    /// stalled commit to notice that by.
    pub fn shortage(&self) -> Option<String> {
        let (report, quorum) = (self.leading()?, self.record()?.quorum());
        let streams = |ordinal: Ordinal| report.streaming.contains(&ordinal);
        let streaming = quorum.voters.iter().filter(|voter| streams(voter.ordinal)).count();
        // etcd records a learner before it votes. A leader that did need it steps down by itself.
        let is_raft = self.record()?.follows_raft();
        if streaming >= if is_raft { quorum.voters.len() / 2 } else { quorum.acks } {
            return None;
        }
        let away =
            self.instances.iter().filter(|one| !self.is_primary(one) && !streams(one.ordinal));
        let away = String::from_iter(away.map(|one| format!("; {}", self.describe(one))));
        Some(format!(
            "writes wait for a replica: a commit needs {}, and {streaming} can acknowledge it{away}",
            quorum.acks
        ))
    }

    /// Whether it is a replica that acknowledges commits, but is too far behind to serve reads.
    pub fn is_stale(&self, instance: &Instance) -> bool {
        self.report(instance).is_some_and(|report| report.stale)
    }

    /// A stale replica is, since the change that would let it catch up must not wait for it.
    pub fn is_ready(&self, instance: &Instance) -> bool {
        if self.standby().is_some() {
            return self.follows(instance);
        }
        let Some(primary) = self.serving() else { return false };
        let streams = primary.streaming.contains(&instance.ordinal)
            && self.report(instance).is_some_and(|report| report.activity == Activity::Streaming);
        let is_up = |pod: &Pod| pod.ready || pod.agent_runs && self.is_stale(instance);
        instance.pod.as_ref().is_some_and(|pod| is_up(pod) && !pod.deleting)
            && (streams || self.is_primary(instance))
    }

    /// Says that an instance may read its indexes wrongly.
    pub fn collation_change(&self, instance: &Instance) -> Option<String> {
        let databases = self.report(instance)?.sorted_otherwise.as_ref()?;
        let name = self.names.instance(instance.ordinal);
        Some(format!(
            "the image of {name} may sort text in another order than the indexes of {databases} have"
        ))
    }

    /// The same, unless the spec allows that.
    fn misreading(&self, instance: &Instance) -> Option<String> {
        self.collation_change(instance).filter(|_| !self.allow_collation_change)
    }

    /// What an instance is doing, or waiting for.
    pub fn state(&self, instance: &Instance) -> String {
        match (&instance.pod, self.report(instance)) {
            (None, _) if self.hibernated => "hibernated".into(),
            (None, _) => "waiting for its pod".into(),
            (Some(pod), _) if pod.deleting => "its pod is being deleted".into(),
            (Some(Pod { problem: Some(problem), warning: Some(cause), .. }), _) => {
                format!("{problem} ({cause})")
            }
            (Some(Pod { problem: Some(problem), .. }), _) => problem.clone(),
            (Some(Pod { warning: Some(cause), .. }), None) => format!("starting ({cause})"),
            (Some(_), None)
                if let Some(why) = self.record_map.unreadable_reports.get(&instance.ordinal) =>
            {
                format!(
                    "its report {why}: delete its pod, so that it gets the operator's own agent"
                )
            }
            (Some(_), None) => "starting".into(),
            (Some(_), Some(report)) if report.message.is_empty() => "starting".into(),
            (Some(_), Some(report)) => {
                let claims_to_be_well =
                    matches!(report.activity, Activity::Serving | Activity::Streaming);
                if claims_to_be_well && !self.is_ready(instance) {
                    format!("not ready (last report: {})", report.message)
                } else {
                    report.message.clone()
                }
            }
        }
    }

    fn list(&self, ordinals: impl Iterator<Item = Ordinal>) -> String {
        Vec::from_iter(ordinals.map(|ordinal| self.names.instance(ordinal))).join(", ")
    }

    fn describe(&self, instance: &Instance) -> String {
        format!("{}: {}", self.names.instance(instance.ordinal), self.state(instance))
    }
}

#[cfg(test)]
mod tests;
