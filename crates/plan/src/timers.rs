//! Turning observations into suspicion. Times are durations since any fixed moment.

use std::collections::VecDeque;
use std::time::Duration;

/// Measures how long a condition has held without a break.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch(Option<Duration>);

impl Stopwatch {
    /// Notes whether the condition holds at `now`, and returns for how long it has.
    pub fn observe(&mut self, holds: bool, now: Duration) -> Duration {
        self.0 = holds.then(|| self.0.unwrap_or(now));
        self.length(now)
    }

    pub fn length(&self, now: Duration) -> Duration {
        self.0.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }
}

/// Measures how long a position has stood still while there was work for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stall {
    position: u64,
    stopwatch: Stopwatch,
}

impl Stall {
    pub fn observe(&mut self, position: u64, has_work: bool, now: Duration) -> Duration {
        if std::mem::replace(&mut self.position, position) != position {
            self.stopwatch = Stopwatch::default();
        }
        self.stopwatch.observe(has_work, now)
    }
}

/// Measures for how long the primary has had something that a replica has yet to apply.
#[derive(Clone, Debug, Default)]
pub struct Lag {
    /// The positions that are still ahead, and when each was first heard of.
    ahead: VecDeque<(u64, Duration)>,
    caught_up_at: Option<Duration>,
}

impl Lag {
    const MOST_NOTED: usize = 1024;

    pub fn observe(&mut self, primary: u64, applied: u64, now: Duration) -> Duration {
        let passed = self.ahead.iter().take_while(|(position, _)| *position <= applied).last();
        let passed = if applied >= primary { Some(now) } else { passed.map(|(_, at)| *at) };
        self.caught_up_at = passed.or(self.caught_up_at);
        // A later primary may lack the end of the last one's log.
        self.ahead.retain(|(position, _)| (applied + 1..=primary).contains(position));
        if primary > self.ahead.back().map_or(applied, |(last, _)| *last) {
            self.ahead.push_back((primary, now));
        }
        if self.ahead.len() > Self::MOST_NOTED {
            self.ahead = self.ahead.iter().copied().step_by(2).collect();
        }
        self.ahead.front().map_or(Duration::ZERO, |(_, since)| now.saturating_sub(*since))
    }

    /// The latest time at which the primary was heard to have no more than the replica has now.
    pub fn caught_up_at(&self) -> Option<Duration> {
        self.caught_up_at
    }
}

/// A clock that stands still while its own process does, so that a stalled agent blames nobody.
#[derive(Clone, Copy, Debug, Default)]
pub struct AwakeClock {
    last_reading: Duration,
    awake: Duration,
}

impl AwakeClock {
    /// The clock must be read more often than this: a longer gap counts only this much.
    pub const LONGEST_TICK: Duration = Duration::from_millis(200);

    pub fn read(&mut self, real: Duration) -> Duration {
        self.awake += real.saturating_sub(self.last_reading).min(Self::LONGEST_TICK);
        self.last_reading = real;
        self.awake
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn slow_progress_is_not_a_stall() {
        let mut stall = Stall::default();
        let seen =
            [(1, true, 0), (1, true, 900), (2, true, 1000), (2, true, 3000), (2, false, 3100)];
        let lengths =
            seen.map(|(position, has_work, now)| stall.observe(position, has_work, ms(now)));
        assert_eq!(lengths, [0, 900, 0, 2000, 0].map(ms));
    }

    #[test]
    fn lag_is_the_age_of_the_oldest_write_that_is_missing() {
        let mut lag = Lag::default();
        let seen =
            [(5, 5, 0), (7, 5, 1000), (9, 5, 2000), (9, 7, 5000), (8, 7, 6000), (8, 8, 9000)];
        let lags = seen.map(|(primary, applied, now)| lag.observe(primary, applied, ms(now)));
        assert_eq!(lags, [0, 0, 1000, 3000, 0, 0].map(ms));
        let long = (10..9999).map(|at| lag.observe(at, 8, ms(1000 * at))).last();
        assert!(long == Some(ms(9_988_000)) && lag.ahead.len() <= Lag::MOST_NOTED);
    }

    #[test]
    fn a_pause_of_the_agent_does_not_count() {
        let mut clock = AwakeClock::default();
        assert_eq!(
            [100, 200, 60_000, 60_100].map(|real| clock.read(ms(real))),
            [100, 200, 400, 500].map(ms)
        );
    }
}
