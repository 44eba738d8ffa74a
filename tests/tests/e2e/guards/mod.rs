//! What docs/trust.md promises. Each refusal is tried beside the same request from one who may make it.

mod accounts;
mod namespaces;
mod pooler;
mod ports;
mod secrets;

use holdfast_tests::{Database, Sandbox};
use serde_json::{Value, json};

async fn add_volume_repository(sandbox: &Sandbox) {
    sandbox
        .apply(Sandbox::manifest("Repository", "main", json!({"volume": {"size": "1Gi"}})))
        .await;
}

/// `db`, with these fields, and `other` in the same namespace.
async fn neighbours(sandbox: &Sandbox, mut fields: Value) -> [Database<'_>; 2] {
    fields["instances"] = json!(1);
    tokio::join!(
        sandbox.settled_database("db", fields),
        sandbox.settled_database("other", json!({"instances": 1}))
    )
    .into()
}
