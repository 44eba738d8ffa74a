//! The manual's page of reasons is this build's. `UPDATE_GOLDEN=1 cargo test --test reasons` writes it.

use holdfast_api::condition::Reason;

const INTRODUCTION: &str = "# Reasons

<!-- Generated from crates/api/src/reason.rs by crates/api/tests/reasons.rs. -->

Each condition in a resource's status, and each Event, gives one of these reasons. Its message says which instance, field or object
is meant. `holdfast status NAME` and `kubectl describe` show both. Where the last column is empty, there is nothing to do.
";

#[test]
fn the_page_of_reasons_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for entries in Reason::ALL.chunk_by(|one, next| one.topic == next.topic) {
        page += &format!(
            "\n## {}\n\n| Reason | Meaning | What to do |\n|---|---|---|\n",
            entries[0].topic
        );
        for entry in entries {
            page += &format!("| `{}` | {} | {} |\n", entry.reason, entry.meaning, entry.mend);
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reasons.md");
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(path).is_ok_and(|stored| stored == page);
    assert!(is_current, "docs/reasons.md is outdated: run this with UPDATE_GOLDEN=1");
}
