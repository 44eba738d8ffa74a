//! How one look at an object has gone, and when the next is due.

use std::time::Duration;

use anyhow::Result;
use holdfast_plan::kubernetes::age;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::kube_api::is_race;

/// The pause after a failure grows by half with each that follows, from the first of these to the second.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];

/// By default, only a change brings another.
#[derive(Default)]
pub struct Round {
    /// For what no watch tells of. A failure puts this off.
    poll: Option<Duration>,
    /// For what the passing of time changes. Nothing puts this off.
    due: Option<Duration>,
    pub failure: Option<anyhow::Error>,
}

impl Round {
    pub fn polling(pause: impl Into<Option<Duration>>) -> Self {
        Round { poll: pause.into(), ..Round::default() }
    }

    pub fn due_in(self, pause: impl Into<Option<Duration>>) -> Self {
        Round { due: self.due.into_iter().chain(pause.into()).min(), ..self }
    }

    pub fn due_at(self, time: Option<Timestamp>, now: Timestamp) -> Self {
        self.due_in(time.map(|time| time.duration_since(now).try_into().unwrap_or_default()))
    }

    /// Takes in the `outcome` of some writes.
    pub fn after(self, outcome: Result<()>) -> Self {
        match outcome {
            Err(error) if is_race(&error) => self.due_in(Duration::ZERO),
            // Whoever runs the round logs its first failure.
            Err(error) if self.failure.is_some() => {
                tracing::warn!("{error:#}");
                self
            }
            outcome => Round { failure: self.failure.or(outcome.err()), ..self },
        }
    }

    pub(super) fn pause(&self, failures_in_a_row: u32) -> Option<Duration> {
        let back_off = failures_in_a_row.checked_sub(1).map(|earlier| {
            BACK_OFF[0].mul_f64(1.5f64.powi(earlier.min(20).cast_signed())).min(BACK_OFF[1])
        });
        back_off.or(self.poll).into_iter().chain(self.due).min()
    }
}

/// How soon to look again at a run that goes on. The longer it has taken, the less a second matters.
pub fn pace(since: Option<&Time>, now: Timestamp) -> Duration {
    (age(since, now).unwrap_or_default() / 20)
        .clamp(Duration::from_millis(500), Duration::from_secs(15))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_put_off_a_poll_but_no_deadline() {
        let seconds =
            |round: &Round, failures| round.pause(failures).map(|pause| pause.as_secs_f64());
        let polling = Round::polling(Duration::from_secs(2));
        assert_eq!(
            [0, 1, 2, 5, u32::MAX].map(|count| seconds(&polling, count)),
            [2.0, 0.5, 0.75, 2.53125, 60.0].map(Some)
        );
        assert_eq!(seconds(&polling.due_in(Duration::from_secs(9)), 30), Some(9.0));
        assert_eq!(seconds(&Round::default(), 0), None);
    }
}
