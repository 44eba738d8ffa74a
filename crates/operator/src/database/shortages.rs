//! Telling a shortage of replicas from a report that is late.
//!
//! A primary seats a voter in the record at once, and lists it in its report a moment later.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use holdfast_api::database::Kind;
use parking_lot::Mutex;

/// An agent writes its report well within this.
const REPORT_DELAY: Duration = Duration::from_secs(2);

/// Since when each database, by namespace, kind and name, has seemed to have too few replicas.
#[derive(Default)]
pub struct Shortages(Mutex<HashMap<[String; 3], Instant>>);

impl Shortages {
    /// Returns for how long the status should stay as it is, if the shortage is that new.
    pub fn note(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
        is_short: bool,
    ) -> Option<Duration> {
        let (key, mut all) = ([namespace.into(), kind.to_string(), name.into()], self.0.lock());
        if !is_short {
            all.remove(&key);
            return None;
        }
        REPORT_DELAY.checked_sub(all.entry(key).or_insert_with(Instant::now).elapsed())
    }
}
