//! When an archive gets a new base backup although one leads up to its log, and which to drill.

use jiff::{SignedDuration, Timestamp};

use super::Base;

const WEEK: SignedDuration = SignedDuration::from_hours(7 * 24);
/// A weekly schedule gets to take its own first.
const SLACK: SignedDuration = SignedDuration::from_hours(1);
/// Less stored log than this is replayed in moments, however small the backup is.
const LEAST_LOG_BYTES: u64 = 256 << 20;
/// Bounds the backups that changes outside the log can cause.
const MOST_IN_AN_HOUR: usize = 10;

/// The backups of a database's history, by their [`Base::recency`].
#[derive(Clone, Copy)]
pub struct Backups<'a>(pub &'a [Base]);

impl<'a> Backups<'a> {
    /// How much stored log may follow the newest backup before that outweighs it.
    pub fn log_allowance(self) -> u64 {
        let in_chain = |base: &&Base| {
            self.0.last().is_some_and(|last| last.id == base.id || last.parents.contains(&base.id))
        };
        let bytes = self.0.iter().filter(in_chain).map(|base| base.stored_bytes);
        bytes.fold(0, u64::saturating_add).max(LEAST_LOG_BYTES)
    }

    pub fn need_another(self, log_bytes: u64, now: Timestamp) -> bool {
        let Some(newest) = self.0.last() else { return true };
        let has_failed = |base: &Base| {
            (base.id == newest.id || newest.parents.contains(&base.id))
                && base.drilled_at.is_some()
                && !base.is_sound()
        };
        let failed = self.0.iter().position(has_failed).filter(|_| !newest.is_sound());
        // Where two in a row are damaged, so is the database, and a third would be no better.
        let failed_alone = failed.is_some_and(|at| self.0[..at].last().is_none_or(Base::is_sound));
        failed_alone
            || log_bytes > self.log_allowance()
            || now.duration_since(newest.finished_at) > WEEK + SLACK
    }

    pub fn are_frequent(self, now: Timestamp) -> bool {
        let is_recent = |base: &Base| now.duration_since(base.finished_at).as_hours() < 1;
        self.0.iter().nth_back(MOST_IN_AN_HOUR - 1).is_some_and(is_recent)
    }

    /// The newest, unless one has passed a drill within a week and none since was damaged.
    pub fn to_drill(self, now: Timestamp) -> Option<&'a Base> {
        let since_damage = self.0.iter().rev().take_while(|base| base.is_sound());
        let proven_at = since_damage.filter_map(Base::proven_at).max();
        let is_due = proven_at.is_none_or(|time| now.duration_since(time) >= WEEK - SLACK);
        self.0.last().filter(|newest| is_due && newest.is_sound() && newest.drilled_at.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 24 * 3600).unwrap()
    }

    fn taken(number: i64) -> Base {
        Base { id: number.to_string(), finished_at: day(number), ..Base::default() }
    }

    fn proven(number: i64) -> Base {
        Base { drilled_at: Some(day(number)), ..taken(number) }
    }

    fn failed(number: i64) -> Base {
        Base { damage: Some("a part is missing".into()), ..proven(number) }
    }

    #[test]
    fn a_backup_is_renewed_after_a_week_or_once_the_log_outweighs_its_chain() {
        let small = [taken(0)];
        let renews = [(0, 7), (0, 8), (200 << 20, 0), (300 << 20, 0)]
            .map(|(bytes, now)| Backups(&small).need_another(bytes, day(now)));
        assert_eq!(renews, [false, true, false, true]);
        let sized = |number| Base { stored_bytes: 1 << 30, ..taken(number) };
        let chain = [sized(0), sized(1), Base { parents: vec!["1".into()], ..sized(2) }];
        assert_eq!(Backups(&chain).log_allowance(), 2 << 30);
    }

    #[test]
    fn a_failed_drill_brings_one_new_backup_and_a_damaged_database_no_more() {
        let renews = |all: &[Base]| Backups(all).need_another(0, day(2));
        assert!(renews(&[failed(1)]) && renews(&[proven(0), failed(1)]));
        assert!(!renews(&[failed(0), failed(1)]));
        assert!(!renews(&[Base { drilled_at: None, ..failed(1) }]));
        let heir = Base { parents: vec!["1".into()], drilled_at: None, ..failed(2) };
        assert!(renews(&[proven(0), failed(1), heir.clone()]));
        assert!(!renews(&[failed(0), failed(1), heir]));
    }

    #[test]
    fn the_first_backup_is_drilled_then_one_a_week_and_the_next_after_damage() {
        let due = |all: &[Base], now| Backups(all).to_drill(day(now)).map(|base| base.id.clone());
        assert_eq!(due(&[taken(0)], 0).unwrap(), "0");
        assert_eq!(due(&[proven(0), taken(3)], 6), None);
        assert_eq!(due(&[proven(0), taken(3)], 7).unwrap(), "3");
        assert_eq!(due(&[proven(0), failed(1), taken(2)], 2).unwrap(), "2");
        assert_eq!(due(&[failed(0)], 9), None);
    }

    #[test]
    fn ten_backups_in_an_hour_are_frequent() {
        let all = vec![taken(0); 10];
        let frequent = [(0, 0), (1, 0), (0, 1)]
            .map(|(from, now)| Backups(&all[from..]).are_frequent(day(now)));
        assert_eq!(frequent, [true, false, false]);
    }
}
