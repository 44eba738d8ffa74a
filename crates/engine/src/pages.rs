//! Collecting the pages whose checksums a backup has found wrong.

use std::sync::Arc;

use parking_lot::Mutex;

/// A file that is all wrong must not fill the memory.
const MOST: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page {
    pub file: String,
    /// Counted from the start of the file.
    pub number: u64,
}

#[derive(Clone, Default)]
pub struct Suspects(Arc<Mutex<Vec<Page>>>);

impl Suspects {
    pub fn add(&self, file: &str, number: u64) {
        let mut pages = self.0.lock();
        if pages.len() < MOST {
            pages.push(Page { file: file.into(), number });
        }
    }

    /// In order.
    pub fn take(&self) -> Vec<Page> {
        let mut pages = std::mem::take(&mut *self.0.lock());
        pages.sort_unstable();
        pages
    }
}

/// `None` if there is no damaged page.
pub fn describe(damaged: &[Page]) -> Option<String> {
    let Page { file, number } = damaged.first()?;
    Some(match damaged.len() - 1 {
        0 => format!("the page {number} of {file} has a wrong checksum"),
        more => format!("the page {number} of {file} and {more} more have wrong checksums"),
    })
}
