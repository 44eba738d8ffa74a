//! For how long something has been seen to hold of a database, where no object tells that.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use holdfast_api::database::Kind;
use parking_lot::Mutex;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sign {
    /// Too few replicas stream for a commit.
    Shortage,
    /// The Service that takes writes has the primary as an endpoint.
    Routed,
    /// Something that its plan needs cannot be read.
    Unread,
}

#[derive(Default)]
pub struct Stopwatches(Mutex<HashMap<(String, Kind, String, Sign), Instant>>);

impl Stopwatches {
    pub(super) fn note(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
        sign: Sign,
        holds: bool,
    ) -> Option<Duration> {
        let (key, mut all) = ((namespace.into(), kind, name.into(), sign), self.0.lock());
        if !holds {
            all.remove(&key);
            return None;
        }
        Some(all.entry(key).or_insert_with(Instant::now).elapsed())
    }

    pub(super) fn forget(&self, namespace: &str, kind: Kind, name: &str) {
        for sign in [Sign::Shortage, Sign::Routed, Sign::Unread] {
            self.note(namespace, kind, name, sign, false);
        }
    }
}
