//! Which of a schedule's volume snapshots have expired.

use holdfast_api::backup::retention::Policy;
use jiff::Timestamp;

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub name: String,
    pub finished_at: Timestamp,
    /// It is ready, and can stand in for earlier ones.
    pub good: bool,
    /// Its Backup or its drill is still running.
    pub pinned: bool,
}

/// Only a later good snapshot makes one needless.
pub fn expired<'a>(snapshots: &'a [Snapshot], policy: &Policy, now: Timestamp) -> Vec<&'a str> {
    let mut good: Vec<_> =
        snapshots.iter().filter(|one| one.good).map(|one| one.finished_at).collect();
    good.sort_unstable_by(|one, other| other.cmp(one));
    let by_count =
        policy.count.map(|count| good.get(usize::from(count).saturating_sub(1)).copied());
    // The last one before the window is what restores its first moment.
    let by_window = policy.window.map(|window| {
        let start = now.checked_sub(window).ok()?;
        good.iter().copied().find(|finished_at| *finished_at <= start)
    });
    let oldest_kept = by_count.into_iter().chain(by_window).min().flatten();
    let is_expired = |one: &&Snapshot| !one.pinned && Some(one.finished_at) < oldest_kept;
    snapshots.iter().filter(is_expired).map(|one| &*one.name).collect()
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    /// One an hour, up to now: `g` is good, `b` is not, and `p` is pinned.
    fn gone(states: &str, count: Option<u16>, hours: Option<i64>) -> String {
        let at = |hour: usize| Timestamp::from_second(hour as i64 * 3600).unwrap();
        let snapshot = |(hour, state): (usize, char)| Snapshot {
            name: hour.to_string(),
            finished_at: at(hour),
            good: state == 'g',
            pinned: state == 'p',
        };
        let snapshots: Vec<_> = states.chars().enumerate().map(snapshot).collect();
        let policy = Policy { count, window: hours.map(SignedDuration::from_hours) };
        expired(&snapshots, &policy, at(states.len())).concat()
    }

    #[test]
    fn only_good_ones_count_and_the_last_of_them_stays() {
        assert_eq!(gone("gggg", Some(2), None), "01");
        assert_eq!(gone("ggbbb", Some(2), None), "");
        assert_eq!(gone("bpgbg", Some(2), None), "0");
        assert_eq!(gone("ggbbb", None, Some(1)), "0");
        assert_eq!(gone("bbb", Some(1), Some(1)), "");
    }

    #[test]
    fn a_window_keeps_the_one_before_it_and_either_rule_is_enough_to_stay() {
        assert_eq!(gone("ggggg", None, Some(2)), "012");
        assert_eq!(gone("ggggg", Some(4), Some(2)), "0");
        assert_eq!(gone("ggggg", Some(1), Some(9)), "");
        assert_eq!(gone("ggggg", None, None), "");
    }
}
