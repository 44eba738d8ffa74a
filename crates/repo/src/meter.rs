//! How far a piece of work is.

use std::sync::Arc;

use parking_lot::Mutex;

/// Counts bytes, or offsets of a log. Its clones count together.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    expected: u64,
    done: u64,
    is_replay: bool,
}

impl Meter {
    pub fn expect(&self, count: u64) {
        let mut counts = self.0.lock();
        counts.expected = counts.expected.saturating_add(count);
    }

    pub fn advance(&self, count: u64) {
        let mut counts = self.0.lock();
        counts.done = counts.done.saturating_add(count);
    }

    /// Says how much is done in all.
    pub fn reach(&self, count: u64) {
        self.0.lock().done = count;
    }

    /// Starts over for a restore's log. Its offsets say nothing of how it weighs against the files.
    pub fn begin_replay(&self, offsets: u64) {
        *self.0.lock() = Counts { expected: offsets, done: 0, is_replay: true };
    }

    pub fn is_replay(&self) -> bool {
        self.0.lock().is_replay
    }

    /// Never 100, since the work is not over until it says so.
    pub fn percent(&self) -> u8 {
        let Counts { expected, done, .. } = *self.0.lock();
        done.saturating_mul(100).checked_div(expected).unwrap_or(0).min(99) as u8
    }
}
