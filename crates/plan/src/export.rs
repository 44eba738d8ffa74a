//! The names of an EtcdBackup's periodic snapshots, and which of them have expired.

use jiff::Timestamp;
use jiff::civil::DateTime;

const TIME: &str = "%Y-%m-%d-%H:%M:%S";

pub fn name(stem: &str, revision: u64, now: Timestamp) -> String {
    format!("{stem}_v{revision}_{}", now.strftime(TIME))
}

/// A restore can take the revision back, so the time comes first.
fn age(stem: &str, name: &str) -> Option<(DateTime, u64)> {
    let (revision, time) = name.strip_prefix(stem)?.strip_prefix("_v")?.split_once('_')?;
    let is_number = revision.bytes().all(|digit| digit.is_ascii_digit());
    DateTime::strptime(TIME, time).ok().zip(revision.parse().ok().filter(|_| is_number))
}

/// Those of `names` beyond the newest `keep`. The `latest` counts as the newest, whatever the clocks say.
pub fn expired<'a>(stem: &str, names: &'a [String], latest: &str, keep: u32) -> Vec<&'a str> {
    let others = names.iter().filter(|name| *name != latest);
    let mut aged =
        Vec::from_iter(others.filter_map(|name| Some((age(stem, name)?, name.as_str()))));
    aged.sort();
    aged.into_iter().rev().skip((keep as usize).saturating_sub(1)).map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_by_time_expire_and_nothing_that_only_starts_alike() {
        let latest = name("etcd", 5, "2026-03-01T09:30:05Z".parse().unwrap());
        assert_eq!(latest, "etcd_v5_2026-03-01-09:30:05");
        let names = [
            "etcd_v9_2026-01-01-00:00:00",
            "etcd_v10_2026-01-02-00:00:00",
            "etcd_v2_2027-01-01-00:00:00",
            "etcd",
            "etcd-prod_v1_2020-01-01-00:00:00",
            "etcd_v1_2020-01-01-00:00:00.keep",
            "etcd_v2_v1_2020-01-01-00:00:00",
            &latest,
        ]
        .map(String::from);
        assert_eq!(expired("etcd", &names, &latest, 3), [&names[0]]);
        assert_eq!(expired("etcd", &names, &latest, 1), [&names[2], &names[1], &names[0]]);
    }
}
