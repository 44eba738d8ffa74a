//! What gives up the guarantee for a part of the data is named for as long as it lasts.

mod long_tail {
    use holdfast_api::protocol::hazard::HazardKind::{Notice, UnguardedCommits};
    use holdfast_tests::Sandbox;
    use serde_json::json;

    use super::super::{reports, run_in};

    #[tokio::test]
    async fn commits_that_do_not_wait_and_unlogged_tables_are_named() {
        let sandbox = Sandbox::shared().await;
        let db = sandbox.settled_database("db", json!({"instances": 1})).await;
        let changes = [
            "ALTER ROLE app IN DATABASE app SET synchronous_commit = 'OFF'",
            "ALTER DATABASE postgres SET synchronous_commit = remote_apply",
            "CREATE UNLOGGED TABLE \"Cache\" (n serial PRIMARY KEY)",
        ];
        run_in(&db, "db-1", "app", &changes).await;
        let unlogged = (Notice, ": app.public.\"Cache\". ");
        reports(&db, &[(UnguardedCommits, "for the role app in the database app: "), unlogged])
            .await;

        let copy =
            ["ALTER ROLE app IN DATABASE app RESET ALL", "CREATE DATABASE copy TEMPLATE app"];
        run_in(&db, "db-1", "postgres", &copy).await;
        reports(&db, &[(Notice, "app.public.\"Cache\", copy.public.\"Cache\"")]).await;
        run_in(&db, "db-1", "app", &["DROP DATABASE copy", "ALTER TABLE \"Cache\" SET LOGGED"])
            .await;
        reports(&db, &[]).await;
    }
}
