//! Whether a replica's data is recent enough to be read.

use std::time::Duration;

use crate::timers::Lag;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Freshness {
    /// It has just started, and its data may be of any age.
    #[default]
    Unproven,
    Fresh,
    Stale,
}

#[derive(Default)]
pub struct FreshnessWatch {
    pub verdict: Freshness,
    lag: Lag,
    since: Option<Duration>,
}

impl FreshnessWatch {
    /// A stale replica must come within half of the `limit`, so that it does not go in and out.
    pub fn observe(&mut self, primary: u64, applied: u64, now: Duration, limit: Duration) {
        self.lag.observe(primary, applied, now);
        let since = *self.since.get_or_insert(now);
        let age = now - self.lag.caught_up_at().unwrap_or(since);
        self.verdict = match self.verdict {
            _ if age > limit => Freshness::Stale,
            Freshness::Stale if age > limit / 2 => Freshness::Stale,
            verdict if self.lag.caught_up_at().is_none() => verdict,
            _ => Freshness::Fresh,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::Freshness::{Fresh, Stale, Unproven};
    use super::*;

    fn verdicts<const N: usize>(seen: [(u64, u64, u64); N]) -> [Freshness; N] {
        let mut watch = FreshnessWatch::default();
        seen.map(|(primary, applied, now)| {
            watch.observe(primary, applied, Duration::from_secs(now), Duration::from_secs(60));
            watch.verdict
        })
    }

    #[test]
    fn a_replica_serves_reads_only_once_it_has_what_the_primary_had() {
        assert_eq!(verdicts([(9, 1, 0), (9, 8, 50), (10, 9, 55)]), [Unproven, Unproven, Fresh]);
        assert_eq!(verdicts([(9, 1, 0), (9, 8, 61), (9, 9, 70)]), [Unproven, Stale, Fresh]);
    }

    #[test]
    fn it_leaves_at_the_limit_and_returns_at_half_of_that() {
        let seen = [(1, 1, 0), (2, 1, 20), (3, 1, 50), (3, 1, 61), (3, 2, 62), (4, 3, 63)];
        assert_eq!(verdicts(seen), [Fresh, Fresh, Fresh, Stale, Stale, Fresh]);
    }

    #[test]
    fn the_time_in_which_it_heard_nothing_counts() {
        assert_eq!(verdicts([(1, 1, 0), (900, 2, 3600)]), [Fresh, Stale]);
    }
}
