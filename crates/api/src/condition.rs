//! Conditions, as every kind's status has them.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub use crate::reason::Reason;

pub const READY: &str = "Ready";
pub const HEALTHY: &str = "Healthy";
pub const DURABLE: &str = "Durable";
pub const RECOVERABLE: &str = "Recoverable";
pub const PROGRESSING: &str = "Progressing";
pub const DISK_PRESSURE: &str = "DiskPressure";
pub const FOLLOWING: &str = "Following";
pub const SLOTS_SYNCED: &str = "SlotsSynced";
pub const COMPLETED: &str = "Completed";
pub const VERIFIED: &str = "Verified";
pub const PRUNED: &str = "Pruned";
pub const AVAILABLE: &str = "Available";
pub const DEGRADED: &str = "Degraded";
pub const UPGRADEABLE: &str = "Upgradeable";

/// Whether something holds, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub holds: bool,
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: Reason, message: impl Into<String>) -> Self {
        Verdict { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: Reason, message: impl Into<String>) -> Self {
        Verdict { holds: false, reason, message: message.into() }
    }

    /// The condition `name`. It keeps its time in `previous` unless its status changed.
    pub fn to_condition(
        &self,
        name: &str,
        previous: &[Condition],
        generation: Option<i64>,
        now: Timestamp,
    ) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        self.with_status(status, name, previous, generation, now)
    }

    /// The same for a question that is still open.
    pub fn to_unknown(
        &self,
        name: &str,
        previous: &[Condition],
        generation: Option<i64>,
        now: Timestamp,
    ) -> Condition {
        self.with_status("Unknown", name, previous, generation, now)
    }

    fn with_status(
        &self,
        status: &str,
        name: &str,
        previous: &[Condition],
        generation: Option<i64>,
        now: Timestamp,
    ) -> Condition {
        let unchanged = find(previous, name).filter(|old| old.status == status);
        Condition {
            type_: name.into(),
            status: status.into(),
            reason: self.reason.name().into(),
            message: self.message.clone(),
            observed_generation: generation,
            last_transition_time: unchanged
                .map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    }
}

/// Something that is ready, or why it is not.
pub type Readiness<T> = Result<T, Unready>;

#[derive(Clone, Debug, PartialEq)]
pub enum Unready {
    /// It may yet become ready.
    Waiting(Verdict),
    /// This try is over, for this cause.
    Failed(String),
}

impl Unready {
    pub fn waiting(reason: Reason, message: impl Into<String>) -> Self {
        Unready::Waiting(Verdict::no(reason, message))
    }

    pub fn failed(why: impl Into<String>) -> Self {
        Unready::Failed(why.into())
    }

    /// `failure` is the reason to give if it has failed.
    pub fn into_verdict(self, failure: Reason) -> Verdict {
        match self {
            Unready::Waiting(verdict) => verdict,
            Unready::Failed(why) => Verdict::no(failure, why),
        }
    }
}

impl From<Verdict> for Unready {
    fn from(verdict: Verdict) -> Self {
        Unready::Waiting(verdict)
    }
}

/// The reason of the condition `name`.
pub fn reason(conditions: &[Condition], name: &str) -> Option<Reason> {
    Reason::of(find(conditions, name)?)
}

/// The verdict that a `condition` still gives, if it has one of these reasons.
pub fn standing(condition: Option<&Condition>, reasons: &[Reason]) -> Option<Verdict> {
    let reason = Reason::of(condition?).filter(|reason| reasons.contains(reason))?;
    Some(Verdict::no(reason, &condition?.message))
}

pub fn find<'a>(conditions: &'a [Condition], name: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == name)
}

/// Replaces the condition of the same type, or adds it.
pub fn set(conditions: &mut Vec<Condition>, condition: Condition) {
    match conditions.iter_mut().find(|old| old.type_ == condition.type_) {
        Some(old) => *old = condition,
        None => conditions.push(condition),
    }
}

pub fn is_true(conditions: &[Condition], name: &str) -> bool {
    find(conditions, name).is_some_and(|condition| condition.status == "True")
}
