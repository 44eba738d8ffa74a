//! What only PostgreSQL can show.

mod commits;
mod hazards;
mod readers;
mod repairs;
mod tablespaces;

use anyhow::ensure;
use holdfast_api::protocol::hazard::HazardKind;
use holdfast_tests::{Database, eventually};

/// Waits until db-1 reports one hazard for each of these, with that text in it, and no other.
async fn reports(db: &Database<'_>, expected: &[(HazardKind, &str)]) {
    eventually(&format!("the hazards {expected:?}"), async || {
        let found = db.record_map().await?.reports[&1].hazards.clone();
        let is_found = |(kind, text): &(HazardKind, &str)| {
            found.iter().any(|one| one.kind == *kind && one.message.contains(text))
        };
        ensure!(found.len() == expected.len() && expected.iter().all(is_found), "{found:?}");
        Ok(())
    })
    .await;
}

/// Runs each statement by itself, as the superuser in one of a pod's databases.
async fn run_in(db: &Database<'_>, pod: &str, database: &str, statements: &[&str]) {
    let mut command = vec!["exec", pod, "--", "psql", "-Xq", "--set=ON_ERROR_STOP=1", database];
    command.extend(statements.iter().flat_map(|statement| ["-c", statement]));
    db.sandbox.kubectl(&command).await.unwrap();
}

/// Changes whenever the server starts again.
async fn life_of(db: &Database<'_>, pod: &str) -> String {
    db.sql_in(pod, "SELECT pg_postmaster_start_time()").await.unwrap()
}
