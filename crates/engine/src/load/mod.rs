//! Loading a dump that the engine's own tools have written, into a primary that serves.

pub(crate) mod script;
pub(crate) mod tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use serde::{Deserialize, Serialize};

pub(crate) const NOT_IN_SPEC: &str = "The dump gives these users rights or settings that Holdfast takes back unless spec.users has them";

/// It fails where the dump is cut off, and does not merely end.
pub type Dump = Box<dyn BufRead + Send>;

/// What a load did otherwise than its dump says: each kind of change, with the names that it concerns.
#[derive(Default)]
pub struct Adaptations {
    changes: BTreeMap<&'static str, BTreeSet<String>>,
    /// The load has got as far as the dump's statements.
    pub has_begun: bool,
}

/// What the pod answers to the command line.
#[derive(Default, Serialize, Deserialize)]
pub struct Loaded {
    pub adapted: Vec<String>,
    pub error: Option<String>,
    pub has_begun: bool,
}

impl Adaptations {
    pub(crate) fn note(&mut self, change: &'static str, names: impl IntoIterator<Item = String>) {
        self.changes.entry(change).or_default().extend(names);
    }

    pub fn sentences(&self) -> Vec<String> {
        const NAMED: usize = 10;
        let sentence = |(change, names): (&&str, &BTreeSet<String>)| {
            let first = Vec::from_iter(names.iter().take(NAMED).map(String::as_str)).join(", ");
            match names.len() {
                0 => format!("{change}."),
                1..=NAMED => format!("{change}: {first}."),
                all => format!("{change}: {first} and {} more.", all - NAMED),
            }
        };
        self.changes.iter().map(sentence).collect()
    }
}
