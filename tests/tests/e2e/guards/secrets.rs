//! No secret is anywhere but in a Secret.

mod long_tail {
    use holdfast_api::database::Kind;
    use holdfast_tests::faults::Process;
    use holdfast_tests::{Sandbox, bucket};
    use serde_json::json;

    /// All that someone can see who may read anything but Secrets.
    async fn visible(sandbox: &Sandbox) -> String {
        let mut text = Process::command_lines(&sandbox.list("pods").await.unwrap());
        for command in [
            "get holdfast,events,pods,deployments,configmaps,services --output=json",
            "logs --selector=holdfast.dev/kind --all-containers --tail=-1 --ignore-errors --max-log-requests=20",
        ] {
            text += &sandbox.kubectl(&Vec::from_iter(command.split(' '))).await.unwrap();
        }
        text + &sandbox.operator_log().await.unwrap()
    }

    #[tokio::test]
    async fn none_is_in_a_log_an_event_a_status_or_a_command_line() {
        for kind in Kind::ALL {
            let sandbox = Sandbox::shared().await.of(kind);
            sandbox.secret("key", json!({"identity": bucket::new_key()})).await;
            sandbox.bucket(json!({"encryption": {"secret": "key"}})).await;
            let db = sandbox.archived_database("db", json!({"instances": 3})).await;
            let mut text = String::new();
            let keep_looking = async {
                loop {
                    text += &visible(&sandbox).await;
                    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
                }
            };
            let work = async {
                db.back_up("proven", &["--verify"]).await.unwrap();
                sandbox.holdfast(&["switchover", "db"]).await.unwrap();
                let wrong = format!("wrong-{:016x}", rand::random::<u64>());
                sandbox
                    .patch("secret", "aws", json!({"stringData": {"AWS_SECRET_ACCESS_KEY": wrong}}))
                    .await;
                sandbox.wait_for("Repository", "main", "Ready", "CheckFailed", "Signature").await;
            };
            tokio::select! { () = work => {}, () = keep_looking => {} }
            text += &visible(&sandbox).await;
            assert!(text.contains("SignatureDoesNotMatch") && text.contains("\0--ordinal=1"));

            let mut secrets = vec![xtask::lab::S3_SECRET_KEY.to_owned()];
            for name in ["key", "aws", "db-app", "db-tls", "db-ca"] {
                let mut entries = sandbox.entries(name).await;
                entries.retain(|key, _| {
                    ["password", "identity", "AWS_SECRET_ACCESS_KEY"].contains(&&**key)
                        || key.ends_with(".key")
                });
                assert!(!entries.is_empty(), "{name}");
                let lines = entries.values().flat_map(|value| value.lines());
                secrets.extend(
                    lines
                        .filter(|line| line.len() > 15 && !line.starts_with(['#', '-']))
                        .map(str::to_owned),
                );
            }
            secrets
                .iter()
                .for_each(|secret| assert!(!text.contains(secret), "{kind} shows {secret}"));
        }
    }
}
