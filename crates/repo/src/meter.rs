//! How far a piece of work is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts bytes. Its clones count together.
#[derive(Clone, Default)]
pub struct Meter {
    expected: Arc<AtomicU64>,
    done: Arc<AtomicU64>,
}

impl Meter {
    pub fn expect(&self, bytes: u64) {
        self.expected.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Never 100, since the work is not over until it says so.
    pub fn percent(&self) -> u8 {
        let [done, expected] =
            [&self.done, &self.expected].map(|count| count.load(Ordering::Relaxed));
        done.saturating_mul(100).checked_div(expected).unwrap_or(0).min(99) as u8
    }
}
