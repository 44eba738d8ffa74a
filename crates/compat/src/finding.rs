//! What a translation has to say about a field.

use std::cell::RefCell;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// It bears on data or access, or makes no sense. Nothing is created or changed.
    Refused,
    /// The database would have no backups.
    Unprotected,
    LeftOut,
    /// It is carried, with another meaning.
    Changed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub weight: Weight,
    pub field: String,
    /// Says why, and what to do.
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Both may quote the user, and must stay one line.
        let line = format!("{}: {}", self.field, self.message);
        out.write_str(&line.replace(char::is_control, " "))
    }
}

#[derive(Default)]
pub(crate) struct Findings(RefCell<Vec<Finding>>);

impl Findings {
    pub fn add(&self, weight: Weight, field: impl Into<String>, message: impl Into<String>) {
        self.0.borrow_mut().push(Finding { weight, field: field.into(), message: message.into() });
    }

    pub fn has_refusal(&self) -> bool {
        self.0.borrow().iter().any(|finding| finding.weight == Weight::Refused)
    }

    /// The gravest first.
    pub fn take(&self) -> Vec<Finding> {
        let mut all = self.0.take();
        all.sort();
        all.dedup();
        all
    }
}
