//! What a pooler's pod holds, and what that gets it.

mod long_tail {
    use holdfast_net::Identity;
    use holdfast_tests::{Login, Sandbox, assert_fails, eventually};
    use serde_json::json;

    #[tokio::test]
    async fn a_pooler_can_only_pool() {
        let sandbox = Sandbox::shared().await;
        sandbox.bucket(json!({})).await;
        let aliases = json!([{"name": "pool", "to": "Pooler"}]);
        let fields = json!({"instances": 1, "pooler": {"instances": 1}, "aliases": aliases});
        let db = sandbox.archived_database("db", fields).await;
        let pooled = db.login().await.through(&format!("pool.{}.svc", sandbox.namespace));
        eventually("the pooler to serve", async || pooled.query("SELECT 1").await).await;

        let pods = sandbox.list("pods").await.unwrap();
        let is_pooler =
            |pod: &&serde_json::Value| pod["metadata"]["labels"]["holdfast.dev/pooler"].is_string();
        let spec = &pods.iter().find(is_pooler).unwrap()["spec"];
        let volumes = spec["volumes"].as_array().unwrap().iter();
        let mounted =
            Vec::from_iter(volumes.filter_map(|one| one["secret"]["secretName"].as_str()));
        assert_eq!(mounted, ["db-pooler-tls"]);

        let pooler = spec["serviceAccountName"].as_str().unwrap();
        let request = async |account: &str, words: &str| {
            let account = format!("--as=system:serviceaccount:{}:{account}", sandbox.namespace);
            sandbox.kubectl(&Vec::from_iter([&*account].into_iter().chain(words.split(' ')))).await
        };
        request(pooler, "get configmap db-record").await.unwrap();
        for words in [
            "get secret aws",
            "get secret db-tls",
            "get secret db-app",
            "patch configmap db-record --type=merge --dry-run=server -p {}",
            "patch service db-rw --type=merge --dry-run=server -p {}",
        ] {
            request("db", words).await.unwrap();
            assert_fails(request(pooler, words).await, "forbidden");
        }

        // The pooler's image has no client, so its certificate is tried from the instance's pod.
        let keys = sandbox.entries("db-pooler-tls").await;
        let sign_in = async |keys: &std::collections::BTreeMap<String, String>, login: &str| {
            let script = r#"umask 077; echo "$0" >/tmp/crt; echo "$1" >/tmp/key
                psql -XAtwc IDENTIFY_SYSTEM "host=db-rw sslmode=require sslcert=/tmp/crt sslkey=/tmp/key $2""#;
            let shell = [
                "exec",
                "db-1",
                "--",
                "sh",
                "-c",
                script,
                &keys["tls.crt"],
                &keys["tls.key"],
                login,
            ];
            sandbox.kubectl(&shell).await
        };
        let instances = sandbox.entries("db-tls").await;
        for login in
            ["user=holdfast replication=true", "user=holdfast dbname=postgres replication=database"]
        {
            sign_in(&instances, login).await.unwrap();
            assert_fails(sign_in(&keys, login).await, "certificate authentication failed");
        }
        assert_fails(sign_in(&keys, "user=postgres dbname=postgres").await, "no password supplied");
        let identity =
            Identity::read(|key| Ok(keys.get(key).cloned().unwrap_or_default())).unwrap();
        identity.check_serves("db-pooler").unwrap();
        for host in ["holdfast".into(), format!("db-rw.{}.svc", sandbox.namespace)] {
            assert_fails(identity.check_serves(&host), "not valid for name");
        }

        let secret = sandbox.get("Secret", "db-user-holdfast-pooler").await.unwrap();
        let mut own = Login::from_secret(secret).unwrap();
        own.query("SELECT 1").await.unwrap();
        own.config.dbname("app");
        assert_fails(own.query("SELECT 1").await, "rejects connection");
    }
}
