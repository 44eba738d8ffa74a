//! Which logical backups have expired. Each stands alone, and only its own schedule's rules count.

use std::collections::BTreeSet;

use holdfast_api::backup::retention::Rules;

use super::window_start;
use crate::recovery::Base;

/// Their IDs. A schedule's newest good one stays, and so does any that no present schedule took.
pub(super) fn expired<'a>(
    dumps: impl Iterator<Item = &'a Base>,
    rules: &Rules,
) -> BTreeSet<&'a String> {
    let mut dumps: Vec<_> = dumps.filter(|dump| dump.finished_at <= rules.now).collect();
    dumps.sort_by_key(|dump| std::cmp::Reverse(dump.finished_at));
    let mut expired = BTreeSet::new();
    for (name, policy) in &rules.dump_policies {
        let start = window_start(policy, rules);
        if start.is_none() && policy.count.is_none() {
            continue;
        }
        let mut wanted = policy.count.unwrap_or(1).max(1);
        for dump in dumps.iter().filter(|dump| dump.schedule.as_ref() == Some(name)) {
            if wanted > 0 {
                wanted -= u16::from(!rules.doubtful.contains(&dump.id));
            } else if start.is_none_or(|start| dump.finished_at < start)
                && !rules.pinned.contains(&dump.id)
            {
                expired.insert(&dump.id);
            }
        }
    }
    expired
}

#[cfg(test)]
mod tests {
    use holdfast_api::backup::retention::Policy;
    use jiff::{SignedDuration, Timestamp};

    use super::*;

    fn expiring(count: Option<u16>, window: Option<i64>, doubtful: &[&str]) -> Vec<String> {
        let dump = |second: i64| Base {
            id: second.to_string(),
            finished_at: Timestamp::from_second(second).unwrap(),
            schedule: (second > 1).then(|| "s".into()),
            ..Base::default()
        };
        let policy = Policy { count, window: window.map(SignedDuration::from_secs) };
        let rules = Rules {
            now: Timestamp::from_second(100).unwrap(),
            dump_policies: [("s".into(), policy)].into(),
            doubtful: doubtful.iter().map(|id| id.to_string()).collect(),
            ..Rules::default()
        };
        expired([1, 2, 3, 4, 5].map(dump).iter(), &rules).into_iter().cloned().collect()
    }

    #[test]
    fn a_schedule_expires_only_its_own_and_keeps_a_good_one() {
        assert_eq!(expiring(Some(2), None, &[]), ["2", "3"]);
        assert_eq!(expiring(Some(2), None, &["5"]), ["2"]);
        assert_eq!(expiring(Some(1), Some(97), &[]), ["2"]);
        assert_eq!(expiring(None, Some(1), &[]), ["2", "3", "4"]);
        assert!(expiring(None, None, &[]).is_empty());
    }
}
