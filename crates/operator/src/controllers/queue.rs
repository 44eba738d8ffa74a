//! Which object of one kind is looked at next. None is looked at twice at once, and a change goes
//! before the rounds that a start or a timer asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

/// A namespace and a name.
pub type Key = (String, String);

const AT_ONCE: usize = 8;
/// The other places stay free for changes.
const ROUTINE_AT_ONCE: usize = 4;
/// While first looks wait, timers start no closer than this. A thousand databases that wait for
/// something would otherwise take most of the API server from them.
const TIMERS_APART: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Timer,
    /// A first look: after a start, a gap in a watch, or news from outside of Kubernetes.
    Routine,
    Urgent,
}

#[derive(Default)]
pub struct Queue {
    due: BTreeMap<Key, (Lane, Instant)>,
    /// The same by lane and time, without those that are running.
    lanes: [BTreeSet<(Instant, Key)>; 3],
    running: BTreeMap<Key, Lane>,
    timers_held_until: Option<Instant>,
    /// Of those whose last round failed.
    failures: BTreeMap<Key, u32>,
}

impl Queue {
    /// Of two requests for one object, the sooner time and the more urgent lane count.
    pub fn add(&mut self, key: Key, mut lane: Lane, mut at: Instant) {
        if let Some((old_lane, old_at)) = self.due.get(&key).copied() {
            self.lanes[old_lane as usize].remove(&(old_at, key.clone()));
            (lane, at) = (lane.max(old_lane), at.min(old_at));
        }
        if !self.running.contains_key(&key) {
            self.lanes[lane as usize].insert((at, key.clone()));
        }
        self.due.insert(key, (lane, at));
    }

    /// Has everything that runs, or has a timer, looked at again by `at`.
    pub fn hasten(&mut self, at: Instant) {
        for key in Vec::from_iter(self.due.keys().chain(self.running.keys()).cloned()) {
            self.add(key, Lane::Routine, at);
        }
    }

    /// The lanes that may start one more, in their order. Timers keep one place however much changes.
    fn open_lanes(&self) -> &'static [Lane] {
        match self.running.values().filter(|lane| **lane != Lane::Urgent).count() {
            _ if self.running.len() >= AT_ONCE => &[],
            0 => &[Lane::Timer, Lane::Routine, Lane::Urgent],
            ROUTINE_AT_ONCE.. => &[Lane::Urgent],
            _ => &[Lane::Urgent, Lane::Timer, Lane::Routine],
        }
    }

    fn first_in(&self, lane: Lane) -> Option<Instant> {
        let held_until = self.timers_held_until.filter(|_| lane == Lane::Timer);
        self.lanes[lane as usize].first().map(|(at, _)| held_until.unwrap_or(*at).max(*at))
    }

    pub fn has_first_looks(&self) -> bool {
        !self.lanes[Lane::Routine as usize].is_empty()
    }

    /// When there is next something to start, unless that has to wait for another's end.
    pub fn next_start(&self) -> Option<Instant> {
        self.open_lanes().iter().filter_map(|lane| self.first_in(*lane)).min()
    }

    /// `first_looks_wait` is about the queues of all kinds.
    pub fn start(&mut self, now: Instant, first_looks_wait: bool) -> Option<Key> {
        let is_due = |lane: &&Lane| self.first_in(**lane).is_some_and(|at| at <= now);
        let lane = *self.open_lanes().iter().find(is_due)?;
        let (_, key) = self.lanes[lane as usize].pop_first()?;
        if lane == Lane::Timer {
            self.timers_held_until = first_looks_wait.then(|| now + TIMERS_APART);
        }
        self.due.remove(&key);
        self.running.insert(key.clone(), lane);
        Some(key)
    }

    pub fn is_due(&self, key: &Key) -> bool {
        self.due.contains_key(key)
    }

    /// Notes how a round went, and returns how many have failed in a row.
    pub fn count_failures(&mut self, key: &Key, has_failed: bool) -> u32 {
        let count = self.failures.remove(key).unwrap_or(0).saturating_add(1);
        self.failures.extend(has_failed.then(|| (key.clone(), count)));
        if has_failed { count } else { 0 }
    }

    pub fn finish(&mut self, key: Key, again: Option<Instant>) {
        self.running.remove(&key);
        if let Some((lane, at)) = self.due.get(&key).copied().or(again.map(|at| (Lane::Timer, at)))
        {
            self.add(key, lane, at);
        }
    }

    /// How many should have started by `now`.
    pub fn overdue(&self, now: Instant) -> usize {
        self.lanes.iter().map(|lane| lane.iter().take_while(|(at, _)| *at <= now).count()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        ("n".into(), format!("{number:04}"))
    }

    #[test]
    fn a_change_during_a_run_brings_one_more_run_after_it() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        let later = now + Duration::from_secs(9);
        queue.add(key(1), Lane::Timer, later);
        assert_eq!((queue.start(now, false), queue.next_start()), (None, Some(later)));
        queue.add(key(1), Lane::Urgent, now);
        assert_eq!(queue.start(now, false), Some(key(1)));

        assert!(!queue.is_due(&key(1)));
        (0..3).for_each(|_| queue.add(key(1), Lane::Urgent, now));
        assert!(queue.is_due(&key(1)));
        assert_eq!((queue.start(later, false), queue.next_start()), (None, None));
        queue.finish(key(1), Some(later));
        assert_eq!(queue.start(now, false), Some(key(1)));
        queue.finish(key(1), None);
        assert_eq!(queue.next_start(), None);

        queue.add(key(2), Lane::Timer, later);
        queue.hasten(now);
        assert_eq!(queue.start(now, false), Some(key(2)));
    }

    #[test]
    fn a_change_passes_a_backlog_and_a_timer_is_not_starved() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        (0..1000).for_each(|number| queue.add(key(number), Lane::Timer, now));
        assert_eq!(std::iter::from_fn(|| queue.start(now, false)).count(), ROUTINE_AT_ONCE);
        assert_eq!((queue.next_start(), queue.overdue(now)), (None, 996));

        (900..1000).for_each(|number| queue.add(key(number), Lane::Urgent, now));
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| queue.start(now, false))),
            [900, 901, 902, 903].map(key)
        );
        (0..4).for_each(|number| queue.finish(key(number), None));
        assert_eq!(
            [queue.start(now, false), queue.start(now, false)],
            [4, 904].map(|number| Some(key(number)))
        );
    }

    #[test]
    fn timers_slow_down_while_first_looks_wait_and_neither_is_starved() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        (0..10).for_each(|number| queue.add(key(number), Lane::Timer, now));
        assert!(!queue.has_first_looks());
        queue.add(key(10), Lane::Routine, now);
        assert!(queue.has_first_looks());
        let mut started = |at, wait| Vec::from_iter(std::iter::from_fn(|| queue.start(at, wait)));
        assert_eq!(started(now, true), [0, 10].map(key));
        assert_eq!(started(now + TIMERS_APART, false), [1, 2].map(key));

        queue.finish(key(0), None);
        queue.finish(key(1), None);
        let later = now + TIMERS_APART * 2;
        assert_eq!(queue.start(later, true), Some(key(3)));
        assert_eq!(queue.next_start(), Some(later + TIMERS_APART));
    }
}
