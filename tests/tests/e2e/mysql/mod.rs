//! What only MySQL has. The other modules run their faults on it too.

mod access;
mod backups;
mod lifecycle;
mod official;
mod replication;

use holdfast_api::database::Kind;
use holdfast_tests::Sandbox;

async fn sandbox() -> Sandbox {
    Sandbox::shared().await.of(Kind::MySQL)
}
