//! The life of a pod that does one short job.

use std::time::Duration;

use holdfast_api::condition::{Condition, Readiness, Unready, Verdict};
use holdfast_api::names::annotation;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use kube::ResourceExt;
use serde::de::DeserializeOwned;

use crate::kubernetes::{age, is_deleted, pod};

pub const CONTAINER: &str = "errand";

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// With a fingerprint of all that the outcome depends on.
    Start(String),
    Dismiss,
}

/// How its container ended, once it has.
pub fn ending(pod: &Pod) -> Option<&ContainerStateTerminated> {
    pod::container_status(pod, CONTAINER)?.state.as_ref()?.terminated.as_ref()
}

/// What gets a pod for these `inputs` under way, and its termination message once it has succeeded.
/// Until then the verdict is `running`, with whatever keeps the pod from that.
pub fn advance(
    live: Option<&Pod>,
    inputs: &str,
    mut running: Verdict,
    now: Timestamp,
) -> (Option<Action>, Readiness<String>) {
    let Some(pod) = live else { return (Some(Action::Start(inputs.into())), Err(running.into())) };
    let ended = ending(pod);
    let has_succeeded = ended.is_some_and(|ended| ended.exit_code == 0);
    let is_outdated = pod.annotations().get(annotation::REVISION).is_none_or(|own| own != inputs);
    // A pod that was evicted or deleted has found out nothing, unless it had finished.
    let is_disrupted = is_deleted(pod)
        || pod::is_evicted(pod)
        || pod::condition(pod, "DisruptionTarget").is_some_and(|one| one.status == "True");
    if is_outdated
        || is_disrupted && !has_succeeded
        || ended.is_none() && pod::phase(pod) == "Failed"
    {
        return (dismissal(live, now), Err(running.into()));
    }
    let outcome = match ended.and_then(|ended| ended.message.as_ref().or(ended.reason.as_ref())) {
        Some(message) if has_succeeded => Ok(message.clone()),
        Some(why) => Err(Unready::failed(why.trim())),
        None => {
            running.message.extend(pod::problem(pod).map(|why| format!(": {why}")));
            Err(running.into())
        }
    };
    (None, outcome)
}

/// The JSON in a termination message.
pub fn answer<T: DeserializeOwned>(message: String) -> Readiness<T> {
    serde_json::from_str(&message)
        .map_err(|error| Unready::failed(format!("its pod's answer cannot be read ({error})")))
}

pub fn dismissal(live: Option<&Pod>, now: Timestamp) -> Option<Action> {
    // On a lost node, one that someone else has deleted never ends.
    let overdue = age(live?.metadata.deletion_timestamp.as_ref(), now);
    overdue.is_none_or(|overdue| overdue > Duration::from_secs(10)).then_some(Action::Dismiss)
}

/// The finished pod is the timer for the next try, which comes later the longer `failing` has stood.
pub fn repetition(
    live: Option<&Pod>,
    failing: Option<&Condition>,
    now: Timestamp,
) -> Option<Action> {
    let failing_for = age(failing.map(|condition| &condition.last_transition_time), now);
    let pause = (failing_for.unwrap_or_default() / 4)
        .clamp(Duration::from_secs(10), Duration::from_secs(600));
    dismissal(live, now)
        .filter(|_| age(live.and_then(|pod| ending(pod)?.finished_at.as_ref()), now) > Some(pause))
}
